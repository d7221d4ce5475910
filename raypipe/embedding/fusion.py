"""Join standardised assays into one complete matrix, each weighed by its signal above noise.

An assay whose first component has variance λ, where noise alone would reach e, gets the weight
√((1 − e/λ) / λ). Assays with clear structure thus count alike whatever their width, and an assay
of noise counts for almost nothing. What lies outside an assay's components above e is then damped
to the noise level of the clearest assay, so that one's noise cannot outrank another's signal.

Gaps are filled with their expectation given the sample's other values, in a Gaussian model of the
components that stand above noise. That is only the input of an embedding: no loss counts them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from raypipe.stats.pca import noise_edge, principal_components

_MAX_COMPONENTS = 30
_MIN_RELIABILITY = 0.01
_SHRINKAGE = 0.05
_BLOCK = 256


class Fusion(NamedTuple):
    """What was learnt of the assays, whose features stand side by side.

    Attributes
    ----------
    widths, weights, noise_weights, n_components
        For each assay: its features, the weights of its components above noise and of the rest,
        and the number of those components (at least one).
    axes, covariance
        Those components, ``(n_features, n_components.sum())``, and the covariance of their scores.
    """

    widths: np.ndarray
    weights: np.ndarray
    noise_weights: np.ndarray
    n_components: np.ndarray
    axes: np.ndarray
    covariance: np.ndarray

    def fuse(self, standard: np.ndarray) -> np.ndarray:
        """Return the samples without gaps, and weighted. Each row depends on itself alone."""
        complete = self.complete(standard)
        extra = np.repeat(self.weights - self.noise_weights, self.n_components).astype(np.float32)
        signal = complete @ self.axes * extra @ self.axes.T
        complete *= np.repeat(self.noise_weights, self.widths).astype(np.float32)
        signal += complete
        return signal

    def complete(self, standard: np.ndarray) -> np.ndarray:
        """Return the samples with their gaps filled."""
        gaps = np.isnan(standard)
        complete = np.where(gaps, 0, standard)
        incomplete = np.flatnonzero(gaps.any(axis=1))
        for start in range(0, len(incomplete), _BLOCK):
            rows = incomplete[start : start + _BLOCK]
            complete[rows] += gaps[rows] * self.expected(complete[rows], ~gaps[rows])
        return complete

    def expected(self, values: np.ndarray, seen: np.ndarray) -> np.ndarray:
        """Return every feature's expectation given those `seen`: a symmetric map of `values`."""
        # Whole assays and panels go missing together, so most samples share their pattern.
        axes, (patterns, which) = self.axes.astype(float), distinct_rows(seen)
        precision = np.tile(np.linalg.inv(self.covariance), (len(patterns), 1, 1))
        for features, own in zip(*map(_slices, (self.widths, self.n_components)), strict=True):
            block, (observed, each) = axes[features, own], distinct_rows(patterns[:, features])
            information = np.stack([(observed * axis) @ block for axis in block.T], axis=1)
            precision[:, own, own] += information[each]
        spread = np.linalg.inv(precision)[which]
        return (spread @ (values @ axes)[..., None])[..., 0] @ axes.T


def distinct_rows(flags: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct rows of a boolean matrix, and which of them each row is."""
    packed = np.ascontiguousarray(np.packbits(flags, axis=1))
    rows = packed.view(f"V{packed.shape[1]}").ravel()
    _, first, which = np.unique(rows, return_index=True, return_inverse=True)
    return flags[first], which


def _slices(sizes: np.ndarray) -> list[slice]:
    return list(map(slice, sizes.cumsum() - sizes, sizes.cumsum()))


class Signal(NamedTuple):
    """An assay's `first` variance, its noise `edge`, and the `axes` above it with `scores`."""

    first: float
    edge: float
    axes: np.ndarray
    scores: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray) -> "Signal":
        """Take a standardised assay, in which NaN marks a gap."""
        gaps = np.isnan(values)
        measured = ~gaps.all(axis=1)
        centred = np.where(gaps, 0, values)[measured] if gaps.any() else values
        components, edge = principal_components(centred, _MAX_COMPONENTS), noise_edge(centred)
        axes = components.axes[:, : max(1, (components.variances > edge).sum())]
        scores = np.full((len(values), axes.shape[1]), np.nan)
        scores[measured] = centred @ axes
        return cls(components.variances[0], edge, axes, scores)


def fit_fusion(assays: Sequence[np.ndarray | Signal]) -> Fusion:
    """Learn from standardised assays on the same samples, or from their signals."""
    signals = [one if isinstance(one, Signal) else Signal.of(one) for one in assays]
    axes, scores = [one.axes for one in signals], [one.scores for one in signals]
    first, edges = np.array([(one.first, one.edge) for one in signals]).T
    weights = np.sqrt((1 - edges / first).clip(_MIN_RELIABILITY) / first)
    noise = weights * np.sqrt(edges)
    noise_weights = weights * (noise[(first / edges).argmax()] / noise).clip(max=1)
    widths, n_components = np.array([part.shape for part in axes]).T
    covariance = _pairwise_covariance(np.hstack(scores))
    return Fusion(widths, weights, noise_weights, n_components, block_diag(*axes), covariance)


def _pairwise_covariance(scores: np.ndarray) -> np.ndarray:
    """Return a positive definite covariance from the samples that have both of each pair."""
    seen, filled = ~np.isnan(scores), np.nan_to_num(scores)
    squares = np.square(filled).T @ seen
    correlation = filled.T @ filled / np.maximum(np.sqrt(squares * squares.T), 1e-12)
    values, vectors = np.linalg.eigh(correlation)
    correlation = vectors * ((1 - _SHRINKAGE) * values.clip(0) + _SHRINKAGE) @ vectors.T
    spread = np.sqrt(squares.diagonal() / seen.sum(axis=0))
    return correlation * np.outer(spread, spread)
