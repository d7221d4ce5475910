"""Ranks, Spearman's correlation and contrasts between clusters. NaN marks a gap."""

from typing import NamedTuple

import numpy as np
from scipy.special import stdtr, stdtrit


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


def spearman(factors: np.ndarray, features: np.ndarray) -> Association:
    """Correlate the ranks of each factor and feature, over the samples that have the feature.

    A factor is ranked once, over all samples, so with scattered gaps ρ is a close approximation.
    """
    seen = ~np.isnan(features)
    counts = seen.sum(axis=0, dtype=np.float32)
    x = ranks(factors.T) - (len(factors) - 1) / 2
    y = np.nan_to_num(ranks(features.T) - (counts[:, None] - 1) / 2, copy=False)
    x_squares = np.vecdot(x, x)[:, None]
    if not seen.all():
        x_squares = x**2 @ seen - (x @ seen) ** 2 / counts.clip(1)
    rho = x @ (y / np.sqrt(np.vecdot(y, y).clip(1e-9))[:, None]).T
    rho = (rho / np.sqrt(x_squares.clip(1e-9))).clip(-1, 1)
    freedom = (counts - 2).clip(1)
    return Association(rho, rho * np.sqrt(freedom / (1 - rho**2).clip(1e-12)), freedom)


def contrasts(groups: np.ndarray, features: np.ndarray) -> Association:
    """Compare each group, in sorted order, with all others by Student's t-test.

    The effect is the difference in means. With under two values on a side, t is 0.
    """
    seen = ~np.isnan(features)
    counts = seen.sum(axis=0)
    filled = np.nan_to_num(features.astype(float))
    centred = (filled - filled.sum(axis=0) / counts.clip(1)) * seen
    members = (groups == np.unique(groups)[:, None]).astype(float)
    inside = members @ seen
    balance = (inside * (counts - inside) / counts.clip(1)).clip(1e-12)
    testable = (inside >= 2) & (counts - inside >= 2)
    difference = np.where(testable, members @ centred / balance, 0)
    freedom = (counts - 2).clip(1)
    variance = ((centred**2).sum(axis=0) - balance * difference**2) / freedom
    t = difference * np.sqrt(balance / variance.clip(1e-24))
    return Association(difference, t, freedom)
