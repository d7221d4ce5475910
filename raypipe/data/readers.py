"""Choose the reader for an assay's file, and decide whether its features are rows or columns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from raypipe.config.kinds import KINDS
from raypipe.config.study import AssayInput, Inputs
from raypipe.data import mutations, segments
from raypipe.data.annotation import ENSEMBL, Annotation, spell
from raypipe.data.measurements import best_measure, split_header
from raypipe.data.samples import loose_keys, parse_barcodes
from raypipe.errors import InputError
from raypipe.io import files, gdc, r_objects
from raypipe.io import matrix as annotated
from raypipe.io.audit import Audit
from raypipe.io.delimited import Table, label_key
from raypipe.io.matrix import FEATURE_HEADERS, SAMPLE_HEADERS, Matrix, from_table, tidy
from raypipe.io.parallel import Spread, Together, each, in_turn
from raypipe.io.tables import (
    Sheet,
    collect,
    find_column,
    frame_table,
    open_table,
    to_numbers,
)
from raypipe.notes import listing, note

_FEATURE = (
    rf"(?i){ENSEMBL}.*|ENST\d{{11}}.*|cg\d{{8}}.*|(?:[a-z]{{3}}[-._])?(?:mir|let)[-._]?\d.*"
    r"|MIMAT\d+|.+_at|ILMN_\d+|A_\d\d_P\d+|(?:\d\d?|[XY])[pq]\d\d.*|chr\w+[:_]\d.*|.+\|\d+"
    r"|[A-Z][\w.@-]* ?\(\d+\)|.+[_.:(]ENSG\d{11}.*|.+\.\.\d+\."
    r"|(?:gene|feature|feat|probe|protein|metabolite|mirna|cpg)[-._ ]?\d+"
)
_SAMPLE = r"(?i)(?:sample|patient|subject|subj|case|tumou?r|pt|GSM|SRR|ACH)[-._ ]?\d+.*"
_TOOL_COLUMN = r"(?i).*(LFQ|reporter).intensity.*|.*(detection.p.?val|AVG_Beta|AVG_Signal).*"
_SHORT_SAMPLE = r"[SP][-._]?\d{1,4}"
# Large gene families and well-known genes: any sizeable list of symbols holds some of them.
_SYMBOL = (
    r"(?:ZNF|KRT|TMEM|CCDC|CXCL|CCL|MMP|RP[LS]|FGFR?|WNT|SOX|CDK|MAPK|LINC|ITG[AB]|HOX[A-D]|S100A"
    r"|FOX[A-Z]|IGFBP|CASP|SMAD|STAT|NOTCH|ERBB|BRCA|AKT|MUC)\d+[A-Z]?|(?:SLC|COL)\d+A\d+"
    r"|C\d+orf\d+|TP53|[KNH]RAS|BRAF|EGFR|PTEN|PIK3CA|MYC|APC|RB1|ESR1|CDKN[12][AB]|GAPDH|ACTB|TTN"
)
_PROBE = 2_000
# Headers of a table with a row for each sample and feature.
_LONG_SAMPLE = ("Tumor_Sample_Barcode", *SAMPLE_HEADERS, "run", "ModelID", "DepMap_ID", "cell line")
_LONG_FEATURE = (
    *FEATURE_HEADERS,
    "variable",
    "analyte",
    "marker",
    "antibody",
    "compound",
)
_LONG_ASSAY = ("view", "assay", "modality", "omic", "omics", "data type", "measure")
_LONG_PART = (*_LONG_ASSAY, "time point", "visit")

Share = Callable[[pd.Index], float]


def _like(pattern: str) -> Share:
    return lambda labels: float(labels.str.fullmatch(pattern).sum() / len(labels))


def _among(known: pd.Index) -> Share:
    return lambda labels: float(loose_keys(labels).isin(known).mean())


def _known_genes(genes: pd.Index, *, plain: bool) -> Share:
    """Count names such as 1001 or C3 only if `plain`: they may as well be samples."""

    def share(labels: pd.Index) -> float:
        names = spell(labels)
        return float((names.isin(genes) & (plain | ~names.str.fullmatch(r"[A-Z]?\d+"))).mean())

    return share


def _favours_rows(matrix: Matrix, share: Share, least: float) -> bool | None:
    """Tell which axis has clearly more of some kind of label, if either has."""
    rows, columns = (
        share(labels.sort_values()[:: max(1, len(labels) // _PROBE)])
        for labels in (matrix.rows[:50_000], matrix.columns[:50_000])
    )
    if max(rows, columns) < least or max(rows, columns) < 4 * min(rows, columns):
        return None
    return rows > columns


def _decide(matrix: Matrix, clues: list[tuple[Share, float, bool]]) -> bool | None:
    """Follow the first clue that speaks: a share, its threshold, and whether it finds features."""
    for share, least, finds_features in clues:
        if (rows := _favours_rows(matrix, share, least)) is not None:
            return rows == finds_features
    return None


def orient(
    matrices: Mapping[str, Matrix], genes: pd.Index, patients: Callable[[], pd.Index]
) -> dict[str, Matrix]:
    """Return every matrix with its features in rows.

    `genes` are identifiers known from gene sets and tables; `patients` returns the names that a
    clinical table holds, and is called only if the matrices do not settle the matter.
    """
    own: list[tuple[Share, float, bool]] = [
        (lambda labels: float(parse_barcodes(labels)["barcode"].mean()), 0.3, False),
        (_like(_FEATURE), 0.3, True),
        (_like(_SAMPLE), 0.5, False),
        (_like(_SYMBOL), 0.02, True),
        (_like(_TOOL_COLUMN), 0.1, False),
        (_known_genes(genes, plain=False), 0.05, True),
    ]
    verdicts = {
        name: _decide(matrix, own) if matrix.features_in_rows is None else matrix.features_in_rows
        for name, matrix in matrices.items()
    }

    def samples_of(name: str) -> pd.Index:
        return matrices[name].columns if verdicts[name] else matrices[name].rows

    for name in sorted(name for name in matrices if verdicts[name] is None):
        matrix, corner = matrices[name], label_key(matrices[name].corner)
        others = [other for other in matrices if other != name]
        settled = [samples_of(other) for other in others if verdicts[other] is not None]
        known = loose_keys(pd.Index([], dtype=object).append([*settled, patients()]))
        verdict = _decide(matrix, [(_among(known), 0.3, False)])
        if verdict is None and corner in FEATURE_HEADERS + SAMPLE_HEADERS:
            verdict = corner in FEATURE_HEADERS
        if verdict is None:
            axes = [axis for o in others for axis in (matrices[o].rows, matrices[o].columns)]
            shared = loose_keys(pd.Index([], dtype=object).append(axes))
            verdict = _decide(
                matrix,
                [
                    (_like(_SHORT_SAMPLE), 0.9, False),
                    (_among(shared), 0.3, False),
                    (_known_genes(genes, plain=True), 0.7, True),
                ],
            )
        if verdict is None:
            raise InputError(
                f"{matrix.name}: its orientation is ambiguous, as the samples could be the rows "
                f"({listing(matrix.rows, 3)}) or the columns ({listing(matrix.columns, 3)}). Set "
                f"`assays.{name}.orientation` to features_in_rows or samples_in_rows."
            )
        verdicts[name] = verdict
    return {name: m if verdicts[name] else m.transposed() for name, m in matrices.items()}


def read_names(given: list[str] | files.Source | None, audit: Audit) -> list[str] | None:
    """Return a list of names, which may be the first column of a file."""
    if isinstance(given, pd.DataFrame):
        raise InputError("Give a list of names or a file, not a data frame.")
    if not isinstance(given, str):
        return given
    lines = pd.Series(files.read_text(given, limit=32 * 2**20).split("\n"))
    audit.record(given)
    ends = '"\t,;' if files.extension(given) == ".csv" else '"\t'
    cells = lines.str.extract(f'^ *(?:"([^"]*)"|([^{ends}]*))').fillna("")
    names = [name for name in (cells[0] + cells[1]).str.strip() if name]
    return names[1:] if names and label_key(names[0]) in FEATURE_HEADERS + SAMPLE_HEADERS else names


def read_assays(
    study: Inputs,
    annotation: Annotation,
    audit: Audit,
    *,
    needs_genes: bool,
    spread: Spread = map,
    together: Together = in_turn,
) -> dict[str, Matrix]:
    """Read every assay, in the order of their names, and audit what the readers noticed."""

    def read(name: str) -> Matrix:
        own = audits[name]
        matrix = _read_assay(name, study.assays[name], annotation, own, needs_genes, spread)
        for finding in matrix.notes:
            own.note("Assays", note("about_assay", assay=name, finding=finding))
        own.warnings += matrix.warnings
        return matrix

    with audit.divided(names := sorted(study.assays)) as audits:
        # Segments may make the annotation fetch a table, so all but one such assay must wait.
        later = [name for name in names if KINDS[study.assays[name].kind].segmented][1:]
        matrices = each(together, read, (name for name in names if name not in later))
        return {name: read(name) if name in later else matrices[name] for name in names}


def _read_assay(
    name: str,
    spec: AssayInput,
    annotation: Annotation,
    audit: Audit,
    needs_genes: bool,
    spread: Spread,
) -> Matrix:
    """Read one assay, whatever its format."""
    traits, extension = KINDS[spec.kind], files.extension(spec.path)
    source = files.describe(spec.path, unnamed=f"the data frame of {name}")

    def by_columns(table: Table, sequenced: Sequence[str] = ()) -> Matrix | None:
        if traits.segmented and segments.is_segments(table):
            return segments.read_segments(
                table,
                annotation,
                genome=spec.genome,
                needs_genes=needs_genes,
                unlisted=spec.unlisted,
            )
        if (long := _long_columns(table, spec)) is not None:
            return _read_long(name, spec, table, long)
        if traits.binary and (mutations.is_long(table) or extension == ".maf"):
            listed = [*sequenced, *(read_names(spec.sequenced, audit) or [])]
            return mutations.read_maf(table, listed, spec.variants)
        if mutations.is_long(table):
            raise InputError(
                f"{table.name}: it has a row for each sample and gene, but which of its columns "
                f"({listing(table.columns, 12)}) holds the values? Name it in "
                f"`assays.{name}.measure`."
            )
        if (
            all(find_column(table.columns, [header]) for header in ("File Name", "Data Type"))
            and extension
        ):
            return by_sheet(files.parent(spec.path), spec.path)
        if find_column(table.columns, ["tpm_unstranded"]):
            raise InputError(
                f"{table.name}: this is one sample's file from the GDC. Give the folder that holds "
                "every sample's file and the sample sheet."
            )
        return None

    def by_frame(frame: pd.DataFrame, sequenced: Sequence[str] = ()) -> Matrix:
        table = frame_table(frame, source)
        return by_columns(table, sequenced) or from_table(table)

    def by_sheet(folder: str, sheet: files.Source | None) -> Matrix:
        download = gdc.find_download(folder, name, spec.kind, sheet)
        if download.has_records:
            matrix = by_frame(gdc.stack_records(download), download.origins.index.tolist())
        else:
            matrix = gdc.join_values(download, spec.measure)
        return replace(matrix, name=source, origins=download.origins, measure_chosen=True)

    if extension in annotated.EXTENSIONS:
        modality = spec.modality or name
        matrix = annotated.read_annotated(spec.path, modality=modality, layer=spec.layer)
    elif extension in r_objects.EXTENSIONS:
        found = r_objects.read_values(spec.path, wanted=spec.object, hint=name, layer=spec.layer)
        matrix = by_frame(found.frame)
        if found.layer is not None:
            matrix = replace(matrix, features_in_rows=True)
            matrix.notes.append(note("layer_read", values=found.layer))
    elif files.is_folder(spec.path):
        matrix = by_sheet(spec.path, spec.sample_sheet)
        if spec.sample_sheet is not None:
            audit.record(spec.sample_sheet)
    elif isinstance(spec.path, pd.DataFrame):
        matrix = by_frame(spec.path)
    else:
        with open_table(spec.path, sheet=Sheet(spec.sheet, name, must_be_alone=True)) as table:
            matrix = by_columns(table) or from_table(table, spread=spread)
    audit.record(spec.path, name=matrix.name)
    if spec.orientation != "auto" and not matrix.measure_chosen:
        matrix = replace(matrix, features_in_rows=spec.orientation == "features_in_rows")
    return matrix


def _long_columns(table: Table, spec: AssayInput) -> dict[str, str] | None:
    """Return the headers of ``sample``, ``feature`` and ``value``, if the table may be long."""
    headers = [header for header in table.columns if header]
    binary = KINDS[spec.kind].binary
    if len(headers) > (4 if binary else 100):
        return None
    sample = find_column(headers, _LONG_SAMPLE)
    feature = find_column(headers, ["Assay"] if "OlinkID" in headers else _LONG_FEATURE)
    rest = [header for header in headers if header not in (sample, feature)]
    value = find_column(rest, [spec.measure] if spec.measure else ["value", "mutated"])
    if value is None and not binary:
        if spec.measure is None and (measures := [h for h in rest if not split_header(h)[0]]):
            value = best_measure(measures, spec)
        elif sample and feature and len(rest) == 1:
            value = rest[0]
    if value and len(headers) == 3 and not (sample and feature):
        names = [header for header in headers if header != value]
        feature, sample = reversed(names) if names[0] == sample or names[1] == feature else names
    if not (sample and feature and value):
        return None
    second = find_column(set(rest) - {value}, ["Entrez_Gene_Id", "gene_id"])
    part = find_column(set(rest) - {value}, _LONG_PART)
    found = {"sample": sample, "feature": feature, "value": value, "second": second, "part": part}
    return {key: header for key, header in found.items() if header is not None}


def _read_long(name: str, spec: AssayInput, table: Table, headers: Mapping[str, str]) -> Matrix:
    """Spread a table with a row for each sample and feature. A pair that is absent is a gap."""
    at = {table.columns.index(header): key for key, header in headers.items()}
    rows = collect(table, dict(sorted(at.items())))
    labelled = label_key(headers["sample"]) in map(label_key, _LONG_SAMPLE)
    repeats = [len(rows) / rows[key].nunique() for key in ("sample", "feature")]
    if sum(map(bool, table.columns)) == 3 and (repeats[0] == 1 if labelled else min(repeats) < 2):
        # A matrix, if a narrow one
        return from_table(frame_table(rows.rename(columns=headers), table.name))
    # Files joined end to end repeat their header.
    rows = rows[~rows["sample"].isin(["", headers["sample"]])]
    if "part" in rows:
        parts = rows["part"].unique()
        wanted = find_column(parts, [spec.modality or name])
        pairs = rows.drop_duplicates(["sample", "feature", "part"])
        several = len(parts) > 1 and find_column([headers["part"]], _LONG_ASSAY)
        if wanted is not None:
            rows = rows[rows["part"] == wanted]
        elif spec.modality or several or pairs.duplicated(["sample", "feature"]).any():
            raise InputError(
                f"{table.name}: its column {headers['part']!r} divides it into {listing(parts)}. "
                f"Set `assays.{name}.modality` to one of them."
            )
    numbers = to_numbers(rows["value"].rename(headers["value"]), table.name)
    keys = rows[[key for key in ("feature", "second") if key in rows]]
    features = keys.drop_duplicates()
    columns, samples = pd.factorize(rows["sample"])
    files.require_size(table.name, len(features), len(samples))
    cells = keys.groupby(list(keys), sort=False).ngroup().to_numpy() * len(samples) + columns
    means = pd.Series(numbers).groupby(cells).mean()
    # A list of mutated genes leaves out the others.
    absent = 0 if KINDS[spec.kind].binary and (means > 0).all() else np.nan
    values = np.full((len(features), len(samples)), absent, np.float32)
    with np.errstate(over="ignore"):
        values.flat[means.index] = means
    notes = [note("long_table_read", variable=headers["value"], n=len(rows) - len(means))]
    return tidy(
        Matrix(
            table.name,
            rows=pd.Index(features["feature"]),
            columns=samples,
            values=values,
            corner=headers["feature"],
            second_names=pd.Index(features["second"]) if "second" in features else None,
            features_in_rows=True if labelled else None,
            measure_chosen=labelled,
            notes=notes,
        )
    )
