import importlib.util
import io
import json
import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as st_np

from raypipe.data.cohort import Assay, Cohort
from raypipe.errors import InputError, StorageError
from raypipe.storage import artifacts
from raypipe.storage import encoding as parquet
from raypipe.storage.artifacts import Artifact, fingerprint
from raypipe.storage.encoding import to_tsv
from raypipe.storage.location import Location

PARTS = {
    "tables/one": pd.DataFrame({"sample": ["007", "NA", "é\t\n"], "x": [1.5, np.nan, 3]}),
    "weights": np.arange(6, dtype=np.float32).reshape(2, 3).T,
    "names": {"a": [1, None]},
}


@settings(max_examples=50, deadline=None, derandomize=True)
@given(
    st_np.arrays(
        st.sampled_from([bool, np.int16, np.int64, np.float32, np.float64]),
        st_np.array_shapes(min_dims=0, min_side=0),
    )
)
def test_any_array_survives_parquet(array):
    back = parquet.decode_values(parquet.encode_values({"a": array, "b": "text"}))
    np.testing.assert_array_equal(back["a"], array, strict=True)
    assert back["b"] == "text"


def test_an_array_of_many_chunks_survives_parquet():
    array = np.random.default_rng(0).random((3, 1_500_000))
    np.testing.assert_array_equal(
        parquet.decode_values(parquet.encode_values({"a": array}))["a"], array
    )


def test_an_artifact_gives_back_its_parts_and_records_how_it_was_made(any_uri):
    artifact = Artifact(Location.of(any_uri), "cohort", "key")
    artifact.checkpoints("layout").write("work", 0, {"x": 1})
    assert not artifact.is_finished()

    artifact.write(PARTS, {"settings": {"seed": 4}})

    assert artifact.is_finished()
    assert fingerprint(artifact.read()) == fingerprint(PARTS)
    pd.testing.assert_frame_equal(artifact.read()["tables/one"], PARTS["tables/one"])
    manifest = artifact.manifest()
    assert (manifest["format"], manifest["settings"]) == (3, {"seed": 4})
    assert manifest["libraries"]["numpy"] == np.__version__
    assert artifact.checkpoints("layout").read("work") == {}


@pytest.mark.parametrize("victim", ["manifest", "tables", "values"])
def test_an_artifact_with_a_truncated_file_is_not_finished(any_uri, victim):
    location = Location.of(any_uri)
    artifact = Artifact(location, "cohort", "key")
    artifact.write(PARTS, {})
    (name,) = (name for name in location.names(artifact.folder) if name.startswith(victim))
    path = f"{artifact.folder}/{name}"

    location.write(path, location.read(path)[:-20])

    assert not artifact.is_finished()
    with pytest.raises(StorageError, match="damaged"):
        artifact.read()


@pytest.mark.parametrize("shape", [(2, 5), (5, 2), (1, 1)])
def test_a_matrix_is_a_table_that_other_programs_read_and_is_fetched_on_demand(tmp_path, shape):
    values = np.random.default_rng(0).random(shape, np.float32)
    values[0, 0] = np.nan
    samples, features = ["feature", *"bcde"][: shape[0]], [*"vwxyz"][: shape[1]]
    artifact = Artifact(Location.of(tmp_path), "cohort", "key")
    artifact.write({"m": values, "n": 1}, {}, {"m": {"sample": samples, "feature": features}})

    (file,) = (tmp_path / artifact.folder).glob("m-*.parquet")
    table = pd.read_parquet(file)
    table = table.set_index(table.columns[0])

    assert table.shape[1] == min(shape)
    by_sample = table if table.index.name == "sample" else table.T
    np.testing.assert_array_equal(by_sample.loc[samples, features], values)
    np.testing.assert_array_equal(artifact.read()["m"], values, strict=True)
    assert artifact.read()["m"] is artifact.read()["m"]
    file.unlink()
    assert artifact.read()["n"] == 1
    with pytest.raises(StorageError, match="damaged"):
        artifact.read()["m"]


