"""Flax NNX modules, which hold the parameters and call the library's pure functions."""
