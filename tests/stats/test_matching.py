from itertools import permutations

import numpy as np
import pandas as pd
import pytest

from raypipe.stats.matching import best_matches, equal_rows, jaccard, match_labels, overlaps


def test_overlaps_are_a_cross_table_without_the_unlabelled():
    labels, *others = np.random.default_rng(0).integers(-1, 3, (3, 80))

    found = overlaps(labels, np.array(others))

    for table, other in zip(found, others, strict=True):
        np.testing.assert_array_equal(table, pd.crosstab(labels, other).loc[0:, 0:])
    np.testing.assert_allclose(jaccard(np.array([[2, 1], [0, 3]])), [[2 / 3, 1 / 6], [0, 3 / 4]])


@pytest.mark.parametrize("seed", range(5))
def test_no_renumbering_agrees_better_than_the_matched_one(seed):
    labels, others = np.random.default_rng(seed).integers(4, size=(2, 30))
    best = max((np.array(order)[labels] == others).sum() for order in permutations(range(4)))

    assert (match_labels(labels, others, 4) == others).sum() == best


def test_a_row_is_unmatched_when_the_columns_run_out():
    assert best_matches(np.array([[1, 0], [5, 0], [0, 2]])).tolist() == [-1, 0, 1]


@pytest.mark.parametrize("rows", [[[1, np.nan], [2, 0], [1, np.nan]], [[True], [False], [True]]])
def test_equal_rows_point_to_the_first_of_their_kind(rows):
    first, kind, counts = equal_rows(np.array(rows))

    assert first[kind].tolist() == [0, 1, 0]
    assert counts[kind].tolist() == [2, 1, 2]
