"""Refreshing and pruning. PCA stands in for the networks wherever the embedding does not matter."""

import json
import shutil

import pandas as pd
import pytest

import raypipe
from raypipe.data.simulate import simulate
from raypipe.io import files
from raypipe.pipeline import runner, versions
from raypipe.storage import status
from raypipe.storage.location import Location
from raypipe.storage.output import Output
from tests.support.cohorts import without
from tests.support.runs import traces

HERE = {"engine": "inline", "quiet": True}
FIRST = {"method": "pca", "protocol": "quick", "k": 3, "permutations": 0, "names.2": "Immune"}
FIRST["k_max"] = 4
FULL = simulate(n_samples=66, n_subtypes=3, n_pathways=10, seed=3)
NEWCOMERS, LEAVER = list(FULL.clinical.index[-6:]), FULL.clinical.index[10]
EARLY, LATE = without(FULL, NEWCOMERS), without(FULL, [LEAVER])


def study(simulation, **more):
    """One assay and no outcomes but the labels, which is quickest."""
    assays = {"expression": simulation.expression}
    return {"assays": assays, "clinical": simulation.clinical, **more}


def refresh(source, out, **overrides):
    return raypipe.refresh(source, out, **HERE, **overrides)


def computed(out):
    stages = raypipe.status(out)["stages"]
    return {name for name, stage in stages.items() if stage["state"] != "reused"} - {"ingest"}


def stored(out):
    root = Output(out).root
    return {path: root.read(path) for path in root.files()}


def numbers(result):
    return result.clusters.set_index("sample")["cluster"]


def assert_kept(before, after):
    shared = numbers(before).index.intersection(numbers(after).index)
    assert (numbers(before)[shared] == numbers(after)[shared]).mean() >= 0.95


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """The output after a first refresh, and a copy after six patients came and one left."""
    first, second = (tmp_path_factory.mktemp(name) for name in ("first", "second"))
    refresh(study(EARLY), first, **FIRST)
    shutil.copytree(first, second, dirs_exist_ok=True)
    refresh(study(LATE), second)
    return first, second


@pytest.fixture
def first(history, tmp_path):
    return shutil.copytree(history[0], tmp_path / "out")


@pytest.fixture
def second(history, tmp_path):
    return shutil.copytree(history[1], tmp_path / "out")


def test_a_refit_keeps_numbers_names_and_overrides_and_says_who_came_and_went(history):
    before, after = map(raypipe.load, history)
    changes, summary = after.table("patient_changes"), after.summary

    assert_kept(before, after)
    assert (summary["method"], summary["k"], summary["names"]) == ("pca", 3, {"2": "Immune"})
    assert changes.groupby("change")["sample"].agg(list).to_dict() == {
        "added": NEWCOMERS,
        "withdrawn": [LEAVER],
    }
    newcomers = after.table("newcomers")
    assert newcomers["sample"].tolist() == NEWCOMERS
    assert summary["refresh"]["newcomers"]["agreed"] == newcomers["predicted"].count() > 3
    assert "refresh" not in before.summary
    assert raypipe.load(history[1], version=before.version.name).summary == before.summary


def test_numbers_hold_when_another_subtype_becomes_the_largest(first):
    before = raypipe.load(first)
    largest = numbers(before).index[numbers(before) == 1]

    after = refresh(study(without(EARLY, largest[10:])), first, seed=9)

    assert_kept(before, after)
    assert numbers(after).value_counts().idxmin() == 1


def test_with_nothing_changed_nothing_is_parsed_or_written(second, monkeypatch):
    before = stored(second)
    refresh(study(LATE) | {"clinical": LATE.clinical[::-1]}, second)
    monkeypatch.setattr(versions, "read", lambda *_: pytest.fail("the study was parsed"))

    assert refresh(study(LATE), second).version.name == raypipe.load(second).version.name
    assert stored(second) == before


def test_files_are_hashed_once_and_a_changed_one_is_noticed(tmp_path, monkeypatch):
    source = {"assays": {"expression": tmp_path / "expression.csv"}}
    hashed, sha256 = [], files.sha256
    monkeypatch.setattr(files, "sha256", lambda file: hashed.append(file) or sha256(file))
    FULL.expression.to_csv(source["assays"]["expression"])
    raypipe.run(source, tmp_path, **HERE, **FIRST)
    assert len(hashed) == 1

    LATE.expression.to_csv(source["assays"]["expression"])
    with pytest.raises(raypipe.InputError, match="Use `raypipe refresh`"):
        raypipe.run(source, tmp_path, **HERE, **FIRST)
    assert refresh(source, tmp_path).summary["refresh"]["withdrawn"] == 1


