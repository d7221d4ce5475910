"""The Ray engine: work fans out as tasks, for as long as the cluster has a node for them."""

import gc
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayActorError, RayError, RayTaskError
from threadpoolctl import threadpool_limits

from raypipe.config import ClusterSettings
from raypipe.errors import ClusterError
from raypipe.execution import GARBAGE_THRESHOLD
from raypipe.execution.ray.parcels import Parcel, pack, unpack
from raypipe.execution.work import (
    ONE_THREAD,
    Answer,
    Item,
    Receiver,
    RoundTask,
    Search,
    Task,
    Work,
    torch_device,
)

# How long a run goes on with no node that can take its tasks, in seconds.
_REFUSED_BY_AUTOSCALER, _NODES_LOST, _NODES_STARTING = 30, 300, 1800
_WINDOW = 4096  # Pending tasks are all that an autoscaler sees, so this suits the largest cluster.
_MOST_AHEAD = 64  # Of the blocks of a file, each of which waits in memory.
_RETRIES = 10  # Of a task whose worker or node died. An exception is never retried.
_GPUS_ASKED_OF_AUTOSCALER, _GPU_START_SECONDS = 8, 120


class _Autoscaler(NamedTuple):
    """Whether one launched the cluster, and the requests that it can place nowhere."""

    present: bool
    refused: list[dict[str, float]]


def _autoscaler() -> _Autoscaler:
    """Ray has no public way to ask this, and never tells what an autoscaler could start."""
    from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply
    from ray.experimental.internal_kv import internal_kv_get_gcs_client

    reply = GetClusterStatusReply.FromString(internal_kv_get_gcs_client().get_cluster_status(60))
    scaling = reply.autoscaling_state
    starting = scaling.pending_instances or scaling.pending_instance_requests
    refused = [] if starting else scaling.infeasible_resource_requests
    return _Autoscaler(
        any(node.instance_id for node in reply.cluster_resource_state.node_states),
        [dict(request.resources_bundle) for request in refused],
    )


class Watchdog:
    """Turns a wait that cannot end into a `ClusterError`, at once if the cluster is fixed."""

    def __init__(self, stack_memory_mb: int, *, needs_gpu: bool) -> None:
        self._stack_memory_mb = stack_memory_mb
        self._requests = [{"CPU": 1, "memory": stack_memory_mb << 20}] + [{"GPU": 1}] * needs_gpu
        self._last_able = self._last_hopeful = time.monotonic()
        if (request := self._unmet()) and not _autoscaler().present:
            raise self._error(request, autoscaled=False)

    def check(self) -> None:
        """Raise if tasks have had nowhere to run for too long."""
        now = time.monotonic()
        if not (request := self._unmet()):
            self._last_able = self._last_hopeful = now
            return
        autoscaled, refused = _autoscaler()
        if request not in refused or not autoscaled:
            self._last_hopeful = now
        patience = _NODES_STARTING if autoscaled else _NODES_LOST
        if now - self._last_able > patience or now - self._last_hopeful > _REFUSED_BY_AUTOSCALER:
            raise self._error(request, autoscaled=autoscaled)

    def _unmet(self) -> dict[str, int] | None:
        """Return a request that no live node is large enough for."""
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        for request in self._requests:
            if not any(all(node.get(r, 0) >= n for r, n in request.items()) for node in nodes):
                return request
        return None

    def _error(self, request: dict[str, int], *, autoscaled: bool) -> ClusterError:
        need, remedy = f"a CPU and {self._stack_memory_mb} MiB of memory", "lower `stack_memory_mb`"
        if "GPU" in request:
            need, remedy = "a GPU", "set `device: cpu`"
        return ClusterError(
            f"A task needs {need}, but the Ray cluster has no such node"
            f"{' and does not start one' if autoscaled else ''}. Add one, or {remedy}."
        )


@cache
def set_up_process() -> None:
    """Keep a Ray process to one thread for good, whatever its node's environment says."""
    os.environ.update(ONE_THREAD)
    threadpool_limits(1)
    gc.set_threshold(GARBAGE_THRESHOLD)


@ray.remote(max_retries=_RETRIES, scheduling_strategy="DEFAULT")
def raypipe_task(item: Any, *job: Any) -> object:
    """Run one item on a CPU."""
    set_up_process()
    task, shared = unpack(*job)
    return task(shared, item, "cpu")


@cache
def _task_taking(megabytes: int) -> Any:
    return raypipe_task.options(num_cpus=1, memory=megabytes << 20)


def _plain(function: Callable[[Item], Answer], item: Item, device: str) -> Answer:
    return function(item)


def _own_copy(reference: ray.ObjectRef) -> Any:
    """Return a result that can be changed in place, or raise the very error of its task."""
    try:
        return deepcopy(ray.get(reference))
    except RayTaskError as error:
        raise error.cause from None


@ray.remote(num_cpus=1, max_retries=0)
def load_modules(modules: Sequence[str]) -> None:
    """Make a worker ready for its first tasks."""
    set_up_process()
    for module in modules:
        import_module(module)


class GpuWorker:
    """Runs stacks on one card. A process keeps the first card that it uses, so this is an actor."""

    def __init__(self) -> None:
        set_up_process()

    def device(self, wanted: str) -> str:
        """Return the device that this worker has for the setting `wanted`."""
        return torch_device(wanted)

    def run(self, item: Any, *job: Any) -> object:
        """Run one item."""
        task, shared = unpack(*job)
        return task(shared, item, "cuda")


