"""What marks each subtype: gene sets, marker scores and features, and what Deep SHAP credits."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from raypipe.reporting.answer import beyond_chance, named_markers
from raypipe.reporting.blocks import (
    DESCRIPTIVE,
    LEVEL,
    Blocks,
    Lines,
    Plot,
    Table,
    Value,
    feature_names,
    number,
    own_genes_only,
    plain,
    public,
    subgroup_chip,
    tabulate,
)
from raypipe.reporting.figures import (
    DIVERGING,
    INK,
    LIMIT,
    LINE,
    WIDTH,
    Columns,
    Group,
    Rows,
    Sheet,
    diverging,
    label_room,
    other_colours,
    sheet_for,
)
from raypipe.reporting.source import NoData, Source, chosen_genes, clinical_tracks, colour
from raypipe.stats.scaling import standardise

_ACTIVITY_ROWS, _MARKER_ROWS, _SHAP_ROWS, _ENRICHED = 30, 36, 24, 3
_CONTRIBUTION = "Contribution to the subtype's margin"
_RANDOM = "A value in brackets is within the range of random sets of as many genes."


@public
def activity(source: Source) -> Blocks:
    """The gene sets that are highest and lowest in each subtype, assay by assay."""
    table = source.table("activity").dropna(subset="difference")
    table = table.iloc[np.lexsort((-table["difference"].abs(), ~beyond_chance(table)))]
    each = max(1, _ACTIVITY_ROWS // (len(source.sizes) * table["assay"].nunique()))
    best = table.groupby(["assay", "cluster"]).head(each)[["assay", "gene_set"]].drop_duplicates()
    sheet = _differences(source, table.merge(best))
    caption = (
        "The mean of a set's standardised features, as the difference between a subtype and all "
        f"others. Unlike a pathway score, it has a direction. {_RANDOM} {DESCRIPTIVE}"
    )
    yield Plot("activity", f"Gene sets that are high or low in each {source.noun}", caption, sheet)


@public
def signatures(source: Source) -> Blocks:
    """The study's own signatures in each subtype."""
    table = source.table("signature_activity")
    first = table["gene_set"].drop_duplicates().head(_ACTIVITY_ROWS)
    sheet = _differences(source, table[table["gene_set"].isin(first)])
    caption = "Each subtype against all others. signature_scores.tsv has every patient's scores."
    yield Plot("signatures", "The study's signatures", f"{caption} {_RANDOM}", sheet)


@public
def marker_scores(source: Source) -> Blocks:
    """Immune, stromal and proliferation scores in each subtype."""
    sheet = _differences(source, source.table("marker_score_activity"))
    caption = (
        "Means of short, model-compiled lists of canonical markers, which are no estimate of cell "
        f"fractions. marker_scores.tsv has every patient's. {_RANDOM}"
    )
    yield Plot("marker_scores", "Immune, stromal and proliferation scores", caption, sheet)


def _differences(source: Source, table: pd.DataFrame) -> Sheet:
    wide = table.pivot(index=["assay", "gene_set"], columns="cluster", values="difference")
    usual = table[~beyond_chance(table)]
    arbitrary = set(zip(usual["assay"], usual["gene_set"], usual["cluster"], strict=True))
    wide = wide.reindex(columns=list(source.sizes))
    known = wide.fillna(0).to_numpy()
    wide = wide.iloc[np.lexsort((-known.max(axis=1), known.argmax(axis=1), wide.index.codes[0]))]
    groups = [
        Group(f"Red: {source.direction(str(assay), True)}", [plain(name) for _, name in rows.index])
        for assay, rows in wide.groupby(level=0, sort=False)
    ]
    sheet = Sheet()
    sheet.reach(0.1)
    rows = Rows(sheet, groups, 3.6)
    step = min(0.9, (WIDTH - rows.left - 0.05) / wide.shape[1])
    for i, (cluster, values) in enumerate(wide.items()):
        x = rows.left + i * step
        sheet.write(x + step / 2, 0.08, str(cluster), "center", weight="bold")
        cells = [(x, y - LINE / 2, step - 0.02, LINE - 0.01) for y in rows.y]
        sheet.boxes([(x, 0.16, step - 0.02, 0.1), *cells], [colour(cluster), *diverging(values)])
        for y, (name, value) in zip(rows.y, values.items(), strict=True):
            if abs(value) >= 0.5 and step > 0.3:
                tint = "white" if abs(value) > 0.6 * LIMIT else INK
                text = f"{value:+.1f}".replace("-", "−")
                text = f"({text})" if (*name, cluster) in arbitrary else text
                sheet.write(x + step / 2, y - 0.005, text, "center", size=6, color=tint)
    sheet.key(source.key)
    sheet.scale(DIVERGING, f"−{LIMIT}", f"+{LIMIT}", "Standard deviations from the other subtypes")
    return sheet


