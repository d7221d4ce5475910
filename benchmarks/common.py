"""What the benchmarks share: the public cohorts as studies, and a clock."""

import argparse
import json
import platform
import sys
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
from raypipe.data.simulate import simulate
from raypipe.embedding import stage as embed
from raypipe.execution.work import Work, one_thread
from tests.support import public_studies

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


def command(out: Path, *words: object, **settings: Any) -> list[str]:
    """Return a call of the command line."""
    overrides = [word for pair in settings.items() for word in ("--set", "{}={}".format(*pair))]
    return [sys.executable, "-m", "raypipe", *map(str, words), "--out", str(out), *overrides]


def study_file(data: Path, cohort: str, folder: Path) -> str:
    """Return the study file of a public cohort, or of a simulated one such as ``500x200``."""
    if Path(cohort).is_file():
        return cohort
    (folder := folder / cohort).mkdir()
    if cohort in ("lusc", "crc"):
        study = public_studies.study(data, cohort)
    elif not cohort[0].isdigit():
        study = public_studies.cohorts(data)[cohort]
    else:
        patients, pathways = map(int, cohort.split("x"))
        simulation = simulate(patients, 4, pathways, seed=patients + pathways)
        study = simulation.study() | {"max_features": 10**5}
        study |= {"clinical": str(folder / "clinical.tsv"), "gene_sets": str(folder / "sets.gmt")}
        simulation.clinical.to_csv(study["clinical"], sep="\t")
        for key in ("assays", "annotation"):
            for name, table in study[key].items():
                table.to_parquet(path := folder / f"{name}.parquet")
                study[key][name] = str(path)
        sets = simulation.study()["gene_sets"].items()
        Path(study["gene_sets"]).write_text("\n".join("\t".join([n, "", *g]) for n, g in sets))
    (folder / "study.yaml").write_text(json.dumps(study))
    return str(folder / "study.yaml")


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
