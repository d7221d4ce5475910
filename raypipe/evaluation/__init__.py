"""What each part of the evaluation takes: an embedded and clustered cohort with its outcomes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import cast

import numpy as np
import pandas as pd
from scipy.stats import false_discovery_control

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


def q_values(p_values: np.ndarray | pd.Series) -> np.ndarray:
    """Adjust one family by Benjamini and Hochberg's method. NaN is no test, and stays NaN."""
    adjusted = np.array(p_values, float)
    tested = ~np.isnan(adjusted)
    if tested.any():
        adjusted[tested] = false_discovery_control(adjusted[tested])
    return adjusted


def entries(findings: Findings, kind: str) -> Mapping[str, Mapping[str, object]]:
    """Return the summary of each of the ``endpoints`` or ``labels``, by its name."""
    return cast(Mapping[str, Mapping[str, object]], findings.summary.get(kind, {}))


def splits(clusters: pd.DataFrame) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Yield each cluster or subgroup that divides, its patients' positions and their subgroups.

    `clusters` is the table of that name. Patients who were placed no deeper are left out.
    """
    if "subgroup" not in clusters:
        return
    paths = clusters["subgroup"].reset_index(drop=True).dropna().astype(str).str.split(".")
    for depth in range(1, paths.str.len().max()):
        deeper = paths[paths.str.len() > depth]
        children = deeper.str[: depth + 1].str.join(".")
        for parent, own in children.groupby(deeper.str[:depth].str.join(".")):
            if own.nunique() > 1:
                yield str(parent), own.index.to_numpy(), own.to_numpy(str)
