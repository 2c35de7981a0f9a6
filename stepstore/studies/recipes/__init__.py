"""The demo and the two papers' studies. Each file uses only the public API, so it can be copied and changed."""
