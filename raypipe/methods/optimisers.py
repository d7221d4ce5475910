"""Momentum, RMSprop, Adam and NAdam as one update, so that a stack can mix them.

With m and v the running means of the gradient g and of g² + ε², all four are::

    parameters −= rate (a m + b g) / √v

and differ only in a, b and how fast v moves. The constants are those of `torch.optim`. It adds ε
after the root, which matters only for gradients near 1e-8; under the root, ε keeps padding away
from zero, where roots are slow.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from raypipe.methods.autoencoder_fits import OPTIMISERS

_SQUARE_RATES = (0.0, 0.01, 0.001, 0.001)  # Momentum keeps v at 1.
_BLOCK = 64


class StackedOptimiser:
    """One optimiser per row of a parameter matrix.

    Attributes
    ----------
    gradient
        Where the caller puts the gradient before each step, which uses it up.
    """

    def __init__(self, kinds: Tensor, rates: Tensor, moments: Tensor, steps: int) -> None:
        self._kinds, self._rates, self.moments, self._steps = kinds, rates, moments, steps
        self._mean, self._square = moments
        self._square_rates = rates.new_tensor(_SQUARE_RATES)[kinds, None]
        self._floor = rates.new_tensor(1e-16)
        self._upcoming: list[tuple[Tensor, Tensor]] = []
        self.gradient, self._scratch = torch.empty_like(moments)

    @classmethod
    def start(
        cls, parameters: Tensor, names: Sequence[str], rates: Sequence[float]
    ) -> "StackedOptimiser":
        """Return the state before the first step, for each row's optimiser and learning rate."""
        kinds = torch.tensor([OPTIMISERS.index(name) for name in names], device=parameters.device)
        moments = parameters.new_zeros(2, *parameters.shape)
        moments[1, kinds == OPTIMISERS.index("momentum")] = 1
        return cls(kinds, parameters.new_tensor(rates), moments, 0)

    def take(self, rows: Tensor) -> "StackedOptimiser":
        """Return the state of some of the rows."""
        moments = self.moments.index_select(1, rows)
        return StackedOptimiser(self._kinds[rows], self._rates[rows], moments, self._steps)

    def step(self, parameters: Tensor) -> None:
        """Update `parameters` in place."""
        if not self._upcoming:
            block, done = divmod(self._steps, _BLOCK)
            table = self._rates.new_tensor(_coefficients(block)[done:])
            scaled = (table[:, :, self._kinds] * self._rates)[..., None]
            self._upcoming = list(zip(scaled[:, 0], scaled[:, 1], strict=True))[::-1]
        (a, b), gradient, scratch = self._upcoming.pop(), self.gradient, self._scratch
        self._steps += 1
        self._mean.lerp_(gradient, 0.1)
        torch.addcmul(self._floor, gradient, gradient, out=scratch)
        torch.rsqrt(self._square.lerp_(scratch, self._square_rates), out=scratch)
        parameters.addcmul_(gradient.mul_(b).addcmul_(self._mean, a), scratch, value=-1)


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
