"""Each sample's score on a set of genes, and the marker lists that need no set-up."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from raypipe.data.cohort import Assay, Cohort, own_genes
from raypipe.stats.scaling import Scaler, fit_scaler, row_blocks

GeneSets = Mapping[str, Sequence[str]]

_MARKERS = {
    "immune": "PTPRC CD2 CD3D CD3E CD247 CD8A CD27 CD37 CD48 CD52 CD53 CD74 CD79A CD86 CCL5 CORO1A "
    "CXCL9 GZMA GZMK HLA-DRA IL2RG ITGB2 LAPTM5 LCK LCP2 NKG7 PRF1 TYROBP",
    "stromal": "ACTA2 ASPN BGN CDH11 COL1A1 COL1A2 COL3A1 COL5A1 COL5A2 COL6A2 COL6A3 DCN FAP FBN1 "
    "LUM MMP2 PDGFRB POSTN SFRP2 SPARC SULF1 TAGLN THBS2 VCAN",
    "proliferation": "ASPM AURKA AURKB BIRC5 BUB1 CCNA2 CCNB1 CCNB2 CDC20 CDK1 CENPF CEP55 FOXM1 "
    "KIF11 MCM2 MELK MKI67 NDC80 PCNA PLK1 RRM2 TOP2A TPX2 TYMS UBE2C",
}
MARKERS: GeneSets = {name: genes.split() for name, genes in _MARKERS.items()}
"""Canonical markers of leukocytes, fibroblasts and the cell cycle. The lists are model-compiled."""

MIN_MARKERS = 5


class SetScores(NamedTuple):
    """Gene sets in one assay. `values` is ``(n_samples, len(names))``, NaN where unmeasured."""

    names: pd.Index
    n_features: np.ndarray
    values: np.ndarray


def set_scores(assay: Assay, sets: GeneSets, min_features: int) -> SetScores | None:
    """Return the mean z-score of each set with enough features that vary, if there is such."""
    members = pd.Series(sets, dtype=object, name="gene").explode().rename_axis("set").reset_index()
    links = members.merge(own_genes(assay))[["set", "feature"]].drop_duplicates()
    scaler = linked_scaler(assay, links)
    links = links[links["feature"].isin(scaler.columns)]
    links = links[links.groupby("set")["feature"].transform("size") >= min_features]
    if links.empty:
        return None
    codes, names = pd.factorize(links["set"])
    cells = np.ones(len(links), np.float32), (scaler.columns.searchsorted(links["feature"]), codes)
    matrix = sparse.csr_array(cells, shape=(len(scaler.columns), len(names)))
    standard = map(scaler.standardise, row_blocks(assay.values))
    with np.errstate(invalid="ignore"):
        means = [np.nan_to_num(z) @ matrix / (~np.isnan(z) @ matrix) for z in standard]
    return SetScores(names, np.bincount(codes), np.vstack(means))


def activity_assays(cohort: Cohort) -> list[str]:
    """Return the assays in which more of a gene means a more active gene, the best first."""
    ranks = ((assay.traits.activity_rank, name) for name, assay in cohort.assays.items())
    return [name for _, name in sorted(pair for pair in ranks if pair[0] is not None)]


def best_scores(
    cohort: Cohort, assays: Sequence[str], sets: GeneSets, min_features: int
) -> tuple[str, SetScores] | None:
    """Return the first of the `assays` that reaches any of the sets, and its scores."""
    for name in assays:
        if scores := set_scores(cohort.assays[name], sets, min_features):
            return name, scores
    return None


def linked_scaler(assay: Assay, links: pd.DataFrame) -> Scaler:
    """Return the scaler of the linked features that vary."""
    linked = np.unique(links["feature"].to_numpy(int))
    scaler = fit_scaler(assay.values[:, linked], np.ones(len(linked), bool), len(linked))
    return scaler._replace(columns=linked[scaler.columns])
