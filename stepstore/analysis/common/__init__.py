"""What all analyses use: Dask graphs, limits on cores and memory, comparing runs, and the bootstrap."""
