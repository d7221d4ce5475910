"""Are there subtypes, how many, and how firmly does each sample belong to one?"""

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.ticker import MaxNLocator

from raypipe.clustering.consensus import agreement, consensus_matrix
from raypipe.clustering.verdict import STABLE
from raypipe.reporting.blocks import (
    Blocks,
    Part,
    Plot,
    Table,
    number,
    p_is,
    p_value,
    public,
    tabulate,
)
from raypipe.reporting.figures import (
    GREY,
    INK,
    LINE,
    PALE,
    WIDTH,
    Columns,
    Group,
    Rows,
    Sheet,
    flow,
    other_colours,
)
from raypipe.reporting.source import NoData, Source, colour, spread
from raypipe.stats.matching import overlaps

_CHOSEN = "#b2182b"
_MEASURES = {
    "gap": ("Gaps between the groups", "Gap"),
    "tightness": ("Tightness against one cloud", "Tightness"),
    "stability": ("Stability under resampling", "Jaccard index"),
    "silhouette": ("Silhouette", "Mean silhouette"),
    "cophenetic": ("Agreement of restarts", "Cophenetic correlation"),
}


@public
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
                limits = table["null_tightness_low"], table["null_tightness_high"]
                axes.fill_between(ks, *limits, color=PALE, linewidth=0)
                key.append(("Null: one cloud with the same covariance", PALE))
                found = source.summary["evidence"]
                p = p_is(found.get("gaussian_p_value", found["p_value"]))
                caption += (
                    f"Tightness above the band is more than one cloud has (over all k, {p}). "
                )
            if name == "gap" and "gap_needed" in table:
                axes.plot(ks, table["gap_needed"], "--", color=GREY)
                caption += "A gap above its dashed line is deeper than a search finds by chance; "
                caption += "distinct groups also need one between every two of them. "
            if name == "stability":
                axes.axhline(STABLE, linestyle="--", color=GREY)
                caption += "Stability is the least stable cluster's Jaccard index. "
            axes.plot(ks, table[name], "o-", color=INK)
            axes.plot(chosen["k"], chosen[name], "o", color=_CHOSEN, markersize=6)
            axes.set_xticks(ks[:: -(-len(ks) // 10)])
        sheet.key(key)
        caption += f"Chosen: k = {source.summary['k']} ({source.summary['k_rule']})."
        yield Plot("choice_of_k", "The evidence for each number of clusters", caption, sheet)
    heads = {"k": "k", "verdict": "Verdict", "p_value": "p", "smallest_cluster": "Smallest cluster"}
    heads |= {name: _MEASURES[name][1] for name in measures}
    heads |= {
        "gap_needed": "Gap needed",
        "supported": "Supported",
        "chosen": "Chosen",
    }
    yield tabulate(
        source, table, heads, "The evidence in numbers", file="candidates", folded=len(table) > 1
    )


@public
def consensus(source: Source) -> Blocks:
    """The consensus of resampled clusterings, beside each sample's silhouette."""
    widths = source.table("silhouettes")["silhouette"].to_numpy(float)
    resampled = source.part("clustering", "resampled")
    if source.small_groups:
        raise NoData("The marks of a small group could be counted.")
    known = np.flatnonzero((resampled >= 0).all(axis=0))  # The others were only placed.
    order = known[spread(source.clusters[known], -widths[known])]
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
    for cluster in np.unique(clusters):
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


def levels(source: Source) -> Blocks:
    """How the patients flow from each k to the next."""
    table = source.table("levels").drop(columns="sample")
    if table.shape[1] < 2:
        return
    sheet, (n, height, gap) = Sheet(), (len(table), 3.0, 0.05)
    step, bar = (WIDTH - 0.1) / (table.shape[1] - 0.7), 0.16
    own = np.unique(source.clusters, return_inverse=True)
    before, place, starts = None, own[1].astype(float), np.empty(0)
    for i, (name, column) in enumerate(table.items()):
        # A cluster stands where its patients stood in the column before, which keeps bands short.
        labels = pd.Series(place).groupby(column.to_numpy()).mean().rank(method="first")
        numbers, labels = labels.sort_values().index, column.map(labels).to_numpy(int) - 1
        x, sizes = 0.05 + i * step, np.bincount(labels) * (height - gap * 16) / n
        tops = 0.25 + sizes.cumsum() - sizes + np.linspace(0, gap * 16, len(sizes))
        tints = [colour(own[0][row.argmax()]) for row in overlaps(labels, own[1])]
        chosen = name == f"k{len(own[0])}"
        sheet.write(
            x + bar / 2, 0.1, str(name)[1:], "center", weight="bold" if chosen else "normal"
        )
        sheet.boxes([(x, top, bar, size) for top, size in zip(tops, sizes, strict=True)], tints)
        for cluster, top, size in zip(numbers, tops, sizes, strict=True):
            if size > LINE:
                sheet.write(x + bar / 2, top + size / 2, str(cluster), "center", color="white")
        if before is not None:
            moved = overlaps(before, labels) * sizes.sum() / n
            sheet.bands(x - step + bar, x, starts, tops, moved, tints)
        before, place, starts = labels, tops[labels], tops
    sheet.key(source.key)
    caption = (
        "Each column is the partition for the k above it, with the reported one in bold. A cluster "
        f"has the colour of the {source.noun} that most of its samples are in. A group that passes "
        "whole from column to column is a firm one. In full: levels.tsv."
    )
    yield Plot("levels", "From each number of clusters to the next", caption, sheet)


def tree(source: Source) -> Blocks:
    """Every subgroup as a bar within its parent's, with the verdict on dividing it."""
    nodes = source.table("subgroups")
    names, sizes = nodes["subgroup"], nodes["n"].to_numpy()
    divided = names.isin(names.str.rpartition(".")[0]).to_numpy()
    if not divided.any():
        return
    sheet, leaves = Sheet(), sizes * ~divided
    rows = Rows(sheet, [Group("", names.tolist())])
    axes = rows.panel(rows.left, 3.3 - rows.left, "Samples", None)
    tints = [colour(name.partition(".")[0]) for name in names]
    rows.bars(axes, sizes, tints, leaves.cumsum() - leaves)
    rows.column(3.75, "n", [f"{n:,}" for n in sizes], "right")
    rows.column(4.4, "Stability", [number(value) for value in nodes["stability"]], "right")
    rows.column(4.6, "Divided", ["yes" if yes else "no" for yes in divided])
    rows.column(5.2, "Its split", [number(verdict) for verdict in nodes["verdict"]])
    rows.column(WIDTH - 0.1, "p", [p_value(p) for p in nodes["p_value"]], "right")
    sheet.key(source.key)
    caption = (
        "Each group was examined again on its own most variable features, and divided while the "
        "parts were stable. Only a distinct split has gaps; the others are exploratory. Stability "
        "is the group's Jaccard index under resampling. In full: subgroups.tsv."
    )
    yield Plot("subgroups", "The tree of subgroups", caption, sheet)


def members(source: Source) -> Blocks:
    """Who agrees with whom."""
    table = source.table("member_clusters").drop(columns="sample")
    if table.shape[1] < 2:
        return
    table.insert(0, "reported", source.clusters)
    sheet, shown = Sheet(), source.shown
    tints = [
        to_rgba_array([colour(cluster) for cluster in table[name].iloc[shown]]) for name in table
    ]
    Columns(sheet, source.clusters[shown], 0.9, WIDTH - 0.05).image(
        np.array(tints[1:]), list(table)[1:]
    )
    sheet.key(source.key)
    caption = (
        "Each member's own answer for the same k, with a column for each sample and the surest on "
        "the left. A colour that is not in the key is a cluster that is not among those reported."
    )
    if source.summary["evidence"]["from_gap_search"]:
        caption += " The test for gaps found the reported clusters, and no member need agree."
    yield Plot("members", "The members of the consensus", caption + source.sampling, sheet)
    weights = {name: one["weight"] for name, one in source.summary["members"].items()}
    rows = [
        [str(name), number(weights.get(name))]
        + [number(agreement(own.to_numpy(), table[other].to_numpy())) for other in table]
        for name, own in table.items()
    ]
    caption = (
        "Adjusted Rand index: 0 is chance and 1 the same grouping. A member weighs less if its "
        "own resamples disagree. In full: member_clusters.tsv."
    )
    heads = ["Member", "Weight", *table]
    yield Table("Who agrees with whom", heads, rows, caption, range(1, len(heads)))


def set_apart(source: Source) -> Blocks:
    """The samples that had no say in the clusters, or could not be placed."""
    table = (
        source.samples.dropna(subset="reason")
        if "reason" in source.samples
        else source.rows("set_apart")
    )
    if len(table):
        heads = {"sample": "Sample", "reason": "Reason", "confidence": "Confidence"}
        caption = "Each was given the nearest cluster, but had no say in the clusters."
        yield tabulate(source, table, heads, "Samples set apart", caption)


def _beside(source: Source, table: pd.DataFrame, heading: str, name: str) -> Sheet:
    """Draw how the reported clusters flow into those of `table`."""
    pairs = table.merge(source.samples, on="sample")
    counts, sheet = pd.crosstab(pairs["cluster_y"], pairs["cluster_x"]), Sheet()
    sheet.heading(0, 0.1, heading)
    starts = [(source.label(cluster), colour(cluster)) for cluster in counts.index]
    ends = other_colours([f"{name} {cluster}" for cluster in counts])
    flow(sheet, counts.to_numpy(), starts, list(ends.items()), 6.0)
    return sheet


def adjusted(source: Source) -> Blocks:
    """The clusters that remain without the technical column that the reported ones follow."""
    table, variable = source.table("adjusted_clusters"), source.summary["confounded_by"][0]
    sheet = _beside(source, table, f"From the groups to those without {variable}", "Cluster")
    caption = (
        f"Every value of {variable} was given the same mean, and PCA and the graph clustered "
        "again. That also removes any biology that coincides with it. To analyse these groups, "
        "give adjusted_clusters.tsv as `clusters`, or name the column as `batch`."
    )
    yield Plot("adjusted", f"The partition without {variable}", caption, sheet)


def baseline(source: Source) -> Blocks:
    """What the same clustering finds in principal components alone."""
    text, table = source.entry("baseline")["text"], source.table("baseline_clusters")
    heading = "From the subtypes to the clusters of principal components alone"
    sheet = _beside(source, table, heading, "PCA cluster")
    yield Plot("baseline", "The linear baseline", f"{text} Both saw the same resamples.", sheet)


@public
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

EVIDENCE: list[Part] = [adjusted, choice_of_k, levels, tree, members, consensus, set_apart]
