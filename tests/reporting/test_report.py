import ast
import importlib
import pkgutil
import re
import shutil
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import matplotlib as mpl
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lifelines import KaplanMeierFitter
from matplotlib.colors import to_hex

import raypipe
from raypipe.execution.steps import Stage
from raypipe.io.audit import Audit
from raypipe.pipeline.result import describe_result
from raypipe.reporting import answer, audit, landscape, page, survival
from raypipe.reporting import source as sources
from raypipe.reporting.blocks import p_value
from raypipe.reporting.source import colour, spread
from raypipe.storage.records import Findings

QUICK = {"quiet": True, "engine": "inline", "protocol": "quick", "permutations": 0}


def test_a_run_draws_every_figure_as_a_file_of_its_own(out, result):
    assert not [
        warning for warning in result.summary["warnings"] if "could not be drawn" in warning
    ]
    files = {file.stem: file for file in (out / "results" / "figures").iterdir()}
    expected = (
        "choice_of_k consensus heatmap map activity signatures markers shap_scores shap_features "
        "shap_assays shap_within_scores survival_OS forest_OS treatment_OS oncoprint_mutations "
        "labels_subtype training baseline variance levels members"
    )
    assert set(expected.split()) <= set(files)
    for file in files.values():
        assert not list(ElementTree.parse(file).iterfind(".//{*}script"))


def test_tables_carry_the_names_and_keep_formulas_as_text(out, result):
    assert "\n'=1+1\t" in (out / "results" / "clusters.tsv").read_text()
    clusters = pd.read_parquet(out / "results" / "clusters.parquet")
    assert "=1+1" in set(clusters["sample"])
    named = clusters.groupby("cluster")["name"].first()
    assert named[2].startswith("Immune") and pd.isna(named[3])
    assert "(Immune, " in describe_result(result)
    assert result.scores.columns[1:].str.contains("PATHWAY").all()
    assert result.table("scores_maui").columns[1:].str.startswith("LF").all()


def test_redrawing_restores_the_same_bytes_whatever_the_users_style(out, tmp_path):
    page = shutil.copytree(out, tmp_path / "moved") / "results" / "report.html"
    written = page.read_bytes()
    page.unlink()
    with mpl.rc_context({"font.size": 30, "text.usetex": True, "savefig.bbox": "tight"}):
        assert raypipe.report(tmp_path / "moved") == str(page)
        assert mpl.rcParams["font.size"] == 30
    assert page.read_bytes() == written


def test_redrawing_replaces_no_file(matrices, tmp_path):
    run = shutil.copytree(matrices[0], tmp_path / "run")
    edited = run / "results" / "report.html"
    edited.write_text("my notes")
    assert "/reports/" in raypipe.report(run)
    with pytest.raises(raypipe.InputError, match="will not be overwritten"):
        raypipe.report(run, out=edited)
    assert edited.read_text() == "my notes"


def test_a_part_that_fails_leaves_a_note_and_a_warning(result, tmp_path, monkeypatch):
    def broken(source):
        raise ValueError("no <room>")

    monkeypatch.delenv("RAYPIPE_TRACEBACK", raising=False)
    monkeypatch.setattr(landscape, "maps", broken)
    found = raypipe.cluster(result.scores.set_index("sample"), tmp_path, k=3, **QUICK)
    page = (tmp_path / "results" / "report.html").read_text()
    assert "“Landscape” could not be drawn (ValueError: no <room>)" in found.summary["warnings"][-1]
    assert re.search(r'class="failure"><li>[^<]*no &lt;room&gt;', page)
    assert "figure-heatmap" in page and 'id="survival"' not in page


@pytest.mark.parametrize("stored", [True, False], ids=["stored", "format 1"])
def test_the_drawn_curves_are_those_of_lifelines(source, stored):
    if not stored:
        source = replace(source, tables={**source.tables, "survival_curves": pd.DataFrame()})
    (plot,) = survival.curves(source, "OS")
    lines = [line for line in plot.sheet.axes[0].lines if line.get_drawstyle() == "steps-post"]
    known = source.outcomes.endpoints["OS"].assign(cluster=source.clusters).dropna()
    for line, (cluster, rows) in zip(lines, known.groupby("cluster"), strict=True):
        expected = KaplanMeierFitter().fit(rows["time"], rows["event"]).predict(line.get_xdata())
        np.testing.assert_allclose(line.get_ydata(), expected, atol=1e-9)
        assert to_hex(line.get_color()) == colour(cluster)


