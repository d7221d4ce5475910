"""Notes and warnings: facts with a code and fields, which are put into words last.

The words are in ``messages/*.toml``, as templates for `str.format`. A list prints as its first few
items, or whole with the format ``all``, and a field may itself hold notes. Stored results keep
their codes, so a code that has been released stays in those files.
"""

import json
import math
import tomllib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from string import Formatter
from typing import TypeAlias, cast

Json: TypeAlias = "bool | int | float | str | Sequence[Json] | Mapping[str, Json] | None"

WITHHELD = "[withheld]"
SENTENCE = "sentence"
"""The code of what formats 1 and 2 stored: finished text, all of it private."""

PUBLIC_FIELDS = frozenset(
    {"assay", "assays", "endpoint", "endpoints", "label", "labels", "variable", "variables"}
    | {"gene", "genes", "pathway", "pathways", "setting", "term", "terms"}
)
"""Fields whose text cannot name a patient. A ``term`` is one of raypipe's own words.

The text of any other field, such as ``samples``, ``file`` or ``values``, is private.
"""

Keep = Callable[[str, str], bool]
"""Takes a private field's name and one text in it, and says whether that text may stay."""


@dataclass(frozen=True)
class Note:
    """One fact about samples, features, files or a fit. Make it with `note`."""

    code: str
    fields: Mapping[str, Json]

    def __hash__(self) -> int:
        return hash(json.dumps([self.code, self.fields], sort_keys=True))

    def __str__(self) -> str:
        return _Wording().vformat(templates()[self.code], (), self.fields)

    def withheld(self, keep: Keep = lambda field, text: False) -> "Note":
        """Return the note without its private text, but for what `keep` allows."""

        def hide(field: str, value: Json) -> Json:
            if isinstance(value, Mapping):
                return as_json(Note.from_json(value).withheld(keep))
            if isinstance(value, str):
                return value if field in PUBLIC_FIELDS or keep(field, value) else WITHHELD
            if isinstance(value, Sequence):
                items = [hide(field, item) for item in value]
                return [item for item in items if item != WITHHELD] + [WITHHELD] * (
                    WITHHELD in items
                )
            return value

        return Note(self.code, {field: hide(field, value) for field, value in self.fields.items()})

    @classmethod
    def from_json(cls, stored: Json) -> "Note":
        """Invert `as_json`."""
        if not isinstance(stored, Mapping):
            return note(SENTENCE, text=stored)
        return cls(str(stored["code"]), cast(Mapping[str, Json], stored["fields"]))


def note(code: str, /, **fields: object) -> Note:
    """Return a note. Its fields may be NumPy or pandas values."""
    return Note(code, {name: as_json(value) for name, value in fields.items()})


def as_json(value: object) -> Json:
    """Return `value` in plain Python, with None for a number that is not finite."""
    if isinstance(value, Note):
        return {"code": value.code, "fields": value.fields}
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: as_json(entry) for key, entry in value.items()}
    if isinstance(value, Iterable) and not isinstance(value, str):
        return [as_json(entry) for entry in value]
    return None if isinstance(value, float) and not math.isfinite(value) else cast(Json, value)


def listing(names: Iterable[object], most: int = 8) -> str:
    """Return the first names in a sentence's form."""
    texts = [str(name) for name in names]
    more = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + more


@cache
def templates() -> dict[str, str]:
    """Return the words of every code."""
    found: dict[str, str] = {}
    for file in (files("raypipe") / "messages").iterdir():
        found |= tomllib.loads(file.read_text("utf-8"))
    return found


class _Wording(Formatter):
    def format_field(self, value: Json, format_spec: str) -> str:
        if isinstance(value, Mapping):
            return str(Note.from_json(value))
        if isinstance(value, str) or value is None:
            return value or ""
        if not isinstance(value, Sequence):
            return format(value, format_spec)
        items = [self.format_field(item, "") for item in value]
        return ", ".join(items) if format_spec == "all" else listing(items)
