import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_hex
from sklearn.manifold import TSNE, trustworthiness
from sklearn.neighbors import NearestNeighbors

from raypipe.reporting import alterations, landscape, search
from raypipe.reporting.source import Source
from raypipe.reporting.t_sne import t_sne
from tests.support.planted import planted


def with_table(result, **tables):
    source = Source.of(result.version)
    return replace(source, tables={**source.tables, **tables})


def test_the_heatmap_has_each_factors_correlations_by_assay_and_no_pathway(result):
    rows = [
        ("LF1", "a", "expression", 0.5),
        ("LF2", "b", "expression", -0.9),
        ("LF2", "a", "expression", 0.4),
        ("LF1", "c", "mirna", -0.3),
        (result.table("pathways")["pathway"][0], "d", "mirna", 1.0),
    ]
    table = pd.DataFrame(rows, columns=["score", "feature", "assay", "rho"])

    (plot,) = landscape.correlations(with_table(result, score_features=table))

    images = [axes.images[0].get_array().astype(int) for axes in plot.sheet.complete().axes]
    redness = [np.sign((image[..., 0] - image[..., 2]) // 10).tolist() for image in images]
    assert redness == [[[-1, 1], [0, 1]], [[0], [-1]]]  # LF2, the stronger, and then LF1.


def test_each_assay_is_mapped_in_the_colours_of_the_joint_subtypes(result):
    source = with_table(result, each_assay=pd.DataFrame({"assay": ["joint"]}))

    (plot,) = landscape.assay_maps(source)

    shared = []
    for axes in plot.sheet.axes:
        (dots,) = axes.collections
        tints = np.array([to_hex(tint) for tint in dots.get_facecolors()])
        nearest = NearestNeighbors(n_neighbors=1).fit(dots.get_offsets()).kneighbors()[1][:, 0]
        shared.append((tints == tints[nearest]).mean())
    assert len(shared) == len(result.summary["assays"])
    assert max(shared) > 0.8


def test_gains_rise_and_losses_fall_at_their_place_in_the_genome(result):
    windows = pd.MultiIndex.from_product([[1, 2], ["1", "2", "10"], [2.5e6, 7.5e6]])
    table = windows.to_frame(False, ["cluster", "chromosome", "position"]).assign(assay="cn")
    table["gained"] = 0.8 * ((table["cluster"] == 1) & (table["chromosome"] == "2"))
    table["lost"] = 0.5 * ((table["cluster"] == 1) & (table["chromosome"] == "10"))

    (plot,) = alterations.gains_and_losses(with_table(result, copy_number_frequency=table), "cn")

    gains, losses = (area.get_paths()[0].vertices for area in plot.sheet.axes[0].collections[:2])
    assert set(gains[gains[:, 1] == 0.8, 0]) == {10e6, 15e6, 20e6}
    assert losses[losses[:, 1] == -0.5, 0].min() == 20e6


def test_the_oncoprint_colours_each_cell_by_its_variant_class(result):
    cells = result.table("oncoprint_cells").assign(variant_class="Missense")
    cells.loc[cells.index[:2], "variant_class"] = "Nonsense"

    (plot,) = alterations.oncoprint(with_table(result, oncoprint_cells=cells), "mutations")

    pixels = plot.sheet.complete().axes[1].images[0].get_array().reshape(-1, 4)
    assert sorted(np.unique(pixels, axis=0, return_counts=True)[1])[:2] == [2, len(cells) - 2]
    assert {"Missense", "Nonsense"} <= {text.get_text() for text in plot.sheet.texts}


def test_twenty_thousand_genes_in_four_assays_take_under_three_megabytes(result):
    genes = [f"GENE{i}" for i in range(20_000)]
    assays = ["expression", "methylation", "mirna", "mutations"]
    table = pd.MultiIndex.from_product(
        [assays, [1, 2, 3], genes], names=["assay", "cluster", "gene"]
    )
    table = table.to_frame(False).assign(effect=1.0, statistic=3.0, q_value=0.01)
    table["feature"] = "ENSG00" + table["gene"]
    names = pd.DataFrame({"sample": result.clusters["sample"][4:5], "name": "as typed"})

    (box,) = search.look_up(with_table(result, differential=table, sample_names=names))

    assert [len(assay["signs"]) for assay in box.data["genes"]] == [60_000] * 4
    assert len(json.dumps(box.data, separators=(",", ":"))) < 3e6
    assert box.data["samples"]["spellings"] == [["as typed"], [4]]


def test_the_map_keeps_neighbours_as_well_as_that_of_scikit_learn():
    points = planted(np.random.default_rng(0), np.arange(100) % 4, 10, 1)
    start = points[:, :2] / points[:, 0].std() * 1e-4
    expected = TSNE(init=start, max_iter=500, random_state=0).fit_transform(points)

    found = t_sne(points)

    assert trustworthiness(points, found) > trustworthiness(points, expected) - 0.01
    assert found.std() / expected.std() == pytest.approx(1, abs=0.3)
    assert np.isfinite(t_sne(points[:2].repeat(20, axis=0))).all()
