"""Embeddings turn a cohort into a few scores per sample: PathME, maui and PCA."""
