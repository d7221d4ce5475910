"""Reduce a result to what a public page may show: no name, and no count of one to four patients.

Three rules make a new table, warning or part of the page safe until someone decides otherwise:

- only parts that are marked `blocks.public` are drawn;
- a table loses its columns of whole numbers, unless they are known to count no patients;
- such numbers in the summary and in warnings are rounded.

Exact counts remain only for subtypes and for the cells of a subtype's cross-tables. A small cell is
hidden together with others, so that a subtraction gives only their sum, which is not small. Of
two variables that regroup the same patients, one is left out if comparing them could undo that.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Self

import numpy as np
import pandas as pd

from raypipe.notes import Json, as_json, note
from raypipe.reporting.source import MIN_GROUP, Source

POOLED = "(other or unknown)"
_RECORD = ("command", "artifacts", "libraries")
_PRIVATE_SETTINGS: dict[str, Json] = {"title": None, "match": {"origin": {}}}
_NAMES = ("sample", "nearest_tumour")
_CLUSTERS = ("cluster", "other", "marker_of", "highest_in")
_NOT_COUNTS = frozenset(
    {*_CLUSTERS, "k", "rank", "patient", "epoch", "evaluation", "study", "seed", "permutations"}
    | {"genes", "n_genes", "n_features", "overlap", "runner_up", "supported_k", "subtypes"}
    | {"number", "numbers", "into", "clusters", "shared_features", "replicated"}
    | {"ks", "ours", "theirs", "least", "needed", "dimensions"}
)
"""Columns, entries of the summary and fields of notes whose whole numbers count no patients."""
_FROM_COUNTS = frozenset(
    {"n", "events", "expected_events", "odds_ratio", "share_elsewhere", "top_gene_share"}
    | {"reason", "detail"}
)
"""Other columns that count patients, or from which a count or a name may follow."""


class Approximate(int):
    """A count that prints with a word such as "about", and holds nothing more exact."""

    word: str

    def __new__(cls, value: int, word: str) -> Self:
        count = super().__new__(cls, value)
        count.word = word
        return count

    def __format__(self, spec: str) -> str:
        return f"{self.word} {int(self):,}"

    def __str__(self) -> str:
        return format(self)


def count(source: Source, n: int) -> int:
    """Return a number of patients as the page may show it: if anonymous, to the nearest five."""
    if not source.anonymous or n <= 0:
        return n
    if n < MIN_GROUP:
        return Approximate(MIN_GROUP, "under")
    # A total that takes in the patients of a small subtype would tell how many they are.
    shown = sum(source.sizes.values())
    if source.small_groups and MIN_GROUP <= shown < n <= len(source.clusters):
        return Approximate(shown, "over")
    return Approximate(MIN_GROUP * round(n / MIN_GROUP), "about")


def hidden(counts: np.ndarray) -> np.ndarray:
    """Return which of a subtype's cells to hide: the small ones, and enough others to cover them.

    Empty cells go with them. Otherwise five hidden cells that add up to five would each be one.
    """
    hide = counts < MIN_GROUP
    if not counts[hide].any():
        return np.zeros(len(counts), bool)
    if counts[hide].sum() < MIN_GROUP and not hide.all():
        hide[np.flatnonzero(~hide)[counts[~hide].argmin()]] = True
    return hide


def anonymised(source: Source) -> Source:
    """Return the result as the parts of an anonymous page are to see it."""
    public = replace(source, anonymous=True)
    columns = [table[c] for table in source.tables.values() for c in _NAMES if c in table]
    names = pd.concat(columns).dropna().unique()
    stand_ins = {name: f"withheld {i + 1}" for i, name in enumerate(names)}
    tables = {name: _table(public, name, stand_ins) for name in source.tables}
    revealing = _revealing(source)
    for name, column in (("patient_characteristics", "variable"), ("label_counts", "label")):
        if name in tables:
            tables[name] = tables[name][~tables[name][column].isin(revealing)]

    summary = {key: _entry(public, key, value) for key, value in source.summary.items()}
    if not public.small_groups:
        summary["n_samples"] = source.summary["n_samples"]
    stored = [warning for warning in source.warnings if warning.code != "sentence"]
    warnings = [_entry(public, "", as_json(warning.withheld())) for warning in stored]
    if sentences := len(source.warnings) - len(stored):
        warnings.append(as_json(note("sentences_withheld", warnings=sentences)))
    record = {key: source.record[key] for key in _RECORD if key in source.record}
    record |= {"warnings": warnings, "settings": source.record["settings"] | _PRIVATE_SETTINGS}
    return replace(public, record=record, tables=tables, summary=summary | {"warnings": []})


def _revealing(source: Source) -> list[str]:
    """Return the variables whose counts, less those of an earlier one, could give a small count.

    That takes two variables whose levels are known to overlap in a certain way, as stage IIA lies
    within stage II, and a subtype with one to four patients who have a level of each.
    """
    cells = source.rows("patient_characteristics").reindex(columns=["variable", "level"])
    numeric = cells["variable"][cells["level"] == "median (IQR)"]
    labels = source.rows("label_counts").get("label", [])
    counted = [*labels, *cells["variable"][~cells["variable"].isin(numeric)]]
    shown, revealing = list[np.ndarray](), []
    for name in dict.fromkeys(counted):
        codes = pd.factorize(source.outcomes.clinical[name])[0]
        triples = ([source.clusters, codes, other] for other in shown if _related(codes, other))
        if any(np.unique(one, axis=1, return_counts=True)[1].min() < MIN_GROUP for one in triples):
            revealing.append(name)
        else:
            shown.append(codes)
    return revealing


def _related(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether one variable follows from the other, or two common levels never meet.

    Both are given as codes, with −1 for unknown.
    """
    known = (first >= 0) & (second >= 0)
    counts = pd.crosstab(first[known], second[known]).to_numpy()
    if min(counts.shape) < 2:
        return False
    expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / counts.sum()
    nested = any(((counts > 0).sum(axis=axis) == 1).all() for axis in (0, 1))
    return nested or bool((expected[counts == 0] >= MIN_GROUP).any())


