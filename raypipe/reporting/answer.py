"""The top of the page: what was found, how sure it is, and what to worry about."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import pandas as pd

from raypipe.notes import Note
from raypipe.reporting.attributions import leading_scores
from raypipe.reporting.blocks import (
    Blocks,
    Cell,
    Table,
    Text,
    chip,
    feature_names,
    interval,
    number,
    p_is,
    plain,
    public,
)
from raypipe.reporting.source import MIN_GROUP, NoData, Source

LEVEL = 0.05


def listed(names: list[str]) -> str:
    """Return "a, b and c"."""
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def covariates(endpoint: Mapping[str, Any]) -> str:
    """Return the variables behind the terms that an endpoint's Cox models adjust for."""
    return listed(list(dict.fromkeys(term.split("=")[0] for term in endpoint["cox_covariates"])))


def survival_sentences(source: Source, endpoint: str) -> list[str]:
    """Return whether an endpoint differs between the subtypes, then the finer points."""
    found = source.summary["endpoints"][endpoint]
    if (p := found.get("p_value")) is None:
        return [f"{endpoint} could not be compared between the subtypes."]
    adjusted = found.get("p_value_adjusted") or p
    test = f"log-rank {p_is(p)}"
    if (draws := found.get("permutations")) and p <= 1 / (draws + 1):
        test += f", the least that {draws:,} permutations can give"
    if adjusted != p:
        test += f", {p_is(adjusted)} after allowing for the other endpoints"
    claim = "differs" if adjusted < LEVEL else "is not shown to differ"
    first = (
        f"{endpoint} {claim} between the subtypes ({test}; {found['events']:,} events in "
        f"{found['n']:,} patients)."
    )
    groups = source.rows("survival_by_cluster", endpoint=endpoint)
    if adjusted < LEVEL and "rmst" in groups and groups["rmst"].notna().any():
        ranked = groups.dropna(subset="rmst").sort_values("rmst")["cluster"].map(source.phrase)
        first += f" It is longest in {ranked.iloc[-1]} and shortest in {ranked.iloc[0]}."
    if found.get("cox_covariates") and (cox := found.get("cox_p_value")) is not None:
        adds = "add to" if cox < LEVEL else "are not shown to add to"
        first += f" As predictors, the subtypes {adds} {covariates(found)} (Cox {p_is(cox)})."
    if found.get("out_of_fold"):
        first += (
            " The fit saw this outcome, so each patient's subtype here is from a fit without them."
        )
    return [first, *_concordance(source, found)]


def _concordance(source: Source, found: Mapping[str, Any]) -> list[str]:
    def figure(name: str) -> str:
        return interval(found[name], *(found.get(f"{name}_interval") or (None, None)))

    if found.get("c_index") is None:
        return []
    if source.record["command"] == "predict":
        return [f"The training run's order of risk has a c-index of {figure('c_index')} here."]
    text = f"The scores have a cross-validated c-index of {figure('c_index')}, where 0.5 is chance."
    if source.outcomes.covariates and found.get("c_index_gain") is not None:
        text = (
            f"With the covariates, the scores have a cross-validated c-index of "
            f"{figure('c_index')}. The covariates alone have {figure('c_index_covariates')}, so "
            f"the gain is {figure('c_index_gain')}."
        )
    if found.get("transductive"):
        text += " The embedding saw every patient's assays."
    return [text]


def label_sentence(source: Source, label: str) -> str:
    """Return how well the subtypes agree with known classes."""
    found = source.summary["labels"][label]
    if found.get("ari") is None:
        return f"The subtypes could not be compared with {label}."
    text = (
        f"The subtypes agree with the label “{label}” at an adjusted Rand index of "
        f"{number(found['ari'])} (0 is chance and 1 identity; {found['n']:,} patients)."
    )
    if found.get("auc") is not None:
        text += f" The scores tell its classes apart with a mean AUC of {number(found['auc'])}."
    if found.get("out_of_fold"):
        text += (
            " The fit saw this label, so each patient's subtype here is from a fit without them."
        )
    return text


def headline(source: Source) -> str:
    """Return the result in one line."""
    if source.record["command"] == "compare":
        return f"{len(source.table('runs'))} runs side by side"
    summary, k = source.summary, len(set(source.clusters) - {0})
    n = f"{summary['n_samples']:,}"
    if source.record["command"] == "match":
        return f"{summary['n_fit']:,} of {n} samples fit the tumours"
    if source.record["command"] == "predict":
        return f"{summary['n_called']:,} of {n} samples were given a subtype"
    if summary["verdict"] == "distinct" and summary["exploratory"]:
        return f"{k} exploratory groups among {n} samples"
    return {
        "distinct": f"{k} distinct {source.noun}s among {n} samples",
        "continuum": f"A continuum of {n} samples, in {k} groups",
        "none": f"No evidence of {source.noun}s among {n} samples",
    }.get(summary["verdict"], f"{k} clusters among {n} samples")


