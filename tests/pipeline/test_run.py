import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import adjusted_rand_score

import raypipe
from raypipe.execution import jobs
from tests.support.processes import cli
from tests.support.public_studies import study as real_study

QUICK = {"engine": "inline", "protocol": "quick", "k_max": 4}


def stage_states(out):
    return {name: stage["state"] for name, stage in raypipe.status(out)["stages"].items()}


def test_the_demo_says_it_is_simulated_and_recovers_its_subtypes(tmp_path):
    done = cli("demo", "--out", tmp_path, engine="inline", k=4, k_max=4)

    assert done.returncode == 0, done.stderr
    assert "simulated" in done.stderr
    results = tmp_path / "results"
    clusters = pd.read_parquet(results / "clusters.parquet")
    truth = pd.read_csv(tmp_path / "clinical.tsv", sep="\t", index_col=0)["subtype"]
    assert list(clusters) == ["sample", "cluster", "confidence", "subgroup", "reason"]
    assert adjusted_rand_score(truth[clusters["sample"]], clusters["cluster"]) >= 0.9
    scores = pd.read_parquet(results / "scores.parquet")
    pd.testing.assert_frame_equal(pd.read_csv(results / "scores.tsv", sep="\t"), scores)
    assert scores.shape == (150, 41)
    summary = json.loads((results / "summary.json").read_text())
    assert (summary["n_samples"], summary["k"], summary["verdict"]) == (150, 4, "distinct")
    assert summary["endpoints"]["OS"]["p_value"] < 0.05
    assert "log2" in summary["assays"]["expression"]


def test_shuffled_input_gives_the_same_result(
    small_study, small_simulation, brief, undisturbed, tmp_path
):
    def shuffled(table):
        return table.sample(frac=1, random_state=1).sample(frac=1, axis=1, random_state=2)

    study = small_simulation.study()
    study["assays"] = {name: shuffled(table) for name, table in reversed(study["assays"].items())}
    study["clinical"] = shuffled(study["clinical"])
    study["gene_sets"] = {name: genes[::-1] for name, genes in reversed(study["gene_sets"].items())}

    found = raypipe.run(study, tmp_path, quiet=True, engine="inline", **brief)

    pd.testing.assert_frame_equal(found.clusters, undisturbed.clusters)
    pd.testing.assert_frame_equal(found.scores, undisturbed.scores)


def test_one_assay_alone_works_with_no_clinical_table(small_simulation, tmp_path):
    study = {
        "assays": {"expression": small_simulation.expression},
        "gene_sets": small_simulation.gene_sets,
    }
    found = raypipe.run(study, tmp_path, quiet=True, k=3, **QUICK)
    assert sorted(set(found.clusters["cluster"])) == [1, 2, 3]
    assert found.summary["endpoints"] == {}


def test_a_cohort_that_the_default_gene_sets_miss_gets_maui_alone(
    small_simulation, tmp_path, monkeypatch
):
    (tmp_path / "usual.gmt").write_text("set\t\tTP53\tKRAS\tEGFR\n")
    monkeypatch.setattr("raypipe.data.ingest.DEFAULT_GENE_SETS", str(tmp_path / "usual.gmt"))
    study = {"assays": {"expression": small_simulation.expression}}

    found = raypipe.run(study, tmp_path / "out", quiet=True, **QUICK)

    assert (found.summary["method"], found.scores.columns[1]) == ("maui", "LF1")
    assert any("no pathway scores" in warning for warning in found.summary["warnings"])


def test_a_run_that_lacked_a_download_says_so_and_is_not_taken_for_whole(
    small_simulation, tmp_path, monkeypatch
):
    study = {"assays": {"expression": small_simulation.expression}, **QUICK}

    partial = raypipe.refresh(study, tmp_path / "out", quiet=True)
    with pytest.raises(raypipe.InputError, match=r"c2\.cp\.pid"):
        raypipe.fetch(study)
    sets = Path(small_simulation.write(tmp_path)).with_name("gene_sets.gmt")
    monkeypatch.setattr("raypipe.data.ingest.DEFAULT_GENE_SETS", str(sets))
    whole = raypipe.refresh(study, tmp_path / "out", quiet=True)

    assert "pid" in partial.summary["missing_references"]
    assert "partial" in partial.summary["warnings"][0]
    assert (whole.summary["method"], whole.summary["missing_references"]) == (
        ["pathme", "maui"],
        [],
    )


