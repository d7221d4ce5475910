"""Choose an assay's most variable features and put them on one scale."""

from typing import NamedTuple

import numpy as np

MIN_CARRIERS = 3
"""A feature needs this many values, and a binary one this many of each, or a tenth of them."""

LIMIT = 6.0
"""Standardised measurements are clipped here, so that no single value steers a fit."""


class Scaler(NamedTuple):
    """The chosen `columns` of one assay, with the training cohort's `centre` and `scale`."""

    columns: np.ndarray
    centre: np.ndarray
    scale: np.ndarray
    binary: bool

    def standardise(self, values: np.ndarray) -> np.ndarray:
        """Return the chosen columns, centred and scaled. Gaps stay NaN."""
        standard = ((values[:, self.columns] - self.centre) / self.scale).astype(np.float32)
        return standard if self.binary else standard.clip(-LIMIT, LIMIT)


def fit_scaler(values: np.ndarray, eligible: np.ndarray, max_features: int) -> Scaler:
    """Keep the eligible features with the largest sum of squares about their mean.

    For binary features that is a filter by frequency. They share one scale, because scaling each
    alone would magnify the rarest. Constant features are never kept, so none may remain.
    """
    seen = ~np.isnan(values)
    counts = seen.sum(axis=0)
    filled = np.where(seen, values, 0)
    totals = filled.sum(axis=0, dtype=float)
    centre = totals / np.maximum(counts, 1)
    deviations = (filled - centre.astype(np.float32)) * seen
    squares = np.einsum("ij,ij->j", deviations, deviations, dtype=float)
    variance = squares / np.maximum(counts, 1)
    usable = eligible & (counts >= MIN_CARRIERS) & (variance > 1e-12 * centre**2)
    binary = bool(((filled == 0) | (filled == 1)).all())
    if binary:
        usable &= np.minimum(totals, counts - totals) >= np.minimum(MIN_CARRIERS, counts / 10)
    ranked = np.flatnonzero(usable)[np.argsort(-squares[usable].astype(np.float32), kind="stable")]
    columns = np.sort(ranked[:max_features])
    variance = variance[columns]
    if binary and len(columns):
        variance[:] = variance.mean()
    return Scaler(columns, centre[columns], np.sqrt(variance), binary)
