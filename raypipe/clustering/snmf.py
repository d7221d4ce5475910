"""Sparse non-negative matrix factorisation, many runs at a time.

Each run minimises equation 6 of Lemsara et al. (2020), after Kim and Park (2007)::

    ½ (‖X − BH‖² + η ‖B‖² + β Σⱼ ‖H[:, j]‖₁²)    with B, H ≥ 0 and η = max X

Factors are held as ``(n_runs, k, length)``. All runs share X, so their products with it are one
large matrix product, and everything else works on k × k Gram matrices. Most runs head for the same
few optima, so runs that meet on the way go on as one.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

MEET_WITHIN = 0.01
_BASIS_STEPS, _COEFFICIENT_STEPS, _STRIDE = 2, 8, 1.8
_CHECK_EVERY = 5
_SUBSET_ITERATIONS, _SUBSET_COEFFICIENT_STEPS = 30, 4
_MAX_REVIVALS = 10
_CALM_STEPS = 3  # Momentum from a new component's first, large steps would carry it past zero.


@dataclass(frozen=True)
class Factorisations:
    """The outcome of a stack of runs.

    Attributes
    ----------
    basis
        B, shape ``(n_runs, n_features, k)``.
    coefficients
        H, shape ``(n_runs, k, n_samples)``.
    objective, converged
        Shape ``(n_runs,)``.
    """

    basis: np.ndarray
    coefficients: np.ndarray
    objective: np.ndarray
    converged: np.ndarray

    @property
    def complete(self) -> np.ndarray:
        """Whether each run ended with all its components in use."""
        return self.coefficients.max(axis=2).min(axis=1) > 0

    def labels(self, *, unit_basis: bool) -> np.ndarray:
        """Return each sample's largest component in each run, shape ``(n_runs, n_samples)``.

        With `unit_basis`, coefficients are compared as if every basis vector had length 1, so that
        the labels do not depend on how a component's scale is shared between B and H.
        """
        lengths = np.linalg.norm(self.basis, axis=1)[:, :, None] if unit_basis else 1
        return (self.coefficients * lengths).argmax(axis=1)


class _Data(NamedTuple):
    """X, or a few factors whose product is close to it, and the same for its transpose."""

    factors: Sequence[Tensor]
    transposed: Sequence[Tensor]


@dataclass
class _Runs:
    """The unfinished runs, along the first axis of every field."""

    basis: Tensor
    coefficients: Tensor
    basis_ahead: Tensor
    coefficients_ahead: Tensor
    streak: Tensor
    revivals: Tensor
    position: Tensor
    included: Tensor

    def select(self, keep: Tensor) -> "_Runs":
        return _Runs(*(getattr(self, field.name).index_select(0, keep) for field in fields(self)))


def factorise(
    matrix: np.ndarray,
    k: int,
    beta: float,
    seeds: Sequence[int],
    *,
    tolerance: float = 1e-5,
    meet_within: float = MEET_WITHIN,
    max_iterations: int = 3000,
    device: str = "cpu",
) -> Factorisations:
    """Factorise a non-negative matrix from a random start for every seed.

    Parameters
    ----------
    matrix
        X, shape ``(n_features, n_samples)``.
    tolerance
        A run ends when a step changes H by less than this share. The valley is too flat for the
        objective to tell: labels still move within 0.05% of the optimum.
    meet_within
        Two runs have met, and share one result, when their coefficients differ by less than about
        this share, in any order of the components.
    """
    data, scale = _scaled(matrix, device)
    draws = [np.random.default_rng(seed).random((k, len(data)), np.float32) for seed in seeds]
    beta, whole = beta / scale, _Data([data], [data.T.contiguous()])
    runs = _start(torch.from_numpy(np.stack(draws)).to(device), whole, data.new_empty(0))
    basis, coefficients = torch.empty_like(runs.basis), torch.empty_like(runs.coefficients)
    converged = torch.zeros(len(seeds), dtype=torch.bool, device=device)
    leader = runs.position.clone()
    probe = data.new_tensor(np.random.default_rng(0).standard_normal((data.shape[1], 2)))
    ended, ended_prints = leader[:0], data.new_empty(0, probe.numel())

    for iteration in range(1, max_iterations + 1):
        step = _iterate(runs, whole, beta, _COEFFICIENT_STEPS)
        if iteration % _CHECK_EVERY and iteration < max_iterations:
            continue
        size = _length(step) / _length(runs.coefficients)
        _balance(runs, beta)
        revived = _revive(runs, data)
        settled = (size.nan_to_num(0) < tolerance) & ~revived
        prints = _fingerprints(runs.coefficients, probe)
        prints[revived] = torch.nan
        first = _first_met(prints, torch.cat([ended_prints, prints]), meet_within)
        follows = first < torch.arange(len(first), device=device) + len(ended)
        leader[runs.position[follows]] = torch.cat([ended, runs.position])[first[follows]]
        if (done := (settled | (iteration == max_iterations)) & ~follows).any():
            position = runs.position[done]
            basis[position], coefficients[position] = runs.basis[done], runs.coefficients[done]
            converged[position] = settled[done]
            ended = torch.cat([ended, position])
            ended_prints = torch.cat([ended_prints, prints[done]])
        if (done := done | follows).all():
            break
        if done.any():
            runs = runs.select((~done).nonzero()[:, 0])

    for _ in range(len(seeds).bit_length()):
        leader = leader[leader]
    ended, own = leader.unique(return_inverse=True)
    objective = _objective(data, basis[ended], coefficients[ended], beta)[own]
    return Factorisations(
        basis=(basis[leader] * scale**0.5).mT.cpu().numpy(),
        coefficients=(coefficients[leader] * scale**0.5).cpu().numpy(),
        objective=objective.cpu().numpy() * scale**2,
        converged=converged[leader].cpu().numpy(),
    )


def label_from_subsets(
    matrix: np.ndarray,
    beta: float,
    subsets: np.ndarray,
    starts: np.ndarray,
    axes: np.ndarray,
    *,
    device: str = "cpu",
) -> np.ndarray:
    """Learn a basis from each subset of the samples, and return everyone's largest component.

    Parameters
    ----------
    starts
        For each subset, the samples that are its first basis, shape ``(n_subsets, k)``.
    axes
        X is projected on these, ``(n_features, rank)``, which makes its products far cheaper.
    """
    data, scale = _scaled(matrix, device)
    left = data.new_tensor(axes)
    right = left.T @ data
    low_rank = _Data([left, right], [right.T.contiguous(), left.T.contiguous()])
    included = np.zeros((len(subsets), 1, data.shape[1]), np.float32)
    np.put_along_axis(included, subsets[:, None], 1, axis=2)
    runs = _start(data.new_tensor(matrix.T[starts]), low_rank, data.new_tensor(included))
    for iteration in range(_SUBSET_ITERATIONS):
        _iterate(runs, low_rank, beta / scale, _SUBSET_COEFFICIENT_STEPS)
        if iteration % _CHECK_EVERY == 0:
            _balance(runs, beta / scale)
            _revive(runs, data)
    weights = runs.coefficients * runs.basis.norm(dim=2, keepdim=True)
    return weights.max(dim=1).indices.cpu().numpy()


def _scaled(matrix: np.ndarray, device: str) -> tuple[Tensor, float]:
    # Solving for X / max X keeps float32 in range. The penalties shrink with it, making η 1.
    scale = float(matrix.max())
    return torch.tensor(np.ascontiguousarray(matrix / scale, np.float32), device=device), scale


def _start(basis: Tensor, data: _Data, included: Tensor) -> _Runs:
    basis = torch.nn.functional.normalize(basis, dim=2)
    coefficients = _times(basis, data.factors) / basis.shape[1]
    position = torch.arange(len(basis), device=basis.device)
    return _Runs(
        basis=basis,
        coefficients=coefficients,
        basis_ahead=basis.clone(),
        coefficients_ahead=coefficients.clone(),
        streak=torch.full_like(basis[:, :1, :1], -_CALM_STEPS),
        revivals=torch.zeros_like(position),
        position=position,
        included=included if included.numel() else basis.new_empty(len(basis), 1, 0),
    )


def _times(factor: Tensor, matrices: Sequence[Tensor]) -> Tensor:
    for matrix in matrices:
        factor = factor @ matrix
    return factor


def _gram(factor: Tensor) -> Tensor:
    return torch.bmm(factor, factor.mT)


def _length(factor: Tensor) -> Tensor:
    return torch.linalg.vector_norm(factor, dim=(1, 2))


def _learnt(runs: _Runs, coefficients: Tensor) -> Tensor:
    return coefficients * runs.included if runs.included.numel() else coefficients


def _iterate(runs: _Runs, data: _Data, beta: float, steps: int) -> Tensor:
    """Update H, then B, from the points that momentum reached. Return the step that H took."""
    rate, keep = _rates(_gram(runs.basis_ahead) + beta)
    pull = _times(runs.basis_ahead, data.factors).mul_(rate)
    coefficients = _descend(runs.coefficients_ahead, pull, keep, steps)
    learnt = _learnt(runs, coefficients)
    gram = _gram(learnt)
    gram.diagonal(dim1=1, dim2=2).add_(1)
    rate, keep = _rates(gram)
    basis = _descend(runs.basis_ahead, _times(learnt * rate, data.transposed), keep, _BASIS_STEPS)

    # Nesterov momentum, which starts afresh in any run where it points against the step.
    step, velocity = coefficients - runs.coefficients_ahead, coefficients - runs.coefficients
    downhill = (velocity * step).sum(dim=(1, 2), keepdim=True) >= 0
    runs.streak = (runs.streak + 1) * downhill
    momentum = 1 - 2 / (runs.streak.clamp_min(0) + 2)
    runs.coefficients_ahead = torch.addcmul(coefficients, velocity, momentum, out=velocity)
    runs.basis_ahead = runs.basis.lerp_(basis, 1 + momentum)
    runs.basis, runs.coefficients = basis, coefficients
    return step


def _rates(gram: Tensor) -> tuple[Tensor, Tensor]:
    """Return each component's step size R for the gradient of ``½ FᵀGF − PᵀF``, and I − RG.

    The scaled row sums of |G| bound its curvature (Gershgorin), so any stride under 2 descends.
    """
    lengths = gram.diagonal(dim1=1, dim2=2).clamp_min(1e-12).sqrt()[:, :, None]
    rate = _STRIDE / ((gram.abs() / lengths.mT).sum(dim=2, keepdim=True) * lengths).clamp_min(1e-12)
    keep = gram * -rate
    keep.diagonal(dim1=1, dim2=2).add_(1)
    return rate, keep


def _descend(factor: Tensor, pull: Tensor, keep: Tensor, steps: int) -> Tensor:
    """Take projected gradient steps. After an odd number, momentum would swell their overshoot."""
    for _ in range(steps - 1):
        factor = torch.baddbmm(pull, keep, factor).clamp_min_(0)
    return pull.baddbmm_(keep, factor).clamp_min_(0)


def _balance(runs: _Runs, beta: float) -> None:
    """Move scale between B and H. That leaves the fit alone, so alternation is very slow at it."""
    sparsity = beta * _gram(_learnt(runs, runs.coefficients)).sum(dim=2, keepdim=True)
    ridge = torch.linalg.vector_norm(runs.basis, dim=2, keepdim=True).square()
    balance = (sparsity / ridge).pow(0.25).nan_to_num(1, 1).clamp(0.1, 10)
    runs.basis *= balance
    runs.basis_ahead *= balance
    runs.coefficients /= balance
    runs.coefficients_ahead /= balance


def _fingerprints(coefficients: Tensor, probe: Tensor) -> Tensor:
    """Sketch how each run's components differ from one another, whatever their order and scale."""
    shapes = coefficients - coefficients.mean(dim=2, keepdim=True)
    shapes /= torch.linalg.vector_norm(shapes, dim=2, keepdim=True).clamp_min(1e-12)
    shapes -= shapes.mean(dim=1, keepdim=True)
    return ((shapes @ probe).mT @ shapes).flatten(1)


