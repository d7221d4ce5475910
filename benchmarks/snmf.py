"""Stacked sparse NMF against R's NMF and scikit-learn's, per run and on one thread.

The matrix is PathME's published colorectal scores, 212 pathways by 294 patients. R needs Debian's
r-cran-nmf. scikit-learn minimises the plain squared error, and runs with its own defaults.
raypipe's time is that of 500 runs over 500, so it includes what merging the runs that meet saves.
"""

import warnings

import numpy as np
import pandas as pd
from sklearn.decomposition import NMF
from sklearn.exceptions import ConvergenceWarning

from benchmarks.common import arguments, cpu_timed, show
from raypipe.clustering.snmf import factorise
from raypipe.execution.work import one_thread
from tests.support.r import snmf_in_r

BETA, RUNS = 0.008, 500


def in_scikit_learn(matrix: np.ndarray, k: int, runs: int) -> None:
    for seed in range(runs):
        NMF(k, init="random", random_state=seed).fit(matrix)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--r-runs", type=int, default=2)
    parser.add_argument("--ks", type=int, nargs="+", default=[2, 5, 9])
    options = parser.parse_args()
    path = str(options.data / "pathme_scores" / "crc_scores.tsv.gz")
    matrix = pd.read_csv(path, sep="\t", index_col=0).to_numpy().T
    warnings.simplefilter("ignore", ConvergenceWarning)
    rows = []
    for k in options.ks:
        with one_thread():
            fits, ours = cpu_timed(factorise, matrix, k, BETA, range(RUNS))
            theirs = cpu_timed(in_scikit_learn, matrix, k, 100)[1] / 100
        seconds, reference = snmf_in_r(path, k, BETA, options.r_runs).T
        rows.append(
            {
                "k": k,
                "stacked ms": round(1e3 * ours / RUNS, 2),
                "R ms": round(1e3 * seconds.mean()),
                "ratio to R": round(seconds.mean() / ours * RUNS),
                "scikit-learn ms": round(1e3 * theirs, 1),
                "ratio to scikit-learn": round(theirs / ours * RUNS, 1),
                "best": fits.objective.min(),
                "R best": reference.min(),
                "median": np.median(fits.objective),
                "R median": np.median(reference),
            }
        )
    show("Sparse NMF, CPU time per run and objective", rows)


if __name__ == "__main__":
    main()
