"""``fit_guide``: training a guide, and judging it."""
