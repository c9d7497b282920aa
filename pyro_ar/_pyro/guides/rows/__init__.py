"""Models with a plate of independent rows, whose latents are integrated out row by row."""
