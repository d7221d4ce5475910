"""Set runs side by side, with the clusters of each numbered after the first run's."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import adjusted_mutual_info_score, adjusted_rand_score

from raypipe.clustering.partition import carry_numbers
from raypipe.errors import InputError
from raypipe.pipeline.result import Result, load
from raypipe.reporting.page import draw
from raypipe.reporting.source import Source
from raypipe.storage.encoding import SUMMARY, render
from raypipe.storage.location import Location, to_json

Run = str | os.PathLike[str] | Result


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` found. Printing it gives the text of `raypipe compare`.

    Attributes
    ----------
    runs
        A row for each run: its settings, verdict, agreement with known labels and survival tests.
    agreement
        A row for each pair of runs, over the samples that they share.
    matching
        Each run's own cluster numbers, and the first run's that they were matched to. A cluster
        that resembles none of the first run's has a new number.
    clusters
        A row for each sample, and a column of matched numbers for each run.
    """

    runs: pd.DataFrame
    agreement: pd.DataFrame
    matching: pd.DataFrame
    clusters: pd.DataFrame
    written: str | None = None

    def _shown(self) -> dict[str, pd.DataFrame]:
        return {
            "Runs": self.runs.set_index("run")
            .astype(object)
            .map(_text)
            .T.rename_axis(columns=None),
            "Agreement": self.agreement.map(_text).set_index(["run", "other"]),
            "Clusters, matched to the first run's": self.matching.set_index(["run", "cluster"]),
        }

    def __repr__(self) -> str:
        tables = [f"{title}\n{table.to_string()}" for title, table in self._shown().items()]
        return "\n\n".join(
            tables + [f"The page and tables are in {self.written}"] * bool(self.written)
        )

    def _repr_html_(self) -> str:
        return "".join(f"<h4>{title}</h4>{t.to_html()}" for title, t in self._shown().items())


def compare(*runs: Run, out: str | os.PathLike[str] | None = None) -> Comparison:
    """Set the clusters of two or more runs side by side.

    Parameters
    ----------
    runs
        Their outputs, or loaded results. Clusters are matched to those of the first.
    out
        A folder for a page, its figures and the tables. No file in it is replaced.

    Returns
    -------
    The tables. Print it for the text of ``raypipe compare``.

    Examples
    --------
    >>> raypipe.compare("out", "out").agreement["ari"].tolist()
    [1.0]
    """
    if len(runs) < 2:
        raise InputError("There is nothing to compare one run with. Give two or more.")
    loaded = [run if isinstance(run, Result) else load(run) for run in runs]
    results = dict(zip(_titles(loaded), loaded, strict=True))
    own = {title: _clusters(title, result) for title, result in results.items()}
    (reference, first), matched, matching = next(iter(own.items())), {}, []
    for title, clusters in own.items():
        if not clusters.index.isin(first.index).any():
            raise InputError(
                f"{title} and {reference} share no sample, so their clusters cannot be matched. To "
                "set one cohort against another's subtypes, use `raypipe predict`."
            )
        numbers = carry_numbers(clusters.index.tolist(), clusters.to_numpy(), first)
        matched[title] = pd.Series(numbers, clusters.index, "Int64")
        rows = clusters.to_frame().assign(
            matched=numbers, same=numbers == first.reindex(clusters.index)
        )
        counts = rows.groupby(["cluster", "matched"])["same"].agg(n="size", in_common="sum")
        matching.append(counts.reset_index().assign(run=title))
    table = pd.DataFrame(matched).sort_index()
    facts = [_facts(title, result.summary) for title, result in results.items()]
    tables = {
        "runs": pd.DataFrame(facts).astype({"seed": "Int64"}),
        "agreement": pd.DataFrame([_agreement(table, *pair) for pair in combinations(table, 2)]),
        "matching": pd.concat(matching).set_index("run").reset_index(),
        "clusters": table.rename_axis("sample").reset_index(),
    }
    if out is None:
        return Comparison(**tables)
    folder = Location.of(out)
    summary = {"names": loaded[0].summary.get("names", {}), "warnings": []}
    report = draw(Source(folder, {"command": "compare", "artifacts": {}}, tables, summary))
    folder.write_new(
        report.files()
        | render(tables)
        | {SUMMARY: to_json(summary | {"warnings": list(map(str, report.warnings))})}
    )
    return Comparison(**tables, written=folder.uri)


def _titles(results: Sequence[Result]) -> list[str]:
    """Return each run's folder name, numbered if that does not tell them apart."""
    names = [result.version.store.uri.split("/")[-2] for result in results]
    clash = len({*names, "sample"}) <= len(names)
    return [f"{i}: {name}" if clash else name for i, name in enumerate(names, 1)]


def _clusters(title: str, result: Result) -> pd.Series:
    if "clusters" not in result.table_names:
        raise InputError(f"{title} holds no clusters. Give the output of `raypipe run`.")
    return result.clusters.set_index("sample")["cluster"].dropna().astype(int)


def _facts(title: str, summary: Mapping[str, Any]) -> dict[str, Any]:
    method = summary.get("method")
    facts = {"run": title, "method": " + ".join(method) if isinstance(method, list) else method}
    facts |= {key: summary.get(key) for key in ("protocol", "seed", "n_samples", "k", "verdict")}
    for name, label in summary.get("labels", {}).items():
        facts[f"{name} ARI"] = label.get("ari")
    for name, endpoint in summary.get("endpoints", {}).items():
        facts |= {f"{name} {key}": endpoint.get(key) for key in ("p_value", "c_index")}
    return facts | {"warnings": len(summary["warnings"])}


def _agreement(clusters: pd.DataFrame, run: str, other: str) -> dict[str, Any]:
    one, two = clusters[[run, other]].dropna().to_numpy(int).T
    indices = {"ari": adjusted_rand_score, "ami": adjusted_mutual_info_score}
    found = {name: index(one, two) if one[1:].size else np.nan for name, index in indices.items()}
    return {"run": run, "other": other, "shared": len(one), **found}


def _text(value: Any) -> str:
    return "-" if pd.isna(value) else f"{value:.3g}" if isinstance(value, float) else str(value)
