"""Gene sets, and which features of each assay belong to each."""

from collections.abc import Collection, Mapping, Sequence
from math import ceil

import numpy as np
import pandas as pd

from raypipe.data.cohort import Assay
from raypipe.errors import InputError
from raypipe.io import files
from raypipe.io.audit import Audit
from raypipe.io.reference import obtain
from raypipe.io.tables import open_table, read_columns
from raypipe.notes import listing, note

MIN_PATHWAY_FEATURES = 3
MIN_PATHWAYS = 5
MAX_PATHWAY_MIRNAS = 10
_REMEDY = (
    "Use gene symbols, Ensembl or Entrez IDs, or give `annotation` tables or other `gene_sets`; "
    "or set `method: pca`, which needs no gene names."
)
_COLUMNS = {
    "set": ("pathway", "set", "gene set", "gs_name", "term", "source"),
    "gene": ("gene", "gene symbol", "symbol", "target"),
}

Pathways = dict[str, dict[str, np.ndarray]]


def read_gene_sets(
    source: files.Source | Mapping[str, Sequence[str]], audit: Audit
) -> pd.DataFrame:
    """Return the columns ``set`` and ``gene``, with genes as they are typed."""
    if isinstance(source, Mapping):
        return _as_pairs(source, "gene_sets")
    file = obtain(source, audit, purpose="score pathways")[0]
    if isinstance(file, str) and files.extension(file) in (".gmt", ".txt", ""):
        return _as_pairs(_read_gmt(file), files.describe(file))
    with open_table(file) as table:
        return read_columns(table, _COLUMNS, required=list(_COLUMNS))


def _as_pairs(sets: Mapping[str, Sequence[str]], name: str) -> pd.DataFrame:
    pairs = pd.Series(dict(sets), dtype=object).explode().dropna()
    if pairs.empty:
        raise InputError(
            f"{name}: there are no gene sets. Each line of a GMT file holds a name, a description "
            "and then the genes, separated by tabs."
        )
    return pd.DataFrame({"set": pairs.index, "gene": pairs.to_numpy()})


def _read_gmt(uri: str) -> dict[str, list[str]]:
    sets: dict[str, list[str]] = {}
    for line in filter(None, files.read_text(uri, limit=64 * 2**20).split("\n")):
        name, *cells = (cell.strip().strip('"') for cell in line.split("\t"))
        genes = sorted(set(cells[1:]) - {""})
        if genes and sets.setdefault(name, genes) != genes:
            raise InputError(
                f"{files.redact(uri)}: two different gene sets are named {name!r}. Rename one."
            )
    return sets


def _members(assay: Assay, sets: pd.DataFrame) -> pd.DataFrame:
    """Return the columns ``set`` and ``feature``, sorted."""
    links = assay.genes[assay.discovery[assay.genes["feature"]]]
    pairs = links.merge(sets, on="gene").groupby(["set", "feature"]).size().reset_index(name="hits")
    if not assay.traits.targets_genes or pairs.empty:
        return pairs
    # A miRNA has hundreds of targets and touches most pathways, which would then all share one
    # signal. A pathway keeps only those whose targets it is richest in.
    universe = len(set(links["gene"]) | set(sets["gene"]))
    targets = pairs["feature"].map(links["feature"].value_counts())
    expected = targets * pairs["set"].map(sets["set"].value_counts()) / universe
    pairs = pairs.assign(excess=(pairs["hits"] - expected) / np.sqrt(expected))
    best = pairs[pairs["excess"] >= 0].sort_values("excess", ascending=False, kind="stable")
    return best.groupby("set").head(MAX_PATHWAY_MIRNAS).sort_index()


class LowCoverage(InputError):
    """Too little of the cohort maps to pathways for PathME."""


