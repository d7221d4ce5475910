"""Time maui beside a plain torch loop and mofapy2, on simulated cohorts of the paper's sizes.

Every method fits the same 573 patients on one thread. The likelihood is that of 573 others, and
the AUC comes from the nested SVM on the fitted patients' factors. By default the paper's model and
the plain loop stop after a tenth of their epochs, and mofapy2 is left out.
"""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.special import expit
from threadpoolctl import threadpool_limits

from benchmarks.common import arguments, cpu_timed, show
from raypipe.config import MauiSettings, Settings
from raypipe.data.cohort import Assay, Cohort
from raypipe.embedding.maui import method as maui
from raypipe.embedding.maui.encoder import Projection, TrainingData
from raypipe.embedding.maui.model import VAE, Batch
from raypipe.embedding.maui.training import score
from raypipe.embedding.pca import Preprocessing
from raypipe.evaluation.labels import class_aucs, held_out_decisions
from raypipe.execution.work import InlineEngine, Work
from raypipe.stats.scaling import stratified_folds
from raypipe.storage.records import unnest
from tests.support.maui_reference import mofa_factors, plain_loop

PATIENTS = 573
WIDTHS = {1300: (100, 1000, 200), 6000: (500, 5000, 500)}
KINDS = ("copy_number", "expression", "mutations")


def score_frozen(model: dict[str, np.ndarray], problem: TrainingData) -> tuple[float, float]:
    """Return −log p(x | z) and the KL divergence of any samples, in nats per sample."""
    inputs = Projection(model["centre"], model["axes"]).inputs(problem)
    batch = Batch.of(inputs, problem.targets, problem.binary, "cpu")
    return score(VAE.from_arrays(model), batch)


def simulate(widths: tuple[int, ...], seed: int) -> tuple[Cohort, Cohort, np.ndarray]:
    """Return two cohorts of four overlapping subtypes, and the first one's subtypes.

    Sixty processes of falling strength drive all assays, half through a threshold.
    """
    rng = np.random.default_rng(seed)
    subtypes = rng.choice(4, 2 * PATIENTS, p=[0.15, 0.42, 0.15, 0.28])
    strength = np.arange(1, 61) ** -0.6
    latent = (
        rng.normal(size=(2 * PATIENTS, 60)) + (rng.normal(size=(4, 60)) * strength**0.5)[subtypes]
    )
    latent[:, 1::2] = 1.7 * latent[:, 1::2].clip(0)
    latent = (latent - latent.mean(axis=0)) * strength / np.linalg.norm(strength)
    halves: list[dict[str, Assay]] = [{}, {}]
    for kind, width in zip(KINDS, widths, strict=True):
        signal = 0.8 * latent @ rng.normal(size=(60, width))
        values = signal + rng.normal(size=signal.shape)
        if kind == "mutations":
            values = rng.random(signal.shape) < expit(signal + rng.uniform(-3.5, -1.5, width))
        names = [f"{kind}{i:04}" for i in range(width)]
        genes = pd.DataFrame({"feature": np.arange(width), "gene": names})
        assay = Assay(kind, names, values, np.ones(width, dtype=bool), genes, "simulated")
        for half, part in zip(halves, np.split(values.astype(np.float32), 2), strict=True):
            half[kind] = replace(assay, values=part)
    samples = [f"P{i:03}" for i in range(PATIENTS)]
    return Cohort(samples, halves[0]), Cohort(samples, halves[1]), subtypes[:PATIENTS]


def nested_auc(factors: np.ndarray, subtypes: np.ndarray) -> float:
    """Return the mean AUC over classes, as the evaluation computes it."""
    rng, decisions = np.random.default_rng(0), np.empty((len(subtypes), 4))
    for fold in stratified_folds(subtypes, 10, rng):
        decisions[fold] = held_out_decisions(factors, subtypes, fold, inner_folds=10, rng=rng)
    return class_aucs(decisions, subtypes).mean()


def timed(function: Callable[[], Any], device: str) -> tuple[Any, float]:
    """Return the result and its CPU seconds, or on a GPU its wall seconds."""
    if device == "cpu":
        return cpu_timed(function)
    start = time.perf_counter()
    result = function()
    torch.cuda.synchronize()
    return result, time.perf_counter() - start


def compare(size: int, methods: list[str], epochs: int, seed: int, device: str) -> pd.DataFrame:
    """Return a row for each method."""
    cohort, others, subtypes = simulate(WIDTHS[size], seed)
    own, new = ({k: assay.values for k, assay in c.assays.items()} for c in (cohort, others))
    inputs = Preprocessing.fit(cohort, dict.fromkeys(KINDS, size))

    def tensors(values: dict[str, np.ndarray]) -> list[torch.Tensor]:
        parts = inputs.standardise(values), maui.problem_of(inputs, values).targets
        return [torch.tensor(part, device=device) for part in parts]

    rows = {}
    for method in methods:
        losses = (np.nan, np.nan)
        if method == "plain loop":
            n_binary = int(inputs.fusion.widths[-1])
            plain, seconds = timed(partial(plain_loop, *tensors(own), n_binary, epochs), device)
            factors = plain.mean(plain.encoder(tensors(own)[0])).relu().cpu().numpy()
            losses = tuple(map(float, plain(*tensors(new))))
        elif method == "mofapy2":
            likelihoods = ["gaussian", "gaussian", "bernoulli"]
            factors, seconds = timed(partial(mofa_factors, [*own.values()], likelihoods, 20), "cpu")
        else:
            limit = epochs if method == "paper" else None
            options = MauiSettings(max_features=size, max_epochs=limit)
            settings = Settings.model_validate({"protocol": method, "maui": options})
            work = Work(InlineEngine(device))
            fit, seconds = timed(partial(maui.fit, cohort, settings, work), device)
            factors = maui.transform(fit.model, own).scores
            losses = score_frozen(unnest("vae", fit.model), maui.problem_of(inputs, new))
        rows[method] = {
            "seconds": seconds,
            "factors": factors.shape[1],
            "held-out −ELBO": sum(losses),
            "its reconstruction": losses[0],
            "AUC": nested_auc(factors.astype(float), subtypes),
        }
    table = pd.DataFrame(rows).T
    if "plain loop" in rows:
        table.insert(1, "speed-up", rows["plain loop"]["seconds"] / table["seconds"])
    return table


def main() -> None:
    """Print one table for each size."""
    methods = ["quick", "default", "paper", "plain loop"] + ["mofapy2"] * bool(find_spec("mofapy2"))
    parser = arguments(__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", choices=WIDTHS, default=list(WIDTHS))
    parser.add_argument("--methods", nargs="+", choices=methods, default=methods[:4])
    parser.add_argument(
        "--epochs", type=int, default=60, help="of the paper's model, which has 600"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    torch.set_num_threads(1)
    # The first optimiser and the first search import much, which is not timed.
    maui.fit(simulate((5, 20, 5), 0)[0], Settings(maui=MauiSettings(max_epochs=1)), Work())
    with threadpool_limits(1):
        for size in options.sizes:
            table = compare(size, options.methods, options.epochs, options.seed, options.device)
            show(f"{PATIENTS} × {size}", table.reset_index(names="method").to_dict("records"))


if __name__ == "__main__":
    main()
