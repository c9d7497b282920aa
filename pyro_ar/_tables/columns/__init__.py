"""The kinds of column, each between a user's cells and the model's numbers."""