def test_after_a_refit_only_what_a_change_affects_is_redone(second):
    before = raypipe.load(second)
    assert raypipe.run(study(LATE), second, **HERE, **FIRST).version.name == before.version.name

    renamed = refresh(study(LATE, names={1: "Stromal"}), second)
    assert not computed(second)
    assert renamed.summary == before.summary | {"names": {"1": "Stromal", "2": "Immune"}}

    evaluated = refresh(study(LATE, labels=["subtype"]), second)
    assert computed(second) == {"evaluate", "changes"}
    assert evaluated.summary["labels"]["subtype"]["ari"] > 0.9
    assert not evaluated.summary["refresh"]["refitted"]
    pd.testing.assert_frame_equal(evaluated.clusters, before.clusters)


def test_an_edited_study_beats_an_old_override_and_an_ended_number_stays_ended(first):
    merged = refresh(study(EARLY, k=2), first)
    assert "embed" not in computed(first)
    split = raypipe.run(study(EARLY), first, **HERE, **FIRST)

    assert len(merged.summary["refresh"]["merges"]) == 1
    assert set(numbers(split)) == set(numbers(merged)) | {4}
    assert split.summary["refresh"]["splits"][0]["into"][-1] == 4


def test_an_override_of_the_input_is_never_dropped_silently(first):
    refresh(study(EARLY), first, **{"samples.exclude": [LEAVER]})

    with pytest.raises(raypipe.InputError, match=r"--set samples\.exclude"):
        refresh(study(EARLY), first)
    written = refresh(study(EARLY, samples={"exclude": [LEAVER]}), first)
    assert LEAVER not in numbers(written)


def test_numbers_and_names_follow_their_patients_when_a_study_is_run_again(first):
    before = raypipe.load(first)
    largest = list(numbers(before).index[numbers(before) == 1])
    fewer = study(EARLY, samples={"exclude": largest[10:]})

    after = raypipe.run(fewer, first, **HERE, **FIRST)

    assert_kept(before, after)
    assert numbers(after).value_counts().idxmin() == 1
    assert set(after.clusters.query("name == 'Immune'")["cluster"]) == {2}
    assert raypipe.run(fewer, first, **HERE, **FIRST).version.name == after.version.name
    assert not computed(first)


def test_a_table_that_is_clustered_again_keeps_its_numbers(history, tmp_path):
    scores = raypipe.load(history[0]).scores.set_index("sample")
    few = {"k": 3, "protocol": "quick", "permutations": 0, **HERE}
    before = raypipe.cluster(scores, tmp_path, **few)

    fewer = scores.drop(numbers(before).index[numbers(before) == 1][10:])

    assert_kept(before, raypipe.cluster(fewer, tmp_path, **few))


def test_a_cohort_of_strangers_is_refused(first):
    before = stored(first)
    with pytest.raises(raypipe.InputError, match="shares no patient"):
        refresh({"assays": {"expression": FULL.expression.add_prefix("other")}}, first)
    assert stored(first) == before


def test_a_damaged_fit_is_made_again_with_its_numbers(second):
    before = raypipe.load(second)
    shutil.rmtree(second / "raypipe-store" / before.version.artifact("clustering").folder)

    after = raypipe.run(study(LATE), second, **HERE, **FIRST)

    assert after.version.name == before.version.name
    assert after.version.artifact("clustering").is_finished()


@pytest.mark.parametrize("doomed", ["version.json", "claims/", "current.json", "clusters.tsv"])
def test_a_refresh_that_dies_in_publishing_leaves_a_whole_version(
    history, first, monkeypatch, doomed
):
    shutil.copytree(
        *(f"{out}/raypipe-store/artifacts" for out in (history[1], first)), dirs_exist_ok=True
    )
    write, expected = Location.write, raypipe.load(history[1])

    def dying(self, path, content):
        if path.startswith(doomed) or (path.endswith(f"/{doomed}") and doomed != "clusters.tsv"):
            raise KeyboardInterrupt
        write(self, path, content)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Location, "write", dying)
        refresh(study(LATE), first)
    assert raypipe.load(first).version.is_whole()

    assert refresh(study(LATE), first).version.name == expected.version.name
    assert json.loads((first / "results" / "summary.json").read_text()) == expected.summary
    assert raypipe.status(first)["state"] == "finished"


