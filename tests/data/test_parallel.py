import gzip
import multiprocessing
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

from raypipe.config.study import load_study
from raypipe.data import transforms
from raypipe.data.ingest import read_study
from raypipe.errors import InputError
from raypipe.io import delimited, matrix
from raypipe.io.parallel import each
from raypipe.io.tables import open_table
from raypipe.storage.artifacts import fingerprint


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(delimited, "_FIRST_BLOCK", 1)
    monkeypatch.setattr(delimited, "_BLOCK", 2_000)
    monkeypatch.setattr(delimited, "_HEAD", 4_000)
    monkeypatch.setattr(matrix, "_BLOCKS_IN_A_TASK", 4)
    monkeypatch.setattr(matrix, "_CELLS_AT_ONCE", 5_000)
    monkeypatch.setattr(transforms, "_RANKED_IN_A_TASK", 10_000)


@pytest.fixture(scope="module")
def pool():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as workers:
        yield workers


def backwards(functions):
    with ThreadPoolExecutor(4) as threads:
        return list(threads.map(lambda function: function(), functions[::-1]))[::-1]


def test_processes_and_threads_give_the_same_cohort_and_audit(simulation, pool, tmp_path):
    simulation.methylation.to_parquet(tmp_path / "m.parquet", row_group_size=100)
    simulation.expression.to_csv(tmp_path / "e.csv")
    simulation.mirna[:5].to_csv(tmp_path / "small.csv")
    files = {"expression": "e.csv", "methylation": "m.parquet", "mirna": "small.csv"}
    assays = simulation.assays | {name: str(tmp_path / file) for name, file in files.items()}
    assays["expression"] = {"path": assays["expression"], "normalize": "quantile"}
    study, tasks = load_study(simulation.study() | {"assays": assays}), []

    def spread(function, items):
        results = list(pool.map(function, items))
        tasks.append((function.func.__name__, all(found is not None for found in results)))
        return iter(results)

    plain = read_study(study, needs_pathways=True)
    shared = read_study(study, needs_pathways=True, spread=spread, together=backwards)

    assert sorted(tasks) == [(n, True) for n in ("_parse_excerpt", "_parse_texts", "_transformed")]
    for record in ("cohort", "outcomes", "audit"):
        first, second = (getattr(read, record).to_parts() for read in (plain, shared))
        assert fingerprint(first) == fingerprint(second)


def lines(cells):
    rows = [f"g{i};{i};{cells.get(i, 7)}" for i in range(6_000)]
    return "\n".join(["gene;a;b", *rows]).encode()


def read(path, spread):
    with open_table(str(path)) as table:
        return matrix.from_table(table, spread=spread)


def test_a_late_decimal_mark_holds_for_blocks_that_were_sent_before_it(pool, write):
    path = write("late.csv", lines({2_000: "0,5", 4_000: "1.000", 5_999: "1,250"}))

    found = read(path, pool.map)

    assert found.values[[1_999, 2_000, 4_000, 5_999], 1].tolist() == [7, 0.5, 1_000, 1.25]
    assert found.values[:, 0].tolist() == list(range(6_000))


@pytest.mark.parametrize("cut_short", [False, True])
def test_the_first_fault_of_a_file_is_the_one_reported(pool, write, cut_short):
    packed = gzip.compress(lines({2_000: "high", 4_000: "low"}))
    path = write("faulty.csv.gz", packed[: -20 if cut_short else None])

    with pytest.raises(InputError, match="in row 'g2000', column 'b', 'high' is not a number"):
        read(path, pool.map)


def test_a_file_that_is_damaged_past_its_first_blocks_is_refused(pool, write):
    frame = pd.DataFrame(np.random.default_rng(0).random((3_000, 4)))
    content = bytearray(frame.add_prefix("g", axis=0).add_prefix("P").to_parquet())
    content[20_000:60_000] = bytes(40_000)

    with pytest.raises(InputError, match="damaged or cut short"):
        read(write("short.csv.gz", gzip.compress(lines({}))[:-20]), pool.map)
    with pytest.raises(InputError, match=r"holed\.parquet: cannot be read"):
        read(write("holed.parquet", bytes(content)), pool.map)


def test_the_first_jobs_error_is_raised_though_a_later_job_failed_sooner():
    failed = threading.Event()

    def job(name):
        if name == "first":
            failed.wait(10)
        failed.set()
        raise InputError(name)

    with pytest.raises(InputError, match="first"):
        each(backwards, job, ["first", "second"])
