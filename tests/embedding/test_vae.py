import numpy as np
import pytest
import torch
from scipy import special, stats
from torch.distributions import Normal

from raypipe.embedding.maui import encoder as maui
from raypipe.embedding.maui import training as maui_fitting
from raypipe.embedding.maui.encoder import HISTORY, Projection, Recipe
from raypipe.embedding.maui.model import (
    VAE,
    Batch,
    kl_divergence,
    negative_log_likelihood,
    start_at_random,
)
from raypipe.embedding.maui.reduction import Reduction
from raypipe.embedding.maui.training import PATIENCE, Head, score
from raypipe.embedding.targets import SUPERVISION
from raypipe.errors import FitError
from tests.support.maui_reference import PlainMaui
from tests.support.outcomes import plain_outcome_loss, random_target
from tests.support.planted import planted

RECIPE = Recipe(
    16, 4, epochs=12, batch_size=20, warm_up=8, learning_rate=1e-2, from_components=False
)


def problem(n=41):
    rng = np.random.default_rng(0)
    values = planted(rng, np.arange(n) % 3, 30, 1).astype(np.float32)
    binary = np.arange(30) >= 24
    return maui.TrainingData(
        values, np.where(binary, values > 0, values), binary, np.array([24, 6])
    )


def split(data, n_inputs):
    """Return the reduction by four fifths of the samples, its result, and the other fifth."""
    cut = len(data.fused) * 4 // 5
    training, held_out = (
        data._replace(fused=data.fused[rows], targets=data.targets[rows])
        for rows in (slice(cut), slice(cut, None))
    )
    return *Reduction.fit(training, n_inputs, held_out), held_out


def reduced(data):
    return Reduction.fit(data, None)[1]


def test_the_likelihood_agrees_with_scipy_and_ignores_gaps():
    rng, data = np.random.default_rng(1), problem()
    gaps, output = rng.random(data.targets.shape) < 0.3, rng.normal(size=data.targets.shape)
    log_p = np.where(
        data.binary,
        stats.bernoulli.logpmf(data.targets, special.expit(output)),
        stats.norm.logpdf(data.targets, output),
    )
    batch = Batch.of(data.fused, np.where(gaps, np.nan, data.targets), data.binary, "cpu")
    tensor = torch.tensor(output, dtype=torch.float32, requires_grad=True)

    loss = negative_log_likelihood(tensor[:, :24], tensor[:, 24:], batch)
    loss.backward()

    assert loss.item() == pytest.approx(-log_p[~gaps].sum() / len(output), rel=1e-5)
    np.testing.assert_array_equal(tensor.grad.numpy() == 0, gaps)


def test_negative_inputs_have_their_lowest_loss_at_perfect_reconstruction():
    targets = -np.arange(1.0, 7).reshape(2, 3)
    batch = Batch.of(targets, targets, np.zeros(3, bool), "cpu")

    losses = [
        negative_log_likelihood(batch.continuous + shift, batch.binary, batch).item()
        for shift in (0, -50, -0.1, 0.1)
    ]

    assert 0 < losses[0] < min(losses[1:])


def test_the_divergence_agrees_with_torch():
    mean, log_variance = torch.tensor(np.random.default_rng(0).normal(size=(2, 7, 3)))
    posterior = Normal(mean, (log_variance / 2).exp())
    expected = torch.distributions.kl_divergence(posterior, Normal(0, 1)).sum(dim=1).mean()

    torch.testing.assert_close(kl_divergence(mean, log_variance), expected)


def test_losses_and_gradients_equal_those_of_a_plain_module():
    data = problem()
    batch = Batch.of(data.fused, data.targets, data.binary, "cpu")
    model, plain = VAE(30, 1100, 100, 24, 6), PlainMaui(30, 6)
    start_at_random(model, batch, np.random.default_rng(0))
    encoder, decoder = model.encoder, model.decoder
    pairs = {
        encoder.hidden: plain.encoder[0],
        encoder.mean: plain.mean[0],
        encoder.log_variance: plain.log_variance[0],
        decoder.hidden: plain.decoder[1],
    }
    for ours, theirs in pairs.items():
        theirs.weight.data = ours.linear.weight.data.clone()
    plain.decoder[-1].weight.data = torch.cat([decoder.continuous_weight, decoder.binary_weight])
    plain.decoder[-1].bias.data = torch.cat([decoder.continuous_bias, decoder.binary_bias])

    torch.manual_seed(0)
    expected = plain(batch.inputs, torch.tensor(data.targets))
    torch.manual_seed(0)
    found = model(batch, torch.randn(41, 100))[:2]
    (sum(expected) + sum(found)).backward()

    torch.testing.assert_close(found, expected)
    for ours, theirs in pairs.items():
        torch.testing.assert_close(
            ours.linear.weight.grad, theirs.weight.grad, atol=1e-3, rtol=1e-3
        )


