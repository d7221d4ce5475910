"""Any table as blocks of text cells: delimited files, workbooks, Parquet and data frames."""

import csv
import io
import re
import unicodedata
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from typing import IO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from raypipe.data import files
from raypipe.data.files import Source
from raypipe.data.layout import COMMENT, HEAD_ROWS, filled, find_header, find_separator, split_rows
from raypipe.data.numbers import NotANumber, NumberReader
from raypipe.errors import InputError

WORKBOOKS = (".xlsx", ".xlsm")
PARQUET = (".parquet", ".pq")
MAX_WORKBOOK = 2**30
MAX_TEXT_CELLS = 100_000_000
_BLOCK = 2**23
_BLOCK_ROWS = 2_000


@dataclass(frozen=True)
class Table:
    """A table being read.

    Attributes
    ----------
    preamble
        The rows above the header.
    blocks
        Yields the rows below the header, a run at a time, as columns of text. Its argument says
        whether a row may stop short of the last columns.
    """

    name: str
    columns: list[str]
    preamble: list[list[str]]
    blocks: Callable[[bool], Iterator[list[pa.Array]]]


def label_key(label: str) -> str:
    """Reduce a column name to what stays the same when people retype it."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", label).casefold())


def find_column(columns: Iterable[str], candidates: Iterable[str]) -> str | None:
    """Return the column that goes by the earliest of the `candidates`."""
    by_key = {label_key(column): column for column in reversed(list(columns))}
    return next((by_key[key] for key in map(label_key, candidates) if key in by_key), None)


def load_frame(source: Source) -> pd.DataFrame | None:
    """Return a typed table with its row names as a column, or None if `source` is text."""
    if isinstance(source, pd.DataFrame):
        frame = source
    elif files.extension(source) in PARQUET:
        with files.open_bytes(source) as stream:
            file = pyarrow.parquet.ParquetFile(stream)
            rows, width = file.metadata.num_rows, file.metadata.num_columns
            files.require_size(files.describe(source), rows, width)
            frame = file.read().to_pandas()
    else:
        return None
    if isinstance(frame.columns, pd.MultiIndex):
        raise InputError(f"{files.describe(source)}: the columns have several levels. Keep one.")
    frame = frame.copy(deep=False)
    frame.columns = pd.Index([str(column).strip() for column in frame.columns], dtype=object)
    if isinstance(frame.index, pd.RangeIndex) and frame.index.name is None:
        return frame
    index = frame.index
    frame.index = pd.RangeIndex(len(frame))
    for level, name in enumerate(index.names):
        frame.insert(level, str(name or ""), index.get_level_values(level), allow_duplicates=True)
    return frame


def as_text(column: pd.Series) -> pa.Array:
    """Return a typed column as text, with whole numbers free of a decimal point."""
    text = column.astype(str)
    if column.dtype.kind == "f":
        text = text.str.removesuffix(".0")
    return pa.array(text.where(column.notna(), ""), pa.string())


def frame_table(frame: pd.DataFrame, name: str) -> Table:
    """Present a typed table as text."""
    return Table(
        name, list(frame.columns), [], lambda _: iter([[as_text(c) for _, c in frame.items()]])
    )


@contextmanager
def open_table(source: Source, *, sheet: str | None = None) -> Iterator[Table]:
    """Open a table of any format."""
    name = files.describe(source)
    if (frame := load_frame(source)) is not None:
        yield frame_table(frame, name)
        return
    assert isinstance(source, str)
    if files.extension(source) in (".xls", ".ods", ".rds", ".rda", ".rdata"):
        raise InputError(f"{name}: this format is not read. Save the table as .xlsx, .csv or .tsv.")
    if files.extension(source) in WORKBOOKS:
        with files.open_bytes(source) as packed:
            yield _workbook(packed, name, sheet)
    else:
        with files.open_text(source) as stream:
            yield _delimited(stream, name)


def read_table(source: Source) -> pd.DataFrame:
    """Return a whole table as trimmed text, without its empty rows."""
    with open_table(source) as table:
        return collect(table, dict(enumerate(table.columns)))


def read_columns(
    table: Table, wanted: Mapping[str, Sequence[str]], *, required: Sequence[str]
) -> pd.DataFrame:
    """Return the `wanted` columns that the table has, each known by any of several names."""
    found = {key: find_column(table.columns, names) for key, names in wanted.items()}
    for key in required:
        if found[key] is None:
            raise InputError(
                f"{table.name}: no column is named {wanted[key][0]!r}; the header has "
                f"{', '.join(map(repr, table.columns[:8]))}. Rename the column."
            )
    return collect(table, {table.columns.index(c): k for k, c in found.items() if c is not None})


def collect(table: Table, names: Mapping[int, str]) -> pd.DataFrame:
    """Read the columns at the given positions, under the given names."""
    pieces, n_rows = [], 0
    for block in table.blocks(True):
        n_rows += len(block[0])
        files.require_size(table.name, n_rows, len(names))
        if n_rows * len(names) > MAX_TEXT_CELLS:
            raise InputError(
                f"{table.name}: the table is past the limit of {MAX_TEXT_CELLS:,} cells of text. "
                "Keep only the rows and columns that you need."
            )
        columns = [pc.utf8_trim_whitespace(block[i].fill_null("NA")) for i in names]
        used = np.logical_or.reduce([pc.binary_length(c).to_numpy() > 0 for c in columns])
        pieces.append(pa.table(columns, names=list(map(str, names))).filter(used))
    if not any(piece.num_rows for piece in pieces):
        raise InputError(f"{table.name}: the table has no rows below its header. Export it again.")
    return pa.concat_tables(pieces).to_pandas().set_axis(list(names.values()), axis=1)


def to_numbers(column: pd.Series, name: str) -> np.ndarray:
    """Return a column of text as numbers, NaN where missing."""
    try:
        return NumberReader().read(pa.array(column.fillna(""), pa.string()))
    except NotANumber as error:
        raise InputError(f"{name}: in column {column.name!r}, {error.problem}") from None


def _columns_of(rows: Iterable[list[str]], width: int, name: str, pad: bool) -> list[pa.Array]:
    """Return rows of uneven length as columns."""
    even = []
    for row in rows:
        if len(row) != width:
            if filled(row) == 0 or (filled(row) == 1 and row[0].startswith(COMMENT)):
                continue
            if filled(row[width:]) or (len(row) < width and not pad):
                raise InputError(
                    f"{name}: the row that starts with {row[0][:40]!r} has {len(row)} cells, but "
                    f"the header has {width}. Mend that row, and check that the file is whole."
                )
            row = row[:width] + [""] * (width - len(row))
        even.append(row)
    return [pa.array(column, pa.string()) for column in zip(*even, strict=True)]


def _whole_rows(stream: IO[str], size: int, name: str) -> str:
    """Read about `size` characters, up to the end of a row."""
    text = stream.read(size)
    rest = stream.readline(files.MAX_LINE)
    if len(rest) >= files.MAX_LINE:
        raise InputError(
            f"{name}: a line is past the limit of {files.MAX_LINE // 2**20} MiB. Check that the "
            "file is a table; save a very wide one with samples in columns."
        )
    text += rest
    if '"' in text and text.count('"') % 2:  # A quoted cell may run over several lines.
        for _ in range(100):
            text += (line := stream.readline(files.MAX_LINE // 100))
            if line.count('"') % 2:
                break
    return text


def _delimited(stream: IO[str], name: str) -> Table:
    head = _whole_rows(stream, 2**18, name)
    for _ in range(4):
        if head.count("\n") < 5:
            head += _whole_rows(stream, 1, name)
    lines = list(islice(io.StringIO(head), HEAD_ROWS))
    separator = find_separator(lines)
    if max((line.count(separator) for line in lines), default=0) > files.MAX_COLUMNS:
        files.require_size(name, 0, files.MAX_COLUMNS + 1)
    header = find_header(list(split_rows(lines, separator)), name)
    rest = io.StringIO(head)
    preamble = list(islice(split_rows(rest, separator), header.first_row))[:-1]
    width = len(header.names)
    names = list(map(str, range(width)))
    parse = pyarrow.csv.ParseOptions(delimiter=separator, newlines_in_values=True)
    # NA is by far the commonest gap, so the parser marks it; as a label it is put back.
    convert = pyarrow.csv.ConvertOptions(
        column_types=dict.fromkeys(names, pa.string()),
        check_utf8=False,
        null_values=["NA"],
        strings_can_be_null=True,
    )

    def columns_of(text: str, pad: bool) -> list[pa.Array]:
        data = text.encode()
        read = pyarrow.csv.ReadOptions(
            column_names=names, block_size=len(data) + 1, use_threads=False
        )
        try:
            if '"' not in text or (f'{separator} "' not in text and text.count('"') % 2 == 0):
                parsed = pyarrow.csv.read_csv(pa.BufferReader(data), read, parse, convert)
                return [column.chunk(0) for column in parsed.columns] if parsed.num_rows else []
        except pa.ArrowInvalid:
            pass
        try:
            rows = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
            return _columns_of(_closed(rows, name), width, name, pad)
        except csv.Error:
            raise _open_quote(name) from None

    def blocks(pad: bool) -> Iterator[list[pa.Array]]:
        size = min(max(_BLOCK, 2_000 * width), 8 * _BLOCK)
        text = rest.read() + _whole_rows(stream, size, name)
        while text:
            if text.strip() and (columns := columns_of(text, pad)):
                yield columns
            text = _whole_rows(stream, size, name)

    return Table(name, header.names, preamble, blocks)


def _open_quote(name: str) -> InputError:
    return InputError(f"{name}: a quotation mark is opened and never closed. Close or remove it.")


def _closed(rows: Iterable[list[str]], name: str) -> Iterator[list[str]]:
    """Pass rows on, unless an open quote has swallowed the rest of the text."""
    row: list[str] = []
    for row in rows:
        yield row
    if row and row[-1].count("\n") > 1 and row[-1].endswith("\n"):
        raise _open_quote(name)


def _workbook(packed: IO[bytes], name: str, sheet: str | None) -> Table:
    import openpyxl

    members = zipfile.ZipFile(packed).infolist()
    size = sum(member.file_size for member in members)
    files.require_expansion(name, sum(member.compress_size for member in members), size)
    if size > MAX_WORKBOOK:
        raise InputError(f"{name}: the workbook is past the limit of 1 GiB unpacked. Save as .csv.")
    with warnings.catch_warnings(action="ignore"):  # About styles, which are not read.
        book = openpyxl.load_workbook(packed, read_only=True, data_only=True)
    if sheet is not None and sheet not in book.sheetnames:
        raise InputError(f"{name}: no sheet is named {sheet!r}. Choose from {book.sheetnames}.")

    def rows_of(title: str) -> Iterator[list[str]]:
        book[title].reset_dimensions()
        for row in book[title].iter_rows(values_only=True):
            yield ["" if cell is None else _cell_text(cell) for cell in row]

    # Without a choice, take the sheet that looks most like a table: notes are small.
    titles = [sheet] if sheet else [s.title for s in book.worksheets if s.sheet_state == "visible"]
    heads = {title: list(islice(rows_of(title), HEAD_ROWS)) for title in titles}
    cells = {title: sum(map(filled, head)) for title, head in heads.items()}
    title = next(title for title in titles if 10 * cells[title] >= max(cells.values()))
    widest = max(map(len, heads[title]), default=0)
    head = [row + [""] * (widest - len(row)) for row in heads[title]]
    header = find_header(head, name)

    def blocks(_: bool) -> Iterator[list[pa.Array]]:
        rows = islice(rows_of(title), header.first_row, None)
        for first in rows:
            block = chain([first], islice(rows, _BLOCK_ROWS))
            if columns := _columns_of(block, len(header.names), name, pad=True):
                yield columns

    return Table(name, header.names, head[: header.first_row - 1], blocks)


def _cell_text(cell: object) -> str:
    # A fourth decimal keeps a typed 1.234 from being taken for grouped thousands.
    if isinstance(cell, float) and re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}", str(cell)):
        return f"{cell}0"
    return str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)
