"""What was read, and what was left out."""

from posixpath import basename

import pandas as pd

from raypipe.io.audit import SECTIONS
from raypipe.notes import Note
from raypipe.reporting.blocks import Blocks, Text, tabulate
from raypipe.reporting.source import Source


def assays(source: Source) -> Blocks:
    """Each assay's samples and what was done to its values, where there are no notes to say so."""
    if not source.anonymous:
        return
    counts = source.table("sample_assays").filter(regex="^has_").sum()
    table = pd.DataFrame({"assay": counts.index.str.removeprefix("has_"), "n": counts.to_numpy()})
    table["transform"] = table["assay"].map(source.summary.get("assays", {}))
    yield tabulate(
        source, table, {"assay": "Assay", "n": "Samples", "transform": "Values"}, "Assays"
    )


def dropped(source: Source) -> Blocks:
    """How many samples were left out, and why."""
    table = source.table("dropped").fillna({"assay": "all"})
    counts = table.groupby(["assay", "reason"]).size().reset_index(name="n")
    heads = {"assay": "Assay", "reason": "Reason", "n": "Samples"}
    yield tabulate(source, counts, heads, "Samples left out", file="dropped")


def notes(source: Source) -> Blocks:
    """Every note of the ingestion. They name samples and files, so an anonymous page has none."""
    found = {} if source.anonymous else source.part("audit", "notes")
    for section in SECTIONS:
        if found.get(section):
            yield Text(
                [without_folders(source, str(Note.from_json(note))) for note in found[section]],
                section,
                "list",
            )


def without_folders(source: Source, sentence: str) -> str:
    """Return the sentence with each input file's name in place of its path."""
    for file in source.record.get("inputs", []):
        sentence = sentence.replace(file["name"], basename(file["name"]))
    return sentence


def files(source: Source) -> Blocks:
    """The input files, with enough of their hashes to recognise them."""
    table = pd.DataFrame(source.record.get("inputs", []))
    if len(table) and not source.anonymous:
        table = table.assign(name=table["name"].map(basename), sha256=table["sha256"].str[:16])
        heads = {"name": "File", "sha256": "SHA-256 begins", "licence": "Licence"}
        yield tabulate(source, table, heads, "Input files", most=40, folded=True)
