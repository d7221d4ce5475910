"""Any table as blocks of text cells: delimited files, workbooks, Parquet and data frames."""

import mmap
import re
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice, product
from typing import IO, Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from raypipe.errors import InputError
from raypipe.io import delimited, files, r_objects
from raypipe.io.delimited import HEAD_ROWS, Block, Table, label_key
from raypipe.io.files import Source
from raypipe.io.numbers import NotANumber, NumberReader

WORKBOOKS = (".xlsx", ".xlsm")
PARQUET = (".parquet", ".pq")
MAX_TEXT_CELLS = 100_000_000
MAX_WORKBOOK = 2**30
_SHEET_ROWS = 2**20
_BLOCK_ROWS = 2_000
_MAX_SHARED_FOOTER = 2**24


@dataclass(frozen=True)
class Sheet:
    """Which sheet to read: the one called `title`, else one called `hint`, else the first table.

    With `must_be_alone`, a second table makes that last choice ambiguous.
    """

    title: str | None = None
    hint: str = ""
    must_be_alone: bool = False


@dataclass(frozen=True)
class TypedTable(Table):
    """A table whose columns have types. `take` reads those at some sorted positions.

    `excerpt`, where the format allows, returns a picklable function that does so in any process.
    """

    dtypes: list[Any]
    n_rows: int
    take: Callable[[Sequence[int]], pd.DataFrame]
    excerpt: Callable[[Sequence[int]], Callable[[], pd.DataFrame]] | None = None


def open_workbook(packed: IO[bytes], name: str, sheet: Sheet) -> Table:
    """Read the header of one sheet, and leave the rest to the table's blocks."""
    import openpyxl

    members = zipfile.ZipFile(packed).infolist()
    size = sum(member.file_size for member in members)
    files.require_expansion(name, sum(member.compress_size for member in members), size)
    if size > MAX_WORKBOOK:
        raise InputError(f"{name}: the workbook is past the limit of 1 GiB unpacked. Save as .csv.")
    with warnings.catch_warnings(action="ignore"):  # About styles, which are not read.
        book = openpyxl.load_workbook(packed, read_only=True, data_only=True)
    chosen = book[_choose(book, name, sheet)]
    head = _head(chosen)
    widest = max(map(len, head), default=0)
    head = [row + [""] * (widest - len(row)) for row in head]
    header = delimited.find_header(head, name)

    def blocks(_: bool) -> Iterator[Block]:
        rows = islice(_rows(chosen), header.first_row, None)
        for first in rows:
            block = chain([first], islice(rows, _BLOCK_ROWS))
            if found := delimited.as_block(filter(any, block), len(header.names), name, pad=True):
                yield found

    return Table(name, header.names, head[: header.first_row - 1], blocks)


def _choose(book: Any, name: str, sheet: Sheet) -> str:
    for title in book.sheetnames:
        if label_key(title) == label_key(sheet.title or sheet.hint):
            return title
    if sheet.title is not None:
        raise InputError(
            f"{name}: no sheet is named {sheet.title!r}. Choose from {book.sheetnames}."
        )
    visible = [one for one in book.worksheets if one.sheet_state == "visible"]
    if len(visible) == 1:
        return visible[0].title
    cells = {one.title: sum(map(delimited.filled, _head(one))) for one in visible}
    notes = min(max(cells.values()) / 10, 200)
    tables = [title for title, count in cells.items() if count >= notes]
    if sheet.must_be_alone and len(tables) > 1:
        raise InputError(
            f"{name}: the sheets {tables} all hold tables. Name one in the assay's `sheet`, or "
            "save it as a file of its own."
        )
    return tables[0]


def _rows(sheet: Any) -> Iterator[list[str]]:
    sheet.reset_dimensions()  # Some programs record a wrong size.
    for row in islice(sheet.iter_rows(values_only=True), _SHEET_ROWS):
        yield ["" if cell is None else _cell_text(cell) for cell in row]


def _head(sheet: Any) -> list[list[str]]:
    return list(islice(_rows(sheet), HEAD_ROWS))


def _cell_text(cell: object) -> str:
    # A fourth decimal keeps a typed 1.234 from being taken for grouped thousands.
    if isinstance(cell, float) and re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}", str(cell)):
        return f"{cell}0"
    return str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)


def find_column(columns: Iterable[str], candidates: Iterable[str]) -> str | None:
    """Return the column that goes by the earliest of the `candidates`."""
    by_key = {label_key(column): column for column in reversed(list(columns))}
    return next((by_key[key] for key in map(label_key, candidates) if key in by_key), None)


def _with_names(frame: pd.DataFrame, name: str) -> pd.DataFrame:
    """Return a frame with text for headers, and its row names, if it has any, as a column."""
    if isinstance(frame.columns, pd.MultiIndex):
        raise InputError(f"{name}: the columns have several levels. Keep one.")
    frame = frame.copy(deep=False)
    frame.columns = pd.Index([str(column).strip() for column in frame.columns], dtype=object)
    if isinstance(frame.index, pd.RangeIndex) and frame.index.name is None:
        return frame
    index = frame.index
    frame.index = pd.RangeIndex(len(frame))
    for level, title in enumerate(index.names):
        frame.insert(level, str(title or ""), index.get_level_values(level), allow_duplicates=True)
    return frame


def as_text(column: pd.Series) -> pa.Array:
    """Return a typed column as text, with whole numbers free of a decimal point."""
    text = pa.array(column.astype(str).where(column.notna(), ""), pa.string())
    return pc.replace_substring_regex(text, r"\.0$", "") if column.dtype.kind == "f" else text


