"""Every feature's difference between the clusters, and the gene sets enriched along that ranking.

Measurements get limma's moderated t-test, and mutations Fisher's exact test. Where an assay shaped
the clusters these tests are circular, and their rows are marked ``descriptive``.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from raypipe.data.cohort import Assay, Cohort, own_genes
from raypipe.evaluation import LEVEL, splits
from raypipe.evaluation.activity import GeneSets, activity_assays
from raypipe.evaluation.features import MIN_SET_SIZE, mean_of_features, membership, strongest
from raypipe.execution.work import Work
from raypipe.stats.group_tests import (
    camera,
    evenly,
    fisher_greater,
    unit_columns,
    variance_inflation,
)
from raypipe.stats.ranks import contrasts, q_values
from raypipe.stats.scaling import group_moments
from raypipe.stats.seeds import derive_seed
from raypipe.storage.records import Findings

SPLIT_MARKERS = 20
MAX_SET_SIZE = 500
LEADING_EDGE = 15
_SETS_PER_TASK = 1000
_RANDOM_SETS = 300
"""Their mean score, which normalises a set's own, is then known to about 2%."""


class Differences(NamedTuple):
    """Each group against the others, with groups in rows and features in columns."""

    effect: np.ndarray
    statistic: np.ndarray
    p_value: np.ndarray
    q_value: np.ndarray


def compare(groups: np.ndarray, values: np.ndarray, *, binary: bool) -> Differences:
    """Test every column in each of the sorted groups. With no value on one side, all is NaN."""
    if binary:
        counts, shares, _ = group_moments(values, groups == np.unique(groups)[:, None])
        n, hits = counts.astype(int), np.rint(counts * shares).astype(int)
        total, marked = n.sum(axis=0), hits.sum(axis=0)
        with np.errstate(divide="ignore", invalid="ignore"):
            effect = hits / n - (marked - hits) / (total - n)
            variance = marked / total * (1 - marked / total) * (1 / n + 1 / (total - n))
        statistic = effect / np.sqrt(variance.clip(1e-24))
        tails = fisher_greater([hits, n - hits], n, [marked[None], (total - marked)[None]], total)
        p_values = np.where(np.isnan(effect), np.nan, (2 * tails.min(axis=0)).clip(max=1))
    else:
        found = contrasts(groups, values, moderated=True)
        effect, statistic, p_values = found.effect, found.t, found.p_values
    return Differences(effect, statistic, p_values, np.array([q_values(row) for row in p_values]))


def differential(cohort: Cohort, clusters: np.ndarray, work: Work) -> pd.DataFrame:
    """Return a row for every cluster and every feature of every assay."""
    calls = [partial(_differential, name=name, clusters=clusters) for name in cohort.assays]
    return pd.concat(work.calls("differential features", calls, cohort), ignore_index=True)


def _differential(cohort: Cohort, name: str, clusters: np.ndarray) -> pd.DataFrame:
    assay = cohort.assays[name]
    found = compare(clusters, assay.values, binary=assay.traits.binary)
    rows, columns = np.indices(found.effect.shape).reshape(2, -1)
    table = {
        "cluster": np.unique(clusters)[rows],
        **_named(name, assay, columns),
        **{column: values.ravel() for column, values in found._asdict().items()},
    }
    return pd.DataFrame(table | {"descriptive": assay.discovery.any()})


def split_markers(cohort: Cohort, clusters: pd.DataFrame, work: Work) -> Findings:
    """List the features that set each subgroup in the table `clusters` apart from its siblings."""
    calls = [partial(_split_markers, split=split) for split in splits(clusters)]
    if not calls:
        return Findings()
    found = pd.concat(work.calls("markers of subgroups", calls, cohort), ignore_index=True)
    features, genes = np.empty((2, len(found)), object)
    for name, assay in cohort.assays.items():
        rows = (found["assay"] == name).to_numpy()
        named = _named(name, assay, found["feature"].to_numpy()[rows])
        features[rows], genes[rows] = named["feature"], named["gene"]
    found.insert(4, "gene", genes)
    return Findings({"split_markers": found.assign(feature=features)})


