"""Delimited text: its separator, its header row, and its cells a block at a time."""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import islice
from typing import IO, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raypipe.errors import InputError
from raypipe.io import files
from raypipe.io.numbers import is_missing, is_number

COMMENT = ("#", "!", "```")
HEAD_ROWS = 300
_PROBE_COLUMNS = 2_000
_HEAD, _FIRST_BLOCK, _BLOCK = 2**18, 2**22, 2**19


@dataclass(frozen=True)
class Header:
    """The column names of a table, and the position of its first row of data."""

    names: list[str]
    first_row: int


@dataclass(frozen=True)
class Block:
    """Successive rows of a table, as one array of text that holds them end to end."""

    cells: pa.Array
    width: int

    @classmethod
    def from_columns(cls, columns: Sequence[pa.Array]) -> Self:
        """Interleave columns of equal length."""
        cells = pa.concat_arrays(columns)
        return cls(
            cells.take(np.arange(len(cells)).reshape(len(columns), -1).T.ravel()), len(columns)
        )

    def __len__(self) -> int:
        return len(self.cells) // self.width

    def column(self, position: int) -> pa.Array:
        """Return one column, trimmed."""
        cells = self.cells.take(np.arange(position, len(self.cells), self.width))
        return pc.utf8_trim_whitespace(pc.replace_substring(cells, "\0", ""))

    def without(self, n_rows: int) -> Self:
        """Return the block without its first rows."""
        return replace(self, cells=self.cells[n_rows * self.width :])


@dataclass(frozen=True)
class Table:
    """A table being read.

    Attributes
    ----------
    preamble
        The rows above the header.
    blocks
        Yields the rows below the header, a block at a time. Its argument says whether a row may
        stop short of the last columns.
    """

    name: str
    columns: list[str]
    preamble: list[list[str]]
    blocks: Callable[[bool], Iterator[Block]]


@dataclass(frozen=True)
class TextTable(Table):
    """A table whose rows any process can `split`, which is picklable.

    `unread` yields the text of the rows that `blocks` has not, a block at a time.
    """

    unread: Iterator[str]
    split: Callable[[str, bool], Block]


