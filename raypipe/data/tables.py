"""Any table as blocks of text cells: delimited files, workbooks, Parquet and data frames."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from raypipe.data import files
from raypipe.data.delimited import open_delimited
from raypipe.data.files import Source
from raypipe.data.layout import Block, Table, label_key
from raypipe.data.numbers import NotANumber, NumberReader
from raypipe.data.workbooks import Sheet, open_workbook
from raypipe.errors import InputError

WORKBOOKS = (".xlsx", ".xlsm")
PARQUET = (".parquet", ".pq")
MAX_TEXT_CELLS = 100_000_000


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
            files.require_expansion(files.describe(source), stream.seek(0, 2), rows * width)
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

    def blocks(_: bool) -> Iterator[Block]:
        if not frame.empty:
            yield Block.from_columns([as_text(column) for _, column in frame.items()])

    return Table(name, list(frame.columns), [], blocks)


@contextmanager
def open_table(source: Source, *, sheet: Sheet | None = None) -> Iterator[Table]:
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
            yield open_workbook(packed, name, sheet or Sheet())
    else:
        with files.open_text(source) as stream:
            yield open_delimited(stream, name)


def read_table(source: Source, *, sheet: Sheet | None = None) -> pd.DataFrame:
    """Return a whole table as trimmed text, without its empty rows."""
    with open_table(source, sheet=sheet) as table:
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
        n_rows += len(block)
        files.require_size(table.name, n_rows, len(names))
        if n_rows * len(names) > MAX_TEXT_CELLS:
            raise InputError(
                f"{table.name}: the table is past the limit of {MAX_TEXT_CELLS:,} cells of text. "
                "Keep only the rows and columns that you need."
            )
        columns = [block.column(i) for i in names]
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
