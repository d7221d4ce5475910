"""Train a stack of autoencoders, each with its own settings, optimiser and early stopping.

With m and v the running means of the gradient g and of g² + ε², all four are::

    parameters −= rate (a m + b g) / √v

and differ only in a, b and how fast v moves. The constants are those of `torch.optim`. It adds ε
after the root, which matters only for gradients near 1e-8; under the root, ε keeps padding away
from zero, where roots are slow.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor

from raypipe.embedding.pathme.encoder import PathwayEncoder
from raypipe.embedding.pathme.model import (
    EPSILON,
    NORM_PARTS,
    NORMS,
    AutoencoderStack,
    Batch,
    Gradient,
    Layout,
    Loss,
    total_squares,
)
from raypipe.embedding.pathme.stacks import OPTIMISERS, Bucket, Job, Training, plan_buckets
from raypipe.embedding.targets import first_head
from raypipe.stats.seeds import generator

_SQUARE_RATES = (0.0, 0.01, 0.001, 0.001)  # Momentum keeps v at 1.
_BLOCK = 64
_POWER_ITERATIONS = 30
_RETIRE_SHARE = 0.15


class StackedOptimiser:
    """An optimiser and a learning rate for each model, over one flat vector of parameters.

    Parameters
    ----------
    shapes, models
        That vector as matrices whose every row belongs to one model, and the models of all rows.
    gradient
        Where the caller puts the gradient before each step, which uses it up.
    """

    def __init__(
        self,
        shapes: Sequence[tuple[int, int]],
        models: np.ndarray,
        names: Sequence[str],
        rates: Sequence[float],
        gradient: Tensor,
    ) -> None:
        kinds = np.array([OPTIMISERS.index(name) for name in names])
        counts, lengths = np.array(shapes).T
        square_rates = np.array(_SQUARE_RATES, np.float32)[kinds][models].repeat(
            lengths.repeat(counts)
        )
        self._square_rates = torch.as_tensor(square_rates, device=gradient.device)
        self.moments = torch.stack([torch.zeros_like(gradient), (self._square_rates == 0).float()])
        self._mean, self._square = self.moments
        self.steps, self._gradient, self._scratch = 0, gradient, torch.empty_like(gradient)
        self._floor, self._upcoming = gradient.new_tensor(1e-16), gradient.new_empty(0)

        rates_by_kind = (kinds == np.arange(len(OPTIMISERS))[:, None]) * np.array(rates, np.float32)
        self._rates = torch.as_tensor(rates_by_kind.take(models, axis=1), device=gradient.device)
        self._ab = gradient.new_empty(2, len(models))
        self._a, self._b = (row[:, None].split(counts.tolist()) for row in self._ab)
        sizes = (counts * lengths).tolist()
        self._gradients, self._means = (
            [part.view(shape) for part, shape in zip(flat.split(sizes), shapes, strict=True)]
            for flat in (gradient, self._mean)
        )

    def resume(self, moments: Tensor, steps: int) -> None:
        """Go on from the state of another optimiser of the same parameters."""
        self.moments.copy_(moments)
        self.steps = steps

    def step(self, parameters: Tensor) -> None:
        """Update `parameters` in place."""
        block, done = divmod(self.steps, _BLOCK)
        if done == 0 or len(self._upcoming) == 0:
            self._upcoming = self._rates.new_tensor(_coefficients(block))
        torch.mm(self._upcoming[done], self._rates, out=self._ab)
        gradient, scratch = self._gradient, self._scratch
        self.steps += 1
        self._mean.lerp_(gradient, 0.1)
        torch.addcmul(self._floor, gradient, gradient, out=scratch)
        torch.rsqrt(self._square.lerp_(scratch, self._square_rates), out=scratch)
        torch._foreach_mul_(self._gradients, self._b)
        torch._foreach_addcmul_(self._gradients, self._means, self._a)
        parameters.addcmul_(gradient, scratch, value=-1)


@cache
def _coefficients(block: int) -> np.ndarray:
    """Return a and b of each of `OPTIMISERS` for one block of steps, shape ``(_BLOCK, 2, 4)``."""
    steps = np.arange(1, (block + 1) * _BLOCK + 2)
    momenta = 0.9 * (1 - 0.5 * 0.96 ** (0.004 * steps))  # NAdam's schedule
    products = momenta.cumprod()
    now, then = slice(-_BLOCK - 1, -1), slice(-_BLOCK, None)
    root, ones = np.sqrt(1 - 0.999 ** steps[now]), np.ones(_BLOCK)
    a = [
        10 * ones,
        0 * ones,
        root / (1 - 0.9 ** steps[now]),
        root * momenta[then] / (1 - products[then]),
    ]
    b = [0 * ones, ones, 0 * ones, root * (1 - momenta[now]) / (1 - products[now])]
    return np.transpose([a, b], (2, 0, 1))


def layout_of(jobs: Sequence[Job], training: Training, device: str = "cpu") -> Layout:
    """Return the layout of the stack that fits `jobs`."""
    n_outputs = 0 if training.target is None else training.target.indicators.shape[1]
    return Layout(plan_buckets(jobs, device), len(jobs), n_outputs, device)


def gather(values: Sequence[np.ndarray], jobs: Sequence[Job], layout: Layout) -> list[Batch]:
    """Return each job's training and monitoring samples, standardised by the former.

    Parameters
    ----------
    values
        Per assay, shape ``(n_samples, n_features)`` with NaN in the gaps.
    """
    splits = [np.array([job.train for job in jobs]), np.array([job.monitor for job in jobs])]
    batches = [Batch([], []), Batch([], [])]
    for assay, models, width, _ in layout.buckets:
        columns = np.full((len(models), width), -1)
        for row, model in zip(columns, models, strict=True):
            row[: len(jobs[model].features[assay])] = jobs[model].features[assay]
        used, inverse = np.unique(columns, return_inverse=True)
        source = np.where(used < 0, 0, values[assay][:, used]).astype(np.float32, copy=False)
        whole = layout.tensor(source.T[inverse]).mT
        train, monitor = (
            whole.gather(1, layout.tensor(rows[models])[:, :, None].expand(-1, -1, width))
            for rows in splits
        )
        gaps = bool(np.isnan(source).any())
        masks = [(block == block).float() if gaps else None for block in (train, monitor)]
        count = train.shape[1] if masks[0] is None else masks[0].sum(1, keepdim=True).clamp_min(1)
        mean = train.nan_to_num_().sum(1, keepdim=True) / count
        for batch, block, mask in zip(batches, (train, monitor.nan_to_num_()), masks, strict=True):
            batch.values.append(block.sub_(mean) if mask is None else block.sub_(mean).mul_(mask))
            batch.observed.append(mask)
        sd = (train.square().sum(1, keepdim=True) / count).sqrt_()
        # A feature that is constant in the training rows says nothing there or elsewhere.
        torch._foreach_mul_([train, monitor], [torch.where(sd > 1e-4, 1 / sd, 0)] * 2)
    return batches


def loss_of(jobs: Sequence[Job], layout: Layout, train: Batch, training: Training) -> Loss:
    """Return the coefficients of each job's loss, in which the mean has an error of 1."""
    new = train.values[0].new_tensor
    weights = new(training.assay_weights)
    squares = total_squares(layout, train.values, len(weights))
    variance = (squares * weights).sum(1, keepdim=True) / len(jobs[0].train)
    penalty = new([[job.settings.penalty / 2] for job in jobs])
    share = new([[job.settings.lasso_share] for job in jobs])
    sizes = new([[len(f) for f in job.features] for job in jobs])
    sizes *= new([job.settings.units for job in jobs])
    weights = torch.where(variance > 0, weights / variance, 0)
    return Loss(weights, penalty * share, penalty * (1 - share) * sizes.sqrt())


