"""Exporting a store, or a part of it, to another place or to HDF5."""
