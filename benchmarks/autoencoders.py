"""Stacked autoencoder training against a plain torch loop over the same models, on one thread.

The models are the first round of a real search: the default's, or the paper's on a few pathways of
every size, which draws at random from the whole space. Both sides start from the same weights
and follow the same stopping rule, with their own batches and dropout. The stacked time includes
making the starting weights, and the plain time does not.
"""

import numpy as np
import torch

from benchmarks.common import arguments, cpu_timed, gemm_rate, show
from raypipe.config.study import load_study
from raypipe.data.ingest import read_study
from raypipe.embedding.pathme.method import Band, jobs_of, plan_bands, study_of
from raypipe.embedding.pathme.stacks import Job, plan_stacks
from raypipe.embedding.pathme.tasks import PathwayData
from raypipe.embedding.pathme.training import gather, loss_of, start, train
from raypipe.embedding.search import propose
from raypipe.execution.work import one_thread
from tests.support.plain_autoencoder import PlainAutoencoder, train_plainly
from tests.support.public_studies import study

_PAPER_EVERY = 10


def operations(job: Job, n_epochs: int) -> int:
    """Count the matrix products of a fit: five in a step, two in a validation."""
    weights = sum(len(f) * h for f, h in zip(job.features, job.settings.units, strict=True))
    trained = n_epochs * (len(job.train) // job.batch_size) * job.batch_size
    return 2 * weights * (5 * trained + 2 * (n_epochs + 1) * len(job.monitor))


def stacked(problem: PathwayData, jobs: list[Job]) -> tuple[np.ndarray, int]:
    """Return each job's held-out error, and the operations of all."""
    errors, total = np.empty(len(jobs)), 0
    for members in plan_stacks(jobs, problem.memory_bytes):
        stack = [jobs[i] for i in members]
        trained = train(problem.values, stack, problem.training, keep_weights=False)
        errors[members] = trained.errors
        total += sum(map(operations, stack, (~np.isnan(trained.curves[:, 1:])).sum(axis=1)))
    return errors, total


def plain(problem: PathwayData, job: Job) -> tuple[float, float]:
    """Return the held-out error of one plain fit, and its CPU seconds."""
    layout, batch, _ = gather(problem.values, [job], problem.training)
    loss = loss_of([job], layout, batch, problem.training)
    model = PlainAutoencoder(job)
    stack = start([job], layout, batch, loss, problem.training)
    model.load_state_dict(model.counterparts(stack, 0), strict=False)
    return cpu_timed(train_plainly, model, problem.values, job, problem.training)


def compare(problem: PathwayData, bands: list[Band], n_plain: int) -> dict[str, float]:
    """Fit the first round of some bands stacked, and about `n_plain` of its fits plainly."""
    size = problem.settings.preset.pathme_round_size
    points = [
        (band, point) for band in bands for point in propose(study_of(problem, band), [], size)
    ]
    jobs = [job for band, point in points for job in jobs_of(problem, band, point)]
    (errors, total), seconds = cpu_timed(stacked, problem, jobs)
    by_steps = np.argsort([job.batch_size for job in jobs], kind="stable")
    sample = [part[len(part) // 2] for part in np.array_split(by_steps, min(n_plain, len(jobs)))]
    plain_error, plain_seconds = np.mean([plain(problem, jobs[i]) for i in sample], axis=0)
    return {
        "fits": len(jobs),
        "plain fits": len(sample),
        "plain ms": round(1e3 * plain_seconds, 1),
        "stacked ms": round(1e3 * seconds / len(jobs), 2),
        "ratio": round(plain_seconds * len(jobs) / seconds, 1),
        "GFLOP/s": round(total / seconds / 1e9, 1),
        "% of GEMM": round(100 * total / seconds / gemm_rate(), 1),
        "plain error": round(plain_error, 4),
        "stacked error": round(errors[sample].mean(), 4),
    }


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--plain", type=int, default=10, help="fits of each pool to run plainly")
    parser.add_argument("--cohorts", nargs="+", choices=["lusc", "crc"], default=["lusc"])
    options = parser.parse_args()
    torch.manual_seed(0)
    rows = []
    for cohort in options.cohorts:
        read = read_study(load_study(study(options.data, cohort)), needs_pathways=True).cohort
        for protocol in ("default", "paper"):
            settings = load_study(study(options.data, cohort), {"protocol": protocol})
            problem = PathwayData.of(read, settings).for_search()
            bands = [one for group in plan_bands(problem) for one in group]
            with one_thread():
                found = compare(
                    problem, bands[::_PAPER_EVERY] if protocol == "paper" else bands, options.plain
                )
            rows.append({"cohort": cohort, "protocol": protocol, **found})
    show(f"CPU time per fit, where large products reach {gemm_rate() / 1e9:.0f} GFLOP/s", rows)


if __name__ == "__main__":
    main()