def start(
    jobs: Sequence[Job], layout: Layout, train: Batch, loss: Loss, training: Training
) -> AutoencoderStack:
    """Return the untrained stack, with its running statistics set from the training samples."""
    stack = _random(jobs, layout)
    target = None if training.target is None else training.target.rows(jobs[0].train)
    if training.principal_start:
        outcome = None if target is None else layout.tensor(target.pull())
        _aim_encoder(stack, train, loss, outcome)
    _, score, mirror = stack.forward(train.values, momentum=1)
    if training.principal_start:
        _regress_decoder(stack, mirror.output, train)
    if target is not None:
        for name, part in zip(("head", "intercept"), first_head(score.output, target), strict=True):
            stack[name].copy_(part.flatten())
    return stack


def _random(jobs: Sequence[Job], layout: Layout) -> AutoencoderStack:
    """Draw weights as `torch.nn.Linear` does, from each job's seed and its unpadded shape."""
    stack = AutoencoderStack(layout, torch.zeros(int(layout.row_lengths.sum())))
    merge, spread = stack["merge"].numpy(), stack["spread"].numpy()
    generators, first = [np.random.default_rng(job.seed) for job in jobs], 0
    for bucket, *layers in zip(layout.buckets, stack.encoders, stack.decoders, strict=True):
        for model, encode, decode in zip(bucket.models, *(w.numpy() for w in layers), strict=True):
            units = jobs[model].settings.units
            h, p = units[bucket.assay], len(jobs[model].features[bucket.assay])
            draws = generators[model].uniform(-1, 1, 2 * h * (p + 1))
            encode[:h, :p] = draws[: h * p].reshape(h, p) / p**0.5
            decode[:h, :p] = draws[h * p : -2 * h].reshape(h, p) / h**0.5
            merge[first : first + h] = draws[-2 * h : -h] / sum(units) ** 0.5
            spread[first : first + h] = draws[-h:]
            first += bucket.n_units
    for norm in NORMS:
        stack[f"{norm}_gain"].fill_(1)
    return AutoencoderStack(layout, stack.parameters.to(layout.device))


