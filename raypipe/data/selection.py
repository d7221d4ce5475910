"""Who is in the cohort: one tumour for each patient, and the user's own choice of samples."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from raypipe.config.kinds import KINDS
from raypipe.config.study import Inputs
from raypipe.data import samples
from raypipe.data.clinical import CLS_COLUMN, Clinical, may_be_categories
from raypipe.data.measurements import sample_columns
from raypipe.data.outcomes import interpret, matches, recorded_sex
from raypipe.data.samples import LATER, PRIMARY, SampleIndex, among, loose_keys, tissue_kinds
from raypipe.data.transforms import MIN_DEPTH_FEATURES
from raypipe.errors import InputError
from raypipe.io.audit import Audit
from raypipe.io.delimited import label_key
from raypipe.io.matrix import Matrix, require_unique
from raypipe.io.parallel import Together, each, in_turn
from raypipe.io.spill import extremes
from raypipe.notes import Note, listing, note

MAX_SAMPLES = 100_000
_FEW = 5
_TUMOURS = ("tumour", "later")
_PAM50 = ("luma", "lumb", "luminala", "luminalb")  # Breast subtypes, of which one is "Normal"
_MAX_TYPES, _MAX_HEADERS = 50, 1_000
# Headers of clinical columns, as `label_key` spells them: those that give a sample's kind of
# tissue, those that may, and those that describe another sample or the rest of the organ.
_TISSUE_TYPE = (
    r".*((sample|tissue|specimen)(type|class|category)|tumou?r(or|vs)?normal|shortlettercode"
    r"|normal(or|vs)?tumou?r|(proben|gewebe)(typ|art)|typed[eu]?([eé]chantillon|tissu|prélèvement)"
    r"|tipod[ei](muestra|tejido|amostra|campione)|样本类型).*|definition|tn"
)
_MAY_BE_TISSUE = (
    r".*(tissue|tissu|tejido|gewebe|specimen|source|condition|histolog|patholog|diagnos|disease"
    r"|phenotype|characteristics).*|(sample)?(type|typ|tipo|group|gruppe|class|status|category)"
)
_OTHER_TISSUE = (
    r"matched|paired|germline|margin|adjacent|background|reference|control|nod(e|al)|imag"
    r"|surround|infiltr|prior|previous|history|death"
)


def match_samples(
    study: Inputs,
    matrices: Mapping[str, Matrix],
    clinical: Clinical,
    audit: Audit,
    narrow: Callable[[SampleIndex, np.ndarray], np.ndarray] = lambda _, keep: keep,
    *,
    every_assay: bool = True,
    together: Together = in_turn,
) -> tuple[dict[str, pd.Series], pd.DataFrame]:
    """Return each assay's column for each sample, and the samples' clinical table.

    `narrow` may leave out more of the samples that the study keeps. `every_assay` is for discovery:
    an assay that has no sample left is refused, and a patient counts once even if
    `samples.patient` is not set.
    """
    for name, matrix in matrices.items():
        if len(matrix.columns) > MAX_SAMPLES:
            raise InputError(
                f"{matrix.name}: its {len(matrix.columns):,} samples are past the limit of "
                f"{MAX_SAMPLES:,}. If they are features, set `assays.{name}.orientation`."
            )
    listed = [*(study.samples.include or []), *study.samples.skip]
    named = loose_keys([*clinical.possible_names().tolist(), *listed])
    with audit.divided(matrices) as own:
        every = each(
            together, lambda name: _tumours(name, study, matrices, named, own[name]), matrices
        )
    tumours = _one_tumour_each(every, study, audit)
    index = samples.unite(pd.Index(table["sample"]) for table in tumours.values())
    columns = {
        name: pd.Series(table.index, index.names[index.locate(table["sample"])])
        for name, table in tumours.items()
    }
    present = presence(index, columns)
    require_overlap(present)

    at = np.concatenate([index.locate(table["sample"]) for table in every.values()])
    typed = pd.concat(every.values()).assign(sample=index.names[at])[at >= 0]
    index = SampleIndex(index.names, dict(typed[["typed", "sample"]].to_numpy().tolist()))
    table = clinical.match(index, [matrix.columns for matrix in matrices.values()])
    choice = _Choice(study, index, present, clinical, table, audit)
    settled = index.names.isin(typed["sample"][typed["tissue"].notna()])
    keep = narrow(index, choice.choose(settled, once=every_assay))
    for name in present.columns[~present[keep].any()] if every_assay else ():
        raise InputError(f"`samples` leaves no sample with {name}. Remove that assay.")
    report_presence(present[keep], audit)
    kept = set(index.names[keep])
    spellings = choice.patient_spellings() | clinical.spellings(index) | dict(index.spellings)
    audit.spellings = {
        name: sample
        for name, sample in sorted(spellings.items())
        if sample in kept and name not in index.names
    }
    return {name: at[at.index.isin(kept)] for name, at in columns.items()}, table[keep]


def _tumours(
    name: str, study: Inputs, matrices: Mapping[str, Matrix], known: pd.Index, audit: Audit
) -> pd.DataFrame:
    """Return the columns that hold a tumour with values, by position, as `parse_barcodes` does."""
    spec, matrix = study.assays[name], matrices[name]
    others = [
        sample for other in matrices if other != name for sample in matrices[other].columns.tolist()
    ]
    names = sample_columns(name, spec, matrix, known, loose_keys(others), audit)
    table = samples.parse_barcodes(names).set_axis(names.index)
    table = table.assign(typed=matrix.columns[names.index], assay=name)
    if matrix.origins is not None:
        origins = matrix.origins.reindex(table["typed"]).set_axis(table.index)
        plain = ~table["barcode"] & origins["patient"].notna()
        kinds = tissue_kinds(origins["tissue"])
        rank = (kinds == "later") * float(LATER) + PRIMARY
        table.loc[plain, "sample"] = origins["patient"]
        table.loc[plain, "normal"] = kinds.str.startswith("normal")
        table.loc[plain, "rank"] = table.loc[plain, "tissue"] = rank
        table["barcode"] |= plain
    require_unique(pd.Index(table["sample"][~table["barcode"]]), "sample", matrix.name)
    low, high = (extreme[table.index] for extreme in extremes(matrix.values))
    failed = KINDS[spec.kind].abundance and len(matrix.rows) >= MIN_DEPTH_FEATURES
    empty = np.isnan(low) | (failed & (low == high))
    reason = note("dropped_unsequenced" if KINDS[spec.kind].binary else "dropped_empty")
    audit.drop(table["typed"][empty], reason, assay=name)
    audit.drop(table["typed"][table["normal"] & ~empty], note("dropped_normal"), assay=name)
    table = table[~empty & ~table["normal"]]
    skipped = table["barcode"] & table["typed"].isin(study.samples.skip)
    audit.drop(table["typed"][skipped], note("dropped_skipped"), assay=name)
    if (table := table[~skipped]).empty:
        raise InputError(f"{matrix.name}: no sample is a tumour with values. Remove this assay.")
    # Between two columns with the very same barcode, their content decides, not their order.
    twins = table.index[table["typed"].duplicated(keep=False)]
    total = np.nansum(np.sort(matrix.values[:, twins], axis=0), axis=0, dtype=np.float64)
    return table.assign(total=pd.Series(-total, twins))


def _one_tumour_each(
    tumours: Mapping[str, pd.DataFrame], study: Inputs, audit: Audit
) -> dict[str, pd.DataFrame]:
    """Keep the tumour of each patient that most assays have, and one column of it in each."""
    if not any(table["barcode"].any() for table in tumours.values()):
        return dict(tumours)
    coded = pd.concat(tumours.values()).dropna(subset="tissue")
    # Blood and marrow at diagnosis hold the same tumour.
    coded["tumour"] = coded["rank"].where(coded["rank"] > LATER, PRIMARY)
    counts = coded.groupby(["sample", "tumour"], as_index=False).agg(n=("assay", "nunique"))
    best = counts.sort_values(["n", "tumour"], ascending=[False, True]).drop_duplicates("sample")
    chosen = best.set_index("sample")["tumour"]
    assays = coded.groupby("sample")["assay"].nunique()
    mixed = assays.index[assays > best.set_index("sample")["n"].reindex(assays.index)]
    strict = study.samples.tumours == "one"
    if strict and len(mixed) > max(_FEW, (assays > 1).sum() / 2):
        example = coded[coded["sample"] == mixed[0]].drop_duplicates("tumour")
        raise InputError(
            f"For {len(mixed):,} patients the assays are of different tumours, such as a primary "
            f"and a metastasis: {listing(example['typed'] + ' in ' + example['assay'])}. Give "
            "assays of the same tumours, or set `samples.tumours: any` to join them by patient."
        )
    if len(mixed):
        code = "tumours_differ" if strict else "tumours_joined"
        audit.warnings.append(note(code, n=len(mixed), samples=mixed))
    kept = {}
    for name, table in tumours.items():
        own = table["rank"].where(table["rank"] > LATER, PRIMARY)
        other = table["tissue"].notna() & (own != table["sample"].map(chosen))
        ordered = table.assign(other=other).sort_values(["other", "rank", "typed", "total"])
        repeats = ordered["sample"].duplicated().reindex(table.index)
        audit.drop(table["typed"][repeats], note("dropped_aliquot"), assay=name)
        unwanted = other & ~repeats & strict
        audit.drop(table["typed"][unwanted], note("dropped_other_tumour"), assay=name)
        kept[name] = table[~repeats & ~unwanted]
    return kept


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


@dataclass
class _Choice:
    """The samples that a study keeps. `present` tells who is in which assay."""

    study: Inputs
    index: SampleIndex
    present: pd.DataFrame
    clinical: Clinical
    table: pd.DataFrame
    audit: Audit

    def __post_init__(self) -> None:
        self.patients = self.clinical.patients(self.table, self.study.samples)
        self.keep = pd.Series(True, self.index.names)

    def choose(self, settled: np.ndarray, *, once: bool) -> np.ndarray:
        """Return which samples stay. A barcode has told the tissue of those that are `settled`."""
        choice = self.study.samples
        if choice.include is not None:
            included = self._named(choice.include, "samples.include")
            self._leave_out(~included, note("dropped_not_included"))
        if choice.exclude:
            self._leave_out(
                self._named(choice.exclude, "samples.exclude"), note("dropped_excluded")
            )
            self._withdraw_patients()
        done = {row["sample"] for row in self.audit.dropped}
        if skipped := [name for name in choice.skip if name not in done]:
            self._leave_out(self._named(skipped, "samples.skip"), note("dropped_skipped"))
        for header, wanted in sorted(choice.where.items()):
            self._where(header, wanted)
        tissues = self._tissues()
        if choice.normal == "drop":
            self._leave_out_normals(tissues, settled)
        if self.patients is not None and (once or choice.patient):
            self._one_for_each(self.patients[self.keep].dropna(), (tissues == "later").any(axis=1))
        return self.keep.to_numpy()

    def patient_spellings(self) -> dict[str, str]:
        """Return the first sample that is kept of each patient."""
        if self.patients is None:
            return {}
        first = self.patients[self.keep].dropna().drop_duplicates()
        return dict(zip(first, first.index, strict=True))

    def _leave_out(self, unwanted: pd.Series | np.ndarray, reason: Note) -> None:
        self.audit.drop(self.keep.index[self.keep & unwanted], reason)
        self.keep[unwanted] = False
        if not self.keep.any():
            raise InputError(
                f"No sample is left, as all are {reason}. Widen the choice of samples."
            )

    def _named(self, names: list[str], setting: str) -> np.ndarray:
        """Tell which samples are named, themselves or by their patient."""
        positions = self.index.locate(names)
        found, unknown = np.isin(np.arange(len(self.keep)), positions), positions < 0
        if self.patients is not None and setting != "samples.skip":
            header, typed = str(self.patients.name), pd.Series(names)
            both = typed[~unknown & among(typed, self.patients.dropna())]
            for name, at in zip(both, positions[both.index], strict=True):
                own = among(self.patients, [name])
                if own.any() and not own.iloc[at] and setting == "samples.exclude":
                    raise InputError(
                        f"{self.clinical.name}: {name!r} in `{setting}` is both a sample and, in "
                        f"{header!r}, the patient of other samples. List the samples that you "
                        "mean in `samples.skip`."
                    )
            patients = self.clinical.patients_named(list(typed[unknown]), header, by_sample=False)
            found |= self.patients.map(str.casefold, na_action="ignore").isin(patients).to_numpy()
            unknown &= ~among(typed, patients).to_numpy()
        if unknown.any():
            absent = np.array(names)[unknown]
            self.audit.warnings.append(note("unknown_samples", setting=setting, samples=absent))
        return found

    def _withdraw_patients(self) -> None:
        """Leave out the other samples of each patient who has an excluded one."""
        if self.patients is None:
            return
        names, header = self.study.samples.exclude, str(self.patients.name)
        positions = self.index.locate(names)
        keys = self.patients.map(str.casefold, na_action="ignore")
        patients = self.clinical.patients_named(names, header, by_sample=True)
        patients |= set(keys.iloc[positions[positions >= 0]].dropna())
        if (others := keys.isin(patients) & self.keep).any():
            self.audit.warnings.append(
                note("patients_withdrawn", n=others.sum(), samples=others.index[others])
            )
            self._leave_out(others, note("dropped_withdrawn"))

    def _where(self, header: str, wanted: list[str]) -> None:
        values = self.clinical.column(self.table, header, "samples.where")
        if not (found := matches(values, wanted)).any():
            raise InputError(
                f"No sample is left, as none has {header} {listing(wanted)}; the column holds "
                f"{listing(sorted(values.dropna().unique()))}. Correct `samples.where`."
            )
        typed, distinct = set(values), values.drop_duplicates()
        for value in wanted:
            if value not in typed and not matches(distinct, [value]).any():
                self.audit.warnings.append(
                    note("where_value_absent", variable=header, values=value)
                )
        self._leave_out(~found, note("dropped_where", variable=header))

    def _tissues(self) -> pd.DataFrame:
        """Return the `tissue_kinds` of every column that tells normal tissue from tumours."""
        found = {}
        for header, column in self.table.iloc[:, :_MAX_HEADERS].items():
            key = label_key(str(header))
            certain = re.fullmatch(_TISSUE_TYPE, key)
            if re.fullmatch(r"is(tumou?r|cancer|normal)", key):
                yes, no = ("normal", "tumour") if "normal" in key else ("tumour", "normal")
                words = {"1": yes, "true": yes, "yes": yes, "0": no, "false": no, "no": no}
                kinds = column.astype(str).str.lower().map(words)
                if kinds.count() == column.count():
                    found[header] = kinds.fillna("")
            elif not re.search(_OTHER_TISSUE, key) and (certain or column.nunique() <= _MAX_TYPES):
                kinds = tissue_kinds(column)
                if re.search(r"sampletype(id|code)", key):  # The codes of TCGA's barcodes
                    kinds[pd.to_numeric(column, errors="coerce").between(10, 14)] = "normal"
                # Elsewhere, or without tumours beside it, "normal" may be a subtype or a finding.
                values = set(map(label_key, column.dropna().astype(str).unique()))
                plain = key in ("tissue", "tissuech1", "type") and "normal" in values
                beside, may_be = (kinds == "tumour").any(), re.fullmatch(_MAY_BE_TISSUE, key)
                if (certain or plain or (beside and may_be)) and values.isdisjoint(_PAM50):
                    found[header] = kinds
                elif (kinds == "normal tissue").any() and (beside or may_be):
                    found[header] = kinds.replace({"normal": ""})
        return pd.DataFrame(found, self.table.index).replace({"normal tissue": "normal"})

    def _leave_out_normals(self, tissues: pd.DataFrame, settled: np.ndarray) -> None:
        """Leave out normal tissue, unless the study asks about it or has nothing else."""
        asked = [*self.study.labels, *self.study.samples.where]
        columns = [self.clinical.column(self.table, header, "labels") for header in asked]
        columns += [self.table[CLS_COLUMN]] if self.clinical.has_classes else []
        for column in columns:
            kinds = tissue_kinds(column[self.keep])
            if kinds.str.startswith("normal").any() and kinds.isin(_TUMOURS).any():
                self.audit.note("Samples", note("normals_kept", variable=column.name))
                return
        marks = {
            note("dropped_normal_by", variable=h): kinds == "normal" for h, kinds in tissues.items()
        }
        for reason, normal in marks.items():
            if (self.keep & ~(normal & ~settled)).any():
                self._leave_out(normal & ~settled, reason)
        by_name = samples.named_normal(self.index.names) & ~tissues.isin(_TUMOURS).any(axis=1)
        if (by_name := by_name & self.keep & ~settled).any() and (self.keep & ~by_name).any():
            names = by_name.index[by_name]
            self._require_plainly_normal(names)
            self.audit.warnings.append(note("normals_by_name", n=len(names), samples=names))
            self._leave_out(by_name, note("dropped_normal_name"))

    def _require_plainly_normal(self, names: pd.Index) -> None:
        """Refuse N1 beside T1, which may as well be two centres, unless they share a patient."""
        if not names.str.fullmatch(r"(?i)n[\W_]*\d+").all():
            return
        if self.patients is not None:
            others = self.patients.drop(names).dropna()
            if self.patients[names].isin(others).mean() > 0.5:
                return
        raise InputError(
            f"The samples {listing(names, 4)} may be normal tissue, or a series of tumours. "
            "If they are tumours, set `samples.normal: keep`. If not, list them in `samples.skip`, "
            "or give the clinical table a column `sample_type` that says tumour or normal."
        )

    def _one_for_each(self, patients: pd.Series, later: pd.Series) -> None:
        """Keep each patient's sample with the most assays, and of those a primary tumour."""
        if patients.is_unique:
            return
        if self.study.samples.patient is None:
            self._require_one_person_each(patients[patients.duplicated(keep=False)])
            self.audit.note("Samples", note("patient_column_found", variable=patients.name))
        order = pd.DataFrame({"absent": (~self.present).sum(axis=1), "later": later})
        order = order.loc[patients.index].sort_values(["absent", "later"], kind="stable")
        repeats = order.index[patients[order.index].duplicated()]
        self._leave_out(self.keep.index.isin(repeats), note("dropped_repeat"))

    def _require_one_person_each(self, repeated: pd.Series) -> None:
        """Refuse a column whose values several people share, as when each centre counts from 1."""
        if may_be_categories(repeated):
            raise InputError(
                f"{self.clinical.name}: {repeated.name!r} may name patients or only kinds of them, "
                f"as it holds {listing(repeated.unique(), 4)}. If it names patients, set "
                f"`samples.patient: {repeated.name}`; if not, `samples.patient: none`."
            )
        facts = {"of both sexes": recorded_sex(self.table)}
        for name, endpoint in self.study.endpoints.items():
            status = self.clinical.column(self.table, endpoint.event, f"endpoints.{name}.event")
            facts[f"that differ in {status.name!r}"] = interpret(status)
        for words, fact in facts.items():
            if fact is None:
                continue
            differ = fact[repeated.index].groupby(repeated).nunique() > 1
            if differ.sum() > 1 and differ.mean() > 0.25:
                raise InputError(
                    f"{self.clinical.name}: {differ.sum()} values of {repeated.name!r}, such as "
                    f"{differ.idxmax()!r}, belong to samples {words}. Set `samples.patient` to "
                    "the column that names patients, or to none."
                )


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
