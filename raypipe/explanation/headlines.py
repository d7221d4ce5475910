"""What should head each subtype: its strongest differences that are signed and beyond chance.

Every candidate's effect is the cluster's mean less the rest's, in standard deviations of the whole
cohort, so that a gene set, an arm and a mutation can be ranked together. That effect nears
its ceiling for any large set of weak genes, so among themselves gene sets go by their enrichment
score times their genes' mean shift. Single features come last: the best of many thousands always
differs much, and says least.
"""

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd

from raypipe.data.cohort import Assay, Cohort
from raypipe.evaluation import LEVEL
from raypipe.evaluation.activity import GeneSets, activity_assays, differences
from raypipe.stats.ranks import contrasts, q_values

PER_SUBTYPE = 5
PER_SOURCE = {"gene_set": 3, "marker_score": 3, "arm": 3, "mutation": 2, "feature": 3}
COLUMNS = (
    {"cluster": int, "rank": int}
    | dict.fromkeys(("source", "name", "gene", "assay", "direction"), object)
    | {"n_genes": int, "effect": float, "share": float, "share_elsewhere": float}
    | {"descriptive": bool}
)

Tables = Mapping[str, pd.DataFrame]


def headlines(
    cohort: Cohort, clusters: np.ndarray, tables: Tables, sets: GeneSets, *, structured: bool
) -> pd.DataFrame:
    """Choose from the explanation's `tables`. Clusters that are not `structured` get nothing."""
    found = [
        *_gene_sets(clusters, tables, sets),
        *_alterations(cohort, tables),
        *_features(cohort, clusters, tables["differential"]),
    ]
    found = [part for part in found if len(part)]
    if not structured or not found:
        return pd.DataFrame(columns=list(COLUMNS)).astype(COLUMNS)
    table = pd.concat(found, ignore_index=True)
    strength, is_set = table["effect"].abs(), table["source"] == "gene_set"
    strength[is_set] = strength[is_set].groupby(table["cluster"]).cummin()  # Keeps their order.
    order = (-strength, table["source"] == "feature", table["cluster"])
    table = table.iloc[np.lexsort(order)]
    table = table[table.groupby(["cluster", "source"]).cumcount() < table["source"].map(PER_SOURCE)]
    table = table.groupby("cluster").head(PER_SUBTYPE).reset_index(drop=True)
    table = table.reindex(columns=list(COLUMNS)).astype({"gene": object, "direction": object})
    signs = pd.Series(np.where(table["effect"] > 0, "up", "down"))
    return table.assign(
        rank=table.groupby("cluster").cumcount() + 1,
        gene=table["gene"].where(table["gene"].notna(), ""),
        direction=table["direction"].where(table["direction"].notna(), signs),
        descriptive=[cohort.assays[name].discovery.any() for name in table["assay"]],
    ).astype(COLUMNS)


def _gene_sets(clusters: np.ndarray, tables: Tables, sets: GeneSets) -> Iterator[pd.DataFrame]:
    """Yield the marker scores, and the sets that GSEA finds enriched in the same direction."""
    if "marker_scores" in tables:
        markers = _beyond_chance(clusters, tables["marker_score_activity"], tables["marker_scores"])
        yield markers.assign(source="marker_score")
    if "gsea" not in tables:
        return
    enriched = tables["gsea"].query(f"q_value < {LEVEL}").rename(columns={"gene_set": "name"})
    kinds = {"gene_set_scores": "activity", "signature_scores": "signature_activity"}
    parts = [_beyond_chance(clusters, tables[kinds[t]], tables[t]) for t in kinds if t in tables]
    if parts := [part for part in parts if len(part)]:
        rows = pd.concat(parts).merge(enriched[["cluster", "assay", "name", "nes"]])
        yield _distinct(rows[rows["nes"] * rows["effect"] > 0], sets).assign(source="gene_set")


def _beyond_chance(
    clusters: np.ndarray, activity: pd.DataFrame, scores: pd.DataFrame
) -> pd.DataFrame:
    """Keep the sets whose score differs by a t-test, and by more than those of random sets do."""
    p_values = contrasts(clusters, scores.iloc[:, 1:].to_numpy()).p_values
    adjusted = pd.DataFrame(
        map(q_values, p_values), np.unique(clusters), scores.columns[1:]
    ).stack()
    differs = adjusted.reindex([activity["cluster"], activity["gene_set"]]).to_numpy() < LEVEL
    above = activity["difference"] > activity["random_high"].clip(lower=0)
    below = activity["difference"] < activity["random_low"].clip(upper=0)
    names = {"gene_set": "name", "n_features": "n_genes", "difference": "effect"}
    return activity.loc[differs & (above | below), ["cluster", "assay", "mean_z", *names]].rename(
        columns=names
    )


