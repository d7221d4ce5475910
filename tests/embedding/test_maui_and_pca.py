"""What maui and PCA both promise."""

import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

from raypipe.clustering import stage as cluster
from raypipe.embedding import pca
from raypipe.embedding.stage import embed, embedding
from raypipe.errors import InputError
from raypipe.execution.work import Work
from raypipe.storage.encoding import decode_values, encode_values
from tests.support.planted import cohort_of, discover, planted, settings_of, values_of

SUBTYPES = np.arange(120) % 4
pytestmark = pytest.mark.parametrize("method", ["maui", "pca"])


def clusters_of(cohort, **options):
    settings = settings_of(**options)
    inputs = cluster.Inputs(embed(cohort, settings, Work()), cohort)
    return cluster.run_flat(inputs, settings, Work()).labels


@pytest.mark.parametrize("seed", [0])  # benchmarks/statistics has more.
def test_patients_who_lack_the_strongest_assay_do_not_cluster_by_that(method, seed):
    rng = np.random.default_rng(seed)
    strong, weak = planted(rng, SUBTYPES, 300, 1), planted(rng, SUBTYPES, 200, 0.4)
    complete = clusters_of(cohort_of(a=strong, b=weak), method=method, k=4)
    absent = rng.random(120) < 0.3
    strong[absent], weak[rng.random(weak.shape) < 0.05] = np.nan, np.nan

    found = clusters_of(cohort_of(a=strong, b=weak), method=method, k=4)

    assert adjusted_rand_score(complete, found) >= 0.9
    assert abs(adjusted_rand_score(absent, found)) < 0.05


@pytest.mark.parametrize("other", ["wide noise", "one feature", "sparse mutations"])
def test_an_assay_without_subtypes_does_not_dominate(method, other):
    rng = np.random.default_rng(0)
    extra = {
        "wide noise": 1000 * rng.normal(size=(120, 5000)),
        "one feature": 1000 * rng.choice([-1, 1], (120, 1)),
        "sparse mutations": rng.random((120, 400)) < 0.04,
    }[other]

    found = clusters_of(cohort_of(a=planted(rng, SUBTYPES, 50, 1), b=extra), method=method, k=4)

    assert adjusted_rand_score(SUBTYPES, found) >= 0.95


def test_subtypes_in_mutations_alone_are_found(method):
    rng = np.random.default_rng(0)
    drivers = SUBTYPES[:, None] == np.arange(200) // 15
    mutations = rng.random((120, 200)) < np.where(drivers, 0.6, 0.03)
    cohort = cohort_of(expression=rng.normal(size=(120, 500)), mutations=mutations)

    assert adjusted_rand_score(SUBTYPES, clusters_of(cohort, method=method, k=4)) >= 0.9


def test_a_stored_model_scores_a_sample_alone_as_in_its_cohort(method):
    rng, module = np.random.default_rng(0), embedding(method)
    first = np.where(rng.random((120, 80)) < 0.1, np.nan, planted(rng, SUBTYPES, 80, 1))
    cohort = cohort_of(a=first, mutations=planted(rng, SUBTYPES, 30, 1) > 1)
    cohort.assays["mutations"].values[7] = np.nan
    model = module.fit(cohort, settings_of(method=method), Work()).model
    together = module.transform(model, values_of(cohort))

    alone = module.transform(decode_values(encode_values(model)), {"a": first[[7]]})

    np.testing.assert_allclose(alone.scores, together.scores[[7]], atol=1e-5)
    np.testing.assert_allclose(together.profiles.mean(axis=0), 0, atol=1e-5)


def test_a_large_cohort_is_learnt_from_a_part_and_scored_whole(method, monkeypatch):
    monkeypatch.setattr(pca, "MAX_SAMPLES", 50)
    cohort = cohort_of(a=planted(np.random.default_rng(0), SUBTYPES, 60, 1))

    assert len(pca.thinned(cohort, 0).samples) == 50
    assert adjusted_rand_score(SUBTYPES, clusters_of(cohort, method=method, k=4)) == 1


def test_features_outside_discovery_are_not_read(method):
    cohort = cohort_of(a=planted(np.random.default_rng(0), SUBTYPES, 60, 1))
    cohort.assays["a"].discovery[:20] = False
    module = embedding(method)
    model = module.fit(cohort, settings_of(method=method), Work()).model
    before = module.transform(model, values_of(cohort)).scores
    cohort.assays["a"].values[:, :20] = 9

    np.testing.assert_array_equal(module.transform(model, values_of(cohort)).scores, before)


@pytest.mark.parametrize("shape", [(6, 1), (6, 500), (40, 2)])
def test_the_smallest_cohorts_are_clustered(method, shape):
    values = np.random.default_rng(0).normal(size=shape)

    settings = settings_of(method=method, protocol="default", k=2)

    assert set(discover(cohort_of(a=values), settings).clustering.labels) == {1, 2}


def test_a_constant_assay_is_named_and_no_varying_one_is_an_error(method):
    flat, module, settings = np.full((20, 5), 0.1), embedding(method), settings_of(method=method)
    cohort = cohort_of(flat=flat, other=np.random.default_rng(0).normal(size=(20, 5)))

    assert "assay flat" in str(module.fit(cohort, settings, Work()).warnings[0])
    with pytest.raises(InputError, match="nothing to embed"):
        module.fit(cohort_of(flat=flat), settings, Work())
