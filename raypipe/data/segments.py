"""Copy-number segments, turned into a value for each gene or for each bin of the genome."""

import numpy as np
import pandas as pd

from raypipe.data.annotation import CHROMOSOME, Annotation, plain_chromosome
from raypipe.data.mutations import SAMPLE
from raypipe.errors import InputError
from raypipe.io import files
from raypipe.io.delimited import Table
from raypipe.io.matrix import Matrix
from raypipe.io.tables import find_column, read_columns, to_numbers
from raypipe.notes import note

BIN = 1_000_000
_COLUMNS = {
    "sample": (*SAMPLE, "id", "GDC_Aliquot", "GDC_Aliquot_ID"),
    "chr": CHROMOSOME,
    "start": ("start", "loc.start", "start.bp", "start_position"),
    "end": ("end", "loc.end", "end.bp", "end_position"),
    "value": ("seg.mean", "segment_mean", "seg.cn", "value", "log2", "copy_number"),
}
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


def possible_genomes(intervals: pd.DataFrame) -> list[str]:
    """Return the builds whose chromosomes are long enough for the intervals."""
    reach = intervals.groupby("chr")["end"].max().reindex(range(22), fill_value=0).to_numpy()
    lengths = {build: 1e4 * np.array(text.split(), int) for build, text in _LENGTHS.items()}
    return [build for build, length in lengths.items() if (reach <= length).all()]


def read_segments(
    table: Table, annotation: Annotation, *, genome: str | None, needs_genes: bool
) -> Matrix:
    """Return the value of the segment that covers the middle of each gene or bin."""
    rows = _intervals(read_columns(table, _COLUMNS, required=list(_COLUMNS)), table.name)
    rows = rows.assign(value=to_numbers(rows["value"], table.name))
    rows = rows[np.isfinite(rows["value"])]
    if rows.empty:
        raise InputError(f"{table.name}: no segment has a chromosome, a position and a value.")
    builds = [genome] if genome else possible_genomes(rows)
    loci = _gene_loci(annotation, builds, download=needs_genes)
    build = f"build {' or '.join(builds)}" if builds else "an unknown build"
    how = note("segments_as_bins" if loci is None else "segments_as_genes", term=build)
    if loci is None:
        counts = np.ceil(rows.groupby("chr")["end"].max() / BIN).astype(int)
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
    names = pd.Index(loci["symbol"].iloc[covered])
    return Matrix(
        table.name, names, pd.Index(samples), values[covered], features_in_rows=True, notes=[how]
    )


def _gene_loci(annotation: Annotation, builds: list[str], *, download: bool) -> pd.DataFrame | None:
    """Return the middle of each gene, from a table on one of the `builds`."""
    placed = [t for t in annotation.genes.tables if {"chr", "start", "end"} <= set(t.columns)]
    if not placed and download and builds in (["hg19"], ["hg38"]):
        placed = [annotation.published_positions(builds[0])]
    for table in placed:
        genes = _intervals(table, "annotation.genes")
        own = possible_genomes(genes)
        if set(own) & set(builds) or not (own or builds):
            genes = genes.assign(middle=(genes["start"] + genes["end"]) / 2)
            return genes[["symbol", "chr", "middle"]][genes["symbol"] != ""].drop_duplicates()
    return None
