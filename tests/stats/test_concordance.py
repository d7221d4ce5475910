import numpy as np
import pytest
from lifelines.utils import concordance_index

from raypipe.stats.survival import pair_counts
from tests.support.planted import follow_up


@pytest.mark.parametrize("seed", range(5))
def test_the_index_agrees_with_lifelines_on_ties_and_resamples(seed):
    rng = np.random.default_rng(seed)
    risks = rng.integers(5, size=(1, 60))
    outcome, drawn = follow_up(rng, risks[0] / 3, ties=True), rng.integers(60, size=60)
    weights = np.array([np.ones(60), np.bincount(drawn, minlength=60)])
    expected = [
        concordance_index(outcome.time[rows], -risks[0, rows], outcome.event[rows])
        for rows in (np.arange(60), drawn)
    ]

    concordant, pairs = pair_counts(risks, outcome, weights)

    np.testing.assert_allclose(concordant[0] / pairs, expected)


def test_a_large_cohort_is_compared_in_hands_with_the_same_result():
    rng = np.random.default_rng(0)
    risks = rng.normal(size=(1, 3000))
    outcome = follow_up(rng, risks[0])

    concordant, pairs = pair_counts(risks, outcome)

    assert pairs[0] < 3000 * 250
    expected = concordance_index(outcome.time, -risks[0], outcome.event)
    assert concordant[0, 0] / pairs[0] == pytest.approx(expected, abs=0.003)
