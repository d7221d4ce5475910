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
