"""Checking the arguments that many functions share."""
