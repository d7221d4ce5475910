"""Jobs that are submitted to a cluster of three nodes, all on this machine."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import raypipe
from raypipe.storage.output import Output
from tests.support.cohorts import without
from tests.support.processes import command, family, wait_for
from tests.support.runs import assert_same

pytestmark = pytest.mark.ray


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

    submit = cluster.submit
    job = submit("run.sh", study, out, *command(**brief)[1:])
    failed = submit("run.sh", f"{s3_uri}/absent.yaml", out)

    assert job.returncode == 0, job.stdout
    assert_same(out, undisturbed)
    fewer = without(small_simulation, small_simulation.clinical.index[:2]).write(f"{s3_uri}/later")
    assert_a_killed_refresh_leaves_whole_versions(head, submit, fewer, out)
    assert failed.returncode == 1
    assert "absent.yaml" in failed.stdout
    root, secret = Output(out).root, s3_server.secret.encode()
    stored = [root._filesystem.cat_file(path) for path in root._filesystem.find(root.uri)]
    logs = [log.read_bytes() for log in cluster.folder.glob("**/logs/*.*")]
    assert len(stored) > 20 < len(logs)
    assert not any(secret in content for content in (*stored, *logs, job.stdout.encode()))
