"""Causal tests: generating again with edits, controlling length, and evaluating the texts."""
