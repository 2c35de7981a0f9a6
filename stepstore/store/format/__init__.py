"""What readers and writers agree on: arrays, chunks, checksums, commits and attributes."""
