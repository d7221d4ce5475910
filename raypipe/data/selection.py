"""Who is in the cohort: one tumour for each patient, and the user's own choice of samples."""

from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd

from raypipe.config.kinds import KINDS
from raypipe.config.study import Inputs, SampleChoice
from raypipe.data.clinical import Clinical
from raypipe.data.outcomes import matches
from raypipe.data.samples import SampleIndex, parse_barcodes, unite
from raypipe.data.transforms import MIN_DEPTH_FEATURES
from raypipe.errors import InputError
from raypipe.io.audit import Audit
from raypipe.io.matrix import Matrix, require_unique
from raypipe.notes import Note, listing, note

MAX_SAMPLES = 100_000


def match_samples(
    study: Inputs,
    matrices: Mapping[str, Matrix],
    clinical: Clinical,
    audit: Audit,
    narrow: Callable[[SampleIndex, np.ndarray], np.ndarray] = lambda _, keep: keep,
    *,
    every_assay: bool = True,
) -> tuple[dict[str, pd.Series], pd.DataFrame]:
    """Return each assay's column for each sample, and the samples' clinical table.

    `narrow` may leave out more of the samples that the study keeps. With `every_assay`, an assay
    that has no sample left is refused.
    """
    columns = {
        name: tumour_columns(name, study.assays[name].kind, matrix, audit)
        for name, matrix in matrices.items()
    }
    index = unite(at.index for at in columns.values())
    columns = {n: at.set_axis(index.names[index.locate(at.index)]) for n, at in columns.items()}
    present = presence(index, columns)
    require_overlap(present)
    table = clinical.match(index, [matrix.columns for matrix in matrices.values()])
    keep = narrow(index, choose_samples(present, study.samples, clinical, table, audit))
    for name in present.columns[~present[keep].any()] if every_assay else ():
        raise InputError(f"`samples` leaves no sample with {name}. Remove that assay.")
    report_presence(present[keep], audit)
    columns = {name: at[at.index.isin(index.names[keep])] for name, at in columns.items()}
    audit.spellings = {
        typed: sample
        for name, at in columns.items()
        for typed, sample in sorted(zip(matrices[name].columns[at], at.index, strict=True))
        if typed != sample
    }
    return columns, table[keep]


def tumour_columns(name: str, kind: str, matrix: Matrix, audit: Audit) -> pd.Series:
    """Return the column of `matrix` for each sample, in the file's order."""
    if len(matrix.columns) > MAX_SAMPLES:
        raise InputError(
            f"{matrix.name}: its {len(matrix.columns):,} samples are past the limit of "
            f"{MAX_SAMPLES:,}. If they are features, set `assays.{name}.orientation`."
        )
    table = parse_barcodes(matrix.columns)
    require_unique(matrix.columns[~table["barcode"]], "sample", matrix.name)
    low, high = (f.reduce(matrix.values, axis=0) for f in (np.fmin, np.fmax))
    failed = KINDS[kind].abundance and len(matrix.rows) >= MIN_DEPTH_FEATURES
    empty = np.isnan(low) | (failed & (low == high))
    audit.drop(table["typed"][empty], note("dropped_empty"), assay=name)
    audit.drop(table["typed"][table["normal"] & ~empty], note("dropped_normal"), assay=name)
    table = table[~empty & ~table["normal"]]
    if table.empty:
        raise InputError(f"{matrix.name}: no sample is a tumour with values. Remove this assay.")
    # Between two columns with the very same barcode, their content decides, not their order.
    twins = table.index[table["typed"].duplicated(keep=False)]
    total = np.nansum(np.sort(matrix.values[:, twins], axis=0), axis=0, dtype=np.float64)
    ordered = table.assign(total=pd.Series(-total, twins)).sort_values(["rank", "typed", "total"])
    repeats = ordered["sample"].duplicated().reindex(table.index)
    audit.drop(table["typed"][repeats], note("dropped_aliquot"), assay=name)
    return pd.Series(table.index[~repeats], pd.Index(table["sample"][~repeats]))


def require_overlap(present: pd.DataFrame) -> None:
    """Refuse assays that no chain of shared samples connects."""
    shared = present.T.to_numpy(float) @ present.to_numpy(float) > 0
    reached = shared[0]
    for _ in present.columns:
        reached = shared[reached].any(axis=0)
    if not reached.all():
        a, b = present.columns[0], present.columns[~reached][0]
        raise InputError(
            f"The assays {a} and {b} share no samples: {a} has "
            f"{listing(present.index[present[a]], 3)}, and {b} has "
            f"{listing(present.index[present[b]], 3)}. Use the same sample names in every file."
        )


def choose_samples(
    present: pd.DataFrame,
    choice: SampleChoice,
    clinical: Clinical,
    table: pd.DataFrame,
    audit: Audit,
) -> np.ndarray:
    """Return which samples the study keeps. `present` tells who is in which assay."""
    index = SampleIndex(present.index)
    keep = pd.Series(True, present.index)

    def leave_out(unwanted: pd.Series | np.ndarray, reason: Note) -> None:
        audit.drop(keep.index[keep & unwanted], reason)
        keep[unwanted] = False
        if not keep.any():
            raise InputError(
                f"No sample is left, as all are {reason}. Widen the choice of samples."
            )

    def listed(names: list[str], setting: str) -> np.ndarray:
        positions = index.locate(names)
        if (positions < 0).any():
            unknown = np.array(names)[positions < 0]
            audit.warnings.append(note("unknown_samples", setting=setting, samples=unknown))
        return np.isin(np.arange(len(keep)), positions)

    if choice.include is not None:
        leave_out(~listed(choice.include, "samples.include"), note("dropped_not_included"))
    if choice.exclude:
        leave_out(listed(choice.exclude, "samples.exclude"), note("dropped_excluded"))
    for header, wanted in sorted(choice.where.items()):
        values = clinical.column(table, header, "samples.where")
        if not matches(values, wanted).any():
            raise InputError(
                f"No sample is left, as none has {header} {listing(wanted)}; the column holds "
                f"{listing(sorted(values.dropna().unique()))}. Correct `samples.where`."
            )
        for value in wanted:
            if not matches(values, [value]).any():
                audit.warnings.append(note("where_value_absent", variable=header, values=value))
        leave_out(~matches(values, wanted), note("dropped_where", variable=header))
    if choice.patient:
        patients = clinical.column(table, choice.patient, "samples.patient")[keep].dropna()
        fullest = (
            present.loc[patients.index].sum(axis=1).sort_values(ascending=False, kind="stable")
        )
        repeats = patients[fullest.index].duplicated()
        leave_out(keep.index.isin(repeats.index[repeats]), note("dropped_repeat"))
    return keep.to_numpy()


def presence(index: SampleIndex, columns: Mapping[str, pd.Series]) -> pd.DataFrame:
    """Return whether each sample is in each assay."""
    return pd.DataFrame(
        {name: index.names.isin(at.index) for name, at in columns.items()}, index.names
    )


def report_presence(present: pd.DataFrame, audit: Audit) -> None:
    """Say who is in which assay."""
    complete = present.all(axis=1).sum()
    audit.note("Samples", note("samples_counted", n=len(present), n_complete=complete))
    for name, has in present.items():
        code = "assay_samples" if has.all() else "assay_samples_missing"
        audit.note("Samples", note(code, assay=name, n=has.sum(), samples=present.index[~has]))
    alone = present.sum(axis=1) == 1
    if present.shape[1] > 1 and alone.mean() > 0.5:
        audit.warnings.append(note("samples_in_one_assay", n=alone.sum(), n_samples=len(present)))
