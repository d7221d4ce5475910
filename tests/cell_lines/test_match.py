from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from raypipe.cell_lines import stage as match
from raypipe.cell_lines.ratings import centred_ranks, rate, spearman
from raypipe.data.cohort import Outcomes
from raypipe.data.transforms import Recipe
from raypipe.errors import InputError
from raypipe.execution.work import Work
from tests.support.planted import cohort_of, discover, settings_of
from tests.support.transfer import rated_lines

GENES = 600
SETTINGS = settings_of(k=3)


class Tissue:
    """Levels common to all cells, with a fifth of the genes marking the tissue and its subtypes."""

    def __init__(self, seed):
        self.rng, marks = np.random.default_rng(seed), np.arange(GENES) % 5 == 0
        common = np.random.default_rng(99).normal(7, 2, GENES)
        self.centres = common + marks * (
            self.rng.normal(0, 3.5, GENES) + self.rng.normal(size=(3, GENES))
        )

    def draw(self, n):
        return self.centres[np.arange(n) % 3] + self.rng.normal(0, 0.4, (n, GENES))


def on_array(values):
    """Another platform: its own bias for each gene, and a compressed range."""
    return np.sqrt(10 + values + np.random.default_rng(5).normal(0, 0.9, GENES)[: values.shape[1]])


@pytest.fixture(scope="module")
def run():
    tumours = Tissue(0).draw(90)
    return discover(cohort_of(expression=tumours, mutations=tumours[:, :40] > 8), SETTINGS)


@pytest.fixture(scope="module")
def panel():
    """Twelve lines of the tumours' tissue, then sixty of others."""
    return np.vstack([Tissue(0).draw(102)[90:], *(Tissue(seed).draw(6) for seed in range(1, 11))])


def matched(run, lines, settings=SETTINGS, outcomes=None):
    lines = cohort_of(expression=lines) if isinstance(lines, np.ndarray) else lines
    inputs = match.Inputs(run.cohort, run.clustering, lines, outcomes)
    found = match.run(inputs, settings, Work()).findings
    return found.tables["matches"], found


@pytest.mark.parametrize("genes", [GENES, 250])
def test_lines_on_another_platform_get_their_subtype_and_foreign_ones_none(run, panel, genes):
    table, _ = matched(run, on_array(panel[:, :genes]))

    assert table["fit"].tolist() == [True] * 12 + [False] * 60
    assert table["cluster"][:12].tolist() == run.clustering.labels[:12].tolist()
    assert table["cluster"][12:].isna().all()
    assert table["score"][:12].min() > table["score"][12:].max()


@pytest.mark.parametrize("genes", [GENES, 250])
def test_no_verdict_depends_on_the_other_lines(run, panel, genes):
    lines = on_array(panel[:, :genes])
    lines[np.random.default_rng(0).random(lines.shape) < 0.05] = np.nan
    together = matched(run, lines)[0].drop(columns="sample")

    for rows in ([4], [0, 3, 6], range(12, 72)):
        alone = matched(run, lines[rows])[0].drop(columns="sample")
        pd.testing.assert_frame_equal(alone, together.iloc[rows].reset_index(drop=True), atol=1e-5)


def test_cluster_numbers_that_skip_are_kept(run, panel):
    clusters = run.clustering.clusters
    skipping = replace(run.clustering, clusters=clusters.assign(cluster=3 * clusters["cluster"]))

    table, parts = matched(run._replace(clustering=skipping), panel[:12])

    assert table["cluster"].tolist() == (3 * clusters["cluster"][:12]).tolist()
    assert parts.summary["k"] == 3
    assert parts.summary["tumours_by_cluster"] == {"3": 30, "6": 30, "9": 30}


def test_shuffled_flat_and_empty_samples_get_no_match(run, panel):
    shuffled = np.random.default_rng(0).permuted(panel[:12], axis=1)
    lines = np.vstack([shuffled, np.ones(GENES), np.full(GENES, np.nan)])

    table, _ = matched(run, lines)

    assert not table["fit"].any()
    assert (table["score"] < 0.3).all()
    assert table["fit"].isna().tolist() == [False] * 13 + [True]


def test_a_gene_that_no_line_has_mutated_counts_as_wild_type(run, panel):
    mutations = (panel[:12, :40] > 8) * (np.arange(40) < 30)

    listed, full = (
        matched(run, cohort_of(expression=panel[:12], mutations=mutations[:, :genes]))[0]
        for genes in (30, 40)
    )

    pd.testing.assert_frame_equal(listed, full)


