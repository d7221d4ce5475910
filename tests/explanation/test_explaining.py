import sys

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import shap

import raypipe
from raypipe.errors import InputError
from raypipe.explanation.patients import explanation, why


@pytest.mark.parametrize("by", ["feature", "gene", "assay"])
def test_an_explanation_adds_up_to_the_stored_score_or_margin(undisturbed, by):
    scores = undisturbed.scores
    outputs = {name: scores[name] for name in scores.columns[[1, -1]]}

    for name, expected in (outputs | {None: undisturbed.table("margins")["margin"]}).items():
        found = explanation(undisturbed.version, name, by=by)

        assert list(found.instance_names) == scores["sample"].tolist()
        assert len(set(found.feature_names)) == found.shape[1]
        np.testing.assert_allclose(found.values.sum(1) + found.base_values, expected, atol=1e-4)


@pytest.mark.parametrize(("score", "by"), [("LF1", "feature"), (None, "score"), (None, "gene")])
def test_the_plots_of_shap_name_what_matters_most(undisturbed, score, by):
    plt.switch_backend("agg")
    found = explanation(undisturbed.version, score, by=by)

    for plot, shown in [(shap.plots.beeswarm, found), (shap.plots.waterfall, found[0])]:
        plot(shown, show=False)
        texts = [t.get_text() for axes in plt.gcf().axes for t in axes.get_yticklabels()]
        plt.close("all")

        best = found.feature_names[np.abs(np.atleast_2d(shown.values)).mean(axis=0).argmax()]
        assert any(best in text for text in texts)


@pytest.mark.parametrize("by", ["score", "feature"])
def test_why_starts_with_the_stored_reasons(undisturbed, by):
    stored = undisturbed.table(f"patient_{by}s")
    sample = stored["sample"].iloc[-1]
    stored = stored[stored["sample"] == sample].nlargest(3, "contribution")

    found = why(undisturbed.version, sample, by=by).head(3)

    assert found[by].tolist() == stored[by].tolist()
    np.testing.assert_allclose(found["contribution"], stored["contribution"], atol=1e-5)


def test_why_takes_a_name_as_the_input_spelt_it(tmp_path):
    barcodes = [f"TCGA.AB.{i:04}.01A.11R" for i in range(12)]
    values = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 12)), columns=barcodes)
    study = {"assays": {"expression": values.rename(index="G{}".format)}, "method": "pca"}
    result = raypipe.run(study, tmp_path, quiet=True, engine="inline", protocol="quick", k=2)

    expected = result.why(result.clusters["sample"][3])

    for name in (barcodes[3], "TCGA-AB-0003-01A", "tcga-ab-0003"):
        pd.testing.assert_frame_equal(result.why(name), expected)


def test_what_cannot_be_explained_is_named(undisturbed, tmp_path, monkeypatch):
    version = undisturbed.version
    matrix = pd.DataFrame(np.random.default_rng(0).random((12, 4))).rename(index=str, columns=str)
    options = {"k": 2, "runs": 3, "permutations": 0, "engine": "inline"}
    clustered = raypipe.cluster(matrix, tmp_path, quiet=True, **options)

    with pytest.raises(InputError, match="no sample 'nobody'"):
        why(version, "nobody")
    with pytest.raises(InputError, match="no score 'nothing'"):
        explanation(version, "nothing")
    with pytest.raises(InputError, match="Choose from feature, gene, assay"):
        explanation(version, "LF1", by="score")
    with pytest.raises(InputError, match="result of `raypipe cluster`"):
        why(clustered.version, "0")
    monkeypatch.setitem(sys.modules, "shap", None)
    with pytest.raises(InputError, match=r"\[shap\]"):
        explanation(version)
