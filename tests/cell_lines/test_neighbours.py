import numpy as np
from sklearn.neighbors import NearestNeighbors

from raypipe.cell_lines.stage import closer_lines, contaminant_draws, tumour_share

RNG = np.random.default_rng(0)
LINES, TUMOURS = RNG.normal(1, size=(90, 3)), RNG.normal(size=(40, 3))


def tumour_neighbours(lines, k):
    nearest = NearestNeighbors(n_neighbors=k).fit(np.vstack([lines, TUMOURS])).kneighbors()[1]
    return nearest[: len(lines)] >= len(lines)


def test_the_rule_agrees_with_scikit_learns_neighbours():
    np.testing.assert_allclose(tumour_share(LINES, TUMOURS), tumour_neighbours(LINES, 5).mean(1))
    for k in (1, 5, 20):
        rejected = closer_lines(LINES, TUMOURS).sum(axis=1) >= k
        np.testing.assert_array_equal(rejected, ~tumour_neighbours(LINES, k).any(axis=1))


def test_each_draw_applies_the_rule_to_its_own_lines():
    foreign = np.arange(90) >= 15

    present, rejected = contaminant_draws(closer_lines(LINES, TUMOURS), foreign, RNG)

    assert present[:, ~foreign].all()
    assert (present[:, foreign].sum(axis=1) == 60).all()
    expected = ~tumour_neighbours(LINES[present[3]], 5).any(axis=1)
    np.testing.assert_array_equal(rejected[3, present[3]], expected)
