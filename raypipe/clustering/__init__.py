"""From scores to subtypes: the clusterers, the choice of k and the verdict."""
