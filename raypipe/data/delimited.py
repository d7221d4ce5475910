"""Delimited text, split into cells by Arrow a block at a time."""

import csv
import io
from collections.abc import Iterator
from itertools import islice
from typing import IO

import pyarrow as pa
import pyarrow.csv

from raypipe.data import files
from raypipe.data.layout import (
    HEAD_ROWS,
    Table,
    as_columns,
    find_header,
    find_separator,
    open_quote,
    split_rows,
)
from raypipe.errors import InputError

_BLOCK = 2**22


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


def open_delimited(stream: IO[str], name: str) -> Table:
    """Read the header, and leave the rest of the stream to the table's blocks."""
    head = _whole_rows(stream, 2**18, name)
    for _ in range(4):
        if head.count("\n") < 5:
            head += _whole_rows(stream, 1, name)
    lines = list(islice(io.StringIO(head), HEAD_ROWS))
    files.require_size(name, 0, max((line.count(s) for line in lines for s in "\t;, "), default=0))
    separator = find_separator(lines)
    header = find_header(list(split_rows(lines, separator)), name)
    rest = io.StringIO(head)
    preamble = list(islice(split_rows(rest, separator), header.first_row))[:-1]
    width = len(header.names)
    names = list(map(str, range(width)))
    parse = pyarrow.csv.ParseOptions(delimiter=separator, newlines_in_values=True)
    convert = pyarrow.csv.ConvertOptions(
        column_types=dict.fromkeys(names, pa.string()), check_utf8=False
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
            pass  # Rows of uneven length are mended, or named, one by one.
        try:
            rows = split_rows(io.StringIO(text), separator)
            return as_columns(rows, width, name, pad)
        except csv.Error:
            raise open_quote(name) from None

    def blocks(pad: bool) -> Iterator[list[pa.Array]]:
        size = min(max(_BLOCK, 2_000 * width), 16 * _BLOCK)
        text = rest.read() + _whole_rows(stream, size, name)
        while text:
            if text.strip() and (columns := columns_of(text, pad)):
                yield columns
            text = _whole_rows(stream, size, name)

    return Table(name, header.names, preamble, blocks)
