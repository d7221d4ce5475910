"""Faults that need no Ray. Each must end in the result of an undisturbed run."""

import shlex
import shutil
import signal
import subprocess
from functools import cache
from pathlib import Path

import pytest
from sklearn.metrics import adjusted_rand_score

import raypipe
from raypipe.execution import jobs
from raypipe.execution.work import unreported
from raypipe.storage.artifacts import Checkpoints
from raypipe.storage.output import Output
from tests.support.processes import command, launch, wait_for
from tests.support.runs import assert_same, saved_tasks


def started(study, out, settings):
    arguments = command("run", study, "--out", out, engine="inline", **settings)
    return launch(arguments)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_stopped_driver_resumes_within_its_stage(
    small_study, brief, undisturbed, tmp_path, monkeypatch, how
):
    with started(small_study, tmp_path, brief) as driver:
        wait_for(lambda: len(saved_tasks(tmp_path)) >= 2, "two finished tasks")
        driver.send_signal(how)
        assert "Traceback" not in driver.communicate()[1]
    if how == signal.SIGINT:
        assert (driver.returncode, raypipe.status(tmp_path)["state"]) == (130, "interrupted")
    saved, written, write = saved_tasks(tmp_path), set(), Checkpoints.write

    def counted(self, name, position, result):
        written.add(Path(self.location.uri, self._subfolder(name), f"{position}.parquet"))
        write(self, name, position, result)

    monkeypatch.setattr(Checkpoints, "write", counted)

    raypipe.run(small_study, tmp_path, quiet=True, engine="inline", **brief)

    stages = raypipe.status(tmp_path)["stages"]
    assert stages["embed"]["state"] == "reused"
    assert saved[0].parents[1] in {file.parents[1] for file in written}
    assert written.isdisjoint(saved)
    assert_same(tmp_path, undisturbed)


@pytest.mark.parametrize(
    "victim",
    [
        "artifacts/clustering/*/values-*",
        "artifacts/cohort/*/manifest.json",
        "versions/*/scores.tsv",
        "versions/*/version.json",
        "current.json",
    ],
)
def test_a_truncated_file_is_made_again(small_study, brief, undisturbed, tmp_path, victim):
    shutil.copytree(undisturbed.version.store.uri.rpartition("/")[0], tmp_path, dirs_exist_ok=True)
    (file,) = (tmp_path / "raypipe-store").glob(victim)
    file.write_bytes(file.read_bytes()[:20])

    raypipe.run(small_study, tmp_path, quiet=True, engine="inline", **brief)

    assert file.stat().st_size > 20
    assert raypipe.status(tmp_path)["stages"]["embed"]["state"] == "reused"
    assert_same(tmp_path, undisturbed)


def test_independent_stages_run_at_once_and_may_finish_in_any_order(
    small_study, brief, undisturbed, tmp_path, monkeypatch
):
    in_flight = []

    class LastFirst(jobs.InlineExecutor):
        def submit(self, stage, job, progress=unreported):
            outcome = cache(lambda: job(self.engine, progress))
            outcome.stage = stage
            return outcome

        def finished(self, outcomes, *, wait):
            if wait:
                in_flight.append({outcome.stage for outcome in outcomes})
            return outcomes[-1:] if wait else []

    shutil.copytree(undisturbed.version.store.uri, store := tmp_path / "raypipe-store")
    for folder in ("clustering", "explanation", "classifier", "evaluation", "../versions"):
        shutil.rmtree(store / "artifacts" / folder)
    monkeypatch.setattr(jobs, "InlineExecutor", LastFirst)

    raypipe.run(small_study, tmp_path, quiet=True, engine="inline", **brief)

    assert in_flight[-5:-3] == [{"cluster"}, {"explain", "classify", "evaluate"}]
    assert_same(tmp_path, undisturbed)


def test_a_full_disk_is_a_message_and_the_same_command_finishes(
    small_study, brief, undisturbed, tmp_path
):
    private = ["unshare", "--map-root-user", "--mount", "sh", "-ec"]
    (tmp_path / "disk").mkdir()
    mount = "mount -t tmpfs -o size=560k none disk"
    if not shutil.which("unshare") or subprocess.call([*private, mount], cwd=tmp_path):
        pytest.skip("a private file system cannot be mounted here")
    run = shlex.join(command("run", small_study, "--out", "disk", engine="inline", **brief))
    script = f"{mount}; ! {run} 2>full; mount -o remount,size=50m disk; {run}; cp -r disk out"

    subprocess.run([*private, script], cwd=tmp_path, check=True)

    message = (tmp_path / "full").read_text()
    assert "No space left on device" in message
    assert "Traceback" not in message
    assert_same(tmp_path / "out", undisturbed)


def test_an_s3_outage_ends_in_the_same_result(
    small_simulation, brief, undisturbed, s3_server, s3_uri, monkeypatch
):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    study, store = small_simulation.write(f"{s3_uri}/in"), Output(s3_uri).store
    with started(study, s3_uri, brief) as driver:
        wait_for(lambda: store.names("artifacts/clustering"), "the first finished stack")
        s3_server.stop()
        try:
            message = driver.communicate()[1]
        finally:
            s3_server.start()
    assert driver.returncode == 1
    assert "run the same command again" in message
    assert s3_server.secret not in message

    raypipe.run(study, s3_uri, quiet=True, engine="inline", **brief)

    assert raypipe.status(s3_uri)["stages"]["embed"]["state"] == "reused"
    assert_same(s3_uri, undisturbed)


def test_two_runs_at_one_output_both_finish_and_leave_it_whole(
    small_study, brief, undisturbed, any_uri
):
    drivers = [started(small_study, any_uri, brief | extra) for extra in ({}, {"k": 4})]

    messages = [driver.communicate()[1] for driver in drivers]

    assert [driver.returncode for driver in drivers] == [0, 0], messages
    output = Output(any_uri)
    # If the earlier run finishes first, the later one adds a version with its numbers.
    assert [version.is_whole() for version in output.versions()] in ([True] * 2, [True] * 3)
    current = output.current()
    assert all(output.results.read(name) == current.read(name) for name in current.record["files"])
    again = raypipe.run(small_study, any_uri, quiet=True, **brief, engine="inline")
    # The subtypes' numbers follow whichever of the two was current.
    assert adjusted_rand_score(again.clusters["cluster"], undisturbed.clusters["cluster"]) == 1
    assert again.clusters["confidence"].equals(undisturbed.clusters["confidence"])
    assert output.results.read("scores.tsv") == undisturbed.version.read("scores.tsv")
