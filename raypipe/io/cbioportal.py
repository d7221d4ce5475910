"""A cBioPortal study folder, described as a study file would describe it."""

import re
from typing import Any

import fsspec
import numpy as np

from raypipe.errors import InputError
from raypipe.io import files
from raypipe.io.numbers import is_number
from raypipe.io.tables import find_column, open_table, read_columns, read_table

# For each kind: cBioPortal's alteration type, and its data types from the best to the worst.
_PROFILES = {
    "expression": ("MRNA_EXPRESSION", ["CONTINUOUS", "Z-SCORE"]),
    "mirna": ("MRNA_EXPRESSION", ["CONTINUOUS", "Z-SCORE"]),
    "methylation": ("METHYLATION", ["CONTINUOUS"]),
    "protein": ("PROTEIN_LEVEL", ["LOG2-VALUE", "CONTINUOUS", "Z-SCORE"]),
    "mutations": ("MUTATION_EXTENDED", ["MAF"]),
    "copy_number": (
        "COPY_NUMBER_ALTERATION",
        ["LOG2-VALUE", "CONTINUOUS", "DISCRETE", "DISCRETE_LONG", "SEG"],
    ),
}
_LONG = ("MAF", "SEG", "DISCRETE_LONG")
_SAMPLE = ("Tumor_Sample_Barcode", "sample_id", "id", "sample")
_NEARLY_ALL = 0.8
Meta = dict[str, str]


def _read_meta(uri: str) -> Meta:
    pairs = (line.partition(":") for line in files.read_text(uri, limit=2**24).split("\n"))
    return {key.strip(): value.strip() for key, _, value in pairs}


def _kind_of(meta: Meta) -> str | None:
    alteration = meta.get("genetic_alteration_type")
    label = f"{meta.get('stable_id', '')} {meta['data_filename']}".lower()
    if meta.get("generic_assay_type") == "METHYLATION":
        return "methylation"
    if re.search(r"normals\b|normal_samples\b|uncalled", label) and "zscore" not in label:
        return None
    if alteration == "MRNA_EXPRESSION":
        kind = "mirna" if "mirna" in label and "mrna" not in label else "expression"
    else:
        kind = next((kind for kind, (own, _) in _PROFILES.items() if own == alteration), "")
    return kind if kind and meta.get("datatype") in _PROFILES[kind][1] else None


def _count_samples(uri: str, datatype: str) -> int:
    """Count the samples of a profile. A column with no number in its first rows is none."""
    try:
        with open_table(uri) as table:
            if datatype in _LONG:
                return read_columns(table, {"id": _SAMPLE}, required=["id"])["id"].nunique()
            block = next(table.blocks(True))
            filled = is_number(block.cells[: 50 * block.width]).reshape(-1, block.width).any(axis=0)
            return int(np.sum(filled)) - bool(find_column(table.columns, ["Entrez_Gene_Id"]))
    except (InputError, StopIteration):  # Such as a Git LFS pointer in place of the file.
        return 0


def _best(candidates: list[Meta], datatypes: list[str], folder: str, sizes: dict[str, int]) -> Meta:
    """Of the profiles that cover nearly as many samples as any, take the best data type."""
    if len(candidates) == 1:
        return candidates[0]
    counts = [
        _count_samples(files.join(folder, m["data_filename"]), m["datatype"]) for m in candidates
    ]
    order = [*datatypes, "LIMIT-VALUE"]
    ranks = [
        (n < _NEARLY_ALL * max(counts), order.index(m["datatype"]), -n, -sizes[m["data_filename"]])
        for m, n in zip(candidates, counts, strict=True)
    ]
    return candidates[ranks.index(min(ranks))]


def describe_folder(folder: str) -> dict[str, Any]:
    """Choose one profile of each kind, the clinical tables and the survival endpoints."""
    with files.reading(folder):
        system, path = fsspec.url_to_fs(folder)
        found = system.find(path, maxdepth=2, detail=True)
    sizes = {name[len(path) :].lstrip("/"): about["size"] for name, about in sorted(found.items())}

    def metas(pattern: str) -> list[Meta]:
        return [_read_meta(files.join(folder, name)) for name in sizes if re.match(pattern, name)]

    described = [m for m in metas(r"meta[^/]*$") if m.get("data_filename") in sizes]
    if not any(map(_kind_of, described)):
        inner = " It holds a study.yaml: name that file." if "study.yaml" in sizes else ""
        raise InputError(
            f"{files.redact(folder)}: this folder is not a cBioPortal study, as no meta_*.txt file "
            f"describes an assay in it.{inner or ' Give a study file instead.'}"
        )

    def of_type(datatype: str) -> list[str]:
        return [m["data_filename"] for m in described if m.get("datatype") == datatype]

    study: dict[str, Any] = {"assays": {}}
    profiles = {}
    for kind, (_, datatypes) in _PROFILES.items():
        if candidates := [meta for meta in described if _kind_of(meta) == kind]:
            profiles[kind] = meta = _best(candidates, datatypes, folder, sizes)
            study["assays"][kind] = {
                "path": meta["data_filename"],
                "orientation": "features_in_rows",
                "scale": "zscore" if meta["datatype"] == "Z-SCORE" else "auto",
                "genome": meta.get("reference_genome_id"),
            }

    if "mutations" in profiles:
        mutations = study["assays"]["mutations"]
        for cases in metas(r"case_lists/[^.]"):
            if cases.get("stable_id", "").endswith("_sequenced"):
                mutations["sequenced"] = cases.get("case_list_ids", "").split()
    panels = {
        panel["stable_id"]: panel["gene_list"].split()
        for panel in metas(r"([^/]*/)?(data_)?gene_panel_(?!matrix)")
        if panel.keys() >= {"stable_id", "gene_list"}
    }
    for name in of_type("GENE_PANEL_MATRIX"):
        table = read_table(files.join(folder, name))
        for kind, meta in profiles.items():
            # A discrete call of 0 is also written for a gene that the panel does not cover.
            if meta["datatype"] in ("MAF", "DISCRETE") and meta.get("stable_id") in table:
                used = dict(zip(table.iloc[:, 0], table[meta["stable_id"]], strict=True))
                study["assays"][kind] |= {"panels": panels, "sample_panels": used}

    study["clinical"] = of_type("SAMPLE_ATTRIBUTES") + of_type("PATIENT_ATTRIBUTES")
    columns = []
    for name in study["clinical"]:
        with open_table(files.join(folder, name)) as clinical:
            columns += clinical.columns
    if of_type("SAMPLE_ATTRIBUTES") and "PATIENT_ID" in columns:
        study["samples"] = {"patient": "PATIENT_ID"}
    endpoints = [c.removesuffix("_MONTHS") for c in columns if c.endswith("_MONTHS")]
    study["endpoints"] = {
        name: {"time": f"{name}_MONTHS", "event": f"{name}_STATUS", "unit": "months"}
        for name in sorted(endpoints, key=lambda name: (name != "OS", name))
        if f"{name}_STATUS" in columns
    }
    return study
