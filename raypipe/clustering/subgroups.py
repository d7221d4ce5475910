"""The tree: each cluster is examined again on its own most variable features."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from raypipe.clustering.members import Member, consensus_of, graph_member, resample, softened
from raypipe.clustering.partition import by_size
from raypipe.clustering.space import Block, Source, Space
from raypipe.clustering.verdict import FEW_RESAMPLES, Scope, Search
from raypipe.config import ClusterSettings
from raypipe.execution.work import Work

MOST_LEAVES, MOST_REGIONS, MIN_EXAMINED = 16, 3, 12
_ABOVE_NOISE = 0.1


class Whole(NamedTuple):
    """What every subgroup is cut from."""

    sources: Sequence[Source]
    scope: Scope
    settings: ClusterSettings


class Split(NamedTuple):
    """A subgroup's best split: its patients' `parts`, from 1, and each part's `stability`."""

    parts: np.ndarray
    stability: np.ndarray
    verdict: str | None = None
    p_value: float | None = None
    offered: bool = False


def _split(whole: Whole, item: tuple[np.ndarray, int, np.ndarray | None], device: str) -> Split:
    """Search some rows, up to some k, with PCA and the graph. Any strata are centred first."""
    (sources, scope, settings), (rows, k_max, strata) = whole, item
    unsplit, work = Split(np.ones(len(rows), int), np.ones(1)), Work()
    blocks = [Block.fit(source, rows, strata) for source in sources if len(rows) >= MIN_EXAMINED]
    assays = [b for b, s in zip(blocks, sources, strict=False) if b and s.eligible is not None]
    if not any(blocks) or len((space := Space.of([b for b in blocks if b], assays)).tested) < 6:
        return unsplit
    technical = {name: codes[rows] for name, codes in scope.strata.items()}
    scope = Scope(scope.min_size, technical, len(rows) / len(sources[0].values))
    found = Search.start(space, space.components(), scope, MOST_LEAVES, settings, work)
    space = found.space
    members = [Member("pca", softened(found.points[space.clustered])), graph_member(space)]
    ks = range(2, min(k_max + 1, len(space.clustered) // 2) + 1)
    runs = resample(members, space.clustered, ks, FEW_RESAMPLES, settings.seed, work)
    found = found.with_partitions(space.clustered, *consensus_of(runs, ks[: k_max - 1], work))
    if not found.levels:
        return unsplit
    level = found.levels[k := found.ranking[0]]
    # Pure noise also has stable cuts, along whichever axis chance made longest.
    signal = max(block.reliability for block in space.assays) > _ABOVE_NOISE
    offered = level.firm or (found.sound(level) and signal)
    parts, verdict = by_size(level.labels), found.with_gaussian_null(settings, work).verdict(k)
    return Split(parts, level.stability_of(parts), verdict, level.gaps.p_value, offered)


def without(whole: Whole, variable: str, work: Work) -> np.ndarray:
    """Return the clusters of the whole cohort once each stratum of a column has the same mean."""
    strata = whole.scope.strata[variable]
    item = np.arange(len(strata)), whole.settings.k_max, strata
    return work.map("without the confounder", _split, whole, [item], stacked=False)[0].parts


def grow(
    whole: Whole, clusters: np.ndarray, stability: np.ndarray, distinct: bool, work: Work
) -> tuple[np.ndarray, pd.DataFrame]:
    """Return each patient's subgroup, and the table of subgroups.

    Leaves may run out, so splits with gaps are made first, and then those of the largest subgroups.
    A split is `distinct` only below distinct ones, which keeps the test's level over the tree.
    """
    paths = clusters.astype(str).astype(object)
    table: list[tuple[str, int, float, str | None, float | None]] = []
    fresh = [(str(n), own, distinct) for n, own in zip(np.unique(clusters), stability, strict=True)]
    waiting: dict[str, Split] = {}
    while fresh or waiting:
        items = [(np.flatnonzero(paths == path), MOST_REGIONS, None) for path, _, _ in fresh]
        name = f"subgroups {len(table) + 1} to {len(table) + len(items)}"
        splits = work.map(name, _split, whole, items, stacked=False) if items else []
        for (path, own, trusted), split in zip(fresh, splits, strict=True):
            if split.verdict == "distinct" and not trusted:
                split = split._replace(verdict="inconclusive")
            table.append((path, len(split.parts), own, split.verdict, split.p_value))
            waiting |= {path: split} if split.offered else {}
        fresh, largest = [], max((len(split.parts) for split in waiting.values()), default=0)
        order = sorted(
            waiting.items(), key=lambda w: (w[1].verdict != "distinct", -len(w[1].parts))
        )
        for path, split in order:
            if split.verdict != "distinct" and 2 * len(split.parts) < largest:
                break
            del waiting[path]
            if len(set(paths)) + len(split.stability) - 1 <= MOST_LEAVES:
                paths[paths == path] = [f"{path}.{part}" for part in split.parts]
                for part, own in enumerate(split.stability, 1):
                    fresh.append((f"{path}.{part}", own, split.verdict == "distinct"))
    table.sort(key=lambda row: list(map(int, row[0].split("."))))
    frame = pd.DataFrame(table, columns=["subgroup", "n", "stability", "verdict", "p_value"])
    return paths, frame.astype({"verdict": "string", "p_value": float})
