"""Convolution, by whichever algorithm is fast on the platform."""
