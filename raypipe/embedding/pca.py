"""Principal components of the balanced assays, and the input matrix that maui shares with them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from raypipe.config import Settings
from raypipe.data.cohort import Cohort, Outcomes
from raypipe.embedding.fusion import Fusion, fit_fusion
from raypipe.embedding.interface import UNGUIDED, Embedded, Fit, Guidance, Reader
from raypipe.errors import InputError
from raypipe.execution.work import Work
from raypipe.stats.pca import principal_components
from raypipe.stats.scaling import Scaler, fit_scaler
from raypipe.storage.records import nest, unnest

GIVES = "principal components"
NEEDS_PATHWAYS, PAPER_CLUSTERER = False, "kmeans"

MAX_FEATURES = 2000
MAX_MUTATED_GENES = 200
_MIN_DIMENSIONS = 10


def default_limits(cohort: Cohort) -> dict[str, int]:
    """Return how many features of each assay to keep."""
    return {
        name: MAX_MUTATED_GENES if assay.kind == "mutations" else MAX_FEATURES
        for name, assay in cohort.assays.items()
    }


@dataclass(frozen=True)
class Inputs:
    """The frozen way from assays to that matrix."""

    scalers: dict[str, Scaler]
    fusion: Fusion

    @classmethod
    def fit(cls, cohort: Cohort, limits: Mapping[str, int]) -> Self:
        """Learn from the discovery features of every assay that varies."""
        scalers = {
            name: scaler
            for name, assay in cohort.assays.items()
            if len((scaler := fit_scaler(assay.values, assay.discovery, limits[name])).columns)
        }
        if not scalers:
            raise InputError(
                f"No feature of {', '.join(cohort.assays)} varies between three or more samples, "
                "so there is nothing to embed. Check the matrices and any list of features."
            )
        standard = [s.standardise(cohort.assays[name].values) for name, s in scalers.items()]
        return cls(scalers, fit_fusion(standard))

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

    def warnings(self, cohort: Cohort) -> list[str]:
        """Name the assays that were left out."""
        return [
            f"No feature of assay {name} varies between three or more samples, so it was not used."
            for name in cohort.assays
            if name not in self.scalers
        ]

    def to_model(self) -> dict[str, Any]:
        """Return named arrays and JSON values."""
        model = {"assays": list(self.scalers), **nest("fusion", self.fusion._asdict())}
        for position, scaler in enumerate(self.scalers.values()):
            model |= nest(f"scaler{position}", scaler._asdict())
        return model

    @classmethod
    def from_model(cls, model: Mapping[str, Any]) -> Self:
        """Invert `to_model`."""
        scalers = {
            name: Scaler(**unnest(f"scaler{position}", model))
            for position, name in enumerate(model["assays"])
        }
        return cls(scalers, Fusion(**unnest("fusion", model)))


def check(cohort: Cohort, outcomes: Outcomes | None, settings: Settings) -> None:
    """Raise `InputError` if the settings ask for a supervised loss."""
    if settings.supervise is not None:
        raise InputError(
            f"supervise: {settings.supervise} adds a term to a network's loss, and pca has none. "
            "Use method: pathme, maui or both, or leave out `supervise`."
        )


def fit(cohort: Cohort, settings: Settings, work: Work, guidance: Guidance = UNGUIDED) -> Fit:
    """Keep as many components as stand above noise in the assays, and at least ten."""
    inputs = Inputs.fit(cohort, default_limits(cohort))
    fused = inputs.fuse({name: assay.values for name, assay in cohort.assays.items()})
    centre = fused.mean(axis=0)
    axes = principal_components(fused - centre, inputs.n_dimensions).axes
    model = {**inputs.to_model(), "centre": centre, "axes": axes}
    return Fit(model, {"assay_weights": inputs.table()}, inputs.warnings(cohort))


def transform(model: Mapping[str, Any], values: Mapping[str, np.ndarray]) -> Embedded:
    """Project samples on the components."""
    scores = (Inputs.from_model(model).fuse(values) - model["centre"]) @ model["axes"].astype(float)
    return Embedded([f"PC{i + 1}" for i in range(scores.shape[1])], scores, scores)


def columns(model: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Return the features that the model reads."""
    return Inputs.from_model(model).columns


def reader(model: Mapping[str, Any]) -> Reader:
    """Return the projection as attributions need it."""
    from raypipe.embedding.deep_shap import FactorNetwork

    inputs = Inputs.from_model(model)
    network = FactorNetwork.of_components(inputs.fusion, model["centre"], model["axes"])
    return Reader("component", len(network.second), inputs.columns, inputs.standardise, network)
