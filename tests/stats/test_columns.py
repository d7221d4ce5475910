import numpy as np
import pandas as pd

from raypipe.stats.scaling import group_moments, mean_and_sd, moments, standardise


def test_moments_are_those_of_pandas_across_blocks_with_gaps():
    rng = np.random.default_rng(0)
    values = rng.normal(100, 2, (700, 1000)).astype(np.float32)
    values[rng.random(values.shape) < 0.2] = np.nan
    table = pd.DataFrame(values.astype(float))

    found = moments(values)

    np.testing.assert_allclose(found, [table.count(), table.mean(), table.var(ddof=0)], rtol=1e-9)


def test_a_constant_has_no_variance_and_becomes_zero():
    values = np.tile(np.float32([0.1, 12345.678, 0]), (9999, 1))

    mean, sd = mean_and_sd(values)

    assert not moments(values).variance.any()
    assert not ((values - mean) / sd).any()


def test_group_moments_and_z_scores_agree_with_pandas_despite_gaps():
    rng = np.random.default_rng(1)
    values, groups = rng.normal(5, 2, (60, 4)), rng.integers(3, size=60)
    values[rng.random(values.shape) < 0.2] = np.nan
    frame = pd.DataFrame(values)

    found = group_moments(values, groups == np.arange(3)[:, None])

    grouped = frame.groupby(groups)
    np.testing.assert_allclose(found, [grouped.count(), grouped.mean(), grouped.var(ddof=0)])
    np.testing.assert_allclose(standardise(values), (frame - frame.mean()) / frame.std(ddof=0))
    assert not standardise(np.full((7, 1), 0.1)).any()
