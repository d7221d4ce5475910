from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from raypipe.data.transforms import Recipe
from raypipe.explanation.alterations import copy_number
from tests.support.planted import cohort_of

CLUSTERS = np.repeat([1, 2], [25, 35])
# 3p has a gene in each of ten windows, and 8q has 30 genes in one.
LOCI = pd.DataFrame(
    [("3", 5e6 * i + 1, "3p") for i in range(10)]
    + [("5", 5e6 * i + 1, "5p") for i in range(69)]
    + [("8", 1e8 + i, "8q") for i in range(30)]
    + [("X", 1e6, "Xp"), ("", np.nan, "")],
    columns=["chr", "position", "arm"],
)


def planted_calls():
    calls = np.zeros((60, len(LOCI)))
    calls[:20, :10], calls[58:, :10], calls[25:40, 79:109], calls[::2, 109] = -1, -1, 1, -1
    calls[24] = np.nan
    return calls


def described(values, scale="none", loci=LOCI):
    cohort = cohort_of(copy_number=values)
    cohort.assays["cn"] = replace(cohort.assays["copy_number"], loci=loci, recipe=Recipe(scale))
    return copy_number(cohort, "cn", CLUSTERS, 0)


@pytest.mark.parametrize("form", ["calls", "ratios", "ratios plus one", "copies"])
def test_every_form_of_copy_number_gives_the_planted_gains_and_losses(form):
    calls, noise = planted_calls(), np.random.default_rng(0).normal(0, 0.03, (60, len(LOCI)))
    ploidy = np.where(np.arange(60) % 3, 2, 4)[:, None]
    values = {"calls": calls, "ratios": calls / 2 + noise, "ratios plus one": 1 + calls / 3 + noise}
    values["copies"] = np.log2((ploidy + calls) / 2)

    tables = described(values[form], form if form == "copies" else "none").tables

    shares = tables["genome_altered"][["gained", "lost"]].iloc[[0, 22, 24, 30]]
    np.testing.assert_allclose(shares, [[0, 10 / 80], [0, 0], [np.nan] * 2, [1 / 80, 0]])
    along = tables["copy_number_frequency"].query("cluster == 1")
    assert along["chromosome"].unique().tolist() == ["3", "5", "8"]
    np.testing.assert_allclose(along["lost"], [20 / 24] * 10 + [0] * 70)
    tests = tables["arm_tests"].query("q_value < 0.05")
    assert tests[["arm", "change", "cluster"]].values.tolist() == [
        ["3p", "loss", 1],
        ["8q", "gain", 2],
    ]
    expected = stats.fisher_exact([[20, 4], [2, 33]], "greater").pvalue
    assert tests["p_value"].iloc[0] == pytest.approx(expected)


def test_without_positions_only_the_share_of_features_is_given():
    found = described(planted_calls(), loci=None)

    assert list(found.tables) == ["genome_altered"]
    assert found.tables["genome_altered"]["lost"][1] == pytest.approx(10 / len(LOCI))


def test_z_scores_are_not_taken_for_gains_and_losses():
    found = described(stats.zscore(np.random.default_rng(0).normal(size=(60, len(LOCI)))))

    assert not found.tables
    assert "z-scores" in str(found.warnings[0])
