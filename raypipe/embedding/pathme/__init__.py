"""PathME: an autoencoder for each pathway, with its training, search and attributions."""
