"""Result tables as the files that users open."""

import csv
import re
from collections.abc import Mapping
from typing import Any

import pandas as pd
from pandas.api.types import is_numeric_dtype

from raypipe.storage.location import to_json
from raypipe.storage.parquet import encode_frame

SUMMARY = "summary.json"
_FORMULA_START = re.compile(r"^(?=\s*[=+\-@]|[\t\r])")


def render(tables: Mapping[str, pd.DataFrame], summary: Mapping[str, Any]) -> dict[str, bytes]:
    """Return each file's name and content, the summary last."""
    files = {}
    for name, table in sorted(tables.items()):
        files[f"{name}.parquet"] = encode_frame(table)
        files[f"{name}.tsv"] = to_tsv(table)
    return {**files, SUMMARY: to_json(summary)}


def to_tsv(table: pd.DataFrame) -> bytes:
    """Return the table as TSV, with an apostrophe before text that a spreadsheet would run."""
    text = [name for name, dtype in table.dtypes.items() if not is_numeric_dtype(dtype)]
    safe = table.copy(deep=False)
    for name in text:
        safe[name] = table[name].astype("string").str.replace(_FORMULA_START, "'", regex=True)
    safe.columns = [_FORMULA_START.sub("'", name) for name in table.columns]
    # Spreadsheets end a row at a bare carriage return, which the writer quotes only if told to.
    returns = any(safe.iloc[:, table.columns.get_loc(n)].str.contains("\r").any() for n in text)
    quoting = csv.QUOTE_NONNUMERIC if returns else csv.QUOTE_MINIMAL
    return safe.to_csv(sep="\t", index=False, lineterminator="\n", quoting=quoting).encode()
