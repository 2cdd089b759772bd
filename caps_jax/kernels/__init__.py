"""The fast paths: one file for each back end, and the choice among them."""