def test_a_stored_cohort_fetches_only_the_assays_and_blocks_that_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr(artifacts, "_BLOCK_CELLS", 40)
    values = np.random.default_rng(0).random((4, 25), np.float32)
    values[2], values[1, 0] = np.nan, np.nan
    features = [f"f{i:02}" for i in range(25)]
    assay = Assay("other", features, values, np.ones(25, bool), pd.DataFrame({"gene": []}), "")
    cohort = Cohort([*"abcd"], {"first": assay, "second": replace(assay, values=values + 1)})
    artifact = Artifact(Location.of(tmp_path), "cohort", "key")
    artifact.write(cohort.to_parts(), {}, cohort.axes())
    sent = pickle.dumps(artifact.load(Cohort))
    assert artifact.load(Cohort).has_measurements_of(cohort)
    blocks = [file for file in artifact.manifest()["files"] if file["table"] == "values_1"]
    middle = tmp_path / artifact.folder / blocks[1]["name"]
    assert pd.read_parquet(middle)["feature"].tolist() == features[8:16]

    middle.write_bytes(middle.read_bytes()[::-1])
    first, second = artifact.load(Cohort).assays.values()

    assert not artifact.is_finished()
    np.testing.assert_array_equal(first.values, values, strict=True)
    assert second.measured.tolist() == [True, True, False, True]
    wanted = np.array([24, 0, 7, 16, 0])
    np.testing.assert_array_equal(second.take(wanted), values[:, wanted] + 1, strict=True)
    for read in (lambda: second.values, lambda: second.take(np.array([8]))):
        with pytest.raises(StorageError, match="damaged"):
            read()
    np.testing.assert_array_equal(pickle.loads(sent).values["second"], values + 1)


def test_a_newer_format_is_refused(any_uri):
    artifact = Artifact(Location.of(any_uri), "cohort", "key")
    artifact.location.write(f"{artifact.folder}/manifest.json", json.dumps({"format": 4}).encode())
    with pytest.raises(InputError, match=r"format 4.*Upgrade raypipe"):
        artifact.is_finished()


@pytest.mark.parametrize(
    "change",
    [
        {"weights": PARTS["weights"] + 1e-3},
        {"weights": PARTS["weights"].reshape(2, 3)},
        {"names": {"a": [1]}},
        {"tables/one": PARTS["tables/one"][::-1]},
        {"tables/one": PARTS["tables/one"].rename(columns={"x": "y"})},
    ],
)
def test_any_change_gives_another_fingerprint(change):
    assert fingerprint(PARTS | change) != fingerprint(PARTS)


def test_an_address_with_credentials_is_refused_without_repeating_them():
    with pytest.raises(InputError) as refusal:
        Location.of("s3://key:hunter2@bucket/out")
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(("scheme", "package"), [("gs", "gcsfs"), ("az", "adlfs")])
def test_a_store_whose_package_is_absent_is_refused_with_its_name(scheme, package):
    if importlib.util.find_spec(package):
        pytest.skip(f"{package} is installed")
    with pytest.raises(InputError, match=package):
        Location.of(f"{scheme}://bucket/out")


def test_no_kind_of_space_hides_a_formula():
    spaces = [
        space for space in map(chr, range(0x10000)) if space.isspace() and space not in "\t\n\r"
    ]

    for space in spaces:
        assert to_tsv(pd.DataFrame({"a": [f"{space}=1"]})).decode() == f"a\n'{space}=1\n"


def test_exported_text_stays_text():
    names = ["=1+1", "+x", "-x", "@x", " =1", 'a\t"b"\n=1', "a\r=1", "007"]
    table = pd.DataFrame({"sample": names, "=SUM(A1)": -1.5})

    back = pd.read_csv(io.BytesIO(to_tsv(table)), sep="\t", dtype={"sample": str})

    assert back["sample"].tolist() == [f"'{name}" for name in names[:5]] + names[5:]
    assert back["'=SUM(A1)"].tolist() == [-1.5] * 8


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.text("ab \"\t\n\r,é'", max_size=5), st.floats(), st.booleans())))
def test_a_tsv_reads_back_as_its_table(rows):
    table = pd.DataFrame([("b", 2.0, True), *rows], columns=['a "name"', "x\ty", "flag"])
    table = table.assign(whole=3.0, count=pd.array([None] + [7] * len(rows), "Int64"))
    table['a "name"'] = "s" + table['a "name"']

    back = pd.read_csv(io.BytesIO(to_tsv(table)), sep="\t", float_precision="round_trip")

    pd.testing.assert_frame_equal(back, table.astype({"count": float}), check_exact=True)
