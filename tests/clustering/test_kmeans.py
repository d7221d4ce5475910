import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans

from raypipe.clustering.kmeans import kmeans
from tests.support.planted import planted


@pytest.mark.parametrize("k", [2, 5, 9])
def test_the_best_start_is_a_fixed_point_and_as_good_as_scikit_learns(k):
    rng = np.random.default_rng(k)
    points = planted(rng, np.arange(150) % 5, 6, 1.5) + 100

    centres, inertia = kmeans(points, rng.random((1000, k)))

    distances = cdist(points, centres[inertia.argmin()], "sqeuclidean")
    means = [points[distances.argmin(axis=1) == c].mean(axis=0) for c in range(k)]
    np.testing.assert_allclose(centres[inertia.argmin()], means, atol=1e-4)
    assert inertia.min() == pytest.approx(distances.min(axis=1).sum())
    assert inertia.min() <= 1.001 * KMeans(k, n_init=50, random_state=0).fit(points).inertia_
