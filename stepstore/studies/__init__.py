"""Recipes over the public API: the demo, and the papers' prompt sets."""
