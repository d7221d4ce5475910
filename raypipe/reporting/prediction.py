"""New samples under a run's classifier, and how well the subtypes hold among them."""

import numpy as np

from raypipe.reporting.answer import listed
from raypipe.reporting.blocks import Blocks, Cell, Part, Plot, Table, Text, chip, public, tabulate
from raypipe.reporting.figures import DIVERGING, LIMIT, LINE, WIDTH, Group, Rows, Sheet, diverging
from raypipe.reporting.source import UNASSIGNED, Source, colour

_MARKERS_SHOWN = 40


@public
def answer(source: Source) -> Blocks:
    """The calls and abstentions, and how far the classifier can be trusted."""
    summary, total = source.summary, source.summary["n_samples"]
    called = zip(summary["subtypes"], summary["cluster_sizes"], strict=True)
    counts = [(chip(source, cluster), n) for cluster, n in called]
    counts += [
        (Cell(f"No call: {why}", UNASSIGNED), n) for why, n in summary["abstentions"].items() if n
    ]
    shown = 2 if source.anonymous else 3
    rows = [(cell, f"{n:,}", f"{n / total:.0%}")[:shown] for cell, n in counts]
    yield Table("Which subtypes?", ["Call", "Samples", "Share"][:shown], rows, numeric=[1, 2])
    classifier = summary["classifier"]
    text = f"The classifier was fitted to {classifier['n_samples']:,} patients."
    if (agreement := classifier.get("held_out_agreement")) is not None:
        text += f" It gave {agreement:.0%} of them their own subtype when they were held out."
    if (accuracy := classifier.get("accuracy")) is not None:
        shared = [f"{n:,} features of {name}" for name, n in summary["shared_features"].items()]
        text += f" With the {listed(shared)} that these samples share, it gives {accuracy:.0%}."
    lines = [text]
    if summary.get("calibration") == "fitted":
        lines.append(
            "The platform was calibrated on these samples, so each call depends on the rest."
        )
    if summary.get("verdict_text"):
        lines.append(f"Of the training cohort: {summary['verdict_text']}")
    yield Text(lines, "How sure?")
    heads = {"cluster": "Subtype", "n": "Samples", "jaccard": "Jaccard index"}
    heads |= {"p_value": "p", "replicated": "Came back"}
    caption = (
        "The samples were also clustered afresh, blind to the run. A subtype came back if one of "
        "those groups overlaps its calls by more than half, and by more than shuffled calls do."
    )
    table = source.table("replication")
    yield tabulate(source, table, heads, "Do they replicate?", caption, file="replication", most=20)


@public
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


def markers(source: Source) -> Blocks:
    """The best markers of each subtype, in the training cohort and in this one."""
    template = source.table("template")
    numbers = [int(name.removeprefix("centroid_")) for name in template.filter(like="centroid_")]
    best = template.sort_values("f_ratio", ascending=False, kind="stable").groupby("highest_in")
    best = best.head(max(_MARKERS_SHOWN // len(numbers), 3)).sort_values(
        "highest_in", kind="stable"
    )
    names = best["feature"] + (" (" + best["assay"] + ")" if best["assay"].nunique() > 1 else "")
    groups = [
        Group(f"Highest in {source.phrase(cluster)}", own.tolist(), colour(cluster))
        for cluster, own in names.groupby(best["highest_in"])
    ]
    sheet = Sheet()
    sheet.reach(0.1)
    rows = Rows(sheet, groups)
    start = max(rows.left, 1.8)
    room = (WIDTH - start) / 2
    step = min(0.4, (room - 0.2) / len(numbers))
    for side, (title, prefix) in enumerate([("Training cohort", "centroid"), ("Here", "here")]):
        lefts = start + side * room + step * np.arange(len(numbers))
        sheet.heading(lefts[0], 0.06, title, room)
        for left, cluster in zip(lefts, numbers, strict=True):
            sheet.write(left + step / 2, 0.21, str(cluster), "center")
            cells = [(left, y - LINE / 2, step - 0.02, LINE - 0.01) for y in rows.y]
            sheet.boxes(cells, diverging(best[f"{prefix}_{cluster}"] * LIMIT / 1.5))
    sheet.scale(DIVERGING, "−1.5", "1.5", "Mean of the subtype, in SDs of the training cohort")
    caption = (
        "A column for each subtype. The calls were made from these features, so some likeness is "
        "certain. Look for markers that differ. In full: template.tsv."
    )
    yield Plot("template", "The markers in both cohorts", caption, sheet)


def risks(source: Source) -> Blocks:
    """Each subtype's risk in the training cohort and in this one."""
    from raypipe.prediction.training import relative_risks  # Slow to import.

    for endpoint, then in source.entry("risks").items():
        if len(table := source.rows("survival_by_cluster", endpoint=endpoint)):
            table = table.assign(
                then=table["cluster"].astype(str).map(then),
                now=relative_risks(table),
            )
            heads = {"cluster": "Subtype", "then": "Training cohort", "now": "Here"}
            caption = "Events over those expected if the subtypes did not differ, drawn towards 1."
            yield tabulate(source, table, heads, f"Risk in both cohorts: {endpoint}", caption)


def typicality(source: Source) -> Blocks:
    """How much of each assay the samples have, how they were read, and how many are unlike."""
    checks = source.table("typicality")
    table = checks.groupby([name for name in ("assay", "platform") if name in checks]).agg(
        n=("unlike", "size"), coverage=("coverage", "median"), unlike=("unlike", "sum")
    )
    heads = {"assay": "Assay", "platform": "Platform", "n": "Samples"}
    heads |= {"coverage": "Median coverage", "unlike": "Unlike"}
    title = "Likeness to the training cohort"
    yield tabulate(source, table.reset_index(), heads, title, file="typicality")


SECTIONS: dict[str, list[Part]] = {"Validation": [markers, risks, validation, typicality]}
