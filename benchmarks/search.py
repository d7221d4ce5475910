"""The held-out error that each protocol's autoencoders reach, and what it costs.

A fifth of the patients are set aside before any search. Each protocol then searches and fits on the
rest, and is scored on those that were set aside. The row `random` is the default with every
proposal drawn at random, at the same budget. `paper` takes minutes, and so a sample of pathways:

    python -m benchmarks.search --cohorts lusc --protocols default paper --every 12
"""

from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.common import arguments, cpu_timed, show
from raypipe.config.study import load_study
from raypipe.data.ingest import read_study
from raypipe.embedding.pathme.method import choose
from raypipe.embedding.pathme.model import AutoencoderStack
from raypipe.embedding.pathme.stacks import plan_stacks
from raypipe.embedding.pathme.tasks import PathwayData
from raypipe.embedding.pathme.training import gather, train
from raypipe.embedding.search import Evaluation, Point, Study, propose
from raypipe.execution.work import Work, one_thread
from tests.support.public_studies import cohorts, study


def errors_on(whole: PathwayData, n_known: int) -> np.ndarray:
    """Return each pathway's error on the samples after the first `n_known`."""
    problem = replace(whole, values=[values[:n_known] for values in whole.values])
    points, _ = choose(problem, Work())
    jobs = [problem.final(name, points[name]) for name in problem.pathways]
    unseen, errors = np.arange(n_known, len(whole.values[0])), np.empty(len(jobs))
    weights = torch.tensor(problem.training.assay_weights)
    for members in plan_stacks(jobs, problem.memory_bytes):
        stack = train(problem.values, [jobs[i] for i in members], problem.training).stack
        scored = [replace(jobs[i], monitor=unseen) for i in members]
        with torch.inference_mode():
            layout, _, table = gather(whole.values, scored, problem.training)
            total = layout.total_squares(layout.values(table)) @ weights
            errors[members] = (
                AutoencoderStack(layout, stack.parameters).squared_errors(table) @ weights / total
            )
    return errors


def at_random(study: Study, history: list[Evaluation], n: int) -> list[Point]:
    """Propose every round as the first is proposed."""
    first = None if history else study.first
    return propose(study._replace(seed=study.seed + len(history), first=first), [], n)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--cohorts", nargs="+", default=["lusc", "crc", "tcga_esca", "tcga_lung"])
    parser.add_argument("--protocols", nargs="+", default=["default", "random", "quick"])
    parser.add_argument("--every", type=int, default=1, help="take every n-th pathway")
    parser.add_argument("--seed", type=int, default=0, help="of the split and the search")
    options = parser.parse_args()
    rows = []
    for name in options.cohorts:
        source = cohorts(options.data).get(name) or study(options.data, name)
        cohort = read_study(load_study(source), needs_pathways=True).cohort
        cohort = replace(cohort, pathways=dict(list(cohort.pathways.items())[:: options.every]))
        order, errors = np.random.default_rng(options.seed).permutation(len(cohort.samples)), {}
        for protocol in options.protocols:
            settings = {"protocol": protocol.replace("random", "default"), "seed": options.seed}
            problem = PathwayData.of(cohort, load_study(source, settings))
            blind = patch("raypipe.embedding.search.propose", at_random)
            problem = replace(problem, values=[values[order] for values in problem.values])
            with one_thread(), blind if protocol == "random" else nullcontext():
                errors[protocol], seconds = cpu_timed(errors_on, problem, len(order) * 4 // 5)
            excess = errors[protocol] - errors[options.protocols[0]]
            rows.append(
                {
                    "cohort": name,
                    "protocol": protocol,
                    "pathways": len(excess),
                    "error": round(errors[protocol].mean(), 4),
                    f"less {options.protocols[0]}'s": round(excess.mean(), 4),
                    "standard error": round(excess.std(ddof=1) / len(excess) ** 0.5, 4),
                    "CPU s": round(seconds, 1),
                }
            )
    show("Reconstruction error on unseen patients, where the mean scores 1", rows)


if __name__ == "__main__":
    main()
