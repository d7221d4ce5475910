"""Rates over many draws. tests/ has a quick case of each."""

import numpy as np
import pytest

from tests.evaluation.subjects import endpoint, prognosis_of


def test_shuffled_outcomes_give_a_c_index_of_a_half():
    rng = np.random.default_rng(0)
    found = [
        prognosis_of(rng.normal(size=(100, 100)), endpoint(rng, np.zeros(100))).summary
        for _ in range(100)
    ]

    assert np.mean([summary["c_index"] for summary in found]) == pytest.approx(0.5, abs=0.02)
    for name in ("c_index_interval", "c_index_clusters_interval"):
        assert np.mean([one[name][0] <= 0.5 <= one[name][1] for one in found]) >= 0.93
    assert np.mean([bool(summary["relevant_scores"]) for summary in found]) <= 0.1
