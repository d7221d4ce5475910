"""The members, each of which clusters in a space of its own, and their consensus at every k."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from raypipe.clustering.clusterers import CLUSTERERS, Partition, Resampling
from raypipe.clustering.consensus import accumulate, agreement, draw_subsets
from raypipe.clustering.space import MIN_DIMENSIONS, MOST_CLUSTERED, leading_scores, some
from raypipe.config import ClusterSettings, Settings
from raypipe.data.cohort import Cohort
from raypipe.embedding.pca import Preprocessing, default_limits
from raypipe.embedding.stage import METHODS
from raypipe.execution.work import Work
from raypipe.stats.pca import principal_components
from raypipe.stats.seeds import derive_seed, generator

FULL_SAY = 0.7
"""The agreement among a member's own resamples from which it has a full say."""

_LINKED_IN_RESAMPLES, _RESAMPLES_PER_TASK = 300, 25


class Member(NamedTuple):
    """The `points` of the clustered patients, and the name of the member's clusterer."""

    name: str
    points: np.ndarray
    clusterer: str = "kmeans"

    def partition(
        self, ks: Sequence[int], settings: ClusterSettings, work: Work
    ) -> dict[int, Partition]:
        """Return the member's own answer for each k that its points support."""
        return CLUSTERERS[self.clusterer].partition(
            self.points, ks, settings, work.under(self.name)
        )


def clusterer_of(method: str, settings: Settings) -> str:
    """Return the study's clusterer, or else the one of the method's paper."""
    usual = METHODS[method].PAPER_CLUSTERER if method in METHODS else "kmeans"
    return settings.clusterer or (usual if settings.beta is None else "snmf")


def clusterer_name(settings: Settings) -> str:
    """Return what the summary calls the study's way to cluster."""
    return "consensus" if settings.in_consensus else clusterer_of(settings.methods[0], settings)


def damped(scores: np.ndarray) -> np.ndarray:
    """Return `scores` with each of their first ten axes cut to the root of its lead over the tenth.

    Most pathways repeat a cohort's main axis, which would otherwise drown all others.
    """
    centred = scores - scores.mean(axis=0)
    axes, variances = principal_components(centred, MIN_DIMENSIONS)
    return centred - centred @ axes * (1 - (variances[-1:] / variances) ** 0.25) @ axes.T


def softened(scores: np.ndarray, k_max: int = 0) -> np.ndarray:
    """Return ten principal components, or `k_max`, each with the root of its spread."""
    components = leading_scores(scores, max(MIN_DIMENSIONS, k_max))
    return components / np.sqrt(components.std(axis=0).clip(1e-6))


def pca_points(cohort: Cohort, rows: np.ndarray, k_max: int, work: Work) -> np.ndarray:
    """Return the points of the member `pca`. In a large cohort, it learns from the `rows` alone."""
    if len(cohort.samples) > MOST_CLUSTERED:
        cohort, rows = cohort.subset(rows), np.arange(len(rows))
    return work.call("pca points", _pca_points, cohort, rows, k_max)


def _pca_points(cohort: Cohort, rows: np.ndarray, k_max: int) -> np.ndarray:
    preprocessing = Preprocessing.fit(cohort, default_limits(cohort))
    profiles = leading_scores(preprocessing.fuse(cohort.values), preprocessing.n_dimensions)
    return softened(profiles[rows].astype(float), k_max)


class Resampled(NamedTuple):
    """The `labels` of every resample, and the mean adjusted Rand index of successive ones."""

    labels: np.ndarray
    agreement: float


class Runs(NamedTuple):
    """By member and k, the clusters of the patients at `rows`, ``(n_resamples, len(rows))``."""

    rows: np.ndarray
    members: Mapping[str, Mapping[int, Resampled]]

    def labels(self, member: str) -> dict[int, np.ndarray]:
        """Return one member's clusters by k."""
        return {k: found.labels for k, found in self.members[member].items()}

    @property
    def weights(self) -> dict[str, float]:
        """Each member's say: equal, but for one that has found nothing.

        Such a member cuts every resample differently, at every k, and is hardly heard.
        """
        best = [max(found.agreement for found in by_k.values()) for by_k in self.members.values()]
        says = np.clip(np.array(best) / FULL_SAY, 0.1, 1) ** 4
        return dict(zip(self.members, (says / says.sum()).tolist(), strict=True))


def resample(
    member: Member, ks: Sequence[int], count: int, seed: int, work: Work
) -> dict[int, Resampled]:
    """Cluster `count` subsets of the patients at every k. All members get the same subsets."""
    subsets = draw_subsets(generator(seed, "resamples"), count, len(member.points))
    plan = Resampling(subsets, derive_seed(seed, "resample", member.name))
    found = work.map(f"{member.name} resamples", _resample, (member, plan), ks[::-1])
    return dict(zip(ks, found[::-1], strict=True))


def _resample(shared: tuple[Member, Resampling], k: int, device: str) -> Resampled:
    (_, points, clusterer), plan = shared
    labels = CLUSTERERS[clusterer].resample(points, k, plan, device).astype(np.int16)
    return Resampled(labels, agreement(labels[1:], labels[:-1]))


class _Labels(NamedTuple):
    labels: np.ndarray


def consensus_of(
    runs: Runs, ks: Sequence[int], work: Work
) -> tuple[dict[int, Partition], dict[int, np.ndarray]]:
    """Return the consensus of all `runs` at each k, and that of each resample alone."""
    stacks = [
        (weight, labels)
        for name, weight in runs.weights.items()
        for labels in runs.labels(name).values()
    ]
    resamples = range(len(stacks[0][1]))
    items: list[list[slice]] = [[slice(None)]]
    for first in resamples[::_RESAMPLES_PER_TASK]:
        items.append([slice(at, at + 1) for at in resamples[first : first + _RESAMPLES_PER_TASK]])
    results = work.map("consensus", _accumulate, (stacks, ks), items, stacked=False)
    cuts = np.concatenate([result.labels for result in results]).swapaxes(0, 1)
    whole = {k: cut for k, cut in zip(ks, cuts, strict=True) if cut[0].max() == k - 1}
    return (
        {k: Partition(cut[0].astype(int)) for k, cut in whole.items()},
        {k: cut[1:] for k, cut in whole.items()},
    )


def _accumulate(
    shared: tuple[list[tuple[float, np.ndarray]], Sequence[int]], parts: list[slice], device: str
) -> _Labels:
    stacks, ks = shared
    linked = np.arange(stacks[0][1].shape[1])
    linked = linked if parts == [slice(None)] else some(linked, _LINKED_IN_RESAMPLES)
    cuts = [accumulate([(w, labels[part]) for w, labels in stacks], ks, linked) for part in parts]
    return _Labels(np.array(cuts, np.int16))
