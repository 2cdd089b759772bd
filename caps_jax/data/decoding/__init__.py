"""Turns files and arrays into examples."""
