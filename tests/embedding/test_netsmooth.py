import numpy as np
import pytest

from raypipe.embedding.maui.smoothing import smooth


@pytest.mark.parametrize("alpha", [0, 0.1, 0.7, 0.95])
def test_smoothing_solves_the_random_walk(alpha):
    rng = np.random.default_rng(0)
    edges, values = rng.integers(60, size=(90, 2)), (rng.random((70, 50)) < 0.2) * 1.0
    adjacency = np.zeros((60, 60))
    adjacency[*edges.T] = adjacency[*edges.T[::-1]] = 1
    np.fill_diagonal(adjacency, 0)
    alone = ~adjacency.any(axis=0)
    walk = adjacency / adjacency.sum(axis=0).clip(1) + np.diag(alone)
    start = np.pad(values, ((0, 0), (0, 10))).T
    expected = np.linalg.solve(np.eye(60) - alpha * walk, (1 - alpha) * start)[:50].T

    smoothed = smooth(values, edges, alpha)

    np.testing.assert_allclose(smoothed, expected, atol=1e-4)
    np.testing.assert_allclose(smoothed[:, alone[:50]], values[:, alone[:50]], atol=1e-4)
    np.testing.assert_array_equal(smooth(values[[5]], edges, alpha), smoothed[[5]])


def test_a_gap_stays_a_gap_and_spreads_nothing():
    smoothed = smooth(np.array([[np.nan, 0, 0]]), np.array([[0, 1], [1, 2]]), 0.5)

    np.testing.assert_array_equal(smoothed, [[np.nan, 0, 0]])
