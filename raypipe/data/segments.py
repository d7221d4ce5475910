"""Copy number along the genome: segments as genes or bins, and where each feature lies."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from raypipe.data.annotation import CHROMOSOME, Annotation, GeneIndex, plain_chromosome
from raypipe.data.mutations import SAMPLE
from raypipe.errors import InputError
from raypipe.io import files
from raypipe.io.delimited import Table
from raypipe.io.matrix import Matrix
from raypipe.io.tables import find_column, read_columns, to_numbers
from raypipe.notes import Note, note

BIN = 1_000_000
_COLUMNS = {
    "sample": (*SAMPLE, "id", "GDC_Aliquot", "GDC_Aliquot_ID"),
    "chr": CHROMOSOME,
    "start": ("start", "loc.start", "start.bp", "start_position", "startpos", "chromStart"),
    "end": ("end", "loc.end", "end.bp", "end_position", "endpos", "chromEnd", "stop"),
    "value": (
        "seg.mean", "segment_mean", "seg.cn", "value", "log2", "copy_number", "log2ratio", "logR",
        "seg.median", "cnlr.median", "cn", "total_cn", "tcn", "modal_total_cn",
    ),
}  # fmt: skip
_CHROMOSOMES = pd.Index([*map(str, range(1, 23)), "X", "Y"])
# Lengths of chromosomes 1 to 22 in units of 10 kb, rounded up.
_LENGTHS = {
    "hg18": "24725 24296 19951 19128 18086 17090 15883 14628 14028 13538 13446 13235 11415 10637 "
    "10034 8883 7878 7612 6382 6244 4695 4970",
    "hg19": "24926 24320 19803 19116 18092 17112 15914 14637 14122 13554 13501 13386 11517 10735 "
    "10254 9036 8120 7808 5913 6303 4813 5131",
    "hg38": "24896 24220 19830 19022 18154 17081 15935 14514 13840 13380 13509 13328 11437 10705 "
    "10200 9034 8326 8038 5862 6445 4671 5082",
}
# The middle of each centromere on hg19, in Mb. The other builds' genes lie on the same sides.
_CENTROMERES = (
    "125 93.3 91 50.4 48.4 61 59.9 45.6 49 40.2 53.7 35.8 17.9 17.6 19 36.6 24 17.2 26.5 27.5 13.2 "
    "14.7 60.6 12.5"
)
_BAND = (
    r"(?i)^(?:chr)?(?P<chr>\d\d?|X|Y)"
    r"(?:(?P<arm>[pq])|[:_](?P<start>\d+)(?P<unit>Mb)?(?:[-_:](?P<end>\d+))?)"
)
NEUTRAL_LOG_RATIO = 0.1


@dataclass(frozen=True)
class SegmentMatrix(Matrix):
    """A matrix that was made from segments. `loci` has ``symbol``, ``chr`` and ``middle``."""

    loci: pd.DataFrame = field(default_factory=pd.DataFrame)


def is_segments(table: Table) -> bool:
    """Tell whether a table has the columns of a segment file."""
    return all(find_column(table.columns, _COLUMNS[key]) for key in ("sample", "start", "end"))


def _intervals(table: pd.DataFrame, name: str) -> pd.DataFrame:
    """Return the rows on a known chromosome, with its position and numeric ends."""
    table = table.assign(
        chr=_CHROMOSOMES.get_indexer(pd.Index(plain_chromosome(table["chr"]))),
        start=to_numbers(table["start"], name),
        end=to_numbers(table["end"], name),
    )
    return table[(table["chr"] >= 0) & table["start"].ge(0) & table["end"].lt(1e9)]


def possible_genomes(intervals: pd.DataFrame, slack: float = 0) -> list[str]:
    """Return the builds whose chromosomes, with `slack` more bases, hold the intervals."""
    reach = intervals.groupby("chr")["end"].max().reindex(range(22), fill_value=0).to_numpy()
    lengths = {build: 1e4 * np.array(text.split(), int) for build, text in _LENGTHS.items()}
    return [build for build, length in lengths.items() if (reach <= length + slack).all()]


def _builds(rows: pd.DataFrame, declared: str | None, name: str) -> tuple[list[str], list[Note]]:
    """Return the builds that the segments may be on. Their positions outrank a declared build."""
    possible, nearly = possible_genomes(rows), possible_genomes(rows, slack=BIN)
    if declared is None or declared in nearly:
        return [declared] if declared else possible or nearly, []
    if len(possible := possible or nearly) > 1:
        raise InputError(
            f"{name}: `genome` is {declared}, but segments run past the ends of its chromosomes. "
            f"They fit {' or '.join(possible)}: set `genome` to the right one."
        )
    code = "build_overruled" if possible else "build_impossible"
    return possible or [declared], [note(code, term=declared, terms=possible)]


def _neutral_value(rows: pd.DataFrame, unlisted: str) -> float | None:
    """Return the value of the regions that no segment covers, or None if they are gaps.

    A file lists only gains and losses if it has next to no neutral segment, and its samples each
    leave out much of what others cover.
    """
    values, lengths = rows["value"], (rows["end"] - rows["start"]).clip(lower=1)
    whole = (values == values.round()).all()
    neutral = (
        2.0 if values.min() >= 0 and (values.max() > 2 if whole else values.median() > 1.5) else 0.0
    )
    reach = rows.groupby("chr")["end"].max().sum() * rows["sample"].nunique()
    unchanged = lengths[abs(values - neutral) < NEUTRAL_LOG_RATIO].sum() / lengths.sum()
    altered_only = unchanged < 0.02 and lengths.sum() < 0.75 * reach
    return neutral if unlisted == "neutral" or (unlisted == "auto" and altered_only) else None


def read_segments(
    table: Table,
    annotation: Annotation,
    *,
    genome: str | None,
    needs_genes: bool,
    unlisted: str = "auto",
) -> Matrix:
    """Return the value of the segment that covers the middle of each gene or bin."""
    rows = _intervals(read_columns(table, _COLUMNS, required=list(_COLUMNS)), table.name)
    header = find_column(table.columns, _COLUMNS["value"])
    rows = rows.assign(value=to_numbers(rows["value"].rename(header), table.name))
    rows = rows[np.isfinite(rows["value"])]
    if rows.empty:
        raise InputError(f"{table.name}: no segment has a chromosome, a position and a value.")
    builds, warnings = _builds(rows, genome, table.name)
    neutral = _neutral_value(rows, unlisted)
    loci = _gene_loci(annotation, builds, download=needs_genes)
    build = f"build {' or '.join(builds)}" if builds else "an unknown build"
    notes = [note("segments_as_bins" if loci is None else "segments_as_genes", term=build)]
    if loci is None:
        ends = rows.groupby("chr")["end"].max()
        if neutral is not None:  # Whole chromosomes may be without a segment.
            lengths = 1e4 * pd.Series(_LENGTHS[(builds or ["hg19"])[-1]].split()).astype(int)
            ends = pd.concat([ends, lengths], axis=1).max(axis=1)
        counts = np.ceil(ends / BIN).astype(int)
        loci = pd.DataFrame({"chr": counts.index.repeat(counts.to_numpy())})
        step = loci.groupby("chr").cumcount()
        loci["middle"] = (step + 0.5) * BIN
        loci["symbol"] = "chr" + _CHROMOSOMES[loci["chr"]] + ":" + step.map("{:03}Mb".format)

    codes, samples = pd.factorize(rows["sample"])
    files.require_size(table.name, len(loci), len(samples))
    # With chromosomes laid end to end, a segment covers one run of the sorted loci.
    loci = loci.sort_values(["chr", "middle"])
    places = (loci["chr"] * 1e9 + loci["middle"]).to_numpy()
    first = np.searchsorted(places, rows["chr"] * 1e9 + rows["start"], "left")
    last = np.searchsorted(places, rows["chr"] * 1e9 + rows["end"], "right").clip(min=first)
    # Running sums of whole millionths are exact, so the order of the rows cannot matter.
    total, cover = np.zeros((2, len(loci) + 1, len(samples)), np.int64)
    for sums, amount in ((total, np.rint(rows["value"].to_numpy() * 1e6).astype(int)), (cover, 1)):
        np.add.at(sums, (first, codes), amount)
        np.subtract.at(sums, (last, codes), amount)
        np.cumsum(sums, axis=0, out=sums)
    values = np.full((len(loci), len(samples)), np.nan, np.float32)
    np.divide(total[:-1], 1e6 * cover[:-1], out=values, where=cover[:-1] > 0, casting="same_kind")
    covered = np.flatnonzero(cover[:-1].any(axis=1))
    if not len(covered):
        raise InputError(f"{table.name}: the segments cover no gene or bin. Check the positions.")
    if neutral is not None:
        notes.append(note("unlisted_regions_neutral", share=np.isnan(values).mean()))
        values[np.isnan(values)] = neutral
        covered = np.flatnonzero((loci["chr"] < 22) | loci["chr"].isin(rows["chr"]))
    loci = loci.iloc[covered]
    return SegmentMatrix(
        table.name,
        pd.Index(loci["symbol"]),
        pd.Index(samples),
        values[covered],
        features_in_rows=True,
        notes=notes,
        warnings=warnings,
        loci=loci,
    )


def _gene_loci(annotation: Annotation, builds: list[str], *, download: bool) -> pd.DataFrame | None:
    """Return the middle of each gene, from a table on one of the `builds`."""
    placed = [t for t in annotation.genes.tables if {"chr", "start", "end"} <= set(t.columns)]
    if not placed and download and builds in (["hg19"], ["hg38"]):
        placed = annotation.published_positions(builds[0])
    for table in placed:
        genes = _intervals(table, "annotation.genes")
        own = possible_genomes(genes)
        if set(own) & set(builds) or not (own or builds):
            genes = genes.assign(middle=(genes["start"] + genes["end"]) / 2)
            return genes[["symbol", "chr", "middle"]][genes["symbol"] != ""].drop_duplicates()
    return None


def locate(features: pd.Series, genes: GeneIndex, known: pd.DataFrame | None) -> pd.DataFrame:
    """Return `Assay.loci`: from the `known` loci of segments, a gene table, or the names."""
    tables = [table for table in genes.tables if "chr" in table]
    if known is None and (placed := [t for t in tables if {"start", "end"} <= set(t.columns)]):
        known = _intervals(placed[0], "annotation.genes")
        known = known.assign(middle=(known["start"] + known["end"]) / 2)
    names = features
    if tables:  # HGNC gives a band, such as 3p21.1, in place of a position.
        table = tables[0].sort_values("chr").drop_duplicates("symbol")
        bands = features.map(table.set_index("symbol")["chr"]).astype(object)
        names = bands.where(bands.notna(), features)
    parts = names.str.extract(_BAND).astype(object)
    start, end = parts["start"].astype(float), parts["end"].astype(float)
    position = np.where(parts["unit"].notna(), (start + 0.5) * BIN, (start + end.fillna(start)) / 2)
    chromosome = _CHROMOSOMES.get_indexer(pd.Index(parts["chr"].map(str).str.upper()))
    if known is not None:
        known = known.sort_values(["chr", "middle"]).drop_duplicates("symbol")
        at = pd.Index(known["symbol"]).get_indexer(pd.Index(features))
        chromosome[at >= 0] = known["chr"].to_numpy()[at[at >= 0]]
        position[at >= 0] = known["middle"].to_numpy()[at[at >= 0]]
    centromere = BIN * np.array(_CENTROMERES.split(), float)[chromosome]
    band = parts["arm"].map({"p": "p", "P": "p", "q": "q", "Q": "q", np.nan: ""}).to_numpy(str)
    arm = np.where(np.isnan(position), band, np.where(position < centromere, "p", "q"))
    label = np.where(chromosome >= 0, _CHROMOSOMES[chromosome].to_numpy(str), "")
    arm = np.where((label != "") & (arm != ""), np.char.add(label, arm), "")
    return pd.DataFrame(
        {"chr": label.astype(object), "position": position, "arm": arm.astype(object)}
    )
