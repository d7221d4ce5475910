"""Train a stack of autoencoders, each with its own settings, optimiser and early stopping.

With m and v the running means of the gradient g and of g² + ε², all four are::

    parameters −= rate (a m + b g) / √v

and differ only in a, b and how fast v moves. The constants are those of `torch.optim`. It adds ε
after the root, which matters only for gradients near 1e-8; under the root, ε keeps v away from
zero, where roots are slow.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import count

import numpy as np
import torch
from torch import Tensor

from raypipe.embedding.fusion import distinct_rows
from raypipe.embedding.pathme.encoder import PackedEncoders, PathwayEncoder
from raypipe.embedding.pathme.model import (
    EPSILON,
    NORM_PARTS,
    NORMS,
    AutoencoderStack,
    Gradient,
    Layout,
    Loss,
)
from raypipe.embedding.pathme.stacks import OPTIMISERS, Job, Training, shapes_of, teams_of
from raypipe.embedding.targets import Target, first_head
from raypipe.stats.seeds import generator

_SQUARE_RATES = (0.0, 0.01, 0.001, 0.001)  # Momentum keeps v at 1.
_BLOCK = 256
_POWER_ITERATIONS = 30
_RETIRE_SHARE = 0.2
_NOISE_STARTS = 1 << 16


class StackedOptimiser:
    """An optimiser and a learning rate for each model, over one flat vector of parameters.

    Parameters
    ----------
    owners
        The model of each parameter.
    gradient
        Where the caller puts the gradient before each step, which uses it up.
    """

    def __init__(
        self, owners: np.ndarray, names: Sequence[str], rates: Sequence[float], gradient: Tensor
    ) -> None:
        kinds = np.array([OPTIMISERS.index(name) for name in names])
        by_kind = (kinds == np.arange(len(OPTIMISERS))[:, None]) * np.array(rates)
        table = np.vstack([by_kind, np.take(_SQUARE_RATES, kinds)]).astype(np.float32)
        spread = torch.as_tensor(table.take(owners, axis=1), device=gradient.device)
        self._rates, self._square_rates = spread[:-1], spread[-1]
        self.moments = torch.stack([torch.zeros_like(gradient), (self._square_rates == 0).float()])
        self._mean, self._square = self.moments
        self._gradient, self._floor = gradient, gradient.new_tensor(1e-16)
        self._a, self._b = self._ab = torch.empty_like(self.moments)

    def step(self, parameters: Tensor, coefficients: Tensor) -> None:
        """Update `parameters` in place, with the next of the `schedule`."""
        gradient, scratch = self._gradient, self._a
        self._mean.lerp_(gradient, 0.1)
        torch.addcmul(self._floor, gradient, gradient, out=scratch)
        self._square.lerp_(scratch, self._square_rates)
        torch.mm(coefficients, self._rates, out=self._ab)
        gradient.mul_(self._b).addcmul_(self._mean, self._a)
        parameters.addcmul_(gradient, torch.rsqrt(self._square, out=scratch), value=-1)


def schedule(device: str) -> Iterator[Tensor]:
    """Yield a and b of each of `OPTIMISERS` for every step, shape ``(2, 4)``."""
    for block in count():
        yield from torch.tensor(_coefficients(block), dtype=torch.float32, device=device)


@cache
def _coefficients(block: int) -> np.ndarray:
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
    return np.transpose([a, b], (2, 0, 1)).copy()


def gather(
    values: Sequence[np.ndarray], jobs: Sequence[Job], training: Training, device: str = "cpu"
) -> tuple[Layout, Tensor, Tensor]:
    """Return the layout of `jobs`, and the tables of their training and their monitored samples.

    Both are standardised by the former and have 0 in the gaps. Jobs that take a feature from the
    same samples share its row, and features with the same gaps share the row that marks them.

    Parameters
    ----------
    values
        Per assay, shape ``(n_samples, n_features)`` with NaN in the gaps, best in Fortran order.
    """
    splits: dict[bytes, tuple[int, Job]] = {}
    keys = (job.train.tobytes() + job.monitor.tobytes() for job in jobs)
    numbers = [
        splits.setdefault(key, (len(splits), job))[0] for key, job in zip(keys, jobs, strict=True)
    ]
    shapes, n_train = shapes_of(jobs), len(jobs[0].train)
    groups = np.add.outer(np.multiply(numbers, len(values)), range(len(values)))
    widest = max(assay.shape[1] for assay in values)
    columns = np.concatenate([columns for job in jobs for columns in job.features])
    codes = groups.ravel().repeat(shapes[..., 0].ravel()) * widest + columns.astype(int)
    used, sources = np.unique(codes, return_inverse=True)
    cuts = np.searchsorted(used, widest * np.arange(1, len(splits) * len(values)))
    parts = iter(np.split(used % widest, cuts))
    table = np.vstack(
        [
            assay.T[next(parts)].take(np.append(job.train, job.monitor), axis=1)
            for _, job in splits.values()
            for assay in values
        ],
        dtype=np.float32,
    )
    seen, reads = ~np.isnan(table), [sources]
    masks, counts = np.empty((0, table.shape[1]), np.float32), np.float32(n_train)
    if not seen.all():
        patterns, pattern = distinct_rows(seen)
        masks, reads = patterns.astype(np.float32), [sources, len(table) + pattern[sources]]
        counts = masks[:, :n_train].sum(axis=1).clip(min=1)[pattern]
        table[~seen] = 0
    train = table[:, :n_train]
    table -= (train.sum(axis=1) / counts)[:, None]
    table *= seen
    sd = np.sqrt(np.einsum("ij,ij->i", train, train) / counts)
    # A feature that is constant in the training rows says nothing there or elsewhere.
    table *= ((sd > 1e-4) / sd.clip(min=1e-4))[:, None]
    n_outputs = 0 if training.target is None else training.target.indicators.shape[1]
    layout = Layout(shapes, np.array(reads), n_outputs, device)
    first_part, second_part = (
        layout.tensor(np.vstack([table[:, part], masks[:, part]]))
        for part in (slice(n_train), slice(n_train, None))
    )
    return layout, first_part, second_part


def _table_squares(layout: Layout, table: Tensor) -> Tensor:
    """Return each block's sum of squared values, shape ``(n_models, n_assays)``."""
    return layout.total_squares(layout.values(torch.linalg.vector_norm(table, dim=1)[:, None]))


