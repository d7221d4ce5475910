"""What one autoencoder fit is, and how many of them are cut into stacks."""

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
_STACK_COST, _UPDATE_COST, _FEATURE_COST, _UNIT_COST = 4e6, 20, 4, 50


def plan_stacks(jobs: Sequence[Job], memory_bytes: int) -> list[list[int]]:
    """Group the positions of `jobs` into stacks that fit in memory and waste little on padding."""
    alike = defaultdict(list)
    for position, job in enumerate(jobs):
        alike[job.batch_size, len(job.train), len(job.monitor)].append(position)
    shapes = np.array([[list(map(len, job.features)), job.settings.units] for job in jobs], float)
    stacks = []
    for (batch_size, *rows), positions in alike.items():
        pending = [np.array(positions)]
        while pending:
            group = pending.pop()
            gain, halves = _best_split(shapes[group], batch_size)
            size = len(group) * bytes_per_model(*shapes[group].max(axis=0), n_rows=sum(rows))
            if gain > _STACK_COST:
                pending += [group[half] for half in halves]
            elif size > memory_bytes and len(group) > 1:
                pending += np.array_split(group[np.concatenate(halves)], 2)
            else:
                stacks.append(sorted(group.tolist()))
    return stacks


def bytes_per_model(features: np.ndarray, units: np.ndarray, *, n_rows: int) -> float:
    """Return the memory that training needs for each model of a stack of this padded shape."""
    return 4 * float(20 * features @ units + n_rows * (4 * features.sum() + 8 * units.sum()))


def _best_split(shapes: np.ndarray, batch_size: int) -> tuple[float, list[np.ndarray]]:
    """Return the most time that cutting along one dimension saves, and the two parts."""

    def costs(ordered: np.ndarray) -> np.ndarray:
        features, units = np.maximum.accumulate(ordered).transpose(1, 0, 2)
        per_sample = _FEATURE_COST * features + _UNIT_COST * units
        each = features * units * (batch_size + _UPDATE_COST) + batch_size * per_sample
        return np.append(0, each.sum(axis=1) * np.arange(1, len(ordered) + 1))

    best: tuple[float, list[np.ndarray]] = (-1.0, [])
    for order in np.argsort(shapes.reshape(len(shapes), -1), axis=0, kind="stable").T:
        total = costs(shapes[order]) + costs(shapes[order[::-1]])[::-1]
        cut = int(total.argmin())
        if total[0] - total[cut] > best[0]:
            best = (total[0] - total[cut], np.split(order, [cut]))
    return best
