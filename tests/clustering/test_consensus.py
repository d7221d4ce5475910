from itertools import pairwise

import numpy as np
import pytest
from scipy.cluster import hierarchy
from scipy.spatial.distance import cdist, pdist, squareform
from sklearn.metrics import adjusted_rand_score, jaccard_score, silhouette_score

from raypipe.clustering.consensus import (
    accumulate,
    agreement,
    consensus,
    consensus_matrix,
    cosine_silhouettes,
    descriptive_features,
    draw_subsets,
    stability,
)
from raypipe.clustering.partition import Assigner, fit_centroids


def noisy_runs(k, seed):
    rng = np.random.default_rng(seed)
    truth = np.arange(40) % k
    return np.where(rng.random((301, 40)) < 0.3, rng.integers(k, size=(301, 40)), truth)


@pytest.mark.parametrize("k", [2, 5])
def test_consensus_and_its_statistics_agree_with_scipy_and_scikit_learn(k):
    runs = np.repeat(noisy_runs(k, seed=k), [1, 3] * 150 + [1], axis=0)
    distances = pdist(runs.T, "hamming")
    tree = hierarchy.average(distances)

    found = consensus(runs, k)

    np.testing.assert_allclose(consensus_matrix(runs), 1 - squareform(distances), atol=1e-6)
    assert adjusted_rand_score(found.labels, hierarchy.fcluster(tree, k, "maxclust")) == 1
    assert found.cophenetic == pytest.approx(hierarchy.cophenet(tree, distances)[0], abs=1e-4)
    expected = silhouette_score(squareform(distances), found.labels, metric="precomputed")
    assert found.silhouette == pytest.approx(expected, abs=1e-5)


def test_runs_that_all_agree_give_their_own_clusters_and_no_more():
    runs = np.tile([0, 0, 1, 1, 2, 2, 2, 3], (5, 1))

    assert adjusted_rand_score(consensus(runs, 4).labels, runs[0]) == 1
    assert consensus(runs, 6).labels.max() == 3
    assert consensus(np.zeros((5, 8), int), 3).labels.max() == 0


def test_cosine_silhouette_agrees_with_scikit_learn():
    rng = np.random.default_rng(0)
    labels = np.append(rng.integers(3, size=50), 3)
    points = rng.normal(size=(4, 6))[labels] + rng.normal(size=(51, 6))
    expected = silhouette_score(points, labels, metric="cosine")
    assert cosine_silhouettes(points, labels).mean() == pytest.approx(expected)


def test_descriptive_features_end_at_the_first_that_belongs_elsewhere():
    basis = np.array([[9, 1], [7, 8], [6, 0], [0, 5], [0, 0]], float)
    assert [features.tolist() for features in descriptive_features(basis)] == [[0], [1, 3]]


def test_an_assigner_of_centroids_alone_gives_their_cosines():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(30, 5))
    centroids = fit_centroids(points, np.arange(30) % 3)
    np.testing.assert_allclose(
        Assigner.from_parts({"centroids": centroids}).similarities(points),
        1 - cdist(points, centroids, "cosine"),
        atol=1e-12,
    )


def test_a_large_cohort_gets_the_cut_that_all_its_pairs_would_give(monkeypatch):
    rng, truth = np.random.default_rng(0), np.random.default_rng(1).integers(3, size=300)
    runs = np.where(rng.random((40, 300)) < 0.3, rng.integers(3, size=(40, 300)), truth)
    whole = consensus(runs, 3)

    monkeypatch.setattr("raypipe.clustering.consensus.MOST_PAIRED", 70)
    thinned = consensus(runs, 3)

    assert len(set(zip(whole.labels, thinned.labels, strict=True))) == 3
    assert thinned.cophenetic == pytest.approx(whole.cophenetic, abs=0.02)


def test_stability_ignores_how_a_resample_numbers_its_clusters():
    rng, labels = np.random.default_rng(0), np.arange(90) % 3
    noisy = np.where(rng.random((30, 90)) < 0.2, rng.integers(3, size=(30, 90)), labels)
    renamed = np.array([rng.permutation(3)[run] for run in noisy])

    found = stability(labels, renamed)

    expected = np.mean([jaccard_score(labels, run, average=None) for run in noisy], axis=0)
    assert found.jaccard == pytest.approx(expected)
    assert found.confidence == pytest.approx((noisy == labels).mean(axis=0))


@pytest.mark.parametrize(("n_samples", "drawn"), [(50, 40), (10_000, 2000)])
def test_a_resample_holds_no_patient_twice(n_samples, drawn):
    subsets = draw_subsets(np.random.default_rng(0), 3, n_samples)

    assert [len(set(subset)) for subset in subsets] == [drawn] * 3


def test_agreement_is_the_adjusted_rand_index_of_scikit_learn():
    runs = noisy_runs(4, seed=0)[:6]

    with_first = np.mean([adjusted_rand_score(runs[0], run) for run in runs[1:]])
    in_pairs = np.mean([adjusted_rand_score(*pair) for pair in pairwise(runs)])

    assert agreement(runs[0], runs[1:]) == pytest.approx(with_first)
    assert agreement(runs[1:], runs[:-1]) == pytest.approx(in_pairs)


@pytest.mark.parametrize("linked", [np.arange(40), np.arange(17)], ids=["all", "some"])
def test_partitions_of_other_k_accumulate_to_the_groups_that_they_share(linked):
    rng, truth = np.random.default_rng(0), np.arange(40) % 4
    coarser = np.array([rng.permutation(4)[truth] // 2 for _ in range(30)])
    finer = 2 * truth + rng.integers(2, size=(30, 40))

    (found,) = accumulate([(1.0, coarser), (1.0, finer)], [4], linked)

    assert adjusted_rand_score(found, truth) == 1
