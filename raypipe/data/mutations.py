"""Mutations: lists of variants such as a MAF, and what a sample was not sequenced for."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa

from raypipe.config.study import AssayInput
from raypipe.data.annotation import CHROMOSOME, GeneIndex
from raypipe.data.cohort import VARIANT_CLASSES
from raypipe.data.samples import SampleIndex, parse_barcodes
from raypipe.errors import InputError
from raypipe.io import files
from raypipe.io.audit import Audit
from raypipe.io.delimited import Table, label_key
from raypipe.io.matrix import Matrix
from raypipe.io.numbers import is_missing
from raypipe.io.tables import find_column, read_columns
from raypipe.notes import listing, note

SAMPLE = (
    "Tumor_Sample_Barcode", "sample", "sample_id", "patient", "patient_id", "sample name",
    "tumor_sample", "ModelID", "DepMap_ID", "icgc_donor_id", "case_id",
)  # fmt: skip
_ANNOVAR = ("refGene", "refGeneWithVer", "ensGene", "knownGene")
_SYMBOL = (
    "Hugo_Symbol", "symbol", "gene symbol", "gene name", "gene", "ANN[0].GENE", "ANN[*].GENE",
    *(f"Gene.{table}" for table in _ANNOVAR), "gene_affected",
)  # fmt: skip
_COLUMNS = {
    "sample": SAMPLE,
    "gene": (*_SYMBOL, "Entrez_Gene_Id"),
    "entrez": ("Entrez_Gene_Id",),
    "effect": (
        "Variant_Classification", "effect", "consequence", "consequence_type", "mutation type",
        "mutation description", "VariantInfo", "ANN[0].EFFECT", "ANN[*].EFFECT", "ExonicFunc",
        *(f"ExonicFunc.{table}" for table in _ANNOVAR),
    ),
    "region": ("Func", *(f"Func.{table}" for table in _ANNOVAR)),
    "status": ("Mutation_Status",),
    "validation": ("Validation_Status",),
    "filter": ("FILTER", "filters", "vcf_filter", "judgement"),
    "panel": ("SEQ_ASSAY_ID", "gene_panel", "panel"),
    "chr": CHROMOSOME,
    "start": ("Start_Position", "start", "pos", "position", "chromosome_start"),
    "allele": ("Tumor_Seq_Allele2", "alt", "mutated_to_allele"),
}  # fmt: skip
# The terms of MAF, Sequence Ontology, ANNOVAR, SnpEff and COSMIC, as `label_key` spells them. The
# first pattern that is found in a term decides, and "" means that the protein is left as it is.
_CLASSES = {
    "": "silent|(?<!non)synon|retained|intron|utr|flank|^igr$|in(ter|tra)genic|(up|down)stream"
    "|^(l|li)?n?c?rna|mirna|noncoding|nmdtranscript|splice.*(region|tract|5thbase|branch)"
    "|targetedregion|regulatory|promoter|enhancer|^tf|motif|^(exon|transcript|gene)(variant)?$"
    "|sequencefeature|startgained|pseudogene|^(wt|wildtype|nomutation|notmutated)$",
    "In-frame": "inframe|nonframeshift|codon(ins|del|changeplus)",
    "Frameshift": "frameshift|^fs",
    "Nonsense": "nonsense|stopgain",
    "Splice site": "splic",
    "Missense": "missense|nonsynon",
    "Other": "stop|start|initiator|exon|ablation|proteinaltering|codingsequence|truncat|fusion"
    "|indel|insertion|deletion|complex|multihit|^mut",
}
_UNRECOGNISED = "Unrecognised"
_NOT_SOMATIC = ("germline", "wildtype", "loh", "uncalled", "posttranscriptionalmodification")
_REFUTED = ("invalid", "wildtype", "redacted")
# MC3 marks every call of an amplified sample as wga, and MuSE grades those that pass in tiers.
_PASSED = r"(pass(ed)?|keep|ok|(native)?wga(mix)?|tier[1-4])*"
_WHOLE_EXOME = r"(?i)W[EXG]S|exome|genome|^(NA)?$"
MIN_TYPICAL_BURDEN = 10


@dataclass(frozen=True)
class VariantMatrix(Matrix):
    """A matrix of mutated genes that was made from a list of variants.

    `variants` has those that count, as ``sample``, ``row`` and ``variant_class``.
    `sample_panels` has each sample's panel, if the list names several.
    """

    variants: pd.DataFrame = field(default_factory=pd.DataFrame)
    sample_panels: Mapping[str, str] = field(default_factory=dict)

    def without_rows(self, unwanted: np.ndarray) -> Self:
        """Return the matrix without some rows, and without their variants."""
        kept = self.variants[~unwanted[self.variants["row"]]]
        variants = kept.assign(row=(np.cumsum(~unwanted) - 1)[kept["row"]])
        return replace(super().without_rows(unwanted), variants=variants)


def is_long(table: Table) -> bool:
    """Tell whether a table has both a column of samples and a column of genes."""
    return all(find_column(table.columns, _COLUMNS[key]) for key in ("sample", "gene"))


def read_maf(table: Table, sequenced: Sequence[str] | None, variants: str = "passed") -> Matrix:
    """Return which genes have a somatic variant that changes the protein.

    A sample counts as sequenced if it has any row, even one without a variant, or is in
    `sequenced` or in the file's own ``#sequenced_samples`` line.
    """
    wanted = _COLUMNS if find_column(table.columns, _SYMBOL) else _COLUMNS | {"entrez": ()}
    classless = len(table.columns) == 2 or find_column(table.columns, _COLUMNS["region"])
    rows = read_columns(
        table, wanted, required=["sample", "gene", "effect"][: 2 if classless else 3]
    )
    rows = rows.reindex(columns=list(_COLUMNS), fill_value="")
    # Files joined end to end repeat their header.
    rows = rows[~rows["sample"].isin(["", find_column(table.columns, SAMPLE)])].copy()
    for key in ("gene", "entrez", "effect", "region", "filter"):
        rows[key] = rows[key].where(~is_missing(pa.array(rows[key], pa.string())), "")
    samples = pd.Index(rows["sample"].unique())
    lines = (re.split(r"[:\s]+", " ".join(cells).strip()) for cells in table.preamble)
    listed = [name for words in lines if words[0] == "#sequenced_samples" for name in words[1:]]
    if listed := [*(sequenced or ()), *listed]:
        samples = samples.append(_not_among(pd.Index(listed).unique(), samples))
    panel_of = rows[rows["panel"] != ""].groupby("sample")["panel"].first()
    several_panels = rows["panel"].nunique() > 1

    # ANNOVAR leaves the effect empty outside exons, and may follow a gene with others.
    effects = rows["effect"].where(rows["effect"] != "", rows["region"])
    rows["gene"] = _by_value(rows["gene"], lambda gene: re.split(r"\s*[;,(]", gene)[0])
    rows["variant_class"] = _by_value(effects, variant_class) if effects.any() else "Other"
    rows = rows[(rows["gene"] != "") | ~rows["entrez"].isin(["", "0"])]
    failed = ~_by_value(rows["filter"], label_key).str.fullmatch(_PASSED) & (variants == "passed")
    if failed.all() and len(rows):
        raise InputError(
            f"{table.name}: no call passed its FILTER ({listing(rows['filter'].unique(), 3)}). To "
            "count them all, set the assay's `variants: all`."
        )
    kept = rows[
        (rows["variant_class"] != "")
        & ~failed
        & ~_by_value(rows["status"], label_key).isin(_NOT_SOMATIC)
        & ~_by_value(rows["validation"], label_key).isin(_REFUTED)
    ]
    if kept.empty:
        raise InputError(f"{table.name}: no variant changes a protein. Remove this assay.")

    notes = [note("variants_counted", n=len(kept), total=len(rows))]
    if failed.any():
        notes.append(
            note("variants_failed", n=failed.sum(), values=sorted(set(rows["filter"][failed])))
        )
    unknown = effects[kept.index[kept["variant_class"] == _UNRECOGNISED]]
    warning = note("variant_classes_unknown", n=len(unknown), values=sorted(set(unknown)))

    genes = kept[["gene", "entrez"]].drop_duplicates()
    files.require_size(table.name, len(genes), len(samples))
    values = np.zeros((len(genes), len(samples)), np.float32)
    kept = kept.assign(row=kept.groupby(["gene", "entrez"], sort=False).ngroup())
    values[kept["row"], samples.get_indexer(pd.Index(kept["sample"]))] = 1
    return VariantMatrix(
        table.name,
        pd.Index(genes["gene"]),
        samples,
        values,
        second_names=pd.Index(genes["entrez"]),
        features_in_rows=True,
        notes=notes,
        warnings=[warning] if len(unknown) else [],
        variants=_distinct(kept),
        sample_panels=dict(panel_of) if several_panels else {},
    )


def _by_value(column: pd.Series, function: Callable[[str], str]) -> pd.Series:
    codes, values = pd.factorize(column)
    return pd.Series(np.array([function(value) for value in values], object)[codes], column.index)


def variant_class(effect: str) -> str:
    """Return the most disruptive class among an effect's terms, or "" if all are harmless."""
    found = {
        next((name for name, rule in _CLASSES.items() if re.search(rule, term)), _UNRECOGNISED)
        for term in map(label_key, re.split("[&,;|+/]", effect))
        if term
    }
    return next((name for name in (*VARIANT_CLASSES, _UNRECOGNISED) if name in found), "")


