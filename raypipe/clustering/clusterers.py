"""The clusterers: each turns profiles into one partition for each k."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from raypipe.clustering.consensus import consensus, cosine_silhouettes, scaled_beta, split_signs
from raypipe.clustering.partition import directions
from raypipe.config import ClusterSettings
from raypipe.execution.work import Result, Work
from raypipe.stats.seeds import derive_seed, generator

_RESAMPLE_STARTS = 8


@dataclass(frozen=True)
class Partition:
    """The clusters found for one k.

    Attributes
    ----------
    labels
        From 0, shape ``(n_samples,)``.
    statistics
        One row of the table of candidates.
    basis
        If the clusterer weighs the features: a column per cluster, as `top_features` takes it.
    preferred
        Whether the protocol's own rule chooses this k.
    """

    labels: np.ndarray
    statistics: dict[str, float] = field(default_factory=dict)
    basis: np.ndarray | None = None
    preferred: bool = False
    warnings: list[str] = field(default_factory=list)


class Clusterer(NamedTuple):
    """One way to cluster.

    Attributes
    ----------
    partition
        Clusters the rows of the profiles for each k. A k that they cannot support is left out.
    resample
        Clusters each of some subsets, ``(n_resamples, n_drawn)``, and labels every sample by it.
    """

    partition: Callable[[np.ndarray, Sequence[int], ClusterSettings, Work], dict[int, Partition]]
    resample: Callable[[np.ndarray, int, np.ndarray, int, str], np.ndarray]


def resample_draws(subsets: np.ndarray, k: int, seed: int) -> np.ndarray:
    """Return the numbers that pick each subset's starting centres, whatever stack it is in."""
    return np.array([generator(seed, s.tobytes()).random((_RESAMPLE_STARTS, k)) for s in subsets])


_BYTES_PER_DISTANCE = 32


class _Starts(NamedTuple):
    k: int
    draws: np.ndarray


def kmeans_partition(
    profiles: np.ndarray, ks: Sequence[int], settings: ClusterSettings, work: Work
) -> dict[int, Partition]:
    """Cluster the rows of `profiles`, scaled to unit length, for each k that they support."""
    points = directions(profiles)
    distinct = len(np.unique(points.round(5), axis=0))
    stacks = [
        stack for k in ks if k <= distinct for stack in _kmeans_stacks(k, points.shape, settings)
    ]
    by_k: dict[int, list[Result]] = {}
    for stack, result in zip(stacks, work.map("k-means", _run_kmeans, points, stacks), strict=True):
        by_k.setdefault(stack.k, []).append(result)
    found = {k: _best(points, results) for k, results in by_k.items()}
    return {k: best for k, best in found.items() if len(np.unique(best.labels)) == k}


def kmeans_resample(
    profiles: np.ndarray, k: int, subsets: np.ndarray, seed: int, device: str
) -> np.ndarray:
    """Keep the best of a few starts on each subset, and give every sample its nearest centre."""
    from raypipe.clustering.kmeans import kmeans, nearest

    points = directions(profiles).astype(np.float32)
    draws = resample_draws(subsets, k, seed)
    return nearest(points, kmeans(points[subsets], draws, device=device).best)


