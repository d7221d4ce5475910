"""Survival by subtype: curves with numbers at risk, hazard ratios and their checks."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator

from raypipe.reporting.answer import listed, survival_sentence
from raypipe.reporting.blocks import (
    Blocks,
    Plot,
    Text,
    interval,
    number,
    own_genes_only,
    p_is,
    p_value,
    plain,
    public,
    tabulate,
    with_intervals,
)
from raypipe.reporting.figures import (
    GREY,
    INK,
    LINE,
    MILLIMETRES,
    WIDTH,
    Group,
    Rows,
    Sheet,
    label_height,
    label_room,
    sheet_for,
    write_label,
)
from raypipe.reporting.source import MIN_GROUP, NoData, Source, colour, time_unit
from raypipe.stats.kaplan_meier import kaplan_meier, still_followed
from raypipe.stats.survival import FollowUp

_MAX_POINTS = 500
_MAX_BANDS, _MAX_SCORES, _MIN_AT_RISK = 3, 10, 5
_REACH = 5
"""The axis of a forest plot ends at this many doublings."""


@public
def findings(source: Source, endpoint: str) -> Blocks:
    """What the tests say, and how well the subtypes and the scores predict."""
    lines = [survival_sentence(source, endpoint)]
    if predictions := list(_concordance(source, source.summary["endpoints"][endpoint])):
        meaning = (
            "A c-index is the share of pairs of patients whose events a model puts in the right "
            "order: 0.5 is chance. Intervals are 95%."
        )
        lines += [" ".join(predictions), meaning]
    yield Text(lines, endpoint)


def _concordance(source: Source, found: Mapping[str, Any]) -> Iterator[str]:
    def figure(name: str) -> str:
        # The intervals of formats 1 and 2 left out the variance of fitting, and were too narrow.
        valid = "c_index_terms" in found or source.command == "predict"
        return interval(found[name], *((valid and found.get(f"{name}_interval")) or (None, None)))

    if found.get("c_index_clusters") is not None:
        alone = figure("c_index_clusters")
        yield f"In cross-validation, the {source.noun}s alone have a c-index of {alone}."
    if found.get("c_index") is None:
        return
    if source.command == "predict":
        yield f"The training run's order of risk has a c-index of {figure('c_index')} here."
        return
    adjusted = found.get("c_index_terms", source.outcomes.covariates)
    if (name := "c_index_scores" if adjusted else "c_index") in found and found[name] is not None:
        yield (
            "The patients' continuous scores, with no regard to clusters, have a cross-validated "
            f"c-index of {figure(name)}."
        )
    if adjusted and found.get("c_index_gain") is not None:
        yield (
            f"The covariates ({listed(adjusted)}) alone have {figure('c_index_covariates')}, and "
            f"with the scores {figure('c_index')}: a gain of {figure('c_index_gain')}."
        )
    if found.get("transductive"):
        yield "The scores were fitted to all patients' assays, also of those held out."


@public
def curves(source: Source, endpoint: str) -> Blocks:
    """Kaplan-Meier curves over the numbers at risk."""
    found, (unit, factor) = source.summary["endpoints"][endpoint], time_unit(source, endpoint)
    table = _curves(source, endpoint)
    whole = dict(list(table.assign(time=table["time"] * factor).groupby("cluster")))
    horizon = source.options.horizon
    ends = {c: min(horizon or _reliable(rows), rows["time"].max()) for c, rows in whole.items()}
    if not (end := horizon or max(ends.values())) > 0:
        raise NoData("events")
    sheet, ticks = sheet_for(source), _ticks(end, unit)
    left = label_room([source.label(cluster) for cluster in whole], 0.28 * sheet.width) + 0.45
    width, limit = sheet.width - left - 0.2, end * 1.02
    if height := source.options.height:
        height = max(height / MILLIMETRES - 0.8 - (LINE + 0.01) * len(whole), 0.8)
    labels = f"Time ({unit})" if unit else "Time", f"Probability of {endpoint}"
    axes = sheet.panel(left, 0.2, width, height or min(2.5, 0.8 * width), *labels)
    for cluster, rows in whole.items():
        tint, rows = colour(cluster), rows[rows["time"] <= ends[cluster]]
        if source.anonymous:
            axes.plot(rows["time"], rows["survival"], "o-", color=tint)
            continue
        censored, rows = (_thinned(part, end) for part in (rows[rows["censored"] > 0], rows))
        rows = pd.concat([rows, rows.tail(1).assign(time=ends[cluster])])
        axes.step(rows["time"], rows["survival"], where="post", color=tint)
        axes.plot(censored["time"], censored["survival"], "|", color=tint, markeredgewidth=0.6)
        if len(whole) <= _MAX_BANDS:
            band = rows["time"], rows["lower"], rows["upper"]
            axes.fill_between(*band, step="post", color=tint, alpha=0.12, linewidth=0)
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.set(xlim=(0, limit), ylim=(0, 1.02), yticks=np.linspace(0, 1, 5))
    if found.get("p_value") is not None:
        sheet.write(left + width, 0.1, f"Log-rank {p_is(found['p_value'])}", "right")
    caption = f"Of {found['n']:,} patients, {found['events']:,} had an event. "
    if source.anonymous:
        sheet.key(source.key)
        caption += (
            f"A curve has a point after every {MIN_GROUP} events or more, and so may be absent."
        )
    else:
        sheet.heading(0, sheet.bottom + 0.05, "Number at risk")
        for cluster in whole:
            y = sheet.bottom + 0.01 + label_height(source.label(cluster), left - 0.42) / 2
            write_label(sheet, left - 0.4, y, source.label(cluster), left - 0.42)
            sheet.boxes([(left - 0.34, y - 0.045, 0.09, 0.09)], [colour(cluster)])
            counts = _at_risk(source, endpoint, table[table["cluster"] == cluster], ticks / factor)
            for time, count in zip(ticks, counts, strict=True):
                sheet.write(left + width * time / limit, y, f"{count:,}", "center")
        caption += "Ticks mark censoring"
        caption += ", and bands are 95% intervals." if len(whole) <= _MAX_BANDS else "."
        caption += "" if horizon else f" A curve ends where under {_MIN_AT_RISK} remain at risk."
    caption += f" The p-value is {'by permutation, ' * bool(found.get('permutations'))}"
    caption += "over all follow-up."
    yield Plot(f"survival_{endpoint}", f"{endpoint} by {source.noun}", caption, sheet)


def _thinned(curve: pd.DataFrame, end: float) -> pd.DataFrame:
    """Return a long curve's start, and its last point in each stretch that is too short to see."""
    if len(curve) <= _MAX_POINTS:
        return curve
    last = ~np.ceil(curve["time"] / end * _MAX_POINTS).duplicated(keep="last")
    return curve[last | (curve.index == curve.index[0])]


