"""Time every task of a run and all the code between them, and replay that on any number of cores.

The run is inline, with every library loaded beforehand, and copies what Ray would send. A task
waits for the code that submitted it, and that code for the tasks whose results it takes. An actor
or a trial does one thing at a time. Ray is then started to measure its cost for each task and
trial. `--check` sets the replay against real runs on one and two workers.
"""

import gc
import os
import pickle
import pkgutil
import resource
import subprocess
import tempfile
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

from ray import cloudpickle

import raypipe
from benchmarks.common import arguments, command, show, study_file
from raypipe.config.study import parse_overrides
from raypipe.execution import GARBAGE_THRESHOLD, jobs, steps
from raypipe.execution.ray.parcels import pack, unpack
from raypipe.execution.work import Work
from raypipe.pipeline import runner

TASK = "task"
_NO_WORK = {"pathme.max_epochs": 1, "maui.max_epochs": 1, "runs": 1, "k_max": 2}


@dataclass(eq=False)
class Node:
    """A stretch of computing: a task, or serial code in the process `host`."""

    host: str
    stage: str
    piece: str
    after: list["Node"] = field(default_factory=list)
    seconds: float = 0
    trial: bool = False


class Costs(NamedTuple):
    """Ray's CPU seconds for a task in its worker and in its submitter, and a trial's delay."""

    worker: float
    submitter: float
    trial: float


class Trace:
    """An engine that runs everything in turn, and notes what each piece had to wait for."""

    device = "cpu"

    def __init__(self) -> None:
        self.now, self.name = Node("ingest", "ingest", "reading"), ""
        self.nodes, self._clock = [self.now], time.process_time()

    def then(self, piece: str, after: Iterable[Node], host: str = "", stage: str = "") -> Node:
        """End the current node, and begin another."""
        self.now.seconds, self._clock = time.process_time() - self._clock, time.process_time()
        self.now = Node(host or self.now.host, stage or self.now.stage, piece, list(after))
        self.nodes.append(self.now)
        return self.now

    def map(self, task: Any, shared: Any, items: Any, receive: Any, *, stacked: bool) -> None:
        name, fork, ends = self.name or task.__name__, self.now, []
        self.then(f"sending {name}", [fork])
        job, fork = pack((task, shared), _sent), self.now
        items = {position: _sent(item) for position, item in items.items()}
        for position, item in items.items():
            done = self.then(name, [fork], TASK)
            task, shared = unpack(*(part() for part in job))
            result = _sent(task(shared, item(), "cpu"))
            ends.append(self.then(f"receiving {name}", [done], fork.host))
            receive(position, result())
        self.then(f"after {name}", ends or [fork], fork.host)

    def spread(self, function: Any, items: Iterable[Any]) -> Iterator[Any]:
        """Like `map`. The code that makes the items runs ahead of the tasks."""
        name = getattr(function, "func", function).__name__
        maker = taker = self.now
        for item in items:
            maker = self.now
            done = self.then(name, [maker], TASK)
            result = function(item)
            taker = self.then(f"receiving {name}", [done, taker], maker.host)
            yield result
            taker = self.now
            self.then(f"feeding {name}", [maker])
        self.then(f"after {name}", [self.now, taker])

    def search(self, evaluate: Any, shared: Any, searches: Any, receive: Any) -> None:
        name, fork, ends = self.name, self.now, []
        for position, search in searches.items():
            last = fork
            while not search.done:
                self.then(f"proposing {name}", [last], fork.host)
                proposals = search.next()
                self.then(f"trial of {name}", [self.now], f"trial {name} {position}").trial = True
                result = evaluate(shared, proposals, Work(self))
                last = self.then(f"receiving {name}", [self.now], fork.host)
                receive(position, result)
            ends.append(last)
        self.then(f"after {name}", ends, fork.host)

    def together(self, functions: Iterable[Callable[[], Any]]) -> list[Any]:
        fork, ends, answers = self.now, [], []
        for function in functions:
            self.then(f"start of {_name(function)}", [fork], fork.host)
            answers.append(function())
            ends.append(self.now)
        self.then("after joining", ends or [fork], fork.host)
        return answers


