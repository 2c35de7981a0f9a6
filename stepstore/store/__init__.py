"""The store on disk: reading, writing, verifying and copying the Zarr format that docs/format.md specifies."""

from stepstore.machine.allocator import undo_dasks_trimming

# Every task of ours imports this package as it arrives on a worker, on the user's own cluster too.
undo_dasks_trimming()
