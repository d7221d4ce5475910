"""maui's published rule: a cell line whose nearest neighbours are all cell lines is rejected."""

import numpy as np
from scipy.spatial.distance import cdist

NEIGHBOURS = 5
SWEEP = np.arange(1, 21)
DRAWS = 100
CONTAMINANTS = 60


def closer_lines(lines: np.ndarray, tumours: np.ndarray) -> np.ndarray:
    """Return whether line j is nearer to line i than any tumour is, ``(n_lines, n_lines)``.

    A line's k nearest neighbours are all lines if its row holds k or more.
    """
    closer = cdist(lines, lines) < cdist(lines, tumours).min(axis=1, keepdims=True)
    np.fill_diagonal(closer, False)
    return closer


def tumour_share(lines: np.ndarray, tumours: np.ndarray) -> np.ndarray:
    """Return the share of tumours among each line's five nearest neighbours."""
    between = cdist(lines, lines)
    np.fill_diagonal(between, np.inf)
    order = np.argsort(np.hstack([cdist(lines, tumours), between]), axis=1, kind="stable")
    return (order[:, :NEIGHBOURS] < len(tumours)).mean(axis=1)


def contaminant_draws(
    closer: np.ndarray, foreign: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Add random `foreign` lines to all the others, many times over, and apply the rule.

    Returns
    -------
    Which lines each draw holds and which of them it rejects, both ``(n_draws, n_lines)``.
    """
    present = np.tile(~foreign, (DRAWS, 1))
    drawn = np.tile(np.arange(foreign.sum()) < CONTAMINANTS, (DRAWS, 1))
    present[:, foreign] = rng.permuted(drawn, axis=1)
    return present, present & (present @ closer.T.astype(float) >= NEIGHBOURS)
