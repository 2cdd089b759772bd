"""Finds the examples and the labels in each kind of source."""
