"""A folder of the GDC's files of one sample each, joined by its sample sheet."""

import re
from dataclasses import dataclass
from pathlib import PurePosixPath

import numpy as np
import pandas as pd

from raypipe.errors import InputError
from raypipe.io import files
from raypipe.io.delimited import Table, label_key
from raypipe.io.matrix import Matrix, tidy
from raypipe.io.tables import collect, find_column, open_table, read_columns, read_table, to_numbers
from raypipe.notes import listing, note

# The GDC's data types for each kind of assay, best first.
DATA_TYPES = {
    "expression": ["Gene Expression Quantification"],
    "mirna": ["miRNA Expression Quantification"],
    "methylation": ["Methylation Beta Value"],
    "protein": ["Protein Expression Quantification"],
    "mutations": ["Masked Somatic Mutation", "Annotated Somatic Mutation"],
    "copy_number": ["Masked Copy Number Segment", "Copy Number Segment", "Gene Level Copy Number"],
}
_SHEET = {
    "id": ["File ID"],
    "file": ["File Name"],
    "type": ["Data Type"],
    "patient": ["Case ID"],
    "sample": ["Sample ID"],
    "tissue": ["Sample Type", "Tissue Type"],
    "tumour": ["Tumor Descriptor"],
}
_NAMES = ("gene_name", "miRNA_ID", "peptide_target", "Composite Element REF", "gene_id")
_VALUES = ("unstranded", "read_count", "protein_expression", "Beta_value", "copy_number")
_RECORDS = (
    "Hugo_Symbol", "Entrez_Gene_Id", "Variant_Classification", "Variant_Type", "Mutation_Status",
    "Validation_Status", "FILTER", "Chromosome", "Start_Position", "Tumor_Seq_Allele2",
    "Start", "End", "Segment_Mean",
)  # fmt: skip


@dataclass(frozen=True)
class Download:
    """The files of one data type.

    Attributes
    ----------
    sheet
        A row for each file: its ``uri``, ``sample``, ``patient`` and ``tissue``.
    """

    name: str
    data_type: str
    sheet: pd.DataFrame

    @property
    def has_records(self) -> bool:
        """Whether the files list variants or segments, and not a value for each feature."""
        return self.data_type.endswith(("Mutation", "Segment"))

    @property
    def origins(self) -> pd.DataFrame:
        """The ``patient`` and ``tissue`` of each sample, by its name."""
        return self.sheet.drop_duplicates("sample").set_index("sample")[["patient", "tissue"]]


def _sheets(folder: str, paths: list[str]) -> list[str]:
    """Return the sample sheets at the top of the folder, known by their names or else headers."""
    top = [files.join(folder, p) for p in paths if re.fullmatch(r"(?i)[^/]*\.[tc]sv", p)]
    if named := [uri for uri in top if re.search(r"(?i)gdc.sample.?sheet[^/\\]*$", uri)]:
        return named

    def is_sheet(uri: str) -> bool:
        with files.open_bytes(uri) as stream:
            return bool(re.search(rb"(?i)File.Name.*Data.Type", stream.read(500)))

    return list(filter(is_sheet, top))


def kinds_in(folder: str) -> list[str]:
    """Return the kinds of assay that the folder's sample sheets list, if it has any."""
    tables = list(map(read_table, _sheets(folder, files.listed(folder, depth=1))))
    types = {t for table in tables if (c := find_column(table, _SHEET["type"])) for t in table[c]}
    return [kind for kind, own in DATA_TYPES.items() if types & set(own)]


def find_download(folder: str, name: str, kind: str, sample_sheet: files.Source | None) -> Download:
    """Return the files of the assay `name`, or raise `InputError` if any is absent."""
    source, paths = files.redact(folder), files.listed(folder)
    sheets = _sheets(folder, paths) if sample_sheet is None else [sample_sheet]
    if not sheets:
        raise InputError(
            f"{source}: this is a folder. Name the file in it or, if it is a download from the "
            f"GDC, put its sample sheet in it or name that in `assays.{name}.sample_sheet`."
        )
    parts = []
    for one in sheets:
        with open_table(one) as table:
            parts.append(read_columns(table, _SHEET, required=["file", "type", "sample"]))
    sheet = pd.concat(parts).reindex(columns=list(_SHEET)).fillna("")
    data_type = next((t for t in DATA_TYPES.get(kind, []) if (sheet["type"] == t).any()), None)
    if data_type is None:
        raise InputError(
            f"{source}: the sample sheet lists no file for {kind}, but only "
            f"{listing(sheet['type'].unique())}. Check the `kind` of `assays.{name}`."
        )
    sheet = sheet[sheet["type"] == data_type].drop_duplicates(["id", "file"]).sort_values("file")
    sheet = pd.DataFrame(map(_tumour_of, sheet.to_dict("records")))

    # A file lies in a folder named by its ID, or was moved or unpacked by the user.
    plain = pd.Series(paths, pd.Index(paths, dtype=object).str.removesuffix(".gz"))
    by_id = plain.groupby(lambda path: "/".join(PurePosixPath(path).parts[-2:])).first()
    by_name = plain.groupby(lambda path: PurePosixPath(path).name).first()
    names = sheet["file"].str.removesuffix(".gz")
    found = (sheet["id"] + "/" + names).map(by_id).astype(object)
    found = found.where(found.notna() | names.duplicated(keep=False), names.map(by_name))
    if found.isna().any():
        raise InputError(
            f"{source}: {found.isna().sum():,} of the {len(sheet):,} files in the sample sheet "
            f"are absent, starting with {sheet['file'][found.isna()].iloc[0]!r}. Download them, "
            "or remove their rows from the sheet."
        )
    return Download(source, data_type, sheet.assign(uri=[files.join(folder, p) for p in found]))