def _split_markers(cohort: Cohort, split: tuple[str, np.ndarray, np.ndarray]) -> pd.DataFrame:
    """Return one split's markers, with each feature as its position."""
    (parent, members, subgroups), parts = split, []
    names = np.unique(subgroups).astype(object)
    for name, assay in cohort.assays.items():
        found = compare(subgroups, assay.values[members], binary=assay.traits.binary)
        statistic = np.nan_to_num(found.statistic)
        for side in (statistic > 0, statistic < 0):
            rows, columns = strongest(statistic, side & (found.q_value < LEVEL), SPLIT_MARKERS)
            values = found.effect[rows, columns], found.statistic[rows, columns]
            assays, shaped = np.full(len(rows), name, object), assay.discovery.any()
            parts.append((names[rows], assays, columns, *values, np.full(len(rows), shaped)))
    heads = ("subgroup", "assay", "feature", "effect", "statistic", "descriptive")
    columns_of = zip(heads, map(np.concatenate, zip(*parts, strict=True)), strict=True)
    return pd.DataFrame({"split": parent, **dict(columns_of)})


def _named(name: str, assay: Assay, columns: np.ndarray) -> dict[str, np.ndarray | str]:
    features, genes = np.array(assay.features, object), np.full(len(assay.features), "", object)
    at, linked = own_genes(assay)["feature"].to_numpy(int), own_genes(assay)["gene"].to_numpy()
    # Of several genes, a feature stands for the one that it is named after, or else the first.
    first = np.unique(at, return_index=True)[1]
    for links in (first, linked == features[at]):
        genes[at[links]] = linked[links]
    return {"assay": name, "feature": features[columns], "gene": genes[columns]}


class _Rankings(NamedTuple):
    """What the enrichment of gene sets is computed from.

    Attributes
    ----------
    statistics
        Of each gene (rows) in each cluster (columns).
    unit, clusters
        The features as `unit_columns` gives them for some of the patients, and those patients'.
    features
        The weights that average each gene's features.
    """

    statistics: pd.DataFrame
    sets: dict[str, list[str]]
    unit: np.ndarray
    clusters: np.ndarray
    features: sparse.csr_array
    seed: int


class _Enriched(NamedTuple):
    gene_set: list[str]
    n_genes: list[int]
    es: np.ndarray
    nes: np.ndarray
    p_value: np.ndarray
    leading_edge: list[str]


def gsea(
    cohort: Cohort, clusters: np.ndarray, table: pd.DataFrame, sets: GeneSets, seed: int, work: Work
) -> Findings:
    """Run preranked GSEA on the `differential` table, in the best assay that reaches any set.

    GSEA's own p-values take genes to be independent, so these are CAMERA's.
    """
    for name in activity_assays(cohort):
        rows = table[(table["assay"] == name) & (table["gene"] != "")]
        statistics = rows.groupby(["gene", "cluster"])["statistic"].mean().unstack()
        # Constant genes have no rank, and a set of them would divide by a weight of 0.
        statistics = statistics.where(statistics.abs() > 1e-9)
        statistics = statistics.dropna(axis=1, thresh=MIN_SET_SIZE + 1).dropna(how="all")
        known = set(statistics.index)
        measured = {title: sorted(known.intersection(genes)) for title, genes in sets.items()}
        sizes = range(MIN_SET_SIZE, min(MAX_SET_SIZE + 1, len(known)))
        if tested := sorted(title for title, genes in measured.items() if len(genes) in sizes):
            assay, chosen = cohort.assays[name], {title: measured[title] for title in tested}
            links = rows[rows["gene"].isin(statistics.index)].drop_duplicates("feature")
            genes = statistics.index.get_indexer(links["gene"])
            weights = mean_of_features(genes, np.arange(len(links)), len(links))
            patients = evenly(np.flatnonzero(assay.measured), clusters)
            columns = pd.Index(assay.features).get_indexer(links["feature"])
            unit = unit_columns(assay.values, patients, columns)
            rankings = _Rankings(statistics, chosen, unit, clusters[patients], weights, seed)
            found = _enrichment(rankings, work)
            found = found.assign(descriptive=assay.discovery.any(), assay=name)
            first = ["cluster", "gene_set", "n_genes", "nes", "p_value", "q_value", "descriptive"]
            return Findings({"gsea": found[[*first, "assay", "es", "leading_edge"]]})
    return Findings()


