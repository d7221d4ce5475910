import numpy as np
import pytest
from sklearn.metrics import jaccard_score

from raypipe.clustering.verdict import draw_subsets, stability


def test_stability_ignores_how_a_resample_numbers_its_clusters():
    rng, labels = np.random.default_rng(0), np.arange(90) % 3
    noisy = np.where(rng.random((30, 90)) < 0.2, rng.integers(3, size=(30, 90)), labels)
    renamed = np.array([rng.permutation(3)[run] for run in noisy])

    found = stability(labels, renamed)

    expected = np.mean([jaccard_score(labels, run, average=None) for run in noisy], axis=0)
    assert found.jaccard == pytest.approx(expected)
    assert found.confidence == pytest.approx((noisy == labels).mean(axis=0))


@pytest.mark.parametrize(("n_samples", "drawn"), [(50, 40), (10_000, 2000)])
def test_a_resample_holds_no_patient_twice(n_samples, drawn):
    subsets = draw_subsets(np.random.default_rng(0), 3, n_samples)

    assert [len(set(subset)) for subset in subsets] == [drawn] * 3
