"""PathME's multi-modal autoencoder, many models as one tensor program.

For assays j, with x̃ the input after dropout and BN batch normalisation::

    hidden  = tanh BN concat_j(encode_j x̃_j)
    score   = tanh BN (merge hidden)                  one unit
    mirror  = tanh BN (spread score)
    x̂_j     = decode_j mirror_j + offset_j
    loss    = ½ Σ_j weight_j ‖x̂_j − x_j‖² / n
              + λ/2 ((1 − α) Σ_j √(size of encode_j) ‖encode_j‖₂ + α Σ |all four layers' weights|)

Models of different sizes are padded with zeros. Padding gets no gradient, so it needs no mask.
Gradients are written out because autograd's bookkeeping costs more than the arithmetic here.
"""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

EPSILON = 1e-5
NORMS = ("hidden", "score", "mirror")


class Batch(NamedTuple):
    """Samples for every model, as one tensor per assay of shape ``(n_models, n, n_features)``.

    Attributes
    ----------
    values
        Standardised, with 0 in the gaps.
    observed
        1 where a value was measured and 0 elsewhere, or None for an assay without gaps.
    """

    values: list[Tensor]
    observed: list[Tensor | None]

    def take(self, dim: int, index: Tensor) -> "Batch":
        """Return some of the models (`dim` 0) or of the samples (`dim` 1)."""
        return Batch(
            [values.index_select(dim, index) for values in self.values],
            [None if mask is None else mask.index_select(dim, index) for mask in self.observed],
        )


class Loss(NamedTuple):
    """Each model's coefficients in the loss, with models along the first axis.

    Attributes
    ----------
    assay_weights
        Shape ``(n_models, n_assays)``.
    lasso
        λα/2, shape ``(n_models, 1)``.
    group
        λ(1 − α)/2 times the root of each assay's number of weights, as `assay_weights`.
    """

    assay_weights: Tensor
    lasso: Tensor
    group: Tensor


class _Activation(NamedTuple):
    """A normalised tanh layer's output, ``(n, n_models, n_units)``, and what its gradient needs."""

    output: Tensor
    source: Tensor
    gain: Tensor
    mean: Tensor
    inverse_sd: Tensor


def parameter_shapes(features: Sequence[int], units: Sequence[int]) -> dict[str, tuple[int, ...]]:
    """Return one model's parameters in the order of storage, the penalised weights first."""
    shapes: dict[str, tuple[int, ...]] = {}
    for layer in ("encode", "decode"):
        shapes |= {f"{layer}{j}": size for j, size in enumerate(zip(units, features, strict=True))}
    shapes |= {"merge": (sum(units),), "spread": (sum(units),)}
    shapes |= {f"offset{j}": (1, n) for j, n in enumerate(features)}
    for norm, n in zip(NORMS, (sum(units), 1, sum(units)), strict=True):
        shapes |= {f"{norm}_gain": (n,), f"{norm}_shift": (n,)}
    return shapes


