"""Utilities that know nothing of capsules: errors, the console, files, signals and memory."""
