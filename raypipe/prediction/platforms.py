"""Whether samples come from the training cohort's platform and tissue, and how to bridge the gap.

A sample that the model explains as it is needs nothing more. One whose levels follow the training
cohort's but for an error in every feature comes from another platform, and that error is added to
the model's noise. A cohort from another platform is calibrated: each feature's shift is estimated
together with the shares of the classes, since either can pose as the other.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import chdtri, log_ndtr, softmax

from raypipe.prediction.discriminant import (
    MARKERS,
    WATCHED,
    ClassStatistics,
    Discriminant,
    HeldOut,
    alike_rows,
)
from raypipe.stats.ranks import ranks
from raypipe.stats.scaling import directions, moments, row_blocks, standardise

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

_MOST_FOR_MOMENTS = 2000
_MAX_EXCESS = 1.6
_MEDIAN_SQUARE = chdtri(1, 0.5)

MIN_AGREEMENT = 0.6
_HALF_AS_STRONG = 0.25
"""A signal of half the amplitude causes a quarter of the covariance."""

_MIXES, _MOST_SAMPLES = 256, 200
_EFFECTIVE_SAMPLES = 30
"""Real classes are not normal, so the shape of no cohort counts for more than this many samples."""

_LOPSIDED_PRIOR = 0.25
_NO_DOUBT, _FULL_DOUBT = 0.3, 0.9
"""As the probability of a lopsided cohort, times k, rises between these, calls are withheld."""

_USUAL_ATTENUATION = 0.85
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
        least = np.clip(chdtri(rank, 0.001) / rank, reached / 3, 0.75 * reached)
        sampling = 1 + 3 * np.sqrt(2 / counts - 2 / self.n_features)
        return self.error * sampling, np.where(least < 1, 0, least)


def likeness(model: ClassStatistics, values: np.ndarray) -> Likeness:
    """Judge each standardised sample on its own, by the most variable features that it has."""
    order = np.argsort(-model.scale, kind="stable")
    loadings, found = model.total_loadings(model.shares), np.full((3, len(values)), np.nan)
    for rows in alike_rows(np.isnan(values)):
        features = order[~np.isnan(values[rows[0], order])][:WATCHED]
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
    spread = deviations * np.median(np.abs(logs - np.median(logs))) / np.sqrt(_MEDIAN_SQUARE)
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
    axes = model.total_loadings(model.shares)[watched] / sd[:, None]
    inverse = np.linalg.solve(np.eye(axes.shape[1]) + axes.T @ axes, axes.T)

    def unexplained(block: np.ndarray) -> np.ndarray:
        white = block[:, watched] / sd
        return white - np.nan_to_num(white) @ axes @ inverse

    residuals = unexplained(evenly(values, _MOST_FOR_MOMENTS))
    counts, _, variance = moments(residuals)
    if (known := counts >= MIN_COHORT / 2).sum() < MIN_FEATURES:
        return np.zeros(len(values), bool)
    offset = np.zeros(len(watched))
    offset[known] = np.nanmedian(residuals[:, known], axis=0)
    sampling = np.pi / 2 * np.median(variance[known] / counts[known])
    if np.median(offset[known] ** 2) / _MEDIAN_SQUARE - sampling < _MAX_OFFSET:
        return np.zeros(len(values), bool)
    blocks = map(unexplained, row_blocks(values))
    return np.hstack([np.nan_to_num(r) @ offset > ~np.isnan(r) @ offset**2 / 4 for r in blocks])


def evenly(values: np.ndarray, most: int) -> np.ndarray:
    """Return a view of all rows, or of an even spread of them if there are more than `most`."""
    return values[:: max(-(-len(values) // most), 1)]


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
    bias, excess, correlation = np.full((3, len(values)), np.nan)
    order, standard = np.argsort(model.scale, kind="stable"), np.full_like(values, np.nan)
    for rows in alike_rows(np.isnan(values)):
        features = order[~np.isnan(values[rows[0], order])]
        if len(features) < MIN_FEATURES:
            continue
        mean, scale = model.mean[features].astype(float), model.scale[features]
        errors, level = values[np.ix_(rows, features)] - mean, mean - mean.mean()
        errors -= errors.mean(axis=1, keepdims=True)
        errors -= np.outer(errors @ level / max(level @ level, 1e-9), level)
        standard[np.ix_(rows, features)] = errors / scale
        squares, variance = np.square(errors), scale**2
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
    return Levels(standard, bias, excess > limit, correlation)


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
    some = evenly(values, _MOST_SAMPLES)[:, discriminant.features]
    z = np.nan_to_num(
        (some - mean[discriminant.features]) / np.sqrt(variance[discriminant.features])
    )
    weight = 1 / (1 / len(values) + 1 / _EFFECTIVE_SAMPLES)
    fidelity = _fidelity(model, evenly(values, _MOST_FOR_MOMENTS))
    held_out = held_out._replace(variance=fidelity * held_out.variance)
    evidence = weight * _shape_evidence(markers, discriminant.axes, z.clip(-4, 4), mixes, held_out)
    for assay in np.unique(model.assay[~centred]):
        own = np.flatnonzero(model.assay == assay)
        evidence += _mean_evidence(model.marginal(own), mean[own], variance[own], mixes)[:, None]
    evidence -= ((_ATTENUATIONS[:, None, None] - _USUAL_ATTENUATION) / 0.2) ** 2 / 2
    evidence -= (np.log(_SPREADS[:, None]) / 0.35) ** 2 / 2
    # A cohort of nearly one class has one peak, however weak the model's classes are.
    along = standardise(z.clip(-4, 4) @ discriminant.axes @ discriminant.centroids.T)
    flatness = (2.8 - (along**4).mean(axis=0)).clip(0) * along.any(axis=0)
    evidence[..., _MIXES:] -= flatness[dominant] ** 2 / (2 * (0.1 + 4 / len(z)))
    # Where one class is the majority, the cohort's longer tail points away from it.
    away = np.log(2) + log_ndtr(-(along**3).mean(axis=0) / np.sqrt(0.1 + 6 / len(z)))
    evidence += np.where(mixes.max(axis=1) > 0.5, away[mixes.argmax(axis=1)], 0)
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
    products, lengths = centroids @ scores.mT, np.vecdot(centroids, centroids)
    squares = np.vecdot(scores, scores).mean(axis=1)
    volume = np.log(np.diagonal(whiten, axis1=1, axis2=2)).sum(axis=1)
    found, signal = (
        np.empty((len(_ATTENUATIONS), len(_SPREADS), len(mixes))),
        _ATTENUATIONS[:, None],
    )
    for j, spread in enumerate(_SPREADS):
        # The samples' terms are the same at every attenuation, so they are exponentiated once.
        terms = (products - _USUAL_ATTENUATION * lengths[:, :, None] / 2) / spread
        largest = terms.max(axis=1, keepdims=True)
        offsets = (_USUAL_ATTENUATION - signal) * lengths[:, None] / (2 * spread)
        densities = (
            (mixes[:, None] + 1e-9) * np.exp(offsets.clip(-300, 300)) @ np.exp(terms - largest)
        )
        mixture, noise = (np.log(densities).mean(axis=2) + largest.mean(axis=2)).T, signal * spread
        found[:, j] = mixture - squares / (2 * noise) + volume - axes.shape[1] / 2 * np.log(noise)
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


class Coexpression(NamedTuple):
    """How one assay's correlations in a cohort compare with the model's. Each is 1 if equal.

    No calibration can change them, so they tell another tissue from another platform.

    Attributes
    ----------
    agreement
        The RV coefficient, less the cohort's sampling noise and plus a standard error, averaged
        over the best markers and the most variable features.
    contrast, programmes
        The slopes of the markers' correlations on those that the classes' differences cause, and on
        those that the factors cause within a class. Factors such as proliferation and stroma show
        in every tumour, and the differences only where the classes do.
    error
        The standard error of `contrast`.
    """

    agreement: float
    contrast: float
    programmes: float
    error: float

    def same_tissue(self, correlation: float, doubt: float) -> bool:
        """Judge a cohort, given its `Levels.correlation` and `Calibration.doubt`."""
        lopsided = doubt > 0.5  # Such a cohort lacks the contrast in any tissue.
        if self.agreement >= MIN_AGREEMENT:
            shows = self.contrast >= _HALF_AS_STRONG * self.programmes
            return shows or lopsided or correlation >= MIN_CORRELATION
        # Where not even the programmes carry over, the agreement is low for any tissue.
        return not lopsided and self.programmes < _HALF_AS_STRONG <= self.contrast - 3 * self.error


def coexpression(model: ClassStatistics, values: np.ndarray, shares: np.ndarray) -> Coexpression:
    """Compare a cohort with what the model expects of one with these shares of the classes."""
    between = model.shares @ (model.centroids - model.centre) ** 2 * model.scale**2
    count, chance = np.clip(len(between) // 3, MIN_FEATURES, MARKERS), 1 / (len(values) - 1)
    agreements = []
    for features in np.argsort([-model.scale, -between], kind="stable")[:, :count]:
        part, pairs = model.marginal(features), np.triu_indices(len(features), 1)
        loadings = part.total_loadings(shares)
        loadings /= np.sqrt(np.vecdot(loadings, loadings) + part.noise)[:, None]
        z = directions(np.nan_to_num(standardise(values[:, features])).T)
        causes = np.array([(one @ one.T)[pairs] for one in np.hsplit(loadings, [len(shares)])])
        expected, found = causes.sum(axis=0), (z @ z.T)[pairs]
        squares = max(expected @ expected, 1e-9)
        # Correlations far weaker than the model's count as absent, however alike their pattern.
        strength = max(found @ found - chance * len(found), squares / 10)
        agreements.append(
            (expected @ found / np.sqrt(squares) + np.sqrt(chance)) / np.sqrt(strength)
        )
    # The markers came last.
    inverse = np.linalg.inv(causes @ causes.T + 1e-9 * np.eye(2))
    slopes = inverse @ causes @ found
    error = np.sqrt(inverse[0, 0] * np.square(found - slopes @ causes).sum() / max(len(found), 1))
    return Coexpression(min(float(np.mean(agreements)), 1), slopes[0], slopes[1], error)
