"""Linear discriminant analysis from statistics of the classes alone.

Each class is normal, with its own mean and a covariance W Wᵀ + D that all classes share: a few
factors, and noise for each feature. Dropping a feature's row gives the exact model of the others,
so a classifier can be fitted for any features that a sample has, with no patient's data at hand.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy.special import fdtri, softmax

from raypipe.stats.pca import principal_components
from raypipe.stats.scaling import LIMIT, group_moments

MARKERS = 300
"""How many features of each assay a discriminant reads."""

WATCHED = 2000
"""How many of an assay's most variable features define its factors, and judge a sample."""

_FACTORS, _SAMPLES_PER_FACTOR = 20, 5
_RIDGE = 8.0
"""Added to the noise of a full set of markers, so that no factor is trusted to cancel exactly."""

_LEAST_VARIANCE, _LEAST_NOISE = 0.02, 0.1
_SHARPNESS = np.geomspace(1e-3, 3, 40)


class Discriminant(NamedTuple):
    """Axes on some `features`, along which the model's variance within a class is 1.

    Attributes
    ----------
    centre
        The features' mean over the classes' patients, which is the origin of the axes.
    axes, centroids
        Shapes ``(n_features, n_axes)`` and ``(n_classes, n_axes)``.
    quantiles
        How near each feature was to the best of those on offer, as a share of them.
    """

    features: np.ndarray
    centre: np.ndarray
    axes: np.ndarray
    centroids: np.ndarray
    quantiles: np.ndarray

    def scores(self, values: np.ndarray) -> np.ndarray:
        """Project standardised samples. A gap counts as the centre."""
        return np.nan_to_num(values[:, self.features] - self.centre) @ self.axes

    def log_likelihoods(self, values: np.ndarray, shrinkage: float) -> np.ndarray:
        """Return each sample's for each class, up to a constant of the sample."""
        centroids = shrinkage * self.centroids
        return self.scores(values) @ centroids.T - np.vecdot(centroids, centroids) / 2


