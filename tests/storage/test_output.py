from itertools import product

import pandas as pd
import pytest

from raypipe.errors import InputError
from raypipe.pipeline.pruning import keep_only
from raypipe.storage import status
from raypipe.storage.artifacts import Artifact
from raypipe.storage.encoding import SUMMARY, render
from raypipe.storage.location import Location, to_json
from raypipe.storage.output import Output


def save(output, name, tables=("clusters",), figures=("map",)):
    files = render({table: pd.DataFrame({"from": [name]}) for table in tables})
    files[SUMMARY] = to_json({"name": name})
    drawn = ["report.html", *(f"figures/{figure}.svg" for figure in figures)]
    return output.save(
        name, dict.fromkeys(drawn, f"<{name}/>".encode()) | files, {"command": "run"}
    )


def copy_of(output):
    return {name: output.results.read(name) for name in output.results.files()}


def files_of(version):
    return {name: version.read(name) for name in version.record["files"]}


def test_results_mirror_the_current_version_and_older_ones_stay(any_uri):
    output = Output(any_uri)
    output.publish(save(output, "one", ["clusters", "search"], ["map", "survival"]))
    before = files_of(output.current())
    mine = {"notes.txt": b"mine", "figures/poster.svg": b"mine too"}
    for name, content in mine.items():
        output.results.write(name, content)

    output.publish(save(output, "two"))

    assert copy_of(output) == files_of(output.version("two")) | mine
    assert files_of(output.version("one")) == before
    assert [version.name for version in output.versions()] == ["one", "two"]


@pytest.mark.parametrize(
    ("name", "edited"),
    [("figures", False), *product(["clusters.tsv", "figures/map.svg"], [False, True])],
)
def test_a_file_of_the_users_is_never_overwritten(any_uri, name, edited):
    output = Output(any_uri)
    if edited:
        output.publish(save(output, "one"))
    output.results.write(name, b"my own work")

    with pytest.raises(InputError, match=f"{name} was not written by raypipe"):
        output.publish(save(output, "two"))

    assert output.results.read(name) == b"my own work"


def test_a_truncated_copy_is_restored(any_uri):
    output = Output(any_uri)
    output.publish(version := save(output, "one"))
    output.results.write("clusters.parquet", version.read("clusters.parquet")[:50])

    output.publish(version)

    assert copy_of(output) == files_of(version)


@pytest.mark.parametrize("interrupted_at", ["clusters.parquet", "clusters.tsv", "summary.json"])
def test_a_rival_that_publishes_in_mid_copy_leaves_one_version(
    any_uri, monkeypatch, interrupted_at
):
    output, write = Output(any_uri), Location.write
    ours, rivals = save(output, "ours"), [save(output, "rival", ["clusters", "search"])]

    def write_after_rival(self, path, content):
        if path == interrupted_at and rivals:
            Output(any_uri).publish(rivals.pop())
        write(self, path, content)

    monkeypatch.setattr(Location, "write", write_after_rival)
    output.publish(ours)

    assert output.current().name == "rival"
    assert copy_of(output) == files_of(output.current())


def test_a_sweep_keeps_one_version_and_the_users_files(any_uri):
    output = Output(any_uri)
    for name in ("old", "new"):
        Artifact(output.store, "cohort", name).write({"name": name}, {})
        record = {"artifacts": {"cohort": name}}
        output.publish(output.save(name, {f"{name}.tsv": b"1", "summary.json": b"{}"}, record))
        output.root.write(f"reports/{name}/report.html", b"drawn again")
    output.store.write("artifacts/cohort/new/tasks/0.parquet", b"old")
    mine = ["mine/old.txt", "reports/new/comments.txt", "reports/old/comments.txt"]
    for path in mine:
        output.root.write(path, b"mine")

    assert keep_only(output, output.current()) == (["old"], mine)

    assert [f for f in output.root.files() if "old" in f or "tasks" in f] == mine[::2]
    assert output.current().is_whole()
    assert output.current().artifact("cohort").read() == {"name": "new"}


def test_status_keeps_the_real_error_and_notices_silence(any_uri):
    store = Output(any_uri).store
    with pytest.raises(ZeroDivisionError), status.StatusWriter(store, "run") as writer:
        writer.update("embed", work={"fitting": (1, 4)})
        raise ZeroDivisionError("in a worker")

    record = status.read_status(store)
    assert record["state"] == "failed"
    assert "ZeroDivisionError: in a worker" in record["error"]
    assert record["stages"]["embed"]["work"] == {"fitting": [1, 4]}
    store.write_json("status.json", record | {"state": "running", "updated": 0})
    assert status.read_status(store)["state"] == "lost"
