"""The padded data and the starting weights of a stack of autoencoders."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from raypipe.methods.autoencoder import NORMS, AutoencoderStack, Batch, Loss
from raypipe.methods.autoencoder_fits import Job, Training

_POWER_ITERATIONS = 30


def gather(values: Sequence[np.ndarray], jobs: Sequence[Job], device: str) -> tuple[Batch, Batch]:
    """Return each job's training and monitoring samples, standardised by the former.

    Parameters
    ----------
    values
        Per assay, shape ``(n_samples, n_features)`` with NaN in the gaps.
    """
    rows = torch.tensor(
        np.array([np.append(job.train, job.monitor) for job in jobs]), device=device
    )
    n_train = len(jobs[0].train)
    train, monitor = Batch([], []), Batch([], [])
    for j, assay in enumerate(values):
        columns = np.full((len(jobs), max(1, *(len(job.features[j]) for job in jobs))), -1)
        for row, job in zip(columns, jobs, strict=True):
            row[: len(job.features[j])] = job.features[j]
        used, inverse = np.unique(columns, return_inverse=True)
        source = torch.tensor(np.where(used < 0, 0, assay[:, used]), device=device).float()
        block = source[rows[:, :, None], torch.tensor(inverse, device=device)[:, None]]

        observed = (~block.isnan()).float() if source.isnan().any() else None
        block -= block[:, :n_train].nanmean(dim=1, keepdim=True).nan_to_num_()
        sd = block[:, :n_train].square().nanmean(dim=1, keepdim=True).sqrt_()
        # A feature that is constant in the training rows says nothing there or elsewhere.
        block.mul_(torch.where(sd > 1e-4, 1 / sd, 0)).nan_to_num_()
        for batch, part in ((train, slice(n_train)), (monitor, slice(n_train, None))):
            batch.values.append(block[:, part].contiguous())
            batch.observed.append(None if observed is None else observed[:, part].contiguous())
    return train, monitor


def total_squares(batch: Batch) -> Tensor:
    """Return the squared error of predicting the training mean, shape ``(n_models, n_assays)``."""
    return torch.stack([values.square().sum((1, 2)) for values in batch.values], dim=1)


def loss_of(jobs: Sequence[Job], train: Batch, training: Training) -> Loss:
    """Return the coefficients of each job's loss, in which the mean has an error of 1."""
    new = train.values[0].new_tensor
    weights = new(training.assay_weights)
    variance = (total_squares(train) * weights).sum(1, keepdim=True) / len(jobs[0].train)
    penalty = new([[job.settings.penalty / 2] for job in jobs])
    share = new([[job.settings.lasso_share] for job in jobs])
    sizes = new([[len(f) for f in job.features] for job in jobs])
    sizes *= new([job.settings.units for job in jobs])
    weights = torch.where(variance > 0, weights / variance, 0)
    return Loss(weights, penalty * share, penalty * (1 - share) * sizes.sqrt())


def start(jobs: Sequence[Job], train: Batch, loss: Loss, training: Training) -> AutoencoderStack:
    """Return the untrained stack, with its running statistics set from the training samples."""
    stack = _random(jobs, [values.shape[2] for values in train.values])
    device = train.values[0].device
    statistics = {name: pair.to(device) for name, pair in stack.statistics.items()}
    stack = AutoencoderStack(stack.features, stack.units, stack.parameters.to(device), statistics)
    if training.principal_start:
        _aim_encoder(stack, train, loss)
    mirror = stack.forward(train.values, momentum=1)[-1].output
    if training.principal_start:
        _regress_decoder(stack, mirror, train)
    return stack


def _random(jobs: Sequence[Job], features: list[int]) -> AutoencoderStack:
    """Draw weights as `torch.nn.Linear` does, from each job's seed and its unpadded shape."""
    units = np.max([job.settings.units for job in jobs], axis=0).clip(min=1).tolist()
    stack = AutoencoderStack.zeros(len(jobs), features, units, "cpu")
    merge, spread = stack["merge"].numpy(), stack["spread"].numpy()
    layers = [(e.numpy(), d.numpy()) for e, d in zip(stack.encoders, stack.decoders, strict=True)]
    for model, job in enumerate(jobs):
        uniform = np.random.default_rng(job.seed).uniform
        for j, place in enumerate(stack.unit_slices(job.settings.units)):
            if p := len(job.features[j]):
                h, (encode, decode) = job.settings.units[j], layers[j]
                encode[model, :h, :p] = uniform(-1, 1, (h, p)) / p**0.5
                decode[model, :h, :p] = uniform(-1, 1, (h, p)) / h**0.5
                merge[model, place] = uniform(-1, 1, h) / sum(job.settings.units) ** 0.5
                spread[model, place] = uniform(-1, 1, h)
    for norm in NORMS:
        stack[f"{norm}_gain"].fill_(1)
    return stack


def _aim_encoder(stack: AutoencoderStack, train: Batch, loss: Loss) -> None:
    """Make the score close to the first principal component of the weighted assays."""
    roots = loss.assay_weights.sqrt().T[:, :, None, None]
    joint = torch.cat([x * root for x, root in zip(train.values, roots, strict=True)], dim=2)
    extreme = joint.norm(dim=2).argmax(dim=1)
    axis = joint[torch.arange(len(joint), device=joint.device), extreme, None]
    for _ in range(_POWER_ITERATIONS):
        axis = torch.nn.functional.normalize(torch.bmm(torch.bmm(axis, joint.mT), joint), dim=2)

    real = stack["spread"] != 0
    # Units that differ a little, in direction and in where they bend, can learn different things.
    bends = stack["spread"] / 2
    stack["hidden_shift"].copy_(bends / 2)
    stack["mirror_shift"].copy_(bends)
    stack["spread"].copy_(real)
    for norm, gain in zip(NORMS, (0.3, 0.3, 0.4), strict=True):
        stack[f"{norm}_gain"].fill_(gain)
    for j, place in enumerate(stack.unit_slices(stack.units)):
        part, here = axis.split(stack.features, dim=2)[j], real[:, place]
        direction = torch.nn.functional.normalize(part, dim=2)
        stack.encoders[j].mul_(0.1).add_(here[:, :, None] * direction)
        size = (torch.bmm(part, train.values[j].mT) * roots[j]).square().mean(dim=2).sqrt()
        stack["merge"][:, place] = here * size / here.sum(dim=1, keepdim=True).clamp_min(1)
    stack["merge"].copy_(torch.nn.functional.normalize(stack["merge"], dim=1))


def _regress_decoder(stack: AutoencoderStack, mirror: Tensor, train: Batch) -> None:
    """Fit each feature as a line in the mean of its assay's mirror units."""
    real = stack["spread"][:, :, None].split(stack.units, dim=1)
    for j, part in enumerate(stack.by_assay(mirror)):
        share = real[j] / real[j].sum(dim=1, keepdim=True).clamp_min(1)
        signal = torch.bmm(share.mT, part.mT)
        mean = signal.mean(dim=2, keepdim=True)
        signal -= mean
        observed = train.observed[j]
        squares = signal.square()
        energy = squares.sum(2, keepdim=True) if observed is None else torch.bmm(squares, observed)
        slopes = torch.bmm(signal, train.values[j]) / energy.clamp_min(1e-6)
        stack.decoders[j].copy_(share * slopes)
        stack.offsets[j].copy_(-mean * slopes)
