"""Matching the clusters of two partitions, and finding rows that are equal."""

from typing import NamedTuple

import numpy as np


def overlaps(labels: np.ndarray, others: np.ndarray, k: int | None = None) -> np.ndarray:
    """Count the samples in each cluster of `labels` (rows) and of `others` (columns).

    Clusters are numbered from 0, and a sample that is negative in either is left out. `others`
    may be a stack of partitions, ``(n_runs, n_samples)``, which gives a stack of tables. The tables
    are square if `k` gives their size.
    """
    rows, columns = (k, k) if k else (int(labels.max()) + 1, int(others.max()) + 1)
    stack = np.atleast_2d(others)
    cells = (np.arange(len(stack))[:, None] * rows + labels) * columns + stack
    counts = np.bincount(cells[(labels >= 0) & (stack >= 0)], minlength=len(stack) * rows * columns)
    return counts.reshape(*others.shape[:-1], rows, columns)


def jaccard(shared: np.ndarray) -> np.ndarray:
    """Turn tables of `overlaps` into each pair of clusters' intersection over their union."""
    either = shared.sum(axis=-2, keepdims=True) + shared.sum(axis=-1, keepdims=True) - shared
    return shared / np.maximum(either, 1)


def best_matches(similarity: np.ndarray) -> np.ndarray:
    """Pair rows with columns, one to one, for the largest sum.

    Returns
    -------
    Each row's column, or −1 where the columns ran out. A stack of tables gives a row for each.
    """
    from scipy.optimize import linear_sum_assignment  # Slow to import.

    if similarity.ndim > 2:
        return np.array([best_matches(table) for table in similarity])
    rows, columns = linear_sum_assignment(similarity, maximize=True)
    matches = np.full(len(similarity), -1)
    matches[rows] = columns
    return matches


def match_labels(labels: np.ndarray, others: np.ndarray, k: int) -> np.ndarray:
    """Return `labels`, from 0 to k − 1, renumbered to agree best with `others`."""
    return best_matches(overlaps(labels, others, k))[labels]


class EqualRows(NamedTuple):
    """The `first` row of each distinct kind, each row's `kind` among those, and their `counts`."""

    first: np.ndarray
    kind: np.ndarray
    counts: np.ndarray


def equal_rows(values: np.ndarray) -> EqualRows:
    """Group the rows that are the same bit for bit, so NaN equals NaN and −0 differs from 0."""
    packed = np.ascontiguousarray(np.packbits(values, axis=1) if values.dtype == bool else values)
    rows = packed.view(f"V{packed.itemsize * packed.shape[1]}").ravel()
    _, first, kind, counts = np.unique(
        rows, return_index=True, return_inverse=True, return_counts=True
    )
    return EqualRows(first, kind, counts)