def _distinct(rows: pd.DataFrame, sets: GeneSets) -> pd.DataFrame:
    """Keep the two strongest sets each way, of those that do not mostly repeat a better one."""
    rows = rows.iloc[np.argsort(-(rows["nes"] * rows["mean_z"]).abs().to_numpy(), kind="stable")]
    kept = []
    for _, own in rows.groupby([rows["cluster"], rows["nes"] > 0]):
        first, *others = (set(sets[name]) for name in own["name"])
        distinct = [2 * len(first & genes) <= min(len(first), len(genes)) for genes in others]
        kept += list(own.index[[True, *distinct]][:2])
    return rows[rows.index.isin(kept)]


def _alterations(cohort: Cohort, tables: Tables) -> Iterator[pd.DataFrame]:
    """Yield the arms and the mutated genes that are enriched in a cluster."""
    if "arm_tests" in tables:
        rows = tables["arm_tests"].query(f"q_value < {LEVEL}")
        sizes = [_genes_on(cohort.assays[a], arm) for a, arm in rows[["assay", "arm"]].to_numpy()]
        found = _of_shares(rows, cohort)
        yield found.assign(source="arm", name=rows["arm"], direction=rows["change"], n_genes=sizes)
    if "mutation_enrichment" in tables:
        rows = tables["mutation_enrichment"].query("enriched")
        differs = tables["differential"].query(f"q_value < {LEVEL}")[
            ["cluster", "assay", "feature"]
        ]
        rows = rows.merge(differs.rename(columns={"feature": "gene"}))
        found = _of_shares(rows, cohort)
        yield found.assign(source="mutation", name=rows["gene"], gene=rows["gene"], n_genes=1)


def _genes_on(assay: Assay, arm: str) -> int:
    """Count an arm's measured genes, which are none where the features are bins or bands."""
    return (
        0
        if assay.loci is None
        else int((assay.loci["arm"][assay.genes["feature"].unique()] == arm).sum())
    )


def _of_shares(rows: pd.DataFrame, cohort: Cohort) -> pd.DataFrame:
    measured = {name: cohort.assays[name].measured.sum() for name in rows["assay"].unique()}
    gap = rows["share"] - rows["share_elsewhere"]
    overall = rows["share_elsewhere"] + gap * rows["n"] / rows["assay"].map(measured).astype(float)
    effect = gap / np.sqrt(overall * (1 - overall))
    return rows[["cluster", "assay", "share", "share_elsewhere"]].assign(effect=effect)


def _features(cohort: Cohort, clusters: np.ndarray, table: pd.DataFrame) -> Iterator[pd.DataFrame]:
    """Yield each cluster's leading features, from the most telling assay in which any differs."""
    others = [name for name, assay in cohort.assays.items() if not assay.traits.binary]
    names = [*activity_assays(cohort), *sorted(others, key=lambda n: _rank(cohort.assays[n]))]
    table = table[table["q_value"] < LEVEL]
    for name in dict.fromkeys(names):
        rows = table[table["assay"] == name]
        rows = rows.sort_values("statistic", key=np.abs, ascending=False, kind="stable")
        rows = rows.groupby("cluster").head(PER_SOURCE["feature"])
        assay = cohort.assays[name]
        values = assay.take(pd.Index(assay.features).get_indexer(rows["feature"]))
        own = np.unique(clusters).searchsorted(rows["cluster"]), np.arange(len(rows))
        yield rows[["cluster", "assay", "gene"]].assign(
            source="feature",
            name=rows["feature"],
            n_genes=1,
            effect=differences(clusters, values)[own],
        )
        table = table[~table["cluster"].isin(rows["cluster"])]


def _rank(assay: Assay) -> tuple[bool, bool]:
    """A copy-number feature stands for all its neighbours, and a miRNA names no gene."""
    return assay.traits.segmented, assay.traits.targets_genes