def _kmeans_stacks(k: int, shape: tuple[int, ...], settings: ClusterSettings) -> list[_Starts]:
    starts = settings.runs or settings.preset.kmeans_starts
    draws = generator(settings.seed, "k-means", k).random((starts, k))
    size = max(1, (settings.stack_memory_mb << 20) // (_BYTES_PER_DISTANCE * k * sum(shape)))
    return [_Starts(k, draws[start : start + size]) for start in range(0, starts, size)]


def _run_kmeans(points: np.ndarray, stack: _Starts, device: str) -> Result:
    from raypipe.clustering.kmeans import kmeans

    starts = kmeans(points, stack.draws, device=device)
    return {"centres": starts.best, "inertia": starts.inertia}


def _best(points: np.ndarray, results: list[Result]) -> Partition:
    from raypipe.clustering.kmeans import nearest

    best = min(results, key=lambda result: result["inertia"].min())
    inertia = np.concatenate([result["inertia"] for result in results])
    return Partition(
        labels=nearest(points, best["centres"]),
        statistics={
            "inertia": float(inertia.min()),
            "starts_at_best": float(np.isclose(inertia, inertia.min(), atol=1e-6).mean()),
        },
    )


_STARTS_PER_TASK = 50


def mixture_partition(
    profiles: np.ndarray, ks: Sequence[int], settings: ClusterSettings, work: Work
) -> dict[int, Partition]:
    """Cluster the rows of `profiles`, scaled to unit length, for each k that they support."""
    starts = settings.runs or settings.preset.mixture_starts
    draws = [generator(settings.seed, "mixture", k).random((starts, k)) for k in reversed(ks)]
    cuts = range(_STARTS_PER_TASK, starts, _STARTS_PER_TASK)
    items = [part for whole in draws for part in np.split(whole, cuts)]
    results = work.map("mixtures", best_of, profiles, items)
    # Of the fits for one k, the most likely comes last and stays.
    best = {fit["k"]: fit for fit in sorted(results, key=lambda fit: fit["log_likelihood"])}
    return {
        k: Partition(best[k]["labels"], {"log_likelihood": best[k]["log_likelihood"]})
        for k in ks
        if len(np.unique(best[k]["labels"])) == k
    }


def best_of(profiles: np.ndarray, draws: np.ndarray, device: str) -> Result:
    """Return the most likely fit from the starts in `draws`, ``(n_starts, k)``."""
    from raypipe.clustering.kmeans import (
        classify,
        mixture,  # Only workers need torch.
    )

    points = directions(profiles)
    rules, likelihood = mixture(points[None], draws[None], device=device)
    labels = classify(points, rules)[0]
    return {"k": draws.shape[1], "labels": labels, "log_likelihood": float(likelihood[0])}


def mixture_resample(
    profiles: np.ndarray, k: int, subsets: np.ndarray, seed: int, device: str
) -> np.ndarray:
    """Keep the best of a few starts on each subset, and classify every sample by it."""
    from raypipe.clustering.kmeans import classify, mixture

    points = directions(profiles).astype(np.float32)
    rules, _ = mixture(points[subsets], resample_draws(subsets, k, seed), device=device)
    return classify(points, rules)


_MAX_STACK, _BYTES_PER_FACTOR_ENTRY = 250, 48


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
    """Cluster the rows of `profiles` for each k, at the β of highest cophenetic correlation."""
    split = not settings.preset.published_clustering or bool((profiles < 0).any())
    problem = _Factorisation(split_signs(profiles) if split else profiles.T, split, settings)
    betas = given_betas(settings) or [scaled_beta(problem.matrix)]
    # The slowest work comes first, so that no worker is left with it at the end.
    grid = list(product(sorted(ks, reverse=True), betas))

    stacks = [stack for k, beta in grid for stack in _stacks(problem, k, beta, 0)]
    by_setting = defaultdict(list)
    for stack, result in zip(stacks, work.map("sparse NMF", _run, problem, stacks), strict=True):
        by_setting[stack.k, stack.beta].append(result)
    items = [(k, np.concatenate([r["labels"] for r in by_setting[k, b]])) for k, b in grid]
    cuts = dict(zip(grid, work.map("consensus", _cut, None, items, stacked=False), strict=True))
    nulls = _nulls(problem, grid, work)

    found = {}
    for k in sorted(ks):
        whole = [key for key in grid if key[0] == k and cuts[key]["labels"].max() == k - 1]
        if whole:
            key = max(whole, key=lambda key: cuts[key]["cophenetic"])
            statistics = {"beta": key[1], **_against_null(cuts[key]["cophenetic"], nulls.get(key))}
            found[k] = _describe(problem, by_setting[key], cuts[key], statistics)
    return found


def snmf_resample(
    profiles: np.ndarray, k: int, subsets: np.ndarray, seed: int, device: str
) -> np.ndarray:
    """Factorise each subset once, and give every sample its largest component."""
    from raypipe.clustering.snmf import factorise

    matrix, included = split_signs(profiles), np.zeros((len(subsets), len(profiles)), bool)
    np.put_along_axis(included, subsets, True, axis=1)
    seeds = [derive_seed(seed, subset.tobytes()) for subset in subsets]
    beta = scaled_beta(matrix)
    fits = factorise(matrix, k, beta, seeds, included=included, tolerance=1e-3, device=device)
    return fits.labels(unit_basis=True)


def _stacks(problem: _Factorisation, k: int, beta: float, permutation: int) -> list[_Stack]:
    run_bytes = _BYTES_PER_FACTOR_ENTRY * k * sum(problem.matrix.shape)
    size = int(np.clip((problem.settings.stack_memory_mb << 20) // run_bytes, 1, _MAX_STACK))
    runs = range(effort(problem.settings)[0])
    return [_Stack(k, beta, permutation, runs[start : start + size]) for start in runs[::size]]


def _run(problem: _Factorisation, stack: _Stack, device: str) -> Result:
    from raypipe.clustering.snmf import factorise  # Only workers need torch.

    matrix, seed = problem.matrix, problem.settings.seed
    if stack.permutation:
        # A feature's positive and negative parts move together.
        parts = matrix.reshape(1 + problem.split, -1, matrix.shape[1])
        order = generator(seed, "snmf", "null", stack.permutation).random(parts.shape[1:]).argsort()
        matrix = np.take_along_axis(parts, order[None], axis=2).reshape(matrix.shape)
    seeds = [derive_seed(seed, "snmf", stack.k, stack.permutation, run) for run in stack.runs]
    fits = factorise(matrix, stack.k, stack.beta, seeds, device=device)
    labels = fits.labels(unit_basis=problem.split).astype(np.int16)
    best = int(fits.objective.argmin())
    return {
        "labels": labels,
        "converged": fits.converged,
        "complete": fits.complete,
        "objective": float(fits.objective[best]),
        "best_labels": labels[best],
        "best_basis": fits.basis[best].copy(),
    }


def _cut(_: None, item: tuple[int, np.ndarray], device: str) -> Result:
    return consensus(item[1], item[0])._asdict()


def _null(problem: _Factorisation, stacks: list[_Stack], device: str) -> Result:
    labels = np.concatenate([_run(problem, stack, device)["labels"] for stack in stacks])
    return {"cophenetic": consensus(labels, stacks[0].k).cophenetic}


def _nulls(
    problem: _Factorisation, grid: list[tuple[int, float]], work: Work
) -> dict[tuple[int, float], np.ndarray]:
    """Return the cophenetic correlations of permuted data, for each k and β."""
    if (n := effort(problem.settings)[1]) == 0:
        return {}
    items = [_stacks(problem, k, beta, i) for k, beta in grid for i in range(1, n + 1)]
    found = [result["cophenetic"] for result in work.map("permutations", _null, problem, items)]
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
    problem: _Factorisation,
    results: list[Result],
    cut: Result,
    statistics: dict[str, float],
) -> Partition:
    best = min(results, key=lambda result: result["objective"])
    shares = {
        name: float(np.concatenate([result[name] for result in results]).mean())
        for name in ("converged", "complete")
    }
    faults = {
        "converged": "did not converge",
        "complete": "lost a component, a sign that k or beta is too large",
    }
    best_run = np.unique(best["best_labels"], return_inverse=True)[1]
    beats_null = cut["cophenetic"] > statistics.get("null_bound", np.inf)
    return Partition(
        labels=cut["labels"],
        statistics={
            **statistics,
            "objective": best["objective"],
            "cophenetic": cut["cophenetic"],
            "consensus_silhouette": cut["silhouette"],
            "best_run_silhouette": float(cosine_silhouettes(problem.matrix.T, best_run).mean()),
            **{f"runs_{name}": share for name, share in shares.items()},
        },
        basis=_basis(problem, best, cut["labels"]),
        preferred=problem.settings.preset.published_clustering and beats_null,
        warnings=[
            f"{1 - shares[name]:.0%} of the sparse NMF runs {fault}."
            for name, fault in faults.items()
            if shares[name] < 0.9
        ],
    )


def _basis(problem: _Factorisation, best: Result, labels: np.ndarray) -> np.ndarray:
    """Give each cluster the component of the best run that shares most samples with it."""
    basis, k = best["best_basis"], labels.max() + 1
    if problem.split:
        basis = basis / np.linalg.norm(basis, axis=0).clip(min=1e-12)
    overlap = np.bincount(labels * k + best["best_labels"], minlength=k * k).reshape(k, k)
    return basis[:, linear_sum_assignment(overlap, maximize=True)[1]]


CLUSTERERS = {
    "kmeans": Clusterer(kmeans_partition, kmeans_resample),
    "mixture": Clusterer(mixture_partition, mixture_resample),
    "snmf": Clusterer(snmf_partition, snmf_resample),
}
