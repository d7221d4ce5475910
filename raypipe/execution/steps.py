"""A stage makes one artifact from earlier ones. Its key says whether that has been done before."""

import ast
import sys
import time
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Generic, TypeVar

from raypipe.config import PLACEMENT, ClusterSettings, Settings
from raypipe.execution.jobs import INGEST, Here, Outcome
from raypipe.execution.work import Engine, Progress, Work
from raypipe.storage.artifacts import Artifact, checksum, fingerprint
from raypipe.storage.location import Location
from raypipe.storage.records import Findings, Record, field_types

_PACKAGE = Path(__file__).parents[1]
_PLUMBING = ("raypipe.errors", "raypipe.execution", "raypipe.notes", "raypipe.storage")
"""Code that moves values about and computes none."""

Inputs = TypeVar("Inputs")
Output = TypeVar("Output", bound=Record)


@dataclass(frozen=True)
class Stage(Generic[Inputs, Output]):
    """What a stage reads and makes. Its key follows from this declaration.

    Attributes
    ----------
    name, artifact
        As `raypipe status` and the store call the stage and its output.
    inputs
        A named tuple with a field for each artifact that it reads, typed as that artifact's record.
    settings
        The settings that it reads, less those that are `unused` under the study's other settings.
        It is handed the defaults of all others, so nothing outside its key can change its output.
    tables
        The tables that it may add to the results.
    """

    name: str
    artifact: str
    run: Callable[[Inputs, Settings, Work], Output]
    inputs: type[Inputs]
    settings: Set[str]
    tables: Set[str] = frozenset()
    unused: Callable[[Settings], Set[str]] | None = None

    def reads(self, settings: Settings) -> dict[str, object]:
        """Return the settings that can change the artifact, as JSON values."""
        unused = self.unused(settings) if self.unused else set()
        return settings.model_dump(mode="json", include=set(self.settings - unused))


@dataclass(frozen=True)
class Step:
    """One artifact of a plan: computed by a `stage`, `given` as it was read, or else finished."""

    name: str
    output: Artifact
    settings: Settings = field(default_factory=Settings)
    stage: Stage[Any, Any] | None = None
    inputs: Mapping[str, Artifact] = field(default_factory=dict)
    code: str = ""
    given: Outcome[Record] | None = None


def ingestion(store: Location, name: str, record: Record) -> Step:
    """Return the step that stores `record` under the hash of its content."""
    return Step(INGEST, Artifact(store, name, fingerprint(record.to_parts())), given=Here(record))


def computation(
    store: Location,
    stage: Stage[Inputs, Output],
    available: Mapping[str, Artifact],
    settings: ClusterSettings,
) -> Step:
    """Return the step in which `stage` makes its artifact from those that it declares."""
    inputs = {role: available[role] for role in field_types(stage.inputs) if role in available}
    decisive = stage.reads(Settings(**dict(settings)))
    keys = {role: artifact.key for role, artifact in inputs.items()}
    code = code_version(stage)
    key = fingerprint({"inputs": keys, "settings": decisive, "code": code})
    own = Settings.model_validate(decisive | settings.model_dump(include=PLACEMENT))
    return Step(stage.name, Artifact(store, stage.artifact, key), own, stage, inputs, code)


def execute(step: Step, engine: Engine, progress: Progress) -> None:
    """Run the step, taking up whatever an earlier attempt finished."""
    started, record, stage = time.perf_counter(), step.given() if step.given else None, step.stage
    provenance: dict[str, object] = {"inputs": {role: a.key for role, a in step.inputs.items()}}
    if stage is not None:
        # The memory setting decides how work is cut, and so which task has which position.
        checkpoints = step.output.checkpoints(f"{step.settings.stack_memory_mb}mb")
        kinds = field_types(stage.inputs)
        inputs = stage.inputs(**{role: a.load(kinds[role]) for role, a in step.inputs.items()})
        record = stage.run(inputs, step.settings, Work(engine, checkpoints, progress))
        provenance |= {"settings": stage.reads(step.settings), "code": step.code}
    if record is not None:
        parts = record.to_parts()
        if stage and (undeclared := Findings.from_parts(parts).tables.keys() - stage.tables):
            raise TypeError(f"The stage {stage.name} does not declare {sorted(undeclared)}")
        provenance["seconds"] = round(time.perf_counter() - started, 3)
        step.output.write(parts, provenance, record.axes())
        step.output.share(parts)
    elif not step.output.is_finished():  # An earlier version's, which no step can make again.
        raise step.output.damaged()


def code_version(stage: Stage[Inputs, Output]) -> str:
    """Return a hash of the stage's module and of all that it imports, less comments and docs."""
    module = sys.modules[stage.run.__module__]
    return fingerprint({"code": sorted(code_behind(Path(module.__file__ or "")).values())})[:12]


def code_behind(start: Path) -> dict[Path, str]:
    """Return the hash of each source file that `start` imports, directly or not, and its own."""
    hashes, todo = dict[Path, str](), [start]
    while todo:
        if (file := todo.pop()) not in hashes:
            hashes[file], imported = _read_source(file)
            todo += imported
    return hashes


@cache
def _read_source(file: Path) -> tuple[str, list[Path]]:
    tree, imported = ast.parse(file.read_bytes()), []
    blocks: list[Any] = [tree]
    while blocks:
        node = blocks.pop()
        if isinstance(node, ast.ImportFrom) and node.module:
            found = (_file(f"{node.module}.{a.name}") or _file(node.module) for a in node.names)
            imported += [file for file in found if file]
        for part in ("body", "orelse", "finalbody", "handlers"):
            if statements := getattr(node, part, None):
                setattr(node, part, [one for one in statements if not _is_docstring(one)])
                blocks += statements
    return checksum(ast.dump(tree).encode()), imported


def _is_docstring(node: ast.AST) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


@cache
def _file(module: str) -> Path | None:
    """Return the source of one of raypipe's modules that compute."""
    package, *names = module.split(".")
    if package != "raypipe" or module.startswith(_PLUMBING):
        return None
    path = _PACKAGE.joinpath(*names)
    return next((f for f in (path.with_suffix(".py"), path / "__init__.py") if f.is_file()), None)
