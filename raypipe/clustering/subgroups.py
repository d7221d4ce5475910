"""The tree: each cluster is examined again on its own most variable features."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from raypipe.clustering.clusterers import Partition
from raypipe.clustering.members import Member, Runs, consensus_of, resample, softened
from raypipe.clustering.partition import by_size
from raypipe.clustering.space import (
    MOST_CLUSTERED,
    MOST_TESTED,
    Block,
    Source,
    Space,
    graph_coordinates,
    some,
)
from raypipe.clustering.verdict import FEW_RESAMPLES, Scope, Search
from raypipe.config import ClusterSettings
from raypipe.execution.work import Work

MOST_LEAVES, MOST_REGIONS, MIN_EXAMINED = 16, 3, 12
_ABOVE_NOISE, _NULL_DRAWS = 0.1, 99
_MOST_IN_ONE_TASK = 200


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


class _Node(NamedTuple):
    """Rows to search with PCA and the graph, up to some k. Any strata are centred first."""

    name: str
    rows: np.ndarray
    k_max: int = MOST_REGIONS
    most_clustered: int = MOST_TESTED
    strata: np.ndarray | None = None


_Cuts = tuple[np.ndarray, dict[int, Partition], dict[int, np.ndarray]]


def _splits(whole: Whole, nodes: Sequence[_Node], name: str, work: Work) -> list[Split]:
    """Return each node's best split. A small node is one task, and a large one spreads its work.

    In a large cohort all are large, because the smaller its share, the more draws a node may need.
    """
    most = _MOST_IN_ONE_TASK if len(whole.sources[0].values) <= MOST_CLUSTERED else 0
    small = [node for node in nodes if len(node.rows) <= most]
    large = [node for node in nodes if len(node.rows) > most]
    pieces: list[Callable[[], list[Split]]] = []
    pieces += [partial(_spread, whole, large, work.under(name))] if large else []
    pieces += [partial(work.map, name, _split, whole, small, stacked=False)] if small else []
    found = [split for piece in work.together(pieces) for split in piece]
    by_name = {node.name: split for node, split in zip(large + small, found, strict=True)}
    return [by_name[node.name] for node in nodes]


def _split(whole: Whole, node: _Node, device: str) -> Split:
    return _spread(whole, [node], Work())[0]


def _spread(whole: Whole, nodes: Sequence[_Node], work: Work) -> list[Split]:
    width = len(whole.sources)
    steps = [partial(_block, at=at, node=node) for node in nodes for at in range(width)]
    blocks = work.calls("components", steps, whole.sources)
    return work.together(
        [
            partial(_examine, whole, node, blocks[i * width :][:width], work.under(node.name))
            for i, node in enumerate(nodes)
        ]
    )


def _block(sources: Sequence[Source], at: int, node: _Node) -> Block | None:
    if len(node.rows) < MIN_EXAMINED:
        return None
    return Block.fit(sources[at], node.rows, node.strata)


def _examine(whole: Whole, node: _Node, blocks: Sequence[Block | None], work: Work) -> Split:
    (sources, scope, settings), rows = whole, node.rows
    unsplit = Split(np.ones(len(rows), int), np.ones(1))
    if not any(blocks):
        return unsplit
    assays = [b for b, s in zip(blocks, sources, strict=True) if b and s.eligible is not None]
    space = work.call("outliers", Space.of, [b for b in blocks if b], assays)
    if len(space.tested) < 6:
        return unsplit
    technical = {name: codes[rows] for name, codes in scope.strata.items()}
    scope = Scope(scope.min_size, technical, len(rows) / len(sources[0].values))

    def test() -> Search:
        draws = max(_NULL_DRAWS, settings.permutations or 0)
        found = Search.start(space, space.components, scope, MOST_LEAVES, draws, work)
        return found.with_gaussian_null(settings, work) if node.strata is None else found

    def cut(space: Space, name: str) -> _Cuts:
        return work.call(name, _cut, space, node, settings.seed)

    pieces: list[Callable[[], Any]] = [test, partial(cut, space, "members")]
    found, cuts = work.together(pieces)
    if found.space is not space:
        cuts = cut(found.space, "members again")
    return work.call("levels", _best, found, cuts) or unsplit


def _cut(space: Space, node: _Node, seed: int) -> _Cuts:
    rows = some(space.clustered, node.most_clustered)
    ks, work = range(2, min(node.k_max + 1, len(rows) // 2) + 1), Work()
    points = {
        "pca": softened(space.components[rows]),
        "graph": graph_coordinates(space.assays, rows),
    }
    runs = {
        name: resample(Member(name, own), ks, FEW_RESAMPLES, seed, work)
        for name, own in points.items()
    }
    return rows, *consensus_of(Runs(rows, runs), ks[: node.k_max - 1], work)


def _best(found: Search, cuts: _Cuts) -> Split | None:
    if not (found := found.with_partitions(*cuts, Work())).levels:
        return None
    level = found.levels[k := found.ranking[0]]
    # Pure noise also has stable cuts, along whichever axis chance made longest.
    signal = max(block.reliability for block in found.space.assays) > _ABOVE_NOISE
    offered, parts = level.firm or (found.sound(level) and signal), by_size(level.labels)
    return Split(parts, level.stability_of(parts), found.verdict(k), level.gaps.p_value, offered)


def without(whole: Whole, variable: str, work: Work) -> np.ndarray:
    """Return the clusters of the whole cohort once each stratum of a column has the same mean."""
    strata = whole.scope.strata[variable]
    node = _Node("cohort", np.arange(len(strata)), whole.settings.k_max, MOST_CLUSTERED, strata)
    return _splits(whole, [node], "without the confounder", work)[0].parts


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
        nodes = [_Node(path, np.flatnonzero(paths == path)) for path, _, _ in fresh]
        name = f"subgroups {len(table) + 1} to {len(table) + len(nodes)}"
        splits = _splits(whole, nodes, name, work)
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
