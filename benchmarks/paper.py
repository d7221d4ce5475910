"""The complete `protocol: paper` on `lusc` at one β, against R's NMF and a plain torch loop.

raypipe runs all of it on one thread, report included. The other side repeats a random sample of
the search's fits, and for each k one factorisation of permuted scores, as 40 in 41 are. Its total
is extrapolated, and leaves out the final fits and everything after the factorisations. The run is
also replayed on more cores, as `benchmarks.replay` does.
"""

import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import raypipe
from benchmarks import replay
from benchmarks.autoencoders import plain
from benchmarks.common import arguments, cpu_timed, show
from raypipe.clustering.clusterers import effort
from raypipe.clustering.consensus import split_signs
from raypipe.config.study import load_study
from raypipe.data.cohort import Cohort
from raypipe.embedding.pathme.tasks import PathwayData
from raypipe.execution.work import one_thread
from tests.support.public_studies import study
from tests.support.r import snmf_in_r

SETTINGS = {"protocol": "paper", "beta": 0.01}


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--plain", type=int, default=40, help="fits to run plainly")
    options, rng = parser.parse_args(), np.random.default_rng(0)
    lusc, started = study(options.data, "lusc"), time.perf_counter()
    settings = load_study(lusc, SETTINGS)
    with tempfile.TemporaryDirectory() as folder:
        nodes, ours = cpu_timed(replay.trace_run, lusc, Path(folder), SETTINGS)
        print(f"{ours:.0f} CPU seconds, {time.perf_counter() - started:.0f} on the clock.")
        print((result := raypipe.load(folder)).summary["verdict_text"])
        replay.report(nodes, replay.ray_costs())

        problem = PathwayData.of(
            Cohort.from_parts(result.version.artifact("cohort").read()), settings
        )
        searched = result.table("search")
        jobs = [
            problem.validation(row["study"], row, rng.integers(settings.pathme.folds))
            for row in searched.sample(options.plain, random_state=rng).to_dict("records")
        ]
        with one_thread():
            fits = [plain(problem, job)[1] for job in jobs]

        profiles = result.version.artifact("embedding").read()["profiles"]
        path = Path(folder) / "permuted.tsv"
        pd.DataFrame(split_signs(rng.permuted(profiles, axis=0)).T).to_csv(path, sep="\t")
        ks = range(2, settings.k_max + 1)
        factorisations = [snmf_in_r(str(path), k, SETTINGS["beta"], 1)[0, 0] for k in ks]

    runs, permutations = effort(settings)
    counts = len(searched) * settings.pathme.folds, len(ks) * runs * (1 + permutations)
    rows = [
        {"work": name, "count": count, "sampled": len(seconds), "mean s": np.mean(seconds)}
        | {"hours": count * np.mean(seconds) / 3600}
        for name, count, seconds in zip(("torch", "R"), counts, (fits, factorisations), strict=True)
    ]
    show("The plain side, in CPU time", rows)
    print(f"Ratio: {sum(row['hours'] for row in rows) * 3600 / ours:.0f}")


if __name__ == "__main__":
    main()
