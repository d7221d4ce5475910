"""Deep SHAP (Lundberg and Lee 2017) for networks with one hidden layer, as matrix products.

Against one background sample b, every activation is replaced by its secant between b and the
patient x, which makes the network linear, with multipliers m_b. A feature's attribution is

    φ = mean_b m_b (x − b) = x · mean_b m_b − mean_b (m_b · b),

and both means are products with the first layer, so nothing holds patients × background ×
features. Patients lie along the last axis of every tensor.

maui and PCA read the fused assays, whose gaps are filled by a linear map of what was measured.
The credit for a filled value goes back through that map, to the measurements behind it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from raypipe.embedding.fusion import Fusion
from raypipe.embedding.maui.encoder import folded

_COLUMNS = 256
"""Samples times outputs in one product."""


class Shares(NamedTuple):
    """One output of each sample: `base` plus a column of `values`, ``(n_features, n_samples)``.

    The base is the background's mean output. A gap gets no share: what it would have had from
    differing from the background is in the base.
    """

    values: np.ndarray
    base: np.ndarray


class ScoreShares(NamedTuple):
    """The same for several scores. A row of `values` belongs to one score and one feature.

    `base` has shape ``(n_scores, n_samples)``.
    """

    scores: np.ndarray
    features: np.ndarray
    values: np.ndarray
    base: np.ndarray


class Network(Protocol):
    """An encoder whose outputs can be attributed.

    `samples` and `background` are standardised, with features in columns and NaN in the gaps.
    """

    def of_profiles(
        self, samples: np.ndarray, background: np.ndarray, weights: np.ndarray, device: str
    ) -> Shares:
        """Attribute each sample's sum of profiles times its row of `weights`."""

    def of_scores(self, samples: np.ndarray, background: np.ndarray, device: str) -> ScoreShares:
        """Attribute every score."""

    def only(self, score: int) -> "Network":
        """Return the network with one of its outputs."""


def tensor(array: np.ndarray, device: str) -> Tensor:
    """Return a contiguous copy in single precision."""
    return torch.from_numpy(np.array(array, np.float32, order="C")).to(device)


def tanh_secants(first: Tensor, second: Tensor) -> Tensor:
    """Return (tanh a − tanh b) / (a − b), in a form that does not cancel where a is near b."""
    step = first - second
    return step.tanh().div_(step).nan_to_num_(1.0).mul_(1 - first.tanh() * second.tanh())


def relu_secants(first: Tensor, second: Tensor) -> Tensor:
    """Return (ReLU a − ReLU b) / (a − b), and the slope where a is b."""
    step = first - second
    return torch.where(step == 0, first > 0, (first.relu() - second.relu()) / step)


class FirstLayer:
    """A stack of linear layers, ``(n_stacked, n_units, n_features)``, and their backgrounds.

    `background` has shape ``(n_stacked, n_features, n_background)``.
    """

    def __init__(self, weights: Tensor, background: Tensor) -> None:
        self._weights = weights.mT / background.shape[-1]
        self._products = (background[..., None] * self._weights[:, :, None]).flatten(2)

    def spread(self, multipliers: Tensor) -> tuple[Tensor, Tensor]:
        """Return mean_b m_b and mean_b (m_b · b), each ``(n_stacked, n_features, n_samples)``.

        Parameters
        ----------
        multipliers
            Of the layer's units, shape ``(n_stacked, n_background, n_units, n_samples)``.
        """
        return self._weights @ multipliers.sum(dim=1), self._products @ multipliers.flatten(1, 2)


