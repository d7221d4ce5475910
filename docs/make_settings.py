"""Write settings.md from the descriptions in raypipe's models of a study file."""

import ast
import inspect
import json
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel

from raypipe.config import Settings
from raypipe.config.study import Inputs, Study

OPENING = """\
<!-- Written by make_settings.py. Change the descriptions in raypipe/config, then run it. -->

# Settings

These are all the keys of a study file. `--set KEY=VALUE` overrides any of them, with dots for
nested ones, and in Python they are keywords. A key that is left out or empty takes its default.
"""


def descriptions(model: type[BaseModel]) -> dict[str, str]:
    """Return the string that follows each field, in the model and in those that it extends."""
    found = {}
    for kind in reversed(model.__mro__[: model.__mro__.index(BaseModel)]):
        (definition,) = ast.parse(inspect.getsource(kind)).body
        for field, text in pairwise(definition.body):
            if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr):
                found[field.target.id] = " ".join(text.value.value.split())
    return found


def within(annotation: Any) -> Iterator[Any]:
    """Yield a type and all the types that it is made of."""
    yield annotation
    if get_origin(annotation) is not Literal:
        for argument in get_args(annotation):
            yield from within(argument)


def section(title: str, model: type[BaseModel], names: list[str], prefix: str = "") -> str:
    """Return the table of some keys, and then a section for each that holds keys itself."""
    rows, nested, described = [], [], descriptions(model)
    for name in names:
        field = model.model_fields[name]
        types = list(within(field.annotation))
        if inner := [t for t in types if isinstance(t, type) and issubclass(t, BaseModel)]:
            path = f"{prefix}{name}" + ".NAME" * (get_origin(field.annotation) is dict)
            about = described.get(name) or inspect.getdoc(inner[0]).partition("\n\n")[0]
            heading = f"### {path}\n\n{about}"
            nested.append(section(heading, inner[0], list(inner[0].model_fields), f"{path}."))
            continue
        default = None if field.is_required() else field.get_default(call_default_factory=True)
        shown = "" if default in (None, [], {}) else f"`{json.dumps(default).strip(chr(34))}`"
        choices = [f"`{c}`" for t in types if get_origin(t) is Literal for c in get_args(t)]
        unnamed = any(choice not in described[name] + shown for choice in choices)
        meaning = described[name] + f" One of {', '.join(choices)}." * unnamed
        rows.append(f"| `{name}` | {shown} | {meaning.replace('|', '&#124;')} |\n")
    return f"\n{title}\n\n| Key | Default | Meaning |\n|---|---|---|\n" + "".join(rows + nested)


def page() -> str:
    """Return the whole page."""
    analysis = [name for name in Study.model_fields if name not in Inputs.model_fields]
    analysis.sort(key=lambda name: (name != "method", name not in Settings.model_fields))
    return (
        OPENING
        + section("## Input", Study, list(Inputs.model_fields))
        + section("## Analysis", Study, analysis)
    )


if __name__ == "__main__":
    Path(__file__).with_name("settings.md").write_text(page(), "utf-8")
