from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import adjusted_rand_score

from raypipe.data.cohort import Outcomes
from raypipe.embedding.interface import Guidance
from raypipe.embedding.maui import method as maui
from raypipe.errors import InputError
from raypipe.evaluation.guided_search import guided
from raypipe.execution.work import Work
from raypipe.storage.artifacts import Checkpoints, fingerprint
from raypipe.storage.location import Location
from tests.support.planted import clusters_of, cohort_of, follow_up, planted, settings_of

SUBTYPES = np.arange(90) % 3
COHORT = cohort_of(expression=planted(np.random.default_rng(0), SUBTYPES, 100, 0.8))


def modules():
    """Each patient has two of the 80 genes of their subtype's module mutated."""
    rng = np.random.default_rng(0)
    mutations = np.zeros((90, 240))
    mutations[np.arange(90)[:, None], 80 * SUBTYPES[:, None] + rng.integers(80, size=(90, 2))] = 1
    cohort = cohort_of(mutations=mutations)
    genes = np.array(cohort.assays["mutations"].features)
    a, b = np.nonzero(np.arange(240)[:, None] // 80 == np.arange(240) // 80)
    return replace(cohort, network=pd.DataFrame({"gene_a": genes[a], "gene_b": genes[b]}))


def outcomes():
    outcome = follow_up(np.random.default_rng(1), 2.0 * (SUBTYPES - 1))
    endpoint = pd.DataFrame({"time": outcome.time, "event": outcome.event})
    return Outcomes(pd.DataFrame({"known": SUBTYPES}), {"OS": endpoint}, [], ["known"])


def guided_fit(cohort, settings):
    return maui.fit(
        cohort, settings, Work(), guided(cohort, Guidance(outcomes()), settings, Work())
    )


def test_a_fit_leaves_the_callers_torch_generator_alone():
    before = torch.get_rng_state()

    maui.fit(COHORT, settings_of(maui={"max_epochs": 1}), Work())

    assert torch.equal(torch.get_rng_state(), before)


def test_the_papers_protocol_has_the_papers_sizes_and_finds_the_subtypes():
    options = {"protocol": "paper", "maui": {"max_epochs": 20}}

    fit = maui.fit(COHORT, settings_of(**options), Work())

    assert fit.model["vae/encoder.mean.linear.weight"].shape == (100, 1100)
    assert fit.tables["maui_training"]["kl_weight"].diff().max() == pytest.approx(0.01)
    assert adjusted_rand_score(SUBTYPES, clusters_of(COHORT, k=3, **options)) == 1


def test_only_a_fit_to_noise_is_called_no_better_than_the_mean():
    noise = cohort_of(a=np.random.default_rng(0).normal(size=(90, 200)))

    assert "no better than" in str(maui.fit(noise, settings_of(), Work()).warnings[0])
    assert maui.fit(COHORT, settings_of(), Work()).warnings == []


def test_a_search_keeps_fixed_sizes_and_resumes_to_the_same_model(tmp_path):
    settings = settings_of(maui={"evaluations": 6, "factors": 5, "max_epochs": 10})
    saved = Checkpoints(Location.of(tmp_path), "tasks")

    def interrupt(name, done, total):
        if done == 1:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        maui.fit(COHORT, settings, Work(checkpoints=saved, progress=interrupt))
    resumed, fresh = (maui.fit(COHORT, settings, w) for w in (Work(checkpoints=saved), Work()))

    search = resumed.tables["maui_search"]
    assert len(search) == 7
    assert set(search["factors"]) == {5}
    assert search["hidden"].nunique() > 2
    assert fingerprint(resumed.model) == fingerprint(fresh.model)
    pd.testing.assert_frame_equal(search, fresh.tables["maui_search"])


def test_smoothing_joins_patients_with_mutations_in_one_module():
    raw, smoothed = (clusters_of(modules(), k=3, maui={"smoothing": alpha}) for alpha in (0, 0.7))

    assert adjusted_rand_score(SUBTYPES, raw) < 0.6
    assert adjusted_rand_score(SUBTYPES, smoothed) == 1


def test_the_search_over_alpha_takes_the_lowest_that_is_nearly_best():
    settings = settings_of(maui={"smoothing": "c_index", "max_epochs": 5})

    fit = guided_fit(modules(), settings)

    table = fit.tables["maui_guided_search"]
    best = table.loc[table["c_index"].idxmax()]
    good = table[table["c_index"] >= best["c_index"] - best["c_index_fold_sd"]]
    assert 0 < fit.model["smoothing"] == good["smoothing"].min()


def test_the_grid_is_won_by_the_best_compound_score():
    grid = {"search": "compound", "grid_hidden": [16], "grid_factors": [1, 4], "max_epochs": 5}

    fit = guided_fit(COHORT, settings_of(maui=grid))

    table = fit.tables["maui_guided_search"]
    expected = table[["auc", "ami", "minus_log10_p", "c_index"]].sum(axis=1) / 4
    np.testing.assert_allclose(table["compound"], expected)
    assert fit.model["recipe"]["factors"] == table["factors"][expected.idxmax()] == 4
    assert fit.model["candidates"] == 2


@pytest.mark.parametrize(
    ("cohort", "options", "message"),
    [
        (COHORT, {"smoothing": 0.5}, "annotation.network"),
        (replace(modules(), network=modules().network + "X"), {"smoothing": 0.5}, "No gene"),
        (COHORT, {"search": "compound"}, "endpoint or a label"),
        (COHORT, {"max_features": {"rna": 10}}, "Choose from expression"),
        (cohort_of(a=np.eye(4)), {}, "at least 5 samples"),
    ],
)
def test_what_cannot_be_fitted_is_refused_with_a_remedy(cohort, options, message):
    with pytest.raises(InputError, match=message):
        maui.check(cohort, None, settings_of(maui=options))
