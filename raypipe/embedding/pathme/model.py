"""PathME's multi-modal autoencoder and its gradient, many models as one tensor program.

For assays j, with x̃ the input after dropout and BN batch normalisation::

    hidden  = tanh BN concat_j(encode_j x̃_j)
    score   = tanh BN (merge hidden)                  one unit
    mirror  = tanh BN (spread score)
    x̂_j     = decode_j mirror_j + offset_j

Models of different sizes are padded with zeros. Padding gets no gradient, so it needs no mask.

    ½ Σ_j weight_j ‖x̂_j − x_j‖² / n
    + λ/2 ((1 − α) Σ_j √(size of encode_j) ‖encode_j‖₂ + α Σ |all four layers' weights|)
    + SUPERVISION × the outcome's loss at (head score + intercept), if there is an outcome

It is written out because autograd's bookkeeping costs more than the arithmetic here.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from raypipe.embedding.pathme.stacks import Bucket
from raypipe.embedding.targets import SUPERVISION, Target, outcome_gradient

NORMS = ("hidden", "score", "mirror")
NORM_PARTS = ("gain", "shift", "mean", "variance")
EPSILON = 1e-5
_ONE = torch.ones(())


class Layout:
    """The buckets' weights, then vectors over all hidden units, all features or all models.

    Blocks keep their order everywhere, so dropping models from any such array gives the array of
    the smaller layout.

    Attributes
    ----------
    units
        The model of each hidden unit, padding included.
    vectors
        For each named vector, the model of each entry. ``head`` and ``intercept`` have a row for
        each of `n_outputs`, which is 0 without supervision.
    rows, row_models
        The flat vector as matrices whose every row belongs to one model: their shapes, and the
        models of all rows.
    blocks
        The model and the assay of every block.
    """

    def __init__(self, buckets: Sequence[Bucket], n_models: int, n_outputs: int, device: str):
        self.buckets, self.n_models, self.n_outputs = list(buckets), n_models, n_outputs
        self.device, models = device, np.arange(n_models)
        self.units = np.concatenate([b.models.repeat(b.n_units) for b in buckets])
        self.vectors = {
            "merge": self.units,
            "spread": self.units,
            "offset": np.concatenate([b.models.repeat(b.n_features) for b in buckets]),
            **{
                f"{norm}_{part}": models if norm == "score" else self.units
                for norm in NORMS
                for part in NORM_PARTS
            },
            **dict.fromkeys(("head", "intercept"), np.tile(models, n_outputs)),
        }
        self.rows = [(2 * len(b.models), b.n_units * b.n_features) for b in buckets]
        self.rows.append((sum(map(len, self.vectors.values())), 1))
        self.row_models = np.concatenate(
            [*(np.tile(b.models, 2) for b in buckets), *self.vectors.values()]
        )
        self.row_lengths = np.repeat([length for _, length in self.rows], [n for n, _ in self.rows])
        sizes = (len(b.models) * b.n_units for b in buckets)
        self._places = [
            (len(b.models), b.n_units, start)
            for b, start in zip(buckets, accumulate(sizes, initial=0), strict=False)
        ]
        order = np.argsort(self.units, kind="stable")
        self._owners, self._order, self._starts = map(
            self.tensor, (self.units, order, np.searchsorted(self.units[order], models))
        )
        self.models = [self.tensor(bucket.models) for bucket in buckets]
        assays = np.concatenate([np.full_like(b.models, b.assay) for b in buckets])
        self.blocks = torch.cat(self.models), self.tensor(assays)

    def tensor(self, array: np.ndarray) -> Tensor:
        """Return an array on the stack's device."""
        return torch.as_tensor(array, device=self.device)

    def take(self, kept: np.ndarray) -> "Layout":
        """Return the layout of the models that are marked in `kept`."""
        numbers = kept.cumsum() - 1
        buckets = [b._replace(models=numbers[b.models[kept[b.models]]]) for b in self.buckets]
        buckets = [bucket for bucket in buckets if len(bucket.models)]
        return Layout(buckets, int(kept.sum()), self.n_outputs, self.device)

    def positions(self, kept: np.ndarray) -> Tensor:
        """Return where the models that are marked in `kept` lie in the flat vector."""
        return self.tensor(np.flatnonzero(kept[self.row_models].repeat(self.row_lengths)))

    def per_bucket(self, table: Tensor) -> list[Tensor]:
        """Return the entries of a ``(n_models, n_assays)`` table, each ``(n_blocks, 1, 1)``."""
        pairs = zip(self.buckets, self.models, strict=True)
        return [table[models, bucket.assay].view(-1, 1, 1) for bucket, models in pairs]

    def by_bucket(self, layer: Tensor) -> list[Tensor]:
        """View a new ``(n, n_units)`` layer as ``(n_blocks, n, n_units)`` for each bucket."""
        n, width = layer.shape
        return [layer.as_strided((m, n, h), (h, width, 1), start) for m, h, start in self._places]

    def project(self, weights: Sequence[Tensor], features: Sequence[Tensor]) -> Tensor:
        """Return every bucket's features times its weights, as one ``(n, n_units)`` layer."""
        n = features[0].shape[1]
        layer = features[0].new_empty(len(self.units), n)
        for w, x, (m, h, start) in zip(weights, features, self._places, strict=True):
            torch.bmm(w, x.mT, out=layer.as_strided((m, h, n), (h * n, n, 1), start * n))
        return _transposed(layer)

    def to_models(self, layer: Tensor) -> Tensor:
        """Sum each model's units, in an order that is fixed on a GPU too."""
        sums = torch.embedding_bag(_transposed(layer), self._order, self._starts)[0]
        return _transposed(sums)

    def to_units(self, columns: Tensor) -> Tensor:
        """Repeat each model's column of a ``(n, n_models)`` layer for all of its units."""
        return columns.index_select(1, self._owners)


