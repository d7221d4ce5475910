"""A run's classifier: statistics of its subtypes, and no patient's data."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from raypipe.embedding.interface import Embedded, Embedding
from raypipe.embedding.stage import embedding
from raypipe.prediction.discriminant import ClassStatistics, Discriminant, HeldOut, interpolate
from raypipe.prediction.platforms import Limits
from raypipe.prediction.query import FrozenAssay
from raypipe.storage.artifacts import fingerprint
from raypipe.storage.records import Findings, Parts, Record

MIN_MARGIN = 0.3
"""In probability, between the closest subtype and the next."""

_ONLY_FOR_TRAINING = ("decoder.", "log_variance.")


class Split(NamedTuple):
    """The choice among the subtypes, or among the subgroups of one `parent`.

    Attributes
    ----------
    members
        For each of `children`, which classes of the statistics it holds.
    curves
        For each assay alone and then for all together, a curve as `interpolate` reads it.
    """

    parent: str
    children: list[str]
    members: np.ndarray
    curves: np.ndarray

    def held_out(self, model: ClassStatistics, discriminant: Discriminant) -> HeldOut:
        """Return how held-out patients fared with features that separate as well as these."""
        assays = np.unique(model.assay[discriminant.features])
        curve = self.curves[assays[0] if len(assays) == 1 else -1]
        found = interpolate(curve, model.separation(discriminant))
        return found._replace(accuracy=max(found.accuracy, 1 / len(self.children)))


@dataclass(frozen=True)
class Subtypes(Record):
    """The artifact of the classify stage.

    Attributes
    ----------
    assays, columns
        How each assay is read, and which of its features the `statistics` have.
    limits
        Of the assays by which a sample can be judged unlike the training cohort.
    statistics
        Their classes are the finest subgroups.
    splits
        The first is among the subtypes, and a parent comes before its children.
    numbers, sizes, in_group, profiles
        Each subtype's number, patients, in-group proportion and mean profile in the embedding.
    """

    assays: dict[str, FrozenAssay]
    columns: dict[str, np.ndarray]
    limits: dict[str, Limits]
    statistics: ClassStatistics
    splits: list[Split]
    numbers: np.ndarray
    sizes: np.ndarray
    in_group: np.ndarray
    profiles: np.ndarray
    findings: Findings = field(default_factory=Findings)

    @cached_property
    def features(self) -> np.ndarray:
        """The names of the features of `statistics`."""
        names = (np.array(self.assays[n].features, object)[at] for n, at in self.columns.items())
        return np.concatenate(list(names))

    def template(self, features: np.ndarray | None = None) -> pd.DataFrame:
        """Return the markers among `features`, indexed by their positions in `statistics`."""
        split = self.splits[0]
        model, everything = self.statistics.merged(split.members), np.arange(len(self.features))
        markers = model.discriminant(
            np.isin(everything, everything if features is None else features)
        ).features
        centroids = pd.DataFrame(
            model.centroids[:, markers].T, markers, np.array(split.children, int)
        )
        table = {
            "assay": np.array(list(self.assays), object)[model.assay[markers]],
            "feature": self.features[markers],
            "highest_in": centroids.idxmax(axis=1),
            "f_ratio": model.f_ratio[markers],
            "mean": model.mean[markers],
            "scale": model.scale[markers],
        }
        return pd.DataFrame(table, markers).join(centroids.add_prefix("centroid_"))


class About(NamedTuple):
    """What the run said of its subtypes.

    `risks` holds, by endpoint, each subtype's events over those expected of it, drawn towards 1.
    """

    verdict: str | None = None
    verdict_text: str | None = None
    method: str | list[str] | None = None
    names: Mapping[str, str] = {}
    risks: Mapping[str, Mapping[str, float]] = {}


@dataclass(frozen=True)
class Classifier(Record):
    """The subtypes, with the encoder that gives new samples their scores.

    `former_name` is that of an exported file of an earlier format, which its calibrations carry.
    """

    subtypes: Subtypes
    methods: list[str]
    encoder: Parts
    widths: dict[str, int]
    about: About
    former_name: str | None = None

    @classmethod
    def of(
        cls, subtypes: Subtypes, fitted: Embedding, methods: list[str], about: About
    ) -> "Classifier":
        """Join a run's artifacts."""
        encoder = {
            name: value
            for name, value in fitted.model.items()
            if not any(word in name for word in _ONLY_FOR_TRAINING)
        }
        widths = fitted.widths or {methods[0]: fitted.profiles.shape[1]}
        subtypes = replace(subtypes, findings=Findings(summary=subtypes.findings.summary))
        return cls(subtypes, methods, encoder, widths, about)

    @cached_property
    def name(self) -> str:
        """A hash of all that the classifier holds."""
        return self.former_name or fingerprint(self.to_parts())

    def embed(self, values: Mapping[str, np.ndarray]) -> Embedded:
        """Score samples that are on the fitted scale."""
        return embedding(self.methods).transform(self.encoder, values)
