"""Train maui's autoencoder with Adam, KL warm-up and early stopping."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from raypipe.embedding.maui.encoder import Projection, Recipe, TrainingData
from raypipe.embedding.maui.model import (
    VAE,
    Batch,
    baseline,
    loadings,
    negative_log_likelihood,
    sample,
    start_at_components,
    start_at_random,
)
from raypipe.embedding.targets import SUPERVISION, Target, first_head, outcome_gradient
from raypipe.errors import FitError
from raypipe.stats.seeds import generator

HELD_OUT_SHARE = 0.2
PATIENCE = 5
_MIN_GAIN = 0.05
_ADAM: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0.0}
_ADAM |= {"fused": True, "amsgrad": False, "maximize": False}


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
    def __init__(self, model: VAE, batch: Batch, outcome: Target) -> None:
        slopes, intercepts = first_head(model.encoder(batch.inputs)[0], outcome, jointly=True)
        self.parameters = [slopes.requires_grad_(), intercepts.requires_grad_()]
        self.outcome = outcome
        self.weight = SUPERVISION * (batch.continuous.shape[1] + batch.binary.shape[1])

    def term(self, means: Tensor, rows: np.ndarray) -> Tensor:
        """Return a term that has the gradient of the weighted loss of the outcome in `rows`."""
        logits = nn.functional.linear(means, *self.parameters)[:, :, None]
        gradient = outcome_gradient(logits.detach(), self.outcome.rows(rows))
        return self.weight * (logits * gradient).sum()


class _Adam:
    """torch's fused Adam without its class, whose first use imports a compiler for a second."""

    def __init__(self, parameters: list[Tensor], rate: float) -> None:
        self._parameters, self._rate = parameters, rate
        self._moments = [[torch.zeros_like(p) for p in parameters] for _ in range(2)]
        self._steps = [p.new_zeros(()) for p in parameters]

    def descend(self, loss: Tensor) -> None:
        gradients = [g.contiguous() for g in torch.autograd.grad(loss, self._parameters)]
        (means, squares), rate = self._moments, self._rate
        with torch.no_grad():
            adam(self._parameters, gradients, means, squares, [], self._steps, lr=rate, **_ADAM)


def train(
    model: VAE,
    recipe: Recipe,
    batch: Batch,
    rng: np.random.Generator,
    *,
    held_out: Batch | None = None,
    outcome: Target | None = None,
) -> Trained:
    """Fit `model` to `batch`, stopping once the loss on `held_out` no longer falls."""
    device, n_samples = batch.inputs.device, len(batch.inputs)
    head = None if outcome is None else Head(model, batch, outcome)
    parameters = [p for p in model.parameters() if p.numel()] + (head.parameters if head else [])
    optimiser = _Adam(parameters, recipe.learning_rate)
    # Batches of nearly equal size never leave one sample alone, which normalisation cannot take.
    n_batches = min(math.ceil(n_samples / recipe.batch_size), n_samples // 2)
    history, best_epoch, best_loss = [], 0, math.inf
    for epoch in range(1, recipe.epochs + 1):
        if not model.training:
            model.train()
        kl_weight = min(1.0, (epoch - 1) / recipe.warm_up)
        noise = _noise(rng, n_samples, model)
        terms = torch.zeros(2, device=device)
        order = rng.permutation(n_samples)
        indices = torch.as_tensor(order, device=device).tensor_split(n_batches)
        for rows, index in zip(np.array_split(order, n_batches), indices, strict=True):
            reconstruction, divergence, means = model(batch.rows(index), noise[index])
            loss = reconstruction.add(divergence, alpha=kl_weight)
            optimiser.descend(loss if head is None else loss + head.term(means, rows))
            terms += torch.stack([reconstruction, divergence]).detach() * len(rows) / n_samples
        if not terms.isfinite().all():
            raise FitError(
                f"maui's loss was not finite in epoch {epoch}. Look for infinite or extreme "
                "values in the assays, or use method: pca."
            )
        scored = (math.nan, math.nan)
        if held_out is not None and (kl_weight == 1 or epoch == recipe.epochs):
            _freeze_norms(model, batch.inputs, noise)
            scored = score(model, held_out)
        history.append([kl_weight, *terms.tolist(), _active_factors(model), *scored])
        if math.isnan(scored[0]):
            best_epoch = epoch
        elif sum(scored) < best_loss - _MIN_GAIN:
            best_epoch, best_loss = epoch, sum(scored)
        if epoch - best_epoch >= PATIENCE:
            break
    _freeze_norms(model, batch.inputs, noise)
    return Trained(model, np.array(history), best_epoch, _baseline_loss(batch, held_out or batch))


@torch.no_grad()
def score(model: VAE, batch: Batch) -> tuple[float, float]:
    """Return −log p(x | z) and the KL divergence per sample, with the same noise on every call.

    Their sum, the negative evidence lower bound, is the held-out loss.
    """
    noise = _noise(np.random.default_rng(0), len(batch.inputs), model)
    (first, divergence, _), (second, *_) = model(batch, noise), model(batch, -noise)
    return float(first + second) / 2, float(divergence)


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
    """Freeze each normalisation at the whole cohort's statistics, not at a lagging average."""

    def record(norm: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        variance, mean = torch.var_mean(arguments[0], dim=0, correction=0)
        norm.get_buffer("running_mean").copy_(mean)
        norm.get_buffer("running_var").copy_(variance)

    norms = [layer for layer in model.eval().modules() if isinstance(layer, nn.BatchNorm1d)]
    hooks = [norm.register_forward_pre_hook(record) for norm in norms]
    mean, log_variance = model.encoder(inputs)
    model.decoder.hidden(sample(mean, log_variance, noise))
    for hook in hooks:
        hook.remove()


def validate(problem: TrainingData, recipe: Recipe, seed: int, device: str = "cpu") -> Validation:
    """Train without supervision and with a fifth of the samples held out, always the same fifth."""
    order = generator(seed, "maui", "split").permutation(len(problem.fused))
    cut = max(1, round(HELD_OUT_SHARE * len(order)))
    training, held_out = problem.rows(order[cut:]), problem.rows(order[:cut])
    _, trained = fit(training, recipe, seed, device, held_out=held_out)
    reconstruction, divergence = trained.history[trained.best_epoch - 1, -2:].tolist()
    loss, gain = reconstruction + divergence, trained.baseline - reconstruction
    return Validation(trained.best_epoch, loss, gain, trained.history)


def fit(
    problem: TrainingData,
    recipe: Recipe,
    seed: int,
    device: str = "cpu",
    *,
    held_out: TrainingData | None = None,
) -> tuple[Projection, Trained]:
    """Train on every sample of `problem`: for all epochs, unless `held_out` samples stop it."""
    projection = Projection.fit(problem, recipe)
    batch, rng = batch_of(projection, problem, device), generator(seed, "maui", "training")
    n_inputs, n_continuous, n_binary = (part.shape[1] for part in batch[:3])
    model = VAE(n_inputs, recipe.hidden, recipe.factors, n_continuous, n_binary).to(device)
    start_at_random(model, batch, rng)
    if recipe.from_components:
        slopes = loadings(batch.inputs.cpu().numpy(), problem.targets, problem.widths)
        start_at_components(model, batch, slopes, problem.binary)
    scored = None if held_out is None else batch_of(projection, held_out, device)
    return projection, train(model, recipe, batch, rng, held_out=scored, outcome=problem.outcome)


def batch_of(projection: Projection, problem: TrainingData, device: str) -> Batch:
    """Return the samples as the network takes them."""
    return Batch.of(projection.inputs(problem), problem.targets, problem.binary, device)
