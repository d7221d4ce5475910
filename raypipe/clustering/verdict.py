"""The evidence on a partition, and the rule that takes it to a verdict.

Two clusters' patients are placed on the line from one centroid (0) to the other (1), each left out
of their own centroid, in a metric halfway to that of linear discriminant analysis. With f the
kernel-weighted count along that line, the pair's gap is (f(0) f(1))^¼ − f(½)^½. Square roots of
counts have about the same noise at any cohort size, and a log-concave density has no gap above 0.

The bounds on the gap were set on simulations; `benchmarks/calibration.py` measures their errors.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from raypipe.stats.seeds import generator

BANDWIDTH = 0.16
_FAR, _MOST_OUTLIERS = 2.5, 0.15


class Gaps(NamedTuple):
    """How well a partition is parted, taking each cluster with its least parted neighbour.

    Attributes
    ----------
    gap, smallest_gap
        The strength of the evidence: the clusters' mean gap times √(k / 2), and their least.
    dip
        Its size: the least share by which the density halfway is lower than at the centroids.
    """

    gap: float
    smallest_gap: float
    dip: float


NO_GAPS = Gaps(np.nan, np.nan, np.nan)


def cluster_gaps(points: np.ndarray, labels: np.ndarray) -> Gaps:
    """Measure a partition's gaps. They are undefined if a cluster has under three patients."""
    _, labels, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    if len(sizes) < 2 or sizes.min() < 3:
        return NO_GAPS
    members = (labels == np.arange(len(sizes))[:, None]).astype(float)
    centroids = members @ points / sizes[:, None]
    residuals = points - centroids[labels]
    within = residuals.T @ residuals
    within += (within.diagonal().mean() + 1e-9 * np.square(centroids).sum()) * np.eye(len(within))
    whiten = np.linalg.cholesky(np.linalg.inv(within))
    centroids, residuals = centroids @ whiten, residuals @ whiten
    # Leaving a patient out moves their centroid away from them, along their own residual r.
    step = 1 / (sizes[labels, None] - 1)
    squares = np.square(residuals).sum(axis=1, keepdims=True)
    along = residuals @ centroids.T
    along -= np.take_along_axis(along, labels[:, None], axis=1)
    apart = cdist(centroids, centroids, "sqeuclidean")[labels]
    length = apart + 2 * step * along + step**2 * squares
    position = (1 + step) * (along + step * squares) / np.maximum(length, 1e-300)

    own, halfway, other = (
        members @ np.exp(-np.square((position - at) / BANDWIDTH).clip(max=200) / 2)
        for at in (0, 0.5, 1)
    )
    ends, middle = np.sqrt((own + other.T) * (own.T + other)), halfway + halfway.T
    others = ~np.eye(len(sizes), dtype=bool)
    gaps = np.min(np.sqrt(ends) - np.sqrt(middle), axis=1, where=others, initial=np.inf)
    dip = (1 - middle / ends)[others].min()
    return Gaps(float(gaps.mean() * np.sqrt(len(sizes) / 2)), float(gaps.min()), float(dip))


def isolated(points: np.ndarray, group: int) -> np.ndarray:
    """Mark the outliers, and the members of remote groups of fewer than `group` patients.

    They must reach over 2.5 times as far as is usual to gather a group of that size.
    """
    from sklearn.neighbors import NearestNeighbors

    if len(points) < 4 * group:
        return np.zeros(len(points), bool)
    search = NearestNeighbors(n_neighbors=group - 1, algorithm="brute").fit(points)
    reach = search.kneighbors()[0][:, -1]
    far = reach > _FAR * np.median(reach) + 1e-6 * points.std()
    # Where many are far, it is the others that are unusual: copies, or one very tight group.
    return far & (far.mean() <= _MOST_OUTLIERS)


_STARTS, _MAX_PATIENTS = 4, 1000