def _reliable(curve: pd.DataFrame) -> float:
    """Return the last time at which enough are at risk. A group that never has enough is whole."""
    enough = curve["at_risk"] >= _MIN_AT_RISK if "at_risk" in curve else curve["time"] > 0
    return (curve["time"][enough] if enough.any() else curve["time"]).max()


def _ticks(end: float, unit: str | None) -> np.ndarray:
    """Return round times up to `end`, which are whole years if they span a few."""
    year = {"days": 365, "weeks": 52, "months": 12}.get(unit or "", 1)
    step = year if end >= 2 * year else 1
    locator = MaxNLocator(6, steps=[1, 2, 5, 10], integer=end >= 2 * step)
    ticks = np.array(locator.tick_values(0, end / step)) * step
    return ticks[(ticks >= 0) & (ticks <= end * (1 + 1e-9))]


def _at_risk(source: Source, endpoint: str, curve: pd.DataFrame, times: np.ndarray) -> np.ndarray:
    """Return a curve's numbers at risk: those of its next time, unless patients enter late."""
    if "entry" in source.outcomes.endpoints[endpoint]:
        return still_followed(_follow_up(source, endpoint, curve["cluster"].iloc[0]), times)
    return np.append(curve["at_risk"], 0)[curve["time"].searchsorted(times * (1 - 1e-12))]


def _follow_up(source: Source, endpoint: str, cluster: int) -> FollowUp:
    rows = source.outcomes.endpoints[endpoint][source.clusters == cluster].dropna()
    entry = rows["entry"].to_numpy() if "entry" in rows else None
    return FollowUp(rows["time"].to_numpy(), rows["event"].to_numpy() == 1, entry)


