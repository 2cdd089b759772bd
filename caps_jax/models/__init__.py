"""Whole networks, and saving and loading them."""
