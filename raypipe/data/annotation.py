"""The tables that link features to genes, in our own layout or their publishers'."""

import csv
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

import pandas as pd

from raypipe.data import files
from raypipe.data.audit import Audit
from raypipe.data.files import Source
from raypipe.data.genes import GeneIndex, plain_chromosome
from raypipe.data.reference import obtain
from raypipe.data.spec import AnnotationInput
from raypipe.data.tables import as_text, find_column, open_table, read_columns, to_numbers
from raypipe.errors import InputError

CHROMOSOME = ("chr", "chrom", "chromosome", "CpG_chrm", "chromosome_name")
_SYMBOL = ("symbol", "gene", "gene symbol", "hugo symbol", "hgnc symbol", "gene name")
_GENES = {
    "symbol": _SYMBOL,
    "ensembl": ("ensembl", "ensembl_gene_id", "ensembl_id", "ensgene", "gene stable id"),
    "entrez": ("entrez", "entrez_id", "entrez_gene_id", "entrezgene"),
    "previous": ("previous", "prev_symbol", "previous symbols", "aliases", "alias"),
    "chr": (*CHROMOSOME, "location"),
    "start": ("start", "start_position"),
    "end": ("end", "end_position"),
}
_PROBES = {
    "probe": ("probe", "probe id", "probe set id", "IlmnID", "id"),
    "gene": ("gene", "genesUniq", "UCSC_RefGene_Name", *_SYMBOL),
    "chr": CHROMOSOME,
}
_TARGETS = {"mirna": ("mirna",), "gene": ("gene", "target gene", "target", *_SYMBOL)}
_EDGES = {
    "gene_a": ("gene_a", "protein1", "gene1"),
    "gene_b": ("gene_b", "protein2", "gene2"),
    "score": ("combined_score",),
}
_PROTEINS = {"protein": ("string_protein_id",), "gene": ("preferred_name",)}
_STRING_HIGH_CONFIDENCE = 700
_PROBES_ON_27K, _PROBES_ON_450K = 27_578, 485_577


def mirna_keys(names: pd.Series) -> pd.Series:
    """Return ``mir-125b`` for hsa-miR-125b-5p, hsa-mir-125b-1, MIR125B1 and hsa.miR.125b."""
    text = (
        names.str.normalize("NFKC")
        .str.strip(" .")
        .str.lower()
        .str.replace(r"[._]", "-", regex=True)
    )
    parts = text.str.extract(r"^(?:[a-z]{3}-)??(?:mir-?(?=let))?(mir|let)-?(\d+[a-z]*)")
    keys = parts[0].astype(object) + "-" + parts[1].astype(object)
    return keys.where(keys.notna(), text)


def read_probes(source: Source) -> pd.DataFrame:
    """Return a probe table or CHIP file as ``probe``, ``gene`` and ``chr``, a row per gene."""
    table = _read(source, _PROBES, ["probe", "gene"])
    table["chr"] = plain_chromosome(table["chr"]) if "chr" in table else ""
    return table


def split_genes(probes: pd.DataFrame) -> pd.DataFrame:
    """Give each gene of a probe its own row, with an empty name where it has none."""
    probes = probes.assign(gene=probes["gene"].str.split(r"\s*(?:[;,]|///)\s*")).explode("gene")
    unnamed = probes["gene"].isin(["NA", "---", "."])
    return probes.assign(gene=probes["gene"].where(~unnamed, "")).reset_index(drop=True)


def _read(source: Source, wanted: Mapping[str, Sequence[str]], required: list[str]) -> pd.DataFrame:
    with open_table(source) as table:
        return read_columns(table, wanted, required=required)


def _read_genes(source: Source) -> pd.DataFrame:
    if not isinstance(source, str) or files.extension(source) != ".gtf":
        genes = _read(source, _GENES, ["symbol"])
        if "entrez" in genes:
            ids = to_numbers(genes["entrez"], files.describe(source))
            genes["entrez"] = as_text(pd.Series(ids)).to_pylist()
        return genes
    names = {0: "chr", 2: "type", 3: "start", 4: "end", 8: "about"}
    with files.open_text(source) as stream:
        chunks = pd.read_csv(
            stream, sep="\t", comment="#", header=None, usecols=list(names), dtype=str,
            quoting=csv.QUOTE_NONE, chunksize=100_000,
        )  # fmt: skip
        genes = pd.concat(chunk[chunk[2] == "gene"] for chunk in chunks).rename(columns=names)
    genes["symbol"] = genes["about"].str.extract(r'gene_name "([^"]+)"', expand=False)
    genes["ensembl"] = genes["about"].str.extract(r'gene_id "([^"]+)"', expand=False)
    return genes.drop(columns=["type", "about"]).fillna("")


