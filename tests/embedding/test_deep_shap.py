import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist

from raypipe.clustering.partition import Assigner, split_margins
from raypipe.embedding.deep_shap import FactorNetwork
from raypipe.embedding.fusion import fit_fusion
from raypipe.embedding.maui import encoder as maui
from raypipe.embedding.maui.model import VAE
from raypipe.embedding.pathme.attributions import PathwayNetworks
from raypipe.embedding.pathme.encoder import PathwayEncoder
from raypipe.stats.ranks import leading
from raypipe.stats.scaling import directions
from tests.support.plain_encoders import (
    deep_explainer,
    factor_module,
    pathway_columns,
    pathway_module,
)

WIDTHS = [30, 12, 7]
DEVICES = [
    "cpu",
    pytest.param(
        "cuda",
        marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")],
    ),
]


def by_assay(samples):
    return np.split(samples, np.cumsum(WIDTHS)[:-1], axis=1)


def draw(rng, n_samples=40):
    shared = rng.normal(size=(n_samples, 2)) @ rng.normal(size=(2, sum(WIDTHS)))
    return (0.5 * shared + rng.normal(size=shared.shape)).astype(np.float32)


def with_gaps(samples, rng):
    samples = np.where(rng.random(samples.shape) < 0.05, np.nan, samples)
    samples[::3, 30:42] = samples[::4, :30] = np.nan
    return samples


def pathways(rng, samples):
    """Random encoders of many shapes, some without an assay, and their scores and profiles."""
    encoders = []
    for i in range(8):
        sizes = [rng.integers(1, w) if j != i % 5 else 0 for j, w in enumerate(WIDTHS)]
        units = [rng.integers(1, 6) if size else 0 for size in sizes]
        encoder = PathwayEncoder(
            [np.sort(rng.permutation(w)[:size]) for w, size in zip(WIDTHS, sizes, strict=True)],
            [rng.normal(0, 0.4, shape) for shape in zip(units, sizes, strict=True)],
            [rng.normal(size=n) for n in units],
            [rng.normal(0, 0.5, n) for n in units],
            np.array(0.2),
            np.zeros(3),
            np.eye(3),
        )
        encoders.append(encoder.calibrated(by_assay(samples)))
    network = PathwayNetworks(encoders, WIDTHS, rng.uniform(0.5, 2, 8))

    def outputs(given):
        deviations = np.column_stack([e.deviations(by_assay(given)) for e in encoders])
        return np.tanh(network.centre + deviations), deviations * network.profile_scale

    return network, outputs


def vae_model(rng, hidden):
    model = {
        name: rng.uniform(0.5, 2, a.shape) if "var" in name[-3:] else rng.normal(0, 0.6, a.shape)
        for name, a in VAE(6, hidden, 4, 1, 1).to_arrays().items()
    }
    shapes = {"centre": 49, "axes": (49, 6), "factor_centre": 4, "factor_weights": 4}
    model |= {name: rng.normal(0, 0.6, shape) for name, shape in shapes.items()}
    scales = {name: a + 1 for name, a in model.items() if name.endswith("norm.weight")}
    return model | scales | {"centre": model["centre"] / 10}


def factors(rng, samples):
    fusion, model = fit_fusion(by_assay(samples)), vae_model(rng, 9)
    return FactorNetwork.of_vae(fusion, model), lambda x: maui.encode(model, fusion.fuse(x))


def components(rng, samples):
    fusion = fit_fusion(by_assay(samples))
    centre, axes = rng.normal(size=49), rng.normal(size=(49, 3))
    network = FactorNetwork.of_components(fusion, centre, axes)
    return network, lambda x: 2 * [(fusion.fuse(x) - centre) @ axes]


@pytest.mark.parametrize("device", DEVICES)
def test_pathway_attributions_are_those_of_the_shap_package(device):
    rng = np.random.default_rng(0)
    samples = draw(rng)
    network, _ = pathways(rng, samples)
    own, background = samples[:8], samples[5:17]

    found = network.of_scores(own, background, device)

    for i, encoder in enumerate(network.encoders):
        at = pathway_columns(encoder, WIDTHS)
        module = pathway_module(encoder)
        expected = deep_explainer(module, own[:, at], background[:, at], torch.float64)[..., 0]
        order = np.argsort(found.features[found.scores == i])
        np.testing.assert_array_equal(found.features[found.scores == i][order], at)
        np.testing.assert_allclose(found.values[found.scores == i][order].T, expected, atol=1e-5)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("hidden", [4, 9])
