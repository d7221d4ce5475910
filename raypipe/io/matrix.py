"""Tables of numbers with named rows and columns, from text, data frames, AnnData and MuData."""

import re
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice
from os import PathLike, fspath
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from raypipe.errors import InputError
from raypipe.io import files, spill
from raypipe.io.delimited import Block, Table, TextTable, is_text_row, label_key
from raypipe.io.files import Source
from raypipe.io.numbers import NotANumber, NumberReader, is_missing, is_number, matching
from raypipe.io.parallel import Spread
from raypipe.io.tables import Sheet, TypedTable, as_text, frame_table, open_table
from raypipe.notes import Note, note

# Headers of columns that name or describe a row, best name first, as `label_key` spells them.
FEATURE_HEADERS = (
    "probe", "probeid", "probesetid", "idref", "ilmnid", "cpg", "compositeelementref", "mirna",
    "mirnaid", "hugosymbol", "genesymbol", "symbol", "genename", "genenames", "geneshortname",
    "gene", "genes", "pggenes", "ensemblid", "ensemblgeneid", "ensembl", "geneid", "entrezgeneid",
    "entrezid", "entrez", "locusid", "feature", "featureid", "protein", "majorityproteinids",
    "proteinids", "proteinid", "proteingroup", "pgproteingroups", "uniprot", "uniprotid",
    "geneaccessionnumber", "metabolite", "uniquename",
)  # fmt: skip
SAMPLE_HEADERS = (
    "sample", "sampleid", "samples", "samplename", "patient", "patientid", "subject", "subjectid",
    "caseid", "barcode", "tumorsamplebarcode",
)  # fmt: skip
_NEUTRAL_HEADERS = ("entitystableid", "accession", "id", "name", "", "unnamed0")
# Columns whose "+" marks a row as a decoy or a contaminant, as MaxQuant writes them.
_FLAGS = ("reverse", "potentialcontaminant", "contaminant", "onlyidentifiedbysite")
# Headers of columns that describe a feature, as `label_key` spells them.
ANNOTATION = "|".join([
    *_FLAGS, "description|descriptor|cytoband|chr|chrom|chromosome|strand|genetype|biotype|mapinfo",
    "(gene|chrom|tx)?(start|end|stop)(pos|position|bp)?|(gene|protein|effective|sequence)?lengths?",
    "genomiccoordinate|transcriptids?|gccontent|(residual|global)?[pq]values?(after.*)?",
    "genedescription|checked|master|proteinfdrconfidence.*",
    "broadorfocal|amplitudethreshold|(widepeak|peak|region)limits",
    "peptidecounts.*|peptideisrazor|peptidesequences|(first)?protein(names?|descriptions?)",
    "fastaheaders|numberof[a-z]+|(razor)?(unique)?(peptides|sequencecoverage)|psms|aas|calcpi",
    "molweightkda|mwkda|molecularweight|sumpepscore|bestmsms|msmscount|.*sitepositions?",
    ".*(peptide|evidence|msms|site|taxonomy)ids|identificationtype.*|foundin(sample|file).*",
    "(protein|toppeptide)probability|proteinexistence|indistinguishableproteins|entryname|organism",
    "combined(unique|total)?(peptides|spectralcount)|n(proteotypic)?sequences|.*(matchtype|abscall)",
])  # fmt: skip
_CALLS = r"call\d*|.*\d(call|detection)"  # Columns of words such as Present and Absent
_NAMING = FEATURE_HEADERS + SAMPLE_HEADERS + _NEUTRAL_HEADERS
_SECOND_NAMES = ("entrezgeneid", "entrezid", "entrez", "locusid", "ensemblid", "ensembl", "geneid")
_TOTALS = r"(?i)(grand )?totals?:?|sum:?"
_PROBE_ROWS = 50
_CELLS_AT_ONCE, _COLUMNS_AT_ONCE = 2**22, 2**12
_BLOCKS_IN_A_TASK = 24
MAX_VALUE = 1e15
EXTENSIONS = (".h5ad", ".h5mu")


