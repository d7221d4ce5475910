from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.stats import chi2_contingency
from sklearn.metrics import adjusted_rand_score

from raypipe.clustering import stage as cluster
from raypipe.config import Settings
from raypipe.config.study import load_study
from raypipe.data.cohort import Assay, Cohort
from raypipe.data.ingest import read_study
from raypipe.data.simulate import simulate
from raypipe.embedding import interface
from raypipe.embedding.interface import Embedding
from raypipe.embedding.pathme import method as pathme
from raypipe.embedding.pathme import training as autoencoder_training
from raypipe.embedding.pathme.tasks import PathwayData
from raypipe.embedding.pathme.training import start
from raypipe.errors import FitError
from raypipe.execution.work import Work

QUICK = Settings(protocol="quick", k=4, runs=20)


@pytest.fixture(scope="module")
def ingested():
    return read_study(load_study(simulate(n_pathways=24, seed=3).study()), needs_pathways=True)


@pytest.fixture(scope="module")
def cohort(ingested):
    return ingested.cohort


@pytest.fixture(scope="module")
def complete(cohort):
    return labels(cohort)


def values_of(cohort):
    return {name: assay.values for name, assay in cohort.assays.items()}


def labels(cohort, settings=QUICK, fit=None):
    fit = fit or pathme.fit(cohort, settings, Work())
    embedded = pathme.transform(fit.model, values_of(cohort))
    inputs = cluster.Inputs(Embedding.of(cohort.samples, embedded))
    return cluster.run_flat(inputs, settings, Work()).clusters["cluster"]


def with_values(cohort, name, values):
    assay = replace(cohort.assays[name], values=values.astype(np.float32))
    return replace(cohort, assays={**cohort.assays, name: assay})


def with_extra_assay(cohort, values, members):
    names = [f"x{j:05}" for j in range(values.shape[1])]
    assay = Assay("other", names, values.astype(np.float32), np.ones(len(names), bool), None, "")
    pathways = {p: {**m, "extra": members(i)} for i, (p, m) in enumerate(cohort.pathways.items())}
    return Cohort(cohort.samples, {**cohort.assays, "extra": assay}, pathways)


def test_planted_subtypes_are_recovered(ingested, complete):
    assert adjusted_rand_score(complete, ingested.outcomes.clinical["subtype"]) >= 0.9


def test_the_scale_of_an_assay_does_not_matter(cohort, complete):
    scaled = with_values(cohort, "methylation", cohort.assays["methylation"].values * 1000)
    assert labels(scaled).tolist() == complete.tolist()


@pytest.mark.parametrize("width", [1, 100_000], ids=["one feature", "a hundred times wider"])
def test_an_assay_of_noise_does_not_take_over_whatever_its_width(cohort, complete, width):
    noise = np.random.default_rng(0).normal(size=(len(cohort.samples), width))
    noisy = with_extra_assay(cohort, noise, lambda i: np.arange(i % width, width, 24))
    assert adjusted_rand_score(labels(noisy), complete) >= 0.9


@pytest.mark.parametrize("position", [0])  # benchmarks/statistics has more.
def test_a_pathway_copied_twenty_times_counts_once(cohort, complete, position):
    name = list(cohort.pathways)[position]
    copies = {f"{name} {i}": cohort.pathways[name] for i in range(20)}
    padded = replace(cohort, pathways={**cohort.pathways, **copies})

    fit = pathme.fit(padded, QUICK, Work())

    table = fit.tables["pathways"].set_index("pathway")
    assert table.loc[name, "redundancy"] == pytest.approx(21, abs=1.5)
    assert adjusted_rand_score(labels(padded, fit=fit), complete) >= 0.95


@pytest.mark.parametrize("assay", ["expression", "methylation", "mirna"])
def test_patients_without_an_assay_are_not_clustered_by_that(cohort, complete, assay):
    lacking = np.random.default_rng(1).random(len(cohort.samples)) < 0.3
    values = np.where(lacking[:, None], np.nan, cohort.assays[assay].values)

    found = labels(with_values(cohort, assay, values))

    assert adjusted_rand_score(found, complete) >= 0.8
    assert chi2_contingency(pd.crosstab(found, lacking)).pvalue > 0.05


def test_scattered_gaps_change_little(cohort, complete):
    values = cohort.assays["expression"].values
    gaps = np.random.default_rng(2).random(values.shape) < 0.2
    found = labels(with_values(cohort, "expression", np.where(gaps, np.nan, values)))
    assert adjusted_rand_score(found, complete) >= 0.9


def test_a_cohort_scores_the_same_in_blocks_as_whole(cohort, monkeypatch):
    model = pathme.fit(cohort, QUICK, Work()).model
    whole = pathme.transform(model, values_of(cohort))
    monkeypatch.setattr(interface, "_BLOCK", 64)

    in_blocks = pathme.transform(model, values_of(cohort))

    assert in_blocks.names == whole.names
    np.testing.assert_allclose(in_blocks[1:], whole[1:], atol=1e-4)


def test_a_sample_scores_the_same_alone_as_in_its_cohort(cohort):
    model = pathme.fit(cohort, QUICK, Work()).model
    alone = pathme.transform(model, {name: x[7:8] for name, x in values_of(cohort).items()})
    together = pathme.transform(model, values_of(cohort))
    np.testing.assert_allclose(alone.scores[0], together.scores[7], atol=1e-5)


