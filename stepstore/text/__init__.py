"""Counting and comparing words, finding reasoning in a text, and formatting values."""
