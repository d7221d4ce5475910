"""k-means from many starts at once: k-means++ seeding, then Lloyd's iterations.

All starts share the points, so their distances and their new centres are each one matrix product.
"""

from typing import NamedTuple

import numpy as np
import torch

MAX_ITERATIONS = 300
TOLERANCE = 1e-5
"""A start ends when its centres' squared shift is under this share of the points' variance."""


class Starts(NamedTuple):
    """Centres ``(n_starts, k, n_dimensions)`` and within-cluster sums of squares per start."""

    centres: np.ndarray
    inertia: np.ndarray


def kmeans(points: np.ndarray, draws: np.ndarray, *, device: str = "cpu") -> Starts:
    """Run k-means once for each row of `draws`.

    Parameters
    ----------
    points
        Shape ``(n_points, n_dimensions)``, with k or more distinct rows.
    draws
        Uniform numbers that pick each start's first centres, shape ``(n_starts, k)``.
    """
    middle = points.mean(axis=0)
    data = torch.tensor(points - middle, dtype=torch.float32, device=device)
    centres = _seed(data, torch.tensor(draws, dtype=torch.float32, device=device))
    tolerance = TOLERANCE * data.square().mean()
    moving = torch.arange(len(centres), device=device)
    for _ in range(MAX_ITERATIONS):
        before = centres[moving]
        centres[moving] = after = _step(data, before)
        moving = moving[(after - before).square().sum(dim=(1, 2)) > tolerance]
        if len(moving) == 0:
            break
    nearest = _distances(data.double(), centres.double()).amin(dim=1)
    inertia = (nearest.sum(dim=1) + data.double().square().sum()).clamp_min(0)
    return Starts(centres.cpu().numpy() + middle, inertia.cpu().numpy())


def _distances(data: torch.Tensor, centres: torch.Tensor) -> torch.Tensor:
    """Return squared distances less each point's own squared norm, ``(n_starts, k, n_points)``."""
    flat = centres.flatten(0, 1)
    distances = torch.addmm(flat.square().sum(dim=1, keepdim=True), flat, data.T, alpha=-2)
    return distances.unflatten(0, centres.shape[:2])


def _seed(data: torch.Tensor, draws: torch.Tensor) -> torch.Tensor:
    norms = data.square().sum(dim=1)
    chance = data.new_ones(len(draws), len(data))
    centres: list[torch.Tensor] = []
    for draw in draws.T:
        cumulative = chance.cumsum(dim=1)
        picked = torch.searchsorted(cumulative, draw[:, None] * cumulative[:, -1:], right=True)
        centre = data[picked.clamp_max(len(data) - 1)]
        distance = (_distances(data, centre)[:, 0] + norms).clamp_min(0)
        chance = torch.minimum(chance, distance) if centres else distance
        centres.append(centre)
    return torch.cat(centres, dim=1)


def _step(data: torch.Tensor, centres: torch.Tensor) -> torch.Tensor:
    distances = _distances(data, centres)
    # Comparing with the minimum is many times faster than argmin. A tied point counts for both.
    members = distances.eq_(distances.amin(dim=1, keepdim=True))
    sizes = members.sum(dim=2, keepdim=True)
    return torch.where(sizes > 0, members @ data / sizes, centres)
