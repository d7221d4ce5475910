"""Train a stack of autoencoders, each with its own settings and its own early stop."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from raypipe.methods.autoencoder import EPSILON, AutoencoderStack, Batch, Loss
from raypipe.methods.autoencoder_fits import Job, Training
from raypipe.methods.autoencoder_start import gather, loss_of, start, total_squares
from raypipe.methods.optimisers import StackedOptimiser
from raypipe.methods.pathway_encoder import PathwayEncoder
from raypipe.methods.seeds import generator

_RETIRE_SHARE = 0.1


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

    @torch.inference_mode()
    def encoders(self, jobs: Sequence[Job]) -> list[PathwayEncoder]:
        """Return each job's encoder without its padding, not yet calibrated."""
        (gain, bias), (score_gain, centre) = map(self._affine, ("hidden", "score"))
        merge = self.stack["merge"].cpu().numpy() * score_gain
        padded = [matrix.cpu().numpy() for matrix in self.stack.encoders]
        encoders = []
        for m, job in enumerate(jobs):
            places, n_assays = self.stack.unit_slices(job.settings.units), len(job.features)
            layers = zip(padded, job.settings.units, job.features, places, strict=True)
            encoders.append(
                PathwayEncoder(
                    features=list(job.features),
                    encode=[w[m, :h, : len(f)] * gain[m, at, None] for w, h, f, at in layers],
                    bias=[bias[m, place] for place in places],
                    merge=[merge[m, place] for place in places],
                    centre=centre[m, 0],
                    means=np.zeros(n_assays),
                    covariance=np.zeros((n_assays, n_assays)),
                )
            )
        return encoders

    def _affine(self, norm: str) -> tuple[np.ndarray, np.ndarray]:
        mean, variance = self.stack.statistics[norm]
        gain = self.stack[f"{norm}_gain"] / (variance + EPSILON).sqrt()
        return gain.cpu().numpy(), (self.stack[f"{norm}_shift"] - mean * gain).cpu().numpy()


@dataclass
class _Active:
    """The models that are still being trained."""

    models: np.ndarray
    stack: AutoencoderStack
    optimiser: StackedOptimiser
    loss: Loss
    keep: Tensor
    train: Batch
    monitor: Batch

    def take(self, rows: np.ndarray) -> "_Active":
        index = torch.tensor(rows, device=self.keep.device)
        return _Active(
            self.models[rows],
            self.stack.take(index),
            self.optimiser.take(index),
            Loss(*(term[index] for term in self.loss)),
            self.keep[index],
            self.train.take(0, index),
            self.monitor.take(0, index),
        )


def batches(
    training: Training, epoch: int, n_train: int, batch_size: int, features: Sequence[int]
) -> Iterator[tuple[Tensor, list[Tensor]]]:
    """Yield each batch's rows and, per assay, uniform noise of shape ``(batch_size, n_features)``.

    A feature's noise does not depend on how many features follow it, so neither does a model on
    the stack that it is in. A last, short batch is dropped.
    """
    n_batches = max(1, min(n_train, training.epoch_samples or n_train) // batch_size)
    order = generator(training.seed, "order", epoch).permutation(n_train)
    noise = [
        generator(training.seed, "dropout", epoch, j).random((n, n_batches, batch_size), np.float32)
        for j, n in enumerate(features)
    ]
    by_batch = [torch.from_numpy(draws).permute(1, 2, 0).contiguous() for draws in noise]
    for b, rows in enumerate(torch.from_numpy(order).split(batch_size)[:n_batches]):
        yield rows, [draws[b] for draws in by_batch]


@torch.inference_mode()
def train(
    values: Sequence[np.ndarray], jobs: Sequence[Job], training: Training, device: str = "cpu"
) -> Trained:
    """Fit the jobs of one stack of `plan_stacks`.

    Parameters
    ----------
    values
        Per assay, shape ``(n_samples, n_features)`` with NaN in the gaps, on a scale near 1.
    """
    active = _begin(values, jobs, training, device)
    best = active.stack.take(torch.arange(len(jobs), device=device))
    baseline = (total_squares(active.monitor) * active.loss.assay_weights).sum(1).cpu().numpy()
    limits = np.array([job.max_epochs for job in jobs])
    curves = np.full((len(jobs), limits.max() + 1), np.nan, np.float32)
    errors, bar = np.full((2, len(jobs)), np.inf)
    epochs, last_gain = np.zeros((2, len(jobs)), int)
    running = np.ones(len(jobs), bool)

    for epoch in range(limits.max() + 1):
        if epoch > 0:
            _epoch(active, training, epoch, jobs[0].batch_size)
        squares = active.stack.squared_errors(active.monitor) * active.loss.assay_weights
        rows = np.flatnonzero(running[active.models])
        models = active.models[rows]
        # Where there is nothing to reconstruct, the error is that of the mean.
        error = (squares.sum(1).cpu().numpy()[rows] + 1e-12) / (baseline[models] + 1e-12)
        curves[models, epoch] = error

        if (better := error < errors[models]).any():
            errors[models[better]], epochs[models[better]] = error[better], epoch
            source, target = (torch.tensor(a[better], device=device) for a in (rows, models))
            best.put(target, active.stack, source)
        gained = error < bar[models] - training.min_gain
        bar[models[gained]], last_gain[models[gained]] = error[gained], epoch

        patient = epoch - last_gain[models] <= training.patience
        running[models] = patient & (epoch < limits[models]) & np.isfinite(error)
        if not running.any():
            break
        if running[active.models].mean() <= 1 - _RETIRE_SHARE:
            active = active.take(np.flatnonzero(running[active.models]))
    return Trained(best, curves, errors, epochs)


def _begin(
    values: Sequence[np.ndarray], jobs: Sequence[Job], training: Training, device: str
) -> _Active:
    train_batch, monitor = gather(values, jobs, device)
    loss = loss_of(jobs, train_batch, training)
    stack = start(jobs, train_batch, loss, training)
    settings = [job.settings for job in jobs]
    optimiser = StackedOptimiser.start(
        stack.parameters, [s.optimiser for s in settings], [s.learning_rate for s in settings]
    )
    keep = stack.parameters.new_tensor([s.keep for s in settings])[:, None, None]
    return _Active(np.arange(len(jobs)), stack, optimiser, loss, keep, train_batch, monitor)


def _epoch(active: _Active, training: Training, epoch: int, batch_size: int) -> None:
    stack, optimiser, device = active.stack, active.optimiser, active.keep.device
    n_train = active.train.values[0].shape[1]
    for rows, noise in batches(training, epoch, n_train, batch_size, stack.features):
        target = active.train.take(1, rows.to(device))
        inputs = [
            torch.lt(draws.to(device), active.keep, out=torch.empty_like(x))
            .mul_(x)
            .div_(active.keep)
            for draws, x in zip(noise, target.values, strict=True)
        ]
        stack.gradient(
            inputs, target, active.loss, optimiser.gradient, squared_groups=training.squared_groups
        )
        optimiser.step(stack.parameters)
