"""Choose the reader for an assay's file, and decide whether its features are rows or columns."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import pandas as pd

from raypipe.config.kinds import KINDS
from raypipe.config.study import AssayInput, Inputs
from raypipe.data import mutations as long_tables
from raypipe.data import segments
from raypipe.data.annotation import ENSEMBL, Annotation, spell
from raypipe.data.samples import loose_keys, parse_barcodes
from raypipe.errors import InputError
from raypipe.io import files
from raypipe.io import matrix as annotated
from raypipe.io.audit import Audit
from raypipe.io.delimited import Table, label_key
from raypipe.io.matrix import FEATURE_HEADERS, SAMPLE_HEADERS, Matrix, from_frame, from_table
from raypipe.io.tables import Sheet, find_column, frame_table, load_frame, open_table
from raypipe.notes import listing, note

_FEATURE = (
    rf"(?i){ENSEMBL}.*|ENST\d{{11}}.*|cg\d{{8}}.*|(?:[a-z]{{3}}[-._])?(?:mir|let)[-._]?\d.*"
    r"|MIMAT\d+|.+_at|ILMN_\d+|A_\d\d_P\d+|(?:\d\d?|[XY])[pq]\d\d.*|chr\w+[:_]\d.*|.+\|\d+"
    r"|(?:gene|feature|feat|probe|protein|metabolite|mirna|cpg)[-._ ]?\d+"
)
_SAMPLE = r"(?i)(?:sample|patient|subject|subj|case|tumou?r|pt|GSM|SRR|ACH)[-._ ]?\d+.*"
_SHORT_SAMPLE = r"[SP][-._]?\d{1,4}"
# Large gene families and well-known genes: any sizeable list of symbols holds some of them.
_SYMBOL = (
    r"(?:ZNF|KRT|TMEM|CCDC|CXCL|CCL|MMP|RP[LS]|FGFR?|WNT|SOX|CDK|MAPK|LINC|ITG[AB]|HOX[A-D]|S100A"
    r"|FOX[A-Z]|IGFBP|CASP|SMAD|STAT|NOTCH|ERBB|BRCA|AKT|MUC)\d+[A-Z]?|(?:SLC|COL)\d+A\d+"
    r"|C\d+orf\d+|TP53|[KNH]RAS|BRAF|EGFR|PTEN|PIK3CA|MYC|APC|RB1|ESR1|CDKN[12][AB]|GAPDH|ACTB|TTN"
)
_PROBE = 2_000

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
    study: Inputs, annotation: Annotation, audit: Audit, *, needs_genes: bool
) -> dict[str, Matrix]:
    """Read every assay, in the order of their names, and audit what the readers noticed."""
    matrices = {}
    for name, spec in sorted(study.assays.items()):
        matrices[name] = matrix = read_assay(name, spec, annotation, audit, needs_genes=needs_genes)
        for finding in matrix.notes:
            audit.note("Assays", note("about_assay", assay=name, finding=finding))
        audit.warnings += matrix.warnings
    return matrices


def read_assay(
    name: str, spec: AssayInput, annotation: Annotation, audit: Audit, *, needs_genes: bool
) -> Matrix:
    """Read one assay, whatever its format."""

    def by_columns(table: Table) -> Matrix | None:
        if KINDS[spec.kind].segmented and segments.is_segments(table):
            return segments.read_segments(
                table, annotation, genome=spec.genome, needs_genes=needs_genes
            )
        if KINDS[spec.kind].binary and (
            long_tables.is_long(table) or files.extension(spec.path) == ".maf"
        ):
            return long_tables.read_maf(table, read_names(spec.sequenced, audit))
        if long_tables.is_long(table):
            return long_tables.read_long_values(table)
        if find_column(table.columns, ["tpm_unstranded"]):
            raise InputError(
                f"{table.name}: this GDC file holds one sample. Join the `unstranded` column of "
                "every sample's file into one matrix, or take the cohort's matrix from Xena."
            )
        return None

    if files.extension(spec.path) in annotated.EXTENSIONS:
        modality = spec.modality or name
        matrix = annotated.read_annotated(spec.path, modality=modality, layer=spec.layer)
    elif (frame := load_frame(spec.path)) is not None:
        source = files.describe(spec.path, unnamed=f"the data frame of {name}")
        matrix = by_columns(frame_table(frame, source)) or from_frame(frame, source)
    else:
        with open_table(spec.path, sheet=Sheet(spec.sheet, name, must_be_alone=True)) as table:
            matrix = by_columns(table) or from_table(table)
    audit.record(spec.path, name=matrix.name)
    if spec.orientation != "auto":
        matrix = replace(matrix, features_in_rows=spec.orientation == "features_in_rows")
    return matrix