def _entry(source: Source, key: str, value: Json) -> Json:
    """Return a value of the summary or of a note, with its counts rounded and no sentence."""
    if isinstance(value, str):
        return "" if key.endswith("text") else value
    if key in _NOT_COUNTS or value is None or isinstance(value, bool | float):
        return value
    if isinstance(value, int):
        return count(source, value)
    if isinstance(value, Mapping):
        return {name: _entry(source, name, entry) for name, entry in value.items()}
    return [_entry(source, key, entry) for entry in value]


def _table(source: Source, name: str, stand_ins: Mapping[str, str]) -> pd.DataFrame:
    rows = source.tables[name]
    if name not in ("clusters", "matches"):
        if source.small_groups and ("sample" in rows or "patient" in rows):
            return rows[:0]
        for column in rows.columns.intersection(_CLUSTERS):
            rows = rows[~rows[column].isin(source.small_groups - {0})]
    if name in _WITH_OWN_RULE:
        return _WITH_OWN_RULE[name](source, rows)
    if "n" in rows:
        rows = rows[~rows["n"].between(1, MIN_GROUP - 1)]
    whole = rows.select_dtypes("integer").columns.difference(list(_NOT_COUNTS))
    shares = [] if name == "subtype_assays" else ["share"]  # There it is a share of the model.
    rows = rows.drop(columns=[*whole, *shares, *_FROM_COUNTS], errors="ignore")
    # A bare number is a sample's name in a column of samples, and nowhere else.
    telling = {old: new for old, new in stand_ins.items() if not old.isdigit()}
    for column in rows.select_dtypes(["object", "string"]):
        new = rows[column].map(stand_ins if column in _NAMES else telling)
        rows[column] = new.where(new.notna(), rows[column])
    # The matrix of `raypipe cluster` may have the samples as its columns too.
    return rows.rename(columns=stand_ins if rows.columns[1:].isin(stand_ins).all() else telling)


def _characteristics(source: Source, rows: pd.DataFrame) -> pd.DataFrame:
    """Keep the subtypes' cells that may be shown. A total or a share would give the others away."""
    # The same counts, pooled another way, are in the figure of each label.
    rows = rows[(rows["cluster"] > 0) & ~rows["variable"].isin(source.outcomes.labels)].copy()
    counted = rows["level"] != "median (IQR)"
    rows.loc[counted, "text"] = rows["n"].map("{:,}".format)
    hide = rows.groupby(["variable", "cluster"])["n"].transform(lambda n: hidden(n.to_numpy()))
    rows.loc[hide.astype(bool) & (counted | (rows["n"] < MIN_GROUP)), "text"] = "*"
    shown = (rows["text"] != "*") & (rows["n"] > 0)
    return rows[shown.groupby([rows["variable"], rows["level"]]).transform("any")].drop(columns="n")


def _label_counts(source: Source, rows: pd.DataFrame) -> pd.DataFrame:
    """Pool each subtype's hidden classes with its patients who have none."""
    cells = []
    for (label, cluster), own in rows.groupby(["label", "cluster"], sort=False):
        counts, size = own["n"].to_numpy(), source.sizes[cluster]
        shown = own[~hidden(np.append(counts, size - counts.sum()))[:-1] & (counts > 0)]
        pooled = [*zip(shown["class"], shown["n"], strict=True), (POOLED, size - shown["n"].sum())]
        cells += [(label, cluster, name, n) for name, n in pooled if n]
    return pd.DataFrame(cells, columns=["label", "cluster", "class", "n"])


def _survival_curves(source: Source, rows: pd.DataFrame) -> pd.DataFrame:
    """Keep each curve's start, and a point whenever `MIN_GROUP` more events have happened."""

    def kept(events: pd.Series) -> list[bool]:
        keep, since = [True], events.iloc[0]
        for n in events.iloc[1:]:
            keep.append((since := since + n) >= MIN_GROUP)
            since *= not keep[-1]
        return keep

    keep = rows.groupby(["endpoint", "cluster"])["events"].transform(kept).astype(bool)
    return rows[keep].drop(columns=["at_risk", "events", "censored"])


def _subgroups(source: Source, rows: pd.DataFrame) -> pd.DataFrame:
    """Leave out each split that has a small part, and all below it."""
    names = rows["subgroup"].astype(str)
    small = names[rows["n"] < MIN_GROUP]
    below = tuple(f"{name.rpartition('.')[0] or name}." for name in small)
    whole = (rows["n"] == len(source.clusters)) & bool(source.small_groups)
    return rows[~names.isin(small) & ~names.str.startswith(below) & ~whole]


_WITH_OWN_RULE = {
    "patient_characteristics": _characteristics,
    "label_counts": _label_counts,
    "survival_curves": _survival_curves,
    "subgroups": _subgroups,
}
