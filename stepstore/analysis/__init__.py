"""Analyses of stored runs. They are lazy, run on Dask, and need no model."""
