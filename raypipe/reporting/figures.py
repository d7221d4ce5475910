"""Figures of a journal's full width, and the layouts that they share: rows, columns and flows.

matplotlib's layout engines, legends and ticks take most of its time, so a sheet places panels and
keys itself, as `marks`, and grows downwards to hold them.
"""

import io
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple, Self, cast

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.collections import LineCollection
from matplotlib.colors import to_rgba, to_rgba_array
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font
from matplotlib.ft2font import LoadFlags
from matplotlib.style import context
from matplotlib.text import Text
from matplotlib.ticker import MaxNLocator, NullLocator
from matplotlib.transforms import Affine2D, ScaledTranslation

from raypipe.reporting.marks import POINTS, Label, Picture, Shapes
from raypipe.reporting.source import MAX_LEVELS, Source, colour

WIDTH, LINE, SIZE, _NARROWEST = 7.2, 0.14, 7, 3.3
MILLIMETRES = 25.4
INK, GREY, PALE = "#222222", "#666666", "#dddddd"
_FONT = "DejaVu Sans"  # It ships with matplotlib, and is wider than any that may stand in for it.
_TICK, _PAD = 2.5, 3.5
_STYLE: dict[Any, Any] = {
    "font.size": SIZE,
    "font.sans-serif": [_FONT, "Arial"],
    "text.parse_math": False,
    "text.color": INK,
    "svg.fonttype": "none",
    "pdf.fonttype": 42,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "axes.titley": 1.0,
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-20, 20),
    "image.composite_image": False,
    "lines.linewidth": 1.2,
    "lines.markersize": 3.5,
    **{
        f"{axis}tick.major.{key}": v
        for axis in "xy"
        for key, v in (("size", _TICK), ("width", 0.6))
    },
}
_EMPTY = (
    '<svg xmlns="http://www.w3.org/2000/svg" xmlns:xlink="http://www.w3.org/1999/xlink" '
    'width="{wide}pt" height="{tall}pt" viewBox="0 0 {wide} {tall}">\n'
    '<rect width="100%" height="100%" fill="#ffffff"/>\n'
)
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ufffe\uffff]")


@contextmanager
def house_style(**more: Any) -> Iterator[None]:
    """Draw alike whatever the user's own matplotlib settings are."""
    with context(["default", _STYLE | more]), warnings.catch_warnings():
        # Text stays text in an SVG, whose reader has fonts for any script.
        warnings.filterwarnings(
            "ignore", "Glyph .* missing from font|Matplotlib currently does not"
        )
        yield


@cache
def _advance(character: str) -> float:
    font = get_font(findfont(FontProperties(family=[_FONT])))
    if not font.get_char_index(ord(character)):
        return 1.0
    font.set_size(72, 72)
    return font.load_char(ord(character), LoadFlags.NO_HINTING).linearHoriAdvance / 65536 / 72


def width_of(text: str, size: float = SIZE) -> float:
    """Return the width of a line in inches, with a little to spare."""
    return sum(map(_advance, text)) * size / 72 * 1.02


def shortened(text: str, room: float, size: float = SIZE) -> str:
    """Return the text, without its middle if it is wider than `room`."""
    short, kept = text, min(len(text), 200)
    while width_of(short, size) > room and kept > 2:
        kept -= 1
        short = f"{text[: kept - kept // 3]}…{text[len(text) - kept // 3 :]}"
    return short


