"""Sweeps: which trials there are, running each on a device of its own, and ranking them."""
