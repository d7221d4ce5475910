"""Momentum, RMSprop, Adam and NAdam as one update, so that a stack can mix them.

With m and v the running means of the gradient g and of its square, all four are::

    parameters −= rate (a m + b g) / (√v + e)

and differ only in a, b, e and how fast v moves. The constants are those of `torch.optim`.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from raypipe.methods.autoencoder_fits import OPTIMISERS

_SQUARE_RATES = (0.0, 0.01, 0.001, 0.001)  # Momentum keeps v at 1.


@dataclass
class StackedOptimiser:
    """The state of one optimiser per row of a parameter matrix."""

    kinds: Tensor
    rates: Tensor
    square_rates: Tensor
    mean: Tensor
    square: Tensor
    steps: int = 0
    momentum_product: float = 1.0

    @classmethod
    def start(cls, parameters: Tensor, names: list[str], rates: list[float]) -> "StackedOptimiser":
        """Return the state before the first step, for each row's optimiser and learning rate."""
        kinds = torch.tensor([OPTIMISERS.index(name) for name in names], device=parameters.device)
        square_rates = parameters.new_tensor(_SQUARE_RATES)[kinds, None]
        zeros = torch.zeros_like(parameters)
        column = parameters.new_tensor(rates)[:, None]
        return cls(kinds, column, square_rates, zeros, zeros + (square_rates == 0))

    def take(self, rows: Tensor) -> "StackedOptimiser":
        """Return the state of some of the rows."""
        tensors = {name: v[rows] for name, v in vars(self).items() if isinstance(v, Tensor)}
        return replace(self, **tensors)  # type: ignore[arg-type]

    def step(self, parameters: Tensor, gradient: Tensor) -> None:
        """Update `parameters` in place. `gradient` is used up."""
        a, b, e = parameters.new_tensor(self._advance())[self.kinds].split(1, dim=1)
        self.mean.lerp_(gradient, 0.1)
        scratch = gradient * gradient
        self.square.lerp_(scratch, self.square_rates)
        torch.sqrt(self.square, out=scratch).add_(e)
        gradient.mul_(b * self.rates).addcmul_(self.mean, a * self.rates)
        parameters.addcdiv_(gradient, scratch, value=-1)

    def _advance(self) -> list[tuple[float, float, float]]:
        """Count a step, and return a, b and e for each of `OPTIMISERS`."""
        self.steps += 1
        root = (1 - 0.999**self.steps) ** 0.5
        now, then = (0.9 * (1 - 0.5 * 0.96 ** (0.004 * (self.steps + i))) for i in (0, 1))
        self.momentum_product *= now
        ahead = then / (1 - self.momentum_product * then)
        return [
            (10, 0, 0),
            (0, 1, 1e-8),
            (root / (1 - 0.9**self.steps), 0, 1e-8 * root),
            (root * ahead, root * (1 - now) / (1 - self.momentum_product), 1e-8 * root),
        ]
