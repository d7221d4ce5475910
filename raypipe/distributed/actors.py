"""One actor per stage coordinates that stage's tasks, and the driver watches it."""

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raypipe.config import ClusterSettings
from raypipe.distributed.resources import capacity, shortfall
from raypipe.distributed.session import ray_session
from raypipe.distributed.tasks import Dispatcher, confine_to_one_thread
from raypipe.errors import ClusterError, RaypipeError
from raypipe.stages import steps, work

_RESTARTS = 5
_POLL_SECONDS, _PATIENCE_SECONDS = 0.25, 300
Progress = Callable[[str, int, int], None]


@dataclass(frozen=True)
class RayEngine:
    """The `work.Engine` of a cluster."""

    dispatcher: Dispatcher

    def map(
        self,
        task: work.Task,
        shared: Any,
        items: Mapping[int, Any],
        receive: work.Receiver,
        *,
        stacked: bool,
    ) -> None:
        arguments = {position: (item,) for position, item in items.items()}
        self.dispatcher.run(ray.put((task, shared)), arguments, receive, stacked=stacked)

    def search(
        self,
        step: work.Step,
        shared: Any,
        items: Mapping[int, tuple[Any, work.Result | None]],
        receive: work.Receiver,
    ) -> None:
        from raypipe.distributed.tuning import tune_searches  # Tune is slow to import.

        tune_searches(self.dispatcher, ray.put((step, shared)), items, receive)


class StageActor:
    """Hosts any stage. It keeps no state that matters: a restart resumes from the checkpoints."""

    def __init__(self, stage: str, storage_settings: Mapping[str, str]) -> None:
        confine_to_one_thread()
        os.environ.update(storage_settings)
        self._progress: dict[str, tuple[int, int]] = {}
        if stage != steps.INGEST:
            import_module(f"raypipe.stages.{stage}")

    def execute(self, step: steps.Step) -> dict[str, tuple[int, int]]:
        """Run a step, and return its final progress."""

        def record(name: str, done: int, total: int) -> None:
            self._progress = {**self._progress, name: (done, total)}

        dispatcher = Dispatcher(step.settings.device, step.settings.stack_memory_mb)
        steps.execute(step, RayEngine(dispatcher), record)
        return self._progress

    def progress(self) -> dict[str, tuple[int, int]]:
        """Return the finished and total items of each piece of work so far."""
        return self._progress


@contextmanager
def ray_executor(
    todo: Sequence[steps.Step], settings: ClusterSettings
) -> Iterator[Callable[[steps.Step, Progress], None]]:
    """Yield a function that runs each step of `todo`, in order, in its stage's actor."""
    with ray_session(settings.workers):
        if problem := shortfall(capacity(), settings):
            raise ClusterError(problem)
        # They all start now, so that later ones load their libraries while earlier ones work.
        actors = {stage: _start(stage) for stage in dict.fromkeys(step.stage for step in todo)}
        last = {step.stage: step for step in todo}

        def execute(step: steps.Step, progress: Progress) -> None:
            _watch(actors[step.stage], step, progress)
            if step is last[step.stage]:
                ray.kill(actors.pop(step.stage))

        try:
            yield execute
        finally:
            for actor in actors.values():
                ray.kill(actor)


def _start(stage: str) -> Any:
    # Only these actors touch storage. On the driver's node they see its disk, outlive any spot
    # worker, and get its AWS settings as an argument, which Ray neither logs nor shows.
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    storage = {k: v for k, v in os.environ.items() if k.startswith(("AWS_", "FSSPEC_"))}
    options = ray.remote(StageActor).options(
        num_cpus=0,
        max_concurrency=2,
        max_restarts=_RESTARTS,
        max_task_retries=_RESTARTS,
        scheduling_strategy=here,
    )
    return options.remote(stage, storage)


def _watch(actor: Any, step: steps.Step, progress: Progress) -> None:
    outcome, last_feasible = actor.execute.remote(step), time.monotonic()
    report, finished = actor.progress.remote(), False
    try:
        while not finished:
            finished = bool(ray.wait([outcome], timeout=_POLL_SECONDS)[0])
            if finished or ray.wait([report], timeout=0)[0]:
                for name, (done, total) in ray.get(outcome if finished else report).items():
                    progress(name, done, total)
                report = actor.progress.remote()
            if (problem := shortfall(capacity(), step.settings)) is None:
                last_feasible = time.monotonic()
            elif time.monotonic() - last_feasible > _PATIENCE_SECONDS:
                raise ClusterError(problem)
    except RayError as error:
        raise _original(error) from error


def _original(error: BaseException) -> BaseException:
    """Return what a worker raised, or say what Ray gave up on."""
    while isinstance(error, RayTaskError):
        error = error.cause
    if isinstance(error, RayError) and not isinstance(error, RaypipeError):
        return ClusterError(
            f"Ray gave up after its retries: {error}\nFinished work is kept. Run the same command "
            "again, with fewer `workers` or a lower `stack_memory_mb` if memory ran out."
        )
    return error
