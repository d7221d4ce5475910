"""The Ray engine: work fans out as tasks, for as long as the cluster has a node for them."""

import os
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import ray
from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply, NodeStatus
from ray.experimental.internal_kv import internal_kv_get_gcs_client
from threadpoolctl import threadpool_limits

from raypipe.config import ClusterSettings
from raypipe.errors import ClusterError
from raypipe.execution.work import (
    ONE_THREAD,
    Answer,
    Receiver,
    RoundTask,
    Search,
    Task,
    Work,
    torch_device,
)

# How long a run goes on with no node that can take its tasks, in seconds.
_REFUSED_BY_AUTOSCALER, _NODES_LOST, _NODES_STARTING = 30, 300, 1800


class Survey(NamedTuple):
    """The cluster now. Ray does not tell what an autoscaler could start, only what it refuses.

    Attributes
    ----------
    nodes
        The resources of each live node.
    elastic
        Whether an autoscaler launched the cluster.
    refused
        The requests that it can place nowhere, while it has no node on the way.
    """

    nodes: list[dict[str, float]]
    elastic: bool
    refused: list[dict[str, float]]

    def total(self, resource: str) -> int:
        """Return the amount of `resource` on all live nodes."""
        return int(sum(node.get(resource, 0) for node in self.nodes))

    def can_run(self, request: dict[str, int]) -> bool:
        """Return whether some live node is large enough for `request`."""
        return any(all(node.get(r, 0) >= n for r, n in request.items()) for node in self.nodes)


def survey() -> Survey:
    """Ask the cluster for its state."""
    reply = GetClusterStatusReply.FromString(internal_kv_get_gcs_client().get_cluster_status(60))
    nodes = [n for n in reply.cluster_resource_state.node_states if n.status != NodeStatus.DEAD]
    scaling = reply.autoscaling_state
    starting = scaling.pending_instances or scaling.pending_instance_requests
    return Survey(
        [dict(node.total_resources) for node in nodes],
        any(node.instance_id for node in nodes),
        []
        if starting
        else [dict(r.resources_bundle) for r in scaling.infeasible_resource_requests],
    )


class Watchdog:
    """Turns a wait that cannot end into a `ClusterError`, at once if the cluster is fixed."""

    def __init__(self, settings: ClusterSettings) -> None:
        self._request = {"CPU": 1, "memory": settings.stack_memory_mb << 20}
        if settings.device == "gpu":
            self._request["GPU"] = 1
        self._last_able = self._last_hopeful = time.monotonic()
        if not (state := survey()).elastic and not state.can_run(self._request):
            raise self._error(state)

    def check(self) -> None:
        """Raise if tasks have had nowhere to run for too long."""
        state, now = survey(), time.monotonic()
        if state.can_run(self._request):
            self._last_able = self._last_hopeful = now
        elif self._request not in state.refused or not state.elastic:
            self._last_hopeful = now
        patience = _NODES_STARTING if state.elastic else _NODES_LOST
        if now - self._last_able > patience or now - self._last_hopeful > _REFUSED_BY_AUTOSCALER:
            raise self._error(state)

    def _error(self, state: Survey) -> ClusterError:
        gpu, megabytes = "GPU" in self._request, self._request["memory"] >> 20
        return ClusterError(
            f"A task needs a CPU{', a GPU' if gpu else ''} and {megabytes} MiB of memory, but the "
            f"Ray cluster has no such node{' and does not start one' if state.elastic else ''}. "
            f"Add one{', set `device: auto`' if gpu else ''} or lower `stack_memory_mb`."
        )


_WINDOW = 4096  # Pending tasks are all that an autoscaler sees, so this suits the largest cluster.
_RETRIES = 10  # Of a task whose worker or node died. An exception is never retried.


@cache
def confine_to_one_thread() -> None:
    """Limit a Ray process for good, whatever its node's environment says."""
    os.environ.update(ONE_THREAD)
    threadpool_limits(1)


@ray.remote(max_retries=_RETRIES, scheduling_strategy="DEFAULT")
def raypipe_task(job: tuple[Task, Any], item: Any, device: str) -> object:
    """Run one item."""
    confine_to_one_thread()
    task, shared = job
    return task(shared, item, torch_device(device))


@ray.remote(num_cpus=1, max_retries=0)
def load_torch() -> None:
    """Make a worker ready for stacks."""
    confine_to_one_thread()
    import_module("torch")


@dataclass(frozen=True)
class RayEngine:
    """The `work.Engine` of a cluster, for the settings of the same names."""

    device: str
    stack_memory_mb: int

    def map(
        self, task: Task, shared: Any, items: Mapping[int, Any], receive: Receiver, *, stacked: bool
    ) -> None:
        """Run the items, CPUs working from the front of the list and GPUs from its end.

        Where they meet, an item is asked of both and the first answer counts, so nothing waits for
        a GPU that never starts.
        """
        job, windows = ray.put((task, shared)), self._windows(stacked)
        queues = {device: deque(items) for device in windows}
        running: dict[str, dict[int, ray.ObjectRef]] = {device: {} for device in windows}
        positions: dict[ray.ObjectRef, int] = {}
        todo = set(items)
        try:
            while todo:
                for device, queue in queues.items():
                    while queue and len(running[device]) < windows[device]:
                        position = queue.pop() if device == "auto" else queue.popleft()
                        if position in todo:
                            future = self._submit(job, items[position], device)
                            running[device][position], positions[future] = future, position
                (finished,), _ = ray.wait(list(positions))
                position = positions[finished]
                for future in [f.pop(position) for f in running.values() if position in f]:
                    del positions[future]
                    if future != finished:
                        ray.cancel(future)
                todo.remove(position)
                receive(position, ray.get(finished))
        finally:
            for future in positions:
                ray.cancel(future)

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

    def _windows(self, stacked: bool) -> dict[str, int]:
        """Return the most pending tasks by device. GPUs come first, as they need a free CPU too."""
        if not stacked or self.device == "cpu":
            return {"cpu": _WINDOW}
        if self.device == "gpu":
            return {"gpu": _WINDOW}
        # A request for one GPU more than there are makes an autoscaler add some, if it can.
        state = survey()
        return {"auto": 2 * state.total("GPU") + state.elastic, "cpu": _WINDOW}

    def _submit(self, job: ray.ObjectRef, item: Any, device: str) -> ray.ObjectRef:
        # Asking for the GPU here, not in the decorator, lets a worker keep torch loaded.
        request = {"num_gpus": int(device != "cpu"), "memory": self.stack_memory_mb << 20}
        return raypipe_task.options(num_cpus=1, **request).remote(job, item, device)