@pytest.mark.parametrize("kind", ["classes", "follow-up"])
def test_the_supervised_term_has_the_gradient_of_a_plain_loss(kind):
    data, outcome, rows = problem(), random_target(kind, 41), np.arange(5, 35)
    batch, model = Batch.of(data.fused, data.targets, data.binary, "cpu"), VAE(30, 16, 4, 24, 6)
    start_at_random(model, batch, np.random.default_rng(0))
    head = Head(model, batch, outcome, 30)
    slopes, intercepts = head.parameters
    means, _ = model.encoder(batch.inputs[rows])
    plain = SUPERVISION * 30 * plain_outcome_loss(means @ slopes.T + intercepts, outcome.rows(rows))
    parameters = [
        *model.encoder.hidden.parameters(),
        *model.encoder.mean.parameters(),
        *head.parameters,
    ]

    expected = torch.autograd.grad(plain, parameters, retain_graph=True)

    found = torch.autograd.grad(head.term(means, rows), parameters)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_the_kl_weight_warms_up_and_then_holds_the_divergence_down():
    warmed, cold = (
        maui_fitting.fit(reduced(problem()), RECIPE._replace(epochs=40, warm_up=warm_up), 0).history
        for warm_up in (8, 10**9)
    )

    np.testing.assert_allclose(warmed[:10, 0], [*np.arange(9) / 8, 1])
    assert warmed[-1, HISTORY.index("kl")] < 0.8 * cold[-1, HISTORY.index("kl")]


def test_encoding_equals_the_trained_mean_path():
    data = problem()
    projection, trained = Projection.fit(data, None), maui_fitting.fit(reduced(data), RECIPE, 0)

    model = maui.freeze(projection.inputs(data), projection, trained.model.to_arrays())

    scores, profiles = maui.encode(model, data.fused)

    mean, _ = trained.model.train().encoder(torch.tensor(projection.inputs(data)))
    np.testing.assert_allclose(scores, mean.relu().detach(), atol=1e-4)
    covariances = data.fused.T @ (profiles / profiles.std(axis=0)) / len(profiles)
    np.testing.assert_allclose(profiles.std(axis=0), np.linalg.norm(covariances, axis=0), rtol=1e-3)


@pytest.mark.parametrize(
    ("n", "n_inputs", "n_targets"), [(60, 5, 5 + 5 + 1 + 6), (10, None, 7 + 7 + 1 + 6)]
)
def test_the_reduced_loss_is_that_of_all_features(n, n_inputs, n_targets):
    data = problem(n)
    data.targets[::4, :12] = data.targets[-1, 20] = np.nan
    reduction, small, held_out = split(data, n_inputs)

    trained = maui_fitting.fit(small, RECIPE._replace(from_components=bool(n_inputs)), 0)

    full = VAE.from_arrays(reduction.expand(trained.model.to_arrays()))
    batch = Batch.of(small.held_out.inputs, held_out.targets, data.binary, "cpu")
    np.testing.assert_allclose(trained.history[-1, -2:], score(full, batch), rtol=1e-4)
    assert small.training.targets.shape[1] == n_targets


def test_an_epoch_draws_no_more_than_its_limit(monkeypatch):
    drawn, rows = [], Batch.rows
    monkeypatch.setattr(
        Batch, "rows", lambda batch, at: drawn.extend(at.tolist()) or rows(batch, at)
    )

    maui_fitting.fit(reduced(problem()), RECIPE._replace(epoch_samples=20), 0)

    assert len(drawn) == 20 * RECIPE.epochs
    assert set(drawn) == set(range(41))


def test_training_stops_soon_after_its_best_epoch():
    result = maui_fitting.validate(split(problem(), None)[1], RECIPE._replace(epochs=500), 0)

    assert RECIPE.warm_up < result.epoch == len(result.history) - PATIENCE < 400
    assert result.gain > 0


def test_a_loss_that_is_not_finite_is_an_error():
    data = reduced(problem())
    data.training.targets[0, 0] = 1e30

    with pytest.raises(FitError, match="not finite"):
        maui_fitting.fit(data, RECIPE, 0)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_gpu_gives_the_cpus_losses():
    recipe = RECIPE._replace(from_components=True)
    cpu, gpu = (
        maui_fitting.validate(split(problem(), 8)[1], recipe, 0, device).loss
        for device in ("cpu", "cuda")
    )

    assert gpu == pytest.approx(cpu, rel=1e-2)
