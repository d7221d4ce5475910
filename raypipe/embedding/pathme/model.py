"""PathME's multi-modal autoencoder and its gradient, many models as one tensor program.

For assays j, with x̃ the input after dropout and BN batch normalisation::

    hidden  = tanh BN concat_j(encode_j x̃_j)
    score   = tanh BN (merge hidden)                  one unit
    mirror  = tanh BN (spread score)
    x̂_j     = decode_j mirror_j + offset_j

Side by side, the models are one network whose layers are sparse matrices. So nothing is padded,
and a step takes the same few calls for any mix of sizes. Every array of samples has them in its
columns. A model's loss is::

    ½ Σ_j weight_j ‖x̂_j − x_j‖² / n
    + λ/2 ((1 − α) Σ_j √(size of encode_j) ‖encode_j‖₂ + α Σ |all four layers' weights|)
    + SUPERVISION × the outcome's loss at (head score + intercept), if there is an outcome

Its gradient is written out because autograd's bookkeeping costs more than the arithmetic here.
"""

import warnings
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from raypipe.embedding.targets import SUPERVISION, Target, outcome_gradient

NORMS = ("hidden", "score", "mirror")
NORM_PARTS = ("gain", "shift", "mean", "variance")
EPSILON = 1e-5
_ONE = torch.ones(())
_VECTOR_WIDTH = 8


class Links(NamedTuple):
    """Where a sparse matrix has entries: row i has ``columns[starts[i] : starts[i + 1]]``.

    Both products add in a fixed order, on a GPU too.
    """

    starts: Tensor
    columns: Tensor

    def times(self, entries: Tensor | None, dense: Tensor) -> Tensor:
        """Return the matrix with these `entries`, or with ones, times `dense`."""
        starts, columns = self
        return torch.embedding_bag(dense, columns, starts, False, 0, False, entries, True)[0]

    def matrix(self, entries: Tensor, n_columns: int) -> Tensor:
        """Return the sparse matrix that shares its memory with `entries`."""
        with warnings.catch_warnings(action="ignore"):  # That sparse tensors are in beta.
            shape = len(self.starts) - 1, n_columns
            return torch.sparse_csr_tensor(*self, entries, shape, check_invariants=False)

    def products(self, left: Tensor, right: Tensor) -> Tensor:
        """Return the matrix's entries in ``left @ right.T``."""
        entries = left.new_zeros(len(self.columns))
        _add_products(self.matrix(entries, len(right)), left, right)
        return entries


def _add_products(matrix: Tensor, left: Tensor, right: Tensor) -> None:
    if (short := _VECTOR_WIDTH - left.shape[1]) > 0:  # Shorter sums take ten times as long.
        left, right = (torch.constant_pad_nd(side, (0, short)) for side in (left, right))
    torch.sparse.sampled_addmm(matrix, left, right.T, out=matrix)


