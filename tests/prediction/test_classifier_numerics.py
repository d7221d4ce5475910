import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import LeaveOneOut, cross_val_predict
from sklearn.neighbors import NearestNeighbors

from raypipe.clustering.partition import directions, fit_centroids
from raypipe.prediction import training as probabilities
from raypipe.prediction.classifier import fit_typicality
from raypipe.prediction.stage import in_group_proportions


def test_held_out_coordinates_are_a_ridge_regression_without_the_patient(monkeypatch):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(30, 50))
    coordinates = features[:, :3] + 5
    monkeypatch.setattr(probabilities, "_PENALTIES", [0.5])

    found = probabilities.held_out_coordinates([features], coordinates)

    ridge = Ridge(0.5 * np.square(features).sum(axis=1).mean())
    expected = cross_val_predict(ridge, features, coordinates, cv=LeaveOneOut())
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_held_out_cosines_use_the_centroids_of_the_others():
    points, groups = np.random.default_rng(0).normal(size=(20, 4)), np.arange(20) % 3

    found = probabilities.held_out_cosines(points, points, groups[:, None] == np.arange(3))

    centroids = fit_centroids(points[1:], groups[1:])
    np.testing.assert_allclose(found[0], centroids @ directions(points)[0])


@pytest.mark.parametrize("size", [1, 1e-4])
def test_sharpness_is_the_slope_of_a_logistic_regression(size):
    rng = np.random.default_rng(0)
    cosines = rng.uniform(-1, 1, (3000, 2))
    lead = cosines[:, :1] - cosines[:, 1:]
    first = rng.logistic(size=3000) < 4 * lead[:, 0]

    found = probabilities.fit_sharpness(size * cosines, np.c_[first, ~first])

    slope = LogisticRegression(C=1e9, fit_intercept=False).fit(lead, first).coef_.item()
    assert found * size == pytest.approx(slope, rel=0.01)


def test_in_group_proportions_follow_the_nearest_neighbours():
    rng = np.random.default_rng(0)
    groups = rng.choice([1, 4], 700)
    points = rng.normal(size=(700, 5)) + np.outer(groups == 4, [2, 0, 0, 0, 0])

    found = in_group_proportions(points, groups, np.array([1, 2, 4]))

    nearest = NearestNeighbors(n_neighbors=1, metric="cosine").fit(points).kneighbors()[1][:, 0]
    kept = groups[nearest] == groups
    np.testing.assert_allclose(found, [kept[groups == 1].mean(), np.nan, kept[groups == 4].mean()])


@pytest.mark.parametrize("levels", [0, 1.5])
@pytest.mark.parametrize("seed", range(3))
def test_shuffled_features_are_unlike_and_held_out_patients_are_not(levels, seed):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(400, 8)) @ rng.normal(0, 0.3, (8, 400)) + rng.normal(size=(400, 400))
    values = (values + rng.normal(0, levels, 400)).astype(np.float32)
    judge = fit_typicality(values[:100], rng).judge

    assert judge(values[100:]).unlike.mean() < 0.03
    assert judge(np.where(np.arange(400) % 2, values[100:], np.nan)).unlike.mean() < 0.03
    assert judge(values[100:, rng.permutation(400)]).unlike.mean() >= 0.95
