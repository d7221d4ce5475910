"""Assays with a row for each sample and gene: MAF, and cBioPortal's long copy-number table."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from raypipe.data.annotation import spell
from raypipe.data.samples import SampleIndex, parse_barcodes
from raypipe.errors import InputError
from raypipe.io import files
from raypipe.io.audit import Audit
from raypipe.io.delimited import Table, label_key
from raypipe.io.matrix import Matrix
from raypipe.io.tables import find_column, read_columns, to_numbers
from raypipe.notes import note

SAMPLE = ("Tumor_Sample_Barcode", "sample", "sample_id", "patient", "patient_id")
_COLUMNS = {
    "sample": SAMPLE,
    "gene": ("Hugo_Symbol", "gene", "symbol", "gene symbol", "Entrez_Gene_Id"),
    "entrez": ("Entrez_Gene_Id",),
    "effect": ("Variant_Classification", "effect", "consequence"),
    "status": ("Mutation_Status",),
    "value": ("value",),
}
# MAF classes and Sequence Ontology terms that leave the protein as it is.
_SILENT = (
    "silent|synonymous(snv)?|(stop|start)retained|intron|[35](prime)?utr|[35]flank|igr|intergenic"
    "|(up|down)streamgene|rna|lincrna|spliceregion|splicepolypyrimidinetract|maturemirna"
    "|noncoding(transcript)?(exon)?|nmdtranscript|targetedregion"
)
_NOT_SOMATIC = ("germline", "wildtype", "loh")


def is_long(table: Table) -> bool:
    """Tell whether a table has both a column of samples and a column of genes."""
    return all(find_column(table.columns, _COLUMNS[key]) for key in ("sample", "gene"))


def _read(table: Table, keys: list[str], required: list[str]) -> pd.DataFrame:
    wanted = {key: _COLUMNS[key] for key in keys}
    if find_column(table.columns, _COLUMNS["gene"][:-1]):
        wanted["entrez"] = _COLUMNS["entrez"]
    rows = read_columns(table, wanted, required=required)
    rows = rows.reindex(columns=[*keys, "entrez"], fill_value="")
    # Files joined end to end repeat their header.
    return rows[(rows["sample"] != "") & (rows["sample"] != find_column(table.columns, SAMPLE))]


def _grid(name: str, rows: pd.DataFrame, samples: pd.Index, fill: float) -> tuple[Matrix, tuple]:
    """Return an empty matrix for the genes of `rows`, and the cell of each row."""
    codes = rows.groupby(["gene", "entrez"], sort=False).ngroup().to_numpy()
    genes = rows[["gene", "entrez"]].drop_duplicates()
    files.require_size(name, len(genes), len(samples))
    matrix = Matrix(
        name,
        rows=pd.Index(genes["gene"]),
        columns=samples,
        values=np.full((len(genes), len(samples)), fill, np.float32),
        second_names=pd.Index(genes["entrez"]),
        features_in_rows=True,
    )
    return matrix, (codes, samples.get_indexer(pd.Index(rows["sample"])))


def read_long_values(table: Table) -> Matrix:
    """Spread a table of sample, gene and value. A pair that is not listed is a gap."""
    keys = ["sample", "gene", "value"]
    rows = _read(table, keys, keys)
    rows["value"] = to_numbers(rows["value"], table.name)
    rows = rows.groupby(["sample", "gene", "entrez"], as_index=False)[["value"]].mean()
    if np.isinf(rows["value"]).any():
        raise InputError(f"{table.name}: a value is infinite. Leave the cell empty.")
    matrix, cells = _grid(table.name, rows, pd.Index(rows["sample"].unique()), np.nan)
    matrix.values[cells] = rows["value"]
    return matrix


def read_maf(table: Table, sequenced: Sequence[str] | None) -> Matrix:
    """Return which genes have a somatic variant that changes the protein.

    A sample counts as sequenced if it has any row, even a silent one, or is in `sequenced`.
    """
    keys = ["sample", "gene", "effect", "status"]
    rows = _read(table, keys, required=keys[: 2 if len(table.columns) == 2 else 3])
    samples = pd.Index(rows["sample"].unique())
    if sequenced:
        samples = samples.append(_not_among(pd.Index(sequenced).unique(), samples))
    silent = list(filter(_is_silent, rows["effect"].unique()))
    somatic = ~rows["status"].str.lower().isin(_NOT_SOMATIC)
    named = ~rows["gene"].str.lower().isin(["", "unknown", "."]) | ~rows["entrez"].isin(["", "0"])
    kept = rows[~rows["effect"].isin(silent) & somatic & named]
    if kept.empty:
        raise InputError(f"{table.name}: no variant changes a protein. Remove this assay.")
    matrix, cells = _grid(table.name, kept.replace({"gene": {"Unknown": ""}}), samples, 0)
    matrix.values[cells] = 1
    matrix.notes.append(note("variants_counted", n=len(kept), total=len(rows)))
    return matrix


def _is_silent(effect: str) -> bool:
    terms = (label_key(term).removesuffix("variant") for term in re.split("[&,;]", effect))
    return all(re.fullmatch(_SILENT, term) for term in terms)


def _not_among(names: pd.Index, present: pd.Index) -> pd.Index:
    """Return the names that are no other spelling of one that is present."""
    known = parse_barcodes(present)
    index = SampleIndex(pd.Index(known["sample"].unique()))
    seen = pd.MultiIndex.from_arrays([index.locate(present), known["rank"]])
    given = pd.MultiIndex.from_arrays([index.locate(names), parse_barcodes(names)["rank"]])
    bare = names.str.count(r"[-._]") == 2  # A patient's barcode stands for any of their tumours.
    return names[~(given.isin(seen) | (bare & (given.get_level_values(0) >= 0)))]


def mask_panels(
    matrix: Matrix,
    panels: Mapping[str, Sequence[str]],
    sample_panels: Mapping[str, str],
    audit: Audit,
) -> None:
    """Turn the zeros of genes that a sample's panel did not cover into gaps."""
    if unknown := set(sample_panels.values()) - panels.keys():
        audit.warnings.append(note("panel_unknown", file=matrix.name, values=sorted(unknown)))
    if not sample_panels:
        return
    genes, panel_of = spell(matrix.rows), matrix.columns.map(dict(sample_panels))
    for panel, covered in panels.items():
        cells = np.ix_(~genes.isin(spell(covered)).to_numpy(), panel_of == panel)
        matrix.values[cells] = np.where(matrix.values[cells] == 0, np.nan, matrix.values[cells])
