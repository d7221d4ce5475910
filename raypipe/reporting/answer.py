"""The top of the page: what was found, how sure it is, and what to worry about."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from raypipe.notes import Note
from raypipe.reporting.blocks import (
    DESCRIPTIVE,
    LEVEL,
    Blocks,
    Lines,
    Table,
    Text,
    Value,
    chip,
    feature_names,
    number,
    p_is,
    plain,
    public,
    subgroup_chip,
)
from raypipe.reporting.source import MIN_GROUP, Source

_FIRM, _NAMED = 0.8, 3
_UNTESTED = "Whether the clusters are distinct was not tested, so treat them as exploratory."
_VERDICTS = {
    "distinct": "Few samples lie between the groups, and the groups come back under resampling.",
    "continuum": "The samples vary, but no gap separates the groups.",
    "none": "Data without subtypes would give groups like these.",
    "inconclusive": "The groups pass the test, but one is too small or unstable to rely on.",
    "confounded": "The groups follow a technical variable, and vanish within its strata.",
}
_SPLITS = {
    "distinct": "distinct",
    "continuum": "regions of a continuum",
    "none": "stable, but no evidence of subtypes",
}


def listed(names: list[str]) -> str:
    """Return "a, b and c"."""
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def covariates(endpoint: Mapping[str, Any]) -> str:
    """Return the variables behind the terms that an endpoint's Cox models adjust for."""
    return listed(list(dict.fromkeys(term.split("=")[0] for term in endpoint["cox_covariates"])))


def about(source: Source) -> str:
    """Return the line above the headline, which names the study and its assays."""
    name = source.record.get("settings", {}).get("title") or source.record.get("study")
    assays = ", ".join(source.summary.get("assays", {}))
    parts = [name, assays, f"raypipe {source.command}", "anonymous" * source.anonymous]
    return " · ".join(filter(None, parts))


def headline(source: Source) -> str:
    """Return the result in one line."""
    if source.command == "compare":
        return f"{len(source.table('runs'))} runs side by side"
    summary, n = source.summary, f"{source.summary['n_samples']:,} samples"
    if source.command == "match":
        return f"{summary['n_fit']:,} of {n} fit the tumours"
    if source.command == "predict":
        return f"{summary['n_called']:,} of {n} were given a subtype"
    k, verdict = len(set(source.clusters)), summary["verdict"]
    kind = "cluster" if source.command == "cluster" else "subtype"
    if verdict == "distinct" and summary["exploratory"]:
        return f"{k} exploratory groups among {n}"
    if verdict == "none" and _given(source):
        return f"No evidence that these {k} groups of {n} are {kind}s"
    if verdict == "continuum" and (_given(source) or summary.get("supported_k")):
        return f"{k} groups among {n}, not all of them parted by gaps"
    causes = listed(list(summary.get("confounded_by") or [])) or "a technical variable"
    return {
        "distinct": f"{k} distinct {kind}s among {n}",
        "continuum": f"A continuum of {n}, cut into {k} groups",
        "none": f"No evidence of {kind}s among {n}",
        "inconclusive": f"Inconclusive: {k} possible {kind}s among {n}",
        "confounded": f"{k} groups among {n}, confounded by {causes}",
    }.get(verdict, f"{k} clusters among {n}")


def _given(source: Source) -> str:
    """Return a sentence if the study, and not the data, chose the clusters or their number."""
    if "partition" in source.record["artifacts"]:
        return "The study gave these clusters; raypipe only tests and describes them."
    if (k := source.record["settings"]["k"]) != "auto":
        return f"The study set k = {k}, so the data did not choose the number of {source.noun}s."
    return ""


@public
def certainty(source: Source) -> Blocks:
    """The verdict, who chose k, and how many samples have a sure place."""
    notes = map(Note.from_json, source.summary.get("verdict_notes", []))
    verdict = source.summary.get("verdict_text") or " ".join(str(n.withheld()) for n in notes)
    lines = [_given(source), verdict or _VERDICTS.get(source.summary["verdict"], _UNTESTED)]
    if source.has("silhouettes") and not source.anonymous and source.summary["verdict"] != "none":
        firm = int((source.samples["confidence"] >= _FIRM).sum())
        lines.append(
            f"{firm:,} of {len(source.clusters):,} samples are placed with a confidence of "
            f"{_FIRM} or more. Confidence runs from 0 to 1, and says how firmly a sample keeps its "
            f"{source.noun} when the cohort is resampled."
        )
    yield Text([line for line in lines if line], "How many, and how sure?")


