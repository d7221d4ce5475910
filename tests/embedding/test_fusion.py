import numpy as np

from raypipe.embedding.fusion import fit_fusion


def test_gaps_are_filled_with_their_gaussian_expectation():
    rng = np.random.default_rng(0)
    values = (rng.normal(size=(90, 3)) @ rng.normal(size=(3, 40)) + rng.normal(size=(90, 40))) / 2
    values[::3, :25] = values[rng.random(values.shape) < 0.05] = np.nan
    fusion = fit_fusion(np.split(values, [25], axis=1))
    covariance = fusion.axes @ fusion.covariance @ fusion.axes.T + np.eye(40)

    for row, filled in zip(values, fusion.complete(values), strict=True):
        seen = ~np.isnan(row)
        slopes = np.linalg.solve(covariance[np.ix_(seen, seen)], covariance[np.ix_(seen, ~seen)])
        np.testing.assert_allclose(filled[~seen], row[seen] @ slopes, atol=1e-6)
        np.testing.assert_array_equal(filled[seen], row[seen])
