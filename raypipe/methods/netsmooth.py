"""netSmooth: a random walk with restarts over a network of genes.

The smoothed values are the fixed point of F = α A F + (1 − α) F₀, where A is the adjacency matrix
with columns that sum to 1. A gene without neighbours keeps its value.
"""

import math

import numpy as np
from scipy import sparse

TOLERANCE = 1e-5
_BLOCK = 64


def smooth(values: np.ndarray, edges: np.ndarray, alpha: float) -> np.ndarray:
    """Spread each sample's values over the network, and keep what lands on measured genes.

    Parameters
    ----------
    values
        Shape ``(n_samples, n_genes)``. A gap gives nothing to its neighbours, and stays a gap.
    edges
        Pairs of positions, shape ``(n_edges, 2)``. Positions from ``n_genes`` on are genes that
        were not measured, through which the walk may pass.
    alpha
        The chance that the walk goes on, from 0 up to but excluding 1.
    """
    n_genes = values.shape[1]
    walk = alpha * _transitions(edges, max(n_genes, int(edges.max(initial=0)) + 1))
    smoothed = np.empty(values.shape, dtype=np.float32)
    for start in range(0, len(values), _BLOCK):
        block = np.nan_to_num(values[start : start + _BLOCK])
        restart = np.zeros((walk.shape[0], len(block)), dtype=np.float32)
        restart[:n_genes] = (1 - alpha) * block.T
        smoothed[start : start + _BLOCK] = _fixed_point(walk, restart, alpha)[:n_genes].T
    return np.where(np.isnan(values), np.nan, smoothed)


def _transitions(edges: np.ndarray, size: int) -> sparse.csr_array:
    pairs = edges[edges[:, 0] != edges[:, 1]]
    links = sparse.csr_array((np.ones(len(pairs), dtype=bool), pairs.T), shape=(size, size))
    adjacency = (links + links.T).astype(np.float32)
    adjacency += sparse.diags_array(adjacency.sum(axis=0) == 0, dtype=np.float32)
    return (adjacency / adjacency.sum(axis=0)).tocsr()


def _fixed_point(walk: sparse.csr_array, restart: np.ndarray, alpha: float) -> np.ndarray:
    """Iterate with Chebyshev's acceleration, which holds as the spectrum lies in [−α, α].

    The number of steps depends on α alone, so that no sample's result depends on another's.
    """
    rate = max(alpha / (1 + math.sqrt(1 - alpha**2)), TOLERANCE)
    previous, current, momentum = np.zeros_like(restart), restart, 2.0
    for _ in range(math.ceil(math.log(TOLERANCE / 2) / math.log(rate))):
        momentum = 1 / (1 - alpha**2 * momentum / 4)
        previous, current = current, previous + momentum * (walk @ current + restart - previous)
    return current
