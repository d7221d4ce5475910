"""Cell lines as models of the tumours, after figures 4 to 6 of the maui paper."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from raypipe.reporting.answer import listed
from raypipe.reporting.blocks import Blocks, Plot, Table, Text, chip, public, tabulate
from raypipe.reporting.figures import GREY, INK, PALE, WIDTH, Group, Rows, Sheet
from raypipe.reporting.landscape import dot_size, map_panels
from raypipe.reporting.source import UNASSIGNED, Source, colour, spread

_RANKED, _MAX_GROUPS, _NAMED = 40, 30, 4
_SCORE = "Likeness to the tumours"
_VERDICTS = {"Fit": INK, "Rejected": UNASSIGNED, "Not judged": "#e3d3a8"}


@public
def answer(source: Source) -> Blocks:
    """The best models of each subtype."""
    summary, matches = source.summary, source.samples.sort_values("score", ascending=False)
    shared = listed([f"{n:,} features of {name}" for name, n in summary["shared_features"].items()])
    text = (
        f"The samples share {shared} with the tumours. Through these alone, "
        f"{summary['tumour_agreement']:.0%} of the tumours get their own subtype back."
    )
    lines = [text]
    if n := summary.get("n_not_judged"):
        lines.append(f"The shared features cannot tell whether {n:,} of the samples fit.")
    if summary.get("verdict_text"):
        lines.append(f"Of the tumours: {summary['verdict_text']}")
    yield Text(lines, "How sure?")
    rows = []
    for cluster, n in summary["lines_by_cluster"].items():
        own = matches[matches["cluster"].eq(int(cluster)).fillna(False)]
        tumours = summary.get("tumours_by_cluster", {}).get(cluster, "–")
        named = (
            "withheld"
            if source.anonymous
            else ", ".join(_names(source, own.head(_NAMED))) or "none"
        )
        rows.append((chip(source, int(cluster)), str(tumours), f"{n:,}", named))
    heads = ["Subtype", "Tumours", "Models that fit", "The best"]
    yield Table("Which models for which subtype?", heads, rows, numeric=[1, 2])


def _origin(source: Source) -> pd.Series:
    """Return each sample's tissue, or else what the study says of its origin, if anything."""
    clinical = source.outcomes.clinical
    named = [*source.record["settings"]["match"]["origin"], *source.outcomes.labels]
    named += [name for name in clinical if "tissue" in name.lower() or "lineage" in name.lower()]
    named = [name for name in named if name in clinical]
    return clinical[named[0]].set_axis(source.samples.index).dropna() if named else pd.Series()


def _names(source: Source, matches: pd.DataFrame) -> list[str]:
    tissues = (" (" + _origin(source).astype(str) + ")").reindex(matches.index, fill_value="")
    return (matches["sample"] + tissues).tolist()


def _tints(matches: pd.DataFrame) -> np.ndarray:
    fit = matches["fit"].astype("boolean")
    return np.where(
        fit.isna(), _VERDICTS["Not judged"], np.where(fit.fillna(False), INK, UNASSIGNED)
    )


def scores(source: Source) -> Blocks:
    """How the scores are spread, and how many models each subtype has."""
    matches, sheet = source.samples, Sheet()
    labels = [("All samples", _SCORE, "Samples"), ("Models of each subtype", "Subtype", "Samples")]
    spreads, counts = sheet.panels(labels, 1.6)
    parts = [matches["score"][_tints(matches) == tint] for tint in _VERDICTS.values()]
    spreads.hist(parts, 20, stacked=True, color=list(_VERDICTS.values()), histtype="stepfilled")
    _threshold(spreads, matches)
    lines = source.summary["lines_by_cluster"]
    counts.bar(list(lines), list(lines.values()), color=[colour(cluster) for cluster in lines])
    counts.set_xticks(range(len(lines)), list(lines))
    for axes in (spreads, counts):
        axes.locator_params("y", integer=True)
    sheet.key([*_VERDICTS.items(), *_key(source)])
    yield Plot("match_scores", "The verdicts", _meaning(matches), sheet)


def _key(source: Source) -> list[tuple[str, str]]:
    return [(source.label(c), colour(c)) for c in source.summary["lines_by_cluster"]]


def _meaning(matches: pd.DataFrame) -> str:
    if "threshold" in matches:
        return "A typical tumour scores 1. The dashed line is the median threshold."
    return "The score is the share of tumours among a sample's five nearest neighbours."


def _threshold(axes: Axes, matches: pd.DataFrame) -> None:
    if "threshold" in matches:
        axes.axvline(matches["threshold"].median(), linestyle="--", color=GREY, linewidth=0.8)


def ranking(source: Source) -> Blocks:
    """The best samples by name."""
    best = source.samples.sort_values("score", ascending=False, kind="stable").head(_RANKED)
    rows = Rows(Sheet(), [Group("", _names(source, best))])
    axes = rows.panel(rows.left + 0.1, WIDTH - rows.left - 0.5, _SCORE, None)
    axes.hlines(rows.y, 0, 1, PALE, linewidth=0.4, transform=axes.get_yaxis_transform(), zorder=0)
    axes.scatter(best["score"], rows.y, 24, [colour(c) for c in best["cluster"]], linewidths=0)
    _threshold(axes, best)
    rows.sheet.key([*_key(source), ("No match", UNASSIGNED)])
    caption = f"The best {len(best)} of {len(source.samples):,}. {_meaning(best)}"
    yield Plot("match_ranking", "The most tumour-like samples", caption, rows.sheet)


