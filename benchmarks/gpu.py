"""The stacked kernels on a GPU against one CPU thread, and whether they give the same answer.

The data are simulated here, and only NumPy, SciPy, scikit-learn, pandas and torch are needed.
Agreement is the mean ARI of labels, or the correlation of the autoencoders' held-out errors.
"""

import argparse
import time
from collections.abc import Callable

import numpy as np
import pandas as pd
from sklearn.metrics import adjusted_rand_score

from raypipe.clustering.consensus import draw_subsets, scaled_beta, split_signs
from raypipe.clustering.kmeans import classify, mixture
from raypipe.clustering.snmf import factorise
from raypipe.embedding.pathme.stacks import Hyperparameters, Job, Training
from raypipe.embedding.pathme.training import train
from raypipe.execution.work import one_thread
from raypipe.stats.scaling import directions, standardise
from tests.support.simulations import GENES_PER_PATHWAY, assay, planted

K, PATHWAYS = 5, 200
Kernel = Callable[[str], np.ndarray]


def kernels(n_patients: int, stack: int) -> dict[str, Kernel]:
    """Return each kernel as a function of the device, with `stack` fits."""
    rng = np.random.default_rng(0)
    latent = planted(rng, n_patients, [1] * K, 5)[0]
    genes = standardise(assay(rng, latent, PATHWAYS).to_numpy().T).astype(np.float32)
    matrix, points = split_signs(genes[:, ::GENES_PER_PATHWAY]), directions(latent - latent.mean(0))
    subsets, starts = draw_subsets(rng, stack, n_patients), rng.random((stack, 8, K))
    pathways = np.split(np.arange(genes.shape[1]), PATHWAYS)
    held_out, rest = np.split(np.arange(n_patients), [n_patients // 5])
    settings = Hyperparameters((4,), 32, "adam", 2e-3, 0.9, 1e-5, 0.5)
    jobs = [Job((pathways[i % PATHWAYS],), rest, held_out, settings, 20, i) for i in range(stack)]

    def sparse_nmf(device: str) -> np.ndarray:
        fits = factorise(matrix, K, scaled_beta(matrix), range(stack), device=device)
        return fits.labels(unit_basis=True)

    def mixtures(device: str) -> np.ndarray:
        return classify(points, mixture(points[subsets], starts, device=device)[0])

    def autoencoders(device: str) -> np.ndarray:
        return train([genes], jobs, Training((1.0,), 0), device, keep_weights=False).errors

    return {"sparse NMF": sparse_nmf, "mixtures": mixtures, "autoencoders": autoencoders}


def compare(kernel: Kernel, device: str) -> dict[str, float]:
    kernel(device)  # A device's first use loads its libraries.
    found, clock = [], [time.perf_counter()]
    for where in ("cpu", device):
        found.append(kernel(where))
        clock.append(time.perf_counter())
    cpu, other = np.diff(clock)
    if found[0].ndim == 1:
        agreement = np.corrcoef(found)[0, 1]
    else:
        agreement = np.mean(list(map(adjusted_rand_score, *found)))
    return {"CPU s": cpu, "device s": other, "ratio": cpu / other, "agreement": agreement}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--patients", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--stacks", type=int, nargs="+", default=[250, 2000])
    options = parser.parse_args()
    with one_thread():
        rows = [
            {"patients": n, "stack": stack, "kernel": name, **compare(kernel, options.device)}
            for n in options.patients
            for stack in options.stacks
            for name, kernel in kernels(n, stack).items()
        ]
    print(pd.DataFrame(rows).round(3).to_string(index=False))


if __name__ == "__main__":
    main()