def _ranges(firsts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return `counts` rising numbers from each of `firsts`, end to end."""
    return np.arange(counts.sum()) + (firsts - _firsts(counts)).repeat(counts)


def _firsts(counts: np.ndarray) -> np.ndarray:
    return counts.cumsum() - counts


class Layout:
    """How the models of a stack lie in its arrays.

    A block is one model's part of one assay. Blocks, and so their features, units and weights, are
    always in the order of models and then assays. Dropping models from any array therefore gives
    the array of the smaller layout.

    Parameters
    ----------
    shapes
        The features and units of every block, ``(n_models, n_assays, 2)``. Both may be 0.
    reads
        For each feature, its row in a table of samples, which models share. If there are gaps, a
        second line names the row that is 1 where the feature was measured and 0 elsewhere.
    n_outputs
        Of each model's ``head``, which is 0 without supervision.

    Attributes
    ----------
    feature_blocks, unit_blocks, weight_blocks
        The block of each feature, hidden unit, and weight of the encoder or decoder.
    vectors, owners
        The model of each entry of each named vector, and of all of them end to end.
    """

    def __init__(self, shapes: np.ndarray, reads: np.ndarray, n_outputs: int, device: str) -> None:
        self.shapes, self.reads, self.n_outputs, self.device = shapes, reads, n_outputs, device
        self.n_models, self.n_assays = shapes.shape[:2]
        widths, units = shapes.reshape(-1, 2).T
        blocks, models = np.arange(len(widths)), np.arange(self.n_models)
        self.feature_blocks, self.unit_blocks = blocks.repeat(widths), blocks.repeat(units)
        self.weight_blocks = blocks.repeat(widths * units)
        weight_models = models.repeat(shapes.prod(axis=2).sum(axis=1))
        feature_models, unit_models = (models.repeat(n) for n in shapes.sum(axis=1).T)
        normalised = dict(zip(NORMS, (unit_models, models, unit_models), strict=True))
        self.vectors = {
            "encode": weight_models,
            "merge": unit_models,
            "spread": unit_models,
            "decode": weight_models,
            "offset": feature_models,
            **{f"{norm}_{part}": normalised[norm] for part in NORM_PARTS for norm in NORMS},
            **dict.fromkeys(("head", "intercept"), np.tile(models, n_outputs)),
        }
        self.owners = np.concatenate(list(self.vectors.values()))
        self.sources, *self.masks = self.indices(reads)

        # An offset is the weight of one more unit in each block, whose output is always 1.
        rows = np.concatenate([self.unit_blocks, blocks])
        features = _ranges(_firsts(widths)[rows], widths[rows])
        n_units, n_weights = len(unit_models), len(weight_models)
        self.outputs = self.links(widths[rows], features)
        self.inputs = Links(self.outputs.starts[: n_units + 1], self.outputs.columns[:n_weights])
        self.table_inputs = self.inputs._replace(columns=self.sources[self.inputs.columns])
        self.model_units = self.links(shapes[..., 1].sum(axis=1), np.arange(n_units))
        self.unit_models = self.links(np.ones(n_units, int), unit_models)
        self.block_features = self.links(widths, np.arange(len(feature_models)))

        # The decoder's forward pass takes the same weights feature by feature.
        counts = units[self.feature_blocks] + 1
        ranks = np.concatenate([_ranges(0 * units, units), units]).repeat(widths[rows])
        order = np.empty_like(features)
        order[_firsts(counts)[features] + ranks] = np.arange(len(features))
        self.by_feature = self.indices(order)
        self.feature_units = self.links(counts, np.arange(len(rows)).repeat(widths[rows])[order])

    def tensor(self, array: np.ndarray) -> Tensor:
        """Return an array on the stack's device."""
        return torch.as_tensor(array, device=self.device)

    def indices(self, array: np.ndarray) -> Tensor:
        """Return positions on the stack's device."""
        return self.tensor(array.astype(np.int32))

    def links(self, counts: np.ndarray, columns: np.ndarray) -> Links:
        """Return the links of a matrix whose rows have `counts` of the `columns`."""
        return Links(self.indices(np.append(0, counts.cumsum())), self.indices(columns))

    def take(self, kept: np.ndarray) -> "Layout":
        """Return the layout of the models that are marked in `kept`."""
        reads = self.reads.compress(kept[self.vectors["offset"]], axis=1)
        return Layout(self.shapes[kept], reads, self.n_outputs, self.device)

    def positions(self, kept: np.ndarray) -> Tensor:
        """Return where the models that are marked in `kept` lie in the flat vector."""
        return self.tensor(np.flatnonzero(kept.take(self.owners)))

    def total_squares(self, features: Tensor) -> Tensor:
        """Return the sum of squares in each block of `features`, shape ``(n_models, n_assays)``."""
        squares = torch.linalg.vector_norm(features, dim=1, keepdim=True).square_()
        return self.block_features.times(None, squares).view(self.n_models, self.n_assays)

    def values(self, table: Tensor) -> Tensor:
        """Return every model's features in a table of samples."""
        return table.index_select(0, self.sources)


class Activation(NamedTuple):
    """A normalised tanh layer's output, ``(n_units, n)``, and what its gradient needs."""

    output: Tensor
    source: Tensor
    mean: Tensor
    inverse_sd: Tensor


class AutoencoderStack:
    """Autoencoders whose weights and running statistics are all views of `parameters`.

    ``stack[name]`` is one of the layout's vectors. In ``encode`` and ``decode``, each block is a
    matrix of units by features.
    """

    def __init__(self, layout: Layout, parameters: Tensor | None = None) -> None:
        if parameters is None:
            parameters = torch.zeros(len(layout.owners), device=layout.device)
        self.layout, self.parameters = layout, parameters
        parts = parameters.split([len(models) for models in layout.vectors.values()])
        self._vectors = dict(zip(layout.vectors, parts, strict=True))
        self._norms = {n: [self[f"{n}_{part}"] for part in NORM_PARTS] for n in NORMS}
        self.output_weights = self.span("decode", "offset")

    def __getitem__(self, name: str) -> Tensor:
        return self._vectors[name]

    def span(self, first: str, last: str) -> Tensor:
        """Return the vectors from `first` to `last` as one."""
        start, end = (self[name].storage_offset() for name in (first, last))
        return self.parameters.as_strided([end - start + len(self[last])], [1], start)

    def forward(self, table: Tensor, momentum: float | None = None) -> list[Activation]:
        """Return the layers of `NORMS` for a table of samples, without dropout.

        With a `momentum`, normalise by the batch and move the running statistics that far towards
        it. Without, normalise by the running statistics.
        """
        return self.layers(self.layout.table_inputs.times(self["encode"], table), momentum)

    def layers(self, encoded: Tensor, momentum: float | None) -> list[Activation]:
        """Go on as `forward` does from the first layer's products."""
        layout, hidden = self.layout, self._activate("hidden", encoded, momentum)
        merged = layout.model_units.times(self["merge"], hidden.output)
        score = self._activate("score", merged, momentum)
        spread = layout.unit_models.times(self["spread"], score.output)
        return [hidden, score, self._activate("mirror", spread, momentum)]

    def with_ones(self, mirror: Tensor) -> Tensor:
        """Return the mirror layer and the units that the offsets belong to."""
        n_blocks = self.layout.n_models * self.layout.n_assays
        return torch.constant_pad_nd(mirror, (0, 0, 0, n_blocks), 1.0)

    def residuals(self, units: Tensor, values: Tensor, table: Tensor) -> Tensor:
        """Return the reconstruction from `units` less the `values` of `table`, and 0 in gaps."""
        weights = self.output_weights.index_select(0, self.layout.by_feature)
        residuals = self.layout.feature_units.times(weights, units).sub_(values)
        for mask in self.layout.masks:
            residuals.mul_(table.index_select(0, mask))
        return residuals

    def squared_errors(self, table: Tensor) -> Tensor:
        """Return the sums of squared residuals without dropout, shape ``(n_models, n_assays)``."""
        units = self.with_ones(self.forward(table)[-1].output)
        return self.layout.total_squares(self.residuals(units, self.layout.values(table), table))

    def _activate(self, norm: str, source: Tensor, momentum: float | None) -> Activation:
        # tanh x = 2 sigmoid(2x) − 1, and torch's sigmoid is much faster than its tanh on a CPU.
        source, training = source.unsqueeze(0), momentum is not None
        gain, shift, mean, variance = self._norms[norm]
        output, mean, inverse_sd = torch.native_batch_norm(
            source, gain, shift, mean, variance, training, momentum or 0.0, EPSILON
        )
        output = output.add_(output).sigmoid_()
        return Activation(output.add_(output).sub_(_ONE).squeeze(0), source, mean, inverse_sd)


class Loss(NamedTuple):
    """Each model's coefficients in the loss, with models along the first axis.

    Attributes
    ----------
    assay_weights
        Shape ``(n_models, n_assays)``.
    lasso
        λα/2.
    group
        λ(1 − α)/2 times the root of each assay's number of weights, as `assay_weights`.
    keep
        The probability that dropout keeps an input.
    """

    assay_weights: np.ndarray
    lasso: np.ndarray
    group: np.ndarray
    keep: np.ndarray


class Gradient:
    """The gradient of a stack's loss on batches of one size, written to the stack `out`.

    `squared_groups` squares each assay's norm, as equation 5 of the paper prints it.
    """

    def __init__(
        self, stack: AutoencoderStack, loss: Loss, batch_size: int, *, squared_groups: bool = False
    ) -> None:
        layout, out = stack.layout, AutoencoderStack(stack.layout)
        self.stack, self.out, self._squared_groups = stack, out, squared_groups
        n_features, n_units = len(layout.feature_blocks), len(layout.unit_blocks)
        self._encode = layout.inputs.matrix(out["encode"], n_features)
        self._merge = layout.model_units.matrix(out["merge"], n_units)
        self._spread = layout.model_units.matrix(out["spread"], n_units)
        self._decode = layout.outputs.matrix(out.output_weights, n_features)
        self._norms = out.span("hidden_gain", "mirror_shift")

        weights = loss.assay_weights.reshape(-1, 1) / batch_size
        self._weights, self._drop, self._unit_keep = (
            layout.tensor(column.repeat(batch_size, axis=1))  # Short rows broadcast slowly.
            for column in (
                np.vstack([weights[layout.unit_blocks], weights]),
                1 - loss.keep[layout.vectors["offset"], None],
                loss.keep[layout.vectors["merge"], None],
            )
        )
        self._unit_weights = self._weights[:n_units]
        widths = layout.shapes[..., 0].ravel()
        assays = layout.feature_blocks % layout.n_assays
        self._noise_rows = layout.indices(_ranges(0 * widths, widths) * layout.n_assays + assays)

        self._penalised = stack.span("encode", "decode"), out.span("encode", "decode")
        self._lasso = layout.tensor(loss.lasso.take(layout.owners[: len(self._penalised[0])]))
        self._groups = layout.tensor(loss.group.ravel())
        self._blocks, sizes = layout.indices(layout.weight_blocks), layout.shapes.prod(axis=2)
        self._block_weights = layout.links(sizes.ravel(), np.arange(sizes.sum()))

    def compute(self, table: Tensor, noise: Tensor, target: Target | None = None) -> None:
        """Take one training batch: its table of samples, uniform `noise`, and its outcome.

        A block's feature i in assay j is dropped where row ``i * n_assays + j`` of `noise` is at
        most 1 − keep. So a model's dropout does not depend on its stack.
        """
        stack, layout, aten = self.stack, self.stack.layout, torch.ops.aten
        self._penalise()
        values = layout.values(table)
        draws = noise.index_select(0, self._noise_rows).sub_(self._drop)
        inputs = aten.threshold_backward.grad_input(values, draws, 0, grad_input=draws)
        encoded = layout.inputs.times(stack["encode"], inputs).div_(self._unit_keep)
        hidden, score, mirror = stack.layers(encoded, momentum=0.1)
        units = stack.with_ones(mirror.output)
        errors = stack.residuals(units, values, table)

        _add_products(self._decode, units.mul_(self._weights), errors)
        upstream = layout.inputs.times(stack["decode"], errors).mul_(self._unit_weights)
        upstream, *of_mirror = self._backward("mirror", mirror, upstream)
        _add_products(self._spread, score.output, upstream)
        upstream = layout.model_units.times(stack["spread"], upstream)
        if target is not None:
            upstream += self._supervise(score.output.T, target).T
        upstream, *of_score = self._backward("score", score, upstream)
        _add_products(self._merge, upstream, hidden.output)
        upstream = layout.unit_models.times(stack["merge"], upstream)
        upstream, *of_hidden = self._backward("hidden", hidden, upstream)
        _add_products(self._encode, upstream.div_(self._unit_keep), inputs)
        gains, shifts = zip(of_hidden, of_score, of_mirror, strict=True)
        torch.cat(gains + shifts, out=self._norms)

    def _penalise(self) -> None:
        """Start the gradient of every layer at that of its penalty."""
        encode, (weights, gradient) = self.stack["encode"], self._penalised
        torch.sign(weights, out=gradient).mul_(self._lasso)
        self.out["offset"].zero_()
        if self._squared_groups:
            pulls = 2 * self._groups
        else:
            squares = self._block_weights.times(encode, encode.unsqueeze(1)).squeeze(1)
            pulls = squares.clamp_min_(1e-24).rsqrt_().mul_(self._groups)
        self.out["encode"].addcmul_(encode, pulls.index_select(0, self._blocks))

    def _supervise(self, scores: Tensor, target: Target) -> Tensor:
        """Write the head's gradient, and return that of the `scores`, ``(n, n_models)``."""
        shape, scores = (-1, scores.shape[1]), scores[:, None]
        head = self.stack["head"].view(shape)
        logits = torch.addcmul(self.stack["intercept"].view(shape), scores, head)
        upstream = SUPERVISION * outcome_gradient(logits, target)
        torch.sum(upstream * scores, 0, out=self.out["head"].view(shape))
        torch.sum(upstream, 0, out=self.out["intercept"].view(shape))
        return (upstream * head).sum(1)

    def _backward(self, norm: str, layer: Activation, upstream: Tensor) -> tuple[Tensor, ...]:
        """Return the gradients of a layer's input, gain and shift."""
        source, gain, shift = torch.ops.aten.native_batch_norm_backward.default(
            torch.ops.aten.tanh_backward.default(upstream, layer.output).unsqueeze(0),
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
        return source.squeeze(0), gain, shift
