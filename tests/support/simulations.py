"""Simulated studies for the leaderboard and the calibration: with subtypes, and without.

Patients have coordinates in a small latent space. Each pathway follows a direction of that space
or nothing, and each gene follows its pathway. Distances are in within-subtype deviations.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

Rng = np.random.Generator
GENES_PER_PATHWAY = 15
_FACTORS = np.array([3, 2, 1.4, 1])


def planted(rng: Rng, n: int, shares: list[float], apart: float) -> tuple[np.ndarray, np.ndarray]:
    """Return coordinates around centres that all lie `apart` from one another, and the labels."""
    edges = np.cumsum(shares) / np.sum(shares)
    labels = rng.permutation(np.searchsorted(edges, (np.arange(n) + 0.5) / n))
    centres = np.eye(len(shares)) * apart / np.sqrt(2)
    return centres[labels] + rng.standard_normal((n, len(shares))), labels


NO_SUBTYPES: dict[str, Callable[[Rng, int], np.ndarray]] = {
    "correlated Gaussian": lambda rng, n: rng.standard_normal((n, 4)) * _FACTORS,
    "log-normal": lambda rng, n: rng.lognormal(0, 0.8, (n, 4)) * _FACTORS,
    "heavy tails": lambda rng, n: (
        rng.standard_normal((n, 4)) * _FACTORS / np.sqrt(rng.chisquare(3, (n, 1)) / 3)
    ),
    "gradient": lambda rng, n: rng.uniform(-6, 6, (n, 1)),
    "one shared factor": lambda rng, n: 3 * rng.standard_normal((n, 1)),
    "uniform square": lambda rng, n: rng.uniform(-6, 6, (n, 2)),
    "mixtures of three": lambda rng, n: 12 * rng.dirichlet([1, 1, 1], n),
}


def assay(
    rng: Rng, latent: np.ndarray, n_pathways: int, informative: float = 1.0, nuisance: Any = 0.0
) -> pd.DataFrame:
    """Return log values with genes in rows. `nuisance` is added to every pathway's activity."""
    n, width = latent.shape
    axes = np.linalg.qr(rng.standard_normal((max(width, round(informative * n_pathways)), width)))[
        0
    ]
    activity = rng.standard_normal((n_pathways, n)) * 0.5 + nuisance
    activity[: len(axes)] += axes @ (latent - latent.mean(axis=0)).T * np.sqrt(len(axes) / width)
    shape = (n_pathways * GENES_PER_PATHWAY, 1)
    loadings = rng.uniform(0.15, 0.4, shape) * rng.choice([-1, 1], shape)
    values = loadings * activity.repeat(GENES_PER_PATHWAY, axis=0)
    values += rng.normal(8, 1, shape) + rng.normal(0, 0.6, values.shape)
    return pd.DataFrame(values, _names("GENE", len(values)), _names("P", n))


def study(assays: dict[str, pd.DataFrame]) -> dict[str, Any]:
    """Return the study of assays on the same genes."""
    genes = next(iter(assays.values())).index.to_numpy().reshape(-1, GENES_PER_PATHWAY)
    sets = dict(zip(_names("SET", len(genes)), genes.tolist(), strict=True))
    return {"assays": assays, "gene_sets": sets}


def scenario(name: str, seed: int, n: int = 150) -> tuple[dict[str, Any], pd.Series]:
    """Return a study of `SCENARIOS`, with two assays on 40 pathways, and its planted labels."""
    rng = np.random.default_rng([seed, SCENARIOS.index(name)])
    shares = [10, 5, 3, 2] if name == "unequal sizes" else [1, 1, 1, 1]
    latent, labels = planted(rng, n, shares, 3.5 if name == "weak signal" else 5)
    if name == "nested groups":
        latent = np.column_stack([latent, 8 * (labels // 2)])
    nuisance = 4 * rng.standard_normal(n) if name == "nuisance axis" else 0.0
    first, second = (assay(rng, latent, 40, 0.5, nuisance) for _ in range(2))
    if name == "noise assay":
        second[:] = rng.normal(8, 3, second.shape)
    elif name == "second assay only":
        first = assay(rng, rng.standard_normal((n, 4)) * [2, 1.5, 1, 1], 40, 0.5)
    return study({"expression": first, "protein": second}), pd.Series(labels, first.columns)


SCENARIOS = [
    "unequal sizes",
    "nested groups",
    "weak signal",
    "noise assay",
    "second assay only",
    "nuisance axis",
]


def _names(prefix: str, count: int) -> list[str]:
    return [f"{prefix}{i:05}" for i in range(count)]


def table(values: np.ndarray) -> pd.DataFrame:
    """Return values with features in rows, under the names that `assay` gives."""
    return pd.DataFrame(values, _names("GENE", len(values)), _names("P", values.shape[1]))


def mutations(rng: Rng, n: int, burden: float = 0.5, n_genes: int = 300) -> pd.DataFrame:
    """Return independent mutations: a few frequent genes, many rare ones, and unequal burdens."""
    rates = np.outer(0.6 / np.arange(1, n_genes + 1) ** 0.6, rng.lognormal(0, burden, n))
    return table((rng.poisson(rates) > 0).astype(int))


def proteomics(rng: Rng, latent: np.ndarray) -> pd.DataFrame:
    """Return intensities whose faint values are missing, more of them in 40% of the runs."""
    levels = assay(rng, latent, 40) + rng.normal(17, 1.7, (40 * GENES_PER_PATHWAY, 1))
    limits = np.where(rng.random(len(latent)) < 0.4, 23.2, 22.0)
    return (2**levels).where(levels + rng.logistic(0, 0.8, levels.shape) > limits)


def remote_minority(rng: Rng, n: int, n_rare: int) -> tuple[pd.DataFrame, np.ndarray]:
    """Return one cloud, with a few patients who are 3 SD away in a quarter of the genes."""
    values, rare = rng.normal(8, 1, (20 * GENES_PER_PATHWAY, n)), rng.permutation(n) < n_rare
    values[::4, rare] += rng.choice([-3, 3], (len(values) // 4, 1))
    return table(values), rare
