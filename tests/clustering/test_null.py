import numpy as np
from scipy.stats import binom

from raypipe.clustering.verdict import p_value, tightness


def rejects(points):
    return p_value(tightness(points, [2, 3, 4], range(20), seed=0)) <= 0.05


def test_correlated_gaussian_data_pass_and_a_gradient_does_not():
    rng = np.random.default_rng(0)
    clouds = rng.normal(size=(100, 60, 5)) * [4, 2, 1, 1, 0.5] @ rng.normal(size=(5, 5))
    gradients = rng.normal(size=(10, 200, 5)) + rng.uniform(-9, 9, (10, 200, 1))

    assert sum(map(rejects, clouds)) <= binom.ppf(0.99, 100, 0.05)
    assert all(map(rejects, gradients))


def test_null_draws_fed_in_as_data_hold_the_level_over_all_k():
    draws = np.random.default_rng(0).normal(size=(100, 8)) * np.arange(1, 9)

    assert sum(p_value(np.roll(draws, i, axis=0)) <= 0.05 for i in range(100)) == 5
