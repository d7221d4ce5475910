"""New samples under a locked classifier, and how well the subtypes hold among them."""

from raypipe.reporting.blocks import Blocks, Cell, Table, Text, chip, tabulate
from raypipe.reporting.source import UNASSIGNED, Source


def answer(source: Source) -> Blocks:
    """The calls and abstentions, and how far the classifier can be trusted."""
    summary, total = source.summary, source.summary["n_samples"]
    called = zip(summary["subtypes"], summary["cluster_sizes"], strict=True)
    counts = [(chip(source, cluster), n) for cluster, n in called]
    counts += [
        (Cell(f"No call: {why}", UNASSIGNED), n) for why, n in summary["abstentions"].items() if n
    ]
    rows = [(cell, f"{n:,}", f"{n / total:.0%}") for cell, n in counts]
    yield Table("Which subtypes?", ["Call", "Samples", "Share"], rows, numeric=[1, 2])
    classifier = summary["classifier"]
    text = (
        f"The classifier was fitted to {classifier['n_samples']:,} patients and not changed here."
    )
    if (agreement := classifier.get("held_out_agreement")) is not None:
        text += f" It gave {agreement:.0%} of them their own subtype when they were held out."
    lines = [text]
    if summary.get("verdict_text"):
        lines.append(f"Of the training cohort: {summary['verdict_text']}")
    yield Text(lines, "How sure?")


def validation(source: Source) -> Blocks:
    """Whether each subtype is found again."""
    heads = {
        "cluster": "Subtype",
        "n": "Samples",
        "share": "Share",
        "training_share": "Share in training",
        "in_group_proportion": "In-group proportion",
        "in_group_by_chance": "By chance",
        "training_in_group_proportion": "In training",
        "centroid_correlation": "Centroid correlation",
    }
    caption = (
        "The in-group proportion is the share of a subtype's samples whose nearest neighbour has "
        "the same call. The correlation is between its mean profile here and in training."
    )
    table = source.table("validation")
    yield tabulate(source, table, heads, "Each subtype in this cohort", caption, file="validation")


def typicality(source: Source) -> Blocks:
    """How much of each assay the samples have, and how many are unlike the training cohort."""
    assays = source.table("typicality").groupby("assay")
    table = assays.agg(
        n=("unlike", "size"), coverage=("coverage", "median"), unlike=("unlike", "sum")
    )
    heads = {"assay": "Assay", "n": "Samples", "coverage": "Median coverage", "unlike": "Unlike"}
    title = "Likeness to the training cohort"
    yield tabulate(source, table.reset_index(), heads, title, file="typicality")
