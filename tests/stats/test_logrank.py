from itertools import combinations

import numpy as np
import pytest
from lifelines.statistics import multivariate_logrank_test

from raypipe.stats.survival import FollowUp, logrank_test
from tests.support.planted import follow_up


@pytest.mark.parametrize("ties", [False, True])
def test_the_statistic_agrees_with_lifelines(ties):
    rng = np.random.default_rng(1)
    groups = rng.integers(1, 5, 120)
    outcome = follow_up(rng, 1.2 * (groups == 2), ties=ties)
    expected = multivariate_logrank_test(outcome.time, groups, outcome.event)

    result = logrank_test(outcome, groups, permutations=999, rng=rng)

    assert result.statistic == pytest.approx(expected.test_statistic)
    assert result.p_value_asymptotic == pytest.approx(expected.p_value)
    assert 0 < result.p_value < 0.01


def test_the_p_value_approaches_that_of_all_partitions():
    outcome = FollowUp(np.arange(1.0, 8), np.array([1, 1, 0, 1, 1, 0, 1], bool))
    splits = [np.isin(np.arange(7), chosen) for chosen in combinations(range(7), 2)]
    statistics = np.array(
        [multivariate_logrank_test(outcome.time, s, outcome.event).test_statistic for s in splits]
    )

    result = logrank_test(outcome, splits[2], permutations=9999, rng=np.random.default_rng(0))

    assert result.p_value == pytest.approx((statistics >= statistics[2] - 1e-9).mean(), abs=0.015)


def test_tiny_groups_keep_the_level_that_the_approximation_loses():
    rng, groups = np.random.default_rng(2), np.repeat(np.arange(4), [13, 1, 1, 91])

    def rejected(effect, draws):
        outcomes = (follow_up(rng, effect * (groups == 0) - 0.7) for _ in range(draws))
        results = (logrank_test(one, groups, permutations=39, rng=rng) for one in outcomes)
        return np.mean([(r.p_value <= 0.05, r.p_value_asymptotic <= 0.05) for r in results], axis=0)

    permuted, approximated = rejected(0, 3000)
    assert permuted <= 0.06 < 0.15 < approximated
    assert rejected(2.5, 30)[0] > 0.6


def test_patients_are_not_at_risk_before_they_enter():
    outcome = FollowUp(np.array([2.0, 6, 8, 9]), np.ones(4, bool), np.array([0.0, 0, 2, 7]))

    result = logrank_test(
        outcome, np.array([0, 0, 1, 1]), permutations=9, rng=np.random.default_rng()
    )

    np.testing.assert_allclose(result.expected, [1 + 1 / 2, 1 / 2 + 1 + 1])


def test_with_many_events_in_every_group_the_approximation_is_used_and_holds():
    rng, groups = np.random.default_rng(0), np.repeat([0, 1], [250, 650])
    outcomes = [follow_up(rng, np.zeros(900), ties=True) for _ in range(400)]

    results = [logrank_test(one, groups, permutations=9, rng=rng) for one in outcomes]

    assert {result.permutations for result in results} == {0}
    assert np.mean([r.p_value <= 0.05 for r in results]) == pytest.approx(0.05, abs=0.025)
    assert logrank_test(outcomes[0], np.arange(900) < 9, permutations=9, rng=rng).permutations == 9
