"""The verdict on every kind of simulated cohort, and the clusters of public ones."""

import pandas as pd
import pytest
from sklearn.metrics import adjusted_rand_score

from raypipe.clustering import stage as cluster
from raypipe.config import Settings
from raypipe.execution.work import Work
from tests.support import simulations
from tests.support.discovery import (
    agreement,
    answer,
    as_inputs,
    check_distraction,
    check_no_subtypes,
    check_planted,
    discover,
)
from tests.support.public_studies import labelled


@pytest.mark.parametrize("case", simulations.NO_SUBTYPES)
def test_data_without_subtypes_get_an_exploratory_partition(case):
    check_no_subtypes(case)


@pytest.mark.parametrize("k", [2, 5])
def test_planted_subtypes_are_distinct_whatever_the_seed(k):
    check_planted(k)


@pytest.mark.parametrize(
    "name", ["unequal sizes", "noise assay", "second assay only", "nuisance axis"]
)
def test_subtypes_are_found_among_distractions(name):
    check_distraction(name)


def test_the_leukaemias_are_distinct(real_data):
    found = discover(labelled(real_data)["gsea"], method="maui")

    assert answer(found) == ("distinct", 2)
    assert agreement(found, found.clusters["sample"].str[:3]) > 0.9


def test_the_authors_colorectal_clusters_are_reproduced(real_data):
    folder = real_data / "pathme_scores"
    scores = pd.read_csv(folder / "crc_scores.tsv.gz", sep="\t", index_col=0)
    theirs = pd.read_csv(folder / "crc_clusters.tsv", sep="\t")["cluster"]

    paper = Settings(protocol="paper", k=5, beta=0.008, runs=500, permutations=0)
    found = cluster.run_on_table(as_inputs(scores.to_numpy()), paper, Work())

    assert adjusted_rand_score(found.labels, theirs) >= 0.98
    assert found.findings.summary["clustering"]["objective"] <= 674.0648 * 1.0001  # R's NMF 0.25