def test_factor_attributions_are_those_of_the_shap_package(hidden, device):
    rng = np.random.default_rng(1)
    samples = draw(rng)
    fusion, model = fit_fusion(by_assay(samples)), vae_model(rng, hidden)
    own, background = samples[:8], samples[5:17]
    expected = deep_explainer(factor_module(fusion, model), own, background, torch.float64)

    found = FactorNetwork.of_vae(fusion, model).of_scores(own, background, device)

    assert np.abs(expected).max() > 0.01
    np.testing.assert_allclose(found.values.reshape(4, 49, 8).T, expected, atol=1e-5)


def test_a_component_credits_each_feature_with_what_resetting_it_would_change():
    rng = np.random.default_rng(2)
    samples = draw(rng)
    network, outputs = components(rng, samples)
    reset = np.where(np.eye(49, dtype=bool), samples[1:].mean(axis=0), samples[0])

    found = network.of_scores(samples[:1], samples[1:], "cpu")

    expected = outputs(samples[:1])[0] - outputs(reset)[0]
    np.testing.assert_allclose(found.values.reshape(3, 49).T, expected, atol=1e-5)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("build", [pathways, factors, components])
@pytest.mark.parametrize("gaps", [False, True])
def test_attributions_sum_to_the_difference_in_output(build, gaps, seed):
    rng = np.random.default_rng(seed)
    samples = with_gaps(draw(rng, 150), rng) if gaps else draw(rng, 150)
    network, outputs = build(rng, samples)
    (scores, profiles), background = outputs(samples), samples[:10]
    weights = rng.normal(size=profiles.shape)

    each = network.of_scores(samples, background, "cpu")
    joint = network.of_profiles(samples, background, weights, "cpu")

    totals = (each.scores == np.arange(scores.shape[1])[:, None]) @ each.values
    np.testing.assert_allclose((totals + each.base).T, scores, atol=5e-5)
    sums = joint.values.sum(axis=0) + joint.base
    np.testing.assert_allclose(sums, (weights * profiles).sum(axis=1), atol=1e-4)
    assert not joint.values[np.isnan(samples).T].any()
    assert not each.values[np.isnan(samples).T[each.features]].any()
    if not gaps:
        np.testing.assert_allclose(each.base[:, 0], scores[:10].mean(axis=0), atol=1e-5)
        np.testing.assert_allclose(joint.base, weights @ profiles[:10].mean(axis=0), atol=1e-4)


@pytest.mark.parametrize("build", [pathways, factors, components])
def test_a_patient_and_a_score_are_explained_alike_alone_and_among_others(build):
    rng = np.random.default_rng(3)
    samples = with_gaps(draw(rng), rng)
    network, _ = build(rng, samples)

    among = network.of_scores(samples, samples[:10], "cpu")
    alone = network.only(2).of_scores(samples[3:4], samples[:10], "cpu")

    np.testing.assert_array_equal(alone.features, among.features[among.scores == 2])
    np.testing.assert_allclose(alone.values[:, 0], among.values[among.scores == 2, 3], atol=1e-5)


def test_the_scores_parts_sum_to_the_margin_of_any_cluster_asked_for():
    rng = np.random.default_rng(4)
    centroids, numbers = directions(rng.normal(size=(3, 4))), np.array([1, 4, 5])
    centre, axes, offset = rng.normal(size=9), rng.normal(size=(9, 4)), rng.normal(size=4)
    assigner = Assigner(
        centre=centre, axes=axes, offset=offset, centroids=centroids, numbers=numbers
    )
    profiles, asked = rng.normal(size=(50, 9)), rng.integers(3, size=50)
    profiles[0] = assigner.centre

    found = split_margins(assigner, profiles, numbers[asked])

    cosines = 1 - cdist((profiles - centre) @ axes + offset, centroids, "cosine")
    expected = [row[c] - np.delete(row, c).max() for row, c in zip(cosines, asked, strict=True)]
    np.testing.assert_allclose(found.contributions.sum(axis=1) + found.base, expected, atol=1e-12)
    assert (found.rivals != numbers[asked]).all()
    np.testing.assert_array_equal(leading(profiles, 3), np.argsort(-profiles)[:, :3])