def loss_of(jobs: Sequence[Job], layout: Layout, train: Tensor, training: Training) -> Loss:
    """Return the coefficients of each job's loss, in which the mean has an error of 1."""
    weights = np.array(training.assay_weights)
    variance = (_table_squares(layout, train).cpu().numpy() @ weights)[:, None] / train.shape[1]
    penalty, share, keep = np.transpose(
        [(s.penalty / 2, s.lasso_share, s.keep) for s in (job.settings for job in jobs)]
    )
    weights = weights * (variance > 0) / variance.clip(min=1e-30)
    group = (penalty * (1 - share))[:, None] * np.sqrt(layout.shapes.prod(axis=2))
    return Loss(*(term.astype(np.float32) for term in (weights, penalty * share, group, keep)))


def start(
    jobs: Sequence[Job], layout: Layout, train: Tensor, loss: Loss, training: Training
) -> AutoencoderStack:
    """Return the untrained stack, with its running statistics set from the training samples."""
    stack = _random(jobs, layout)
    target = None if training.target is None else training.target.rows(jobs[0].train)
    if training.principal_start:
        outcome = None if target is None else layout.tensor(target.pull())
        _aim_encoder(stack, train, loss, outcome)
    _, score, mirror = stack.forward(train, momentum=1)
    if training.principal_start:
        _regress_decoder(stack, mirror.output, train)
    if target is not None:
        stack["head"][:], stack["intercept"][:] = map(
            torch.ravel, first_head(score.output.T, target)
        )
    return stack


