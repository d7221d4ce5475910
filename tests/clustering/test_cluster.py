import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

from raypipe.clustering import stage as cluster
from raypipe.clustering.clusterers import snmf_partition
from raypipe.config import ClusterSettings, Settings
from raypipe.errors import FitError, InputError
from raypipe.execution.work import Work
from tests.support.discovery import as_inputs

pytestmark = pytest.mark.usefixtures("no_tree")

BRIEF = {"runs": 20, "protocol": "quick", "k_max": 3}
TRUTH = np.repeat([0, 1, 2], [25, 20, 15])


def planted(seed=0, shift=2.0):
    """Group g is high in features 5g to 5g + 4. The last five features are noise."""
    noise = np.random.default_rng(seed).normal(size=(len(TRUTH), 20))
    return noise + shift * (np.arange(20) // 5 == TRUTH[:, None])


def clustered(values, **settings):
    return cluster.run_on_table(
        as_inputs(values),
        Settings(**BRIEF | settings),
        Work(),
    )


def labels(values, **settings):
    chosen = Settings(**{**BRIEF, "clusterer": "snmf", "method": "pca", **settings})
    return cluster.run_flat(as_inputs(values), chosen, Work(), table=True).labels.tolist()


def test_planted_groups_are_found_numbered_by_size_and_described():
    found = clustered(planted(shift=3), k_max=5)

    assert found.labels.tolist() == (TRUTH + 1).tolist()
    assert found.findings.tables["candidates"]["k"].tolist() == [2, 3, 4, 5]
    high = found.findings.tables["top_features"].query("side == 'high' and rank <= 5")
    assert set(high["cluster"]) == {1, 2, 3}
    assert (high["feature"].str[1:].astype(int) // 5 + 1 == high["cluster"]).all()


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x * np.resize([1, -1], 20),
        lambda x: x + 100 * (np.arange(20) == 3),
        lambda x: x * 1e6,
        lambda x: np.hstack([x, np.tile(x[:, -1:], 20)]),
        lambda x: np.hstack([x, np.zeros((60, 2))]),
    ],
    ids=["half flipped", "one offset", "rescaled", "one copied 20 times", "constant columns"],
)
def test_labels_ignore_what_carries_no_information(change):
    assert labels(change(planted()), k=3) == labels(planted(), k=3)


def test_the_two_ends_of_a_tanh_are_not_subtypes():
    rng = np.random.default_rng(0)
    squashed = np.tanh(3 * rng.normal(size=(150, 1)) + 0.3 * rng.normal(size=(150, 12)))

    assert clustered(squashed).findings.summary["verdict"] == "none"
    assert clustered(np.tanh(planted(shift=4) / 3)).findings.summary["verdict"] == "distinct"


def test_the_papers_rule_takes_the_smallest_k_above_the_permutation_bound():
    values = planted(shift=3) - planted(shift=3).min()
    found = clustered(values, protocol="paper", k_max=4, permutations=6, beta=0.1)

    table = found.findings.tables["candidates"]
    assert found.findings.summary["k"] == table.query("cophenetic > null_bound")["k"].min()
    assert found.findings.summary["k_rule"] == "smallest k above the permutation bound"
    assert found.findings.summary["recommended_k"] == 3
    assert "The paper's rule chooses" in found.findings.summary["verdict_text"]
    assert (table["null_bound"] >= table["null_mean"]).all()
    assert table.set_index("k").eval("null_mean < cophenetic")[3]


def test_beta_is_the_one_of_highest_cophenetic_correlation():
    def statistics(beta):
        settings = ClusterSettings(runs=20, beta=beta)
        return snmf_partition(planted(shift=1), [6], settings, Work())[6].statistics

    best = max(map(statistics, (0.001, 0.03, 0.3)), key=lambda row: row["cophenetic"])
    assert statistics([0.001, 0.03, 0.3]) == best


def test_the_data_are_permuted_only_at_the_chosen_beta():
    settings, totals = ClusterSettings(protocol="paper", runs=5, permutations=3), {}
    work = Work(progress=lambda name, done, total: totals.update({name: total}))

    found = snmf_partition(planted(shift=3), [3], settings, work)

    assert (totals["sparse NMF"], totals["permutations"]) == (4, 3)
    assert 0 < found[3].statistics["null_mean"] <= found[3].statistics["null_bound"]


def test_stacks_cut_by_a_small_memory_setting_give_the_same_labels():
    settings = {"k": 3, "runs": 130}
    assert labels(planted(), stack_memory_mb=1, **settings) == labels(planted(), **settings)


def test_eight_samples_are_clustered_with_k_up_to_12_but_not_into_12():
    values = planted(shift=5)[21:29]
    found = clustered(values, k_max=12)

    assert max(found.ks) <= 4
    assert adjusted_rand_score(found.labels, TRUTH[21:29]) == 1
    with pytest.raises(InputError, match="k = 12 is too large for the 8 samples"):
        clustered(values, k=12)


def test_a_rank_at_which_components_keep_dying_is_left_out_or_explained():
    values = np.repeat(np.eye(3), 10, axis=0)
    dying = {"protocol": "paper", "permutations": 0, "beta": 1.0}

    assert clustered(values, k_max=6, **dying).ks == [2, 3]
    with pytest.raises(FitError, match="do not hold 5 clusters"):
        clustered(values, k=5, **dying)


def test_copies_of_a_few_samples_are_clustered():
    two = planted(shift=5)[[0, 59]]

    assert labels(np.repeat(two, [25, 15], axis=0)) == [1] * 25 + [2] * 15
    with pytest.raises(FitError, match="do not hold 2 clusters"):
        labels(np.repeat(two, [39, 1], axis=0))
