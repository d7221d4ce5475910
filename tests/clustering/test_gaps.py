import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import ortho_group

from raypipe.clustering.verdict import cluster_gaps, isolated


def one_patient_at_a_time(points, labels):
    """The definition, with a loop over pairs and patients."""
    k = labels.max() + 1
    residuals = points - np.array([points[labels == c].mean(axis=0) for c in range(k)])[labels]
    within = residuals.T @ residuals
    metric = np.linalg.inv(within + np.trace(within) / len(within) * np.eye(len(within)))
    gaps = np.full((k, k), np.inf)
    for a, b in zip(*np.triu_indices(k, 1), strict=True):
        places = []
        for i in np.flatnonzero(np.isin(labels, [a, b])):
            rest = np.arange(len(points)) != i
            start, end = (points[rest & (labels == c)].mean(axis=0) for c in (a, b))
            line = metric @ (end - start)
            places.append((points[i] - start) @ line / ((end - start) @ line))
        f = [np.exp(-(((np.array(places) - x) / 0.16) ** 2) / 2).sum() for x in (0, 0.5, 1)]
        gaps[a, b] = gaps[b, a] = (f[0] * f[2]) ** 0.25 - f[1] ** 0.5
    return gaps.min(axis=1)


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.integers(0, 1000), st.integers(2, 5), st.floats(0, 8))
def test_gaps_follow_their_definition_wherever_the_cohort_lies(seed, k, apart):
    rng = np.random.default_rng(seed)
    labels = np.r_[np.arange(3 * k) % k, rng.integers(k, size=25)]
    points = np.eye(5)[labels] * apart + rng.normal(size=(len(labels), 5)) * [3, 2, 1, 1, 1]
    expected = one_patient_at_a_time(points, labels)

    found = cluster_gaps(7 * points @ ortho_group.rvs(5, random_state=seed) + 3, labels)

    assert found.smallest_gap == pytest.approx(expected.min(), abs=1e-4)
    assert found.gap == pytest.approx(expected.mean() * (k / 2) ** 0.5, abs=1e-4)


def test_the_dip_between_two_gaussians_is_that_of_their_smoothed_density():
    labels = np.arange(40_000) % 2
    points = np.random.default_rng(0).normal(5 * labels)[:, None]
    variance = 1 + (0.16 * 5) ** 2
    expected = 1 - 2 * np.exp(-(2.5**2) / 2 / variance) / (1 + np.exp(-(5**2) / 2 / variance))

    assert cluster_gaps(points, labels).dip == pytest.approx(expected, abs=0.01)


def test_a_remote_group_is_isolated_only_while_it_is_too_small():
    points = np.random.default_rng(0).normal(size=(100, 10))
    for size, expected in ((1, 1), (9, 9), (10, 0)):
        moved = points + 30 * (np.arange(100) < size)[:, None]
        assert np.flatnonzero(isolated(moved, 10)).tolist() == list(range(expected))
