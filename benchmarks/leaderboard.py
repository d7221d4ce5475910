"""Score raypipe's methods and its peers on every labelled cohort, and on simulations.

A cell is the mean over seeds. Stability is the mean ARI between seeds with k chosen, on the same
patients. Time is CPU seconds from the cohort as read to the clusters with k chosen.
"""

from itertools import combinations, product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import adjusted_rand_score

from benchmarks import peers, simulations
from benchmarks.common import arguments, cpu_timed, engine
from benchmarks.labelled import FOUR, labelled
from raypipe.clustering import stage as cluster
from raypipe.config import Settings
from raypipe.config.study import load_study
from raypipe.data.cohort import Cohort
from raypipe.data.ingest import read_study
from raypipe.embedding import stage as embed
from raypipe.embedding import stage as joint
from raypipe.embedding.interface import Embedded
from raypipe.embedding.stage import METHODS
from raypipe.execution.work import Result, Work

Row = dict[str, Any]


def read(data: Path, name: str) -> tuple[Cohort, np.ndarray]:
    """Return a cohort and its classes, from 0, with −1 where there is none."""
    simulated = name in simulations.SCENARIOS
    study, truth = simulations.scenario(name, 100) if simulated else (labelled(data)[name], None)
    found = read_study(load_study(study), needs_pathways=True, may_lack=True)
    truth = truth if simulated else found.outcomes.clinical[study["labels"][0]]
    return found.cohort, pd.factorize(truth[found.cohort.samples])[0]


def ours(cohort: Cohort, k: int, seed: int, protocol: str) -> list[Row]:
    """Run each method, and the default on the same fits, as it would make them itself."""
    inputs, base = {"cohort": cohort.to_parts()}, {"seed": seed, "protocol": protocol}
    usable = [name for name in METHODS if cohort.pathways or not METHODS[name].needs_pathways]
    fits = {m: cpu_timed(embed.run, inputs, Settings(method=m, **base), Work()) for m in usable}
    rows = []
    default = [name for name in Settings().methods if name in usable]
    for title, methods in {"default": default, **{name: [name] for name in usable}}.items():
        parts = [fits[name][0]["profiles"] for name in methods]
        profiles = np.hstack([part * joint.weight(part) for part in parts])
        embedded = Embedded(list(map(str, range(profiles.shape[1]))), profiles, profiles)
        widths = {name: part.shape[1] for name, part in zip(methods, parts, strict=True)}
        given = {
            **inputs,
            "embedding": embed.parts_of(cohort.samples, embedded) | {"widths": widths},
        }
        found, seconds = cpu_timed(cluster.run, given, Settings(method=methods, **base), Work())
        fixed = cluster.run(given, Settings(method=methods, k=k, permutations=0, **base), Work())
        rows.append(
            {
                "method": title,
                "given": fixed["clusters"]["cluster"].tolist(),
                "chosen": found["clusters"]["cluster"].tolist(),
                "verdict": found["summary"]["verdict"],
                "seconds": seconds + sum(fits[name][1] for name in methods),
            }
        )
    return rows


def theirs(cohort: Cohort, k: int, seed: int) -> list[Row]:
    """Run each peer."""
    rows, assays = [], peers.views(cohort)
    for title, peer in peers.PEERS.items():
        (cut, chosen), seconds = cpu_timed(peer, assays, seed)
        labels = {"given": cut(k).tolist(), "chosen": cut(chosen).tolist()}
        rows.append({"method": title, **labels, "verdict": "", "seconds": seconds})
    return rows


def score(shared: tuple[Path, str, bool], item: tuple[str, int], device: str) -> Result:
    """Return every method's result on one cohort with one seed."""
    (data, protocol, with_peers), (name, seed) = shared, item
    cohort, truth = read(data, name)
    known, k = truth >= 0, int(truth.max() + 1)
    rows = ours(cohort, k, seed, protocol) + (theirs(cohort, k, seed) if with_peers else [])
    for row, how in product(rows, ("given", "chosen")):
        row[f"ARI, k {how}"] = adjusted_rand_score(truth[known], np.array(row[how])[known])
    return {"rows": [{"cohort": name, "k": len(set(row["chosen"])), **row} for row in rows]}


def _between_seeds(partitions: pd.Series) -> float:
    return float(np.mean([adjusted_rand_score(*pair) for pair in combinations(partitions, 2)]))


def main() -> None:
    """Print a table for each measure."""
    parser = arguments(__doc__, engine=True)
    parser.add_argument("--cohorts", nargs="+")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--protocol", default="default")
    parser.add_argument("--no-peers", action="store_true")
    options = parser.parse_args()
    names = options.cohorts or [*labelled(options.data), *simulations.SCENARIOS]
    shared = options.data.resolve(), options.protocol, not options.no_peers
    with engine(options) as work:
        results = work.map("cohorts", score, shared, list(product(names, range(options.seeds))))
    runs = pd.DataFrame(row for result in results for row in result["rows"])
    cells = runs.groupby(["cohort", "method"], sort=False)
    tables = {name: cells[name].mean() for name in ("ARI, k given", "ARI, k chosen", "seconds")}
    tables["stability"] = cells["chosen"].agg(_between_seeds)
    for title, values in tables.items():
        table = values.unstack(sort=False)
        table.loc["mean of the four"] = table.reindex(FOUR).mean(skipna=False)
        print(f"\n{title}\n{table.round(2).to_string()}")
    runs["choice"] = runs["k"].astype(str) + runs["verdict"].str[:1]
    choices = runs.groupby(["cohort", "method"], sort=False)["choice"].agg(" ".join)
    print(f"\nk and verdict by seed\n{choices.unstack(sort=False).to_string()}")


if __name__ == "__main__":
    main()
