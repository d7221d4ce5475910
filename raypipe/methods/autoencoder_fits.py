"""What one autoencoder fit is, and how many of them are cut into stacks."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

OPTIMISERS = ("momentum", "rmsprop", "adam", "nadam")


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
    epoch_samples
        If set, an epoch draws at most this many samples.
    principal_start
        Start from the first principal component, not from random weights.
    squared_groups
        Use the penalty as the paper prints it, which cannot switch an assay off.
    """

    assay_weights: tuple[float, ...]
    seed: int
    patience: int = 20
    min_gain: float = 0.0
    epoch_samples: int | None = None
    principal_start: bool = False
    squared_groups: bool = False


# The time of one training step, in that of a weight's multiply-add. Measured on a CPU.
_STACK_COST, _UPDATE_COST, _FEATURE_COST, _UNIT_COST = 2e6, 10, 4, 20


def plan_stacks(jobs: Sequence[Job], memory_bytes: int) -> list[list[int]]:
    """Group the positions of `jobs` into stacks that fit in memory and waste little on padding.

    The slowest stack comes first, so that no worker is left with it at the end.
    """
    alike: dict[tuple[int, int, int], list[int]] = defaultdict(list)
    for position, job in enumerate(jobs):
        alike[job.batch_size, len(job.train), len(job.monitor)].append(position)
    shapes = np.array([[list(map(len, job.features)), job.settings.units] for job in jobs], float)
    stacks = []
    for (batch_size, *rows), positions in alike.items():
        for group in _merge_by_shape(shapes[positions], batch_size):
            members = np.array(positions)[group]
            size = bytes_per_model(*shapes[members].max(axis=0), n_rows=sum(rows))
            n_stacks = math.ceil(len(members) / max(1, memory_bytes // size))
            step = _STACK_COST + len(members) / n_stacks * _step_cost(
                shapes[members].max(0), batch_size
            )
            time = step * rows[0] / batch_size * max(jobs[i].max_epochs for i in members)
            stacks += [(time, part.tolist()) for part in np.array_split(members, n_stacks)]
    return [stack for _, stack in sorted(stacks, reverse=True)]


def bytes_per_model(features: np.ndarray, units: np.ndarray, *, n_rows: int) -> float:
    """Return the memory that training needs for each model of a stack of this padded shape."""
    return 4 * float(20 * features @ units + n_rows * (4 * features.sum() + 8 * units.sum()))


def _step_cost(shape: np.ndarray, batch_size: int) -> np.ndarray:
    features, units = shape[..., 0, :], shape[..., 1, :]
    per_sample = _FEATURE_COST * features + _UNIT_COST * units
    return (features * units * (batch_size + _UPDATE_COST) + batch_size * per_sample).sum(-1)


def _merge_by_shape(shapes: np.ndarray, batch_size: int) -> list[np.ndarray]:
    """Join groups, the cheapest pair first, while the padding costs less than a stack does."""

    def padding_costs(i: int) -> np.ndarray:
        joined = _step_cost(np.maximum(padded, padded[i]), batch_size) * (counts + counts[i])
        apart = _step_cost(padded, batch_size) * counts
        costs = np.where(counts > 0, joined - apart - apart[i], np.inf)
        costs[i] = np.inf
        return costs

    # Rounding sizes up by as much as a fifth leaves few distinct shapes, however many jobs.
    rounded = np.ceil(np.log1p(shapes) / np.log(1.2))
    _, group, counts = np.unique(rounded, axis=0, return_inverse=True, return_counts=True)
    padded = np.array([shapes[group == i].max(axis=0) for i in range(len(counts))])
    costs = np.array([padding_costs(i) for i in range(len(counts))])
    while costs[pair := np.unravel_index(costs.argmin(), costs.shape)] < _STACK_COST:
        i, j = map(int, pair)
        padded[i], group[group == j] = np.maximum(padded[i], padded[j]), i
        counts[i], counts[j] = counts[i] + counts[j], 0
        costs[i] = costs[:, i] = padding_costs(i)
        costs[j] = costs[:, j] = np.inf
    return [np.flatnonzero(group == i) for i in np.flatnonzero(counts)]
