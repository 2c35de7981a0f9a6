"""Turning results into tables, and saving and loading them."""