def _principal_axes(
    layout: Layout, blocks: Sequence[Tensor], weights: Sequence[Tensor], outcome: Tensor | None
) -> list[Tensor]:
    """Return each block's part of its model's first principal axis, ``(n_blocks, 1, n_features)``.

    With the `Target.pull` of an `outcome`, variance along it counts more.
    """
    models, _ = layout.blocks
    order = models.argsort(stable=True)
    starts = torch.searchsorted(models[order], torch.arange(layout.n_models, device=layout.device))
    sizes, scale = list(map(len, layout.models)), torch.cat(list(weights))[:, 0]

    def by_model(parts: list[Tensor]) -> Tensor:
        return torch.embedding_bag(torch.cat(parts)[:, 0].mul_(scale), order, starts)[0]

    def axes_of(scores: Tensor) -> list[Tensor]:
        parts = scores.index_select(0, models)[:, None].split(sizes)
        return [torch.bmm(part, x) for part, x in zip(parts, blocks, strict=True)]

    lengths = by_model([torch.linalg.vector_norm(x, dim=2).square_()[:, None] for x in blocks])
    axes = axes_of(torch.zeros_like(lengths).scatter_(1, lengths.argmax(1, keepdim=True), 1))
    for _ in range(_POWER_ITERATIONS):
        scores = by_model([torch.bmm(axis, x.mT) for axis, x in zip(axes, blocks, strict=True)])
        if outcome is not None:
            scores += (scores @ outcome) @ outcome.T
        axes = axes_of(torch.nn.functional.normalize(scores, dim=1))
    return axes


def _aim_encoder(stack: AutoencoderStack, train: Batch, loss: Loss, outcome: Tensor | None) -> None:
    """Make the score close to the first principal component of the weighted assays."""
    layout, weights = stack.layout, stack.layout.per_bucket(loss.assay_weights)
    axes = _principal_axes(layout, train.values, weights, outcome)
    # Units that differ a little, in direction and in where they bend, can learn different things.
    stack["hidden_shift"].copy_(stack["spread"] / 4)
    stack["mirror_shift"].copy_(stack["spread"] / 2)
    stack["spread"].copy_(stack["spread"] != 0)
    for norm, gain in zip(NORMS, (0.3, 0.3, 0.4), strict=True):
        stack[f"{norm}_gain"].fill_(gain)
    merges = []
    layers = zip(stack.encoders, _real_units(stack), axes, train.values, weights, strict=True)
    for encoder, real, axis, values, weight in layers:
        encoder.mul_(0.1).add_(real.mT * torch.nn.functional.normalize(axis, dim=2))
        size = (torch.bmm(axis, values.mT) * weight).square().mean(dim=2, keepdim=True).sqrt()
        merges.append((real * size / real.sum(dim=2, keepdim=True)).flatten())
    merge = torch.cat(merges)[None]
    lengths = layout.to_models(merge.square()).sqrt().clamp_min(1e-12)
    stack["merge"].copy_((merge / layout.to_units(lengths))[0])


def _regress_decoder(stack: AutoencoderStack, mirror: Tensor, train: Batch) -> None:
    """Fit each feature as a line in the mean of its assay's mirror units."""
    parts = zip(stack.layout.by_bucket(mirror), _real_units(stack), *train, strict=True)
    for k, (part, real, values, observed) in enumerate(parts):
        share = real / real.sum(dim=2, keepdim=True)
        signal = torch.bmm(share, part.mT)
        mean = signal.mean(dim=2, keepdim=True)
        signal -= mean
        squares = signal.square()
        energy = squares.sum(2, keepdim=True) if observed is None else torch.bmm(squares, observed)
        slopes = torch.bmm(signal, values) / energy.clamp_min(1e-6)
        stack.decoders[k].copy_(share.mT * slopes)
        stack.offsets[k].copy_(-mean * slopes)


