"""Gene-set activity: the mean z-score of a set's features, beside that of random sets."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from raypipe.data.cohort import Assay, Cohort, own_genes
from raypipe.execution.work import Work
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
    if own_genes(assay).empty:
        return None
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
    sizes, standard = np.bincount(codes), map(scaler.standardise, row_blocks(assay.values))
    with np.errstate(invalid="ignore"):
        means = [np.divide(*_sums(z, matrix, sizes)) for z in standard]
    return SetScores(name, names, sizes, np.vstack(means))


def _sums(z: np.ndarray, sets: sparse.csr_array, sizes: np.ndarray) -> np.ndarray:
    """Return each sample's sum over each set and the number of its terms, and spoil `z`."""
    gaps = np.isnan(z)
    z[gaps], partly = 0, gaps.any(axis=1) & ~gaps.all(axis=1)
    counts = np.outer(~gaps.all(axis=1), sizes).astype(np.float32)
    if partly.any():
        counts[partly] = ~gaps[partly] @ sets
    return np.stack([z @ sets, counts])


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
    if 2 * len(linked) > len(assay.features):  # Then a copy would cost more than it saves.
        return fit_scaler(assay.values, np.isin(range(len(assay.features)), linked), len(linked))
    scaler = fit_scaler(assay.values[:, linked], np.ones(len(linked), bool), len(linked))
    return scaler._replace(columns=linked[scaler.columns])


def _size_steps(sizes: np.ndarray) -> np.ndarray:
    """Return a few sizes that span `sizes`, close enough to interpolate between."""
    steps = np.log(sizes.max() / sizes.min()) / np.log(_GROWTH)
    return np.unique(np.geomspace(sizes.min(), sizes.max(), int(steps) + 2).round().astype(int))


def _random_scores(
    values: np.ndarray, scaler: Scaler, sizes: np.ndarray, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """Yield the mean z-scores of random sets of the scaler's features, for blocks of samples.

    Each draw grows through the rising `sizes`, so all of them cost no more than the largest. A
    block has a column for each size and draw, NaN where a sample has none of that set's features.
    """
    n_features, largest = len(scaler.columns), sizes[-1]
    drawn = np.array([rng.choice(n_features, largest, replace=False) for _ in range(DRAWS)])
    step = sizes.searchsorted(np.arange(largest), side="right")
    cells = drawn.ravel(), (step * DRAWS + np.arange(DRAWS)[:, None]).ravel()
    added = sparse.csr_array(
        (np.ones(drawn.size, np.float32), cells), shape=(n_features, len(sizes) * DRAWS)
    )
    lengths = np.diff(sizes, prepend=0).repeat(DRAWS)
    for block in row_blocks(values):
        parts = _sums(scaler.standardise(block), added, lengths)
        with np.errstate(invalid="ignore"):
            means = np.divide(*parts.reshape(2, len(block), len(sizes), DRAWS).cumsum(axis=2))
        yield means.reshape(len(block), -1)


def cluster_sums(members: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return each cluster's counts, totals and squares, which add up over blocks of patients."""
    gaps = np.isnan(values)
    filled = np.where(gaps, 0, values).astype(float)
    return np.stack([members @ ~gaps, members @ filled, members @ filled**2])


def differences_of_sums(sums: np.ndarray, least_spread: float = 0) -> np.ndarray:
    """Return `differences` from `cluster_sums`. It is 0 with under two values on a side."""
    counts, totals, squares = sums
    n, total = counts.sum(axis=0), totals.sum(axis=0)
    with np.errstate(invalid="ignore", divide="ignore"):
        spread = np.sqrt(squares.sum(axis=0) / n - (total / n) ** 2)
        found = (totals / counts - (total - totals) / (n - counts)) / spread
    return np.where((np.minimum(counts, n - counts) >= 2) & (spread > least_spread), found, 0)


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
    members, start, sums = (clusters == np.unique(clusters)[:, None]).astype(float), 0, 0
    for scores in _random_scores(assay.values, _scaler(assay, own_genes(assay)), steps, rng):
        sums += cluster_sums(members[:, start : (start := start + len(scores))], scores)
    found = differences_of_sums(np.array(sums)).reshape(len(members), len(steps), DRAWS)
    limits = np.quantile(found, [0.025, 0.975], axis=2)
    return np.apply_along_axis(lambda at: np.interp(np.log(sizes), np.log(steps), at), 2, limits)


def gene_set_activity(
    cohort: Cohort, clusters: np.ndarray, own: GeneSets, seed: int, work: Work
) -> Findings:
    """Score each sample and describe each cluster by gene sets, markers and its `own` signatures.

    The clusters are described by the gene sets in every assay of genes. All else comes from the
    best assay that reaches any of its sets.
    """
    best, describe = activity_assays(cohort), partial(_describe, clusters=clusters, seed=seed)
    calls = [partial(describe, assays=[name]) for name in cohort.assays]
    calls.append(partial(describe, assays=best, sets=MARKERS, least=MIN_MARKERS))
    calls.append(partial(describe, assays=[*best, *cohort.assays], sets=own, least=1))
    *found, markers, signed = work.calls("gene set activity", calls, cohort)
    sets = dict(zip(cohort.assays, found, strict=True))
    by_sample = {
        "gene_set_scores": next(filter(None, map(sets.get, best)), None),
        "marker_scores": markers,
        "signature_scores": signed,
    }
    by_cluster = [("activity", one) for one in found]
    by_cluster += [("marker_score_activity", markers), ("signature_activity", signed)]
    parts = [{title: _by_sample(one[0], cohort)} for title, one in by_sample.items() if one]
    parts += [{title: one[1]} for title, one in by_cluster if one]
    absent = [name for name in own if not signed or name not in signed[0].names]
    warnings = [
        note("signatures_without_score", n=len(absent), pathway=name) for name in absent[:1]
    ]
    return Findings.merge([*map(Findings, parts), Findings(warnings=warnings)])


def _describe(
    cohort: Cohort,
    clusters: np.ndarray,
    seed: int,
    assays: list[str],
    sets: GeneSets | None = None,
    least: int = MIN_FEATURES,
) -> tuple[SetScores, pd.DataFrame] | None:
    """Score `sets`, or else the study's gene sets, in the first of `assays` that reaches any."""
    sets = cohort.gene_sets if sets is None else sets
    found = (set_scores(cohort, name, sets, least) for name in assays if sets)
    scores = next(filter(None, found), None)
    return scores and (scores, _by_cluster(scores, clusters, cohort, seed))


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
