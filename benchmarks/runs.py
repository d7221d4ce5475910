"""The time and peak memory of whole runs from the command line, beside those of another release.

`--before` is a clone of that release, which runs in the same environment.
"""

import os
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import raypipe
from benchmarks.common import arguments, command, show, study_file


def measure(source: Path, out: Path, file: str, **settings: Any) -> dict[str, float]:
    """Run a study inline with the raypipe in the folder `source`."""
    call = command(out, "run", file, engine="inline", **settings)
    started, silent = time.perf_counter(), subprocess.DEVNULL
    process = subprocess.Popen(call, cwd=source, stdout=silent, stderr=silent)
    _, code, usage = os.wait4(process.pid, 0)
    if code:
        raise subprocess.CalledProcessError(code, call)
    return {
        "CPU s": round(usage.ru_utime + usage.ru_stime, 1),
        "clock s": round(time.perf_counter() - started, 1),
        "GiB": round(usage.ru_maxrss / 2**20, 2),
    }


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--cohorts", nargs="+", default=["lusc", "tcga_esca", "tcga_lung"])
    parser.add_argument("--before", type=Path)
    options, here, rows = parser.parse_args(), Path(raypipe.__file__).parents[1], []
    with tempfile.TemporaryDirectory() as scratch:
        for cohort in options.cohorts:
            file, out = study_file(options.data, cohort, Path(scratch)), Path(scratch) / cohort
            row = measure(here, out / "now", file)
            row["again, CPU s"] = measure(here, out / "now", file)["CPU s"]
            now = raypipe.load(out / "now")
            if options.before:
                row["before, CPU s"] = measure(options.before, out / "before", file)["CPU s"]
                row["share"] = round(row["CPU s"] / row["before, CPU s"], 2)
                for title, result in {"now": now, "before": raypipe.load(out / "before")}.items():
                    for label in result.summary.get("labels", {}).values():
                        row[f"ARI {title}"] = round(label["ari"], 2)
            rows.append({"cohort": cohort, "patients": now.summary["n_samples"], **row})
    show("Default runs", rows)


if __name__ == "__main__":
    main()
