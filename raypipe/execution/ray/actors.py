"""Start or join Ray, and run each stage in an actor that the driver watches."""

import importlib._bootstrap
import logging
import os
import secrets
import site
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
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
from raypipe.execution.jobs import INGEST, Job, Outcome
from raypipe.execution.ray.tasks import (
    RayEngine,
    Watchdog,
    load_modules,
    ray_engine,
    set_up_process,
)
from raypipe.execution.work import ONE_THREAD, Answer, Progress, unreported

_QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
_RESTARTS, _JOBS_AT_ONCE = 5, 16
_POLL_SECONDS, _ANSWER_SECONDS = 0.25, 5
_STACKED = {"embed", "cluster"}
_OWN_VARIABLES = ("RAY_", "CUDA_")
"""Those that Ray sets for each of its processes."""

_Counts = dict[tuple[str, str], tuple[int, int]]
"""By stage and piece of work, the finished and total items."""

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
        # Nobody can look at this Ray's metrics, or at its list of tasks.
        "RAY_enable_metrics_collection": "0",
        "RAY_event_stats": "0",
        "RAY_task_events_report_interval_ms": "0",
        "REPORTER_UPDATE_INTERVAL_MS": "600000",
    }


@contextmanager
def _embedded(workers: int | None) -> Iterator[None]:
    """Run a private Ray, of which nothing is left even if this process is killed."""
    others = psutil.Process().children(recursive=True)
    with tempfile.TemporaryDirectory(prefix="raypipe-", ignore_cleanup_errors=True) as home:
        try:
            _start(Path(home), workers)
            started = set(psutil.Process().children(recursive=True)).difference(others)
            for process in started:
                # These two serve an autoscaler and relay logs. One takes a second to end by itself.
                with suppress(psutil.Error):
                    if any(word.endswith("monitor.py") for word in process.cmdline()):
                        process.kill()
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
    """Hosts any job. It keeps no state that matters: a restart resumes from the checkpoints."""

    def __init__(self, folder: str, variables: Mapping[str, str], fsspec_settings: Any) -> None:
        """Reach files as the driver does: from its folder, with its variables and settings."""
        os.chdir(folder)
        os.environ.update(variables)
        set_up_process()
        import_in_turn()
        fsspec.config.conf.update(fsspec_settings)  # fsspec read its own when it was imported.
        self._progress: _Counts = {}

    def load(self, module: str) -> None:
        """Import a stage's code before it is needed."""
        importlib.import_module(module)

    def execute(self, stage: str, job: Job[Answer], engine: RayEngine) -> Answer:
        """Run a job."""

        def record(name: str, done: int, total: int) -> None:
            self._progress[stage, name] = done, total

        return job(engine, record)

    def progress(self) -> _Counts:
        """Return the finished and total items of each piece of work so far."""
        return dict(self._progress)


def import_in_turn() -> None:
    """Two threads that import parts of one package at the same time can fail with a deadlock."""
    machinery: Any = importlib._bootstrap  # Both `import` and `import_module` end up here.
    lock, load = threading.RLock(), machinery._find_and_load

    def locked(*arguments: Any) -> Any:
        with lock:
            return load(*arguments)

    machinery._find_and_load = locked


@dataclass(frozen=True)
class _Remote:
    """A `jobs.Outcome` in Ray's object store."""

    reference: ray.ObjectRef

    def __call__(self) -> Any:
        try:
            return ray.get(self.reference)
        except RayError as error:
            raise _original(error) from error


class RayExecutor:
    """The `jobs.Executor` of a cluster. An actor lives while one of its stages is expected."""

    def __init__(self, engine: RayEngine) -> None:
        self._engine = engine
        self._watchdog = Watchdog(engine.stack_memory_mb, needs_gpu=engine.device == "cuda")
        self._actors: dict[str, Any] = {}
        self._expected: set[str] = set()
        self._watched: dict[_Remote, tuple[str, Progress]] = {}
        self._warming: list[ray.ObjectRef] = []

    def expect(self, stages: Mapping[str, str]) -> None:
        """Let actors and workers load their libraries now, while earlier stages run."""
        for host in self._actors.keys() - map(_host, stages):
            ray.kill(self._actors.pop(host))
        for stage in (stage for stage in stages if stage not in self._expected):
            self._actor(stage).load.remote(stages[stage])
        if _STACKED & stages.keys() and not self._warming:
            modules = [stages[stage] for stage in _STACKED & stages.keys()]
            modules += ["torch"] if self._engine.device == "cpu" else []
            cpus = int(ray.available_resources().get("CPU", 0))
            self._warming = [load_modules.remote(modules) for _ in range(cpus)]
        self._expected = set(stages)

    def submit(
        self, stage: str, job: Job[Answer], progress: Progress = unreported
    ) -> Outcome[Answer]:
        """Send a job to its stage's actor."""
        # Every second of a restart uses up a retry, so only the restarts are limited.
        execute = self._actor(stage).execute.options(max_task_retries=-1)
        outcome = _Remote(execute.remote(stage, job, self._engine))
        self._watched[outcome] = stage, progress
        return outcome

    def finished(self, outcomes: Sequence[Any], *, wait: bool) -> list[Outcome[Any]]:
        """Relay progress, and give up if the cluster has no node for the work."""
        by_reference = {outcome.reference: outcome for outcome in outcomes}
        while True:
            ready, _ = ray.wait(list(by_reference), timeout=_POLL_SECONDS * wait, fetch_local=False)
            if not ready and not wait:
                return []
            self._relay([self._watched[outcome] for outcome in outcomes])
            if ready:
                return [by_reference[reference] for reference in ready]
            self._watchdog.check()

    def close(self) -> None:
        """End the actors, and with them whatever they still have running."""
        for actor in self._actors.values():
            ray.kill(actor)
        for future in self._warming:
            ray.cancel(future)

    def _actor(self, stage: str) -> Any:
        if (host := _host(stage)) not in self._actors:
            self._actors[host] = start_actor()
        return self._actors[host]

    def _relay(self, watched: Sequence[tuple[str, Progress]]) -> None:
        progress = {stage: report for stage, report in watched if report is not unreported}
        for host in set(map(_host, progress)):
            with suppress(RayError):  # The actor may be starting or restarting.
                counts = ray.get(self._actors[host].progress.remote(), timeout=_ANSWER_SECONDS)
                for (stage, name), (done, total) in counts.items():
                    progress.get(stage, unreported)(name, done, total)


@contextmanager
def ray_executor(settings: ClusterSettings) -> Iterator[RayExecutor]:
    """Yield the executor of a command, on the cluster or on a Ray of its own."""
    with (
        ray_session(settings.workers),
        ray_engine(settings) as engine,
        closing(RayExecutor(engine)) as executor,
    ):
        yield executor


def _host(stage: str) -> str:
    """Name a stage's actor. The analysis has one, which loads its libraries and the cohort once."""
    return INGEST if stage == INGEST else "analysis"


def start_actor() -> Any:
    """Return the handle of a new `StageActor`."""
    # Only these actors touch storage. On the driver's node they see its disk, outlive any spot
    # worker, and get its credentials as an argument, which Ray neither logs nor shows.
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    variables = {k: v for k, v in os.environ.items() if not k.startswith(_OWN_VARIABLES)}
    options = ray.remote(StageActor).options(
        num_cpus=0,
        max_concurrency=_JOBS_AT_ONCE,
        max_restarts=_RESTARTS,
        scheduling_strategy=here,
    )
    return options.remote(str(Path.cwd()), variables, fsspec.config.conf)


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
