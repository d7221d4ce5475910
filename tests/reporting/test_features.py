from dataclasses import replace

import numpy as np
import pandas as pd
from matplotlib.colors import to_hex
from sklearn.neighbors import NearestNeighbors

from raypipe.reporting import landscape as features
from raypipe.reporting.source import Source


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

    (plot,) = features.correlations(with_table(result, score_features=table))

    images = [axes.images[0].get_array().astype(int) for axes in plot.sheet.axes]
    redness = [np.sign((image[..., 0] - image[..., 2]) // 10).tolist() for image in images]
    assert redness == [[[-1, 1], [0, 1]], [[0], [-1]]]  # LF2, the stronger, and then LF1.


def test_each_assay_is_mapped_in_the_colours_of_the_joint_subtypes(result):
    source = with_table(result, each_assay=pd.DataFrame({"assay": ["joint"]}))

    (plot,) = features.assay_maps(source)

    shared = []
    for axes in plot.sheet.axes:
        (dots,) = axes.collections
        tints = np.array([to_hex(tint) for tint in dots.get_facecolors()])
        nearest = NearestNeighbors(n_neighbors=1).fit(dots.get_offsets()).kneighbors()[1][:, 0]
        shared.append((tints == tints[nearest]).mean())
    assert len(shared) == len(result.summary["assays"])
    assert max(shared) > 0.8
