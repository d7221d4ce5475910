"""Train a variational autoencoder with Adam, KL warm-up and early stopping."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from raypipe.errors import FitError
from raypipe.methods.vae import VAE, Batch, negative_log_likelihood
from raypipe.methods.vae_start import baseline

PATIENCE = 5
_MIN_GAIN = 0.05


class Recipe(NamedTuple):
    """A model's sizes and its training. The KL weight reaches 1 after `warm_up` epochs."""

    hidden: int
    factors: int
    epochs: int
    batch_size: int
    warm_up: int
    learning_rate: float
    from_components: bool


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


HELD_OUT = ["held_out_reconstruction", "held_out_kl"]
HISTORY = ["kl_weight", "reconstruction", "kl", "active_factors", *HELD_OUT]


def train(
    model: VAE,
    recipe: Recipe,
    batch: Batch,
    rng: np.random.Generator,
    *,
    held_out: Batch | None = None,
) -> Trained:
    """Fit `model` to `batch`, stopping once the loss on `held_out` no longer falls."""
    device, n_samples = batch.inputs.device, len(batch.inputs)
    optimiser = torch.optim.Adam(model.parameters(), lr=recipe.learning_rate, fused=True)
    # Batches of nearly equal size never leave one sample alone, which normalisation cannot take.
    n_batches = min(math.ceil(n_samples / recipe.batch_size), n_samples // 2)
    history, best_epoch, best_loss = [], 0, math.inf
    for epoch in range(1, recipe.epochs + 1):
        model.train()
        kl_weight = min(1.0, (epoch - 1) / recipe.warm_up)
        noise = _noise(rng, n_samples, model)
        terms = torch.zeros(2, device=device)
        for rows in torch.tensor(rng.permutation(n_samples), device=device).tensor_split(n_batches):
            reconstruction, divergence = model(batch.rows(rows), noise[rows])
            optimiser.zero_grad()
            (reconstruction + kl_weight * divergence).backward()
            optimiser.step()
            terms += torch.stack([reconstruction, divergence]).detach() * len(rows) / n_samples
        if not terms.isfinite().all():
            raise FitError(
                f"maui's loss was not finite in epoch {epoch}. Look for infinite or extreme "
                "values in the assays, or use method: pca."
            )
        scored = (math.nan, math.nan)
        if held_out is not None and (kl_weight == 1 or epoch == recipe.epochs):
            _settle(model, batch.inputs, noise)
            scored = score(model, held_out)
        history.append([kl_weight, *terms.tolist(), _active_factors(model), *scored])
        if math.isnan(scored[0]):
            best_epoch = epoch
        elif sum(scored) < best_loss - _MIN_GAIN:
            best_epoch, best_loss = epoch, sum(scored)
        if epoch - best_epoch >= PATIENCE:
            break
    _settle(model, batch.inputs, noise)
    return Trained(model, np.array(history), best_epoch, _baseline_loss(batch, held_out or batch))


@torch.no_grad()
def score(model: VAE, batch: Batch) -> tuple[float, float]:
    """Return −log p(x | z) and the KL divergence per sample, with the same noise on every call.

    Their sum, the negative evidence lower bound, is the held-out loss.
    """
    noise = _noise(np.random.default_rng(0), len(batch.inputs), model)
    (first, divergence), (second, _) = model(batch, noise), model(batch, -noise)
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
def _settle(model: VAE, inputs: Tensor, noise: Tensor) -> None:
    """Freeze each normalisation at the whole cohort's statistics, not at a lagging average."""

    def record(norm: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        variance, mean = torch.var_mean(arguments[0], dim=0, correction=0)
        norm.get_buffer("running_mean").copy_(mean)
        norm.get_buffer("running_var").copy_(variance)

    norms = [layer for layer in model.eval().modules() if isinstance(layer, nn.BatchNorm1d)]
    hooks = [norm.register_forward_pre_hook(record) for norm in norms]
    model.decoder.hidden(model.sample(inputs, noise)[0])
    for hook in hooks:
        hook.remove()
