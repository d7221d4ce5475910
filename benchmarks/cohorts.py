"""Check that public cohorts are read rightly with nothing set but their paths.

python benchmarks/cohorts.py FOLDER

FOLDER has a folder for each cohort, with a matrix for each assay, `clinical.tsv`, and a
`source.json` that counts the patients and each assay's samples. The scale that is inferred is
compared with what the whole of the matrix allows.
"""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from raypipe.config.study import load_study
from raypipe.data.ingest import read_study


def possible_scales(kind: str, values: np.ndarray) -> set[str]:
    """Return the scales that a clean matrix can be on, by its extremes."""
    if kind in ("mutations", "copy_number", "methylation"):
        return {{"mutations": "binary", "copy_number": "none", "methylation": "beta"}[kind]}
    if np.nanmin(values) < 0:
        return {"log", "zscore"}
    return {"counts", "linear"} if np.nanmax(values) > 100 else {"log"}


def faults(folder: Path) -> Iterator[str]:
    """Yield each way in which the cohort differs from its description."""
    source = json.loads((folder / "source.json").read_text())
    paths = {kind: folder / f"{kind}.tsv.gz" for kind in source["assays"]}
    study = load_study({"assays": paths, "clinical": folder / "clinical.tsv"})
    read = read_study(study, needs_pathways=False)
    if len(read.cohort.samples) != source["n"]:
        yield f"{len(read.cohort.samples)} patients, not {source['n']}"
    for kind, assay in read.cohort.assays.items():
        values = pd.read_csv(paths[kind], sep="\t", index_col=0).to_numpy()
        if assay.measured.sum() != source["assays"][kind]["samples"]:
            yield f"{kind} has {assay.measured.sum()} samples"
        if len(assay.features) < 0.98 * len(values):
            yield f"{kind} has {len(assay.features)} of {len(values)} features"
        if assay.recipe.scale not in possible_scales(kind, values):
            yield f"{kind} is read as {assay.recipe.scale}"
    yield from (str(warning) for warning in read.audit.warnings if warning.code == "stray_cells")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    sources = sorted(parser.parse_args().folder.glob("*/source.json"))
    found = {source.parent.name: list(faults(source.parent)) for source in sources}
    for name, wrong in found.items():
        print(f"{name}: {'; '.join(wrong) or 'right'}")
    print(f"{sum(not wrong for wrong in found.values())} of {len(found)} are read rightly.")
    sys.exit(any(found.values()))
