import numpy as np
import pytest
from scipy.special import logsumexp, softmax
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score

from raypipe.clustering.kmeans import classify, mixture


def test_the_rule_is_a_fixed_point_of_em_with_the_stated_likelihood():
    rng = np.random.default_rng(0)
    labels = rng.choice(3, 300, p=[0.6, 0.3, 0.1])
    points = 4 * np.eye(6)[labels] + rng.normal(size=(300, 6)) + 50

    (rule,), (likelihood,) = mixture(points[None], rng.random((1, 30, 3)))

    weights = softmax(points @ rule[:, :-1].T + rule[:, -1], axis=1)
    centres = weights.T @ points / weights.sum(axis=0)[:, None]
    squares = np.square(points[:, None] - centres).sum(axis=2)
    variance = (weights * squares).sum() / 300 / 5
    scores = np.log(weights.mean(axis=0)) - squares / variance / 2 - 5 / 2 * np.log(variance)
    np.testing.assert_allclose(softmax(scores, axis=1), weights, atol=0.03)
    assert likelihood == pytest.approx(logsumexp(scores, axis=1).mean(), abs=1e-3)


def test_a_small_group_is_found_where_k_means_eats_into_the_large_one():
    rng, labels = np.random.default_rng(1), (np.arange(1000) < 50).astype(int)
    points = 4.5 * np.eye(8)[0] * labels[:, None] + rng.normal(size=(1000, 8))

    (found,) = classify(points, mixture(points[None], rng.random((1, 50, 2)))[0])

    theirs = KMeans(2, n_init=20, random_state=0).fit_predict(points)
    assert adjusted_rand_score(labels, found) > max(0.85, adjusted_rand_score(labels, theirs))


def test_each_set_of_a_stack_is_fitted_as_it_would_be_alone():
    rng, labels = np.random.default_rng(2), np.arange(60) % 3
    sets = 6 * np.eye(4)[labels] + rng.normal(size=(5, 60, 4)) + rng.normal(0, 9, (5, 1, 4))
    draws = rng.random((5, 16, 3))

    together = mixture(sets, draws)[1]

    alone = [mixture(sets[i : i + 1], draws[i : i + 1])[1][0] for i in range(5)]
    np.testing.assert_allclose(together, alone, atol=1e-3)
