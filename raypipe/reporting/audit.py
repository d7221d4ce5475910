"""What was read, and what was left out."""

from posixpath import basename

import pandas as pd

from raypipe.io.audit import SECTIONS
from raypipe.notes import Note
from raypipe.reporting.anonymity import count
from raypipe.reporting.blocks import Blocks, Text, public, tabulate
from raypipe.reporting.source import Source


@public
def assays(source: Source) -> Blocks:
    """Each assay's samples and what was done to its values, where there are no notes to say so."""
    if not source.anonymous:
        return
    counts = source.table("sample_assays").filter(regex="^has_").sum()
    shown = [f"{count(source, n):,}" for n in counts]
    table = pd.DataFrame({"assay": counts.index.str.removeprefix("has_"), "n": shown})
    table["transform"] = table["assay"].map(source.summary.get("assays", {}))
    yield tabulate(
        source, table, {"assay": "Assay", "n": "Samples", "transform": "Values"}, "Assays"
    )


@public
def dropped(source: Source) -> Blocks:
    """How many samples were left out, and why."""
    table = source.table("dropped").fillna({"assay": "all"})
    counts = table.groupby(list(table.columns.intersection(["assay", "reason"]))).size()
    counts = counts.map(lambda n: f"{count(source, n):,}").reset_index(name="n")
    heads = {"assay": "Assay", "reason": "Reason", "n": "Samples"}
    yield tabulate(source, counts, heads, "Samples left out", file="dropped")


def notes(source: Source) -> Blocks:
    """Every note of the ingestion."""
    found = source.part("audit", "notes")
    for section in SECTIONS:
        if found.get(section):
            yield Text(
                [source.words(Note.from_json(note)) for note in found[section]],
                section,
                "list",
            )


def files(source: Source) -> Blocks:
    """The input files, with enough of their hashes to recognise them."""
    table = pd.DataFrame(source.record.get("inputs", []))
    if len(table):
        table = table.assign(name=table["name"].map(basename), sha256=table["sha256"].str[:16])
        heads = {"name": "File", "sha256": "SHA-256 begins", "licence": "Licence"}
        yield tabulate(source, table, heads, "Input files", most=40, folded=True)


def tables(source: Source) -> Blocks:
    """A link to every table of the result."""
    yield Text([", ".join(f"{name}.tsv" for name in sorted(source.tables))], "All tables")
