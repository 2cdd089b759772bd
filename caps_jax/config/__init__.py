"""A run's settings, their defaults, and the network that they describe."""
