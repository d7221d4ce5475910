"""Cells of text as numbers, in the ways that programs and spreadsheets write them."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

MISSING = (
    r"(?i)^(|na|n/a|n\.a\.|-?nan|<na>|null|none|\.|'?--?|\?|unknown|not reported|not available"
    r"|\[[a-z ]+\]|#n/[ad]|#n[vb]|#н/д|#[^\s!?]+[!?]|n\. def\.)$"
)
_SPACES = r"[\s\x{a0}\x{202f}]"


def _number(point: str, group: str) -> str:
    whole = rf"\d+|[1-9]\d{{0,2}}(?:[{group} '\x{{a0}}\x{{202f}}]\d{{3}})+"
    body = rf"(?:(?:{whole})(?:[{point}]\d*)?|[{point}]\d+)(?:e[-+]?\d+)?"
    return rf"(?i)^[-+−]?(?:{body}|inf|infinity)$"


_NUMBER = {".": _number(".", ","), ",": _number(",", ".")}
_PROBE = 20_000


class NotANumber(ValueError):
    """The cell at `position` cannot be read. The message says why and what to do."""

    def __init__(self, position: int, problem: str) -> None:
        super().__init__(problem)
        self.position = position


def matching(cells: pa.Array, pattern: str) -> np.ndarray:
    """Tell which cells contain a match of the regular expression."""
    return pc.match_substring_regex(cells, pattern).fill_null(False).to_numpy(zero_copy_only=False)


def _trim(cells: pa.Array) -> pa.Array:
    return pc.utf8_trim_whitespace(cells.fill_null(""))


def is_missing(cells: pa.Array) -> np.ndarray:
    """Tell which cells say that the value is unknown."""
    return matching(_trim(cells), MISSING)


def is_number(cells: pa.Array) -> np.ndarray:
    """Tell which cells hold a number, with either decimal mark."""
    cells = _trim(cells)
    return matching(cells, _NUMBER["."]) | matching(cells, _NUMBER[","])


class NumberReader:
    """Reads the blocks of one table or column, all with the same decimal mark.

    `assumed` is the mark where the cells, such as 1,147, allow either. The attribute `point` is
    the one that the cells have settled so far.
    """

    def __init__(self, assumed: str | None = None) -> None:
        self._assumed = assumed
        self.point: str | None = None
        self._is_first, self._has_gaps = True, False

    def read(self, cells: pa.Array) -> np.ndarray:
        """Return float64 values, NaN where missing, or raise `NotANumber`."""
        if self._is_first:
            # A cast that fails is slow, and so is the search for gaps in a table without any.
            self._has_gaps = bool(is_missing(cells[:_PROBE]).any())
            self.point, self._is_first = self._decimal_mark(_trim(cells[:_PROBE])), False
        values = None
        if self.point != ",":
            values = self._cast(cells)
        elif not pc.any(pc.match_substring(cells, ".")).as_py():
            values = self._cast(pc.replace_substring(cells, ",", "."))
        # Whole numbers are the same under either mark; the first fraction must settle it.
        if values is not None and (
            self.point or ((np.rint(values) == values) | np.isnan(values)).all()
        ):
            return values
        return self._read_untidy(_trim(cells))

    def _cast(self, cells: pa.Array) -> np.ndarray | None:
        """Convert cells that are plain numbers, empty or NA; return None if there is any other."""
        if self._has_gaps:
            cells = pc.if_else(pc.is_in(cells, pa.array(["", "NA"])), None, cells)
        try:
            return pc.cast(cells, pa.float64()).to_numpy(zero_copy_only=False)
        except pa.ArrowInvalid:
            if self._has_gaps:
                return None
        self._has_gaps = True
        return self._cast(cells)

    def _read_untidy(self, cells: pa.Array) -> np.ndarray:
        self.point = self.point or self._decimal_mark(cells)
        point = self.point or "."
        missing = matching(cells, MISSING)
        wrong = ~missing & ~matching(cells, _NUMBER[point])
        if wrong.any():
            position = int(wrong.argmax())
            text = cells[position].as_py()[:60]
            if is_number(cells[position : position + 1])[0]:
                problem = f"{text!r} has another decimal mark than other values. Use one mark."
            else:
                problem = f"{text!r} is not a number. Correct it, or leave the cell empty."
            raise NotANumber(position, problem)
        cells = pc.if_else(pa.array(missing), None, cells)
        group = "," if point == "." else r"\."
        cells = pc.replace_substring_regex(cells, rf"{group}|'|{_SPACES}|^\+", "")
        cells = pc.replace_substring(pc.replace_substring(cells, ",", "."), "−", "-")
        return pc.cast(cells, pa.float64()).to_numpy(zero_copy_only=False)

    def _decimal_mark(self, cells: pa.Array) -> str | None:
        if shown := shown_decimal_mark(cells) or self._assumed:
            return shown
        # Every mark is followed by three digits. Beside whole hundreds, it may group thousands.
        points, commas = (is_ambiguous(cells, mark) for mark in ".,")
        grouped = matching(cells, r"^-?\d{3}$").any() and not matching(cells, r"^-?\d{4,}$").any()
        if points.any() and (grouped or commas.any()):
            position = int(points.argmax())
            raise NotANumber(
                position,
                f"{cells[position].as_py()!r} may have a decimal point or a thousands separator. "
                "Save the file without thousands separators.",
            )
        if commas.any():
            return "." if grouped else ","
        return "." if points.any() else None


def is_ambiguous(cells: pa.Array, mark: str) -> np.ndarray:
    """Tell which cells have a `mark` that may be decimal or may group thousands."""
    return matching(cells, rf"^[-+−]?[1-9]\d{{0,2}}[{mark}]\d{{3}}$")


def shown_decimal_mark(cells: pa.Array) -> str | None:
    """Return the decimal mark of most cells that allow only one, if there are such cells."""
    with_point, with_comma = matching(cells, _NUMBER["."]), matching(cells, _NUMBER[","])
    only_point, only_comma = (with_point & ~with_comma).sum(), (with_comma & ~with_point).sum()
    if not (only_point or only_comma):
        return None
    return "." if only_point >= only_comma else ","
