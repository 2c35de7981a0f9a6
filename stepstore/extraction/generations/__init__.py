"""The state of one text while it is being generated."""
