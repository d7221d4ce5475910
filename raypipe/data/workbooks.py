"""Excel workbooks."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import IO, Any

from raypipe.data import files
from raypipe.data.layout import HEAD_ROWS, Block, Table, as_block, filled, find_header, label_key
from raypipe.errors import InputError

MAX_WORKBOOK = 2**30
_SHEET_ROWS = 2**20
_BLOCK_ROWS = 2_000


@dataclass(frozen=True)
class Sheet:
    """Which sheet to read: the one called `title`, else one called `hint`, else the first table.

    With `must_be_alone`, a second table makes that last choice ambiguous.
    """

    title: str | None = None
    hint: str = ""
    must_be_alone: bool = False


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
    head = list(islice(_rows(chosen), HEAD_ROWS))
    widest = max(map(len, head), default=0)
    head = [row + [""] * (widest - len(row)) for row in head]
    header = find_header(head, name)

    def blocks(_: bool) -> Iterator[Block]:
        rows = islice(_rows(chosen), header.first_row, None)
        for first in rows:
            block = chain([first], islice(rows, _BLOCK_ROWS))
            if found := as_block(filter(any, block), len(header.names), name, pad=True):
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
    cells = {one.title: sum(map(filled, islice(_rows(one), HEAD_ROWS))) for one in visible}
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


def _cell_text(cell: object) -> str:
    # A fourth decimal keeps a typed 1.234 from being taken for grouped thousands.
    if isinstance(cell, float) and re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}", str(cell)):
        return f"{cell}0"
    return str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)
