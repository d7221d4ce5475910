"""Harrell's concordance index, from pairs of patients whose order of events is known."""

import numpy as np

from raypipe.methods.survival import FollowUp


def comparable_pairs(follow_up: FollowUp) -> np.ndarray:
    """Return whether j was at risk at i's event and outlived it, ``(n_events, n_patients)``."""
    when = follow_up.time[follow_up.event, None]
    pairs = (follow_up.time > when) | ((follow_up.time == when) & ~follow_up.event)
    return pairs if follow_up.entry is None else pairs & (follow_up.entry < when)


def pair_counts(
    risks: np.ndarray, follow_up: FollowUp, weights: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Count the concordant pairs, a tie in risk as half, and the comparable pairs.

    The index is their ratio. Adding the counts of several folds compares no patients across folds.

    Parameters
    ----------
    risks
        Higher for an earlier event, shape ``(n_models, n_patients)``.
    weights
        How often each patient counts in each resample, shape ``(n_resamples, n_patients)``.

    Returns
    -------
    Shapes ``(n_models, n_resamples)`` and ``(n_resamples,)``; one resample without `weights`.
    """
    counts = np.ones((1, len(follow_up))) if weights is None else weights.astype(float)
    pairs = comparable_pairs(follow_up)

    def total(scores: np.ndarray) -> np.ndarray:
        return np.vecdot(counts[:, follow_up.event] @ scores, counts)

    ordered = (np.sign(risk[follow_up.event, None] - risk) for risk in risks)
    return np.array([total(pairs * (sign + 1) / 2) for sign in ordered]), total(pairs)
