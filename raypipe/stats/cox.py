"""Many Cox models on the same patients at once, with Efron's handling of ties, and their tests.

Each model maximises log L(β) − ½ Σⱼ penaltyⱼ βⱼ². With w = exp(xβ), the l-th of d tied events has
the denominator Σ_at risk w − (l / d) Σ_tied w. Patients lie on the first axis of the working
arrays, so that the sums over risk sets are running sums for all models together.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc, ndtr

from raypipe.stats.group_tests import monte_carlo, shuffles
from raypipe.stats.kaplan_meier import kaplan_meier
from raypipe.stats.scaling import standardise
from raypipe.stats.survival import MANY_EVENTS, FollowUp

_MAX_STEPS = 40
_TOLERANCE = 1e-10
_JITTER = 1e-9
_RUNAWAY = 200.0
"""Log hazards this far apart mean that the likelihood has no maximum."""

_BLOCK_ELEMENTS = 1 << 18


class CoxFits(NamedTuple):
    """Coefficients and their standard errors, with models on the first axis."""

    coefficients: np.ndarray
    errors: np.ndarray

    @property
    def p_values(self) -> np.ndarray:
        """Wald's two-sided test of each coefficient."""
        return 2 * ndtr(-np.abs(self.coefficients / self.errors))


def fit_cox(
    designs: np.ndarray,
    follow_up: FollowUp,
    *,
    penalty: np.ndarray | float = 0.0,
    start: np.ndarray | float = 0.0,
) -> CoxFits:
    """Fit a stack of models to patients among whom there is an event.

    Parameters
    ----------
    designs
        Shape ``(n_models, n_patients, n_terms)``. A constant term gets a coefficient of 0 and,
        like one that separates the patients perfectly, a huge standard error.
    penalty, start
        Ridge penalties and first coefficients, broadcast to ``(n_models, n_terms)``.
    """
    shape = (designs.shape[0], designs.shape[2])
    if shape[1] == 0:
        return CoxFits(np.empty(shape), np.empty(shape))
    designs = designs - designs.mean(axis=1, keepdims=True)
    ridge = np.broadcast_to(penalty, shape) + _JITTER
    best, step = np.broadcast_to(start, shape).astype(float), np.zeros(shape)
    best_value, errors = np.full(shape[0], -np.inf), np.full(shape, np.inf)
    active = np.arange(shape[0])
    for _ in range(_MAX_STEPS):
        trial = best[active] + step[active]
        value, gradient, information = derivatives(designs[active], follow_up, trial)
        value -= (ridge[active] * trial**2).sum(axis=1) / 2
        better = value >= best_value[active] - 1e-9
        step[active[~better]] /= 2
        moved = active[better]
        best[moved], best_value[moved] = trial[better], value[better]
        gradient = gradient[better] - ridge[moved] * best[moved]
        covariance = np.linalg.inv(information[better] + ridge[moved, None] * np.eye(shape[1]))
        step[moved] = np.matvec(covariance, gradient)
        errors[moved] = np.sqrt(np.abs(covariance.diagonal(axis1=1, axis2=2)))
        going = ~better
        going[better] = ~(np.vecdot(gradient, step[moved]) < _TOLERANCE)
        if len(active := active[going]) == 0:
            break
    errors[np.ptp(np.matvec(designs, best), axis=1) > _RUNAWAY] = np.inf
    return CoxFits(best, errors)