@dataclass(frozen=True)
class Matrix:
    """Numbers with the labels that the input gives them.

    Attributes
    ----------
    values
        Shape ``(len(rows), len(columns))``, NaN where missing.
    corner
        The header of the row names.
    second_names
        Another identifier of each row, such as its Entrez ID, where the table has one.
    features_in_rows
        The orientation, where the format fixes it.
    origins
        The ``patient`` and ``tissue`` of each sample by its name, where a sample sheet gives them.
    measure_chosen
        Whether the reader has made a column for each sample, and no other.
    """

    name: str
    rows: pd.Index
    columns: pd.Index
    values: spill.Values
    corner: str = ""
    second_names: pd.Index | None = None
    features_in_rows: bool | None = None
    origins: pd.DataFrame | None = None
    measure_chosen: bool = False
    notes: list[Note] = field(default_factory=list)
    warnings: list[Note] = field(default_factory=list)

    def without_rows(self, unwanted: np.ndarray) -> Self:
        """Return the matrix without some rows. Its values are copied only if there are any."""
        if not unwanted.any():
            return self
        second = None if self.second_names is None else self.second_names[~unwanted]
        kept = np.flatnonzero(~unwanted)
        values = spill.select(self.values, kept, np.arange(len(self.columns)))
        return replace(self, rows=self.rows[kept], values=values, second_names=second)

    def transposed(self) -> Self:
        """Swap rows and columns, without a copy."""
        return replace(
            self, rows=self.columns, columns=self.rows, values=self.values.T, second_names=None
        )


def read_sample_table(source: Source | PathLike[str]) -> pd.DataFrame:
    """Return a table with samples in rows as float64, sorted by sample and by column."""
    source = source if isinstance(source, pd.DataFrame) else fspath(source)
    matrix = read_matrix(source, dtype=np.float64)
    require_unique(matrix.rows, "sample", matrix.name)
    require_unique(matrix.columns, "column", matrix.name)
    frame = pd.DataFrame(matrix.values[:], matrix.rows.rename("sample"), matrix.columns)
    return frame.sort_index().sort_index(axis=1)


def require_unique(labels: pd.Index, what: str, name: str) -> None:
    """Raise `InputError` if a label is blank or occurs twice."""
    if (labels == "").any():
        raise InputError(f"{name}: a {what} with values has no name. Name it or remove it.")
    repeated = labels[labels.duplicated()].unique()
    if len(repeated):
        raise InputError(
            f"{name}: {len(repeated)} {what} name(s) occur more than once, starting with "
            f"{repeated[0]!r}. Keep one of each, or give each its own name."
        )


def read_matrix(source: Source, *, dtype: type = np.float32) -> Matrix:
    """Read a table of numbers in any format."""
    with open_table(source, sheet=Sheet(must_be_alone=True)) as table:
        return from_table(table, dtype=dtype)


@dataclass(frozen=True)
class _Roles:
    """Positions of the columns that hold names and values, and of those that flag a row."""

    names: list[int]
    values: list[int]
    flags: list[int] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    warnings: list[Note] = field(default_factory=list)