def _random(jobs: Sequence[Job], layout: Layout) -> AutoencoderStack:
    """Draw weights as `torch.nn.Linear` does, from each job's own seed."""
    stack, (widths, units) = AutoencoderStack(layout), np.moveaxis(layout.shapes, 2, 0)
    counts = np.stack([widths * units, widths * units, units, units], axis=2)
    pairs = zip(jobs, counts.sum(axis=(1, 2)), strict=True)
    draws = np.concatenate([np.random.default_rng(job.seed).uniform(-1, 1, n) for job, n in pairs])
    layers = np.tile(np.arange(4), widths.size).repeat(counts.ravel())
    inputs = {
        "encode": widths.take(layout.weight_blocks),
        "decode": units.take(layout.weight_blocks),
        "merge": units.sum(axis=1)[layout.vectors["merge"]],
        "spread": 1,
    }
    for layer, (name, n_inputs) in enumerate(inputs.items()):
        stack[name].copy_(torch.from_numpy(draws[layers == layer] / np.sqrt(n_inputs)))
    stack.span("hidden_gain", "mirror_gain").fill_(1)
    return stack


def _principal_axes(
    layout: Layout, train: Tensor, weights: Tensor, outcome: Tensor | None
) -> Tensor:
    """Return each feature's place on its model's first principal axis, given their `weights`.

    With the `Target.pull` of an `outcome`, variance along it counts more.
    """
    features = layout.links(layout.shapes[..., 0].sum(axis=1), layout.reads[0])
    lengths = features.times(weights, train.square())
    scores = torch.zeros_like(lengths).scatter_(1, lengths.argmax(1, keepdim=True), 1)
    for _ in range(_POWER_ITERATIONS):
        scores = features.times(features.products(scores, train).mul_(weights), train)
        if outcome is not None:
            scores += (scores @ outcome) @ outcome.T
        scores = torch.nn.functional.normalize(scores, dim=1)
    return features.products(scores, train)


def _aim_encoder(
    stack: AutoencoderStack, train: Tensor, loss: Loss, outcome: Tensor | None
) -> None:
    """Make the score close to the first principal component of the weighted assays."""
    layout = stack.layout
    weights = layout.tensor(loss.assay_weights.take(layout.feature_blocks))
    axes = _principal_axes(layout, train, weights, outcome)
    # Units that differ a little, in direction and in where they bend, can learn different things.
    stack["hidden_shift"].copy_(stack["spread"] / 4)
    stack["mirror_shift"].copy_(stack["spread"] / 2)
    stack["spread"].fill_(1)
    for norm, gain in zip(NORMS, (0.3, 0.3, 0.4), strict=True):
        stack[f"{norm}_gain"].fill_(gain)
    lengths = layout.total_squares(axes[:, None]).ravel().sqrt().clamp_min(1e-12)
    directions = axes / lengths[layout.tensor(layout.feature_blocks)]
    stack["encode"].mul_(0.1).add_(directions[layout.inputs.columns])
    terms = layout.block_features._replace(columns=layout.sources).times(axes * weights, train)
    sizes = terms.square().mean(dim=1).sqrt() / layout.tensor(layout.shapes[..., 1].ravel())
    merge = sizes[layout.tensor(layout.unit_blocks)]
    lengths = layout.model_units.times(merge, merge[:, None]).ravel().sqrt().clamp_min(1e-12)
    stack["merge"].copy_(merge / lengths[layout.unit_models.columns])