def _curves(source: Source, endpoint: str) -> pd.DataFrame:
    """Return the stored curves, or compute those of a result of format 1, which has none."""
    tested = source.table("survival_by_cluster", endpoint=endpoint)["cluster"]
    if source.has("survival_curves") or source.anonymous:
        return source.table("survival_curves", endpoint=endpoint)
    found = {cluster: kaplan_meier(_follow_up(source, endpoint, cluster)) for cluster in tested}
    return pd.concat(pd.DataFrame(curve._asdict()).assign(cluster=c) for c, curve in found.items())


@public
def forest(source: Source, endpoint: str) -> Blocks:
    """Hazard ratios of the subtypes, alone and beside the covariates."""
    table = source.table("hazard_ratios", endpoint=endpoint)
    if source.anonymous:  # A covariate's term quotes a value, which few patients may have.
        table = table.dropna(subset="cluster")
    terms = zip(table["term"], table["cluster"], strict=True)
    table = table.assign(label=[t if pd.isna(c) else source.label(c) for t, c in terms])
    titles = {
        "unadjusted": f"{source.noun.capitalize()}s alone",
        "adjusted": "Adjusted for the covariates",
    }
    sheet = _forest(table.assign(group=table["model"].map(titles)), "Hazard ratio", "p")
    caption = "Cox models with 95% intervals. A ratio above 1 means earlier events than in the "
    caption += (
        "reference. A covariate's ratio is per unit. An arrow marks an interval that runs on."
    )
    yield Plot(f"forest_{endpoint}", f"Hazard ratios for {endpoint}", caption, sheet)


def treatment(source: Source, endpoint: str) -> Blocks:
    """The effect of treatment within each subtype."""
    table = source.table("treatment_effects", endpoint=endpoint)
    group = table["treatment"].astype(str) + " against " + table["control"].astype(str)
    table = table.assign(label=table["cluster"].map(source.label), group=group)
    p = source.summary["endpoints"][endpoint].get("interaction_p_value")
    caption = f"Interaction of subtype and treatment: {p_is(p)}. Unless treatment was randomised, "
    caption += "a difference may reflect who was treated."
    sheet = _forest(table.sort_values("group", kind="stable"), "Hazard ratio", "q")
    yield Plot(f"treatment_{endpoint}", f"Treatment and {endpoint} by subtype", caption, sheet)


@public
def prognostic_scores(source: Source, endpoint: str) -> Blocks:
    """The scores that predict the endpoint beyond the covariates, and their gene sets."""
    table = source.table("cox_scores", endpoint=endpoint, relevant=True)
    best = table.head(_MAX_SCORES).assign(label=table["score"].map(plain), group="")
    caption = f"{len(best)} of the {len(table)} scores with q < 0.05, each in its own Cox model "
    caption += "with the covariates. A score's sign is arbitrary, and so is its side of 1."
    sheet = _forest(best, "Hazard ratio per SD", "q")
    yield Plot(f"prognostic_{endpoint}", f"Scores that predict {endpoint}", caption, sheet)
    sets = source.table("prognostic_enrichment", endpoint=endpoint)
    sets = own_genes_only(source, sets).sort_values("p_value", kind="stable")
    if sets.empty:
        return
    sets = sets.assign(score=sets["score"].map(plain), gene_set=sets["gene_set"].map(plain))
    heads = {"score": "Score", "gene_set": "Gene set", "overlap": "Genes", "expected": "Expected"}
    title, heads = "Gene sets behind the prognostic scores", heads | {"q_value": "q"}
    yield tabulate(source, sets, heads, title, file="prognostic_enrichment", folded=True)