def test_names_come_back_as_typed_with_the_assays_behind_each_call(small_simulation, tmp_path):
    odd = ["007", "NA", "=1+1", "Zoë 样本", "[/red]", "x" * 300]
    names = dict(zip(small_simulation.expression.columns, odd, strict=False))
    study = small_simulation.study()
    study["assays"] = {kind: table.rename(columns=names) for kind, table in study["assays"].items()}
    study["assays"]["mirna"] = study["assays"]["mirna"].drop(columns="007")
    study["clinical"] = study["clinical"].rename(index=names)

    found = raypipe.run(study, tmp_path, **QUICK)

    assert set(odd) < set(found.clusters["sample"])
    assert found.table("sample_assays").query("not has_mirna")["sample"].tolist() == ["007"]
    assert "\n'=1+1\t" in (tmp_path / "results" / "clusters.tsv").read_text()


def test_only_what_a_change_affects_is_recomputed(small_simulation, any_uri):
    study = small_simulation.study()
    first = raypipe.run(study, any_uri, quiet=True, **QUICK)

    study["clinical"] = study["clinical"].assign(os_days=np.roll(study["clinical"]["os_days"], 7))
    second = raypipe.run(study, any_uri, quiet=True, **QUICK)
    states = stage_states(any_uri)
    raypipe.run(study, any_uri, quiet=True, k=5, **QUICK)

    assert [states[s] for s in ("embed", "cluster", "evaluate")] == ["reused", "reused", "finished"]
    assert [stage_states(any_uri)[s] for s in ("embed", "cluster")] == ["reused", "finished"]
    pd.testing.assert_frame_equal(second.clusters, first.clusters)
    assert second.summary["endpoints"] != first.summary["endpoints"]
    assert raypipe.load(any_uri).summary["k"] == 5
    assert raypipe.load(any_uri, version=first.version.name).summary == first.summary


def test_changed_assays_do_not_replace_a_finished_run(small_simulation, tmp_path):
    study = small_simulation.study()
    first = raypipe.run(study, tmp_path, quiet=True, **QUICK)
    fewer = {**study, "samples": {"exclude": [first.clusters["sample"][0]]}}
    assert raypipe.run(fewer, tmp_path, quiet=True, **QUICK).summary["n_samples"] == 79

    study["assays"]["mirna"] = study["assays"]["mirna"].iloc[5:]
    with pytest.raises(raypipe.InputError, match="other mirna data"):
        raypipe.run(study, tmp_path, quiet=True, **QUICK)


