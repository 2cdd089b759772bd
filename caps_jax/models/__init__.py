"""Whole networks: the capsule family, its baselines, and pretrained backbones."""
