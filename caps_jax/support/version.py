"""The package's version, which every run records."""

__version__ = "0.4.0"
