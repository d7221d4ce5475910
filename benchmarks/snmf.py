"""Stacked sparse NMF against R's NMF and scikit-learn's, per run and on one thread.

The matrix is PathME's published colorectal scores, 212 pathways by 294 patients. R needs Debian's
r-cran-nmf. scikit-learn minimises the plain squared error, and runs with its own defaults.
"""

import warnings

import numpy as np
import pandas as pd
from sklearn.decomposition import NMF
from sklearn.exceptions import ConvergenceWarning
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.common import arguments, cpu_timed, gemm_rate, show
from raypipe.clustering.snmf import factorise
from raypipe.execution.work import one_thread
from tests.support.r import snmf_in_r

BETA, RUNS, STACK = 0.008, 500, 250


def stacked(matrix: np.ndarray, k: int) -> np.ndarray:
    starts = range(0, RUNS, STACK)
    return np.concatenate(
        [factorise(matrix, k, BETA, range(s, s + STACK)).objective for s in starts]
    )


def in_scikit_learn(matrix: np.ndarray, k: int, runs: int) -> None:
    for seed in range(runs):
        NMF(k, init="random", random_state=seed).fit(matrix)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--r-runs", type=int, default=5)
    options = parser.parse_args()
    path = str(options.data / "pathme_scores" / "crc_scores.tsv.gz")
    matrix = pd.read_csv(path, sep="\t", index_col=0).to_numpy().T
    warnings.simplefilter("ignore", ConvergenceWarning)
    rows = []
    for k in (2, 5, 9):
        with one_thread():
            objectives, ours = cpu_timed(stacked, matrix, k)
            theirs = cpu_timed(in_scikit_learn, matrix, k, 100)[1] / 100
            with FlopCounterMode(display=False) as products:
                stacked(matrix, k)
        seconds, reference = snmf_in_r(path, k, BETA, options.r_runs).T
        rows.append(
            {
                "k": k,
                "stacked ms": round(1e3 * ours / RUNS, 2),
                "% of GEMM": round(100 * products.get_total_flops() / ours / gemm_rate()),
                "R ms": round(1e3 * seconds.mean()),
                "ratio to R": round(seconds.mean() / ours * RUNS),
                "scikit-learn ms": round(1e3 * theirs, 1),
                "ratio to scikit-learn": round(theirs / ours * RUNS, 1),
                "best": objectives.min(),
                "R best": reference.min(),
                "median": np.median(objectives),
                "R median": np.median(reference),
            }
        )
    show("Sparse NMF, CPU time per run and objective", rows)


if __name__ == "__main__":
    main()
