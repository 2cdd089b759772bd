"""The data sets that the studies make."""
