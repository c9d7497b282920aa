"""``fit``, and the one training loop."""
