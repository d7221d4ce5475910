"""The methods that raypipe is set against, as their users run them.

Each gets the 2,000 most variable features of every assay, as raypipe's reader has logged and
normalised them. It returns a function from k to labels, and its own k.
"""

from collections.abc import Callable
from unittest.mock import patch

import numpy as np
from sklearn.cluster import KMeans, spectral_clustering
from sklearn.decomposition import PCA
from sklearn.metrics import silhouette_score
from sklearn.utils import check_array

from raypipe.clustering.consensus import consensus, scaled_beta
from raypipe.clustering.snmf import factorise
from raypipe.data.cohort import Cohort
from tests.support.maui_reference import mofa_factors

Cut = Callable[[int], np.ndarray]
KS = range(2, 11)
FEATURES, DIMENSIONS, NMF_RUNS = 2000, 10, 10


def views(cohort: Cohort) -> list[np.ndarray]:
    """Return each assay's most variable features, centred, with 0 in the gaps."""
    found = []
    for assay in cohort.assays.values():
        values = assay.values[:, assay.discovery].astype(float)
        values = np.nan_to_num(values - np.nanmean(values, axis=0))
        found.append(values[:, np.argsort(-values.var(axis=0))[:FEATURES]])
    return found


def _k_means(points: np.ndarray, seed: int) -> tuple[Cut, int]:
    labels = {k: KMeans(k, n_init=20, random_state=seed).fit_predict(points) for k in KS}
    return labels.__getitem__, max(KS, key=lambda k: silhouette_score(points, labels[k]))


def _balanced(assays: list[np.ndarray]) -> np.ndarray:
    return np.hstack([values / np.linalg.norm(values, 2) for values in assays])


def pca(assays: list[np.ndarray], seed: int) -> tuple[Cut, int]:
    """Ten components of the assays, each divided by its first singular value; k by silhouette."""
    return _k_means(PCA(DIMENSIONS, random_state=seed).fit_transform(_balanced(assays)), seed)


def mofa(assays: list[np.ndarray], seed: int) -> tuple[Cut, int]:
    """Ten factors of mofapy2, then k-means; k by silhouette."""
    return _k_means(mofa_factors(assays, ["gaussian"] * len(assays), DIMENSIONS), seed)


def snf(assays: list[np.ndarray], seed: int) -> tuple[Cut, int]:
    """snfpy with its defaults, then spectral clustering; k by its eigengap."""
    from snf import compute

    def checked(array: np.ndarray, force_all_finite: bool = True, **options: bool) -> np.ndarray:
        # scikit-learn has since renamed this option.
        return check_array(array, ensure_all_finite=force_all_finite, **options)

    with patch.object(compute, "check_array", checked):
        affinities = [compute.make_affinity(values) for values in assays]
        fused = compute.snf(affinities) if assays[1:] else affinities[0]
        chosen = int(compute.get_n_clusters(fused, KS)[0])
    return lambda k: spectral_clustering(fused, n_clusters=k, random_state=seed), chosen


def snmf(assays: list[np.ndarray], seed: int) -> tuple[Cut, int]:
    """Consensus sparse NMF of the shifted features; k by cophenetic correlation.

    It is raypipe's solver, which reaches the objective of R's NMF, with β scaled to the data.
    """
    matrix = _balanced(assays).T
    matrix = matrix - matrix.min(axis=1, keepdims=True)
    seeds, cuts = range(seed * NMF_RUNS, (seed + 1) * NMF_RUNS), {}
    for k in KS:
        fits = factorise(matrix, k, scaled_beta(matrix), seeds, tolerance=1e-4, max_iterations=300)
        cuts[k] = consensus(fits.labels(unit_basis=True), k)
    return lambda k: cuts[k].labels, max(KS, key=lambda k: cuts[k].cophenetic)


PEERS = {"mofapy2": mofa, "snfpy": snf, "PCA, k-means": pca, "plain sNMF": snmf}
