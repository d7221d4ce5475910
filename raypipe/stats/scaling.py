"""Column statistics, standardisation and the choice of the most variable features."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

MIN_CARRIERS = 3
"""A feature needs this many values, and a binary one this many of each, or a tenth of them."""

LIMIT = 6.0
"""Standardised measurements are clipped here, so that no single value steers a fit."""

_BLOCK_CELLS = 2**18
_ROUNDING = 1e-12
_NO_VARIANCE = 1e-20


class Moments(NamedTuple):
    """Of each column, over the rows that have a value. Both moments are 0 if none has."""

    counts: np.ndarray
    mean: np.ndarray
    variance: np.ndarray


def row_blocks(values: np.ndarray) -> Iterator[np.ndarray]:
    """Yield views of successive rows, each small enough to copy."""
    step = max(1, _BLOCK_CELLS // max(1, values.shape[1]))
    return (values[start : start + step] for start in range(0, len(values), step))


def moments(values: np.ndarray) -> Moments:
    """Return the columns' moments. NaN marks a gap, and a constant's variance is exactly 0."""
    count, total, squares = np.zeros((3, values.shape[1]))
    for block in row_blocks(values):
        gaps = np.isnan(block)
        filled = np.where(gaps, 0, block) if gaps.any() else block
        count += len(block) - gaps.sum(axis=0, dtype=np.int32)
        total += filled.sum(axis=0, dtype=np.float64)
        squares += np.einsum("ij,ij->j", filled, filled, dtype=np.float64)
    return _from_sums(count, total, squares)


def group_moments(values: np.ndarray, members: np.ndarray) -> Moments:
    """Return the moments within each group, with shape ``(n_groups, n_columns)``.

    `members` is boolean, ``(n_groups, n_rows)``, and groups may overlap. As in `moments`, the
    variance divides by the count.
    """
    found = np.zeros((3, len(members), values.shape[1]))
    start = 0
    for block in row_blocks(values):
        weights, gaps = members[:, start : start + len(block)].astype(float), np.isnan(block)
        filled = block.astype(float)
        filled[gaps] = 0
        found[0] += weights @ ~gaps if gaps.any() else weights.sum(axis=1, keepdims=True)
        found[1] += weights @ filled
        found[2] += weights @ np.square(filled, out=filled)
        start += len(block)
    return _from_sums(*found)


def _from_sums(count: np.ndarray, total: np.ndarray, squares: np.ndarray) -> Moments:
    mean = total / np.maximum(count, 1)
    variance = squares / np.maximum(count, 1) - mean**2
    return Moments(count, mean, np.where(variance > _ROUNDING * mean**2, variance, 0))


def mean_and_sd(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return what turns the columns into z-scores, in their own type. A constant's SD is 1."""
    _, mean, variance = moments(values)
    sd = np.where(variance > 0, np.sqrt(variance), 1)
    return mean.astype(values.dtype), sd.astype(values.dtype)


def standardise(values: np.ndarray, training: np.ndarray | slice = slice(None)) -> np.ndarray:
    """Return z-scores by the mean and SD of the `training` rows.

    Gaps stay NaN, constant columns become 0, and float32 stays float32.
    """
    _, mean, variance = moments(values[training])
    sd = np.where(variance > _NO_VARIANCE, np.sqrt(variance), np.inf)
    precision = np.float32 if values.dtype == np.float32 else np.float64
    return (values - mean.astype(precision)) / sd.astype(precision)


def directions(rows: np.ndarray) -> np.ndarray:
    """Return the rows scaled to length 1. A row of zeros stays as it is."""
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    return rows / np.where(lengths > 0, lengths, 1)


class Scaler(NamedTuple):
    """The chosen `columns` of one assay, with the training cohort's `centre` and `scale`."""

    columns: np.ndarray
    centre: np.ndarray
    scale: np.ndarray
    binary: bool

    def standardise(self, values: np.ndarray) -> np.ndarray:
        """Return the chosen columns, centred and scaled. Gaps stay NaN."""
        standard, start = np.empty((len(values), len(self.columns)), np.float32), 0
        for block in row_blocks(values):
            own = standard[start : (start := start + len(block))]
            np.divide(block.take(self.columns, axis=1) - self.centre, self.scale, out=own)
        return standard if self.binary else standard.clip(-LIMIT, LIMIT, out=standard)


def fit_scaler(values: np.ndarray, eligible: np.ndarray, max_features: int) -> Scaler:
    """Keep the eligible features with the largest sum of squares about their mean.

    For binary features that is a filter by frequency. They share one scale, because scaling each
    alone would magnify the rarest. Constant features are never kept, so none may remain.
    """
    counts, centre, variance = moments(values)
    usable, squares = eligible & (counts >= MIN_CARRIERS) & (variance > 0), variance * counts
    binary = all(
        ((block == 0) | (block == 1) | np.isnan(block)).all() for block in row_blocks(values)
    )
    if binary:
        carriers = np.rint(np.minimum(centre, 1 - centre) * counts)
        usable &= carriers >= np.minimum(MIN_CARRIERS, counts / 10)
    ranked = np.flatnonzero(usable)[np.argsort(-squares[usable].astype(np.float32), kind="stable")]
    columns = np.sort(ranked[:max_features])
    variance = variance[columns]
    if binary and len(columns):
        variance[:] = variance.mean()
    return Scaler(columns, centre[columns], np.sqrt(variance), binary)


def stratified_folds(strata: np.ndarray, n_folds: int, rng: np.random.Generator) -> np.ndarray:
    """Return which samples each fold holds out, shape ``(n_folds, n_samples)``.

    Every stratum is shuffled and spread evenly over the folds, however small it is.
    """
    order = np.lexsort((rng.random(len(strata)), strata))
    return order.argsort() % n_folds == np.arange(n_folds)[:, None]
