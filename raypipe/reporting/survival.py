"""Survival by subtype: curves with numbers at risk, hazard ratios and their checks."""

import numpy as np
import pandas as pd

from raypipe.reporting.answer import survival_sentences
from raypipe.reporting.blocks import (
    Blocks,
    Plot,
    Text,
    interval,
    number,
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
    WIDTH,
    Group,
    Rows,
    Sheet,
    label_height,
    label_room,
    write_label,
)
from raypipe.reporting.source import MIN_GROUP, NoData, Source, colour
from raypipe.stats.survival import FollowUp, kaplan_meier

_MAX_BANDS, _MAX_SCORES = 3, 10
_REACH = 5
"""The axis of a forest plot ends at this many doublings."""


@public
def findings(source: Source, endpoint: str) -> Blocks:
    """What the tests say, in words."""
    yield Text(survival_sentences(source, endpoint), endpoint)


@public
def curves(source: Source, endpoint: str) -> Blocks:
    """Kaplan-Meier curves over the numbers at risk."""
    table, found = _curves(source, endpoint), source.summary["endpoints"][endpoint]
    clusters, sheet = table["cluster"].unique(), Sheet()
    left = label_room([source.label(cluster) for cluster in clusters], 2.0) + 0.45
    width, end = min(5.0, WIDTH - left - 0.3), table["time"].max() * 1.02
    if not end > 0:
        raise NoData("events")
    unit = found.get("unit") or source.outcomes.units.get(endpoint)
    axes = sheet.panel(
        left, 0.2, width, 2.5, f"Time ({unit})" if unit else "Time", f"Probability of {endpoint}"
    )
    for cluster, rows in table.groupby("cluster"):
        tint = colour(cluster)
        if source.anonymous:
            axes.plot(rows["time"], rows["survival"], "o-", color=tint)
            continue
        censored = rows[rows["censored"] > 0]
        axes.step(rows["time"], rows["survival"], where="post", color=tint)
        axes.plot(censored["time"], censored["survival"], "|", color=tint, markeredgewidth=0.6)
        if len(clusters) <= _MAX_BANDS:
            band = rows["time"], rows["lower"], rows["upper"]
            axes.fill_between(*band, step="post", color=tint, alpha=0.12, linewidth=0)
    axes.set(xlim=(0, end), ylim=(0, 1.02), yticks=np.linspace(0, 1, 5))
    if found.get("p_value") is not None:
        sheet.write(left + width, 0.1, f"Log-rank {p_is(found['p_value'])}", "right")
    caption = f"Of {found['n']:,} patients, {found['events']:,} had an event. "
    if source.anonymous:
        sheet.key(source.key)
        caption += f"A curve has a point after every {MIN_GROUP} events or more."
    else:
        ticks = np.array([time for time in axes.get_xticks() if 0 <= time <= end])
        sheet.heading(0, sheet.bottom + 0.05, "Number at risk")
        for cluster, rows in table.groupby("cluster"):
            y = sheet.bottom + 0.01 + label_height(source.label(cluster), left - 0.42) / 2
            write_label(sheet, left - 0.4, y, source.label(cluster), left - 0.42)
            sheet.boxes([(left - 0.34, y - 0.045, 0.09, 0.09)], [colour(cluster)])
            for time, count in zip(ticks, _at_risk(rows, ticks), strict=True):
                sheet.write(left + width * time / end, y, f"{count:,}", "center")
        caption += "Ticks mark censoring"
        caption += ", and bands are 95% intervals." if len(clusters) <= _MAX_BANDS else "."
    caption += " The p-value is by permutation."
    yield Plot(f"survival_{endpoint}", f"{endpoint} by subtype", caption, sheet)


def _at_risk(curve: pd.DataFrame, times: np.ndarray) -> np.ndarray:
    """Return those at risk at the curve's next time, none after its last."""
    return np.append(curve["at_risk"], 0)[curve["time"].searchsorted(times)]


def _curves(source: Source, endpoint: str) -> pd.DataFrame:
    """Return the stored curves, or compute those of a result of format 1, which has none."""
    tested = source.table("survival_by_cluster", endpoint=endpoint)["cluster"]
    if source.has("survival_curves") or source.anonymous:
        return source.table("survival_curves", endpoint=endpoint)
    known = source.outcomes.endpoints[endpoint].assign(cluster=source.clusters).dropna()
    tables = []
    for cluster, rows in known[known["cluster"].isin(tested)].groupby("cluster"):
        entry = rows["entry"].to_numpy() if "entry" in rows else None
        followed = FollowUp(rows["time"].to_numpy(), rows["event"].to_numpy() == 1, entry)
        tables.append(pd.DataFrame(kaplan_meier(followed)._asdict()).assign(cluster=cluster))
    return pd.concat(tables)


@public
def forest(source: Source, endpoint: str) -> Blocks:
    """Hazard ratios of the subtypes, alone and beside the covariates."""
    table = source.table("hazard_ratios", endpoint=endpoint)
    if source.anonymous:  # A covariate's term quotes a value, which few patients may have.
        table = table.dropna(subset="cluster")
    terms = zip(table["term"], table["cluster"], strict=True)
    table = table.assign(label=[t if pd.isna(c) else source.label(c) for t, c in terms])
    titles = {"unadjusted": "Subtypes alone", "adjusted": "Adjusted for the covariates"}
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
    sets = sets.sort_values("p_value", kind="stable")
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
    yield tabulate(source, table, heads, f"{endpoint} in each subtype", caption)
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
