"""Ingestion speed beside `pandas.read_csv`, and peak memory on a 450k methylation table.

python benchmarks/ingest.py speed
python benchmarks/ingest.py memory [--format parquet] [--features 450000] [--samples 1000]
python benchmarks/ingest.py memory --engine inline|ray   # a whole quick run; on Ray, the driver
python benchmarks/ingest.py patients [--samples 50000]   # read, store and load four assays
"""

import argparse
import json
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import cycle
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

import raypipe
from raypipe.config.study import load_study
from raypipe.data.cohort import Cohort
from raypipe.data.ingest import read_study
from raypipe.data.simulate import simulate
from raypipe.io.matrix import read_matrix
from raypipe.storage.artifacts import Artifact
from raypipe.storage.location import Location

BLOCK_ROWS = 30_000


def write_text(path: Path, names: pd.Index, block: np.ndarray) -> None:
    """Write a table with features in rows, which repeats a `block` of rows under new names."""
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
    samples, text = [f"sample{i}" for i in range(block.shape[1])], pa.BufferOutputStream()
    pyarrow.csv.write_csv(pa.table(list(block.T), names=samples), text, options)
    lines = text.getvalue().to_pybytes().splitlines(keepends=True)
    with path.open("wb") as stream:
        stream.write("\t".join(["id", *samples]).encode() + b"\n")
        stream.writelines(name.encode() + b"\t" + line for name, line in zip(names, cycle(lines)))


def write_parquet(path: Path, names: pd.Index, block: np.ndarray) -> None:
    """Write the same table as one row group, as pandas would."""
    columns = {
        f"sample{i}": pa.chunked_array([column] * -(-len(names) // len(block)))[: len(names)]
        for i, column in enumerate(block.T)
    }
    pyarrow.parquet.write_table(pa.table({"id": pa.array(names), **columns}), path)


def speed(folder: Path, n_features: int = 20_000, n_samples: int = 1_000) -> None:
    """Time the readers in turn, and report the best of three rounds."""
    rng = np.random.default_rng(0)
    path = folder / "expression.tsv"
    genes = "GENE" + pd.RangeIndex(n_features).astype(str)
    write_text(path, genes, rng.normal(8, 2, (n_features, n_samples)).round(4))
    study = load_study({"assays": {"expression": path}})
    contenders: dict[str, Callable[[], object]] = {
        "pandas.read_csv": lambda: pd.read_csv(path, sep="\t", index_col=0),
        "raypipe, loading": lambda: read_matrix(str(path)),
        "raypipe, with transform and audit": lambda: read_study(study, needs_pathways=False),
    }
    best = dict.fromkeys(contenders, (np.inf, np.inf))
    for _ in range(3):
        for name, run in contenders.items():
            wall, cpu = time.perf_counter(), time.process_time()
            run()
            best[name] = min(best[name], (time.perf_counter() - wall, time.process_time() - cpu))
    print(f"{n_features:,} x {n_samples:,}, {path.stat().st_size / 1e6:.0f} MB")
    for name, (wall, cpu) in best.items():
        print(f"{name:35} {wall:5.2f} s  ({cpu:.2f} s of CPU)")


def _write_array(path: Path, n_features: int, n_samples: int) -> None:
    numbers = pd.RangeIndex(n_features)
    probes = "cg" + numbers.astype(str).str.zfill(8)
    block = np.random.default_rng(0).random((n_samples, min(BLOCK_ROWS, n_features))).round(4).T
    (write_text if path.suffix == ".tsv" else write_parquet)(path, probes, block)
    genes = "GENE" + (numbers % 20_000).astype(str)
    pd.DataFrame({"probe": probes, "gene": genes}).to_csv(path.with_name("probes.tsv"), sep="\t")


def _read_and_report(path: Path, engine: str | None) -> None:
    study = {
        "assays": {"methylation": path},
        "annotation": {"probes": path.with_name("probes.tsv")},
        "gene_sets": {f"set{i}": [f"GENE{j}" for j in range(i, 20_000, 400)] for i in range(200)},
    }
    if engine:
        settings = {"engine": engine, "protocol": "quick"}
        raypipe.run(study | settings, path.with_name("out"), quiet=True)
    else:
        read_study(load_study(study), needs_pathways=True)
    _report()


def _report() -> None:
    """Print the peak memory of this process alone, which on Ray is the driver."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak *= 1 if sys.platform == "darwin" else 1024
    print(f"peak {peak / 2**30:.2f} GiB; {time.process_time():.0f} s of CPU")


def _in_a_fresh_process(target: Callable[..., None], *args: object) -> None:
    process = multiprocessing.get_context("spawn").Process(target=target, args=args)
    process.start()
    process.join()
    if process.exitcode:
        sys.exit(process.exitcode)


def memory(path: Path, n_features: int, n_samples: int, engine: str | None) -> None:
    """Write and read in fresh processes, so that the reader's whole resident memory counts."""
    print(
        f"{n_features:,} x {n_samples:,}, {4 * n_features * n_samples / 2**30:.2f} GiB as float32"
    )
    _in_a_fresh_process(_write_array, path, n_features, n_samples)
    _in_a_fresh_process(_read_and_report, path, engine)


def _write_patients(folder: Path, n_samples: int) -> None:
    simulation = simulate(n_samples)
    study = simulation.study() | {"assays": {}, "annotation": {}, "clinical": "clinical.parquet"}
    simulation.clinical.to_parquet(folder / "clinical.parquet")
    for name, table in simulation.annotation.items():
        study["annotation"][name] = f"{name}.parquet"
        table.to_parquet(folder / f"{name}.parquet")
    for name, table in simulation.assays.items():
        study["assays"][name] = f"{name}.parquet"
        table.T.to_parquet(folder / f"{name}.parquet")
    (folder / "study.yaml").write_text(json.dumps(study))


def _read_store_and_load(folder: Path) -> None:
    started = time.process_time()
    cohort = read_study(load_study(folder / "study.yaml"), needs_pathways=True).cohort
    read, artifact = time.process_time(), Artifact(Location.of(folder), "cohort", "key")
    artifact.write(cohort.to_parts(), {}, cohort.axes())
    stored = time.process_time()
    del cohort
    values = artifact.load(Cohort).values.values()
    print(
        f"{sum(map(len, values)) // len(values):,} patients, "
        f"{sum(one.nbytes for one in values) / 2**30:.2f} GiB as float32; CPU seconds to read "
        f"{read - started:.1f}, store {stored - read:.1f}, load {time.process_time() - stored:.1f}"
    )
    _report()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Measure ingestion.")
    parser.add_argument("what", choices=["speed", "memory", "patients"])
    parser.add_argument("--format", choices=["tsv", "parquet"], default="tsv")
    parser.add_argument("--features", type=int, default=450_000)
    parser.add_argument("--samples", type=int)
    parser.add_argument("--engine", choices=["inline", "ray"], help="measure a whole quick run")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if given.what == "speed":
            speed(Path(scratch))
        elif given.what == "patients":
            _in_a_fresh_process(_write_patients, Path(scratch), given.samples or 50_000)
            _in_a_fresh_process(_read_store_and_load, Path(scratch))
        else:
            array = Path(scratch, f"methylation.{given.format}")
            memory(array, given.features, given.samples or 1_000, given.engine)
