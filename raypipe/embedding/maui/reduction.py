"""Reduce a cohort to the few coordinates that maui's network reads and predicts.

The encoder reads principal components of the fused matrix. The decoder predicts measurements in an
orthonormal basis of their regression on those components, in which a Gaussian likelihood is what
it is in the features. With every component kept, both are only rotations, but the outer layers have
as many weights per unit as there are samples, not features.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np
from scipy.linalg import qr

from raypipe.embedding.maui.encoder import Projection, TrainingData
from raypipe.embedding.targets import Target
from raypipe.stats.pca import noise_edge


class Samples(NamedTuple):
    """The network's `inputs` and `targets`, in which NaN marks a gap.

    `rest` is −log p of all that lies outside the targets, in nats per sample.
    """

    inputs: np.ndarray
    targets: np.ndarray
    rest: float


class Reduced(NamedTuple):
    """All that a fit needs.

    Attributes
    ----------
    binary, slopes
        For each target: whether it is 0 or 1, and its `loadings`.
    n_features
        How many features the targets stand for.
    """

    training: Samples
    held_out: Samples | None
    binary: np.ndarray
    slopes: np.ndarray
    n_features: int
    outcome: Target | None


class _Rotation(NamedTuple):
    columns: np.ndarray
    centre: np.ndarray
    axes: np.ndarray


class Reduction(NamedTuple):
    """The `projection` to inputs, and the targets: each rotation's, then `plain` features.

    `binary` marks the features that are 0 or 1.
    """

    projection: Projection
    rotations: list[_Rotation]
    plain: np.ndarray
    binary: np.ndarray

    @classmethod
    def fit(
        cls, problem: TrainingData, n_inputs: int | None, held_out: TrainingData | None = None
    ) -> tuple[Self, Reduced]:
        """Keep `n_inputs` components, or all. Only features with the same gaps turn together."""
        projection = Projection.fit(problem, n_inputs)
        inputs = projection.inputs(problem)
        parts = [problem] if held_out is None else [problem, held_out]
        gaps = np.vstack([np.packbits(np.isnan(part.targets), axis=0) for part in parts])
        assays = np.arange(len(problem.widths)).repeat(problem.widths)
        alike: dict[tuple[int, bytes], list[int]] = {}
        for column in np.flatnonzero(~problem.binary).tolist():
            key = 0 if n_inputs is None else assays[column], gaps[:, column].tobytes()
            alike.setdefault(key, []).append(column)
        rotations, is_plain = [], np.ones(len(assays), bool)
        for columns in map(np.array, alike.values()):
            if len(columns) > inputs.shape[1]:
                seen = ~np.isnan(problem.targets[:, columns[0]])
                values = problem.targets.take(columns, axis=1)[seen]
                centre = values.sum(axis=0) / max(len(values), 1)
                values -= centre
                axes = qr(values.T @ inputs[seen], mode="economic", check_finite=False)[0]
                rotations.append(_Rotation(columns, centre, axes))
                is_plain[columns] = False
        reduction = cls(projection, rotations, np.flatnonzero(is_plain), problem.binary)

        slopes = loadings(inputs, problem.targets, problem.widths)
        slopes = np.vstack([*(r.axes.T @ slopes[r.columns] for r in rotations), slopes[is_plain]])
        binary = np.pad(problem.binary[is_plain], (len(slopes) - is_plain.sum(), 0))
        scored = None if held_out is None else reduction.samples(held_out)
        training = reduction.samples(problem, inputs)
        return reduction, Reduced(training, scored, binary, slopes, len(assays), problem.outcome)

    def samples(self, problem: TrainingData, inputs: np.ndarray | None = None) -> Samples:
        """Return the samples of `problem`, whose `inputs` may be known already."""
        targets, rest = [], 0.0
        for columns, centre, axes in self.rotations:
            values = problem.targets.take(columns, axis=1)
            values -= centre
            targets.append(turned := values @ axes)
            squares = np.vecdot(values, values) - np.vecdot(turned, turned)
            constant = (len(axes) - axes.shape[1]) * math.log(2 * math.pi)
            rest += np.nansum(squares + constant, dtype=float) / (2 * len(values))
        inputs = self.projection.inputs(problem) if inputs is None else inputs
        return Samples(inputs, np.hstack([*targets, problem.targets[:, self.plain]]), rest)

    def expand(self, weights: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Return a network's `weights` with a decoder that predicts the features themselves."""
        binary = self.binary
        names = "decoder.continuous_weight", "decoder.continuous_bias"
        reduced = np.column_stack([weights[name] for name in names])
        *turned, plain = np.split(
            reduced, np.cumsum([r.axes.shape[1] for r in self.rotations], dtype=int)
        )
        full = np.empty((len(binary), reduced.shape[1]), np.float32)
        full[self.plain[~binary[self.plain]]] = plain
        for (columns, centre, axes), part in zip(self.rotations, turned, strict=True):
            full[columns] = axes @ part
            full[columns, -1] += centre
        return {**weights, names[0]: full[~binary, :-1], names[1]: full[~binary, -1]}


def loadings(inputs: np.ndarray, targets: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """Regress every feature on each standardised input, shape ``(n_features, n_inputs)``.

    Within each assay the slopes are shrunk by what chance would give. An input that stands above
    noise in no assay gets no slopes at all.
    """
    components = inputs / np.sqrt(np.square(inputs).mean(axis=0))
    shrunk, real = [], np.zeros(inputs.shape[1], dtype=bool)
    for values in np.split(targets, widths.cumsum()[:-1], axis=1):
        seen = ~np.isnan(values)
        counts = seen.sum(axis=0, dtype=np.float32).clip(1)
        residuals = np.where(seen, values, 0)
        residuals -= residuals.sum(axis=0) / counts
        residuals *= seen
        slopes = residuals.T @ components / counts[:, None]
        strength = np.square(slopes).sum(axis=0).clip(1e-12)
        chance = (np.einsum("ij,ij->j", residuals, residuals) / counts**2).sum()
        shrunk.append(slopes * (1 - chance / strength).clip(0))
        if seen.any():
            real |= strength > noise_edge(residuals[seen.any(axis=1)])
    return np.vstack(shrunk) * real
