"""Score raypipe and its peers on the labelled cohorts, none of which they are told the labels of.

Every third of the 37 cohorts, by name, was set aside before the method was designed. Class recovery
is the mean, over the known classes, of the best F1 among the groups on offer. Time is
CPU seconds from the cohort as read to the clusters.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.metrics import adjusted_rand_score

from benchmarks import peers
from benchmarks.common import arguments, cpu_timed, engine
from raypipe.clustering import stage as cluster
from raypipe.clustering.partition import Clustering
from raypipe.clustering.verdict import Technical
from raypipe.config import Settings
from raypipe.config.study import load_study
from raypipe.data.ingest import read_study
from raypipe.embedding.stage import embed
from raypipe.execution.work import Work
from tests.support.public_studies import cohorts, labelled

OURS, MEASURES, CLEAR_WIN = "raypipe", ["ARI, k given", "ARI, k chosen", "recovery"], 0.2


class Options(NamedTuple):
    data: Path
    settings: Settings
    peers: list[str]


class Scores(NamedTuple):
    table: pd.DataFrame


def recovery(paths: np.ndarray, truth: np.ndarray) -> float:
    """Return the class recovery of a tree, given as each patient's path such as ``2.1``."""
    parts = pd.Series(paths).astype(str).str.split(".")
    nodes = parts.map(lambda path: [".".join(path[: i + 1]) for i in range(len(path))]).explode()
    shared = pd.crosstab(nodes.to_numpy(), truth[nodes.index]).to_numpy()
    return float((2 * shared / (shared.sum(axis=1)[:, None] + np.bincount(truth))).max(0).mean())


def score(options: Options, name: str, device: str) -> Scores:
    """Return a row for each method on one cohort."""
    study = (cohorts(options.data) | labelled(options.data))[name]
    read = read_study(load_study(study), needs_pathways="gene_sets" in study)
    cohort, settings = read.cohort, options.settings
    truth = pd.factorize(read.outcomes.clinical[study["labels"][0]][cohort.samples])[0]
    known, k = truth >= 0, int(truth.max() + 1)
    if settings.method == "auto" and not cohort.pathways:
        settings = settings.model_copy(update={"method": "maui", "consensus": True})

    def discover() -> tuple[cluster.Inputs, Clustering]:
        technical = Technical.of(read.outcomes, cohort.samples)
        inputs = cluster.Inputs(embed(cohort, settings, Work()), cohort, technical=technical)
        return inputs, cluster.run(inputs, settings, Work())

    (inputs, found), seconds = cpu_timed(discover)
    if (given := found.findings.tables["levels"].get(f"k{k}")) is None:
        given = cluster.run_flat(inputs, settings.model_copy(update={"k": k}), Work()).labels
    answers = {OURS: (given, found.labels, found.clusters["subgroup"], seconds)}
    for title in options.peers:
        (cut, chosen), seconds = cpu_timed(peers.PEERS[title], peers.views(cohort), settings.seed)
        answers[title] = cut(k), cut(chosen), cut(chosen), seconds
    rows = [
        {
            "cohort": name,
            "method": title,
            "ARI, k given": adjusted_rand_score(truth[known], np.asarray(given)[known]),
            "ARI, k chosen": adjusted_rand_score(truth[known], chosen[known]),
            "recovery": recovery(np.asarray(paths)[known], truth[known]),
            "k": len(set(chosen)),
            "verdict": found.findings.summary["verdict"] if title == OURS else "",
            "seconds": seconds,
        }
        for title, (given, chosen, paths, seconds) in answers.items()
    ]
    return Scores(pd.DataFrame(rows))


def summarise(runs: pd.DataFrame) -> pd.DataFrame:
    """Return each method's mean and our lead over the best peer, with their standard errors."""
    columns = {}
    for measure in MEASURES:
        table = runs.pivot(index="cohort", columns="method", values=measure)
        others = table.drop(columns=OURS)
        if others.size:
            table["lead"] = table[OURS] - others[others.mean().idxmax()]
        columns[measure] = table.mean().map("{:.3f}".format) + table.sem().map(" ± {:.3f}".format)
        losses = table.index[others.max(axis=1) > table[OURS] + CLEAR_WIN]
        columns[measure][f"a peer wins by over {CLEAR_WIN}"] = ", ".join(losses)
    return pd.DataFrame(columns)


def main() -> None:
    """Print every cohort's figures, and the means of each part."""
    parser = arguments(__doc__, engine=True)
    parser.add_argument("--parts", nargs="+", default=["development", "set aside", "small"])
    parser.add_argument("--peers", nargs="*", choices=list(peers.PEERS), default=list(peers.PEERS))
    parser.add_argument("--method", default="auto")
    parser.add_argument("--protocol", default="quick")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    names = list(cohorts(given.data))
    parts = {
        "development": [name for name in names if name not in names[2::3]],
        "set aside": names[2::3],
        "small": list(labelled(given.data)),
    }
    settings = Settings(method=given.method, protocol=given.protocol, seed=given.seed)
    options, found = Options(given.data.resolve(), settings, given.peers), []
    with engine(given) as work:
        for part in given.parts:
            found.append(
                pd.concat([one.table for one in work.map(part, score, options, parts[part])])
            )
            print(f"\n{part}\n{found[-1].round(3).to_string(index=False)}")
            print(summarise(found[-1]).to_string(), flush=True)
    runs = pd.concat(found)
    if (chosen := runs["cohort"].isin(names)).any():
        print(f"\nall but the small ones\n{summarise(runs[chosen]).to_string()}")


if __name__ == "__main__":
    main()
