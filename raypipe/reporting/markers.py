"""What marks each subtype: gene-set activity, marker features and mutations."""

import numpy as np
import pandas as pd
from matplotlib.colors import to_rgba_array

from raypipe.reporting.blocks import (
    Blocks,
    Plot,
    feature_names,
    number,
    p_is,
    plain,
    public,
    tabulate,
)
from raypipe.reporting.figures import (
    DIVERGING,
    GREY,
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
)
from raypipe.reporting.source import Source, colour, spread

_ACTIVITY_ROWS, _MARKER_ROWS = 30, 40
_RANDOM = "A value in brackets is within the range of random sets of as many genes."
_DESCRIPTIVE = "These data formed the subtypes, so the differences describe them and test nothing."


@public
def activity(source: Source) -> Blocks:
    """The gene sets that are highest and lowest in each subtype, assay by assay."""
    table = source.table("activity").dropna(subset="difference")
    table = table.iloc[np.argsort(-table["difference"].abs().to_numpy(), kind="stable")]
    each = max(1, _ACTIVITY_ROWS // (len(source.sizes) * table["assay"].nunique()))
    best = table.groupby(["assay", "cluster"]).head(each)[["assay", "gene_set"]].drop_duplicates()
    sheet = _differences(source, table.merge(best))
    caption = (
        "The mean of a set's standardised features, as the difference between a subtype and all "
        f"others. Unlike a pathway score, it has a direction. {_RANDOM} {_DESCRIPTIVE}"
    )
    yield Plot("activity", "Gene sets that are high or low in each subtype", caption, sheet)


@public
def signatures(source: Source) -> Blocks:
    """The study's own signatures in each subtype."""
    table = source.table("signature_activity")
    first = table["gene_set"].drop_duplicates().head(_ACTIVITY_ROWS)
    sheet = _differences(source, table[table["gene_set"].isin(first)])
    caption = "Each subtype against all others. signature_scores.tsv has every patient's scores."
    yield Plot("signatures", "The study's signatures", f"{caption} {_RANDOM}", sheet)


def _differences(source: Source, table: pd.DataFrame) -> Sheet:
    wide = table.pivot(index=["assay", "gene_set"], columns="cluster", values="difference")
    usual = table[table["difference"].between(table["random_low"], table["random_high"])]
    arbitrary = set(zip(usual["assay"], usual["gene_set"], usual["cluster"], strict=True))
    wide = wide.reindex(columns=list(source.sizes))
    known = wide.fillna(0).to_numpy()
    wide = wide.iloc[np.lexsort((-known.max(axis=1), known.argmax(axis=1), wide.index.codes[0]))]
    groups = [
        Group(str(assay), [plain(name) for _, name in rows.index])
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
                sheet.write(x + step / 2, y - 0.005, text, "center", size=6, color=tint, zorder=3)
    sheet.key(source.key)
    sheet.scale(DIVERGING, f"−{LIMIT}", f"+{LIMIT}", "Standard deviations from the other subtypes")
    return sheet


@public
def marker_heatmap(source: Source) -> Blocks:
    """Each subtype's markers in each assay, patient by patient."""
    table = source.table("marker_heatmap")
    if not (mutated := table["assay"].isin(source.summary.get("mutations", {}))).all():
        table = table[~mutated]  # The oncoprint shows them better.
    markers = table.drop_duplicates(["assay", "feature"])
    each = max(1, _MARKER_ROWS // len(markers.drop_duplicates(["assay", "marker_of"])))
    markers = markers.groupby(["assay", "marker_of"]).head(each)
    values = table.pivot_table("z", ["assay", "feature"], "patient", dropna=True)
    clusters = table.groupby("patient")["cluster"].first()
    sheet = Sheet()
    left = label_room(feature_names(markers), 2.4)
    columns = Columns(sheet, clusters.to_numpy(int), left, WIDTH - 0.05)
    for assay, rows in markers.groupby("assay", sort=False):
        columns.subheading(str(assay))
        z = values.loc[assay].reindex(index=rows["feature"], columns=clusters.index)
        columns.image(diverging(z), feature_names(rows))
    sheet.key(source.key)
    sheet.scale(DIVERGING, f"−{LIMIT}", f"{LIMIT}", "Standard deviations from the mean")
    caption = f"A column for each of {len(clusters):,} patients; grey is not measured. "
    yield Plot("markers", "Markers of each subtype", caption + _DESCRIPTIVE, sheet)


@public
def marker_table(source: Source) -> Blocks:
    """The strongest markers, with their fold changes."""
    table = source.table("markers")
    table = table.iloc[np.lexsort((-table["t"].abs(), table["cluster"]))]
    best = table.groupby("cluster").head(5)
    heads = {"cluster": "Subtype", "assay": "Assay", "feature": "Feature", "direction": "Direction"}
    heads |= {"difference": "Difference", "log2_fold_change": "log₂ fold change", "t": "t"}
    best = best.assign(feature=feature_names(best))
    title = "The strongest markers"
    yield tabulate(source, best, heads, title, _DESCRIPTIVE, file="markers", most=60, folded=True)


@public
def enrichment(source: Source) -> Blocks:
    """The gene sets that hold most of each subtype's markers."""
    table = source.table("enrichment").sort_values(["cluster", "p_value"], kind="stable")
    best = table.groupby("cluster").head(3)
    found = [f"{n} ({number(e)})" for n, e in zip(best["overlap"], best["expected"], strict=True)]
    best = best.assign(gene_set=best["gene_set"].map(plain), overlap=found)
    heads = {"cluster": "Subtype", "assay": "Assay", "direction": "Markers", "gene_set": "Gene set"}
    heads |= {"overlap": "Genes (expected)", "q_value": "q"}
    title, caption = "Gene sets among the markers", "The background is the measured genes."
    yield tabulate(source, best, heads, title, caption, file="enrichment", most=36, folded=True)


_STATES = {"Not mutated": "#e8e8e8", "Mutated": INK, "Not covered": "#d9c8a5"}


def oncoprint(source: Source, assay: str) -> Blocks:
    """The most telling genes in every sequenced patient, under each one's burden."""
    genes = source.table("oncoprint", assay=assay)
    samples = pd.Index(source.samples["sample"])
    burden = source.table("mutation_burden", assay=assay).set_index("sample")["mutated_genes"]
    burden = burden.reindex(samples).to_numpy(float)
    cells = source.rows("oncoprint_cells", assay=assay)
    states = np.zeros((len(genes), len(samples)), int)
    rows = pd.Index(genes["gene"]).get_indexer(cells["gene"])
    states[rows, samples.get_indexer(cells["sample"])] = cells["mutated"].fillna(2)
    known = np.flatnonzero(np.isfinite(burden))
    cascade = 0.5 ** np.arange(len(genes)) @ (states[:, known] == 1)
    order = known[spread(source.clusters[known], -cascade)]

    sheet, names = Sheet(), genes["gene"].tolist()
    left = label_room([*names, "Mutated genes"], 1.8)
    columns = Columns(sheet, source.clusters[order], left, WIDTH - 0.6)
    top = sheet.bottom + 0.06
    axes = sheet.panel(left, top, columns.width, 0.45)
    axes.stairs(burden[order], fill=True, color=GREY, linewidth=0)
    axes.set(xlim=(0, len(order)), ylim=(0, max(burden[order].max(), 1)))
    sheet.write(left - 0.06, top + 0.25, "Mutated genes", "right")
    sheet.write(WIDTH - 0.55, top + 0.04, f"≤ {burden[order].max():,.0f}", color=GREY)
    top = columns.image(to_rgba_array(list(_STATES.values()))[states[:, order]], names)
    step = (sheet.bottom - top) / len(genes)
    tops = top + step * np.arange(len(genes))
    rich = source.rows("mutation_enrichment", assay=assay, enriched=True)
    clusters = genes["gene"].map(dict(zip(rich["gene"], rich["cluster"], strict=True)))
    sheet.boxes([(left, y - 0.01, columns.width, 0.02) for y in tops], ["white"])
    for y, share, cluster in zip(tops, genes["share"], clusters, strict=True):
        sheet.write(WIDTH - 0.24, y + step / 2, f"{share:.0%}", "right")
        if pd.notna(cluster):
            sheet.boxes([(WIDTH - 0.18, y + step / 2 - 0.045, 0.09, 0.09)], [colour(cluster)])
    sheet.key(source.key)
    sheet.key(list(_STATES.items())[: max(states.max() + 1, 2)])
    sampled = f"an even sample of the {len(known):,}" if len(order) < len(known) else "the"
    caption = (
        f"A column for each of {sampled} sequenced patients. A square marks a subtype in which the "
        "gene is enriched, after allowing for each tumour's burden."
    )
    found = source.summary.get("mutations", {}).get(assay, {})
    if found.get("load_p_value") is not None:
        caption += f" Burden by subtype: Kruskal-Wallis {p_is(found['load_p_value'])}."
    yield Plot(f"oncoprint_{assay}", f"Oncoprint of {assay}", caption, sheet)


@public
def enriched(source: Source, assay: str) -> Blocks:
    """The genes that are mutated more often in one subtype."""
    table = source.table("mutation_enrichment", assay=assay, enriched=True)
    table = table.sort_values("burden_p_value", kind="stable")
    shares = table.filter(["share", "share_elsewhere"]).map("{:.0%}".format)
    heads = {
        "gene": "Gene",
        "cluster": "Subtype",
        "share": "Mutated",
        "share_elsewhere": "Elsewhere",
    }
    heads |= {"odds_ratio": "Odds ratio", "q_value": "Fisher q", "burden_q_value": "q given burden"}
    caption = "These mutations helped to form the subtypes, so q only ranks them."
    caption = caption if table["descriptive"].any() else ""
    title = "Genes enriched in a subtype"
    yield tabulate(
        source, table.assign(**shares), heads, title, caption, file="mutation_enrichment"
    )


@public
def pathways(source: Source, assay: str) -> Blocks:
    """The pathways whose mutational burden differs most between the subtypes."""
    table = source.table("pathway_burden", assay=assay)
    highest = table.loc[table.groupby("pathway", sort=False)["mean_share"].idxmax()]
    highest = highest.assign(pathway=highest["pathway"].map(plain))
    heads = {"pathway": "Pathway", "genes": "Genes", "cluster": "Highest in"}
    heads |= {"q_value": "Kruskal-Wallis q", "burden_q_value": "q given burden"}
    title = "Mutational burden by pathway"
    yield tabulate(source, highest, heads, title, file="pathway_burden", folded=True)
