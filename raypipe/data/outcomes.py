"""The meaning of clinical values: numbers, categories, stages, sex and survival."""

import re
from dataclasses import dataclass, field
from unicodedata import normalize

import numpy as np
import pandas as pd
import pyarrow as pa

from raypipe.config.study import EndpointInput, Inputs
from raypipe.data.clinical import CLS_COLUMN, Clinical, patient_headers
from raypipe.data.cohort import Outcomes
from raypipe.errors import InputError
from raypipe.io.audit import Audit
from raypipe.io.delimited import label_key
from raypipe.io.matrix import SAMPLE_HEADERS
from raypipe.io.numbers import (
    NotANumber,
    NumberReader,
    is_ambiguous,
    is_missing,
    is_number,
    shown_decimal_mark,
)
from raypipe.io.tables import find_column, to_numbers
from raypipe.notes import Note, note

_DEAD = (
    "dead deceased died death dod tot verstorben gestorben décédé mort muerto fallecido morto 死亡"
)
_EVENT = (
    f"{_DEAD} yes y true t event relapse relapsed recurred recurrence progressed progression "
    "recurredprogressed ja oui si sí sì sim wahr vrai verdadero vero waar"
)
_NO_EVENT = (
    "alive living ned awd lebend lebt vivant vivo 存活 no n false f censored noevent diseasefree "
    "progressionfree nein non nee não falsch faux falso onwaar"
)
_EVENTS = dict.fromkeys(_EVENT.split(), "1") | dict.fromkeys(_NO_EVENT.split(), "0")
_SEXES = {
    "f": "female",
    "female": "female",
    "woman": "female",
    "m": "male",
    "male": "male",
    "man": "male",
}
_STAGE = r"^(?:stage|grade)?[ _]?(iv|i{1,3}|[0-4])(?:\.0)? ?[a-cs]?\d?(?: ?nos)?$"
# Headers, as `label_key` spells them.
_DEATH = r"death|died|dead|^tod|tod$|d[eé]c[eè]s|muerte"
_FOLLOW_UP = r"follow|lastcontact|last(known)?alive|lastseen|lastfu|nachbeob|suivi|seguimiento"
_DATE = r"date|datum|fecha|^yearof|^do[bd]$"
_UNITS = {
    "days": r"days?|tage|jours|d[ií]as|giorni",
    "weeks": r"weeks?|wochen|semaines|semanas",
    "months": r"months?|monate|mois|meses|mesi",
    "years": r"years?|jahre|ann[eé]es|años",
}
_LIFETIME_DAYS = 45_000
_MIN_GROUP = 5
_STAGE_NAMES = ("0", "I", "II", "III", "IV")


def category_keys(values: pd.Series) -> pd.Series:
    """Reduce categories to what stays the same when people retype them."""
    typed = values.fillna("").astype(str)
    keys = {
        text: " ".join(normalize("NFKC", text).casefold().replace("\0", " ").split()).rstrip(".")
        for text in set(typed.tolist())
    }
    return pd.Series([keys[text] for text in typed.tolist()], values.index, object, values.name)


def stage_numbers(values: pd.Series) -> pd.Series:
    """Return 2 for "Stage IIA", "iib", "grade 2" or 2, and NaN for anything that is no stage."""
    numbers = {text: n for n, name in enumerate(_STAGE_NAMES) for text in (str(n), name.lower())}
    return category_keys(values).str.extract(_STAGE, expand=False).map(numbers).astype(float)


def recorded_sex(table: pd.DataFrame) -> pd.Series | None:
    """Return "female", "male" or NaN for each sample, if a column says so in words."""
    header = find_column(
        table.columns, ["sex", "gender", "gender.demographic", "demographic.gender"]
    )
    sex = category_keys(table[header]).map(_SEXES) if header else None
    return sex if sex is not None and sex.notna().any() else None


def matches(values: pd.Series, wanted: list[str]) -> pd.Series:
    """Tell which values are among the `wanted`. A main stage covers its substages."""
    own, others = category_keys(values), category_keys(pd.Series(wanted, dtype=object))
    numbers = pd.to_numeric(others, errors="coerce").dropna()
    found = own.isin(others) | pd.to_numeric(own, errors="coerce").isin(numbers)
    found |= own.map(_SEXES).isin(others.map(_SEXES).dropna())
    if _is_stage(values):
        whole = others[others.str.fullmatch(r"(?:stage ?)?(?:[iv]+|\d)")]
        found |= stage_numbers(values).isin(stage_numbers(whole).dropna())
    return found