def test_an_older_slower_refresh_does_not_displace_a_newer_one(first, monkeypatch):
    carry_out, rivals = versions.carry_out, [LATE]

    def overtaken(*arguments):
        if rivals:
            refresh(study(rivals.pop()), first)
        return carry_out(*arguments)

    monkeypatch.setattr(versions, "carry_out", overtaken)
    slow = refresh(study(FULL), first)

    assert slow.version.name == raypipe.load(first).version.name
    assert LEAVER not in numbers(slow)
    assert [version.is_whole() for version in Output(first).versions()] == [True] * 3


def test_a_newer_refresh_follows_on_from_an_older_one_that_finishes_meanwhile(
    history, first, monkeypatch
):
    output, carry_out = Output(first), versions.carry_out
    older = [output.claim()]

    def after_rival(*arguments):
        if older:
            for folder in ("artifacts", "versions"):
                origin, target = (out / "raypipe-store" / folder for out in (history[1], first))
                shutil.copytree(origin, target, dirs_exist_ok=True)
            output.publish(output.version(Output(history[1]).current_name()), older.pop())
        return carry_out(*arguments)

    monkeypatch.setattr(versions, "carry_out", after_rival)
    refresh(study(FULL), first)

    assert raypipe.load(first).table("patient_changes")["sample"].tolist() == [LEAVER]


@pytest.mark.parametrize("way", ["deleted", "excluded", "left in the clinical table"])
def test_refresh_and_prune_leave_no_trace_of_a_patient(first, way):
    cohort = raypipe.load(first).version.artifact("cohort").read()
    needles = [LEAVER.encode(), cohort["values_0"][cohort["samples"].index(LEAVER), :8].tobytes()]
    assert all(traces(first, [needle]) for needle in needles)
    Output(first).root.write(f"reports/{Output(first).current_name()}/report.html", needles[0])
    Output(first).store.write("artifacts/embedding/killed/tasks/1.json", needles[1])
    (first / "results" / f".{'0' * 32}.partial").write_text(LEAVER)
    (first / "results" / "notes.txt").write_text("mine")
    source = {
        "deleted": study(without(EARLY, [LEAVER]), samples={"exclude": [LEAVER]}),
        "excluded": study(EARLY, samples={"exclude": [LEAVER]}),
        "left in the clinical table": study(without(EARLY, [LEAVER]))
        | {"clinical": EARLY.clinical},
    }[way]
    before = refresh(source, first)
    summary, clusters = before.summary, before.clusters

    pruned = raypipe.prune(first)

    assert traces(first, needles) == []
    after = raypipe.load(first)
    assert list(raypipe.status(first)["versions"]) == [pruned.version] == [after.version.name]
    assert "results/notes.txt" in str(pruned)
    assert after.summary | {"warnings": []} == summary | {"warnings": []}
    pd.testing.assert_frame_equal(after.clusters, clusters)
    assert refresh(source, first).version.name == pruned.version
    raypipe.run(source, first, **HERE, **FIRST)
    assert traces(first, needles) == []


def test_a_pruned_output_can_be_refreshed(second):
    before = raypipe.load(second, version=raypipe.prune(second).version)

    after = refresh(study(without(LATE, NEWCOMERS[:1])), second)

    assert_kept(before, after)
    assert after.summary["refresh"]["withdrawn"] == 1


def test_prune_and_a_refresh_keep_out_of_each_others_way(second):
    store = Output(second).store
    with status.StatusWriter(store, "refresh"):
        with pytest.raises(raypipe.RaypipeError, match="`raypipe refresh` is at work"):
            raypipe.prune(second)
        assert len(Output(second).versions()) == 2
    refused = pytest.raises(raypipe.RaypipeError, match="`raypipe prune` is at work")
    with status.StatusWriter(store, "prune"), refused:
        refresh(study(LATE), second, k=2)

    store.write_json("running/killed.json", {"command": "refresh", "updated": 0})
    assert len(raypipe.prune(second).removed) == 2


def test_a_suspended_refresh_does_not_write_a_pruned_patient_back(first, monkeypatch):
    execute, asleep = runner.steps.execute, [True]

    def waking_after_a_prune(step, *arguments):
        if asleep and step.stage:
            asleep.clear()
            refresh(study(LATE), first)
            with monkeypatch.context() as patch:
                patch.setattr(status, "_SILENCE_SECONDS", -1)
                raypipe.prune(first)
        execute(step, *arguments)

    monkeypatch.setattr(runner.steps, "execute", waking_after_a_prune)
    with pytest.raises(raypipe.RaypipeError, match="pruned after this command read its input"):
        refresh(study(FULL), first)

    assert traces(first, [LEAVER.encode()]) == []
    assert raypipe.load(first).version.is_whole()
