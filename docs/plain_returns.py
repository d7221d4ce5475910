"""Show a docstring's Returns section as prose on the site.

The NumPy style expects a type on that section's first line. Ours stand in the signatures.
"""

import re
import textwrap
from typing import Any

import griffe

_RETURNS = re.compile(r"(?<=Returns\n-------\n).+?(?=\n\n|\Z)", re.S)


class PlainReturns(griffe.Extension):
    """Mark the section's text as the description of a value without a name or a type."""

    def on_function_instance(self, *, func: griffe.Function, **kwargs: Any) -> None:
        """Rewrite the docstring before it is parsed."""
        if docstring := func.docstring:
            docstring.value = _RETURNS.sub(
                lambda found: ":\n" + textwrap.indent(found[0], "    "), docstring.value
            )
