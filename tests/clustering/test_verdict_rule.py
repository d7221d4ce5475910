import pytest

from raypipe.clustering.verdict import Candidate, Gaps, choose


@pytest.mark.parametrize(
    ("smallest_gap", "preferred", "chosen"),
    [(0.5, None, 2), (1.5, None, 4), (0.5, 4, 4), (1.5, 2, 2), (1.5, 3, 4)],
)
def test_a_finer_k_needs_clear_gaps_and_a_preferred_k_support(smallest_gap, preferred, chosen):
    evidence = [(2, 7, 7, 1), (3, 3, 2, 0.6), (4, 2, smallest_gap, 0.9)]
    candidates = [Candidate(k, Gaps(*gaps, 0.5), 1.2, 30, 10, j) for k, *gaps, j in evidence]

    choice = choose(candidates, preferred=preferred)

    assert (choice.distinct, choice.supported, choice.ranking[0]) == (True, [2, 4], chosen)
    assert sorted(choice.ranking) == [2, 3, 4]
