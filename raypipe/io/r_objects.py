"""Tables in R's .rds and .rda files: matrices, data frames and Bioconductor's containers.

`rdata` parses the file. Only the parts that hold a table are then converted, so functions, models
and promises elsewhere in the file do no harm.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd

from raypipe.errors import InputError
from raypipe.io import files
from raypipe.notes import listing

if TYPE_CHECKING:
    from rdata.parser import RObject

EXTENSIONS = (".rds", ".rda", ".rdata")
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"BZ": "bz2", b"\xfd7": "xz"}
_NUMBERS = ("LGL", "INT", "REAL")


class RTable(NamedTuple):
    """A table, and the name of its `layer` if it is an assay of a Bioconductor container."""

    frame: pd.DataFrame
    layer: str | None = None


def read_values(
    uri: str, *, wanted: str | None = None, hint: str = "", layer: str | None = None
) -> RTable:
    """Return the object called `wanted`, else `hint`, else the only table of numbers."""
    name, objects = files.redact(uri), _load(uri)
    with files.reading(uri):
        ranks = {key: rank for key, found in objects.items() if (rank := _rank(found))}
        chosen = objects[_choose(name, ranks, wanted, hint, "Name one in the assay's `object`")]
        if not (layers := _layers(chosen)):
            return RTable(_frame(chosen))
        layer = layer or ("exprs" if "exprs" in layers else next(iter(layers)))
        if layer not in layers:
            raise InputError(
                f"{name}: there is no layer {layer!r}. Set `layer` to one of {list(layers)}."
            )
        if _rank(layers[layer]) is None:
            raise InputError(
                f"{name}: the values of {layer!r} are not a matrix in the file. In R, save "
                "`as.matrix(assay(x))`."
            )
        frame = _frame(layers[layer])
        # A container's own names overrule those of its matrices, which may have none.
        for path in (["rowRanges", "partitioning"], ["rowRanges", "ranges"], []):
            if (rows := _texts(_slot(chosen, *path, "NAMES"))) is not None:
                frame.index = pd.Index(rows)
        if (columns := _texts(_slot(chosen, "colData", "rownames"))) is not None:
            frame.columns = pd.Index(columns)
        return RTable(frame, layer)


def read_samples(uri: str, *, hint: str) -> pd.DataFrame:
    """Return the table of samples: a container's own, or else the file's data frame."""
    name, objects = files.redact(uri), _load(uri)
    with files.reading(uri):
        own = {
            key: _slot(found, "colData") or _slot(found, "phenoData", "data")
            for key, found in objects.items()
        }
        # A container comes first, then a data frame, then a table of numbers.
        order = {k: 0 if own[k] else 3 - rank for k, v in objects.items() if (rank := _rank(v))}
        key = _choose(name, order, None, hint, f"Call one `{hint}`")
        frame = _frame(own[key] or objects[key])
    frame.attrs["name"] = name
    return frame


def _load(uri: str) -> dict[str, "RObject"]:
    """Return the objects of a workspace or a named list, or the file's one object."""
    from rdata.parser import parse_data

    with files.open_bytes(uri) as stream:
        compression = _COMPRESSIONS.get(stream.read(2))
        stream.seek(0)
        content = files.unpacked(stream, compression, files.redact(uri)).read()
        try:
            root = parse_data(content, extension=".rda" if content[:2] == b"RD" else ".rds").object
        except NotImplementedError as error:
            raise InputError(
                f"{files.redact(uri)}: this is not an R file, or it holds a kind of object that "
                f"cannot be read ({error}). In R, save the table alone with `saveRDS`."
            ) from None
    objects = {"": root} if _rank(root) is not None else _members(root)
    if all(_rank(found) is None for found in objects.values()):  # A workspace with a list
        lists = [found for found in objects.values() if found.info.type.name == "VEC"]
        return {key: member for found in lists for key, member in _items(found)}
    return objects


def _choose(name: str, ranks: Mapping[str, int], wanted: str | None, hint: str, remedy: str) -> str:
    if not ranks:
        raise InputError(
            f"{name}: it holds no matrix of numbers, data frame, ExpressionSet or "
            "SummarizedExperiment. In R, save one of those with `saveRDS`."
        )
    if (wanted or hint) in ranks:
        return wanted or hint
    if wanted is not None:
        raise InputError(
            f"{name}: no table is named {wanted!r}. Set `object` to one of {list(ranks)}."
        )
    best = [key for key, rank in ranks.items() if rank == min(ranks.values())]
    if len(best) > 1:
        raise InputError(
            f"{name}: it holds several tables ({listing(best)}). {remedy}, or save it alone with "
            "`saveRDS`."
        )
    return best[0]