def test_a_subtype_keeps_its_colour_when_numbers_skip(source):
    skipping = source.samples.assign(cluster=source.samples["cluster"].replace({1: 7}))
    (plot,) = landscape.maps(replace(source, tables={**source.tables, "clusters": skipping}))
    dots = pd.Series(map(to_hex, plot.sheet.axes[0].collections[0].get_facecolors()))
    sizes = skipping["cluster"].value_counts()
    assert dots.value_counts().to_dict() == {colour(c): n for c, n in sizes.items()}


def test_a_secondary_endpoint_is_judged_by_its_adjusted_p_value(source):
    found = source.summary["endpoints"]["OS"] | {"p_value": 0.03, "p_value_adjusted": 0.09}
    (text,) = answer.survival(
        replace(source, summary={**source.summary, "endpoints": {"OS": found}})
    )
    assert text.lines[0].startswith("OS is not shown to differ")
    assert (p_value(0.0498), p_value(0.00004), p_value(None)) == ("0.0498", "< 0.0001", "–")


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 3000), min_size=2, max_size=9))
def test_a_large_cohort_is_thinned_without_losing_a_cluster(sizes):
    clusters = np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))
    shown = spread(clusters, np.zeros(len(clusters)))
    assert len(set(shown)) == len(shown) <= sources.MAX_SHOWN + len(sizes)
    share = min(1, sources.MAX_SHOWN / len(clusters))
    np.testing.assert_array_equal(np.bincount(clusters[shown]), np.ceil(share * np.array(sizes)))


def labels_of(svg):
    texts = ElementTree.fromstring(svg).iterfind(".//{*}text")
    found = sorted((t.text, float(t.get("x")), float(t.get("y"))) for t in texts)
    return [text for text, *_ in found], [place for _, *place in found]


def test_a_long_curve_is_thinned_and_stays_on_its_course(source):
    times = np.arange(20_000.0)
    curve = {"time": times, "survival": np.exp(-times / 9000), "at_risk": 20_000 - times}
    table = pd.DataFrame(curve).assign(endpoint="OS", cluster=1, censored=1, lower=0, upper=1)

    (plot,) = survival.curves(
        replace(source, tables={**source.tables, "survival_curves": table}), "OS"
    )

    x, y = plot.sheet.axes[0].lines[0].get_data()
    np.testing.assert_allclose(y, np.exp(-x / 9000))
    assert x[0] == 0 and np.diff(x).max() < 50 and len(plot.sheet.svg()) < 200_000


def test_a_page_without_links_has_the_same_words(source, monkeypatch):
    monkeypatch.setattr(page, "sections", lambda source: {"Audit": [audit.tables]})
    report = page.draw(source)
    assert '<a href="clusters.tsv">' in report.html and '.tsv">' not in report.without_links
    assert re.sub("</?a[^>]*>", "", report.html) == re.sub("</?a[^>]*>", "", report.without_links)


def test_a_notebook_gets_the_answer_and_figures(result, matrices, tmp_path):
    shown = result._repr_html_()
    assert "3 distinct subtypes" in shown and "What marks each?" in shown and "<script" not in shown
    loaded = raypipe.load(matrices[0])
    loaded.figure("consensus").savefig(tmp_path / "consensus.pdf")
    assert (tmp_path / "consensus.pdf").read_bytes().startswith(b"%PDF")
    for name in ("map", "consensus"):
        shown, stored = loaded.figure(name)._repr_svg_(), loaded.version.read(f"figures/{name}.svg")
        (words, places), (expected, drawn) = labels_of(stored), labels_of(shown)
        assert words == expected
        np.testing.assert_allclose(places, drawn, atol=0.3)
    with pytest.raises(raypipe.InputError, match="heatmap"):
        loaded.figure("survival")


def test_every_table_that_the_report_asks_for_is_one_that_is_made():
    made = {"clusters", "scores", "runs", "agreement", "matching"}
    made |= set(Findings.from_parts(Audit().to_parts()).tables)
    for module in pkgutil.walk_packages(raypipe.__path__, "raypipe."):
        if module.name.endswith((".stage", ".changes")):
            members = vars(importlib.import_module(module.name))
            stages = [member for member in members.values() if isinstance(member, Stage)]
            made = made.union(members.get("TABLES", ()), *(stage.tables for stage in stages))
    asked = set()
    for file in Path(sources.__file__).parent.glob("*.py"):
        for call in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(call, ast.Call):
                reads = ast.unparse(call.func) in ("source.table", "source.rows", "source.has")
                names = call.args[:1] * reads + [k.value for k in call.keywords if k.arg == "file"]
                asked |= {name.value for name in names if isinstance(name, ast.Constant)}
    assert len(asked) > 40 and asked - made == set()
