from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from raypipe.execution.work import Work
from raypipe.explanation.differential import differential, gsea, split_markers
from tests.support.planted import cohort_of
from tests.support.r import run_r

CLUSTERS = np.repeat([1, 2, 5], [9, 7, 4])
LIMMA = """
if (!require(limma, quietly = TRUE)) quit(status = 77)
x <- t(as.matrix(d[, grep("^G", names(d))]))
for (number in sort(unique(d$cluster))) {
  fit <- eBayes(lmFit(x, model.matrix(~ I(d$cluster == number))))
  table <- topTable(fit, 2, Inf, sort.by = "none")
  show(as.matrix(table[, c("logFC", "t", "P.Value", "adj.P.Val")]))
}
"""


@pytest.mark.parametrize(
    "variances", ["unequal, with gaps and a constant", "too alike for a prior"]
)
def test_moderated_statistics_are_limmas(variances, tmp_path):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(20, 300))
    if variances.startswith("unequal"):
        values = 8 + values * rng.lognormal(0, 0.5, 300) + np.outer(CLUSTERS == 2, values[0])
        values[rng.random(values.shape) < 0.05] = values[CLUSTERS == 5, 0] = np.nan
        values[:, 1] = 3
    else:
        values = stats.zscore(values)
    cohort = cohort_of(expression=values)
    assay = cohort.assays["expression"]
    frame = pd.DataFrame(assay.values.astype(float), columns=assay.features)

    table = differential(cohort, CLUSTERS, Work())

    references = run_r(LIMMA, frame.assign(cluster=CLUSTERS), tmp_path)
    for (_, rows), expected in zip(table.groupby("cluster"), references, strict=True):
        ours = rows[["effect", "statistic", "p_value", "q_value"]].to_numpy().ravel(order="F")
        np.testing.assert_allclose(ours, expected, rtol=1e-6, atol=1e-10)


def test_every_feature_has_a_row_and_only_assays_that_shaped_the_clusters_are_descriptive():
    rng = np.random.default_rng(0)
    cohort = cohort_of(expression=rng.normal(size=(20, 4)), probes=rng.normal(size=(20, 3)))
    links = pd.DataFrame({"feature": [0, 0, 1, 1], "gene": ["A", "B", "A", "G00001"]})
    cohort.assays["probes"] = replace(
        cohort.assays["probes"], genes=links, discovery=np.zeros(3, bool)
    )

    table = differential(cohort, CLUSTERS, Work())

    assert table.groupby("assay")["descriptive"].agg(["size", "sum"]).values.tolist() == [
        [12, 12],
        [9, 0],
    ]
    assert table.query("assay == 'probes' and cluster == 5")["gene"].tolist() == ["A", "G00001", ""]


def test_mutations_get_an_exact_test():
    values = (np.random.default_rng(0).random((20, 6)) < 0.3) * 1.0
    values[:, 0], values[:2, 1], values[:, 2] = CLUSTERS == 5, np.nan, 0

    table = differential(cohort_of(mutations=values), CLUSTERS, Work()).query("cluster == 5")

    for column, row in zip(values.T, table.itertuples(), strict=True):
        counts = [
            [(column[at] == state).sum() for state in (1, 0)]
            for at in (CLUSTERS == 5, CLUSTERS != 5)
        ]
        tails = [stats.fisher_exact(counts, side).pvalue for side in ("less", "greater")]
        assert row.p_value == pytest.approx(min(1, 2 * min(tails)))
    assert table["effect"].iloc[0] == 1


def running_sum(ranking, genes):
    inside = ranking.index.isin(genes)
    weights = ranking.abs() * inside
    return (weights / weights.sum() - ~inside / (~inside).sum()).cumsum()