def _first_met(prints: Tensor, others: Tensor, within: float) -> Tensor:
    """Return the first of `others` that each run has met, or their number if there is none."""
    own, theirs = prints.square().sum(dim=1, keepdim=True), others.square().sum(dim=1)
    met = torch.addmm(theirs, prints, others.T, alpha=-2) < (within**2 - 1) * own
    found, first = met.max(dim=1)
    return torch.where(found, first, len(others))


def _revive(runs: _Runs, data: Tensor) -> Tensor:
    """Point one dead component per run at a badly fitted sample. Return the runs that changed."""
    dead = (_learnt(runs, runs.coefficients).amax(dim=2) == 0) | (runs.basis.amax(dim=2) == 0)
    k = dead.shape[1]
    ailing = dead.any(dim=1) & (runs.revivals < k + _MAX_REVIVALS)
    if not ailing.any():
        return ailing
    run = ailing.nonzero()[:, 0]
    basis, coefficients = runs.basis[run], runs.coefficients[run]
    fitted = torch.bmm(_gram(basis), coefficients)
    error = data.square().sum(0) + (coefficients * (fitted - 2 * basis @ data)).sum(1)
    # Once every component could have had its turn, each attempt takes the next worst sample.
    rank = (runs.revivals[run, None] - k).clamp(0, data.shape[1] - 1)
    sample = error.argsort(dim=1, descending=True, stable=True).gather(1, rank)[:, 0]
    each = torch.arange(len(run), device=data.device)
    weights = coefficients[each, :, sample]
    residual = (data.T[sample] - (basis * weights[:, :, None]).sum(1)).clamp_min(0)
    length = basis.norm(dim=2).amax(dim=1).clamp_min(1)[:, None]
    component = dead[run].float().argmax(dim=1)
    basis[each, component] = torch.nn.functional.normalize(residual) * length
    runs.basis[run] = runs.basis_ahead[run] = basis
    runs.coefficients_ahead[run] = coefficients
    runs.streak[run] = -_CALM_STEPS
    runs.revivals[run] += 1
    return ailing


def _objective(data: Tensor, basis: Tensor, coefficients: Tensor, beta: float) -> Tensor:
    data, basis, coefficients = data.double(), basis.double(), coefficients.double()
    error = data.square().sum() - 2 * (basis @ data).mul_(coefficients).sum((1, 2))
    quadratic = ((_gram(basis) + beta) * _gram(coefficients)).sum((1, 2))
    return (error + quadratic + basis.square().sum((1, 2))) / 2
