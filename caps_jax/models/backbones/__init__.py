"""Pretrained backbones, as stems: their files, and each architecture's forward pass."""
