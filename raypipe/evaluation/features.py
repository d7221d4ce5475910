"""The features behind each score and each cluster, and the gene sets that they fall in.

These features shaped the scores and clusters, so tests on them are circular. The paper's nominal
thresholds only choose what is listed, and the tables give effects without p-values.
"""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from raypipe.data.cohort import Assay, feature_labels
from raypipe.evaluation import LEVEL, Subject
from raypipe.execution.work import Work
from raypipe.stats.group_tests import evenly, over_representation, unit_columns, variance_inflation
from raypipe.stats.ranks import Association, contrasts, leading, q_values, ranks, spearman
from raypipe.stats.scaling import directions, fit_scaler, moments, standardise
from raypipe.storage.records import Findings

MIN_SET_SIZE = 5
MAX_PROGNOSTIC = 20
CORRELATION_LEVEL = 0.001
MARKER_LEVEL = 0.05
MAX_PER_SCORE = 100
MAX_MARKERS = 200
MAX_TESTED = 30_000
HEATMAP_MARKERS, HEATMAP_PATIENTS = 8, 300
_LOG2_SCALES = ("counts", "tpm", "linear", "intensity", "copies")
_BLOCK_ELEMENTS = 1 << 22


class _Listed(NamedTuple):
    """Features that were chosen by their `statistics` against a `contrast` between patients."""

    about: dict[str, object]
    features: pd.Series
    contrast: np.ndarray
    statistics: np.ndarray


def membership(gene_sets: Mapping[str, list[str]], genes: pd.Index) -> sparse.csr_array:
    """Return 1 where a set holds one of `genes`, shape ``(len(gene_sets), len(genes))``."""
    columns = genes.get_indexer(pd.Index([gene for one in gene_sets.values() for gene in one]))
    rows = np.repeat(np.arange(len(gene_sets)), list(map(len, gene_sets.values())))[columns >= 0]
    cells = np.ones(len(rows), bool), (rows, columns[columns >= 0])
    return sparse.csr_array(cells, shape=(len(gene_sets), len(genes))).astype(int)


def mean_of_features(genes: np.ndarray, features: np.ndarray, width: int) -> sparse.csr_array:
    """Return the weights that average each gene's features, given as pairs of positions."""
    cells = 1 / np.bincount(genes)[genes], (genes, features)
    return sparse.csr_array(cells, shape=(genes.max() + 1, width))


def _enriched_sets(
    assay: Assay,
    rows: np.ndarray,
    columns: np.ndarray,
    lists: list[_Listed],
    gene_sets: Mapping[str, list[str]],
) -> pd.DataFrame | None:
    """Test lists of features against the genes of the `columns` that they were chosen from.

    The correlation between features is taken from the patients in `rows`.
    """
    links = assay.genes[assay.genes["feature"].isin(columns)]
    if links.empty or not lists or not gene_sets:
        return None
    genes, background = pd.factorize(links["gene"])
    sets = membership(gene_sets, background)
    if not (large := sets.sum(axis=1) >= MIN_SET_SIZE).any():
        return None
    sets, names = sets[large], np.array(list(gene_sets), object)[large]
    linked = mean_of_features(genes, columns.searchsorted(links["feature"]), len(columns))
    weights, unit = sets @ linked, unit_columns(assay.values, rows, columns)
    features, tables = pd.Index(assay.features)[columns], []
    for one in lists:
        inflation = variance_inflation(unit, one.contrast[rows], weights, one.statistics)
        found = over_representation(sets, linked @ features.isin(one.features) > 0, inflation)
        best = np.argsort(found.p_value, kind="stable")[: (found.p_value < LEVEL).sum()]
        table = {"gene_set": names, **found._asdict()}
        tables.append(pd.DataFrame(one.about | {title: v[best] for title, v in table.items()}))
    return pd.concat(tables)


