"""Clinical tables, matched to the cohort's samples and still as text."""

import re
import shlex
from collections.abc import Sequence
from functools import cache
from itertools import product

import numpy as np
import pandas as pd
import pyarrow as pa

from raypipe.config.study import SampleChoice
from raypipe.data.samples import SampleIndex, among, loose_keys, parse_barcodes
from raypipe.errors import InputError
from raypipe.io import files, r_objects
from raypipe.io import matrix as annotated
from raypipe.io.audit import Audit
from raypipe.io.delimited import label_key
from raypipe.io.matrix import SAMPLE_HEADERS
from raypipe.io.numbers import is_missing, is_number, shown_decimal_mark
from raypipe.io.tables import Sheet, read_table
from raypipe.notes import listing, note

CLS_COLUMN = "class"
_ID_HEADERS = (*SAMPLE_HEADERS, "id", "")
# Headers of a column of patients, as `label_key` spells them, without the prefixes of portals.
_PATIENT = (
    r"(characteristics|bcr|cases|icgc|submitted|study|unique|original|anon|hospital|source|trial)?"
    r"(?P<who>patient(en|in)?|pat|pt|subject|subj|donor"
    r"|individual|participant|person|case|paciente|paziente|pacjent|patiënt|proband|患者|病人)"
    r"(?P<id>(submitter)?id|identifier|uuid|barcode|code|name|no|nr|num|number|nummer|ref|key|编号)?(ch1)?"
    r"|(id|n[oº]?|num[eé]ro|code|c[oó]digo)(d[eu]l?|do)?(patient|paciente|paziente|sujet)"
    r"|casessubmitterid|mrn|pid|u?subjid"
)
_BLANK_OR_CATEGORY = ("None", "none", "NONE", "-")  # "None" may be a treatment, "-" a test result.
_MIN_PATIENTS = 4
_PROBE_ROWS, _PROBE_COLUMNS, _GLANCE_ROWS = 3_000, 200, 50


