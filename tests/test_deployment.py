"""The files that an operator applies to a cloud."""

import fcntl
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import jsonschema
import pytest
import ray
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config
from typer.main import get_command

from raypipe.cli import app
from raypipe.io.reference import CACHE_VARIABLE
from tests.support.processes import BIN

ROOT = Path(__file__).parents[1]


def test_the_aws_cluster_meets_rays_schema_and_is_closed_to_the_world():
    config = yaml.safe_load((ROOT / "cluster.yaml").read_text())
    schema = json.loads((Path(ray.__file__).parent / "autoscaler" / "ray-schema.json").read_text())

    jsonschema.validate(config, schema)
    validate_config(whole := prepare_config(config))

    assert whole["auth_mode"] == "token"
    assert "0.0.0.0" not in json.dumps(whole)
    assert "ray-wheels" not in json.dumps(whole)  # Ray's defaults install a nightly build.
    assert all((ROOT / path).exists() for path in config["file_mounts"].values())
    for name, group in whole["available_node_types"].items():
        assert group["node_config"]["SecurityGroupIds"]
        assert group["node_config"]["ImageId"].startswith("ami-")  # Ray's own is too old for torch.
        assert group.get("min_workers", 0) == 0
        assert ("InstanceMarketOptions" in group["node_config"]) == (name != "head")


def test_every_deployment_names_the_ray_that_is_tested():
    job = yaml.safe_load((ROOT / "jobs" / "rayjob.yaml").read_text())["spec"]
    (pin,) = (x for x in (ROOT / "constraints.txt").read_text().split() if x.startswith("ray=="))
    version = pin.removeprefix("ray==")

    assert job["rayClusterSpec"]["rayVersion"] == version
    assert job["rayClusterSpec"]["authOptions"]["mode"] == "token"
    assert job["shutdownAfterJobFinishes"]
    assert "env_vars" in yaml.safe_load(job["runtimeEnvYAML"])
    for file in ("cluster.yaml", "jobs/Dockerfile"):
        text = (ROOT / file).read_text()
        assert text.count("rayproject/ray:") == text.count(f"rayproject/ray:{version}-") > 0


def test_the_kubernetes_schedule_refreshes_one_at_a_time_with_the_jobs_image():
    claim, schedule = yaml.safe_load_all((ROOT / "jobs" / "cronjob.yaml").read_text())
    pod = schedule["spec"]["jobTemplate"]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    program, name, *arguments = container["command"]

    parsed = get_command(app).commands[name].make_context(name, arguments).params

    assert (schedule["kind"], schedule["spec"]["concurrencyPolicy"]) == ("CronJob", "Forbid")
    assert (program, name, parsed["out"]) == ("raypipe", "refresh", "s3://BUCKET/out")
    assert pod["restartPolicy"] == "Never"  # A failure policy needs it.
    assert container["image"] in (ROOT / "jobs" / "rayjob.yaml").read_text()
    (cache,) = (one["value"] for one in container["env"] if one["name"] == CACHE_VARIABLE)
    (mount,) = (one["name"] for one in container["volumeMounts"] if one["mountPath"] == cache)
    (volume,) = (one for one in pod["volumes"] if one["name"] == mount)
    assert volume["persistentVolumeClaim"]["claimName"] == claim["metadata"]["name"]


@pytest.mark.skipif(not shutil.which("flock"), reason="flock is not installed")
def test_the_crontab_refreshes_unless_the_last_refresh_is_still_at_work(tmp_path):
    (line,) = re.findall(r"^\d+ \d+ \* \* \* (.*)", (ROOT / "jobs" / "crontab").read_text(), re.M)
    study, log = tmp_path / "my study.yaml", tmp_path / "raypipe-refresh.log"
    variables = {"HOME": tmp_path, "PATH": f"{BIN}:/usr/bin:/bin", "STUDY": study, "OUT": tmp_path}

    def night():
        environment = os.environ | variables
        return subprocess.check_output(line, shell=True, env=environment, text=True)

    with (tmp_path / ".raypipe-refresh.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "skipped" in night()
    assert not log.read_text()
    assert "failed" in night()
    assert f"{study}: no such file" in log.read_text()