def _typed_table(
    name: str,
    columns: list[str],
    dtypes: list[Any],
    n_rows: int,
    take: Callable[[Sequence[int]], pd.DataFrame],
) -> TypedTable:
    def blocks(_: bool) -> Iterator[Block]:
        if n_rows and columns:
            yield Block.from_columns([as_text(c) for _, c in take(range(len(columns))).items()])

    return TypedTable(name, columns, [], blocks, dtypes, n_rows, take)


def frame_table(frame: pd.DataFrame, name: str) -> TypedTable:
    """Present a data frame as a table, with its row names, if it has any, as the first column."""
    frame = _with_names(frame, name)
    columns, dtypes = list(frame.columns), list(frame.dtypes)
    return _typed_table(name, columns, dtypes, len(frame), lambda at: frame.iloc[:, list(at)])


def _parquet_table(stream: IO[bytes], name: str) -> TypedTable:
    """Read a Parquet file's row names, and leave its columns until they are taken."""
    file = pyarrow.parquet.ParquetFile(stream)
    about, size = file.metadata, stream.seek(0, 2)
    n_rows, width = about.num_rows, about.num_columns
    files.require_size(name, n_rows, width)
    files.require_expansion(name, size, n_rows * width)
    index = file.read([], use_pandas_metadata=True)
    names = _with_names(index.to_pandas(), name)
    n_names, schema, indexed = names.shape[1], file.schema_arrow, set(index.column_names)
    kinds = [(n, k) for n, k in zip(schema.names, schema.types, strict=True) if n not in indexed]

    def take(positions: Sequence[int]) -> pd.DataFrame:
        own = [kinds[at - n_names][0] for at in positions if at >= n_names]
        found = file.read(own, use_threads=False)
        if found.num_columns != len(own) or len(set(own)) < len(own):
            twice = pd.Index(found.column_names).value_counts().idxmax()
            raise InputError(f"{name}: two columns are named {twice!r}. Rename one.")
        frame = found.replace_schema_metadata().to_pandas(use_threads=False)
        labels = [at for at in positions if at < n_names]
        return pd.concat([names.iloc[:, labels], frame], axis=1) if labels else frame

    def excerpt(positions: Sequence[int]) -> Callable[[], pd.DataFrame]:
        own, footer = [kinds[at - n_names][0] for at in positions], about.serialized_size + 8
        spans = [(size - footer, footer)]
        for group, header in product(map(about.row_group, range(about.num_row_groups)), own):
            chunk = group.column(places[header])
            start = min(filter(None, (chunk.dictionary_page_offset, chunk.data_page_offset)))
            spans.append((start, chunk.total_compressed_size))
        pieces = {stream.seek(start): stream.read(length) for start, length in spans}
        return partial(_read_excerpt, pieces, size, own)

    dtypes = {kind: pa.array([], kind).to_pandas().dtype for kind in {kind for _, kind in kinds}}
    columns = [*names.columns, *(header.strip() for header, _ in kinds)]
    table = _typed_table(
        name, columns, [*names.dtypes, *(dtypes[kind] for _, kind in kinds)], n_rows, take
    )
    places = {header: at for at, header in enumerate(schema.names)}
    # Every task would have to parse the footer, which grows with the columns.
    plain = len(places) == width and about.serialized_size <= _MAX_SHARED_FOOTER
    worded = all(kind.kind == "O" for kind in names.dtypes)
    return replace(table, excerpt=excerpt) if plain and worded else table


def _read_excerpt(pieces: Mapping[int, bytes], size: int, columns: list[str]) -> pd.DataFrame:
    """Read some columns of a Parquet file, given its footer and their bytes by offset."""
    content = mmap.mmap(-1, size)  # Pages that are never written take no memory.
    for start, piece in pieces.items():
        content[start : start + len(piece)] = piece
    found = pyarrow.parquet.ParquetFile(pa.BufferReader(content)).read(columns, use_threads=False)
    return found.replace_schema_metadata().to_pandas(use_threads=False)


@contextmanager
def open_table(source: Source, *, sheet: Sheet | None = None) -> Iterator[Table]:
    """Open a table of any format."""
    name = files.describe(source)
    if isinstance(source, pd.DataFrame):
        yield frame_table(source, name)
    elif (extension := files.extension(source)) in r_objects.EXTENSIONS:
        yield frame_table(r_objects.read_values(source).frame, name)
    elif extension in (".xls", ".ods"):
        raise InputError(f"{name}: this format is not read. Save the table as .xlsx, .csv or .tsv.")
    elif extension in PARQUET:
        with files.open_bytes(source) as stream:
            yield _parquet_table(stream, name)
    elif extension in WORKBOOKS:
        with files.open_bytes(source) as packed:
            yield open_workbook(packed, name, sheet or Sheet())
    else:
        with files.open_text(source) as stream:
            yield delimited.open_delimited(stream, name)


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


def collect(table: Table, names: Mapping[int, str], *, may_be_empty: bool = False) -> pd.DataFrame:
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
        if may_be_empty:
            return pd.DataFrame(columns=list(names.values()))
        raise InputError(f"{table.name}: the table has no rows below its header. Export it again.")
    return pa.concat_tables(pieces).to_pandas().set_axis(list(names.values()), axis=1)


def to_numbers(column: pd.Series, name: str, *, point: str | None = None) -> np.ndarray:
    """Return a column of text as numbers, NaN where missing. `point` is the mark to assume."""
    try:
        return NumberReader(point).read(pa.array(column.fillna(""), pa.string()))
    except NotANumber as error:
        raise InputError(f"{name}: in column {column.name!r}, {error}") from None
