"""Clusters of several nodes, all on this machine."""

import json
import subprocess
import sys

import pytest

import raypipe
from tests.support.processes import cli, command, family, kill_family, wait_for
from tests.support.runs import assert_same, saved_tasks

pytestmark = pytest.mark.ray

# Reports where each of many short tasks ran, and what the cluster is still asked for afterwards.
# The GPUs are only declared, so their workers skip the check of the card.
PROBE = """
import json, os, pathlib, sys, time, ray
from ray.autoscaler.v2.sdk import get_cluster_resource_state
from ray.experimental.internal_kv import internal_kv_get_gcs_client
from raypipe.config import ClusterSettings
from raypipe.execution.ray import tasks
from raypipe.execution.ray.actors import ray_session
from raypipe.execution.work import Work

class Unchecked(tasks.GpuWorker):
    def device(self, wanted):
        return "cuda"

def where(marker, item, device):
    import numpy, threadpoolctl
    if marker and item == 3 and not marker.exists():
        marker.touch()
        os._exit(1)
    time.sleep(0.1)
    threads = max(pool["num_threads"] for pool in threadpoolctl.threadpool_info())
    cards = list(map(str, ray.get_gpu_ids()))
    return {"item": item, "device": device, "cards": cards, "pid": os.getpid(), "threads": threads}

def demand():
    return len(get_cluster_resource_state(internal_kv_get_gcs_client()).pending_resource_requests)

tasks.GpuWorker, found = Unchecked, {}
with ray_session(None):
    with tasks.ray_engine(ClusterSettings(device="auto", stack_memory_mb=16)) as engine:
        found["auto"] = Work(engine).map("stacked", where, None, range(6))
    with tasks.ray_engine(ClusterSettings(device="gpu", stack_memory_mb=16)) as engine:
        found["gpu"] = Work(engine).map("stacked", where, pathlib.Path(sys.argv[1]), range(40))
        found["plain"] = Work(engine).map("plain", where, None, range(6), stacked=False)
    for second in range(30):
        found["demand"] = demand()
        time.sleep(found["demand"] and 1)
print(json.dumps(found))
"""
AUTO = """
from raypipe.config import ClusterSettings
from raypipe.execution.ray.actors import ray_engine, ray_session

with ray_session(None), ray_engine(ClusterSettings(device="auto")) as engine:
    print(engine.device)
"""


def test_a_node_added_in_mid_run_takes_over_from_one_that_is_killed(
    cluster, small_study, brief, undisturbed, tmp_path
):
    cluster.start_head()
    first = cluster.add_worker()
    arguments = command("run", small_study, "--out", tmp_path, **brief)
    driver = subprocess.Popen(arguments, env=cluster.client_environment, stderr=subprocess.PIPE)
    cluster.nodes.append(driver)
    wait_for(lambda: saved_tasks(tmp_path, "embedding"), "a round of the search")
    wait_for(lambda: family(first, "ray::raypipe_task"), "a task on the first node")

    kill_family(first)
    second = cluster.add_worker()

    wait_for(lambda: family(second, "ray::raypipe_task"), "a task on the added node")
    message = driver.communicate()[1]
    assert driver.returncode == 0, message
    assert_same(tmp_path, undisturbed)


def test_a_fixed_cluster_refuses_what_it_lacks_and_a_workers_error_is_shown(
    cluster, small_study, tmp_path
):
    arguments = command("run", small_study, "--out", tmp_path, protocol="quick", device="gpu")
    cluster.start_head()
    cluster.add_worker()
    lacking = cluster.run(arguments)
    cluster.environment["CUDA_VISIBLE_DEVICES"] = "9"
    cluster.add_worker(gpus=1)  # Declared only, so that the worker itself fails.
    failing = cluster.run(arguments)
    fallback = cluster.run([sys.executable, "-c", AUTO])

    assert lacking.returncode == 1
    assert "needs a GPU" in lacking.stderr
    assert failing.returncode == 2
    assert fallback.stdout.split()[-1:] == ["cpu"], fallback.stderr
    assert "Traceback" not in lacking.stderr + failing.stderr
    assert raypipe.status(tmp_path)["state"] == "failed"
    assert "torch finds no CUDA device" in cli("status", tmp_path).stdout


def test_an_autoscaler_starts_cpu_and_gpu_nodes_from_zero_and_a_run_keeps_to_one_kind(
    cluster, small_study, tmp_path
):
    node = {"CPU": 1, "memory": 2**30, "object_store_memory": 10**8}
    cluster.start_autoscaler(
        {
            "cpu": {"resources": node, "min_workers": 0, "max_workers": 1},
            "gpu": {"resources": node | {"GPU": 2}, "min_workers": 0, "max_workers": 1},
        }
    )
    settings = {"protocol": "quick", "stack_memory_mb": 10**7}

    probe = cluster.run([sys.executable, "-c", PROBE, tmp_path / "died"])
    too_large = cluster.run(command("run", small_study, "--out", tmp_path, **settings))

    assert probe.returncode == 0, probe.stderr
    found = json.loads(probe.stdout.splitlines()[-1])
    on_cpus, on_gpus = [*found["auto"], *found["plain"]], found["gpu"]
    assert {(task["device"], *task["cards"]) for task in on_cpus} == {("cpu",)}
    assert {(task["device"], len(task["cards"])) for task in on_gpus} == {("cuda", 1)}
    cards = {(task["pid"], *task["cards"]) for task in on_gpus}
    assert len(cards) == len({pid for pid, _ in cards}) > 1
    assert [task["item"] for task in on_gpus] == list(range(40))
    assert (tmp_path / "died").exists()
    assert {task["threads"] for task in on_cpus + on_gpus} == {1}
    assert found["demand"] == 0
    assert too_large.returncode == 1
    assert "does not start one" in too_large.stderr