class Clinical:
    """The clinical files of a study, or those with a row for each sample in another `role`."""

    def __init__(
        self, sources: Sequence[files.Source], audit: Audit, *, role: str = "clinical"
    ) -> None:
        self._audit = audit
        self._tables: list[tuple[str, pd.DataFrame]] = []
        self._classes: list[tuple[str, list[str]]] = []
        self._conflicts: dict[str, str] = {}
        self._sources = sources
        self._points: dict[str, str | None] = {}
        self._identified: list[tuple[pd.Series, pd.DataFrame]] = []
        names = [files.describe(source, unnamed=f"the {role} data frame") for source in sources]
        self.name = " and ".join(names)
        for name, source in zip(names, sources, strict=True):
            if files.extension(source) == ".cls":
                self._classes.append((name, _read_cls(str(source))))
            else:
                table, point = _read(source, role)
                self._tables.append((name, table))
                self._points = dict.fromkeys(table.columns, point) | self._points
            audit.record(source, name=name)

    @property
    def has_classes(self) -> bool:
        """Whether one of the files is a CLS file."""
        return bool(self._classes)

    @property
    def has_conflicts(self) -> bool:
        """Whether matching met repeated headers, or rows of one sample that disagree."""
        return bool(self._conflicts)

    def is_read_from(self, source: files.Source) -> bool:
        """Tell whether `source` is one of the clinical tables."""
        return any(
            own is source or (isinstance(own, str) and isinstance(source, str) and own == source)
            for own in self._sources
        )

    def decimal_mark(self, header: object) -> str | None:
        """Return the decimal mark of the file that a column came from, if that file shows one."""
        return self._points.get(str(header))

    def patients(self, table: pd.DataFrame, choice: SampleChoice) -> pd.Series | None:
        """Return the patient of each row of a matched table, if a column tells."""
        if choice.patient_column:
            patients = self.column(table, choice.patient_column, "samples.patient")
        elif choice.patient is None and (headers := patient_headers(table)):
            patients = table[max(headers, key=lambda header: table[header].count())]
        else:
            return None
        patients = patients.mask(patients.isin(_BLANK_OR_CATEGORY))
        spelt = {name.casefold(): name for name in sorted(patients.dropna(), reverse=True)}
        return patients.map({name: spelt[name.casefold()] for name in patients.dropna()})

    def patients_named(self, names: Sequence[str], header: str, *, by_sample: bool) -> set[str]:
        """Return the patients that `names` name, by a sample or else by an ID, in lower case.

        Every row counts, whether or not an assay has its sample.
        """
        found = set[str]()
        for ids, table in self._identified:
            if header in table:
                patients = _blank_to_nan(table[[header]]).iloc[:, 0]
                own = [table[[other]].iloc[:, 0] for other in {header, *patient_headers(table)}]
                for column in [ids] if by_sample else own:
                    found |= set(map(str.casefold, patients[among(column, names)].dropna()))
        return found

    def spellings(self, samples: SampleIndex) -> dict[str, str]:
        """Return the sample for each name by which the matched tables know one."""
        return {
            name: samples.names[at]
            for ids, _ in self._identified
            for name, at in zip(ids, samples.locate(ids), strict=True)
            if at >= 0
        }

    def possible_names(self) -> pd.Index:
        """Return the values of the columns that may hold sample names."""
        columns = [
            column
            for _, table in self._tables
            for i, (header, column) in enumerate(table.items())
            if i == 0 or label_key(str(header)) in _ID_HEADERS
        ]
        return pd.Index(pd.concat(columns) if columns else [], dtype=object)

    def match(self, samples: SampleIndex, file_orders: Sequence[pd.Index]) -> pd.DataFrame:
        """Return a row of text for each sample, NaN where unknown.

        A CLS file has no names, so it follows the first of `file_orders` that has its length.
        """
        tables = list(self._tables)
        for name, classes in self._classes:
            order = next((order for order in file_orders if len(order) == len(classes)), None)
            if order is None:
                raise InputError(
                    f"{name}: it has {len(classes)} classes, but no assay has that many samples. "
                    "Give the CLS file that belongs to the matrix."
                )
            tables.append((name, pd.DataFrame({"sample": order, CLS_COLUMN: classes})))
        joined = pd.DataFrame(index=samples.names)
        found = [(name, table, *_find_identifiers(table, samples)) for name, table in tables]
        self._identified = [(table.iloc[:, at], table) for _, table, at, _ in found]
        # A table that names no sample can only join through one that does.
        for name, table, at, positions in sorted(found, key=lambda one: (one[3] < 0).all()):
            rows = self._rows_for(samples, joined, table, name, at, positions)
            joined = pd.concat([joined, rows.loc[:, ~rows.columns.isin(joined.columns)]], axis=1)
        return joined

    def _rows_for(
        self,
        samples: SampleIndex,
        earlier: pd.DataFrame,
        table: pd.DataFrame,
        name: str,
        at: int,
        positions: np.ndarray,
    ) -> pd.DataFrame:
        ids, table = table.iloc[:, at], table.loc[:, table.columns != ""]
        # A table of patients joins through the table of samples that came before it.
        links = [(c, c) for c in table if c in earlier and label_key(str(c)) in _ID_HEADERS]
        links += product(patient_headers(earlier), patient_headers(table))
        for known, own in links:
            keys = table[[own]].iloc[:, 0]
            if earlier[known].isin(keys).sum() > len(set(positions) - {-1}):
                rows = self._merge(_blank_to_nan(table), keys.to_numpy(), keys, name)
                return rows.reindex(earlier[known]).set_axis(samples.names)
        if (positions < 0).all():
            raise InputError(
                f"{name}: no column holds the samples of the assays ({listing(samples.names, 3)}); "
                f"its first column has {listing(table.iloc[:, 0], 3)}. Use the same names in both."
            )
        barcodes = parse_barcodes(ids)
        rank = barcodes["rank"] + 1_000 * barcodes["normal"]
        used = (positions >= 0) & (rank == rank.groupby(positions).transform("min")).to_numpy()
        rows = _blank_to_nan(table[used].drop(columns=str(ids.name), errors="ignore"))
        if ids.name in patient_headers(table) or label_key(str(ids.name)).startswith("patient"):
            rows[ids.name] = ids[used]
        rows = self._merge(rows, positions[used], ids[used], name)
        absent = samples.names.delete(rows.index.to_numpy())
        code = "clinical_incomplete" if len(absent) else "clinical_complete"
        self._audit.note(
            "Clinical data",
            note(code, file=name, n=len(rows), n_samples=len(samples.names), samples=absent),
        )
        if unmatched := sorted(set(ids[positions < 0]) - {""}):
            self._audit.note(
                "Dropped",
                note("clinical_rows_unmatched", file=name, n=len(unmatched), samples=unmatched),
            )
        return rows.reindex(range(len(samples.names))).set_axis(samples.names)

    def _merge(
        self, rows: pd.DataFrame, keys: np.ndarray, ids: pd.Series, name: str
    ) -> pd.DataFrame:
        """Return one row per key. What a sample's rows disagree on becomes unknown."""
        for header in rows.columns[rows.columns.duplicated()]:
            self._conflicts[header] = f"{name}: two columns are named {header!r}. Rename one."
        rows = rows.loc[:, ~rows.columns.duplicated(keep=False)]
        if pd.Index(keys).is_unique:
            return rows.set_axis(pd.Index(keys))
        groups = rows.groupby(keys)
        differ = groups.nunique() > 1
        for header in differ.columns[differ.any()]:
            sample = ids[keys == differ[header].idxmax()].iloc[0]
            self._conflicts[header] = (
                f"{name}: sample {sample!r} has several rows, which disagree on {header!r}. Keep "
                "one row for each sample."
            )
        return groups.first().mask(differ)

    def column(self, table: pd.DataFrame, wanted: str, setting: str) -> pd.Series:
        """Return the column of a matched table that a setting names, in any letter case."""
        headers = list(dict.fromkeys([*table.columns, *self._conflicts]))
        alike = [header for header in headers if label_key(header) == label_key(wanted)]
        if wanted not in headers and len(alike) != 1:
            raise InputError(
                f"{self.name}: `{setting}` names the column {wanted!r}, which is not there. The "
                f"columns are {listing(headers, 30)}."
            )
        header = wanted if wanted in headers else alike[0]
        if header in self._conflicts:
            raise InputError(self._conflicts[header])
        return table[header]


