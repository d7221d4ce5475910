"""The verdict, from a study's files on. `benchmarks/calibration.py` measures its rates."""

import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

from benchmarks.common import discover
from benchmarks.labelled import labelled
from raypipe.clustering import stage as cluster
from raypipe.config import Settings
from raypipe.embedding import stage as embed
from raypipe.embedding.interface import Embedded
from raypipe.execution.work import Work
from tests.support import simulations
from tests.support.public_studies import study


def of_latent(latent, n_pathways=20, **settings):
    frame = simulations.assay(np.random.default_rng(0), latent, n_pathways)
    return found_in(simulations.study({"expression": frame}), **settings)


def found_in(study, **settings):
    return discover(study, **{"protocol": "quick", **settings})[0]


def of_points(points, **settings):
    names = [f"f{j}" for j in range(points.shape[1])]
    parts = embed.parts_of(
        [f"s{i:04}" for i in range(len(points))], Embedded(names, points, points)
    )
    chosen = Settings(**{"method": "pca", "protocol": "quick", **settings})
    return cluster.run({"embedding": parts}, chosen, Work())


def agreement(found, truth):
    return adjusted_rand_score(truth, found["clusters"]["cluster"])


@pytest.mark.parametrize("case", simulations.NO_SUBTYPES)
def test_data_without_subtypes_get_an_exploratory_partition(case):
    found = of_latent(simulations.NO_SUBTYPES[case](np.random.default_rng(1), 100))

    gaussian = case in ("correlated Gaussian", "one shared factor", "heavy tails")
    assert found["summary"]["verdict"] == ("none" if gaussian else "continuum")
    assert found["summary"]["exploratory"]
    assert "exploratory" in found["summary"]["verdict_text"]
    assert found["clusters"]["cluster"].nunique() == found["summary"]["k"] >= 2
    assert not found["summary"]["baseline"]["networks_add"]


@pytest.mark.parametrize(
    "settings", [{"method": "pathme"}, {"protocol": "paper", "method": "maui"}]
)
def test_saturated_networks_make_no_gap_in_one_strong_factor(settings):
    latent = 10 * np.random.default_rng(0).normal(size=(100, 1))
    brief = {"maui.hidden": 40, "maui.factors": 8, "maui.max_epochs": 40, "runs": 20}

    assert of_latent(latent, n_pathways=40, **settings, **brief)["summary"]["verdict"] != "distinct"


def test_a_gap_that_only_the_embedding_has_does_not_count():
    latent = np.random.default_rng(0).uniform(-6, 6, (100, 1))
    frame = simulations.assay(np.random.default_rng(0), latent, 20)
    _, inputs = discover(simulations.study({"expression": frame}), protocol="quick")
    bent = np.tanh(20 * inputs["embedding"]["profiles"] / inputs["embedding"]["profiles"].std(0))
    inputs["embedding"]["profiles"] = bent

    assert of_points(bent)["summary"]["verdict"] == "distinct"
    assert cluster.run(inputs, Settings(protocol="quick"), Work())["summary"]["exploratory"]


@pytest.mark.parametrize("case", ["uniform square", "mixtures of three", "log-normal"])
def test_many_patients_do_not_make_a_slight_dip_distinct(case):
    rng = np.random.default_rng(0)
    latent = simulations.NO_SUBTYPES[case](rng, 3000)
    points = np.hstack([latent, 0.7 * rng.normal(size=(3000, 6))])

    assert of_points(points, k_max=6, permutations=0)["summary"]["verdict"] is None


@pytest.mark.parametrize("k", [2, 3, 5])
def test_planted_subtypes_are_distinct_whatever_the_seed(k):
    latent, truth = simulations.planted(np.random.default_rng(k), 120, [1] * k, 6)

    first, second = (of_latent(latent, seed=seed) for seed in (0, 1))

    summary = first["summary"]
    assert (summary["verdict"], summary["k"], summary["exploratory"]) == ("distinct", k, False)
    assert summary["runner_up"] != k
    assert agreement(first, truth) > 0.9
    assert agreement(first, second["clusters"]["cluster"]) > 0.9
    assert "add nothing" in summary["baseline"]["text"]


@pytest.mark.parametrize(
    "name", ["unequal sizes", "noise assay", "second assay only", "nuisance axis"]
)
def test_subtypes_are_found_among_distractions(name):
    study, truth = simulations.scenario(name, 3)

    assert agreement(found_in(study, k=4, permutations=0), truth) > 0.8


