"""What the rows of an assay are called, and which genes they stand for."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from raypipe.config.kinds import KINDS, Naming
from raypipe.config.study import AssayInput
from raypipe.data.annotation import Annotation, mirna_keys, read_probes, split_genes, undo_dates
from raypipe.data.readers import read_names
from raypipe.errors import InputError
from raypipe.io.audit import Audit
from raypipe.io.matrix import Matrix
from raypipe.notes import listing, note

_CPG = r"(?i)^(cg\d+|ch\.\w+\.\d+[FR]|rs\d+)(?:_[TB][CO]\d+)?$"
_REGION = r"(?i)^(?:chr)?(\d\d?|X|Y)(?:[pq](?:\d|$)|:)"
_CONTROL = r"AFFX-|ERCC-\d{5}|__[a-z]|N_(?:unmapped|multimapping|noFeature|ambiguous)$|rs\d+$"


@dataclass(frozen=True)
class Links:
    """Columns ``feature`` (a position) and ``gene``; and X, Y or "" for each feature."""

    genes: pd.DataFrame
    sex: np.ndarray


def naming(kind: str, names: pd.Index, annotation: Annotation) -> Naming:
    """Tell what the features of an assay stand for."""
    some, options = pd.Series(names[:: max(1, len(names) // 2_000)]), KINDS[kind].naming
    if "antibody" in options and some.str.contains(r"\|\D").mean() > 0.5:
        return "antibody"  # AKT1|Akt_pS473 is one of several antibodies to a gene's protein.
    if "region" in options and some.str.match(_REGION).mean() > 0.5:
        return "region"
    if "probe" in options and (
        some.str.match(_CPG).mean() > 0.5 or len(annotation.probes(some, needed=False))
    ):
        return "probe"
    return options[0]


def name_rows(
    name: str, spec: AssayInput, matrix: Matrix, what: Naming, annotation: Annotation, audit: Audit
) -> pd.Series:
    """Return the standard name of each row that is kept, by the row's position."""
    typed = pd.Series(matrix.rows)
    names = typed.str.normalize("NFC")
    if what == "gene":
        names = _as_genes(name, spec, matrix, annotation, audit)
    unwanted = names.isin(["", "?"])
    if what not in ("antibody", "other"):
        unwanted |= typed.str.match(_CONTROL if what == "probe" else _CONTROL.rpartition("|")[0])
    if unwanted.any():
        audit.note("Dropped", note("rows_unnamed", assay=name, n=unwanted.sum()))
    if (wanted := read_names(spec.features, audit)) is not None:
        also = annotation.genes.resolve(wanted) if what == "gene" else wanted
        unlisted = ~typed.isin(wanted) & ~names.isin(also)
        audit.note("Dropped", note("rows_not_listed", assay=name, n=unlisted.sum()))
        unwanted |= unlisted
    if unwanted.all():
        cause = "is in `features`" if wanted is not None else "has a name"
        raise InputError(f"{matrix.name}: no feature {cause}. Its rows are {listing(typed, 3)}.")
    return names[~unwanted]


def _as_genes(
    name: str, spec: AssayInput, matrix: Matrix, annotation: Annotation, audit: Audit
) -> pd.Series:
    typed = symbols = pd.Series(matrix.rows)
    probes = None
    if spec.chip is not None:
        probes = split_genes(read_probes(spec.chip))
        audit.record(spec.chip)
    elif KINDS[spec.kind].transcriptome:
        probes = annotation.probes(typed, needed=False)
    if probes is not None and len(probes):
        found = typed.map(probes[probes["gene"] != ""].groupby("probe")["gene"].min())
        symbols = found.where(found.notna(), typed)
        audit.note(
            "Assays", note("probes_with_gene", assay=name, n=found.count(), total=len(typed))
        )
    genes = annotation.genes.resolve(symbols, matrix.second_names)

    dates = undo_dates(typed)
    # MARCH1 and MARC1 both become 1-Mar, and so for 2: two such rows cannot be told apart.
    unclear = dates.isin(["MARCH1", "MARCH2"]) & genes[dates.index].duplicated(keep=False)
    genes[dates.index[unclear]] = ""
    if len(dates):
        pairs = sorted({f"{typed[i]} as {genes[i] or 'ambiguous, left out'}" for i in dates.index})
        audit.note("Assays", note("dates_as_genes", assay=name, genes=pairs))
    return genes


def link_genes(features: pd.Series, what: Naming, annotation: Annotation, *, needed: bool) -> Links:
    """Link named features to genes. Published tables are downloaded only if `needed`."""
    positions = pd.DataFrame({"feature": np.arange(len(features))})
    sex = pd.Series("", positions.index, object)
    if what == "probe":
        keys = features.str.replace(r"_[TB][CO]\d+$", "", regex=True)
        table = annotation.probes(keys, needed=needed)
        links = positions.assign(probe=keys).merge(table, on="probe")
        placed = links[links["chr"].isin(["X", "Y"])]
        sex[placed["feature"].to_numpy()] = placed["chr"].to_numpy()
    elif what == "mirna":
        keys = mirna_keys(features)
        named = bool(keys.str.match(r"(?:mir|let)-\d").any())
        table = annotation.mirna_targets(needed=needed and named)
        # miR-203 became miR-203a, and a table may name only the family, as miR-125 for 125b.
        known = table["mirna"].unique()
        for other in (keys + "a", keys.str.replace(r"(?<=\d)[a-z]+$", "", regex=True)):
            keys = keys.where(keys.isin(known) | ~other.isin(known), other)
        links = positions.assign(mirna=keys).merge(table, on="mirna")
    elif what == "region":
        links = positions.assign(gene="")
        chromosome = features.str.extract(_REGION, expand=False).str.upper()
        sex = chromosome.where(chromosome.isin(["X", "Y"]), "")
    else:
        links = positions.assign(gene=features)
    links = links[["feature"]].assign(gene=annotation.genes.resolve(links["gene"]).to_numpy())
    links = tidy_links(links[links["gene"] != ""])
    if what in ("gene", "probe"):
        chromosome = annotation.genes.sex_chromosome(links["gene"])
        placed = links[chromosome != ""]
        sex[placed["feature"].to_numpy()] = chromosome[chromosome != ""].to_numpy()
    return Links(links, sex.to_numpy(str))


def tidy_links(links: pd.DataFrame) -> pd.DataFrame:
    """Return each link once, sorted."""
    return links.drop_duplicates().sort_values(["feature", "gene"]).reset_index(drop=True)
