"""Gene identifiers, and the tables that link probes, miRNAs and positions to genes."""

import csv
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from raypipe.config.study import AnnotationInput
from raypipe.errors import InputError
from raypipe.io import files
from raypipe.io.audit import Audit
from raypipe.io.files import Source
from raypipe.io.numbers import matching
from raypipe.io.reference import obtain
from raypipe.io.tables import as_text, find_column, open_table, read_columns, to_numbers
from raypipe.notes import note

ENSEMBL = r"ENSG\d{11}"
ENTREZ = r"\d+"

# Genes on X and Y that are known without a gene table: those whose expression differs by sex,
# and enough well-known others to find the rest by. The lists are model-compiled.
_SEX_GENES = {
    "Y": "AMELY BCORP1 CYorf15A CYorf15B DAZ1 DAZ2 DAZ3 DAZ4 DDX3Y EIF1AY JARID1D KDM5D LINC00278 "
    "NLGN4Y PCDH11Y PRKY RBMY1A1 RPS4Y1 RPS4Y2 SMCY SRY TBL1Y TMSB4Y TSPY1 TTTY10 TTTY14 TTTY15 "
    "TXLNGY USP9Y UTY ZFY",
    "X": "DDX3X EIF1AX EIF2S3 HDHD1 JPX KDM5C KDM6A PNPLA4 PRKX PUDP RPS4X SMC1A STS TSIX TXLNG "
    "USP9X XIST ZFX ZRSR2",
}
_X_LANDMARKS = (
    "ABCB7 ABCD1 ACE2 ACSL4 AFF2 AIFM1 ALAS2 AMER1 AMOT AP1S2 APOO AR ARAF ARHGAP4 ARHGAP6 ARHGEF6 "
    "ARHGEF9 ARMCX1 ARMCX2 ARX ATP11C ATP6AP1 ATP6AP2 ATP7A ATRX AVPR2 BCAP31 BCOR BCORL1 BEX1 "
    "BEX2 BGN BMX BRWD3 BTK CACNA1F CASK CD40LG CDKL5 CETN2 CHM CHRDL1 CLCN4 CLCN5 CNKSR2 COL4A5 "
    "COL4A6 CUL4B CXCR3 CYBB DACH2 DCX DIAPH2 DKC1 DLG3 DMD DOCK11 DUSP9 EBP EDA EFNB1 ELF4 ELK1 "
    "EMD F8 F9 FANCB FGD1 FGF13 FHL1 FLNA FMR1 FOXO4 FOXP3 FRMPD4 G6PD GABRA3 GATA1 GDI1 GJB1 GK "
    "GLA GPC3 GPC4 GPM6B GRIA3 GRPR HCCS HCFC1 HDAC6 HDAC8 HEPH HPRT1 HS6ST2 HTR2C HUWE1 IDH3G IDS "
    "IGBP1 IGSF1 IKBKG IL13RA1 IL1RAPL1 IL1RAPL2 IL2RG IQSEC2 IRAK1 IRS4 L1CAM LAMP2 MAGED1 MAGED2 "
    "MAGT1 MAMLD1 MAOA MAOB MBNL3 MECP2 MED12 MED14 MID1 MID2 MORF4L2 MPP1 MSN MTM1 NAA10 NDP "
    "NDUFA1 NHS NLGN3 NLGN4X NONO NOX1 NR0B1 NSDHL OCRL OFD1 OGT OPHN1 OTC PAK3 PCDH11X PCDH19 "
    "PDHA1 PDK3 PGK1 PGRMC1 PHEX PHF6 PHF8 PHKA1 PHKA2 PIGA PIM2 PLP1 PLS3 PLXNA3 POLA1 PORCN "
    "PQBP1 PRDX4 PRPS1 PRPS2 PSMD10 RBBP7 RBM10 RBM3 RBMX RPGR RPL10 RPS6KA3 RPS6KA6 SAT1 SH2D1A "
    "SH3KBP1 SHROOM2 SHROOM4 SLC16A2 SLC25A5 SLC6A8 SLC9A6 SMARCA1 SMS SOX3 SRPX SSR4 STAG2 "
    "SUV39H1 SYN1 SYP TAF1 TBL1X TFE3 THOC2 TIMP1 TLR7 TLR8 TMSB4X TRPC5 TSC22D3 TSPAN6 TSPAN7 "
    "UBA1 UBE2A UPF3B USP11 VBP1 WAS WDR45 WNK3 XIAP XK ZIC3 ZMYM3 ZNF41 "
)
XIST = ("XIST", "ENSG00000229807", "7503")
_SEX_IDS = {
    "Y": "ENSG00000129824 ENSG00000067048 ENSG00000012817 ENSG00000198692 ENSG00000114374 "
    "ENSG00000183878 ENSG00000067646 ENSG00000165246 ENSG00000154620 ENSG00000131002 "
    "ENSG00000099725 6192 8653 8284 9086 8287 7404 7544 22829 9087 246126 5616",
    "X": "ENSG00000229807 ENSG00000270641 7503 9383",
}

