"""A worker node on loopback, which `ray start --address` refuses to be.

Arguments: the head's address, a number of GPUs to declare, and a folder of its own.
"""

import signal
import sys

from ray._private.node import Node
from ray._private.parameter import RayParams

if __name__ == "__main__":
    parameters = RayParams(
        gcs_address=sys.argv[1],
        temp_dir=sys.argv[3],
        num_cpus=1,
        num_gpus=int(sys.argv[2]),
        object_store_memory=200_000_000,
        min_worker_port=0,
        max_worker_port=0,
        dashboard_agent_listen_port=0,
    )
    node = Node(parameters, head=False)
    print("Ray runtime started", flush=True)
    signal.pause()
