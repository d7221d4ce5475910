"""Typed records, and the named tables, arrays and JSON values as which they are stored."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, is_dataclass, replace
from functools import cache
from types import NoneType, UnionType
from typing import Any, Self, TypeVar, Union, get_args, get_origin, get_type_hints

import pandas as pd

from raypipe.notes import Note, as_json
from raypipe.storage.encoding import Axes

Parts = dict[str, object]
"""Named data frames, arrays and JSON values."""

Stored = Mapping[str, Any]
"""Parts as they come from storage, before a record gives them their types."""

R = TypeVar("R")
_hints = cache(get_type_hints)


class Record:
    """A dataclass that can be stored. Each field is a part, or a record under the field's name.

    A field may also be optional, `Parts`, or a list or dictionary of records or of arrays. A
    missing part takes the field's default, so a record that gains a field still reads old storage.
    """

    def to_parts(self) -> Parts:
        """Return the record as named parts."""
        return _fields_to_parts(self)

    @classmethod
    def from_parts(cls, parts: Stored) -> Self:
        """Invert `to_parts`."""
        return _fields_from_parts(cls, parts)

    def axes(self) -> Mapping[str, Axes]:
        """Return the names of the rows and columns of those parts that are matrices."""
        return {}


@dataclass(frozen=True)
class Findings(Record):
    """What a stage adds to the results: tables, entries of summary.json, and warnings."""

    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    summary: Mapping[str, object] = field(default_factory=dict)
    warnings: list[Note] = field(default_factory=list)

    @classmethod
    def merge(cls, parts: Iterable["Findings"]) -> "Findings":
        """Stack the tables that share a name, and join the summaries at every depth."""
        tables: dict[str, list[pd.DataFrame]] = {}
        summary: dict[str, object] = {}
        warnings: list[Note] = []
        for part in parts:
            for name, table in part.tables.items():
                tables.setdefault(name, []).append(table)
            summary = _joined(summary, part.summary)
            warnings += part.warnings
        stacked = {
            name: pd.concat([t for t in same if len(t)] or same[:1], ignore_index=True)
            for name, same in tables.items()
        }
        return cls(stacked, summary, list(dict.fromkeys(warnings)))

    def with_column(self, column: str, name: object) -> "Findings":
        """Start every table with a column that holds `name`."""
        tables = {
            title: table.assign(**{column: name})[[column, *table.columns]]
            for title, table in self.tables.items()
        }
        return replace(self, tables=tables)

    def about(self, kind: str, name: str) -> "Findings":
        """Mark the tables as being about the label or endpoint `name`, and file the summary so."""
        return replace(self.with_column(kind, name), summary={f"{kind}s": {name: self.summary}})

    def to_parts(self) -> Parts:
        """Return the findings as named parts, with null for what is undefined."""
        plain = {"summary": as_json(self.summary), "warnings": as_json(self.warnings)}
        return nest("tables", self.tables) | plain

    @classmethod
    def from_parts(cls, parts: Stored) -> Self:
        """Return the findings of any artifact."""
        warnings = [Note.from_json(warning) for warning in parts.get("warnings", [])]
        return cls(unnest("tables", parts), parts.get("summary", {}), warnings)


def to_parts(record: object) -> Parts:
    """Return a `Record`, a named tuple or a dictionary as named parts."""
    if isinstance(record, dict):
        return record
    return record.to_parts() if isinstance(record, Record) else _fields_to_parts(record)


def from_parts(kind: type[R], parts: Stored) -> R:
    """Invert `to_parts`."""
    if not _is_record(kind):
        return dict(parts)  # type: ignore[return-value]
    return kind.from_parts(parts) if issubclass(kind, Record) else _fields_from_parts(kind, parts)


def nest(prefix: str, parts: Mapping[str, object]) -> Parts:
    """Return `parts` with their names under `prefix`."""
    return {f"{prefix}/{name}": part for name, part in parts.items()}


def unnest(prefix: str, parts: Stored) -> dict[str, Any]:
    """Return the parts that `nest` put under `prefix`."""
    start = f"{prefix}/"
    return {name.removeprefix(start): parts[name] for name in parts if name.startswith(start)}


def field_types(kind: type) -> dict[str, Any]:
    """Return the type of each field of a record, less the None of an optional one."""

    def required(hint: Any) -> Any:
        others = [option for option in get_args(hint) if option is not NoneType]
        return others[0] if get_origin(hint) in (Union, UnionType) and len(others) == 1 else hint

    return {name: required(hint) for name, hint in _hints(kind).items()}


def _is_record(hint: Any) -> bool:
    return isinstance(hint, type) and (is_dataclass(hint) or hasattr(hint, "_fields"))


def _item_type(hint: Any) -> Any:
    """Return the type in a list or dictionary whose items are stored one by one, or else None."""
    item = get_args(hint)[-1] if get_origin(hint) in (list, dict) else None
    return item if _is_record(item) or hasattr(item, "ndim") else None


def _fields_to_parts(record: object) -> Parts:
    parts: Parts = {}
    for name, hint in field_types(type(record)).items():
        parts |= _write(name, hint, getattr(record, name))
    return parts


def _write(name: str, hint: Any, value: Any) -> Parts:
    if value is None:
        return {name: None}
    if hint is Findings:  # Every artifact has them in the same place.
        return value.to_parts()
    if _is_record(hint) or hint == Parts:
        return nest(name, to_parts(value))
    if (item := _item_type(hint)) is None:
        return {name: value}
    entries = value if isinstance(value, dict) else dict(enumerate(value))
    parts: Parts = {name: as_json(list(entries))}
    for position, entry in enumerate(entries.values()):
        parts |= _write(f"{name}/{position}", item, entry)
    return parts


def _fields_from_parts(kind: type[R], parts: Stored) -> R:
    present = {name.partition("/")[0] for name in parts}
    hints = field_types(kind).items()
    return kind(
        **{
            name: _read(name, hint, parts)
            for name, hint in hints
            if name in present or hint in (Findings, Parts)
        }
    )


def _read(name: str, hint: Any, parts: Stored) -> Any:
    if name in parts and parts[name] is None:
        return None
    if hint is Findings:
        return Findings.from_parts(parts)
    if _is_record(hint) or hint == Parts:
        return from_parts(hint, unnest(name, parts))
    if (item := _item_type(hint)) is None:
        return parts[name]
    entries = [_read(f"{name}/{position}", item, parts) for position in range(len(parts[name]))]
    return dict(zip(parts[name], entries, strict=True)) if get_origin(hint) is dict else entries


def _joined(first: Stored, second: Stored) -> dict[str, object]:
    shared = {key for key in first.keys() & second.keys() if isinstance(first[key], dict)}
    return {**first, **second, **{key: _joined(first[key], second[key]) for key in shared}}