@public
def marks(source: Source) -> Blocks:
    """A row for each subtype, with what sets it apart. Groups of chance have no markers."""
    total, real = sum(source.sizes.values()), source.summary["verdict"] != "none"
    columns: dict[str, list[Value]] = {
        source.noun.capitalize(): [chip(source, c) for c in source.sizes],
        "Samples": [f"{n:,} ({n / total:.0%})" for n in source.sizes.values()],
    }
    if real:
        columns["What sets it apart"] = [Lines(_findings(source, c)) for c in source.sizes]
        markers = [_markers(source, cluster) for cluster in source.sizes]
        columns["Markers"] = [Lines(named_markers(source, rows, "t")) for rows in markers]
    columns = {head: cells for head, cells in columns.items() if any(cells)}
    caption = f"Each {source.noun} is compared with all others. "
    caption += "A gene set is named only if it differs more than random sets do. " * (
        "What sets it apart" in columns and source.command == "run"
    )
    caption += DESCRIPTIVE
    if source.summary["verdict"] == "confounded":
        caption += " They may be technical."
    if not real:
        caption = "No markers are named: any cut through a cohort would have some."
    title = "What marks each?" if real else "The groups"
    yield Table(title, list(columns), list(zip(*columns.values(), strict=True)), caption, [1])


def _markers(source: Source, cluster: int) -> pd.DataFrame:
    """Return the markers to which the search box gives a direction too."""
    rows, tests = (
        source.rows("markers", cluster=cluster),
        source.rows("differential", cluster=cluster),
    )
    if rows.empty or tests.empty:
        return rows
    return rows.merge(tests.loc[tests["q_value"] < LEVEL, ["assay", "feature"]])


def _findings(source: Source, cluster: int) -> list[str]:
    if source.command == "cluster":
        rows = source.rows("top_features", cluster=cluster).head(_NAMED)
        return [plain(name) for name in rows.get("feature", [])]
    if source.has("differential"):
        rows = source.rows("headlines", cluster=cluster)
        rows = rows[rows["source"] != "feature"] if len(rows) else rows
        return [_finding(source, row) for row in rows.to_dict("records")]
    # Formats 1 and 2 have no headlines.
    found = []
    if len(rows := source.rows("activity", cluster=cluster)):
        rows = rows[beyond_chance(rows) & rows["assay"].map(lambda a: source.traits(a).abundance)]
        for row in rows.loc[rows["difference"].abs().nlargest(_NAMED).index].itertuples():
            how = source.direction(row.assay, row.difference > 0)
            found.append(f"{plain(row.gene_set)}: {how} ({row.n_features:,}\xa0genes)")
    for assay in source.summary.get("mutations", {}).values():
        if genes := assay.get("enriched", {}).get(str(cluster)):
            found.append(f"{', '.join(genes[:_NAMED])}: mutated more often")
    return found


def beyond_chance(activity: pd.DataFrame) -> pd.Series:
    """Return which gene sets differ by more than random sets of their size do."""
    return ~activity["difference"].between(activity["random_low"], activity["random_high"])


def _finding(source: Source, row: Mapping[str, Any]) -> str:
    name, kind = plain(row["name"]), row["source"]
    if kind in ("arm", "mutation"):
        what = f"Arm {name}: {row['direction']}" if kind == "arm" else f"{name}: mutated"
        if "share" not in row:  # An anonymous page has none.
            return f"{what} more often"
        return f"{what} in {row['share']:.0%}, against {row['share_elsewhere']:.0%}"
    if kind == "marker_score":
        name = f"{name.capitalize()} score"
    how = source.direction(row["assay"], row["direction"] == "up")
    return f"{name}: {how} ({row['n_genes']:,.0f}\xa0genes)"


def named_markers(source: Source, rows: pd.DataFrame, statistic: str) -> list[str]:
    """Return a line for the strongest markers that are up, and one for those that are down.

    Each line keeps to the most telling assay that has any, and says what its direction means there.
    """
    if rows.empty:
        return []
    lines, values, assays = [], rows[statistic].to_numpy(), rows["assay"].to_numpy()
    every = feature_names(rows, short=True)
    for sign in (1, -1):
        ranked = np.argsort(-sign * values, kind="stable")[: (sign * values > 0).sum()]
        for assay in source.telling(pd.unique(assays[ranked]))[:1]:
            names = [every[row] for row in ranked[assays[ranked] == assay][:_NAMED]]
            how = source.direction(assay, sign > 0)
            lines.append(f"{how[0].upper()}{how[1:]}: {', '.join(dict.fromkeys(names))}")
    return lines


@public
def tree(source: Source) -> Blocks:
    """A row for each first split that is more than chance, and each deeper one that matters."""
    nodes = source.table("subgroups").set_index("subgroup")
    parents = nodes.index.map(lambda name: name.rpartition(".")[0])
    endpoint = next(iter(source.summary["endpoints"]), None)
    rows: list[list[Value]] = []
    for parent, parts in nodes[parents != ""].groupby(parents[parents != ""], sort=False):
        verdict, p = nodes.loc[parent, ["verdict", "p_value"]]
        tests = source.rows("split_survival", endpoint=endpoint, split=parent)
        q = tests["q_value"].iloc[0] if len(tests) else float("nan")
        differs = "differs" if q < LEVEL else "not shown to differ"
        if verdict != "distinct" and not q < LEVEL and (verdict == "none" or "." in parent):
            continue
        rows.append(
            [
                subgroup_chip(source, parent),
                ", ".join(f"{name} (n\xa0=\xa0{n:,})" for name, n in parts["n"].items()),
                _SPLITS.get(verdict, number(verdict)) + f" ({p_is(p)})" * pd.notna(p),
                "–" if pd.isna(q) else f"{differs} ({p_is(q, 'q')})",
            ]
        )
    if rows:
        width = 3 + any(row[3] != "–" for row in rows)
        heads = ["Group", "Divides into", "The parts are", f"{endpoint} between them"][:width]
        caption = (
            "Each group was examined again, alone. Finer splits are listed only if they have gaps "
            "or differ in survival; subgroups.tsv has the whole tree."
        )
        yield Table("Do they divide further?", heads, [row[:width] for row in rows], caption)