@dataclass(frozen=True)
class FactorNetwork:
    """The `deep_shap.Network` of ``f(second · f(first · project · x + bias) + output_bias)``.

    Attributes
    ----------
    rectified
        Whether f is ReLU, or else does nothing.
    profile_centre, profile_scale
        From the outputs before their activation to the profiles.
    """

    fusion: Fusion
    project: np.ndarray
    first: np.ndarray
    bias: np.ndarray
    second: np.ndarray
    output_bias: np.ndarray
    profile_centre: np.ndarray
    profile_scale: np.ndarray
    rectified: bool

    @classmethod
    def of_vae(cls, fusion: Fusion, model: Mapping[str, np.ndarray]) -> Self:
        """Return the path from the features to the means of the factors."""
        (first, bias), output = folded(model, "hidden"), folded(model, "mean")
        axes = model["axes"].T
        bias = bias - first @ (axes @ model["centre"])
        if len(first) < len(axes):
            first, axes = np.eye(len(first)), first @ axes
        profiles = model["factor_centre"], model["factor_weights"]
        # The weighting of assays is symmetric, so it may be applied to the axes instead.
        return cls(fusion, fusion.fuse(axes), first, bias, *output, *profiles, rectified=True)

    @classmethod
    def of_components(cls, fusion: Fusion, centre: np.ndarray, axes: np.ndarray) -> Self:
        """Return the projection on `axes`, shape ``(n_features, n_components)``."""
        same, zero = np.eye(axes.shape[1]), np.zeros(axes.shape[1])
        layers = fusion.fuse(axes.T), same, -centre @ axes, same, zero
        return cls(fusion, *layers, zero, zero + 1, rectified=False)

    def only(self, score: int) -> Self:
        """Return the network of one factor."""
        outputs = ("second", "output_bias", "profile_centre", "profile_scale")
        return replace(self, **{name: getattr(self, name)[[score]] for name in outputs})

    def of_profiles(
        self, samples: np.ndarray, background: np.ndarray, weights: np.ndarray, device: str
    ) -> Shares:
        """Attribute each sample's sum of profiles times its row of `weights`."""
        pair = _Comparison(self, samples, background, device)
        scale = weights * self.profile_scale
        values, unmeasured = pair.attribute(tensor((scale @ self.second).T, device)[None, :, None])
        expected = pair.others.mean(dim=0)[:, 0].cpu().numpy() - self.profile_centre
        return Shares(values[0], scale @ expected + unmeasured[0])

    def of_scores(self, samples: np.ndarray, background: np.ndarray, device: str) -> ScoreShares:
        """Attribute every factor to every feature."""
        pair = _Comparison(self, samples, background, device)
        step = max(1, _COLUMNS // len(samples))
        gains = pair.secants(pair.outputs, pair.others).split(step, dim=1)
        rows = tensor(self.second.T, device).split(step, dim=1)
        parts = [
            pair.attribute(gain[:, None] * row[..., None])
            for gain, row in zip(gains, rows, strict=True)
        ]
        values, unmeasured = map(np.concatenate, zip(*parts, strict=True))
        base = pair.activate(pair.others).mean(dim=0).cpu().numpy() + unmeasured
        scores, features = np.indices(values.shape[:2]).reshape(2, -1)
        return ScoreShares(scores, features, values.reshape(-1, len(samples)), base)


class _Comparison:
    """Samples and their background, run through a network.

    `outputs` and `others` are theirs before the last activation, with shapes ``(n_scores,
    n_samples)`` and ``(n_background, n_scores, 1)``.
    """

    def __init__(
        self, network: FactorNetwork, samples: np.ndarray, background: np.ndarray, device: str
    ) -> None:
        self.network, self.gaps = network, np.isnan(samples)
        self.complete = tensor(network.fusion.complete(samples).T, device)
        background = network.fusion.complete(background)
        if not network.rectified:
            background = background.mean(axis=0, keepdims=True)
        references, project = tensor(background.T, device), tensor(network.project, device)
        self.first, second = tensor(network.first, device), tensor(network.second, device)
        bias, last = (tensor(b[:, None], device) for b in (network.bias, network.output_bias))
        own = self.first @ (project @ self.complete) + bias
        others = (self.first @ (project @ references) + bias).T[..., None]
        self.outputs, self.others = (second @ self.activate(h) + last for h in (own, others))
        self.hidden_secants = self.secants(own, others)
        self.layer = FirstLayer(project[None], references[None])

    def activate(self, values: Tensor) -> Tensor:
        return values.relu() if self.network.rectified else values

    def secants(self, own: Tensor, others: Tensor) -> Tensor:
        return relu_secants(own, others) if self.network.rectified else torch.ones_like(own[None])

    def attribute(self, gains: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """Return shares by output, feature and sample, and the gaps' part of each base.

        `gains` multiplies the hidden units, by background sample, unit, output and sample.
        """
        multipliers = self.first.T @ (gains * self.hidden_secants[:, :, None]).flatten(2)
        slopes, offsets = (
            part[0].unflatten(1, gains.shape[2:]).transpose(0, 1)
            for part in self.layer.spread(multipliers[None])
        )
        values = (slopes * self.complete - offsets).cpu().numpy()
        unmeasured = np.zeros(gains.shape[2:])
        if len(rows := np.flatnonzero(self.gaps.any(axis=1))):
            gaps = self.gaps[rows]
            slope, offset, complete = (
                part.cpu().numpy()[..., rows].mT for part in (slopes, offsets, self.complete)
            )
            passed_on = self.network.fusion.expected(slope * gaps, ~gaps) * complete
            values[..., rows] = (values[..., rows] + passed_on.mT) * ~gaps.T
            unmeasured[:, rows] = -(offset * gaps).sum(axis=2)
        return values, unmeasured
