"""Routing algorithms, and the loops that run them."""
