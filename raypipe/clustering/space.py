"""The measurements as linear coordinates, in which gaps are tested and patients are placed.

No network has bent these, so none can have made a gap in them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, Self

import numpy as np
from scipy.spatial.distance import pdist
from scipy.special import expit, ndtri, softmax

from raypipe.clustering.gaps import Groups
from raypipe.data.cohort import Cohort
from raypipe.embedding.pca import default_limits
from raypipe.stats.matching import EqualRows, equal_rows
from raypipe.stats.pca import noise_edge, principal_components
from raypipe.stats.scaling import directions, fit_scaler

MOST_CLUSTERED, MOST_TESTED = 1500, 600
"""In a larger cohort, so many patients are drawn at random, and the others are placed."""

MIN_DIMENSIONS, MOST_DIMENSIONS = 10, 20
_MIN_TESTED_DIMENSIONS, _COMPONENTS, _DIFFUSION_AXES = 5, 30, 16
_MIN_RELIABILITY, _ENOUGH_SIGNAL = 0.01, 0.6
_FAR, _MOST_OUTLIERS = 2.0, 0.15
_ROWS_AT_ONCE = 256


class Source(NamedTuple):
    """An assay, of which `limit` of the `eligible` features are used; or scores, taken as given."""

    name: str
    values: np.ndarray
    eligible: np.ndarray | None = None
    limit: int = 0
    shows_gaps: bool = True


def assay_sources(cohort: Cohort) -> list[Source]:
    """Return the assays, with the limits on features that PCA and maui have.

    The gain of one arm is all or nothing, in hundreds of features at once. It is one event and no
    subtype, so copy number shows gaps only where nothing else is measured on a scale.
    """
    limits, traits = default_limits(cohort), [assay.traits for assay in cohort.assays.values()]
    alone = all(own.segmented or own.binary for own in traits)
    return [
        Source(name, one.values, one.discovery, limits[name], alone or not one.traits.segmented)
        for name, one in cohort.assays.items()
    ]


def some(rows: np.ndarray, most: int) -> np.ndarray:
    """Return at most `most` of `rows`, in order, and the same whatever the study's seed."""
    return np.sort(np.random.default_rng(0).permutation(rows)[:most])


