"""Consensus of many partitions: of one k, as PathME takes it, and over members and every k."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.cluster import hierarchy
from scipy.spatial.distance import pdist, squareform

from raypipe.stats.matching import best_matches, equal_rows, jaccard, overlaps
from raypipe.stats.pca import principal_components
from raypipe.stats.scaling import directions

MOST_PAIRED = 2000
DRAWN_SHARE = 0.8
_DIFFUSION_AXES, _MOST_MOVES = 16, 10


def indicators(labels: np.ndarray, k: int) -> np.ndarray:
    """Turn labels, ``(..., n)``, into 1 for each member of each cluster, ``(..., k, n)``."""
    short = labels.astype(np.int16, copy=False)
    return (short[..., None, :] == np.arange(k, dtype=np.int16)[:, None]).astype(np.float32)


def draw_subsets(rng: np.random.Generator, n_resamples: int, n_samples: int) -> np.ndarray:
    """Return the patients of each resample, drawn without replacement."""
    everyone = np.tile(np.arange(n_samples, dtype=np.int32), (n_resamples, 1))
    return rng.permuted(everyone, axis=1)[:, : min(round(DRAWN_SHARE * n_samples), MOST_PAIRED)]


class Stability(NamedTuple):
    """Each cluster's mean Jaccard index with its match, and how often each patient stays in it."""

    jaccard: np.ndarray
    confidence: np.ndarray


def stability(labels: np.ndarray, resampled: np.ndarray) -> Stability:
    """Match the clusters of each resample, a row of `resampled`, one to one (Hennig 2007)."""
    indices = jaccard(overlaps(labels, resampled, int(max(labels.max(), resampled.max())) + 1))
    matches = best_matches(indices)
    return Stability(
        np.take_along_axis(indices, matches[:, :, None], axis=2).mean(axis=(0, 2))[
            : labels.max() + 1
        ],
        (matches[:, labels] == resampled).mean(axis=0),
    )


def agreement(labels: np.ndarray, others: np.ndarray) -> float:
    """Return the mean adjusted Rand index of `labels` with a stack of `others`, or row by row."""
    counts = overlaps(labels, np.atleast_2d(others)).astype(float)
    both, first, second, everyone = (
        (sums * (sums - 1)).sum(axis=(1, 2))
        for sums in (counts.sum(axis, keepdims=True) for axis in ((), 2, 1, (1, 2)))
    )
    chance = first * second / everyone
    return float(np.mean((both - chance) / ((first + second) / 2 - chance).clip(1e-12)))


def accumulate(
    runs: Iterable[tuple[float, np.ndarray]], ks: Sequence[int], linked: np.ndarray
) -> np.ndarray:
    """Return one partition for each of `ks` from weighted stacks of partitions of any k.

    Two patients' affinity is the weighted count of the clusters that hold both, each over its size
    (evidence accumulation, Fred and Jain 2005). Two steps of diffusion on that graph give each
    patient a direction. Average linkage cuts the `linked` patients, and k-means settles everyone.
    """
    # Each run's clusters are rows of one matrix.
    labels, clusters, weights = [], [], []
    for weight, stack in runs:
        k = int(stack.max()) + 1
        labels.append(stack.repeat(k, axis=0))
        clusters += list(range(k)) * len(stack)
        weights += [weight] * (k * len(stack))
    stacked = np.concatenate(labels)
    members = (stacked == np.array(clusters, stacked.dtype)[:, None]).astype(np.float32)
    members *= np.sqrt(np.array(weights, np.float32) / members.sum(axis=1).clip(1))[:, None]
    axes, variances = principal_components(members, max(_DIFFUSION_AXES, *ks))
    points = directions(axes * np.square(variances / variances[0]))
    tree = hierarchy.linkage(pdist(points[linked], "sqeuclidean").round(10), method="average")
    return np.array([_settled(points, linked, _cut(tree, k)) for k in ks])


def _settled(points: np.ndarray, linked: np.ndarray, cut: np.ndarray) -> np.ndarray:
    """Run k-means from the `cut` of some points, for as long as no cluster is lost."""
    k, labels = cut.max() + 1, np.full(len(points), -1)
    labels[linked] = cut
    for _ in range(_MOST_MOVES):
        members = indicators(labels, k)
        centres = members @ points / members.sum(axis=1, keepdims=True)
        moved = (points @ centres.T - np.square(centres).sum(axis=1) / 2).argmax(axis=1)
        if np.array_equal(moved, labels) or not np.bincount(moved, minlength=k).all():
            return np.where(labels < 0, moved, labels)
        labels = moved
    return labels


class Consensus(NamedTuple):
    """The average-linkage cut of a consensus matrix.

    Attributes
    ----------
    labels
        From 0, shape ``(n_samples,)``. Fewer than k values if no run tells more groups apart.
    cophenetic, silhouette
        Of the distance one minus consensus.
    """

    labels: np.ndarray
    cophenetic: float
    silhouette: float


def consensus_matrix(labels: np.ndarray) -> np.ndarray:
    """Return the share of runs in which each pair of samples falls in one cluster.

    Parameters
    ----------
    labels
        Cluster of every sample in every run, shape ``(n_runs, n_samples)``.
    """
    members = indicators(labels, labels.max() + 1).reshape(-1, labels.shape[1])
    # Runs keep finding the same clusters. The counts are whole numbers, so float32 is exact.
    first, _, repeats = equal_rows(members > 0)
    distinct = members[first]
    shared = (distinct.T * repeats.astype(np.float32)) @ distinct
    shared /= len(labels)
    return shared