def _tumour_of(row: dict) -> dict[str, str]:
    """Reduce a row that lists several samples, such as a tumour and its normal, to the tumour."""
    lists = {key: re.split(r",\s*", row[key]) for key in ("patient", "sample", "tissue", "tumour")}
    at = next((i for i, text in enumerate(lists["tissue"]) if "normal" not in text.lower()), 0)
    own = {key: values[min(at, len(values) - 1)] for key, values in lists.items()}
    tissue = own["tissue"] if "normal" in own["tissue"].lower() else own["tumour"] or own["tissue"]
    return {**row, **own, "patient": own["patient"] or own["sample"], "tissue": tissue}


def stack_records(download: Download) -> pd.DataFrame:
    """Return the variants or segments of one file for each sample, under the sheet's names."""
    parts = []
    for uri, sample in download.sheet.drop_duplicates("sample")[["uri", "sample"]].to_numpy():
        with open_table(uri) as table:
            wanted = {i: header for i, header in enumerate(table.columns) if header in _RECORDS}
            if not wanted:
                raise _unexpected(table, download)
            parts.append(collect(table, wanted, may_be_empty=True).assign(sample=sample))
    return pd.concat(parts, ignore_index=True).fillna("")


def join_values(download: Download, measure: str | None) -> Matrix:
    """Return a column for each file. A feature that a file lacks is a gap."""
    layouts: list[pd.DataFrame] = []
    columns, headers = [], set()
    for uri in download.sheet["uri"]:
        header, rows = _read_values(uri, download, measure)
        headers.add(header)
        names = rows[["name", "id"]]
        at = next((i for i, known in enumerate(layouts) if known.equals(names)), len(layouts))
        layouts[at:at] = [names] if at == len(layouts) else []
        columns.append((at, to_numbers(rows["value"], files.redact(uri)).astype(np.float32)))
    if len(headers) > 1:
        raise InputError(
            f"{download.name}: the files come from different workflows, with the values "
            f"{listing(sorted(headers))}. Keep the rows of one in the sample sheet."
        )
    features = pd.MultiIndex.from_frame(pd.concat(layouts).drop_duplicates())
    files.require_size(download.name, len(features), len(columns))
    positions = [features.get_indexer(pd.MultiIndex.from_frame(names)) for names in layouts]
    values = np.full((len(features), len(columns)), np.nan, np.float32, order="F")
    for column, (at, numbers) in enumerate(columns):
        values[positions[at], column] = numbers
    return tidy(
        Matrix(
            download.name,
            rows=features.get_level_values("name"),
            columns=pd.Index(download.sheet["sample"]),
            values=values,
            second_names=features.get_level_values("id"),
            features_in_rows=True,
            notes=[note("gdc_files_joined", n=len(columns), term=headers.pop())],
        )
    )


def _read_values(uri: str, download: Download, measure: str | None) -> tuple[str, pd.DataFrame]:
    """Return what the values of one file are called, and each ``name``, ``id`` and ``value``."""
    with open_table(uri) as table:
        name = find_column(table.columns, _NAMES)
        header = find_column(table.columns, [measure] if measure else _VALUES)
        if name is None and len(table.columns) == 2:  # Betas and HTSeq's files have no header.
            first = pd.DataFrame([table.columns], columns=["name", "value"])
            rows = pd.concat([first, collect(table, {0: "name", 1: "value"})], ignore_index=True)
            unit = re.search(r"(?i)FPKM(-UQ)?|counts", uri.rpartition("/")[2])
            return unit[0] if unit else "Beta_value", rows.assign(id="")
        if name is None or header is None:
            raise _unexpected(table, download)
        wanted = {"name": [name], "value": [header]}
        wanted |= {"id": ["gene_id"]} if label_key(name) == "genename" else {}
        rows = read_columns(table, wanted, required=[]).reindex(columns=["name", "id", "value"])
    rows = rows.fillna({"id": ""})
    return header, rows[(rows["name"] != "") & ~rows["id"].str.endswith("_PAR_Y")]


def _unexpected(table: Table, download: Download) -> InputError:
    return InputError(
        f"{table.name}: its columns ({listing(table.columns, 12)}) are not those of the GDC's "
        f"{download.data_type}, or lack the assay's `measure`. Download it again, or set `measure`."
    )
