"""Whether samples come from the training cohort's platform and tissue, and how to bridge the gap.

A sample that the model explains as it is needs nothing more. One whose levels follow the training
cohort's but for an error in every feature comes from another platform, and that error is added to
the model's noise. A cohort from another platform is calibrated: each feature's shift is estimated
together with the shares of the classes, since either can pose as the other.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax
from scipy.stats import chi2, median_abs_deviation

from raypipe.prediction.discriminant import MARKERS, WATCHED, ClassStatistics, Discriminant, HeldOut
from raypipe.stats.matching import equal_rows
from raypipe.stats.ranks import ranks
from raypipe.stats.scaling import directions, moments, standardise

MIN_FEATURES = 20
MIN_COHORT = 20
MIN_CORRELATION = 0.5
"""Of a lone sample from another platform with its nearest class, over the variable features."""

DOMINANT = 0.93
"""The share of the one class that makes up a lopsided cohort."""

_ERROR_ALLOWANCE = 1.5
"""However alike the cohort's patients are, another laboratory may add this much to the error."""

_MAX_OFFSET = 0.15
"""As a share of a feature's noise. Samples of one subtype on the training platform reach 0.05."""

_MAX_EXCESS = 1.6
_MEDIAN_SQUARE = chi2.median(1)

_MIXES, _MOST_SAMPLES = 256, 200
_EFFECTIVE_SAMPLES = 30
"""Real classes are not normal, so the shape of no cohort counts for more than this many samples."""

_LOPSIDED_PRIOR = 0.25
_NO_DOUBT, _FULL_DOUBT = 0.3, 0.9
"""As the probability of a lopsided cohort, times k, rises between these, calls are withheld."""

_ATTENUATIONS, _SPREADS = np.linspace(0.55, 1.15, 5), np.geomspace(0.5, 2, 5)


class Likeness(NamedTuple):
    """How well the model of one assay explains each sample. NaN where it has too few features.

    Attributes
    ----------
    error
        The squared Mahalanobis distance from the training cohort, for each feature.
    structure
        What the classes and factors explain, as a multiple of chance. Values that were centred
        feature by feature have no levels to be wrong about, and show misnamed features only here.
    n_features
        How many features both rest on.
    """

    error: np.ndarray
    structure: np.ndarray
    n_features: np.ndarray


