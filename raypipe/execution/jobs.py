"""Where the parts of a command run: in this process, or in the actors of a Ray cluster."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Generic, Protocol

from raypipe.config import ClusterSettings
from raypipe.execution.work import (
    Answer,
    Engine,
    InlineEngine,
    Progress,
    one_thread,
    torch_device,
    unreported,
)

INGEST = "ingest"

_RAY_START_SECONDS, _PARALLEL_SHARE = 16, 0.8
"""What starting Ray and its workers costs, and the share of a run that then fans out as tasks."""

Job = Callable[[Engine, Progress], Answer]
"""A stage's work, which may be sent to another process and may run twice."""

Outcome = Callable[[], Answer]
"""Fetches a job's answer, or raises its error. Passing it to another job moves no data."""


@dataclass(frozen=True, eq=False)
class Here(Generic[Answer]):
    """An `Outcome` that this process holds."""

    answer: Answer

    def __call__(self) -> Answer:
        return self.answer


class Executor(Protocol):
    """Runs jobs. The name of a job's stage decides where."""

    def expect(self, stages: Mapping[str, str]) -> None:
        """Get ready for these stages, each given with the module of its code, and end others."""

    def submit(
        self, stage: str, job: Job[Answer], progress: Progress = unreported
    ) -> Outcome[Answer]:
        """Start a job."""

    def finished(self, outcomes: Sequence[Outcome[Any]], *, wait: bool) -> list[Outcome[Any]]:
        """Return those that are ready. With `wait`, there is at least one."""


def answer(executor: Executor, stage: str, job: Job[Answer]) -> Answer:
    """Run one job to its end."""
    return executor.finished([executor.submit(stage, job)], wait=True)[0]()


@dataclass(frozen=True)
class InlineExecutor:
    """Runs each job as it is submitted."""

    engine: Engine

    def expect(self, stages: Mapping[str, str]) -> None:
        pass

    def submit(
        self, stage: str, job: Job[Answer], progress: Progress = unreported
    ) -> Outcome[Answer]:
        return Here(job(self.engine, progress))

    def finished(self, outcomes: Sequence[Outcome[Any]], *, wait: bool) -> list[Outcome[Any]]:
        return list(outcomes)


class Placement(ExitStack):
    """A command's `executor`. Ray is started once work calls for it, and kept until the exit."""

    def __init__(self, settings: ClusterSettings) -> None:
        super().__init__()
        self._settings = settings
        self.executor: Executor = InlineExecutor(InlineEngine())
        self._settled = False

    def prepare(self, cpu_seconds: float, *, fits: bool) -> None:
        """Choose the executor for that much work. Only work that `fits` models needs torch."""
        if self._settled:
            return
        if choose_engine(self._settings, cpu_seconds) == "ray":
            from raypipe.execution.ray.actors import ray_executor

            self.executor = self.enter_context(ray_executor(self._settings))
            self._settled = True
        elif fits:
            self.enter_context(one_thread())
            self.executor = InlineExecutor(InlineEngine(torch_device(self._settings.device)))
            self._settled = True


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