_RESPELLINGS = (
    (rf"^({ENSEMBL})\.\d+(_\d+)?(_PAR_Y)?$", r"\1"),
    (r"^(\d+)\.0$", r"\1"),
    (r"^(C[0-9XY]+)ORF(\d)", r"\1orf\2"),
    (r"^(HLA|MT|NKX\d|KRTAP\d+|H[1-4])\.", r"\1-"),  # R turns dashes into dots.
)
# A symbol and an ID in one name, as RSEM, DepMap, R's make.names and others join them.
_VERSIONED, _NAME = rf"{ENSEMBL}(?:\.\d+)?(?:_PAR_Y)?", r"[A-Za-z][A-Za-z0-9._@-]*?"
_PAIRS = (
    rf"^({_NAME})\s*[(\[]({_VERSIONED})[)\]]$",
    r"^([A-Z](?:[A-Z0-9._@-]|orf)*)\s*[(\[](\d+(?:\.0)?|Unknown)[)\]]$",
    rf"^({_VERSIONED})\s*[(\[]({_NAME})[)\]]$",
    rf"^({_NAME})\.\.(\d+|{_VERSIONED})\.$",
    rf"^({_NAME})[-_:;,./ ]+({_VERSIONED})$",
    rf"^({_VERSIONED})[-_:;,./ ]+([A-OQ-Za-z][\w.@-]*|P(?:[^A]|A[^R]|AR[^_])[\w.@-]*)$",
)
# What a spreadsheet makes of SEPT2: 2-Sep, Sep-02, 2-Sep-24, or a date in full.
_MONTHS = {"MAR": "MARCH", "SEP": "SEPT", "DEC": "DEC", "03": "MARCH", "09": "SEPT", "12": "DEC"}
_DATES = (
    r"^0?(?P<day>\d{1,2})[-. ]+(?P<month>MAR|SEP|DEC)T?(?:[-. ]\d+)?$",
    r"^(?P<month>MAR|SEP|DEC)T?[-. ]0?(?P<day>\d{1,2})$",
    r"^\d{4}-(?P<month>03|09|12)-0?(?P<day>\d{1,2})(?: 00:00:00)?$",
)
# The symbols that HGNC replaced because spreadsheets turn them into dates.
_RENAMED = (
    {f"MARCH{n}": f"MARCHF{n}" for n in range(1, 12)}
    | {f"SEPT{n}": f"SEPTIN{n}" for n in range(1, 15)}
    | {"SEPT15": "SELENOF", "SEP15": "SELENOF", "DEC1": "DELEC1"}
    | {"MARC1": "MTARC1", "MARC2": "MTARC2"}
)