@dataclass(frozen=True)
class ClassStatistics:
    """The model, with the features of all assays side by side. Assays are taken as independent.

    Attributes
    ----------
    assay
        The position of each feature's assay, rising.
    mean, scale
        What standardises each feature. The other fields are in those units.
    counts, centroids
        Each class's patients with a value, and their mean, shape ``(n_classes, n_features)``.
    loadings, noise
        W, with each assay's own factors in the same columns, and the diagonal of D.
    """

    assay: np.ndarray
    mean: np.ndarray
    scale: np.ndarray
    counts: np.ndarray
    centroids: np.ndarray
    loadings: np.ndarray
    noise: np.ndarray

    def marginal(self, features: np.ndarray) -> Self:
        """Return the model of some features."""
        by_row = {name: getattr(self, name)[features] for name in ("assay", "mean", "scale")}
        return replace(
            self,
            **by_row,
            counts=self.counts[:, features],
            centroids=self.centroids[:, features],
            loadings=self.loadings[features],
            noise=self.noise[features],
        )

    def merged(self, members: np.ndarray) -> Self:
        """Return the model of wider classes, each a row of `members` that marks the present ones.

        What told the merged classes apart becomes variation within a class.
        """
        weights = members.astype(np.float32)
        counts = weights @ self.counts
        totals = weights @ (self.counts * self.centroids)
        patients = counts.sum(axis=0).clip(1)
        centroids = np.where(counts > 0, totals / counts.clip(1), totals.sum(axis=0) / patients)
        joined = members[members.sum(axis=1) > 1].any(axis=0)
        spread = self.centroids[joined] - weights.T[joined] @ centroids
        loadings = np.hstack([self.loadings, (spread * np.sqrt(self.counts[joined] / patients)).T])
        return replace(self, counts=counts, centroids=centroids, loadings=loadings)

    def standardise(self, values: np.ndarray) -> np.ndarray:
        """Return values in the model's units. Gaps stay NaN."""
        return ((values - self.mean) / self.scale).clip(-LIMIT, LIMIT)

    @cached_property
    def shares(self) -> np.ndarray:
        """Each class's share of the patients."""
        sizes = self.counts.max(axis=1, initial=0) + 1e-9
        return sizes / sizes.sum()

    @cached_property
    def centre(self) -> np.ndarray:
        """Each feature's mean over all classes' patients."""
        return (self.counts * self.centroids).sum(axis=0) / self.counts.sum(axis=0).clip(1)

    @cached_property
    def within(self) -> np.ndarray:
        """Each feature's variance within a class."""
        return self.noise + np.vecdot(self.loadings, self.loadings)

    @cached_property
    def f_ratio(self) -> np.ndarray:
        """Each feature's one-way analysis of variance."""
        between = (self.counts * (self.centroids - self.centre) ** 2).sum(axis=0)
        return between / max(len(self.counts) - 1, 1) / self.within

    @cached_property
    def _ranking(self) -> np.ndarray:
        return np.lexsort((-self.f_ratio, self.assay))

    def factors(self, features: np.ndarray) -> np.ndarray:
        """Return the loadings of some features, with each assay's factors in columns of its own."""
        own = self.assay[features, None] == np.unique(self.assay[features])
        spread = own[:, :, None] * self.loadings[features, None].astype(float)
        spread = spread.reshape(len(features), own.shape[1] * self.loadings.shape[1])
        return spread[:, spread.any(axis=0)]

    def total_loadings(self, shares: np.ndarray) -> np.ndarray:
        """Return the loadings of one assay in a cohort with these shares of the classes."""
        between = (self.centroids - shares @ self.centroids).T * np.sqrt(shares)
        return np.hstack([between, self.loadings[:, self.loadings.any(axis=0)]])

    def discriminant(self, seen: np.ndarray, bias: np.ndarray | None = None) -> Discriminant:
        """Fit a classifier to the best markers among the features that are `seen`.

        `bias` is the variance of a platform's unknown error in each feature.
        """
        ranked = self._ranking[seen[self._ranking]]
        place = np.arange(len(ranked)) - np.searchsorted(self.assay[ranked], self.assay[ranked])
        markers = ranked[place < MARKERS]
        factors, centre = self.factors(markers), self.centre[markers]
        noise = self.noise[markers].astype(float) + (0 if bias is None else bias[markers])
        centroids = self.centroids[:, markers] - centre
        # James-Stein shrinkage of each feature's differences, then Woodbury's identity.
        ridge = _RIDGE * min(len(markers) / MARKERS, 1)
        kept = (1 - 1 / self.f_ratio[markers].clip(1e-6)).clip(0.01)
        axes = ((centroids[1:] - centroids[:1]) * kept / (noise + ridge)).T
        weighted = factors / (noise + ridge)[:, None]
        inner = np.eye(factors.shape[1]) + factors.T @ weighted
        axes -= weighted @ np.linalg.solve(inner, factors.T @ axes)
        loaded = factors.T @ axes
        variances, turn = np.linalg.eigh(loaded.T @ loaded + (axes.T * noise) @ axes)
        real = variances > 1e-9 * variances.max(initial=0)
        axes = axes @ turn[:, real] / np.sqrt(variances[real])
        quantiles = (place + 0.5) / np.bincount(self.assay[ranked])[self.assay[ranked]]
        return Discriminant(markers, centre, axes, centroids @ axes, quantiles[place < MARKERS])

    def separation(self, discriminant: Discriminant) -> float:
        """Return the classes' variance along the axes, less what picking from noise would give."""
        markers, freedom = discriminant.features, max(len(self.counts) - 1, 1)
        left = (self.counts[:, markers].sum(axis=0) - len(self.counts)).clip(1)
        by_chance = fdtri(freedom, left, 1 - discriminant.quantiles).clip(1) - 1
        real = 1 - by_chance.sum() / max((self.f_ratio[markers].clip(1) - 1).sum(), 1e-9)
        return float(discriminant.centroids.var(axis=0).sum() * max(real, 0.01))


def fit_statistics(
    assays: Sequence[np.ndarray], mean: np.ndarray, scale: np.ndarray, members: np.ndarray
) -> ClassStatistics:
    """Fit the model to standardised assays. `members` is boolean, ``(n_classes, n_samples)``."""
    assay = np.repeat(np.arange(len(assays)), [values.shape[1] for values in assays])
    fits = [_fit_assay(values, scale[assay == i], members) for i, values in enumerate(assays)]
    counts, centroids, loadings, noise = (
        np.concatenate(part, axis=-1, dtype=np.float32) for part in zip(*fits, strict=True)
    )
    return ClassStatistics(assay, mean, scale, counts, centroids, loadings.T.copy(), noise)


