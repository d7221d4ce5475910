"""Are there subtypes, how many, and how firmly does each sample belong to one?"""

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from raypipe.clustering.consensus import consensus_matrix
from raypipe.clustering.verdict import STABLE
from raypipe.reporting.blocks import Blocks, Plot, number, p_is, tabulate
from raypipe.reporting.figures import GREY, INK, PALE, Columns, Sheet, flow, other_colours
from raypipe.reporting.source import NoData, Source, colour, spread

_CHOSEN = "#b2182b"
_MEASURES = {
    "tightness": ("Tightness against the null", "Tightness"),
    "gap": ("Gap between the groups", "Gap"),
    "stability": ("Stability under resampling", "Jaccard index"),
    "silhouette": ("Silhouette", "Mean silhouette"),
    "cophenetic": ("Agreement of restarts", "Cophenetic correlation"),
}


def choice_of_k(source: Source) -> Blocks:
    """Each candidate k against what data without subtypes would give."""
    table = source.table("candidates")
    measures = [name for name in _MEASURES if name in table and table[name].notna().any()][:4]
    if len(table) > 1 and measures:
        sheet, ks, chosen = Sheet(), table["k"], table[table["chosen"]]
        labels = [(_MEASURES[m][0], "Number of clusters, k", _MEASURES[m][1]) for m in measures]
        key, caption = [("This cohort", INK), ("Chosen", _CHOSEN)], ""
        for name, axes in zip(measures, sheet.panels(labels, 1.15), strict=True):
            if name == "tightness" and "null_tightness_low" in table:
                band = table["null_tightness_low"], table["null_tightness_high"]
                axes.fill_between(ks, *band, color=PALE, linewidth=0)
                key.append(("Null: one cloud with the same covariance", PALE))
                p = p_is(source.summary["evidence"]["p_value"])
                caption += (
                    f"Tightness above the band is more than one cloud has (over all k, {p}). "
                )
            if name == "gap" and "gap_needed" in table:
                axes.plot(ks, table["gap_needed"], "--", color=GREY)
                caption += "A gap above its dashed line means that few samples lie between groups. "
            if name == "stability":
                axes.axhline(STABLE, linestyle="--", color=GREY)
                caption += "Stability is the least stable cluster's Jaccard index. "
            axes.plot(ks, table[name], "o-", color=INK)
            axes.plot(chosen["k"], chosen[name], "o", color=_CHOSEN, markersize=6)
            axes.set_xticks(ks[:: -(-len(ks) // 10)])
        sheet.key(key)
        caption += f"Chosen: k = {source.summary['k']} ({source.summary['k_rule']})."
        yield Plot("choice_of_k", "The evidence for each number of clusters", caption, sheet)
    heads = {"k": "k", "smallest_cluster": "Smallest cluster"}
    heads |= {name: _MEASURES[name][1] for name in measures}
    heads |= {
        "null_tightness_high": "Null's 97.5% tightness",
        "gap_needed": "Gap needed",
        "supported": "Supported",
        "chosen": "Chosen",
    }
    yield tabulate(
        source, table, heads, "The evidence in numbers", file="candidates", folded=len(table) > 1
    )


def consensus(source: Source) -> Blocks:
    """The consensus of resampled clusterings, beside each sample's silhouette."""
    widths = source.table("silhouettes")["silhouette"].to_numpy(float)
    resampled = source.part("clustering", "resampled")
    order = spread(source.clusters, -widths)
    clusters, sheet = source.clusters[order], Sheet()
    left, top, caption = 0.0, 0.3, "Each sample's silhouette: near 1 deep inside its cluster, "
    caption += f"below 0 closer to another. The dashed line is the mean, {number(widths.mean())}."
    if len(resampled):
        sheet.heading(0, 0.08, "(a) Consensus")
        shades = mpl.colormaps["Greys"](consensus_matrix(resampled[:, order]))
        top = Columns(sheet, clusters, 0.05, 3.35).image(shades, height=3.3)
        left = 3.7
        caption = (
            f"(a) The share of {len(resampled)} resampled clusterings that put two samples "
            f"together. (b) {caption}"
        )
    sheet.heading(left, 0.08, "(b) Silhouette" if left else "Silhouette")
    axes = sheet.panel(left + 0.15, top, 3.15, 3.3, "Silhouette")
    for cluster in source.sizes:
        rows = np.flatnonzero(clusters == cluster)
        edges = np.append(rows, rows[-1] + 1)
        values, tint = widths[order[rows]], colour(cluster)
        axes.stairs(values, edges, orientation="horizontal", fill=True, color=tint, linewidth=0)
    axes.axvline(widths.mean(), linestyle="--", color=INK, linewidth=0.8)
    axes.set(ylim=(len(order), 0), xlim=(min(0, widths.min() - 0.02), 1))
    if left:
        sheet.scale("Greys", "0", "1", "Consensus")
    sheet.key(source.key)
    yield Plot("consensus", "Consensus and silhouette", caption + source.sampling, sheet)


def set_apart(source: Source) -> Blocks:
    """The samples that had no say in k."""
    table = source.table("set_apart")
    if source.anonymous:
        table = table.groupby("reason").size().reset_index(name="n")
    heads = {"sample": "Sample", "reason": "Reason", "n": "Samples"}
    caption = "They were given the nearest cluster, but had no say in the number of clusters."
    yield tabulate(source, table, heads, "Samples set apart", caption, file="set_apart")


def baseline(source: Source) -> Blocks:
    """What the same clustering finds in principal components alone."""
    text = source.entry("baseline")["text"]
    pairs = source.table("baseline_clusters").merge(source.samples, on="sample")
    counts, sheet = pd.crosstab(pairs["cluster_y"], pairs["cluster_x"]), Sheet()
    sheet.heading(0, 0.1, "From the subtypes to the clusters of principal components alone")
    starts = [(source.label(cluster), colour(cluster)) for cluster in counts.index]
    ends = other_colours([f"PCA cluster {cluster}" for cluster in counts])
    flow(sheet, counts.to_numpy(), starts, list(ends.items()), 6.0)
    yield Plot("baseline", "The linear baseline", f"{text} Both saw the same resamples.", sheet)


def curves(source: Source) -> Blocks:
    """A panel for each search and each fit that left a record."""
    found = [panel for name, panel in _PANELS.items() if len(source.rows(name)) > 1]
    if not found:
        raise NoData("training")
    sheet = Sheet()
    for (_, draw, _), axes in zip(found, sheet.panels([p[0] for p in found], 1.15), strict=True):
        draw(source, axes)
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
    caption = " ".join(dict.fromkeys(caption for _, _, caption in found if caption))
    yield Plot("training", "Search and loss curves", caption, sheet)


def _spread(axes: Axes, curves: pd.DataFrame) -> None:
    """Draw the median of the columns, each held at its last value once it has ended."""
    low, median, high = curves.ffill().quantile([0.1, 0.5, 0.9], axis=1).to_numpy()
    axes.fill_between(curves.index, low, high, color=PALE, linewidth=0)
    axes.plot(curves.index, median, color=INK, marker="o" if len(curves) == 1 else "")


def _pathway_search(source: Source, axes: Axes) -> None:
    losses = source.table("search").pivot(index="evaluation", columns="study", values="loss")
    _spread(axes, losses.where(losses < float("inf")).cummin())


def _pathway_fits(source: Source, axes: Axes) -> None:
    _spread(
        axes, source.table("loss_curves").pivot(index="epoch", columns="pathway", values="error")
    )


def _maui_search(source: Source, axes: Axes) -> None:
    table = source.table("maui_search")
    tints = [INK if chosen else PALE for chosen in table["chosen"]]
    axes.scatter(
        range(1, len(table) + 1), table["gain"], 20, tints, edgecolors=GREY, linewidths=0.5
    )


def _maui_fit(source: Source, axes: Axes) -> None:
    table = source.table("maui_training")
    loss = table["reconstruction"] + table["kl"]
    axes.plot(table["epoch"], loss, color=INK, marker="o" if len(table) == 1 else "")
    if len(held := source.rows("maui_validation")):
        loss = held["held_out_reconstruction"] + held["held_out_kl"]
        axes.plot(held["epoch"], loss, "--", color=GREY)


_BAND = "For PathME the line is the median over pathways and the band holds 80% of them; an error "
_BAND += "of 1 is that of predicting the mean."
_PANELS = {
    "search": (("PathME: search", "Evaluation", "Best held-out error"), _pathway_search, _BAND),
    "loss_curves": (("PathME: final fits", "Epoch", "Error"), _pathway_fits, _BAND),
    "maui_search": (
        ("maui: search", "Evaluation", "Held-out gain"),
        _maui_search,
        "maui's chosen sizes are the dark dot.",
    ),
    "maui_training": (
        ("maui: final fit", "Epoch", "Negative ELBO"),
        _maui_fit,
        "A dashed line is maui's loss on held-out patients, which chose the number of epochs.",
    ),
}