def undo_dates(names: pd.Series) -> pd.Series:
    """Return the symbol behind each name that is a date, under the index of `names`."""
    suspects = names[matching(pa.array(names, pa.string()), r"(?i)^\d+[-. ]|^(MAR|SEP|DEC)T?[-. ]")]
    symbols = pd.Series(np.nan, suspects.index, object)
    for pattern in _DATES if len(suspects) else ():
        parts = suspects.str.upper().str.extract(pattern).dropna()
        if len(parts):
            symbols[parts.index] = parts["month"].map(_MONTHS) + parts["day"]
    return symbols.dropna()


def spell(names: Sequence[str] | pd.Index | pd.Series) -> pd.Series:
    """Return identifiers in standard form, as far as that needs no table."""
    codes, distinct = pd.factorize(np.asarray(names, object))
    text = pa.array(distinct, pa.string())
    # Most are plain symbols or IDs already.
    plain = pc.and_(pc.ascii_is_alnum(text), pc.equal(text, pc.ascii_upper(text)))
    odd = ~np.asarray(pc.and_not(plain, pc.match_substring(text, "ORF")))
    genes = pd.Series(distinct, dtype=object)
    if odd.any():
        genes[odd] = _respell(pc.utf8_trim_whitespace(text.filter(odd))).to_numpy()
    renamed = genes.isin(_RENAMED)
    genes[renamed] = genes[renamed].map(_RENAMED)
    return pd.Series(genes.to_numpy()[codes], dtype=object)


def _respell(typed: pa.Array) -> pd.Series:
    text = pc.utf8_upper(pc.utf8_normalize(typed, "NFKC"))
    for pattern, replacement in _RESPELLINGS:
        text = pc.replace_substring_regex(text, pattern, replacement)
    genes = pd.Series(text.to_numpy(zero_copy_only=False), dtype=object)
    dates = undo_dates(genes)
    # What cannot be a symbol, such as 1000_at, keeps its letter case.
    foreign = ~matching(text, r"^[A-Za-z0-9.@-]*$")
    genes[foreign] = typed.filter(foreign).to_pandas().str.normalize("NFC").to_numpy()
    genes[dates.index] = dates
    return genes


def plain_chromosome(names: pd.Series) -> pd.Series:
    """Return 7 for chr7 or 7q31, and X for 23."""
    distinct = pd.Series(names.unique(), names.unique(), object)
    found = distinct.str.extract(r"(?i)^(?:chr)?(\d+|X|Y)", expand=False).fillna("").astype(str)
    return names.map(found.str.upper().replace({"23": "X", "24": "Y"}))


