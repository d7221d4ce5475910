"""Changes to the DNA in each subtype: mutations and copy number."""

import numpy as np
import pandas as pd
from matplotlib.colors import to_rgba_array

from raypipe.reporting.blocks import DESCRIPTIVE, LEVEL, Blocks, Plot, p_is, plain, public, tabulate
from raypipe.reporting.figures import (
    GREY,
    INK,
    PALE,
    Columns,
    Sheet,
    label_room,
    sheet_for,
    width_of,
    write_label,
)
from raypipe.reporting.source import Source, chosen_genes, clinical_tracks, colour, spread

_STATES = {
    "Not mutated": "#e8e8e8",
    "Not covered": "#d9c8a5",
    "Mutated": INK,
    "Missense": "#1b7837",
    "Nonsense": "#b2182b",
    "Frameshift": "#5e3c99",
    "In-frame": "#8c613c",
    "Splice site": "#e08214",
    "Other": "#878787",
    "Multiple": INK,
}
_UNCOVERED, _MUTATED = 1, 2
_GAIN, _LOSS = "#b2182b", "#2166ac"


def oncoprint(source: Source, assay: str) -> Blocks:
    """The most telling genes, or the chosen ones, in every sequenced patient."""
    genes, states = _states(source, assay)
    burdens = source.table("mutation_burden", assay=assay).set_index("sample")
    dense = "per_megabase" in burdens and burdens["per_megabase"].notna().any()
    column, title = (
        ("per_megabase", "Mutations per Mb") if dense else ("mutated_genes", "Mutated genes")
    )
    burden = burdens[column].reindex(source.samples["sample"]).to_numpy(float)
    known = np.flatnonzero(np.isfinite(burden))
    mutated = states[:, known] >= _MUTATED
    shares = mutated.sum(axis=1) / np.maximum((states[:, known] != _UNCOVERED).sum(axis=1), 1)
    order = known[spread(source.clusters[known], -(0.5 ** np.arange(len(genes)) @ mutated))]

    sheet, tracks = sheet_for(source), clinical_tracks(source, by_default=False)
    left = label_room([*genes, title, *tracks.columns], 1.8)
    columns = Columns(sheet, source.clusters[order], left, sheet.width - 0.6)
    columns.tracks(tracks.iloc[order])
    top = sheet.bottom + 0.06
    axes = sheet.panel(left, top, columns.width, 0.45)
    axes.stairs(burden[order], fill=True, color=GREY, linewidth=0)
    axes.set(xlim=(0, len(order)), ylim=(0, burden[order].max() or 1))
    sheet.write(left - 0.06, top + 0.25, title, "right")
    highest = f"{burden[order].max():,.{int(dense)}f}"
    sheet.write(sheet.width - 0.55, top + 0.04, f"≤ {highest}", color=GREY)
    top = columns.image(to_rgba_array(list(_STATES.values()))[states[:, order]], genes)
    step = (sheet.bottom - top) / len(genes)
    tops = top + step * np.arange(len(genes))
    rich = source.rows("mutation_enrichment", assay=assay, enriched=True)
    enriched_in = dict(zip(rich.get("gene", []), rich.get("cluster", []), strict=True))
    sheet.boxes([(left, y - 0.01, columns.width, 0.02) for y in tops], ["white"])
    for y, share, gene in zip(tops + step / 2, shares, genes, strict=True):
        sheet.write(sheet.width - 0.24, y, f"{share:.0%}", "right")
        if gene in enriched_in:
            sheet.boxes([(sheet.width - 0.18, y - 0.045, 0.09, 0.09)], [colour(enriched_in[gene])])
    sheet.key(source.key)
    sheet.key(list(_STATES.items())[state] for state in np.unique(states[:, order]))
    columns.keys()
    sampled = f"an even sample of the {len(known):,}" if len(order) < len(known) else "the"
    caption = (
        f"A column for each of {sampled} sequenced patients. A square marks a {source.noun} in "
        "which the gene is enriched, after allowing for each tumour's burden."
    )
    found = source.summary.get("mutations", {}).get(assay, {})
    if found.get("load_p_value") is not None and not found.get("descriptive"):
        caption += f" Burden by {source.noun}: Kruskal-Wallis {p_is(found['load_p_value'])}."
    yield Plot(f"oncoprint_{assay}", f"Oncoprint of {assay}", caption, sheet)


def _states(source: Source, assay: str) -> tuple[list[str], np.ndarray]:
    """Return the oncoprint's genes, and for each gene and sample a position in `_STATES`."""
    samples, (chosen, values) = pd.Index(source.samples["sample"]), chosen_genes(source, assay)
    if len(chosen):
        genes = chosen["feature"].tolist()
        states = np.where(np.isnan(values), _UNCOVERED, _MUTATED * (values > 0)).T
    else:
        genes = source.table("oncoprint", assay=assay)["gene"].tolist()
        states = np.zeros((len(genes), len(samples)), int)
    cells = source.rows("oncoprint_cells", assay=assay)
    if len(cells):
        cells = cells[cells["gene"].isin(genes)]
        classes = cells.get("variant_class", pd.Series(None, cells.index, object))
        state = pd.Index(_STATES).get_indexer(classes).clip(min=_MUTATED)
        at = pd.Index(genes).get_indexer(cells["gene"]), samples.get_indexer(cells["sample"])
        states[at] = np.where(cells["mutated"].isna(), _UNCOVERED, state)
    return genes, states


def _percentages(table: pd.DataFrame) -> pd.DataFrame:
    shares = table.filter(["share", "share_elsewhere", "top_gene_share"])
    return table.assign(**shares.map("{:.0%}".format, na_action="ignore"))


