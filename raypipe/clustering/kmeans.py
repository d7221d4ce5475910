"""k-means and a mixture of round Gaussians, from many starts at once.

Starts that share their points get their distances and new centres from one matrix product each.

The mixture is k-means with soft assignment and a prior for each cluster, so it does not halve a
large subtype in order to even out the sizes.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

TOLERANCE = 1e-5
"""A start ends when its centres' squared shift is under this share of the points' variance."""


class Starts(NamedTuple):
    """Centres ``(..., n_starts, k, n_dimensions)`` and each start's sum of squared distances."""

    centres: np.ndarray
    inertia: np.ndarray

    @property
    def best(self) -> np.ndarray:
        """The centres of the best start, for each set of points."""
        at = self.inertia.argmin(axis=-1)[..., None, None, None]
        return np.take_along_axis(self.centres, at, axis=-3)[..., 0, :, :]


def kmeans(
    points: np.ndarray, draws: np.ndarray, *, max_iterations: int = 300, device: str = "cpu"
) -> Starts:
    """Run k-means once for each row of `draws`, on one set of points or on each of several.

    Parameters
    ----------
    points
        Shape ``([n_sets,] n_points, n_dimensions)``.
    draws
        Uniform numbers that pick each start's first centres, shape ``([n_sets,] n_starts, k)``.
    """
    if points.ndim == 2:
        found = kmeans(
            points[None],
            draws[None],
            max_iterations=max_iterations,
            device=device,
        )
        return Starts(found.centres[0], found.inertia[0])
    middle = points.mean(axis=(0, 1))
    data = torch.tensor(points - middle, dtype=torch.float32, device=device)
    norms, tolerance = data.square().sum(dim=2)[:, None], TOLERANCE * data[0].var(dim=0).mean()
    data = torch.nn.functional.pad(data.mT, (0, 0, 0, 1), value=1).contiguous()
    centres = _seed(data, norms, torch.tensor(draws, dtype=torch.float32, device=device))
    centres = _settle(data, centres, tolerance, max_iterations)
    distances = norms - _closeness(data, centres).amax(dim=2)
    inertia = distances.sum(dim=2, dtype=torch.float64).clamp_min(0)
    return Starts(centres.cpu().numpy() + middle, inertia.cpu().numpy())


def _settle(data: Tensor, centres: Tensor, tolerance: Tensor, max_iterations: int) -> Tensor:
    """Move the centres in place. `data` has the shape ``(sets, dimensions + 1, points)``."""
    # With one set, the starts that have ended are retired; with several, the sets.
    axis = int(len(data) == 1)
    moving, unsettled = torch.arange(centres.shape[axis], device=data.device), data
    for _ in range(max_iterations):
        before = centres.index_select(axis, moving)
        after = _step(unsettled, before)
        centres.index_copy_(axis, moving, after)
        keep = (after - before).square_().sum(dim=(2, 3)).amax(dim=1 - axis) > tolerance
        if not keep.any():
            break
        if not keep.all():
            moving, unsettled = moving[keep], data if axis else unsettled[keep]
    return centres


