"""Gene-set activity: the mean z-score of a set's features, beside that of random sets."""

import numpy as np
import pandas as pd
from scipy import sparse

from raypipe.data.cohort import Assay, Cohort, own_genes
from raypipe.data.gene_scores import (
    MARKERS,
    MIN_MARKERS,
    GeneSets,
    SetScores,
    activity_assays,
    best_scores,
    linked_scaler,
    set_scores,
)
from raypipe.notes import note
from raypipe.stats.ranks import contrasts
from raypipe.stats.scaling import Scaler, moments, row_blocks
from raypipe.stats.seeds import generator
from raypipe.storage.records import Findings

MIN_FEATURES = 3
DRAWS, _GROWTH = 200, 1.5


def _size_steps(sizes: np.ndarray) -> np.ndarray:
    """Return a few sizes that span `sizes`, close enough to interpolate between."""
    steps = np.log(sizes.max() / sizes.min()) / np.log(_GROWTH)
    return np.unique(np.geomspace(sizes.min(), sizes.max(), int(steps) + 2).round().astype(int))


def random_scores(
    values: np.ndarray, scaler: Scaler, sizes: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return the mean z-scores of random sets of the scaler's features.

    Each draw grows through the rising `sizes`, so all of them cost no more than the largest.

    Returns
    -------
    Shape ``(len(sizes), n_samples, DRAWS)``, NaN where a sample has none of a set's features.
    """
    n_features, largest = len(scaler.columns), sizes[-1]
    drawn = np.array([rng.choice(n_features, largest, replace=False) for _ in range(DRAWS)])
    step = sizes.searchsorted(np.arange(largest), side="right")
    cells = drawn.ravel(), (step * DRAWS + np.arange(DRAWS)[:, None]).ravel()
    added = sparse.csr_array(
        (np.ones(drawn.size, np.float32), cells), shape=(n_features, len(sizes) * DRAWS)
    )

    def totals(block: np.ndarray) -> np.ndarray:
        return (block @ added).reshape(len(block), len(sizes), DRAWS).cumsum(axis=1)

    standard = map(scaler.standardise, row_blocks(values))
    with np.errstate(invalid="ignore"):
        means = [totals(np.nan_to_num(z)) / totals(~np.isnan(z)) for z in standard]
    return np.vstack(means).swapaxes(0, 1)


def differences(clusters: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return each cluster's mean less the rest's, in standard deviations of the whole column."""
    spread = np.sqrt(moments(values).variance)
    return contrasts(clusters, values).effect / np.where(spread > 0, spread, np.inf)


def random_range(assay: Assay, clusters: np.ndarray, sizes: np.ndarray, seed: int) -> np.ndarray:
    """Return the limits of the middle 95% of the differences of random sets of these sizes.

    The sets are drawn from all features that measure a gene and vary.

    Returns
    -------
    Shape ``(2, n_clusters, len(sizes))``.
    """
    steps, rng = _size_steps(sizes), generator(seed, "explain", "random sets")
    drawn = random_scores(assay.values, linked_scaler(assay, own_genes(assay)), steps, rng)
    found = np.stack([differences(clusters, scores) for scores in drawn], axis=-1)
    limits = np.quantile(found, [0.025, 0.975], axis=1)
    return np.apply_along_axis(lambda at: np.interp(np.log(sizes), np.log(steps), at), 2, limits)


def gene_set_activity(cohort: Cohort, clusters: np.ndarray, seed: int) -> Findings:
    """Describe the clusters by every gene set in every assay of genes, and score each sample."""
    found = {n: set_scores(a, cohort.gene_sets, MIN_FEATURES) for n, a in cohort.assays.items()}
    parts = [
        Findings({"activity": _by_cluster(scores, clusters, cohort, name, seed)})
        for name, scores in found.items()
        if scores
    ]
    if best := next(filter(None, map(found.get, activity_assays(cohort))), None):
        parts.append(Findings({"gene_set_scores": _by_sample(best, cohort)}))
    return Findings.merge(parts)


def marker_scores(cohort: Cohort, clusters: np.ndarray, seed: int) -> Findings:
    """Score immune cells, stroma and proliferation, where enough of their markers are measured."""
    if not (found := best_scores(cohort, activity_assays(cohort), MARKERS, MIN_MARKERS)):
        return Findings()
    name, scores = found
    by_cluster = _by_cluster(scores, clusters, cohort, name, seed)
    return Findings(
        {"marker_scores": _by_sample(scores, cohort), "marker_score_activity": by_cluster}
    )


def signatures(cohort: Cohort, clusters: np.ndarray, sets: GeneSets, seed: int) -> Findings:
    """Score the user's signatures in the assay that is best for it, of those that reach any."""
    tables, scored = {}, pd.Index([])
    if found := best_scores(cohort, [*activity_assays(cohort), *cohort.assays], sets, 1):
        name, scores = found
        tables["signature_scores"], scored = _by_sample(scores, cohort), scores.names
        tables["signature_activity"] = _by_cluster(scores, clusters, cohort, name, seed)
    if absent := [name for name in sets if name not in scored]:
        warning = note("signatures_without_score", n=len(absent), pathway=absent[0])
        return Findings(tables, warnings=[warning])
    return Findings(tables)


def _by_sample(scores: SetScores, cohort: Cohort) -> pd.DataFrame:
    columns = [f"{name} (signature)" if name == "sample" else name for name in scores.names]
    table = pd.DataFrame(scores.values.astype(float), columns=columns)
    table.insert(0, "sample", cohort.samples)
    return table


def _by_cluster(
    scores: SetScores, clusters: np.ndarray, cohort: Cohort, assay: str, seed: int
) -> pd.DataFrame:
    low, high = random_range(cohort.assays[assay], clusters, scores.n_features, seed)
    means = pd.DataFrame(scores.values).groupby(clusters).mean()
    return pd.DataFrame(
        {
            "cluster": means.index.repeat(len(scores.names)),
            "assay": assay,
            "gene_set": np.tile(scores.names, len(means)),
            "n_features": np.tile(scores.n_features, len(means)),
            "mean_z": means.to_numpy(float).ravel(),
            "difference": differences(clusters, scores.values).ravel(),
            "random_low": low.ravel(),
            "random_high": high.ravel(),
        }
    ).dropna(subset="mean_z")
