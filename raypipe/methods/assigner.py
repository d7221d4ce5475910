"""Assign samples to subtypes by the cosine of their profile with each subtype's centroid."""

import numpy as np


def directions(profiles: np.ndarray) -> np.ndarray:
    """Return the rows scaled to length 1. A row of zeros stays as it is."""
    lengths = np.linalg.norm(profiles, axis=1, keepdims=True)
    return profiles / np.where(lengths > 0, lengths, 1)


def fit_centroids(profiles: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return each cluster's mean direction, shape ``(n_clusters, n_features)``, labels from 0."""
    members = labels == np.arange(labels.max() + 1)[:, None]
    return directions(members @ directions(profiles))


def similarities(profiles: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    """Return the cosine of each sample with each centroid, shape ``(n_samples, n_clusters)``."""
    return directions(profiles) @ centroids.T


def margins(profiles: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    """Return each subtype's similarity less the best other's, shape ``(n_samples, n_clusters)``."""
    similarity = similarities(profiles, centroids)
    second, best = np.sort(similarity, axis=1)[:, -2:].T[:, :, None]
    return similarity - np.where(similarity == best, second, best)
