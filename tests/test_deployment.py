"""The files that an operator applies to a cloud."""

import json
from pathlib import Path

import jsonschema
import ray
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config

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
