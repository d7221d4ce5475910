"""A cBioPortal study folder, described as a study file would describe it."""

import re
from typing import Any

import fsspec

from raypipe.errors import InputError
from raypipe.io import files
from raypipe.io.tables import open_table, read_table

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
        order = [*datatypes, "LIMIT-VALUE"]
        if candidates := [meta for meta in described if _kind_of(meta) == kind]:
            profiles[kind] = meta = min(
                candidates, key=lambda m: (order.index(m["datatype"]), -sizes[m["data_filename"]])
            )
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
        panels = metas(r"(data_)?gene_panel_(?!matrix)")
        mutations["panels"] = {
            p["stable_id"]: p["gene_list"].split()
            for p in panels
            if p.keys() >= {"stable_id", "gene_list"}
        }
        for name in of_type("GENE_PANEL_MATRIX"):
            table = read_table(files.join(folder, name))
            if (profile := profiles["mutations"].get("stable_id")) in table:
                used = table[~table[profile].isin(["NA", "", "WES", "WXS", "WGS", "WXS/WGS"])]
                mutations["sample_panels"] = dict(zip(used.iloc[:, 0], used[profile], strict=True))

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
