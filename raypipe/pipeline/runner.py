"""Carry out a plan: run the steps that are not finished, then publish their results."""

import os
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import pandas as pd
from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TaskID,
    TextColumn,
    TimeElapsedColumn,
)

from raypipe.config import ClusterSettings, Settings
from raypipe.errors import InputError
from raypipe.execution import steps, work
from raypipe.execution.work import InlineEngine, one_thread, torch_device
from raypipe.notes import Note, as_json
from raypipe.pipeline.result import Result
from raypipe.reporting.source import Source
from raypipe.storage.artifacts import fingerprint, library_versions
from raypipe.storage.encoding import render
from raypipe.storage.location import Location
from raypipe.storage.output import Claim, Output
from raypipe.storage.records import Findings, Stored
from raypipe.storage.status import StatusWriter


def progress_bars(console: Console) -> Progress:
    """Return the display, to be entered while it is in use."""
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn())
    return Progress(*columns, TimeElapsedColumn(), console=console, refresh_per_second=4)


@contextmanager
def tracked(stage: str, bars: Progress, status: StatusWriter) -> Iterator[work.Progress]:
    """Yield the function through which a stage reports the finished items of its work."""
    started, whole = time.perf_counter(), bars.add_task(stage, total=1)
    rows: dict[str, TaskID] = {}
    counts: dict[str, tuple[int, int]] = {}

    def report(name: str, done: int, total: int) -> None:
        if name not in rows:
            rows[name] = bars.add_task(f"  {name}", total=total)
        bars.update(rows[name], completed=done, total=total)
        counts[name] = (done, total)
        status.update(stage, work=counts, seconds=time.perf_counter() - started)

    status.update(stage, state="running")
    if not bars.console.is_terminal and not bars.console.is_jupyter:
        bars.console.print(f"{stage}: started")  # A job's log shows no bars until the end.
    state = "stopped"
    try:
        yield report
        state = "finished"
        bars.update(whole, completed=1)
    finally:
        status.update(stage, state=state, seconds=time.perf_counter() - started)


_RAY_START_SECONDS, _PARALLEL_SHARE = 25, 0.75
"""What starting Ray and its workers costs, and the share of a run that then fans out as tasks."""

_NOT_RESULTS = {"cohort", "outcomes", "lines", "partition", "signatures"}


@dataclass(frozen=True)
class Plan:
    """What a command has to do.

    Attributes
    ----------
    summary
        What the results say of the input, to which each artifact adds its own summary.
    record
        What the version notes of the input, beside the settings.
    claim
        The command's place among those that write to the same output.
    cpu_seconds
        The estimate of its work, by which `engine: auto` chooses.
    """

    command: str
    steps: Sequence[steps.Step]
    settings: ClusterSettings
    summary: Mapping[str, Any]
    record: Mapping[str, Any]
    claim: Claim | None = None
    cpu_seconds: float = 0


def require_usable(output: Output, command: str) -> None:
    """Raise `InputError` if `command` may not write to `output`."""
    if (current := output.current()) and current.record["command"] != command:
        raise InputError(
            f"{output.root.uri} holds the results of `raypipe {current.record['command']}`. "
            f"Give `raypipe {command}` an output of its own."
        )
    output.require_own_files()


def carry_out(plan: Plan, output: Output, console: Console) -> Result:
    """Return the plan's result. If every step is finished, no engine is started."""
    artifacts = {step.output.stage: step.output.key for step in plan.steps}
    name = fingerprint({"artifacts": artifacts, "summary": plan.summary, **plan.record})
    todo = [step for step in plan.steps if not step.output.is_finished()]
    with StatusWriter(output.store, plan.command) as status:
        waiting = {step.name for step in todo}
        for step in plan.steps:
            status.update(step.name, state="waiting" if step.name in waiting else "reused")
        if todo:
            with _executor(todo, plan) as execute, progress_bars(console) as bars:
                for stage, group in groupby(todo, key=lambda step: step.name):
                    with tracked(stage, bars, status) as report:
                        for step in group:
                            execute(step, report)
        version = output.version(name)
        if version is None or not version.is_whole():
            settings = plan.settings.model_dump(mode="json", include=set(Settings.model_fields))
            record = {"command": plan.command, "settings": settings, "artifacts": artifacts}
            record = {**record, **plan.record}
            version = output.save(name, *_results(plan, output.store, record))
        output.publish(version, plan.claim)
    return Result(version)


def choose_engine(settings: ClusterSettings, cpu_seconds: float) -> str:
    """Settle `engine: auto`: a cluster if there is one, else the faster of Ray and the loop."""
    if settings.engine != "auto":
        return settings.engine
    ray = sys.modules.get("ray")
    if os.environ.get("RAY_ADDRESS") or (ray and ray.is_initialized()):
        return "ray"
    usable = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
    cores = settings.workers or len(usable) or os.cpu_count() or 1
    saved = cpu_seconds * _PARALLEL_SHARE * (1 - 1 / cores)
    return "ray" if saved > _RAY_START_SECONDS else "inline"


def _executor(todo: Sequence[steps.Step], plan: Plan) -> AbstractContextManager[steps.Executor]:
    if all(step.stage is None for step in todo):  # Storing parts needs neither Ray nor torch.
        return nullcontext(lambda step, report: steps.execute(step, InlineEngine(), report))
    if choose_engine(plan.settings, plan.cpu_seconds) == "inline":
        return _inline(plan.settings)
    from raypipe.execution.ray.actors import ray_executor

    return ray_executor(todo, plan.settings)


@contextmanager
def _inline(settings: ClusterSettings) -> Iterator[steps.Executor]:
    engine = InlineEngine(torch_device(settings.device))
    with one_thread():
        yield lambda step, report: steps.execute(step, engine, report)


def _results(
    plan: Plan, store: Location, record: Mapping[str, object]
) -> tuple[dict[str, bytes], dict[str, object]]:
    """Return a version's files, made from every artifact's findings, and its record."""
    from raypipe.reporting.page import draw  # matplotlib is slow to import.

    read: dict[str, Stored] = {
        s.output.stage: s.output.read() for s in plan.steps if s.output.stage not in _NOT_RESULTS
    }
    tables: dict[str, pd.DataFrame] = {}
    summary: dict[str, Any] = dict(plan.summary)
    warnings: list[Note] = []
    for parts in read.values():
        findings = Findings.from_parts(parts)
        tables |= findings.tables | _scores(parts)
        tables |= {"clusters": parts["clusters"]} if "clusters" in parts else {}
        summary |= findings.summary
        warnings += findings.warnings
    if names := summary.get("names"):
        for title in tables.keys() & {"clusters", "matches"}:
            named = tables[title]["cluster"].map({int(n): name for n, name in names.items()})
            tables[title] = tables[title].assign(name=named.astype("string"))
    summary["warnings"] = list(map(str, warnings))
    record = {**record, "libraries": library_versions(), "warnings": as_json(warnings)}
    report = draw(Source(store, record, tables, summary, artifacts=read))
    summary["warnings"] += [str(warning) for warning in report.warnings]
    record["warnings"] = as_json([*warnings, *report.warnings])
    return report.files() | render(tables, summary), record


def _scores(parts: Stored) -> dict[str, pd.DataFrame]:
    """Return the first method's scores as `scores`, and each other's under its name."""
    if "scores" not in parts:
        return {}
    scores, start, tables = parts["scores"], 1, {}
    for method, width in (parts.get("widths") or {"": scores.shape[1] - 1}).items():
        name = "scores" if start == 1 else f"scores_{method}"
        tables[name] = scores.iloc[:, [0, *range(start, start + width)]]
        start += width
    return tables