class Annotation:
    """A study's tables. One that the study lacks is downloaded only if it is `needed`."""

    def __init__(self, given: AnnotationInput, audit: Audit) -> None:
        self.given, self._audit = given, audit
        self.genes = GeneIndex([_read_genes(file) for file in self._files(given.genes)])

    def _files(self, sources: Iterable[Source], purpose: str = "") -> list[Source]:
        return [file for source in sources for file in obtain(source, self._audit, purpose=purpose)]

    def require_genes(self) -> None:
        """Make sure that there is a gene table."""
        if not self.genes.tables:
            found = self._files(["hgnc"], "translate between gene symbols and IDs")
            self.genes = GeneIndex([_read_genes(file) for file in found])

    def published_positions(self, genome: str) -> pd.DataFrame:
        """Return the published gene table of a genome build."""
        return _read_genes(self._files([genome], "map copy-number segments to genes")[0])

    @cached_property
    def _given_probes(self) -> list[pd.DataFrame]:
        return [read_probes(file) for file in self._files(self.given.probes)]

    def probes(self, names: pd.Series, *, needed: bool) -> pd.DataFrame:
        """Return what is known of the probes `names`: ``probe``, ``gene`` and ``chr``."""
        tables = list(self._given_probes)
        if not tables and needed:
            arrays = ["450k", "epic", "27k"]
            if len(names) > _PROBES_ON_450K or 0.7 * _PROBES_ON_27K < len(names) <= _PROBES_ON_27K:
                arrays.sort(key=("epic" if len(names) > _PROBES_ON_450K else "27k").__ne__)
            unknown = names
            for array in arrays:
                tables.append(read_probes(self._files([array], "map CpG probes to genes")[0]))
                unknown = unknown[~unknown.isin(tables[-1]["probe"])]
                if len(unknown) <= 0.02 * len(names):
                    break
        if not tables:
            return pd.DataFrame(columns=["probe", "gene", "chr"], dtype=object)
        return split_genes(pd.concat(table[table["probe"].isin(names)] for table in tables))

    def mirna_targets(self, *, needed: bool) -> pd.DataFrame:
        """Return ``mirna``, as `mirna_keys` spells it, and ``gene``."""
        sources = self.given.mirna_targets or (["mirtarbase"] if needed else [])
        found = self._files(sources, "map miRNAs to their target genes")
        if not found:
            return pd.DataFrame(columns=list(_TARGETS), dtype=object)
        table = pd.concat(_read(file, _TARGETS, list(_TARGETS)) for file in found)
        codes, names = pd.factorize(table["mirna"])
        return table.assign(mirna=mirna_keys(pd.Series(names)).to_numpy()[codes])

    def network(self) -> pd.DataFrame:
        """Return each edge of the protein network once, sorted."""
        edges, proteins = [], []
        for file in self._files(self.given.network or ["string"], "smooth mutations"):
            with open_table(file) as table:
                if find_column(table.columns, _PROTEINS["protein"]):
                    proteins.append(read_columns(table, _PROTEINS, required=list(_PROTEINS)))
                    continue
                found = read_columns(table, _EDGES, required=["gene_a", "gene_b"])
            if "score" in found:
                score = to_numbers(found["score"], table.name)
                found = found[score * (1000 if score.max() <= 1 else 1) >= _STRING_HIGH_CONFIDENCE]
            edges.append(found[["gene_a", "gene_b"]])
        ends = pd.concat(edges).melt()["value"] if edges else pd.Series([], dtype=object)
        if proteins:
            ends = ends.map(pd.concat(proteins).groupby("protein")["gene"].min()).fillna("")
        if not len(ends) or ends[:1].str.contains("ENSP").any():
            raise InputError(
                "`annotation.network` links no genes. Give a table with the columns gene_a and "
                "gene_b, or STRING's two files as `network: [LINKS, INFO]`."
            )
        codes, genes = pd.factorize(self.genes.resolve(ends), sort=True)
        a, b = codes.reshape(2, -1)
        pairs = pd.DataFrame({"gene_a": a.clip(max=b), "gene_b": a.clip(min=b)})
        pairs = pairs[(a != b) & (genes[pairs["gene_a"]] != "")].drop_duplicates()
        pairs = pairs.sort_values(["gene_a", "gene_b"])
        return pd.DataFrame({end: genes[pairs[end]] for end in pairs})
