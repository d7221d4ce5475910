"""What maui's autoencoder is asked to fit, and the fitted encoder as arrays, without torch."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from raypipe.embedding.targets import Target
from raypipe.stats.pca import principal_components

HELD_OUT = ["held_out_reconstruction", "held_out_kl"]
HISTORY = ["kl_weight", "reconstruction", "kl", "active_factors", *HELD_OUT]
NORM_EPSILON = 1e-5


class Recipe(NamedTuple):
    """A model's sizes and its training. The KL weight reaches 1 after `warm_up` epochs.

    An epoch draws at most `epoch_samples` samples, if that is set.
    """

    hidden: int
    factors: int
    epochs: int
    batch_size: int
    warm_up: int
    learning_rate: float
    from_components: bool
    epoch_samples: int | None = None


class TrainingData(NamedTuple):
    """What the autoencoder sees and what it must predict, both ``(n_samples, n_features)``.

    Attributes
    ----------
    fused
        Complete, with the assays weighted.
    targets
        Standardised, or 0 and 1 for the features marked in `binary`. NaN marks a gap.
    widths
        The number of features in each assay.
    outcome
        For the factors to predict too, if the fit is supervised.
    """

    fused: np.ndarray
    targets: np.ndarray
    binary: np.ndarray
    widths: np.ndarray
    outcome: Target | None = None


class Projection(NamedTuple):
    """From fused features to the encoder's inputs."""

    centre: np.ndarray
    axes: np.ndarray

    @classmethod
    def fit(cls, problem: TrainingData, count: int | None) -> "Projection":
        """Keep `count` components, or all."""
        centre = problem.fused.mean(axis=0)
        centred = problem.fused - centre
        count = count or len(centred)
        if problem.outcome is not None:
            centred = np.vstack([centred, problem.outcome.pull().T @ centred])
        axes, variances = principal_components(centred, count)
        return cls(centre, axes / np.sqrt(variances[:1]))

    def inputs(self, problem: TrainingData) -> np.ndarray:
        """Return the samples as the encoder reads them."""
        return problem.fused @ self.axes - self.centre @ self.axes


def freeze(
    inputs: np.ndarray,
    projection: Projection,
    weights: Mapping[str, np.ndarray],
    outcome: Target | None = None,
) -> dict[str, np.ndarray]:
    """Return the model as named arrays.

    Normalisation gives every factor a like spread. Its weight in the profiles restores the spread
    of the fused data along it, so that minor factors do not drown major ones. That spread is taken
    within the components, of which `inputs` are the training samples' scores.
    """
    model = {**projection._asdict(), **weights}
    means = _means(model, inputs)
    centre, spread = means.mean(axis=0), np.maximum(means.std(axis=0), 1e-6)
    standard = ((means - centre) / spread).astype(np.float32)
    scale = np.linalg.norm(inputs.T @ standard / len(means), axis=0) / spread
    scale /= np.linalg.norm(projection.axes[:, 0])
    if outcome is not None:
        scale *= np.sqrt(1 + np.square(outcome.pull().T @ standard).sum(axis=0) / len(means))
    return {**model, "factor_centre": centre, "factor_weights": scale}


def encode(model: Mapping[str, np.ndarray], fused: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rectified factors, and the factors before that, centred and weighted."""
    means = _means(model, (fused - model["centre"]) @ model["axes"].astype(float))
    return means.clip(0), (means - model["factor_centre"]) * model["factor_weights"]


def folded(model: Mapping[str, np.ndarray], layer: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the matrix and bias of the encoder's `hidden` or `mean` layer, as normalised."""
    gain, shift, mean, variance = (
        model[f"encoder.{layer}.norm.{name}"].astype(float)
        for name in ("weight", "bias", "running_mean", "running_var")
    )
    gain = gain / np.sqrt(variance + NORM_EPSILON)
    return gain[:, None] * model[f"encoder.{layer}.linear.weight"], shift - gain * mean


def _means(model: Mapping[str, np.ndarray], inputs: np.ndarray) -> np.ndarray:
    (first, bias), (second, shift) = folded(model, "hidden"), folded(model, "mean")
    return (inputs @ first.T + bias).clip(0) @ second.T + shift
