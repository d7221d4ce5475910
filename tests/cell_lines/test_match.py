from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import raypipe
from benchmarks.maui_cohorts import cell_lines, studies
from raypipe.cell_lines import stage as match
from raypipe.data.cohort import Outcomes
from raypipe.data.transforms import Recipe
from raypipe.errors import InputError
from raypipe.execution.work import Work
from tests.support.planted import cohort_of, discover, settings_of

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


def matched(run, lines, settings=SETTINGS, **more):
    lines = cohort_of(expression=lines) if isinstance(lines, np.ndarray) else lines
    parts = match.run({**run, "lines": lines.to_parts(), **more}, settings, Work())
    return parts["tables/matches"], parts


@pytest.mark.parametrize(("genes", "refitted"), [(GENES, False), (250, True)])
def test_lines_on_another_platform_get_their_subtype_and_foreign_ones_none(
    run, panel, genes, refitted
):
    table, parts = matched(run, on_array(panel[:, :genes]))

    assert table["fit"].tolist() == [True] * 12 + [False] * 60
    assert table["cluster"][:12].tolist() == run["clustering"]["clusters"]["cluster"][:12].tolist()
    assert table["cluster"][12:].isna().all()
    assert table["score"][:12].min() > table["score"][12:].max()
    assert parts["summary"]["refitted"] == refitted


@pytest.mark.parametrize("genes", [GENES, 250])
def test_no_verdict_depends_on_the_other_lines(run, panel, genes):
    lines = on_array(panel[:, :genes])
    lines[np.random.default_rng(0).random(lines.shape) < 0.05] = np.nan
    together = matched(run, lines)[0].drop(columns="sample")

    for rows in ([4], [0, 3, 6], range(12, 72)):
        alone = matched(run, lines[rows])[0].drop(columns="sample")
        pd.testing.assert_frame_equal(alone, together.iloc[rows].reset_index(drop=True), atol=1e-5)


def test_cluster_numbers_that_skip_are_kept(run, panel):
    clusters = run["clustering"]["clusters"]
    skipping = {"clusters": clusters.assign(cluster=3 * clusters["cluster"]), "numbers": [3, 6, 9]}

    table, parts = matched(run | {"clustering": run["clustering"] | skipping}, panel[:12])

    assert table["cluster"].tolist() == (3 * clusters["cluster"][:12]).tolist()
    assert parts["summary"]["k"] == 3
    assert parts["summary"]["tumours_by_cluster"] == {"3": 30, "6": 30, "9": 30}


def test_shuffled_flat_and_empty_samples_get_no_match(run, panel):
    shuffled = np.random.default_rng(0).permuted(panel[:12], axis=1)
    lines = np.vstack([shuffled, np.ones(GENES), np.full(GENES, np.nan)])

    table, parts = matched(run, lines)

    assert not table["fit"].any()
    assert (table["score"] < 0.3).all()
    assert "No cell line" in parts["warnings"][0]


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

    table, parts = matched(
        run, on_array(panel), settings, line_outcomes=Outcomes(tissue).to_parts()
    )

    sweep = parts["tables/neighbour_sweep"].set_index("neighbours")
    assert roc_auc_score(tissue["tissue"] == "colon", table["score"]) > 0.9
    assert sweep["rejected"].is_monotonic_decreasing
    assert sweep["rejected"][5] == pytest.approx(1 - table["fit"].mean())
    assert len(parts["tables/contaminant_draws"]) == 100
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


def test_colon_lines_match_real_colon_tumours_whose_factors_predict_cms(real_data, tmp_path):
    study = studies(real_data)["crc"]
    result = raypipe.run(study, tmp_path, method="maui", engine="inline", quiet=True)

    found = cell_lines(real_data, tmp_path, "default")

    assert result.summary["labels"]["cms"]["auc"] >= 0.95
    assert found["AUC"] >= 0.9
    assert found["foreign rejected"] >= 0.95
    assert found["own kept"] >= 0.4
