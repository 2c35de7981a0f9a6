"""Choosing prompts and steps: the columns of a run, conditions on their values, and the sets of rows that result."""