def _is_stage(values: pd.Series) -> bool:
    named = "stage" in str(values.name).lower()
    return named and stage_numbers(values).notna().sum() > 0.8 * values.notna().sum()


def interpret(values: pd.Series, point: str | None = None) -> pd.Series:
    """Return a column as numbers if it holds only numbers, else as categories spelt one way.

    `point` is the decimal mark of the column's file.
    """
    try:
        numbers = NumberReader(point).read(pa.array(values.fillna(""), pa.string()))
        return pd.Series(numbers, values.index, name=values.name).where(np.isfinite(numbers))
    except NotANumber:
        pass
    keys = category_keys(values).where(values.notna())
    if _is_stage(values):
        stages = stage_numbers(values).map(dict(enumerate(_STAGE_NAMES)))
        return stages.where(stages.notna(), values.where(~keys.isin(["stage x", "x"])))
    if keys.dropna().isin(_SEXES).all() and label_key(str(values.name)) in ("sex", "gender"):
        keys = keys.map(_SEXES)
    typed = values.str.normalize("NFC")
    if keys.nunique() == typed.nunique():
        return typed.rename(str(values.name))
    counts = pd.DataFrame({"key": keys, "typed": typed}).value_counts(sort=False).sort_index()
    usual = counts.sort_values(ascending=False, kind="stable").reset_index().drop_duplicates("key")
    return keys.map(usual.set_index("key")["typed"]).rename(str(values.name))


def as_categories(values: pd.Series) -> pd.Series:
    """Return an interpreted column as text, with whole numbers free of a decimal point."""
    text = values.astype(str)
    return (text.str.removesuffix(".0") if values.dtype.kind == "f" else text).where(values.notna())


def build_outcomes(
    inputs: Inputs, clinical: Clinical, table: pd.DataFrame, audit: Audit
) -> Outcomes:
    """Interpret a matched clinical table, whose rows are the cohort's samples."""
    named_labels = inputs.labels or ([CLS_COLUMN] if clinical.has_classes else [])
    spelling: dict[object, str] = {}
    for setting, names in (("labels", named_labels), ("covariates", inputs.covariates)):
        for name in names:
            column = clinical.column(table, name, setting)
            spelling[column.name] = name
            cells = pa.array(column.dropna(), pa.string())
            cells = cells.filter(~is_missing(cells))
            if not len(cells):
                audit.warnings.append(note("clinical_column_empty", variable=name))
            elif (
                setting == "covariates" and is_number(cells).mean() > 0.8 and not _is_stage(column)
            ):
                # One stray word must not make age a category.
                to_numbers(column, clinical.name, point=clinical.decimal_mark(column.name))
    patients = clinical.patients(table, inputs.samples)
    identifiers = {*patient_headers(table), None if patients is None else patients.name}
    typed = {
        spelling.get(header, header): interpret(column, clinical.decimal_mark(header))
        for header, column in table.items()
        if header in spelling
        or not (header in identifiers or label_key(str(header)) in SAMPLE_HEADERS)
    }

    def header_of(wanted: str, setting: str) -> str:
        header = str(clinical.column(table, wanted, setting).name)
        return spelling.get(header, header)

    # Query samples are all classified, but a patient's outcome counts once.
    once = table if patients is None else table[patients.isna() | ~patients.duplicated()]
    if len(once) < len(table) and inputs.endpoints:
        audit.note("Clinical data", note("outcomes_count_once", n=len(table) - len(once)))
    endpoints, used = {}, []
    for name, endpoint in inputs.endpoints.items():
        reader = _EndpointReader(name, endpoint, clinical, once, audit)
        if isinstance(found := reader.read(), Note):
            audit.warnings.append(found)
        else:
            endpoints[name] = found.reindex(table.index)
        used += [spelling.get(header, header) for header in reader.headers]
    return Outcomes(
        clinical=pd.DataFrame(typed, table.index).sort_index(axis=1),
        endpoints=endpoints,
        covariates=[name for name in dict.fromkeys(inputs.covariates) if name in typed],
        labels=[name for name in dict.fromkeys(named_labels) if name in typed],
        units={
            name: e.unit for name, e in inputs.endpoints.items() if e.unit and name in endpoints
        },
        batch=header_of(inputs.batch, "batch") if inputs.batch else None,
        endpoint_columns=used,
    )