def _transposed(matrix: Tensor) -> Tensor:
    # With a third axis torch takes its general copy, which is faster on narrow matrices.
    return matrix[None].mT.contiguous()[0]


class Batch(NamedTuple):
    """Samples for every model, as one tensor per bucket of shape ``(n_blocks, n, n_features)``.

    Attributes
    ----------
    values
        Standardised, with 0 in the gaps.
    observed
        1 where a value was measured and 0 elsewhere, or None for a bucket without gaps.
    """

    values: list[Tensor]
    observed: list[Tensor | None]

    def rows(self, index: Tensor) -> "Batch":
        """Return some of the samples."""
        return Batch(
            [values.index_select(1, index) for values in self.values],
            [None if mask is None else mask.index_select(1, index) for mask in self.observed],
        )

    def take(self, layout: Layout, kept: np.ndarray) -> "Batch":
        """Return the samples of the models that are marked in `kept`."""
        taken = Batch([], [])
        for bucket, values, mask in zip(layout.buckets, *self, strict=True):
            if len(blocks := layout.tensor(np.flatnonzero(kept[bucket.models]))):
                taken.values.append(values.index_select(0, blocks))
                taken.observed.append(None if mask is None else mask.index_select(0, blocks))
        return taken


class Activation(NamedTuple):
    """A normalised tanh layer's output, ``(n, n_units)``, and what its gradient needs."""

    output: Tensor
    source: Tensor
    mean: Tensor
    inverse_sd: Tensor


