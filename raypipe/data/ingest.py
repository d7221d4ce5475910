"""From a study's files to a cohort, its outcomes and an audit."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from raypipe.config.kinds import KINDS, Naming
from raypipe.config.study import Inputs
from raypipe.data import pathways, selection
from raypipe.data.annotation import Annotation, GeneIndex, namespace, spell
from raypipe.data.assays import Transformed, finish_assay, raw_assay, transform_assay
from raypipe.data.checks import CheckedAssay, check_samples
from raypipe.data.clinical import Clinical
from raypipe.data.cohort import Assay, Cohort, GivenClusters, Outcomes, Signatures
from raypipe.data.features import aliases, link_genes, name_rows, naming
from raypipe.data.measurements import without_clinical_features
from raypipe.data.mutations import VariantMatrix, cohort_variants, mask_panels, mask_unsequenced
from raypipe.data.outcomes import as_categories, build_outcomes, interpret, recorded_sex
from raypipe.data.pathways import read_gene_sets
from raypipe.data.readers import orient, read_assays, read_names
from raypipe.data.samples import SampleIndex
from raypipe.data.segments import SegmentMatrix, locate
from raypipe.data.sex import check_sex, exclude_sex_linked
from raypipe.data.transforms import MIN_BATCH, require_correctable
from raypipe.data.user_clusters import UserClusters, read_signatures
from raypipe.data.variables import with_tcga_sites
from raypipe.errors import InputError
from raypipe.io import reference
from raypipe.io.audit import Audit, InputFile
from raypipe.io.matrix import Matrix
from raypipe.io.parallel import Spread, Together, each, in_turn
from raypipe.notes import listing, note

DEFAULT_GENE_SETS = "pid"


@dataclass(frozen=True)
class Ingested:
    """What `read_study` returns.

    Attributes
    ----------
    names
        The labels in `clusters:` that the numbers of `partition` stand in for.
    """

    cohort: Cohort
    outcomes: Outcomes
    audit: Audit
    partition: GivenClusters | None = None
    names: dict[int, str] = field(default_factory=dict)
    signatures: Signatures | None = None


def read_study(
    study: Inputs,
    *,
    needs_pathways: bool,
    needs_network: bool = False,
    may_lack: bool = False,
    hashed: Sequence[InputFile] = (),
    spread: Spread = map,
    together: Together = in_turn,
) -> Ingested:
    """Read, match, transform and audit a study's input, or raise `InputError`.

    The cohort does not depend on the order of rows, columns or assays, nor on the clinical table
    beyond `batch` and `samples`. Files that are `hashed` already are not hashed again.

    With `may_lack`, the analysis has other methods than those that need pathways. It then goes on,
    with a warning, without a published table that the study does not name and that cannot be had,
    and without pathways if the default gene sets cover too little.

    Blocks of long files are parsed through `spread`, and assays are worked on `together`. Neither
    changes the cohort, the audit or which error is raised.
    """
    audit = Audit(inputs=list(hashed))
    try:
        ingestion = _Ingestion(study, needs_pathways, needs_network, audit, spread, together)
        return ingestion.run(may_lack)
    except InputError:
        reference.require(audit, _named_tables(study))  # Their absence may be the cause.
        raise
    except MemoryError:
        raise InputError(
            "The cohort does not fit in memory. List fewer `features` of the widest assay, or use "
            "a larger machine."
        ) from None


def _named_tables(study: Inputs) -> list[object]:
    return [source for _, sources in study.annotation for source in sources]


class _Ingestion:
    """The steps of `read_study`, and what they share."""

    def __init__(
        self,
        study: Inputs,
        needs_pathways: bool,
        needs_network: bool,
        audit: Audit,
        spread: Spread,
        together: Together,
    ) -> None:
        self.study, self.needs_pathways, self.needs_network = study, needs_pathways, needs_network
        self.audit, self.spread, self.together = audit, spread, together
        self.annotation = Annotation(study.annotation, self.audit, go_on=True)
        self.clinical = Clinical(study.clinical, self.audit)
        self.matrices: dict[str, Matrix] = {}
        self.gene_sets = study.gene_sets
        if self.gene_sets is None and needs_pathways:
            self.gene_sets = DEFAULT_GENE_SETS
        self.clusters: UserClusters | None = None

    def run(self, may_lack: bool) -> Ingested:
        study, audit = self.study, self.audit
        sets = self._read_assays_and_gene_sets()
        self._mask_unmeasured()
        columns, table = selection.match_samples(
            study, self.matrices, self.clinical, audit, self._narrow, together=self.together
        )
        self.matrices, table = without_clinical_features(
            study, self.matrices, columns, self.clinical, table, self.known_genes, audit
        )
        samples = table.index
        table = with_tcga_sites(table, study.batch)
        outcomes = build_outcomes(study, self.clinical, table, audit)
        batches = self._batches(table, outcomes)
        if batches is not None:
            columns = self._correctable(columns, batches)
        what = {
            name: naming(study.assays[name].kind, matrix.rows, self.annotation)
            for name, matrix in self.matrices.items()
        }
        self._require_gene_table(sets, what)
        with audit.divided(columns) as audits:
            checked = self._build(what, columns, samples, batches, audits)
        network = self.annotation.network() if self.needs_network else None
        lacking = reference.missing(audit)
        # Published gene sets bring HGNC's table with them.
        published = reference.is_published(self.gene_sets)
        genes = self.annotation.current_symbols if published else self.annotation.genes
        for name in checked if not self.annotation.genes.tables else ():
            if what[name] == "gene":
                checked[name] = self._placed(name, checked[name], genes)
        if study.sex_chromosomes == "exclude":
            checked = exclude_sex_linked(checked, audit)
        assays = {name: item.assay for name, item in checked.items()}
        self._require_discovery(assays)
        for name in check_samples(checked, samples, audit, self.together):
            assays[name] = replace(assays[name], discovery=np.zeros_like(assays[name].discovery))
        if sets is not None:
            sets = self._in_the_cohorts_names(sets, assays)
        self._require_references(lacking, may_lack)
        try:
            members, gene_sets = self._map_pathways(assays, sets, samples, what)
        except pathways.LowCoverage as error:
            # Whoever names gene sets wants their scores, and should hear at once that none map.
            if not may_lack or (study.gene_sets is not None and not lacking):
                raise
            members, gene_sets = {}, {}
            audit.warnings.append(note("no_pathway_scores", cause=str(error)))
        check_sex(checked, recorded_sex(table), audit)
        cohort = Cohort(samples.tolist(), assays, members, gene_sets, network)
        audit.sample_assays = cohort.sample_assays
        partition, signatures, names = None, None, dict[int, str]()
        if self.clusters:
            numbers, names = self.clusters.numbered(cohort.samples)
            partition = GivenClusters(numbers)
        if study.signatures is not None:
            genes = self.annotation.genes
            signatures = Signatures(read_signatures(study.signatures, genes, assays, audit))
        return Ingested(cohort, outcomes, audit, partition, names, signatures)

    def _read_assays_and_gene_sets(self) -> pd.DataFrame | None:
        study, audit = self.study, self.audit
        self.matrices = read_assays(
            study,
            self.annotation,
            audit,
            needs_genes=self.needs_pathways,
            spread=self.spread,
            together=self.together,
        )
        sets = None
        if reference.is_published(self.gene_sets):
            for file in reference.obtain(
                self.gene_sets, audit, purpose="score pathways", go_on=True
            ):
                sets = read_gene_sets(file, Audit())
        elif self.gene_sets is not None:
            sets = read_gene_sets(self.gene_sets, audit)
        known = self.annotation.genes.names
        if sets is not None:
            known = known.append(pd.Index(spell(sets["gene"].unique())))
        self.known_genes = known
        self.matrices = orient(self.matrices, known, self.clinical.possible_names)
        return sets

    def _narrow(self, samples: SampleIndex, keep: np.ndarray) -> np.ndarray:
        if self.study.clusters is None:
            return keep
        orders = [matrix.columns for matrix in self.matrices.values()]
        self.clusters = UserClusters(self.study.clusters, samples, orders, self.audit)
        return self.clusters.narrow(keep)

    def _batches(self, table: pd.DataFrame, outcomes: Outcomes) -> pd.Series | None:
        if self.study.batch is None:
            return None
        column = self.clinical.column(table, self.study.batch, "batch")
        batches = as_categories(interpret(column))
        labels = outcomes.clinical[outcomes.labels]
        require_correctable(batches, labels, self.clinical.name)
        return batches if batches.nunique() > 1 else None

    def _correctable(
        self, columns: dict[str, pd.Series], batches: pd.Series
    ) -> dict[str, pd.Series]:
        """Leave a sample out of an assay that has too few others of its batch to correct it."""
        kept = {}
        for name, at in columns.items():
            own, binary = batches[at.index], KINDS[self.study.assays[name].kind].binary
            few = (own.map(own.value_counts()) < MIN_BATCH) & (own.nunique() > 1 and not binary)
            if few.any():
                self.audit.warnings.append(
                    note("batch_too_small", assay=name, samples=at.index[few])
                )
            kept[name] = at[~few]
        lost = batches.index.difference(pd.concat(kept.values()).index).tolist()
        if lost := lost or [name for name, at in kept.items() if at.empty]:
            raise InputError(
                f"{self.clinical.name}: nothing of {listing(lost)} can be corrected for "
                f"{batches.name!r}, as that takes {MIN_BATCH} samples of a batch in an assay. "
                "Merge the small batches, or remove `batch`."
            )
        return kept

    def _mask_unmeasured(self) -> None:
        """Make gaps of the zeros that stand for samples and genes which were not sequenced."""
        for name, matrix in self.matrices.items():
            spec = self.study.assays[name]
            if KINDS[spec.kind].binary:
                sequenced = read_names(spec.sequenced, self.audit)
                mask_unsequenced(name, spec, sequenced, matrix, self.audit)
            mask_panels(matrix, spec.panels, spec.sample_panels, self.audit)

    def _require_gene_table(self, sets: pd.DataFrame | None, what: dict[str, Naming]) -> None:
        """Fetch the gene table if what must be joined is named in different ways."""
        needed = [namespace(sets["gene"])] if sets is not None and self.needs_pathways else []
        for name, matrix in self.matrices.items():
            smoothed = self.needs_network and KINDS[self.study.assays[name].kind].binary
            needed += ["symbol"] if smoothed else []
            if (self.needs_pathways or smoothed) and what[name] in ("gene", "probe", "mirna"):
                own = namespace(pd.Series(matrix.rows)) if what[name] == "gene" else "symbol"
                needed.append(own)
        if len(set(needed)) > 1:
            self.annotation.require_genes()

    def _build(
        self,
        what: dict[str, Naming],
        columns: dict[str, pd.Series],
        samples: pd.Index,
        batches: pd.Series | None,
        audits: dict[str, Audit],
    ) -> dict[str, CheckedAssay]:
        """Work on all assays at once, but in turn wherever the annotation may fetch a table."""
        study, annotation = self.study, self.annotation
        typed = {name: matrix.rows for name, matrix in self.matrices.items()}
        names = {
            name: name_rows(name, study.assays[name], matrix, what[name], annotation, audits[name])
            for name, matrix in self.matrices.items()
        }
        loci, variants = {}, {}

        def transform(name: str) -> Transformed:
            matrix = self.matrices.pop(name)
            raw = raw_assay(name, study, matrix, names[name], columns[name])
            if isinstance(matrix, SegmentMatrix):
                loci[name] = matrix.loci
            if isinstance(matrix, VariantMatrix):
                variants[name] = cohort_variants(matrix, names[name], columns[name], raw.features)
            del matrix  # The raw values may take as much memory as all the rest.
            return transform_assay(raw, study, batches, audits[name], self.spread)

        def finish(name: str) -> CheckedAssay:
            spec, own, genes = study.assays[name], data.pop(name), annotation.genes
            traits, order = KINDS[spec.kind], columns[name].index
            by_gene = what[name] == "gene"
            assay = replace(
                finish_assay(
                    name, study, own, links[name], samples.isin(order), batches, audits[name]
                ),
                variants=variants.get(name),
                territory=spec.territory,
                loci=locate(own.features, genes, loci.get(name)) if traits.segmented else None,
                aliases=aliases(typed[name], names[name], own.features, genes) if by_gene else {},
            )
            placed = links[name].placed or traits.binary
            return CheckedAssay(assay, samples.get_indexer(order), links[name].sex, placed)

        data = each(self.together, transform, columns)
        links = {
            name: link_genes(
                data[name].features, what[name], annotation, needed=self.needs_pathways
            )
            for name in columns
        }
        return each(self.together, finish, columns)

    def _placed(self, name: str, item: CheckedAssay, genes: GeneIndex) -> CheckedAssay:
        """Give genes their chromosomes from a table that came too late to rename them."""
        assay, exclude = item.assay, self.study.sex_chromosomes == "exclude"
        if not genes.tables:
            self.audit.note("Checks", note("no_gene_table", assay=name))
            return item
        symbols = genes.resolve(assay.features)
        sex = np.where(item.sex == "", genes.sex_chromosome(symbols).to_numpy(str), item.sex)
        if (new := assay.discovery & (sex != "") & exclude).any():
            found = {
                "n": new.sum(),
                "term": "on a sex chromosome",
                "genes": listing(symbols[new], 4),
            }
            self.audit.note("Dropped", note("features_left_out", assay=name, **found))
        unplaced = assay.loci is not None and not assay.loci["arm"].any()
        loci = locate(symbols, genes, None) if unplaced else assay.loci
        assay = replace(assay, discovery=assay.discovery & ~new, loci=loci)
        placed = item.placed or genes.placed(symbols).mean() > 0.5
        return replace(item, assay=assay, sex=sex, placed=placed)

    def _require_discovery(self, assays: dict[str, Assay]) -> None:
        idle = [name for name, assay in assays.items() if not assay.discovery.any()]
        why = "all are constant, too rare, mostly missing or on a sex chromosome"
        if len(idle) == len(assays):
            raise InputError(
                f"No feature of {' or '.join(idle)} can tell samples apart: {why}. Check the files."
            )
        self.audit.warnings += [note("assay_uninformative", assay=name, term=why) for name in idle]

    def _in_the_cohorts_names(self, sets: pd.DataFrame, assays: dict[str, Assay]) -> pd.DataFrame:
        sets = sets.assign(gene=self.annotation.genes.resolve(sets["gene"]).to_numpy())
        if reference.is_published(self.gene_sets):
            measured = pd.concat(assay.genes["gene"] for assay in assays.values()).drop_duplicates()
            sets = self.annotation.with_retired_symbols(sets, measured)
        return sets[sets["gene"] != ""].drop_duplicates().sort_values(["set", "gene"])

    def _require_references(self, lacking: list[str], may_lack: bool) -> None:
        """Refuse to go on without a table that the study names, or that its settings call for."""
        essential = _named_tables(self.study)
        if self.needs_network or (self.needs_pathways and not may_lack):
            essential += lacking
        reference.require(self.audit, essential + [self.study.gene_sets] * self.needs_pathways)
        if absent := reference.missing(self.audit):
            self.audit.warnings.insert(0, note("references_incomplete", terms=absent))

    def _map_pathways(
        self,
        assays: dict[str, Assay],
        sets: pd.DataFrame | None,
        samples: pd.Index,
        what: dict[str, Naming],
    ) -> tuple[pathways.Pathways, dict[str, list[str]]]:
        if sets is None:
            return {}, {}
        if self.needs_pathways:
            by_table = [name for name in assays if what[name] in ("probe", "mirna")]
            undecided = [name for name in by_table if assays[name].genes.empty]
            pathways.require_named(assays, sets, undecided if reference.missing(self.audit) else [])
        members = pathways.map_pathways(assays, sets, self.annotation.genes.names, self.audit)
        if self.needs_pathways:
            pathways.require_coverage(assays, members, sets, samples, self.audit)
        return members, {str(name): genes.tolist() for name, genes in sets.groupby("set")["gene"]}
