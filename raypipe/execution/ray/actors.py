"""Start or join Ray, and run each stage in an actor that the driver watches."""

import logging
import os
import secrets
import site
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import ray
from ray._private import ray_constants
from ray._raylet import AuthenticationTokenLoader
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raypipe.config import ClusterSettings
from raypipe.errors import ClusterError, InputError
from raypipe.execution import steps
from raypipe.execution.ray.tasks import (
    RayEngine,
    Watchdog,
    confine_to_one_thread,
    load_torch,
    survey,
)
from raypipe.execution.work import ONE_THREAD, Progress

_QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}


@contextmanager
def ray_session(workers: int | None) -> Iterator[None]:
    """Keep this process connected to Ray. A connection that the caller made is left as it is."""
    if ray.is_initialized():
        yield
        return
    address = os.environ.get("RAY_ADDRESS")  # A job's entrypoint has it set too.
    with tempfile.TemporaryDirectory(prefix="raypipe-", ignore_cleanup_errors=True) as home:
        # Ray keeps the first token that a process reads, which may be another cluster's.
        AuthenticationTokenLoader.instance().reset_cache()
        try:
            if address:
                _join(address)
            else:
                _start(Path(home), workers)
            yield
        finally:
            ray.shutdown()
            AuthenticationTokenLoader.instance().reset_cache()


def embedded_environment(home: Path) -> dict[str, str]:
    """Prepare `home`, and return the environment in which Ray talks to this machine alone."""
    # Without this file a head asks three clouds' metadata addresses where it runs, and no setting
    # stops that.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    real_home = Path.home()
    kept = {
        "AWS_CONFIG_FILE": real_home / ".aws" / "config",
        "AWS_SHARED_CREDENTIALS_FILE": real_home / ".aws" / "credentials",
        "PYTHONUSERBASE": site.getuserbase(),
    }
    return {
        **{name: os.environ.get(name, str(path)) for name, path in kept.items()},
        **ONE_THREAD,
        "HOME": str(home),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Binds 127.0.0.1, on Linux too.
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_task_oom_retries": "3",
    }


def _start(home: Path, workers: int | None) -> None:
    """Start the embedded Ray, and give the caller its environment back."""
    before = dict(os.environ)
    os.environ.update(embedded_environment(home))
    # Ray read the loopback switch when it was imported.
    switch, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
    try:
        ray.init("local", num_cpus=workers, include_dashboard=False, **_QUIET)
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = switch
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


def _join(address: str) -> None:
    if address.startswith(("ray://", "http://", "https://")) or address == "local":
        raise InputError(
            f"RAY_ADDRESS is {address}, but raypipe joins a cluster only from one of its nodes. "
            "Use `ray job submit`, set RAY_ADDRESS=auto on a node, or unset it to run here."
        )
    try:
        ray.init(address, **_QUIET)
    except (ConnectionError, ray.exceptions.RayError) as error:
        raise ClusterError(
            f"Cannot join the Ray cluster at RAY_ADDRESS={address}: {error}"
        ) from error


_RESTARTS = 5
_POLL_SECONDS, _WARM_SECONDS, _ANSWER_SECONDS = 0.25, 10, 60
_GUESTS = {"explain": "evaluate", "classify": "evaluate", "changes": "evaluate"}
"""Stages that share another's actor, since loading libraries can take longer than they do."""


class StageActor:
    """Hosts any stage. It keeps no state that matters: a restart resumes from the checkpoints."""

    def __init__(
        self, stages: Collection[steps.Stage[Any, Any]], storage_settings: Mapping[str, str]
    ) -> None:
        confine_to_one_thread()
        os.environ.update(storage_settings)
        self._progress: dict[str, dict[str, tuple[int, int]]] = {}
        # Receiving the stages has imported their code. Tune is slow to import too.
        if any(stage.name == "embed" for stage in stages):
            import raypipe.execution.ray.tuning  # noqa: F401

    def execute(self, step: steps.Step) -> dict[str, tuple[int, int]]:
        """Run a step, and return its final progress."""

        def record(name: str, done: int, total: int) -> None:
            self._progress.setdefault(step.name, {})[name] = (done, total)

        engine = RayEngine(step.settings.device, step.settings.stack_memory_mb)
        steps.execute(step, engine, record)
        return self.progress(step.name)

    def progress(self, stage: str) -> dict[str, tuple[int, int]]:
        """Return the finished and total items of each piece of work so far."""
        return dict(self._progress.get(stage, {}))


@contextmanager
def ray_executor(todo: Sequence[steps.Step], settings: ClusterSettings) -> Iterator[steps.Executor]:
    """Yield a function that runs each step of `todo`, in order, in its stage's actor."""
    with ray_session(settings.workers):
        watchdog = Watchdog(settings)
        # Every actor and worker starts now, so that no stage waits for libraries to load.
        hosts = {step.name: _GUESTS.get(step.name, step.name) for step in todo}
        actors = {
            host: _start_actor([s.stage for s in todo if s.stage and hosts[s.name] == host])
            for host in dict.fromkeys(hosts.values())
        }
        warming = [load_torch.remote() for _ in range(survey().total("CPU"))]
        last = {hosts[step.name]: step for step in todo}

        def execute(step: steps.Step, progress: Progress) -> None:
            host = hosts[step.name]
            _watch(actors[host], step, progress, watchdog)
            if step is last[host]:
                ray.kill(actors.pop(host))

        try:
            loading = [*warming, *(actor.progress.remote(host) for host, actor in actors.items())]
            ray.wait(loading, num_returns=len(loading), timeout=_WARM_SECONDS)
            yield execute
        finally:
            for actor in actors.values():
                ray.kill(actor)
            for future in warming:
                ray.cancel(future)


def _start_actor(stages: Collection[steps.Stage[Any, Any]]) -> Any:
    # Only these actors touch storage. On the driver's node they see its disk, outlive any spot
    # worker, and get its AWS settings as an argument, which Ray neither logs nor shows.
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    storage = {k: v for k, v in os.environ.items() if k.startswith(("AWS_", "FSSPEC_"))}
    options = ray.remote(StageActor).options(
        num_cpus=0,
        max_concurrency=2,
        max_restarts=_RESTARTS,
        scheduling_strategy=here,
    )
    return options.remote(stages, storage)


def _watch(actor: Any, step: steps.Step, progress: Progress, watchdog: Watchdog) -> None:
    # Every second of a restart uses up a retry, so only the restarts are limited.
    outcome = actor.execute.options(max_task_retries=-1).remote(step)
    while not ray.wait([outcome], timeout=_POLL_SECONDS)[0]:
        with suppress(RayError):  # The actor may be starting or restarting.
            counts = ray.get(actor.progress.remote(step.name), timeout=_ANSWER_SECONDS)
            _relay(counts, progress)
        watchdog.check()
    try:
        _relay(ray.get(outcome), progress)
    except RayError as error:
        raise _original(error) from error


def _relay(counts: Mapping[str, tuple[int, int]], progress: Progress) -> None:
    for name, (done, total) in counts.items():
        progress(name, done, total)


def _original(error: BaseException) -> BaseException:
    """Return what a worker raised, or say what Ray gave up on."""
    while isinstance(error, RayTaskError):
        error = error.cause
    if isinstance(error, RayError):
        return ClusterError(
            f"Ray gave up after its retries: {error}\nFinished work is kept. Run the same command "
            "again, with fewer `workers` or a lower `stack_memory_mb` if memory ran out."
        )
    return error