class AutoencoderStack:
    """Autoencoders whose weights and running statistics are all views of `parameters`.

    Attributes
    ----------
    encoders, decoders, offsets
        For each bucket, shape ``(n_blocks, n_units, n_features)``; an offset has one row.
        ``stack[name]`` is one of the layout's vectors.
    """

    def __init__(self, layout: Layout, parameters: Tensor | None = None) -> None:
        sizes = [n * length for n, length in layout.rows]
        if parameters is None:
            parameters = torch.zeros(sum(sizes), device=layout.device)
        self.layout, self.parameters = layout, parameters
        *weights, vectors = parameters.split(sizes)
        self.matrices = [
            part.view(shape) for part, shape in zip([*weights, vectors], layout.rows, strict=True)
        ]
        parts = vectors.split([len(models) for models in layout.vectors.values()])
        self._vectors = dict(zip(layout.vectors, parts, strict=True))
        self._norms = {n: [self[f"{n}_{part}"] for part in NORM_PARTS] for n in NORMS}
        offsets = self["offset"].split([len(b.models) * b.n_features for b in layout.buckets])
        self.encoders, self.decoders, self.offsets = [], [], []
        for bucket, pair, offset in zip(layout.buckets, weights, offsets, strict=True):
            encoder, decoder = pair.view(2, -1, bucket.n_units, bucket.n_features)
            self.encoders.append(encoder)
            self.decoders.append(decoder)
            self.offsets.append(offset.view(-1, 1, bucket.n_features))

    def __getitem__(self, name: str) -> Tensor:
        return self._vectors[name]

    def forward(self, inputs: Sequence[Tensor], momentum: float | None = None) -> list[Activation]:
        """Return the layers of `NORMS`.

        With a `momentum`, normalise by the batch and move the running statistics that far towards
        it. Without, normalise by the running statistics.
        """
        layout = self.layout
        hidden = self._activate("hidden", layout.project(self.encoders, inputs), momentum)
        score = self._activate("score", layout.to_models(hidden.output * self["merge"]), momentum)
        spread = layout.to_units(score.output).mul_(self["spread"])
        return [hidden, score, self._activate("mirror", spread, momentum)]

    def residuals(self, mirror: Sequence[Tensor], target: Batch) -> list[Tensor]:
        """Return each bucket's reconstruction less its values, and 0 in the gaps."""
        residuals = []
        layers = zip(mirror, self.decoders, self.offsets, *target, strict=True)
        for part, decoder, offset, values, observed in layers:
            residual = torch.sub(offset, values).baddbmm_(part, decoder)
            residuals.append(residual if observed is None else residual.mul_(observed))
        return residuals

    def squared_errors(self, batch: Batch, n_assays: int) -> Tensor:
        """Return the sums of squared residuals without dropout, shape ``(n_models, n_assays)``."""
        mirror = self.layout.by_bucket(self.forward(batch.values)[-1].output)
        return total_squares(self.layout, self.residuals(mirror, batch), n_assays)

    def _activate(self, norm: str, source: Tensor, momentum: float | None) -> Activation:
        # tanh x = 2 sigmoid(2x) − 1, and torch's sigmoid is ten times as fast as its tanh on a CPU.
        gain, shift, mean, variance = self._norms[norm]
        output, mean, inverse_sd = torch.native_batch_norm(
            source, gain, shift, mean, variance, momentum is not None, momentum or 0.0, EPSILON
        )
        output = output.add_(output).sigmoid_()
        return Activation(output.add_(output).sub_(_ONE), source, mean, inverse_sd)


def total_squares(layout: Layout, blocks: Sequence[Tensor], n_assays: int) -> Tensor:
    """Return the sum of squares in each block, shape ``(n_models, n_assays)``."""
    norms = blocks[0].new_zeros(layout.n_models, n_assays)
    norms[layout.blocks] = torch.cat([torch.linalg.vector_norm(x, dim=(1, 2)) for x in blocks])
    return norms.square_()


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


