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

_MARKERS = {
    "immune": "PTPRC CD2 CD3D CD3E CD247 CD8A CD27 CD37 CD48 CD52 CD53 CD74 CD79A CD86 CCL5 CORO1A "
    "CXCL9 GZMA GZMK HLA-DRA IL2RG ITGB2 LAPTM5 LCK LCP2 NKG7 PRF1 TYROBP",
    "stromal": "ACTA2 ASPN BGN CDH11 COL1A1 COL1A2 COL3A1 COL5A1 COL5A2 COL6A2 COL6A3 DCN FAP FBN1 "
    "LUM MMP2 PDGFRB POSTN SFRP2 SPARC SULF1 TAGLN THBS2 VCAN",
    "proliferation": "ASPM AURKA AURKB BIRC5 BUB1 CCNA2 CCNB1 CCNB2 CDC20 CDK1 CENPF CEP55 FOXM1 "
    "KIF11 MCM2 MELK MKI67 NDC80 PCNA PLK1 RRM2 TOP2A TPX2 TYMS UBE2C",
}
MARKERS: GeneSets = {name: genes.split() for name, genes in _MARKERS.items()}
"""Canonical markers of leukocytes, fibroblasts and the cell cycle. The lists are model-compiled."""

MIN_MARKERS = 5


class SetScores(NamedTuple):
    """Gene sets in one assay. `values` is ``(n_samples, len(names))``, NaN where unmeasured."""

    assay: str
    names: pd.Index
    n_features: np.ndarray
    values: np.ndarray


def set_scores(cohort: Cohort, name: str, sets: GeneSets, min_features: int) -> SetScores | None:
    """Return the mean z-score of each set with enough features that vary, if there is such."""
    assay = cohort.assays[name]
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
    return SetScores(name, names, np.bincount(codes), np.vstack(means))


def activity_assays(cohort: Cohort) -> list[str]:
    """Return the assays in which more of a gene means a more active gene, the best first."""
    ranks = ((assay.traits.activity_rank, name) for name, assay in cohort.assays.items())
    return [name for _, name in sorted(pair for pair in ranks if pair[0] is not None)]


def score_markers(cohort: Cohort) -> SetScores | None:
    """Score immune cells, stroma and proliferation, where enough of their markers are measured."""
    found = (set_scores(cohort, name, MARKERS, MIN_MARKERS) for name in activity_assays(cohort))
    return next(filter(None, found), None)


def _scaler(assay: Assay, links: pd.DataFrame) -> Scaler:
    """Return the scaler of the linked features that vary."""
    linked = np.unique(links["feature"].to_numpy(int))
    scaler = fit_scaler(assay.values[:, linked], np.ones(len(linked), bool), len(linked))
    return scaler._replace(columns=linked[scaler.columns])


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
    drawn = random_scores(assay.values, _scaler(assay, own_genes(assay)), steps, rng)
    found = np.stack([differences(clusters, scores) for scores in drawn], axis=-1)
    limits = np.quantile(found, [0.025, 0.975], axis=1)
    return np.apply_along_axis(lambda at: np.interp(np.log(sizes), np.log(steps), at), 2, limits)


def gene_set_activity(cohort: Cohort, clusters: np.ndarray, own: GeneSets, seed: int) -> Findings:
    """Score each sample and describe each cluster by gene sets, markers and its `own` signatures.

    The clusters are described by the gene sets in every assay of genes. All else comes from the
    best assay that reaches any of its sets.
    """
    best = activity_assays(cohort)
    sets = {
        name: set_scores(cohort, name, cohort.gene_sets, MIN_FEATURES) for name in cohort.assays
    }
    signatures = (set_scores(cohort, name, own, 1) for name in [*best, *cohort.assays] if own)
    signed, markers = next(filter(None, signatures), None), score_markers(cohort)
    by_sample = {
        "gene_set_scores": next(filter(None, map(sets.get, best)), None),
        "marker_scores": markers,
        "signature_scores": signed,
    }
    by_cluster = [("activity", scores) for scores in sets.values()]
    by_cluster += [("marker_score_activity", markers), ("signature_activity", signed)]
    parts = [{title: _by_sample(one, cohort)} for title, one in by_sample.items() if one]
    parts += [{title: _by_cluster(one, clusters, cohort, seed)} for title, one in by_cluster if one]
    absent = [name for name in own if not signed or name not in signed.names]
    warnings = [
        note("signatures_without_score", n=len(absent), pathway=name) for name in absent[:1]
    ]
    return Findings.merge([*map(Findings, parts), Findings(warnings=warnings)])


def _by_sample(scores: SetScores, cohort: Cohort) -> pd.DataFrame:
    columns = [f"{name} (signature)" if name == "sample" else name for name in scores.names]
    table = pd.DataFrame(scores.values.astype(float), columns=columns)
    table.insert(0, "sample", cohort.samples)
    return table


def _by_cluster(scores: SetScores, clusters: np.ndarray, cohort: Cohort, seed: int) -> pd.DataFrame:
    low, high = random_range(cohort.assays[scores.assay], clusters, scores.n_features, seed)
    means = pd.DataFrame(scores.values).groupby(clusters).mean()
    return pd.DataFrame(
        {
            "cluster": means.index.repeat(len(scores.names)),
            "assay": scores.assay,
            "gene_set": np.tile(scores.names, len(means)),
            "n_features": np.tile(scores.n_features, len(means)),
            "mean_z": means.to_numpy(float).ravel(),
            "difference": differences(clusters, scores.values).ravel(),
            "random_low": low.ravel(),
            "random_high": high.ravel(),
        }
    ).dropna(subset="mean_z")
