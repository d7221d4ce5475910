"""The clusterers: each turns the directions of points into one partition for each k.

Only workers need torch, so the kernels are imported where they are used.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import product
from math import ceil
from typing import NamedTuple

import numpy as np

from raypipe.clustering.consensus import (
    Consensus,
    consensus,
    cosine_silhouettes,
    scaled_beta,
    split_signs,
)
from raypipe.config import ClusterSettings
from raypipe.execution.work import Work
from raypipe.notes import Note, note
from raypipe.stats.matching import best_matches, overlaps
from raypipe.stats.pca import principal_components
from raypipe.stats.scaling import directions
from raypipe.stats.seeds import derive_seed, generator

_BYTES_PER_DISTANCE, _MIXTURES_PER_TASK = 32, 50
_MAX_STACK, _BYTES_PER_FACTOR_ENTRY, _ENTRIES_PER_TASK = 500, 48, 2**21
RESAMPLE_STARTS, _RESAMPLE_STEPS = 4, 50
_RESAMPLE_RANK = 32
_NULL_RUNS_MEET = 0.1
"""The optima of permuted data lie far apart, so its runs can be merged early."""


@dataclass(frozen=True)
class Partition:
    """The clusters found for one k.

    Attributes
    ----------
    labels
        From 0, shape ``(n_samples,)``.
    statistics
        The clusterer's own columns in the table of candidates.
    basis
        If the clusterer weighs the features: a column per cluster, as `top_features` takes it.
    preferred
        Whether the protocol's own rule chooses this k.
    """

    labels: np.ndarray
    statistics: dict[str, float] = field(default_factory=dict)
    basis: np.ndarray | None = None
    preferred: bool = False
    warnings: list[Note] = field(default_factory=list)


class Resampling(NamedTuple):
    """The patients of each resample, ``(n_resamples, n_drawn)``, and a seed for the starts."""

    subsets: np.ndarray
    seed: int

    def draws(self, k: int) -> np.ndarray:
        """Return the numbers that pick each subset's starting centres."""
        return generator(self.seed, k).random((len(self.subsets), RESAMPLE_STARTS, k))


class Clusterer(NamedTuple):
    """One way to cluster.

    Attributes
    ----------
    partition
        Clusters the points for each k. A k that they cannot support is left out.
    resample
        Clusters each subset of them, and labels every point by it.
    """

    partition: Callable[[np.ndarray, Sequence[int], ClusterSettings, Work], dict[int, Partition]]
    resample: Callable[[np.ndarray, int, Resampling, str], np.ndarray]


class _Best(NamedTuple):
    """The best of a stack of starts, and the loss of each start that was kept."""

    k: int
    labels: np.ndarray
    losses: np.ndarray


def _best_by_k(results: list[_Best]) -> dict[int, _Best]:
    """Join the stacks of each k, and leave out a k whose best start lost a cluster."""
    found = {}
    for k in sorted({result.k for result in results}):
        stacks = [result for result in results if result.k == k]
        labels = min(stacks, key=lambda stack: stack.losses.min()).labels
        if len(np.unique(labels)) == k:
            found[k] = _Best(k, labels, np.concatenate([stack.losses for stack in stacks]))
    return found