class Sheet(Figure):
    """A matplotlib figure that shows itself in a notebook and saves its text as text.

    Attributes
    ----------
    marks
        What is on it beside its panels, until `complete` makes artists of them.
    """

    def __init__(self, width: float = WIDTH) -> None:
        super().__init__(figsize=(width, 0.1), dpi=72)
        self.width, self.bottom = width, 0.0
        self.marks: list[Picture | Shapes | Label] = []
        self._completed = False
        self._boxes: dict[Axes, tuple[float, float, float, float]] = {}
        corner = ScaledTranslation(0, 1, cast(Affine2D, self.transFigure))
        self._stretch = Affine2D().scale(1, -1)
        self.inches = self._stretch + self.dpi_scale_trans + corner

    def reach(self, bottom: float) -> None:
        """Grow to hold what ends `bottom` inches from the top."""
        self.bottom = max(self.bottom, bottom)

    def _place(self) -> None:
        wide, tall = self.width, self.bottom + 0.06
        self.set_size_inches(wide, tall, forward=False)
        for axes, (left, top, width, height) in self._boxes.items():
            axes.set_position((left / wide, 1 - (top + height) / tall, width / wide, height / tall))

    def _layers(self) -> list[Picture | Shapes | Label]:
        return sorted(self.marks, key=lambda mark: (Picture, Shapes, Label).index(type(mark)))

    def complete(self) -> Self:
        """Become an ordinary figure, of which every mark is an artist that can be edited."""
        if not self._completed:
            with house_style():
                for mark in self._layers():
                    mark.add_to(self)
            self._place()
            self.marks, self._completed = [], True
        return self

    def panel(
        self, left: float, top: float, width: float, height: float, x: str = "", y: str = ""
    ) -> Axes:
        """Return axes, with a scale along each side that is given a label."""
        self.reach(top + height + (0.36 if x else 0))
        axes = self.add_axes((0, 0, 1, 1))
        self._boxes[axes] = (left, top, width, height)
        sides = (
            (axes.xaxis, "bottom", x, width, (0.5, -0.22 / height)),
            (axes.yaxis, "left", y, height, (-0.38 / width, 0.5)),
        )
        for axis, side, label, length, position in sides:
            axis.set_visible(bool(label))
            axes.spines[side].set_visible(bool(label))
            if label:
                axis.set_label_text(_printable(shortened(label, length + 0.5)))
                axis.set_label_coords(*position)
                axis.set_major_locator(MaxNLocator(5 if length > 1.4 else 4, steps=[1, 2, 5, 10]))
        return axes

    def panels(self, labels: list[tuple[str, str, str]], height: float) -> list[Axes]:
        """Return lettered panels side by side, each given as its title and its axes' labels."""
        columns = 2 if len(labels) in (1, 2, 4) else 3
        top, step, found = self.bottom + 0.1, WIDTH / columns, []
        for i, (title, x, y) in enumerate(labels):
            left, upper = i % columns * step, top + i // columns * (height + 0.7)
            self.heading(
                left, upper, f"({chr(ord('a') + i)}) {title}" if labels[1:] else title, step
            )
            found.append(self.panel(left + 0.55, upper + 0.15, step - 0.72, height, x, y))
        return found

    def write(
        self,
        x: float,
        y: float,
        text: str,
        align: str = "left",
        *,
        size: float = SIZE,
        color: str = INK,
        weight: str = "normal",
    ) -> None:
        """Write one line, centred on `y`."""
        baseline = y + size * 0.35 / POINTS
        self.marks.append(Label(x, baseline, _printable(text), align, size, color, weight))
        self.reach(y + LINE / 2)

    def heading(self, x: float, y: float, text: str, room: float = WIDTH) -> None:
        """Write one line in bold."""
        self.write(x + 0.02, y, shortened(text, (room - 0.05) / 1.15), weight="bold")

    def boxes(self, boxes: Iterable[tuple[float, float, float, float]], colours: Any) -> None:
        """Fill rectangles, each given as left, top, width and height."""
        left, top, width, height = np.array(list(boxes)).T
        corners = [
            [left, top],
            [left + width, top],
            [left + width, top + height],
            [left, top + height],
        ]
        self.marks.append(Shapes(np.array(corners).transpose(2, 0, 1), colours))
        self.reach((top + height).max())

    def picture(self, colours: np.ndarray, box: tuple[float, float, float, float]) -> None:
        """Fill a left, top, width and height with cells, of shape ``(n_rows, n_columns, 4)``."""
        self.marks.append(Picture((colours * 255).round().astype(np.uint8), box))
        self.reach(box[1] + box[3])

    def bands(
        self,
        left: float,
        right: float,
        starts: np.ndarray,
        ends: np.ndarray,
        heights: np.ndarray,
        colours: Any,
    ) -> None:
        """Join bars whose tops are `starts` to those at `ends`, by a band of each of `heights`.

        `heights` has a row for each start and a column for each end, and `colours` broadcast to it.
        """
        moved, along = heights > 0, np.linspace(0, 1, 25)
        leaving = (starts[:, None] + heights.cumsum(axis=1) - heights)[moved]
        arriving = (ends + heights.cumsum(axis=0) - heights)[moved]
        x, curve = left + (right - left) * along, along**2 * (3 - 2 * along)
        upper = leaving[:, None] + np.outer(arriving - leaving, curve)
        edges = np.hstack([upper, upper[:, ::-1] + heights[moved][:, None]])
        shapes = [np.column_stack([[*x, *x[::-1]], y]) for y in edges]
        tints = np.broadcast_to(colours, heights.shape)[moved].tolist()
        if shapes:  # Beneath the bars that they join.
            self.marks.insert(0, Shapes(np.array(shapes), tints, 0.45))

    def key(self, entries: Iterable[tuple[str, str]], title: str = "", left: float = 0.02) -> None:
        """Add lines of coloured squares with their meaning, beneath all else."""
        x, y, squares, colours = left, self.bottom + 0.1, [], []
        if title:
            title = shortened(f"{title}:", 2.0)
            self.write(x, y, title, color=GREY)
            x += width_of(title) + 0.1
        for text, fill in entries:
            text = shortened(text, self.width - left - 0.2)
            if x + 0.14 + width_of(text) > self.width:
                x, y = left, y + LINE
            squares.append((x, y - 0.045, 0.09, 0.09))
            colours.append(fill)
            self.write(x + 0.13, y, text)
            x += width_of(text) + 0.3
        if squares:
            self.boxes(squares, colours)

    def scale(self, name: str, low: str, high: str, title: str, left: float = 0.02) -> None:
        """Add the key of a colour map, beneath all else."""
        y, title = self.bottom + 0.1, shortened(f"{title}:", self.width - left - 1.8)
        self.write(left, y, title, color=GREY)
        start = left + width_of(title) + width_of(low) + 0.15
        self.write(start - 0.05, y, low, "right")
        steps = np.linspace(0, 1, 11)
        self.boxes(
            [(start + s * 0.8, y - 0.045, 0.08, 0.09) for s in steps], mpl.colormaps[name](steps)
        )
        self.write(start + 0.93, y, high)

    def fit(self, width: float | None, height: float | None) -> None:
        """Stretch the finished figure to a size in inches. If it shrinks, so does its text."""
        before = self.complete().get_size_inches()
        across = (width or before[0]) / before[0]
        down = height / before[1] if height else across
        self._stretch.scale(across, down)
        self.set_size_inches(before[0] * across, before[1] * down, forward=False)
        if (shrunk := min(across, down)) < 1:
            for axes in self.axes:
                axes.tick_params(pad=_PAD * shrunk, length=_TICK * shrunk)
            for text in self.findobj(Text):
                text.set_fontsize(shrunk * float(text.get_fontsize()))
            for lines in self.findobj(LineCollection):
                lines.set_linewidth(shrunk * np.array(lines.get_linewidth()))

    def encoded(self, format: str) -> bytes:
        """Return a PDF or PNG file that is the same each time."""
        buffer = io.BytesIO()
        blank = {"CreationDate": None} if format == "pdf" else {}
        self.savefig(buffer, format=format, metadata=blank)
        return buffer.getvalue()

    def savefig(self, *args: Any, **kwargs: Any) -> None:
        """Save as matplotlib does, at 300 dots an inch unless told otherwise."""
        self.complete()
        with house_style(**{"savefig.dpi": 300, "svg.hashsalt": self.get_label()}):
            super().savefig(*args, **kwargs)

    def svg(self) -> str:
        """Return an SVG element that is the same each time, and that a page may hold as it is."""
        if self._completed:
            return self._panels_svg() + "</svg>\n"
        self._place()
        wide, tall = (self.get_size_inches() * POINTS).round(2)
        start, layers = _EMPTY.format(wide=wide, tall=tall), self._layers()
        if self._boxes:
            scales = [
                a for axes in self._boxes for a in (axes.xaxis, axes.yaxis) if a.get_visible()
            ]
            locators = [axis.get_major_locator() for axis in scales]
            with house_style():
                layers += [mark for axis in scales for mark in self._ticks(axis)]
            for axis in scales:
                axis.set_major_locator(NullLocator())
            start = self._panels_svg()
            for axis, locator in zip(scales, locators, strict=True):
                axis.set_major_locator(locator)
        marks = "\n".join(mark.svg() for mark in layers)
        return f"{start}<g font-family=\"'{_FONT}', Arial, sans-serif\">\n{marks}\n</g>\n</svg>\n"

    def _ticks(self, axis: Axis) -> Iterator[Shapes | Label]:
        """Yield the ticks of an axis as matplotlib would draw them."""
        (left, top, width, height), across = self._boxes[axis.axes], axis is axis.axes.xaxis
        low, high = axis.axes.get_xlim() if across else axis.axes.get_ylim()
        values, tick = axis.get_majorticklocs(), _TICK / POINTS
        outline = np.array([[-0.3, 0], [0.3, 0], [0.3, _TICK], [-0.3, _TICK]]) / POINTS
        for value, text in zip(
            values, axis.get_major_formatter().format_ticks(list(values)), strict=True
        ):
            if not -1e-9 <= (share := (value - low) / (high - low)) <= 1 + 1e-9:
                continue
            x, y = (
                (left + share * width, top + height)
                if across
                else (left - tick, top + (1 - share) * height)
            )
            yield Shapes((outline if across else outline[:, ::-1])[None] + (x, y), "black")
            shift = (0, _TICK + _PAD + 0.76 * SIZE) if across else (-_PAD, 0.38 * SIZE)
            x, y = x + shift[0] / POINTS, y + shift[1] / POINTS
            yield Label(x, y, _printable(text), "center" if across else "right", SIZE, "black")

    def _panels_svg(self) -> str:
        """Return what matplotlib draws, without the closing tag."""
        buffer = io.StringIO()
        blank = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        with house_style(**{"svg.hashsalt": self.get_label()}):
            FigureCanvasSVG(self).print_svg(buffer, metadata=blank)
        text = buffer.getvalue()
        text = text[text.index("<svg") : text.rindex("</svg>")]
        return re.sub(r'<g id="[^"]*"', "<g", re.sub(r">\n +<", ">\n<", text))

    _repr_svg_ = svg


