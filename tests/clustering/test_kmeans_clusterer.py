import numpy as np
from sklearn.metrics import adjusted_rand_score

from raypipe.clustering.clusterers import kmeans_partition
from raypipe.config import ClusterSettings
from raypipe.execution.work import Work
from tests.support.planted import planted


def test_neither_the_stacks_nor_the_length_of_a_profile_change_the_labels():
    rng, subtypes = np.random.default_rng(0), np.arange(90) % 3
    profiles = planted(rng, subtypes, 10, 2)
    stretched = profiles * rng.lognormal(0, 2, (90, 1))

    whole = kmeans_partition(profiles, [3, 6], ClusterSettings(), Work())
    cut = kmeans_partition(stretched, [3, 6], ClusterSettings(stack_memory_mb=1), Work())

    assert adjusted_rand_score(subtypes, whole[3].labels) == 1
    assert all(adjusted_rand_score(whole[k].labels, cut[k].labels) == 1 for k in (3, 6))


def test_a_k_beyond_the_distinct_profiles_is_left_out():
    profiles = np.tile(np.eye(3), (5, 1))

    assert list(kmeans_partition(profiles, [2, 3, 4], ClusterSettings(runs=20), Work())) == [2, 3]
