import csv
import gzip
import io
import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raypipe.errors import InputError
from raypipe.io import delimited, files
from raypipe.io.matrix import read_matrix, read_sample_table

CLEAN = "gene,s1,s2,s3\nTP53,1.5,2,1234.25\nEGFR,-0.25,,6\nMYC,7,8.125,9\n"
VALUES = [[1.5, 2, 1234.25], [-0.25, np.nan, 6], [7, 8.125, 9]]
SEMICOLONS = CLEAN.replace(",", ";")
ROWS = CLEAN.splitlines()
SAVED = {
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": SEMICOLONS,
    "spaces": CLEAN.replace(",,", ",NA,").replace(",", " "),
    "decimal commas": SEMICOLONS.replace(".", ","),
    "grouped thousands": SEMICOLONS.replace(".", ",").replace("1234", "1.234"),
    "quoted thousands": CLEAN.replace("1234.25", '"1,234.25"'),
    "byte-order mark": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "title": "Expression by gene,,,\n,,,\n" + CLEAN,
    "comments": "# exported today, by me\n" + CLEAN,
    "commented header": "#" + CLEAN,
    "groups above": ",Tumour,Tumour,Tumour\n" + CLEAN,
    "units below": CLEAN.replace("s3\n", "s3\n,log2,log2,log2\n"),
    "empty rows": CLEAN.replace("\nEGFR", "\n\n  \n,,,\nEGFR") + ",,,\n\n",
    "empty column": CLEAN.replace("\n", ",\n"),
    "totals": CLEAN + "Total,8.25,10.125,1249.25\n",
    "no corner": CLEAN.removeprefix("gene,"),
    "padded": CLEAN.replace(",", ", "),
    "quoted": re.sub(r"[^,\n]+", r'"\g<0>"', CLEAN),
    "unknown": CLEAN.replace(",,", ",[Not Available],"),
    "german error": CLEAN.replace(",,", ",#NV,"),
    "fixed width": CLEAN.replace("MYC", "MYC\0"),
    "minus sign": CLEAN.replace("-", "−"),
    "entrez": "\n".join(
        row.replace(",", f",{extra},", 1)
        for row, extra in zip(ROWS, ["Entrez_Gene_Id", 7157, 1956, 4609], strict=True)
    ),
    "row numbers": "\n".join(f"{i or ''},{row}" for i, row in enumerate(ROWS)),
}


@pytest.mark.parametrize("text", SAVED.values(), ids=SAVED)
def test_a_table_reads_the_same_however_it_was_saved(write, text):
    matrix = read_matrix(str(write("m.csv", text)))

    assert list(matrix.rows) == ["TP53", "EGFR", "MYC"]
    assert list(matrix.columns) == ["s1", "s2", "s3"]
    np.testing.assert_array_equal(matrix.values, VALUES)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("8.125", "high"), "row 'MYC', column 's2', 'high' is not a number"),
        (CLEAN.replace("8.125", "-Inf"), "row 'MYC', column 's2' is infinite"),
        (CLEAN.replace(",9\n", "\n"), "starts with 'MYC' has 3 cells"),
        (CLEAN.replace("8.125", '"8,5"'), "another decimal mark"),
        (CLEAN.replace("EGFR", '"EGFR'), "quotation mark"),
        ("gene;a;b\nX;1.234;567\nY;890;2.345\n", "thousands separator"),
        ("s1,s2,s3\n1.5,2.5,3\n4.5,5,6\n", "rows have no names"),
        ("s1,s2,s3\n1,2,3\n4,5,6\n", "rows have no names"),
        ("gene,a,b\nX,up,down\nY,up,up\n", "not a matrix of numbers"),
        ("gene,a,b\n", "no rows"),
        ("", "no table"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_table_is_refused_with_its_name_and_the_cause(write, text, message):
    with pytest.raises(InputError, match=rf"m\.csv: .*{message}"):
        read_matrix(str(write("m.csv", text)))


@pytest.mark.parametrize("suffix", ["tsv", "tsv.gz", "TSV.GZ", "tsv.zip", "xlsx", "parquet", None])
def test_every_format_gives_the_values_that_pandas_wrote(tmp_path, matrix, suffix):
    frame = matrix(samples=["007", "NA", "1e3", "Zoë 名前" * 40]).T.rename_axis("sample")
    frame.iloc[1, 2] = np.nan
    path = tmp_path / f"m.{suffix}"
    if suffix in ("xlsx", "parquet"):
        (frame.to_excel if suffix == "xlsx" else frame.to_parquet)(path)
    else:
        frame.to_csv(path, sep="\t")

    read = read_sample_table(path if suffix else frame)

    pd.testing.assert_frame_equal(read, frame.sort_index().rename_axis(columns=None))


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    names=st.lists(st.text('ab07é,;"\t #', min_size=1).map("n{}.".format), min_size=2, unique=True),
    separator=st.sampled_from("\t,;"),
    decimal=st.sampled_from(".,"),
)
def test_any_names_and_numbers_survive_a_round_trip(tmp_path_factory, names, separator, decimal):
    values = np.random.default_rng(len(names)).normal(0, 100, (len(names), 3))
    frame = pd.DataFrame(values, pd.Index(names, name="sample"), ["a", "b", "c"])
    path = tmp_path_factory.mktemp("trip") / "m.csv"
    frame.to_csv(path, sep=separator, decimal=decimal)

    pd.testing.assert_frame_equal(read_sample_table(path), frame.sort_index(), check_exact=True)


