"""Carry out a plan: run the steps that are not finished, then publish their results."""

import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import pandas as pd
from rich.console import Console
from rich.progress import (
    Progress,
    SpinnerColumn,
    TextColumn,
    TimeElapsedColumn,
)

from raypipe.config import ClusterSettings, Settings
from raypipe.errors import InputError, StorageError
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

_RAY_START_SECONDS, _PARALLEL_SHARE = 20, 0.75
"""What starting Ray and its workers costs, and the share of a run that then fans out as tasks."""

_NOT_RESULTS = {"cohort", "outcomes", "lines", "partition", "signatures", "technical"}
_TITLES = {
    "embed": "Scoring the patients",
    "cluster": "Finding and testing subtypes",
    "explain": "Explaining the subtypes",
    "classify": "Fitting the classifier for new patients",
    "evaluate": "Testing survival, markers and clinical variables",
    "changes": "Comparing with the last version",
    "match": "Rating the cell lines",
}
"""The stages that are shown on the terminal. `raypipe status` has every piece of their work."""


def progress_lines(console: Console) -> Progress:
    """Return the display, to be entered while it is in use."""
    text = TextColumn("{task.description}", markup=False)
    columns = (SpinnerColumn(finished_text="✓"), TimeElapsedColumn(), text)
    live = console.is_terminal or console.is_jupyter
    return Progress(*columns, console=console, refresh_per_second=4, disable=not live)


@contextmanager
def tracked(stage: str, lines: Progress, status: StatusWriter) -> Iterator[work.Progress]:
    """Yield the function through which a stage reports the finished items of its work."""
    started, title = time.perf_counter(), _TITLES.get(stage, "")
    line = lines.add_task(title, total=1, visible=bool(title))
    counts: dict[str, tuple[int, int]] = {}

    def report(name: str, done: int, total: int) -> None:
        counts[name] = (done, total)
        finished = sum(done for done, _ in counts.values())
        lines.update(line, description=f"{title} ({finished:,} tasks done)")
        status.update(stage, work=counts, seconds=time.perf_counter() - started)

    status.update(stage, state="running")
    if title and lines.disable:  # A job's log gets plain lines.
        lines.console.print(title)
    state = "stopped"
    try:
        yield report
        state = "finished"
        lines.update(line, completed=1, description=title)
    finally:
        status.update(stage, state=state, seconds=time.perf_counter() - started)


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
    shown = plan.settings.model_dump(mode="json", include={"figures", "title"})
    name = fingerprint({"artifacts": artifacts, "summary": plan.summary, **plan.record, **shown})
    todo = [step for step in plan.steps if not step.output.is_finished()]
    with (
        StatusWriter(output.store, plan.command) as status,
        _unless_pruned(plan, name, output) as check,
    ):
        waiting = {step.name for step in todo}
        for step in plan.steps:
            status.update(step.name, state="waiting" if step.name in waiting else "reused")
        if todo:
            with _executor(todo, plan) as execute, progress_lines(console) as lines:
                for stage, group in groupby(todo, key=lambda step: step.name):
                    with tracked(stage, lines, status) as report:
                        for step in group:
                            check()
                            execute(step, report)
        version = output.version(name)
        if version is None or not version.is_whole():
            settings = plan.settings.model_dump(mode="json", include=set(Settings.model_fields))
            record = {"command": plan.command, "settings": settings, "artifacts": artifacts}
            record = {**record, **plan.record}
            results = _results(plan, output.store, record)
            check()
            version = output.save(name, *results)
        check()
        output.publish(version, plan.claim)
    return Result(version)


@contextmanager
def _unless_pruned(plan: Plan, name: str, output: Output) -> Iterator[Callable[[], None]]:
    """Yield a check that stops a command which read its input before the output was pruned.

    `prune` waits for live commands, but a suspended one looks dead. When it wakes, it holds the
    patients who were removed, so whatever it has written since is removed again.
    """

    def is_stale() -> bool:
        return plan.claim is not None and plan.claim.last_prune != output.last_prune()

    def check() -> None:
        if is_stale():
            raise StorageError(
                f"{output.root.uri} was pruned after this command read its input, which may name "
                "patients who have withdrawn. Nothing of it was kept. Run the command again."
            )

    try:
        check()
        yield check
    finally:
        if is_stale():
            if name != output.current_name():
                output.store.remove(f"versions/{name}")
            used = {pair for v in output.versions() for pair in v.record["artifacts"].items()}
            for artifact in (step.output for step in plan.steps):
                if (artifact.stage, artifact.key) not in used:
                    output.store.remove(artifact.folder)
            check()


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
