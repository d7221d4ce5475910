"""Principal components of the balanced assays, and the input matrix that maui shares with them."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import pandas as pd

from raypipe.config import Settings
from raypipe.data.cohort import Cohort, Outcomes
from raypipe.embedding.fusion import Fusion, Signal, fit_fusion
from raypipe.embedding.interface import (
    UNGUIDED,
    Embedded,
    Fit,
    Guidance,
    Reader,
    in_blocks,
)
from raypipe.errors import InputError
from raypipe.execution.work import Work
from raypipe.notes import Note, note
from raypipe.stats.pca import principal_components
from raypipe.stats.scaling import Scaler, fit_scaler
from raypipe.stats.seeds import generator
from raypipe.storage.records import Parts, Record, Stored, nest, unnest

GIVES = "principal components"
NEEDS_PATHWAYS, PAPER_CLUSTERER = False, "kmeans"

MAX_FEATURES = 2000
MAX_MUTATED_GENES = 200
MAX_SAMPLES = 10_000
_MIN_DIMENSIONS = 10


def default_limits(cohort: Cohort) -> dict[str, int]:
    """Return how many features of each assay to keep."""
    return {
        name: MAX_MUTATED_GENES if assay.traits.binary else MAX_FEATURES
        for name, assay in cohort.assays.items()
    }


def thinned(cohort: Cohort, seed: int) -> Cohort:
    """Return the cohort, or `MAX_SAMPLES` of it at random, which suffice to learn its factors."""
    if len(cohort.samples) <= MAX_SAMPLES:
        return cohort
    rows = generator(seed, "embed", "thinned").permutation(len(cohort.samples))[:MAX_SAMPLES]
    return cohort.subset(np.sort(rows))


def _learn_assay(
    values: Mapping[str, np.ndarray], item: tuple[str, np.ndarray, int]
) -> tuple[Scaler, Signal] | None:
    name, discovery, limit = item
    scaler = fit_scaler(values[name], discovery, limit)
    return (scaler, Signal.of(scaler.standardise(values[name]))) if len(scaler.columns) else None


@dataclass(frozen=True)
class Preprocessing(Record):
    """What turns assays into one matrix: each one's chosen features and scale, and the fusion."""

    scalers: dict[str, Scaler]
    fusion: Fusion

    @classmethod
    def fit(cls, cohort: Cohort, limits: Mapping[str, int], work: Work | None = None) -> Self:
        """Learn from the discovery features of every assay that varies."""
        items = [(name, assay.discovery, limits[name]) for name, assay in cohort.assays.items()]
        steps = [partial(_learn_assay, item=item) for item in items]
        learnt = (work or Work()).calls("choosing features", steps, cohort.values)
        varying = {name: one for name, one in zip(cohort.assays, learnt, strict=True) if one}
        if not varying:
            raise InputError(
                f"No feature of {', '.join(cohort.assays)} varies between three or more samples, "
                "so there is nothing to embed. Check the matrices and any list of features."
            )
        scalers, signals = zip(*varying.values(), strict=True)
        return cls(dict(zip(varying, scalers, strict=True)), fit_fusion(signals))

    @property
    def columns(self) -> dict[str, np.ndarray]:
        """The chosen features of each assay."""
        return {name: scaler.columns for name, scaler in self.scalers.items()}

    def standardise(self, values: Mapping[str, np.ndarray]) -> np.ndarray:
        """Return the assays side by side, with NaN for gaps and for an assay that is absent."""
        n_samples = len(next(iter(values.values())))
        return np.hstack(
            [
                scaler.standardise(values[name])
                if name in values
                else np.full((n_samples, len(scaler.columns)), np.nan, dtype=np.float32)
                for name, scaler in self.scalers.items()
            ]
        )

    def fuse(self, values: Mapping[str, np.ndarray]) -> np.ndarray:
        """Return the complete, weighted matrix."""
        return self.fusion.fuse(self.standardise(values))

    @property
    def n_dimensions(self) -> int:
        """How many components the cohort supports."""
        return max(_MIN_DIMENSIONS, int(self.fusion.n_components.sum()))

    def table(self) -> pd.DataFrame:
        """Return what each assay contributes."""
        variance = np.add.reduceat(
            self.fusion.covariance.diagonal(),
            self.fusion.n_components.cumsum() - self.fusion.n_components,
        )
        signal = variance * self.fusion.weights**2
        return pd.DataFrame(
            {
                "assay": list(self.scalers),
                "n_features": self.fusion.widths,
                "n_components": self.fusion.n_components,
                "weight": self.fusion.weights,
                "share_of_signal": signal / signal.sum(),
            }
        )

    def warnings(self, cohort: Cohort) -> list[Note]:
        """Name the assays that were left out, unless ingestion has done so."""
        offered = (name for name, assay in cohort.assays.items() if assay.discovery.any())
        unused = [name for name in offered if name not in self.scalers]
        return [note("assay_does_not_vary", assay=name) for name in unused]

    def to_parts(self) -> Parts:
        """Return the parts, under the names that they have in every storage format."""
        parts = {"assays": list(self.scalers), **nest("fusion", self.fusion._asdict())}
        for position, scaler in enumerate(self.scalers.values()):
            parts |= nest(f"scaler{position}", scaler._asdict())
        return parts

    @classmethod
    def from_parts(cls, parts: Stored) -> Self:
        """Invert `to_parts`."""
        scalers = {
            name: Scaler(**unnest(f"scaler{position}", parts))
            for position, name in enumerate(parts["assays"])
        }
        return cls(scalers, Fusion(**unnest("fusion", parts)))


