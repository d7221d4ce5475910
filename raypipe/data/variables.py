"""Clinical columns as variables to test, and which of them are technical or other confounders."""

import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pandas as pd

from raypipe.data.cohort import Outcomes
from raypipe.data.outcomes import as_categories
from raypipe.data.samples import parse_barcodes

MIN_KNOWN = 10
MAX_LEVELS = 30
RARE = "(rare values)"
TCGA_SITE = "TCGA tissue source site"
TECHNICAL = ("batch", "site")
_MIN_LEVEL, _MAX_CODES = 3, 5
_DATE = r"\d{4}-\d\d-\d\d.*|\d\d?[-/. ](\d\d?|[A-Za-z]{3,9})[-/. ]\d{2,4}( .*)?"
_SUFFIX = r"( ?(id|code|name|number|num|no|type|version|used|barcode|\d+))*"
_LABORATORY = (
    r"(rna|dna|rna ?seq|seq|sequencing|lib|library|prep|extraction|isolation|hybridi[sz]ation"
    r"|capture|enrichment|assay|array|scan|run|processing|preservation|fixation|storage)"
)
_CONFOUNDERS = {
    "site": r"((study|collection|clinical|trial|enrol+ment|recruit\w+|contributing|"
    rf"{_LABORATORY}) )?site{_SUFFIX}|(source|cohort|study|data ?set|series){_SUFFIX}"
    r"|(.* )?(source site|tss|cent(er|re)|hospital|institut(e|ion)|clinic|lab|laboratory|facility"
    rf"|biobank|vendor){_SUFFIX}",
    "batch": r"(.* )?(batch|plate|flow ?cell|lane|platform|sentrix|chip|slide|run|kit|lot|plex|tmt"
    r"|librar(y|ies)|lib|prep|preparation|sequencer|instrument|machine|scanner|operator|technician"
    rf"|chemistry|array|technology|ffpe|preservation|fixation|strandedness){_SUFFIX}"
    rf"|(batch|library)[ \d].*|protocol|(.* )?{_LABORATORY} (date|day|year|method|protocol|type)",
    "purity": r".*(purity|cellularity|tumou?r (cell )?(content|fraction|nuclei|percent)).*|cpe",
    "sex": r"(.* )?(sex|gender)( demographic| at birth)?",
}
_BIOLOGY = (
    r"\b(mut|mutant|mutated|mutation|wt|wild ?type|exon|pos|positive|neg|negative|amplified"
    r"|primary|metasta\w+|left|right|proximal|distal|colon|rectum|lung|liver|lymph node)\b"
)
"""Values that show a column named KIT or site to describe the tumour, and not its handling."""


def words(header: str) -> str:
    """Return "tumor purity" for tumorPurity or TUMOR_PURITY."""
    return re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", " ", header).casefold().strip()


def confounder_kind(header: str, values: Iterable[object] = ()) -> str | None:
    """Return site, batch, purity or sex, if a column has one of the usual names for that."""
    name = words(header)
    kind = next((kind for kind, usual in _CONFOUNDERS.items() if re.fullmatch(usual, name)), None)
    if kind in TECHNICAL:
        levels = {value for value in values if isinstance(value, str)}
        if 2 * sum(bool(re.search(_BIOLOGY, words(level))) for level in levels) > len(levels):
            return None
    return kind


def as_variable(column: pd.Series, *, categorical: bool = False) -> pd.Series | str:
    """Return a column as floats or as text with its rare values pooled, or why it is neither.

    Up to five distinct whole numbers are codes. What is known to be `categorical` may have any
    number of levels.
    """
    if column.dtype.kind in "fiu":
        column = column.astype(float).where(np.isfinite(column))
    known = column.dropna()
    if len(known) < MIN_KNOWN:
        return f"known for under {MIN_KNOWN} patients"
    sizes = known.value_counts()
    if len(known) - sizes.iloc[0] < _MIN_LEVEL:
        return "constant, or nearly so"
    numeric = column.dtype.kind == "f" and not categorical
    if numeric and (len(sizes) > _MAX_CODES or (sizes.index % 1 != 0).any()):
        return column
    common = sizes[sizes >= _MIN_LEVEL]
    if not categorical and all(re.fullmatch(_DATE, str(value)) for value in sizes.index[:10]):
        return "a date"
    if 2 * common.sum() < len(known) or (len(common) > MAX_LEVELS and not categorical):
        return "free text, or too many distinct values"
    return as_categories(column).mask(column.notna() & ~column.isin(common.index), RARE)


def _tcga_sites(samples: Iterable[str]) -> pd.Series:
    return parse_barcodes(samples)["sample"].str.extract(r"^TCGA-(\w\w)-")[0].rename(TCGA_SITE)


def with_tcga_sites(table: pd.DataFrame, batch: str | None) -> pd.DataFrame:
    """Add the sites in the barcodes to a matched clinical table, if `batch` asks for them.

    Sites too small to correct form one batch, with as many of the next smallest as that takes.
    """
    if words(batch or "") != words(TCGA_SITE) or words(TCGA_SITE) in map(words, table):
        return table
    sites = _tcga_sites(table.index).set_axis(table.index)
    sizes = sites.value_counts().sort_index().sort_values(kind="stable")
    rare = sizes < _MIN_LEVEL
    rare |= (sizes.cumsum() - sizes < _MIN_LEVEL) & rare.any()
    return table.assign(**{TCGA_SITE: sites.mask(sites.isin(sizes.index[rare]), RARE)})


def recorded_confounders(
    outcomes: Outcomes, samples: Sequence[str], further: Iterable[tuple[str, pd.Series]] = ()
) -> Iterator[tuple[str, pd.Series]]:
    """Yield the kind and the values of each confounder once, however many columns say the same.

    They are the study's `batch`, columns with a usual name, the site in TCGA barcodes, and any
    `further` ones.
    """
    clinical, batch = outcomes.clinical, outcomes.batch
    columns = [("batch", clinical[batch])] if batch in clinical else []
    for header, column in clinical.items():
        if header != batch and (kind := confounder_kind(str(header), column)):
            columns.append((kind, column))
    seen, sites = set(), [] if TCGA_SITE in clinical else [("site", _tcga_sites(samples))]
    for kind, column in [*columns, *sites, *further]:
        values = as_variable(column, categorical=kind != "purity")
        if isinstance(values, str):
            continue
        content = values.to_numpy() if values.dtype.kind == "f" else pd.factorize(values)[0]
        if (key := (kind, content.tobytes())) not in seen:
            seen.add(key)
            yield kind, values


def technical_columns(outcomes: Outcomes, samples: Sequence[str]) -> pd.DataFrame:
    """Return the batches, sites and sexes as text, a row for each sample and NaN where unknown."""
    columns = {
        values.name: values.to_numpy()
        for kind, values in recorded_confounders(outcomes, samples)
        if kind != "purity"
    }
    return pd.DataFrame(columns, index=range(len(samples)))
