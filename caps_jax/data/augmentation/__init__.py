"""Varies the training images, on the device."""
