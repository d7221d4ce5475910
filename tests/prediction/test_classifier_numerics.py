from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.distance import mahalanobis
from scipy.stats import f_oneway, hypergeom, multivariate_normal
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.neighbors import NearestNeighbors

from raypipe.prediction import discriminant
from raypipe.prediction.discriminant import fit_statistics
from raypipe.prediction.platforms import likeness
from raypipe.prediction.stage import recovery
from raypipe.prediction.training import in_group_proportions


def draw(n, width, k, seed=0):
    """Return samples, their classes, the true loadings and the fitted model."""
    rng, classes = np.random.default_rng(seed), np.arange(n) % k
    loadings = rng.normal(0, 0.5, (width, 3))
    values = rng.normal(size=(k, width))[classes] + rng.normal(size=(n, 3)) @ loadings.T
    values = (values + rng.normal(size=(n, width))).astype(np.float32)
    members = classes == np.arange(k)[:, None]
    model = fit_statistics([values], np.zeros(width), np.ones(width), members)
    return values, classes, loadings, model


def covariance(loadings, noise):
    return loadings @ loadings.T + np.diag(noise)


def test_the_f_ratio_is_scipys():
    values, classes, _, model = draw(90, 40, 3)

    expected = f_oneway(*(values[classes == k] for k in range(3))).statistic

    np.testing.assert_allclose(model.f_ratio, expected, rtol=0.04)


@pytest.mark.parametrize("seed", range(3))
def test_the_factors_are_nearer_the_truth_than_the_samples_covariance(seed):
    values, classes, loadings, model = draw(60, 400, 2, seed)
    truth, found = covariance(loadings, np.ones(400)), covariance(model.loadings, model.noise)
    sample = np.cov((values - model.centroids[classes]).T)

    assert model.loadings.any(axis=0).sum() in (3, 4, 5)
    assert np.linalg.norm(found - truth) < np.linalg.norm(sample - truth)


def test_a_discriminant_of_some_features_is_their_normal_likelihood(monkeypatch):
    monkeypatch.setattr(discriminant, "_RIDGE", 0)
    values, _, _, model = draw(300, 40, 3)
    model, seen = replace(model, counts=model.counts * 1e6), np.arange(40) % 3 > 0  # No shrinkage.
    part = model.marginal(seen)
    within = covariance(part.loadings, part.noise)

    found = model.discriminant(seen).log_likelihoods(values, 1)

    expected = np.transpose(
        [multivariate_normal(m, within).logpdf(values[:, seen]) for m in part.centroids]
    )
    np.testing.assert_allclose(np.diff(found), np.diff(expected), atol=0.02)


def test_with_many_patients_the_calls_are_those_of_scikit_learns_lda():
    values, classes, _, model = draw(1500, 40, 3)
    seen = np.arange(40) < 6

    found = model.discriminant(seen).log_likelihoods(values, 1).argmax(axis=1)

    expected = LinearDiscriminantAnalysis().fit(values[:, seen], classes).predict(values[:, seen])
    assert (found == expected).mean() > 0.93


def test_merged_classes_have_the_means_and_variances_of_their_patients():
    values, classes, _, model = draw(400, 30, 4)
    wider = np.array([0, 0, 0, 1])

    merged = model.merged(wider == np.arange(2)[:, None])

    means = np.array([values[wider[classes] == k].mean(axis=0) for k in range(2)])
    np.testing.assert_allclose(merged.centroids, means, atol=1e-5)
    np.testing.assert_allclose(
        merged.within, (values - means[wider[classes]]).var(axis=0), rtol=0.05
    )


def test_the_error_is_the_mahalanobis_distance_over_a_samples_own_features():
    values, _, _, model = draw(100, 40, 2)
    values[0, ::2] = np.nan
    total = covariance(model.total_loadings(model.shares), model.noise)

    found = likeness(model, values).error

    for row, seen in enumerate(~np.isnan(values[:2])):
        precision = np.linalg.inv(total[np.ix_(seen, seen)])
        distance = mahalanobis(values[row, seen], np.zeros(seen.sum()), precision)
        assert found[row] == pytest.approx(distance**2 / seen.sum(), rel=1e-4)


def test_recovery_by_one_group_has_the_p_value_of_fishers_test():
    members, group = np.arange(40)[None] < 20, (np.arange(40)[None] + 33) % 40 < 20

    (jaccard,), (p_value,) = recovery(members, group, np.random.default_rng(0))

    assert jaccard == pytest.approx(13 / 27)
    assert p_value == pytest.approx(hypergeom.sf(12, 40, 20, 20), abs=0.02)


def test_in_group_proportions_follow_the_nearest_neighbours():
    rng = np.random.default_rng(0)
    groups = rng.choice([1, 4], 700)
    points = rng.normal(size=(700, 5)) + np.outer(groups == 4, [2, 0, 0, 0, 0])

    found = in_group_proportions(points, groups, np.array([1, 2, 4]))

    nearest = NearestNeighbors(n_neighbors=1, metric="cosine").fit(points).kneighbors()[1][:, 0]
    kept = groups[nearest] == groups
    np.testing.assert_allclose(found, [kept[groups == 1].mean(), np.nan, kept[groups == 4].mean()])
