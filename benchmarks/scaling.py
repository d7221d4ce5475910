"""How a default run scales over workers, what Ray costs, and a projection to large clusters.

Start-up is what Ray adds to a run with next to no work: starting its processes and loading the
libraries in each. The projection deals the measured tasks, in their order, to the first free core,
and keeps every barrier between them and all serial time.
"""

import heapq
import json
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

import raypipe
from benchmarks.common import arguments, show
from benchmarks.runs import command
from raypipe.data.simulate import simulate
from raypipe.execution.work import InlineEngine
from tests.support.public_studies import study

NO_WORK = {"pathme.evaluations": 1, "pathme.max_epochs": 1, "runs": 1, "evaluation.repeats": 1}
COMPUTE = ("embed", "cluster")


def task_times(file: str, out: Path, **settings: Any) -> tuple[float, list[list[float]]]:
    """Run inline, and return the serial CPU seconds and those of each task between two barriers."""
    phases: list[list[float]] = []

    def timed_map(_: Any, task: Any, shared: Any, items: Any, receive: Any, **options: Any) -> None:
        phases.append([])
        for position, item in items.items():
            started = time.process_time()
            result = task(shared, item, "cpu")
            phases[-1].append(time.process_time() - started)
            receive(position, result)

    started = time.process_time()
    with patch.object(InlineEngine, "map", timed_map):
        raypipe.run(file, out, quiet=True, engine="inline", **settings)
    return time.process_time() - started - sum(map(sum, phases)), phases


def makespan(tasks: list[float], cores: int) -> float:
    free = [0.0] * cores
    for seconds in tasks:
        heapq.heapreplace(free, free[0] + seconds)
    return max(free)


def timings(file: str, out: Path, **settings: Any) -> tuple[float, float]:
    """Return the wall time of a run, and that of its compute stages."""
    started = time.perf_counter()
    subprocess.run(command(out, "run", file, **settings), capture_output=True, check=True)
    wall = round(time.perf_counter() - started, 1)
    stages = raypipe.status(out)["stages"]
    return wall, sum(stages[name]["seconds"] for name in COMPUTE)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--patients", type=int, default=1000, help="of the simulated cohort")
    parser.add_argument("--price", type=float, default=0.02, help="per core and hour")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, rows, projection = Path(scratch), [], []
        (folder / "lusc.yaml").write_text(json.dumps(study(options.data, "lusc")))
        cohorts = {
            "lusc": str(folder / "lusc.yaml"),
            "simulated": simulate(options.patients, 4, 200, separation=5).write(folder / "large"),
        }
        tiny = simulate(30, 2, 4).write(folder / "tiny")
        engines = {
            "inline": {"engine": "inline"},
            "one": {"engine": "ray", "workers": 1},
            "two": {"engine": "ray", "workers": 2},
        }
        idle = {e: timings(tiny, folder / e, **NO_WORK, **how) for e, how in engines.items()}
        for name, file in cohorts.items():
            took = {e: timings(file, folder / name / e, **how) for e, how in engines.items()}
            net = {e: [a - b for a, b in zip(took[e], idle[e], strict=True)] for e in engines}
            rows.append(
                {
                    "cohort": name,
                    **{f"{engine} s": took[engine][0] for engine in engines},
                    "start-up s": round(idle["two"][0] - idle["inline"][0], 1),
                    "two over one": round(took["one"][1] / took["two"][1], 2),
                    "less start-up": round(net["one"][1] / net["two"][1], 2),
                    "overhead": round((net["one"][0] - net["inline"][0]) / took["one"][0], 3),
                }
            )
            show("Whole runs; the speed-up of embedding and clustering; Ray's overhead", rows)

        serial, phases = task_times(cohorts["simulated"], folder / "timed")
        for cores in (1, 2, 16, 64, 256, 1000):
            seconds = serial + sum(makespan(tasks, cores) for tasks in phases)
            cost = round(seconds / 3600 * cores * options.price, 4)
            projection.append({"cores": cores, "seconds": round(seconds, 1), "cost": cost})
        show(f"Projection without start-up; {serial:.1f} s are serial", projection)
        print("Tasks and longest task per phase:", [(len(t), round(max(t), 1)) for t in phases])


if __name__ == "__main__":
    main()
