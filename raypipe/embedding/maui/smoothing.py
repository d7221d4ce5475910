"""netSmooth: spread a cohort's mutations over a protein network by a random walk with restarts.

The smoothed values are the fixed point of F = α A F + (1 − α) F₀, where A is the adjacency matrix
with columns that sum to 1. A gene without neighbours keeps its value.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
from scipy import sparse

from raypipe.data.cohort import Assay, Cohort
from raypipe.errors import InputError
from raypipe.storage.records import Parts, Record, Stored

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


def check_network(cohort: Cohort) -> None:
    """Raise `InputError` unless the cohort has mutations in genes of a network."""
    _networks(cohort)


@dataclass(frozen=True)
class Smoothing(Record):
    """The `alpha` of `smooth`, and its `edges` for each assay that is smoothed."""

    alpha: float
    edges: dict[str, np.ndarray]

    @classmethod
    def fit(cls, cohort: Cohort, alpha: float) -> Self:
        """Place the cohort's mutations in its network. An `alpha` of 0 smooths nothing."""
        return cls(alpha, _networks(cohort) if alpha else {})

    def apply(self, values: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Return the assays, with those of mutations smoothed."""
        return {
            name: smooth(matrix, self.edges[name], self.alpha) if name in self.edges else matrix
            for name, matrix in values.items()
        }

    def smoothed(self, cohort: Cohort) -> Cohort:
        """Return the cohort with its mutations smoothed."""
        values = self.apply(cohort.values)
        assays = {name: replace(one, values=values[name]) for name, one in cohort.assays.items()}
        return replace(cohort, assays=assays)

    def to_parts(self) -> Parts:
        """Return the parts, under the names that they have in every storage format."""
        edges = {f"edges{position}": one for position, one in enumerate(self.edges.values())}
        return {"smoothing": self.alpha, "smoothed": list(self.edges), **edges}

    @classmethod
    def from_parts(cls, parts: Stored) -> Self:
        """Invert `to_parts`."""
        edges = {name: parts[f"edges{position}"] for position, name in enumerate(parts["smoothed"])}
        return cls(parts["smoothing"], edges)


def _networks(cohort: Cohort) -> dict[str, np.ndarray]:
    mutations = {name: one for name, one in cohort.assays.items() if one.traits.binary}
    if cohort.network is None or not mutations:
        raise InputError(
            "maui.smoothing needs an assay of mutations and a protein network under "
            "annotation.network. Add what is missing, or set maui.smoothing to 0."
        )
    networks = {name: _edges(assay, cohort.network) for name, assay in mutations.items()}
    if not any((networks[name] < len(one.features)).any() for name, one in mutations.items()):
        raise InputError(
            f"No gene of {', '.join(mutations)} is in the protein network. Name the genes alike "
            "in both, or set maui.smoothing to 0."
        )
    return networks


def _edges(assay: Assay, network: pd.DataFrame) -> np.ndarray:
    """Return the network as positions: of the assay's features, then of the genes it lacks."""
    ends = network[["gene_a", "gene_b"]].to_numpy()
    codes, genes = pd.factorize(ends.ravel(), sort=True)
    positions = assay.genes.groupby("gene")["feature"].min().reindex(genes).to_numpy(float)
    absent = np.isnan(positions)
    positions[absent] = len(assay.features) + np.arange(absent.sum())
    return positions.astype(np.int32)[codes].reshape(-1, 2)