def _assign_roles(columns: list[str], text: np.ndarray, blank: np.ndarray, name: str) -> _Roles:
    """Tell names from values, given which columns hold only words and which hold nothing."""
    keys = pd.Index(columns).str.replace(r"[\W_]+", "", regex=True).str.lower()
    unnamed = np.array(columns) == ""
    first, last = np.flatnonzero(~(unnamed & blank))[[0, -1]].tolist()
    outer = np.isin(np.arange(len(keys)), [first, last])
    describes = matching(pa.array(keys, pa.string()), f"^({ANNOTATION})$")
    describes |= text & matching(pa.array(keys, pa.string()), f"^({_CALLS})$")
    # Numbers under `length` or `entrez` are no measurements if the rows are known to be features.
    of_features = (keys.isin(FEATURE_HEADERS) & (text | outer) | describes & text).any()
    of_features &= not (keys.isin(SAMPLE_HEADERS) & (text | outer)).any()
    naming = keys.isin(_NAMING) & (text | outer | of_features) & ((keys != "") | text)
    naming[first] |= unnamed[first]

    ranked = np.flatnonzero(naming & ~blank).tolist()
    ranked.sort(key=lambda i: (not text[i], i != first and not text[i], _NAMING.index(keys[i])))
    if text[first] and not (naming[first] or describes[first]):
        label = first
    elif ranked and (
        text[ranked[0]] or of_features or ranked[0] == first or keys[ranked[0]] in SAMPLE_HEADERS
    ):
        label = ranked[0]
    else:
        label = last if text[last] and not describes[last] else first
    names = [label, *[i for i in ranked if i != label and keys[i] in _SECOND_NAMES][:1]]

    known = (naming | describes) & (text | of_features)
    known[label], known[first] = True, known[first] | naming[first] | (label == first)
    ignored = [columns[i] for i in np.flatnonzero(text & ~known)]
    values = np.flatnonzero(~known & ~text).tolist()
    if len(ignored) >= len(values):
        found = f"column {ignored[0]!r} holds text" if ignored else "there is only one column"
        raise InputError(
            f"{name}: this is not a matrix of numbers, as {found}. Give a table with names in its "
            "first row and column and numbers elsewhere, separated by tabs, commas or semicolons."
        )
    flags = np.flatnonzero(known & keys.isin(_FLAGS)).tolist()
    numbers = [columns[i] for i in np.flatnonzero(known & describes & ~text & ~blank)]
    return _Roles(
        names,
        values,
        flags,
        notes=[note("columns_not_samples", n=len(numbers), values=numbers)] if numbers else [],
        warnings=[note("text_columns", file=name, values=ignored)] if ignored else [],
    )


def _kinds_of(block: Block) -> tuple[np.ndarray, np.ndarray]:
    """Tell from their first cells which columns hold only words, and which hold nothing."""
    cells = block.cells[: block.width * (_PROBE_ROWS if block.width < 5_000 else 5)]
    present = (~is_missing(cells)).reshape(-1, block.width).sum(axis=0)
    numbers = is_number(cells).reshape(-1, block.width).sum(axis=0)
    return (present > 0) & (numbers == 0), present == 0


def _labels(cells: pa.Array) -> np.ndarray:
    return pc.utf8_trim_whitespace(cells).to_numpy(zero_copy_only=False)


def _first_block(blocks: Iterator[Block], skip: int, name: str) -> Block:
    """Return the first block without the `skip` first rows, and without a second header."""
    first = next(blocks, None)
    if first is None or len(first) <= skip:
        raise InputError(f"{name}: the table has no rows below its header. Export it again.")
    first = first.without(skip)
    top = first.cells[1 : min(first.width, 200)].to_pylist()
    if len(first) > 1 and len(top) > 2 and is_text_row(top) and 2 * len(set(top)) <= len(top):
        first = first.without(1)
    return first


class _Rows(NamedTuple):
    """The columns of names and flags of some rows, and their values."""

    labels: list[pa.Array]
    values: np.ndarray


@dataclass(frozen=True)
class _Parser:
    """Reads the blocks of one table, in any process. `numeric` marks the columns of values."""

    name: str
    labels: list[int]
    numeric: np.ndarray
    dtype: type

    def read(self, block: Block, reader: NumberReader, headers: Sequence[object]) -> _Rows:
        labels = [block.column(i) for i in self.labels]
        cells = block.cells.filter(np.tile(self.numeric, len(block)))
        values = _read_cells(reader, cells, labels[0], headers, self.name)
        with np.errstate(over="ignore"):
            return _Rows(labels, values.astype(self.dtype))


def _parse_texts(
    parser: _Parser, split: Callable[[str, bool], Block], item: tuple[NumberReader, list[str]]
) -> tuple[str | None, list[_Rows]] | None:
    """Return the decimal mark and the rows; None if they are faulty or the first to show it."""
    (reader, texts), headers = item, range(parser.numeric.sum())
    point, blocks = reader.point, (split(text, False) for text in texts)
    try:
        rows = [parser.read(block, reader, headers) for block in blocks if block]
    except InputError:
        return None
    return (point, rows) if reader.point == point else None


