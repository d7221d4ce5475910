"""A finished embedding and clustering, ready to attribute any patient's scores and margin."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd

from raypipe.clustering.partition import Clustering, split_margins
from raypipe.config import Settings
from raypipe.data.cohort import Cohort, Signatures, feature_labels
from raypipe.embedding.interface import Embedding, Reader
from raypipe.embedding.stage import members
from raypipe.stats.scaling import mean_and_sd
from raypipe.stats.seeds import generator

if TYPE_CHECKING:
    from raypipe.embedding.deep_shap import ScoreShares, Shares

_DRAWS, _BATCH, _CELLS = 32, 128, 1 << 24


class Inputs(NamedTuple):
    """The artifacts of a fit, and the study's signatures if it has any."""

    cohort: Cohort
    embedding: Embedding
    clustering: Clustering
    signatures: Signatures | None = None


class Part(NamedTuple):
    """One method of the embedding: where its `scores` and `features` lie among all."""

    reader: Reader
    weight: float
    scores: slice
    features: np.ndarray


class Explainer:
    """Attributions to the features that any of the embedding's methods reads.

    Attributes
    ----------
    scores, features
        A row for each: ``score`` and ``kind``; ``assay``, ``feature`` and ``gene``.
    outputs
        Every patient's value of every score.
    columns
        By assay, the positions of `features` in it.
    background
        The rows of the patients whom every patient is set against.
    """

    def __init__(self, inputs: Inputs, settings: Settings) -> None:
        embedding, clustering = inputs.embedding, inputs.clustering
        self.cohort, self.settings = inputs.cohort, settings
        self.clusters = clustering.labels
        self.assigner, self.profiles = clustering.assigner, embedding.profiles
        self.outputs = embedding.scores.iloc[:, 1:].to_numpy()
        self.margins = split_margins(self.assigner, self.profiles, self.clusters)
        found = members(settings.methods, embedding.model)
        readers = [member.module.reader(member.model) for member in found]
        self.columns = {
            name: np.unique(np.concatenate(read))
            for name in self.cohort.assays
            if (read := [r.columns[name] for r in readers if name in r.columns])
        }
        self.features = pd.concat(
            feature_labels(self.cohort.assays[name], columns).assign(assay=name)
            for name, columns in self.columns.items()
        ).reset_index(drop=True)[["assay", "feature", "gene"]]
        counts = [reader.n_scores for reader in readers]
        kinds = np.repeat([reader.kind for reader in readers], counts)
        self.scores = pd.DataFrame({"kind": kinds, "score": embedding.scores.columns[1:]})
        self.parts = [
            Part(reader, member.weight, slice(end - reader.n_scores, end), self._positions(reader))
            for reader, member, end in zip(readers, found, np.cumsum(counts), strict=True)
        ]
        assays = [(self.cohort.assays[name], at) for name, at in self.columns.items()]
        scales = [
            np.array(mean_and_sd(assay.values[:, block]))
            for assay, at in assays
            for block in np.array_split(at, -(-len(at) * len(self.clusters) // _CELLS))
        ]
        self._mean, self._sd = np.hstack(scales)
        self._n_assays = np.sum([assay.measured for assay, _ in assays], axis=0)
        self.background = self.draw_background()

    def draw_background(self, without: Sequence[int] | np.ndarray = ()) -> np.ndarray:
        """Return patients from the clusters in proportion, whose mean is near the cohort's.

        Those with the most assays are preferred. No background takes over half of the cohort.
        """
        size = min(self.settings.preset.shap_background, len(self.clusters) // 2)
        pool = np.setdiff1d(np.arange(len(self.clusters)), without)
        counts = self._n_assays[pool]
        pool = pool[counts >= np.median(counts)] if len(pool) >= 2 * size else pool
        rng = generator(self.settings.seed, "explain", "background", len(without))
        orders = np.argsort(self.clusters[pool] + rng.random((_DRAWS, len(pool))), axis=1)
        draws = pool[orders[:, (2 * np.arange(size) + 1) * len(pool) // (2 * size)]]
        offsets = (
            self.profiles[draws].mean(axis=1) - self.profiles.mean(axis=0)
        ) @ self.assigner.axes
        return np.sort(draws[np.square(offsets).sum(axis=1).argmin()])

    def summarised(self) -> list[np.ndarray]:
        """Return the rows of a sample of each cluster, over which scores are summarised."""
        order = generator(self.settings.seed, "explain", "patients").permutation(len(self.clusters))
        limit, numbers = self.settings.preset.shap_patients_per_cluster, np.unique(self.clusters)
        return [np.sort(order[self.clusters[order] == number][:limit]) for number in numbers]

    def membership(self, rows: np.ndarray) -> np.ndarray:
        """Return 1 where a patient is in a cluster, shape ``(n_clusters, len(rows))``."""
        return (self.clusters[rows] == np.unique(self.clusters)[:, None]).astype(float)

    def inputs(self, part: Part, rows: np.ndarray) -> np.ndarray:
        """Return some patients as one method's network reads them."""
        return part.reader.standardise({n: v[rows] for n, v in self.cohort.values.items()})

    def values(self, rows: np.ndarray) -> np.ndarray:
        """Return some patients' values of `features`, as they were transformed at ingestion."""
        assays = self.cohort.assays
        return np.hstack([assays[name].values[rows][:, at] for name, at in self.columns.items()])

    def z(self, features: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return the values at these `features` and `rows`, which broadcast, as z-scores."""
        features, rows = np.broadcast_arrays(features, rows)
        found, start = np.empty(rows.shape, np.float32), 0
        for name, columns in self.columns.items():
            values, own = self.cohort.assays[name].values, features - start
            here = (own >= 0) & (own < len(columns))
            found[here] = values[rows[here], columns[own[here]]]
            start += len(columns)
        return (found - self._mean[features]) / self._sd[features]

    def of_margin(self, rows: np.ndarray, background: np.ndarray, device: str = "cpu") -> "Shares":
        """Attribute some patients' margins to `features`."""
        from raypipe.embedding.deep_shap import Shares  # It loads torch.

        weights = self.margins.weights[rows]
        values = np.zeros((len(self.features), len(rows)), np.float32)
        base = self.margins.base[rows] - weights @ self.assigner.centre
        for part in self.parts:
            own, others = self.inputs(part, rows), self.inputs(part, background)
            scale = weights[:, part.scores] * part.weight
            shares = part.reader.network.of_profiles(own, others, scale, device)
            values[part.features] += shares.values
            base += shares.base
        return Shares(values, base)

    def of_scores(self, part: Part, rows: np.ndarray, device: str = "cpu") -> "ScoreShares":
        """Attribute some patients' scores of one method, numbered as `scores` and `features`."""
        own, others = self.inputs(part, rows), self.inputs(part, self.background)
        shares = part.reader.network.of_scores(own, others, device)
        return shares._replace(
            scores=shares.scores + part.scores.start, features=part.features[shares.features]
        )

    def part_of(self, score: int) -> Part:
        """Return the method of a score, cut down to that score."""
        part = next(part for part in self.parts if score < part.scores.stop)
        network = part.reader.network.only(score - part.scores.start)
        reader = part.reader._replace(n_scores=1, network=network)
        return part._replace(reader=reader, scores=slice(score, score + 1))

    def _positions(self, reader: Reader) -> np.ndarray:
        return np.concatenate(
            [
                np.flatnonzero(self.features["assay"] == name)[self.columns[name].searchsorted(at)]
                for name, at in reader.columns.items()
            ]
        )


def batches(rows: np.ndarray, size: int = _BATCH) -> list[np.ndarray]:
    """Cut patients into groups that are attributed together."""
    return np.array_split(rows, -(-len(rows) // size))
