"""What the benchmarks share: the public cohorts as studies, and a clock."""

import argparse
import platform
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd

from raypipe.clustering import stage as cluster
from raypipe.clustering.partition import Clustering
from raypipe.config.study import load_study
from raypipe.data.ingest import read_study
from raypipe.embedding import stage as embed
from raypipe.execution.work import Work, one_thread

T = TypeVar("T")


def arguments(description: str | None, *, engine: bool = False) -> argparse.ArgumentParser:
    """Return a parser that knows ``--data`` and, if asked, ``--engine``."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    if engine:
        parser.add_argument("--engine", choices=["ray", "inline"], default="ray")
    return parser


@contextmanager
def engine(options: argparse.Namespace) -> Iterator[Work]:
    """Yield where to do a benchmark's items: here, or on Ray, which in a job is the cluster."""
    if options.engine == "inline":
        with one_thread():
            yield Work()
        return
    from raypipe.execution.ray.actors import ray_session
    from raypipe.execution.ray.tasks import RayEngine

    with ray_session(None):
        yield Work(RayEngine(1024))


def discover(study: dict[str, Any], **settings: Any) -> tuple[Clustering, cluster.Inputs]:
    """Read, embed and cluster a study as a run does. Return the clustering and its inputs."""
    loaded = load_study(study, settings)
    cohort = read_study(loaded, needs_pathways=True).cohort
    inputs = cluster.Inputs(embed.embed(cohort, loaded, Work()), cohort)
    return cluster.run(inputs, loaded, Work()), inputs


def cpu_timed(function: Callable[..., T], *args: Any, **kwargs: Any) -> tuple[T, float]:
    """Return what `function` returns, and the CPU seconds that it took."""
    started = time.process_time()
    return function(*args, **kwargs), time.process_time() - started


def gemm_rate() -> float:
    """Return the FLOP/s of torch's product of large float32 matrices, on one thread."""
    import torch

    matrix = torch.randn(1024, 1024)
    with one_thread():
        return 2 * 1024**3 / min(cpu_timed(torch.mm, matrix, matrix)[1] for _ in range(10))


def show(title: str, rows: list[dict[str, Any]]) -> None:
    """Print a table of measurements."""
    table = pd.DataFrame(rows).to_string(index=False, float_format="{:.7g}".format)
    print(f"\n{title} ({platform.machine()}, Python {platform.python_version()})\n{table}")
