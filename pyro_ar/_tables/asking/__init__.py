"""Questions to a fitted table, and their answers."""
