"""The classify stage: fit what a classifier needs beside the embedding and the assigner.

A fitted patient helped to shape the embedding and the centroids, and so looks clearer than the next
patient will. Refitting the networks for each fold would multiply a run's cost. Instead each
patient's place in the clustered space is predicted from their features by a ridge regression on the
other patients, and is compared with the other patients' centroids.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from raypipe.clustering.partition import Clustering, directions
from raypipe.config import Settings
from raypipe.data.cohort import Assay, Cohort, GivenClusters
from raypipe.embedding.interface import Embedding
from raypipe.embedding.pathme.encoder import widest
from raypipe.embedding.stage import embedding, members
from raypipe.execution.steps import Stage
from raypipe.execution.work import Work
from raypipe.prediction import classifier as typicality
from raypipe.prediction.classifier import MIN_COVERAGE, MIN_MARGIN, Classifier, Limits, LockedAssay
from raypipe.prediction.query import MIN_GROUP, FrozenAssay
from raypipe.prediction.stage import group_means, in_group_proportions
from raypipe.stats.seeds import generator
from raypipe.storage.output import Version
from raypipe.storage.records import Parts, Stored, nest

_PENALTIES = np.logspace(-2, 2, 9)
_SHARPEST = 1e7


def held_out_coordinates(assays: Iterable[np.ndarray], coordinates: np.ndarray) -> np.ndarray:
    """Return each patient's coordinates as the other patients' predict them.

    Parameters
    ----------
    assays
        Standardised, with 0 in the gaps. Each counts by how well its inner products follow those
        of the coordinates.
    """
    centred = coordinates - coordinates.mean(axis=0)
    wanted, kernel = centred @ centred.T, np.zeros((len(coordinates),) * 2)
    apart = ~np.eye(len(coordinates), dtype=bool)
    for values in assays:
        products = (values @ values.T).astype(float)
        pairs = products[apart]
        kernel += products * max(pairs @ wanted[apart], 1e-12) / max(pairs @ pairs, 1e-12)
    # Without a constant term, centred patients would each be given away by the sum of the others.
    typical = max(kernel.diagonal().mean(), 1e-30)
    variances, vectors = np.linalg.eigh(kernel / typical + 1e3)

    def predicted(penalty: float) -> np.ndarray:
        inverse = 1 / (variances + penalty)
        weights = vectors @ (inverse[:, None] * (vectors.T @ centred))
        return coordinates - weights / (vectors**2 @ inverse)[:, None]

    return min(map(predicted, _PENALTIES), key=lambda p: np.square(p - coordinates).sum())


def held_out_cosines(points: np.ndarray, fitted: np.ndarray, members: np.ndarray) -> np.ndarray:
    """Return the cosine of each point with the centroids of all `fitted` rows but its own.

    `members` marks each row's cluster, shape ``(n_samples, n_clusters)``.
    """
    points, fitted = directions(points), directions(fitted)
    sums = members.T @ fitted
    cosines = points @ directions(sums).T
    cosines[members] = np.vecdot(points, directions(members @ sums - fitted))
    return cosines


def fit_sharpness(cosines: np.ndarray, shares: np.ndarray) -> float:
    """Return the factor on the cosines whose softmax best predicts each patient's `shares`.

    As in Platt's scaling, the targets allow for one error in so many patients, which keeps the
    factor finite when none is wrong.
    """
    targets = (len(shares) * shares + 1 / shares.shape[1]) / (len(shares) + 1)

    def loss(log_factor: float) -> float:
        return -(targets * log_softmax(np.exp(log_factor) * cosines, axis=1)).sum()

    return float(np.exp(minimize_scalar(loss, bounds=(-3, np.log(_SHARPEST))).x))


MAX_PATIENTS, MAX_WATCHED = 800, 2000
"""Limits and probabilities are set on a random part of a larger cohort, at a fixed cost."""


class Inputs(NamedTuple):
    """The artifacts of a fit."""

    cohort: Cohort
    embedding: Embedding
    clustering: Clustering
    partition: GivenClusters | None = None


def run(inputs: Inputs, settings: Settings, work: Work) -> Limits:
    """Return the frozen assays, the limits for abstaining and the probabilities' calibration."""
    cohort, model = inputs.cohort, inputs.embedding.model
    assigner, profiles = inputs.clustering.assigner, inputs.embedding.profiles
    clusters = inputs.clustering.labels
    belongs = clusters[:, None] == assigner.numbers
    assays = {
        name: _lock(cohort.assays[name], read, belongs, generator(settings.seed, "lock", name))
        for name, read in _features_read(settings.methods, model).items()
    }

    # Patients who were set apart, with a confidence of 0, say nothing of the next one.
    staying, rng = _staying(inputs), generator(settings.seed, "lock")
    rows = np.sort(rng.permutation(np.flatnonzero(staying))[:MAX_PATIENTS])
    fitted, own = assigner.coordinates(profiles[rows]), belongs[rows]
    others = np.where(own, -np.inf, assigner.similarities(profiles[rows]))
    rival = np.eye(own.shape[1])[others.argmax(axis=1)]
    shares = rival + staying[rows, None] * (own - rival)

    sharpness: list[float] = []
    agreement: list[float | None] = []
    for values in _as_they_may_come({n: cohort.assays[n].values[rows] for n in assays}, rng):
        has = np.logical_or.reduce([~np.isnan(part).all(axis=1) for part in values.values()])
        if has.sum() < MIN_GROUP:
            sharpness.append(0.0)
            agreement.append(None)
            continue
        values = {name: part[has] for name, part in values.items()}
        standard = (_standardised(assays[name], part) for name, part in values.items())
        placed = assigner.coordinates(embedding(settings.methods).transform(model, values).profiles)
        # The regression has not seen the patient, and the networks show their own faults.
        views = held_out_coordinates(standard, fitted[has]), placed
        cosines = [held_out_cosines(view, fitted[has], own[has]) for view in views]
        sharpness.append(min(fit_sharpness(found, shares[has]) for found in cosines))
        agreement.append(float((cosines[0].argmax(axis=1) == own[has].argmax(axis=1)).mean()))

    parts: Parts = {"methods": settings.methods, "assays": list(assays)}
    for position, assay in enumerate(assays.values()):
        parts |= nest(f"assay{position}", assay.to_parts())
    summary = {
        "n_samples": len(clusters),
        "held_out_agreement": agreement[0],
        "min_coverage": MIN_COVERAGE,
        "min_margin": MIN_MARGIN,
    }
    parts |= {
        "sizes": belongs.sum(axis=0),
        "in_group": in_group_proportions(profiles - assigner.centre, clusters, assigner.numbers),
        "sharpness/whole": sharpness[0],
        "sharpness/thinned": min(sharpness[:2]),
        "sharpness/alone": np.minimum(sharpness[2:] or sharpness[:1], sharpness[0]),
        "summary": {"classifier": summary},
    }
    return Limits(parts)