def _regress_decoder(stack: AutoencoderStack, mirror: Tensor, train: Tensor) -> None:
    """Fit each feature as a line in the mean of its assay's mirror units."""
    layout, units = stack.layout, stack.layout.shapes[..., 1].ravel()
    shares = layout.tensor((1 / units.clip(min=1)).astype(np.float32))
    signal = layout.links(units, np.arange(len(mirror))).times(None, mirror) * shares[:, None]
    mean, blocks = signal.mean(dim=1), layout.tensor(layout.feature_blocks)
    signal -= mean[:, None]
    energy = signal.square().sum(dim=1)[blocks]
    for mask in layout.masks:
        energy = layout.block_features._replace(columns=mask).products(signal.square(), train)
    slopes = layout.block_features._replace(columns=layout.sources).products(signal, train)
    slopes /= energy.clamp_min(1e-6)
    stack["decode"].copy_((slopes * shares[blocks])[layout.inputs.columns])
    stack["offset"].copy_(-mean[blocks] * slopes)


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
        self.training, self.jobs, self.models = training, jobs, np.arange(len(jobs))
        layout, train, self.monitor = gather(values, jobs, training, device)
        self.loss = loss_of(jobs, layout, train, training)
        self.stack = start(jobs, layout, train, self.loss, training)
        self.samples = train.T.contiguous()
        self.positions = torch.arange(len(self.stack.parameters), device=device)
        # A step's dropout is a window on one run of noise, which is cheaper than drawing anew.
        self._noise_shape = layout.shapes[..., 0].max() * layout.n_assays, jobs[0].batch_size
        length = _NOISE_STARTS + np.prod(self._noise_shape)
        self._noise = layout.tensor(generator(training.seed, "dropout").random(length, np.float32))
        self._draws, self._schedule = generator(training.seed, "batches"), schedule(device)
        self._prepare()

    def _prepare(self) -> None:
        settings = [self.jobs[model].settings for model in self.models.tolist()]
        size, squared = self.jobs[0].batch_size, self.training.squared_groups
        gradient = Gradient(self.stack, self.loss, size, squared_groups=squared)
        names, rates = [s.optimiser for s in settings], [s.learning_rate for s in settings]
        owners = self.stack.layout.owners
        self.optimiser = StackedOptimiser(owners, names, rates, gradient.out.parameters)
        self._step = partial(_step, self.samples, gradient, self.optimiser)
        self._replay = captured(self._step)

    def keep_only(self, kept: np.ndarray) -> None:
        at, layout = self.stack.layout.positions(kept), self.stack.layout.take(kept)
        used, reads = np.unique(layout.reads, return_inverse=True)
        if 2 * len(used) <= len(self.monitor):
            rows = layout.tensor(used)
            self.samples, self.monitor = self.samples.index_select(1, rows), self.monitor[rows]
            layout = Layout(layout.shapes, reads, layout.n_outputs, layout.device)
        self.loss = Loss(*(term[kept] for term in self.loss))
        self.stack = AutoencoderStack(layout, self.stack.parameters.index_select(0, at))
        self.models, self.positions = self.models[kept], self.positions.index_select(0, at)
        moments = self.optimiser.moments
        self._prepare()
        torch.index_select(moments, 1, at, out=self.optimiser.moments)

    def weighed(self, squares: Tensor) -> np.ndarray:
        # Where there is nothing to reconstruct, the error is that of the mean.
        return np.einsum("ij,ij->i", squares.cpu().numpy(), self.loss.assay_weights) + 1e-12

    def run_epoch(self) -> None:
        first, target = self.jobs[0], self.training.target
        n_steps, size = self.training.steps_per_epoch(first), first.batch_size
        order = self._draws.permutation(len(first.train))[: n_steps * size].reshape(-1, size)
        windows = self._draws.integers(_NOISE_STARTS, size=n_steps).tolist()
        for rows, index, at in zip(order, self.stack.layout.tensor(order), windows, strict=True):
            noise = self._noise.as_strided(self._noise_shape, (size, 1), at)
            if target is None:
                self._replay(index, noise, next(self._schedule))
            else:  # An outcome's risk sets are made on the host.
                self._step(index, noise, next(self._schedule), target.rows(first.train[rows]))


def _step(
    samples: Tensor,
    gradient: Gradient,
    optimiser: StackedOptimiser,
    rows: Tensor,
    noise: Tensor,
    coefficients: Tensor,
    outcome: Target | None = None,
) -> None:
    # With a third axis torch takes its general copy, which is faster on narrow matrices.
    table = samples.index_select(0, rows).unsqueeze(0).mT.contiguous().squeeze(0)
    gradient.compute(table, noise, outcome)
    optimiser.step(gradient.stack.parameters, coefficients)


