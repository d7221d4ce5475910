"""A clustering as it is stored: its numbers, and the rule that assigns a sample to a subtype.

With z = (p − centre) A + offset, the margin of subtype a over its rival b is z · (c_a − c_b) / ‖z‖.
At the patient's own length ‖z‖ that is linear in the profile p, so each score's part of it is
exact, and is measured from the centre of the cohort.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from raypipe.clustering.gaps import Groups
from raypipe.stats.matching import best_matches, overlaps
from raypipe.stats.pca import principal_components
from raypipe.stats.scaling import directions
from raypipe.storage.records import Findings, Record, Stored, nest

_DIMENSIONS, _FAR_AWAY, _CLEARLY_CLOSER = 30, 3, 0.02
_NUDGES, _INSIDE = 200, 1e-4


def fit_centroids(points: np.ndarray, clusters: np.ndarray) -> np.ndarray:
    """Return the mean direction of each cluster, in rising order of their numbers."""
    members = clusters == np.unique(clusters)[:, None]
    return directions(members @ directions(points))


class Assigner(NamedTuple):
    """The rule that takes an embedding's profiles to a subtype.

    Attributes
    ----------
    centre, axes
        The linear map to the space that was clustered; `axes` is ``(n_scores, n_dimensions)``.
    offset
        Where the cohort's centre lies in that space. Seen from afar, angles measure distances.
    centroids, numbers
        Each subtype's direction in that space, and its number. Numbers rise, and may skip.
    """

    centre: np.ndarray
    axes: np.ndarray
    centroids: np.ndarray
    numbers: np.ndarray
    offset: np.ndarray

    @classmethod
    def from_parts(cls, parts: Mapping[str, Any]) -> "Assigner":
        """Read the assigner of a clustering. One that stores only centroids has no map."""
        k, width = parts["centroids"].shape
        if "axes" in parts:
            return cls(*(parts[name] for name in cls._fields))
        origin = np.zeros(width)
        return cls(origin, np.eye(width), parts["centroids"], np.arange(1, k + 1), origin)

    def coordinates(self, profiles: np.ndarray) -> np.ndarray:
        """Return the samples in the space that was clustered, before scaling to length 1."""
        return (profiles - self.centre) @ self.axes + self.offset

    def similarities(self, profiles: np.ndarray) -> np.ndarray:
        """Return each sample's cosine with each centroid, shape ``(n_samples, n_clusters)``."""
        return directions(self.coordinates(profiles)) @ self.centroids.T