def _enrichment(rankings: _Rankings, work: Work) -> pd.DataFrame:
    numbers = rankings.statistics.columns.tolist()
    mirrored = len(numbers) == 2  # Then one ranking is the other's reverse.
    starts = range(0, len(rankings.sets), _SETS_PER_TASK)
    items = [(number, start) for number in numbers[: 1 if mirrored else None] for start in starts]
    results = work.map("gene set enrichment", _enrich, rankings, items, stacked=False)
    table = pd.concat(
        pd.DataFrame(result._asdict()).assign(cluster=number)
        for (number, _), result in zip(items, results, strict=True)
    )
    if mirrored:
        table = pd.concat([table, table.assign(cluster=numbers[1], es=-table.es, nes=-table.nes)])
    table["q_value"] = table.groupby("cluster")["p_value"].transform(q_values)
    order = np.lexsort((table["gene_set"], -table["nes"].abs(), table["cluster"]))
    return table.iloc[order].reset_index(drop=True)


def _enrich(rankings: _Rankings, item: tuple[int, int], device: str) -> _Enriched:
    # `gseapy.prerank` wraps this port of fgsea, and copies every set's running sum into Python.
    from gseapy.gse import fgsea_rs

    number, start = item
    ranking = rankings.statistics[number].dropna().sort_values(ascending=False, kind="stable")
    sets = dict(list(rankings.sets.items())[start : start + _SETS_PER_TASK])
    genes, sizes = ranking.index.tolist(), (MIN_SET_SIZE, min(MAX_SET_SIZE, len(ranking) - 1))
    effort = 3, _RANDOM_SETS, 1.0  # The least for its p-values, which are not used.
    seed = derive_seed(rankings.seed, "gsea")
    found = fgsea_rs(genes, ranking.tolist(), sets, 1.0, *sizes, *effort, 1, seed).summaries
    weights = ranking.abs().to_numpy()
    edges = [_leading_edge(np.sort(one.hits), weights, up=one.es > 0) for one in found]
    es, nes = np.reshape([(one.es, one.nes) for one in found], (-1, 2)).T
    tested = {one.term: sets[one.term] for one in found}
    return _Enriched(
        list(tested),
        [len(one.hits) for one in found],
        es,
        nes,
        _p_values(rankings, number, tested, es) if found else es,
        [", ".join(genes[rank] for rank in edge[:LEADING_EDGE]) for edge in edges],
    )


def _p_values(
    rankings: _Rankings, number: int, sets: dict[str, list[str]], es: np.ndarray
) -> np.ndarray:
    """Return CAMERA's p-values, or 1 where a set's mean goes the other way than its score."""
    known = rankings.statistics[number].notna().to_numpy()
    ranking = rankings.statistics[number][known]
    members, statistics = membership(sets, ranking.index), ranking.to_numpy()
    inside, weights = (rankings.clusters == number) * 1.0, members @ rankings.features[known]
    inflation = variance_inflation(rankings.unit, inside, weights, statistics)
    t, p_values = camera(statistics, members, inflation, max(len(inside) - 2, 1))
    return np.where(t * es > 0, p_values, 1)


def _leading_edge(ranks: np.ndarray, weights: np.ndarray, *, up: bool) -> np.ndarray:
    """Return a set's ranks up to the peak of its running sum, from the nearer end of the list."""
    ordered = ranks if up else ranks[::-1]
    misses = (ordered if up else len(weights) - 1 - ordered) - np.arange(len(ranks))
    rise = weights[ordered].cumsum() * (len(weights) - len(ranks))
    return ordered[: (rise - misses * weights[ordered].sum()).argmax() + 1]
