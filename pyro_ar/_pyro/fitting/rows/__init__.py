"""Training on a plate of rows: a model's networks, and a guide for its global latents."""