def _distinct(rows: pd.DataFrame) -> pd.DataFrame:
    """Return each variant once, though a file may list it for every transcript."""
    classes = rows["variant_class"].replace(_UNRECOGNISED, "Other")
    rows = rows.assign(variant_class=classes, rank=pd.Index(VARIANT_CLASSES).get_indexer(classes))
    rows = rows.sort_values("rank", kind="stable")
    repeats = rows.duplicated(["sample", "row", "chr", "start", "allele"]) & (rows["start"] != "")
    return rows.loc[~repeats, ["sample", "row", "variant_class"]]


def cohort_variants(
    matrix: VariantMatrix, names: pd.Series, columns: pd.Series, features: pd.Series
) -> pd.DataFrame:
    """Return `Assay.variants`, given the name of each row and the column of each sample."""
    variants = matrix.variants
    samples = variants["sample"].map(dict(zip(matrix.columns[columns], columns.index, strict=True)))
    at = pd.Index(features).get_indexer(pd.Index(names.reindex(variants["row"])))
    found = variants[["variant_class"]].assign(sample=samples, feature=at)
    order = ["sample", "feature", "variant_class"]
    return found.loc[samples.notna() & (at >= 0), order].sort_values(order, ignore_index=True)


def _not_among(names: pd.Index, present: pd.Index) -> pd.Index:
    """Return the names that are no other spelling of one that is present."""
    known = parse_barcodes(present)
    index = SampleIndex(pd.Index(known["sample"].unique()))
    seen = pd.MultiIndex.from_arrays([index.locate(present), known["rank"]])
    given = pd.MultiIndex.from_arrays([index.locate(names), parse_barcodes(names)["rank"]])
    bare = names.str.count(r"[-._]") == 2  # A patient's barcode stands for any of their tumours.
    return names[~(given.isin(seen) | (bare & (given.get_level_values(0) >= 0)))]