def consensus(labels: np.ndarray, k: int) -> Consensus:
    """Cut the consensus of `labels`, shape ``(n_runs, n_samples)``, into at most `k` clusters.

    Beyond 2,000 samples, an even spread of them is cut and measured. Each other sample joins the
    cluster with which its mean consensus is highest.
    """
    if (stride := -(-labels.shape[1] // MOST_PAIRED)) > 1:
        found = consensus(labels[:, ::stride], k)
        shares = np.eye(found.labels.max() + 1)[found.labels] / np.bincount(found.labels)
        own = np.eye(labels.max() + 1)
        closeness = np.zeros((labels.shape[1], shares.shape[1]))
        for run in labels:
            closeness += (own[run[::stride]].T @ shares)[run]
        everyone = closeness.argmax(axis=1)
        everyone[::stride] = found.labels
        return found._replace(labels=everyone)
    shared = consensus_matrix(labels)
    distances = 1 - squareform(shared, checks=False).astype(np.float64)
    tree = hierarchy.linkage(distances, method="average")
    cut = _cut(tree, k)
    if cut.max() == 0:
        return Consensus(cut, cophenetic=0.0, silhouette=0.0)

    members = (cut[:, None] == np.arange(cut.max() + 1)).astype(np.float32)
    silhouette = float(_silhouettes(shared @ members - members, cut).mean())
    # With every sample alone in every run, the tree is exact but has no variance to correlate.
    exact = np.ptp(distances) == 0
    cophenetic = 1.0 if exact else np.nan_to_num(hierarchy.cophenet(tree, distances)[0])
    return Consensus(cut, float(cophenetic), silhouette)


def cosine_silhouettes(profiles: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return each sample's silhouette under cosine distance, in time linear in the samples."""
    unit = directions(profiles)
    members = labels[:, None] == np.arange(labels.max() + 1)
    own = members * np.square(unit).sum(axis=1, keepdims=True)
    return _silhouettes(unit @ (unit.T @ members) - own, labels)


def _silhouettes(sums: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return each sample's silhouette (equation 7).

    `sums` is each sample's total similarity to the other members of each cluster.
    """
    members = labels[:, None] == np.arange(sums.shape[1])
    others = members.sum(axis=0) - members
    closeness = sums / np.maximum(others, 1)
    within, between = 1 - closeness[members], 1 - np.where(members, -np.inf, closeness).max(axis=1)
    widths = (between - within) / np.maximum(np.maximum(between, within), 1e-12)
    return np.where(others[members] > 0, widths, 0)


def _cut(tree: np.ndarray, k: int) -> np.ndarray:
    """Undo the last k − 1 merges, except those of samples that no run separates."""
    # SciPy's fcluster gives fewer clusters where merges tie, and is too slow to call so often.
    n = len(tree) + 1
    kept = max(n - k, int((tree[:, 2] == 0).sum()))
    roots = np.arange(2 * n - 1)
    roots[tree[:kept, :2].astype(int)] = n + np.arange(kept)[:, None]
    for _ in range(n.bit_length()):
        roots = roots[roots]
    return np.unique(roots[:n], return_inverse=True)[1]


def descriptive_features(basis: np.ndarray) -> list[np.ndarray]:
    """Return each component's features by the rule of Carmona-Saez et al. (2006).

    Features are taken by falling weight for as long as each weighs more in this component than in
    any other.

    Parameters
    ----------
    basis
        Shape ``(n_features, k)``.
    """
    order = np.argsort(-basis, axis=0, kind="stable").T
    owner = np.where(basis.any(axis=1), basis.argmax(axis=1), -1)
    return [
        ranked[np.logical_and.accumulate(owner[ranked] == component)]
        for component, ranked in enumerate(order)
    ]


_SAME_DIRECTION = 0.999
_PENALTY_SHARE = 0.02


def split_signs(profiles: np.ndarray) -> np.ndarray:
    """Return the positive parts of the centred columns, then the negative, with a maximum of 1.

    Neither a column's sign nor its offset then matters. Columns that repeat one another share the
    weight of one. Samples are scaled to one length, so that no outlier can claim a component.

    Parameters
    ----------
    profiles
        Shape ``(n_samples, n_features)``.

    Returns
    -------
    Shape ``(2 * n_features, n_samples)``.
    """
    centred = profiles - profiles.mean(axis=0)
    centred = directions(centred / np.sqrt(_copies(centred))).T
    parts = np.concatenate([centred.clip(min=0), (-centred).clip(min=0)])
    return (parts / parts.max()).astype(np.float32)


def _copies(centred: np.ndarray) -> np.ndarray:
    """Return how many columns, itself included, each column correlates with almost perfectly."""
    unit = directions(centred.T).astype(np.float32)
    blocks = np.array_split(unit, -(-len(unit) // 1024))
    counts = [(np.abs(block @ unit.T) > _SAME_DIRECTION).sum(axis=1) for block in blocks]
    return np.concatenate(counts).clip(min=1)


def scaled_beta(matrix: np.ndarray) -> float:
    """Return the β at which the penalties shrink each component by 2% of the largest.

    Together they lower a singular value by about √(ηβ). The largest singular value of a
    non-negative matrix is close to that of its row means.
    """
    largest = np.linalg.norm(matrix.mean(axis=1, dtype=float)) * matrix.shape[1] ** 0.5
    return float(f"{(_PENALTY_SHARE * largest) ** 2 / matrix.max():.3g}")
