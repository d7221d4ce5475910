"""Sparse non-negative matrix factorisation, many runs at a time.

Each run minimises equation 6 of Lemsara et al. (2020), after Kim and Park (2007)::

    ½ (‖X − BH‖² + η ‖B‖² + β Σⱼ ‖H[:, j]‖₁²)    with B, H ≥ 0 and η = max X

Factors are held as ``(k, n_runs, length)``. All runs share X, so their products with it are one
large matrix product, and everything else works on k × k Gram matrices.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np
import torch
from torch import Tensor

_PASSES = 4
_CHECK_EVERY = 5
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


@dataclass
class _Runs:
    """The unfinished runs. Runs lie along the second axis of every field."""

    basis: Tensor
    coefficients: Tensor
    basis_ahead: Tensor
    coefficients_ahead: Tensor
    labels: Tensor
    streak: Tensor
    revivals: Tensor
    position: Tensor
    included: Tensor

    def select(self, keep: Tensor) -> "_Runs":
        return _Runs(*(getattr(self, field.name).index_select(1, keep) for field in fields(self)))


def factorise(
    matrix: np.ndarray,
    k: int,
    beta: float,
    seeds: Sequence[int],
    *,
    included: np.ndarray | None = None,
    tolerance: float = 1e-5,
    max_iterations: int = 3000,
    device: str = "cpu",
) -> Factorisations:
    """Factorise a non-negative matrix once for every seed.

    Parameters
    ----------
    matrix
        X, shape ``(n_features, n_samples)``.
    included
        The samples that each run learns B from, shape ``(n_runs, n_samples)``; by default all.
        The others get coefficients all the same. The objective counts every sample.
    tolerance
        A run ends when its labels stand still and a step changes B by less than this share. The
        valley is too flat for the objective to tell: labels still move within 0.05% of the optimum.
    """
    # Solving for X / max X keeps float32 in range. The penalties shrink with it, making η 1.
    scale = float(matrix.max())
    data = torch.tensor(np.ascontiguousarray(matrix / scale, dtype=np.float32), device=device)
    data_t, beta = data.T.contiguous(), beta / scale
    runs = _start(data, k, seeds)
    if included is not None:
        runs.included = torch.tensor(included[None], dtype=torch.float32, device=device)
    basis, coefficients = torch.empty_like(runs.basis), torch.empty_like(runs.coefficients)
    converged = torch.zeros(len(seeds), dtype=torch.bool, device=device)

    for iteration in range(1, max_iterations + 1):
        step = _iterate(runs, data, data_t, beta)
        if iteration % _CHECK_EVERY and iteration < max_iterations:
            continue
        settled = _settled(runs, step, tolerance) & ~_revive(runs, data)
        if (done := settled | (iteration == max_iterations)).any():
            position = runs.position[0, done]
            basis[:, position] = runs.basis[:, done]
            coefficients[:, position] = runs.coefficients[:, done]
            converged[position] = settled[done]
            if done.all():
                break
            runs = runs.select((~done).nonzero()[:, 0])

    return Factorisations(
        basis=(basis * scale**0.5).permute(1, 2, 0).cpu().numpy(),
        coefficients=(coefficients * scale**0.5).transpose(0, 1).cpu().numpy(),
        objective=_objective(data, basis, coefficients, beta).cpu().numpy() * scale**2,
        converged=converged.cpu().numpy(),
    )


def _start(data: Tensor, k: int, seeds: Sequence[int]) -> _Runs:
    draws = [np.random.default_rng(seed).random((k, len(data)), np.float32) for seed in seeds]
    basis = torch.from_numpy(np.stack(draws, axis=1)).to(data.device)
    basis /= basis.norm(dim=2, keepdim=True)
    coefficients = basis @ data / k
    position = torch.arange(len(seeds), device=data.device)[None]
    return _Runs(
        basis=basis,
        coefficients=coefficients,
        basis_ahead=basis.clone(),
        coefficients_ahead=coefficients.clone(),
        labels=torch.zeros_like(coefficients[:1], dtype=torch.long),
        streak=torch.full_like(basis[:1, :, :1], -_CALM_STEPS),
        revivals=torch.zeros_like(position),
        position=position,
        included=data.new_empty(1, len(seeds), 0),
    )


def _gram(factor: Tensor) -> Tensor:
    return torch.bmm(factor.transpose(0, 1), factor.permute(1, 2, 0))


def _iterate(runs: _Runs, data: Tensor, data_t: Tensor, beta: float) -> Tensor:
    """Update H, then B, from the points that momentum reached. Return the step that B took."""
    basis, coefficients, origin = (
        runs.basis_ahead,
        runs.coefficients_ahead,
        runs.basis_ahead.clone(),
    )
    _descend(coefficients, basis @ data, _gram(basis) + beta)
    learnt = coefficients * runs.included if runs.included.numel() else coefficients
    gram = _gram(learnt)
    sparsity = beta * gram.sum(dim=2)
    gram.diagonal(dim1=1, dim2=2).add_(1)
    _descend(basis, learnt @ data_t, gram)

    # Moving scale between B and H leaves the fit alone, so alternation is very slow to do it.
    ridge = torch.linalg.vector_norm(basis, dim=2).square()
    balance = (sparsity.T / ridge).pow(0.25).nan_to_num(1, 1).clamp(0.1, 10)[:, :, None]
    basis *= balance
    coefficients /= balance

    # Nesterov momentum, which starts afresh in any run where it points against the step.
    step = torch.sub(basis, origin, out=origin)
    velocity = torch.sub(basis, runs.basis, out=runs.basis)
    downhill = (velocity * step).sum(dim=(0, 2), keepdim=True) >= 0
    runs.streak = (runs.streak + 1) * downhill
    momentum = 1 - 2 / (runs.streak.clamp_min(0) + 2)
    runs.basis_ahead = torch.addcmul(basis, velocity, momentum, out=velocity)
    velocity = torch.sub(coefficients, runs.coefficients, out=runs.coefficients)
    runs.coefficients_ahead = torch.addcmul(coefficients, velocity, momentum, out=velocity)
    runs.basis, runs.coefficients = basis, coefficients
    return step


def _descend(factor: Tensor, product: Tensor, gram: Tensor) -> None:
    """Lower ``½ FᵀGF − PᵀF`` over F ≥ 0, in place, by exact updates of one component at a time.

    The passes go back and forth. That makes the update symmetric, and momentum diverges on
    passes that all go one way.
    """
    inverse = gram.diagonal(dim1=1, dim2=2).clamp_min(1e-12).reciprocal()
    coupling = gram * -inverse[:, :, None]
    coupling.diagonal(dim1=1, dim2=2).zero_()
    product *= inverse.T[:, :, None]
    by_run, scratch = factor.transpose(0, 1), torch.empty_like(factor[0, :, None])
    rows = list(zip(factor[:, :, None], product[:, :, None], coupling.split(1, 1), strict=True))
    for row, target, weights in rows[:1] + (rows[1:] + rows[-2::-1]) * (_PASSES // 2):
        torch.baddbmm(target, weights, by_run, out=scratch)
        torch.clamp_min(scratch, 0, out=row)


def _settled(runs: _Runs, step: Tensor, tolerance: float) -> Tensor:
    size = (step.square().sum((0, 2)) / runs.basis.square().sum((0, 2))).sqrt().nan_to_num(0)
    if not (size < 10 * tolerance).any():
        return torch.zeros_like(size, dtype=torch.bool)
    before, runs.labels = runs.labels, runs.coefficients.max(dim=0, keepdim=True).indices
    still = (runs.labels == before).all(dim=2)[0]
    # Rounding can flip a tied label for ever, so a far smaller step also ends a run.
    return (size < tolerance) & (still | (size < tolerance / 10))


def _revive(runs: _Runs, data: Tensor) -> Tensor:
    """Point one dead component per run at a badly fitted sample. Return the runs that changed."""
    dead = (runs.coefficients.amax(dim=2) == 0) | (runs.basis.amax(dim=2) == 0)
    ailing = dead.any(dim=0) & (runs.revivals[0] < len(dead) + _MAX_REVIVALS)
    if not ailing.any():
        return ailing
    run = ailing.nonzero()[:, 0]
    basis, coefficients = runs.basis[:, run], runs.coefficients[:, run]
    fitted = torch.bmm(_gram(basis), coefficients.transpose(0, 1)).transpose(0, 1)
    error = data.square().sum(0) + (coefficients * (fitted - 2 * basis @ data)).sum(0)
    # Once every component could have had its turn, each attempt takes the next worst sample.
    rank = (runs.revivals[0, run, None] - len(dead)).clamp(0, data.shape[1] - 1)
    sample = error.argsort(dim=1, descending=True, stable=True).gather(1, rank)[:, 0]
    weights = coefficients[:, torch.arange(len(run), device=data.device), sample]
    residual = (data.T[sample] - (basis * weights[:, :, None]).sum(0)).clamp_min(0)
    length = basis.norm(dim=2).amax(dim=0).clamp_min(1)[:, None]
    component = dead[:, run].float().argmax(dim=0)
    basis[component, torch.arange(len(run), device=data.device)] = (
        torch.nn.functional.normalize(residual) * length
    )
    runs.basis[:, run] = runs.basis_ahead[:, run] = basis
    runs.coefficients_ahead[:, run] = coefficients
    runs.streak[:, run] = -_CALM_STEPS
    runs.revivals[:, run] += 1
    return ailing


def _objective(data: Tensor, basis: Tensor, coefficients: Tensor, beta: float) -> Tensor:
    data, basis, coefficients = data.double(), basis.double(), coefficients.double()
    error = data.square().sum() - 2 * (basis @ data).mul_(coefficients).sum((0, 2))
    quadratic = ((_gram(basis) + beta) * _gram(coefficients)).sum((1, 2))
    return (error + quadratic + basis.square().sum((0, 2))) / 2