def mask_unsequenced(
    name: str, spec: AssayInput, sequenced: Sequence[str] | None, matrix: Matrix, audit: Audit
) -> None:
    """Turn into gaps the columns of zeros that stand for samples which were not sequenced.

    Where tumours have few mutations, some have none, about as often as they have one or two. Blank
    columns that far outnumber those, in a cohort whose tumours have many, were filled in.
    One tumour in a hundred may be too impure to show any.
    """
    values = matrix.values[:]
    burden = (values > 0).sum(axis=0)
    blank = (burden == 0) & ~np.isnan(values).all(axis=0)
    if isinstance(matrix, VariantMatrix) or spec.blank_samples == "wild_type" or not blank.any():
        return
    typical = np.median(burden[burden > 0]) if burden.any() else 0
    if sequenced:
        blank &= matrix.columns.isin(_not_among(matrix.columns, pd.Index(sequenced)))
    elif spec.blank_samples == "auto":
        excess = blank.sum() > max(3 * np.isin(burden, (1, 2)).sum(), len(burden) / 100)
        blank &= excess and (typical >= MIN_TYPICAL_BURDEN or (typical >= 5 and blank.sum() >= 5))
    if blank.any():
        matrix.values[:, blank] = np.nan
        found = {"n": blank.sum(), "typical": typical, "samples": sorted(matrix.columns[blank])}
        audit.warnings.append(note("blank_samples", assay=name, **found))


def mask_panels(
    matrix: Matrix,
    panels: Mapping[str, Sequence[str]],
    sample_panels: Mapping[str, str],
    audit: Audit,
) -> None:
    """Turn the zeros of genes that a sample's panel did not cover into gaps.

    A panel whose genes are not given is taken to cover those altered in any of its samples.
    """
    if isinstance(matrix, VariantMatrix):
        sample_panels = {**matrix.sample_panels, **sample_panels}
    if not sample_panels:
        return
    given = pd.Series(sample_panels).sort_index()
    at = SampleIndex(pd.Index(parse_barcodes(given.index)["sample"].unique())).locate
    loosely = given.groupby(at(given.index)).first().reindex(at(matrix.columns)).to_numpy()
    panel_of = np.where(matrix.columns.isin(given.index), given.reindex(matrix.columns), loosely)
    genes, inferred = GeneIndex().resolve(matrix.rows), []
    for panel in sorted(set(given)):
        if not (samples := panel_of == panel).any():
            continue
        if panel in panels:
            covered = GeneIndex().resolve(list(panels[panel]))
        elif re.search(_WHOLE_EXOME, panel):
            continue
        else:
            covered = genes[np.nan_to_num(matrix.values[:, samples]).any(axis=1)]
            inferred.append(panel)
        cells = np.ix_(~genes.isin(covered).to_numpy(), samples)
        matrix.values[cells] = np.where(matrix.values[cells] == 0, np.nan, matrix.values[cells])
    if inferred:
        audit.warnings.append(note("panel_inferred", file=matrix.name, values=inferred))
