import numpy as np
import pandas as pd
import pytest
from scipy import stats

from raypipe.stats.group_tests import anova, contingency, kruskal_wallis, stratified_fisher
from tests.support.r import run_r

TINY = np.repeat(np.arange(4), [13, 1, 1, 91])


def test_large_groups_get_scipys_own_results():
    rng = np.random.default_rng(0)
    groups, levels = rng.integers(3, size=(2, 300))
    values = (rng.normal(size=(300, 4)) + 0.2 * groups[:, None]).round(1)
    split = [values[groups == g] for g in range(3)]

    found = [contingency(groups, levels, rng), anova(groups, values[:, 0], rng)]

    expected = [
        stats.chi2_contingency(pd.crosstab(groups, levels))[:2],
        np.array(stats.f_oneway(*split))[:, 0],
    ]
    np.testing.assert_allclose([(test.statistic, test.p_value) for test in found], expected)
    np.testing.assert_allclose(kruskal_wallis(groups, values, rng)[:2], stats.kruskal(*split))


def test_sparse_tables_and_strata_agree_with_r(tmp_path):
    rng = np.random.default_rng(5)
    groups, strata = np.repeat([0, 1, 2], [6, 20, 60]), rng.integers(4, size=86)
    marked = rng.random(86) < 0.05 + 0.1 * strata + 0.35 * (groups == 0)
    frame = pd.DataFrame({"g": groups, "s": strata, "m": marked * 1, "first": (groups == 0) * 1})
    script = """
    set.seed(1)
    show(chisq.test(d$g, d$m, simulate.p.value = TRUE, B = 100000)$p.value)
    show(fisher.test(d$first, d$m)$p.value)
    show(mantelhaen.test(d$first, d$m, d$s, exact = TRUE, alternative = "greater")$p.value)
    show(mantelhaen.test(d$g, d$m, d$s)$statistic)
    """
    counts = frame.assign(n=1).groupby("s")[["m", "first", "n"]].sum().to_numpy().T[:, None]

    simulated, *exact = run_r(script, frame, tmp_path)

    own = np.mean([contingency(groups, marked, rng).p_value for _ in range(10)])
    assert own == pytest.approx(simulated[0], rel=0.15)
    found = [
        [contingency(groups == 0, marked, rng).p_value],
        stratified_fisher(marked[groups == 0].sum(keepdims=True), *counts),
        kruskal_wallis(groups, marked[:, None] * 1.0, rng, strata).statistic,
    ]
    np.testing.assert_allclose(found, exact, rtol=1e-8)


def test_one_stratum_is_fishers_test():
    rng = np.random.default_rng(0)
    marked, members = rng.integers(0, 301, (2, 200))
    observed = rng.hypergeometric(marked, 300 - marked, members)

    found = stratified_fisher(observed, marked[:, None], members[:, None], np.full((200, 1), 300))

    np.testing.assert_allclose(found, stats.hypergeom.sf(observed - 1, 300, marked, members))


def test_tiny_groups_and_rare_values_keep_the_level():
    rng = np.random.default_rng(0)
    rare, skewed = rng.random((106, 300)) < 0.06, rng.lognormal(0, 1.5, (200, 106))
    rare[rng.integers(106, size=300), np.arange(300)] = True

    ranks = kruskal_wallis(TINY, rare * 1.0, rng)

    assert (stats.chi2.sf(ranks.statistic, 3) <= 0.01).mean() > 0.06
    assert (ranks.p_value <= 0.01).mean() <= 0.025
    assert np.mean([anova(TINY, row, rng).p_value <= 0.05 for row in skewed]) <= 0.08
    assert np.mean([contingency(TINY, row, rng).p_value <= 0.05 for row in rare.T]) <= 0.075
    assert anova(TINY, skewed[0] + 50 * (TINY == 0), rng).p_value < 0.001
