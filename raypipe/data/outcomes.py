"""The meaning of clinical values: numbers, categories, stages, sex and survival."""

from typing import Any
from unicodedata import normalize

import numpy as np
import pandas as pd
import pyarrow as pa

from raypipe.config.study import EndpointInput, Inputs
from raypipe.data.clinical import CLS_COLUMN, Clinical
from raypipe.data.cohort import Outcomes
from raypipe.errors import InputError
from raypipe.io.audit import Audit
from raypipe.io.delimited import label_key
from raypipe.io.matrix import SAMPLE_HEADERS
from raypipe.io.numbers import NotANumber, NumberReader, is_missing, is_number
from raypipe.io.tables import find_column, to_numbers
from raypipe.notes import note

_EVENT = (
    "dead deceased died death yes y true t event relapse relapsed recurred recurrence progressed "
    "progression recurredprogressed"
)
_NO_EVENT = "alive living no n false f censored noevent diseasefree progressionfree"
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


def interpret(values: pd.Series) -> pd.Series:
    """Return a column as numbers if it holds only numbers, else as categories spelt one way."""
    try:
        numbers = NumberReader().read(pa.array(values.fillna(""), pa.string()))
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
    spelling: dict[Any, str] = {}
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
                to_numbers(column, clinical.name)  # One stray word must not make age a category.
    typed = {
        spelling.get(header, header): interpret(column)
        for header, column in table.items()
        if header in spelling or label_key(str(header)) not in SAMPLE_HEADERS
    }

    def header_of(wanted: str, setting: str) -> str:
        header = str(clinical.column(table, wanted, setting).name)
        return spelling.get(header, header)

    endpoints = {}
    for name, endpoint in inputs.endpoints.items():
        frame = _read_endpoint(name, endpoint, clinical, table, audit)
        if frame["event"].sum() > 0:
            endpoints[name] = frame
        else:
            audit.warnings.append(note("endpoint_without_events", endpoint=name))
    return Outcomes(
        clinical=pd.DataFrame(typed, table.index).sort_index(axis=1),
        endpoints=endpoints,
        covariates=[name for name in dict.fromkeys(inputs.covariates) if name in typed],
        labels=[name for name in dict.fromkeys(named_labels) if name in typed],
        units={
            name: e.unit for name, e in inputs.endpoints.items() if e.unit and name in endpoints
        },
        batch=header_of(inputs.batch, "batch") if inputs.batch else None,
        endpoint_columns=[
            header_of(header, "endpoints")
            for endpoint in inputs.endpoints.values()
            for header in filter(None, [*endpoint.time, endpoint.event, endpoint.entry])
        ],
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


def _read_endpoint(
    name: str, endpoint: EndpointInput, clinical: Clinical, table: pd.DataFrame, audit: Audit
) -> pd.DataFrame:
    def column(header: str, part: str) -> pd.Series:
        return clinical.column(table, header, f"endpoints.{name}.{part}")

    times = [to_numbers(column(header, "time"), clinical.name) for header in endpoint.time]
    frame = pd.DataFrame(index=table.index)
    frame["time"] = pd.DataFrame(np.transpose(times)).bfill(axis=1)[0].to_numpy()
    frame["event"] = _read_events(column(endpoint.event, "event"), clinical.name)
    possible = np.isfinite(frame["time"]) & (frame["time"] >= 0)
    if endpoint.entry:
        frame["entry"] = to_numbers(column(endpoint.entry, "entry"), clinical.name)
        possible &= (frame["entry"] >= 0) & (frame["entry"] < frame["time"])
    complete = frame.notna().all(axis=1)
    if (impossible := complete & ~possible).any():
        audit.warnings.append(
            note(
                "endpoint_impossible_times",
                endpoint=name,
                n=impossible.sum(),
                samples=frame.index[impossible],
            )
        )
    frame.loc[~(complete & possible)] = np.nan
    audit.note(
        "Clinical data",
        note(
            "endpoint_read",
            endpoint=name,
            n=frame["time"].count(),
            n_events=int(frame["event"].sum()),
        ),
    )
    return frame
