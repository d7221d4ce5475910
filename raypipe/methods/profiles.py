"""Turn any matrix of profiles into the non-negative one that sparse NMF factorises."""

import numpy as np

from raypipe.methods.assigner import directions

_SAME_DIRECTION = 0.999
_PENALTY_SHARE = 0.02


def split_signs(profiles: np.ndarray) -> np.ndarray:
    """Return the positive parts of the centred columns, then the negative, with a maximum of 1.

    Neither a column's sign nor its offset then matters. Columns that repeat one another share the
    weight of one. Samples are scaled to one length, so that no outlier can claim a component.

    Parameters
    ----------
    profiles
        Shape ``(n_samples, n_features)``.

    Returns
    -------
    Shape ``(2 * n_features, n_samples)``.
    """
    centred = profiles - profiles.mean(axis=0)
    centred = directions(centred / np.sqrt(_copies(centred))).T
    parts = np.concatenate([centred.clip(min=0), (-centred).clip(min=0)])
    return (parts / parts.max()).astype(np.float32)


def _copies(centred: np.ndarray) -> np.ndarray:
    """Return how many columns, itself included, each column correlates with almost perfectly."""
    unit = directions(centred.T).astype(np.float32)
    blocks = np.array_split(unit, -(-len(unit) // 1024))
    counts = [(np.abs(block @ unit.T) > _SAME_DIRECTION).sum(axis=1) for block in blocks]
    return np.concatenate(counts).clip(min=1)


def scaled_beta(matrix: np.ndarray) -> float:
    """Return the β at which the penalties shrink each component by 2% of the largest.

    Together they lower a singular value by about √(ηβ). The largest singular value of a
    non-negative matrix is close to that of its row means.
    """
    largest = np.linalg.norm(matrix.mean(axis=1, dtype=float)) * matrix.shape[1] ** 0.5
    return float(f"{(_PENALTY_SHARE * largest) ** 2 / matrix.max():.3g}")
