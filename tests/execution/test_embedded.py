"""The private Ray that a run starts when no cluster is named."""

import ipaddress
import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest

import raypipe
from raypipe.errors import ClusterError
from tests.support.processes import alive, command, family, kill_family, launch, wait_for
from tests.support.runs import assert_same, saved_tasks

pytestmark = pytest.mark.ray

# What an actor and its tasks see, and what it makes of a file that it parses in tasks or refuses.
INGESTION = """
import json, os, sys, fsspec, ray
from raypipe.config import ClusterSettings
from raypipe.config.study import load_study
from raypipe.errors import InputError
from raypipe.execution.jobs import INGEST, Placement, answer
from raypipe.execution.ray.actors import ray_session
from raypipe.execution.work import InlineEngine, Work
from raypipe.pipeline.reading import hash_study, read
from raypipe.storage.artifacts import fingerprint

def settings(engine, _):
    import botocore.tokens, fsspec
    tokens = botocore.tokens.SSOTokenProvider._SSO_TOKEN_CACHE_DIR
    return tokens, fsspec.config.conf["s3"]["anon"], os.getcwd(), os.environ["RAYPIPE_CACHE"]

def environment(shared, item, device):
    return {"key": os.environ.get("AWS_SECRET_ACCESS_KEY"), **ray.get_runtime_context().runtime_env}

def trial(shared, proposals, work) -> dict:
    return work.map("task", environment, None, [0])[0]

def search(engine, _):
    return Work(engine).search("search", trial, None, [len], rounds=1)[0][0]

def reading(file):
    study = load_study({"assays": {"expression": file}, "method": "pca"})

    def job(engine, _):
        blocks = []

        class Counting:
            together = engine.together

            def spread(function, items):
                return engine.spread(function, (blocks.append(1) or item for item in items))

        cohort = read(study, hash_study(study), Counting).ingested.cohort
        return fingerprint(cohort.to_parts()), len(blocks)

    return job

with ray_session(1), Placement(ClusterSettings(engine="ray")) as place:
    fsspec.config.conf["s3"] = {"anon": True}  # As on a cluster, whose nodes started without it.
    os.environ.update(RAYPIPE_CACHE="set later", AWS_SECRET_ACCESS_KEY="secret")
    place.prepare(0, fits=False)
    found = {"settings": answer(place.executor, INGEST, settings)}
    found["task of a trial"] = answer(place.executor, INGEST, search)
    found["ray"] = answer(place.executor, INGEST, reading("wide.tsv"))
    found["inline"] = reading("wide.tsv")(InlineEngine(), None)
    try:
        answer(place.executor, INGEST, reading("absent.tsv"))
    except InputError as error:
        found["error"] = str(error)
print(json.dumps(found))
"""


@pytest.fixture
def start(small_study, brief, tmp_path):
    drivers = []

    def run(environment=os.environ, **settings):
        settings = {"engine": "ray", **brief, **settings}
        arguments = command("run", small_study, "--out", tmp_path, **settings)
        drivers.append(launch(arguments, env=environment))
        return drivers[-1]

    yield run
    for driver in drivers:
        kill_family(driver)


def test_one_worker_gives_the_inline_result_and_ray_keeps_to_this_machine(
    start, undisturbed, tmp_path
):
    # The settings are read from Ray's own processes, and the folder must be one that raypipe made.
    driver = start({**os.environ, "OMP_NUM_THREADS": "8"}, workers=1)
    (raylet,) = wait_for(lambda: family(driver, "raylet/raylet"), "the raylet")
    settings = raylet.environ()
    assert Path(settings["HOME"]).name.startswith("raypipe-")
    assert (Path(settings["HOME"]) / "ray_bootstrap_config.yaml").read_text() == "{}\n"
    assert (
        settings["RAY_USAGE_STATS_ENABLED"] == settings["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
    )
    assert (settings["RAY_AUTH_MODE"], settings["OMP_NUM_THREADS"]) == ("token", "1")
    addresses, members = set(), set()

    def finished():
        members.update(family(driver))
        for process in members:
            with suppress(psutil.Error):
                sockets = process.net_connections("inet")
                addresses.update(end.ip for s in sockets for end in (s.laddr, s.raddr) if end)
        with suppress(subprocess.TimeoutExpired):
            driver.wait(0.5)
        return driver.returncode is not None

    wait_for(finished, "the run", 600)

    assert driver.returncode == 0, driver.stderr.read()
    assert addresses
    assert all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in addresses)
    wait_for(lambda: not any(map(alive, members)), "Ray to end")
    assert_same(tmp_path, undisturbed)


