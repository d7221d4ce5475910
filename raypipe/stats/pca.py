"""Principal components, and how many of them stand above noise."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import eigh, qr

_NEGLIGIBLE = 1e-6
_EXACT_UP_TO, _KRYLOV_BLOCKS, _OVERSAMPLING = 1000, 7, 10


class Components(NamedTuple):
    """Orthonormal `axes`, shape ``(n_features, n_components)``, and the variance along each."""

    axes: np.ndarray
    variances: np.ndarray


def principal_components(centred: np.ndarray, n_components: int) -> Components:
    """Return the leading components of complete, centred data, or fewer if its rank is lower.

    Each axis points towards the longer tail of its scores. Where both sides of the matrix exceed
    1,000, the decomposition is randomised, from a fixed seed.
    """
    size = min(centred.shape)
    count, wide = min(n_components, size), len(centred) == size
    short = centred if wide else centred.T
    if size > max(_EXACT_UP_TO, _KRYLOV_BLOCKS * (count + _OVERSAMPLING)):
        basis, images = _krylov(short, count + _OVERSAMPLING)
        axes = basis @ _leading(basis.T @ images, count)
    else:
        axes = _leading(short @ short.T, count)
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


def _leading(gram: np.ndarray, count: int) -> np.ndarray:
    """Return the eigenvectors of the `count` largest eigenvalues, in falling order."""
    size = len(gram)
    if size > max(4 * count, 150):
        vectors = eigh(gram, subset_by_index=(size - count, size - 1))[1]
        if vectors.shape[1] == count:  # LAPACK can return too few where eigenvalues tie.
            return np.ascontiguousarray(vectors[:, ::-1])
    return np.ascontiguousarray(eigh(gram, driver="evd")[1][:, ::-1][:, :count])


def _krylov(matrix: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Return an orthonormal basis of a block Krylov space of MMᵀ, and its image under MMᵀ.

    It holds the leading eigenvectors far better than as many steps of power iteration would (Musco
    and Musco 2015).
    """
    basis, images = np.zeros((2, _KRYLOV_BLOCKS * width, len(matrix)), matrix.dtype).mT
    block = np.random.default_rng(0).standard_normal((len(matrix), width)).astype(matrix.dtype)
    for done in range(0, basis.shape[1], width):
        for _ in range(2):  # Once leaves rounding errors, which are all there is past the rank.
            block = qr(block - basis[:, :done] @ (basis[:, :done].T @ block), mode="economic")[0]
        basis[:, done : done + width] = block
        images[:, done : done + width] = block = matrix @ (matrix.T @ block)
    return basis, images


def noise_edge(centred: np.ndarray) -> float:
    """Return the largest variance that a component would have if the features were independent.

    For features of variance 1 this is the Marchenko-Pastur edge, (1 + √(p / n))².
    """
    variances = np.einsum("ij,ij->j", centred, centred) / len(centred)
    return float((np.sqrt(variances.max()) + np.sqrt(variances.sum() / len(centred))) ** 2)
