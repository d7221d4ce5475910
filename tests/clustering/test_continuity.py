from itertools import permutations

import numpy as np
import pandas as pd
import pytest

from raypipe.clustering.partition import carry_numbers


def carried(before, labels, **more):
    """`before` has 0 for a newcomer."""
    numbers = pd.Series(before, [f"p{i}" for i in range(len(before))])
    return carry_numbers(numbers.index, np.array(labels), numbers[numbers > 0], **more).tolist()


@pytest.mark.parametrize("seed", range(5))
def test_no_other_numbering_keeps_more_patients(seed):
    rng, numbers = np.random.default_rng(seed), np.array([1, 2, 5, 7])
    groups = rng.integers(4, size=200)
    labels = rng.permutation(4)[np.where(rng.random(200) < 0.3, rng.integers(4, size=200), groups)]

    kept = (carried(numbers[groups], labels) == numbers[groups]).sum()

    assert kept == max(
        (np.array(p)[labels] == numbers[groups]).sum() for p in permutations(numbers)
    )


@pytest.mark.parametrize(
    ("before", "labels", "expected"),
    [
        ([1, 1, 1, 1, 1, 2, 2], [0, 0, 1, 1, 1, 2, 2], [5, 5, 1, 1, 1, 2, 2]),
        ([1, 1, 2, 2, 2, 3, 3], [1, 1, 1, 1, 1, 0, 0], [2, 2, 2, 2, 2, 3, 3]),
        ([1, 1, 1, 2, 2, 2, 0, 0], [0, 0, 0, 0, 0, 1, 1, 1], [1, 1, 1, 1, 1, 5, 5, 5]),
        ([0, 0, 0], [0, 1, 1], [6, 5, 5]),
    ],
    ids=["split", "merge", "one stray patient", "nobody shared"],
)
def test_a_new_subtype_never_takes_a_number_that_ended(before, labels, expected):
    assert carried(before, labels, last_number=4) == expected
