"""What maui is timed against: the paper's model in a plain torch loop, and mofapy2."""

import contextlib
import io
import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional


def _block(n_inputs: int, n_outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(n_inputs, n_outputs), nn.BatchNorm1d(n_outputs))


class PlainMaui(nn.Module):
    """1,100 hidden units and 100 factors. The last `n_binary` features are Bernoulli."""

    def __init__(self, n_features: int, n_binary: int) -> None:
        super().__init__()
        self.split = [n_features - n_binary, n_binary]
        self.encoder = nn.Sequential(*_block(n_features, 1100), nn.ReLU())
        self.mean, self.log_variance = _block(1100, 100), _block(1100, 100)
        self.decoder = nn.Sequential(
            nn.ReLU(), *_block(100, 1100), nn.ReLU(), nn.Linear(1100, n_features)
        )

    def forward(self, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.encoder(inputs)
        mean, log_variance = self.mean(hidden), self.log_variance(hidden)
        output = self.decoder(mean + (log_variance / 2).exp() * torch.randn_like(mean))
        (means, logits), (values, flags) = (t.split(self.split, dim=1) for t in (output, targets))
        loss = functional.mse_loss(means, values, reduction="sum") / 2
        loss = loss + functional.binary_cross_entropy_with_logits(logits, flags, reduction="sum")
        divergence = (mean**2 + log_variance.exp() - log_variance - 1).sum() / 2
        constant = self.split[0] * math.log(2 * math.pi) / 2
        return loss / len(inputs) + constant, divergence / len(inputs)


def plain_loop(inputs: Tensor, targets: Tensor, n_binary: int, epochs: int) -> PlainMaui:
    """Train with fused Adam, batches of 100 and a KL weight that rises by 0.01 an epoch."""
    torch.manual_seed(0)
    model = PlainMaui(inputs.shape[1], n_binary).to(inputs.device)
    optimiser = torch.optim.Adam(model.parameters(), fused=True)
    for epoch in range(epochs):
        for rows in torch.randperm(len(inputs)).split(100):
            reconstruction, divergence = model(inputs[rows], targets[rows])
            optimiser.zero_grad()
            (reconstruction + min(1, epoch / 100) * divergence).backward()
            optimiser.step()
    return model.eval().requires_grad_(False)


def mofa_factors(views: list[np.ndarray], likelihoods: list[str], n_factors: int) -> np.ndarray:
    """Return mofapy2's factors, with its default options."""
    from mofapy2.run.entry_point import entry_point

    with contextlib.redirect_stdout(io.StringIO()):
        mofa = entry_point()
        mofa.set_data_options()
        mofa.set_data_matrix([[view.astype(float)] for view in views], likelihoods=likelihoods)
        mofa.set_model_options(factors=n_factors)
        mofa.set_train_options(seed=1, quiet=True)
        mofa.build()
        mofa.run()
    return mofa.model.nodes["Z"].getExpectation()
