"""What each part of the evaluation takes: an embedded and clustered cohort with its outcomes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import cast

import numpy as np
import pandas as pd

from raypipe.data.cohort import Cohort, Outcomes
from raypipe.embedding.interface import Embedding
from raypipe.storage.records import Findings

LEVEL = 0.05
MIN_GROUP = 5
"""A cluster needs this many patients for an estimate of its own."""


@dataclass(frozen=True)
class Subject:
    """An embedded and clustered cohort, with what is known of its patients.

    Attributes
    ----------
    scores
        A row for each of the cohort's samples, and a column for each pathway or factor.
    clusters
        The reported partition, from 1.
    partitions
        The partition found for each k.
    embedding
        The artifact that the scores came from, whose searched settings a refit reuses.
    """

    cohort: Cohort
    outcomes: Outcomes
    scores: pd.DataFrame
    clusters: np.ndarray
    partitions: dict[int, np.ndarray]
    embedding: Embedding | None = None


def entries(findings: Findings, kind: str) -> Mapping[str, Mapping[str, object]]:
    """Return the summary of each of the ``endpoints`` or ``labels``, by its name."""
    return cast(Mapping[str, Mapping[str, object]], findings.summary.get(kind, {}))


def splits(clusters: pd.DataFrame) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Yield each cluster or subgroup that divides, its patients' positions and their subgroups.

    `clusters` is the table of that name. Patients who were placed no deeper are left out.
    """
    if "subgroup" not in clusters:
        return
    codes, leaves = pd.factorize(clusters["subgroup"])
    paths = [str(leaf).split(".") for leaf in leaves]
    for depth in range(1, max(map(len, paths), default=0)):
        for parent in sorted({".".join(path[:depth]) for path in paths if len(path) > depth}):
            below = [str(leaf).startswith(f"{parent}.") for leaf in leaves]
            members = np.flatnonzero(np.array([*below, False])[codes])
            children = np.array([".".join(path[: depth + 1]) for path in paths])[codes[members]]
            if (children != children[0]).any():
                yield parent, members, children
