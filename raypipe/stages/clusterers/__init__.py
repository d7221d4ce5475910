"""Clusterers turn profiles into one partition for each k. Each is a module of this package."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import import_module
from typing import Protocol, cast

import numpy as np
import pandas as pd

from raypipe.config import ClusterSettings
from raypipe.stages.work import Work


@dataclass(frozen=True)
class Partition:
    """The clusters found for one k.

    Attributes
    ----------
    labels
        From 0, shape ``(n_samples,)``.
    confidence
        From 0 to 1, same shape.
    statistics
        One row of the table of candidates.
    markers
        Columns ``cluster`` (as in `labels`), ``feature`` and whatever ranks the features.
    preferred
        Whether the protocol's own rule chooses this k.
    """

    labels: np.ndarray
    confidence: np.ndarray
    statistics: dict[str, float] = field(default_factory=dict)
    markers: pd.DataFrame | None = None
    preferred: bool = False
    warnings: list[str] = field(default_factory=list)


class Clusterer(Protocol):
    """The function of a clusterer's module."""

    def partition(
        self, profiles: pd.DataFrame, ks: Sequence[int], settings: ClusterSettings, work: Work
    ) -> dict[int, Partition]:
        """Cluster the rows of `profiles`. A k that the data cannot support is left out."""


def clusterer(name: str) -> Clusterer:
    """Import the clusterer called `name`."""
    return cast(Clusterer, import_module(f"{__name__}.{name}"))
