"""The members, each of which clusters in a space of its own, and their consensus at every k."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from raypipe.clustering.clusterers import CLUSTERERS, Partition, Resampling
from raypipe.clustering.consensus import accumulate, agreement, draw_subsets
from raypipe.clustering.space import (
    MIN_DIMENSIONS,
    Space,
    graph_coordinates,
    leading_scores,
    some,
)
from raypipe.config import ClusterSettings, Settings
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


def graph_member(space: Space, clusterer: str = "kmeans") -> Member:
    """Return the member that fuses a neighbour graph of each block."""
    return Member("graph", graph_coordinates(space.assays, space.clustered), clusterer)


class _Labels(NamedTuple):
    labels: np.ndarray


class Runs(NamedTuple):
    """By member and k, the clusters of the patients at `rows`, ``(n_resamples, len(rows))``."""

    rows: np.ndarray
    labels: Mapping[str, Mapping[int, np.ndarray]]

    @property
    def weights(self) -> dict[str, float]:
        """Each member's say: equal, but for one that has found nothing.

        Such a member cuts every resample differently, at every k, and is hardly heard.
        """
        best = {
            name: max(agreement(runs[1:], runs[:-1]) for runs in by_k.values())
            for name, by_k in self.labels.items()
        }
        says = np.clip(np.array(list(best.values())) / FULL_SAY, 0.1, 1) ** 4
        return dict(zip(best, (says / says.sum()).tolist(), strict=True))


def resample(
    members: Sequence[Member],
    rows: np.ndarray,
    ks: Sequence[int],
    count: int,
    seed: int,
    work: Work,
) -> Runs:
    """Let every member cluster the same `count` subsets of the patients, at every k."""
    subsets = draw_subsets(generator(seed, "resamples"), count, len(rows))
    plan = Resampling(subsets, seed)
    items = [(at, k) for at in range(len(members)) for k in reversed(ks)]
    found: dict[str, dict[int, np.ndarray]] = {member.name: {} for member in members}
    results = work.map("resamples", _resample, (members, plan), items)
    for (at, k), result in zip(items, results, strict=True):
        found[members[at].name][k] = result.labels
    return Runs(rows, found)


def _resample(
    shared: tuple[Sequence[Member], Resampling], item: tuple[int, int], device: str
) -> _Labels:
    (members, plan), (at, k) = shared, item
    name, points, clusterer = members[at]
    own = plan._replace(seed=derive_seed(plan.seed, "resample", name))
    return _Labels(CLUSTERERS[clusterer].resample(points, k, own, device).astype(np.int16))


def consensus_of(
    runs: Runs, ks: Sequence[int], work: Work
) -> tuple[dict[int, Partition], dict[int, np.ndarray]]:
    """Return the consensus of all `runs` at each k, and that of each resample alone."""
    stacks = [
        (weight, labels)
        for name, weight in runs.weights.items()
        for labels in runs.labels[name].values()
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
