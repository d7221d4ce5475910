import numpy as np
import pytest
from scipy import stats
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import adjusted_rand_score

from raypipe.clustering import gaps
from raypipe.clustering.space import quantile_residuals
from raypipe.execution.work import Work
from tests.support import simulations


def components(points):
    return PCA().fit_transform(points).astype(np.float32)


def depth(positions, labels):
    return gaps.valleys(positions[None, :, None], labels[None], 2)[0][0, 0, 1]


def test_the_depth_is_the_signed_root_of_scipys_likelihood_ratio():
    # Both groups are so wide that the windows are 0.35 for a peak and 0.3 for the valley.
    group = np.repeat([-0.5, -0.4, 0, 0.5], [100, 125, 1000, 200])
    positions, labels = np.append(group, 1 - group), np.repeat([0, 1], len(group))

    expected = 1400 * np.array([0.35, 0.3]) / 0.65
    ratio = stats.power_divergence([1000, 400], expected, lambda_="log-likelihood").statistic

    assert depth(positions, labels) == pytest.approx(ratio**0.5, rel=1e-3)


@pytest.mark.parametrize("shape", [stats.norm, stats.expon, stats.t(3), stats.uniform])
@pytest.mark.parametrize("cut", [0.5, 0.9])
def test_no_cut_through_one_mode_has_a_valley(shape, cut):
    quantiles = np.linspace(0, 1, 2002)[1:-1]

    assert depth(shape.ppf(quantiles), (quantiles > cut).astype(int)) < 0.3


def test_groups_classify_as_a_shrunken_linear_discriminant_does():
    rng = np.random.default_rng(0)
    points, labels = simulations.planted(rng, 90, [1, 1, 1], 2)
    points = points @ rng.normal(size=(3, 3))

    found = gaps.Groups.fit(points[None], labels[None], 3).likelihoods(points[None])[0]

    theirs = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=0.5).fit(points, labels)
    np.testing.assert_allclose(found, theirs.decision_function(points) + np.log(3), atol=1e-3)


@pytest.mark.parametrize("bootstrap", [gaps.bootstrap_gaps, gaps.bootstrap_tightness])
def test_draws_from_the_null_itself_get_even_p_values(bootstrap):
    rng = np.random.default_rng(1)
    draw = rng.random if bootstrap is gaps.bootstrap_gaps else rng.standard_normal

    found = [
        bootstrap(components(draw((40, 3)) * [3, 2, 1]), 19, Work()).p_value for _ in range(40)
    ]

    assert 0.35 < np.mean(found) < 0.7
    assert np.mean(np.less_equal(found, 0.1)) <= 0.2


def test_a_cohort_without_gaps_stops_the_bootstrap_early():
    points = components(np.random.default_rng(0).normal(size=(80, 5)))

    assert len(gaps.bootstrap_gaps(points, 999, Work()).scores) < 50


def test_the_draws_do_not_depend_on_how_they_are_cut_into_tasks(monkeypatch):
    points = components(simulations.planted(np.random.default_rng(0), 45, [1, 1, 1], 12)[0])
    large = gaps.bootstrap_gaps(points, 79, Work())

    monkeypatch.setattr(gaps, "_FEW_PATIENTS", 0)

    assert len(large.scores) == 80
    np.testing.assert_allclose(gaps.bootstrap_gaps(points, 79, Work()).scores, large.scores, 1e-4)


def test_one_deep_valley_does_not_vouch_for_a_cut_through_a_cloud():
    points, truth = simulations.planted(np.random.default_rng(0), 150, [2, 1], 15)
    points = components(np.hstack([points, np.random.default_rng(1).normal(size=(150, 3))]))
    null, finer = gaps.bootstrap_gaps(points, 99, Work()), np.where(truth, 2, points[:, 1] > 0)

    found = gaps.parted_groups(points, null, 0.02, 16, np.arange(120)[None])

    assert gaps.measure(points, truth, null).p_value == 0.01
    assert gaps.measure(points, finer, null).p_value > 0.5
    assert adjusted_rand_score(found.labels, truth) == 1


def test_independent_mutations_become_gaussian_noise_whatever_the_burden():
    hits = simulations.mutations(np.random.default_rng(0), 200, burden=1).to_numpy(float).T
    hits[:5] = np.nan

    residuals = quantile_residuals(hits.copy())

    assert np.isnan(residuals[:5]).all()
    assert stats.kstest(residuals[5:].ravel(), "norm").statistic < 0.01
    assert abs(stats.spearmanr(residuals[5:].mean(axis=1), hits[5:].sum(axis=1)).statistic) < 0.2
    assert PCA(1).fit(residuals[5:]).explained_variance_[0] < 1.05 * (1 + (300 / 195) ** 0.5) ** 2
