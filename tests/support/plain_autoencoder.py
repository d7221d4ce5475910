"""PathME's autoencoder as one would write it with torch.nn: the reference for tests and timings."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from raypipe.embedding.pathme.model import NORM_PARTS, NORMS, AutoencoderStack
from raypipe.embedding.pathme.stacks import Job, Training


class PlainAutoencoder(nn.Module):
    """One model, over the assays in which its pathway has features."""

    def __init__(self, job: Job) -> None:
        super().__init__()
        self.assays = [j for j, columns in enumerate(job.features) if len(columns)]
        self.units = [job.settings.units[j] for j in self.assays]
        sizes = list(zip([len(job.features[j]) for j in self.assays], self.units, strict=True))
        self.encode = nn.ModuleList(nn.Linear(p, h, bias=False) for p, h in sizes)
        self.decode = nn.ModuleList(nn.Linear(h, p) for p, h in sizes)
        self.merge = nn.Linear(sum(self.units), 1, bias=False)
        self.spread = nn.Linear(1, sum(self.units), bias=False)
        self.norms = nn.ModuleList(nn.BatchNorm1d(n) for n in (sum(self.units), 1, sum(self.units)))

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        hidden = torch.cat([layer(x) for layer, x in zip(self.encode, inputs, strict=True)], dim=1)
        score = self.norms[1](self.merge(self.norms[0](hidden).tanh())).tanh()
        mirror = self.norms[2](self.spread(score)).tanh().split(self.units, dim=1)
        return score, [layer(h) for layer, h in zip(self.decode, mirror, strict=True)]

    def penalty(self, job: Job, *, squared: bool = False) -> Tensor:
        layers = [*self.encode, self.merge, self.spread, *self.decode]
        lasso = sum(layer.weight.abs().sum() for layer in layers)
        norms = [(math.sqrt(layer.weight.numel()), layer.weight.norm()) for layer in self.encode]
        groups = sum(root * (norm**2 if squared else norm) for root, norm in norms)
        share = job.settings.lasso_share
        return job.settings.penalty / 2 * ((1 - share) * groups + share * lasso)

    def counterparts(self, stack: AutoencoderStack, model: int) -> dict[str, Tensor]:
        """Return a stacked model's parameters and statistics under this module's names."""
        own = {name: stack[name][at == model] for name, at in stack.layout.vectors.items()}
        found = {"merge.weight": own["merge"][None], "spread.weight": own["spread"][:, None]}
        shapes = [layer.weight.shape for layer in self.encode]
        encode, decode = (
            own[name].split([h * p for h, p in shapes]) for name in ("encode", "decode")
        )
        for i, offset in enumerate(own["offset"].split([p for _, p in shapes])):
            found[f"encode.{i}.weight"] = encode[i].view(shapes[i])
            found[f"decode.{i}.weight"] = decode[i].view(shapes[i]).T
            found[f"decode.{i}.bias"] = offset
        names = ("weight", "bias", "running_mean", "running_var")
        for i, norm in enumerate(NORMS):
            for name, part in zip(names, NORM_PARTS, strict=True):
                found[f"norms.{i}.{name}"] = own[f"{norm}_{part}"]
        return found


def plain_optimiser(parameters: list[Tensor], name: str, rate: float) -> torch.optim.Optimizer:
    """Return torch's own optimiser of that name."""
    if name == "momentum":
        return torch.optim.SGD(parameters, rate, momentum=0.9)
    kinds = {"rmsprop": torch.optim.RMSprop, "adam": torch.optim.Adam, "nadam": torch.optim.NAdam}
    return kinds[name](parameters, rate)


def train_plainly(
    model: PlainAutoencoder, values: list[np.ndarray], job: Job, training: Training
) -> float:
    """Train one model on data without gaps, and return its lowest held-out error."""
    train, held_out = [], []
    for j in model.assays:
        block = torch.tensor(values[j][:, job.features[j]])
        mean, sd = block[job.train].mean(0), block[job.train].std(0, correction=0)
        train.append((block[job.train] - mean) / sd)
        held_out.append((block[job.monitor] - mean) / sd)
    weights = [training.assay_weights[j] for j in model.assays]

    def squares(outputs: list, targets: list[Tensor]) -> Tensor:
        parts = zip(weights, outputs, targets, strict=True)
        return sum(w * (y - x).square().sum() for w, y, x in parts) / len(targets[0])

    zeros = [0] * len(weights)
    variance, baseline = squares(zeros, train), squares(zeros, held_out)
    settings = job.settings
    optimiser = plain_optimiser(
        list(model.parameters()), settings.optimiser, settings.learning_rate
    )
    best, bar, last_gain = math.inf, math.inf, 0
    for epoch in range(training.epochs_of(job) + 1):
        model.train()
        batches = torch.randperm(len(job.train)).split(job.batch_size)
        for rows in batches[: len(job.train) // job.batch_size] if epoch else []:
            batch = [x[rows] for x in train]
            _, outputs = model([nn.functional.dropout(x, 1 - settings.keep) for x in batch])
            optimiser.zero_grad()
            (squares(outputs, batch) / variance / 2 + model.penalty(job)).backward()
            optimiser.step()
        model.eval()
        with torch.no_grad():
            error = float(squares(model(held_out)[1], held_out) / baseline)
        best = min(best, error)
        if error < bar - training.min_gain:
            bar, last_gain = error, epoch
        if epoch - last_gain > training.patience_of(job) or not math.isfinite(error):
            break
    return best
