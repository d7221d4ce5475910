"""What a task asks for, what the cluster has, and whether waiting for a node can ever help."""

import time
from typing import NamedTuple

from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply, NodeStatus
from ray.experimental.internal_kv import internal_kv_get_gcs_client

from raypipe.config import ClusterSettings
from raypipe.errors import ClusterError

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
