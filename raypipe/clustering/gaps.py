"""The test behind the verdict: does the density fall between groups of patients?

It is a parametric bootstrap of a whole search for clusters (Hennig and Lin 2015). The cohort and
every draw from the null are cut into 2 to 16 groups in the same way, each cut is scored, and the
p-value is the rank of the cohort's most unusual score.

The null for gaps is uniform in a box along the principal axes (Tibshirani et al. 2001), because a
flat density shows valleys more easily than any other with one mode. The null for any structure at
all is Gaussian. Both have the cohort's exact covariance, and neither depends on the study's seed.

Most functions take stacks: points of shape ``(n_sets, n, d)``, and labels ``(n_sets, n)`` from 0.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from math import ceil
from typing import NamedTuple, Self

import numpy as np
from scipy.special import xlogy

from raypipe.clustering.consensus import indicators
from raypipe.execution.work import Work

MOST_GROUPS = 16
_PATIENTS_PER_GROUP, _MOST_TIGHT_GROUPS = 8, 6
_PEAK, _WIDEST_PEAK, _SLOPE, _LONGEST_SLOPE = 1.25, 0.175, 4.0, 0.35
"""How far a peak reaches from its centre, and where the valley begins. Each is in SDs of the group,
and then at most, as a share of the way to the other group."""

_HEAD_START = 0.5
"""In SDs of the null. Two groups have one valley to show where more have many, so they get a larger
share of the test's level."""

_CHANCE_DEPTH, _CLEAR_DEPTH = 0.5, 2.0
"""A partition's merit counts each group's shallowest valley from the first up to the second."""

_FIRST_DRAWS, _ENOUGH_ABOVE = 20, 10
_FEW_PATIENTS = 200


class Groups(NamedTuple):
    """Groups as Gaussians of one covariance, which is shrunk halfway towards a sphere."""

    sizes: np.ndarray
    centres: np.ndarray
    precision: np.ndarray

    @classmethod
    def fit(cls, points: np.ndarray, labels: np.ndarray, k: int) -> Self:
        """Measure the `k` groups of each set, which must be roughly centred."""
        return cls.of(*_centres(points, indicators(labels, k)), _scatter(points))

    @classmethod
    def of(cls, sizes: np.ndarray, centres: np.ndarray, scatter: np.ndarray) -> Self:
        """Take the covariance within the groups from the `scatter` of all their points."""
        within = scatter - centres.mT @ (centres * (sizes / sizes[0].sum())[..., None])
        diagonal = np.einsum("sii->si", within)
        # For copies of a few points, that difference is only rounding.
        least = 1e-5 * np.einsum("sii->s", scatter)
        diagonal += np.maximum(diagonal.mean(axis=1), least)[:, None] + 1e-6
        return cls(sizes, centres, 2 * np.linalg.inv(within))

    def likelihoods(self, points: np.ndarray) -> np.ndarray:
        """Return each point's log likelihood in each group, but for a constant of its own."""
        weights = self.centres @ self.precision
        scores = weights @ points.mT
        scores -= np.vecdot(weights, self.centres)[..., None] / 2
        return scores.mT

    def likeliest(self, points: np.ndarray) -> np.ndarray:
        """Return each point's group, several times faster than argmax would."""
        scores, k = self.likelihoods(points).mT, self.sizes.shape[1]
        ranks = np.arange(k, 0, -1, dtype=np.min_scalar_type(k))[:, None]
        best = (scores == scores.max(axis=1, keepdims=True)).view(np.uint8)
        return k - (best * ranks).max(axis=1).astype(np.int16)


def _scatter(points: np.ndarray) -> np.ndarray:
    return points.mT @ points / points.shape[1]


