"""Figures with options, from the study and from `Result.figure`."""

import re
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import raypipe
from raypipe.reporting import page
from raypipe.reporting.page import figure


def texts(sheet):
    return [text.get_text() for text in sheet.texts]


def steps(sheet):
    return [line for line in sheet.axes[0].lines if line.get_drawstyle() == "steps-post"]


def followed(source):
    return source.outcomes.endpoints["OS"].assign(cluster=source.clusters).dropna()


def test_a_curve_ends_where_under_five_are_at_risk(source):
    ends = [line.get_xdata()[-1] for line in steps(figure(source, "survival_OS"))]
    assert ends == [
        times.nlargest(5).iloc[-1] for _, times in followed(source).groupby("cluster")["time"]
    ]


def test_the_horizon_and_unit_set_the_axis_and_the_numbers_at_risk(source):
    sheet = figure(source, "survival_OS", horizon=3, time_unit="years", width=89, height=80)
    axes = sheet.axes[0]
    assert axes.get_xlabel() == "Time (years)" and axes.get_xticks().tolist() == [0, 1, 2, 3]
    assert max(line.get_xdata()[-1] for line in steps(sheet)) == 3
    years = followed(source).groupby("cluster")["time"]
    expected = [(times >= 365.25 * year).sum() for _, times in years for year in range(4)]
    assert [int(text) for text in texts(sheet) if text.isdigit()] == expected
    np.testing.assert_allclose(sheet.get_size_inches() * 25.4, [89, 80])
    assert sheet.texts[0].get_fontsize() > 6.5


def test_chosen_genes_and_tracks_are_drawn(source):
    assay = source.cohort.assays["expression"]
    genes = [assay.features[7].lower(), assay.features[3]]
    sheet = figure(source, "markers", genes=genes, tracks="Stage")
    assert {assay.features[7], assay.features[3], "stage"} <= set(texts(sheet))
    assert "age" not in texts(sheet)
    pixels = sheet.axes[1].images[0].get_array().astype(int)
    redness = pixels[0, :, 0] - pixels[0, :, 2]
    assert np.corrcoef(redness, assay.values[source.shown, 7])[0, 1] > 0.9
    assert "stage" not in texts(figure(source, "markers", tracks=[]))


def test_the_oncoprint_takes_a_gene_that_it_would_not_show(source):
    assay = source.cohort.assays["mutations"]
    shown = set(source.table("oncoprint")["gene"])
    column, gene = next((i, g) for i, g in enumerate(assay.features) if g not in shown)
    found = texts(figure(source, "oncoprint_mutations", genes=[gene]))
    assert gene in found and f"{np.nanmean(assay.values[:, column]):.0%}" in found
    assert not shown & set(found)


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"genes": ["NOPE1"]}, "NOPE1"), ({"tracks": ["tier"]}, "tier"), ({"colour": 1}, "colour")],
)
def test_an_option_that_cannot_be_followed_is_refused(source, options, cause):
    with pytest.raises(raypipe.InputError, match=cause):
        figure(source, "markers", **options)


def test_the_study_gets_its_formats_and_size_and_a_warning_for_a_wrong_gene(
    source, monkeypatch, tmp_path
):
    main = page.sections(source)[page.MAIN]
    monkeypatch.setattr(page, "sections", lambda source: {page.MAIN: main})
    chosen = {"formats": ["pdf", "png"], "width": 127, "genes": ["NOPE1"]}
    settings = {**source.record["settings"], "figures": chosen}
    report = page.draw(replace(source, record={**source.record, "settings": settings}))
    assert [warning.code for warning in report.warnings] == ["figure_genes_absent"]
    files = report.files()
    assert re.search(rb"/MediaBox \[ 0 0 360 ", files["figures/markers.pdf"])
    assert files["figures/markers.pdf"] == report.sheets["markers"].encoded("pdf")
    (tmp_path / "curves.png").write_bytes(files["figures/survival_OS.png"])
    with Image.open(tmp_path / "curves.png") as image:
        assert image.width == 5 * 300