@pytest.mark.parametrize("clusters", [CLUSTERS, CLUSTERS.clip(max=2)])
def test_enrichment_scores_are_those_of_a_plain_running_sum(clusters):
    rng = np.random.default_rng(1)
    values = rng.normal(size=(20, 400))
    values[clusters == 2, :20] -= 1.5
    cohort = cohort_of(expression=values)
    genes = cohort.assays["expression"].features
    sets = {f"S{i}": list(rng.choice(genes[20:], 10 + i, replace=False)) for i in range(20)}
    sets |= {"planted": [*genes[:20], "ABSENT"], "small": genes[:4], "everything": genes}
    table = differential(cohort, clusters, Work())

    found, again = (gsea(cohort, clusters, table, sets, 0, Work()).tables["gsea"] for _ in range(2))

    pd.testing.assert_frame_equal(found, again)
    assert len(found) == 21 * len(set(clusters))
    for row in found.itertuples():
        ranking = table[table["cluster"] == row.cluster].set_index("gene")["statistic"]
        curve = running_sum(ranking.sort_values(ascending=False), sets[row.gene_set])
        peak = curve.abs().argmax()
        edge = curve.index[: peak + 1] if row.es > 0 else curve.index[:peak:-1]
        assert row.es == pytest.approx(curve.iloc[peak])
        assert row.leading_edge.split(", ") == list(edge[edge.isin(sets[row.gene_set])][:15])
    best = found.query("cluster == 2 and q_value < 0.01").iloc[0]
    assert (best["gene_set"], best["n_genes"]) == ("planted", 20)
    assert best["nes"] < -2

    ranking = (
        table.query("cluster == 1").set_index("gene")["statistic"].sort_values(ascending=False)
    )
    row = found.query("cluster == 1 and gene_set == 'S5'").iloc[0]
    curves = (running_sum(ranking, rng.choice(genes, 15, replace=False)) for _ in range(300))
    null = np.sign(row["es"]) * np.array([curve.iloc[curve.abs().argmax()] for curve in curves])
    assert row["nes"] == pytest.approx(row["es"] / null[null > 0].mean(), rel=0.1)


CAMERA = """
if (!require(limma, quietly = TRUE)) quit(status = 77)
x <- t(as.matrix(d[, grep("^G", names(d))]))
design <- model.matrix(~ I(d$cluster == 2))
t <- eBayes(lmFit(x, design))$t[, 2]
for (first in seq(0, 100, 20)) {
  set <- first + 1:20
  rho <- max(interGeneCorrelation(x[set, ], design)$correlation, 0) / max(var(t), 1)
  p <- cameraPR(t, set, inter.gene.cor = rho)$PValue
  # cameraPR takes the correlation as known, where camera allows for estimating it.
  show(2 * pt(qt(p / 2, nrow(x) - 2), ncol(x) - 2))
}
"""


def test_the_p_values_of_gene_sets_are_cameras(tmp_path):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(20, 400))
    values[:, :120] += rng.normal(size=(20, 6)).repeat(20, axis=1)
    sets = {f"S{i}": [f"G{j:05}" for j in range(20 * i, 20 * i + 20)] for i in range(6)}
    values[CLUSTERS == 2] += rng.normal(0, 0.5, 400) + 3 * (np.arange(400) < 20)
    frame = pd.DataFrame(values.astype(np.float32).astype(float)).add_prefix("G")

    cohort = cohort_of(expression=values)

    found = gsea(cohort, CLUSTERS, differential(cohort, CLUSTERS, Work()), sets, 0, Work())

    found = found.tables["gsea"].query("cluster == 2").sort_values("gene_set")
    expected = np.ravel(run_r(CAMERA, frame.assign(cluster=CLUSTERS), tmp_path))
    np.testing.assert_allclose(found["p_value"], expected, rtol=1e-3)
    assert found["q_value"].iloc[0] < 0.01


def test_genes_that_do_not_vary_take_no_part_in_the_ranking():
    values = np.random.default_rng(0).normal(size=(20, 200))
    values[CLUSTERS == 1, :6] += 5
    values[:, 40:] = 0
    cohort = cohort_of(expression=values)
    genes = cohort.assays["expression"].features
    sets = {"silent": genes[50:70], "planted": genes[:6] + genes[190:]}

    found = gsea(cohort, CLUSTERS, differential(cohort, CLUSTERS, Work()), sets, 0, Work()).tables[
        "gsea"
    ]

    assert found[["gene_set", "n_genes"]].values.tolist() == [["planted", 6]] * 3
    assert found["es"][0] == pytest.approx(1)


def test_markers_of_a_split_set_a_subgroup_against_its_siblings_alone():
    subgroups = np.repeat(["1", "2", "2.1.1", "2.1.2", "2.2"], [30, 2, 15, 15, 20])
    values = np.random.default_rng(0).normal(size=(82, 50))
    for column, start in enumerate(["2", "2.2", "2.1.2"]):
        values[np.char.startswith(subgroups, start), column] += 4

    found = split_markers(
        cohort_of(expression=values), pd.DataFrame({"subgroup": subgroups}), Work()
    )

    rows = found.tables["split_markers"].query("effect > 2")[["split", "subgroup", "feature"]]
    assert {("2", "2.2", "G00001"), ("2.1", "2.1.2", "G00002")} <= set(map(tuple, rows.values))
    assert "G00000" not in set(found.tables["split_markers"]["feature"])
    assert not split_markers(
        cohort_of(expression=values), pd.DataFrame({"cluster": [1]}), Work()
    ).tables
