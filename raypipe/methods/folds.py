"""Folds for cross-validation, and scaling that sees only the training fold."""

import numpy as np


def stratified_folds(strata: np.ndarray, n_folds: int, rng: np.random.Generator) -> np.ndarray:
    """Return which samples each fold holds out, shape ``(n_folds, n_samples)``.

    Every stratum is shuffled and dealt out evenly, however small it is.
    """
    order = np.lexsort((rng.random(len(strata)), strata))
    return order.argsort() % n_folds == np.arange(n_folds)[:, None]


def standardise(values: np.ndarray, training: np.ndarray | slice = slice(None)) -> np.ndarray:
    """Scale columns by the mean and spread of the `training` rows. Constant ones become 0."""
    spread = values[training].std(axis=0, dtype=float)
    return (values - values[training].mean(axis=0)) / np.where(spread > 1e-10, spread, np.inf)
