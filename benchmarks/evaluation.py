"""The level of the tests of survival and of gene sets, and the cost of the evaluation."""

from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.common import arguments, cpu_timed, show
from raypipe.clustering.partition import Assigner, Clustering
from raypipe.config import Settings
from raypipe.config.study import load_study
from raypipe.data.ingest import read_study
from raypipe.data.simulate import simulate
from raypipe.embedding.interface import Embedding
from raypipe.evaluation import stage as evaluate
from raypipe.execution.work import Work, one_thread
from raypipe.explanation.differential import differential, gsea
from raypipe.stats.cox import likelihood_ratio
from raypipe.stats.survival import FollowUp, logrank_test

N_SCORES = 300


def rejections(draws: int) -> list[dict[str, object]]:
    """Test groups of 13, 1, 1 and 91 with 60% censoring and no effect."""
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(4), [13, 1, 1, 91])
    large, found = np.isin(groups, [0, 3]), []
    for _ in range(draws):
        age = rng.normal(size=(106, 1))
        death, lost = rng.exponential(1.5 * np.exp(-0.3 * age[:, 0])), rng.exponential(1, 106)
        outcome = FollowUp(np.minimum(death, lost), death < lost)
        logrank = logrank_test(outcome, groups, permutations=199, rng=rng)
        first = (groups[large, None] == 0).astype(float)
        cox = likelihood_ratio(age[large], first, outcome[large], permutations=99, rng=rng)
        found.append([(test.p_value, test.p_value_asymptotic) for test in (logrank, cox)])
    rates = (np.array(found) <= 0.05).mean(axis=0)
    return [
        {"test": name, "by permutation": rate[0], "by chi-squared": rate[1]}
        for name, rate in zip(("log-rank", "Cox likelihood ratio"), rates, strict=True)
    ]


def gene_sets(data: Path, draws: int) -> list[dict[str, object]]:
    """Test the hallmark sets in breast_scanb: basal against the rest, and the same shuffled."""
    folder = data / "cohorts" / "breast_scanb"
    given = {"assays": {"expression": str(folder / "expression.tsv.gz")}}
    study = load_study(given | {"gene_sets": str(data / "gene_sets" / "hallmark.gmt")})
    cohort, rng = read_study(study, needs_pathways=True).cohort, np.random.default_rng(0)
    classes = pd.read_csv(folder / "clinical.tsv", sep="\t", index_col=0)["truth"][cohort.samples]
    basal, rows = 1 + (classes != "Basal").to_numpy(), []
    shuffled = [rng.permutation(basal) for _ in range(draws)]
    for name, partitions in (("basal", [basal]), ("shuffled", shuffled)):
        tables = []
        for clusters in partitions:
            ranked = differential(cohort, clusters, Work())
            tables += gsea(cohort, clusters, ranked, cohort.gene_sets, 0, Work()).tables.values()
        shares = {
            "sets with p < 0.05": np.mean([(t["p_value"] < 0.05).mean() for t in tables]),
            "draws with any q < 0.05": np.mean([(t["q_value"] < 0.05).any() for t in tables]),
        }
        rows.append({"classes": name, "draws": len(partitions), **shares})
    return rows


def inputs_of(n_samples: int) -> evaluate.Inputs:
    """Return a simulated cohort with its planted clusters, and genes as stand-ins for scores."""
    simulation = simulate(n_samples=n_samples, separation=4)
    read = read_study(load_study(simulation.study()), needs_pathways=False)
    scores = pd.DataFrame(read.cohort.assays["expression"].values[:, :N_SCORES]).add_prefix("LF")
    scores.insert(0, "sample", read.cohort.samples)
    labels = simulation.clinical["subtype"].str[1:].to_numpy(int)
    clusters = scores[["sample"]].assign(cluster=labels)
    unused = Assigner(*np.zeros((5, 0)))
    clustering = Clustering(clusters, unused, [4], labels[None])
    return evaluate.Inputs(read.cohort, Embedding(scores, np.zeros(0)), clustering, read.outcomes)


def cost(n_samples: int) -> dict[str, float]:
    """Time the whole stage, with one label and one endpoint."""
    inputs, row = inputs_of(n_samples), {"patients": float(n_samples)}
    for protocol in ("quick", "default"):
        settings = Settings.model_validate({"method": "pca", "protocol": protocol})
        row[protocol] = round(cpu_timed(evaluate.run, inputs, settings, Work())[1], 1)
    return row


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--draws", type=int, default=4000)
    parser.add_argument("--patients", type=int, nargs="*", default=[100, 1000, 10_000])
    options = parser.parse_args()
    with one_thread():
        if options.draws:
            show("Rejected at 0.05", rejections(options.draws))
            show("Gene sets", gene_sets(options.data, max(1, options.draws // 40)))
        if options.patients:
            show("CPU seconds", [cost(n) for n in options.patients])


if __name__ == "__main__":
    main()