def prognostic_enrichment(
    subject: Subject, name: str, correlated: pd.DataFrame, relevant: Mapping[str, list[str]]
) -> Findings:
    """Test an assay's features that are `correlated` with each endpoint's `relevant` scores."""
    assay, parts = subject.cohort.assays[name], []
    for endpoint, best in relevant.items():
        own = correlated[correlated["score"].isin(best[:MAX_PROGNOSTIC])].query("assay == @name")
        if own.empty:
            continue
        rows = evenly(np.flatnonzero(assay.measured), subject.clusters)
        columns, scores = np.flatnonzero(assay.discovery), subject.scores[sorted({*own["score"]})]
        found = spearman(scores.to_numpy()[rows], assay.values[np.ix_(rows, columns)])
        lists = [
            _Listed({"score": score}, listed, scores[score].to_numpy(), t)
            for (score, listed), t in zip(own.groupby("score")["feature"], found.t, strict=True)
        ]
        table = _enriched_sets(assay, rows, columns, lists, subject.cohort.gene_sets)
        if table is not None:
            part = Findings({"prognostic_enrichment": table}).with_column("assay", name)
            parts.append(part.with_column("endpoint", endpoint))
    return Findings.merge(parts)


class _Tested(NamedTuple):
    """An assay's varying discovery features, at `columns`, on the samples that have it."""

    assay: Assay
    rows: np.ndarray
    columns: np.ndarray

    def names(self, positions: np.ndarray) -> np.ndarray:
        return np.array(self.assay.features)[self.columns[positions]]


def _associate(
    data: tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray], columns: np.ndarray
) -> tuple[Association, Association]:
    values, rows, ranked, clusters = data
    block = values[np.ix_(rows, columns)]
    return spearman(ranked.T, block, ranked=True), contrasts(clusters, block)


