"""The store on disk: reading, writing, verifying and copying the Zarr format that docs/format.md specifies."""
