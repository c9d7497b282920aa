"""One deep network for all the columns, which suits images and other rows of like cells."""