def survival_sentence(source: Source, endpoint: str) -> str:
    """Return whether an endpoint differs between the subtypes."""
    found, groups = source.summary["endpoints"][endpoint], f"the {source.noun}s"
    if (p := found.get("p_value")) is None:
        return f"{endpoint} could not be compared between {groups}."
    adjusted = found.get("p_value_adjusted") or p
    test = f"log-rank {p_is(p)}"
    if (draws := found.get("permutations")) and p <= 1 / (draws + 1):
        test += f", the least that {draws:,} permutations can give"
    if adjusted != p:
        test += f", {p_is(adjusted)} after allowing for the other endpoints"
    claim = "differs" if adjusted < LEVEL else "is not shown to differ"
    text = (
        f"{endpoint} {claim} between {groups} ({test}; {found['events']:,} events in "
        f"{found['n']:,} patients)."
    )
    means = source.rows("survival_by_cluster", endpoint=endpoint)
    if adjusted < LEVEL and "rmst" in means and means["rmst"].count() > 1:
        ranked = means.dropna(subset="rmst").sort_values("rmst")["cluster"].map(source.phrase)
        text += f" It is longest in {ranked.iloc[-1]} and shortest in {ranked.iloc[0]}."
    if found.get("cox_covariates") and (cox := found.get("cox_p_value")) is not None:
        adds = "add to" if cox < LEVEL else "are not shown to add to"
        text += f" As predictors, {groups} {adds} {covariates(found)} (Cox {p_is(cox)})."
    if found.get("out_of_fold"):
        text += (
            " The fit saw this outcome, so each patient's subtype here is from a fit without them."
        )
    return text


def label_sentence(source: Source, label: str) -> str:
    """Return how well the subtypes agree with known classes."""
    found = source.summary["labels"][label]
    if found.get("ari") is None:
        return f"The {source.noun}s could not be compared with {label}."
    text = (
        f"The agreement with the label “{label}” is {number(found['ari'])}, where 0 is chance and "
        f"1 the same grouping (adjusted Rand index; {found['n']:,} patients)."
    )
    if found.get("out_of_fold"):
        text += (
            " The fit saw this label, so each patient's subtype here is from a fit without them."
        )
    return text


@public
def survival(source: Source) -> Blocks:
    """The main test of each endpoint."""
    lines = [survival_sentence(source, name) for name in source.entry("endpoints")]
    yield Text(lines, "Does survival differ?")


@public
def meaning(source: Source) -> Blocks:
    """Agreement with known classes and with clinical variables."""
    lines = [label_sentence(source, name) for name in source.summary.get("labels", {})]
    if (clinical := source.summary.get("clinical", {})).get("tested"):
        names = clinical["associated"]
        named = listed(names[:8] + ([f"{len(names) - 8} more"] if names[8:] else []))
        claim = f"differ in {named}" if names else "are not shown to differ in any of them"
        lines.append(
            f"Of the clinical variables, the {source.noun}s {claim} (false discovery rate 5%)."
        )
    if lines:
        yield Text(lines, "Do they match what is known?")


@public
def worries(source: Source) -> Blocks:
    """Every warning."""
    title = "What to worry about"
    if warnings := source.warnings:
        yield Text([source.words(warning) for warning in warnings], title, "warning")
    else:
        text, tested = (
            "No check gave a warning.",
            source.summary.get("confounders", {}).get("tested"),
        )
        if tested:
            text += f" The {source.noun}s were tested against {listed(tested)}."
            if weak := [
                n for n in source.summary.get("clinical", {}).get("associated", []) if n in tested
            ]:
                text += f" They differ in {listed(weak)}, but too weakly for a warning."
        yield Text([text], title)


@public
def withheld(source: Source) -> Blocks:
    """What an anonymous page leaves out."""
    if source.anonymous:
        text = (
            f"It names no sample or file, and shows no count of under {MIN_GROUP} patients. Such a "
            "cell is hidden together with others, so that it does not follow by subtraction, and "
            "totals are rounded."
        )
        if source.small_groups:
            text += f" A group of under {MIN_GROUP} is left out of every table, figure and share."
        yield Text([text], "This page is anonymous")
