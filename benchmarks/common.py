"""What the benchmarks share: the public cohorts as studies, and a clock."""

import argparse
import platform
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd

T = TypeVar("T")
_ASSAYS = {
    "lusc": ("expression", "methylation", "mirna"),
    "crc": ("expression",),
}


def arguments(description: str | None) -> argparse.ArgumentParser:
    """Return a parser that knows ``--data``."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    return parser


def study(data: Path, cohort: str) -> dict[str, Any]:
    """Return the study of `lusc` or `crc`, with the PID pathways."""
    folder, annotation = data.resolve() / cohort, data.resolve() / "annotation"
    return {
        "assays": {kind: str(folder / f"{kind}.tsv.gz") for kind in _ASSAYS[cohort]},
        "clinical": str(folder / "clinical.tsv"),
        "endpoints": {"OS": {"time": "OS.time", "event": "OS"}},
        "covariates": ["age", "sex", "stage"],
        "labels": ["cms"] if cohort == "crc" else [],
        "gene_sets": str(data.resolve() / "gene_sets" / "pid.gmt"),
        "annotation": {
            "genes": str(annotation / "genes_grch38.tsv.gz"),
            "probes": str(annotation / "cpg_genes_27k.tsv.gz"),
            "mirna_targets": str(annotation / "mirna_targets.tsv.gz"),
        },
    }


def cpu_timed(function: Callable[..., T], *args: Any, **kwargs: Any) -> tuple[T, float]:
    """Return what `function` returns, and the CPU seconds that it took."""
    started = time.process_time()
    return function(*args, **kwargs), time.process_time() - started


def show(title: str, rows: list[dict[str, Any]]) -> None:
    """Print a table of measurements."""
    table = pd.DataFrame(rows).to_string(index=False, float_format="{:.7g}".format)
    print(f"\n{title} ({platform.machine()}, Python {platform.python_version()})\n{table}")
