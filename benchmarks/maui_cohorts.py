"""Measure maui on the public cohorts: CMS from its factors, and the matching of cell lines."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

import raypipe
from benchmarks.common import arguments, show
from tests.support.public_studies import study

OWN = "LARGE_INTESTINE"
FOREIGN = ["HAEMATOPOIETIC_AND_LYMPHOID_TISSUE", "SKIN", "CENTRAL_NERVOUS_SYSTEM"]
INLINE: dict[str, Any] = {"quiet": True, "engine": "inline"}


def studies(data: Path) -> dict[str, dict[str, Any]]:
    """Return the cohorts with CMS labels."""
    crc, coread = study(data, "crc"), f"{data}/coread/COREAD_CMS13_"
    mutations = {"mutations": f"{data}/crc/mutations.maf.gz"}
    files = {"expression": "gex", "mutations": "muts", "copy_number": "cnv"}
    return {
        "coread": {
            "assays": {kind: f"{coread}{name}.csv" for kind, name in files.items()},
            "clinical": f"{coread}subtypes.csv",
            "labels": ["cms_label"],
            "k": 2,
        },
        "crc": crc | {"k": 4},
        "crc with mutations": crc | {"assays": crc["assays"] | mutations, "k": 4},
    }


def classes(
    name: str, cohort: dict[str, Any], method: str, seeds: int, out: Path
) -> dict[str, Any]:
    """Return the nested AUC and the ARI over seeds."""
    runs = (
        raypipe.run(cohort, out / f"{name} {method} {seed}", method=method, seed=seed, **INLINE)
        for seed in range(seeds)
    )
    table = pd.DataFrame(run.summary["labels"][cohort["labels"][0]] for run in runs)
    auc = table["auc"]
    row = {"AUC": auc.mean(), "lowest": auc.min(), "seed 0": auc[0], "ARI": table["ari"].mean()}
    return {"cohort": name, "method": method, **row}


def cell_lines(data: Path, run: Path, protocol: str) -> dict[str, Any]:
    """Match all the lines to a maui run on `crc`."""
    lines = {
        "assays": {"expression": f"{data}/ccle/expression.tsv.gz"},
        "clinical": f"{data}/ccle/lines.tsv",
        "annotation": {"genes": study(data, "crc")["annotation"]["genes"]},
    }
    given = {"protocol": protocol, "engine": "inline", "quiet": True}
    if protocol == "paper":
        lines["match"] = {"origin": {"tissue": OWN}}
    result = raypipe.match(run, lines, run.with_name(f"lines {protocol}"), **given)
    tissue = pd.read_csv(lines["clinical"], sep="\t", index_col=0)["tissue"]
    table = result.matches.join(tissue, on="sample").fillna({"fit": False})
    own, foreign = table["tissue"] == OWN, table["tissue"].isin(FOREIGN)
    draws = result.summary.get("contaminant_draws", {})
    return {
        "protocol": protocol,
        "AUC": roc_auc_score(own[own | foreign], table["score"][own | foreign]),
        "own kept": table["fit"][own].mean(),
        "foreign rejected": 1 - table["fit"][foreign].mean(),
        "others rejected": 1 - table["fit"][~own & ~foreign].mean(),
        "contaminants rejected": draws.get("foreign_rejected", np.nan),
    }


def main() -> None:
    """Print the two tables."""
    parser = arguments(__doc__)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--matching", nargs="+", choices=["default", "paper"], default=["default"])
    options = parser.parse_args()
    data = options.data.resolve()
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder)
        rows = [
            classes(name, cohort, method, options.seeds, out)
            for name, cohort in studies(data).items()
            for method in ("maui", "pca")
        ]
        show("CMS from the scores", rows)
        rows = [cell_lines(data, out / "crc maui 0", protocol) for protocol in options.matching]
        show("ccle matched to crc", rows)


if __name__ == "__main__":
    main()