def _sent(value: Any) -> Callable[[], Any]:
    """Copy a value as Ray's object store does, and return the function that unpacks it."""
    buffers: list[pickle.PickleBuffer] = []
    header = cloudpickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    return partial(pickle.loads, header, buffers=[buffer.raw().tobytes() for buffer in buffers])


def _name(function: Any) -> str:
    inner = getattr(function, "func", function)
    return f"{inner.__module__.removeprefix('raypipe.')}.{getattr(inner, '__name__', '')}"


@contextmanager
def tracing() -> Iterator[Trace]:
    """Trace the inline run that is made within."""
    trace, ends = Trace(), dict[str, Node]()
    execute, results = steps.execute, runner._save

    def traced_step(step: steps.Step, *rest: Any) -> None:
        stored = [trace.now] if step.stage is None else [ends["ingest"]]
        made = [ends[a.stage] for a in step.inputs.values() if a.stage in ends]
        trace.then("start", stored + made, "analysis" if step.stage else "ingest", step.name)
        execute(step, *rest)
        ends[step.output.stage] = ends[step.name] = trace.now

    def traced_results(*given: Any) -> Any:
        trace.then("tables and report", ends.values(), "analysis", "report")
        return results(*given)

    def named(method: Any) -> Any:
        def call(work: Work, name: str, *given: Any, **options: Any) -> Any:
            trace.name = work.prefix + name
            return method(work, name, *given, **options)

        return call

    with (
        patch.object(jobs, "InlineEngine", lambda *_: trace),
        patch.object(runner, "_save", traced_results),
        patch.object(steps, "execute", traced_step),
        patch.object(Work, "map", named(Work.map)),
        patch.object(Work, "search", named(Work.search)),
    ):
        yield trace
    trace.then("end", [trace.now])


def durations(nodes: list[Node], costs: Costs) -> dict[Node, float]:
    """Return each node's time with Ray's costs."""
    seconds = {node: node.seconds + costs.trial * node.trial for node in nodes}
    for node in (node for node in nodes if node.host == TASK):
        seconds[node] += costs.worker
    for node in nodes:
        seconds[node] += costs.submitter * any(one.host == TASK for one in node.after)
    return seconds


def replay(nodes: list[Node], costs: Costs, workers: int, cores: int) -> float:
    """Return the time on the clock. Whatever runs at the same time shares the cores evenly."""
    left, waits = durations(nodes, costs), {node: len(node.after) for node in nodes}
    followers, queues = defaultdict(list), defaultdict[str, deque[Node]](deque)
    for node in nodes:
        for earlier in node.after:
            followers[earlier].append(node)
    queues[nodes[0].host].append(nodes[0])
    running, busy, clock = set[Node](), Counter[str](), 0.0
    while True:
        for host, queue in queues.items():
            while queue and busy[host] < (workers if host == TASK else 1):
                running.add(queue.popleft())
                busy[host] += 1
        if not running:
            return clock
        first = min(running, key=left.__getitem__)
        step = left[first]
        clock += step * max(1, len(running) / cores)
        for node in running:
            left[node] -= step
        running.remove(first)
        busy[first.host] -= 1
        for node in followers[first]:
            waits[node] -= 1
            if not waits[node]:
                queues[node.host].append(node)


def describe(nodes: list[Node], costs: Costs) -> None:
    """Print where the time goes, and what lies on the longest chain."""
    seconds, finish = durations(nodes, costs), dict[Node, float]()
    for node in nodes:
        finish[node] = seconds[node] + max((finish[one] for one in node.after), default=0)
    chain = [max(nodes, key=finish.__getitem__)]
    while chain[-1].after:
        chain.append(max(chain[-1].after, key=finish.__getitem__))
    critical = set(chain)

    def rows(key: Callable[[Node], str]) -> list[dict[str, Any]]:
        groups = defaultdict(list)
        for node in nodes:
            groups[key(node)].append(node)
        return [
            {
                "": name,
                "CPU s": round(sum(node.seconds for node in group), 2),
                "serial s": round(sum(node.seconds for node in group if node.host != TASK), 2),
                "tasks": sum(node.host == TASK for node in group),
                "longest s": round(max(node.seconds for node in group), 2),
                "critical s": round(sum(seconds[node] for node in group if node in critical), 2),
            }
            for name, group in groups.items()
        ]

    pieces = rows(lambda node: f"{node.stage}: {node.piece}"[:70])
    least = finish[chain[0]] / 200
    show("By piece", [row for row in pieces if max(row["CPU s"], row["critical s"]) > least])
    show("By stage", rows(lambda node: node.stage) + rows(lambda node: "all"))


