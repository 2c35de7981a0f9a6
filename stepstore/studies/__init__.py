"""Recipes over the public API: the demo, the papers' prompt sets and studies, and fine-tuning."""
