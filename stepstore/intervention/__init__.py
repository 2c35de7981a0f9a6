"""Causal tests: edits, sweeps, length control and their evaluation."""
