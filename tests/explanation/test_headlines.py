from dataclasses import replace

import numpy as np
import pandas as pd

from raypipe.clustering.partition import Clustering
from raypipe.evaluation.activity import MARKERS
from raypipe.execution.work import Work
from raypipe.explanation.explainer import Inputs
from raypipe.explanation.stage import describe
from raypipe.storage.encoding import encode_frame
from raypipe.storage.records import Findings
from tests.support.planted import assay, cohort_of

CLUSTERS = np.repeat([1, 2], [30, 50])
FIRST = (CLUSTERS == 1)[:, None]
SETS = {f"S{i}": [f"G{j:05}" for j in range(15 * i, 15 * i + 15)] for i in range(20)}


def headlines_of(cohort, verdict="distinct", sets=SETS):
    table, findings = pd.DataFrame({"cluster": CLUSTERS}), Findings(summary={"verdict": verdict})
    clustering = Clustering(table, None, [], None, findings=findings)
    found = describe(Inputs(replace(cohort, gene_sets=sets), None, clustering), 0, Work())
    assert all(encode_frame(table) for table in found.tables.values())
    return found.tables["headlines"]


def noise(width=600, seed=0):
    return np.random.default_rng(seed).normal(size=(80, width))


def test_the_strongest_set_leads_with_its_sign_and_a_near_copy_is_not_repeated():
    values = noise()
    values[:, :15] -= 2.0 * FIRST
    values[:, 15:30] += 0.6 * FIRST
    cohort = cohort_of(expression=values)

    table = headlines_of(cohort, sets=SETS | {"copy": SETS["S0"][:10] + SETS["S9"][:5]})

    first, second = (table[table["cluster"] == number] for number in (1, 2))
    assert first[["name", "direction", "n_genes"]].values.tolist()[:2] == [
        ["S0", "down", 15],
        ["S1", "up", 15],
    ]
    assert second["direction"].tolist()[:2] == ["up", "down"]
    assert first["source"].tolist()[2:] == ["feature"] * 3
    assert headlines_of(cohort, "none").empty


def test_a_set_of_strong_genes_leads_a_large_one_whose_many_weak_genes_separate_better():
    values = noise(3000)
    values[:, :15] += 2.0 * FIRST + noise(1, 1)
    values[:, 100:300] += 0.5 * FIRST
    sets = {"strong": SETS["S0"], "large": [f"G{j:05}" for j in range(100, 300)]}
    sets["large"] += [f"G{j:05}" for j in range(1000, 1250)]

    first, second = headlines_of(cohort_of(expression=values), sets=sets).head(2).itertuples()

    assert (first.name, second.name) == ("strong", "large")
    assert first.effect < second.effect


def test_noise_heads_nothing():
    assert headlines_of(cohort_of(expression=noise())).empty


def test_no_set_heads_a_shift_that_random_genes_share_or_one_that_mirnas_make():
    shifted = cohort_of(expression=noise() + FIRST)
    by_targets = cohort_of(expression=noise())
    by_targets.assays["mirna"] = assay(noise(seed=1) + 3 * FIRST * (np.arange(600) < 15), "mirna")

    for cohort in (shifted, by_targets):
        assert set(headlines_of(cohort)["source"]) == {"feature"}


def test_marker_scores_arms_and_mutations_need_no_gene_sets():
    values, copies, mutated = noise(), noise(40) / 20, (noise(60, 1) > 0.8) * 1.0
    values[:, :10] += 1.5 * FIRST
    copies[:, :10] -= 0.6 * FIRST
    mutated[:24, 0], mutated[24:, 0] = 1, 0
    cohort = cohort_of(expression=values, copy_number=copies, mutations=mutated)
    expression, copy_number = cohort.assays["expression"], cohort.assays["copy_number"]
    expression.genes.loc[:9, "gene"] = MARKERS["proliferation"][:10]
    loci = pd.DataFrame(
        {"chr": "3", "position": np.arange(40) * 4e6, "arm": ["3p"] * 10 + ["3q"] * 30}
    )
    cohort.assays["copy_number"] = replace(copy_number, loci=loci)

    table = headlines_of(cohort, sets={}).query("cluster == 1")

    assert table[["name", "direction", "assay", "n_genes"]].values.tolist()[:3] == [
        ["3p", "loss", "copy_number", 10],
        ["proliferation", "up", "expression", 10],
        ["G00000", "up", "mutations", 1],
    ]
    assert table["share"].iloc[2] == 0.8
