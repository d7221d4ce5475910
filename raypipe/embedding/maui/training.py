"""Train maui's autoencoder with Adam, KL warm-up and early stopping."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from raypipe.embedding.maui.encoder import HISTORY, Recipe
from raypipe.embedding.maui.model import (
    VAE,
    Batch,
    baseline,
    kl_divergence,
    negative_log_likelihood,
    sample,
    start_at_components,
    start_at_random,
)
from raypipe.embedding.maui.reduction import Reduced
from raypipe.embedding.targets import SUPERVISION, Target, first_head, outcome_gradient
from raypipe.errors import FitError
from raypipe.stats.seeds import generator

PATIENCE = 5
_NORM_SAMPLES = 1000
_MIN_GAIN = 0.05
_ADAM: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0.0}
_ADAM |= {"amsgrad": False, "maximize": False}


class Trained(NamedTuple):
    """A model in evaluation mode, as its last epoch left it.

    Attributes
    ----------
    history
        A row per epoch with the `HISTORY` columns, in nats per sample. The held-out ones are
        NaN during warm-up, and if no sample was held out.
    best_epoch
        From 1: the epoch after warm-up with the lowest held-out loss, or else the last.
    baseline
        −log p(x) when the training mean predicts the held-out samples, or else the training ones.
    """

    model: VAE
    history: np.ndarray
    best_epoch: int
    baseline: float


class Validation(NamedTuple):
    """The best `epoch`, its held-out `loss`, and the `history` of training.

    `gain` is that epoch's held-out log likelihood less that of predicting the mean.
    """

    epoch: int
    loss: float
    gain: float
    history: np.ndarray


class Head:
    """A linear prediction of an `outcome` from the factors' means. It serves only in training."""

    @torch.no_grad()
    def __init__(self, model: VAE, batch: Batch, outcome: Target, n_features: int) -> None:
        slopes, intercepts = first_head(model.encoder(batch.inputs)[0], outcome, jointly=True)
        self.parameters = [slopes.requires_grad_(), intercepts.requires_grad_()]
        self.outcome = outcome
        self.weight = SUPERVISION * n_features

    def term(self, means: Tensor, rows: np.ndarray) -> Tensor:
        """Return a term that has the gradient of the weighted loss of the outcome in `rows`."""
        logits = nn.functional.linear(means, *self.parameters)[:, :, None]
        gradient = outcome_gradient(logits.detach(), self.outcome.rows(rows))
        return self.weight * (logits * gradient).sum()


class _Adam:
    """torch's fused Adam without its class, whose first use imports a compiler for a second."""

    def __init__(self, parameters: list[Tensor], rate: float) -> None:
        self._parameters = parameters
        self._moments = [[torch.zeros_like(p) for p in parameters] for _ in range(2)]
        self._steps = parameters[0].new_zeros(())
        self._options: dict[str, Any] = {**_ADAM, "lr": rate}

    def descend(self, loss: Tensor) -> None:
        gradients = [g.contiguous() for g in torch.autograd.grad(loss, self._parameters)]
        (means, squares), steps = self._moments, [self._steps.add_(1)] * len(gradients)
        with torch.no_grad():
            torch._fused_adam_(
                self._parameters, gradients, means, squares, [], steps, **self._options
            )