@dataclass(frozen=True)
class LinearModel(Record):
    """Scores that are the preprocessed matrix, less its `centre`, times `components`."""

    preprocessing: Preprocessing
    centre: np.ndarray
    components: np.ndarray

    def scores(self, values: Mapping[str, np.ndarray]) -> np.ndarray:
        """Return the samples' scores, shape ``(n_samples, n_axes)``."""
        return (self.preprocessing.fuse(values) - self.centre) @ self.components.astype(float)

    def to_parts(self) -> Parts:
        """Return the parts, under the names that they have in every storage format."""
        return self.preprocessing.to_parts() | {"centre": self.centre, "axes": self.components}

    @classmethod
    def from_parts(cls, parts: Stored) -> Self:
        """Invert `to_parts`."""
        return cls(Preprocessing.from_parts(parts), parts["centre"], parts["axes"])


def check(cohort: Cohort, outcomes: Outcomes | None, settings: Settings) -> None:
    """Raise `InputError` if the settings ask for a supervised loss."""
    if settings.supervise is not None:
        raise InputError(
            f"supervise: {settings.supervise} adds a term to a network's loss, and pca has none. "
            "Use method: pathme, maui or both, or leave out `supervise`."
        )


def fit(cohort: Cohort, settings: Settings, work: Work, guidance: Guidance = UNGUIDED) -> Fit:
    """Keep as many components as stand above noise in the assays, and at least ten."""
    cohort = thinned(cohort, settings.seed)
    preprocessing = Preprocessing.fit(cohort, default_limits(cohort), work)
    model = work.call("principal components", _decompose, cohort.values, preprocessing)
    tables = {"assay_weights": preprocessing.table()}
    return Fit(model.to_parts(), tables, preprocessing.warnings(cohort))


def _decompose(values: Mapping[str, np.ndarray], inputs: Preprocessing) -> LinearModel:
    fused = inputs.fuse(values)
    centre = fused.mean(axis=0)
    return LinearModel(
        inputs, centre, principal_components(fused - centre, inputs.n_dimensions).axes
    )


@in_blocks
def transform(model: Stored, values: Mapping[str, np.ndarray]) -> Embedded:
    """Project samples on the components."""
    scores = LinearModel.from_parts(model).scores(values)
    return Embedded([f"PC{i + 1}" for i in range(scores.shape[1])], scores, scores)


def columns(model: Stored) -> dict[str, np.ndarray]:
    """Return the features that the model reads."""
    return Preprocessing.from_parts(model).columns


def reader(model: Stored) -> Reader:
    """Return the projection as attributions need it."""
    from raypipe.embedding.deep_shap import FactorNetwork

    linear = LinearModel.from_parts(model)
    inputs = linear.preprocessing
    network = FactorNetwork.of_components(inputs.fusion, linear.centre, linear.components)
    return Reader("component", len(network.second), inputs.columns, inputs.standardise, network)
