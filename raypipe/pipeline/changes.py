"""The changes stage: what a refresh did to the patients and the subtypes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from raypipe.clustering.partition import Clustering
from raypipe.config import Settings
from raypipe.data.cohort import Cohort
from raypipe.execution.steps import Stage
from raypipe.execution.work import Work
from raypipe.notes import Note, note
from raypipe.stats.scaling import group_moments
from raypipe.storage.artifacts import fingerprint
from raypipe.storage.records import Findings, Record

DRIFT_LIMIT = 0.25
_PART = 0.25
"""The share of a subtype that must go one way to count as a part of a split or merge."""


@dataclass(frozen=True)
class EarlierCalls(Record):
    """What the earlier version's classifier says of the new patients, if it can read them."""

    calls: pd.DataFrame | None = None
    findings: Findings = field(default_factory=Findings)


class Inputs(NamedTuple):
    """The cohort and its clusters, now and in the earlier version."""

    cohort: Cohort
    clustering: Clustering
    earlier_cohort: Cohort
    earlier_clustering: Clustering
    newcomers: EarlierCalls = EarlierCalls()


def run(inputs: Inputs, settings: Settings, work: Work) -> Findings:
    """Return who was added, withdrawn or moved, and which subtypes split, merged or drifted."""
    fits = inputs.earlier_clustering, inputs.clustering
    then, now = (fit.by_sample.astype("Int64") for fit in fits)
    both = pd.DataFrame({"earlier_cluster": then, "cluster": now}).rename_axis("sample")
    moved = (both["earlier_cluster"] != both["cluster"]).fillna(False)
    kinds = {"added": both["earlier_cluster"].isna(), "withdrawn": both["cluster"].isna()}
    kinds["moved"] = moved.astype(bool)
    change = pd.Series(np.select(list(kinds.values()), list(kinds), ""), both.index, name="change")
    shared = both.dropna().astype(int)
    flows = pd.crosstab(shared["earlier_cluster"], shared["cluster"])
    subtypes = _subtypes(then, now, _drift(inputs.earlier_cohort, inputs.cohort, then, now))
    tables = {
        "patient_changes": pd.concat([change, both], axis=1)[change != ""].reset_index(),
        "transitions": both.groupby(list(both), dropna=False).size().reset_index(name="patients"),
        "subtype_changes": subtypes,
    }
    summary: dict[str, Any] = {
        "refitted": len({fingerprint(fit.to_parts()) for fit in fits}) > 1,
        **{kind: int(whom.sum()) for kind, whom in kinds.items()},
        "kept_share": float(1 - moved.sum() / len(shared)),
        **_splits_and_merges(flows),
        "drifted": subtypes["cluster"][subtypes["drifted"]].tolist(),
        "newcomers": None,
    }
    if inputs.newcomers.calls is not None:
        calls = inputs.newcomers.calls.rename(columns={"cluster": "predicted"})
        calls["cluster"] = calls["sample"].map(now)
        tables["newcomers"] = calls[["sample", "cluster", "predicted", "confidence", "reason"]]
        summary["newcomers"] = {
            "called": int(calls["predicted"].notna().sum()),
            "agreed": int((calls["predicted"] == calls["cluster"]).sum()),
        }
    warnings = _warnings(summary, subtypes, len(shared), len(then))
    summary["text"] = _text(summary, len(shared))
    return Findings(tables, {"refresh": summary}, warnings)


STAGE = Stage(
    "changes",
    "changes",
    run,
    Inputs,
    settings=set(),
    tables={"patient_changes", "transitions", "subtype_changes", "newcomers"},
)


def _subtypes(then: pd.Series, now: pd.Series, drift: pd.Series) -> pd.DataFrame:
    stayed = then[then.eq(now.reindex(then.index)).fillna(False)]
    groups = {"earlier_size": then, "size": now, "stayed": stayed}
    table = pd.DataFrame({name: group.value_counts() for name, group in groups.items()})
    table = table.fillna(0).astype(int).sort_index()
    table.index = table.index.astype(int).rename("cluster")
    ends = [table["earlier_size"] == 0, table["size"] == 0]
    table.insert(0, "change", np.select(ends, ["new", "ended"], "kept"))
    table["drift"] = drift.reindex(table.index).where(table["change"] == "kept")
    return table.assign(drifted=table["drift"] > DRIFT_LIMIT).reset_index()


