"""Ranks, Spearman's correlation, contrasts between clusters and q-values. NaN marks a gap."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import digamma, stdtr, stdtrit, zeta

from raypipe.stats.scaling import group_moments


class _Ties(NamedTuple):
    """The runs of equal values in the sorted rows: each one's row, first place and length."""

    row: np.ndarray
    first: np.ndarray
    length: np.ndarray
    order: np.ndarray
    gaps: np.ndarray

    @property
    def rank(self) -> np.ndarray:
        return self.first + (self.length - 1) / 2

    def spread(self, by_run: np.ndarray) -> np.ndarray:
        """Give every value the number of its run."""
        result = np.empty(self.gaps.shape, np.float32)
        ordered = by_run.astype(np.float32).repeat(self.length).reshape(result.shape)
        np.put_along_axis(result, self.order, ordered, axis=1)
        result[self.gaps] = np.nan
        return result


def ranks(values: np.ndarray) -> np.ndarray:
    """Return each value's rank in its row, from 0. Ties share their mean rank."""
    ties = _ties(values)
    return ties.spread(ties.rank)


def leading(values: np.ndarray, count: int) -> np.ndarray:
    """Return the columns of each row's `count` largest values, the largest first."""
    count = min(count, values.shape[1])
    columns = np.sort(np.argpartition(-values, count - 1, axis=1)[:, :count], axis=1)
    order = np.argsort(-np.take_along_axis(values, columns, axis=1), axis=1, kind="stable")
    return np.take_along_axis(columns, order, axis=1)


def match_quantiles(values: np.ndarray, quantiles: np.ndarray) -> np.ndarray:
    """Replace each value by the reference quantile at its rank in its row.

    Ties share their mean rank, except at the row's minimum: what was not detected stays at the
    bottom, however much else was not.
    """
    ties = _ties(values)
    highest = np.maximum((~ties.gaps).sum(axis=1) - 1, 1)
    share = np.where(ties.first == 0, 0, ties.rank) / highest[ties.row]
    return ties.spread(np.interp(share, np.linspace(0, 1, len(quantiles)), quantiles))


def _ties(values: np.ndarray) -> _Ties:
    values = np.add(values, 0, dtype=np.float32, order="C")  # A copy, in which −0 is 0.
    gaps, width = np.isnan(values), values.shape[1]
    values[gaps] = np.inf
    # Sorting integers that pack a value above its position is several times faster than argsort.
    bits = values.view(np.int32)
    packed = (bits ^ ((bits >> 31) & 0x7FFFFFFF)).astype(np.int64) << 32
    packed |= np.arange(width)
    packed.sort(axis=1)
    ordered = packed >> 32
    starts = np.ones(values.shape, bool)
    starts[:, 1:] = ordered[:, 1:] != ordered[:, :-1]
    first = np.flatnonzero(starts)
    row = np.repeat(np.arange(len(values)), starts.sum(axis=1))
    packed &= 0xFFFFFFFF
    return _Ties(row, first - row * width, np.diff(first, append=values.size), packed, gaps)


def q_values(p_values: ArrayLike) -> np.ndarray:
    """Adjust one family by Benjamini and Hochberg's method. NaN is no test, and stays NaN."""
    adjusted = np.array(p_values, float)
    order = np.argsort(adjusted)[: (~np.isnan(adjusted)).sum()][::-1]
    scaled = adjusted[order] * (len(order) / np.arange(len(order), 0, -1))
    adjusted[order] = np.minimum.accumulate(scaled)
    return adjusted


class Association(NamedTuple):
    """An effect and its t statistic, with features in columns, and each feature's `freedom`."""

    effect: np.ndarray
    t: np.ndarray
    freedom: np.ndarray

    @property
    def p_values(self) -> np.ndarray:
        """Two-sided and nominal: blind to the features having shaped the factors or clusters."""
        return 2 * stdtr(self.freedom, -np.abs(self.t))

    def below(self, level: float) -> np.ndarray:
        """Return ``p_values < level`` without the cost of the p-values."""
        freedom, which = np.unique(self.freedom, return_inverse=True)
        return np.abs(self.t) > -stdtrit(freedom, level / 2)[which]