def map_pathways(
    assays: Mapping[str, Assay], sets: pd.DataFrame, known: pd.Index, audit: Audit
) -> Pathways:
    """Return the pathways that have enough features, each distinct one once.

    `known` are the distinct names in the gene tables, if there are any.
    """
    found: Pathways = {}
    for name, assay in assays.items():
        members = _members(assay, sets)
        features = members["feature"].to_numpy(np.int64)
        for pathway, rows in members.groupby("set").indices.items():
            found.setdefault(str(pathway), {})[name] = features[rows]
        genuine = assay.genes["gene"].isin(sets["gene"])
        genuine |= known.get_indexer(pd.Index(assay.genes["gene"])) >= 0
        linked = assay.discovery[assay.genes["feature"][genuine].unique()].sum()
        counts = {"n": assay.discovery.sum(), "in_sets": members["feature"].nunique()}
        code = "assay_coverage" if len(known) else "assay_coverage_without_table"
        audit.note("Pathways", note(code, assay=name, linked=linked, **counts))

    def size(members: dict[str, np.ndarray]) -> int:
        # Targets alone do not make a pathway, unless there is nothing else.
        direct = [name for name in members if not assays[name].traits.targets_genes]
        only_mirna = all(assay.traits.targets_genes for assay in assays.values())
        return sum(len(members[name]) for name in (members if only_mirna else direct))

    distinct: dict[tuple, str] = {}
    large = [name for name in sorted(found) if size(found[name]) >= MIN_PATHWAY_FEATURES]
    for name in large:
        distinct.setdefault(tuple((a, at.tobytes()) for a, at in found[name].items()), name)
    total = sets["set"].nunique()
    unused = {"small": total - len(large), "repeats": len(large) - len(distinct)}
    audit.note(
        "Pathways",
        note("gene_sets_used", n=len(distinct), total=total, least=MIN_PATHWAY_FEATURES, **unused),
    )
    return {name: found[name] for name in distinct.values()}


def require_named(
    assays: Mapping[str, Assay], sets: pd.DataFrame, undecided: Collection[str]
) -> None:
    """Refuse a study most of whose features lie in assays that map to no gene set at all."""
    # Regions of the genome and `other` features are not expected to bear the names of genes.
    sizes = {n: len(a.features) for n, a in assays.items() if a.traits.expects_genes}
    lost = [
        name
        for name in sizes
        if name not in undecided and not assays[name].genes["gene"].isin(sets["gene"]).any()
    ]
    if 2 * sum(sizes[name] for name in lost) > sum(sizes.values()):
        examples = "; ".join(f"{name} has {listing(assays[name].features, 2)}" for name in lost)
        raise LowCoverage(
            f"Pathway coverage is too low: no feature of {' or '.join(lost)} maps to a gene of the "
            f"gene sets ({examples}; the gene sets have {listing(sets['gene'].unique(), 2)}). "
            + _REMEDY
        )


def require_coverage(
    assays: Mapping[str, Assay],
    pathways: Pathways,
    sets: pd.DataFrame,
    samples: pd.Index,
    audit: Audit,
) -> None:
    """Refuse too few pathways, and warn of assays and patients that no pathway reaches."""
    total = sets.groupby("set")["gene"].agg(frozenset).nunique()
    if len(pathways) < min(MIN_PATHWAYS, ceil(total / 2)):
        raise LowCoverage(
            f"Pathway coverage is too low: only {len(pathways)} of {total} gene sets have "
            f"{MIN_PATHWAY_FEATURES} or more features that map to their genes. {_REMEDY}"
        )
    used = {name for members in pathways.values() for name in members}
    for name in sorted(assays.keys() - used):
        if assays[name].discovery.any():  # Or an earlier warning has given the true cause.
            audit.warnings.append(note("assay_in_no_pathway", assay=name))
    unseen = ~np.logical_or.reduce([assays[name].measured for name in used])
    if unseen.any():
        raise LowCoverage(
            f"Pathway coverage is too low: {unseen.sum()} sample(s) have only assays that map to "
            f"no pathway ({listing(samples[unseen])}). List them in `samples.skip`, or set "
            "`method: pca`, which uses every assay."
        )