def _spread_rows(
    table: TextTable, parser: _Parser, reader: NumberReader, headers: list[str], spread: Spread
) -> Iterator[_Rows]:
    """Yield the unread rows as one `reader` gives them, though tasks read ahead with its copies."""
    sent, fault = deque[list[str]](), list[Exception]()

    def items() -> Iterator[tuple[NumberReader, list[str]]]:
        while not fault:
            texts: list[str] = []
            try:
                texts.extend(islice(table.unread, _BLOCKS_IN_A_TASK))
            except Exception as error:  # A fault in the rows above must be reported first.
                fault.append(error)
            if not texts:
                return
            sent.append(texts)
            yield copy(reader), texts

    ahead = list(islice(todo := items(), 2))
    task = partial(_parse_texts, parser, table.split)
    for found in (spread if len(ahead) > 1 else map)(task, chain(ahead, todo)):
        texts = sent.popleft()
        if found is not None and found[0] == reader.point:
            yield from found[1]
        else:
            blocks = (table.split(text, False) for text in texts)
            yield from (parser.read(block, reader, headers) for block in blocks if block)
    if fault:
        raise fault[0]


def from_table(table: Table, *, dtype: type = np.float32, spread: Spread = map) -> Matrix:
    """Read the numbers of an open table, a block at a time. Those of a long text are `spread`."""
    if isinstance(table, TypedTable):
        return _from_typed(table, dtype, spread)
    gct, blocks = _gct_shape(table), table.blocks(False)
    first = _first_block(blocks, gct[3] if gct else 0, table.name)
    if gct:
        roles = _Roles([0], list(range(1 + gct[2], 1 + gct[2] + gct[1])))
    else:
        roles = _assign_roles(table.columns, *_kinds_of(first), table.name)
    numeric = np.isin(np.arange(first.width), roles.values)
    parser = _Parser(table.name, roles.names + roles.flags, numeric, dtype)
    headers = [table.columns[i] for i in roles.values]
    reader, names = NumberReader(), []
    if isinstance(table, TextTable):
        rest = _spread_rows(table, parser, reader, headers, spread)
    else:
        rest = (parser.read(block, reader, headers) for block in blocks)

    def numbers() -> Iterator[np.ndarray]:
        n_rows = 0
        for rows in chain([parser.read(first, reader, headers)], rest):
            n_rows += len(rows.values)
            files.require_size(table.name, n_rows, len(headers), max_rows=files.MAX_FEATURES)
            names.append(rows.labels)
            yield rows.values

    values = spill.stack(numbers(), len(headers), dtype)
    labels = [pd.Index(_labels(pa.concat_arrays(pieces))) for pieces in zip(*names, strict=True)]
    matrix = _assemble(table.name, table.columns, roles, labels, values)
    if gct and len(matrix.rows) < gct[0]:
        raise InputError(
            f"{table.name}: the second line promises {gct[0]} rows, but there are "
            f"{len(matrix.rows)}. Download the file again, or correct that line."
        )
    return replace(matrix, features_in_rows=True) if gct else matrix


def _read_cells(
    reader: NumberReader, cells: pa.Array, rows: pa.Array, columns: Sequence[object], name: str
) -> np.ndarray:
    """Return rows of text, laid end to end, as numbers of shape ``(n_rows, n_columns)``."""
    try:
        return reader.read(cells).reshape(len(rows), -1)
    except NotANumber as error:
        row, column = divmod(error.position, len(columns))
        raise InputError(
            f"{name}: in row {rows[row].as_py()!r}, column {columns[column]!r}, {error}"
        ) from None


def _gct_shape(table: Table) -> tuple[int, int, int, int] | None:
    """Return a GCT file's numbers of rows, samples, describing columns and describing rows."""
    top = [" ".join(row).split() for row in table.preamble[:2]]
    if len(top) < 2 or top[0] not in (["#1.2"], ["#1.3"]):
        return None
    sizes = [int(cell) for cell in top[1] if cell.isdecimal()]
    rows, samples, extra_columns, extra_rows = [*sizes, 1, 0, 0, 0][:4]
    if 1 + extra_columns + samples != len(np.trim_zeros(np.array(table.columns) != "", "b")):
        raise InputError(
            f"{table.name}: the second line promises {samples} samples, which the header does not "
            "have. Correct that line."
        )
    return rows, samples, extra_columns, extra_rows


