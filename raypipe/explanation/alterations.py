"""Which genes, pathways and chromosome arms are altered more often in one cluster than in the rest.

Mutations are also tested at equal burden. Copy number leaves out the sex chromosomes, whose copies
follow the patient's sex.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from raypipe.data.cohort import Assay, Cohort
from raypipe.evaluation import LEVEL, MIN_GROUP
from raypipe.notes import note
from raypipe.stats.group_tests import (
    burden_strata,
    fisher_greater,
    kruskal_wallis,
    stratified_fisher,
)
from raypipe.stats.ranks import q_values
from raypipe.stats.scaling import group_moments, moments, row_blocks
from raypipe.stats.seeds import generator
from raypipe.storage.records import Findings

MIN_ALTERED, MAX_GENES = 5, 500
ONCOPRINT_GENES, _ONCOPRINT_ENRICHED = 25, 15
MIN_PATHWAY_GENES = 3
THRESHOLD = 0.2
"""The log2 ratio beyond which a locus is gained or lost. A call of ±1 lies beyond it too."""

WINDOW = 5_000_000
_AUTOSOMES = pd.Index([str(number) for number in range(1, 23)])


class _Sequenced(NamedTuple):
    """The patients who have the assay. `mutated` and `uncovered` have genes in columns."""

    groups: np.ndarray
    strata: np.ndarray
    mutated: sparse.csc_array
    uncovered: np.ndarray


def mutations(
    cohort: Cohort, name: str, clusters: np.ndarray, seed: int, *, structured: bool = True
) -> Findings:
    """Describe the clusters by one assay of mutations.

    Clusters that are not `structured` are cut along whatever informed them, so if this assay did,
    no gene is called enriched in them.
    """
    assay, samples = cohort.assays[name], np.array(cohort.samples)
    rows = np.flatnonzero(assay.measured)
    groups = clusters[rows]
    if len(np.unique(groups)) < 2:
        return Findings()
    mutated, uncovered = sparse.csc_array((assay.values > 0)[rows]), np.isnan(assay.values)[rows]
    load = mutated.sum(axis=1)
    burden = load / (1 - uncovered.mean(axis=1))
    data = _Sequenced(groups, burden_strata(burden), mutated, uncovered)
    rng = generator(seed, "mutations", name)
    quartiles = pd.Series(load).groupby(groups).describe()[["count", "50%", "25%", "75%"]]
    quartiles = quartiles.set_axis(["n", "median", "lower_quartile", "upper_quartile"], axis=1)
    loads = pd.Series(load, rows).reindex(range(len(samples))).to_numpy(float)
    tables = {
        "mutation_load": quartiles.astype({"n": int}).reset_index(names="cluster"),
        "mutation_burden": pd.DataFrame({"sample": samples, "mutated_genes": loads}),
    }
    if assay.territory:
        # A matrix says only which genes are mutated, and a list also how often.
        if assay.variants is not None:
            load = assay.variants["sample"].value_counts().reindex(samples[rows], fill_value=0)
        rates = pd.Series(np.asarray(load) / assay.territory, rows)
        tables["mutation_burden"]["per_megabase"] = rates
        tables["mutation_load"]["median_per_megabase"] = rates.groupby(groups).median().to_numpy()
    summary = {"load_p_value": kruskal_wallis(groups, burden[:, None], rng).p_value[0]}

    counts = mutated.sum(axis=0)
    frequent = np.argsort(-counts, kind="stable")[: min(MAX_GENES, (counts >= MIN_ALTERED).sum())]
    if len(frequent):
        genes = _genes(assay, data, frequent)
        genes["enriched"] &= structured | ~genes["descriptive"]
        enriched = genes[genes["enriched"]]
        tables |= {"mutation_enrichment": genes, **_oncoprint(assay, samples, frequent, enriched)}
        summary["enriched"] = {str(n): list(of) for n, of in enriched.groupby("cluster")["gene"]}
        summary["descriptive"] = genes["descriptive"].any()
    if (pathways := _pathways(assay, data, cohort.gene_sets, rng)) is not None:
        differs = (pathways[["q_value", "burden_q_value"]] < LEVEL).all(axis=1) & structured
        tables["pathway_burden"] = pathways.assign(descriptive=assay.discovery.any())
        summary["pathways"] = pathways["pathway"][differs].unique()
    found = Findings(tables).with_column("assay", name)
    return Findings(found.tables, {"mutations": {name: summary}})


def _genes(assay: Assay, data: _Sequenced, columns: np.ndarray) -> pd.DataFrame:
    """Test each gene for being mutated more often in each cluster than in the rest."""
    numbers, codes = np.unique(data.groups, return_inverse=True)
    shape = (len(numbers), data.strata.max() + 1, len(columns))
    cells = (codes * shape[1] + data.strata, np.arange(len(codes)))
    tally = sparse.csr_array((np.ones(len(codes), int), cells), (shape[0] * shape[1], len(codes)))
    # Counts by stratum, with a row for each cluster and gene.
    hits, members = (
        (tally @ flags).reshape(shape).transpose(0, 2, 1)
        for flags in (data.mutated[:, columns].toarray(), ~data.uncovered[:, columns])
    )
    marked, total = (np.tile(part.sum(axis=0), (shape[0], 1)) for part in (hits, members))
    hits, members = hits.reshape(marked.shape), members.reshape(marked.shape)
    a, n, m, everyone = (part.sum(axis=1) for part in (hits, members, marked, total))
    adjusted = stratified_fisher(a, marked, members, total)
    genes = np.tile(np.array(assay.features)[columns], shape[0])
    about = {"gene": genes, "cluster": np.repeat(numbers, len(columns)), "mutated": a}
    table = pd.DataFrame(about | _enrichment(a, n, m, everyone))
    table = table.assign(burden_p_value=adjusted, burden_q_value=q_values(adjusted))
    table["enriched"] = (table[["q_value", "burden_q_value"]] < LEVEL).all(axis=1)
    table["descriptive"] = assay.discovery.any()
    return table.sort_values("p_value", kind="stable")


def _enrichment(
    hits: np.ndarray, n: np.ndarray, marked: np.ndarray, total: np.ndarray
) -> dict[str, np.ndarray]:
    """Set `hits` among a cluster's `n` against the `marked` among the `total`, as one family."""
    p_values = fisher_greater(hits, n, marked, total)
    with np.errstate(divide="ignore", invalid="ignore"):
        return {
            "n": n,
            "share": hits / n,
            "share_elsewhere": (marked - hits) / (total - n),
            "odds_ratio": hits * (total - n - marked + hits) / ((n - hits) * (marked - hits)),
            "p_value": p_values,
            "q_value": q_values(p_values),
        }


