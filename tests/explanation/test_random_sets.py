from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.stats import zscore

from raypipe.evaluation.activity import gene_set_activity, random_range
from raypipe.execution.work import Work
from tests.support.planted import cohort_of

CLUSTERS = np.array([1, 2, 5])[np.arange(120) % 3]


def outside(table):
    return ~table["difference"].between(table["random_low"], table["random_high"])


def with_sets(values, sets):
    named = {name: [f"G{i:05}" for i in genes] for name, genes in sets.items()}
    return replace(cohort_of(expression=values), gene_sets=named)


def test_the_limits_are_those_of_sets_drawn_one_by_one():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(120, 300)) + np.outer(CLUSTERS == 1, rng.normal(0.2, 0.5, 300))
    values[:5] = values[rng.random(values.shape) < 0.05] = np.nan
    z, sizes = zscore(values, nan_policy="omit")[5:], np.array([3, 17, 80])
    first = CLUSTERS[5:] == 1

    found = random_range(cohort_of(expression=values).assays["expression"], CLUSTERS, sizes, 0)

    for size, limits in zip(sizes, found[:, 0].T, strict=True):
        sets = rng.random((2000, 300)).argsort()[:, :size]
        scores = pd.DataFrame(np.ma.masked_invalid(z[:, sets]).mean(axis=2).filled(np.nan))
        drawn = (scores[first].mean() - scores[~first].mean()) / scores.std(ddof=0)
        assert [(drawn < limit).mean() for limit in limits] == pytest.approx(
            [0.025, 0.975], abs=0.03
        )


def test_a_shift_in_a_third_of_all_genes_leaves_only_the_planted_set_far_outside():
    rng = np.random.default_rng(1)
    values = rng.normal(size=(120, 900))
    values[CLUSTERS == 1, :300] += 1
    values[CLUSTERS == 1, 880:] += 2
    sets = {f"S{i}": rng.choice(880, rng.integers(10, 60), replace=False) for i in range(300)}
    cohort = with_sets(values, sets | {"planted": range(880, 900)})

    table = (
        gene_set_activity(cohort, CLUSTERS, {}, 0, Work()).tables["activity"].query("cluster == 1")
    )

    assert (table["difference"] > 0.5).mean() > 0.9
    assert outside(table).mean() < 0.1
    excess = table["difference"] - table["random_high"]
    assert table.loc[excess.idxmax(), "gene_set"] == "planted"


def test_coexpressed_sets_that_ignore_the_clusters_lie_outside_one_time_in_twenty():
    rng = np.random.default_rng(2)
    values = rng.normal(size=(120, 3000)) + rng.normal(size=(120, 300)).repeat(10, axis=1)
    cohort = with_sets(values, {f"S{i}": range(10 * i, 10 * i + 10) for i in range(300)})

    assert (
        0.02
        < outside(gene_set_activity(cohort, CLUSTERS, {}, 0, Work()).tables["activity"]).mean()
        < 0.09
    )
