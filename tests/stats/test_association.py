import numpy as np
import pytest
from scipy import sparse, stats

from raypipe.stats.group_tests import over_representation
from raypipe.stats.ranks import contrasts, spearman


def test_spearman_agrees_with_scipy_on_ties_and_gives_0_for_a_constant():
    rng = np.random.default_rng(0)
    factors, features = rng.normal(size=(40, 3)).clip(0), rng.integers(4, size=(40, 5)) * 1.0
    expected = stats.spearmanr(factors, features)

    found = spearman(factors, np.column_stack([features, np.ones(40)]))

    np.testing.assert_allclose(found.effect[:, :5], expected.statistic[:3, 3:], atol=1e-6)
    np.testing.assert_allclose(found.p_values[:, :5], expected.pvalue[:3, 3:], atol=1e-5)
    np.testing.assert_array_equal(found.below(0.3), found.p_values < 0.3)
    assert not found.effect[:, 5].any()


def test_spearman_with_gaps_is_close_to_that_of_complete_pairs():
    rng = np.random.default_rng(0)
    factor = rng.normal(size=(100, 1))
    feature = np.where(rng.random((100, 1)) < 0.3, np.nan, factor + rng.normal(size=(100, 1)))
    expected = stats.spearmanr(factor[:, 0], feature[:, 0], nan_policy="omit").statistic

    assert spearman(factor, feature).effect.item() == pytest.approx(expected, abs=0.01)


def test_contrasts_agree_with_scipy_and_skip_a_group_of_one():
    rng = np.random.default_rng(0)
    groups = np.repeat([1, 2, 3], [20, 14, 1])
    features = np.where(rng.random((35, 6)) < 0.1, np.nan, rng.normal(size=(35, 6)))
    expected = stats.ttest_ind(features[groups == 2], features[groups != 2], nan_policy="omit")

    found = contrasts(groups, features)

    np.testing.assert_allclose(found.t[1], expected.statistic)
    np.testing.assert_allclose(found.p_values[1], expected.pvalue)
    assert (found.p_values[2] == 1).all()


def test_enrichment_agrees_with_fishers_test():
    rng = np.random.default_rng(0)
    sets, listed = rng.random((4, 200)) < 0.2, rng.random(200) < 0.3
    tables = (stats.contingency.crosstab(row, listed).count for row in sets)
    expected = [stats.fisher_exact(table, alternative="greater").pvalue for table in tables]

    found = over_representation(sparse.csr_array(sets.astype(int)), listed)

    np.testing.assert_allclose(found.p_value, expected)