def _real_units(stack: AutoencoderStack) -> list[Tensor]:
    """Return 1 for a unit and 0 for padding, ``(n_blocks, 1, n_units)`` for each bucket."""
    return stack.layout.by_bucket((stack["spread"][None] != 0).float())


@dataclass(frozen=True)
class Trained:
    """Every model at its best epoch.

    Attributes
    ----------
    curves
        The error on the monitored rows before training and after each epoch, NaN after the stop,
        shape ``(n_models, n_epochs + 1)``. It has no penalty, and the training mean scores 1.
    errors, epochs
        The lowest error, infinite if none was finite, and its epoch. Shape ``(n_models,)``.
    """

    stack: AutoencoderStack
    curves: np.ndarray
    errors: np.ndarray
    epochs: np.ndarray


class _Active:
    """The `models` that are still being trained, which lie at `positions` in the whole stack."""

    def __init__(
        self, values: Sequence[np.ndarray], jobs: Sequence[Job], training: Training, device: str
    ) -> None:
        layout, self.training, self.first = layout_of(jobs, training, device), training, jobs[0]
        self.train, self.monitor = gather(values, jobs, layout)
        self.loss = loss_of(jobs, layout, self.train, training)
        self.stack = start(jobs, layout, self.train, self.loss, training)
        self.models = np.arange(len(jobs))
        self.positions = torch.arange(len(self.stack.parameters), device=device)
        self.settings = [job.settings for job in jobs]
        self._prepare(None, 0)

    def _prepare(self, moments: Tensor | None, steps: int) -> None:
        layout, settings = self.stack.layout, [self.settings[model] for model in self.models]
        squared = self.training.squared_groups
        self.gradient = Gradient(
            self.stack, self.loss, self.first.batch_size, squared_groups=squared
        )
        names, rates = [s.optimiser for s in settings], [s.learning_rate for s in settings]
        self.optimiser = StackedOptimiser(
            layout.rows, layout.row_models, names, rates, self.gradient.out.parameters
        )
        if moments is not None:
            self.optimiser.resume(moments, steps)
        keep = self.stack.parameters.new_tensor([s.keep for s in settings])
        self.keep = [keep[models].view(-1, 1, 1) for models in layout.models]

    def keep_only(self, kept: np.ndarray) -> None:
        layout = self.stack.layout
        at, rows = layout.positions(kept), layout.tensor(kept)
        self.train, self.monitor = self.train.take(layout, kept), self.monitor.take(layout, kept)
        self.loss = Loss(*(term[rows] for term in self.loss))
        self.stack = AutoencoderStack(layout.take(kept), self.stack.parameters.index_select(0, at))
        self.models, self.positions = self.models[kept], self.positions.index_select(0, at)
        self._prepare(self.optimiser.moments.index_select(1, at), self.optimiser.steps)

    def weighed(self, squares: Tensor) -> np.ndarray:
        # Where there is nothing to reconstruct, the error is that of the mean.
        return (squares * self.loss.assay_weights).sum(1).cpu().numpy() + 1e-12

    def run_epoch(self, epoch: int) -> None:
        layout, target = self.stack.layout, self.training.target
        order, noises = batches(self.training, epoch, self.first, layout.buckets, layout.device)
        for rows, index, *noise in zip(order, layout.tensor(order), *noises, strict=True):
            batch = self.train.rows(index)
            inputs = [
                torch.lt(draws, keep, out=torch.empty_like(x))
                for draws, keep, x in zip(noise, self.keep, batch.values, strict=True)
            ]
            torch._foreach_mul_(inputs, batch.values)
            torch._foreach_div_(inputs, self.keep)
            outcome = None if target is None else target.rows(self.first.train[rows])
            self.gradient.compute(inputs, batch, outcome)
            self.optimiser.step(self.stack.parameters)


