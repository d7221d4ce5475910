"""Correction for a known batch: each batch's mean and spread are moved to the cohort's."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from raypipe.data.audit import listing
from raypipe.errors import InputError

MIN_BATCH = 3
# A batch's variance is shrunk towards the pooled one as if by this many more samples.
_PRIOR_SAMPLES = 20


@dataclass(frozen=True)
class BatchEffects:
    """A linear map for each batch and feature; both arrays are ``(n_batches, n_features)``."""

    names: list[str]
    gain: np.ndarray
    shift: np.ndarray

    def remove(self, values: np.ndarray, batches: np.ndarray) -> np.ndarray:
        """Correct samples, shape ``(n_samples, n_features)``, given the name of each's batch."""
        codes = pd.Index(self.names).get_indexer(pd.Index(batches))
        if (codes < 0).any():
            raise InputError(
                f"Batch {batches[codes < 0][0]!r} was not in the fitted cohort, so it cannot be "
                f"corrected. The known batches are {listing(self.names)}."
            )
        return values * self.gain[codes] + self.shift[codes]


def fit_batch_effects(values: np.ndarray, batches: np.ndarray) -> BatchEffects:
    """Estimate the effects. A batch with too few values of a feature is left as it is."""
    names, codes = np.unique(batches, return_inverse=True)
    groups = pd.DataFrame(values, dtype=np.float64).groupby(codes)
    count = groups.count().to_numpy()
    count = np.where(count >= MIN_BATCH, count, 0)
    mean, variance = groups.mean().fillna(0).to_numpy(), groups.var().fillna(0).to_numpy()
    freedom = np.maximum(count - 1, 0)
    centre = (count * mean).sum(axis=0) / np.maximum(count.sum(axis=0), 1)
    pooled = (freedom * variance).sum(axis=0) / np.maximum(freedom.sum(axis=0), 1)
    shrunk = (freedom * variance + _PRIOR_SAMPLES * pooled) / (freedom + _PRIOR_SAMPLES)
    gain = np.sqrt(np.divide(pooled, shrunk, out=np.ones_like(shrunk), where=shrunk > 0))
    shift = np.where(count > 0, centre - gain * mean, 0)
    return BatchEffects(names.tolist(), gain.astype(np.float32), shift.astype(np.float32))


def require_correctable(batches: pd.Series, known: pd.DataFrame, source: str) -> None:
    """Refuse batches that are unknown, tiny, or the same thing as one of the `known` classes."""
    start = f"{source}: the batch column {batches.name!r}"
    if batches.isna().any():
        raise InputError(
            f"{start} has no value for {listing(batches.index[batches.isna()])}. Fill it in, or "
            "leave those samples out with `samples.exclude`."
        )
    sizes = batches.value_counts().sort_index()
    if (sizes < MIN_BATCH).any():
        raise InputError(
            f"{start} has batches of fewer than {MIN_BATCH} samples "
            f"({listing(sizes.index[sizes < MIN_BATCH])}), whose effect cannot be told from the "
            "samples' own biology. Merge them, leave them out, or remove `batch`."
        )
    for label, classes in known.items():
        table = pd.crosstab(batches, classes)
        if table.shape[1] > 1 and ((table > 0).sum(axis=1) <= 1).all():
            raise InputError(
                f"{start} is confounded with {label!r}: each batch holds one class only, so a "
                "correction would erase the difference between the classes. Remove `batch`."
            )
