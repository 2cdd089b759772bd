"""Saved runs: their format, their checkpoints, and their folders on a disk or in a bucket."""
