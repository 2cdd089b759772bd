"""What `experiments.benchmark` compares, and how it times it."""
