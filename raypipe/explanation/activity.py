"""Gene-set activity: the mean z-score of a set's features, beside that of random sets."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from raypipe.data.cohort import Assay, Cohort, own_genes
from raypipe.notes import note
from raypipe.stats.ranks import contrasts
from raypipe.stats.scaling import Scaler, fit_scaler, moments, row_blocks
from raypipe.stats.seeds import generator
from raypipe.storage.records import Findings

MIN_FEATURES = 3
DRAWS, _GROWTH = 200, 1.5

GeneSets = Mapping[str, Sequence[str]]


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


class SetScores(NamedTuple):
    """Gene sets in one assay. `values` is ``(n_samples, len(names))``, NaN where unmeasured."""

    names: pd.Index
    n_features: np.ndarray
    values: np.ndarray


def set_scores(assay: Assay, sets: GeneSets, min_features: int) -> SetScores | None:
    """Return the mean z-score of each set with enough features that vary, if there is such."""
    members = pd.Series(sets, dtype=object, name="gene").explode().rename_axis("set").reset_index()
    links = members.merge(own_genes(assay))[["set", "feature"]].drop_duplicates()
    scaler = _scaler(assay, links)
    links = links[links["feature"].isin(scaler.columns)]
    links = links[links.groupby("set")["feature"].transform("size") >= min_features]
    if links.empty:
        return None
    codes, names = pd.factorize(links["set"])
    cells = np.ones(len(links), np.float32), (scaler.columns.searchsorted(links["feature"]), codes)
    matrix = sparse.csr_array(cells, shape=(len(scaler.columns), len(names)))
    standard = map(scaler.standardise, row_blocks(assay.values))
    with np.errstate(invalid="ignore"):
        means = [np.nan_to_num(z) @ matrix / (~np.isnan(z) @ matrix) for z in standard]
    return SetScores(names, np.bincount(codes), np.vstack(means))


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
    drawn = random_scores(assay.values, _scaler(assay, own_genes(assay)), steps, rng)
    found = np.stack([differences(clusters, scores) for scores in drawn], axis=-1)
    limits = np.quantile(found, [0.025, 0.975], axis=1)
    return np.apply_along_axis(lambda at: np.interp(np.log(sizes), np.log(steps), at), 2, limits)


def gene_set_activity(cohort: Cohort, clusters: np.ndarray, seed: int) -> Findings:
    """Describe the clusters by every gene set in every assay of genes."""
    found = {n: set_scores(a, cohort.gene_sets, MIN_FEATURES) for n, a in cohort.assays.items()}
    return Findings.merge(
        Findings({"activity": _by_cluster(scores, clusters, cohort, name, seed)})
        for name, scores in found.items()
        if scores
    )


def signatures(cohort: Cohort, clusters: np.ndarray, sets: GeneSets, seed: int) -> Findings:
    """Score the user's signatures in the assay that is best for it, of those that reach any."""
    parts, scored = [], pd.Index([])
    for name in sorted(cohort.assays, key=lambda name: preference(cohort.assays[name])):
        if scores := set_scores(cohort.assays[name], sets, 1):
            scored = scores.names
            columns = [f"{n} (signature)" if n == "sample" else n for n in scored]
            table = pd.DataFrame(scores.values.astype(float), columns=columns)
            table.insert(0, "sample", cohort.samples)
            by_cluster = _by_cluster(scores, clusters, cohort, name, seed)
            parts.append(Findings({"signature_scores": table, "signature_activity": by_cluster}))
            break
    if absent := [name for name in sets if name not in scored]:
        warning = note("signatures_without_score", n=len(absent), pathway=absent[0])
        parts.append(Findings(warnings=[warning]))
    return Findings.merge(parts)


def preference(assay: Assay) -> float:
    """Rank the assays in which more of a gene means more activity, from 0, before all others."""
    return np.inf if assay.traits.activity_rank is None else assay.traits.activity_rank


def _scaler(assay: Assay, links: pd.DataFrame) -> Scaler:
    """Return the scaler of the linked features that vary."""
    linked = np.unique(links["feature"].to_numpy(int))
    scaler = fit_scaler(assay.values[:, linked], np.ones(len(linked), bool), len(linked))
    return scaler._replace(columns=linked[scaler.columns])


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
