"""Deciding from its identifiers whether a matrix has its features in rows or in columns."""

from collections.abc import Callable, Mapping

import pandas as pd

from raypipe.data.audit import listing
from raypipe.data.genes import ENSEMBL, spell
from raypipe.data.layout import label_key
from raypipe.data.matrix import FEATURE_HEADERS, SAMPLE_HEADERS, Matrix
from raypipe.data.samples import loose_keys, parse_barcodes
from raypipe.errors import InputError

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
