"""The data behind the search box: every sample, gene and gene set."""

from typing import Any

import numpy as np
import pandas as pd

from raypipe.reporting.answer import beyond_chance
from raypipe.reporting.blocks import LEVEL, Blocks, LookUp, feature_names, plain, public
from raypipe.reporting.source import Source, colour

_FIELDS = {
    "subgroup": ("Subgroup", "Its place in the tree: 2.1 is the first part of 2."),
    "fit": ("Fits the tumours", ""),
    "score": ("Score", "Its likeness to the tumours."),
    "nearest_tumour": ("Nearest tumour", ""),
    "confidence": ("Confidence", "How sure the call is, from 0 to 1."),
    "silhouette": ("Silhouette", "Near 1 deep inside its subtype, below 0 closer to another."),
    "margin": ("Margin", "Its likeness to its subtype less that to the closest other."),
    "rival": ("Closest other subtype", ""),
    "closest": ("Closest subtype", ""),
    "coverage": ("Coverage", "The share of the classifier's features that it has."),
    "reason": ("Set apart", ""),
    "detail": ("Detail", ""),
    "leading_pathways": ("Leading pathways", ""),
}
_MAX_UNNAMED = 30_000
"""Beyond this many, an assay's features that have no gene are left out of the search."""
_MAX_EXPLAINED = 10_000
"""Beyond this many samples, their reasons would outweigh the rest of the page ten times."""


@public
def look_up(source: Source) -> Blocks:
    """The search box. An anonymous page finds no sample."""
    subtypes = {c: [source.label(c or None), colour(c or None)] for c in (0, *source.sizes)}
    data = {
        "subtypes": subtypes,
        "order": list(source.sizes),
        "samples": None if source.anonymous else _samples(source),
        "genes": _genes(source),
        "sets": _gene_sets(source),
    }
    kinds = {"samples": "sample", "genes": "gene", "sets": "pathway"}
    if found := [word for name, word in kinds.items() if data[name]]:
        yield LookUp(" or ".join(filter(None, [", ".join(found[:-1]), found[-1]])), data)


def _genes(source: Source) -> list[dict[str, Any]]:
    """Return each gene's direction, by its feature that differs most in each assay."""
    found = []
    table = source.rows("differential")
    for assay, rows in table.groupby("assay", observed=True) if len(table) else ():
        codes, features = pd.factorize(rows["feature"])
        genes = rows["gene"].iloc[np.unique(codes, return_index=True)[1]].astype(object).fillna("")
        strength = np.zeros(len(features))
        np.maximum.at(strength, codes, rows["statistic"].abs().fillna(0).to_numpy())
        # "TP53 +2" is a feature that lies in three genes.
        names = pd.DataFrame({"gene": genes.str.split(" +", regex=False).str[0].to_numpy()})
        names["feature"] = np.asarray(features, object)
        unnamed = names["gene"] == ""
        names["gene"] = names["gene"].mask(unnamed, names["feature"])
        names = names.iloc[np.argsort(-strength, kind="stable")]
        if unnamed.sum() > _MAX_UNNAMED:
            names = names[~unnamed[names.index]]
        names = names.drop_duplicates("gene").sort_index()
        signs = _signs(source, rows, codes, rows["effect"], rows["q_value"] < LEVEL)[names.index]
        others = names["feature"].where(names["feature"] != names["gene"], "")
        entry = _assay(source, str(assay), names["gene"].tolist(), signs)
        found.append(entry | {"details": others.tolist() if others.any() else None})
    return found


def _gene_sets(source: Source) -> list[dict[str, Any]]:
    """Return each set's direction where it is beyond that of random sets."""
    found: list[dict[str, Any]] = []
    tables = [
        source.rows("activity"),
        source.rows("signature_activity"),
        source.rows("marker_score_activity"),
    ]
    if not (tables := [table for table in tables if len(table)]):
        return []
    for assay, rows in pd.concat(tables).groupby("assay"):
        codes, names = pd.factorize(rows["gene_set"])
        beyond = beyond_chance(rows)
        signs = _signs(source, rows, codes, rows["difference"], beyond)
        sizes = [f"{n:,} features" for n in rows.groupby(codes)["n_features"].first()]
        found.append(_assay(source, assay, names.tolist(), signs) | {"details": sizes})
        found[-1]["words"]["0"] += " beyond chance"
    return found