def spearman(factors: np.ndarray, features: np.ndarray, *, ranked: bool = False) -> Association:
    """Correlate the ranks of each factor and feature, over the samples that have the feature.

    A factor is ranked once, over all samples, so with scattered gaps ρ is a close approximation.
    Factors that serve many blocks of features may be given as their `ranks`, with `ranked` set.
    """
    seen = ~np.isnan(features)
    counts = seen.sum(axis=0, dtype=np.float32)
    x = (factors.T if ranked else ranks(factors.T)) - (len(factors) - 1) / 2
    y = np.nan_to_num(ranks(features.T) - (counts[:, None] - 1) / 2, copy=False)
    x_squares = np.vecdot(x, x)[:, None]
    if not seen.all():
        x_squares = x**2 @ seen - (x @ seen) ** 2 / counts.clip(1)
    rho = x @ (y / np.sqrt(np.vecdot(y, y).clip(1e-9))[:, None]).T
    rho = (rho / np.sqrt(x_squares.clip(1e-9))).clip(-1, 1)
    freedom = (counts - 2).clip(1)
    return Association(rho, rho * np.sqrt(freedom / (1 - rho**2).clip(1e-12)), freedom)


def contrasts(groups: np.ndarray, features: np.ndarray, *, moderated: bool = False) -> Association:
    """Compare each group, in sorted order, with all others by a t-test of the means' difference.

    Student's t is 0 with under two values on a side. The `moderated` t is limma's (Smyth 2004),
    which draws each feature's variance towards those of the others, and is NaN with none on a side.
    """
    inside, means, variances = group_moments(features, groups == np.unique(groups)[:, None])
    counts = inside.sum(axis=0)
    outside, centred = counts - inside, means - (inside * means).sum(axis=0) / counts.clip(1)
    centred[
        :, np.abs(inside * centred).sum(axis=0) <= 1e-12 * np.abs(inside * means).sum(axis=0)
    ] = 0
    smaller, balance = np.minimum(inside, outside), inside * outside / counts.clip(1)
    difference = np.where(smaller >= 1, centred * counts / outside.clip(1), 0)
    squares = (inside * (variances + centred**2)).sum(axis=0) - balance * difference**2
    if moderated:
        residual = counts - (inside > 0) - (outside > 0)
        variance, freedom = np.stack(list(map(_moderate, squares.clip(0), residual)), axis=1)
        difference[smaller < 1] = np.nan
    else:
        freedom = (counts - 2).clip(1)
        variance, difference = squares / freedom, difference * (smaller >= 2)
    return Association(difference, difference * np.sqrt(balance / variance.clip(1e-24)), freedom)


def _moderate(squares: np.ndarray, freedom: np.ndarray) -> np.ndarray:
    """Return the posterior variances and their degrees of freedom, as limma's `eBayes` does.

    The prior is the scaled F distribution with the mean and variance of the log variances.
    """
    variances, known = squares / freedom.clip(1), freedom > 0
    if known.sum() < 2:
        return np.array([np.where(known, variances, np.nan), freedom])
    floored = variances[known].clip(1e-5 * (np.median(variances[known]) or 1))
    halves, which = np.unique(freedom[known] / 2, return_inverse=True)
    logs = np.log(floored) - (digamma(halves) - np.log(halves))[which]
    excess = logs.var(ddof=1) - zeta(2, halves)[which].mean()
    if excess <= 0:
        return np.array(np.broadcast_arrays(floored.mean(), np.full(len(freedom), freedom.sum())))
    half = 0.5 + 1 / excess
    for _ in range(50):  # Newton's method inverts the trigamma function, which is ζ(2, ·).
        value = zeta(2, half)
        half += (step := value * (value / excess - 1) / (2 * zeta(3, half)))
        if abs(step) < 1e-12 * half:
            break
    prior = np.exp(logs.mean() + digamma(half) - np.log(half))
    total = freedom + 2 * half
    return np.array([(squares + 2 * half * prior) / total, np.minimum(total, freedom.sum())])
