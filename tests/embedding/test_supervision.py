from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from lifelines import NelsonAalenFitter
from sklearn.metrics import adjusted_rand_score

from raypipe.clustering import stage as cluster
from raypipe.embedding import stage as embed
from raypipe.embedding.interface import Guidance
from raypipe.embedding.stage import embedding
from raypipe.embedding.targets import Target
from raypipe.errors import InputError
from raypipe.evaluation import stage as evaluate
from raypipe.evaluation.out_of_fold import FoldScores, out_of_fold
from raypipe.execution.work import Work
from raypipe.storage.artifacts import fingerprint
from tests.support.planted import follow_up
from tests.support.supervised import discover, reported, settings_of, simulate

COHORT, OUTCOMES = simulate(0)


def with_classes(classes):
    return replace(OUTCOMES, clinical=OUTCOMES.clinical.assign(**{"class": classes}))


@pytest.mark.parametrize("method", ["pathme"])  # benchmarks/statistics has maui.
def test_a_weak_signal_is_found_better_with_supervision(method):
    both = settings_of(method, None), settings_of(method, "class")

    without, found = (reported(discover(*simulate(0, n=250), s), "class", s) for s in both)

    assert found["auc"] > max(without["auc"] + 0.1, 0.9)
    assert found["ari"] > without["ari"] + 0.3


@pytest.mark.parametrize("method", ["pathme", "maui"])
def test_survival_supervises_the_scores_of_patients_whose_own_is_unknown(method):
    cohort, outcomes = simulate(0, n=400)
    outcomes.endpoints["OS"].iloc[300:] = np.nan
    classes = outcomes.clinical["class"]

    without, found = (
        discover(cohort, outcomes, s)
        .scores[300:]
        .corrwith(classes.reset_index(drop=True))
        .abs()
        .max()
        for s in (settings_of(method, None), settings_of(method, "OS"))
    )

    assert found > without + 0.1


@pytest.mark.parametrize("outcome", ["class"])  # benchmarks/statistics has survival.
def test_shuffled_outcomes_are_learnt_but_reported_at_chance(outcome):
    cohort, outcomes = simulate(0, shuffled=True)
    settings = settings_of("auto", outcome)
    fitted = embed.embed(cohort, settings, Work(), Guidance(outcomes))
    clustering = cluster.run(cluster.Inputs(fitted, cohort), settings, Work())

    found = evaluate.run(evaluate.Inputs(cohort, fitted, clustering, outcomes), settings, Work())

    label, endpoint = found.summary["labels"]["class"], found.summary["endpoints"]["OS"]
    clusters = clustering.labels
    assert (
        adjusted_rand_score(outcomes.clinical["class"], clusters)
        > {"class": 0.3, "OS": 0.05}[outcome]
    )
    assert label["auc"] == pytest.approx(0.5, abs=0.13)
    assert label["ari"] == pytest.approx(0, abs=0.05)
    assert endpoint["c_index"] == pytest.approx(0.5, abs=0.09)
    assert endpoint["p_value"] > 0.01
    assert found.summary["supervised"] == outcome
    assert any("trained to predict" in str(warning) for warning in found.warnings)


def test_neither_reported_clusters_nor_a_patients_own_outcome_shape_their_assignment():
    settings = settings_of("maui", "class")
    subject = discover(COHORT, OUTCOMES, settings)
    unseen = out_of_fold(subject, settings, Work())
    tested = np.flatnonzero(unseen.outcomes.clinical["class"].notna())
    assert len(tested) == 90
    assert unseen.outcomes.endpoints["OS"].dropna().index.equals(OUTCOMES.clinical.index[tested])

    noise = np.random.default_rng(0).choice([2, 7], 150)
    renumbered = out_of_fold(replace(subject, clusters=noise), settings, Work()).clusters
    assert set(renumbered) == {2, 7}
    assert adjusted_rand_score(renumbered, unseen.clusters) == 1

    # The first block that is tested was scored by a fit to the untested patients alone.
    classes = OUTCOMES.clinical["class"].to_numpy()
    flipped = with_classes(np.where(np.isin(range(150), tested), 1 - classes, classes))
    other = out_of_fold(replace(subject, outcomes=flipped), settings, Work())
    assert np.isclose(other.scores.abs(), unseen.scores.abs()).all(axis=1)[tested].sum() == 30


