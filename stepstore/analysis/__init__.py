"""Analyses of stored runs, lazy on Dask and without the model."""
