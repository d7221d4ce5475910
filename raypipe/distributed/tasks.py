"""The Ray engine: work fans out as tasks, to CPUs and GPUs at once."""

import os
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any

import ray
from threadpoolctl import threadpool_limits

from raypipe.distributed.resources import survey
from raypipe.stages.hardware import ONE_THREAD, torch_device
from raypipe.stages.work import Receiver, Result, Searches, Step, Task, Work

_WINDOW = 4096  # Pending tasks are all that an autoscaler sees, so this suits the largest cluster.
_RETRIES = 10  # Of a task whose worker or node died. An exception is never retried.


@cache
def confine_to_one_thread() -> None:
    """Limit a Ray process for good, whatever its node's environment says."""
    os.environ.update(ONE_THREAD)
    threadpool_limits(1)


@ray.remote(max_retries=_RETRIES, scheduling_strategy="DEFAULT")
def raypipe_task(job: tuple[Task, Any], item: Any, device: str) -> Result:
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

    def search(self, step: Step, shared: Any, items: Searches, receive: Receiver) -> None:
        """Run each item as a Tune trial."""
        from raypipe.distributed.tuning import tune_searches  # Tune is slow to import.

        tune_searches(step, shared, items, receive, Work(self))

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
