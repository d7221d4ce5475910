import numpy as np
import pytest

from raypipe.clustering.partition import fit_assigner, fit_centroids, split_margins
from tests.support.planted import planted


@pytest.mark.parametrize("seed", range(4))
def test_patients_at_the_border_of_their_cluster_get_a_margin_that_speaks_for_it(seed):
    rng = np.random.default_rng(seed)
    clusters = np.repeat([1, 2, 5], [50, 30, 20])
    profiles = planted(rng, clusters, 25, 0.6)
    rule = fit_assigner(profiles, np.ones(25), clusters)
    plain = rule._replace(centroids=fit_centroids(rule.coordinates(profiles), clusters))

    found, before = (split_margins(one, profiles, clusters) for one in (rule, plain))

    assert (found.contributions.sum(axis=1) + found.base > 0).all()
    assert (before.contributions.sum(axis=1) + before.base < 0).any()
    assert np.corrcoef(found.contributions.ravel(), before.contributions.ravel())[0, 1] > 0.9
