"""Time every command, stage by stage and with its peak memory, on cohorts of growing size.

Each command has a process of its own, on one thread. `process` is all its CPU time, as from the
command line, and `call` that of the Python function once it is imported. On Ray, and so in a job,
the cohorts run side by side.
"""

import json
import resource
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import pandas as pd

import raypipe

CASES = ["lusc quick", "1000x200 quick", "10000x200 quick"]
"""A public cohort, or patients by pathways of a simulated one; and the protocol."""


def measure(folder: Path, entry: str, *arguments: str, **options: Any) -> dict[str, float]:
    """Call an entry point in a new process."""
    call = json.dumps([str(folder), entry, arguments, options])
    command = [sys.executable, "-c", "import benchmarks.scale as s; s.child()", call]
    return json.loads(subprocess.check_output(command).splitlines()[-1])


def child() -> None:
    """Make the call that `measure` asked for, and print its costs."""
    import os
    import time

    from raypipe.execution import steps

    folder, entry, arguments, options = json.loads(sys.argv[1])
    os.chdir(folder)
    function, execute = getattr(raypipe, entry), steps.execute
    seconds: Counter[str] = Counter()

    def timed(name: str, work: Callable[..., Any], *given: Any, **named: Any) -> None:
        started = time.process_time()
        work(*given, **named)
        seconds[name] += time.process_time() - started

    with patch.object(steps, "execute", lambda step, *rest: timed(step.name, execute, step, *rest)):
        timed("call", function, *arguments, **options)
    call = seconds.pop("call")
    # The peak that getrusage gives would start from the parent's.
    status = Path("/proc/self/status").read_text()
    peak = int(status.partition("VmHWM:")[2].split()[0]) / 2**20
    totals = {"process": sum(resource.getrusage(resource.RUSAGE_SELF)[:2]), "call": call}
    print(json.dumps({"GiB": peak, **totals, **seconds, "the rest": call - seconds.total()}))


def time_case(shared: tuple[Path, bool], case: str, device: str) -> dict[str, Any]:
    """Run a cohort, and under `quick` every other command on it too."""
    from benchmarks.common import study_file

    (data, only_run), (cohort, protocol) = shared, case.split()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        study = json.loads(Path(study_file(data, cohort, folder)).read_text())
        study |= {"protocol": protocol, "engine": "inline"}
        (folder / "study.yaml").write_text(json.dumps(study))
        rows = {"run": measure(folder, "run", "study.yaml", "out", quiet=True)}
        if protocol == "quick" and not only_run:
            one = raypipe.load(folder / "out").clusters["sample"][:1].tolist()
            plain = {"quiet": True, "protocol": "quick", "engine": "inline"}
            calls = {
                "check": ("check", ["study.yaml"], {}),
                "run again": ("run", ["study.yaml", "out"], {"quiet": True}),
                "status": ("status", ["out"], {}),
                "load": ("load", ["out"], {}),
                "report": ("report", ["out"], {"anonymous": True}),
                "compare": ("compare", ["out", "out"], {}),
                "export": ("export", ["out", "classifier"], {}),
                "predict": ("predict", ["classifier", "study.yaml", "calls"], {"quiet": True}),
                "match": ("match", ["out", "study.yaml", "lines"], {"quiet": True}),
                "cluster": ("cluster", ["out/results/scores.parquet", "table"], plain),
                "refresh, no change": ("refresh", ["study.yaml", "out"], {"quiet": True}),
                "refresh": (
                    "refresh",
                    ["study.yaml", "out"],
                    {"quiet": True, "samples.exclude": one},
                ),
                "prune": ("prune", ["out"], {}),
            }
            for title, (entry, arguments, options) in calls.items():
                rows[title] = measure(folder, entry, *arguments, **options)
    table = pd.DataFrame(rows).T.round(2).fillna("")
    print(f"\n{case}: CPU seconds\n{table.to_string()}", flush=True)
    return {"rows": [{"case": case, "command": title, **row} for title, row in rows.items()]}


def main() -> None:
    """Print the costs by case, and then side by side."""
    from benchmarks.common import arguments, engine

    parser = arguments(__doc__, engine=True)
    parser.add_argument("--cases", nargs="+", default=CASES)
    parser.add_argument("--only-run", action="store_true")
    options = parser.parse_args()
    with engine(options) as work:
        shared = options.data.resolve(), options.only_run
        results = work.map("cases", time_case, shared, options.cases)
    table = pd.DataFrame(row for result in results for row in result["rows"])
    for measure_name in ("process", "call", "GiB"):
        wide = table.pivot_table(measure_name, "command", "case", sort=False)
        print(f"\n{measure_name}\n{wide.round(2).to_string(na_rep='')}")
    runs = table[table["command"] == "run"].drop(columns="command").dropna(axis=1, how="all")
    print(f"\nrun, by stage\n{runs.round(2).to_string(index=False)}")


if __name__ == "__main__":
    main()
