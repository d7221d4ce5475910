"""A run's classifier: plain arrays that take a new sample to a subtype, and its exported file.

Another tissue or misnamed features leave a large *error*. Values that were centred feature by
feature have lost that mark, and then show by lacking *structure*: the components explain no more of
them than any directions would. Both limits come from patients held out of the components' fit.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
from scipy.stats import chi2, median_abs_deviation

from raypipe.clustering.partition import Assigner, Clustering
from raypipe.embedding.interface import Embedded, Embedding
from raypipe.embedding.stage import METHODS, embedding
from raypipe.errors import InputError
from raypipe.prediction.query import FrozenAssay
from raypipe.stats.pca import noise_edge, principal_components
from raypipe.stats.scaling import LIMIT
from raypipe.storage.artifacts import fingerprint
from raypipe.storage.encoding import decode_values, encode_values
from raypipe.storage.records import Parts, Record, Stored, nest, unnest

MIN_FEATURES = 20
MIN_SAMPLES = 6
_FOLDS = 5
_MAX_COMPONENTS = 20
_SAMPLES_PER_COMPONENT = 5
_ERROR_ALLOWANCE = 1.5
"""However alike the cohort's patients are, another laboratory may add this much to the error."""

_ERROR_DEVIATIONS = 3.5


class Judgement(NamedTuple):
    """Each sample's statistics and limits, NaN where it has too few features to be judged."""

    error: np.ndarray
    error_limit: np.ndarray
    structure: np.ndarray
    structure_limit: np.ndarray

    @property
    def unlike(self) -> np.ndarray:
        """Whether either limit is broken."""
        return (self.error > self.error_limit) | (self.structure < self.structure_limit)