class Limits(NamedTuple):
    """From held-out patients: their median error, its limit as a multiple, least structure."""

    typical_error: float
    error: float
    structure: float
    n_features: int

    def for_samples(self, n_features: np.ndarray, rank: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the limits of error and structure for samples with so many features."""
        counts = n_features.clip(1, self.n_features)
        reached = self.structure * counts / self.n_features
        least = np.clip(chi2.isf(0.001, rank) / rank, reached / 3, 0.75 * reached)
        sampling = 1 + 3 * np.sqrt(2 / counts - 2 / self.n_features)
        return self.error * sampling, np.where(least < 1, 0, least)


def likeness(model: ClassStatistics, values: np.ndarray) -> Likeness:
    """Judge each standardised sample on its own, by the most variable features that it has."""
    order = np.argsort(-model.scale, kind="stable")
    loadings, seen = model.total_loadings(model.shares), ~np.isnan(values)[:, order]
    seen &= seen.cumsum(axis=1) <= WATCHED
    found, patterns = np.full((3, len(values)), np.nan), equal_rows(seen)
    for kind, first in enumerate(patterns.first):
        features, rows = order[seen[first]], np.flatnonzero(patterns.kind == kind)
        found[2, rows] = count = len(features)
        if count < MIN_FEATURES / 4:
            continue
        part, axes = values[np.ix_(rows, features)], loadings[features]
        noise, rank = model.noise[features, None], axes.shape[1]
        products = part @ (axes / noise)
        inner = np.eye(rank) + axes.T @ (axes / noise)
        explained = np.vecdot(products, np.linalg.solve(inner, products.T).T)
        found[0, rows] = (np.square(part) @ (1 / noise[:, 0]) - explained) / count
        if count >= max(MIN_FEATURES, 2 * rank):
            products = part @ axes
            inner = axes.T @ axes + 1e-4 * np.eye(rank)
            explained = np.vecdot(products, np.linalg.solve(inner, products.T).T)
            left = (np.vecdot(part, part) - explained).clip(1e-9)
            found[1, rows] = explained / rank / (left / (count - rank))
    return Likeness(*found)


def error_limit(errors: np.ndarray, deviations: float, allowance: float) -> float:
    """Return the error beyond which a sample is an outlier among those with these errors."""
    logs = np.log(errors.clip(1e-6))
    spread = deviations * median_abs_deviation(logs, scale="normal")
    return float(np.exp(np.median(logs) + max(spread, np.log(allowance))))


def fit_limits(held_out: Likeness) -> Limits | None:
    """Return the limits that held-out patients set, or None if too few could be judged."""
    errors = held_out.error[~np.isnan(held_out.error)]
    if len(errors) < 6:
        return None
    typical, structure = max(np.median(errors), 1e-6), np.nan_to_num(held_out.structure, nan=-1)
    least = np.quantile(structure[structure >= 0], 0.02) if structure.max() >= 0 else 0
    most = max(error_limit(errors, 2.5, _ERROR_ALLOWANCE), np.quantile(errors, 0.97))
    return Limits(
        float(typical), float(most / typical), float(least), int(held_out.n_features.max())
    )


def sharing_an_offset(model: ClassStatistics, values: np.ndarray) -> np.ndarray:
    """Mark the samples that are shifted alike, in a way that no class and no factor explains.

    A platform's shift may be too small to show in any one sample, and still decide its call.
    """
    watched = np.argsort(-model.scale, kind="stable")[:WATCHED]
    sd = np.sqrt(model.noise[watched])
    axes, white = model.total_loadings(model.shares)[watched] / sd[:, None], values[:, watched] / sd
    inner = np.eye(axes.shape[1]) + axes.T @ axes
    residuals = white - np.nan_to_num(white) @ axes @ np.linalg.solve(inner, axes.T)
    counts, _, variance = moments(residuals)
    if (known := counts >= MIN_COHORT / 2).sum() < MIN_FEATURES:
        return np.zeros(len(values), bool)
    residuals = residuals[:, known]
    offset = np.nanmedian(residuals, axis=0)
    sampling = np.pi / 2 * np.median(variance[known] / counts[known])
    if np.median(offset**2) / _MEDIAN_SQUARE - sampling < _MAX_OFFSET:
        return np.zeros(len(values), bool)
    return np.asarray(np.nan_to_num(residuals) @ offset > ~np.isnan(residuals) @ offset**2 / 4)


class Levels(NamedTuple):
    """Samples whose levels are compared with the training cohort's, each within itself.

    Attributes
    ----------
    values
        Standardised, less the sample's own line through the training means.
    bias
        The variance of the platform's error, from the features that vary least between patients.
    excess
        Whether the errors of all features are far more than patients and platform explain.
        Another tissue leaves the stable features alone and moves others far.
    correlation
        Spearman's, with the nearest class, over the third of the features that vary most.
    """

    values: np.ndarray
    bias: np.ndarray
    excess: np.ndarray
    correlation: np.ndarray


def compare_levels(model: ClassStatistics, values: np.ndarray) -> Levels:
    """Compare samples, which have the training cohort's distribution of values, with its means."""
    seen = ~np.isnan(values)
    counts = seen.sum(axis=1, keepdims=True).clip(1)
    level = np.where(seen, model.mean - (seen @ model.mean)[:, None] / counts, 0)
    errors = np.where(seen, values - model.mean, 0)
    errors -= errors.sum(axis=1, keepdims=True) / counts
    errors -= level * (np.vecdot(errors, level) / np.vecdot(level, level).clip(1e-9))[:, None]
    errors[~seen] = np.nan

    bias, excess, correlation = np.full((3, len(values)), np.nan)
    order, patterns = np.argsort(model.scale, kind="stable"), equal_rows(seen)
    for kind, first in enumerate(patterns.first):
        features, rows = order[seen[first, order]], np.flatnonzero(patterns.kind == kind)
        if len(features) < MIN_FEATURES:
            continue
        squares, variance = np.square(errors[np.ix_(rows, features)]), model.scale[features] ** 2
        stable, variable = slice(len(features) // 2), features[-max(len(features) // 3, 10) :]
        spread = np.median(squares[:, stable], axis=1) / _MEDIAN_SQUARE
        bias[rows] = (spread - np.median(variance[stable])).clip(0)
        excess[rows] = np.mean(squares / (variance + bias[rows, None]), axis=1)
        classes = (model.mean + model.scale * model.centroids)[:, variable]
        own, theirs = (
            directions(ranks(part) - (len(variable) - 1) / 2)
            for part in (values[np.ix_(rows, variable)], classes)
        )
        correlation[rows] = (own @ theirs.T).max(axis=1)
    # Where even the stable features agree, less is put down to the platform.
    limit = np.where(bias >= np.median(model.scale) ** 2 / 4, _MAX_EXCESS, np.sqrt(_MAX_EXCESS))
    return Levels(errors / model.scale, bias, excess > limit, correlation)


class Calibration(NamedTuple):
    """What takes a platform's values to the training cohort's: `gain` × value + `shift`.

    Attributes
    ----------
    rivals
        For each class that may make up nearly all of the cohort, the shift in that case.
    doubt
        How far, from 0 to 1, the calls must withstand those `rivals`.
    noise
        The variance within a class after calibration, as a multiple of the training cohort's.
    shares
        Of the classes in the cohort, as estimated.
    """

    gain: np.ndarray
    shift: np.ndarray
    rivals: dict[int, np.ndarray]
    doubt: float
    noise: float
    shares: np.ndarray


def calibrate(
    model: ClassStatistics,
    values: np.ndarray,
    discriminant: Discriminant,
    held_out: HeldOut,
    centred: np.ndarray,
) -> Calibration:
    """Average over the mixes of classes that could have given a cohort its shape and its means.

    The prior has mixes somewhat like the training cohort's, and lopsided ones. Each is weighed at
    several degrees to which the platform may have weakened the signal and changed the noise.
    `centred` marks the features whose means say nothing, as the cohort was centred on itself.
    """
    k, rng = len(model.shares), np.random.default_rng(0)
    dominant = np.arange(_MIXES) % k
    others = rng.uniform(0, 2 * (1 - DOMINANT), (_MIXES, 1))
    lopsided = np.eye(k)[dominant] * (1 - others) + others * rng.dirichlet(np.ones(k), _MIXES)
    mixes = np.vstack([rng.dirichlet(2 * (k * model.shares + 1), _MIXES), lopsided])
    prior = np.log(np.repeat([1 - _LOPSIDED_PRIOR, _LOPSIDED_PRIOR], _MIXES))

    _, mean, variance = moments(values)
    markers = model.marginal(discriminant.features)
    some = values[:: -(-len(values) // _MOST_SAMPLES), discriminant.features]
    z = np.nan_to_num(
        (some - mean[discriminant.features]) / np.sqrt(variance[discriminant.features])
    )
    weight = 1 / (1 / len(values) + 1 / _EFFECTIVE_SAMPLES)
    fidelity = _fidelity(model, values)
    held_out = held_out._replace(variance=fidelity * held_out.variance)
    evidence = weight * _shape_evidence(markers, discriminant.axes, z.clip(-4, 4), mixes, held_out)
    for assay in np.unique(model.assay[~centred]):
        own = np.flatnonzero(model.assay == assay)
        evidence += _mean_evidence(model.marginal(own), mean[own], variance[own], mixes)[:, None]
    evidence -= ((_ATTENUATIONS[:, None, None] - 0.85) / 0.2) ** 2 / 2
    evidence -= (np.log(_SPREADS[:, None]) / 0.35) ** 2 / 2
    # A cohort of nearly one class has one peak, however weak the model's classes are.
    along = standardise(z.clip(-4, 4) @ discriminant.axes @ discriminant.centroids.T)
    flatness = (2.8 - (along**4).mean(axis=0)).clip(0) * along.any(axis=0)
    evidence[..., _MIXES:] -= flatness[dominant] ** 2 / (2 * (0.1 + 4 / len(z)))
    posterior = softmax(evidence + prior)
    attenuation = posterior.sum(axis=(1, 2)) @ _ATTENUATIONS
    noise = fidelity * _ATTENUATIONS @ posterior.sum(axis=2) @ _SPREADS / attenuation**2
    posterior = posterior.sum(axis=(0, 1))

    shares = posterior @ mixes
    spread = np.sqrt(model.within + shares @ (model.centroids - shares @ model.centroids) ** 2)
    gain = model.scale * spread / np.sqrt(variance) / attenuation

    def shift(mix: np.ndarray) -> np.ndarray:
        centre = model.centre + held_out.shrinkage * (mix @ model.centroids - model.centre)
        return model.mean + model.scale * centre - gain * mean

    doubts = np.bincount(dominant, posterior[_MIXES:])
    doubt = float(np.interp(k * doubts.sum(), [_NO_DOUBT, _FULL_DOUBT], [0, 1]))
    credible = np.flatnonzero((doubt > 0) & (doubts > 0.15 * doubts.sum()))
    rivals = {one: shift(lopsided_mix(k, one)) for one in credible.tolist()}
    return Calibration(gain, shift(shares), rivals, doubt, float(noise), shares)


def _fidelity(model: ClassStatistics, values: np.ndarray) -> float:
    """Return how strongly the leading factors show in a cohort, as a share of the model's SD.

    A noisy platform weakens them as it does the classes, while the mix of classes does not.
    """
    watched = np.argsort(-model.scale, kind="stable")[:WATCHED]
    factors = model.factors(watched)
    axes = factors[:, np.argsort(-np.vecdot(factors.T, factors.T))[:5]]
    if not axes.size:
        return 1.0
    z = np.nan_to_num(standardise(values[:, watched])) * np.sqrt(model.within[watched])
    expected = np.square(factors.T @ axes).sum(axis=0) + model.noise[watched] @ axes**2
    return float(np.clip(np.exp(np.log((z @ axes).var(axis=0) / expected).mean() / 2), 0.3, 1.2))


def lopsided_mix(k: int, dominant: int) -> np.ndarray:
    """Return the shares of `k` classes in a cohort that is nearly all of one."""
    return np.where(np.arange(k) == dominant, DOMINANT, (1 - DOMINANT) / max(k - 1, 1))


def _shape_evidence(
    model: ClassStatistics, axes: np.ndarray, z: np.ndarray, mixes: np.ndarray, held_out: HeldOut
) -> np.ndarray:
    """Return the mean log-likelihood of a cohort's z-scores, by attenuation, spread and mix."""
    means = mixes @ model.centroids
    sd = np.sqrt(model.within + mixes @ model.centroids**2 - means**2)
    weights = axes / sd[:, :, None]
    loaded = model.factors(np.arange(len(axes))).T @ weights
    covariance = loaded.mT @ loaded + (weights.mT * model.noise) @ weights
    whiten = np.linalg.inv(np.linalg.cholesky(held_out.variance * covariance)).mT
    centroids = model.centroids @ weights
    centroids = held_out.shrinkage * (centroids - mixes[:, None] @ centroids) @ whiten
    scores = z @ axes @ whiten
    products = (centroids @ scores.mT).astype(np.float32)
    lengths, squares = np.vecdot(centroids, centroids), np.vecdot(scores, scores).mean(axis=1)
    volume = np.log(np.diagonal(whiten, axis1=1, axis2=2)).sum(axis=1)
    found = np.empty((len(_ATTENUATIONS), len(_SPREADS), len(mixes)))
    for i, j in np.ndindex(found.shape[:2]):
        signal, noise = float(_ATTENUATIONS[i]), float(_ATTENUATIONS[i] * _SPREADS[j])
        offsets = (np.log(mixes + 1e-9) - signal**2 * lengths / (2 * noise)).astype(np.float32)
        mixture = logsumexp(offsets[:, :, None] + signal / noise * products, axis=1).mean(axis=1)
        found[i, j] = mixture - squares / (2 * noise) + volume - axes.shape[1] / 2 * np.log(noise)
    return found


def _mean_evidence(
    model: ClassStatistics, mean: np.ndarray, variance: np.ndarray, mixes: np.ndarray
) -> np.ndarray:
    """Return the log-likelihood of one assay's means, by attenuation and mix.

    The means are regressed on the classes' differences, beside the training means, the features'
    scales and, with a penalty, the factors in which two cohorts may differ anyway.
    """
    k, scale = len(model.shares), model.scale.astype(float)
    if len(mean) < MIN_FEATURES + k:
        return np.zeros((len(_ATTENUATIONS), len(mixes)))
    differences = (model.centroids[1:] - model.centroids[0]).T * scale[:, None]
    design = np.column_stack(
        [
            differences,
            np.ones_like(scale),
            model.mean,
            scale,
            model.loadings[:, :5] * scale[:, None],
        ]
    )
    weights = 1 / np.sqrt(scale**2 + np.median(scale**2))
    line = design[:, k - 1 : k + 1]
    target = mean - line @ np.linalg.lstsq(line, mean)[0]
    target *= weights * scale / np.sqrt(variance + 0.1 * np.median(variance))
    design *= weights[:, None]
    error = np.var(target - design @ np.linalg.lstsq(design, target)[0])
    penalty = np.where(np.arange(design.shape[1]) < k + 2, 0, error / 0.25**2) + 1e-6
    inverse = np.linalg.inv(design.T @ design + np.diag(penalty))
    estimate = (inverse @ design.T @ target)[: k - 1]
    # A platform's errors are not independent, and a reference pool has a mix of its own.
    covariance = max(4, len(mean) / 150) * error * inverse[: k - 1, : k - 1]
    covariance += 0.02 * (np.eye(k - 1) - 1 / k)
    gaps = estimate - _ATTENUATIONS[:, None, None] * (mixes - model.shares)[:, 1:]
    return -(k + 19) / 2 * np.log1p(np.vecdot(gaps @ np.linalg.inv(covariance), gaps) / 20)


def coexpression(model: ClassStatistics, values: np.ndarray, shares: np.ndarray) -> float:
    """Return how alike one assay's correlations are in a cohort and in the model, 1 at best.

    No calibration can change them, so they tell another tissue from another platform. The measure
    is the RV coefficient, less the cohort's sampling noise and plus a standard error, averaged
    over the best markers and the most variable features.
    """
    between = model.shares @ (model.centroids - model.centre) ** 2 * model.scale**2
    count, chance = np.clip(len(between) // 3, MIN_FEATURES, MARKERS), 1 / (len(values) - 1)
    agreements = []
    for features in np.argsort([-between, -model.scale], kind="stable")[:, :count]:
        part, pairs = model.marginal(features), np.triu_indices(len(features), 1)
        loadings = part.total_loadings(shares)
        loadings /= np.sqrt(np.vecdot(loadings, loadings) + part.noise)[:, None]
        z = directions(np.nan_to_num(standardise(values[:, features])).T)
        expected, found = (loadings @ loadings.T)[pairs], (z @ z.T)[pairs]
        squares = max(expected @ expected, 1e-9)
        # Correlations far weaker than the model's count as absent, however alike their pattern.
        strength = max(found @ found - chance * len(found), squares / 10)
        agreements.append(
            (expected @ found / np.sqrt(squares) + np.sqrt(chance)) / np.sqrt(strength)
        )
    return min(float(np.mean(agreements)), 1)


def least_coexpression(model: ClassStatistics, correlation: float, doubt: float) -> float:
    """Return the `coexpression` that shows the same tissue, given a cohort's `Levels.correlation`.

    Without agreeing levels as a second witness, more is asked the better the model is known,
    unless the cohort is lopsided and so lacks what tells the classes apart.
    """
    patients = model.counts.sum(axis=0).max()
    lenient = correlation >= 0.6 or doubt > 0.5
    return 0.6 if lenient else float(np.interp(patients, [50, 200], [0.6, 0.75]))
