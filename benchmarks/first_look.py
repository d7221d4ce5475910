"""`protocol: quick`, inline, against mofapy2 and consensus k-means in scikit-learn, on one thread.

raypipe's time is a whole run, from the files to the report. The other side starts from the cohort
as read, and ends with a partition for each k. A first pass on each side is not timed, which leaves
out the imports.
"""

import tempfile
from typing import Any

import numpy as np
from sklearn.cluster import AgglomerativeClustering, KMeans

import raypipe
from benchmarks import peers
from benchmarks.common import arguments, cpu_timed, show
from raypipe.config.study import load_study
from raypipe.data.ingest import read_study
from raypipe.execution.work import one_thread
from tests.support.maui_reference import mofa_factors
from tests.support.public_studies import labelled

SHARE = 0.8


def consensus_k_means(points: np.ndarray, k: int, resamples: int) -> np.ndarray:
    """Cut the share of resamples in which two patients fall together, by average linkage."""
    rng, n = np.random.default_rng(k), len(points)
    together, drawn = np.zeros((n, n)), np.zeros((n, n))
    for seed in range(resamples):
        rows = rng.choice(n, round(SHARE * n), replace=False)
        labels = KMeans(k, n_init=1, random_state=seed).fit_predict(points[rows])
        together[np.ix_(rows, rows)] += labels[:, None] == labels
        drawn[np.ix_(rows, rows)] += 1
    linkage = AgglomerativeClustering(k, metric="precomputed", linkage="average")
    return linkage.fit_predict(1 - together / drawn)


def ours(study: dict[str, Any], method: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        raypipe.run(study, folder, quiet=True, method=method, protocol="quick", engine="inline")


def theirs(assays: list[np.ndarray], resamples: int) -> None:
    factors = mofa_factors(assays, ["gaussian"] * len(assays), peers.DIMENSIONS)
    for k in peers.KS:
        consensus_k_means(factors, k, resamples)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--resamples", type=int, default=1000)
    options = parser.parse_args()
    studies, rows = labelled(options.data), []
    for cohort, method in (("brca", "maui"), ("crc", "pathme")):
        study = studies[cohort]
        assays = peers.views(read_study(load_study(study), needs_pathways=False).cohort)
        with one_thread():
            if not rows:
                ours(study, method)
                theirs([values[:30, :50] for values in assays], 20)
            own = cpu_timed(ours, study, method)[1]
            other = cpu_timed(theirs, assays, options.resamples)[1]
        times = {"raypipe": own, "mofapy2 and k-means": other, "share": own / other}
        rows.append(
            {"cohort": cohort, "method": method} | {n: round(t, 2) for n, t in times.items()}
        )
    show("CPU seconds", rows)


if __name__ == "__main__":
    main()
