import numpy as np
import pytest
from sklearn.decomposition import PCA

from raypipe.embedding.fusion import fit_fusion
from raypipe.stats.pca import noise_edge, principal_components
from raypipe.stats.scaling import fit_scaler
from tests.support.planted import planted


@pytest.mark.parametrize("shape", [(40, 300), (300, 40), (1100, 1010), (1010, 1100)])
def test_components_agree_with_scikit_learn(shape):
    values = planted(np.random.default_rng(0), np.arange(shape[0]) % 5, shape[1], 1)
    expected = PCA(4, svd_solver="arpack", random_state=0).fit(values)

    axes, variances = principal_components(values - values.mean(axis=0), 4)

    np.testing.assert_allclose(np.abs(expected.components_ @ axes), np.eye(4), atol=1e-4)
    np.testing.assert_allclose(variances, expected.transform(values).var(axis=0), rtol=1e-6)


@pytest.mark.parametrize("shape", [(30, 200), (200, 30), (1100, 1010)])
def test_no_more_components_are_returned_than_the_rank(shape):
    rng = np.random.default_rng(0)
    values = (rng.normal(size=(shape[0], 3)) @ rng.normal(size=(3, shape[1]))).astype(np.float32)

    assert len(principal_components(values - values.mean(axis=0), 20).variances) == 3


@pytest.mark.parametrize("shape", [(100, 2000), (500, 100)])
def test_the_edge_is_where_noise_ends(shape):
    noise = np.random.default_rng(0).normal(size=shape)
    noise = (noise - noise.mean(axis=0)) / noise.std(axis=0)

    assert principal_components(noise, 1).variances[0] == pytest.approx(noise_edge(noise), rel=0.07)


def test_a_driver_in_a_fifth_of_patients_is_kept_and_private_mutations_are_not():
    values = np.column_stack([np.eye(50), np.arange(50) < 10, np.ones(50)])

    scaler = fit_scaler(values, np.ones(52, bool), 10)

    assert scaler.binary
    assert scaler.columns.tolist() == [50]


def test_an_absent_assay_and_scattered_gaps_are_predicted_from_the_rest():
    rng, subtypes = np.random.default_rng(0), np.arange(120) % 3
    truth = np.hstack([planted(rng, subtypes, 100, 2) for _ in range(2)])
    truth = (truth - truth.mean(axis=0)) / truth.std(axis=0)
    gaps = rng.random(truth.shape) < 0.1
    gaps[:30, :100] = True
    seen = np.where(gaps, np.nan, truth)

    fusion = fit_fusion(np.hsplit(seen, 2))

    assert np.corrcoef(fusion.fuse(seen)[gaps], truth[gaps])[0, 1] > 0.75