class Typicality(NamedTuple):
    """A cohort's components, and what they did for held-out patients.

    Attributes
    ----------
    residuals
        Each feature's mean squared error, which makes a typical sample's error 1.
    least_structure
        What nearly every held-out patient reached. Chance gives 1.
    """

    centre: np.ndarray
    scale: np.ndarray
    axes: np.ndarray
    residuals: np.ndarray
    error_limit: float = np.inf
    least_structure: float = 0.0

    def standardise(self, values: np.ndarray) -> np.ndarray:
        """Return the values in the cohort's units. Gaps stay NaN."""
        return ((values - self.centre) / self.scale).clip(-LIMIT, LIMIT)

    def judge(self, values: np.ndarray) -> Judgement:
        """Judge each row on its own, over the features that it has."""
        squares, structure = self.reconstruct(values)
        seen, rank = ~np.isnan(values), self.axes.shape[1]
        counts = seen.sum(axis=1).clip(1)
        error = squares.sum(axis=1, dtype=float) / (seen @ self.residuals).clip(1e-12)
        sampling = 1 + 3 * np.sqrt(2 / counts - 2 / values.shape[1])
        reached = self.least_structure * counts / values.shape[1]
        least = np.clip(chi2.isf(0.001, rank) / rank, reached / 3, 0.75 * reached)
        least[least < 1] = 0  # A limit below chance would refuse patients and catch nothing.
        found = error, self.error_limit * sampling, structure, least
        return Judgement(*np.where(counts >= max(MIN_FEATURES, 2 * rank), found, np.nan))

    def reconstruct(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each value's squared error, 0 in gaps, and each sample's F ratio."""
        seen, rank = ~np.isnan(values), self.axes.shape[1]
        standard = np.where(seen, self.standardise(values), 0)
        products = scores = standard @ self.axes
        if (rows := np.flatnonzero(~seen.all(axis=1))).size:
            pairs = (self.axes[:, :, None] * self.axes[:, None]).reshape(len(self.axes), -1)
            gram = (seen[rows] @ pairs).reshape(-1, rank, rank) + 1e-4 * np.eye(rank)
            scores = products.copy()
            scores[rows] = np.linalg.solve(gram, products[rows, :, None])[..., 0]
        squares = np.square(standard - scores @ self.axes.T) * seen
        noise = squares.sum(axis=1, dtype=float) / (seen.sum(axis=1) - rank).clip(1)
        return squares, np.vecdot(products, scores) / rank / noise.clip(1e-12)


def fit_typicality(values: np.ndarray, rng: np.random.Generator) -> Typicality:
    """Learn from `MIN_SAMPLES` or more samples with `MIN_FEATURES` or more features that vary."""
    model = _components(values)
    squares, structure = np.zeros_like(values), np.zeros(len(values))
    for fold in np.array_split(rng.permutation(len(values)), _FOLDS):
        others = _components(np.delete(values, fold, axis=0), model.axes.shape[1])
        squares[fold], structure[fold] = others.reconstruct(values[fold])
    seen = ~np.isnan(values)
    model = model._replace(residuals=squares.sum(axis=0) / seen.sum(axis=0).clip(1))
    errors = np.log((squares.sum(axis=1) / (seen @ model.residuals).clip(1e-12)).clip(1e-6))
    spread = _ERROR_DEVIATIONS * median_abs_deviation(errors, scale="normal")
    usual = np.median(errors) + max(spread, np.log(_ERROR_ALLOWANCE))
    return model._replace(
        error_limit=float(np.exp(max(usual, np.quantile(errors, 0.97)))),
        least_structure=float(np.quantile(structure, 0.02)),
    )


def _components(values: np.ndarray, rank: int | None = None) -> Typicality:
    seen = ~np.isnan(values)
    counts = seen.sum(axis=0).clip(1)
    centre = (values.sum(axis=0, where=seen) / counts).astype(np.float32)
    variance = np.square(values - centre).sum(axis=0, where=seen) / counts
    # A feature that hardly varies here may do so a little elsewhere.
    scale = np.sqrt(variance + 0.1 * np.median(variance) + 1e-12).astype(np.float32)
    model = Typicality(centre, scale, np.eye(len(centre), 1, dtype=np.float32), scale)
    standard = np.where(seen, model.standardise(values), 0)
    # No sample counts for more than a typical one, so that no component is one patient's values.
    lengths = np.linalg.norm(standard, axis=1, keepdims=True)
    standard /= np.maximum(lengths / max(np.median(lengths), 1e-12), 1)
    if not standard.any():
        return model
    most = min(_MAX_COMPONENTS, len(values) // _SAMPLES_PER_COMPONENT, len(centre) // 4)
    axes, variances = principal_components(standard, rank or max(most, 1))
    return model._replace(axes=axes[:, : rank or max(1, (variances > noise_edge(standard)).sum())])


MIN_COVERAGE = 1 / 3
MIN_MARGIN = 0.3
"""In probability, between the closest subtype and the next."""

_ONLY_FOR_TRAINING = ("decoder.", "log_variance.")


class LockedAssay(NamedTuple):
    """What the classifier knows of one assay.

    Attributes
    ----------
    read, watched
        The features that the embedding reads, and those of them by which `typicality` judges.
    typicality
        None for mutations and for an assay too small to judge by.
    centroids
        Each subtype's mean of the watched features, standardised. NaN for a tiny subtype.
    """

    frozen: FrozenAssay
    read: np.ndarray
    watched: np.ndarray
    typicality: Typicality | None
    centroids: np.ndarray

    def to_parts(self) -> Parts:
        """Return named arrays and JSON values."""
        return {
            **{name: getattr(self, name) for name in ("read", "watched", "centroids")},
            **nest("frozen", self.frozen.to_parts()),
            **nest("typicality", self.typicality._asdict() if self.typicality else {}),
        }

    @classmethod
    def from_parts(cls, parts: Mapping[str, Any]) -> Self:
        """Invert `to_parts`."""
        frozen, found = FrozenAssay.from_parts(unnest("frozen", parts)), unnest("typicality", parts)
        typicality = Typicality(**found) if found else None
        return cls(frozen, parts["read"], parts["watched"], typicality, parts["centroids"])


@dataclass(frozen=True)
class Limits(Record):
    """The artifact of the classify stage: the frozen assays, and when to abstain."""

    parts: Parts

    def to_parts(self) -> Parts:
        """Return named arrays and JSON values."""
        return self.parts

    @classmethod
    def from_parts(cls, parts: Stored) -> Self:
        """Invert `to_parts`."""
        return cls({name: part for name, part in parts.items() if name != "settings"})


@dataclass(frozen=True)
class Classifier:
    """The lock stage's parts, with the encoder and the assigner. No part describes one patient."""

    parts: Stored

    @classmethod
    def of(cls, limits: Limits, embedded: Embedding, clustering: Clustering, about: Parts) -> Self:
        """Join a run's artifacts. `about` holds the run's names, verdict and risks, if known."""
        locked: Stored = limits.parts
        encoder = {
            name: value
            for name, value in embedded.model.items()
            if not any(word in name for word in _ONLY_FOR_TRAINING)
        }
        return cls(
            {
                **locked,
                **nest("model", encoder),
                **nest("assigner", clustering.assigner._asdict()),
                "widths": embedded.widths or {locked["methods"][0]: embedded.profiles.shape[1]},
                "about": about,
            }
        )

    @cached_property
    def name(self) -> str:
        """A hash of all that the classifier holds."""
        return fingerprint(self.parts)

    @cached_property
    def assays(self) -> dict[str, LockedAssay]:
        """The assays that the embedding reads."""
        return {
            name: LockedAssay.from_parts(unnest(f"assay{position}", self.parts))
            for position, name in enumerate(self.parts["assays"])
        }

    @property
    def frozen(self) -> dict[str, FrozenAssay]:
        """How each assay is read."""
        return {name: assay.frozen for name, assay in self.assays.items()}

    @property
    def assigner(self) -> Assigner:
        """The rule from profiles to subtypes."""
        return Assigner(**unnest("assigner", self.parts))

    def embed(self, values: Mapping[str, np.ndarray]) -> Embedded:
        """Score samples that are on the fitted scale."""
        return embedding(self.parts["methods"]).transform(unnest("model", self.parts), values)


FORMAT = 1
_MARK = "raypipe_classifier"


def to_bytes(classifier: Classifier) -> bytes:
    """Return the file's content, unless it would hold one patient's profile."""
    if len(alone := classifier.assigner.numbers[classifier.parts["sizes"] == 1]):
        raise InputError(
            f"Subtype {alone[0]} has one patient, so its centroid would give away that patient's "
            "profile. Run with a smaller k or without that patient, or predict from the run itself."
        )
    return encode_values({_MARK: {"format": FORMAT, "id": classifier.name}, **classifier.parts})


def from_bytes(content: bytes, source: str) -> Classifier:
    """Invert `to_bytes`, or raise `InputError`."""
    try:
        parts = decode_values(content)
        mark = parts.pop(_MARK)
        if mark["format"] > FORMAT:
            raise InputError(
                f"{source} is a classifier of format {mark['format']}, and this raypipe reads "
                f"formats up to {FORMAT}. Upgrade raypipe to open it."
            )
        classifier = Classifier(parts)
        if classifier.name == mark["id"] and set(parts["methods"]) <= METHODS.keys():
            return classifier
    except (pa.ArrowException, OSError, KeyError, TypeError, ValueError):
        pass
    raise InputError(
        f"{source} is not a classifier, or is damaged. Give the file that `raypipe export` wrote, "
        "or the folder that was passed to `raypipe run` as --out."
    )
