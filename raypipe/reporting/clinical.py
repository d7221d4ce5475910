"""The subtypes against clinical variables, confounders and known classes."""

import numpy as np
import pandas as pd
from matplotlib.colors import to_rgba_array

from raypipe.reporting.answer import label_sentence
from raypipe.reporting.blocks import (
    Blocks,
    Cell,
    Plot,
    Table,
    number,
    p_value,
    public,
    tabulate,
    with_intervals,
)
from raypipe.reporting.figures import (
    GREY,
    OTHER_COLOURS,
    WIDTH,
    Columns,
    Sheet,
    flow,
    label_room,
    other_colours,
)
from raypipe.reporting.source import Source, colour

_MAX_NAMED = 5


@public
def characteristics(source: Source) -> Blocks:
    """The baseline table of a clinical paper."""
    table = source.table("patient_characteristics")
    tests = source.table("clinical_tests").set_index("variable")
    cells = table.set_index(["variable", "level", "cluster"])["text"].to_dict()
    clusters = [0] * (not source.anonymous) + list(source.sizes)
    rows, last = [], None
    for variable, level in dict.fromkeys(zip(table["variable"], table["level"], strict=True)):
        first, last = variable != last, variable
        tested = tests.loc[variable] if first and variable in tests.index else None
        values = [cells.get((variable, level, cluster), "–") for cluster in clusters]
        p = ["", ""] if tested is None else [p_value(tested[f"{t}_value"]) for t in "pq"]
        rows.append([variable if first else "", level, *values, *p])
    name = source.label if len(source.sizes) <= _MAX_NAMED else str
    heads = [Cell(f"{name(c)} (n\xa0=\xa0{n:,})", colour(c)) for c, n in source.sizes.items()]
    everyone = [f"All (n\xa0=\xa0{len(source.clusters):,})"] * (not source.anonymous)
    caption = "Patients (* is withheld)" if source.anonymous else "Patients (%)"
    caption += (
        ", or the median and quartiles. q is adjusted by Benjamini and Hochberg's method; "
        "clinical_tests.tsv names each test. In full: patient_characteristics.tsv."
    )
    caption += " A variable that regroups another may be left out." * source.anonymous
    titles: list[str | Cell] = ["Variable", "", *everyone, *heads, "p", "q"]
    yield Table("Patients' characteristics", titles, rows, caption, range(2, len(titles)))


@public
def confounders(source: Source) -> Blocks:
    """Whether the subtypes follow site, batch, purity, sex or missing assays."""
    heads = {"kind": "Kind", "variable": "Variable", "test": "Test", "n": "Patients"}
    heads |= {"effect": "Effect, 0 to 1", "p_value": "p", "q_value": "q", "flagged": "Flagged"}
    table, caption = (
        source.table("confounders"),
        "A flagged variable may be what the subtypes show.",
    )
    yield tabulate(source, table, heads, "Possible confounders", caption, file="confounders")


def complete_cases(source: Source) -> Blocks:
    """Whether the patients whom an analysis could use differ from the others."""
    table = source.table("complete_cases").sort_values("p_value", kind="stable")
    heads = {"kept": "Patients", "n_kept": "n", "n_others": "Others", "variable": "Variable"}
    heads |= {"p_value": "p", "q_value": "q"}
    title = "Complete cases against the others"
    yield tabulate(source, table, heads, title, file="complete_cases", folded=True)


