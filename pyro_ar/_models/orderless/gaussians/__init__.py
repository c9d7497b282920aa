"""The Gaussians from which both networks start."""