def kmeans_partition(
    profiles: np.ndarray, ks: Sequence[int], settings: ClusterSettings, work: Work
) -> dict[int, Partition]:
    """Keep the best of many starts of k-means."""
    points, stacks = directions(profiles), []
    starts, distinct = (
        settings.runs or settings.preset.kmeans_starts,
        np.unique(points.round(5), axis=0),
    )
    for k in (k for k in ks if k <= len(distinct)):
        size = (settings.stack_memory_mb << 20) // (_BYTES_PER_DISTANCE * k * sum(points.shape))
        size = min(size, _ENTRIES_PER_TASK // (k * len(points)))
        draws = generator(settings.seed, "k-means", k).random((starts, k))
        stacks += np.split(draws, range(0, starts, max(size, 1))[1:])
    return {
        k: Partition(
            labels,
            {
                "inertia": float(inertia.min()),
                "starts_at_best": float(np.isclose(inertia, inertia.min(), atol=1e-6).mean()),
            },
        )
        for k, labels, inertia in _best_by_k(work.map("k-means", _kmeans, points, stacks)).values()
    }


def _kmeans(points: np.ndarray, draws: np.ndarray, device: str) -> _Best:
    from raypipe.clustering.kmeans import kmeans, nearest

    starts = kmeans(points, draws, device=device)
    return _Best(draws.shape[1], nearest(points, starts.best), starts.inertia)


def _kmeans_resample(profiles: np.ndarray, k: int, plan: Resampling, device: str) -> np.ndarray:
    from raypipe.clustering.kmeans import kmeans, nearest

    points = directions(profiles).astype(np.float32)
    starts = kmeans(
        points[plan.subsets], plan.draws(k), max_iterations=_RESAMPLE_STEPS, device=device
    )
    return nearest(points, starts.best)


def mixture_partition(
    profiles: np.ndarray, ks: Sequence[int], settings: ClusterSettings, work: Work
) -> dict[int, Partition]:
    """Keep the likeliest of many starts of a mixture of round Gaussians."""
    starts = settings.runs or settings.preset.mixture_starts
    draws = [generator(settings.seed, "mixture", k).random((starts, k)) for k in reversed(ks)]
    cuts = range(_MIXTURES_PER_TASK, starts, _MIXTURES_PER_TASK)
    stacks = [stack for whole in draws for stack in np.split(whole, cuts)]
    best = _best_by_k(work.map("mixtures", _mixture, directions(profiles), stacks))
    return {
        k: Partition(labels, {"log_likelihood": -float(losses.min())})
        for k, labels, losses in best.values()
    }


def _mixture(points: np.ndarray, draws: np.ndarray, device: str) -> _Best:
    from raypipe.clustering.kmeans import classify, mixture

    rules, likelihood = mixture(points[None], draws[None], device=device)
    return _Best(draws.shape[1], classify(points, rules)[0], -likelihood)


def _mixture_resample(profiles: np.ndarray, k: int, plan: Resampling, device: str) -> np.ndarray:
    from raypipe.clustering.kmeans import classify, mixture

    points = directions(profiles).astype(np.float32)
    return classify(points, mixture(points[plan.subsets], plan.draws(k), device=device)[0])


class _Factorisation(NamedTuple):
    """The matrix has features in rows: as given, or `split` into positive and negative parts."""

    matrix: np.ndarray
    split: bool
    settings: ClusterSettings


class _Stack(NamedTuple):
    """Runs on the data, or on their `permutation` if it is above 0."""

    k: int
    beta: float
    permutation: int
    runs: range


class _Runs(NamedTuple):
    """Each run's labels and state, and the objective, labels and basis of the best."""

    labels: np.ndarray
    converged: np.ndarray
    complete: np.ndarray
    objective: float
    best_labels: np.ndarray
    best_basis: np.ndarray


def effort(settings: ClusterSettings) -> tuple[int, int]:
    """Return the number of runs per consensus, and of permutations."""
    usual = settings.preset.nmf_permutations
    permutations = usual if settings.permutations is None else settings.permutations
    return settings.runs or settings.preset.nmf_runs, permutations


def given_betas(settings: ClusterSettings) -> Sequence[float]:
    """Return the values of β to try, or none if one is to be scaled to the data."""
    if (beta := settings.beta) is not None:
        return sorted(set(beta)) if isinstance(beta, list) else [beta]
    return settings.preset.nmf_betas


def snmf_partition(
    profiles: np.ndarray, ks: Sequence[int], settings: ClusterSettings, work: Work
) -> dict[int, Partition]:
    """Cut the consensus of many sparse NMFs, at the β of highest cophenetic correlation."""
    split = not settings.preset.published_clustering or bool((profiles < 0).any())
    problem = _Factorisation(split_signs(profiles) if split else profiles.T, split, settings)
    betas = given_betas(settings) or [scaled_beta(problem.matrix)]
    # The slowest work comes first, so that no worker is left with it at the end.
    grid = list(product(sorted(ks, reverse=True), betas))

    stacks = [stack for k, beta in grid for stack in _stacks(problem, k, beta, 0)]
    by_setting = defaultdict(list)
    for stack, runs in zip(stacks, work.map("sparse NMF", _run, problem, stacks), strict=True):
        by_setting[stack.k, stack.beta].append(runs)
    items = [(k, np.concatenate([runs.labels for runs in by_setting[k, b]])) for k, b in grid]
    cuts = dict(zip(grid, work.map("consensus", _cut, None, items, stacked=False), strict=True))

    chosen = [
        max(whole, key=lambda key: cuts[key].cophenetic)
        for k in sorted(ks, reverse=True)
        if (whole := [key for key in grid if key[0] == k and cuts[key].labels.max() == k - 1])
    ]
    nulls, found = _nulls(problem, chosen, work), {}
    for key in reversed(chosen):
        statistics = {"beta": key[1], **_against_null(cuts[key].cophenetic, nulls.get(key))}
        found[key[0]] = _describe(problem, by_setting[key], cuts[key], statistics)
    return found


def _snmf_resample(profiles: np.ndarray, k: int, plan: Resampling, device: str) -> np.ndarray:
    """Factorise each subset once, starting from k of its patients."""
    from raypipe.clustering.snmf import label_from_subsets

    matrix = split_signs(profiles)
    axes = principal_components(matrix.T, max(_RESAMPLE_RANK, 2 * k)).axes
    shuffled = generator(plan.seed, k).permuted(plan.subsets, axis=1)
    starts = shuffled.take(range(k), axis=1, mode="wrap")
    beta = scaled_beta(matrix)
    return label_from_subsets(matrix, beta, plan.subsets, starts, axes, device=device)


def _stacks(problem: _Factorisation, k: int, beta: float, permutation: int) -> list[_Stack]:
    """Cut the runs into stacks of even size, which fit the memory and take about a second."""
    room = (problem.settings.stack_memory_mb << 20) // _BYTES_PER_FACTOR_ENTRY
    most = max(1, min(room, _ENTRIES_PER_TASK) // (k * sum(problem.matrix.shape)))
    runs = range(effort(problem.settings)[0])
    size = ceil(len(runs) / ceil(len(runs) / min(most, _MAX_STACK)))
    return [_Stack(k, beta, permutation, runs[start : start + size]) for start in runs[::size]]


def _run(problem: _Factorisation, stack: _Stack, device: str) -> _Runs:
    from raypipe.clustering.snmf import MEET_WITHIN, factorise

    matrix, seed = problem.matrix, problem.settings.seed
    if stack.permutation:
        # A feature's positive and negative parts move together.
        parts = matrix.reshape(1 + problem.split, -1, matrix.shape[1])
        order = generator(seed, "snmf", "null", stack.permutation).random(parts.shape[1:]).argsort()
        matrix = np.take_along_axis(parts, order[None], axis=2).reshape(matrix.shape)
    seeds = [derive_seed(seed, "snmf", stack.k, stack.permutation, run) for run in stack.runs]
    within = _NULL_RUNS_MEET if stack.permutation else MEET_WITHIN
    fits = factorise(matrix, stack.k, stack.beta, seeds, meet_within=within, device=device)
    labels, best = fits.labels(unit_basis=problem.split).astype(np.int16), fits.objective.argmin()
    objective, basis = float(fits.objective[best]), fits.basis[best].copy()
    return _Runs(labels, fits.converged, fits.complete, objective, labels[best], basis)


def _cut(_: None, item: tuple[int, np.ndarray], device: str) -> Consensus:
    return consensus(item[1], item[0])


def _null(problem: _Factorisation, stacks: list[_Stack], device: str) -> Consensus:
    labels = np.concatenate([_run(problem, stack, device).labels for stack in stacks])
    return consensus(labels, stacks[0].k)


def _nulls(
    problem: _Factorisation, grid: list[tuple[int, float]], work: Work
) -> dict[tuple[int, float], np.ndarray]:
    """Return the cophenetic correlations of permuted data, for each k and its chosen β."""
    if (n := effort(problem.settings)[1]) == 0:
        return {}
    items = [_stacks(problem, k, beta, i) for k, beta in grid for i in range(1, n + 1)]
    found = [cut.cophenetic for cut in work.map("permutations", _null, problem, items)]
    return dict(zip(grid, np.reshape(found, (-1, n)), strict=True))


def _against_null(cophenetic: float, null: np.ndarray | None) -> dict[str, float]:
    if null is None:
        return {}
    sd = float(null.std(ddof=1)) if len(null) > 1 else 0.0
    return {
        "null_mean": float(null.mean()),
        # The paper's bound is that of an interval for the null's mean, not for one draw.
        "null_bound": float(null.mean()) + 1.96 * sd / len(null) ** 0.5,
        "null_p_value": float((null >= cophenetic).sum() + 1) / (len(null) + 1),
    }


def _describe(
    problem: _Factorisation, stacks: list[_Runs], cut: Consensus, statistics: dict[str, float]
) -> Partition:
    best = min(stacks, key=lambda runs: runs.objective)
    converged = float(np.concatenate([runs.converged for runs in stacks]).mean())
    complete = float(np.concatenate([runs.complete for runs in stacks]).mean())
    faults = {"nmf_not_converged": 1 - converged, "nmf_lost_component": 1 - complete}
    best_run = np.unique(best.best_labels, return_inverse=True)[1]
    # Each cluster gets the component of the best run that shares most samples with it.
    basis = directions(best.best_basis.T).T if problem.split else best.best_basis
    order = best_matches(overlaps(cut.labels, best.best_labels, basis.shape[1]))
    beats_null = cut.cophenetic > statistics.get("null_bound", np.inf)
    return Partition(
        labels=cut.labels,
        statistics={
            **statistics,
            "objective": best.objective,
            "cophenetic": cut.cophenetic,
            "consensus_silhouette": cut.silhouette,
            "best_run_silhouette": float(cosine_silhouettes(problem.matrix.T, best_run).mean()),
            "runs_converged": converged,
            "runs_complete": complete,
        },
        basis=basis[:, order],
        preferred=problem.settings.preset.published_clustering and beats_null,
        warnings=[note(code, share=share) for code, share in faults.items() if share > 0.1],
    )


CLUSTERERS = {
    "kmeans": Clusterer(kmeans_partition, _kmeans_resample),
    "mixture": Clusterer(mixture_partition, _mixture_resample),
    "snmf": Clusterer(snmf_partition, _snmf_resample),
}
