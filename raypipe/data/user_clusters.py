"""The clusters and signatures that a user brings to be evaluated and explained."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from raypipe.data.annotation import GeneIndex
from raypipe.data.clinical import Clinical
from raypipe.data.cohort import Assay
from raypipe.data.outcomes import as_categories, interpret
from raypipe.data.pathways import read_gene_sets
from raypipe.data.samples import SampleIndex
from raypipe.errors import InputError
from raypipe.io import files
from raypipe.io.audit import Audit
from raypipe.io.delimited import label_key
from raypipe.io.matrix import SAMPLE_HEADERS
from raypipe.io.tables import find_column
from raypipe.notes import listing, note

MAX_CLUSTERS = 50
_MAX_NUMBER, _MAX_NAME = 999, 60
_HEADERS = ("cluster", "clusters", "subtype", "class", "label", "group")


class UserClusters:
    """The table that `clusters:` names, matched to the samples as a clinical table is."""

    def __init__(
        self, source: files.Source, samples: SampleIndex, orders: Sequence[pd.Index], audit: Audit
    ) -> None:
        own = Audit(inputs=audit.inputs)
        file = Clinical([source], own, role="clusters")
        table = file.match(samples, orders)
        audit.warnings += own.notes.get("Dropped", [])
        self._name, self._audit = file.name, audit
        headers = [header for header in table if label_key(str(header)) not in SAMPLE_HEADERS]
        header = find_column(table.columns, _HEADERS) or "cluster"
        if len(headers) == 1 and not (table[headers[0]] == headers[0]).any():
            header = str(headers[0])
        try:
            self._labels = file.column(table, header, "clusters")
        except InputError:
            if file.has_conflicts:
                raise
            raise InputError(
                f"{file.name}: no column is named 'cluster'. Start the table with a header that "
                "names the columns `sample` and `cluster`."
            ) from None

    def narrow(self, keep: np.ndarray) -> np.ndarray:
        """Return which of the samples to `keep` have a cluster. None is made up for the others."""
        omitted = self._labels.index[keep & self._labels.isna()]
        if len(omitted):
            self._audit.drop(omitted, note("dropped_no_cluster"))
            self._audit.warnings.append(
                note(
                    "samples_without_cluster", n=len(omitted), n_samples=keep.sum(), samples=omitted
                )
            )
        keep = keep & self._labels.notna().to_numpy()
        distinct = self._categories(keep).unique()
        if not 2 <= len(distinct) <= min(MAX_CLUSTERS, keep.sum() // 2):
            raise InputError(
                f"{self._name}: its column {self._labels.name!r} puts {keep.sum():,} samples in "
                f"{len(distinct):,} cluster(s) ({listing(distinct, 4)}). Give a column with 2 to "
                f"{MAX_CLUSTERS} clusters that average at least two samples."
            )
        return keep

    def numbered(self, samples: Sequence[str]) -> tuple[np.ndarray, dict[int, str]]:
        """Return each sample's cluster from 1, and the labels that those numbers stand in for."""
        labels = self._categories(self._labels.index.isin(samples))
        if labels.str.fullmatch(r"[1-9][0-9]*").all() and max(map(int, labels)) <= _MAX_NUMBER:
            return labels.to_numpy(np.int64), {}
        order = sorted(labels.unique(), key=_natural)
        names = {number: label[:_MAX_NAME] for number, label in enumerate(order, 1)}
        return pd.Index(order).get_indexer(pd.Index(labels)).astype(np.int64) + 1, names

    def _categories(self, keep: np.ndarray) -> pd.Series:
        # Under its own header, a column named like a stage would lose its substages.
        return as_categories(interpret(self._labels[keep].rename("cluster")))


def _natural(label: str) -> str:
    """Let C2 come before C10."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(12), label.casefold())


def read_signatures(
    source: files.Source | Mapping[str, Sequence[str]],
    genes: GeneIndex,
    assays: Mapping[str, Assay],
    audit: Audit,
) -> dict[str, list[str]]:
    """Return the genes of each signature that has a measured one, spelt as in `Assay.genes`."""
    name = "`signatures`" if isinstance(source, Mapping) else files.describe(source)
    if isinstance(source, Mapping) and not any(source.values()):
        raise InputError(f"{name} lists no genes. Write `signatures: {{immune: [CD8A, GZMB]}}`.")
    sets = read_gene_sets(source, audit)
    sets = sets.assign(gene=genes.resolve(sets["gene"]).to_numpy())
    sets = sets[sets["gene"] != ""].drop_duplicates().sort_values(["set", "gene"])
    measured = pd.concat([assay.genes["gene"] for assay in assays.values()]).unique()
    found = sets["gene"].isin(measured).groupby(sets["set"]).sum()
    if not found.any():
        raise InputError(
            f"{name}: none of its genes ({listing(sets['gene'].unique(), 3)}) is in the assays "
            f"({listing(measured, 3) or 'which name no genes'}). Name genes in the same way in "
            "both, or set `annotation.genes: hgnc` to translate between symbols and IDs."
        )
    if not found.all():
        audit.warnings.append(note("signatures_not_measured", pathways=found.index[found == 0]))
    kept = sets[sets["set"].map(found) > 0].groupby("set")["gene"]
    return {str(signature): members.tolist() for signature, members in kept}
