"""Clusters of several nodes, all on this machine."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest

import raypipe
from raypipe.storage.output import Output
from tests.support.cluster import Cluster
from tests.support.cohorts import without
from tests.support.processes import cli, command, family, kill_family, wait_for
from tests.support.runs import assert_same, saved_tasks

pytestmark = pytest.mark.ray
ROOT = Path(__file__).parents[2]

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


@pytest.fixture
def cluster():
    nodes = Cluster()
    yield nodes
    nodes.stop()


def run_on(cluster, arguments, **environment):
    return subprocess.run(
        list(map(str, arguments)),
        env=cluster.client_environment | environment,
        capture_output=True,
        text=True,
        timeout=240,
    )


def assert_a_killed_refresh_leaves_whole_versions(head, submit, study, out):
    output, first = Output(out), raypipe.load(out)
    with ThreadPoolExecutor() as pool:
        doomed = pool.submit(submit, "refresh.sh", study, out)
        wait_for(lambda: output.store.names("artifacts/embedding")[1:], "the refit's first task")
        for driver in family(head, "raypipe refresh"):
            driver.kill()
    assert doomed.result().returncode == 1
    assert_same(out, first)

    again = submit("refresh.sh", study, out)

    assert again.returncode == 0, again.stdout
    assert [version.is_whole() for version in output.versions()] == [True, True]
    assert_same(out, second := raypipe.load(out))
    assert second.summary["refresh"]["withdrawn"] == 2
    assert raypipe.load(out, version=first.version.name).summary == first.summary


def test_submitted_jobs_run_and_refresh_from_s3_to_s3_and_fail_when_they_should(
    cluster, s3_server, s3_uri, small_simulation, brief, undisturbed
):
    study, out = small_simulation.write(f"{s3_uri}/in"), f"{s3_uri}/my run; $(x)"
    plain = dict(cluster.environment)
    cluster.environment |= s3_server.environment  # Only the head can reach S3.
    head = cluster.start_head()
    cluster.environment = plain
    cluster.add_worker(), cluster.add_worker()

    def submit(script, *arguments):
        dashboard = f"http://127.0.0.1:{cluster.dashboard}"
        return run_on(cluster, [ROOT / "jobs" / script, *arguments], RAY_ADDRESS=dashboard)

    job = submit("run.sh", study, out, *command(**brief)[1:])
    failed = submit("run.sh", f"{s3_uri}/absent.yaml", out)
    options = "--patients 40 --pathways 8 --methods pca --seeds 2 --protocol quick"
    sweep = submit("sweep.sh", f"{s3_uri}/sweep", *options.split())
    options = "calibration --parts test --cases -5 --draws 2"
    spread = submit("benchmark.sh", *options.split())

    assert job.returncode == 0, job.stdout
    assert_same(out, undisturbed)
    assert spread.returncode == 0, spread.stdout
    assert "4 subtypes" in spread.stdout
    fewer = without(small_simulation, small_simulation.clinical.index[:2]).write(f"{s3_uri}/later")
    assert_a_killed_refresh_leaves_whole_versions(head, submit, fewer, out)
    assert failed.returncode == 1
    assert "absent.yaml" in failed.stdout
    assert sweep.returncode == 0, sweep.stdout
    assert pd.read_csv(f"{s3_uri}/sweep/sweep.tsv", sep="\t")["seed"].tolist() == [0, 1]
    root, secret = Output(out).root, s3_server.secret.encode()
    stored = [root._filesystem.cat_file(path) for path in root._filesystem.find(root.uri)]
    logs = [log.read_bytes() for log in cluster.folder.glob("**/logs/*.*")]
    assert len(stored) > 20 < len(logs)
    assert not any(secret in content for content in (*stored, *logs, job.stdout.encode()))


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
    lacking = run_on(cluster, arguments)
    cluster.environment["CUDA_VISIBLE_DEVICES"] = "9"
    cluster.add_worker(gpus=1)  # Declared only, so that the worker itself fails.
    failing = run_on(cluster, arguments)
    fallback = run_on(cluster, [sys.executable, "-c", AUTO])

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

    probe = run_on(cluster, [sys.executable, "-c", PROBE, tmp_path / "died"])
    too_large = run_on(cluster, command("run", small_study, "--out", tmp_path, **settings))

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