def test_a_folds_scores_ignore_its_outcomes_and_need_no_search(monkeypatch):
    brief = {"pathme": {"evaluations": 1, "max_epochs": 2}, "maui": {"max_epochs": 2}}
    settings = settings_of("auto", "class")
    settings = settings.model_validate(settings.model_dump() | brief)
    subject, held_out = discover(COHORT, OUTCOMES, settings), np.arange(150) < 30
    monkeypatch.setattr(Work, "search", None)

    def scores(changed):
        outcomes = with_classes(np.where(changed, 0, OUTCOMES.clinical["class"]))
        folds = FoldScores.of(replace(subject, outcomes=outcomes), settings, np.arange(150))
        return folds.without(held_out, "cpu")

    np.testing.assert_array_equal(scores(held_out), scores(False))
    assert not np.allclose(scores(np.arange(150) < 60), scores(False))


def test_the_searches_never_see_the_outcome_and_nothing_does_without_supervise():
    brief = {"pathme": {"evaluations": 1, "max_epochs": 2}, "maui": {"max_epochs": 2}}
    plain = settings_of("auto", None)
    plain = plain.model_validate(plain.model_dump() | brief)
    supervised, method = plain.model_copy(update={"supervise": "OS"}), embedding(plain.methods)

    alone = method.fit(COHORT, plain, Work())
    offered, taught = (
        method.fit(COHORT, s, Work(), Guidance(OUTCOMES)) for s in (plain, supervised)
    )

    assert fingerprint(offered.model) == fingerprint(alone.model) != fingerprint(taught.model)
    for table in ("search", "maui_search"):
        pd.testing.assert_frame_equal(taught.tables[table], alone.tables[table])


@pytest.mark.parametrize("outcome", ["class", "OS"])
def test_a_fold_in_which_the_outcome_does_not_vary_is_still_fitted(outcome):
    outcomes = replace(with_classes(1), endpoints={"OS": OUTCOMES.endpoints["OS"].assign(event=0)})

    subject = discover(COHORT, outcomes, settings_of("auto", outcome))

    assert np.isfinite(subject.scores).all(axis=None)
    assert subject.scores.filter(like="pathway").shape[1] == 20


@pytest.mark.parametrize(
    ("method", "name", "outcomes", "message"),
    [
        ("pca", "class", OUTCOMES, "pca has none"),
        (["maui", "pca"], "class", OUTCOMES, "pca has none"),
        ("pathme", "PFS", OUTCOMES, "Choose from class, OS"),
        ("maui", "class", replace(OUTCOMES, labels=[], endpoints={}), "List it under `labels`"),
        ("auto", "class", with_classes(np.arange(150)), "two classes of 5"),
        ("auto", "class", with_classes(np.nan), "known for 0 patient"),
        ("auto", "OS", OUTCOMES.subset(np.arange(15)), "10 events"),
        ("auto", "OS", replace(OUTCOMES, labels=["OS"]), "both a label and an endpoint"),
    ],
)
def test_what_cannot_supervise_is_refused_before_fitting(method, name, outcomes, message):
    settings = settings_of(method, name)
    with pytest.raises(InputError, match=message):
        embedding(settings.methods).check(COHORT, outcomes, settings)


def test_the_residuals_of_follow_up_are_nelson_aalens():
    followed = follow_up(np.random.default_rng(0), np.zeros(80), ties=True)
    fitter = NelsonAalenFitter(nelson_aalen_smoothing=False).fit(followed.time, followed.event)
    expected = followed.event - fitter.cumulative_hazard_at_times(followed.time).to_numpy()

    target = Target.of_follow_up(followed.time, followed.event * 1.0, np.full(80, -np.inf))

    np.testing.assert_allclose(target.residuals()[:, 0], expected / expected.std(), atol=1e-5)