@cache
def _side_stream() -> torch.cuda.Stream:
    """Return the one stream that graphs are recorded on. Each stream gets its own workspaces."""
    return torch.cuda.Stream()


def captured(step: Callable[..., None]) -> Callable[..., None]:
    """Return `step`, which on a GPU is recorded as a CUDA graph at its first call and replayed.

    Its arguments must be tensors of fixed shapes. It must change tensors only in place, keep no
    other state, and read no value back to the host.
    """
    replays: list[Callable[[], None]] = []
    buffers: list[Tensor] = []

    def run(*arguments: Tensor) -> None:
        if not arguments[0].is_cuda:
            step(*arguments)
        elif replays:
            for buffer, argument in zip(buffers, arguments, strict=True):
                buffer.copy_(argument)
            replays[0]()
        else:
            buffers.extend(argument.clone() for argument in arguments)
            graph, stream = torch.cuda.CUDAGraph(), _side_stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):  # This step counts, and sets up the card's libraries.
                step(*buffers)
            torch.cuda.current_stream().wait_stream(stream)
            try:
                with torch.cuda.stream(stream), torch.cuda.graph(graph, stream=stream):
                    step(*buffers)  # Recording computes nothing.
            except RuntimeError:  # This CUDA cannot record one of the kernels.
                replays.append(partial(step, *buffers))
            else:
                replays.append(graph.replay)

    return run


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
    baseline = active.weighed(_table_squares(best.layout, active.monitor))
    limits = np.array([training.epochs_of(job) for job in jobs])
    curves = np.full((len(jobs), limits.max() + 1), np.nan, np.float32)
    errors, bar = np.full((2, len(jobs)), np.inf)
    epochs, last_gain = np.zeros((2, len(jobs)), int)
    running = np.ones(len(jobs), bool)
    supervised, patience = training.target is not None, training.patience_of(jobs[0])
    teams, lowest = teams_of(jobs), np.empty_like(curves)
    bars = np.bincount(teams, [job.race.bar if job.race else np.inf for job in jobs])

    for epoch in range(limits.max() + 1):
        if epoch > 0:
            active.run_epoch()
        models, live = active.models, running[active.models]
        squares = active.weighed(active.stack.squared_errors(active.monitor))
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
        lowest[:, epoch] = errors
        if epoch >= patience > 0 and np.isfinite(bars).any():
            with np.errstate(invalid="ignore"):  # An error may never have been finite.
                pace = (lowest[:, epoch - patience] - errors) / patience
            running &= (np.bincount(teams, errors - pace * (limits - epoch)) <= bars)[teams]
        if not running.any():
            break
        if running[models].mean() <= 1 - _RETIRE_SHARE:
            active.keep_only(running[models])
    return Trained(best, curves, errors, epochs)


def encoders_of(stack: AutoencoderStack, jobs: Sequence[Job]) -> list[PathwayEncoder]:
    """Return each job's encoder, not yet calibrated."""
    (gain, bias), (score_gain, centres) = _affine(stack, "hidden"), _affine(stack, "score")
    layout, n_assays = stack.layout, stack.layout.n_assays
    return PackedEncoders(
        shapes=layout.shapes[..., ::-1],
        features=np.concatenate([columns for job in jobs for columns in job.features]),
        encode=stack["encode"].cpu().numpy() * gain.repeat(layout.inputs.starts.diff().cpu()),
        bias=bias,
        merge=stack["merge"].cpu().numpy() * score_gain[layout.vectors["merge"]],
        centre=centres,
        means=np.zeros((len(jobs), n_assays)),
        covariance=np.zeros((len(jobs), n_assays, n_assays)),
    ).unpack()


def _affine(stack: AutoencoderStack, norm: str) -> tuple[np.ndarray, np.ndarray]:
    gain, shift, mean, variance = (stack[f"{norm}_{part}"].cpu().numpy() for part in NORM_PARTS)
    gain = gain / np.sqrt(variance + EPSILON)
    return gain, shift - mean * gain
