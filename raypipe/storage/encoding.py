"""Tables, arrays and JSON values as the bytes of Parquet and TSV files. Nothing is pickled."""

import json
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pandas.api.types import is_float_dtype, is_numeric_dtype

Axes = Mapping[str, Sequence[object]]
"""What the rows of a matrix are, with their names, and then the same for its columns."""

_CHUNK_BYTES = 1 << 24  # One Parquet value cannot exceed 2 GiB.


def encode_frame(frame: pd.DataFrame) -> bytes:
    """Return the frame, without its index, as Parquet."""
    table = pa.Table.from_pandas(frame, preserve_index=False, nthreads=1)
    repeating = [field.name for field in table.schema if not pa.types.is_floating(field.type)]
    return _encode(table, compression="zstd", use_dictionary=repeating)


def decode_frame(content: bytes) -> pd.DataFrame:
    """Invert `encode_frame`."""
    return _decode(content).to_pandas(use_threads=False)


def encode_matrix(values: np.ndarray, names: Axes) -> bytes:
    """Return a matrix as a Parquet table, whose first column names its rows.

    The shorter side becomes the columns, as each costs Parquet a fixed time and space.
    """
    transposed = values.shape[1] > values.shape[0]
    axes = list(names.items())
    (title, rows), (_, columns) = axes[::-1] if transposed else axes
    by_column = np.ascontiguousarray(values) if transposed else _transpose(values)
    headers = [str(name) for name in columns]
    while title in headers:
        title += "_"
    table = pa.table([pa.array(rows), *by_column], [title, *headers])
    table = table.replace_schema_metadata({"transposed": json.dumps(transposed)})
    return _encode(table, compression="none", use_dictionary=False)


def decode_matrix(content: bytes) -> np.ndarray:
    """Invert `encode_matrix`."""
    table = _decode(content)
    by_column = np.array([column.to_numpy() for column in table.columns[1:]])
    return by_column if json.loads(table.schema.metadata[b"transposed"]) else _transpose(by_column)


def _transpose(values: np.ndarray) -> np.ndarray:
    """Copy in strips that stay in the cache, which is several times faster than one pass."""
    result = np.empty(values.shape[::-1], values.dtype)
    for start in range(0, len(values), 64):
        result[:, start : start + 64] = values[start : start + 64].T
    return result


def encode_values(values: Mapping[str, Any]) -> bytes:
    """Return named arrays and JSON values as one table: name, dtype, shape and a chunk of bytes."""
    rows = []
    for name, value in values.items():
        if isinstance(value, np.ndarray | np.generic):
            if value.dtype.hasobject:
                raise TypeError(f"{name} holds Python objects; store text as a list")
            dtype, shape = value.dtype.str, list(value.shape)
            data = np.ascontiguousarray(value).reshape(-1).view(np.uint8).data
        else:
            dtype, shape, data = "json", [], memoryview(json.dumps(value).encode())
        rows += [
            {"name": name, "dtype": dtype, "shape": shape, "data": data[i : i + _CHUNK_BYTES]}
            for i in range(0, max(len(data), 1), _CHUNK_BYTES)
        ]
    schema = pa.schema(
        {
            "name": pa.string(),
            "dtype": pa.string(),
            "shape": pa.list_(pa.int64()),
            "data": pa.large_binary(),
        }
    )
    table = pa.Table.from_pylist(rows, schema)
    return _encode(table, compression="none", use_dictionary=False, write_batch_size=1)


def decode_values(content: bytes) -> dict[str, Any]:
    """Invert `encode_values`."""
    table = _decode(content)
    chunks: dict[str, tuple[str, list[int], list[pa.Buffer]]] = {}
    for row, chunk in zip(table.drop_columns("data").to_pylist(), table["data"], strict=True):
        chunks.setdefault(row["name"], (row["dtype"], row["shape"], []))[2].append(
            chunk.as_buffer()
        )
    return {name: _value(*stored) for name, stored in chunks.items()}


def _value(dtype: str, shape: list[int], chunks: list[pa.Buffer]) -> Any:
    data = np.concatenate([np.frombuffer(chunk, np.uint8) for chunk in chunks])
    return json.loads(data.tobytes()) if dtype == "json" else data.view(dtype).reshape(shape)


def _encode(table: pa.Table, **options: Any) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, write_page_checksum=True, write_statistics=False, **options)
    return sink.getvalue().to_pybytes()


def _decode(content: bytes) -> pa.Table:
    return pq.ParquetFile(pa.BufferReader(content), page_checksum_verification=True).read(
        use_threads=False
    )


SUMMARY = "summary.json"
# Unicode's spaces are spelt out, as their class is slow to compile.
_SPACE = r"\s\v\x1c-\x1f\x85\xa0\x{1680}\x{2000}-\x{200a}\x{2028}\x{2029}\x{202f}\x{205f}\x{3000}"
_FORMULA_START = rf"^([{_SPACE}]*[=+\-@]|[\t\r])"


def render(
    tables: Mapping[str, pd.DataFrame], spread: Callable[..., Any] = map
) -> dict[str, bytes]:
    """Return the name and content of each table's files. `spread` works like `map`."""
    return dict(chain.from_iterable(spread(_files, sorted(tables.items()))))


def _files(named: tuple[str, pd.DataFrame]) -> list[tuple[str, bytes]]:
    name, table = named
    return [(f"{name}.parquet", encode_frame(table)), (f"{name}.tsv", to_tsv(table))]


def to_tsv(table: pd.DataFrame) -> bytes:
    """Return the table as TSV, with an apostrophe before text that a spreadsheet would run."""
    header = _guarded(pa.array(table.columns, pa.string())).to_pylist()
    rows = pc.binary_join_element_wise(*(_cells(column) for _, column in table.items()), "\t")
    lines = pa.LargeListArray.from_arrays([0, len(rows)], rows.cast(pa.large_string()))
    body = pc.binary_join(lines, pa.scalar("\n", pa.large_string()))[0].as_buffer()
    return b"".join(["\t".join(header).encode(), b"\n", body, b"\n" * bool(len(rows))])


def _cells(column: pd.Series) -> pa.Array:
    # Arrow prints numbers several times faster than pandas does, but its own writer would quote
    # all text, and print whole floats as integers.
    if is_float_dtype(column):
        text = pa.array(column, from_pandas=True).cast(pa.string())
        if pc.any(whole := pc.ascii_is_decimal(pc.ascii_ltrim(text, "-"))).as_py():
            text = pc.if_else(whole, pc.binary_join_element_wise(text, ".0", ""), text)
    else:
        # Each distinct value is spelt once: a long table repeats its assays, clusters and genes.
        codes, distinct = column.factorize()
        text = pa.array(distinct.astype("string"), pa.string())
        text = text if is_numeric_dtype(column) else _guarded(text)
        text = text.take(pa.array(codes, mask=codes < 0))
    return text.fill_null("") if text.null_count else text


def _guarded(text: pa.Array) -> pa.Array:
    if not pc.any(pc.match_substring_regex(text, r'^[^A-Za-z0-9]|["\t\n\r]')).as_py():
        return text
    text = pc.replace_substring_regex(text, _FORMULA_START, r"'\0")
    quoted = pc.binary_join_element_wise('"', pc.replace_substring(text, '"', '""'), '"', "")
    return pc.if_else(pc.match_substring_regex(text, r'["\t\n\r]'), quoted, text)
