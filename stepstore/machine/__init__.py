"""The host and its workers: cores, memory, allocators and Dask clusters."""