class GeneIndex:
    """Resolves symbols, retired symbols, Ensembl IDs and Entrez IDs.

    Each table has a ``symbol`` column and may have ``ensembl``, ``entrez``, ``previous``, ``chr``,
    ``start`` and ``end``. Where tables name one Ensembl gene differently, the first is followed.
    """

    def __init__(self, tables: Sequence[pd.DataFrame] = ()) -> None:
        self.tables: list[pd.DataFrame] = []
        self._symbols = pd.Series(dtype=object)
        for table in tables:
            self._add(table)

    def _add(self, table: pd.DataFrame) -> None:
        table = table[table["symbol"] != ""].reset_index(drop=True)
        typed = spell(table["symbol"])
        symbol = typed.map(self._symbols).astype(object)
        if "ensembl" in table:
            symbol = symbol.where(symbol.notna(), spell(table["ensembl"]).map(self._symbols))
        symbol = symbol.where(symbol.notna(), typed)
        self.tables.append(table.assign(symbol=symbol))

        def pairs(names: pd.Series) -> pd.DataFrame:
            frame = pd.DataFrame({"name": spell(names), "symbol": symbol[names.index].to_numpy()})
            return frame[~frame["name"].isin(["", "NA"])].drop_duplicates()

        found = [pairs(typed)]
        # An ID that a table gives to a gene and to its read-through goes to the shorter symbol.
        for column in ("ensembl", "entrez"):
            if column in table:
                ids = pairs(table[column]).sort_values("symbol")
                found.append(ids.sort_values("symbol", key=lambda s: s.str.len(), kind="stable"))
        if "previous" in table:
            retired = pairs(table["previous"].str.split(r"[|,;]").explode())
            found.append(retired.drop_duplicates("name", keep=False))
        new = pd.concat(found).set_index("name")["symbol"]
        both = pd.concat([self._symbols, new]) if len(self._symbols) else new
        self._symbols = both[~both.index.duplicated()]

    @property
    def names(self) -> pd.Index:
        """Every identifier that the tables know."""
        return self._symbols.index

    def other_names(self, symbols: pd.Series) -> pd.Series:
        """Return each of `symbols` under every identifier that the tables know for it."""
        return self._symbols[self._symbols.isin(symbols)]

    def resolve(
        self, names: Sequence[str] | pd.Index | pd.Series, second: pd.Index | None = None
    ) -> pd.Series:
        """Return the symbol of each name; a name that no table knows keeps its standard form.

        In a pair such as ``TP53|7157`` or ``ENSG00000141510_TP53``, or with `second` names, the
        other ID serves where the first is unknown.
        """
        if second is not None:
            return self._resolve(np.asarray(names, object), second)
        codes, distinct = pd.factorize(np.asarray(names, object), use_na_sentinel=False)
        return pd.Series(self._resolve(distinct, None).to_numpy()[codes], dtype=object)

    def _resolve(self, names: np.ndarray, second: pd.Index | None) -> pd.Series:
        typed = self._with_bars(pd.Series(names, dtype=object))
        other = pd.Series("" if second is None else second.to_numpy(), typed.index, object)
        paired = matching(pa.array(typed, pa.string()), r"\|")
        if paired.any():
            halves = typed[paired].str.split("|", expand=True)
            swap = halves[0].str.match(rf"{ENSEMBL}|\d+$") & ~halves[1].str.fullmatch(r"\d*")
            typed[paired] = halves[0].where(~swap, halves[1])
            other[paired] = halves[1].where(~swap, halves[0])
        candidates = [genes := spell(typed)]
        if second is not None or paired.any():
            candidates.insert(0, other := spell(other))
            genes = genes.where(~genes.isin(["", "?", "NA"]) | other.isin(["", "0", "NA"]), other)
        for candidate in candidates if len(self._symbols) else ():
            known = candidate.map(self._symbols)
            genes = genes.where(known.isna(), known)
        return genes

    def _with_bars(self, typed: pd.Series) -> pd.Series:
        """Rewrite every way of joining a symbol to an ID as ``TP53|7157``."""
        text = pa.array(typed, pa.string())
        for pattern in _PAIRS if matching(text, r"[(\[]|\.\.|ENSG").any() else ():
            text = pc.replace_substring_regex(text, pattern, r"\1|\2")
        typed = pd.Series(text.to_numpy(zero_copy_only=False), dtype=object)
        # TP53_7157 looks like probe_12, so it is a pair only where a table says that both agree.
        if len(self._symbols) and (joined := matching(text, r"^[^_]+_+\d+$|^\d+_+[^_]+$")).any():
            halves = typed[joined].str.split(r"_+", expand=True)
            first, second = (spell(halves[i]).map(self._symbols).to_numpy() for i in (0, 1))
            typed[halves.index[first == second]] = first[first == second]
        return typed

    @cached_property
    def _chromosomes(self) -> pd.Series:
        known = [pd.Series(c, f"{_SEX_GENES[c]} {_SEX_IDS[c]}".split()) for c in "XY"]
        if not any("chr" in table for table in self.tables):
            known.append(pd.Series("X", _X_LANDMARKS.split()))
        for table in self.tables:
            if "chr" in table:
                chromosome = plain_chromosome(table["chr"]).set_axis(table["symbol"])
                known.append(chromosome[chromosome.isin(["X", "Y"])].sort_values())
        merged = pd.concat(known)
        return merged[~merged.index.duplicated()]

    def placed(self, genes: pd.Series) -> pd.Series:
        """Tell which genes a table gives a chromosome for."""
        symbols = [table["symbol"][table["chr"] != ""] for table in self.tables if "chr" in table]
        return genes.isin(pd.concat(symbols) if symbols else [])

    def sex_chromosome(self, genes: pd.Series) -> pd.Series:
        """Return X, Y or an empty string for each gene."""
        return genes.map(self._chromosomes).astype(object).where(lambda c: c.notna(), "")