STAGE = Stage("classify", "classifier", run, Inputs, settings={"seed", "method", "protocol"})


def classifier_of(
    version: Version, settings: Settings, summary: Stored, survival: pd.DataFrame | None
) -> Classifier:
    """Return a run's classifier. A run that stored none holds all that one is made from."""
    fitted = version.artifact("embedding").load(Embedding)
    clustering = version.artifact("clustering").load(Clustering)
    if "classifier" in version.record["artifacts"]:
        limits = version.artifact("classifier").load(Limits)
    else:
        cohort = version.artifact("cohort").load(Cohort)
        limits = run(Inputs(cohort, fitted, clustering), settings, Work())
    about = {key: summary.get(key) for key in ("verdict", "verdict_text", "method")}
    about |= {"names": summary.get("names", {}), "risks": _risks(survival)}
    return Classifier.of(limits, fitted, clustering, about)


def _risks(table: pd.DataFrame | None) -> dict[str, dict[str, float]]:
    """Return, by endpoint, each subtype's events over those expected of it, drawn towards 1."""
    if table is None:
        return {}
    ratios = np.round((table["events"] + 0.5) / (table["expected_events"] + 0.5), 3)
    ratios = ratios.set_axis(table["cluster"].astype(str))
    return {
        str(name): part.to_dict() for name, part in ratios.groupby(table["endpoint"].to_numpy())
    }


def _staying(inputs: Inputs) -> np.ndarray:
    """Return how often each patient stays in their cluster when the cohort is resampled."""
    confidence = inputs.clustering.clusters["confidence"].to_numpy(float)
    measured = inputs.clustering.resampled is not None and inputs.partition is None
    return confidence if measured else np.ones_like(confidence)


def _features_read(methods: list[str], model: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Return the columns of each assay that any of the methods reads."""
    found: dict[str, list[np.ndarray]] = {}
    for member in members(methods, model):
        for name, columns in member.module.columns(member.model).items():
            found.setdefault(name, []).append(columns)
    return {name: np.unique(np.concatenate(found[name])) for name in sorted(found)}


def _lock(
    assay: Assay, read: np.ndarray, belongs: np.ndarray, rng: np.random.Generator
) -> LockedAssay:
    frozen, measured = FrozenAssay.of(assay), np.flatnonzero(assay.measured)
    watched = widest(read[frozen.sd[read] > 0], frozen.sd, MAX_WATCHED)
    values = assay.values[:, watched]
    enough = len(watched) >= typicality.MIN_FEATURES and len(measured) >= typicality.MIN_SAMPLES
    if assay.recipe.scale == "binary" or not enough:
        return LockedAssay(frozen, read, watched[:0], None, np.empty((belongs.shape[1], 0)))
    judge = typicality.fit_typicality(values[rng.permutation(measured)[:MAX_PATIENTS]], rng)
    centroids = group_means(judge.standardise(values), belongs)
    return LockedAssay(frozen, read, watched, judge, centroids)


def _standardised(assay: LockedAssay, values: np.ndarray) -> np.ndarray:
    mean, sd = assay.frozen.mean[assay.read], assay.frozen.sd[assay.read]
    return np.nan_to_num((values[:, assay.read] - mean) / np.where(sd > 0, sd, np.inf))


def _as_they_may_come(
    values: dict[str, np.ndarray], rng: np.random.Generator
) -> Iterator[dict[str, np.ndarray]]:
    """Yield the patients whole, with the fewest features tolerated, and with each assay alone."""
    yield values
    yield {
        name: np.where(rng.random(part.shape[1]) < MIN_COVERAGE, part, np.nan)
        for name, part in values.items()
    }
    if len(values) > 1:
        yield from ({name: part} for name, part in values.items())
