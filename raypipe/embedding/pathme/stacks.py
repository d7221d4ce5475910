"""What one autoencoder fit is, and how fits are cut into stacks that train together."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from raypipe.embedding.targets import Target

OPTIMISERS = ("momentum", "rmsprop", "adam", "nadam")
_LEAST_PATIENCE = 5

# Nanoseconds in one training step, measured on a CPU.
_STACK, _WEIGHT, _UNIT = 400_000, 16.0, 100.0
_WEIGHT_PER_SAMPLE, _FEATURE_PER_SAMPLE, _UNIT_PER_SAMPLE = 0.1, 1.3, 10.0
_LEAST_STEP, _MOST_STEP, _STACKS_WANTED = 1_500_000, 6_000_000, 4
_GPU_MEMORY_FACTOR = 8


@dataclass(frozen=True)
class Hyperparameters:
    """A point in the paper's search space.

    Attributes
    ----------
    units
        Hidden units per assay.
    keep
        The probability that dropout keeps an input feature.
    penalty, lasso_share
        λ and α of the sparse group lasso.
    """

    units: tuple[int, ...]
    batch_size: int
    optimiser: str
    learning_rate: float
    keep: float
    penalty: float
    lasso_share: float


class Race(NamedTuple):
    """The folds of one `trial` of a search, whose mean error is of use only below `bar`.

    They lose once that mean would not reach the bar by their last epoch, even if it kept the pace
    of the last `Training.patience` epochs.
    """

    trial: int
    bar: float


@dataclass(frozen=True)
class Job:
    """One autoencoder to fit.

    Attributes
    ----------
    features
        The columns of each assay that it reads, possibly none.
    train, monitor
        The rows that it learns from, and those whose error decides when it stops.
    seed
        Of its starting weights.
    race
        If set, the fit stops once the race is lost.
    """

    features: tuple[np.ndarray, ...]
    train: np.ndarray
    monitor: np.ndarray
    settings: Hyperparameters
    max_epochs: int
    seed: int
    race: Race | None = None

    @property
    def batch_size(self) -> int:
        """The batch size, limited by the training set."""
        return min(self.settings.batch_size, len(self.train))


@dataclass(frozen=True)
class Training:
    """What all fits of a run share.

    Attributes
    ----------
    assay_weights
        The weight of each assay's squared error.
    seed
        Of the batches and the dropout, which are the same for every model.
    patience, min_gain
        A model stops after more than `patience` epochs in which its error fell by no more than
        `min_gain`.
    patience_steps
        If set, patience also ends after this many steps, but not before five epochs. An epoch of
        small batches has many steps.
    max_steps
        If set, training ends with the epoch that reaches this many steps.
    epoch_samples
        If set, an epoch draws at most this many samples.
    principal_start
        Start from the first principal component, not from random weights.
    squared_groups
        Use the penalty as the paper prints it, which cannot switch an assay off.
    target
        An outcome of every sample for the scores to predict too. All fits must then learn from the
        same rows, and each keeps its last epoch.
    """

    assay_weights: tuple[float, ...]
    seed: int
    patience: int = 20
    min_gain: float = 0.0
    patience_steps: int | None = None
    max_steps: int | None = None
    epoch_samples: int | None = None
    principal_start: bool = False
    squared_groups: bool = False
    target: Target | None = None

    def steps_per_epoch(self, job: Job) -> int:
        """Return the number of batches in an epoch. A last, short batch is dropped."""
        n_train = len(job.train)
        return max(1, min(n_train, self.epoch_samples or n_train) // job.batch_size)

    def epochs_of(self, job: Job) -> int:
        """Return the most epochs that a job may take."""
        if self.max_steps is None:
            return job.max_epochs
        return min(job.max_epochs, math.ceil(self.max_steps / self.steps_per_epoch(job)))

    def patience_of(self, job: Job) -> int:
        """Return a job's patience in epochs."""
        if self.patience_steps is None:
            return self.patience
        epochs = self.patience_steps // self.steps_per_epoch(job)
        return min(self.patience, max(epochs, _LEAST_PATIENCE))


