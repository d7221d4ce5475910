"""Linear discriminant analysis from statistics of the classes alone.

Each class is normal, with its own mean and a covariance W Wᵀ + D that all classes share: a few
factors, and noise for each feature. Dropping a feature's row gives the exact model of the others,
so a classifier can be fitted for any features that a sample has, with no patient's data at hand.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
from scipy.special import fdtri

from raypipe.stats.matching import equal_rows
from raypipe.stats.pca import principal_components
from raypipe.stats.scaling import LIMIT, group_moments

MARKERS = 300
"""How many features of each assay a discriminant reads."""

WATCHED = 2000
"""How many of an assay's most variable features define its factors, and judge a sample."""

_FACTORS, _SAMPLES_PER_FACTOR = 20, 5
_RIDGE = 8.0
"""Added to the noise of a full set of markers, so that no factor is trusted to cancel exactly.

With fewer patients than markers it grows as their ratio, as the error of a sample covariance does.
"""

_LEAST_VARIANCE, _LEAST_NOISE = 0.02, 0.1
_SHARPNESS = np.geomspace(1e-3, 3, 40, dtype=np.float32)

BLOCK = 1024
"""How many samples are worked on at once, so that no step copies a large cohort."""


def alike_rows(patterns: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the positions of equal rows, in blocks that are small enough to copy."""
    _, kind, counts = equal_rows(patterns)
    for rows in np.split(np.argsort(kind, kind="stable"), counts.cumsum()[:-1]):
        yield from (rows[start : start + BLOCK] for start in range(0, len(rows), BLOCK))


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
        standard = values - self.mean
        standard /= self.scale
        return standard.clip(-LIMIT, LIMIT, out=standard)

    @cached_property
    def shares(self) -> np.ndarray:
        """Each class's share of the patients."""
        sizes = self.counts.max(axis=1, initial=0) + 1e-9
        return sizes / sizes.sum()

    @cached_property
    def patients(self) -> float:
        """How many patients the model was fitted to."""
        return float(self.counts.sum(axis=0).max(initial=1))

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

    @cached_property
    def _kept(self) -> np.ndarray:
        return (1 - 1 / self.f_ratio.clip(1e-6)).clip(0.01)

    @cached_property
    def _used_loadings(self) -> np.ndarray:
        return self.loadings[:, self.loadings.any(axis=0)].astype(float, order="C")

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
        edges = [0, *np.flatnonzero(np.diff(self.assay[ranked])) + 1, len(ranked)]
        parts = [self._contrasts(ranked[start:end], bias) for start, end in pairwise(edges)]
        markers, axes, quantiles, covariances = zip(*parts, strict=True)
        markers, axes, quantiles = map(np.concatenate, (markers, axes, quantiles))
        variances, turn = np.linalg.eigh(sum(covariances))
        real = variances > 1e-9 * variances.max(initial=0)
        axes, centre = axes @ (turn[:, real] / np.sqrt(variances[real])), self.centre[markers]
        centroids = (self.centroids[:, markers] - centre) @ axes
        return Discriminant(markers, centre, axes, centroids, quantiles)

    def _contrasts(self, ranked: np.ndarray, bias: np.ndarray | None) -> tuple[np.ndarray, ...]:
        """Return one assay's markers, axes from the first class, quantiles and axes' covariance."""
        markers = ranked[:MARKERS]
        factors, centroids = self._used_loadings[markers], self.centroids[:, markers]
        noise = self.noise[markers].astype(float) + (0 if bias is None else bias[markers])
        ridged = noise + _RIDGE * len(markers) / MARKERS * max(len(markers) / self.patients, 1)
        # James-Stein shrinkage of each feature's differences, then Woodbury's identity.
        axes = ((centroids[1:] - centroids[:1]) * self._kept[markers] / ridged).T
        weighted = factors / ridged[:, None]
        inner = np.eye(factors.shape[1]) + factors.T @ weighted
        axes -= weighted @ np.linalg.solve(inner, factors.T @ axes)
        loaded, quantiles = factors.T @ axes, (np.arange(len(markers)) + 0.5) / max(len(ranked), 1)
        return markers, axes, quantiles, loaded.T @ loaded + (axes.T * noise) @ axes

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


def trial(discriminant: Discriminant, values: np.ndarray) -> np.ndarray:
    """Score held-out patients, as s · c and c · c for each class's centroid c, and then s · s.

    The row of a patient who lacks most of the discriminant's features is NaN.
    """
    centred = values[:, discriminant.features] - discriminant.centre
    gaps, centroids = np.isnan(centred), discriminant.centroids
    centred[gaps] = 0
    scores, has = centred @ discriminant.axes, gaps.shape[1] - gaps.sum(axis=1)
    found, k = np.empty((len(values), 2 * len(centroids) + 1)), len(centroids)
    found[:, :k], found[:, k:-1] = scores @ centroids.T, np.vecdot(centroids, centroids)
    found[:, -1] = np.vecdot(scores, scores)
    found[has <= has.max(initial=0) / 4] = np.nan
    return found


def summarise(
    trials: np.ndarray, classes: np.ndarray, staying: np.ndarray, separation: float
) -> HeldOut:
    """Pool the rows of `trial`. `staying` is each one's chance of the same class in another run."""
    rows, k = np.flatnonzero(~np.isnan(trials[:, -1])), trials.shape[1] // 2
    if not len(rows):
        return HeldOut(separation, 0, 1, 0, 1 / k)
    products, lengths, squares = trials[rows, :k], trials[rows, k:-1], trials[rows, -1]
    own = classes[rows, None] == np.arange(k)
    shrinkage = np.clip(products[own].sum() / max(lengths[own].sum(), 1e-12), 0, 1)
    likelihoods = shrinkage * products - shrinkage**2 * lengths / 2
    variance = np.mean(squares - 2 * likelihoods[own]) / max(k - 1, 1)
    hit = likelihoods.argmax(axis=1) == classes[rows]
    right = np.where(hit, staying[rows], (1 - staying[rows]) / max(k - 1, 1))
    behind = np.ascontiguousarray(likelihoods.T - likelihoods.max(axis=1), np.float32)
    stated = (1 / np.exp(_SHARPNESS[:, None, None] * behind).sum(axis=1)).mean(axis=1)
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