@settings(max_examples=300, deadline=None, derandomize=True)
@given(
    st.lists(st.lists(st.text('aé,"\n ', max_size=3), min_size=2, max_size=2), min_size=1),
    st.data(),
)
def test_the_fast_splitter_agrees_with_the_csv_module_or_declines(rows, data):
    quoted = [[f'"{cell}"' if data.draw(st.booleans()) else cell for cell in row] for row in rows]
    text = "".join(",".join(row) + "\n" for row in quoted)

    block = delimited._split_regular(text, ",", 2)

    if block is not None:
        expected = [cell for row in csv.reader(io.StringIO(text)) for cell in row]
        assert block.cells.to_pylist() == expected


def test_blocks_join_up_and_keep_one_decimal_mark(write, matrix, monkeypatch):
    monkeypatch.setattr(delimited, "_FIRST_BLOCK", 1)
    monkeypatch.setattr(delimited, "_BLOCK", 5_000)
    frame = matrix(9_000, 6)
    frame.iloc[8_000:] = frame.iloc[8_000:].round(3)
    frame.iloc[-1, 0] = np.nan

    read = read_matrix(str(write("m.csv", frame.to_csv(sep=";", decimal=","))))

    np.testing.assert_array_equal(read.values, frame.to_numpy(np.float32))


def test_a_feature_may_be_called_length(write):
    table = read_sample_table(write("m.csv", "id,length,protein,end\na,1,2,3\nb,4,5,6\n"))

    assert table.to_dict("list") == {"end": [3, 6], "length": [1, 4], "protein": [2, 5]}


@pytest.mark.parametrize("dtype", [int, float])
def test_a_data_frame_without_names_keeps_its_first_column(dtype):
    values = np.arange(6, dtype=dtype).reshape(2, 3)

    np.testing.assert_array_equal(read_sample_table(pd.DataFrame(values)), values)


def test_a_repeated_sample_is_refused(write):
    with pytest.raises(InputError, match="more than once, starting with 'a'"):
        read_sample_table(write("m.csv", "id,x,y\na,1,2\na,4,5\n"))


def test_sheets_are_chosen_by_name_and_never_guessed(tmp_path, matrix, ingest, table_of):
    path = tmp_path / "book.xlsx"
    with pd.ExcelWriter(path) as book:
        matrix(seed=1).to_excel(book, sheet_name="RNA")
        matrix(seed=2).to_excel(book, sheet_name="Protein")

    read = ingest({"expression": {"path": path, "sheet": "RNA"}, "protein": path})

    np.testing.assert_allclose(table_of(read), matrix(seed=1), rtol=1e-6)
    np.testing.assert_allclose(table_of(read, "protein"), matrix(seed=2), rtol=1e-6)
    with pytest.raises(InputError, match="all hold tables"):
        ingest(path)


@pytest.mark.parametrize("filler", [b"\0", b"\n", b"G,1,2\n"])
def test_a_gzip_bomb_is_refused(write, filler, monkeypatch):
    monkeypatch.setattr(files, "FREE_EXPANSION", 2**20)
    path = write("m.csv.gz", gzip.compress(b"gene,a,b\nG,1,2\n" + filler * 2**22))

    with pytest.raises(InputError, match="unpacks to over 200 times"):
        read_matrix(str(path))


def test_a_table_past_the_limit_is_refused(write, monkeypatch):
    monkeypatch.setattr(files, "MAX_CELLS", 8)

    with pytest.raises(InputError, match="past the limit"):
        read_matrix(str(write("m.csv", CLEAN)))


def test_a_download_cut_short_is_refused(write, matrix):
    with pytest.raises(InputError, match="cut short"):
        read_matrix(str(write("m.csv.gz", gzip.compress(matrix().to_csv().encode())[:-20])))
