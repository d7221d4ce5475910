"""The page in a real browser with no network."""

import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

CHROMIUM = shutil.which("chromium")
COLLISIONS = (Path(__file__).parent / "collisions.js").read_text()
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Debian's `chromium` is not installed")


@pytest.fixture(scope="module")
def opened(out):
    """The page, and every complaint and request that it has made so far."""
    api = pytest.importorskip("playwright.sync_api")
    with api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)
        page = browser.new_page(offline=True, viewport={"width": 1280, "height": 800})
        complaints, requests = [], []
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(str(error)))
        page.on("request", lambda request: requests.append(request.url))
        page.goto((out / "results" / "report.html").as_uri())
        yield page, complaints, requests
        browser.close()


def test_the_page_opens_without_a_complaint_or_a_request(opened):
    page, complaints, requests = opened
    assert page.inner_text("h1") == "3 distinct subtypes among 65 samples"
    assert complaints == []
    assert [url for url in requests if not url.startswith("data:")] == [page.url]


def test_every_name_can_be_looked_up_and_stays_text(opened, result):
    page, complaints, _ = opened
    clusters = result.clusters.set_index("sample")["cluster"]
    features = result.table("patient_features").groupby("sample")["feature"].first()
    for sample in [*clusters.index[:4], clusters.index[-1]]:
        page.fill("#look-up input", sample)
        label = result.summary["names"].get(str(clusters[sample]), "Subtype 3").strip()
        heading = page.inner_text("#found h3")
        assert heading.startswith(f"{sample} ■") and heading.endswith(label)
        assert features[sample] in page.inner_text("#found")
    assert "=1+1" in clusters.index[:4] and "<script>window.hit=1</script>" in clusters.index[:4]
    assert page.evaluate("[window.hit, document.scripts.length, document.images.length]") == [
        None,
        2,
        0,
    ]
    assert complaints == []


def test_part_of_a_name_offers_the_samples_that_have_it(opened):
    page = opened[0]
    page.fill("#look-up input", "CASE-P6")
    page.click("#hits button:has-text('case-P62')")
    assert page.inner_text("#found h3").startswith("case-P62 ■")
    page.fill("#look-up input", "nobody")
    assert re.match(r"No sample.* has such a name\.", page.inner_text("#search").strip())


def test_a_figure_is_saved_from_the_page(opened):
    page = opened[0]
    with page.expect_download() as download:
        page.click("#figure-survival_OS button")
    assert download.value.suggested_filename == "survival_OS.svg"
    assert "Number at risk" in "".join(
        ElementTree.parse(download.value.path()).getroot().itertext()
    )


def test_a_gene_has_its_direction_in_each_subtype_and_assay(opened, result):
    page, table = opened[0], result.table("differential").query("assay == 'expression'")
    strength = table["statistic"].abs().groupby(table["gene"]).max()
    for gene in (strength.idxmax(), strength.idxmin()):
        page.fill("#look-up input", gene.lower())
        rows = table[table["gene"] == gene].sort_values("cluster")
        signs = np.where(rows["effect"] > 0, "higher", "lower")
        expected = np.where(rows["q_value"] < 0.05, signs, "no difference").tolist()
        assert page.locator("#found td:nth-child(2)").all_inner_texts() == expected
        assert page.locator("#found td:nth-child(4)").all_inner_texts() == ["not measured"] * 3
    page.fill("#look-up input", "TP53")
    assert "not measured" in page.inner_text("#hits")


def test_what_heads_a_subtype_is_found_with_the_same_direction(opened, result):
    page, leading = opened[0], result.table("headlines").query("source == 'gene_set'")
    assert len(leading) >= 3
    for row in leading.groupby("cluster").head(1).itertuples():
        word = "higher" if row.effect > 0 else "lower"
        typed = row.name.removeprefix("REACTOME_").replace("_", " ")
        assert f"{typed}: {word} expression" in page.inner_text(
            f"#answer tr:nth-child({row.cluster}):has(td)"
        )
        page.fill("#look-up input", typed)
        column = page.locator("#found th").all_inner_texts()
        column = [head.split()[0] for head in column].index("expression") + 1
        assert page.inner_text(f"#found tr:nth-child({row.cluster}) td:nth-child({column})") == word


def test_a_patients_bars_share_one_scale(opened, result):
    page, sample = opened[0], result.clusters["sample"].iloc[-1]
    page.fill("#look-up input", sample)
    bars = page.evaluate(
        """[...document.querySelectorAll("#found .bar")].map((bar) =>
        [parseFloat(bar.style.width), Math.abs(bar.closest("tr").cells[1].textContent)])"""
    )
    widths, values = np.array(bars).T
    assert page.locator("#found table:has(.bar)").count() > 1
    np.testing.assert_allclose(widths, 60 * values / values.max(), atol=0.01)


def test_every_link_leads_to_a_section_or_a_table(opened, out):
    page = opened[0]
    links = set(page.evaluate("[...document.links].map((link) => link.getAttribute('href'))"))
    tables = {link for link in links if not link.startswith("#")}
    assert tables == {file.name for file in (out / "results").glob("*.tsv")}
    assert all(page.locator(link).count() == 1 for link in links - tables)


def test_on_a_phone_the_answer_fits_and_the_menu_opens_a_section(opened):
    page = opened[0]
    page.set_viewport_size({"width": 360, "height": 700})
    page.reload()
    overflow = "(box) => box.scrollWidth - box.clientWidth"
    for box in page.locator("html, #answer .scroll").all():
        assert box.evaluate(overflow) == 0
    assert page.is_visible("#figure-markers") and not page.is_visible("#figure-forest_OS")
    page.click("nav summary")
    page.click("nav a:text('Survival')")
    assert page.is_visible("#figure-forest_OS") and not page.is_visible("nav a")
    page.set_viewport_size({"width": 1280, "height": 800})


@pytest.mark.parametrize(("media", "width"), [("screen", 1280), ("print", 680)])
def test_no_label_is_cut_or_overlaps_another(opened, media, width):
    page = opened[0]
    page.emulate_media(media=media)
    page.set_viewport_size({"width": width, "height": 800})
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    found = page.evaluate(COLLISIONS)
    page.emulate_media(media="screen")
    assert page.locator("figure").count() >= 18 and found == []
