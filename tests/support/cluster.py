import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID

from raypipe.execution.ray.actors import embedded_environment
from tests.support.processes import BIN, free_port, kill_family, wait_for

_COMMANDS = (
    "initialization",
    "setup",
    "head_setup",
    "worker_setup",
    "head_start_ray",
    "worker_start_ray",
)


class Cluster:
    """A head without CPUs, from `ray start`, and worker nodes, all on loopback."""

    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="rp-"))  # Socket paths must be short.
        self.address, self.dashboard = f"127.0.0.1:{free_port()}", free_port()
        self.environment = {
            **{k: v for k, v in os.environ.items() if not k.startswith(("AWS_", "RAY_"))},
            **embedded_environment(self.folder),
            "RAY_worker_niceness": "0",  # Or the other tests starve its workers.
            "AWS_EC2_METADATA_DISABLED": "true",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
        }
        self.client_environment = {**self.environment, "RAY_ADDRESS": self.address}
        self.nodes = []

    def start_autoscaler(self, groups):
        """Start a head under Ray's real autoscaler, whose cloud is processes on this machine."""
        head = {"resources": {"CPU": 0}, "max_workers": 0}
        config = {
            "cluster_name": "test",
            "max_workers": 4,
            "idle_timeout_minutes": 5,
            "provider": {
                "type": "external",
                "module": "tests.support.local_cloud.LocalCloud",
                "use_node_id_as_ip": True,
                "disable_node_updaters": True,
                "disable_launch_config_check": True,
                "launch_multiple": True,
                "head_node_id": FAKE_HEAD_NODE_ID,
                "gcs_address": self.address,
            },
            "available_node_types": {
                name: {**group, "node_config": {}}
                for name, group in {"ray.head.default": head, **groups}.items()
            },
            "head_node_type": "ray.head.default",
            "auth": {},
            "file_mounts": {},
            "cluster_synced_files": [],
            **{f"{kind}_commands": [] for kind in _COMMANDS},
        }
        (self.folder / "autoscaling.json").write_text(json.dumps(config))
        return self.start_head(
            f"--autoscaling-config={self.folder / 'autoscaling.json'}",
            AUTOSCALER_UPDATE_INTERVAL_S="1",
            PYTHONPATH=str(Path(__file__).parents[2]),
            RAY_FAKE_CLUSTER="1",
            RAY_enable_autoscaler_v2="1",
            RAY_CLOUD_INSTANCE_ID=FAKE_HEAD_NODE_ID,
            RAY_OVERRIDE_NODE_ID_FOR_TESTING=FAKE_HEAD_NODE_ID,
        )

    def start_head(self, *options, **environment):
        return self._start(
            *[BIN / "ray", "start", "--block", "--object-store-memory=200000000", *options],
            "--min-worker-port=0",
            "--max-worker-port=0",
            f"--dashboard-agent-listen-port={free_port()}",
            "--head",
            "--num-cpus=0",
            f"--port={self.address.partition(':')[2]}",
            f"--dashboard-port={self.dashboard}",
            f"--ray-client-server-port={free_port()}",
            f"--temp-dir={self.folder}",
            **environment,
        )

    def add_worker(self, gpus=0):
        script, folder = (
            Path(__file__).with_name("worker_node.py"),
            self.folder / str(len(self.nodes)),
        )
        return self._start(sys.executable, script, self.address, str(gpus), folder)

    def _start(self, *command, **environment):
        log = self.folder / f"node{len(self.nodes)}.log"
        with log.open("w") as stream:
            node = subprocess.Popen(
                command,
                env={**self.environment, **environment, "PYTHONUNBUFFERED": "1"},
                stdout=stream,
                stderr=stream,
                cwd=self.folder,
            )
        self.nodes.append(node)

        def started():
            assert node.poll() is None, log.read_text()
            return "Ray runtime started" in log.read_text()

        wait_for(started, "a Ray node")
        return node

    def run(self, arguments, seconds=240, **environment):
        return subprocess.run(
            list(map(str, arguments)),
            env=self.client_environment | environment,
            capture_output=True,
            text=True,
            timeout=seconds,
        )

    def submit(self, script, *arguments, seconds=240):
        """Run one of the scripts in jobs/."""
        call = [Path(__file__).parents[2] / "jobs" / script, *arguments]
        return self.run(call, seconds, RAY_ADDRESS=f"http://127.0.0.1:{self.dashboard}")

    def stop(self):
        for node in reversed(self.nodes):
            kill_family(node)
        shutil.rmtree(self.folder, ignore_errors=True)