def fit_assigner(profiles: np.ndarray, weights: np.ndarray, clusters: np.ndarray) -> Assigner:
    """Return the rule that comes closest to `clusters`, however they were found.

    Its space is the leading components of the weighted profiles: as they are or, if that is clearly
    closer, in a metric halfway to that of linear discriminant analysis. It judges by angle, or from
    afar if that misplaces fewer patients.
    """
    centre, (numbers, labels) = profiles.mean(axis=0), np.unique(clusters, return_inverse=True)
    weighted, count = (profiles - centre) * weights, max(len(numbers), len(labels) // 4)
    plain, variances = principal_components(weighted, min(_DIMENSIONS, count))
    soft = plain / (variances * variances[0]) ** 0.25
    precision = Groups.fit((weighted @ soft)[None], labels[None], len(numbers)).precision[0]
    rules = []
    for handicap, own in ((0.0, plain), (_CLEARLY_CLOSER, soft @ np.linalg.cholesky(precision))):
        axes = np.pad(weights[:, None] * own, ((0, 0), (0, 1)))
        points = (profiles - centre) @ axes
        for height in (0, _FAR_AWAY * np.sqrt(points.var(axis=0).sum())):
            offset = height * np.eye(axes.shape[1])[-1]
            rule = Assigner(centre, axes, fit_centroids(points + offset, clusters), numbers, offset)
            closest = rule.similarities(profiles).argmax(axis=1)
            rules.append(((closest == labels).mean() - handicap, rule))
    return _nudged(max(rules, key=lambda scored: scored[0])[1], profiles, labels)


def _nudged(rule: Assigner, profiles: np.ndarray, labels: np.ndarray) -> Assigner:
    """Turn the centroids just far enough to take in the samples that they misplace.

    This is the relaxation method of Motzkin and Schoenberg (1954). Where no linear rule places
    everyone, the step that misplaced the fewest is kept.
    """
    points = directions(rule.coordinates(profiles))
    # Seen from afar all points share one direction, along which a move would separate nothing.
    across = points - np.outer(points @ points.mean(axis=0), points.mean(axis=0))
    across /= np.vecdot(across, across).clip(1e-12)[:, None]
    centroids, best, fewest = rule.centroids, rule.centroids, len(labels)
    one_hot = np.eye(len(best))
    for _ in range(_NUDGES):
        cosines = points @ centroids.T
        closest = cosines.argmax(axis=1)
        wrong = np.flatnonzero(closest != labels)
        if len(wrong) < fewest:
            fewest, best = len(wrong), centroids
        if fewest == 0:
            break
        short = cosines[wrong, closest[wrong]] - cosines[wrong, labels[wrong]] + _INSIDE
        moves = (one_hot[labels[wrong]] - one_hot[closest[wrong]]).T * short
        centroids = directions(centroids + moves @ across[wrong] / len(wrong))
    return rule._replace(centroids=best)


class Margins(NamedTuple):
    """Why each sample is in its cluster and not in the nearest other, its rival.

    Attributes
    ----------
    weights, contributions
        The margin per unit of each profile, and each score's part of the margin. Both have shape
        ``(n_samples, n_scores)``.
    base
        The offset's part, if the assigner has one. With a row of `contributions` it is the margin.
    """

    rivals: np.ndarray
    weights: np.ndarray
    contributions: np.ndarray
    base: np.ndarray


def split_margins(assigner: Assigner, profiles: np.ndarray, clusters: np.ndarray) -> Margins:
    """Attribute each sample's margin for the cluster whose number `clusters` gives."""
    own = clusters[:, None] == assigner.numbers
    rivals = np.where(own, -np.inf, assigner.similarities(profiles)).argmax(axis=1)
    towards = assigner.centroids[own.argmax(axis=1)] - assigner.centroids[rivals]
    lengths = np.linalg.norm(assigner.coordinates(profiles), axis=1, keepdims=True)
    towards /= np.where(lengths > 0, lengths, 1)
    weights, base = towards @ assigner.axes.T, towards @ assigner.offset
    return Margins(assigner.numbers[rivals], weights, weights * (profiles - assigner.centre), base)


@dataclass(frozen=True)
class Clustering(Record):
    """The artifact of the cluster stage.

    Attributes
    ----------
    clusters
        The table of that name: ``sample``, ``cluster`` from 1, and ``confidence``; since
        format 3 also ``subgroup`` and ``reason``.
    ks, partitions
        The numbers of clusters that were tried, and a row of labels for each.
    resampled
        Each sample's label in each resample of the patients, or −1 for one who was only placed.
        Format 1 has none.
    last_number
        The highest number that an earlier version gave out.
    """

    clusters: pd.DataFrame
    assigner: Assigner
    ks: list[int]
    partitions: np.ndarray
    resampled: np.ndarray | None = None
    last_number: int = 0
    findings: Findings = field(default_factory=Findings)

    @property
    def labels(self) -> np.ndarray:
        """Each sample's cluster."""
        return self.clusters["cluster"].to_numpy(int)

    @property
    def by_sample(self) -> pd.Series:
        """The same, by the sample's name."""
        return self.clusters.set_index("sample")["cluster"]

    @property
    def highest_number(self) -> int:
        """The highest number that this clustering, or any before it, gave out."""
        return max(self.last_number, int(self.labels.max()))

    @classmethod
    def from_parts(cls, parts: Stored) -> Self:
        """Invert `to_parts`. Formats 1 and 2 have the assigner's parts among the others."""
        if "assigner/centre" not in parts:
            parts = {**parts, **nest("assigner", Assigner.from_parts(parts)._asdict())}
        return super().from_parts(parts)


def by_size(labels: np.ndarray) -> np.ndarray:
    """Number the clusters from 1, by falling size, then by their first sample."""
    _, first, codes, sizes = np.unique(
        labels, return_index=True, return_inverse=True, return_counts=True
    )
    return (np.lexsort((first, -sizes)).argsort() + 1)[codes]


def carry_numbers(
    samples: Sequence[str], labels: np.ndarray, before: pd.Series, last_number: int = 0
) -> np.ndarray:
    """Return each sample's cluster number, so that as many patients as possible keep theirs.

    A cluster can take an earlier number if it holds half of that subtype's remaining patients, or
    if they make up half of it. The other clusters get numbers never used before, the largest first.

    Parameters
    ----------
    before
        Each earlier sample's number, by its name.
    last_number
        The highest number ever given out, if that is not in `before`.
    """
    # In this order, ties do not depend on how the clusterer happened to label its clusters.
    codes = by_size(labels) - 1
    old, numbers = pd.factorize(before.reindex(list(samples)), sort=True)
    shared = overlaps(codes, old)
    shared *= 2 * shared >= np.minimum(np.bincount(codes)[:, None], shared.sum(axis=0))
    carried = np.array(
        [
            numbers[match] if match >= 0 and counts[match] else 0
            for counts, match in zip(shared, best_matches(shared), strict=True)
        ]
    )
    fresh = carried == 0
    carried[fresh] = max(last_number, before.max()) + 1 + np.arange(fresh.sum())
    return carried[codes]
