"""The verdict, from a study's files on. `benchmarks/calibration.py` measures its rates."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from ray import cloudpickle
from sklearn.metrics import adjusted_rand_score

from raypipe.clustering import stage as cluster
from raypipe.execution.work import InlineEngine, Work
from tests.support import simulations
from tests.support.discovery import (
    agreement,
    answer,
    check_distraction,
    check_no_subtypes,
    check_planted,
    discover,
    discover_in,
    embedded,
    of_latent,
    planted,
)
from tests.support.public_studies import study


def in_noise(latent, width=10):
    noise = np.random.default_rng(1).normal(size=(len(latent), width - latent.shape[1]))
    return np.hstack([latent, noise])


@pytest.mark.parametrize("case", ["one shared factor", "gradient"])
def test_data_without_subtypes_get_an_exploratory_partition(case):
    check_no_subtypes(case)


@pytest.mark.parametrize(
    "settings", [{"method": "pathme"}, {"protocol": "paper", "method": "maui"}]
)
@pytest.mark.usefixtures("no_tree")
def test_saturated_networks_make_no_gap_in_one_strong_factor(settings):
    latent = 10 * np.random.default_rng(0).normal(size=(100, 1))
    brief = {"maui.hidden": 40, "maui.factors": 8, "maui.max_epochs": 40, "runs": 20, "k_max": 3}

    assert answer(of_latent(latent, n_pathways=40, **settings, **brief))[0] != "distinct"


@pytest.mark.parametrize("method", ["pathme", "maui"])
@pytest.mark.usefixtures("no_tree")
def test_a_gap_that_only_the_embedding_has_does_not_count(method):
    latent = np.random.default_rng(0).uniform(-6, 6, (100, 1))
    frame = simulations.assay(np.random.default_rng(0), latent, 20)
    inputs, settings = embedded(simulations.study({"expression": frame}), method=method, k_max=3)
    profiles = inputs.embedding.profiles
    bent = np.tanh(20 * profiles / profiles.std(axis=0)) * profiles.std(axis=0)
    inputs = inputs._replace(embedding=replace(inputs.embedding, profiles=bent))

    assert answer(discover_in(bent, k_max=3))[0] == "distinct"
    assert cluster.run(inputs, settings, Work()).findings.summary["exploratory"]


def test_a_large_cohort_is_placed_from_a_part_of_it_and_a_slight_dip_is_no_gap():
    latent, truth = planted(2, 12, n=2000)
    square = np.random.default_rng(0).uniform(-4, 4, (2000, 2))

    found = discover_in(in_noise(np.hstack([latent, square])), k_max=3, permutations=0)

    assert answer(found) == ("distinct", 2)
    assert agreement(found, truth) == 1
    assert found.findings.summary["evidence"]["n_clustered"] == 1500
    assert found.clusters["confidence"].min() > 0.9
    assert "distinct" not in set(found.findings.tables["subgroups"]["verdict"].dropna())


@pytest.mark.parametrize("k", [2])
def test_planted_subtypes_are_distinct_whatever_the_seed(k):
    check_planted(k)


def test_more_subtypes_than_the_usual_k_max_are_all_reported_unless_it_is_set():
    latent, truth = planted(11, 10, n=132)

    found, limited = discover_in(latent), discover_in(latent, k_max=4)

    assert answer(found) == ("distinct", 11)
    assert agreement(found, truth) == 1
    assert limited.ks == [2, 3, 4]
    assert adjusted_rand_score(limited.clusters["subgroup"], truth) > 0.9


@pytest.mark.parametrize(("n", "verdict"), [(300, "inconclusive"), (120, "distinct")])
@pytest.mark.usefixtures("no_tree")
def test_a_remote_minority_is_a_subtype_if_it_is_two_per_cent_of_the_cohort(n, verdict):
    frame, rare = simulations.remote_minority(np.random.default_rng(0), n, 5)

    found = discover(simulations.study({"expression": frame}), k_max=3)

    assert answer(found) == (verdict, 2)
    assert agreement(found, rare) == 1
    assert ("at least 6 patients" in found.findings.summary["verdict_text"]) == (n == 300)


@pytest.mark.parametrize("name", ["noise assay"])
def test_subtypes_are_found_among_distractions(name):
    check_distraction(name)


def test_neither_the_scale_of_an_assay_nor_copies_of_a_pathway_change_the_clusters():
    scenario, _ = simulations.scenario("second assay only", 4)
    before = cluster.run_flat(*embedded(scenario, k=4, k_max=5), Work())
    assays, genes = scenario["assays"], scenario["gene_sets"]["SET00039"]
    assays["other"] = {"path": 1000 * assays.pop("expression"), "scale": "none"}
    scenario["gene_sets"] |= {f"COPY{i}": np.delete(genes, i).tolist() for i in range(15)}

    assert (
        agreement(cluster.run_flat(*embedded(scenario, k=4, k_max=5), Work()), before.labels) > 0.9
    )


@pytest.mark.usefixtures("no_tree")
def test_nested_groups_show_both_levels():
    found = discover(simulations.scenario("nested groups", 3)[0], k_max=5)

    assert found.findings.summary["k"] == 4
    assert {2, 4} <= set(found.findings.summary["supported_k"])


def test_a_subgroup_is_found_on_features_that_vary_only_within_its_cluster():
    rng, truth = np.random.default_rng(0), np.repeat([0, 1, 2], [60, 30, 30])
    values = rng.normal(8, 1, (2400, 120))
    values[:2100] += np.outer(rng.choice([-2, 2], 2100), truth > 0)
    values[2100:] += np.outer(rng.choice([-1.2, 1.2], 300), truth == 2)

    found = discover({"assays": {"expression": simulations.table(values)}}, method="pca")

    tree = found.findings.tables["subgroups"].set_index("subgroup")
    assert answer(found) == ("distinct", 2)
    assert adjusted_rand_score(found.clusters["subgroup"], truth) == 1
    assert tree["n"].to_dict() == {"1": 60, "2": 60, "2.1": 30, "2.2": 30}
    assert (tree.loc["2", "verdict"], tree.loc["1", "verdict"]) == ("distinct", "none")
    assert "Cluster 2 divides into 2 distinct subgroups" in found.findings.summary["verdict_text"]


@pytest.mark.usefixtures("no_tree")
def test_a_given_k_is_that_level_and_changes_no_evidence():
    points = in_noise(planted(3, 8)[0])

    chosen, same, finer = (discover_in(points, k=k) for k in ("auto", 3, 5))

    levels, candidates = (chosen.findings.tables[name] for name in ("levels", "candidates"))
    assert finer.labels.tolist() == levels["k5"].tolist()
    pd.testing.assert_frame_equal(
        finer.findings.tables["candidates"].drop(columns="chosen"),
        candidates.drop(columns="chosen"),
    )
    assert same.findings.summary["verdict_text"] == chosen.findings.summary["verdict_text"]
    assert answer(finer) == ("continuum", 5)
    assert "There are gaps between the groups at k = " in finer.findings.summary["verdict_text"]


@pytest.mark.parametrize("shares", [[9, 1], [1, 1, 1]], ids=["one small", "three in a row"])
@pytest.mark.usefixtures("no_tree")
def test_subtypes_that_angles_would_miss_are_found_by_distance(shares):
    rng = np.random.default_rng(0)
    truth = simulations.planted(rng, 200, shares, 0)[1]
    points = rng.normal(size=(200, 10)) + 8 * truth[:, None] * np.eye(10)[0]

    found = discover_in(points, k_max=5)

    assert answer(found) == ("distinct", len(shares))
    assert agreement(found, truth) > 0.97
    closest = found.assigner.numbers[found.assigner.similarities(points).argmax(axis=1)]
    assert (closest == found.labels).mean() > 0.98


@pytest.mark.parametrize(("n", "count"), [(120, 2), (300, 5)])
@pytest.mark.usefixtures("no_tree")
def test_outliers_and_tiny_groups_are_listed_apart_and_do_not_set_k(n, count):
    latent = np.hstack([planted(3, 7, n=n)[0], 40.0 * (np.arange(n) < count)[:, None]])

    found = discover_in(in_noise(latent), k_max=4)

    assert answer(found) == ("distinct", 3)
    assert list(found.findings.tables["set_apart"]["sample"]) == [f"s{i:05}" for i in range(count)]
    assert found.clusters["confidence"][:count].eq(0).all()
    assert found.clusters["reason"].notna().sum() == count
    assert "samples_set_apart" in {warning.code for warning in found.findings.warnings}


@pytest.mark.parametrize("clusterer", ["mixture", "kmeans", "snmf"])
@pytest.mark.usefixtures("no_tree")
def test_confidence_comes_from_resampling_patients_and_not_from_restarts(clusterer):
    cloud, groups = np.random.default_rng(0).normal(size=(90, 10)), planted(3, 9)[0]

    loose, firm = (
        discover_in(points, k=3, k_max=3, clusterer=clusterer, permutations=0)
        for points in (cloud, np.hstack([groups, cloud[:, 3:]]))
    )

    stability = [found.findings.summary["evidence"]["stability"] for found in (loose, firm)]
    assert stability[0] < 0.75 < stability[1]
    assert loose.clusters["confidence"].mean() < 0.85
    assert firm.clusters["confidence"].min() > 0.95


@pytest.mark.usefixtures("no_tree")
def test_confidence_counts_what_a_missing_assay_could_have_shown():
    rng, (latent, truth) = np.random.default_rng(0), planted(3, 9, n=120)
    lacking = rng.random(120) < 0.3
    assays = {
        "expression": simulations.assay(rng, rng.normal(size=(120, 2)), 10),
        "protein": simulations.assay(rng, latent, 10).loc[:, ~lacking],
    }

    found = discover(simulations.study(assays), k_max=5)

    assert answer(found) == ("distinct", 3)
    assert adjusted_rand_score(found.labels[~lacking], truth[~lacking]) == 1
    assert found.clusters["confidence"][lacking].mean() < 0.55
    assert found.clusters["confidence"][~lacking].min() > 0.9
    assert found.clusters["reason"].eq("cannot be placed without protein").sum() == lacking.sum()


@pytest.mark.parametrize("modules", [False, True])
@pytest.mark.usefixtures("no_tree")
def test_mutations_make_subtypes_only_beyond_their_margins(modules):
    rng, truth = np.random.default_rng(0), np.arange(120) % 2
    hits = simulations.mutations(rng, 120, burden=1)
    if modules:
        hits.iloc[-60:] = (
            rng.random((60, 120)) < np.where(np.arange(60)[:, None] % 2 == truth, 0.6, 0.02)
        ) * 1

    found = discover({"assays": {"mutations": hits}}, method="maui", k_max=4)

    assert (answer(found)[0] == "distinct") == modules
    assert not modules or agreement(found, truth) > 0.9


@pytest.mark.usefixtures("no_tree")
def test_the_gain_of_one_arm_makes_no_subtypes():
    rng, gained = np.random.default_rng(0), np.arange(100) % 5 < 2
    calls = (rng.random((300, 100)) < 0.05) * rng.choice([-1, 1], (300, 100))
    calls[:120] = gained | (rng.random((120, 100)) < 0.02)
    expression = simulations.assay(rng, 3 * rng.normal(size=(100, 2)), 20)
    assays = {"expression": expression, "copy_number": simulations.table(calls)}

    assert discover(simulations.study(assays), k_max=3).findings.summary["p_value"] > 0.05


def with_column(name, values, latent):
    frame = simulations.assay(np.random.default_rng(0), latent, 20)
    clinical = pd.DataFrame({"sample": frame.columns, name: values})
    return discover(
        simulations.study({"expression": frame}) | {"clinical": clinical}, method="pca", k_max=4
    )


def test_groups_that_follow_a_kit_are_confounded_and_those_without_it_are_offered():
    (latent, truth), kit = planted(2, 7, n=100), np.arange(100) % 2

    found = with_column("Extraction kit", np.take(["A", "B"], kit), np.c_[latent, 15 * kit])

    summary, tables = found.findings.summary, found.findings.tables
    assert (summary["verdict"], summary["confounded_by"]) == ("confounded", ["Extraction kit"])
    assert summary["exploratory"]
    assert adjusted_rand_score(tables["adjusted_clusters"]["cluster"], truth) > 0.9


@pytest.mark.usefixtures("no_tree")
def test_a_slight_but_sharp_gap_is_reported_unless_a_kit_explains_it():
    rng, kit = np.random.default_rng(0), np.arange(160) % 2
    latent = np.c_[rng.normal(0, 12, (160, 3)), 6 * kit]

    unrecorded, recorded = (
        with_column(name, np.take(["A", "B"], kit), latent) for name in ("Ward", "Extraction kit")
    )

    assert agreement(unrecorded, kit) > 0.9
    assert agreement(recorded, kit) < 0.1
    assert recorded.findings.summary["verdict"] == "continuum"


@pytest.mark.parametrize(
    ("name", "n_values", "mixed", "verdict"),
    [
        ("centre", 2, 0.3, "distinct"),
        ("centre", 2, 0, "confounded"),
        ("centre", 12, 0, "distinct"),
        ("plate", 12, 0, "confounded"),
    ],
)
@pytest.mark.usefixtures("no_tree")
def test_groups_stand_if_they_recur_within_sites_or_at_many(name, n_values, mixed, verdict):
    latent, truth = planted(2, 8, n=100)
    side = truth ^ (np.arange(100) < 100 * mixed)
    values = [f"S{number}" for number in side + 2 * (np.arange(100) % (n_values // 2))]

    assert answer(with_column(name, values, latent)) == (verdict, 2)


@pytest.mark.parametrize("random_sets", [False, True])
@pytest.mark.usefixtures("no_tree")
def test_pathme_finds_subtypes_in_a_few_quiet_pathways_and_needs_their_gene_sets(random_sets):
    rng, truth = np.random.default_rng(0), np.arange(120) % 2
    values = rng.normal(8, 1, (2400, 120))
    values[:45] = rng.normal(8, 0.3, (45, 120)) + np.outer(rng.choice([-0.3, 0.3], 45), truth)
    quiet = simulations.study({"expression": simulations.table(values)})
    if random_sets:
        genes = rng.permutation(quiet["assays"]["expression"].index).reshape(-1, 15).tolist()
        quiet["gene_sets"] = dict(zip(quiet["gene_sets"], genes, strict=True))

    alone = discover(quiet, method="pathme", k=2, k_max=3)

    assert alone.findings.summary["members"]["pathme"]["clusterer"] == "snmf"
    if random_sets:
        assert agreement(alone, truth) < 0.1
    else:
        assert agreement(alone, truth) > 0.9
        # The other members see only noise, and do no harm.
        together = discover(quiet, k_max=3)
        assert agreement(together, truth) > 0.9
        assert together.findings.summary["members"]["pathme"]["weight"] > 0.5


@pytest.mark.usefixtures("no_tree")
def test_reruns_agree_as_much_as_independent_runs_do():
    latent, _ = planted(3, 2.5, n=80)
    brief = {"protocol": "default", "k": 3, "pathme.evaluations": 0, "maui.evaluations": 0}
    brief |= {"pathme.max_epochs": 10, "permutations": 0, "k_max": 3, "runs": 50}

    one, other = (of_latent(latent, 12, seed=seed, **brief) for seed in (0, 1))

    reported = one.findings.summary["evidence"]["rerun_ari"]
    assert len(reported) == 2
    assert np.mean(reported) == pytest.approx(agreement(one, other.labels), abs=0.15)


@pytest.mark.usefixtures("no_tree")
def test_the_reruns_of_a_large_cohort_learn_from_the_clustered_patients(monkeypatch):
    for module in ("space", "members", "stage"):
        monkeypatch.setattr(f"raypipe.clustering.{module}.MOST_CLUSTERED", 50)
    brief = {"protocol": "default", "pathme.evaluations": 0, "maui.evaluations": 0, "k_max": 2}
    latent, truth = planted(2, 12, n=70)

    found = of_latent(latent, 6, runs=20, **brief, **{"pathme.max_epochs": 5})

    evidence = found.findings.summary["evidence"]
    assert (evidence["n_clustered"], evidence["rerun_ari"]) == (50, [1, 1])
    assert agreement(found, truth) == 1


@pytest.mark.usefixtures("no_tree")
def test_the_lung_tumours_groups_follow_their_site_whatever_the_seed(real_data):
    inputs, settings = embedded(study(real_data, "lusc"), method="pca", k_max=4)

    found = cluster.run(inputs, settings, Work())
    again = cluster.run_flat(inputs, settings.model_copy(update={"seed": 1}), Work())

    assert found.findings.summary["confounded_by"] == ["site"]
    assert agreement(found, again.labels) > 0.85


class Remote(InlineEngine):
    """Like a cluster, it copies values as read-only arrays, and keeps no order."""

    def map(self, task, shared, items, receive, *, stacked):
        task, shared = sent((task, shared))
        for position, item in reversed(items.items()):
            receive(position, sent(task(shared, sent(item), "cpu")))

    def together(self, functions):
        return [function() for function in functions[::-1]][::-1]


def sent(value):
    buffers = []
    packed = cloudpickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    return cloudpickle.loads(packed, buffers=[bytes(buffer.raw()) for buffer in buffers])


def test_subgroups_that_spread_their_work_are_those_of_one_task_each(monkeypatch):
    rng, (latent, _) = np.random.default_rng(0), planted(3, 8, n=60)
    assays = {
        "expression": simulations.assay(rng, latent, 8),
        "mutations": simulations.mutations(rng, 60),
    }
    inputs, settings = embedded(simulations.study(assays), k_max=2, permutations=0)
    plain, names = cluster.run(inputs, settings, Work()), []

    monkeypatch.setattr("raypipe.clustering.subgroups._MOST_IN_ONE_TASK", 0)
    work = Work(Remote(), progress=lambda name, done, total: done or names.append(name))
    spread = cluster.run(inputs, settings, work)

    pd.testing.assert_frame_equal(spread.clusters, plain.clusters)
    for name, table in plain.findings.tables.items():
        pd.testing.assert_frame_equal(spread.findings.tables[name], table)
    assert len(plain.findings.tables["subgroups"]) > 2
    assert len(names) == len(set(names))
