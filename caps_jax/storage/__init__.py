"""Folders that live elsewhere: in a bucket, or on another host."""