def _rank(found: "RObject") -> int | None:
    """Return 1 for a container or a table of numbers, 2 for another data frame, else None."""
    kind, shape = found.info.type.name, _slot(found, "dim")
    if _layers(found) or _classes(found) == ["dgCMatrix"]:
        return 1
    if kind in _NUMBERS and shape is not None and len(shape.value) == 2:
        return 1
    if "data.frame" not in _classes(found) and _slot(found, "nrows") is None:
        return None
    columns = [column for _, column in _items(_slot(found, "listData") or found)]
    words = sum(c.info.type.name not in _NUMBERS or bool(_classes(c)) for c in columns)
    return 1 if len(columns) > 10 * max(words, 1) else 2


def _layers(container: "RObject") -> dict[str, "RObject"]:
    if (data := _slot(container, "assayData")) is not None:
        return dict(sorted(_members(data).items()))
    # Before Bioconductor 3.10 the assays were a reference class, whose fields are an environment.
    data = _slot(container, "assays", "data")
    if (fields := _slot(container, "assays", ".xData")) is not None:
        members = _members(fields)
        data = members.get(".->data", members.get("data"))
    return _members(_slot(data, "listData"))


def _frame(found: "RObject") -> pd.DataFrame:
    if (shape := _slot(found, "dim") or _slot(found, "Dim")) is None:
        columns = _items(_slot(found, "listData") or found)
        series = [pd.Series(v, name=key) for key, c in columns if (v := _vector(c)) is not None]
        rows = _texts(_slot(found, "row.names") or _slot(found, "rownames"))
        if not series:
            return pd.DataFrame(index=rows)
        frame = pd.concat(series, axis=1)
        return frame if rows is None else frame.set_axis(pd.Index(rows))
    size = tuple(map(int, shape.value))
    files.require_size("the R matrix", *size)
    if _classes(found) == ["dgCMatrix"]:
        from scipy.sparse import csc_array

        slots = _members(found.attributes)
        sparse = csc_array(tuple(slots[key].value for key in "xip"), shape=size)
        sparse.check_format()
        values = sparse.toarray()
    else:
        values = _numbers(found).reshape(size, order="F")
    names = [
        _texts(axis) for _, axis in _items(_slot(found, "dimnames") or _slot(found, "Dimnames"))
    ]
    return pd.DataFrame(values, *names)


def _vector(column: "RObject") -> np.ndarray | None:
    """Return a column of a data frame, or None for one that is itself a list or a table."""
    if column.info.type.name == "STR":
        return np.array(_texts(column), object)
    if column.info.type.name not in _NUMBERS:
        return None
    numbers = _numbers(column)
    if (shape := _slot(column, "dim")) is not None and shape.value[0] != len(numbers):
        return None
    if (levels := _texts(_slot(column, "levels"))) is not None:
        return np.array(["", *levels], object)[np.nan_to_num(numbers).astype(int)]
    if "Date" in _classes(column):
        return np.asarray(pd.to_datetime(numbers, unit="D"))
    if column.info.type.name == "LGL":
        return np.where(np.isnan(numbers), "", np.where(numbers == 1, "TRUE", "FALSE"))
    return numbers


def _numbers(vector: "RObject") -> np.ndarray:
    values = np.ma.filled(vector.value.astype(float), np.nan)
    return np.where(np.isnan(values), np.nan, values)  # R's NA is a signalling NaN.


def _texts(vector: "RObject | None") -> list[str] | None:
    from rdata.conversion import convert_char

    if vector is None or vector.info.type.name != "STR":
        return None
    return [str(convert_char(text, default_encoding="utf-8") or "") for text in vector.value]


def _classes(found: "RObject") -> list[str]:
    return _texts(_slot(found, "class")) or []


def _slot(found: "RObject | None", *path: str) -> "RObject | None":
    """Follow attributes, as which R also stores the slots of an S4 object."""
    for name in path:
        found = _members(found.attributes).get(name) if found is not None else None
    return found


def _members(found: "RObject | None") -> dict[str, "RObject"]:
    return dict(_items(found))


def _items(found: "RObject | None") -> list[tuple[str, "RObject"]]:
    """Return the names and members of a list, a pair list or an environment."""
    if found is None:
        return []
    if found.info.type.name == "ENV":
        buckets = [bucket for _, bucket in _items(found.value.hash_table)]
        return [item for pairs in (found.value.frame, *buckets) for item in _items(pairs)]
    if found.info.type.name == "VEC":
        names = _texts(_slot(found, "names")) or map(str, range(1, len(found.value) + 1))
        return list(zip(names, map(_resolved, found.value), strict=True))
    items = []
    while found.info.type.name == "LIST":
        name = _resolved(found.tag).value.value.decode(errors="replace") if found.tag else ""
        items.append((name, _resolved(found.value[0])))
        found = found.value[1]
    return items


def _resolved(found: "RObject") -> "RObject":
    """Return what a reference points to, or the value of a promise."""
    found = found.referenced_object or found
    return _resolved(found.value[0]) if found.info.type.name == "PROM" else found
