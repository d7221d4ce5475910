"""Runs side by side, and what a refresh changed."""

import pandas as pd

from raypipe.reporting.blocks import Blocks, Plot, Table, Text, number, p_value, tabulate
from raypipe.reporting.figures import Sheet, flow
from raypipe.reporting.source import Source, colour


def answer(source: Source) -> Blocks:
    """The changes in words."""
    yield Text([source.entry("refresh")["text"]], "What has changed?")


def transitions(source: Source) -> Blocks:
    """A flow from the earlier subtypes to the present ones."""
    table = source.table("transitions").fillna(0)
    counts = table.pivot_table("patients", "earlier_cluster", "cluster", "sum", fill_value=0)
    starts, ends = (
        [(source.label(c) if c else outside, colour(c or None)) for c in clusters]
        for clusters, outside in ((counts.index, "Added"), (counts.columns, "Withdrawn"))
    )
    sheet = Sheet()
    sheet.heading(0, 0.1, "From the last version to this one")
    flow(sheet, counts.to_numpy(int), starts, ends, 6.0)
    yield Plot("transitions", "Where the patients went", "A band's width is its patients.", sheet)


def subtypes(source: Source) -> Blocks:
    """Each subtype's size and drift."""
    heads = {"cluster": "Subtype", "change": "Change", "earlier_size": "Before", "size": "Now"}
    heads |= {"stayed": "Stayed", "drift": "Drift", "drifted": "Drifted"}
    caption = (
        "Drift is the shift of the centre, as a share of the way to the nearest other subtype."
    )
    table = source.table("subtype_changes")
    yield tabulate(source, table, heads, "The subtypes", caption, most=40)


def patients(source: Source) -> Blocks:
    """Who was added or moved. Those who withdrew are counted but not named."""
    table = source.table("patient_changes").query("change != 'withdrawn'")
    table = table.sort_values("change", ascending=False, kind="stable")
    heads = {"sample": "Sample", "change": "Change", "earlier_cluster": "Before", "cluster": "Now"}
    if len(table):
        title = "Patients moved or added"
        yield tabulate(source, table, heads, title, file="patient_changes", most=40, folded=True)
    table = source.table("newcomers").rename(columns={"predicted": "predicted_cluster"})
    heads = {"sample": "Sample", "cluster": "Now", "predicted_cluster": "The old classifier's call"}
    heads |= {"confidence": "Confidence", "reason": "Why no call"}
    yield tabulate(source, table, heads, "The new patients", file="newcomers", most=40, folded=True)


def runs(source: Source) -> Blocks:
    """Each run's findings, and the agreement of each pair."""
    table = source.table("runs").set_index("run")
    rows = [
        [name, *map(p_value if name.endswith("p_value") else number, values.tolist())]
        for name, values in table.items()
    ]
    yield Table("The runs", ["", *table.index], rows)
    heads = {
        "run": "Run",
        "other": "Against",
        "shared": "Shared samples",
        "ari": "ARI",
        "ami": "AMI",
    }
    caption = "Adjusted Rand index and adjusted mutual information: 0 is chance and 1 identity."
    yield tabulate(source, source.table("agreement"), heads, "Do they agree?", caption, most=60)


def flows(source: Source) -> Blocks:
    """From the first run's clusters to each other run's."""
    clusters = source.table("clusters").set_index("sample")
    first, *others = clusters
    for other in others:
        counts = pd.crosstab(clusters[first], clusters[other])
        own = source.table("matching", run=other).set_index("matched")["cluster"]
        starts = [(source.label(cluster), colour(cluster)) for cluster in counts.index]
        ends = [(f"Its cluster {own[cluster]}", colour(cluster)) for cluster in counts]
        sheet = Sheet()
        sheet.heading(0, 0.1, f"From {first} to {other}")
        flow(sheet, counts.to_numpy(), starts, ends, 6.0)
        caption = "The samples that both have. Matched clusters share a colour."
        yield Plot(f"flow_{other}", f"{first} against {other}", caption, sheet)
