"""Run a grid of simulated cohorts, methods and seeds side by side on one Ray cluster.

Each run has a folder of its own under --out, so a sweep that is submitted again resumes. The table
of agreement with the planted subtypes is written to sweep.tsv there.
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from typing import Any

import pandas as pd

import raypipe
from raypipe.data.simulate import simulate
from raypipe.execution.ray.actors import ray_session
from raypipe.storage.encoding import to_tsv
from raypipe.storage.location import Location


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", required=True, type=Location.of)
    parser.add_argument("--patients", nargs="+", type=int, default=[100, 300, 1000])
    parser.add_argument("--methods", nargs="+", default=["pathme", "maui", "pca"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--pathways", type=int, default=200)
    parser.add_argument("--separation", type=float, default=5)
    parser.add_argument("--protocol", default="default")
    parser.add_argument("--at-once", type=int, default=4, help="each takes 1.5 GiB on the head")
    options = parser.parse_args()

    def run(patients: int, method: str, seed: int) -> dict[str, Any]:
        cohort = simulate(patients, 4, options.pathways, options.separation, seed)
        name = f"{patients}x{options.pathways}-{options.separation:g}sd-{method}-{seed}"
        settings = {"method": method, "protocol": options.protocol, "seed": seed}
        started = time.perf_counter()
        found = raypipe.run(cohort.study(), options.out.child(name).uri, quiet=True, **settings)
        seconds, ari = time.perf_counter() - started, found.summary["labels"]["subtype"]["ari"]
        row = {"patients": patients, **settings, "k": found.summary["k"], "ari": ari}
        print(row, f"{seconds:.0f} s", flush=True)
        return {**row, "seconds": seconds}

    grid = product(options.patients, options.methods, range(options.seeds))
    with ray_session(None), ThreadPoolExecutor(options.at_once) as pool:
        table = pd.DataFrame(pool.map(lambda point: run(*point), grid))
    options.out.write("sweep.tsv", to_tsv(table))


if __name__ == "__main__":
    main()
