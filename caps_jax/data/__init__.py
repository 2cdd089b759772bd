"""Data sources, batches and augmentation."""
