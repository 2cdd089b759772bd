"""Flax NNX modules: they own parameters and call the pure functions."""
