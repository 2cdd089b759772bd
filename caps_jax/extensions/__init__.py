"""A user's own routing, stem or model: its name, its options, and a digest of its source."""
