"""Text, filled shapes and images, placed in inches from a figure's top left corner.

A report has about a thousand of them, too many to draw quickly with matplotlib. So each writes its
own SVG, and becomes an artist only for a figure that is handed out or exported.
"""

import base64
import io
from html import escape
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from matplotlib.collections import PolyCollection
from matplotlib.colors import to_rgba_array
from PIL import Image

if TYPE_CHECKING:
    from raypipe.reporting.figures import Sheet

POINTS = 72
_ANCHORS = {"left": "", "center": ' text-anchor="middle"', "right": ' text-anchor="end"'}


class Label(NamedTuple):
    """One line of text, whose baseline is at `y`. Its `size` is in points."""

    x: float
    y: float
    text: str
    align: str
    size: float
    color: str
    weight: str = "normal"

    def svg(self) -> str:
        """Return the mark as SVG, in points."""
        place = f'x="{self.x * POINTS:.2f}" y="{self.y * POINTS:.2f}"{_ANCHORS[self.align]}'
        bold = f' font-weight="{self.weight}"' * (self.weight != "normal")
        style = f'font-size="{self.size:g}" fill="{self.color}"{bold}'
        return f"<text {place} {style}>{escape(self.text, quote=False)}</text>"

    def add_to(self, sheet: "Sheet") -> None:
        """Make the mark one of the figure's artists."""
        style: dict[str, Any] = {"size": self.size, "color": self.color, "weight": self.weight}
        sheet.text(self.x, self.y, self.text, ha=self.align, transform=sheet.inches, **style)


class Shapes(NamedTuple):
    """Polygons with corners of shape ``(n_shapes, n_corners, 2)``, and a colour for each or all."""

    corners: np.ndarray
    colours: Any
    alpha: float = 1.0

    def svg(self) -> str:
        """Return the mark as SVG, in points."""
        shades = (to_rgba_array(self.colours)[:, :3] * 255).round().astype(int) @ [65536, 256, 1]
        points = (self.corners * POINTS).round(2).reshape(len(self.corners), -1).tolist()
        faint = f' fill-opacity="{self.alpha}"' * (self.alpha < 1)
        return "\n".join(
            f'<polygon points="{" ".join(map(str, own))}" fill="#{shade:06x}"{faint}/>'
            for own, shade in zip(points, np.resize(shades, len(points)), strict=True)
        )

    def add_to(self, sheet: "Sheet") -> None:
        """Make the mark one of the figure's artists."""
        style = {"facecolors": self.colours, "alpha": self.alpha, "transform": sheet.inches}
        sheet.add_artist(PolyCollection(list(self.corners), clip_on=False, linewidths=0, **style))


class Picture(NamedTuple):
    """Bytes of shape ``(n_rows, n_columns, 4)``, stretched over a left, top, width and height."""

    pixels: np.ndarray
    box: tuple[float, float, float, float]

    def svg(self) -> str:
        """Return the mark as SVG, in points."""
        Image.fromarray(self.pixels).save(file := io.BytesIO(), "png")
        sides = zip(("x", "y", "width", "height"), self.box, strict=True)
        place = " ".join(f'{name}="{inches * POINTS:.2f}"' for name, inches in sides)
        return (
            f'<image {place} preserveAspectRatio="none" '
            'style="image-rendering:crisp-edges;image-rendering:pixelated" '
            f'xlink:href="data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"/>'
        )

    def add_to(self, sheet: "Sheet") -> None:
        """Make the mark one of the figure's artists."""
        sheet.panel(*self.box).imshow(self.pixels, aspect="auto", interpolation="none")
