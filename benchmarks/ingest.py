"""Ingestion speed beside `pandas.read_csv`, and peak memory on a 450k methylation table.

python benchmarks/ingest.py speed
python benchmarks/ingest.py memory
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from raypipe.config.study import load_study
from raypipe.data.ingest import read_study
from raypipe.io.matrix import read_matrix

BLOCK_ROWS = 10_000


def write_matrix(
    path: Path, names: pd.Index, n_samples: int, draw: Callable[[tuple[int, int]], np.ndarray]
) -> None:
    """Write a table with features in rows, a block at a time."""
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
    with path.open("wb") as stream:
        stream.write("\t".join(["id", *(f"sample{i}" for i in range(n_samples))]).encode() + b"\n")
        for start in range(0, len(names), BLOCK_ROWS):
            rows = names[start : start + BLOCK_ROWS]
            columns = [pa.array(rows), *draw((n_samples, len(rows))).round(4)]
            block = pa.table(columns, names=[str(i) for i in range(len(columns))])
            pyarrow.csv.write_csv(block, stream, options)


def speed(folder: Path, n_features: int = 20_000, n_samples: int = 1_000) -> None:
    """Time the readers in turn, and report the best of three rounds."""
    rng = np.random.default_rng(0)
    path = folder / "expression.tsv"
    genes = "GENE" + pd.RangeIndex(n_features).astype(str)
    write_matrix(path, genes, n_samples, lambda shape: rng.normal(8, 2, shape))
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


def _ingest_and_report(folder: Path, float32_bytes: int) -> None:
    start = time.perf_counter()
    study = {
        "assays": {"methylation": folder / "methylation.tsv"},
        "annotation": {"probes": folder / "probes.tsv"},
        "gene_sets": {f"set{i}": [f"GENE{j}" for j in range(i, 20_000, 400)] for i in range(200)},
    }
    read_study(load_study(study), needs_pathways=True)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak *= 1 if sys.platform == "darwin" else 1024
    print(
        f"peak {peak / 1e9:.2f} GB, {peak / float32_bytes:.2f} times the float32 size; "
        f"{time.perf_counter() - start:.0f} s ({time.process_time():.0f} s of CPU)"
    )


def memory(folder: Path, n_features: int = 450_000, n_samples: int = 500) -> None:
    """Ingest in a fresh process, whose whole resident memory counts."""
    rng = np.random.default_rng(0)
    numbers = pd.RangeIndex(n_features)
    probes = "cg" + numbers.astype(str).str.zfill(8)
    write_matrix(folder / "methylation.tsv", probes, n_samples, rng.random)
    genes = "GENE" + (numbers % 20_000).astype(str)
    pd.DataFrame({"probe": probes, "gene": genes}).to_csv(folder / "probes.tsv", sep="\t")
    print(f"{n_features:,} x {n_samples:,}", flush=True)
    process = multiprocessing.get_context("spawn").Process(
        target=_ingest_and_report, args=(folder, 4 * n_features * n_samples)
    )
    process.start()
    process.join()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Measure ingestion.")
    parser.add_argument("what", choices=["speed", "memory"])
    with tempfile.TemporaryDirectory() as scratch:
        {"speed": speed, "memory": memory}[parser.parse_args().what](Path(scratch))
