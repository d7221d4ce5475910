"""What a page is made of, and numbers as it spells them."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import pandas as pd

from raypipe.reporting.source import Source, colour

if TYPE_CHECKING:
    from raypipe.reporting.figures import Sheet

MAX_ROWS, LEVEL = 12, 0.05
DESCRIPTIVE = (
    "Differences in data that helped to form the clusters describe them, and test nothing."
)
_FIGURE = re.compile(r"(about |under |over )?[\d,]+%?")
_COLLECTION = re.compile(r"^(PID|REACTOME|HALLMARK|KEGG|BIOCARTA|WP|GOBP)_")


@dataclass(frozen=True)
class Cell:
    """Text beside a square of colour."""

    text: str
    colour: str


class Lines(tuple[str, ...]):
    """Several lines in one cell."""


Value = str | Cell | Lines


@dataclass(frozen=True)
class Text:
    """Paragraphs, or with a `style` a list: "list", "numbered", "warning" or "failure"."""

    lines: Sequence[str]
    title: str = ""
    style: str = ""


@dataclass(frozen=True)
class Table:
    """Rows of text. The columns at `numeric` are set to the right."""

    title: str
    heads: Sequence[str | Cell]
    rows: Sequence[Sequence[Value]]
    caption: str = ""
    numeric: Sequence[int] = ()
    folded: bool = False


@dataclass(frozen=True)
class Plot:
    """A figure, with the name of its file."""

    name: str
    title: str
    caption: str
    sheet: "Sheet"


@dataclass(frozen=True)
class LookUp:
    """The search box: what it finds, in words, and its data as JSON values."""

    finds: str
    data: dict[str, Any]


Block = Text | Table | Plot | LookUp
Blocks = Iterator[Block]
Part = Callable[[Source], Blocks]
AnyPart = TypeVar("AnyPart", bound=Callable[..., Blocks])
PUBLIC_PARTS: set[Callable[..., Blocks]] = set()


def public(part: AnyPart) -> AnyPart:
    """Let an anonymous page have this part.

    It must show no name and no value of the clinical table from an artifact, and must pass any
    number of patients that it counts itself through `anonymity.count`.
    """
    PUBLIC_PARTS.add(part)
    return part


def number(value: Any) -> str:
    """Return a value of a table as text, with a dash for one that is unknown."""
    if pd.isna(value):
        return "–"
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, int | np.integer):
        return f"{value:,}"
    if not isinstance(value, float | np.floating):
        return str(value)
    size = abs(float(value))
    decimals = 0 if size >= 100 else 1 if size >= 10 else 2
    text = f"{value:.2g}" if size >= 1e6 or 0 < size < 0.005 else f"{value:,.{decimals}f}"
    return text.replace("-", "−").replace("inf", "∞")


def p_value(value: Any) -> str:
    """Return a p-value to two significant figures, or three where it would round to 0.05."""
    if pd.isna(value):
        return "–"
    return "< 0.0001" if value < 1e-4 else f"{value:.{3 if 0.0495 <= value < 0.0505 else 2}g}"


def p_is(value: Any, symbol: str = "p") -> str:
    """Return a p-value as a sentence holds it."""
    text = p_value(value)
    return f"{symbol} {text}" if text.startswith("<") else f"{symbol} = {text}"


def interval(value: Any, lower: Any, upper: Any) -> str:
    """Return an estimate with its interval."""
    if pd.isna(value) or pd.isna(lower):
        return number(value)
    return f"{number(value)} ({number(lower)} to {number(upper)})"


def plain(name: Any) -> str:
    """Return a gene set's name without its collection, and with spaces."""
    short = _COLLECTION.sub("", str(name))
    return short if short == str(name) else short.replace("_", " ")


def feature_names(rows: pd.DataFrame, *, short: bool = False) -> list[str]:
    """Return each feature's name, with its gene if that is another, or the gene alone if short."""
    genes = rows["gene"].fillna("") if "gene" in rows else [""] * len(rows)
    # "TP53 +2" is a feature that lies in three genes.
    pairs = zip(rows["feature"], (gene.split(" +")[0] for gene in genes), strict=True)
    if short:
        return [gene or name for name, gene in pairs]
    return [f"{gene} ({name})" if gene and gene != name else name for name, gene in pairs]


def own_genes_only(source: Source, rows: pd.DataFrame) -> pd.DataFrame:
    """Leave out the rows of miRNAs, whose many targets fall in every gene set."""
    targeting = [assay for assay in set(rows["assay"]) if source.traits(assay).targets_genes]
    return rows[~rows["assay"].isin(targeting)]


def chip(source: Source, cluster: Any) -> Cell:
    """Return a cluster's label in its colour."""
    return Cell(source.label(cluster), colour(cluster))


def subgroup_chip(source: Source, subgroup: str) -> Cell:
    """Return a node of the tree in the colour of its cluster."""
    cluster, _, below = subgroup.partition(".")
    return Cell(subgroup, colour(cluster)) if below else chip(source, int(cluster))


def tabulate(
    source: Source,
    rows: pd.DataFrame,
    heads: Mapping[str, str],
    title: str,
    caption: str = "",
    *,
    file: str = "",
    most: int = MAX_ROWS,
    folded: bool = False,
) -> Table:
    """Return the first rows under `heads`, which may name columns that an older result lacks.

    A column whose name ends in "cluster" is shown as one, and likewise for p-values.
    """

    def cells(name: str) -> list[str | Cell]:
        values = rows[name].head(most).tolist()
        if name.endswith("cluster") and name != "smallest_cluster":
            return [chip(source, value) for value in values]
        if name in ("subgroup", "split"):
            return [subgroup_chip(source, value) for value in values]
        return [(p_value if "p_value" in name or "q_value" in name else number)(v) for v in values]

    names = [name for name in heads if name in rows and rows[name].notna().any()]
    columns = [cells(name) for name in names]
    numeric = [
        i
        for i, name in enumerate(names)
        if not isinstance(columns[i][0], Cell)
        and (pd.api.types.is_numeric_dtype(rows[name]) or _FIGURE.fullmatch(str(columns[i][0])))
    ]
    if len(rows) > most:
        caption += f" The first {most} of {len(rows):,} rows."
    if file:
        caption += f" In full: {file}.tsv."
    body = list(zip(*columns, strict=True))
    titles = [source.noun.capitalize() if heads[n] == "Subtype" else heads[n] for n in names]
    return Table(title, titles, body, caption.strip(), numeric, folded)


def with_intervals(table: pd.DataFrame, name: str, prefix: str = "") -> pd.DataFrame:
    """Return the table with the column `name`, if it has one, as text with its interval."""
    if name not in table:
        return table
    values = table[[name, f"{prefix}lower", f"{prefix}upper"]].itertuples(index=False)
    return table.assign(**{name: [interval(*row) for row in values]})