def by_origin(source: Source) -> Blocks:
    """The scores by tissue, or by whatever else the study says of the samples' origin."""
    origin = _origin(source)
    table = source.samples.assign(group=origin).dropna(subset="group")
    groups = table.groupby("group").agg(
        n=("fit", "size"), fit=("fit", "sum"), mean=("score", "mean")
    )
    groups = groups.nlargest(_MAX_GROUPS, "n").sort_values("mean", ascending=False, kind="stable")
    if len(groups) > 1:
        rows = Rows(Sheet(), [Group("", [str(name) for name in groups.index])])
        axes = rows.panel(rows.left + 0.1, WIDTH - rows.left - 0.9, _SCORE, None)
        table = table[table["group"].isin(groups.index)]
        y = rows.y[groups.index.get_indexer(table["group"])] + 0.04 * np.sin(np.arange(len(table)))
        axes.scatter(table["score"], y, 7, _tints(table), linewidths=0)
        _threshold(axes, table)
        counts = [f"{fit}/{n}" for fit, n in zip(groups["fit"], groups["n"], strict=True)]
        rows.column(WIDTH - 0.05, "Fit/n", counts, "right")
        rows.sheet.key(_VERDICTS.items())
        yield Plot("match_origin", f"Scores by {origin.name}", _meaning(table), rows.sheet)


def joint_map(source: Source) -> Blocks:
    """Tumours and lines on one map."""
    points, tumours = (source.part("matching", name) for name in ("positions", "tumour_clusters"))
    shown = [spread(clusters, np.arange(len(clusters))) for clusters in (tumours, source.clusters)]
    clusters, sheet = source.clusters[shown[1]], Sheet()
    points, size = points[np.r_[shown[0], len(tumours) + shown[1]]], dot_size(len(points))
    for axes, xy in map_panels(sheet, points, source.record["settings"]["seed"]):
        own, lines = np.split(xy, [len(shown[0])])
        x, y = lines[clusters == 0].T
        axes.scatter(x, y, size, UNASSIGNED, marker="x", linewidths=0.6)
        x, y = own.T
        axes.scatter(x, y, size * 1.5, [colour(c) for c in tumours[shown[0]]], linewidths=0)
        x, y = lines[clusters > 0].T
        tints = [colour(cluster) for cluster in clusters[clusters > 0]]
        axes.scatter(x, y, size * 2, tints or None, marker="D", edgecolors=INK, linewidths=0.5)
    sheet.key(_key(source))
    caption = "Dots are tumours, diamonds the samples that fit, and crosses the others. "
    caption += "Distances on the map did not decide the verdicts."
    yield Plot("match_map", "Tumours and models together", caption, sheet)


@public
def neighbour_rule(source: Source) -> Blocks:
    """Under the paper's protocol: the number of neighbours, and the draws of contaminants."""
    sweep, draws, sheet = source.table("neighbour_sweep"), source.rows("contaminant_draws"), Sheet()
    labels = [("By the number of neighbours", "Neighbours", "Share rejected")]
    labels += [("In draws of contaminants", "Share rejected", "Draws")] * (len(draws) > 0)
    panels = sheet.panels(labels, 1.6)
    groups = {"own_rejected": ("Own tissue", INK), "foreign_rejected": ("Other tissues", "#b2182b")}
    groups = groups if len(draws) else {"rejected": ("All samples", INK)}
    for name, (_, tint) in groups.items():
        panels[0].plot(sweep["neighbours"], sweep[name], "o-", color=tint)
        if len(draws):
            panels[1].hist(
                draws[name], 25, range=(0, 1), color=tint, alpha=0.7, histtype="stepfilled"
            )
    panels[0].set(ylim=(-0.02, 1.02), xticks=[1, 5, 10, 15, 20])
    sheet.key(groups.values())
    caption = "A sample is rejected if its nearest neighbours are all other submitted samples."
    yield Plot("match_neighbours", "The rule of nearest neighbours", caption, sheet)


def table(source: Source) -> Blocks:
    """The best samples, with their tissue."""
    best = source.samples.assign(origin=_origin(source)).sort_values(
        "score", ascending=False, kind="stable"
    )
    for name in best.columns.intersection(["score", "threshold"]):
        best[name] = best[name].map("{:.3f}".format, na_action="ignore")
    heads = {"sample": "Sample", "origin": "Origin", "fit": "Fits", "score": "Score"}
    heads |= {"threshold": "Threshold", "cluster": "Subtype", "margin": "Margin"}
    heads |= {"nearest_tumour": "Nearest tumour", "fit_alone": "Fits alone"}
    yield tabulate(source, best, heads, "The best samples", file="matches", most=60, folded=True)