@public
def marker_heatmap(source: Source) -> Blocks:
    """Each subtype's markers, or the chosen genes, in each assay and patient."""
    found, title = {}, "The chosen genes"
    for assay in source.summary.get("assays", {}):
        names, values = chosen_genes(source, assay)
        if len(names) and not (source.anonymous and source.traits(assay).alterations):
            found[assay] = feature_names(names), standardise(values)[source.shown].T
    if found:
        clusters, tracks = source.clusters[source.shown], clinical_tracks(source).iloc[source.shown]
    else:
        (found, clusters, tracks), title = _leading(source), f"Markers of each {source.noun}"
    sheet = sheet_for(source)
    labels = [*tracks.columns, *(name for names, _ in found.values() for name in names)]
    columns = Columns(sheet, clusters, label_room(labels, sheet.width / 3), sheet.width - 0.05)
    columns.tracks(tracks)
    for assay, (labels, z) in found.items():
        columns.subheading(f"Red: {source.direction(assay, True)}")
        columns.image(diverging(z), labels)
    sheet.key(source.key)
    sheet.scale(DIVERGING, f"−{LIMIT}", f"{LIMIT}", "SD from the mean")
    columns.keys()
    whole = "" if len(clusters) == len(source.clusters) else " of an even sample"
    caption = f"A column for each patient{whole}; grey is not measured. {DESCRIPTIVE}"
    yield Plot("markers", title, caption, sheet)