def _by_column(dtype: type, frame: pd.DataFrame) -> np.ndarray:
    with np.errstate(over="ignore"):
        return frame.to_numpy(dtype, na_value=np.nan).T


def _parse_excerpt(dtype: type, read: Callable[[], pd.DataFrame]) -> np.ndarray | None:
    """Return None for columns that are damaged, which the file's own reader then reports."""
    with suppress(pa.ArrowException, OSError):
        return _by_column(dtype, read())
    return None


def _from_typed(table: TypedTable, dtype: type, spread: Spread = map) -> Matrix:
    """Take the numbers of a typed table whose rows are named by a column, or else numbered."""
    name, headers = table.name, table.columns
    if not (table.n_rows and headers):
        raise InputError(f"{name}: the table is empty.")
    files.require_size(name, table.n_rows, len(headers))
    typed = np.array([kind.kind in "biuf" for kind in table.dtypes])
    untyped = np.flatnonzero(~typed).tolist()
    words = dict(zip(untyped, (as_text(c) for _, c in table.take(untyped).items()), strict=True))
    text, blank = np.zeros((2, len(typed)), bool)
    if words:
        text[~typed], blank[~typed] = _kinds_of(
            Block.from_columns([w[:_PROBE_ROWS] for w in words.values()])
        )
    like_the_rest = table.dtypes[0].kind == "f" or len(set(table.dtypes)) == 1
    if typed.all() and like_the_rest and label_key(headers[0]) not in _NAMING:
        numbered = table.take(range(len(headers))).set_axis(headers, axis=1)
        return _from_typed(frame_table(numbered.set_axis(np.arange(table.n_rows)), name), dtype)
    roles = _assign_roles(headers, text, blank, name)
    labels = [
        pd.Index(_labels(words[i] if i in words else as_text(table.take([i]).iloc[:, 0])))
        for i in roles.names + roles.flags
    ]
    positions = np.array(roles.values)
    values = spill.allocate((len(positions), table.n_rows), dtype)
    numeric = np.flatnonzero(typed[positions])
    step = min(max(1, _CELLS_AT_ONCE // table.n_rows), _COLUMNS_AT_ONCE)
    parts = [numeric[part] for part in spill.slices(len(numeric), step)]
    wanted = [positions[part].tolist() for part in parts]
    elsewhere: Iterable[np.ndarray | None] = [None] * len(parts)
    if table.excerpt and spread is not map and len(parts) > 1:
        elsewhere = spread(partial(_parse_excerpt, dtype), map(table.excerpt, wanted))
    for part, own, found in zip(parts, wanted, elsewhere, strict=True):
        values[part] = _by_column(dtype, table.take(own)) if found is None else found
    with np.errstate(over="ignore"):
        if len(spelt := positions[~typed[positions]]):
            cells = Block.from_columns([words[i] for i in spelt]).cells
            rows, titles = pa.array(labels[0]), [headers[i] for i in spelt]
            values[~typed[positions]] = _read_cells(NumberReader(), cells, rows, titles, name).T
    return _assemble(name, headers, roles, labels, values.T)


def _assemble(
    name: str, headers: list[str], roles: _Roles, labels: list[pd.Index], values: spill.Values
) -> Matrix:
    columns = pd.Index(headers)[roles.values]
    second = labels[1] if len(roles.names) > 1 else None
    corner = headers[roles.names[0]]
    top = labels[0][:_PROBE_ROWS]
    # A column of numbers whose header looks like the others' holds values, not names.
    alike = (
        re.sub(r"\d+|(?<=TCGA).*", "", corner) == re.sub(r"\d+|(?<=TCGA).*", "", columns[0]) != ""
    )
    if (
        top.str.fullmatch(r"-?\d+[.,]\d+" + (r"|\d+" if alike else "")).mean() > 0.5
        and label_key(corner) not in _NAMING
    ):
        raise InputError(f"{name}: the rows have no names. Put the names in the first column.")
    rows, notes = labels[0], list(roles.notes)
    if label_key(corner) in ("genenames", "genes", "pggenes"):  # A protein group's leading gene
        rows = rows.str.replace(";.*", "", regex=True)
    matrix = Matrix(
        name, rows, columns, values, corner, second, notes=notes, warnings=roles.warnings
    )
    unwanted = np.zeros(len(rows), bool)
    for flags in labels[len(roles.names) :]:
        unwanted |= flags.str.lower().isin(["+", "true"])
    if unwanted.any():
        notes.append(note("decoys_left_out", n=unwanted.sum()))
    if label_key(corner) == "uniquename" and (again := rows.str.endswith("- CN values")).any():
        notes.append(note("gistic_values_left_out", n=again.sum()))
        unwanted |= again
    return tidy(matrix.without_rows(unwanted))


def tidy(matrix: Matrix) -> Matrix:
    """Drop the empty rows and columns and the totals that spreadsheets add; refuse infinities."""
    kept = []
    for labels, values in ((matrix.rows, matrix.values), (matrix.columns, matrix.values.T)):
        keep = np.asarray(labels != "")
        keep[~keep] = ~np.isnan(values[~keep]).all(axis=1)
        for last in np.flatnonzero(keep)[-1:]:
            if re.fullmatch(_TOTALS, labels[last]):
                keep[last] = False
                matrix.notes.append(note("totals_left_out", values=labels[last]))
        kept.append(keep)
    rows, columns = kept
    matrix = matrix.without_rows(~rows)
    if not columns.all():
        values = spill.select(matrix.values, np.arange(len(matrix.rows)), np.flatnonzero(columns))
        matrix = replace(matrix, columns=matrix.columns[columns], values=values)
    extremes = spill.value_range(matrix.values)
    if np.isnan(extremes).any():
        raise InputError(f"{matrix.name}: the table holds no numbers. Export it again.")
    if np.abs(extremes).max() > MAX_VALUE:
        row, column = next(spill.find(matrix.values, lambda block: abs(block) > MAX_VALUE))
        raise InputError(
            f"{matrix.name}: the value in row {matrix.rows[row]!r}, column "
            f"{matrix.columns[column]!r} is infinite or above {MAX_VALUE:g}. Leave the cell empty, "
            "or give the values as they were before a logarithm."
        )
    return matrix


@contextmanager
def _open(uri: str) -> Iterator[tuple[Any, Any]]:
    """Yield the HDF5 file and the function that reads one of its elements."""
    try:
        import h5py
        from anndata.io import read_elem
    except ImportError:
        raise InputError(
            f"{files.redact(uri)}: this format needs the extra `anndata`. In raypipe's folder, "
            "run: pip install '.[anndata]'"
        ) from None
    with (
        files.open_bytes(uri) as stream,
        h5py.File(stream, "r") as file,
        warnings.catch_warnings(action="ignore"),
    ):
        yield file, read_elem


def _member(group: Any, key: str, setting: str, name: str) -> Any:
    choices = list(group or [])
    if key not in choices:
        raise InputError(
            f"{name}: there is no {setting} {key!r}. Set `{setting}` to one of {choices}."
        )
    return group[key]


def read_annotated(uri: str, *, modality: str, layer: str | None) -> Matrix:
    """Return one matrix of the file. By the format's convention, its rows are samples."""
    name = files.redact(uri)
    with _open(uri) as (file, read):
        group = _member(file["mod"], modality, "modality", name) if "mod" in file else file
        stored = _member(group.get("layers"), layer, "layer", name) if layer else group["X"]
        files.require_size(name, *stored.attrs.get("shape", getattr(stored, "shape", (0, 0))))
        if hasattr(stored, "nbytes"):
            files.require_expansion(name, stored.id.get_storage_size(), stored.nbytes)
        values = read(stored).astype(np.float32)
        values = values.toarray() if hasattr(values, "toarray") else values
        samples, features = (read(group[axis]).index.astype(str) for axis in ("obs", "var"))
    return tidy(Matrix(name, samples, features, values, features_in_rows=False))


def read_observations(uri: str) -> pd.DataFrame:
    """Return the file's table of samples."""
    with _open(uri) as (file, read):
        frame = read(file["obs"])
    frame.attrs["name"] = files.redact(uri)
    return frame