def test_a_repeat_of_a_finished_run_imports_neither_ray_nor_torch(small_study, brief, undisturbed):
    out = undisturbed.version.store.uri.rpartition("/")[0]
    script = (
        f"import sys, raypipe; print(raypipe.run({small_study!r}, {out!r}, **{brief}).version.name,"
        "{'ray', 'torch'} & set(sys.modules))"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.split() == [undisturbed.version.name, "set()"]


def test_help_imports_neither_pandas_nor_ray_nor_torch():
    command = [sys.executable, "-X", "importtime", "-m", "raypipe", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"pandas", "ray", "torch"}


def spoil(study, fault):
    assays = study["assays"]
    if fault == "missing file":
        assays["mirna"] = "absent.tsv"
    elif fault == "no shared samples":
        assays["mirna"] = assays["mirna"].add_prefix("other")
    elif fault == "no mapped genes":
        study["gene_sets"] = {"set": ["TP53", "KRAS", "EGFR"]}
    elif fault == "text":
        assays["mirna"] = assays["mirna"].astype(object)
        assays["mirna"].iloc[3, 4] = "high"
    else:
        study["k"] = 70
    return study


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("missing file", "absent.tsv"),
        ("no shared samples", "mirna"),
        ("no mapped genes", "method: pca"),
        ("text", "'high'"),
        ("large k", "k = 70 is too large"),
    ],
)
def test_bad_input_is_refused_before_any_engine_starts(
    small_simulation, tmp_path, monkeypatch, fault, message
):
    monkeypatch.setattr(jobs, "torch_device", lambda *_: pytest.fail("an engine was started"))
    monkeypatch.setattr("ray.init", lambda *_, **__: pytest.fail("Ray was started"))
    with pytest.raises(raypipe.InputError, match=message):
        raypipe.run(spoil(small_simulation.study(), fault), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "arguments",
    [
        ["run", "absent.yaml", "--out", "{out}"],
        ["run", "{study}", "--out", "{out}", "--set", "k=one"],
        ["run", "{study}", "--out", "{out}", "--set", "out=elsewhere"],
        ["run", "{study}", "--out", "{study}"],
        ["cluster", "{study}", "--out", "{out}"],
        ["status", "{out}"],
    ],
)
def test_the_command_line_answers_bad_input_with_2_and_no_traceback(
    small_study, tmp_path, arguments
):
    done = cli(*(word.format(study=small_study, out=tmp_path) for word in arguments))
    assert done.returncode == 2
    assert done.stderr.startswith("Error: ")
    assert "Traceback" not in done.stderr


@pytest.mark.filterwarnings("ignore")
def test_a_run_goes_to_mudata_and_to_its_file_with_every_patient_in_place(
    small_simulation, tmp_path
):
    mudata = pytest.importorskip("mudata")
    study = small_simulation.study()
    study["assays"]["expression"] = study["assays"]["expression"].iloc[:, 5:]
    result = raypipe.run(study, tmp_path, quiet=True, method="pca", **QUICK)

    result.to_mudata().write(tmp_path / "run.h5mu")

    data, samples = mudata.read_h5mu(tmp_path / "run.h5mu"), result.clusters["sample"]
    assert (data.n_obs, data["expression"].n_obs) == (80, 75)
    assert data.obs["cluster"][samples].tolist() == result.clusters["cluster"].tolist()
    assert data.obs["age"][samples].tolist() == study["clinical"]["age"][samples].tolist()
    np.testing.assert_array_equal(data.obsm["scores"].loc[samples], result.scores.iloc[:, 1:])
    mutated = data["mutations"].to_df()
    given = small_simulation.mutations.T.loc[mutated.index, mutated.columns]
    np.testing.assert_array_equal(mutated, given)


def test_check_prints_the_audit_and_a_cost(small_study):
    done = cli("check", small_study)
    assert done.returncode == 0
    assert all(word in done.stdout for word in ("80 samples", "quantile", "Cost", "GiB"))


def test_any_table_can_be_clustered(tmp_path):
    rng = np.random.default_rng(0)
    truth = np.repeat([1, 2], [20, 12])
    table = pd.DataFrame(rng.normal(size=(32, 8)) + 4 * truth[:, None]).add_prefix("f")
    table.set_axis([f"s{i:02}" for i in range(32)]).to_csv(tmp_path / "table.csv")

    done = cli("cluster", tmp_path / "table.csv", "--out", tmp_path, **QUICK | {"k_max": 3})

    assert done.returncode == 0, done.stderr
    assert raypipe.load(tmp_path).clusters["cluster"].tolist() == truth.tolist()
    with pytest.raises(raypipe.InputError, match="results of `raypipe cluster`"):
        raypipe.demo(tmp_path, **QUICK)


@pytest.mark.parametrize("cohort", ["lusc", "crc"])
def test_real_cohorts_run(real_data, tmp_path, cohort):
    found = raypipe.run(real_study(real_data, cohort), tmp_path, quiet=True, **QUICK)
    assert found.scores.shape == ({"lusc": 106, "crc": 92}[cohort], 197)
    assert found.scores.notna().all(axis=None)
    assert 0 < found.summary["endpoints"]["OS"]["p_value"] <= 1