def _read_events(values: pd.Series, source: str) -> np.ndarray:
    keys = category_keys(values)
    words = keys.str.replace(r"[\W_]+", "", regex=True).map(_EVENTS)
    coded = keys.str.replace(r"^([01]) ?:.*", r"\1", regex=True).where(words.isna(), words)
    cells = pa.array(coded, pa.string())
    readable = is_number(cells) | is_missing(cells)
    events = to_numbers(coded.where(readable), source)
    wrong = ~readable | ~(np.isin(events, [0, 1]) | np.isnan(events))
    if wrong.any():
        raise InputError(
            f"{source}: the event column {values.name!r} holds {values[wrong].iloc[0]!r} for "
            f"{values.index[wrong][0]!r}. Write 1 or Dead for an event, and 0 or Alive for none."
        )
    return events


def _unit_in(header: str) -> str | None:
    return next((unit for unit, word in _UNITS.items() if re.search(word, label_key(header))), None)


@dataclass
class _EndpointReader:
    """Reads one endpoint. `headers` are the columns that it came from."""

    name: str
    endpoint: EndpointInput
    clinical: Clinical
    table: pd.DataFrame
    audit: Audit
    headers: list[str] = field(default_factory=list)

    def read(self) -> pd.DataFrame | Note:
        """Return ``time``, ``event`` and perhaps ``entry``, or why no valid test can use them."""
        name, endpoint = self.name, self.endpoint
        times = [self._times(self._column(header, "time")) for header in endpoint.time]
        status = self._column(endpoint.event, "event")
        for column in times:
            if self._holds_dates(column):
                return note("endpoint_dates", endpoint=name, variable=column.name)
        frame = pd.concat(times, axis=1, ignore_index=True).bfill(axis=1)[0].to_frame("time")
        frame["event"] = _read_events(status, self.clinical.name)
        if (timed := frame["event"][frame["time"] > 0]).isna().mean() > 0.2 and (timed != 0).all():
            return note("endpoint_no_censoring", endpoint=name, variable=status.name)
        frame["time"] = self._completed(frame, status)
        if _is_one_sided(lacking := _lacking(frame), frame["event"]):
            return note(
                "endpoint_one_sided",
                endpoint=name,
                variables=[column.name for column in times],
                n_events=(lacking & (frame["event"] == 1)).sum(),
                n_censored=(lacking & (frame["event"] == 0)).sum(),
            )
        # A date among durations is a thousand times as large as they are.
        longest = 1_000 * max(frame["time"][np.isfinite(frame["time"])].median(), 50)
        possible = frame["time"].between(0, longest)
        if endpoint.entry:
            frame["entry"] = self._times(self._column(endpoint.entry, "entry"))
            possible &= (frame["entry"] >= 0) & (frame["entry"] < frame["time"])
        complete = frame.notna().all(axis=1)
        if len(wrong := frame.index[complete & ~possible]):
            finding = note("endpoint_impossible_times", endpoint=name, n=len(wrong), samples=wrong)
            self.audit.warnings.append(finding)
        frame.loc[~(complete & possible)] = np.nan
        n, n_events = frame["time"].count(), int(frame["event"].sum())
        self.audit.note(
            "Clinical data", note("endpoint_read", endpoint=name, n=n, n_events=n_events)
        )
        return frame if n_events else note("endpoint_without_events", endpoint=name)

    def _column(self, header: str, part: str) -> pd.Series:
        column = self.clinical.column(self.table, header, f"endpoints.{self.name}.{part}")
        self.headers.append(str(column.name))
        return column

    def _times(self, column: pd.Series) -> pd.Series:
        """Return numbers. Where the file does not tell what 1,147 is, the unit of time does."""
        cells = pa.array(column.fillna(""), pa.string())
        point = self.clinical.decimal_mark(column.name)
        unit = self.endpoint.unit or _unit_in(str(column.name))
        whole = column.str.fullmatch(r"\d+", na=False)
        for mark, other in (".,", ",.") if point is None else ():
            unclear = column[is_ambiguous(cells, mark)]
            if unclear.empty or shown_decimal_mark(cells) or (mark == "." and not whole.any()):
                continue
            if unclear.str.replace(mark, "").astype(float).max() > _LIFETIME_DAYS:
                point = mark
            elif unit is not None:
                point = other if unit == "days" else mark
            elif mark == "," and not (column[whole].str.len() == 3).any():
                raise InputError(
                    f"{self.clinical.name}: in column {column.name!r}, {unclear.iloc[0]!r} may "
                    "have a decimal comma or a thousands separator. Set "
                    f"`endpoints.{self.name}.unit`, or save the file without thousands separators."
                )
        numbers = to_numbers(column, self.clinical.name, point=point)
        return pd.Series(numbers, column.index, name=column.name)

    def _holds_dates(self, times: pd.Series) -> bool:
        """Recognise 20150101, 2015, and the day numbers of spreadsheets, R and SAS."""
        known = times[np.isfinite(times) & (times > 0)]
        if known.empty:
            return False
        low, high = known.quantile([0.1, 0.9])
        years = len(known) >= _MIN_GROUP and known.between(1950, 2100).all()
        # Follow-up starts near zero, unless the time is an age and there is an entry.
        age = self.endpoint.entry and not re.search(_DATE, label_key(str(times.name)))
        return bool(
            years or (low > 10_000 and (high > _LIFETIME_DAYS or (high < 2 * low and not age)))
        )

    def _completed(self, frame: pd.DataFrame, status: pd.Series) -> pd.Series:
        """Return the times, from both columns where one is for the dead and one for the living."""
        first = self.headers[0]
        words = re.findall(r"\w+", " ".join(status.dropna().unique()).lower())
        named = re.search(rf"vital|{_DEATH}", label_key(str(status.name)))
        about_death = named or not set(words).isdisjoint(_DEAD.split())
        if not about_death or not re.search(f"{_DEATH}|{_FOLLOW_UP}", label_key(first)):
            return frame["time"]
        times, used = frame["time"].copy(), []
        for event, pattern in ((1, _DEATH), (0, _FOLLOW_UP)):
            given = self.headers[: len(self.endpoint.time)]
            if any(re.search(pattern, label_key(header)) for header in given):
                continue
            columns = [
                self._times(column)
                for header, column in self.table.items()
                if re.search(pattern, label_key(str(header)))
                and not re.search(rf"{_DATE}|(?<!t)age(?!s)|cause|status", label_key(str(header)))
                and _unit_in(str(header)) == _unit_in(first)
                and (_unit_in(first) or re.search("time|zeit|temps|tiempo", label_key(str(header))))
                and (numbers := interpret(column, ".")).dtype.kind == "f"
                and numbers.max() > 2
            ]
            # A time to death that ends before the follow-up counts from another start.
            own = frame["time"].where(frame["event"] == 1) if event else np.nan
            columns = [c for c in columns if (c < own).sum() <= (c >= own).sum()]
            if columns := [column for column in columns if not self._holds_dates(column)]:
                latest = pd.concat(columns, axis=1).max(axis=1)
                times = times.mask((frame["event"] == event) & (latest >= 0), latest)
                used += [str(column.name) for column in columns]
        if times.equals(frame["time"]):
            return frame["time"]
        self.headers += used
        self.audit.note(
            "Clinical data",
            note("endpoint_completed", endpoint=self.name, variable=first, variables=used),
        )
        return times


def _lacking(frame: pd.DataFrame) -> pd.Series:
    """Tell who has a status but no time. A zero for nearly all of one status stands for none."""
    zero = (frame["time"] == 0).groupby(frame["event"])
    filler = (zero.transform("mean") >= 0.9) & (zero.transform("size") >= _MIN_GROUP)
    return frame["event"].notna() & (~(frame["time"] >= 0) | (filler & (frame["time"] == 0)))


def _is_one_sided(lacking: pd.Series, event: pd.Series) -> bool:
    """Tell whether times are missing far more often with an event than without, or the reverse."""
    counts = np.array(
        [[(lacking[event == e] == state).sum() for state in (True, False)] for e in (0, 1)]
    )
    if not counts.sum(axis=1).all():
        return False
    shares = counts[:, 0] / counts.sum(axis=1)
    if np.ptp(shares) < 0.25:
        return False
    from scipy.stats import fisher_exact

    return bool(((shares == 1) & (counts[:, 0] >= 3)).any() or fisher_exact(counts).pvalue < 0.01)