class AutoencoderStack:
    """Autoencoders with `features` inputs and `units` hidden units per assay.

    Attributes
    ----------
    parameters
        One row per model. ``stack[name]`` is a view of one of `parameter_shapes`.
    statistics
        For each of `NORMS`, the running mean and variance, shape ``(2, n_models, n_units)``.
    """

    def __init__(
        self,
        features: Sequence[int],
        units: Sequence[int],
        parameters: Tensor,
        statistics: dict[str, Tensor],
    ) -> None:
        self.features, self.units = list(features), list(units)
        self.parameters, self.statistics = parameters, statistics
        shapes = parameter_shapes(features, units)
        blocks = parameters.split([math.prod(shape) for shape in shapes.values()], dim=1)
        self._views = {
            name: block.unflatten(1, shape)
            for (name, shape), block in zip(shapes.items(), blocks, strict=True)
        }
        self._weights = parameters[:, : sum(b.shape[1] for b in blocks[: 2 * len(features) + 2])]
        self._signs = parameters.new_empty(self._weights.shape)
        self.encoders, self.decoders, self.offsets = (
            [self[f"{layer}{j}"] for j in range(len(features))]
            for layer in ("encode", "decode", "offset")
        )

    @classmethod
    def zeros(
        cls, n_models: int, features: Sequence[int], units: Sequence[int], device: str
    ) -> "AutoencoderStack":
        """Return a stack that is all padding."""
        shapes = parameter_shapes(features, units)
        parameters = torch.zeros(n_models, sum(map(math.prod, shapes.values())), device=device)
        statistics = {n: parameters.new_zeros(2, n_models, *shapes[f"{n}_gain"]) for n in NORMS}
        return cls(features, units, parameters, statistics)

    def __getitem__(self, name: str) -> Tensor:
        return self._views[name]

    def unit_slices(self, units: Sequence[int]) -> list[slice]:
        """Return where a model with `units` per assay lies in the padded hidden layer."""
        starts = accumulate(self.units, initial=0)
        return [slice(start, start + n) for start, n in zip(starts, units, strict=False)]

    def take(self, models: Tensor) -> "AutoencoderStack":
        """Return a copy of some of the models."""
        statistics = {name: pair.index_select(1, models) for name, pair in self.statistics.items()}
        return AutoencoderStack(self.features, self.units, self.parameters[models], statistics)

    def put(self, models: Tensor, source: "AutoencoderStack", rows: Tensor) -> None:
        """Overwrite some of the models with the `rows` of `source`."""
        self.parameters.index_copy_(0, models, source.parameters.index_select(0, rows))
        for name, pair in self.statistics.items():
            pair.index_copy_(1, models, source.statistics[name].index_select(1, rows))

    def forward(self, inputs: Sequence[Tensor], momentum: float | None = None) -> list[_Activation]:
        """Return the layers of `NORMS`.

        With a `momentum`, normalise by the batch and move the running statistics that far towards
        it. Without, normalise by the running statistics.
        """
        hidden = self._activate("hidden", _project(self.encoders, inputs), momentum)
        score = self._activate("score", (hidden.output * self["merge"]).sum(2, True), momentum)
        return [hidden, score, self._activate("mirror", score.output * self["spread"], momentum)]

    def by_assay(self, units: Tensor) -> tuple[Tensor, ...]:
        """Return each assay's part of a hidden layer, shape ``(n_models, n, n_units)``."""
        return units.transpose(0, 1).split_with_sizes(self.units, dim=2)

    def residuals(self, mirror: Tensor, target: Batch) -> list[Tensor]:
        """Return each assay's reconstruction less its values, and 0 in the gaps."""
        residuals = []
        for j, part in enumerate(self.by_assay(mirror)):
            residual = (self.offsets[j] - target.values[j]).baddbmm_(part, self.decoders[j])
            observed = target.observed[j]
            residuals.append(residual if observed is None else residual.mul_(observed))
        return residuals

    def squared_errors(self, batch: Batch) -> Tensor:
        """Return the sums of squared residuals without dropout, shape ``(n_models, n_assays)``."""
        residuals = self.residuals(self.forward(batch.values)[-1].output, batch)
        return torch.stack([residual.square_().sum((1, 2)) for residual in residuals], dim=1)

    def gradient(
        self,
        inputs: Sequence[Tensor],
        target: Batch,
        loss: Loss,
        out: Tensor,
        *,
        squared_groups: bool = False,
    ) -> None:
        """Write the gradient of the loss on one training batch to `out`, shaped as `parameters`.

        `squared_groups` squares each assay's norm, as equation 5 of the paper prints it.
        """
        hidden, score, mirror = self.forward(inputs, momentum=0.1)
        weights = (loss.assay_weights / inputs[0].shape[1]).T[:, :, None, None]
        errors = self.residuals(mirror.output, target)
        torch._foreach_mul_(errors, list(weights))
        parts = self.by_assay(mirror.output)
        decode = [torch.bmm(part.mT, error) for part, error in zip(parts, errors, strict=True)]

        upstream, *mirror_norm = _backward(mirror, _project(self.decoders, errors))
        spread = (upstream * score.output).sum(0)
        upstream, *score_norm = _backward(score, (upstream * self["spread"]).sum(2, True))
        merge = (upstream * hidden.output).sum(0)
        upstream, *hidden_norm = _backward(hidden, upstream * self["merge"])

        encode = []
        for j, part in enumerate(self.by_assay(upstream)):
            matrix, strength = self.encoders[j], loss.group[:, j, None, None]
            if squared_groups:
                pull = 2 * strength
            else:
                norm = torch.linalg.vector_norm(matrix, dim=(1, 2), keepdim=True)
                pull = strength / norm.clamp_min_(1e-12)
            encode.append(torch.bmm(part.mT, inputs[j]).addcmul_(matrix, pull))

        offsets = [error.sum(dim=1) for error in errors]
        blocks = [
            *encode,
            *decode,
            merge,
            spread,
            *offsets,
            *hidden_norm,
            *score_norm,
            *mirror_norm,
        ]
        torch.cat([block.view(out.shape[0], -1) for block in blocks], dim=1, out=out)
        signs = torch.sign(self._weights, out=self._signs)
        out[:, : signs.shape[1]].addcmul_(signs, loss.lasso)

    def _activate(self, norm: str, source: Tensor, momentum: float | None) -> _Activation:
        # tanh x = 2 sigmoid(2x) − 1, and torch's sigmoid is ten times as fast as its tanh on a CPU.
        gain, shift = ((2 * self[f"{norm}_{part}"]).view(-1) for part in ("gain", "shift"))
        rows = source.flatten(1)
        mean, variance = self.statistics[norm].view(2, -1)
        output, mean, inverse_sd = torch.native_batch_norm(
            rows, gain, shift, mean, variance, momentum is not None, momentum or 0.0, EPSILON
        )
        output = output.sigmoid_().mul_(2).sub_(1).view_as(source)
        return _Activation(output, rows, gain / 2, mean, inverse_sd)


def _project(weights: Sequence[Tensor], features: Sequence[Tensor]) -> Tensor:
    """Return every assay's features times its weights, laid out as a hidden layer."""
    products = [torch.bmm(w, x.mT) for w, x in zip(weights, features, strict=True)]
    return torch.cat(products, dim=1).permute(2, 0, 1).contiguous()


def _backward(layer: _Activation, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of a layer's input, gain and shift from that of its output."""
    rows = torch.ops.aten.tanh_backward(upstream, layer.output).view_as(layer.source)
    source, gain, shift = torch.ops.aten.native_batch_norm_backward(
        rows,
        layer.source,
        layer.gain,
        None,
        None,
        layer.mean,
        layer.inverse_sd,
        True,
        EPSILON,
        [True, True, True],
    )
    return source.view_as(upstream), gain, shift
