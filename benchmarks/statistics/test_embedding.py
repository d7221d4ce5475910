"""More cases of tests of which tests/embedding has one."""

import pytest

from tests.embedding import test_maui_and_pca as factors
from tests.embedding import test_pathme as pathme
from tests.embedding import test_supervision as supervision
from tests.embedding.test_pathme import cohort, complete, ingested  # noqa: F401


@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.parametrize("method", ["maui", "pca"])
def test_patients_who_lack_the_strongest_assay_do_not_cluster_by_that(method, seed):
    factors.test_patients_who_lack_the_strongest_assay_do_not_cluster_by_that(method, seed)


@pytest.mark.parametrize("position", [1, 2])
def test_a_pathway_copied_twenty_times_counts_once(cohort, complete, position):  # noqa: F811
    pathme.test_a_pathway_copied_twenty_times_counts_once(cohort, complete, position)


def test_maui_finds_a_weak_signal_better_with_supervision():
    supervision.test_a_weak_signal_is_found_better_with_supervision("maui")


def test_shuffled_survival_is_learnt_but_reported_at_chance():
    supervision.test_shuffled_outcomes_are_learnt_but_reported_at_chance("OS")
