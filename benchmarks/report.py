"""The report's share of a default run on lusc, and its size for many patients or genes."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import raypipe
from benchmarks.common import arguments, show
from raypipe.data.simulate import simulate
from tests.support.public_studies import study

# A fresh process, with only what the driver of a run on Ray has imported by then.
_DRAW = """
import sys, time, raypipe.api
from raypipe.reporting.source import Source
source, started = Source.of(raypipe.load(sys.argv[1]).version), time.process_time()
from raypipe.reporting.page import draw
draw(source)
print(time.process_time() - started)
"""


def measure(name: str, source: Any, out: Path, **settings: Any) -> dict[str, Any]:
    """Run a study inline, and draw its report again with the imports that this takes."""
    started = time.process_time()
    raypipe.run(source, out, quiet=True, engine="inline", **settings)
    run = time.process_time() - started
    drawing = float(subprocess.check_output([sys.executable, "-c", _DRAW, out]))
    size = (out / "results" / "report.html").stat().st_size / 1e6
    figures = {"run": run, "drawing": drawing, "share": drawing / run, "MB": size}
    return {"cohort": name, **{key: round(value, 3) for key, value in figures.items()}}


def main() -> None:
    data = arguments(__doc__).parse_args().data
    with tempfile.TemporaryDirectory() as folder:
        large = simulate(n_samples=2000).study()
        wide = simulate(n_samples=300).study()
        genes = wide["assays"]["expression"]
        more = genes.sample(20_000 - len(genes), replace=True, random_state=0).to_numpy()
        names = [f"OTHER{i:05}" for i in range(len(more))]
        shuffled = pd.DataFrame(
            np.random.default_rng(0).permuted(more, axis=1), names, genes.columns
        )
        wide["assays"]["expression"] = pd.concat([genes, shuffled])
        rows = [
            measure("lusc, default", study(data, "lusc"), Path(folder, "lusc")),
            measure("2,000 patients, quick", large, Path(folder, "large"), protocol="quick"),
            measure("20,000 genes, quick", wide, Path(folder, "wide"), protocol="quick"),
        ]
    show("The report, in CPU seconds", rows)


if __name__ == "__main__":
    main()
