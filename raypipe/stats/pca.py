"""Principal components, and how many of them stand above noise."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import eigh

_NEGLIGIBLE = 1e-6


class Components(NamedTuple):
    """Orthonormal `axes`, shape ``(n_features, n_components)``, and the variance along each."""

    axes: np.ndarray
    variances: np.ndarray


def principal_components(
    centred: np.ndarray, n_components: int, *, exact_up_to: int = 1500
) -> Components:
    """Return the leading components of complete, centred data, or fewer if its rank is lower.

    Each axis points towards the longer tail of its scores. Where both sides of the matrix exceed
    `exact_up_to`, the decomposition is randomised, from a fixed seed.
    """
    size = min(centred.shape)
    count = min(n_components, size)
    if size > max(exact_up_to, 10 * count):
        from sklearn.utils.extmath import randomized_svd  # Slow to import.

        axes = randomized_svd(centred, count, n_oversamples=20, random_state=0)[2].T
    else:
        wide = len(centred) == size
        gram = centred @ centred.T if wide else centred.T @ centred
        subset = (size - count, size - 1) if 4 * count < size else None
        vectors = eigh(gram.astype(float), subset_by_index=subset)[1][:, ::-1][:, :count]
        axes = vectors.astype(centred.dtype)
        if wide:
            axes = centred.T @ axes
            lengths = np.linalg.norm(axes, axis=0)
            real = lengths**2 > _NEGLIGIBLE * lengths[0] ** 2
            axes = axes[:, real] / lengths[real]
    scores = centred @ axes
    variances = np.square(scores).mean(axis=0)
    real = variances > _NEGLIGIBLE * variances.max(initial=0)
    axes = np.where((scores * scores * scores).sum(axis=0) < 0, -axes, axes)
    return Components(np.ascontiguousarray(axes[:, real]), variances[real])


def noise_edge(centred: np.ndarray) -> float:
    """Return the largest variance that a component would have if the features were independent.

    For features of variance 1 this is the Marchenko-Pastur edge, (1 + √(p / n))².
    """
    variances = np.square(centred).mean(axis=0)
    return float((np.sqrt(variances.max()) + np.sqrt(variances.sum() / len(centred))) ** 2)
