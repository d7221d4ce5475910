"""What the rows of an assay are called, and which genes they stand for."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa

from raypipe.config.kinds import KINDS, Naming
from raypipe.config.study import AssayInput
from raypipe.data.annotation import (
    ENSEMBL,
    Annotation,
    GeneIndex,
    mirna_keys,
    probe_keys,
    read_probes,
    spell,
    split_genes,
    undo_dates,
)
from raypipe.data.readers import read_names
from raypipe.errors import InputError
from raypipe.io.audit import Audit
from raypipe.io.matrix import Matrix
from raypipe.io.numbers import matching
from raypipe.notes import listing, note

_CPG = r"(?i)^(cg\d+|ch\.\w+\.\d+[FR]|rs\d+)(?:_[TB][CO]\d+)?$"
_REGION = r"(?i)^(?:chr)?(\d\d?|X|Y)(?:[pq](?:\d|$)|:)"
_CONTROL = r"AFFX-|ERCC-\d{5}|__[a-z]|N_(?:unmapped|multimapping|noFeature|ambiguous)$"
_UNNAMED = ("", "?", "-", "--", "---", "NA", "N/A", "#N/A", "NAN", "nan")
# What follows a protein's name in an antibody's: a site, a cleavage, or host and validation.
_ANTIBODY_SUFFIX = (
    r"(?i)(?:[-_. ]+p?[STY]\d{2,}[sty]?(?:[-_./ ]*p?[STY]?\d+[sty]?)*|[-_. ]*cleaved\w*)?"
    r"(?:-[RMG]-[VCEQ])?$"
)
# Protein names that antibody panels use in place of the gene's symbol. The list is model-compiled.
_PROTEINS = (
    "1433BETA:YWHAB 1433EPSILON:YWHAE 1433ZETA:YWHAZ 4EBP1:EIF4EBP1 53BP1:TP53BP1 ACC:ACACA "
    "ACC1:ACACA AKT:AKT1 AMPK:PRKAA1 AMPKALPHA:PRKAA1 ANNEXIN1:ANXA1 ANNEXINVII:ANXA7 ARAF:ARAF "
    "BAK:BAK1 BCL2:BCL2 BCLXL:BCL2L1 BECLIN:BECN1 BETACATENIN:CTNNB1 BIM:BCL2L11 BRAF:BRAF "
    "CASPASE3:CASP3 CASPASE7:CASP7 CASPASE8:CASP8 CAVEOLIN1:CAV1 CD20:MS4A1 CD31:PECAM1 "
    "CD49B:ITGA2 CHK1:CHEK1 CHK2:CHEK2 CJUN:JUN CKIT:KIT CLAUDIN7:CLDN7 CMET:MET CMYC:MYC "
    "CRAF:RAF1 CYCLINB1:CCNB1 CYCLIND1:CCND1 CYCLINE1:CCNE1 CYCLINE2:CCNE2 DJ1:PARK7 "
    "ECADHERIN:CDH1 EIF4G:EIF4G1 ERALPHA:ESR1 ERK2:MAPK1 FIBRONECTIN:FN1 FOXO3A:FOXO3 GSK3:GSK3B "
    "HER2:ERBB2 HER3:ERBB3 HEREGULIN:NRG1 HSP70:HSPA1A JNK:MAPK8 JNK2:MAPK9 KI67:MKI67 KU80:XRCC5 "
    "LKB1:STK11 MAPK:MAPK1 MEK1:MAP2K1 MIG6:ERRFI1 NCADHERIN:CDH2 NFKBP65:RELA NRAS:NRAS "
    "P16INK4A:CDKN2A P21:CDKN1A P27:CDKN1B P38:MAPK14 P38MAPK:MAPK14 P53:TP53 P70S6K:RPS6KB1 "
    "P90RSK:RPS6KA1 PAI1:SERPINE1 PAXILLIN:PXN PCADHERIN:CDH3 PDL1:CD274 PI3KP110ALPHA:PIK3CA "
    "PI3KP85:PIK3R1 PKCALPHA:PRKCA PKCDELTA:PRKCD PR:PGR PRAS40:AKT1S1 RAPTOR:RPTOR RB:RB1 "
    "S6:RPS6 SHC:SHC1 SMAC:DIABLO SNAIL:SNAI1 STAT5ALPHA:STAT5A STATHMIN:STMN1 TUBERIN:TSC2 "
    "VEGFR2:KDR YAP:YAP1 YB1:YBX1"
)
_PROTEIN_GENES = {name: gene for pair in _PROTEINS.split() for name, gene in [pair.split(":")]}


@dataclass(frozen=True)
class Links:
    """Columns ``feature`` (a position) and ``gene``; and X, Y or "" for each feature.

    The features are `placed` if the chromosomes of most of them are known.
    """

    genes: pd.DataFrame
    sex: np.ndarray
    placed: bool


def naming(kind: str, names: pd.Index, annotation: Annotation) -> Naming:
    """Tell what the features of an assay stand for."""
    some, options = pd.Series(names[:: max(1, len(names) // 2_000)]), KINDS[kind].naming
    if "antibody" in options:
        # AKT1|Akt_pS473 and Akt_pS473 are among several antibodies to one gene's protein.
        paired = some.str.contains(r"\|\D") & ~some.str.contains(
            rf"(?:^|\|){ENSEMBL}[.\d]*(?:$|\|[^|]*$)"
        )
        if (paired | (_antibody_genes(some) != some.str.partition("|")[0])).mean() > 0.02:
            return "antibody"
    if "region" in options and some.str.match(_REGION).mean() > 0.5:
        return "region"
    if "probe" in options and (
        some.str.match(_CPG).mean() > 0.5 or len(annotation.probes(some, needed=False))
    ):
        return "probe"
    return options[0]


def _antibody_genes(names: pd.Series) -> pd.Series:
    """Return the genes before the bar, or else that of the protein which the name starts with."""
    stems = names.str.replace(_ANTIBODY_SUFFIX, "", regex=True)
    keys = stems.str.upper().str.replace(r"[\W_]|^X(?=\d)", "", regex=True)
    genes = keys.map(_PROTEIN_GENES).astype(object).where(keys.isin(_PROTEIN_GENES), stems)
    return genes.where(~names.str.contains("|", regex=False), names.str.partition("|")[0])


def name_rows(
    name: str, spec: AssayInput, matrix: Matrix, what: Naming, annotation: Annotation, audit: Audit
) -> pd.Series:
    """Return the standard name of each row that is kept, by the row's position."""
    typed = pd.Series(matrix.rows)
    if what == "gene":
        names = _as_genes(name, spec, matrix, annotation, audit)
    else:
        names = typed.str.normalize("NFC")
    if what == "antibody":
        paired = typed.str.contains(r"\|\D")
        names = names.where(paired, annotation.genes.resolve(typed, matrix.second_names))
    unwanted = names.isin(_UNNAMED if what != "other" else ["", "?"])
    if what not in ("antibody", "other"):
        controls = _CONTROL + r"|rs\d+$" * (what == "probe")  # An array's genotyping probes
        unwanted |= matching(pa.array(typed, pa.string()), f"^({controls})")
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
    names = names[~unwanted]
    if not KINDS[spec.kind].binary and (repeats := names.duplicated()).any():
        genes = sorted(set(names[repeats]))
        audit.note(
            "Assays", note("rows_averaged", assay=name, n=repeats.sum(), genes=listing(genes))
        )
    return names