def report(nodes: list[Node], costs: Costs) -> None:
    """Print where the time goes, and the time on more cores."""
    describe(nodes, costs)
    times = {cores: replay(nodes, costs, cores, cores) for cores in (1, 2, 16, 64, 256)}
    rows = [
        {"cores": cores, "seconds": round(seconds, 1), "ratio": round(times[1] / seconds, 1)}
        for cores, seconds in times.items()
    ]
    show(f"Replayed without start-up, at {costs}", rows)


def trace_run(file: Any, out: Path, settings: dict[str, Any]) -> list[Node]:
    """Return the nodes of a run."""
    for module in pkgutil.walk_packages(raypipe.__path__, "raypipe."):
        if not module.name.startswith(("raypipe.__main__", "raypipe.execution.ray")):
            import_module(module.name)
    for library in ("optuna", "scipy.stats", "sklearn.svm", "sklearn.manifold"):
        import_module(library)
    gc.set_threshold(GARBAGE_THRESHOLD)
    with tracing() as trace:
        raypipe.run(file, out, quiet=True, engine="inline", **settings)
    return trace.nodes


def nothing(shared: None, item: Any, where: Any) -> dict[str, int]:
    return {}


def ray_costs(n_tasks: int = 1000, n_trials: int = 30) -> Costs:
    """Time tasks and trials that do nothing, on one warm worker."""
    from raypipe.execution.ray.actors import ray_session
    from raypipe.execution.ray.tasks import RayEngine

    with ray_session(1):
        work, proposed = Work(RayEngine(256)), []
        work.map("warming", nothing, None, range(10))
        clock, cpu = time.perf_counter(), time.process_time()
        work.map("tasks", nothing, None, range(n_tasks))
        clock, cpu = time.perf_counter() - clock, time.process_time() - cpu
        proposers = [lambda _: proposed.append(time.perf_counter())]
        work.search("trials", nothing, None, proposers, rounds=n_trials + 2)
    return Costs(clock / n_tasks, cpu / n_tasks, (proposed[-1] - proposed[1]) / n_trials)


def against_ray(
    file: str, nodes: list[Node], costs: Costs, folder: Path, settings: dict[str, Any]
) -> None:
    """Print the time of real runs beside their replay. Start-up is that of a tiny cohort."""
    tiny, rows = study_file(folder, "40x6", folder), []
    little = trace_run(tiny, folder / "little", _NO_WORK)

    def clock(file: str, **settings: Any) -> float:
        started, out = time.perf_counter(), Path(tempfile.mkdtemp(dir=folder))
        subprocess.run(command(out, "run", file, **settings), capture_output=True, check=True)
        return round(time.perf_counter() - started, 1)

    for engine in ("inline", "auto"):
        rows.append({"engine": engine, "seconds": clock(file, engine=engine, **settings)})
    for workers in (1, 2):
        how, cores = {"engine": "ray", "workers": workers}, len(os.sched_getaffinity(0))
        start = clock(tiny, **how, **_NO_WORK) - replay(little, costs, workers, cores)
        real, predicted = clock(file, **how, **settings), replay(nodes, costs, workers, cores)
        rows.append(how | {"seconds": real, "start-up": round(start, 1)})
        rows[-1] |= {"predicted": round(start + predicted, 1)}
        rows[-1] |= {"error": round((start + predicted) / real - 1, 3)}
    show("On the clock", rows)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("study", help="a file, a public cohort, or PATIENTSxPATHWAYS to simulate")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--out", type=Path, help="to keep the run, and reuse its finished stages")
    parser.add_argument("--check", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, settings = Path(scratch), parse_overrides(options.set)
        file = study_file(options.data, options.study, folder)
        nodes = trace_run(file, options.out or folder / "out", settings)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        costs = ray_costs()
        print(f"The trace took {peak:.1f} GiB.")
        report(nodes, costs)
        if options.check:
            against_ray(file, nodes, costs, folder, settings)


if __name__ == "__main__":
    main()
