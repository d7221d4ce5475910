"""Every feature's difference between the clusters, and the gene sets enriched along that ranking.

Measurements get limma's moderated t-test, and mutations Fisher's exact test. Where an assay shaped
the clusters these tests are circular, and their rows are marked ``descriptive``.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from raypipe.data.cohort import Assay, Cohort, own_genes
from raypipe.evaluation import LEVEL, q_values, splits
from raypipe.evaluation.activity import GeneSets, activity_assays
from raypipe.evaluation.features import MIN_SET_SIZE, strongest
from raypipe.execution.work import Work
from raypipe.stats.group_tests import fisher_greater
from raypipe.stats.ranks import contrasts
from raypipe.stats.scaling import group_moments
from raypipe.stats.seeds import derive_seed
from raypipe.storage.records import Findings

SPLIT_MARKERS = 20
MAX_SET_SIZE = 500
SMALLEST_P = 1e-6
LEADING_EDGE = 15
_SETS_PER_TASK = 250
_PERMUTATIONS, _SAMPLES_PER_LEVEL = 1000, 21
"""For the normalised score, and for each halving of a small p-value, which sets its precision."""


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


def differential(cohort: Cohort, clusters: np.ndarray) -> pd.DataFrame:
    """Return a row for every cluster and every feature of every assay."""
    tables = []
    for name, assay in cohort.assays.items():
        found = compare(clusters, assay.values, binary=assay.traits.binary)
        rows, columns = np.indices(found.effect.shape).reshape(2, -1)
        tables.append(_table(name, assay, found, np.unique(clusters), rows, columns))
    return pd.concat(tables, ignore_index=True)


def split_markers(cohort: Cohort, clusters: pd.DataFrame) -> Findings:
    """List the features that set each subgroup in the table `clusters` apart from its siblings."""
    parts = []
    for split, members, subgroups in splits(clusters):
        for name, assay in cohort.assays.items():
            found = compare(subgroups, assay.values[members], binary=assay.traits.binary)
            statistic = np.nan_to_num(found.statistic)
            for side in (statistic > 0, statistic < 0):
                cells = strongest(statistic, side & (found.q_value < LEVEL), SPLIT_MARKERS)
                table = _table(name, assay, found, np.unique(subgroups).astype(object), *cells)
                table = table.drop(columns=["p_value", "q_value"])
                listed = Findings({"split_markers": table.rename(columns={"cluster": "subgroup"})})
                parts.append(listed.with_column("split", split))
    return Findings.merge(parts)


def _table(
    name: str,
    assay: Assay,
    found: Differences,
    groups: np.ndarray,
    rows: np.ndarray,
    columns: np.ndarray,
) -> pd.DataFrame:
    features, genes = np.array(assay.features, object), np.full(len(assay.features), "", object)
    at, linked = own_genes(assay)["feature"].to_numpy(int), own_genes(assay)["gene"].to_numpy()
    # Of several genes, a feature stands for the one that it is named after, or else the first.
    first = np.unique(at, return_index=True)[1]
    for links in (first, linked == features[at]):
        genes[at[links]] = linked[links]
    return pd.DataFrame(
        {
            "cluster": groups[rows],
            "assay": name,
            "feature": features[columns],
            "gene": genes[columns],
            **{column: values[rows, columns] for column, values in found._asdict().items()},
            "descriptive": assay.discovery.any(),
        }
    )


class _Rankings(NamedTuple):
    """The statistic of each gene (rows) in each cluster (columns), and the sets to test."""

    statistics: pd.DataFrame
    sets: dict[str, list[str]]
    seed: int


class _Enriched(NamedTuple):
    gene_set: list[str]
    n_genes: list[int]
    es: np.ndarray
    nes: np.ndarray
    p_value: np.ndarray
    leading_edge: list[str]


def gsea(cohort: Cohort, table: pd.DataFrame, sets: GeneSets, seed: int, work: Work) -> Findings:
    """Run preranked GSEA on the `differential` table, in the best assay that reaches any set."""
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
            rankings = _Rankings(statistics, {title: measured[title] for title in tested}, seed)
            found = _enrichment(rankings, work)
            found = found.assign(descriptive=cohort.assays[name].discovery.any(), assay=name)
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
    effort = _SAMPLES_PER_LEVEL, _PERMUTATIONS, SMALLEST_P
    seed = derive_seed(rankings.seed, "gsea")
    found = fgsea_rs(genes, ranking.tolist(), sets, 1.0, *sizes, *effort, 1, seed).summaries
    weights = ranking.abs().to_numpy()
    edges = [_leading_edge(np.sort(one.hits), weights, up=one.es > 0) for one in found]
    es, nes, p_values = np.reshape([(one.es, one.nes, one.pval) for one in found], (-1, 3)).T
    return _Enriched(
        [one.term for one in found],
        [len(one.hits) for one in found],
        es,
        nes,
        p_values.clip(SMALLEST_P, 1),
        [", ".join(genes[rank] for rank in edge[:LEADING_EDGE]) for edge in edges],
    )


def _leading_edge(ranks: np.ndarray, weights: np.ndarray, *, up: bool) -> np.ndarray:
    """Return a set's ranks up to the peak of its running sum, from the nearer end of the list."""
    ordered = ranks if up else ranks[::-1]
    misses = (ordered if up else len(weights) - 1 - ordered) - np.arange(len(ranks))
    rise = weights[ordered].cumsum() * (len(weights) - len(ranks))
    return ordered[: (rise - misses * weights[ordered].sum()).argmax() + 1]
