import numpy as np
import pytest
from scipy import sparse, stats

from raypipe.stats.group_tests import camera, over_representation, unit_columns, variance_inflation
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


@pytest.mark.parametrize("spread", [0, 0.3], ids=["no gene differs", "any gene may differ"])
def test_correlated_genes_alone_make_no_enriched_set(spread):
    rng, groups, p_values = np.random.default_rng(0), np.arange(60) % 2, []
    sets = sparse.csr_array((np.arange(600) // 40 == np.arange(5)[:, None]).astype(int))
    for _ in range(100):
        values = rng.normal(size=(60, 600)) + np.outer(groups, rng.normal(0, spread, 600))
        values += rng.normal(size=(60, 5)) @ sets
        t = contrasts(groups, values).t[1]
        unit = unit_columns(values, np.arange(60), np.arange(600))
        for inflation in (1.0, variance_inflation(unit, groups, sets, t)):
            listed = over_representation(sets, t > 1.5, inflation)
            p_values += [listed.p_value, camera(t, sets, inflation, 58)[1]]

    plain, corrected = (np.reshape(p_values, (100, 2, 2, 5)) < 0.05).mean(axis=(0, 3))
    assert corrected.max() < 0.08 < plain.min()