def train(
    model: VAE,
    recipe: Recipe,
    batch: Batch,
    rng: np.random.Generator,
    *,
    held_out: Batch | None = None,
    head: Head | None = None,
) -> Trained:
    """Fit `model` to `batch`, stopping once the loss on `held_out` no longer falls."""
    device, n_all = batch.inputs.device, len(batch.inputs)
    n_samples = min(n_all, recipe.epoch_samples or n_all)
    parameters = [p for p in model.parameters() if p.numel()] + (head.parameters if head else [])
    optimiser = _Adam(parameters, recipe.learning_rate)
    # Batches of nearly equal size never leave one sample alone, which normalisation cannot take.
    n_batches = min(math.ceil(n_samples / recipe.batch_size), n_samples // 2)
    history, best_epoch, best_loss = [], 0, math.inf
    for epoch in range(1, recipe.epochs + 1):
        if not model.training:
            model.train()
        kl_weight = min(1.0, (epoch - 1) / recipe.warm_up)
        terms = torch.zeros(2, device=device)
        noise, order = _noise(rng, n_samples, model), rng.permutation(n_all)[:n_samples]
        parts = (x.tensor_split(n_batches) for x in (torch.as_tensor(order, device=device), noise))
        for rows, index, draws in zip(np.array_split(order, n_batches), *parts, strict=True):
            reconstruction, divergence, means = model(batch.rows(index), draws)
            loss = reconstruction.add(divergence, alpha=kl_weight)
            optimiser.descend(loss if head is None else loss + head.term(means, rows))
            terms.add_(
                torch.stack([reconstruction, divergence]).detach(), alpha=len(rows) / n_samples
            )
        if not terms.isfinite().all():
            raise FitError(
                f"maui's loss was not finite in epoch {epoch}. Look for infinite or extreme "
                "values in the assays, or use method: pca."
            )
        scored = (math.nan, math.nan)
        if held_out is not None and (kl_weight == 1 or epoch == recipe.epochs):
            _freeze_norms(model, batch.inputs[:_NORM_SAMPLES], noise[:_NORM_SAMPLES])
            scored = score(model, held_out)
        history.append([kl_weight, *terms.tolist(), _active_factors(model), *scored])
        if math.isnan(scored[0]):
            best_epoch = epoch
        elif sum(scored) < best_loss - _MIN_GAIN:
            best_epoch, best_loss = epoch, sum(scored)
        if epoch - best_epoch >= PATIENCE:
            break
    _freeze_norms(model, batch.inputs, noise[np.arange(n_all) % n_samples])
    return Trained(model, np.array(history), best_epoch, _baseline_loss(batch, held_out or batch))


@torch.no_grad()
def score(model: VAE, batch: Batch) -> tuple[float, float]:
    """Return −log p(x | z) and the KL divergence per sample, with the same noise on every call.

    Their sum, the negative evidence lower bound, is the held-out loss.
    """
    noise = _noise(np.random.default_rng(0), len(batch.inputs), model)
    mean, log_variance = model.encoder(batch.inputs)
    outputs = (model.decoder(sample(mean, log_variance, draws)) for draws in (noise, -noise))
    first, second = (negative_log_likelihood(means, logits, batch) for means, logits in outputs)
    return float(first + second) / 2, float(kl_divergence(mean, log_variance))


def _baseline_loss(training: Batch, scored: Batch) -> float:
    means, logits = (part.expand(len(scored.inputs), -1) for part in baseline(training))
    return float(negative_log_likelihood(means, logits, scored))


def _noise(rng: np.random.Generator, n_samples: int, model: VAE) -> Tensor:
    """Draw on the host, so that every device sees the same numbers."""
    draws = rng.standard_normal((n_samples, model.factors), dtype=np.float32)
    return torch.from_numpy(draws).to(model.decoder.continuous_bias.device)


def _active_factors(model: VAE) -> int:
    """Count the factors whose mean has a variance above 0.01 between samples."""
    return int((model.encoder.mean.norm.weight.abs() > 0.1).sum())


@torch.no_grad()
def _freeze_norms(model: VAE, inputs: Tensor, noise: Tensor) -> None:
    """Freeze each normalisation at the statistics of `inputs`, not at a lagging average."""
    encoder = model.eval().encoder
    hidden = encoder.hidden.freeze(inputs).relu_()
    mean, log_variance = encoder.mean.freeze(hidden), encoder.log_variance.freeze(hidden)
    model.decoder.hidden.freeze(sample(mean, log_variance, noise))


def validate(problem: Reduced, recipe: Recipe, seed: int, device: str = "cpu") -> Validation:
    """Train until the samples that `problem` holds out stop it."""
    trained = fit(problem, recipe, seed, device)
    reconstruction, divergence = trained.history[trained.best_epoch - 1, -2:].tolist()
    loss, gain = reconstruction + divergence, trained.baseline - reconstruction
    return Validation(trained.best_epoch, loss, gain, trained.history)


def fit(problem: Reduced, recipe: Recipe, seed: int, device: str = "cpu") -> Trained:
    """Train for all epochs, unless held-out samples stop it. Losses are those of all features."""
    training, held_out, binary = problem[:3]
    batch = Batch.of(training.inputs, training.targets, binary, device)
    n_inputs, n_continuous, n_binary = (part.shape[1] for part in batch[:3])
    model = VAE(n_inputs, recipe.hidden, recipe.factors, n_continuous, n_binary).to(device)
    start_at_random(model, batch, rng := generator(seed, "maui", "training"))
    if recipe.from_components:
        start_at_components(model, batch, problem.slopes, binary)
    scored = held_out and Batch.of(held_out.inputs, held_out.targets, binary, device)
    head = problem.outcome and Head(model, batch, problem.outcome, problem.n_features)
    trained = train(model, recipe, batch, rng, held_out=scored, head=head)
    rest = (held_out or training).rest
    trained.history[:, HISTORY.index("reconstruction")] += training.rest
    trained.history[:, HISTORY.index("held_out_reconstruction")] += rest
    return trained._replace(baseline=trained.baseline + rest)
