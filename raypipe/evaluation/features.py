"""The features behind each score and each cluster, and the gene sets that they fall in.

These features shaped the scores and clusters, so tests on them are circular. The paper's nominal
thresholds only choose what is listed, and the tables give effects without p-values.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.stats import false_discovery_control

from raypipe.data.cohort import Assay, Cohort, feature_labels
from raypipe.evaluation import LEVEL, Subject
from raypipe.stats.group_tests import over_representation
from raypipe.stats.ranks import Association, contrasts, leading, spearman
from raypipe.stats.scaling import directions, fit_scaler, standardise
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


def enriched_sets(
    assay: Assay, columns: np.ndarray, lists: pd.DataFrame, gene_sets: Mapping[str, list[str]]
) -> pd.DataFrame | None:
    """Test lists of features against the genes of the `columns` that they were chosen from.

    `lists` has the column ``feature``; its other columns tell the lists apart.
    """
    links = assay.genes[assay.genes["feature"].isin(columns)]
    genes, background = pd.factorize(links["gene"])
    members = pd.Series(gene_sets, dtype=object).explode()
    members = members[members.isin(background)]
    members = members[members.groupby(level=0).transform("nunique") >= MIN_SET_SIZE]
    if members.empty or lists.empty:
        return None
    rows, names = pd.factorize(members.index)
    cells = (np.ones(len(rows), dtype=bool), (rows, background.get_indexer(members)))
    sets = sparse.csr_array(cells, shape=(len(names), len(background))).astype(int)
    cells = (np.ones(len(links), dtype=bool), (links["feature"], genes))
    linked = sparse.csr_array(cells, shape=(len(assay.features), len(background)))
    keys, features, tables = list(lists.columns.drop("feature")), pd.Index(assay.features), []
    for key, group in lists.groupby(keys):
        listed = linked[features.get_indexer(group["feature"])].sum(axis=0) > 0
        about = dict(zip(keys, key, strict=True)) | {"gene_set": names}
        table = pd.DataFrame(about | over_representation(sets, listed)._asdict())
        tables.append(table[table["p_value"] < LEVEL].sort_values("p_value", kind="stable"))
    return pd.concat(tables)


def prognostic_enrichment(
    cohort: Cohort, correlated: pd.DataFrame | None, relevant_scores: Mapping[str, list[str]]
) -> Findings:
    """Test the features that are `correlated` with each endpoint's most relevant scores."""
    if correlated is None:
        return Findings()
    parts = []
    for endpoint, scores in relevant_scores.items():
        relevant = correlated["score"].isin(scores[:MAX_PROGNOSTIC])
        for name, lists in correlated[relevant].groupby("assay"):
            assay = cohort.assays[str(name)]
            columns, lists = np.flatnonzero(assay.discovery), lists[["score", "feature"]]
            if (table := enriched_sets(assay, columns, lists, cohort.gene_sets)) is not None:
                part = Findings({"prognostic_enrichment": table}).with_column("assay", str(name))
                parts.append(part.with_column("endpoint", endpoint))
    return Findings.merge(parts)


class _Tested(NamedTuple):
    """An assay's varying discovery features, at `columns`, on the samples that have it."""

    assay: Assay
    rows: np.ndarray
    columns: np.ndarray

    def associate(
        self, method: Callable[[np.ndarray, np.ndarray], Association], other: np.ndarray
    ) -> Association:
        n_blocks = -(-len(self.rows) * len(self.columns) // _BLOCK_ELEMENTS)
        parts = [
            method(other[self.rows], self.assay.values[np.ix_(self.rows, block)])
            for block in np.array_split(self.columns, n_blocks)
        ]
        return Association(*(np.hstack(part) for part in zip(*parts, strict=True)))

    def names(self, positions: np.ndarray) -> np.ndarray:
        return np.array(self.assay.features)[self.columns[positions]]


def features(subject: Subject, name: str) -> Findings:
    """Describe the scores and the clusters by one assay."""
    assay = subject.cohort.assays[name]
    columns = fit_scaler(assay.values, assay.discovery, MAX_TESTED).columns
    if len(columns) == 0:
        return Findings()
    tested = _Tested(assay, np.flatnonzero(assay.measured), columns)
    markers = _markers(tested, subject.clusters)
    tables = {"score_features": _correlations(tested, subject.scores), "markers": markers}
    if not markers.empty:
        tables["marker_heatmap"] = _heatmap(assay, markers, subject)
    lists = markers[["cluster", "direction", "feature"]]
    if (enrichment := enriched_sets(assay, columns, lists, subject.cohort.gene_sets)) is not None:
        tables["enrichment"] = enrichment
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
    rows, ranks = np.nonzero(np.take_along_axis(listed, order, axis=1))
    return rows, order[rows, ranks]


def _correlations(tested: _Tested, scores: pd.DataFrame) -> pd.DataFrame:
    found = tested.associate(spearman, scores.to_numpy(float))
    rows, columns = strongest(found.t, found.below(CORRELATION_LEVEL), MAX_PER_SCORE)
    rho = found.effect[rows, columns].astype(float)
    return pd.DataFrame(
        {"score": scores.columns[rows], "feature": tested.names(columns), "rho": rho}
    )


def _markers(tested: _Tested, clusters: np.ndarray) -> pd.DataFrame:
    found = tested.associate(contrasts, clusters)
    listed = false_discovery_control(found.p_values, axis=1) < MARKER_LEVEL
    in_log2 = tested.assay.recipe.scale in _LOG2_SCALES
    tables = []
    for direction, side in (("up", found.t > 0), ("down", found.t < 0)):
        rows, columns = strongest(found.t, listed & side, MAX_MARKERS)
        numbers, difference = np.unique(clusters[tested.rows])[rows], found.effect[rows, columns]
        values = tested.assay.values[:, tested.columns[columns]]
        mean = np.nanmean(np.where(clusters[:, None] == numbers, values, np.nan), 0, float)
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
