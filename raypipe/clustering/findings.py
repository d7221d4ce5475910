"""What a search adds to the results: the evidence on every k, and the verdict in words."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from raypipe.clustering.consensus import (
    agreement,
    consensus_matrix,
    descriptive_features,
    split_signs,
)
from raypipe.clustering.members import Runs
from raypipe.clustering.partition import Clustering
from raypipe.clustering.space import MOST_CLUSTERED, some
from raypipe.clustering.verdict import FIRM, LEVEL, NEAR_MISS, Level, Search
from raypipe.embedding.interface import Embedding
from raypipe.notes import Note, note
from raypipe.storage.records import Findings

_EVIDENCE = ("gap", "gap_needed", "smallest_gap", "stability", "p_value")


def evidence(found: Search, runs: Runs, k: int, flat: Clustering, embedding: Embedding) -> Findings:
    """Return the tables on every level, and the figures and warnings of the level `k`."""
    space, level, samples = found.space, found.levels[k], flat.clusters[["sample"]]
    rows = {j: _candidate(found, runs, j) for j in found.levels}
    supported, least = found.supported, found.scope.min_size
    candidates = pd.DataFrame(
        {"k": j, "verdict": found.verdict(j), **row, "supported": j in supported, "chosen": j == k}
        for j, row in rows.items()
    )
    shown = some(np.arange(len(level.rows)), MOST_CLUSTERED)
    names = samples["sample"].iloc[level.rows[shown]].tolist()
    together = pd.DataFrame(consensus_matrix(level.resampled[:, shown]).round(3))
    together.columns = ["sample (patient)" if name == "sample" else name for name in names]
    together.insert(0, "sample", names)
    tables = {
        "candidates": candidates,
        "levels": samples.assign(**{f"k{j}": flat.partitions[i] for i, j in enumerate(flat.ks)}),
        "silhouettes": samples.assign(cluster=flat.labels, silhouette=level.silhouettes),
        "consensus_matrix": together,
        "set_apart": flat.clusters.loc[space.outliers, ["sample", "reason"]].reset_index(drop=True),
        "top_features": _top_features(level, embedding, flat.labels),
    }
    summary = {
        "k": k,
        "verdict": found.verdict(k),
        "p_value": level.gaps.p_value,
        "exploratory": found.verdict(k) != "distinct",
        "runner_up": next((other for other in found.ranking if other != k), None),
        "supported_k": supported,
        "evidence": {
            **{name: rows[k][name] for name in _EVIDENCE},
            "gaussian_p_value": found.gaussian.p_value if found.gaussian else None,
            "dimensions": space.points.shape[1],
            "n_clustered": len(runs.rows),
            "n_tested": len(space.tested),
            "n_set_apart": space.outliers.sum(),
            "from_gap_search": level.from_gap_search,
        },
        "cluster_sizes": np.unique(flat.labels, return_counts=True)[1].tolist(),
        "clustering": rows[k],
    }
    unplaced = level.unplaced & ~space.outliers
    counts = {"samples_set_apart": space.outliers.sum(), "samples_not_placed": unplaced.sum()}
    warnings = [note(code, n=n) for code, n in counts.items() if n]
    warnings += [note("small_cluster", least=least)] * (level.smallest < least)
    return Findings(tables, summary, level.partition.warnings + warnings)


def _candidate(found: Search, runs: Runs, k: int) -> dict[str, float]:
    level = found.levels[k]
    row = {
        "p_value": level.gaps.p_value,
        "gap": level.gaps.gap,
        "gap_needed": found.test.null.needed(k, FIRM),
        "smallest_gap": level.gaps.smallest_gap,
        "stability": float(level.jaccard.min()),
        "silhouette": float(level.silhouettes.mean()),
        "smallest_cluster": level.smallest,
    }
    for name, by_k in runs.members.items():
        if k in by_k and len(runs.members) > 1:
            row[f"ari_{name}"] = agreement(level.labels[runs.rows], by_k[k].labels)
    if found.gaussian and k - 2 < found.gaussian.scores.shape[1]:
        own, *null = found.gaussian.scores[:, k - 2].tolist()
        low, high = np.quantile(null, [0.025, 0.975])
        row |= {"tightness": own, "null_tightness_low": low, "null_tightness_high": high}
    return row | level.partition.statistics


def _top_features(level: Level, embedding: Embedding, clusters: np.ndarray) -> pd.DataFrame:
    """Rank the scores that describe each cluster, by the rule that PathME applies to its basis."""
    labels, basis = level.partition.labels, level.partition.basis
    names, members = embedding.scores.columns[1:], labels[:, None] == np.arange(labels.max() + 1)
    if basis is None:
        basis = split_signs(embedding.profiles[level.rows]) @ (members / members.sum(axis=0))
    # The basis has a row for each score, or for their positive parts and then their negative.
    ranked = descriptive_features(basis)
    rows, lengths = np.concatenate(ranked), list(map(len, ranked))
    columns = np.repeat(np.arange(len(ranked)), lengths)
    table = {
        "cluster": clusters[level.rows][members.argmax(axis=0)][columns],
        "rank": np.concatenate([np.arange(1, length + 1) for length in lengths]),
        "feature": np.asarray(names, object)[rows % len(names)],
        "side": np.where(rows < len(names), "high", "low"),
        "weight": basis[rows, columns].astype(float),
    }
    return pd.DataFrame(table).sort_values("cluster", kind="stable", ignore_index=True)


def reasons(found: Search, k: int) -> pd.Series:
    """Return why each patient who could not be placed was not."""
    space, texts = found.space, np.full(len(found.points), None, object)
    for patient in np.flatnonzero(found.levels[k].unplaced):
        lacking = [block.name for block in space.assays if not block.measured[patient]]
        texts[patient] = str(note("reason_lacks", assays=lacking))
    texts[space.outliers] = str(note("reason_remote", least=found.scope.min_size))
    return pd.Series(texts, dtype="string")


def verdict_notes(found: Search, k: int) -> Iterator[Note]:
    """Say what the verdict means for the level `k`, and where there is more to be found."""
    level, verdict = found.levels[k], found.verdict(k)
    p_value, others = level.gaps.p_value, [other for other in found.supported if other != k]
    if verdict == "confounded":
        yield note("verdict_confounded", k=k, variable=level.confounders[0])
        return
    yield note(f"verdict_{verdict or 'skipped'}", k=k, p=p_value)
    if FIRM < p_value <= NEAR_MISS:
        yield note("verdict_borderline")
    if verdict == "inconclusive" and level.smallest < found.scope.min_size:
        yield note("verdict_small", least=found.scope.min_size)
    if verdict != "none" and not level.stable:
        yield note("verdict_unstable")
    if others:
        gaps = "gaps_also" if level.firm else "gaps_elsewhere"
        yield note(gaps if found.levels[others[0]].firm else "also_stable", ks=others)
    best = min(other.gaps.p_value for other in found.levels.values())
    if found.test.null.p_value <= FIRM and best > LEVEL:
        yield note("gaps_unused", p=found.test.null.p_value)


def split_notes(subgroups: pd.DataFrame) -> Iterator[Note]:
    """Say how each cluster divides, unless one Gaussian cloud would divide as well."""
    parents = subgroups["subgroup"].str.rpartition(".")[0]
    top = subgroups[(parents == "") & subgroups["subgroup"].isin(parents)]
    for verdict in ("distinct", "inconclusive", "confounded", "continuum"):
        numbers = [int(name) for name in top["subgroup"][top["verdict"].isin([verdict])]]
        if len(numbers) == 1:
            parts = (parents == str(numbers[0])).sum()
            yield note("one_divides", number=numbers[0], k=parts, into=note(f"parts_{verdict}"))
        elif numbers:
            yield note("several_divide", numbers=numbers, into=note(f"parts_{verdict}"))