def aliases(
    typed: pd.Index, names: pd.Series, features: pd.Series, genes: GeneIndex
) -> dict[str, str]:
    """Return the features under their other names: as the rows were `typed`, and in `genes`."""
    own = names.set_axis(spell(typed[names.index]))
    both = pd.concat([own[own.isin(features)].sort_values(), genes.other_names(features)])
    both = both[~both.index.duplicated() & ~both.index.isin(features)]
    return dict(sorted(both.items()))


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
    sex, placed = pd.Series("", positions.index, object), True
    if what == "probe":
        table = annotation.probes(features, needed=needed)
        links = positions.assign(probe=probe_keys(features)).merge(table, on="probe")
        placed = links["feature"][links["chr"] != ""].nunique() > len(features) / 2
        on_sex = links[links["chr"].isin(["X", "Y"])]
        sex[on_sex["feature"].to_numpy()] = on_sex["chr"].to_numpy()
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
    elif what == "antibody":
        genes = _antibody_genes(features).str.split(r"[ ;,/]+")
        links = positions.assign(gene=genes).explode("gene")
    else:
        links = positions.assign(gene=features)
    links = links[["feature"]].assign(gene=annotation.genes.resolve(links["gene"]).to_numpy())
    links = tidy_links(links[links["gene"] != ""])
    if what in ("gene", "probe", "antibody"):
        chromosome = annotation.genes.sex_chromosome(links["gene"])
        sex[links["feature"][chromosome != ""].to_numpy()] = chromosome[chromosome != ""].to_numpy()
        by_gene = links["feature"][annotation.genes.placed(links["gene"])].nunique()
        placed = by_gene > len(features) / 2 or (what == "probe" and placed)
    return Links(links, sex.to_numpy(str), placed)


def tidy_links(links: pd.DataFrame) -> pd.DataFrame:
    """Return each link once, sorted."""
    return links.drop_duplicates().sort_values(["feature", "gene"]).reset_index(drop=True)