def test_two_workers_give_it_too_while_workers_trials_and_actors_are_killed(
    start, undisturbed, tmp_path
):
    driver = start(workers=2)

    def until(condition, what):
        found = wait_for(lambda: driver.poll() is not None or condition(), what)
        assert driver.returncode is None, driver.stderr.read()
        return found

    def kill(title):
        until(lambda: family(driver, title), title)[0].kill()

    kill("ray::raypipe_task")
    until(lambda: saved_tasks(tmp_path, "embedding"), "a round of the search")
    kill("ray::_Trial")
    until(lambda: saved_tasks(tmp_path), "a task of the cluster stage")
    kill("ray::StageActor.execute")
    kill("ray::raypipe_task")

    message = driver.communicate()[1]
    assert driver.returncode == 0, message
    assert_same(tmp_path, undisturbed)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_driver_leaves_no_process_and_its_run_resumes(
    start, small_study, brief, undisturbed, tmp_path, how
):
    driver = start(workers=2)
    wait_for(lambda: saved_tasks(tmp_path, "embedding"), "a round of the search")
    members = family(driver)
    home = Path(family(driver, "raylet/raylet")[0].environ()["HOME"])

    driver.send_signal(how)

    assert "Traceback" not in driver.communicate()[1]
    wait_for(lambda: not any(map(alive, members)) and not home.exists(), "Ray to end", 20)
    if how == signal.SIGINT:
        assert (driver.returncode, raypipe.status(tmp_path)["state"]) == (130, "interrupted")
    raypipe.run(small_study, tmp_path, quiet=True, engine="inline", **brief)
    assert_same(tmp_path, undisturbed)


def test_impossible_requests_are_errors_and_leave_the_caller_able_to_start_again(
    small_study, tmp_path
):
    before = dict(os.environ)
    for _ in range(2):
        with pytest.raises(ClusterError, match="100000000 MiB of memory"):
            raypipe.run(small_study, tmp_path, quiet=True, engine="ray", stack_memory_mb=10**8)
    assert dict(os.environ) == before


def test_an_actor_reads_as_the_driver_would_with_tasks_that_get_no_keys(tmp_path):
    rng = np.random.default_rng(0)
    values = pd.DataFrame(rng.normal(8, 1, (30_000, 40))).add_prefix("P").add_prefix("G", axis=0)
    values.to_csv(tmp_path / "wide.tsv", sep="\t")
    options = {"env": os.environ | {"HOME": str(tmp_path)}, "cwd": tmp_path}

    printed = subprocess.check_output([sys.executable, "-c", INGESTION], **options)

    found = json.loads(printed.splitlines()[-1])
    assert found["settings"] == [f"{tmp_path}/.aws/sso/cache", True, str(tmp_path), "set later"]
    assert "secret" not in json.dumps(found["task of a trial"])
    assert found["ray"] == found["inline"]
    assert found["ray"][1] > 1
    assert "absent.tsv: no such file" in found["error"]
    assert "Traceback" not in found["error"]


def test_an_actors_threads_can_import_parts_of_one_package_at_once(tmp_path):
    (package := tmp_path / "tangled").mkdir()
    (package / "__init__.py").write_text("import time; time.sleep(0.5); Y = 1; from .part import X")
    (package / "part.py").write_text("from tangled import Y as X")
    script = """
import importlib, time
from concurrent.futures import ThreadPoolExecutor
from raypipe.execution.ray.actors import import_in_turn
import_in_turn()
with ThreadPoolExecutor() as pool:
    whole = pool.submit(__import__, "tangled")
    time.sleep(0.1)
    part = pool.submit(importlib.import_module, "tangled.part")
print(whole.result().X, part.result().X)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, timeout=60)
    assert printed.split() == [b"1", b"1"]
