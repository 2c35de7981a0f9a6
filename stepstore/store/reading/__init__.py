"""Opening a run, and reading its values as rows or as a lazy xarray Dataset."""