def _oncoprint(
    assay: Assay, samples: np.ndarray, frequent: np.ndarray, enriched: pd.DataFrame
) -> dict[str, pd.DataFrame]:
    """List the most enriched genes by cluster, then the most frequent others."""
    first = enriched.drop_duplicates("gene")[:_ONCOPRINT_ENRICHED].set_index("gene")["cluster"]
    names = pd.Index(assay.features)
    genes = (
        first.sort_values(kind="stable").index.append(names[frequent]).unique()[:ONCOPRINT_GENES]
    )
    values = assay.values[:, names.get_indexer(genes)].astype(float)
    listed = {
        "gene": genes,
        "share": np.nanmean(values, axis=0),
        "cluster": first.astype("Int64").reindex(genes).array,
    }
    columns, rows = np.nonzero((values != 0).T & assay.measured)
    cells = {"sample": samples[rows], "gene": genes[columns], "mutated": values[rows, columns]}
    if assay.variants is not None:
        shown = assay.variants[assay.variants["feature"].isin(names.get_indexer(genes))]
        by_cell = shown["variant_class"].astype(str).groupby([shown["sample"], shown["feature"]])
        classes = by_cell.first().mask(by_cell.nunique() > 1, "Multiple")
        cells["variant_class"] = classes.reindex(
            [cells["sample"], names.get_indexer(cells["gene"])]
        ).to_numpy()
    return {"oncoprint": pd.DataFrame(listed), "oncoprint_cells": pd.DataFrame(cells)}


