"""Over-representation of gene sets in a list of genes."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.stats import false_discovery_control, hypergeom


class Enrichment(NamedTuple):
    """For each set: its genes in the background and in the list, and Fisher's one-sided test."""

    size: np.ndarray
    overlap: np.ndarray
    expected: np.ndarray
    p_value: np.ndarray
    q_value: np.ndarray


def over_representation(sets: sparse.csr_array, listed: np.ndarray) -> Enrichment:
    """Test the `listed` genes against `sets`, 0 or 1 of shape ``(n_sets, n_background_genes)``."""
    sizes, overlap = sets.sum(axis=1), sets @ listed.astype(int)
    p_values = hypergeom.sf(overlap - 1, len(listed), sizes, listed.sum()).clip(0, 1)
    expected = sizes * listed.mean()
    return Enrichment(sizes, overlap, expected, p_values, false_discovery_control(p_values))
