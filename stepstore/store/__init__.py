"""The Zarr format of docs/format.md: writing, reading, verifying and copying it."""