def test_neither_the_scale_of_an_assay_nor_copies_of_a_pathway_change_the_clusters():
    study, _ = simulations.scenario("second assay only", 4)
    before = found_in(study, k=4, permutations=0)
    study["assays"]["other"] = {"path": 1000 * study["assays"].pop("expression"), "scale": "none"}
    genes = study["gene_sets"]["SET00039"]
    study["gene_sets"] |= {f"COPY{i}": np.delete(genes, i).tolist() for i in range(15)}

    assert agreement(found_in(study, k=4, permutations=0), before["clusters"]["cluster"]) > 0.9


def test_nested_groups_show_both_levels():
    summary = found_in(simulations.scenario("nested groups", 3)[0])["summary"]

    assert summary["k"] == 4
    assert {2, 4} <= set(summary["supported_k"])


@pytest.mark.parametrize("shares", [[9, 1], [1, 1, 1]], ids=["one small", "three in a row"])
def test_subtypes_that_angles_would_miss_are_found_by_distance(shares):
    rng = np.random.default_rng(0)
    truth = simulations.planted(rng, 200, shares, 0)[1]
    points = rng.normal(size=(200, 10)) + 8 * truth[:, None] * np.eye(10)[0]

    found = of_points(points)

    assert (found["summary"]["verdict"], found["summary"]["k"]) == ("distinct", len(shares))
    assert agreement(found, truth) > 0.97


@pytest.mark.parametrize("count", [2, 7])
def test_outliers_and_tiny_groups_are_listed_apart_and_do_not_set_k(count):
    latent, _ = simulations.planted(np.random.default_rng(0), 120, [1, 1, 1], 7)
    latent = np.hstack([latent, 40.0 * (np.arange(120) < count)[:, None]])

    found = of_latent(latent)

    assert (found["summary"]["verdict"], found["summary"]["k"]) == ("distinct", 3)
    assert found["tables/set_apart"]["sample"].tolist() == [f"P{i:05}" for i in range(count)]
    assert found["clusters"]["confidence"][:count].eq(0).all()
    assert found["clusters"]["cluster"].between(1, 3).all()
    assert any("set_apart" in warning for warning in found["warnings"])


@pytest.mark.parametrize("clusterer", ["mixture", "kmeans", "snmf"])
def test_confidence_comes_from_resampling_patients_and_not_from_restarts(clusterer):
    rng = np.random.default_rng(0)
    cloud, (groups, _) = rng.normal(size=(90, 10)), simulations.planted(rng, 90, [1, 1, 1], 9)

    loose, firm = (
        of_points(points, k=3, clusterer=clusterer, permutations=0)
        for points in (cloud, np.hstack([groups, cloud[:, 3:]]))
    )

    assert (
        loose["summary"]["evidence"]["stability"] < 0.75 < firm["summary"]["evidence"]["stability"]
    )
    assert loose["clusters"]["confidence"].mean() < 0.9
    assert firm["clusters"]["confidence"].min() > 0.95


def test_reruns_agree_as_much_as_independent_runs_do():
    latent, _ = simulations.planted(np.random.default_rng(0), 80, [1, 1, 1], 2.5)
    frame = simulations.assay(np.random.default_rng(0), latent, 12)
    brief = {"protocol": "default", "k": 3, "pathme.evaluations": 0, "maui.evaluations": 0}
    brief |= {"pathme.max_epochs": 10, "permutations": 0}

    one, other = (
        found_in(simulations.study({"expression": frame}), seed=seed, **brief) for seed in (0, 1)
    )

    reported = one["summary"]["evidence"]["rerun_ari"]
    assert len(reported) == 2
    assert np.mean(reported) == pytest.approx(
        agreement(one, other["clusters"]["cluster"]), abs=0.15
    )


def test_the_leukaemias_are_distinct(real_data):
    found = found_in(labelled(real_data)["gsea"], method="maui")

    assert (found["summary"]["verdict"], found["summary"]["k"]) == ("distinct", 2)
    assert agreement(found, found["clusters"]["sample"].str[:3]) > 0.9


def test_no_seed_tips_the_view_or_k_of_a_cohort_near_the_thresholds(real_data):
    runs = [found_in(study(real_data, "lusc"), method="maui", seed=seed) for seed in range(3)]

    assert len({(run["summary"]["k"], run["summary"]["evidence"]["view"]) for run in runs}) == 1
    assert min(agreement(run, runs[0]["clusters"]["cluster"]) for run in runs) > 0.85