@public
def enriched(source: Source, assay: str) -> Blocks:
    """The genes that are mutated more often in one subtype."""
    table = source.table("mutation_enrichment", assay=assay, enriched=True)
    table = _percentages(table.sort_values("burden_p_value", kind="stable"))
    heads = {"gene": "Gene", "cluster": "Subtype", "share": "Mutated"}
    heads |= {"share_elsewhere": "Elsewhere", "odds_ratio": "Odds ratio", "q_value": "Fisher q"}
    heads |= {"burden_q_value": "q given burden"}
    caption = DESCRIPTIVE if table["descriptive"].any() else ""
    title = f"Genes mutated more often in one {source.noun}"
    yield tabulate(source, table, heads, title, caption, file="mutation_enrichment")


@public
def burden(source: Source, assay: str) -> Blocks:
    """The typical number of mutations in each subtype."""
    heads = {"cluster": "Subtype", "n": "Sequenced", "median": "Mutated genes"}
    heads |= {"median_per_megabase": "Mutations per Mb"}
    table = source.table("mutation_load", assay=assay)
    yield tabulate(source, table, heads, "Median burden", file="mutation_load", most=40)


@public
def pathways(source: Source, assay: str) -> Blocks:
    """The pathways whose mutational burden differs most between the subtypes."""
    table = source.table("pathway_burden", assay=assay)
    highest = table.loc[table.groupby("pathway", sort=False)["mean_share"].idxmax()]
    highest = _percentages(highest.assign(pathway=highest["pathway"].map(plain)))
    heads = {"pathway": "Pathway", "genes": "Genes", "cluster": "Highest in"}
    heads |= {"top_gene": "Most mutated gene", "top_gene_share": "Its share of the mutations"}
    heads |= {"q_value": "Kruskal-Wallis q", "burden_q_value": "q given burden"}
    caption = DESCRIPTIVE if source.summary["mutations"][assay].get("descriptive") else ""
    title = "Mutational burden by pathway"
    yield tabulate(source, highest, heads, title, caption, file="pathway_burden", folded=True)


def gains_and_losses(source: Source, assay: str) -> Blocks:
    """The share of each subtype with a gain or a loss, along the genome."""
    table = source.table("copy_number_frequency", assay=assay)
    lengths = table.groupby("chromosome", sort=False)["position"].max() + 2.5e6
    starts = lengths.cumsum() - lengths
    table = table.assign(x=table["position"] + table["chromosome"].map(starts).astype(float))
    clusters, sheet = table["cluster"].unique(), Sheet()
    left = label_room([source.label(cluster) for cluster in clusters], 1.4) + 0.15
    width, height = sheet.width - left - 0.45, 0.7 if len(clusters) < 7 else 0.45
    axes = sheet.panel(left, 0.2, width, height * len(clusters))
    middles = -2.2 * np.arange(len(clusters))
    for middle, (cluster, rows) in zip(middles, table.groupby("cluster"), strict=True):
        for shares, tint in ((rows["gained"], _GAIN), (-rows["lost"], _LOSS)):
            edge = middle + shares.fillna(0)
            axes.fill_between(rows["x"], middle, edge, step="mid", color=tint, linewidth=0)
        y = 0.2 + height * (0.5 - middle / 2.2)
        write_label(sheet, left - 0.2, y, source.label(cluster), left - 0.22)
        sheet.boxes([(left - 0.15, y - 0.045, 0.09, 0.09)], [colour(cluster)])
    bottom, end = middles[-1] - 1.1, lengths.sum()
    axes.vlines([*starts, end], bottom, 1.1, PALE, linewidth=0.4, zorder=0)
    axes.hlines([*middles - 1, *middles, *middles + 1], 0, end, PALE, linewidth=0.4, zorder=0)
    axes.set(xlim=(0, end), ylim=(bottom, 1.1))
    for y, text in ((0.07, "100%"), (0.5, "0"), (0.93, "100%")):
        sheet.write(left + width + 0.04, 0.2 + height * y, text, color=GREY, size=6)
    free = 0.0
    for name, x in (left + width * (starts + lengths / 2) / end).items():
        if x - (half := width_of(str(name), 6) / 2) > free:
            sheet.write(x, 0.12, str(name), "center", size=6)
            free = x + half + 0.02
    sheet.key([("Gain", _GAIN), ("Loss", _LOSS)], "Share of the patients, by chromosome")
    caption = "copy_number_frequency.tsv has the shares in windows of 5 Mb."
    yield Plot(f"genome_{assay}", f"Gains and losses in each {source.noun}", caption, sheet)


def genome_altered(source: Source, assay: str) -> Blocks:
    """The typical share of the genome that is gained or lost in each subtype."""
    table = source.table("genome_altered", assay=assay).merge(source.samples[["sample", "cluster"]])
    medians = table.groupby("cluster")[["altered", "gained", "lost"]].median()
    medians = medians.map("{:.0%}".format, na_action="ignore").reset_index()
    heads = {"cluster": "Subtype", "altered": "Altered", "gained": "Gained", "lost": "Lost"}
    title = "Median share of the genome"
    yield tabulate(source, medians, heads, title, file="genome_altered", most=40)


@public
def arms(source: Source, assay: str) -> Blocks:
    """The arms that are gained or lost more often in one subtype."""
    table = source.table("arm_tests", assay=assay)
    table = table[table["q_value"] < LEVEL].sort_values("p_value", kind="stable")
    heads = {"cluster": "Subtype", "arm": "Arm", "change": "Change", "share": "Patients"}
    heads |= {"share_elsewhere": "Elsewhere", "q_value": "q"}
    caption = DESCRIPTIVE if table["descriptive"].any() else ""
    if len(table):
        title = f"Arms changed more often in one {source.noun}"
        yield tabulate(source, _percentages(table), heads, title, caption, file="arm_tests")
