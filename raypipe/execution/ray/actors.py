"""Start or join Ray, and run each stage in an actor that the driver watches."""

import logging
import os
import secrets
import site
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import fsspec
import psutil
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
    ray_engine,
)
from raypipe.execution.work import ONE_THREAD, Progress

_QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
_RESTARTS = 5
_POLL_SECONDS, _ANSWER_SECONDS = 0.25, 5
_DISCOVERY = ("embed", "cluster")
_STORAGE_VARIABLES = ("AWS_", "AZURE_", "CLOUDSDK_", "GCSFS_", "GOOGLE_", "HOME", "USERPROFILE")

# Ray's two agents outlive a killed driver by a minute, in which they try to report its death.
_CLEAN_UP = """
import contextlib, psutil, shutil, sys
processes = [psutil.Process(int(pid)) for pid in sys.argv[2:] if psutil.pid_exists(int(pid))]
sys.stdin.read()  # This ends when the driver does.
for process in processes:
    with contextlib.suppress(psutil.Error):
        process.kill()
shutil.rmtree(sys.argv[1], ignore_errors=True)
"""


@contextmanager
def ray_session(workers: int | None) -> Iterator[None]:
    """Keep this process connected to Ray. A connection that the caller made is left as it is."""
    if ray.is_initialized():
        yield
        return
    address = os.environ.get("RAY_ADDRESS")  # A job's entrypoint has it set too.
    # Ray keeps the first token that a process reads, which may be another cluster's.
    forget_token = AuthenticationTokenLoader.instance().reset_cache
    forget_token()
    with ExitStack() as stack:
        stack.callback(forget_token)
        if address:
            stack.callback(ray.shutdown)
            _join(address)
        else:
            stack.enter_context(_embedded(workers))
        yield


def embedded_environment(home: Path) -> dict[str, str]:
    """Prepare `home`, and return the environment in which Ray talks to this machine alone."""
    # Without this file a head asks three clouds' metadata addresses where it runs, and no setting
    # stops that.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {
        **ONE_THREAD,
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Binds 127.0.0.1, on Linux too.
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_task_oom_retries": "3",
    }


@contextmanager
def _embedded(workers: int | None) -> Iterator[None]:
    """Run a private Ray, of which nothing is left even if this process is killed."""
    others = psutil.Process().children(recursive=True)
    with tempfile.TemporaryDirectory(prefix="raypipe-", ignore_cleanup_errors=True) as home:
        try:
            _start(Path(home), workers)
            started = set(psutil.Process().children(recursive=True)).difference(others)
            command = [sys.executable, "-P", "-c", _CLEAN_UP, home, *(str(p.pid) for p in started)]
            with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as guard:
                try:
                    yield
                finally:
                    guard.kill()
        finally:
            ray.shutdown()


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


class StageActor:
    """Hosts any stage. It keeps no state that matters: a restart resumes from the checkpoints."""

    def __init__(self, variables: Mapping[str, str], fsspec_settings: Mapping[str, Any]) -> None:
        """Reach storage as the driver does: with its home folder, variables and fsspec settings."""
        confine_to_one_thread()
        os.environ.update(variables)
        fsspec.config.conf.update(fsspec_settings)  # fsspec read its own when it was imported.
        self._progress: dict[str, dict[str, tuple[int, int]]] = {}

    def load(self, stages: Sequence[steps.Stage[Any, Any]]) -> None:
        """Do nothing but receive the stages, which imports their code."""

    def execute(self, step: steps.Step, engine: RayEngine) -> dict[str, tuple[int, int]]:
        """Run a step, and return its final progress."""

        def record(name: str, done: int, total: int) -> None:
            self._progress.setdefault(step.name, {})[name] = (done, total)

        steps.execute(step, engine, record)
        return self.progress(step.name)

    def progress(self, stage: str) -> dict[str, tuple[int, int]]:
        """Return the finished and total items of each piece of work so far."""
        return dict(self._progress.get(stage, {}))


@contextmanager
def ray_executor(todo: Sequence[steps.Step], settings: ClusterSettings) -> Iterator[steps.Executor]:
    """Yield a function that runs each step of `todo`, in order, in an actor."""
    with ray_session(settings.workers), ray_engine(settings) as engine:
        watchdog = Watchdog(settings.stack_memory_mb, needs_gpu=engine.device == "cuda")
        last = {_host(step): step for step in todo}
        # Actors and workers load their libraries now, while the first steps run.
        actors = {host: start_actor() for host in last}
        for host, actor in actors.items():
            actor.load.remote([step.stage for step in todo if _host(step) == host])
        cpus = int(ray.available_resources().get("CPU", 0))
        needs_torch = "discovery" in actors and engine.device == "cpu"
        warming = [load_torch.remote() for _ in range(cpus * needs_torch)]

        def execute(step: steps.Step, progress: Progress) -> None:
            _watch(actors[_host(step)], step, engine, progress, watchdog)
            if step is last[_host(step)]:
                ray.kill(actors.pop(_host(step)))

        try:
            yield execute
        finally:
            for actor in actors.values():
                ray.kill(actor)
            for future in warming:
                ray.cancel(future)


def _host(step: steps.Step) -> str:
    """Name a step's actor. Stages share one, as loading libraries can take longer than they do."""
    if step.name == steps.INGEST:
        return step.name
    return "discovery" if step.name in _DISCOVERY else "evaluation"


def start_actor() -> Any:
    """Return the handle of a new `StageActor`."""
    # Only these actors touch storage. On the driver's node they see its disk, outlive any spot
    # worker, and get its credentials as an argument, which Ray neither logs nor shows.
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    variables = {k: v for k, v in os.environ.items() if k.startswith(_STORAGE_VARIABLES)}
    options = ray.remote(StageActor).options(
        num_cpus=0,
        max_concurrency=2,
        max_restarts=_RESTARTS,
        scheduling_strategy=here,
    )
    return options.remote(variables, fsspec.config.conf)


def _watch(
    actor: Any, step: steps.Step, engine: RayEngine, progress: Progress, watchdog: Watchdog
) -> None:
    # Every second of a restart uses up a retry, so only the restarts are limited.
    outcome = actor.execute.options(max_task_retries=-1).remote(step, engine)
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
