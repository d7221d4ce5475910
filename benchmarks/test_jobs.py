"""The benchmarks that run as Ray jobs, on clusters whose nodes are all on this machine."""

import pandas as pd
import pytest

from tests.support.processes import family


def test_a_sweep_and_a_calibration_run_as_jobs(cluster, s3_server, s3_uri):
    plain = dict(cluster.environment)
    cluster.environment |= s3_server.environment  # Only the head can reach S3.
    cluster.start_head()
    cluster.environment = plain
    cluster.add_worker(), cluster.add_worker()

    options = "--patients 40 --pathways 8 --methods pca --seeds 2 --protocol quick"
    sweep = cluster.submit("sweep.sh", f"{s3_uri}/sweep", *options.split())
    options = "calibration --parts test --cases -5 --draws 2"
    spread = cluster.submit("benchmark.sh", *options.split())

    assert sweep.returncode == 0, sweep.stdout
    assert pd.read_csv(f"{s3_uri}/sweep/sweep.tsv", sep="\t")["seed"].tolist() == [0, 1]
    assert spread.returncode == 0, spread.stdout
    assert "4 subtypes" in spread.stdout


def test_the_leaderboard_runs_as_a_job_under_the_autoscaler(cluster, real_data):
    """With `pytest -s`, this prints the leaderboard."""
    pytest.importorskip("snf")
    node = {"CPU": 1, "memory": 2**31, "object_store_memory": 10**8}
    head = cluster.start_autoscaler(
        {"cpu": {"resources": node, "min_workers": 0, "max_workers": 2}}
    )
    options = ["--parts", "development", "set aside", "--peers", "snfpy", "PCA, k-means"]

    job = cluster.submit("benchmark.sh", "leaderboard", "--data", real_data, *options, seconds=3600)

    print(job.stdout)
    assert job.returncode == 0, job.stderr
    assert "all but the small ones" in job.stdout
    assert len(family(head, "raylet/raylet")) == 3
