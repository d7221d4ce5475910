"""maui: one variational autoencoder over all assays, with its training and search."""
