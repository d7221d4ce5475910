"""Why patients fall in a subtype, by Deep SHAP."""

from collections.abc import Callable, Sequence

import pandas as pd

from raypipe.reporting.blocks import (
    Blocks,
    Plot,
    feature_names,
    number,
    plain,
    public,
    tabulate,
)
from raypipe.reporting.figures import WIDTH, Group, Rows, Sheet, other_colours
from raypipe.reporting.source import Source, colour

_ROWS = 24
_CONTRIBUTION = "Contribution to the subtype's margin"


def leading_scores(source: Source) -> pd.DataFrame:
    """Return each subtype's pathways in order, or its factors if there are none."""
    table = source.table("subtype_scores", assay="all")
    pathways = table[table["kind"] == "pathway"]
    return (pathways if len(pathways) else table).sort_values(["cluster", "rank"], kind="stable")


def _ranked(
    source: Source, table: pd.DataFrame, names: Callable[[pd.DataFrame], Sequence[str]]
) -> tuple[Rows, pd.DataFrame]:
    """Return a figure with a bar for each subtype's leading rows, and those rows."""
    best = table.groupby("cluster").head(min(8, max(3, _ROWS // len(source.sizes))))
    groups = [Group(source.label(c), names(rows), colour(c)) for c, rows in best.groupby("cluster")]
    rows = Rows(Sheet(), groups)
    axes = rows.panel(rows.left + 0.1, WIDTH - rows.left - 2.0, _CONTRIBUTION)
    rows.bars(axes, best["contribution"], [colour(cluster) for cluster in best["cluster"]])
    return rows, best


def _signed(values: pd.Series) -> list[str]:
    return ["+" * (value > 0) + number(value + 0.0) for value in values.round(2)]


@public
def scores(source: Source) -> Blocks:
    """The pathways or factors that speak for each subtype."""
    table = leading_scores(source)
    rows, best = _ranked(source, table, lambda rows: [plain(name) for name in rows["score"]])
    rows.column(WIDTH - 0.9, "Separation, SD", [number(v) for v in best["separation"]], "right")
    caption = (
        "A patient's margin is the likeness (cosine) to their own subtype less that to the "
        "closest other. Separation is the score's distance from the other subtypes"
    )
    if best["activity"].notna().any():
        rows.column(WIDTH - 0.05, "Activity, SD", _signed(best["activity"]), "right")
        caption += ", and activity says which way the pathway's genes go"
    title = f"The {table['kind'].iloc[0]}s that speak for each subtype"
    yield Plot("shap_scores", title, f"{caption}.", rows.sheet)


@public
def features(source: Source) -> Blocks:
    """The features that speak for each subtype."""
    table = source.table("subtype_features").sort_values(["cluster", "rank"], kind="stable")
    rows, best = _ranked(source, table, feature_names)
    rows.column(WIDTH - 1.7, "Assay", [str(name)[:16] for name in best["assay"]])
    rows.column(WIDTH - 0.05, "Level, SD", _signed(best["z"]), "right")
    caption = "Mean Deep SHAP values of the margin. The level is against the cohort's mean. "
    caption += "A feature can speak for a subtype by being unlike its rival. "
    caption += source.summary.get("explanation", {}).get("text", "")
    yield Plot("shap_features", "The features that speak for each subtype", caption, rows.sheet)


@public
def assays(source: Source) -> Blocks:
    """How much each assay contributes to each subtype."""
    table = source.table("subtype_assays")
    shares = table.pivot(index="cluster", columns="assay", values="share").fillna(0).clip(lower=0)
    if shares.shape[1] > 1:
        rows = Rows(Sheet(), [Group("", [source.label(cluster) for cluster in shares.index])])
        shares = shares.div(shares.sum(axis=1), axis=0)
        rows.shares(rows.left + 0.1, WIDTH - rows.left - 0.3, "Share of the attribution", shares)
        caption = "Deep SHAP values of the subtype's margin, summed over each assay's features."
        yield Plot("shap_assays", "The assays behind each subtype", caption, rows.sheet)


@public
def within_scores(source: Source) -> Blocks:
    """The features that drive each subtype's leading score, as in PathME's figure 3."""
    table = source.table("subtype_shap").sort_values("rank", kind="stable")
    first = leading_scores(source).groupby("cluster").head(1)[["cluster", "score"]]
    each = min(6, max(3, _ROWS // len(source.sizes)))
    best = first.merge(table).groupby("cluster").head(each).sort_values("cluster", kind="stable")
    groups = [
        Group(f"{source.label(c)} — {plain(rows['score'].iloc[0])}", feature_names(rows), colour(c))
        for c, rows in best.groupby("cluster")
    ]
    rows, tints = Rows(Sheet(), groups), other_colours(sorted(set(table["assay"])))
    axes = rows.panel(rows.left + 0.1, WIDTH - rows.left - 0.5, "Mean absolute SHAP value")
    rows.bars(axes, best["mean_abs_shap"], [tints[assay] for assay in best["assay"]])
    rows.sheet.key(tints.items(), "Assay")
    caption = "Deep SHAP values of the score, over the subtype's patients. score_shap.tsv has the "
    caption += "leading features of every score."
    yield Plot("shap_within_scores", "Inside each subtype's leading score", caption, rows.sheet)


@public
def by_assay(source: Source) -> Blocks:
    """Each subtype's leading pathways by each assay alone."""
    table = source.table("subtype_scores", kind="pathway")
    table = table[(table["assay"] != "all") & (table["rank"] <= 3)]
    if table["assay"].nunique() > 1:
        named = table.assign(score=table["score"].map(plain))
        listed = named.groupby(["cluster", "assay"])["score"].agg("; ".join).reset_index()
        heads = {"cluster": "Subtype", "assay": "Assay", "score": "Leading pathways"}
        title = "The leading pathways by each assay alone"
        yield tabulate(source, listed, heads, title, file="subtype_scores", most=60, folded=True)
