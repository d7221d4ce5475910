"""Fan work out as Ray tasks, to CPUs and GPUs at once."""

import os
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import ray
from threadpoolctl import threadpool_limits

from raypipe.distributed.resources import capacity
from raypipe.stages.hardware import ONE_THREAD, torch_device
from raypipe.stages.work import Receiver, Result

_WINDOW = 4096  # Pending tasks are all that an autoscaler sees, so this suits the largest cluster.
_RETRIES = 10  # Of a task whose worker or node died. An exception is never retried.


@cache
def confine_to_one_thread() -> None:
    """Limit a Ray process for good, whatever its node's environment says."""
    os.environ.update(ONE_THREAD)
    threadpool_limits(1)


@ray.remote(max_retries=_RETRIES, scheduling_strategy="DEFAULT")
def _run(job: tuple[Any, Any], arguments: tuple[Any, ...], device: str) -> Result:
    confine_to_one_thread()
    function, shared = job
    return function(shared, *arguments, torch_device(device))


@dataclass(frozen=True)
class Dispatcher:
    """Submits tasks for the settings `device` and `stack_memory_mb`."""

    device: str
    stack_memory_mb: int

    def run(
        self,
        job: ray.ObjectRef,
        items: Mapping[int, tuple[Any, ...]],
        receive: Receiver,
        *,
        stacked: bool,
    ) -> None:
        """Call ``function(shared, *item, device)`` for each item, `job` holding the first two.

        CPUs work from the front of the list and GPUs from its end. Where they meet, an item is
        asked of both and the first answer counts, so nothing waits for a GPU that never starts.
        """
        gpus = capacity().gpus if stacked and self.device != "cpu" else 0
        windows = {"cpu": _WINDOW, "auto": 2 * gpus}
        if stacked and self.device == "gpu":
            windows = {"gpu": _WINDOW}
        queues = {
            kind: deque(items if kind != "auto" else reversed(list(items))) for kind in windows
        }
        running: dict[str, dict[int, ray.ObjectRef]] = {kind: {} for kind in windows}
        positions: dict[ray.ObjectRef, int] = {}
        todo = set(items)
        try:
            while todo:
                for kind in sorted(windows):  # GPUs first: their tasks need a free CPU too.
                    while queues[kind] and len(running[kind]) < windows[kind]:
                        if (position := queues[kind].popleft()) in todo:
                            task = self._submit(job, items[position], kind)
                            running[kind][position], positions[task] = task, position
                (finished,), _ = ray.wait(list(positions))
                position = positions[finished]
                for tasks in running.values():
                    if (task := tasks.pop(position, None)) is not None:
                        del positions[task]
                        if task != finished:
                            ray.cancel(task)
                todo.remove(position)
                receive(position, ray.get(finished))
        finally:
            for task in positions:
                ray.cancel(task)

    def _submit(self, job: ray.ObjectRef, item: tuple[Any, ...], device: str) -> ray.ObjectRef:
        # Asking for the GPU here, not in the decorator, lets a worker keep torch loaded.
        request = {"num_gpus": int(device != "cpu"), "memory": self.stack_memory_mb << 20}
        return _run.options(num_cpus=1, **request).remote(job, item, device)