def test_the_papers_protocol_sweeps_neighbours_and_draws_contaminants(run, panel):
    tissue = pd.DataFrame({"tissue": ["colon"] * 12 + ["other"] * 60})
    options = {"maui": {"hidden": 64, "factors": 16, "max_epochs": 60}}
    settings = settings_of(protocol="paper", match={"origin": {"tissue": "colon"}}, **options)

    table, parts = matched(run, on_array(panel), settings, Outcomes(tissue))

    sweep = parts.tables["neighbour_sweep"].set_index("neighbours")
    assert roc_auc_score(tissue["tissue"] == "colon", table["score"]) > 0.9
    assert sweep["rejected"].is_monotonic_decreasing
    assert sweep["rejected"][5] == pytest.approx(1 - table["fit"].mean())
    assert len(parts.tables["contaminant_draws"]) == 100
    assert table["fit_alone"].sum() == 12


def test_lines_that_cannot_be_matched_are_refused_with_a_remedy(panel):
    tumours, paper = cohort_of(expression=Tissue(0).draw(30)), settings_of(protocol="paper")
    centred = cohort_of(expression=panel - panel.mean(axis=0))
    centred.assays["expression"] = replace(centred.assays["expression"], recipe=Recipe("zscore"))
    unknown = settings_of(protocol="paper", match={"origin": {"site": "colon"}})

    for arguments, message in [
        ([cohort_of(copy_number=panel)], "same kind"),
        ([cohort_of(expression=panel[:, :10])], "annotation.genes"),
        ([centred], "centred gene by gene for the cell lines"),
        ([cohort_of(expression=panel[:3]), paper], "at least 6"),
        ([centred, unknown], "match.origin names site"),
    ]:
        with pytest.raises(InputError, match=message):
            match.check(tumours, *arguments)


def test_correlations_are_spearmans_and_close_to_it_with_gaps():
    rng = np.random.default_rng(0)
    tumours, samples = rng.normal(size=(12, 200)).round(1), rng.normal(size=(20, 200))
    samples[10:][rng.random((10, 200)) < 0.3] = np.nan
    expected = pd.DataFrame(np.vstack([samples, tumours]).T).corr("spearman").to_numpy()[:20, 20:]

    (correlations,) = spearman(samples, centred_ranks(tumours))

    np.testing.assert_allclose(correlations[:10], expected[:10], atol=1e-6)
    np.testing.assert_allclose(correlations, expected, atol=0.02)
    found = rate(samples[:10], tumours)
    np.testing.assert_allclose(found.correlation, np.sort(expected[:10])[:, -5:].mean(1), atol=1e-6)
    np.testing.assert_array_equal(found.nearest, expected[:10].argmax(axis=1))


def test_a_related_tissue_on_the_tumours_own_platform_does_not_fit(run):
    own, other = Tissue(0).draw(130)[90:], Tissue(1).draw(40)

    table, _ = matched(run, np.vstack([own, 0.6 * own + 0.4 * other]))

    assert table["fit"][:40].mean() > 0.8
    assert not table["fit"][40:].any() and table["score"].min() > 0.8


def test_fit_is_null_where_the_platform_hides_the_tissue_until_controls_are_named(run, panel):
    lines = panel + np.random.default_rng(5).normal(0, 3.5, GENES)
    tissue = Outcomes(pd.DataFrame({"tissue": ["colon"] * 12 + ["other"] * 60}))

    unaided, found = matched(run, lines)
    aided, _ = matched(run, lines, settings_of(match={"origin": {"tissue": "colon"}}), tissue)

    assert unaided["fit"].isna().all() and unaided["cluster"].isna().all()
    assert "match.origin" in str(found.warnings[0])
    assert aided["fit"][:12].all() and aided["fit"][12:].mean() <= 0.05


def test_a_score_that_platform_or_tissue_could_explain_is_not_a_rejection():
    tumours, rng = Tissue(0).draw(90), np.random.default_rng(1)
    noise = np.linspace(1.5, 3.5, 40)[:, None] * rng.normal(size=(40, GENES))

    found = rate(Tissue(0).draw(130)[90:] + noise, tumours)

    between = (found.score > 0.68) & (found.score < found.threshold)
    assert between.sum() >= 5 and found.fit[between].isna().all()
    assert found.fit[found.score >= found.threshold].all()


def test_more_lines_than_one_block_get_the_same_results(run, panel):
    once, often = (matched(run, np.tile(on_array(panel), (n, 1)))[0] for n in (1, 5))

    last = often[-len(once) :].reset_index(drop=True).assign(sample=once["sample"])
    pd.testing.assert_frame_equal(last, once, atol=1e-5)


def test_centred_values_give_no_verdict(panel):
    tumours = Tissue(0).draw(90)

    found = rate(panel - panel.mean(axis=0), tumours - tumours.mean(axis=0))

    assert found.fit.isna().all()


@pytest.mark.parametrize(
    ("cohort", "least_auc", "least_kept"), [("cptac_coad", 0.9, 0.5), ("bladder_stransky", 0.75, 0)]
)
def test_real_lines_of_remote_tissues_do_not_fit(real_data, cohort, least_auc, least_kept):
    found = rated_lines(real_data, cohort)

    assert found["AUC"] >= max(least_auc, found["baseline AUC"])
    assert found["remote fit"] <= 0.05
    assert found["own kept"] >= least_kept
