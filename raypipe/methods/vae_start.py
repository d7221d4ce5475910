"""Where the training of a variational autoencoder starts."""

import numpy as np
import torch
from torch import Tensor

from raypipe.methods.pca import noise_edge
from raypipe.methods.vae import VAE, Batch, Normalised

_SHIFT = 1.5
"""A factor starts this many standard deviations above zero, so that ReLU cuts off few samples."""

_MIN_SCALE = 0.08
_MAX_BERNOULLI_VARIANCE = 0.25


def baseline(batch: Batch) -> tuple[Tensor, Tensor]:
    """Return the means and logits that predict every sample by the cohort's average."""

    def counts(values: Tensor, mask: Tensor | None) -> Tensor:
        return (torch.ones_like(values) if mask is None else mask).sum(dim=0)

    means = batch.continuous.sum(dim=0) / counts(batch.continuous, batch.continuous_mask).clamp(1)
    frequency = (batch.binary.sum(dim=0) + 0.5) / (counts(batch.binary, batch.binary_mask) + 1)
    return means, frequency.logit()


@torch.no_grad()
def start_at_random(model: VAE, batch: Batch, rng: np.random.Generator) -> None:
    """Draw every matrix by Glorot's rule, and set the output's biases to the baseline."""
    for weight in model.parameters():
        if weight.ndim == 2:
            draws = 2 * rng.random(weight.shape, dtype=np.float32) - 1
            weight.copy_(torch.from_numpy(draws) * (6 / sum(weight.shape)) ** 0.5)
    means, logits = baseline(batch)
    model.decoder.continuous_bias.copy_(means)
    model.decoder.binary_bias.copy_(logits)


def loadings(inputs: np.ndarray, targets: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """Regress every feature on each standardised input, shape ``(n_features, n_inputs)``.

    Within each assay the slopes are shrunk by what chance would give. An input that stands above
    noise in no assay gets no slopes at all.
    """
    components = inputs / np.sqrt(np.square(inputs).mean(axis=0))
    shrunk, real = [], np.zeros(inputs.shape[1], dtype=bool)
    for values in np.split(targets, widths.cumsum()[:-1], axis=1):
        seen = ~np.isnan(values)
        counts = seen.sum(axis=0).clip(1).astype(np.float32)
        residuals = np.nan_to_num(values - np.nansum(values, axis=0) / counts)
        slopes = residuals.T @ components / counts[:, None]
        strength = np.square(slopes).sum(axis=0).clip(1e-12)
        chance = (np.square(residuals).sum(axis=0) / counts**2).sum()
        shrunk.append(slopes * (1 - chance / strength).clip(0))
        if seen.any():
            real |= strength > noise_edge(residuals[seen.any(axis=1)])
    return np.vstack(shrunk) * real


@torch.no_grad()
def start_at_components(model: VAE, batch: Batch, slopes: np.ndarray, binary: np.ndarray) -> None:
    """Turn a randomly started model into factor analysis with these `slopes` on its inputs.

    The inputs must be principal components. Each passes a hidden layer unchanged, through two
    units, as u = ReLU(u) − ReLU(−u). The other units keep their random inputs and start unheard.
    """
    encoder, decoder, device = model.encoder, model.decoder, batch.inputs.device
    count = min(model.factors, batch.inputs.shape[1], decoder.continuous_weight.shape[1] // 2)
    identity = torch.eye(count, device=device)
    pairs = torch.cat([identity, -identity])
    spread = batch.inputs[:, :count].square().mean(dim=0).sqrt()
    _route(encoder.hidden, pairs * spread[:1] / spread)
    _route(encoder.mean, pairs.T)
    _route(decoder.hidden, pairs)

    gaussian = torch.tensor(slopes[~binary, :count], dtype=torch.float32, device=device)
    bernoulli = torch.tensor(slopes[binary, :count], dtype=torch.float32, device=device)
    _connect(decoder.continuous_weight, gaussian @ pairs.T)
    _connect(decoder.binary_weight, bernoulli @ pairs.T / _MAX_BERNOULLI_VARIANCE)

    # The posterior of factor analysis, whose variance is 1 / (1 + information).
    information = torch.zeros(model.factors, device=device)
    information[:count] = gaussian.square().sum(0)
    information[:count] += bernoulli.square().sum(0) / _MAX_BERNOULLI_VARIANCE
    scale = (information / (1 + information)).sqrt().clamp(_MIN_SCALE)
    encoder.mean.norm.weight.copy_(scale)
    encoder.mean.norm.bias.copy_(_SHIFT * scale)
    encoder.log_variance.norm.weight.zero_()
    encoder.log_variance.norm.bias.copy_(-information.log1p())


def _route(layer: Normalised, weights: Tensor) -> None:
    """Let the layer's first units hear its first inputs through `weights`, and nothing else."""
    _connect(layer.linear.weight[: len(weights)], weights)


def _connect(weight: Tensor, first_columns: Tensor) -> None:
    weight.zero_()
    weight[:, : first_columns.shape[1]] = first_columns
