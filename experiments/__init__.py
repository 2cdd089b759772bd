"""Commands that train and measure capsule networks. Only flags and files are promised."""
