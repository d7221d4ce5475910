"""What the cluster has, what its autoscaler can add, and whether that is enough."""

from typing import NamedTuple

import ray
from ray._private.state import state

from raypipe.config import ClusterSettings


class Capacity(NamedTuple):
    """The cluster at its largest. `node_memory` is that of its largest worker, in bytes."""

    cpus: int
    gpus: int
    node_memory: float


def capacity() -> Capacity:
    """Return the most that the cluster has now or can start."""
    present = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    startable = state.get_max_resources_from_cluster_config() or {}
    cpus, gpus = (
        int(max(sum(node.get(name, 0) for node in present), startable.get(name, 0)))
        for name in ("CPU", "GPU")
    )
    memories = [node.get("memory", 0) for node in present if node.get("CPU")]
    # A node's memory is known for certain only once it has started.
    return Capacity(cpus, gpus, float("inf") if startable else max(memories, default=0))


def shortfall(available: Capacity, settings: ClusterSettings) -> str | None:
    """Return why no node could ever run a task, or None if one could."""
    if available.cpus == 0:
        return "The Ray cluster has no CPU for tasks and cannot start one. Add a worker node."
    if settings.device == "gpu" and available.gpus == 0:
        return (
            "`device: gpu` is set, but the Ray cluster has no GPU and cannot start one. "
            "Add a GPU node, or set `device: auto`."
        )
    if settings.stack_memory_mb << 20 > available.node_memory:
        return (
            f"`stack_memory_mb` is {settings.stack_memory_mb}, but the largest node has "
            f"{available.node_memory / 2**20:.0f} MiB for tasks. Lower it."
        )
    return None