def _fit_assay(
    values: np.ndarray, scale: np.ndarray, members: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    counts, centroids, variances = group_moments(values, members)
    freedom = (counts.sum(axis=0) - (counts > 0).sum(axis=0)).clip(1)
    within = (counts * variances).sum(axis=0) / freedom + _LEAST_VARIANCE
    measured = ~np.isnan(values).all(axis=1) & members.any(axis=0)
    residuals = values[measured] - centroids.astype(np.float32)[members[:, measured].argmax(axis=0)]
    residuals[np.isnan(residuals)] = 0
    residuals /= np.sqrt(within, dtype=np.float32)
    loadings = np.zeros((_FACTORS, len(within)))
    found = _factor_loadings(residuals, np.argsort(-scale)[:WATCHED], freedom.max())
    loadings[: len(found)] = found * np.sqrt(within)
    noise = np.maximum(within - np.square(loadings).sum(axis=0), _LEAST_NOISE * within)
    return counts, centroids, loadings, noise


def _factor_loadings(residuals: np.ndarray, watched: np.ndarray, freedom: float) -> np.ndarray:
    """Return the principal components that stand above noise, at their true strength.

    A sample eigenvalue is too large, and its vector is off the true one. Both are known functions
    of the ratio of features to samples (Donoho, Gavish and Johnstone 2018, Frobenius loss).
    """
    most = min(_FACTORS, int(freedom) // _SAMPLES_PER_FACTOR, len(watched) // 4)
    if not most or not residuals[:, watched].any():
        return residuals[:0]
    # No patient counts for more than a typical one, so that no factor is one patient's values.
    lengths = np.linalg.norm(residuals[:, watched], axis=1, keepdims=True)
    residuals = residuals / np.maximum(lengths / max(np.median(lengths), 1e-6), 1)
    chosen = residuals[:, watched]
    scores = chosen @ principal_components(chosen, most).axes
    squares = np.square(scores).sum(axis=0, dtype=float)
    total, ratio = np.square(chosen).sum(dtype=float), len(watched) / freedom
    real = np.zeros(len(squares), bool)
    for _ in range(5):  # Each factor found lowers the noise, above which more may stand.
        cells = (freedom - real.sum()) * (len(watched) - real.sum())
        found = squares / freedom / max((total - squares[real].sum()) / cells, 1e-6)
        real = found > (1 + np.sqrt(ratio)) ** 2
    found, half = found[real], (found[real] + 1 - ratio) / 2
    spike = half + np.sqrt((half**2 - found).clip(0)) - 1
    cosine = ((1 - ratio / spike**2) / (1 + ratio / spike)).clip(0)
    weights = scores[:, real] * np.sqrt(spike * cosine / found / squares[real] / freedom)
    return weights.T.astype(np.float32) @ residuals


class HeldOut(NamedTuple):
    """How a discriminant of some `separation` did on patients that it was not fitted to.

    Attributes
    ----------
    shrinkage, variance
        Where they lay, as a share of the way to their centroid, and their variance about that.
    sharpness
        The factor on the log-likelihoods with which the mean confidence is the share that is right.
    accuracy
        Balanced over the classes.
    """

    separation: float
    shrinkage: float
    variance: float
    sharpness: float
    accuracy: float


class Trial(NamedTuple):
    """A fold's held-out scores s and centroids c, as s · c and c · c for each class, and s · s."""

    rows: np.ndarray
    products: np.ndarray
    centroid_squares: np.ndarray
    squares: np.ndarray

    @classmethod
    def of(cls, discriminant: Discriminant, values: np.ndarray, rows: np.ndarray) -> Self:
        """Score those of `rows` that have a fair part of the discriminant's features."""
        chosen = values[np.ix_(rows, discriminant.features)]
        has = (~np.isnan(chosen)).sum(axis=1)
        enough = has > np.max(has, initial=0) / 4
        scores = np.nan_to_num(chosen[enough] - discriminant.centre) @ discriminant.axes
        centroids = discriminant.centroids
        lengths = np.tile(np.vecdot(centroids, centroids), (len(scores), 1))
        return cls(rows[enough], scores @ centroids.T, lengths, np.vecdot(scores, scores))


def summarise(
    trials: Sequence[Trial], classes: np.ndarray, staying: np.ndarray, separation: float
) -> HeldOut:
    """Pool the folds. `staying` is each patient's chance of the same class in another run."""
    rows, products, lengths, squares = map(np.concatenate, zip(*trials, strict=True))
    k = products.shape[1]
    if not len(rows):
        return HeldOut(separation, 0, 1, 0, 1 / k)
    own = classes[rows, None] == np.arange(k)
    shrinkage = np.clip(products[own].sum() / max(lengths[own].sum(), 1e-12), 0, 1)
    likelihoods = shrinkage * products - shrinkage**2 * lengths / 2
    variance = np.mean(squares - 2 * likelihoods[own]) / max(k - 1, 1)
    hit = likelihoods.argmax(axis=1) == classes[rows]
    right = np.where(hit, staying[rows], (1 - staying[rows]) / max(k - 1, 1))
    stated = softmax(_SHARPNESS[:, None, None] * likelihoods, axis=2).max(axis=2).mean(axis=1)
    # Half an error is assumed, so that a few patients, all of them right, do not give certainty.
    sharpness = np.interp((right.sum() + 0.5) / (len(rows) + 1), stated, _SHARPNESS)
    sizes = own.sum(axis=0)
    accuracy = np.mean((hit @ own.astype(float))[sizes > 0] / sizes[sizes > 0])
    return HeldOut(separation, shrinkage, max(variance, 0.1), sharpness, accuracy)


def interpolate(curve: np.ndarray, separation: float) -> HeldOut:
    """Read a curve, with a row of `HeldOut` for each set of features that was tried."""
    chance = [0, 0, curve[-1, 2], 0, 0]
    points = np.vstack([chance, curve[np.argsort(curve[:, 0], kind="stable")]])
    # Accuracy rises with the distance between classes, which is the root of the separation.
    at, known = np.sqrt(separation), np.sqrt(points[:, 0])
    return HeldOut(*(float(np.interp(at, known, column)) for column in points.T))