class Gradient:
    """The gradient of a stack's loss on batches of one size, written to the stack `out`.

    `squared_groups` squares each assay's norm, as equation 5 of the paper prints it.
    """

    def __init__(
        self, stack: AutoencoderStack, loss: Loss, batch_size: int, *, squared_groups: bool = False
    ) -> None:
        layout = stack.layout
        self.stack, self.out, self._squared_groups = stack, AutoencoderStack(layout), squared_groups
        self._weights = layout.per_bucket(loss.assay_weights / batch_size)
        self._groups = torch.cat(layout.per_bucket(loss.group))
        self._pulls = 2 * self._groups
        self._pull_parts = self._pulls.split([len(bucket.models) for bucket in layout.buckets])
        n_penalised = len(stack.parameters) - layout.rows[-1][0] + 2 * len(layout.units)
        lasso = loss.lasso[:, 0].cpu().numpy()[layout.row_models].repeat(layout.row_lengths)
        self._lasso = layout.tensor(lasso[:n_penalised])
        self._signs = torch.empty_like(self._lasso)
        self._penalised = stack.parameters[:n_penalised], self.out.parameters[:n_penalised]

    def compute(self, inputs: Sequence[Tensor], batch: Batch, target: Target | None = None) -> None:
        """Take one training batch: its `inputs` after dropout, its values and its outcome."""
        stack, out, layout = self.stack, self.out, self.stack.layout
        hidden, score, mirror = stack.forward(inputs, momentum=0.1)
        parts = layout.by_bucket(mirror.output)
        errors = stack.residuals(parts, batch)
        torch._foreach_mul_(errors, self._weights)
        for part, error, decoder, offset in zip(
            parts, errors, out.decoders, out.offsets, strict=True
        ):
            torch.bmm(part.mT, error, out=decoder)
            torch.sum(error, 1, keepdim=True, out=offset)

        upstream = self._backward("mirror", mirror, layout.project(stack.decoders, errors))
        torch.sum(layout.to_units(score.output).mul_(upstream), 0, out=out["spread"])
        upstream = layout.to_models(upstream.mul_(stack["spread"]))
        if target is not None:
            upstream += self._supervise(score.output, target)
        upstream = layout.to_units(self._backward("score", score, upstream))
        torch.sum(upstream * hidden.output, 0, out=out["merge"])
        upstream = self._backward("hidden", hidden, upstream.mul_(stack["merge"]))
        for part, x, encoder in zip(layout.by_bucket(upstream), inputs, out.encoders, strict=True):
            torch.bmm(part.mT, x, out=encoder)
        self._penalise()

    def _penalise(self) -> None:
        if not self._squared_groups:
            for encoder, pull in zip(self.stack.encoders, self._pull_parts, strict=True):
                torch.linalg.vector_norm(encoder, dim=(1, 2), keepdim=True, out=pull)
            torch.div(self._groups, self._pulls.clamp_min_(1e-12), out=self._pulls)
        torch._foreach_addcmul_(self.out.encoders, self.stack.encoders, self._pull_parts)
        weights, gradient = self._penalised
        gradient.addcmul_(torch.sign(weights, out=self._signs), self._lasso)

    def _supervise(self, scores: Tensor, target: Target) -> Tensor:
        """Write the head's gradient, and return that of the scores."""
        shape, scores = (-1, scores.shape[1]), scores[:, None]
        head = self.stack["head"].view(shape)
        logits = torch.addcmul(self.stack["intercept"].view(shape), scores, head)
        upstream = SUPERVISION * outcome_gradient(logits, target)
        torch.sum(upstream * scores, 0, out=self.out["head"].view(shape))
        torch.sum(upstream, 0, out=self.out["intercept"].view(shape))
        return (upstream * head).sum(1)

    def _backward(self, norm: str, layer: Activation, upstream: Tensor) -> Tensor:
        """Write the gradients of a layer's gain and shift, and return that of its input."""
        source, gain, shift = torch.ops.aten.native_batch_norm_backward.default(
            torch.ops.aten.tanh_backward.default(upstream, layer.output),
            layer.source,
            self.stack[f"{norm}_gain"],
            None,
            None,
            layer.mean,
            layer.inverse_sd,
            True,
            EPSILON,
            [True, True, True],
        )
        self.out[f"{norm}_gain"].copy_(gain)
        self.out[f"{norm}_shift"].copy_(shift)
        return source
