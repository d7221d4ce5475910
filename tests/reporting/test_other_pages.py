"""The pages of `match` and `predict`, and `compare`."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import adjusted_rand_score

import raypipe
from raypipe.cell_lines.stage import neighbour_rule
from raypipe.reporting.page import draw
from raypipe.reporting.source import Source

QUICK = {"quiet": True, "engine": "inline", "protocol": "quick"}


def page_of(result):
    page = result.version.read("report.html").decode()
    assert "could not be drawn" not in page
    return page


def test_a_match_has_a_page_with_the_cell_line_figures(out, study, tmp_path):
    found = raypipe.match(out, study, tmp_path, **QUICK, match={"origin": {"sex": "female"}})
    page = page_of(found)
    assert f"<h1>{found.matches['fit'].sum()} of 66 samples fit the tumours" in page
    assert all(f"figure-match_{name}" in page for name in ("scores", "origin", "ranking", "map"))
    raypipe.report(tmp_path, out=tmp_path / "anonymous.html", anonymous=True)
    assert "case-" in page and "case-" not in (tmp_path / "anonymous.html").read_text()

    points, source = np.random.default_rng(0).normal(size=(100, 3)), Source.of(found.version)
    verdicts, swept = neighbour_rule(points[:66], points[66:], np.arange(66) > 20, seed=0)
    matches = found.matches[["sample", "cluster"]].join(verdicts)
    papers = draw(replace(source, tables={"matches": matches, **swept.tables}))
    assert "match_neighbours" in papers.svgs and not papers.warnings


def test_a_prediction_has_a_page_with_its_validation(out, study, tmp_path):
    found = raypipe.predict(out, study, tmp_path, quiet=True)
    page = page_of(found)
    assert f"<h1>{found.clusters['cluster'].count()} of 66 samples were given a subtype" in page
    assert "In-group proportion" in page and "figure-survival_OS" in page


def test_compared_runs_get_the_numbers_of_the_first(result, matrices, tmp_path):
    found = raypipe.compare(result, *matrices, out=tmp_path)

    first, second, third = found.runs["run"]
    own = raypipe.load(matrices[1]).clusters.merge(result.clusters, on="sample")
    pair = found.agreement.set_index(["run", "other"]).loc[first, third]
    assert pair["shared"] == 55
    assert pair["ari"] == pytest.approx(adjusted_rand_score(own["cluster_x"], own["cluster_y"]))
    assert (found.clusters[first] == found.clusters[second]).mean() > 0.9
    assert found.clusters[third].isna().sum() == 10
    assert "Agreement" in str(found) and "OS p_value" in str(found)
    page = (tmp_path / "report.html").read_text()
    assert page.count("<figure") == 2 and "could not be drawn" not in page
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "clusters.parquet"), found.clusters)


def test_a_comparison_undoes_a_renumbering(result):
    renumbered = raypipe.Result(result.version)
    table = result.clusters.assign(cluster=np.array([0, 3, 1, 2])[result.clusters["cluster"]])
    object.__setattr__(renumbered, "table", lambda name: table)
    found = raypipe.compare(result, renumbered)
    assert found.clusters.iloc[:, 1].equals(found.clusters.iloc[:, 2])
    assert found.matching[["cluster", "matched"]].tail(3).values.tolist() == [
        [1, 2],
        [2, 3],
        [3, 1],
    ]


def test_a_comparison_refuses_one_run_and_a_folder_of_results(out, matrices):
    with pytest.raises(raypipe.InputError, match="two or more"):
        raypipe.compare(out)
    with pytest.raises(raypipe.InputError, match="will not be overwritten"):
        raypipe.compare(*matrices, out=out / "results")
