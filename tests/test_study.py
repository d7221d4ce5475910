import fsspec
import pandas as pd
import pytest

from raypipe.config import ClusterSettings
from raypipe.config.study import load_study, parse_overrides, validate
from raypipe.data.ingest import read_study
from raypipe.data.simulate import simulate
from raypipe.errors import InputError
from raypipe.io import files

ASSAYS = "assays:\n  expression: e.tsv\n"


@pytest.fixture
def load(tmp_path):
    def study(text, *overrides):
        (tmp_path / "study.yaml").write_text(text, encoding="utf-8")
        return load_study(tmp_path / "study.yaml", parse_overrides(overrides))

    return study


def test_paths_are_relative_to_the_file_and_names_stay_text(load, tmp_path):
    study = load(
        ASSAYS + "samples: {exclude: [007, NO, 1.10]}\nmethod: PCA\nk: 3\nseed:\ngene_sets: pid"
    )

    assert study.assays["expression"].path == str(tmp_path / "e.tsv")
    assert study.samples.exclude == ["007", "NO", "1.10"]
    assert (study.method, study.k, study.seed, study.gene_sets) == ("pca", 3, 0, "pid")


def test_overrides_reach_nested_keys_and_can_remove_one(load):
    study = load(
        ASSAYS + "  mirna: m.tsv\nclinical: c.tsv",
        "assays.expression.scale=counts",
        "assays.mirna=",
        "samples.where.OS.time=[1, 2]",
        "beta=1e-3",
    )

    assert list(study.assays) == ["expression"]
    assert study.assays["expression"].scale == "counts"
    assert study.samples.where == {"OS.time": ["1", "2"]}
    assert study.beta == 0.001


def test_a_loaded_study_can_be_changed_and_keeps_its_data_frames():
    frame = pd.DataFrame({"a": [1.0]})
    study = load_study({"assays": {"expression": frame}, "k": 3})

    changed = load_study(study, {"assays.expression.scale": "log", "seed": 4})

    assert changed.assays["expression"].path is frame
    assert (changed.k, changed.seed, changed.assays["expression"].scale) == (3, 4, "log")


def test_a_study_reads_from_an_object_store():
    simulation = simulate(n_samples=12, n_pathways=3)
    try:
        study = load_study(simulation.write("memory://bucket/a"), {"clinical": "../a/clinical.tsv"})
        read = read_study(study, needs_pathways=True)
    finally:
        fsspec.filesystem("memory").rm("/bucket", recursive=True)

    assert read.outcomes.clinical["subtype"].equals(simulation.clinical["subtype"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ASSAYS + "protocl: quick", "`protocl` is not a setting; did you mean `protocol`"),
        (ASSAYS + "k: 1", r"`k` should be 'auto', or should be greater than or equal to 2"),
        (ASSAYS + "protocol: slow", "`protocol` should be .*'quick'"),
        (ASSAYS + "labels: [cms]", "add `clinical: FILE`"),
        (ASSAYS + "  rna: r.tsv", "'rna' is not a kind of assay"),
        (ASSAYS + "  mirna:", "`assays.mirna` should be the path"),
        (ASSAYS + "  expression: f.tsv", "line 3 is repeated"),
        (ASSAYS + "\tk: 3", "not valid YAML on line 3"),
        ("k: 3", "`assays` is required"),
        ("gene\ta\tb", "not valid YAML"),
        ("", "not a study file"),
        ("a: &a [*a]", "past the limit"),
        ("[" * 5_000, "past the limit"),
        ("# " + "x" * 2**20, "past the limit"),
        (
            "a0: &a0 [x]\n"
            + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(12)),
            "past the limit",
        ),
    ],
    ids=range(15),
)
def test_a_bad_study_file_is_refused_in_plain_words(load, text, message):
    with pytest.raises(InputError, match=rf"study\.yaml: .*{message}"):
        load(text)


def test_other_settings_are_validated_the_same_way():
    assert validate(ClusterSettings, parse_overrides(["k=5", "engine=inline"]), "--set").k == 5
    with pytest.raises(InputError, match=r"--set: `runs` should be a valid integer \(it is 'many'"):
        validate(ClusterSettings, {"runs": "many"}, "--set")
    with pytest.raises(InputError, match="write KEY=VALUE"):
        parse_overrides(["k"])


def test_credentials_reach_no_message_audit_or_dump():
    uri = "memory://user:hunter2@bucket/e.csv?token=hunter2"
    study = load_study({"assays": {"expression": uri}})
    with pytest.raises(InputError) as error:
        read_study(study, needs_pathways=False)
    with fsspec.open(uri, "w") as stream:
        stream.write("gene,P1,P2\nTP53,1,2\n")
    try:
        audit = read_study(study, needs_pathways=False).audit
    finally:
        fsspec.filesystem("memory").rm_file(uri)

    for text in (str(error.value), str(audit.to_parts()), study.model_dump_json()):
        assert "memory://bucket/e.csv" in text
        assert "hunter2" not in text


def test_a_path_typed_on_windows_works_everywhere(load, tmp_path):
    study = load("assays:\n  expression: data\\new.tsv")

    assert study.assays["expression"].path == str(tmp_path / "data" / "new.tsv")
    with pytest.raises(InputError, match="single quotes"):
        load('assays:\n  expression: "data\\new.tsv"')


@pytest.mark.parametrize(
    ("study", "path", "expected"),
    [
        (r"C:\work\study.yaml", "data/e.tsv", r"C:\work\data\e.tsv"),
        (r"\\server\share\study.yaml", r"data\e.tsv", r"\\server\share\data\e.tsv"),
        (r"C:\work\study.yaml", r"D:\e.tsv", r"D:\e.tsv"),
        ("s3://bucket/a/study.yaml", r"..\data\e.tsv", "s3://bucket/data/e.tsv"),
    ],
)
def test_paths_are_relative_to_a_study_on_windows(study, path, expected):
    assert files.join(files.parent(study), path) == expected