@lru_cache(maxsize=2**17)
def label_key(label: str) -> str:
    """Reduce a column name to what stays the same when people retype it."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", label).casefold())


def split_rows(lines: Iterable[str], separator: str) -> Iterator[list[str]]:
    """Split lines into cells, honouring quotes."""
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def filled(row: Sequence[str]) -> int:
    """Count the cells that are not blank."""
    return sum(map(bool, map(str.strip, row)))


def find_separator(lines: Sequence[str]) -> str:
    """Return the separator that cuts the most lines into the same number of cells."""
    content = [line for line in lines if line.strip() and not line.startswith(COMMENT)][:40]

    def regularity(separator: str) -> int:
        if not any(separator in line for line in content):
            return 0
        try:
            widths = Counter(map(len, split_rows(content, separator)))
        except csv.Error:
            return 0
        if separator == "\t":  # Tabs are rare in text, and editors trim those that end a line.
            return widths.total() - widths[1]
        return max((count for width, count in widths.items() if width > 1), default=0)

    scores = {separator: regularity(separator) for separator in "\t;,"}
    best = max(scores, key=scores.__getitem__)
    return best if 2 * scores[best] >= len(content) else " "


def is_text_row(row: Sequence[str]) -> bool:
    """Tell whether a row has words and no number."""
    cells = pa.array(row[:_PROBE_COLUMNS], pa.string())
    return not is_number(cells).any() and not is_missing(cells).all()


def find_header(rows: Sequence[list[str]], name: str) -> Header:
    """Find the column names below any comments, titles and names of column groups."""
    counts = [filled(row) for row in rows]
    body = [i for i, row in enumerate(rows) if counts[i] and not row[0].startswith(COMMENT)]
    if not body:
        raise InputError(f"{name}: the file holds no table. Export it again.")
    fullest = max(counts[i] for i in body)
    # The corner above the row names may be blank, or absent as R leaves it.
    width = Counter(len(rows[i]) for i in reversed(body)).most_common(1)[0][0]
    cornerless = {i: not rows[i][0].strip() or len(rows[i]) == width - 1 > 1 for i in body}
    at = next(i for i in body if counts[i] + cornerless[i] >= 0.7 * fullest)
    below = next((i for i in body if i > at), None)

    if below is not None and is_text_row(rows[below]):
        distinct, distinct_below = (len(set(rows[i]) - {""}) for i in (at, below))
        if distinct + cornerless[at] < distinct_below == counts[below] >= fullest:
            at = below
    names = rows[at]
    if at and counts[at - 1] >= fullest and rows[at - 1][0].startswith("#"):
        commented = [rows[at - 1][0].lstrip("# "), *rows[at - 1][1:]]
        if is_text_row(commented) and not is_text_row(names):
            names, at = commented, at - 1
    if len(names) == width - 1 and any(
        len(row) == width and row[-1].strip() for row in islice(rows, at + 1, None)
    ):
        names = ["", *names]
    return Header([cell.strip() for cell in names], at + 1)


def open_quote(name: str) -> InputError:
    """Return the error for a quote that swallows the rows after it."""
    return InputError(f"{name}: a quotation mark is opened and never closed. Close or remove it.")


def as_block(rows: Iterable[list[str]], width: int, name: str, pad: bool) -> Block:
    """Even out rows of any length, passing over blank lines and comments."""
    cells = []
    for row in rows:
        if row and row[-1].endswith("\n") and row[-1].count("\n") > 1:
            raise open_quote(name)
        if len(row) != width:
            if filled(row) == 0 or (filled(row) == 1 and row[0].startswith(COMMENT)):
                continue
            if filled(row[width:]) or (len(row) < width and not pad):
                raise InputError(
                    f"{name}: the row that starts with {row[0][:40]!r} has {len(row)} cells, but "
                    f"the header has {width}. Mend that row, and check that the file is whole."
                )
            row = row[:width] + [""] * (width - len(row))
        cells += row
    return Block(pa.array(cells, pa.string()), width)


def _whole_rows(stream: IO[str], size: int, name: str) -> str:
    """Read about `size` characters, up to the end of a row."""
    text = stream.read(size) + _line(stream, name)
    if '"' in text and text.count('"') % 2:  # A quoted cell may run over several lines.
        for _ in range(100):
            text += (line := _line(stream, name))
            if line.count('"') % 2 or len(text) > size + files.MAX_LINE:
                break
    return text


def _line(stream: IO[str], name: str) -> str:
    line = stream.readline(files.MAX_LINE)
    if len(line) >= files.MAX_LINE:
        raise InputError(
            f"{name}: a line is past the limit of {files.MAX_LINE // 2**20} MiB. Check that the "
            "file is a table; save a very wide one with samples in columns."
        )
    return line


def open_delimited(stream: IO[str], name: str) -> TextTable:
    """Read the header, and leave the rest of the stream to the table's blocks."""
    head = _whole_rows(stream, _HEAD, name)
    for _ in range(4):
        if head.count("\n") < 5:
            head += _whole_rows(stream, 1, name)
    lines = list(islice(io.StringIO(head), HEAD_ROWS))
    files.require_size(name, 0, max((line.count(s) for line in lines for s in "\t;, "), default=0))
    separator = find_separator(lines)
    header = find_header(list(split_rows(lines, separator)), name)
    rest = io.StringIO(head)
    preamble = list(islice(split_rows(rest, separator), header.first_row))[:-1]
    split = partial(_split, separator, len(header.names), name)

    def texts() -> Iterator[str]:
        text = rest.read() + _whole_rows(stream, _FIRST_BLOCK, name)
        while text:
            if not text.isspace():
                yield text
            text = _whole_rows(stream, _BLOCK, name)

    def blocks(pad: bool) -> Iterator[Block]:
        return filter(None, (split(text, pad) for text in unread))

    unread = texts()
    return TextTable(name, header.names, preamble, blocks, unread, split)


def _split(separator: str, width: int, name: str, text: str, pad: bool) -> Block:
    if (block := _split_regular(text, separator, width)) is not None:
        return block
    try:
        return as_block(split_rows(io.StringIO(text), separator), width, name, pad)
    except csv.Error:
        raise open_quote(name) from None


def _split_regular(text: str, separator: str, width: int) -> Block | None:
    """Split rows that all have `width` cells, and quotes only around whole cells; else None.

    Arrow's CSV reader builds an array for every column, which takes three times as long on a table
    with a column for each gene.
    """
    if separator == " " and "  " in text:
        return None
    data, mark = text.strip("\n").encode() + b"\n", separator.encode()
    codes = np.frombuffer(data, np.uint8)
    ends = np.flatnonzero((codes == mark[0]) | (codes == ord("\n")))
    if not np.array_equal(
        np.flatnonzero(codes[ends] == ord("\n")), np.arange(width - 1, len(ends), width)
    ):
        return None
    offsets = np.zeros(len(ends) + 1, np.int32)
    offsets[1:] = ends - np.arange(len(ends))
    content = data.translate(None, mark + b"\n")
    cells = pa.StringArray.from_buffers(len(ends), pa.py_buffer(offsets), pa.py_buffer(content))
    if '"' in text:
        quoted = pc.and_(pc.starts_with(cells, '"'), pc.ends_with(cells, '"'))
        inside = pc.count_substring(cells.filter(quoted), '"').to_numpy()
        if (inside != 2).any() or inside.sum() != text.count('"'):
            return None
        cells = pc.ascii_trim(cells, '"')
    return Block(cells, width)
