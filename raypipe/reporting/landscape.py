"""The cohort at a glance: heatmaps of its scores, and maps of its samples."""

import warnings
from importlib.util import find_spec

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes

from raypipe.clustering.partition import Clustering
from raypipe.reporting.blocks import Blocks, Plot, plain, public
from raypipe.reporting.figures import (
    DIVERGING,
    GREY,
    LIMIT,
    LINE,
    WIDTH,
    Columns,
    Group,
    Rows,
    Sheet,
    diverging,
    label_room,
    sheet_for,
    shortened,
)
from raypipe.reporting.source import NoData, Source, clinical_tracks, colour
from raypipe.reporting.t_sne import t_sne
from raypipe.stats.pca import principal_components
from raypipe.stats.scaling import directions, fit_scaler, standardise
from raypipe.stats.seeds import generator

_HEATMAP_ROWS, MAP_DIMENSIONS, MIN_MAPPED = 32, 30, 6
_FACTORS, _COLUMNS, _MAP_FEATURES, _EXPLAINING = 24, 400, 2000, 8


@public
def heatmap(source: Source) -> Blocks:
    """The scores that best tell each cluster from the rest, under the clinical annotation."""
    scores = source.table("scores").iloc[:, 1:]
    z = standardise(scores.to_numpy(float))
    rows = _telling(z, source.clusters)
    labels, sheet = [plain(name) for name in scores.columns[rows]], sheet_for(source)
    tracks = clinical_tracks(source)
    left = label_room([*labels, *tracks.columns], 0.42 * sheet.width)
    columns = Columns(sheet, source.clusters[source.shown], left, sheet.width - 0.05)
    columns.tracks(tracks.iloc[source.shown])
    columns.image(diverging(z[np.ix_(source.shown, rows)].T), labels)
    sheet.key(source.key)
    sheet.scale(DIVERGING, f"−{LIMIT}", f"{LIMIT}", "Standard deviations from the mean")
    columns.keys()
    what = "pathway scores" if source.has("pathways") else "scores"
    caption = (
        f"Of {scores.shape[1]:,} {what}, the {len(rows)} that best tell each {source.noun} from "
        f"the rest, with a column for each sample and the most stable first.{source.sampling}"
    )
    if source.command != "cluster":
        caption += " A score's sign is arbitrary: red does not mean active."
    yield Plot("heatmap", f"The {what} of each {source.noun}", caption, sheet)


def _telling(z: np.ndarray, clusters: np.ndarray) -> np.ndarray:
    """Let the clusters take turns to pick a column, and order the columns by cluster and sign."""
    members = clusters == np.unique(clusters)[:, None]
    means = members @ z / members.sum(axis=1, keepdims=True)
    picks = np.argsort(-np.abs(means), axis=1, kind="stable").T.ravel()
    turns = np.sort(np.unique(picks, return_index=True)[1])[:_HEATMAP_ROWS]
    columns, owners = picks[turns], turns % len(members)
    return columns[np.lexsort((-means[owners, columns], owners))]


@public
def maps(source: Source) -> Blocks:
    """The space that was clustered, in two dimensions."""
    assigner = Clustering.from_parts(source.artifact("clustering")).assigner
    points = assigner.coordinates(source.part("embedding", "profiles")[source.shown])
    sheet, clusters = Sheet(), source.clusters[source.shown]
    for axes, xy in map_panels(sheet, points, source.summary.get("seed", 0)):
        dots(axes, xy, clusters)
    sheet.key(source.key)
    caption = (
        "Each dot is a sample. Maps of neighbours such as t-SNE can open gaps that the data do not "
        f"have; the principal components cannot, but show two directions only.{source.sampling}"
    )
    yield Plot("map", "The samples in two dimensions", caption, sheet)


def dots(axes: Axes, xy: np.ndarray, clusters: np.ndarray) -> None:
    """Draw samples in the colours of their clusters, none of which lies on top of the others."""
    mixed = generator(0, "map").permutation(len(xy))
    tints = [colour(cluster) for cluster in clusters[mixed]]
    axes.scatter(xy[mixed, 0], xy[mixed, 1], s=dot_size(len(xy)), c=tints, linewidths=0)


def unscaled_panels(sheet: Sheet, labels: list[tuple[str, str, str]]) -> list[Axes]:
    """Return panels for maps, whose axes have names but no units."""
    panels = sheet.panels(labels, 2.5 if len(labels) == 2 else 1.7)
    for axes in panels:
        axes.set(xticks=[], yticks=[])
        axes.xaxis.set_label_coords(0.5, -0.03)
        axes.yaxis.set_label_coords(-0.03, 0.5)
    return panels


def dot_size(n_points: int) -> float:
    """Return the area of a dot, smaller where there are many."""
    return float(np.clip(2500 / n_points, 4, 16))


def map_panels(sheet: Sheet, points: np.ndarray, seed: int) -> list[tuple[Axes, np.ndarray]]:
    """Return a panel and the points' places in it for t-SNE, UMAP if installed, and PCA."""
    if len(points) < MIN_MAPPED or points.shape[1] < 2:
        raise NoData("map")
    unit, seed, found = directions(points), seed % 2**32, {}
    with warnings.catch_warnings(action="ignore"):
        centred = unit - unit.mean(axis=0)
        components = centred @ principal_components(centred, MAP_DIMENSIONS).axes
        if components.shape[1] < 2:
            raise NoData("map")
        found["t-SNE"] = t_sne(components)
        if find_spec("umap"):
            from umap import UMAP

            neighbours = min(15, len(points) - 1)
            umap = UMAP(neighbours, init="random", random_state=seed)
            found["UMAP"] = umap.fit_transform(components)
    labels = [(name, f"{name} 1", f"{name} 2") for name in found]
    shares = np.square(components).sum(axis=0) / np.square(centred).sum()
    labels.append(("Principal components", f"PC 1 ({shares[0]:.0%})", f"PC 2 ({shares[1]:.0%})"))
    panels = unscaled_panels(sheet, labels)
    return list(zip(panels, [*found.values(), components[:, :2]], strict=True))