def _forest(table: pd.DataFrame, label: str, test: str) -> Sheet:
    ratio, lower, upper = table[["hazard_ratio", "lower", "upper"]].to_numpy(float).T
    if np.isnan(lower).all():
        raise NoData(label)
    groups = [
        Group(name, rows["label"].tolist()) for name, rows in table.groupby("group", sort=False)
    ]
    rows = Rows(Sheet(), groups, 2.6)
    left = rows.left + 0.05
    if "events" in table:
        counts = zip(table["events"], table["n"], strict=True)
        texts = ["" if pd.isna(n) else f"{events:.0f}/{n:.0f}" for events, n in counts]
        left += 0.75
        rows.column(left - 0.1, "Events/n", texts, "right")
    axes = rows.panel(left, WIDTH - 2.2 - left, f"{label} (log scale)")
    logs = np.log2(np.clip([ratio, lower, upper], 2.0**-_REACH, 2.0**_REACH))
    x, low, high = logs
    least, most = min(np.floor(np.nanmin(logs)), -1), max(np.ceil(np.nanmax(logs)), 1)
    clusters = table.get("cluster", [None] * len(table))
    tints = [INK if pd.isna(cluster) else colour(cluster) for cluster in clusters]
    axes.hlines(rows.y, low, high, tints, linewidth=1)
    axes.scatter(x, rows.y, 16, tints, marker="s", linewidths=0, zorder=3)
    for off, end, arrow in ((lower < 2**least, low, "<"), (upper > 2**most, high, ">")):
        if off.any():
            axes.scatter(end[off], rows.y[off], 14, GREY, marker=arrow, linewidths=0, zorder=3)
    ticks = np.arange(least, most + 1)
    ticks = ticks[ticks % 2 == 0] if len(ticks) > 7 else ticks
    axes.set_xticks(ticks, [f"{2**t:.3g}" for t in ticks])
    axes.set_xlim(least - 0.15, most + 0.15)
    texts = [interval(*values) for values in zip(ratio, lower, upper, strict=True)]
    reference = table.get("reference", np.zeros(len(table), bool))
    rows.column(WIDTH - 2.05, "Ratio (95% interval)", list(np.where(reference, "reference", texts)))
    rows.column(WIDTH - 0.05, test, [p_value(p) for p in table[f"{test}_value"]], "right")
    return rows.sheet


@public
def tables(source: Source, endpoint: str) -> Blocks:
    """Medians and restricted means, and the pairwise tests."""
    table = source.table("survival_by_cluster", endpoint=endpoint)
    table = with_intervals(with_intervals(table, "median", "median_"), "rmst", "rmst_")
    if "median" in table:
        table["median"] = table["median"].str.replace("–", "not reached")
    heads = {"cluster": "Subtype", "n": "Patients", "events": "Events"}
    heads |= {"expected_events": "Expected", "median": "Median", "rmst": "Restricted mean"}
    horizon = source.summary["endpoints"][endpoint].get("rmst_horizon")
    caption = f"The restricted mean is the time free of the event up to {number(horizon)}. "
    caption = f"{caption}Intervals are 95%." if horizon else ""
    if unit := source.outcomes.units.get(endpoint):
        caption += f" Times are in {unit}."
    yield tabulate(source, table, heads, f"{endpoint} in each {source.noun}", caption)
    pairs = source.rows("survival_pairs", endpoint=endpoint)
    if len(pairs):
        pairs = with_intervals(pairs, "rmst_difference", "rmst_").sort_values(
            "p_value", kind="stable"
        )
        pairs = pairs.rename(columns={"other": "other_cluster"})
        heads = {"cluster": "Subtype", "other_cluster": "Against", "p_value": "Log-rank p"}
        heads |= {"q_value": "q", "rmst_difference": "Difference in restricted mean"}
        title = f"{endpoint}, pair by pair"
        yield tabulate(source, pairs, heads, title, file="survival_pairs", folded=True)


def proportional_hazards(source: Source, endpoint: str) -> Blocks:
    """Whether the hazard ratios hold over time."""
    checks = source.table("proportional_hazards", endpoint=endpoint)
    heads = {"term": "Term", "statistic": "χ²", "freedom": "Degrees of freedom", "p_value": "p"}
    caption = "Where p is small the ratio changes with time: prefer the restricted mean."
    yield tabulate(
        source, checks, heads, f"Proportional hazards for {endpoint}", caption, folded=True
    )


@public
def splits(source: Source, endpoint: str) -> Blocks:
    """Whether the parts of each split differ in an endpoint."""
    table = source.table("split_survival", endpoint=endpoint)
    table = table[table["subgroup"].isin(source.table("subgroups")["subgroup"])]
    tests = table[["p_value", "q_value"]].map(p_value).mask(table["split"].duplicated(), "")
    medians = table["median"].map(number).replace("–", "not reached")
    table = table.assign(median=medians, p=tests["p_value"], q=tests["q_value"])
    heads = {"subgroup": "Subgroup", "n": "Patients", "events": "Events"}
    heads |= {"expected_events": "Expected", "median": "Median", "p": "Log-rank p", "q": "q"}
    caption = "The parts of one split are compared with one another; q allows for all splits."
    if len(table):
        title = f"{endpoint} in each subgroup"
        yield tabulate(source, table, heads, title, caption, file="split_survival", most=40)