def quantile_residuals(binary: np.ndarray) -> np.ndarray:
    """Turn 0s and 1s, in place, into randomised quantile residuals (Dunn and Smyth 1996).

    The model gives each patient a burden and each gene a frequency, fitted so that it expects every
    row's and column's total. If nothing else is at work, the residuals are independent Gaussians.
    """
    seen, hits = ~np.isnan(binary), binary > 0
    # Patients with the same total on the same panel share their fit, as do such genes.
    totals = hits.sum(axis=1), hits.sum(axis=0)
    patients, genes = (
        equal_rows(np.column_stack([equal_rows(pattern).kind, total]))
        for pattern, total in zip((seen, seen.T), totals, strict=True)
    )
    covered = seen[np.ix_(patients.first, genes.first)]
    logits = np.full(covered.shape, -2.0)
    margins = [
        (0, totals[1][genes.first], covered * patients.counts[:, None]),
        (1, totals[0][patients.first, None], covered * genes.counts),
    ]
    for axis, total, weights in margins * 10:
        expected = (chance := expit(logits)) * weights
        information = (expected * (1 - chance)).sum(axis, keepdims=True).clip(1e-3)
        logits += ((total - expected.sum(axis, keepdims=True)) / information).clip(-1, 1)
    chances, rng = expit(logits).astype(np.float32)[:, genes.kind], np.random.default_rng(0)
    for start in range(0, len(binary), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        chance = chances[patients.kind[rows]]
        draws = rng.random(chance.shape, np.float32)
        quantiles = np.where(hits[rows], 1 - draws * chance, draws * (1 - chance))
        binary[rows] = np.where(seen[rows], ndtri(quantiles.clip(1e-5, 1 - 1e-5)), np.nan)
    return binary


def _standardised(
    source: Source, rows: np.ndarray, order: Literal["C", "F"] = "C"
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the features that vary most among `rows`: their positions, values and former SDs."""
    if source.eligible is None:
        width = source.values.shape[1]
        return np.arange(width), source.values[rows].astype(float), np.ones(width)
    scaler = fit_scaler(source.values[some(rows, MOST_CLUSTERED)], source.eligible, source.limit)
    standard = np.empty((len(rows), len(scaler.columns)), np.float32, order)
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        block = source.values[rows[start : start + _ROWS_AT_ONCE]]
        own = block.take(scaler.columns, axis=1) if scaler.binary else scaler.standardise(block)
        standard[start : start + _ROWS_AT_ONCE] = own
    if scaler.binary and standard.size:
        quantile_residuals(standard)
    return scaler.columns, standard, scaler.scale


def centred_within(values: np.ndarray, strata: np.ndarray) -> np.ndarray:
    """Return `values` less the mean of their stratum."""
    centred = values.copy()
    for stratum in np.unique(strata):
        centred[strata == stratum] -= values[strata == stratum].mean(axis=0)
    return centred


class Block(NamedTuple):
    """One source's principal components, which are 0 for patients in whom it was not `measured`.

    Attributes
    ----------
    scores, unscaled
        Of the standardised features, weighted as in `embedding.fusion`; and of their own scales.
    n_signal, reliability
        How many components stand above noise, and the share of the first that does.
    """

    name: str
    measured: np.ndarray
    scores: np.ndarray
    unscaled: np.ndarray
    n_signal: int
    reliability: float
    shows_gaps: bool

    @classmethod
    def fit(cls, source: Source, rows: np.ndarray, strata: np.ndarray | None = None) -> Self | None:
        """Reduce the patients at `rows`, within any `strata`. Return None if nothing varies."""
        _, values, scale = _standardised(source, rows)
        measured = ~(gaps := np.isnan(values)).all(axis=1)
        if measured.sum() < 3:
            return None
        np.copyto(values, 0, where=gaps)
        values = values if measured.all() else values[measured]
        if strata is None:
            values -= values.mean(axis=0, dtype=float).astype(values.dtype)
        else:
            values = centred_within(values, strata[measured])
        drawn = some(np.arange(len(values)), MOST_CLUSTERED)
        if not np.ptp(sample := values[drawn], axis=0).any():
            return None

        def projected(axes: np.ndarray) -> np.ndarray:
            scores = np.zeros((len(rows), axes.shape[1]))
            scores[measured] = values @ axes
            return scores

        # Centring costs a patient, which matters in a small subgroup.
        edge = noise_edge(sample) * len(drawn) / (len(drawn) - 1)
        unscaled = scores = projected(principal_components(sample, _COMPONENTS).axes)
        variances = scores[measured][drawn].var(axis=0)
        reliability = max(1 - edge / variances[0], _MIN_RELIABILITY)
        if np.ptp(scale):
            sample *= (scale := scale.astype(values.dtype))
            unscaled = projected(principal_components(sample, _COMPONENTS).axes * scale[:, None])
        weighted = scores * np.sqrt(reliability / variances[0])
        n_signal = sum(variances > edge)
        return cls(
            source.name, measured, weighted, unscaled, n_signal, reliability, source.shows_gaps
        )

    @property
    def signal(self) -> float:
        """The weighted variance above noise."""
        return float(self.scores[self.measured, : max(self.n_signal, 1)].var(axis=0).sum())


def leading_scores(values: np.ndarray, count: int = MOST_DIMENSIONS) -> np.ndarray:
    """Return the first principal components, scaled so that the first has a variance of 1."""
    centred = values - values.mean(axis=0)
    axes, variances = principal_components(centred, count)
    if not len(variances):
        return np.zeros((len(values), 1), np.float32)
    return (centred @ axes / np.sqrt(variances[0])).astype(np.float32)


@dataclass(frozen=True)
class Space:
    """Patients in linear coordinates.

    Attributes
    ----------
    blocks, assays
        Those in which gaps are sought, and those of the assays, by which patients are placed.
    outliers
        The patients who have no say in any cluster.
    """

    blocks: Sequence[Block]
    assays: Sequence[Block]
    outliers: np.ndarray

    @classmethod
    def of(cls, blocks: Sequence[Block], assays: Sequence[Block] = ()) -> Self:
        """Mark as outliers those whose third neighbour is twice as far as a typical patient."""
        space = cls(blocks, assays or blocks, np.zeros(len(blocks[0].measured), bool))
        points = space.components.astype(float)
        drawn = points[some(np.arange(len(points)), MOST_CLUSTERED)]
        reach, norms = _FAR * np.median(pdist(drawn)) + 1e-3, np.square(drawn).sum(axis=1)
        near = [
            (norms - 2 * part @ drawn.T <= reach**2 - np.square(part).sum(axis=1)[:, None]).sum(1)
            for part in np.split(points, range(_ROWS_AT_ONCE, len(points), _ROWS_AT_ONCE))
        ]
        far = np.concatenate(near) < min(4, len(drawn))
        # Where many are far, it is the others that are unusual: copies, or one very tight group.
        space.outliers[:] = far & (far.mean() <= _MOST_OUTLIERS)
        return space

    def subset(self, rows: np.ndarray) -> Self:
        """Return the patients at `rows`, in those of the assays that any of them has."""
        assays = [
            one._replace(
                measured=one.measured[rows], scores=one.scores[rows], unscaled=one.unscaled[rows]
            )
            for one in self.assays
            if one.measured[rows].any()
        ]
        return type(self)(assays, assays, self.outliers[rows])

    @cached_property
    def _measured(self) -> np.ndarray:
        return np.column_stack([block.measured for block in self.blocks])

    @cached_property
    def _signal(self) -> np.ndarray:
        return np.array([block.signal for block in self.blocks])

    @property
    def complete(self) -> np.ndarray:
        """Whether a patient has every assay."""
        return np.all([block.measured for block in self.assays], axis=0)

    @cached_property
    def informed(self) -> np.ndarray:
        """Whether a patient's assays hold 60% of the signal, or as much as the median's do."""
        shares = self._measured @ self._signal / self._signal.sum()
        return shares >= min(_ENOUGH_SIGNAL, np.median(shares)) - 1e-9

    @cached_property
    def clustered(self) -> np.ndarray:
        """The patients whom the members cluster."""
        return some(np.flatnonzero(self.informed & ~self.outliers), MOST_CLUSTERED)

    @cached_property
    def _tested_blocks(self) -> np.ndarray:
        """The blocks whose signal, times the patients who have them all, is largest."""
        usable = np.array([block.shows_gaps for block in self.blocks])
        has = self._measured & (usable | ~usable.any())
        patterns, counts = np.unique(has, axis=0, return_counts=True)
        complete = (patterns[:, None] <= patterns).all(axis=2) @ counts
        return patterns[(complete * (patterns @ self._signal)).argmax()]

    @cached_property
    def tested(self) -> np.ndarray:
        """The patients on whom gaps are tested. Nothing is imputed, which could itself make one."""
        complete = self._measured[:, self._tested_blocks].all(axis=1)
        return some(np.flatnonzero(complete & ~self.outliers), MOST_TESTED)

    @cached_property
    def points(self) -> np.ndarray:
        """The tested patients' components: those above noise and one more, from 5 to 20."""
        blocks = [b for b, used in zip(self.blocks, self._tested_blocks, strict=True) if used]
        # Among few features, a gap in one of them need not stand above the noise of the others.
        width = sum(block.scores.shape[1] for block in blocks)
        count = width if width <= MOST_DIMENSIONS else sum(b.n_signal for b in blocks) + 1
        count = np.clip(count, _MIN_TESTED_DIMENSIONS, MOST_DIMENSIONS)
        scores = np.hstack([block.scores[self.tested] for block in blocks])
        return leading_scores(scores, min(count, max(2, len(scores) // 5)))

    @cached_property
    def components(self) -> np.ndarray:
        """The principal components of all blocks: those above noise, from 10 to 20."""
        count = np.clip(sum(b.n_signal for b in self.blocks), MIN_DIMENSIONS, MOST_DIMENSIONS)
        return leading_scores(np.hstack([block.scores for block in self.blocks]), count)

    def place(
        self, rows: np.ndarray, labels: np.ndarray, extra: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return everyone's cluster, and its probability given only the assays that they have.

        The patients at `rows` keep their `labels`, and teach a linear discriminant analysis.
        Patients with every assay are also judged by their `extra` coordinates.
        """
        k, chances = labels.max() + 1, np.zeros((len(self.outliers), labels.max() + 1))
        first, kind, _ = self._same_assays
        for i, patient in enumerate(first):
            used = [block for block in self.assays if block.measured[patient]]
            parts = [block.scores[:, : max(block.n_signal, MIN_DIMENSIONS)] for block in used]
            parts += [extra] if extra is not None and self.complete[patient] else []
            points = np.hstack(parts or [np.zeros((len(kind), 1))])
            groups = Groups.fit(points[None, rows], labels[None], k)
            chances[kind == i] = softmax(groups.likelihoods(points[None, kind == i])[0], axis=1)
        everyone = chances.argmax(axis=1)
        everyone[rows] = labels
        return everyone, chances[np.arange(len(everyone)), everyone]

    @cached_property
    def _same_assays(self) -> EqualRows:
        return equal_rows(np.column_stack([block.measured for block in self.assays]))

    def mean_by_assays(self, values: np.ndarray) -> np.ndarray:
        """Give each patient the mean of `values` among those who have the same assays."""
        return values - centred_within(values, self._same_assays.kind)


def graph_coordinates(blocks: Sequence[Block], rows: np.ndarray) -> np.ndarray:
    """Return the patients at `rows` in a diffusion map of their shared neighbours.

    Each block gives a graph, by the angles between its unscaled components. A pair's weight is the
    mean over the blocks that both patients have, each counting by its reliability.
    """
    shared, say = np.zeros((2, len(rows), len(rows)), np.float32)
    for block in blocks:
        if (count := (has := block.measured[rows]).sum()) < 2:
            continue
        points = directions(block.unscaled[rows[has]]).astype(np.float32)
        cosines, size = points @ points.T, min(max(7, count // 10), count // 2) + 1
        near = (cosines >= np.partition(cosines, -size, axis=1)[:, -size, None]).astype(np.float32)
        near /= near.sum(axis=1, keepdims=True)
        pairs = slice(None) if has.all() else np.ix_(has, has)
        shared[pairs] += np.float32(block.reliability * has.mean()) * (near @ near.T)
        say[pairs] += np.float32(block.reliability)
    shared /= say.clip(1e-6)
    degrees = np.sqrt(shared.sum(axis=1)).clip(1e-6)
    walk = shared / degrees / degrees[:, None]
    return walk @ principal_components(walk, _DIFFUSION_AXES).axes


class PathwayPart(NamedTuple):
    """What one assay adds to each pathway's `linear` score, squared loadings and features."""

    linear: np.ndarray
    strength: np.ndarray
    width: np.ndarray


def pathway_part(
    source: Source, members: Sequence[np.ndarray], profiles: np.ndarray
) -> PathwayPart:
    """Add up each pathway's `members` in one assay, by their correlation with its score."""
    n = len(profiles)
    unit = directions((profiles - profiles.mean(axis=0)).T).astype(np.float32, order="C") * n**0.5
    linear, (strength, width) = np.zeros_like(unit), np.zeros((2, len(members)))
    read = np.isin(np.arange(source.values.shape[1]), np.concatenate(members))
    source = source._replace(eligible=read, limit=len(read))
    columns, values, _ = _standardised(source, np.arange(n), "F")
    values, position = values.T, np.full(len(read), -1)
    np.copyto(values, 0, where=np.isnan(values))
    position[columns] = np.arange(len(columns))
    for j, features in enumerate(members):
        own = values[position[features][position[features] >= 0]]
        loadings = own @ unit[j] / n
        linear[j] = source.shows_gaps * loadings @ own
        strength[j], width[j] = loadings @ loadings, len(own)
    return PathwayPart(linear, strength, width)


def linear_pathways(parts: Sequence[PathwayPart]) -> tuple[np.ndarray, np.ndarray]:
    """Return each pathway's score as a linear function of its features, and its reliability.

    The reliability is the share of the variance along that direction which stands above what
    independent features would give.
    """
    linear, strength, width = (np.sum(field, axis=0) for field in zip(*parts, strict=True))
    n = linear.shape[1]
    edge = np.square(1 + np.sqrt(width / n))
    return directions(linear).T * n**0.5, (1 - edge / strength.clip(1e-9)).clip(_MIN_RELIABILITY)
