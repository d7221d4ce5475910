"""What one autoencoder fit is, and how fits are cut into stacks that train together.

A block is one model's two layers for one assay. Blocks are padded to the shape of their bucket, so
a model that is wide in one assay pads nothing in the others.
"""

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
_STACK, _BUCKET, _BLOCK = 200_000, 30_000, 500
_WEIGHT, _WEIGHT_PER_SAMPLE, _FEATURE_PER_SAMPLE, _UNIT_PER_SAMPLE = 3.0, 0.15, 1.0, 8.0
_LEAST_STEP, _MOST_STEP, _STACKS_WANTED = 1_200_000, 3_000_000, 8
# On a GPU a step costs kernel launches, hardly arithmetic. These two factors are estimates.
_GPU_BUCKET_FACTOR, _GPU_MEMORY_FACTOR = 100, 8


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
    """

    features: tuple[np.ndarray, ...]
    train: np.ndarray
    monitor: np.ndarray
    settings: Hyperparameters
    max_epochs: int
    seed: int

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
    epoch_samples: int | None = None
    principal_start: bool = False
    squared_groups: bool = False
    target: Target | None = None

    def steps_per_epoch(self, job: Job) -> int:
        """Return the number of batches in an epoch. A last, short batch is dropped."""
        n_train = len(job.train)
        return max(1, min(n_train, self.epoch_samples or n_train) // job.batch_size)

    def patience_of(self, job: Job) -> int:
        """Return a job's patience in epochs."""
        if self.patience_steps is None:
            return self.patience
        epochs = self.patience_steps // self.steps_per_epoch(job)
        return min(self.patience, max(epochs, _LEAST_PATIENCE))


class Bucket(NamedTuple):
    """The blocks of one `assay` of some `models`, which rise, with their padded shape."""

    assay: int
    models: np.ndarray
    n_features: int
    n_units: int


def plan_buckets(jobs: Sequence[Job], device: str = "cpu") -> list[Bucket]:
    """Return the buckets of one stack."""
    return _buckets(_shapes(jobs), jobs[0].batch_size, device)


def plan_stacks(jobs: Sequence[Job], memory_bytes: int, device: str = "cpu") -> list[list[int]]:
    """Group the positions of `jobs` into stacks of similar models that fit in memory.

    On a CPU, a stack is small enough for the cache and, where its fixed costs allow, for several
    workers to share the jobs. On a GPU only memory cuts it, and it may take more. The slowest
    comes first, so that no worker is left with it at the end.
    """
    on_gpu = device != "cpu"
    memory_bytes *= _GPU_MEMORY_FACTOR if on_gpu else 1
    alike: dict[tuple[int, int, int], list[int]] = defaultdict(list)
    for position, job in enumerate(jobs):
        alike[job.batch_size, len(job.train), len(job.monitor)].append(position)
    shapes, batch_sizes = _shapes(jobs), np.array([job.batch_size for job in jobs])
    costs = (_cost(shapes, batch_sizes[:, None]) * (shapes[..., 0] > 0)).sum(axis=1)
    times = costs * [len(job.train) * max(job.max_epochs, 1) / job.batch_size for job in jobs]

    def within_memory(members: np.ndarray, batch_size: int, n_rows: int) -> list[np.ndarray]:
        needed = stack_bytes(_buckets(shapes[members], batch_size, device), n_rows)
        if needed <= memory_bytes or len(members) == 1:
            return [members]
        parts = np.array_split(members, min(len(members), math.ceil(needed / memory_bytes)))
        return [stack for part in parts for stack in within_memory(part, batch_size, n_rows)]

    stacks = []
    for (batch_size, *rows), positions in alike.items():
        members = np.array(positions)[np.argsort(costs[positions], kind="stable")]
        running = costs[members].cumsum()
        shared = min(_STACKS_WANTED * times[members].sum() / times.sum(), running[-1] / _LEAST_STEP)
        count = 1 if on_gpu else max(round(shared), math.ceil(running[-1] / _MOST_STEP))
        cuts = np.searchsorted(running, running[-1] * np.arange(1, count) / count)
        for part in np.split(members, np.unique(cuts[cuts > 0])):
            stacks += within_memory(part, batch_size, sum(rows))
    stacks.sort(key=lambda stack: -times[stack].sum() * (1 + _STACK / costs[stack].sum()))
    return [stack.tolist() for stack in stacks]


def stack_bytes(buckets: Sequence[Bucket], n_rows: int) -> int:
    """Return the memory that training needs, for models that each read `n_rows` samples."""
    return 4 * sum(
        len(models) * (24 * features * units + n_rows * (4 * features + 8 * units))
        for _, models, features, units in buckets
    )


def _shapes(jobs: Sequence[Job]) -> np.ndarray:
    """Return the features and the units of every block, shape ``(n_jobs, n_assays, 2)``."""
    widths = [list(map(len, job.features)) for job in jobs]
    return np.stack([widths, [job.settings.units for job in jobs]], axis=2)


def _cost(shapes: np.ndarray, batch_size: int | np.ndarray) -> np.ndarray:
    features, units = shapes[..., 0], shapes[..., 1]
    per_sample = features * (_FEATURE_PER_SAMPLE + _WEIGHT_PER_SAMPLE * units)
    return (
        _BLOCK + _WEIGHT * features * units + batch_size * (per_sample + _UNIT_PER_SAMPLE * units)
    )


def _buckets(shapes: np.ndarray, batch_size: int, device: str) -> list[Bucket]:
    overhead = _BUCKET * (1 if device == "cpu" else _GPU_BUCKET_FACTOR)
    return [
        Bucket(assay, np.sort(models), *blocks[models].max(axis=0).tolist())
        for assay, blocks in enumerate(shapes.swapaxes(0, 1))
        if blocks.any()
        for models in _split(blocks, np.flatnonzero(blocks[:, 0]), batch_size, overhead)
    ]


def _split(
    blocks: np.ndarray, models: np.ndarray, batch_size: int, overhead: float
) -> list[np.ndarray]:
    """Cut by features, units or weights while that saves more than a bucket's `overhead`."""
    shapes, counts = blocks[models], np.arange(1, len(models) + 1)
    orders = models[np.argsort([*shapes.T, shapes.prod(axis=1)], axis=1, kind="stable")]
    small, large = (
        _cost(np.maximum.accumulate(blocks[order], axis=1), batch_size) * counts
        for order in (orders, orders[:, ::-1])
    )
    savings = small[:, -1:] - small[:, :-1] - large[:, -2::-1]
    if savings.max(initial=0) < overhead:
        return [models]
    key, last = np.unravel_index(savings.argmax(), savings.shape)
    halves = np.split(orders[key], [last + 1])
    return [part for half in halves for part in _split(blocks, half, batch_size, overhead)]
