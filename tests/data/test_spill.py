import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from raypipe.data import transforms
from raypipe.errors import InputError, StorageError
from raypipe.io import delimited, spill


@pytest.mark.parametrize("transposed", [False, True])
def test_a_matrix_on_disk_is_indexed_like_an_array(transposed):
    rng = np.random.default_rng(0)
    array = rng.random((9, 9), np.float32)
    stored = spill.DiskMatrix(array.shape)
    stored[:] = array
    if transposed:
        array, stored = array.T, stored.T
    some, mask = rng.permutation(9)[:4], rng.random(9) < 0.5
    parts = [slice(None), slice(2, 7), slice(None, None, 4), slice(0), 3, some, mask]
    keys = [(rows, columns) for rows in parts[:5] for columns in parts]

    for key in [*parts, *keys, np.ix_(some, mask)]:
        np.testing.assert_array_equal(stored[key], array[key], strict=True)
        array[key] = stored[key] = rng.random(array[key].shape)
        np.testing.assert_array_equal(stored, array)


def untidy(kind):
    """Return a table with repeated names, a dead sample, a clinical row, gaps and a total."""
    rng = np.random.default_rng(0)
    values = rng.gamma(2, 2, (700, 1)) + rng.normal(3, 0.5, (700, 30))
    values = {
        "methylation": values / values.max(),
        "expression": rng.poisson(2 ** values.clip(max=14)).astype(float),
        "protein": np.where(values > 4.5, 2 ** (values + 10), 0),
    }[kind].round(3)
    values[5, 5], values[6, 6], values[:, 7] = -999, -7, np.nan
    genes = [*(f"GENE{i % 690}" for i in rng.permutation(698)), "OS_MONTHS", "Total"]
    return pd.DataFrame(values, pd.Index(genes, name="gene"), [f"P{i}" for i in range(30)])


@pytest.mark.parametrize(
    ("kind", "name", "transposed", "max_features"),
    [
        ("methylation", "a.tsv", False, 50),
        ("expression", "a.tsv", True, 50),
        ("protein", "a.parquet", False, 50),
        ("expression", "a.parquet", True, 5_000),
    ],
)
def test_an_assay_on_disk_gives_the_same_cohort(
    ingest, tmp_path, monkeypatch, kind, name, transposed, max_features
):
    table, path = untidy(kind), tmp_path / name
    if transposed:
        table = table[~table.index.duplicated()].T.rename_axis("sample")
    table.to_parquet(path) if name.endswith("parquet") else table.to_csv(path, sep="\t")
    held = ingest({kind: table}, max_features=max_features)
    monkeypatch.setattr(spill, "MAX_IN_MEMORY", 0)
    monkeypatch.setattr(spill, "_BLOCK_CELLS", 2_000)
    monkeypatch.setattr(spill, "_TILE_CELLS", 2_000)
    monkeypatch.setattr(spill, "_NARROWEST_TILE", 1)

    spilled = ingest({kind: path}, max_features=max_features)

    first, second = held.cohort.assays[kind], spilled.cohort.assays[kind]
    assert (first.features, first.recipe) == (second.features, second.recipe)
    np.testing.assert_array_equal(first.values, second.values, strict=True)
    assert held.audit.lines() == spilled.audit.lines()


def test_a_wide_matrix_is_never_held_whole(ingest, tmp_path, monkeypatch):
    row = "\t".join(map(str, np.arange(800) % 97 / 100))
    header = "\t".join(["probe", *(f"P{i}" for i in range(800))])
    path = tmp_path / "wide.tsv"
    path.write_text("\n".join([header, *(f"cg{i:08}\t{row}" for i in range(8_000))]))
    monkeypatch.setattr(delimited, "_FIRST_BLOCK", 2**16)
    monkeypatch.setattr(delimited, "_BLOCK", 2**16)
    monkeypatch.setattr(transforms, "_RANKED_IN_A_TASK", 2**17)
    monkeypatch.setattr(spill, "_TILE_CELLS", 2**17)
    monkeypatch.setattr(spill, "MAX_IN_MEMORY", 2**20)

    tracemalloc.start()
    try:
        ingest({"methylation": path}, max_features=10)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

    assert peak < 4 * 800 * 8_000


def test_a_full_disk_is_named(monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: Path("/dev/full").open("r+b"))  # noqa: SIM115
    try:
        stored = spill.DiskMatrix((2, 2))
    except OSError:
        pytest.skip("This system has no device that is always full.")

    with pytest.raises(StorageError, match="Set TMPDIR"):
        stored[:] = 1


def test_a_parquet_file_with_a_repeated_header_is_refused(ingest, tmp_path):
    import pyarrow as pa
    import pyarrow.parquet

    table = pa.table([["TP53", "KRAS"], [1, 2], [3, 4]], names=["gene", "P1", "P1"])
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")

    with pytest.raises(InputError, match="'P1'"):
        ingest(tmp_path / "a.parquet")