@dataclass(frozen=True)
class RayEngine:
    """The `work.Engine` of a cluster. If it has `gpu_workers`, they run all stacked tasks."""

    stack_memory_mb: int
    gpu_workers: Sequence[Any] = ()

    @property
    def device(self) -> str:
        """Where every stacked task runs."""
        return "cuda" if self.gpu_workers else "cpu"

    def map(
        self, task: Task, shared: Any, items: Mapping[int, Any], receive: Receiver, *, stacked: bool
    ) -> None:
        """Run the items, starting them in their order."""
        run = self._on_gpus if stacked and self.gpu_workers else self._on_cpus
        run(pack((task, shared), ray.put), items, receive)

    def search(
        self, evaluate: RoundTask, shared: Any, searches: Mapping[int, Search], receive: Receiver
    ) -> None:
        """Run each round as a Tune trial."""
        from raypipe.execution.ray.tuning import tune_searches  # Tune is slow to import.

        tune_searches(evaluate, shared, searches, receive, Work(self))

    def together(self, functions: Sequence[Callable[[], Answer]]) -> list[Answer]:
        """Run each function in a thread, where it mostly waits for its tasks."""
        with ThreadPoolExecutor(max(1, len(functions))) as pool:
            return [call.result() for call in [pool.submit(one) for one in functions]]

    def spread(self, function: Callable[[Item], Answer], items: Iterable[Item]) -> Iterator[Answer]:
        """Run the items as tasks, only as far ahead of their use as keeps the cluster busy."""
        job, running = pack((_plain, function), ray.put), deque[ray.ObjectRef]()
        ahead = min(_MOST_AHEAD, 2 + 2 * int(ray.cluster_resources().get("CPU", 0)))
        try:
            for item in items:
                running.append(self._submit(job, item))
                if len(running) == ahead:
                    yield _own_copy(running.popleft())
            while running:
                yield _own_copy(running.popleft())
        finally:
            for future in running:
                ray.cancel(future)

    def _submit(self, job: Parcel, item: Any) -> ray.ObjectRef:
        return _task_taking(self.stack_memory_mb).remote(item, *job)

    def _on_cpus(self, job: Parcel, items: Mapping[int, Any], receive: Receiver) -> None:
        queue, running = deque(items), dict[ray.ObjectRef, int]()
        try:
            while queue or running:
                while queue and len(running) < _WINDOW:
                    position = queue.popleft()
                    running[self._submit(job, items[position])] = position
                (finished,), _ = ray.wait(list(running))
                receive(running.pop(finished), ray.get(finished))
        finally:
            for future in running:
                ray.cancel(future)

    def _on_gpus(self, job: Parcel, items: Mapping[int, Any], receive: Receiver) -> None:
        """Give a worker an item only once it has answered, so that none waits for a node."""
        queue, left, deaths = deque(items), len(items), dict.fromkeys(items, 0)
        idle: list[Any] = []
        running: dict[ray.ObjectRef, tuple[Any, int | None]] = {}

        def await_worker(worker: Any) -> None:
            running[worker.device.options(max_task_retries=-1).remote("gpu")] = worker, None

        for worker in self.gpu_workers:
            await_worker(worker)
        try:
            while left:
                while queue and idle:
                    worker, waiting = idle.pop(), queue.popleft()
                    running[worker.run.remote(items[waiting], *job)] = worker, waiting
                (finished,), _ = ray.wait(list(running))
                worker, position = running.pop(finished)
                try:
                    result = ray.get(finished)
                except RayActorError:
                    if position is None or deaths[position] == _RETRIES:
                        raise
                    deaths[position] += 1
                    queue.appendleft(position)
                    await_worker(worker)
                    continue
                idle.append(worker)
                if position is not None:
                    receive(position, result)
                    left -= 1
        finally:
            for future in running:
                ray.cancel(future)


@contextmanager
def ray_engine(settings: ClusterSettings) -> Iterator[RayEngine]:
    """Yield the engine of a run. Its kind of device is settled here, before any task starts.

    `device: auto` takes the GPUs that are free now and that torch can use. `device: gpu` waits for
    GPUs, and asks an autoscaler for them.
    """
    count = 0 if settings.device == "cpu" else int(ray.available_resources().get("GPU", 0))
    if settings.device == "gpu":
        least = _GPUS_ASKED_OF_AUTOSCALER if _autoscaler().present else 1
        count = max(least, int(ray.cluster_resources().get("GPU", 0)))
    # A worker holds no CPU, which would be lost to other tasks for the whole run.
    options: Any = ray.remote(GpuWorker).options(num_cpus=0, num_gpus=1, max_restarts=-1)
    workers = usable = [options.remote() for _ in range(count)]
    try:
        if settings.device == "auto":
            usable = _usable(workers)
        yield RayEngine(settings.stack_memory_mb, usable)
    finally:
        for worker in workers:
            ray.kill(worker)


def _usable(workers: Sequence[Any]) -> list[Any]:
    """Return the workers whose card torch can use, and end the others."""
    answers, usable = [worker.device.remote("auto") for worker in workers], []
    deadline = time.monotonic() + _GPU_START_SECONDS  # Another job may have just taken the card.
    for worker, answer in zip(workers, answers, strict=True):
        with suppress(RayError):
            if ray.get(answer, timeout=max(0, deadline - time.monotonic())) == "cuda":
                usable.append(worker)
                continue
        ray.kill(worker)
    return usable