def patient_headers(table: pd.DataFrame) -> list[str]:
    """Return the columns that name patients, unlike `case: yes` or `donor: related`."""
    return [
        str(header)
        for header, column in table.items()
        if (found := re.fullmatch(_PATIENT, label_key(str(header))))
        and column.nunique() >= (3 if found["id"] else _MIN_PATIENTS)
        and (found["id"] or found["who"] != "pt")  # pT is a tumour's extent.
        and (found["id"] or 10 * column.nunique() >= column.count())
        and not (may_be_categories(column) and _is_worded_grouping(column))
    ]


def may_be_categories(column: pd.Series) -> bool:
    """Tell whether a bare `donor` or `case` holds words or codes, as kinds of transplant would."""
    if not re.fullmatch(r"(characteristics)?(donor|case)(ch1)?", label_key(str(column.name))):
        return False
    values = column.dropna().astype(str).drop_duplicates()
    if values.str.fullmatch(r"\d+").all():
        return bool(values.str.len().max() == 1)
    return bool(values.str.fullmatch(r"[^/]*\d[^/]*").mean() <= 0.5)  # 9/10 is a match of HLA.


def _is_worded_grouping(column: pd.Series) -> bool:
    """Tell whether words are each shared by more samples than patients usually give."""
    words = column.dropna().astype(str).str.contains(r"[^\W\d_]{2}")
    return bool(words.mean() > 0.5 and column.count() > 3 * column.nunique())