def tightness(
    points: np.ndarray, ks: Sequence[int], draws: Sequence[int], seed: int, device: str = "cpu"
) -> np.ndarray:
    """Return the log of the total over the within-cluster sum of squares, ``(draws, ks)``.

    Draw 0 is the cohort, or an even spread of 1,000 patients. Any other has exactly its covariance:
    Gaussian noise, centred, made orthonormal, and scaled by the cohort's singular values.
    """
    from raypipe.clustering.kmeans import kmeans  # Only workers need torch.

    points = points[:: -(-len(points) // _MAX_PATIENTS)]
    points = points - points.mean(axis=0)
    lengths = np.linalg.svd(points, compute_uv=False)
    rngs = [generator(seed, "null", draw) for draw in draws]
    noise = np.array([rng.standard_normal(points.shape) for rng in rngs])
    clouds = np.linalg.qr(noise - noise.mean(axis=1, keepdims=True)).Q * lengths
    clouds[np.equal(draws, 0)] = points
    total = np.square(lengths).sum()
    within = [
        kmeans(clouds, np.array([rng.random((_STARTS, k)) for rng in rngs]), device=device).inertia
        for k in ks
    ]
    return np.log(total / np.min(within, axis=2).T.clip(1e-6 * total))


def p_value(tightness: np.ndarray) -> float:
    """Return the share of draws whose most unusual k is as unusual as that of the first draw."""
    standard = (tightness - tightness.mean(axis=0)) / tightness.std(axis=0).clip(1e-12)
    largest = standard.max(axis=1)
    return float((largest >= largest[0]).mean())


DRAWN_SHARE, MOST_DRAWN = 0.8, 2000


class Stability(NamedTuple):
    """Each cluster's mean Jaccard index with its match, and how often each patient stays in it."""

    jaccard: np.ndarray
    confidence: np.ndarray


def draw_subsets(rng: np.random.Generator, n_resamples: int, n_samples: int) -> np.ndarray:
    """Return the patients of each resample, drawn without replacement."""
    everyone = np.tile(np.arange(n_samples, dtype=np.int32), (n_resamples, 1))
    return rng.permuted(everyone, axis=1)[:, : min(round(DRAWN_SHARE * n_samples), MOST_DRAWN)]


def stability(labels: np.ndarray, resampled: np.ndarray) -> Stability:
    """Match the clusters of each resample, ``(n_resamples, n_samples)``, one to one to `labels`."""
    k = labels.max() + 1
    cells = (np.arange(len(resampled))[:, None] * k + labels) * k + resampled
    shared = np.bincount(cells.ravel(), minlength=len(resampled) * k * k).reshape(-1, k, k)
    either = shared.sum(axis=1, keepdims=True) + shared.sum(axis=2, keepdims=True) - shared
    jaccard = shared / np.maximum(either, 1)
    matches = np.array([linear_sum_assignment(table, maximize=True)[1] for table in jaccard])
    return Stability(
        np.take_along_axis(jaccard, matches[:, :, None], axis=2).mean(axis=(0, 2)),
        (matches[:, labels] == resampled).mean(axis=0),
    )


MIN_DIP, CLEAR_GAP = 0.3, 0.9
_DIP_NOISE = 0.8
STABLE = 0.75
"""The mean Jaccard index from which Hennig (2007) counts a cluster as recovered."""
LEVEL = 0.05


class Candidate(NamedTuple):
    """What is known of the partition for one k.

    Attributes
    ----------
    smallest, min_size
        The patients in its smallest cluster, and how many a subtype needs.
    stability
        The Jaccard index of its least stable cluster.
    """

    k: int
    gaps: Gaps
    gap_needed: float
    smallest: int
    min_size: int
    stability: float = 1.0

    @property
    def large(self) -> bool:
        """Whether every cluster has enough patients."""
        return self.smallest >= self.min_size

    @property
    def stable(self) -> bool:
        """Whether every cluster is large enough, and comes back under resampling."""
        return self.large and self.stability >= STABLE

    @property
    def surplus(self) -> float:
        """By how much the gap exceeds what is needed."""
        return float(np.nan_to_num(self.gaps.gap - self.gap_needed, nan=-np.inf))

    @property
    def parted(self) -> bool:
        """Whether, beyond being stable, every cluster has a gap towards every other."""
        # Among many patients the slightest dip is significant, so it must also be deep.
        deep = self.gaps.dip > max(0, MIN_DIP - _DIP_NOISE / np.sqrt(max(self.smallest, 1)))
        return bool(self.stable and self.surplus > 0 and deep)


class Choice(NamedTuple):
    """Whether there are gaps, the values of k that the data support, and every k, best first."""

    distinct: bool
    supported: list[int]
    ranking: list[int]


def min_group(n_samples: int) -> int:
    """Return the size of the smallest subtype: 10, or a tenth of a small cohort but at least 4."""
    return min(10, max(4, n_samples // 10))


def gap_needed(k: int, n_samples: int, n_dimensions: int) -> float:
    """Return the gap that the search over views and k seldom reaches in data with none.

    Few clusters pass by chance most easily, and so does a direction fitted to few patients.
    """
    return {2: 1.4, 3: 1.1, 4: 1.0}.get(k, 0.9) + 2 * n_dimensions / n_samples


def choose(
    candidates: Sequence[Candidate], p_value: float | None = None, preferred: int | None = None
) -> Choice:
    """Prefer the finest partition with clear gaps; without any, the finest that is stable.

    A `preferred` k comes first if it is supported. Where the Gaussian null stands, no k is, and
    the most stable comes first.
    """
    distinct, supported, ranking = _ranked(candidates, p_value)
    first = [k for k in supported if k == preferred]
    return Choice(distinct, supported, first + [k for k in ranking if k not in first])


def _ranked(candidates: Sequence[Candidate], p_value: float | None) -> Choice:
    if parted := [one for one in candidates if one.parted]:
        widest = max(parted, key=lambda one: one.surplus)
        best = max(widest.k, *(one.k * (one.gaps.smallest_gap > CLEAR_GAP) for one in parted))
        order = sorted(candidates, key=lambda one: (one.k == best, one.parted, one.surplus))
        return Choice(True, [one.k for one in parted], [one.k for one in reversed(order)])
    supported = [one.k for one in candidates if one.stable and verdict(False, p_value) != "none"]
    order = sorted(candidates, key=lambda c: (c.k * (c.k in supported), c.large, c.stability))
    return Choice(False, supported, [one.k for one in reversed(order)])


def verdict(distinct: bool, p_value: float | None) -> str | None:
    """Name the outcome. Without gaps, it takes the Gaussian null to tell the other two apart."""
    if distinct:
        return "distinct"
    if p_value is None:
        return None
    return "continuum" if p_value <= LEVEL else "none"
