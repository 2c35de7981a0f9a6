"""Recipes over the public API: the demo, the two papers, their prompt sets, and fine-tuning."""