def sheet_for(source: Source) -> Sheet:
    """Return a sheet of the chosen width, for a figure that can be laid out at any."""
    width = source.options.width
    return Sheet(max(width / MILLIMETRES, _NARROWEST) if width else WIDTH)


def _printable(text: str) -> str:
    return _UNPRINTABLE.sub(" ", text)


DIVERGING, LIMIT = "RdBu_r", 2.5
# Apart from the subtypes' colours, and from one another in lightness.
OTHER_COLOURS = (
    "#4d4d4d",
    "#c2b2dd",
    "#8c613c",
    "#e3d3a8",
    "#5e3c99",
    "#9e9e9e",
    "#01665e",
    "#f4b6b6",
    "#b2182b",
    "#a6dba0",
    "#253494",
    "#c7e9f1",
)
_SMALL, _TALL, _MAX_CODES = 5.5, 0.2, 8


class Group(NamedTuple):
    """Rows under a heading, which may be empty."""

    heading: str
    labels: Sequence[str]
    colour: str | None = None


class Rows:
    """Labelled rows beneath what the sheet holds, to which panels and columns of text are added.

    Attributes
    ----------
    y, left
        The middle of each row, and where the room beside the labels starts, in inches.
    """

    def __init__(self, sheet: Sheet, groups: Sequence[Group], room: float = 3.0) -> None:
        self.sheet, self.top = sheet, sheet.bottom + 0.18
        self.left = label_room([label for group in groups for label in group.labels], room)
        y, middles = self.top, []
        for heading, labels, tint in groups:
            if heading:
                if tint:
                    sheet.boxes([(0.02, y + 0.045, 0.09, 0.09)], [tint])
                sheet.heading(0.13 if tint else 0, y + 0.09, heading, WIDTH - 0.15)
                y += LINE + 0.03
            for label in labels:
                height = label_height(label, self.left - 0.08)
                write_label(sheet, self.left - 0.06, y + height / 2, label, self.left - 0.08)
                middles.append(y + height / 2)
                y += height
        self.y, self.end = np.array(middles), y + 0.04

    def panel(self, left: float, width: float, label: str, line: float | None = 0.0) -> Axes:
        """Return axes whose y is that of the rows, with a line at no effect."""
        axes = self.sheet.panel(left, self.top, width, self.end - self.top, label)
        axes.set_ylim(self.end, self.top)
        axes.patch.set_visible(False)
        if line is not None:
            self.lines(axes, np.full(len(self.y), line), GREY)
        return axes

    def lines(self, axes: Axes, x: np.ndarray, tint: str) -> None:
        """Mark a value in each row, clear of the headings."""
        axes.vlines(x, self.y - LINE / 2, self.y + LINE / 2, tint, linewidth=0.6)

    def bars(self, axes: Axes, values: Any, colours: Any, starts: Any = 0.0) -> None:
        """Draw a bar in each row."""
        axes.hlines(self.y, starts, starts + np.asarray(values, float), colours, linewidth=6.5)
        axes.collections[-1].sticky_edges.x.append(0)

    def shares(self, left: float, width: float, label: str, shares: pd.DataFrame) -> None:
        """Draw each row's shares end to end, and their key."""
        axes, starts = self.panel(left, width, label, None), shares.cumsum(axis=1) - shares
        tints = other_colours(list(shares))
        for name, tint in tints.items():
            self.bars(axes, shares[name], tint, starts[name].to_numpy())
        axes.set_xlim(0, 1)
        self.sheet.key(tints.items(), "Assay")

    def column(self, x: float, head: str, texts: Sequence[str], align: str = "left") -> None:
        """Write a value in each row."""
        self.sheet.write(x, self.top - 0.07, head, align, color=GREY)
        for y, text in zip(self.y, texts, strict=True):
            self.sheet.write(x, y, text, align)


