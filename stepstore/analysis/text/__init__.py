"""Measures of the generated texts: lengths, metrics and human ratings."""
