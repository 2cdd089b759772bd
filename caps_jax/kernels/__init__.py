"""The passes of a routing on each back end, and the table that chooses among them."""
