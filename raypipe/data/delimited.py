"""Delimited text, split into cells a block at a time."""

import csv
import io
from collections.abc import Iterator
from itertools import islice
from typing import IO

import numpy as np
import pyarrow as pa

from raypipe.data import files
from raypipe.data.layout import (
    HEAD_ROWS,
    Block,
    Table,
    as_block,
    find_header,
    find_separator,
    open_quote,
    split_rows,
)
from raypipe.errors import InputError

_FIRST_BLOCK = 2**22
_BLOCK = 2**19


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

    def split(text: str, pad: bool) -> Block:
        if (block := _split_regular(text, separator, width)) is not None:
            return block
        try:
            return as_block(split_rows(io.StringIO(text), separator), width, name, pad)
        except csv.Error:
            raise open_quote(name) from None

    def blocks(pad: bool) -> Iterator[Block]:
        text = rest.read() + _whole_rows(stream, _FIRST_BLOCK, name)
        while text:
            if text.strip() and (block := split(text, pad)):
                yield block
            text = _whole_rows(stream, _BLOCK, name)

    return Table(name, header.names, preamble, blocks)


def _split_regular(text: str, separator: str, width: int) -> Block | None:
    """Split rows that all have `width` cells, and quotes only around whole cells; else None.

    With its separators and quotes deleted, the text is the data of an Arrow array as it stands.
    That is twice as fast as a CSV parser, which builds an array for every column.
    """
    if "\0" in text or (separator == " " and "  " in text):
        return None
    raw = bytearray(text.strip("\n") + "\n", "utf-8")
    data = np.frombuffer(raw, np.uint8)
    is_end = (data == ord(separator)) | (data == ord("\n"))
    ends = np.flatnonzero(is_end)
    quotes = np.flatnonzero(data == ord('"')) if '"' in text else ends[:0]
    if len(quotes) % 2 or not (is_end[quotes[::2] - 1].all() and is_end[quotes[1::2] + 1].all()):
        return None
    cell_of_quote = np.searchsorted(ends, quotes)
    doomed = f'{separator}\n"'
    if quoted_ends := (cell_of_quote[::2] != cell_of_quote[1::2]).any():
        ends = ends[np.searchsorted(quotes, ends) % 2 == 0]
        cell_of_quote, doomed = np.searchsorted(ends, quotes), '\0"'
    is_last = data[ends] == ord("\n")
    if len(ends) != width * is_last.sum() or not is_last[width - 1 :: width].all():
        return None
    if quoted_ends:
        data[ends] = 0

    offsets = np.zeros(len(ends) + 1, np.int32)
    np.subtract(ends, np.arange(len(ends)), out=offsets[1:], casting="same_kind")
    if len(quotes):
        runs = np.diff(cell_of_quote, prepend=0, append=len(ends))
        offsets[1:] -= np.repeat(np.arange(len(runs), dtype=np.int32), runs)
    content = pa.py_buffer(raw.translate(None, doomed.encode()))
    return Block(pa.StringArray.from_buffers(len(ends), pa.py_buffer(offsets), content), width)