_UNTESTED = "Whether the clusters are distinct was not tested, so treat them as exploratory."
_VERDICTS = {
    "distinct": "Few samples lie between the groups, and the groups come back under resampling.",
    "continuum": "The samples vary, but no gap separates the groups.",
    "none": "Data without subtypes would give groups like these.",
}
_FIRM, _NAMED, _CLEAR = 0.8, 3, 0.5


def _verdict(source: Source) -> str:
    notes = map(Note.from_json, source.summary.get("verdict_notes", []))
    text = source.summary.get("verdict_text") or " ".join(str(n.withheld()) for n in notes)
    return text or _VERDICTS.get(source.summary["verdict"], _UNTESTED)


@public
def certainty(source: Source) -> Blocks:
    """The verdict, and how many samples keep their cluster under resampling."""
    lines = [_verdict(source)]
    if source.has("silhouettes") and not source.anonymous:
        firm = (source.samples["confidence"] >= _FIRM).mean()
        baseline = source.summary.get("baseline", {}).get("text", "")
        lines.append(
            f"{firm:.0%} of the samples keep their cluster in {_FIRM:.0%} of resamples or more. "
            f"{baseline}"
        )
    yield Text(lines, "How many, and how sure?")


@public
def marks(source: Source) -> Blocks:
    """A row for each subtype, with what sets it apart."""
    columns = {
        "Confidence": _confidence,
        "Leading pathways or scores": _scores,
        "Markers": _markers,
        "Enriched mutations": _mutations,
    }
    found = {title: [cell(source, c) for c in source.sizes] for title, cell in columns.items()}
    found = {title: cells for title, cells in found.items() if any(cells)}
    rows: list[list[str | Cell]] = [
        [
            chip(source, c),
            f"{n:,} ({n / sum(source.sizes.values()):.0%})",
            *(v[i] for v in found.values()),
        ]
        for i, (c, n) in enumerate(source.sizes.items())
    ]
    caption = "Arrows compare with the other subtypes." if "Markers" in found else ""
    heads = [source.noun.capitalize(), "Samples", *found]
    yield Table("What marks each?", heads, rows, caption, [1, 2] if "Confidence" in found else [1])


def _confidence(source: Source, cluster: int) -> str:
    own = source.samples["confidence"][source.clusters == cluster]
    return number(own.mean()) if source.has("silhouettes") else ""


def _arrowed(names: list[str], values: pd.Series, least: float = 0) -> str:
    arrows = ["\xa0↑" if v > least else "\xa0↓" if v < -least else "" for v in values]
    return "; ".join(name + arrow for name, arrow in zip(names, arrows, strict=True))


def _scores(source: Source, cluster: int) -> str:
    with suppress(NoData):
        rows = leading_scores(source).query(f"cluster == {cluster}").head(_NAMED)
        return _arrowed([plain(name) for name in rows["score"]], rows["activity"], _CLEAR)
    rows = source.rows("top_features", cluster=cluster).head(_NAMED)
    return "; ".join(plain(name) for name in rows.get("feature", []))


def _markers(source: Source, cluster: int) -> str:
    if (rows := source.rows("markers", cluster=cluster)).empty:
        return ""
    rows = pd.concat(
        [rows.query("t > 0").nlargest(_NAMED, "t"), rows.query("t < 0").nsmallest(1, "t")]
    )
    return _arrowed(feature_names(rows), rows["t"])


def _mutations(source: Source, cluster: int) -> str:
    found = source.summary.get("mutations", {}).values()
    genes = [gene for assay in found for gene in assay.get("enriched", {}).get(str(cluster), [])]
    return ", ".join(genes[:_NAMED]) + (
        f" and {len(genes) - _NAMED} more" if genes[_NAMED:] else ""
    )


@public
def survival(source: Source) -> Blocks:
    """The main test of each endpoint."""
    lines = [survival_sentences(source, name)[0] for name in source.entry("endpoints")]
    yield Text(lines, "Does survival differ?")


@public
def meaning(source: Source) -> Blocks:
    """Agreement with known classes and with clinical variables."""
    lines = [label_sentence(source, name) for name in source.summary.get("labels", {})]
    if (clinical := source.summary.get("clinical", {})).get("tested"):
        names = clinical["associated"]
        named = listed(names[:8] + ([f"{len(names) - 8} more"] if names[8:] else []))
        lines.append(
            f"The subtypes differ in {named} (q < 0.05, allowing for all clinical variables)."
            if names
            else "The subtypes are not shown to differ in any clinical variable (q < 0.05)."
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
        tested = source.summary.get("confounders", {}).get("tested")
        more = f" The subtypes were tested against {listed(tested)}." if tested else ""
        yield Text([f"No check gave a warning.{more}"], title)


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