def _signs(
    source: Source, rows: pd.DataFrame, codes: np.ndarray, effect: pd.Series, differs: pd.Series
) -> np.ndarray:
    """Return +, -, 0 for no difference or ? for not measured, for each code and cluster."""
    signs = np.full((codes.max() + 1, len(source.sizes)), b"?")
    cases = [effect.isna(), ~differs.astype(bool), effect > 0]
    columns = pd.Index(source.sizes).get_indexer(rows["cluster"])
    signs[codes, columns] = np.select(cases, [b"?", b"0", b"+"], b"-")
    return signs


def _assay(source: Source, assay: str, names: list[str], signs: np.ndarray) -> dict[str, Any]:
    traits = source.traits(assay)
    words = {"+": traits.higher, "-": traits.lower, "0": "no difference", "?": "not measured"}
    absent = "no mutation is recorded" if traits.binary else "not measured"
    text = signs.tobytes().decode()
    return {"assay": assay, "names": names, "signs": text, "words": words, "absent": absent}


def _samples(source: Source) -> dict[str, Any]:
    """Return each sample's call, the reasons for it, and the study's own clinical variables."""
    table = source.samples.set_index("sample")
    for more in (source.rows("silhouettes"), source.rows("margins"), source.rows("set_apart")):
        if len(more):
            more = more.set_index("sample")
            table = table.join(more[more.columns.difference(table.columns)])
    for name in {"rival", "closest"} & set(table):
        table[name] = table[name].map(source.label)
    titles = _FIELDS | ({"reason": ("No call", "")} if source.command == "predict" else {})
    fields = [(*words, table[name]) for name, words in titles.items() if name in table]
    outcomes = source.outcomes
    for name in dict.fromkeys(outcomes.labels + outcomes.covariates):
        fields.append((name, "", outcomes.clinical[name]))
    for name, endpoint in outcomes.endpoints.items():
        events = endpoint["event"].map({0: "censored", 1: "event"})
        unit = outcomes.units.get(name, "")
        fields += [(f"{name} time", unit, endpoint["time"]), (f"{name} status", "", events)]
    spelt = source.rows("sample_names").reindex(columns=["name", "sample"])
    spelt = spelt[spelt["sample"].isin(table.index)]
    return {
        "names": table.index.tolist(),
        "spellings": [spelt["name"].tolist(), table.index.get_indexer(spelt["sample"]).tolist()],
        "clusters": source.clusters.tolist(),
        "fields": [[*words, _values(values.reindex(table.index))] for *words, values in fields],
        "reasons": _reasons(source, table.index) if len(table) <= _MAX_EXPLAINED else [],
        "unexplained": len(table) > _MAX_EXPLAINED and source.has("margins"),
    }


def _values(column: pd.Series) -> list[Any]:
    if pd.api.types.is_float_dtype(column):
        column = column.round(2).where(column.abs() < float("inf"))
    return column.astype(object).where(column.notna(), None).tolist()


def _reasons(source: Source, samples: pd.Index) -> list[dict[str, Any]]:
    named = []
    scores = source.rows("patient_scores")
    for kind, rows in scores.groupby("kind", sort=False) if len(scores) else ():
        names = rows["score"].map({name: plain(name) for name in rows["score"].unique()})
        named.append((f"Leading {kind}s", rows, names))
    if len(rows := source.rows("patient_features")):
        kinds = rows[["assay", "feature", "gene"]].assign(high=rows["z"] >= 0)
        codes = kinds.groupby(list(kinds), sort=False, dropna=False).ngroup().to_numpy()
        kinds = kinds.drop_duplicates()
        levels = zip(feature_names(kinds), kinds["assay"], kinds["high"], strict=True)
        names = [f"{name}: {_level(source, assay, high)}" for name, assay, high in levels]
        named.append(("Leading features", rows, pd.Series(names).iloc[codes]))
    found = []
    for title, rows, names in named:
        codes, distinct = pd.factorize(names)
        found.append(
            {
                "title": title,
                "names": distinct.tolist(),
                "sample": samples.get_indexer(rows["sample"]).tolist(),
                "name": codes.tolist(),
                "value": rows["contribution"].astype(float).fillna(0).round(4).tolist(),
            }
        )
    return found


def _level(source: Source, assay: str, high: bool) -> str:
    if source.traits(assay).binary:
        return "mutated" if high else "not mutated"
    return source.direction(assay, high)