def _drift(before: Cohort, after: Cohort, then: pd.Series, now: pd.Series) -> pd.Series:
    """Return each earlier subtype's shift, as a share of the distance to its nearest neighbour."""
    numbers = np.unique(then.to_numpy(int))
    was, is_ = (labels.to_numpy(int) == numbers[:, None] for labels in (then, now))
    stayed = was & (now.reindex(then.index, fill_value=0).to_numpy(int) == numbers[:, None])
    shifts, distances = np.zeros(len(numbers)), np.zeros((len(numbers), len(numbers)))
    for name in sorted(before.assays.keys() & after.assays.keys()):
        old, new = before.assays[name], after.assays[name]
        at = pd.Index(new.features).get_indexer(pd.Index(old.features))
        used = old.discovery & (at >= 0)
        shift, apart = centre_shifts(old.take(used), new.take(at[used]), was, is_, stayed)
        shifts, distances = shifts + shift, distances + apart
    np.fill_diagonal(distances, np.inf)
    nearest = pd.Series(distances.min(axis=1), numbers)
    return (shifts.clip(0) / nearest.where(nearest > 0)) ** 0.5


def _splits_and_merges(flows: pd.DataFrame) -> dict[str, list[dict[str, Any]]]:
    """Find them in the counts of patients by earlier subtype (rows) and present one."""
    shares = flows.div(flows.sum(axis=1), axis=0)
    # A subtype has split off if most of it comes from one earlier subtype, however small a part.
    pieces = (flows > flows.sum() / 2) | (shares >= _PART)
    absorbed = shares > 0.5
    return {
        "splits": [
            {"from": int(old), "into": into.index[into].tolist()}
            for old, into in pieces.iterrows()
            if into.sum() > 1
        ],
        "merges": [
            {"from": sources.index[sources].tolist(), "into": int(new)}
            for new, sources in absorbed.items()
            if sources.sum() > 1
        ],
    }


def _text(summary: Mapping[str, Any], n_shared: int) -> str:
    if not summary["refitted"]:
        return "Only the outcomes have changed, so every patient keeps their subtype."
    text = (
        f"{summary['added']:,} patient(s) were added and {summary['withdrawn']:,} withdrawn. "
        f"Of the {n_shared:,} in both versions, {summary['moved']:,} moved to another subtype."
    )
    if calls := summary["newcomers"]:
        text += (
            f" The earlier classifier gave {calls['called']:,} of the new patients a subtype, and "
            f"the refit agrees on {calls['agreed']:,}."
        )
    return text


def _warnings(
    summary: Mapping[str, Any], subtypes: pd.DataFrame, n_shared: int, n_before: int
) -> list[Note]:
    found = [note("subtype_split", number=s["from"], into=s["into"]) for s in summary["splits"]]
    found += [note("subtypes_merged", numbers=m["from"], into=m["into"]) for m in summary["merges"]]
    found += [note("subtype_new", number=n) for n in subtypes.query("change == 'new'")["cluster"]]
    found += [
        note("subtype_ended", number=n) for n in subtypes.query("change == 'ended'")["cluster"]
    ]
    found += [
        note("subtype_drifted", number=row.cluster, drift=row.drift)
        for row in subtypes[subtypes["drifted"]].itertuples()
    ]
    if 2 * n_shared < n_before:
        found.append(note("few_patients_remain", n=n_shared, n_before=n_before))
    return found


def centre_shifts(
    before: np.ndarray, after: np.ndarray, then: np.ndarray, now: np.ndarray, stayed: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return squared distances, in features standardised on `before`. They add up over assays.

    If nothing has moved, the means of a and b patients, s of them shared, still differ by a
    variance of ``σ²(1/a + 1/b − 2s/ab)``. That is subtracted.

    Parameters
    ----------
    before, after
        The same features in both cohorts, with NaN for gaps.
    then, now
        Which patients of each are in each subtype, shape ``(n_subtypes, n_samples)``.
    stayed
        Like `then`, for those who are in that subtype in `after` too.

    Returns
    -------
    Each subtype's shift, shape ``(n_subtypes,)``, and the distances between its earlier centre and
    the others', shape ``(n_subtypes, n_subtypes)``.
    """
    variance = _moments(before, np.ones((1, len(before)), bool))[2]
    weight = np.divide(1, variance, out=np.zeros_like(variance), where=variance > 0)
    (a, old, old_spread), (b, new, new_spread) = _moments(before, then), _moments(after, now)
    shared = np.minimum(_moments(before, stayed)[0], b)
    usable, a, b = weight * (a > 0) * (b > 0), np.maximum(a, 1), np.maximum(b, 1)
    noise = (old_spread * (1 - shared / b) / a) + (new_spread * (1 - shared / a) / b)
    shifts = (usable * (np.square(new - old) - noise)).sum(axis=1)
    return shifts, (weight * np.square(old[:, None] - old)).sum(axis=2)


def _moments(values: np.ndarray, members: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each group's count, mean and unbiased variance of each feature."""
    count, mean, variance = group_moments(values, members)
    return count, mean, variance * count / np.maximum(count - 1, 1)