def _leading(
    source: Source,
) -> tuple[dict[str, tuple[list[str], np.ndarray]], np.ndarray, pd.DataFrame]:
    """Return each assay's markers with their z-scores, and the patients' clusters and tracks."""
    table = source.table("marker_heatmap")
    assays = source.telling(table["assay"].unique())
    # The oncoprint and the genome show alterations better, and an anonymous page shows neither.
    assays = [a for a in assays if not source.traits(a).alterations] or assays[
        : 1 - source.anonymous
    ]
    if (table := table[table["assay"].isin(assays)]).empty:
        raise NoData("markers")
    markers = table.drop_duplicates(["assay", "feature"])
    each = max(1, _MARKER_ROWS // len(markers.drop_duplicates(["assay", "marker_of"])))
    markers = markers.groupby(["assay", "marker_of"]).head(each)
    values = table.pivot(index=["assay", "feature"], columns="patient", values="z")
    patients = table.drop_duplicates("patient").sort_values("patient")
    found = {
        assay: (feature_names(rows), values.loc[assay].loc[rows["feature"]].to_numpy())
        for assay in assays
        for rows in [markers[markers["assay"] == assay]]
    }
    tracks = pd.DataFrame()
    if "sample" in patients:
        positions = pd.Index(source.samples["sample"]).get_indexer(patients["sample"])
        tracks = clinical_tracks(source).iloc[positions]
    return found, patients["cluster"].to_numpy(int), tracks


@public
def marker_table(source: Source) -> Blocks:
    """The strongest markers, with their fold changes."""
    table = source.table("markers")
    if source.anonymous:  # A difference in mutations or calls is one of shares, and so of counts.
        table = table[~table["assay"].map(lambda assay: source.traits(assay).alterations)]
        if table.empty:
            return
    table = table.iloc[np.lexsort((-table["t"].abs(), table["assay"], table["cluster"]))]
    best = table.groupby(["cluster", "assay"]).head(max(2, 6 // table["assay"].nunique()))
    heads = {"cluster": "Subtype", "assay": "Assay", "feature": "Feature", "direction": "Direction"}
    heads |= {"difference": "Difference", "log2_fold_change": "log₂ fold change", "t": "t"}
    best = best.assign(feature=feature_names(best))
    title = "The strongest markers"
    caption = DESCRIPTIVE + " differential.tsv has every feature." * source.has("differential")
    yield tabulate(source, best, heads, title, caption, file="markers", most=60, folded=True)


@public
def gsea(source: Source) -> Blocks:
    """The gene sets at the ends of each subtype's ranking of all genes."""
    table = source.table("gsea").dropna(subset="nes")
    table = table[table["q_value"] < LEVEL]
    if table.empty:
        return
    table = table.iloc[np.lexsort((-table["nes"].abs(), table["cluster"]))]
    best = table.groupby(["cluster", table["nes"] > 0]).head(_ENRICHED)
    best = best.sort_values(["cluster", "nes"], ascending=[True, False])
    edges = best["leading_edge"].str.split(",").str[:5].map(lambda genes: ", ".join(genes))
    best = best.assign(gene_set=best["gene_set"].map(plain), leading_edge=edges)
    heads = {"cluster": "Subtype", "gene_set": "Gene set", "n_genes": "Genes", "nes": "NES"}
    heads |= {"leading_edge": "Leading genes"}
    caption = (
        f"Genes are ranked by their moderated t in {best['assay'].iloc[0]}, against all other "
        "patients. NES is the normalised enrichment score: above 0 the set's genes are high. "
        "The answer names a set only if its mean also differs more than those of random sets. "
    )
    if best["descriptive"].any():
        caption += DESCRIPTIVE
    else:
        heads["q_value"] = "q"
    yield tabulate(source, best, heads, "Gene set enrichment", caption, file="gsea", most=60)


@public
def splits(source: Source) -> Blocks:
    """The markers of each subgroup against its siblings."""
    table, sizes = source.table("split_markers"), source.table("subgroups").set_index("subgroup")
    rows: list[list[Value]] = [
        [
            subgroup_chip(source, name),
            f"{sizes.loc[name, 'n']:,}",
            number(sizes.loc[name, "stability"]),
            Lines(named_markers(source, own, "statistic")),
        ]
        for name, own in table.groupby("subgroup")
        if name in sizes.index
    ]
    caption = (
        "Each subgroup is compared with the other parts of the same split. Stability runs from 0 "
        f"to 1, and says how much of it comes back under resampling. {DESCRIPTIVE} In full: "
        "split_markers.tsv."
    )
    heads = ["Subgroup", "Samples", "Stability", "Markers"]
    if rows:
        yield Table("What marks each subgroup?", heads, rows, caption, [1, 2])


@public
def enrichment(source: Source) -> Blocks:
    """The gene sets that hold most of each subtype's markers."""
    table = source.table("enrichment").sort_values(["cluster", "p_value"], kind="stable")
    if (table := own_genes_only(source, table)).empty:
        return
    best = table.groupby("cluster").head(3)
    found = [f"{n} ({number(e)})" for n, e in zip(best["overlap"], best["expected"], strict=True)]
    best = best.assign(gene_set=best["gene_set"].map(plain), overlap=found)
    heads = {"cluster": "Subtype", "assay": "Assay", "direction": "Markers", "gene_set": "Gene set"}
    heads |= {"overlap": "Genes (expected)"}
    title = "Gene sets among the markers"
    caption = f"The background is the measured genes. {DESCRIPTIVE}"
    yield tabulate(source, best, heads, title, caption, file="enrichment", most=36, folded=True)


def _leading_scores(source: Source) -> pd.DataFrame:
    """Return each subtype's pathways in order, or its factors if there are none."""
    table = source.table("subtype_scores", assay="all")
    pathways = table[table["kind"] == "pathway"]
    return (pathways if len(pathways) else table).sort_values(["cluster", "rank"], kind="stable")


def _ranked(
    source: Source, table: pd.DataFrame, names: Callable[[pd.DataFrame], Sequence[str]]
) -> tuple[Rows, pd.DataFrame]:
    """Return a figure with a bar for each subtype's leading rows, and those rows."""
    best = table.groupby("cluster").head(min(8, max(3, _SHAP_ROWS // len(source.sizes))))
    groups = [Group(source.label(c), names(rows), colour(c)) for c, rows in best.groupby("cluster")]
    rows = Rows(Sheet(), groups)
    axes = rows.panel(rows.left + 0.1, WIDTH - rows.left - 2.0, _CONTRIBUTION)
    rows.bars(axes, best["contribution"], [colour(cluster) for cluster in best["cluster"]])
    return rows, best


def _signed(values: pd.Series) -> list[str]:
    return ["+" * (value > 0) + number(value + 0.0) for value in values.round(2)]


@public
def shap_scores(source: Source) -> Blocks:
    """The pathways or factors that speak for each subtype."""
    table = _leading_scores(source)
    rows, best = _ranked(source, table, lambda rows: [plain(name) for name in rows["score"]])
    rows.column(WIDTH - 0.9, "Separation, SD", [number(v) for v in best["separation"]], "right")
    caption = (
        "A patient's margin is the likeness (cosine) to their own subtype less that to the "
        "closest other. Separation is the score's distance from the other subtypes"
    )
    if best["activity"].notna().any():
        rows.column(WIDTH - 0.05, "Activity, SD", _signed(best["activity"]), "right")
        caption += ", and activity says which way the pathway's genes go"
    title = f"The {table['kind'].iloc[0]}s that speak for each subtype"
    yield Plot("shap_scores", title, f"{caption}.", rows.sheet)


@public
def shap_features(source: Source) -> Blocks:
    """The features that speak for each subtype."""
    table = source.table("subtype_features").sort_values(["cluster", "rank"], kind="stable")
    rows, best = _ranked(source, table, feature_names)
    rows.column(WIDTH - 1.7, "Assay", [str(name)[:16] for name in best["assay"]])
    rows.column(WIDTH - 0.05, "Level, SD", _signed(best["z"]), "right")
    caption = "Mean Deep SHAP values of the margin. The level is against the cohort's mean. "
    caption += "A feature can speak for a subtype by being unlike its rival. "
    caption += source.summary.get("explanation", {}).get("text", "")
    yield Plot("shap_features", "The features that speak for each subtype", caption, rows.sheet)


@public
def shap_assays(source: Source) -> Blocks:
    """How much each assay contributes to each subtype."""
    table = source.table("subtype_assays")
    shares = table.pivot(index="cluster", columns="assay", values="share").fillna(0).clip(lower=0)
    if shares.shape[1] > 1:
        rows = Rows(Sheet(), [Group("", [source.label(cluster) for cluster in shares.index])])
        shares = shares.div(shares.sum(axis=1), axis=0)
        rows.shares(rows.left + 0.1, WIDTH - rows.left - 0.3, "Share of the attribution", shares)
        caption = "Deep SHAP values of the subtype's margin, summed over each assay's features."
        yield Plot("shap_assays", "The assays behind each subtype", caption, rows.sheet)


@public
def shap_within_scores(source: Source) -> Blocks:
    """The features that drive each subtype's leading score, as in PathME's figure 3."""
    table = source.table("subtype_shap").sort_values("rank", kind="stable")
    first = _leading_scores(source).groupby("cluster").head(1)[["cluster", "score"]]
    each = min(6, max(3, _SHAP_ROWS // len(source.sizes)))
    best = first.merge(table).groupby("cluster").head(each).sort_values("cluster", kind="stable")
    groups = [
        Group(f"{source.label(c)} — {plain(rows['score'].iloc[0])}", feature_names(rows), colour(c))
        for c, rows in best.groupby("cluster")
    ]
    rows, tints = Rows(Sheet(), groups), other_colours(sorted(set(table["assay"])))
    axes = rows.panel(rows.left + 0.1, WIDTH - rows.left - 0.5, "Mean absolute SHAP value")
    rows.bars(axes, best["mean_abs_shap"], [tints[assay] for assay in best["assay"]])
    rows.sheet.key(tints.items(), "Assay")
    caption = "Deep SHAP values of the score, over the subtype's patients. score_shap.tsv has the "
    caption += "leading features of every score."
    yield Plot("shap_within_scores", "Inside each subtype's leading score", caption, rows.sheet)


@public
def shap_by_assay(source: Source) -> Blocks:
    """Each subtype's leading pathways by each assay alone."""
    table = source.table("subtype_scores", kind="pathway")
    table = table[(table["assay"] != "all") & (table["rank"] <= 3)]
    if table["assay"].nunique() > 1:
        named = table.assign(score=table["score"].map(plain))
        listed = named.groupby(["cluster", "assay"])["score"].agg("; ".join).reset_index()
        heads = {"cluster": "Subtype", "assay": "Assay", "score": "Leading pathways"}
        title = "The leading pathways by each assay alone"
        yield tabulate(source, listed, heads, title, file="subtype_scores", most=60, folded=True)
