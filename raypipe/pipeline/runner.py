"""Carry out a plan: run the steps that are not finished, then publish their results."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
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
from raypipe.execution.jobs import INGEST, Outcome, Placement, answer
from raypipe.execution.work import Engine
from raypipe.notes import Note, as_json
from raypipe.pipeline.result import Result
from raypipe.reporting.source import Source
from raypipe.storage.artifacts import fingerprint, library_versions
from raypipe.storage.encoding import SUMMARY, render
from raypipe.storage.location import Location, to_json
from raypipe.storage.output import Claim, Output, Version
from raypipe.storage.records import Findings, Stored
from raypipe.storage.status import StatusWriter

_REPORT = "report"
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

    @property
    def artifacts(self) -> dict[str, str]:
        """The key of each artifact."""
        return {step.output.stage: step.output.key for step in self.steps}


def require_usable(output: Output, command: str) -> None:
    """Raise `InputError` if `command` may not write to `output`."""
    if (current := output.current()) and current.record["command"] != command:
        raise InputError(
            f"{output.root.uri} holds the results of `raypipe {current.record['command']}`. "
            f"Give `raypipe {command}` an output of its own."
        )
    output.require_own_files()


def carry_out(
    plan: Plan, output: Output, console: Console, placement: Placement | None = None
) -> Result:
    """Return the plan's result. If every step is finished, no engine is started."""
    shown = plan.settings.model_dump(mode="json", include={"figures", "title"})
    about = {"artifacts": plan.artifacts, "summary": plan.summary, **plan.record, **shown}
    name, check = fingerprint(about), partial(_require_unpruned, plan.claim, output)
    todo = [step for step in plan.steps if not step.output.is_finished()]
    with (
        StatusWriter(output.store, plan.command) as status,
        _unless_pruned(plan, name, output),
        nullcontext(placement) if placement else Placement(plan.settings) as place,
    ):
        waiting = {step.name for step in todo}
        for step in plan.steps:
            status.update(step.name, state="waiting" if step.name in waiting else "reused")
        with progress_lines(console) as lines:
            track = partial(tracked, lines=lines, status=status)
            _run_stages(todo, place, plan.cpu_seconds, track, check)
        version = output.version(name)
        if version is None or not version.is_whole():
            stored = replace(plan, steps=[replace(step, given=None) for step in plan.steps])
            version = answer(place.executor, _REPORT, partial(_save, stored, name, output))
        check()
        output.publish(version, plan.claim)
    return Result(version)


def _is_stale(claim: Claim | None, output: Output) -> bool:
    return claim is not None and claim.last_prune != output.last_prune()


def _require_unpruned(claim: Claim | None, output: Output) -> None:
    if _is_stale(claim, output):
        raise StorageError(
            f"{output.root.uri} was pruned after this command read its input, which may name "
            "patients who have withdrawn. Nothing of it was kept. Run the command again."
        )


@contextmanager
def _unless_pruned(plan: Plan, name: str, output: Output) -> Iterator[None]:
    """Stop a command which read its input before the output was pruned.

    `prune` waits for live commands, but a suspended one looks dead. When it wakes, it holds the
    patients who were removed, so whatever it has written since is removed again.
    """
    try:
        _require_unpruned(plan.claim, output)
        yield
    finally:
        if _is_stale(plan.claim, output):
            if name != output.current_name():
                output.store.remove(f"versions/{name}")
            used = {pair for v in output.versions() for pair in v.record["artifacts"].items()}
            for artifact in (step.output for step in plan.steps):
                if (artifact.stage, artifact.key) not in used:
                    output.store.remove(artifact.folder)
            _require_unpruned(plan.claim, output)


def _run_stages(
    todo: Sequence[steps.Step],
    place: Placement,
    cpu_seconds: float,
    track: Callable[[str], AbstractContextManager[work.Progress]],
    check: Callable[[], None],
) -> None:
    """Start each stage as soon as its inputs are stored."""
    waiting: dict[str, list[steps.Step]] = {}
    for step in todo:
        waiting.setdefault(step.name, []).append(step)
    unfinished = dict(waiting)
    running: dict[Outcome[None], tuple[str, ExitStack]] = {}

    def is_ready(name: str) -> bool:
        unmade = [step.output for group in unfinished.values() for step in group]
        return not any(a in unmade for step in waiting[name] for a in step.inputs.values())

    def stop_the_others(failure: type | None, *_: object) -> None:
        if failure:
            place.executor.expect({})

    with ExitStack() as all_tracked:
        all_tracked.push(stop_the_others)
        while unfinished:
            if ready := next(filter(is_ready, waiting), None):
                # What has been read is stored from where it is, before any engine starts.
                if any(step.stage for step in waiting[ready]):
                    place.prepare(cpu_seconds, fits=True)
                place.executor.expect(modules(step.stage for step in chain(*unfinished.values())))
                tracking = all_tracked.enter_context(ExitStack())
                job = partial(_execute, waiting.pop(ready), check)
                outcome = place.executor.submit(ready, job, tracking.enter_context(track(ready)))
                running[outcome] = ready, tracking
            for outcome in place.executor.finished(list(running), wait=not ready):
                outcome()
                name, tracking = running.pop(outcome)
                tracking.close()
                del unfinished[name]


def modules(stages: Iterable[steps.Stage[Any, Any] | None]) -> dict[str, str]:
    """Return what `Executor.expect` takes, for these stages and the report. None is ingestion."""
    found = {s.name if s else INGEST: s.run.__module__ if s else __name__ for s in stages}
    return found | {_REPORT: "raypipe.reporting.page"}


def _execute(
    group: Sequence[steps.Step], check: Callable[[], None], engine: Engine, report: work.Progress
) -> None:
    for step in group:
        check()
        steps.execute(step, engine, report)


def _save(plan: Plan, name: str, output: Output, engine: Engine, _: work.Progress) -> Version:
    settings = plan.settings.model_dump(mode="json", include=set(Settings.model_fields))
    record = {"command": plan.command, "settings": settings, "artifacts": plan.artifacts}
    results = _results(plan, output.store, {**record, **plan.record}, engine)
    _require_unpruned(plan.claim, output)
    return output.save(name, *results)


def _results(
    plan: Plan, store: Location, record: Mapping[str, object], engine: Engine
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
    # Tasks write the tables out while this process draws.
    pieces: list[Callable[[], Any]] = [
        partial(draw, Source(store, record, tables, summary, artifacts=read)),
        partial(render, tables, engine.spread),
    ]
    report, files = engine.together(pieces)
    summary["warnings"] += [str(warning) for warning in report.warnings]
    record["warnings"] = as_json([*warnings, *report.warnings])
    return report.files() | files | {SUMMARY: to_json(summary)}, record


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
