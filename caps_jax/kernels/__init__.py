"""The fast implementations of routing and convolution, and the choice among them."""