def _pathways(
    assay: Assay, data: _Sequenced, gene_sets: Mapping[str, list[str]], rng: np.random.Generator
) -> pd.DataFrame | None:
    """Compare the share of each pathway's sequenced genes that are mutated."""
    large = np.bincount(data.groups)[data.groups] >= MIN_GROUP
    groups, strata = data.groups[large], data.strata[large]
    members = pd.Series(gene_sets, dtype=object).explode().rename("gene").reset_index()
    # A link to the gene of an identical feature would count that gene twice.
    own = assay.genes.assign(
        own=assay.genes["gene"] == np.take(assay.features, assay.genes["feature"])
    )
    links = own.sort_values("own", kind="stable").drop_duplicates("gene", keep="last")
    pairs = members.merge(links, on="gene")
    if pairs.empty or len(np.unique(groups)) < 2:
        return None
    at, names = pd.factorize(pairs["index"])
    shape = (len(assay.features), len(names))
    sets = sparse.csc_array((np.ones(len(at)), (pairs["feature"], at)), shape)
    sizes, hits = sets.sum(axis=0), (data.mutated @ sets).toarray()[large]
    covered = (
        sizes - (data.uncovered @ sets.astype(np.float32))[large] if data.uncovered.any() else sizes
    )
    tested = (sizes >= MIN_PATHWAY_GENES) & ((hits > 0).sum(axis=0) >= MIN_ALTERED)
    if not tested.any():
        return None
    shares = (hits / np.maximum(covered, 1))[:, tested]
    plain, adjusted = (kruskal_wallis(groups, shares, rng, within) for within in (None, strata))
    tests = pd.DataFrame(
        {
            "statistic": plain.statistic,
            "p_value": plain.p_value,
            "q_value": q_values(plain.p_value),
            "burden_p_value": adjusted.p_value,
            "burden_q_value": q_values(adjusted.p_value),
        },
        names[tested],
    )
    means = pd.DataFrame(shares, columns=names[tested]).groupby(groups).mean()
    table = means.rename_axis("cluster").melt(
        None, None, "pathway", "mean_share", ignore_index=False
    )
    table = table.reset_index().join(tests, on="pathway")
    by_gene = (groups == np.unique(groups)[:, None]).astype(int) @ data.mutated[large]
    table = table.merge(_top_genes(pairs, by_gene, np.unique(groups)), how="left")
    table.insert(0, "genes", table["pathway"].map(pd.Series(sizes.astype(int), names)))
    table.insert(0, "pathway", table.pop("pathway"))
    return table.sort_values("p_value", kind="stable")


def _top_genes(pairs: pd.DataFrame, counts: np.ndarray, numbers: np.ndarray) -> pd.DataFrame:
    """Return each pathway's most mutated gene in each cluster, and its share of the mutations."""
    tables = []
    for number, by_feature in zip(numbers, counts, strict=True):
        hits = pairs.assign(hits=by_feature[pairs["feature"]]).query("hits > 0")
        hits = hits.assign(share=hits["hits"] / hits.groupby("index")["hits"].transform("sum"))
        top = hits.sort_values(["hits", "gene"], ascending=[False, True]).drop_duplicates("index")
        names = {"index": "pathway", "gene": "top_gene", "share": "top_gene_share"}
        tables.append(top[list(names)].rename(columns=names).assign(cluster=number))
    return pd.concat(tables)