@public
def agreement(source: Source, label: str) -> Blocks:
    """A flow from the subtypes to a label's classes, beside the ROC curves of the scores."""
    counts = source.table("label_counts", label=label)
    sizes = counts.groupby("class")["n"].sum().sort_values(ascending=False, kind="stable")
    named = sizes.index[: len(OTHER_COLOURS) - (len(sizes) > len(OTHER_COLOURS))]
    classes = counts["class"].where(counts["class"].isin(named), "(others)")
    flows = counts.pivot_table("n", "cluster", classes, "sum", fill_value=0)
    tints, sheet = other_colours(list(flows)), Sheet()
    # Each step of a curve is a patient.
    curves = pd.DataFrame() if source.anonymous else source.rows("label_roc", label=label)
    right = 4.1 if len(curves) else 6.0
    sheet.heading(
        0, 0.1, f"{'(a) ' if len(curves) else ''}From the {source.noun}s to “{label}”", right
    )
    starts = [(source.label(cluster), colour(cluster)) for cluster in flows.index]
    flow(sheet, flows.to_numpy(), starts, list(tints.items()), right)
    caption = label_sentence(source, label)
    caption += " Small cells are pooled, so a class may be larger than shown." * source.anonymous
    if len(curves):
        sheet.heading(right + 0.1, 0.1, "(b) Classes predicted from the scores", 3.0)
        axes = sheet.panel(right + 0.6, 0.3, 2.3, 2.3, "False positive rate", "True positive rate")
        axes.plot([0, 1], [0, 1], ":", color=GREY, linewidth=0.8)
        for name, rows in curves[curves["class"].isin(named)].groupby("class"):
            axes.plot(rows["false_positive_rate"], rows["true_positive_rate"], color=tints[name])
        areas = source.table("label_auc", label=label).set_index("class")["auc"]
        sheet.key([(f"{c} {number(areas[c])}", t) for c, t in tints.items() if c in areas], "AUC")
        caption += (
            " The curves leave the clusters aside: they are of a linear classifier on the scores, "
            "for patients held out from it. An area (AUC) of 0.5 is chance and 1 is perfect."
        )
    yield Plot(f"labels_{label}", f"Agreement with “{label}”", caption, sheet)


@public
def each_assay(source: Source) -> Blocks:
    """Each assay's clusters and c-index beside the joint ones."""
    table = source.table("each_assay").set_index("assay")
    heads = {"assay": "Assay", "method": "Method", "n": "Patients", "ari": "Agreement with joint"}
    added = {}
    for i, label in enumerate(source.summary.get("labels", {})):
        if len(rows := source.rows("each_assay_labels", label=label)):
            added[f"ari_{i}"] = rows.set_index("assay")["ari"]
            heads[f"ari_{i}"] = f"Agreement with {label}"
    for i, endpoint in enumerate(source.summary["endpoints"]):
        if len(rows := source.rows("each_assay_survival", endpoint=endpoint)):
            rows = with_intervals(rows, "c_index").set_index("assay")
            added |= {f"p_value_{i}": rows["p_value"], f"c_index_{i}": rows["c_index"]}
            heads |= {f"p_value_{i}": f"{endpoint} p", f"c_index_{i}": f"{endpoint} c-index"}
    table = table.join(pd.DataFrame(added, table.index)).reset_index()
    caption = (
        "Each assay was embedded and clustered alone, into as many clusters as the joint run. "
        "Agreement is the adjusted Rand index: 0 is chance and 1 the same grouping."
    )
    yield tabulate(source, table, heads, "Each assay alone", caption, file="each_assay")


def own_clusters(source: Source) -> Blocks:
    """Each patient's cluster by each assay alone."""
    found = source.table("each_assay_clusters").pivot(
        index="sample", columns="assay", values="cluster"
    )
    found = found.drop(columns="joint", errors="ignore").reindex(source.samples["sample"])
    numbers, sheet = found.astype(float).fillna(0).to_numpy(int)[source.shown], Sheet()
    order = np.lexsort([*numbers.T[::-1], source.clusters[source.shown]])
    left = label_room(list(found), 1.8)
    tints = to_rgba_array(["white", *map(colour, range(1, numbers.max() + 1))])
    columns = Columns(sheet, source.clusters[source.shown], left, WIDTH - 0.05)
    columns.image(tints[numbers[order].T], list(found))
    sheet.key(source.key)
    caption = (
        "A column for each patient, under their joint subtype. Each assay's clusters take the "
    )
    caption += f"colour of the subtype they match; white is not measured.{source.sampling}"
    yield Plot("each_assay", "Each assay's own clusters", caption, sheet)