def batches(
    training: Training, epoch: int, job: Job, buckets: Sequence[Bucket], device: str
) -> tuple[np.ndarray, list[Tensor]]:
    """Return each batch's rows and, per bucket, uniform noise ``(n_batches, size, n_features)``.

    A feature's noise does not depend on how many features follow it, so neither does a model on
    the stack that it is in.
    """
    n_train, size = len(job.train), job.batch_size
    shape = training.steps_per_epoch(job), size
    order = generator(training.seed, "order", epoch).permutation(n_train)
    widest = {b.assay: b.n_features for b in sorted(buckets, key=lambda b: b.n_features)}
    draws = {
        j: generator(training.seed, "dropout", epoch, j).random((n, *shape), np.float32)
        for j, n in widest.items()
    }
    noise = [
        torch.from_numpy(draws[b.assay][: b.n_features].transpose(1, 2, 0).copy()).to(device)
        for b in buckets
    ]
    return order[: shape[0] * size].reshape(shape), noise


@torch.inference_mode()
def train(
    values: Sequence[np.ndarray],
    jobs: Sequence[Job],
    training: Training,
    device: str = "cpu",
    *,
    keep_weights: bool = True,
) -> Trained:
    """Fit the jobs of one stack of `plan_stacks`.

    Parameters
    ----------
    values
        Per assay, shape ``(n_samples, n_features)`` with NaN in the gaps, on a scale near 1.
    keep_weights
        If false, only the errors are wanted, and the stack that is returned is the untrained one.
    """
    active = _Active(values, jobs, training, device)
    best = AutoencoderStack(active.stack.layout, active.stack.parameters.clone())
    baseline = active.weighed(total_squares(best.layout, active.monitor.values, len(values)))
    limits = np.array([job.max_epochs for job in jobs])
    curves = np.full((len(jobs), limits.max() + 1), np.nan, np.float32)
    errors, bar = np.full((2, len(jobs)), np.inf)
    epochs, last_gain = np.zeros((2, len(jobs)), int)
    running = np.ones(len(jobs), bool)
    supervised, patience = training.target is not None, training.patience_of(jobs[0])

    for epoch in range(limits.max() + 1):
        if epoch > 0:
            active.run_epoch(epoch)
        models, live = active.models, running[active.models]
        squares = active.weighed(active.stack.squared_errors(active.monitor, len(values)))
        error = np.where(live, squares / baseline[models], np.nan)
        curves[models, epoch] = error

        better = error < (np.inf if supervised else errors[models])
        errors[models[better]], epochs[models[better]] = error[better], epoch
        if keep_weights and epoch > 0 and better.any():
            at = active.stack.layout.positions(better)
            weights = active.stack.parameters.index_select(0, at)
            best.parameters.scatter_(0, active.positions.index_select(0, at), weights)
        gained = error < bar[models] - training.min_gain
        bar[models[gained]], last_gain[models[gained]] = error[gained], epoch

        patient = supervised | (epoch - last_gain[models] <= patience)
        running[models] = patient & (epoch < limits[models]) & np.isfinite(error)
        if not running.any():
            break
        if running[models].mean() <= 1 - _RETIRE_SHARE:
            active.keep_only(running[models])
    return Trained(best, curves, errors, epochs)


def encoders_of(stack: AutoencoderStack, jobs: Sequence[Job]) -> list[PathwayEncoder]:
    """Return each job's encoder without its padding, not yet calibrated."""
    (gain, bias), (score_gain, centres) = _affine(stack, "hidden"), _affine(stack, "score")
    merge = stack["merge"].cpu().numpy() * score_gain[stack.layout.units]
    n_assays, nothing = len(jobs[0].features), np.empty((0, 0), np.float32)
    encoders = [
        PathwayEncoder(
            features=list(job.features),
            encode=[nothing] * n_assays,
            bias=[nothing.ravel()] * n_assays,
            merge=[nothing.ravel()] * n_assays,
            centre=centre,
            means=np.zeros(n_assays),
            covariance=np.zeros((n_assays, n_assays)),
        )
        for job, centre in zip(jobs, centres, strict=True)
    ]
    first = 0
    for (j, models, _, n_units), padded in zip(stack.layout.buckets, stack.encoders, strict=True):
        for model, weights in zip(models, padded.cpu().numpy(), strict=True):
            encoder, h = encoders[model], jobs[model].settings.units[j]
            units, first = slice(first, first + h), first + n_units
            encoder.encode[j] = weights[:h, : len(encoder.features[j])] * gain[units, None]
            encoder.bias[j], encoder.merge[j] = bias[units], merge[units]
    return encoders


def _affine(stack: AutoencoderStack, norm: str) -> tuple[np.ndarray, np.ndarray]:
    gain, shift, mean, variance = (stack[f"{norm}_{part}"].cpu().numpy() for part in NORM_PARTS)
    gain = gain / np.sqrt(variance + EPSILON)
    return gain, shift - mean * gain