def shapes_of(jobs: Sequence[Job]) -> np.ndarray:
    """Return each job's features and hidden units by assay, shape ``(n_jobs, n_assays, 2)``."""
    widths = np.array([list(map(len, job.features)) for job in jobs])
    return np.stack([widths, (widths > 0) * [job.settings.units for job in jobs]], axis=2)


def teams_of(jobs: Sequence[Job]) -> np.ndarray:
    """Number the jobs from 0 in order, with one number for all that share a race."""
    numbers: dict[Race | int, int] = {}
    return np.array([numbers.setdefault(job.race or i, len(numbers)) for i, job in enumerate(jobs)])


def plan_stacks(jobs: Sequence[Job], memory_bytes: int, device: str = "cpu") -> list[list[int]]:
    """Group the positions of `jobs` into stacks of one batch size that fit in memory.

    On a CPU, a stack is small enough for the cache and, where its fixed costs allow, for several
    workers to share the jobs. On a GPU only memory cuts it, and it may take more. The slowest
    comes first, so that no worker is left with it at the end. The jobs of a race stay together.
    """
    on_gpu = device != "cpu"
    memory_bytes *= _GPU_MEMORY_FACTOR if on_gpu else 1
    teams, shapes = teams_of(jobs), shapes_of(jobs)
    alike: dict[tuple[int, int, int], list[int]] = defaultdict(list)
    # A stack's fixed cost lasts until its last model stops, and like rates stop at like times.
    by_team = dict(zip(teams.tolist(), jobs, strict=True))
    for team, job in sorted(by_team.items(), key=lambda item: item[1].settings.learning_rate):
        alike[job.batch_size, len(job.train), len(job.monitor)].append(team)
    (features, units), weights = shapes.sum(axis=1).T, shapes.prod(axis=2).sum(axis=1)
    costs = _WEIGHT_PER_SAMPLE * weights + _FEATURE_PER_SAMPLE * features + _UNIT_PER_SAMPLE * units
    costs = costs * [job.batch_size for job in jobs] + _WEIGHT * weights + _UNIT * units
    times = costs * [len(job.train) * max(job.max_epochs, 1) / job.batch_size for job in jobs]
    costs, times, sizes = (
        np.bincount(teams, of_jobs) for of_jobs in (costs, times, job_bytes(jobs))
    )

    def within_memory(members: np.ndarray) -> list[np.ndarray]:
        count = min(len(members), math.ceil(sizes[members].sum() / memory_bytes))
        parts = np.array_split(members, count)
        return parts if count == 1 else [stack for part in parts for stack in within_memory(part)]

    stacks = []
    for members in map(np.array, alike.values()):
        running = costs[members].cumsum()
        shared = min(_STACKS_WANTED * times[members].sum() / times.sum(), running[-1] / _LEAST_STEP)
        count = 1 if on_gpu else max(round(shared), math.ceil(running[-1] / _MOST_STEP))
        cuts = np.searchsorted(running, running[-1] * np.arange(1, count) / count)
        for part in np.split(members, np.unique(cuts[cuts > 0])):
            stacks += within_memory(part)
    stacks.sort(key=lambda stack: -times[stack].sum() * (1 + _STACK / costs[stack].sum()))
    return [np.flatnonzero(np.isin(teams, stack)).tolist() for stack in stacks]


def job_bytes(jobs: Sequence[Job]) -> np.ndarray:
    """Return the most memory that each job adds to a stack."""
    shapes, n_rows = shapes_of(jobs), [len(job.train) + len(job.monitor) for job in jobs]
    return 4 * (60 * shapes.prod(axis=2).sum(axis=1) + shapes.sum(axis=1) @ [3, 6] * n_rows)
