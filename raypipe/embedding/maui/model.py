"""maui's stacked variational autoencoder: the network, its likelihood and its starting weights.

    x → hidden → (μ, log σ²),   z = ReLU(μ + σε),   z → hidden → x̂

Every layer but the last is batch-normalised. The loss is −log p(x | z) + β KL(N(μ, σ²) ‖ N(0, 1)),
where p is Gaussian with variance 1 for standardised measurements and Bernoulli for binary ones.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from raypipe.embedding.maui.encoder import NORM_EPSILON

_SHIFT = 1.5
"""A factor starts this many standard deviations above zero, so that ReLU cuts off few samples."""

_MIN_SCALE = 0.08
_MAX_BERNOULLI_VARIANCE = 0.25


class Batch(NamedTuple):
    """Samples in rows: the encoder's `inputs`, and the features that the decoder must predict.

    A mask is 1 where its features were observed, or None if all were. Gaps themselves hold 0.
    """

    inputs: Tensor
    continuous: Tensor
    binary: Tensor
    continuous_mask: Tensor | None
    binary_mask: Tensor | None

    @classmethod
    def of(cls, inputs: np.ndarray, targets: np.ndarray, binary: np.ndarray, device: str) -> Self:
        """Split `targets`, in which NaN marks a gap, by which of its features are `binary`."""
        encoded, continuous, flags = (
            torch.tensor(np.ascontiguousarray(part), dtype=torch.float32, device=device)
            for part in (inputs, targets[:, ~binary], targets[:, binary])
        )
        first, second = (
            (~part.isnan()).float() if part.isnan().any() else None for part in (continuous, flags)
        )
        return cls(encoded, continuous.nan_to_num(), flags.nan_to_num(), first, second)

    def rows(self, positions: Tensor) -> "Batch":
        """Return some of the samples."""
        return Batch._make(
            None if part is None else part.index_select(0, positions) for part in self
        )


def negative_log_likelihood(means: Tensor, logits: Tensor, batch: Batch) -> Tensor:
    """Return −log p of the observed features, in nats per sample."""
    mask = batch.continuous_mask
    if mask is not None:
        means = means * mask
    observed = means.numel() if mask is None else mask.sum()
    squares = functional.mse_loss(means, batch.continuous, reduction="sum")
    bernoulli = functional.binary_cross_entropy_with_logits(
        logits, batch.binary, weight=batch.binary_mask, reduction="sum"
    )
    return ((squares + observed * math.log(2 * math.pi)) / 2 + bernoulli) / len(means)


def kl_divergence(mean: Tensor, log_variance: Tensor) -> Tensor:
    """Return the divergence from the prior, in nats per sample."""
    return (mean.square() + log_variance.exp() - log_variance - 1).sum() / (2 * len(mean))


def sample(mean: Tensor, log_variance: Tensor, noise: Tensor) -> Tensor:
    """Return rectified factors drawn with standard normal `noise`."""
    return (mean + (log_variance / 2).exp() * noise).relu()


class Normalised(nn.Module):
    """A linear layer followed by batch normalisation."""

    def __init__(self, n_inputs: int, n_outputs: int) -> None:
        super().__init__()
        # Made on no device, a layer draws nothing from the caller's torch generator.
        self.linear = nn.Linear(n_inputs, n_outputs, bias=False, device="meta")
        self.linear.weight = nn.Parameter(torch.zeros(n_outputs, n_inputs))
        self.norm = nn.BatchNorm1d(n_outputs, NORM_EPSILON)

    def forward(self, inputs: Tensor) -> Tensor:
        # Calls to the two modules would cost more than a small layer's arithmetic.
        norm, outputs = self.norm, functional.linear(inputs, self.linear.weight)
        statistics = (None, None) if self.training else (norm.running_mean, norm.running_var)
        return torch.native_batch_norm(
            outputs, norm.weight, norm.bias, *statistics, self.training, 0.0, NORM_EPSILON
        )[0]

    def freeze(self, inputs: Tensor) -> Tensor:
        """Take the statistics for evaluation from `inputs`, and return their outputs."""
        outputs = self.linear(inputs)
        mean = torch.mean(outputs, dim=0, out=self.norm.get_buffer("running_mean"))
        torch.mean((outputs - mean).square_(), dim=0, out=self.norm.get_buffer("running_var"))
        return self.norm(outputs)


class Encoder(nn.Module):
    """From inputs to the mean and log variance of the factors before they are rectified."""

    def __init__(self, n_inputs: int, hidden: int, factors: int) -> None:
        super().__init__()
        self.hidden = Normalised(n_inputs, hidden)
        self.activation = nn.ReLU()
        self.mean = Normalised(hidden, factors)
        self.log_variance = Normalised(hidden, factors)

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.activation(self.hidden(inputs))
        return self.mean(hidden), self.log_variance(hidden)


class Decoder(nn.Module):
    """From factors to the means of continuous features and the logits of binary ones."""

    def __init__(self, factors: int, hidden: int, n_continuous: int, n_binary: int) -> None:
        super().__init__()
        self.hidden = Normalised(factors, hidden)
        self.continuous_weight = nn.Parameter(torch.zeros(n_continuous, hidden))
        self.continuous_bias = nn.Parameter(torch.zeros(n_continuous))
        self.binary_weight = nn.Parameter(torch.zeros(n_binary, hidden))
        self.binary_bias = nn.Parameter(torch.zeros(n_binary))

    def forward(self, factors: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.hidden(factors).relu()
        return (
            functional.linear(hidden, self.continuous_weight, self.continuous_bias),
            functional.linear(hidden, self.binary_weight, self.binary_bias),
        )


class VAE(nn.Module):
    """The encoder and the decoder. Its matrices are zero until `start_at_random` draws them."""

    def __init__(
        self, n_inputs: int, hidden: int, factors: int, n_continuous: int, n_binary: int
    ) -> None:
        super().__init__()
        self.factors = factors
        self.encoder = Encoder(n_inputs, hidden, factors)
        self.decoder = Decoder(factors, hidden, n_continuous, n_binary)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Return a trained model in evaluation mode. Other names in `arrays` are ignored."""
        hidden, n_inputs = arrays["encoder.hidden.linear.weight"].shape
        sized = ("encoder.mean.linear.weight", "decoder.continuous_bias", "decoder.binary_bias")
        model = cls(n_inputs, hidden, *(len(arrays[name]) for name in sized))
        model.load_state_dict({name: torch.tensor(arrays[name]) for name in model.state_dict()})
        return model.eval().requires_grad_(False)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the weights and the normalisations' statistics."""
        return {name: tensor.cpu().numpy() for name, tensor in self.state_dict().items()}

    def forward(self, batch: Batch, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return −log p(x | z), the KL divergence and the factors' means before their ReLU."""
        mean, log_variance = self.encoder(batch.inputs)
        means, logits = self.decoder(sample(mean, log_variance, noise))
        return (
            negative_log_likelihood(means, logits, batch),
            kl_divergence(mean, log_variance),
            mean,
        )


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


@torch.no_grad()
def start_at_components(model: VAE, batch: Batch, slopes: np.ndarray, binary: np.ndarray) -> None:
    """Turn a randomly started model into factor analysis with these `slopes` on its inputs.

    The inputs must be principal components. Each passes a hidden layer unchanged, through two
    units, as u = ReLU(u) − ReLU(−u). The other units keep their random inputs, with no output yet.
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
    """Connect the layer's first units to its first inputs by `weights`, and to nothing else."""
    _connect(layer.linear.weight[: len(weights)], weights)


def _connect(weight: Tensor, first_columns: Tensor) -> None:
    weight.zero_()
    weight[:, : first_columns.shape[1]] = first_columns