def copy_number(cohort: Cohort, name: str, clusters: np.ndarray, seed: int) -> Findings:
    """Describe the clusters by one assay of copy number."""
    assay = cohort.assays[name]
    if _is_standardised(assay):
        return Findings(warnings=[note("copy_number_standardised", assay=name)])
    unplaced = {"chr": "", "position": np.nan, "arm": ""}
    loci = pd.DataFrame(unplaced, range(len(assay.features))) if assay.loci is None else assay.loci
    chromosome = _AUTOSOMES.get_indexer(pd.Index(loci["chr"]))
    on_autosome, calls = ~loci["chr"].isin(["X", "Y"]).to_numpy(), _calls(assay)
    placed = (chromosome >= 0) & loci["position"].notna().to_numpy()
    tables = {}
    if 2 * placed.sum() > on_autosome.sum():
        keys = pd.MultiIndex.from_arrays([chromosome, loci["position"] // WINDOW])[placed]
        codes, windows = keys.factorize(sort=True)
        by_region = _shares(calls[:, placed], codes)
        tables["copy_number_frequency"] = _frequency(by_region, windows, clusters)
        # Each window counts alike, so that regions rich in genes do not count for more.
        gained, lost = (pd.DataFrame(shares).mean(axis=1).to_numpy() for shares in by_region)
    elif on_autosome.any():
        gained, lost = _shares(calls[:, on_autosome], np.zeros(on_autosome.sum(), int))[..., 0]
    else:
        return Findings()
    altered = gained + lost
    columns = {"sample": cohort.samples, "altered": altered, "gained": gained, "lost": lost}
    tables["genome_altered"] = pd.DataFrame(columns)
    if (on_arm := (chromosome >= 0) & (loci["arm"] != "").to_numpy()).any():
        codes, arms = pd.factorize(loci["arm"][on_arm], sort=True)
        tests = _arm_tests(_shares(calls[:, on_arm], codes), arms.to_numpy(), clusters)
        tables["arm_tests"] = tests.assign(descriptive=assay.discovery.any())
    known, p_value = ~np.isnan(altered), None
    if len(np.unique(clusters[known])) > 1:
        rng = generator(seed, "copy number", name)
        (p_value,) = kruskal_wallis(clusters[known], altered[known, None], rng).p_value
    summary = {"altered_p_value": p_value, "descriptive": assay.discovery.any()}
    found = Findings(tables).with_column("assay", name)
    return Findings(found.tables, {"copy_number": {name: summary}})


def _is_standardised(assay: Assay) -> bool:
    _, mean, variance = moments(assay.values)
    unit = (np.abs(mean) < 0.1) & (np.abs(variance - 1) < 0.15)
    return assay.recipe.scale == "zscore" or unit.mean() > 0.5


def _calls(assay: Assay) -> np.ndarray:
    """Return 1 for a gain, −1 for a loss, 0 for neither, and NaN for a gap."""
    calls = assay.values.copy()
    rows = np.flatnonzero(assay.measured)
    if assay.recipe.scale == "copies":  # Absolute numbers, set against each tumour's ploidy.
        calls[rows] -= np.nanmedian(calls[rows], axis=1, keepdims=True)
    else:  # Ratios are neutral at 0, or at 1 where that was added before the logarithm.
        calls -= np.round(np.nanmedian(calls[rows[:: len(rows) // 100 + 1]]))
    for block in row_blocks(calls):
        block[:] = np.sign(block) * (np.abs(block) > THRESHOLD)
    return calls


def _shares(calls: np.ndarray, regions: np.ndarray) -> np.ndarray:
    """Return the share of each region that is gained and lost, ``(2, n_samples, n_regions)``."""
    order = np.argsort(regions, kind="stable")
    starts, calls = np.unique(regions[order], return_index=True)[1], calls[:, order]
    seen, *changed = (
        np.add.reduceat(flags, starts, axis=1, dtype=np.int32)
        for flags in (~np.isnan(calls), calls > 0, calls < 0)
    )
    return np.array(changed) / np.where(seen > 0, seen, np.nan)


def _frequency(shares: np.ndarray, windows: pd.MultiIndex, clusters: np.ndarray) -> pd.DataFrame:
    numbers = np.unique(clusters)
    gained, lost = (group_moments(part, clusters == numbers[:, None]) for part in shares)
    table = {
        "cluster": numbers.repeat(len(windows)),
        "chromosome": np.tile(_AUTOSOMES[windows.get_level_values(0)], len(numbers)),
        "position": np.tile((windows.get_level_values(1) + 0.5) * WINDOW, len(numbers)),
        "gained": gained.mean.ravel(),
        "lost": lost.mean.ravel(),
    }
    return pd.DataFrame(table)[gained.counts.ravel() > 0]


def _arm_tests(shares: np.ndarray, arms: np.ndarray, clusters: np.ndarray) -> pd.DataFrame:
    """Test whether most of an arm is gained, or lost, more often in a cluster than in the rest."""
    numbers, shares = np.unique(clusters), np.hstack(list(shares))
    members = (clusters == numbers[:, None]).astype(int)
    hits, n = members @ (shares > 0.5), members @ ~np.isnan(shares)
    marked, total = hits.sum(axis=0), n.sum(axis=0)
    rows, columns = np.nonzero((marked >= MIN_ALTERED) & (n > 0) & (n < total))
    table = {
        "arm": np.tile(arms, 2)[columns],
        "change": np.repeat(["gain", "loss"], len(arms))[columns],
        "cluster": numbers[rows],
        "altered": hits[rows, columns],
        **_enrichment(hits[rows, columns], n[rows, columns], marked[columns], total[columns]),
    }
    return pd.DataFrame(table).sort_values("p_value", kind="stable")
