"""``AutoNADE``: a model's latent sites as the columns of one row."""