def _centres(points: np.ndarray, members: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    sizes = members @ np.ones(members.shape[2], members.dtype)
    return sizes, members @ points / np.maximum(sizes, 1)[..., None]


def _squared_distances(products: np.ndarray) -> np.ndarray:
    own = np.einsum("sii->si", products)
    return own[:, :, None] + own[:, None] - 2 * products


def valleys(points: np.ndarray, labels: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the depth of the valley between each two groups, and whether they are neighbours.

    The patients of both are placed on the line from one centre (0) to the other (1). The depth is
    the signed root of the binomial likelihood ratio for "as dense in the valley as on the lower
    peak". Groups are neighbours if no third centre lies in the sphere that spans theirs.
    """
    members = indicators(labels, k)
    sizes, centres, precision = Groups.of(*_centres(points, members), _scatter(points))
    weights, residuals = centres @ precision, points.mT - centres.mT @ members
    apart = _squared_distances(weights @ centres.mT)
    along = weights @ residuals
    along -= np.einsum("skn,skn->sn", along, members)[:, None]
    # Leaving a patient out moves their centre away from them, along their own residual.
    step = (1 / np.maximum(sizes - 1, 1))[:, None] @ members
    position = along + step * np.einsum("sdn,sdn->sn", precision @ residuals, residuals)[:, None]
    along += position
    along *= step
    length = apart @ members
    length += along
    position *= 1 + step
    position /= np.maximum(length, 1e-12, out=length)

    scatter, count = members @ np.square(position, out=along).mT, sizes[:, :, None]
    pooled = (scatter + scatter.mT) / (count + count.mT).clip(1)
    spread = np.sqrt((scatter + 3 * pooled) / (count + 3)).clip(1e-3)
    half, slope = (
        (_PEAK * spread).clip(max=_WIDEST_PEAK),
        (_SLOPE * spread).clip(max=_LONGEST_SLOPE),
    )
    # Windows have sloping edges, which makes their counts less noisy and leaves their width alone.
    # Patients are measured from their own centre and from the other, in half widths of its peak.
    own = np.multiply(position, (1 / half).mT @ members, out=along)
    other = np.subtract(1, position, out=position)
    other *= (1 / half) @ members
    peak = members @ _window(own, length).mT + _window(other, length) @ members.mT
    own -= (slope / half - 0.5).mT @ members
    other -= (slope / half - 0.5) @ members
    valley = members @ np.minimum(own, other, out=own).clip(0, 1, own).mT
    valley = valley + valley.mT

    both = (peak + valley).clip(1e-6)
    expected = both * 2 * half / (2 * half + 1 - slope - slope.mT)
    ratio = xlogy(peak, peak / expected) + xlogy(valley, valley / (both - expected))
    depths = np.sign(peak - expected) * np.sqrt(2 * ratio.clip(0))
    depths = np.minimum(depths, depths.mT)
    depths = np.where(np.minimum(count, count.mT) < 3, depths.clip(max=0), depths)
    others = ~np.eye(k, dtype=bool)
    neighbours = (apart[..., None] + apart[:, :, None]).min(axis=1) >= 0.999 * apart
    return np.where(others, depths, np.inf), neighbours & others


def _window(offsets: np.ndarray, out: np.ndarray) -> np.ndarray:
    return np.subtract(1.5, np.abs(offsets, out=out), out=out).clip(0, 1, out)


def views(points: np.ndarray) -> np.ndarray:
    """Stack the sets as they are, and then with no axis over twice as long as the shortest.

    The second view shows groups that lie behind a long axis such as purity.
    """
    spread = points.std(axis=1, keepdims=True).clip(1e-6)
    capped = points * np.minimum(1, 2 * spread.min(axis=2, keepdims=True) / spread)
    return np.concatenate([points, capped])


def _gap(points: np.ndarray, labels: np.ndarray, k: int) -> np.ndarray:
    """Return the mean, over the groups, of the mean depth of the valleys to their neighbours."""
    depths, neighbours = valleys(points, labels, k)
    return (np.where(neighbours, depths, 0).sum(axis=2) / neighbours.sum(axis=2).clip(1)).mean(1)


def search(points: np.ndarray, most: int = MOST_GROUPS) -> dict[int, np.ndarray]:
    """Cut each set into 2 to `most` groups, of eight patients or more on average.

    k-means makes three times as many. Ward's rule merges two at a time, and after each merge the
    patients move twice to their likeliest group.
    """
    from raypipe.clustering.kmeans import kmeans, nearest

    n_sets, n = points.shape[:2]
    most = int(np.clip(n // _PATIENTS_PER_GROUP, 2, most))
    first = int(np.clip(n // 2, 3, 3 * most))
    starts = np.tile(np.random.default_rng(0).random(first), (n_sets, 1, 1))
    labels, found = nearest(points, kmeans(points, starts, max_iterations=2).best), {}
    (sizes, centres), scatter = _centres(points, indicators(labels, first)), _scatter(points)
    for k in range(first - 1, 1, -1):
        sizes, centres = _merge_by_ward(sizes, centres)
        for _ in range(2 * (k <= most)):
            found[k] = Groups.of(sizes, centres, scatter).likeliest(points)
            sizes, centres = _centres(points, indicators(found[k], k))
    return dict(reversed(found.items()))


def _merge_by_ward(sizes: np.ndarray, centres: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Merge the two groups of each set that add least to its sum of squares."""
    (n_sets, k), inverse = sizes.shape, 1 / np.maximum(sizes, 1e-12)
    costs = _squared_distances(centres @ centres.mT.copy())
    costs /= inverse[:, None] + inverse[..., None]
    np.einsum("sii->si", costs)[:] = np.inf
    pair = np.divmod(costs.reshape(n_sets, -1).argmin(axis=1), k)
    sets, kept, gone = np.arange(n_sets), np.minimum(*pair), np.maximum(*pair)
    sizes[sets, kept] += sizes[sets, gone]
    share = sizes[sets, gone] / np.maximum(sizes[sets, kept], 1)
    centres[sets, kept] += share[:, None] * (centres[sets, gone] - centres[sets, kept])
    others = np.arange(k) != gone[:, None]
    return sizes[others].reshape(n_sets, k - 1), centres[others].reshape(n_sets, k - 1, -1)


def _gap_scores(points: np.ndarray) -> np.ndarray:
    seen = views(points)
    scores = np.transpose([_gap(seen, labels, k) for k, labels in search(seen).items()])
    return scores.reshape(2, len(points), -1).max(axis=0)


def _tightness(points: np.ndarray) -> np.ndarray:
    """Return the log of the total over the within-group sum of squares, for each set and k."""
    total, within = np.square(points).sum(axis=(1, 2)), []
    for k, labels in search(points, _MOST_TIGHT_GROUPS).items():
        members = indicators(labels, k)
        residuals = points - members.mT @ _centres(points, members)[1]
        within.append(np.einsum("snd,snd->s", residuals, residuals))
    return np.log(total.clip(1e-6) / np.clip(within, 1e-6, None)).T


@dataclass(frozen=True)
class Bootstrap:
    """The search's `scores`: a row for the cohort, then one for each draw, and a column per k."""

    scores: np.ndarray

    def _moments(self, k: int) -> tuple[float, float]:
        """Return the origin and the unit by which scores of `k` groups compare with other k."""
        column = self.scores[:, min(k - 2, self.scores.shape[1] - 1)]
        sd = max(float(column.std()), 1e-6)
        return float(column.mean()) - sd * _HEAD_START * (k == 2), sd

    @cached_property
    def _largest(self) -> np.ndarray:
        """Each row's most unusual score."""
        origins, units = np.transpose([self._moments(i + 2) for i in range(self.scores.shape[1])])
        return ((self.scores - origins) / units).max(axis=1)

    def _rank(self, standard: float) -> float:
        return float(1 + (self._largest[1:] >= standard - 1e-5).sum()) / len(self.scores)

    @property
    def p_value(self) -> float:
        """Of the cohort's whole search."""
        return self._rank(self._largest[0])

    def p_value_of(self, score: float, k: int) -> float:
        """Set the score of any partition into `k` groups against the draws' whole searches."""
        mean, sd = self._moments(k)
        return self._rank((score - mean) / sd)

    def needed(self, k: int, level: float) -> float:
        """Return the score with which `k` groups would pass at `level`."""
        mean, sd = self._moments(k)
        return mean + sd * float(np.quantile(self._largest[1:], 1 - level))


def bootstrap_gaps(points: np.ndarray, draws: int, work: Work) -> Bootstrap:
    """Set the valleys among `points`, which are principal components, against a uniform box's."""
    return _bootstrap("gap test", _uniform_draws, points, draws, work)


def bootstrap_tightness(points: np.ndarray, draws: int, work: Work) -> Bootstrap:
    """Set how tightly `points` cluster against a Gaussian cloud."""
    return _bootstrap("Gaussian null", _gaussian_draws, points, draws, work)


def _uniform_draws(points: np.ndarray, draws: range, device: str) -> Bootstrap:
    # Every task reads its own stretch of one stream, in which each number gives two of 32 bits.
    stream = np.random.Generator(np.random.PCG64(0).advance(draws.start * points.size // 2))
    noise = stream.random((len(draws), *points.shape), np.float32)
    return Bootstrap(_gap_scores(_shaped_like(points, noise, draws.start == 0)))


def _gaussian_draws(points: np.ndarray, draws: range, device: str) -> Bootstrap:
    stream = np.random.default_rng(draws.start)
    noise = stream.standard_normal((len(draws), *points.shape), np.float32)
    return Bootstrap(_tightness(_shaped_like(points, noise, draws.start == 0)))


def _shaped_like(points: np.ndarray, noise: np.ndarray, first: bool) -> np.ndarray:
    """Give each set of `noise` the covariance of the `points`, which head the `first` stack."""
    noise -= noise.mean(axis=1, keepdims=True)
    variances, axes = np.linalg.eigh(_scatter(noise))
    whitening = axes / np.sqrt(variances.clip(1e-9))[:, None] @ axes.mT
    shaped = noise @ (whitening * points.std(axis=0))
    return np.concatenate([points[None], shaped]) if first else shaped


def _bootstrap(
    name: str,
    task: Callable[[np.ndarray, range, str], Bootstrap],
    points: np.ndarray,
    most: int,
    work: Work,
) -> Bootstrap:
    """Stop once ten draws have beaten the cohort (Besag and Clifford 1991).

    Each round makes, all at once, the draws that this will take at the p-value so far.
    """
    size = _FIRST_DRAWS * (3 if len(points) <= _FEW_PATIENTS else 1)
    scores, draws = [], range(min(_FIRST_DRAWS, most))
    while draws:
        stacks = [draws[start : start + size] for start in range(0, len(draws), size)]
        title = f"{name}, draws {draws.start + 1} to {draws.stop}"
        scores += [stack.scores for stack in work.map(title, task, points, stacks, stacked=False)]
        found = Bootstrap(np.vstack(scores))
        needed = _FIRST_DRAWS * ceil((_ENOUGH_ABOVE + 0.5) / found.p_value / _FIRST_DRAWS)
        enough = round(found.p_value * len(found.scores)) > _ENOUGH_ABOVE
        draws = range(draws.stop, 0 if enough else min(needed, most))
    return found


class Gaps(NamedTuple):
    """How well one partition is parted.

    Attributes
    ----------
    gap, smallest_gap
        The score that is tested, and the depth of the shallowest valley.
    merit
        For choosing among partitions: it grows with each group that is parted from all others.
    """

    gap: float
    smallest_gap: float
    merit: float
    p_value: float


NO_GAPS = Gaps(np.nan, np.nan, -np.inf, 1.0)


def _merit(seen: np.ndarray, labels: np.ndarray) -> tuple[float, float, np.ndarray]:
    """Return the merit and least depth in the better view, and `labels` without that valley."""
    k = labels.max() + 1
    depths = valleys(seen, np.tile(labels, (len(seen), 1)), k)[0]
    merits = (depths.min(axis=2).clip(max=_CLEAR_DEPTH) - _CHANCE_DEPTH).sum(axis=1) / np.sqrt(k)
    best = depths[merits.argmax()]
    kept, gone = np.sort(np.divmod(best.argmin(), k))
    merged = np.where(labels == gone, kept, labels - (labels > gone))
    return float(merits.max()), float(best.min()), merged


def _best_merger(seen: np.ndarray, labels: np.ndarray, most: int) -> tuple[float, np.ndarray]:
    """Keep merging across the shallowest valley, and return the stage of most merit."""
    best, labels = (-np.inf, labels), np.unique(labels, return_inverse=True)[1]
    while labels.max() > 0:
        merit, _, merged = _merit(seen, labels)
        if merit > best[0] and labels.max() < most:
            best = merit, labels
        labels = merged
    return best


def measure(points: np.ndarray, labels: np.ndarray, null: Bootstrap) -> Gaps:
    """Test one partition of `points`, shape ``(n, d)``.

    One deep valley must not vouch for the others. So if merging groups would give more merit, the
    partition is also tested on its shallowest valley alone.
    """
    labels, seen = np.unique(labels, return_inverse=True)[1], views(points[None])
    if (k := int(labels.max()) + 1) < 2:
        return NO_GAPS
    gap = float(_gap(seen, np.tile(labels, (2, 1)), k).max())
    (merit, smallest, merged), p_value = _merit(seen, labels), null.p_value_of(gap, k)
    if _best_merger(seen, merged, k)[0] > merit:
        p_value = max(p_value, null.p_value_of(smallest, 2))
    return Gaps(gap, smallest, merit, p_value)


class Parted(NamedTuple):
    """Groups with gaps between them, and everyone's group when the search saw only a subset."""

    labels: np.ndarray
    resampled: np.ndarray


def parted_groups(
    points: np.ndarray, null: Bootstrap, level: float, most: int, subsets: np.ndarray
) -> Parted | None:
    """Return the best merger, into at most `most` groups, of any cut that passes at `level`."""
    seen = views(points[None])
    passed = [
        (*_best_merger(seen, labels[view], most), k, view)
        for k, labels in search(seen).items()
        for view, score in enumerate(_gap(seen, labels, k))
        if null.p_value_of(score, k) <= level
    ]
    if not passed:
        return None
    _, labels, _, view = max(passed, key=lambda found: found[0])
    # Each subset is cut more finely, merged as these groups were, and then classifies everyone.
    drawn, count = seen[view][subsets], labels.max() + 1
    k, again = search(drawn, max(MOST_GROUPS, 2 * count)).popitem()
    merges = (indicators(again, k) @ indicators(labels[subsets], count).mT).argmax(axis=2)
    groups = Groups.fit(drawn, np.take_along_axis(merges, again, axis=1), count)
    likelihoods = np.where(groups.sizes[:, None] > 0, groups.likelihoods(seen[view]), -np.inf)
    return Parted(labels, likelihoods.argmax(axis=2))