@pytest.mark.parametrize("protocol", ["quick", "paper"])
def test_a_score_rises_with_the_mean_of_its_features(protocol):
    rng = np.random.default_rng(0)
    activity = rng.normal(size=(80, 6))
    values = np.repeat(activity, 10, axis=1) + rng.normal(size=(80, 60))
    empty = Cohort([f"s{i}" for i in range(80)], {}, {f"p{i}": {} for i in range(6)})
    cohort = with_extra_assay(empty, values, lambda i: np.arange(10 * i, 10 * i + 10))
    settings = Settings(protocol=protocol, pathme={"evaluations": 0, "max_epochs": 150})

    scores = pathme.transform(pathme.fit(cohort, settings, Work()).model, values_of(cohort)).scores

    assert np.corrcoef(scores.T, activity.T).diagonal(6).min() > 0.8


def test_the_search_scores_the_mean_of_all_folds_and_picks_the_lowest(cohort, monkeypatch):
    def known_losses(problem, jobs, _):
        # The last fold alone would favour the highest learning rate, and the mean the lowest.
        rates = np.array([job.settings.learning_rate for job in jobs])
        return np.column_stack([rates * np.resize([2, 2, 2, 2, -3], len(jobs)), 0 * rates + 7])

    monkeypatch.setattr(pathme, "cross_validate", known_losses)
    settings = Settings(protocol="paper", pathme={"evaluations": 12})

    chosen, table = pathme.choose(PathwayData.of(cohort, settings), Work())

    assert table.groupby("study").size().to_dict() == dict.fromkeys(cohort.pathways, 12)
    np.testing.assert_allclose(table["loss"], table["learning_rate"])
    lowest = table.groupby("study")["learning_rate"].min().to_dict()
    assert {name: point["learning_rate"] for name, point in chosen.items()} == lowest
    assert {point["epochs"] for point in chosen.values()} == {7}


def test_folds_hold_out_disjoint_samples_and_widths_span_the_papers_range(cohort):
    problem = PathwayData.of(cohort, Settings())
    name, assays = next(iter(problem.pathways)), problem.scaling.assays
    point = pathme.usual_point(assays)

    jobs = [problem.validation(name, point, fold) for fold in range(5)]

    assert sorted(np.concatenate([job.monitor for job in jobs])) == list(range(150))
    assert all(sorted([*job.train, *job.monitor]) == list(range(150)) for job in jobs)
    for width, expected in ((0, lambda p: min(p, 1)), (1, lambda p: max(p // 2, min(p, 1)))):
        job = problem.validation(name, point | {f"width_{a}": width for a in assays}, 0)
        assert list(job.settings.units) == [expected(len(f)) for f in job.features]


@pytest.mark.parametrize(("n_pathways", "n_fits"), [(1, 5), (2, 10), (6, 12), (12, 12)])
def test_a_point_is_scored_on_every_sampled_pathway_and_every_fold(cohort, n_pathways, n_fits):
    problem = PathwayData.of(cohort, Settings())
    band = pathme.Band("band", list(problem.pathways)[:n_pathways], [])

    jobs = pathme.jobs_of(problem, band, pathme.usual_point(problem.scaling.assays))

    assert len({job.seed for job in jobs}) == len(jobs) == n_fits
    assert len({id(job.features) for job in jobs}) == n_pathways
    assert set(np.concatenate([job.monitor for job in jobs])) == set(range(150))


@pytest.mark.parametrize(("n", "sizes"), [(12, [4, 8]), (50, [8, 16]), (150, [16, 32])])
def test_only_the_papers_search_tries_every_batch_size(cohort, n, sizes):
    def allowed(protocol):
        problem = PathwayData.of(cohort.subset(np.arange(n)), Settings(protocol=protocol))
        return pathme.study_of(problem, pathme.plan_bands(problem)[0][0]).space["batch_size"]

    assert (allowed("default"), allowed("paper")) == (sizes, [4, 8, 16, 32])


def test_the_search_is_never_worse_than_the_usual_settings(cohort):
    fit = pathme.fit(cohort, Settings(pathme={"evaluations": 4, "max_epochs": 10}), Work())
    search = fit.tables["search"]
    assert (search.query("evaluation == 1")["loss"] < 1).all()
    assert set(fit.tables["pathways"]["search_loss"]) == set(search.groupby("study")["loss"].min())


def test_fits_that_are_not_finite_or_no_better_than_the_mean_are_named(cohort, monkeypatch):
    def spoilt_start(jobs, *rest):
        stack = start(jobs, *rest)
        spoilt = [any(f.tolist() == [0, 1, 2] for f in job.features) for job in jobs]
        stack.parameters[stack.layout.positions(np.array(spoilt))] = np.nan
        return stack

    monkeypatch.setattr(autoencoder_training, "start", spoilt_start)
    values = np.random.default_rng(0).normal(size=(len(cohort.samples), 5)) * [1, 1, 1, 0, 0]
    broken = with_extra_assay(cohort, values, lambda i: np.empty(0, int))
    bad = {"spoilt": {"extra": np.arange(3)}, "constant": {"extra": np.array([3, 4])}}

    fit = pathme.fit(replace(broken, pathways={**broken.pathways, **bad}), QUICK, Work())

    assert fit.model["pathways"] == list(cohort.pathways)
    assert "2 pathway(s) were left out" in str(fit.warnings[0])
    with pytest.raises(FitError, match="better than their mean"):
        pathme.fit(replace(broken, pathways=bad), QUICK, Work())