def namespace(names: pd.Series) -> str:
    """Tell by what most genes are named."""
    some = GeneIndex().resolve(names[:: max(1, len(names) // 2_000)])
    shares = {pattern: np.mean(some.str.fullmatch(pattern)) for pattern in (ENSEMBL, ENTREZ)}
    return next((pattern for pattern, share in shares.items() if share > 0.5), "symbol")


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
_TARGETS = {
    "mirna": ("mirna", "mature_mirna_id", "mirna_name"),
    "gene": ("gene", "target gene", "target", "target_symbol", *_SYMBOL),
    "support": ("support type", "positive_negative", "support"),
}
_REFUTED = r"(?i)non[\W_]*functional|negative"
_EDGES = {
    "gene_a": ("gene_a", "protein1", "gene1"),
    "gene_b": ("gene_b", "protein2", "gene2"),
    "score": ("combined_score",),
}
_PROTEINS = {"protein": ("string_protein_id",), "gene": ("preferred_name",)}
_STRING_HIGH_CONFIDENCE = 700
_PROBES_ON_27K, _PROBES_ON_450K, _PROBES_ON_EPIC = 27_578, 485_577, 866_895
_DESIGN_SUFFIX = r"_[TB][CO]\d+$"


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


def probe_keys(names: pd.Series) -> pd.Series:
    """Return cg00000029 for cg00000029_TC21, as EPIC v2 calls one of that CpG's probes."""
    suffixed = matching(pa.array(names, pa.string()), _DESIGN_SUFFIX)
    return names.mask(suffixed, names[suffixed].str.replace(_DESIGN_SUFFIX, "", regex=True))


def _array_of(probes: pd.Series) -> str | None:
    """Return the array that these CpG probes come from, if their names or their number tell."""
    if len(probes) > _PROBES_ON_EPIC or probes[:1000].str.contains(_DESIGN_SUFFIX).any():
        return "epicv2"
    if len(probes) > _PROBES_ON_450K:
        return "epic"
    if len(probes) > 0.7 * _PROBES_ON_450K:
        return "450k"
    return "27k" if 0.7 * _PROBES_ON_27K < len(probes) <= _PROBES_ON_27K else None


def read_probes(source: Source) -> pd.DataFrame:
    """Return a probe table or CHIP file as ``probe``, ``gene`` and ``chr``, a row per gene."""
    table = _read(source, _PROBES, ["probe", "gene"])
    table["probe"] = probe_keys(table["probe"])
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
            genes["entrez"] = as_text(pd.Series(ids)).to_pandas()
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
    """A study's tables. One that the study lacks is downloaded only if it is `needed`.

    With `go_on`, a published table that cannot be had counts as empty, as in `reference.obtain`.
    """

    def __init__(self, given: AnnotationInput, audit: Audit, *, go_on: bool = False) -> None:
        self.given, self._audit, self._go_on = given, audit, go_on
        self.genes = GeneIndex([_read_genes(file) for file in self._files(given.genes)])

    def _files(self, sources: Iterable[Source], purpose: str = "") -> list[Source]:
        found = (obtain(one, self._audit, purpose=purpose, go_on=self._go_on) for one in sources)
        return [file for some in found for file in some]

    def require_genes(self) -> None:
        """Make sure that there is a gene table."""
        if not self.genes.tables:
            found = self._files(["hgnc"], "translate between gene symbols and IDs")
            self.genes = GeneIndex([_read_genes(file) for file in found])

    def published_positions(self, genome: str) -> list[pd.DataFrame]:
        """Return the published gene table of a genome build, if it can be had."""
        return list(map(_read_genes, self._files([genome], "map copy-number segments to genes")))

    @cached_property
    def current_symbols(self) -> GeneIndex:
        """An index that knows retired symbols. It renames no feature of the cohort."""
        if any("previous" in table for table in self.genes.tables):
            return self.genes
        found = self._files(["hgnc"], "find the genes of gene sets under retired symbols")
        return GeneIndex(list(map(_read_genes, found)))

    def with_retired_symbols(self, sets: pd.DataFrame, measured: pd.Series) -> pd.DataFrame:
        """Name the genes of published `sets` as the cohort does, where it has a retired symbol."""
        current = self.current_symbols
        own = pd.DataFrame({"own": measured, "symbol": current.resolve(measured).to_numpy()})
        sets = sets.assign(symbol=current.resolve(sets["gene"]).to_numpy())
        joined = sets.merge(own, how="left", on="symbol")
        return joined[["set"]].assign(gene=joined["own"].fillna(joined["gene"]))

    @cached_property
    def _given_probes(self) -> list[pd.DataFrame]:
        return [read_probes(file) for file in self._files(self.given.probes)]

    def probes(self, names: pd.Series, *, needed: bool) -> pd.DataFrame:
        """Return what is known of the probes `names`: ``probe``, ``gene`` and ``chr``.

        A probe is named as `probe_keys` spells it.
        """
        tables, typed = list(self._given_probes), names
        names = probe_keys(names) if tables or needed else names
        if not self.given.probes and needed:
            arrays, unknown, evident = ["450k", "epic", "27k", "epicv2"], names, _array_of(typed)
            for array in sorted(arrays, key=lambda array: array != evident):
                found = list(map(read_probes, self._files([array], "map CpG probes to genes")))
                for table in found:
                    unknown = unknown[~unknown.isin(table["probe"])]
                tables += found
                if len(unknown) <= 0.02 * len(names) or (array == evident and not found):
                    break
        if not tables:
            return pd.DataFrame(columns=["probe", "gene", "chr"], dtype=object)
        return split_genes(pd.concat(table[table["probe"].isin(names)] for table in tables))

    def mirna_targets(self, *, needed: bool) -> pd.DataFrame:
        """Return ``mirna``, as `mirna_keys` spells it, and ``gene``."""
        sources = self.given.mirna_targets or (["mirtarbase"] if needed else [])
        found = self._files(sources, "map miRNAs to their target genes")
        if not found:
            return pd.DataFrame(columns=["mirna", "gene"], dtype=object)
        table = pd.concat(_read(file, _TARGETS, ["mirna", "gene"]) for file in found)
        table = table.fillna("") if "support" in table else table.assign(support="")
        refuted = matching(pa.array(table["support"], pa.string()), _REFUTED)
        codes, names = pd.factorize(table["mirna"])
        species = names.str[:4].str.lower()
        foreign = ~species.isin(["hsa-", "let-", "mir-"])
        foreign &= (species.str[3:] == "-") & (species == "hsa-").any()
        if (unused := refuted | foreign[codes]).any():
            self._audit.note("Pathways", note("targets_left_out", n=unused.sum()))
        keys = mirna_keys(pd.Series(names)).to_numpy()
        return table[["mirna", "gene"]].assign(mirna=keys[codes])[~unused]

    def network(self) -> pd.DataFrame:
        """Return each edge of the protein network once, sorted."""
        edges, proteins = [], []
        if not (sources := self._files(self.given.network or ["string"], "smooth mutations")):
            return pd.DataFrame(columns=["gene_a", "gene_b"])
        for file in sources:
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