def _read(source: files.Source, role: str) -> tuple[pd.DataFrame, str | None]:
    """Return a table as text, and the decimal mark on which its columns of numbers agree."""
    if files.extension(source) in annotated.EXTENSIONS:
        source = annotated.read_observations(str(source))
    elif files.extension(source) in r_objects.EXTENSIONS:
        source = r_objects.read_samples(str(source), hint=role)
    table = read_table(source, sheet=Sheet(hint=role))
    if isinstance(source, pd.DataFrame) and any(kind.kind == "f" for kind in source.dtypes):
        return table, "."
    top = table.iloc[:_PROBE_ROWS, :_PROBE_COLUMNS]
    cells = pa.array(top.to_numpy(object).ravel("F"), pa.string())
    numeric = (is_number(cells) | is_missing(cells)).reshape(-1, len(top)).all(axis=1)
    marks = {
        shown_decimal_mark(cells.slice(at * len(top), len(top))) for at in np.flatnonzero(numeric)
    }
    marks -= {None}
    return table, marks.pop() if len(marks) == 1 else None


def _find_identifiers(table: pd.DataFrame, samples: SampleIndex) -> tuple[int, np.ndarray]:
    """Return the column that names the most samples, and the sample of each row or -1."""
    named = [label_key(header) in _ID_HEADERS for header in table.columns]

    @cache
    def merit(at: int) -> tuple[int, bool]:
        values = table.iloc[:, at].unique()[:_PROBE_ROWS]
        # Ages or counts may happen to equal samples that are named by numbers.
        if any(named) and not named[at] and pd.Index(values).str.isdecimal().mean() > 0.5:
            return 0, False
        return len(set(samples.locate(values)) - {-1}), named[at]

    distinct = table.nunique().to_numpy()
    candidates = np.flatnonzero((distinct >= distinct.max() / 3) | named).tolist()
    # A wide table has hundreds of measurements and notes, which a glance at some rows rules out.
    glance = table.iloc[:: max(1, len(table) // _GLANCE_ROWS), candidates].to_numpy(object)
    seen = loose_keys(glance.ravel()).isin(loose_keys(samples.names)).reshape(glance.shape)
    likely = [at for at, hit in zip(candidates, seen.any(axis=0), strict=True) if hit or named[at]]
    best = max(likely if any(merit(at)[0] for at in likely) else candidates, key=merit)
    return best, samples.locate(table.iloc[:, best])


def _blank_to_nan(table: pd.DataFrame) -> pd.DataFrame:
    cells = table.to_numpy(object).ravel()
    unknown = is_missing(pa.array(cells, pa.string())) & ~pd.Index(cells).isin(_BLANK_OR_CATEGORY)
    return table.mask(unknown.reshape(table.shape))


def _read_cls(uri: str) -> list[str]:
    """Return the class of each sample. A label is a name, its number from 0, or a stand-in."""
    lines = [line for line in files.read_text(uri, limit=2**24).split("\n") if line.strip()]
    try:
        names, labels = shlex.split(lines[1].strip().lstrip("#")), shlex.split(" ".join(lines[2:]))
        if lines[0].strip() == "#numeric":
            return labels
        if int(lines[0].split()[0]) == len(labels):
            order = list(dict.fromkeys(labels))
            if set(order) <= set(names):
                return labels
            if set(order) <= set(map(str, range(len(names)))):
                return [names[int(label)] for label in labels]
            return list(map(dict(zip(order, names, strict=True)).__getitem__, labels))
    except (IndexError, ValueError):
        pass
    raise InputError(
        f"{files.redact(uri)}: this is not a CLS file. Its three lines must hold the numbers of "
        "samples and classes, then # and the names of the classes, then a label for each sample."
    )
