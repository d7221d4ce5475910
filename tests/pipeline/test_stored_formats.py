"""What earlier releases stored still opens. tests/stored/make.py wrote the archives."""

import tarfile
from pathlib import Path

import pandas as pd
import pytest

import raypipe
from tests.support.runs import traces


def unpack(number, folder):
    with tarfile.open(Path(__file__).parents[1] / "stored" / f"format_{number}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder / "study" / "study.yaml", folder / "out"


def numbers(result):
    return result.clusters.set_index("sample")["cluster"].astype(float)


def refresh(study, out, **settings):
    return raypipe.refresh(study, out, quiet=True, engine="inline", **settings)


@pytest.mark.parametrize(("number", "method"), [(1, "pathme"), (2, ["pathme", "maui"])])
def test_a_stored_run_opens_reports_predicts_and_refreshes(number, method, tmp_path):
    study, out = unpack(number, tmp_path)
    old = raypipe.load(out)
    assert old.version.record["format"] == number
    assert all(old.table(name).shape[1] for name in old.table_names)
    page = Path(raypipe.report(out)).read_text()
    assert "<svg" in page
    assert "could not be drawn" not in page
    assert len(old.why(numbers(old).index[0]))
    called = numbers(raypipe.predict(out, study, tmp_path / "again", quiet=True))
    assert (called == numbers(old)).mean() >= 0.9
    assert refresh(study, out).version.name == old.version.name

    clinical = pd.read_csv(study.with_name("clinical.tsv"), sep="\t")
    clinical["os_days"] = clinical["os_days"].to_numpy()[::-1]
    clinical.to_csv(study.with_name("clinical.tsv"), sep="\t", index=False)
    evaluated = refresh(study, out)
    stages = raypipe.status(out)["stages"]
    assert stages["embed"]["state"] == stages["cluster"]["state"] == "reused"
    before, after = (result.summary["endpoints"]["OS"]["p_value"] for result in (old, evaluated))
    assert after != before

    refitted = refresh(study, out, **{"samples.exclude": list(numbers(old).index[:2])})
    assert [refitted.summary[key] for key in ("method", "protocol", "k")] == [method, "quick", 3]
    assert (numbers(refitted) == numbers(old).iloc[2:]).mean() >= 0.95
    assert raypipe.load(out, version=old.version.name).version.is_whole()


def test_a_classifier_exported_by_format_2_still_gives_its_calls(tmp_path):
    study, _ = unpack(2, tmp_path)
    then = numbers(raypipe.load(tmp_path / "calls")).dropna()
    now = raypipe.predict(tmp_path / "classifier.parquet", study, tmp_path / "again", quiet=True)
    assert (numbers(now)[then.index] == then).all()
    assert "<svg" in Path(raypipe.report(tmp_path / "calls")).read_text()


def test_an_upgrade_keeps_the_numbers_and_can_prune_what_was_stored_as_sentences(tmp_path):
    study, out = unpack(2, tmp_path)
    old = numbers(raypipe.load(out))
    leavers = list(old.index[old == 1][8:])
    settings = {"protocol": "quick", "k": 3, "samples.exclude": leavers, "engine": "inline"}

    raypipe.prune(out)
    warning = raypipe.load(out).summary["warnings"][0]
    again = numbers(raypipe.run(study, out, quiet=True, **settings))
    raypipe.prune(out)

    assert "an earlier release wrote" in warning
    assert (again == old.drop(leavers)).mean() >= 0.95
    forms = ('"{}"', "\n{}\t", " {},")  # So short a name alone occurs in any image.
    assert traces(out, [form.format(name).encode() for name in leavers for form in forms]) == []