@public
def correlations(source: Source) -> Blocks:
    """The features that follow each factor, assay by assay, after figure 3A of the maui paper."""
    table = source.table("score_features")
    table = table[~table["score"].isin(source.rows("pathways").get("pathway", []))]
    if table.empty:
        raise NoData("factors")
    table = table.sort_values("rho", key=np.abs, ascending=False, kind="stable")
    strength = table["rho"].pow(2).groupby(table["score"]).sum()
    factors, sheet = strength.nlargest(_FACTORS).index, Sheet()
    rows, assays = Rows(sheet, [Group("", list(factors))]), table.groupby("assay")
    width = (WIDTH - rows.left) / len(assays)
    for i, (assay, listed) in enumerate(assays):
        listed = listed[listed["score"].isin(factors)]
        strongest = listed.drop_duplicates("feature").head(_COLUMNS // len(assays))
        order = np.argsort(factors.get_indexer(strongest["score"]), kind="stable")
        rho = listed.pivot(index="score", columns="feature", values="rho")
        rho = rho.reindex(index=factors, columns=strongest["feature"].iloc[order]).fillna(0)
        left = rows.left + i * width
        sheet.write(left, rows.top - 0.08, shortened(str(assay), width - 0.1), color=GREY)
        if rho.size:
            box = left, rows.top, width - 0.08, LINE * len(factors)
            sheet.picture(diverging(rho * LIMIT), box)
    sheet.scale(DIVERGING, "−1", "+1", "Spearman's ρ")
    caption = (
        "A column for each of the features that follow a factor most closely; a cell is blank "
        "unless score_features.tsv lists it. A factor's sign is arbitrary."
    )
    yield Plot("factor_features", "The features that follow each factor", caption, sheet)


@public
def variance(source: Source) -> Blocks:
    """The share of each assay's variance that the clusters and the leading scores explain."""
    table = source.table("variance_explained")
    shares = table.pivot(index="score", columns="assay", values="r_squared")
    n_scores, totals = len(shares), shares.sum(axis=1).sort_values(ascending=False, kind="stable")
    pathway = totals.index.isin(source.rows("pathways").get("pathway", []))
    leading = totals.index[~pathway][:_EXPLAINING].append(totals.index[pathway][: _EXPLAINING // 2])
    shares = shares.loc[leading].rename(index=plain)
    if len(total := source.rows("variance_explained_total")):
        own = total.set_index("assay")["r_squared"].rename(f"The {source.noun}s")
        shares = pd.concat([own.to_frame().T, shares])
    sheet = Sheet()
    rows = Rows(sheet, [Group("", list(shares.index))])
    step = min(1.0, (WIDTH - rows.left - 0.05) / shares.shape[1])
    for i, (assay, values) in enumerate(shares.fillna(0).items()):
        x, shade = rows.left + i * step, values.to_numpy() / max(shares.max().max(), 1e-9)
        sheet.write(x + step / 2, rows.top - 0.08, shortened(str(assay), step - 0.05), "center")
        cells = [(x, y - LINE / 2, step - 0.02, LINE - 0.01) for y in rows.y]
        sheet.boxes(cells, colormaps["Blues"](0.55 * shade))
        for y, value in zip(rows.y, values, strict=True):
            sheet.write(x + step / 2, y - 0.005, f"{value:.0%}", "center", size=6)
    caption = (
        f"The {len(leading)} of {n_scores:,} factors and pathways that explain most, each alone. "
        "They overlap, so the shares do not add up. In full: variance_explained.tsv."
    )
    yield Plot("variance", "The variance explained in each assay", caption, sheet)


@public
def assay_maps(source: Source) -> Blocks:
    """A t-SNE of each assay's features, after figure 2 of the PathME paper."""
    if not source.has("each_assay"):
        raise NoData("each_assay")
    found = {}
    for name, assay in source.cohort.assays.items():
        rows = source.shown[assay.measured[source.shown]]
        scaler = fit_scaler(assay.values[rows], assay.discovery, _MAP_FEATURES)
        if len(rows) >= MIN_MAPPED and len(scaler.columns) > 1:
            z = np.nan_to_num(scaler.standardise(assay.values[rows]))
            components = z @ principal_components(z, MAP_DIMENSIONS).axes
            if components.shape[1] > 1:
                found[name] = t_sne(components), source.clusters[rows]
    if not found:
        raise NoData("maps")
    sheet = Sheet()
    panels = unscaled_panels(sheet, [(name, "t-SNE 1", "t-SNE 2") for name in found])
    for axes, (xy, clusters) in zip(panels, found.values(), strict=True):
        dots(axes, xy, clusters)
    sheet.key(source.key)
    caption = (
        "Each assay's most variable features, as measured, coloured by the joint subtypes. "
        f"t-SNE can open gaps that the data do not have.{source.sampling}"
    )
    yield Plot("assay_maps", "The samples in each assay", caption, sheet)