def features(subject: Subject, name: str, work: Work) -> Findings:
    """Describe the scores and the clusters by one assay."""
    assay, clusters = subject.cohort.assays[name], subject.clusters
    columns = fit_scaler(assay.values, assay.discovery, MAX_TESTED).columns
    if len(columns) == 0:
        return Findings()
    rows = np.flatnonzero(assay.measured)
    blocks = np.array_split(columns, -(-len(rows) * len(columns) // _BLOCK_ELEMENTS))
    data = assay.values, rows, ranks(subject.scores.to_numpy()[rows].T), clusters[rows]
    calls = [partial(_associate, columns=block) for block in blocks]
    by_score, by_cluster = (
        Association(*map(np.hstack, zip(*parts, strict=True)))
        for parts in zip(*work.calls(f"features of {name}", calls, data), strict=True)
    )
    tested = _Tested(assay, rows, columns)
    markers = _markers(tested, by_cluster, clusters)
    tables = {"score_features": _correlations(tested, by_score, subject.scores), "markers": markers}
    if not markers.empty:
        tables["marker_heatmap"] = _heatmap(assay, markers, subject)
    statistics = dict(zip(np.unique(clusters[rows]), by_cluster.t, strict=True))
    lists = [
        _Listed({"cluster": n, "direction": way}, listed, (clusters == n) * 1.0, statistics[n])
        for (n, way), listed in markers.groupby(["cluster", "direction"])["feature"]
    ]
    found = _enriched_sets(assay, evenly(rows, clusters), columns, lists, subject.cohort.gene_sets)
    if found is not None:
        tables["enrichment"] = found
    return Findings(tables).with_column("assay", name)


def variance_explained(subject: Subject, name: str) -> Findings:
    """Return the share of an assay's variance that each score explains alone, and the clusters."""
    assay = subject.cohort.assays[name]
    scaler = fit_scaler(assay.values, np.ones(len(assay.features), bool), MAX_TESTED)
    if len(scaler.columns) == 0:
        return Findings()
    rows = np.flatnonzero(assay.measured)
    scores = directions(standardise(subject.scores.to_numpy(np.float32)[rows]).T)
    groups = subject.clusters[rows]
    members = directions((groups == np.unique(groups)[:, None]).astype(np.float32))
    axes, explained, total = np.vstack([scores, members]), 0.0, 0.0
    n_blocks = -(-len(rows) * len(scaler.columns) // _BLOCK_ELEMENTS)
    for block in np.array_split(np.arange(len(scaler.columns)), n_blocks):
        values = assay.values[np.ix_(rows, scaler.columns[block])]
        centred = np.nan_to_num(values - scaler.centre[block].astype(np.float32), copy=False)
        explained += np.square(axes @ centred).sum(axis=1, dtype=float)
        total += np.square(centred).sum(dtype=float)
    by_score, by_cluster = np.split(np.divide(explained, total), [len(scores)])
    tables = {
        "variance_explained": pd.DataFrame(
            {"score": subject.scores.columns, "r_squared": by_score}
        ),
        "variance_explained_total": pd.DataFrame({"r_squared": [by_cluster.sum()]}),
    }
    return Findings(tables).with_column("assay", name)


def strongest(t: np.ndarray, listed: np.ndarray, limit: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows and columns of each row's `limit` largest listed statistics, best first."""
    order = leading(np.abs(t) * listed, limit)
    rows, places = np.nonzero(np.take_along_axis(listed, order, axis=1))
    return rows, order[rows, places]


def _correlations(tested: _Tested, found: Association, scores: pd.DataFrame) -> pd.DataFrame:
    rows, columns = strongest(found.t, found.below(CORRELATION_LEVEL), MAX_PER_SCORE)
    rho = found.effect[rows, columns].astype(float)
    return pd.DataFrame(
        {"score": scores.columns[rows], "feature": tested.names(columns), "rho": rho}
    )


def _markers(tested: _Tested, found: Association, clusters: np.ndarray) -> pd.DataFrame:
    listed = np.array([q_values(row) for row in found.p_values]) < MARKER_LEVEL
    in_log2 = tested.assay.recipe.scale in _LOG2_SCALES
    tables = []
    for direction, side in (("up", found.t > 0), ("down", found.t < 0)):
        rows, columns = strongest(found.t, listed & side, MAX_MARKERS)
        numbers, difference = np.unique(clusters[tested.rows])[rows], found.effect[rows, columns]
        mean = np.empty(len(rows))
        for number in np.unique(numbers):
            cells = np.ix_(clusters == number, tested.columns[columns[numbers == number]])
            mean[numbers == number] = moments(tested.assay.values[cells]).mean
        table = {
            "cluster": numbers,
            "direction": direction,
            **feature_labels(tested.assay, tested.columns[columns]).to_dict("series"),
            "difference": difference,
            "t": found.t[rows, columns],
            "mean": mean,
            "mean_rest": mean - difference,
            "log2_fold_change": difference if in_log2 else np.nan,
        }
        tables.append(pd.DataFrame(table))
    return pd.concat(tables).sort_values("cluster", kind="stable")


def _heatmap(assay: Assay, markers: pd.DataFrame, subject: Subject) -> pd.DataFrame:
    """Return z-scores of each cluster's strongest markers, for patients spread over the clusters.

    A feature is shown once, and for a cluster in which it is up if there is one.
    """
    ordered = markers.sort_values("t", key=np.abs, ascending=False, kind="stable")
    best = ordered.groupby("cluster").head(4 * HEATMAP_MARKERS)
    best = best.sort_values("direction", ascending=False, kind="stable").drop_duplicates("feature")
    shown = best.groupby("cluster").head(HEATMAP_MARKERS).sort_values("cluster", kind="stable")
    clusters, samples = subject.clusters, np.array(subject.cohort.samples, object)
    order = np.argsort(clusters, kind="stable")
    rows = order[:: -(-len(order) // HEATMAP_PATIENTS)]
    values = assay.values[:, pd.Index(assay.features).get_indexer(shown["feature"])]
    patients = pd.DataFrame({"cluster": clusters[rows], "patient": np.arange(len(rows))})
    patients["sample"] = samples[rows]
    names = shown[["feature", "gene"]].assign(marker_of=shown["cluster"])
    return names.merge(patients, how="cross").assign(z=standardise(values)[rows].T.ravel())
