"""Routing algorithms, as pure functions."""