def label_room(labels: Sequence[str], most: float) -> float:
    """Return the width of a column for these labels."""
    return min(max([0.6, *map(width_of, labels)]) + 0.1, most)


def label_height(label: str, room: float) -> float:
    """Return the height of a row whose label has this much room."""
    return LINE if width_of(label, _SMALL) <= room else _TALL


def write_label(
    sheet: Sheet, x: float, y: float, label: str, room: float, align: str = "right"
) -> None:
    """Write a label, smaller or on two lines if it must be."""
    size = float(np.clip(np.floor(10 * room / max(width_of(label, 1), 1e-6)) / 10, _SMALL, SIZE))
    lines = {0.0: label}
    if label_height(label, room) > LINE:
        breaks = [found.end() for found in re.finditer(r"[ _/-]", label)] or [len(label) // 2]
        middle = min(breaks, key=lambda at: abs(at - len(label) / 2))
        lines = {-0.045: label[:middle].strip(), 0.045: label[middle:]}
    for offset, line in lines.items():
        sheet.write(x, y + offset, shortened(line, room + 0.01, size), align, size=size)


def other_colours(names: Sequence[Any]) -> dict[str, str]:
    """Return a colour for each category that is no subtype."""
    return {str(name): OTHER_COLOURS[i % len(OTHER_COLOURS)] for i, name in enumerate(names)}


def diverging(values: Any) -> np.ndarray:
    """Return the colours of standardised values, grey where they are unknown."""
    colours = mpl.colormaps[DIVERGING].with_extremes(bad=PALE)
    return colours(np.ma.masked_invalid((np.asarray(values, float) / LIMIT + 1) / 2))


class Columns:
    """A column for each sample, in order of cluster, under a bar that tells the clusters."""

    def __init__(self, sheet: Sheet, clusters: np.ndarray, left: float, right: float) -> None:
        self.sheet, self.left, self.width = sheet, left, right - left
        self._keys: list[tuple[str, Any]] = []
        numbers, counts = np.unique(clusters, return_counts=True)
        widths = counts / len(clusters) * self.width
        self.starts, top = left + widths.cumsum() - widths, sheet.bottom + 0.2
        bars = [(x, top, width, 0.1) for x, width in zip(self.starts, widths, strict=True)]
        sheet.boxes(bars, [colour(cluster) for cluster in numbers])
        for cluster, x, width in zip(numbers, self.starts + widths / 2, widths, strict=True):
            if width > width_of(str(cluster)) + 0.02:
                sheet.write(x, top - 0.08, str(cluster), "center", weight="bold")

    def image(self, colours: np.ndarray, labels: Sequence[str] = (), height: float = 0) -> float:
        """Add rows of colours, with shape ``(n_rows, n_samples, 4)``, and return their top."""
        step = max([LINE, *(label_height(label, self.left - 0.08) for label in labels)])
        top, height = self.sheet.bottom + 0.04, height or step * len(colours)
        self.sheet.picture(colours, (self.left, top, self.width, height))
        if len(self.starts) > 1:
            self.sheet.boxes([(x - 0.01, top, 0.02, height) for x in self.starts[1:]], ["white"])
        for row, label in enumerate(labels):
            write_label(
                self.sheet, self.left - 0.06, top + (row + 0.5) * step, label, self.left - 0.08
            )
        return top

    def tracks(self, clinical: pd.DataFrame) -> None:
        """Add a row for each clinical variable that is a number or has few values."""
        rows = {}
        for name, values in clinical.items():
            known = sorted(values.dropna().unique())
            numeric = pd.api.types.is_numeric_dtype(values)
            if 1 < len(known) <= (_MAX_CODES if numeric else MAX_LEVELS):
                names = [f"{v:g}" if isinstance(v, float) else str(v) for v in known]
                tints = other_colours(names)
                codes = pd.Categorical(values, known).codes
                rows[str(name)] = to_rgba_array([*tints.values(), "white"])[codes]
                self._keys.append((str(name), tints))
            elif known[1:] and numeric:
                shares = ((values - known[0]) / (known[-1] - known[0])).to_numpy(float)
                shades = mpl.colormaps["bone_r"](0.1 + 0.9 * shares)
                rows[str(name)] = np.where(np.isnan(shares)[:, None], to_rgba("white"), shades)
                self._keys.append((str(name), (known[0], known[-1])))
        if rows:
            self.image(np.array(list(rows.values())), list(rows))

    def keys(self) -> None:
        """Add the keys of the tracks."""
        for name, meaning in self._keys:
            if isinstance(meaning, dict):
                self.sheet.key(meaning.items(), name)
            else:
                self.sheet.scale("bone_r", f"{meaning[0]:.4g}", f"{meaning[1]:.4g}", name)

    def subheading(self, text: str) -> None:
        """Add a heading over the next rows."""
        self.sheet.write(self.left, self.sheet.bottom + 0.11, shortened(text, self.width))


_HEIGHT = 2.6


def flow(
    sheet: Sheet,
    counts: np.ndarray,
    starts: list[tuple[str, str]],
    ends: list[tuple[str, str]],
    right: float,
) -> None:
    """Draw a band for each count, from its row's label and colour to its column's."""
    order = np.argsort(np.arange(len(counts)) @ counts / counts.sum(axis=0), kind="stable")
    counts, ends = counts[:, order], [ends[i] for i in order]
    unit, room, top = (_HEIGHT - 0.8) / counts.sum(), right * 0.31, 0.3
    sides = [counts.sum(axis=1) * unit, counts.sum(axis=0) * unit]
    slots = [np.maximum(heights, LINE) + 0.06 for heights in sides]
    height = max(_HEIGHT - 0.3, *(slot.sum() for slot in slots))
    slots = [slot + (height - slot.sum()) / len(slot) for slot in slots]
    tops = [top + s.cumsum() - (s + h) / 2 for s, h in zip(slots, sides, strict=True)]
    edges = ((room - 0.1, -0.05, "right"), (right - room, 0.15, "left"))
    for (x, offset, align), named, ys, heights in zip(
        edges, (starts, ends), tops, sides, strict=True
    ):
        bars = [(x, y, 0.1, h) for y, h in zip(ys, heights, strict=True)]
        sheet.boxes(bars, [tint for _, tint in named])
        for (name, _), y, h in zip(named, ys, heights, strict=True):
            text = f"{name} ({h / unit:,.0f})"
            write_label(sheet, x + offset, y + h / 2, text, room - 0.17, align)
    tints = np.array([[tint] for _, tint in starts])
    sheet.bands(room, right - room, tops[0], tops[1], counts * unit, tints)
    sheet.reach(top + height)
