"""Fit maui's autoencoder to a fused cohort, and embed samples with it.

The encoder reads principal components of the fused matrix. With all of them kept that is only a
rotation, but a first layer of ``n_samples`` inputs in place of ``n_features``.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from raypipe.methods.pca import principal_components
from raypipe.methods.seeds import generator
from raypipe.methods.vae import VAE, Batch
from raypipe.methods.vae_start import loadings, start_at_components, start_at_random
from raypipe.methods.vae_training import Recipe, Trained, score, train

HELD_OUT_SHARE = 0.2


class Problem(NamedTuple):
    """What the autoencoder sees and what it must predict, both ``(n_samples, n_features)``.

    Attributes
    ----------
    fused
        Complete, with the assays weighted.
    targets
        Standardised, or 0 and 1 for the features marked in `binary`. NaN marks a gap.
    widths
        The number of features in each assay.
    """

    fused: np.ndarray
    targets: np.ndarray
    binary: np.ndarray
    widths: np.ndarray

    def rows(self, positions: np.ndarray) -> "Problem":
        """Return some of the samples."""
        return self._replace(fused=self.fused[positions], targets=self.targets[positions])


class Projection(NamedTuple):
    """From fused features to the encoder's inputs."""

    centre: np.ndarray
    axes: np.ndarray

    @classmethod
    def fit(cls, fused: np.ndarray, recipe: Recipe) -> "Projection":
        """Keep every component, or twice the factors for a model that starts from them."""
        centre = fused.mean(axis=0)
        count = 2 * recipe.factors if recipe.from_components else len(fused)
        axes, variances = principal_components(fused - centre, count)
        return cls(centre, axes / np.sqrt(variances[:1]))

    def batch(self, problem: Problem, device: str) -> Batch:
        """Return the samples as the network takes them."""
        inputs = (problem.fused - self.centre) @ self.axes
        return Batch.of(inputs, problem.targets, problem.binary, device)


def validate(problem: Problem, recipe: Recipe, seed: int, device: str = "cpu") -> dict[str, Any]:
    """Train with a fifth of the samples held out, the same fifth for every recipe.

    Returns
    -------
    The best ``epoch``, its held-out ``loss``, its ``gain`` in held-out log likelihood over
    predicting the mean, and the ``history`` of training.
    """
    order = generator(seed, "maui", "split").permutation(len(problem.fused))
    cut = max(1, round(HELD_OUT_SHARE * len(order)))
    training, held_out = problem.rows(order[cut:]), problem.rows(order[:cut])
    _, trained = fit(training, recipe, seed, device, held_out=held_out)
    reconstruction, divergence = trained.history[trained.best_epoch - 1, -2:].tolist()
    return {
        "epoch": trained.best_epoch,
        "loss": reconstruction + divergence,
        "gain": trained.baseline - reconstruction,
        "history": trained.history,
    }


def fit(
    problem: Problem,
    recipe: Recipe,
    seed: int,
    device: str = "cpu",
    *,
    held_out: Problem | None = None,
) -> tuple[Projection, Trained]:
    """Train on every sample of `problem`: for all epochs, unless `held_out` samples stop it."""
    projection = Projection.fit(problem.fused, recipe)
    batch, rng = projection.batch(problem, device), generator(seed, "maui", "training")
    n_inputs, n_continuous, n_binary = (part.shape[1] for part in batch[:3])
    model = VAE(n_inputs, recipe.hidden, recipe.factors, n_continuous, n_binary).to(device)
    start_at_random(model, batch, rng)
    if recipe.from_components:
        slopes = loadings(batch.inputs.cpu().numpy(), problem.targets, problem.widths)
        start_at_components(model, batch, slopes, problem.binary)
    scored = None if held_out is None else projection.batch(held_out, device)
    return projection, train(model, recipe, batch, rng, held_out=scored)


def freeze(problem: Problem, projection: Projection, trained: Trained) -> dict[str, np.ndarray]:
    """Return the model as named arrays.

    Normalisation gives every factor a like spread. Its weight in the profiles restores the spread
    of the fused data along it, so that minor factors do not drown major ones.
    """
    model = projection._asdict() | trained.model.to_arrays()
    means = _means(model, problem.fused)
    centre, spread = means.mean(axis=0), np.maximum(means.std(axis=0), 1e-6)
    covariance = problem.fused.T @ ((means - centre) / spread).astype(np.float32) / len(means)
    weights = np.linalg.norm(covariance, axis=0) / spread
    return {**model, "factor_centre": centre, "factor_weights": weights}


def encode(model: Mapping[str, np.ndarray], fused: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rectified factors, and the factors before that, centred and weighted."""
    means = _means(model, fused)
    return means.clip(0), (means - model["factor_centre"]) * model["factor_weights"]


def score_frozen(model: Mapping[str, np.ndarray], problem: Problem) -> tuple[float, float]:
    """Return −log p(x | z) and the KL divergence of any samples, in nats per sample."""
    batch = Projection(model["centre"], model["axes"]).batch(problem, "cpu")
    return score(VAE.from_arrays(model), batch)


def _means(model: Mapping[str, np.ndarray], fused: np.ndarray) -> np.ndarray:
    inputs = (fused - model["centre"]) @ model["axes"].astype(float)
    return VAE.from_arrays(model).encoder.double()(torch.from_numpy(inputs))[0].numpy()
