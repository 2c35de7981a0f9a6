"""Figures of results, and the HTML report."""
