"""The public cohorts as studies."""

from pathlib import Path
from typing import Any

_ASSAYS = {
    "lusc": ("expression", "methylation", "mirna"),
    "crc": ("expression",),
}


def study(data: Path, cohort: str) -> dict[str, Any]:
    """Return the study of `lusc` or `crc`, with the PID pathways."""
    folder, annotation = data.resolve() / cohort, data.resolve() / "annotation"
    return {
        "assays": {kind: str(folder / f"{kind}.tsv.gz") for kind in _ASSAYS[cohort]},
        "clinical": str(folder / "clinical.tsv"),
        "endpoints": {"OS": {"time": "OS.time", "event": "OS"}},
        "covariates": ["age", "sex", "stage"],
        "labels": ["cms"] if cohort == "crc" else [],
        "gene_sets": str(data.resolve() / "gene_sets" / "pid.gmt"),
        "annotation": {
            "genes": str(annotation / "genes_grch38.tsv.gz"),
            "probes": str(annotation / "cpg_genes_27k.tsv.gz"),
            "mirna_targets": str(annotation / "mirna_targets.tsv.gz"),
        },
    }


_TISSUES = ["LUNG", "HAEMATOPOIETIC_AND_LYMPHOID_TISSUE", "SKIN", "BREAST", "LARGE_INTESTINE"]


def labelled(data: Path) -> dict[str, dict[str, Any]]:
    """Return the small cohorts that have known classes, by name. Each has one label."""
    data, base = data.resolve(), study(data, "crc")
    shared = {key: base[key] for key in ("gene_sets", "annotation")}

    def usual(folder: str, label: str, *kinds: str, **more: Any) -> dict[str, Any]:
        assays = {kind: f"{data}/{folder}/{kind}.tsv.gz" for kind in ("expression", *kinds)}
        clinical = f"{data}/{folder}/clinical.tsv"
        return {**shared, "assays": assays, "clinical": clinical, "labels": [label], **more}

    coread, gsea = f"{data}/coread/COREAD_CMS13_", f"{data}/formats/gsea/"
    files = {"expression": "gex", "mutations": "muts", "copy_number": "cnv"}
    chip = {"probes": f"{gsea}Human_AFFY_HG_U95_MSigDB_7_0_final.chip"}
    unnamed = usual("brca", "bcc_cluster", "methylation", "mirna")
    del unnamed["gene_sets"]  # Its features have lost their names.
    return {
        "golub": usual("golub", "lineage", samples={"where": {"tissue": "BM"}}),
        "crc": usual("crc", "cms"),
        "gbm": usual("gbm", "verhaak", "mutations"),
        "coread": usual(
            "coread",
            "cms_label",
            assays={kind: f"{coread}{name}.csv" for kind, name in files.items()},
            clinical=f"{coread}subtypes.csv",
        ),
        "gsea": usual(
            "gsea",
            "class",
            assays={"expression": f"{gsea}Leukemia_hgu95av2.gct"},
            clinical=f"{gsea}Leukemia.cls",
            annotation=shared["annotation"] | chip,
        ),
        "brca": unnamed,
        "ccle": usual(
            "ccle",
            "tissue",
            clinical=f"{data}/ccle/lines.tsv",
            samples={"where": {"tissue": _TISSUES}},
        ),
    }


def cohorts(data: Path) -> dict[str, dict[str, Any]]:
    """Return the studies of the folder ``cohorts``, in order of their names."""
    base = study(data, "crc")
    return {
        folder.name: {
            "assays": {file.name.split(".")[0]: str(file) for file in folder.glob("*.tsv.gz")},
            "clinical": str(folder / "clinical.tsv"),
            "labels": ["truth"],
            **{key: base[key] for key in ("gene_sets", "annotation")},
        }
        for folder in sorted((data.resolve() / "cohorts").iterdir())
        if folder.is_dir()
    }
