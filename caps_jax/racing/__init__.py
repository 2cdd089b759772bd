"""Checks the ways to route against float64, and times them, for the runner and the benchmark."""