def nearest(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Return each point's nearest centre, for centres of shape ``(..., k, n_dimensions)``."""
    return (points @ centres.mT - np.square(centres).sum(axis=-1)[..., None, :] / 2).argmax(axis=-1)


def _closeness(data: Tensor, centres: Tensor) -> Tensor:
    """Return each point's squared norm less its squared distances, ``(sets, starts, k, points)``.

    The last dimension of `data` is all ones, so one product does it.
    """
    flat = centres.flatten(1, 2)
    rules = torch.cat([2 * flat, -flat.square().sum(dim=2, keepdim=True)], dim=2)
    return torch.bmm(rules, data).unflatten(1, centres.shape[1:3])


def _seed(data: Tensor, norms: Tensor, draws: Tensor) -> Tensor:
    """Return the centres that k-means++ picks."""
    n = data.shape[2]
    sets = torch.arange(len(data), device=data.device)[:, None]
    rules = torch.cat([-2 * data[:, :-1], norms], dim=1).mT
    picks, chance = [(draws[:, :, 0] * n).long().clamp_max(n - 1)], None
    for draw in draws.split(1, dim=2)[1:]:
        distance = torch.baddbmm(norms, rules[sets, picks[-1]], data).clamp_min_(0)
        chance = distance if chance is None else torch.minimum(chance, distance, out=chance)
        cumulative = chance.cumsum(dim=2)
        picked = torch.searchsorted(cumulative, draw * cumulative[..., -1:], right=True)
        picks.append(picked[..., 0].clamp_max(n - 1))
    return data.mT[sets[..., None], torch.stack(picks, dim=2), :-1]


def _step(data: Tensor, centres: Tensor) -> Tensor:
    closeness = _closeness(data, centres)
    # Comparing with the maximum is many times faster than argmax. A tied point counts for both.
    members = closeness.eq_(closeness.amax(dim=2, keepdim=True))
    sums = torch.bmm(members.flatten(1, 2), data.mT).unflatten(1, centres.shape[1:3])
    return torch.where(sums[..., -1:] > 0, sums[..., :-1] / sums[..., -1:], centres)


_K_MEANS_STEPS, _TRIAL_STEPS, _MAX_STEPS, _TOLERANCE = 3, 4, 60, 1e-4
_ONE_KEPT_IN = 8


class _Fits(NamedTuple):
    """Every field has the shape ``(n_sets, n_starts, k or 1, n_dimensions or 1)``."""

    centres: Tensor
    shares: Tensor
    scatter: Tensor


def mixture(
    points: np.ndarray, draws: np.ndarray, *, device: str = "cpu"
) -> tuple[np.ndarray, np.ndarray]:
    """Fit each set of points. All starts take a few steps, and the likeliest go on to the end.

    Parameters
    ----------
    points, draws
        Shapes ``(n_sets, n_points, n_dimensions)`` and ``(n_sets, n_starts, k)``, as for `kmeans`.

    Returns
    -------
    For each set, the rule that `classify` takes, ``(n_sets, k, n_dimensions + 1)``, and the mean
    log likelihood less a constant.
    """
    middle = points.mean(axis=1, keepdims=True)
    start = kmeans(points - middle, draws, max_iterations=_K_MEANS_STEPS, device=device)
    data = torch.tensor(points - middle, dtype=torch.float32, device=device)
    total = data.square().sum(dim=2).mean(dim=1)[:, None, None, None]
    data = torch.nn.functional.pad(data, (0, 1), value=1)
    scatter = data.new_tensor(start.inertia)[..., None, None] / data.shape[1]
    fits = _Fits(data.new_tensor(start.centres), data.new_ones(*draws.shape, 1), scatter)
    for _ in range(_TRIAL_STEPS):
        fits, _, likelihood = _em_step(data, total, fits)
    kept = likelihood.topk(-(-draws.shape[1] // _ONE_KEPT_IN), dim=1).indices
    fits = _Fits(*(field.take_along_dim(kept, dim=1) for field in fits))
    before = likelihood.take_along_dim(kept, dim=1)
    for _ in range(_MAX_STEPS):
        fits, rules, likelihood = _em_step(data, total, fits)
        if (likelihood - before).max() < _TOLERANCE:
            break
        before = likelihood
    best = likelihood.max(dim=1, keepdim=True)
    found = rules.take_along_dim(best.indices, dim=1)[:, 0].cpu().double().numpy()
    found[..., -1] -= (found[..., :-1] * middle).sum(axis=2)
    return found, best.values.flatten().cpu().numpy()


def classify(points: np.ndarray, rules: np.ndarray) -> np.ndarray:
    """Return each point's most probable cluster by each set's rule, ``(n_sets, n_points)``."""
    return (points @ rules[..., :-1].mT + rules[:, None, :, -1]).argmax(axis=2)


def _em_step(data: Tensor, total: Tensor, fits: _Fits) -> tuple[_Fits, Tensor, Tensor]:
    """Return the next fits, and the rules and likelihoods of these. `data` ends in a 1."""
    _, n, width = data.shape
    # The points are directions, so one dimension is not free.
    free = max(width - 2, 1)
    # Copies of a few points would have no scatter at all.
    precision = free / fits.scatter.maximum(1e-3 * total + 1e-12)
    priors = fits.shares.log() - fits.centres.square().sum(dim=3, keepdim=True) * precision / 2
    rules = torch.cat([fits.centres * precision, priors], dim=3)
    scores = torch.bmm(rules.flatten(1, 2), data.mT).unflatten(1, rules.shape[1:3])
    top = scores.amax(dim=2, keepdim=True)
    weights = scores.sub_(top).clamp_min_(-30).exp_()
    sums = weights.sum(dim=2, keepdim=True)
    likelihood = (top + sums.log()).mean(dim=3, keepdim=True)
    likelihood += (free * precision.log() - total * precision) / 2

    moments = torch.bmm(weights.div_(sums).flatten(1, 2), data).view_as(rules)
    centres, shares = moments[..., :-1] / moments[..., -1:], moments[..., -1:] / n
    scatter = total - (shares * centres.square()).sum(dim=(2, 3), keepdim=True)
    return _Fits(centres, shares, scatter), rules, likelihood