def screen(
    factors: np.ndarray, covariates: np.ndarray, follow_up: FollowUp, *, penalty: float = 0.0
) -> CoxFits:
    """Fit one model per column of `factors`, beside all `covariates`, which bear `penalty`.

    Returns
    -------
    The factors' own coefficients and errors, each of shape ``(n_factors,)``.
    """
    n_patients, n_covariates = covariates.shape
    start = np.append(0, fit_cox(covariates[None], follow_up, penalty=penalty).coefficients)
    ridge = np.append(0, np.full(n_covariates, penalty))
    size = max(1, _BLOCK_ELEMENTS // (n_patients * (n_covariates + 1)))
    fits = []
    for first in range(0, factors.shape[1], size):
        block = factors.T[first : first + size, :, None]
        shared = np.broadcast_to(covariates, (len(block), *covariates.shape))
        designs = np.concatenate([block, shared], axis=2)
        fits.append(fit_cox(designs, follow_up, penalty=ridge, start=start))
    return CoxFits(*np.concatenate(fits, axis=1)[:, :, 0])


def score_test(
    factors: np.ndarray,
    covariates: np.ndarray,
    follow_up: FollowUp,
    *,
    penalty: float = 0.0,
    fitted: np.ndarray | None = None,
) -> np.ndarray:
    """Return Rao's p-value for adding each column of `factors` to a model of the covariates.

    It needs one fit in all, which suits selection inside cross-validation. `fitted` holds that
    fit's coefficients if they are known, shape ``(1, n_covariates)``.
    """
    if fitted is None:
        fitted = fit_cox(covariates[None], follow_up, penalty=penalty).coefficients
    terms = np.hstack([covariates, factors])
    terms -= terms.mean(axis=0)
    _, (expected,), (means,) = _moments(terms[None], follow_up, fitted @ covariates.T)
    n = covariates.shape[1]
    cross = (terms[:, :n].T * expected) @ terms - means[:, :n].T @ means
    explained = np.linalg.solve(cross[:, :n] + (penalty + _JITTER) * np.eye(n), cross)
    variance = expected @ terms**2 - (means**2).sum(axis=0) - (cross * explained).sum(axis=0)
    score = (follow_up.event - expected) @ terms
    return 2 * ndtr(-np.abs(score[n:]) / np.sqrt(variance[n:].clip(_JITTER)))


def derivatives(
    designs: np.ndarray,
    follow_up: FollowUp,
    coefficients: np.ndarray,
    clock: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each model's log partial likelihood, its gradient and its information matrix.

    In the latter two, `clock` weights each event time's share.
    """
    predictors = np.matvec(designs, coefficients)
    value, expected, means = _moments(designs, follow_up, predictors, clock)
    observed, weighted = follow_up.event.astype(float), means
    if clock is not None:
        observed[follow_up.event] = clock[follow_up.event_positions]
        weighted = means * np.repeat(clock, follow_up.event_counts)[:, None]
    gradient = ((observed - expected)[:, None] @ designs)[:, 0]
    return value, gradient, (designs * expected[..., None]).mT @ designs - weighted.mT @ means


def _moments(
    designs: np.ndarray,
    follow_up: FollowUp,
    predictors: np.ndarray,
    clock: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the log likelihood, each patient's expected events and each event's mean terms."""
    (time_of, firsts, tied), event = follow_up.events, follow_up.event
    predictors = (predictors.T - predictors.max(axis=1)).clip(-300)
    weights = np.exp(predictors)
    denominators = np.maximum(follow_up.sum_at_events(weights), 1e-140)
    value = predictors[event].sum(axis=0) - np.log(denominators).sum(axis=0)

    steps = (1 if clock is None else clock[time_of, None]) / denominators
    hazard = follow_up.sum_while_at_risk(np.add.reduceat(steps, firsts))
    hazard[event] -= np.add.reduceat(tied[:, None] * steps, firsts)[follow_up.event_positions]
    means = follow_up.sum_at_events(
        np.multiply(designs.swapaxes(0, 1), weights[..., None], order="C")
    )
    means /= denominators[..., None]
    return value, (weights * hazard).T, means.swapaxes(0, 1)


class LikelihoodRatio(NamedTuple):
    """Twice the gain in log likelihood. With no `freedom`, the p-values are NaN."""

    statistic: float
    freedom: int
    p_value: float
    p_value_asymptotic: float


def likelihood_ratio(
    base: np.ndarray,
    further: np.ndarray,
    follow_up: FollowUp,
    *,
    permutations: int,
    rng: np.random.Generator,
) -> LikelihoodRatio:
    """Test the `further` terms beside the `base` ones; both have patients in rows.

    With under `MANY_EVENTS` events χ² is too generous. The p-value then comes from permuting what
    the base terms leave unexplained of the further ones (Potter 2005).
    """
    base, further = standardise(base), standardise(further)
    residuals = further - base @ np.linalg.lstsq(base, further)[0]
    axes, lengths, _ = np.linalg.svd(residuals, full_matrices=False)
    n, kept = len(base), lengths > 1e-6
    further, freedom = axes[:, kept] * np.sqrt(n), int(kept.sum())
    if freedom == 0:
        return LikelihoodRatio(np.nan, 0, np.nan, np.nan)
    fitted = fit_cox(base[None], follow_up).coefficients
    floor, start = derivatives(base[None], follow_up, fitted)[0], np.append(fitted, [0] * freedom)

    def gains(orders: np.ndarray) -> np.ndarray:
        shared = np.broadcast_to(base, (len(orders), *base.shape))
        designs = np.concatenate([shared, further[orders]], axis=2)
        coefficients = fit_cox(designs, follow_up, start=start).coefficients
        return 2 * (derivatives(designs, follow_up, coefficients)[0] - floor)

    statistic = max(float(gains(np.arange(n)[None])[0]), 0)
    p_value = asymptotic = float(chdtrc(freedom, statistic))
    if follow_up.event.sum() < MANY_EVENTS:
        (p_value,) = monte_carlo(
            statistic,
            lambda size, _: gains(shuffles(np.arange(n), size, rng)),
            limit=permutations,
            elements=8 * n * len(start),
        )
    return LikelihoodRatio(statistic, freedom, p_value, asymptotic)


def proportional_hazards(
    design: np.ndarray, coefficients: np.ndarray, follow_up: FollowUp, sets: Sequence[np.ndarray]
) -> np.ndarray:
    """Return the score statistic for each set of terms having effects that drift with time.

    This is Grambsch and Therneau's test on the Kaplan-Meier scale of time, as R's `cox.zph` has
    it. A statistic follows χ² with as many degrees of freedom as its set has positions.
    """
    curve = kaplan_meier(follow_up)
    clock = 1 - curve.survival[np.searchsorted(curve.time[1:], follow_up.event_times)]
    clock -= np.average(clock, weights=follow_up.event_counts)
    designs = (design - design.mean(axis=0))[None]
    (_, _, plain), (_, scores, mixed), (_, _, drifting) = (
        derivatives(designs, follow_up, coefficients[None], clock**power) for power in range(3)
    )
    variance = (drifting - mixed @ np.linalg.pinv(plain, hermitian=True) @ mixed)[0]
    return np.array(
        [scores[0, at] @ np.linalg.pinv(variance[np.ix_(at, at)]) @ scores[0, at] for at in sets]
    )
