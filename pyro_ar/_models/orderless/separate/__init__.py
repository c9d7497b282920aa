"""A small network for each column, which suits tables."""
