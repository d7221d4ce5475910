import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.stats import zscore

from raypipe.data.cohort import Signatures, feature_labels
from raypipe.data.transforms import Recipe
from raypipe.embedding.pathme.method import PathmeModel
from raypipe.evaluation import Subject
from raypipe.evaluation.features import features
from raypipe.execution.work import Work
from raypipe.explanation import stage as explain
from raypipe.explanation.explainer import Explainer
from raypipe.storage.encoding import encode_frame
from raypipe.storage.records import unnest
from tests.support.planted import assay, cohort_of, partitioned, settings_of

SUBTYPES = np.arange(150) % 3
CLUSTERS = np.array([1, 2, 5])[SUBTYPES]
DRIVERS = {1: ("expression", 0, 1), 2: ("expression", 1, -1), 5: ("protein", 2, 1)}
"""By cluster: the assay and the pathway in which five features shift, and which way."""
SIGNATURES = {"=up": ["G00000", "G00001", "G00002", "ABSENT"], "sample": ["G00020"], "none": ["X"]}


def drivers(cluster):
    name, pathway, _ = DRIVERS[cluster]
    return {(name, f"G{20 * pathway + i:05}") for i in range(5)}


@pytest.fixture(scope="module")
def cohort():
    rng = np.random.default_rng(0)
    values = {name: rng.normal(size=(150, 160)) for name in ("expression", "protein")}
    for cluster, (name, pathway, sign) in DRIVERS.items():
        values[name][cluster == CLUSTERS, 20 * pathway : 20 * pathway + 5] += 4 * sign
    values["protein"][:12] = values["expression"][20, :3] = np.nan
    cohort = cohort_of(**values)
    members = {f"SET{i}": np.arange(20 * i, 20 * i + 20) for i in range(8)}
    return replace(
        cohort,
        pathways={name: dict.fromkeys(values, at) for name, at in members.items()},
        gene_sets={name: [f"G{i:05}" for i in at] for name, at in members.items()},
    )


@pytest.fixture(scope="module")
def runs(cohort):
    found = {}
    for method in ("auto", "pca"):
        settings = settings_of(method=method)
        inputs = partitioned(cohort, settings, CLUSTERS)._replace(signatures=Signatures(SIGNATURES))
        found[method] = inputs, settings, explain.run(inputs, settings, Work())
    return found


@pytest.mark.parametrize("method", ["auto", "pca"])
def test_planted_drivers_come_first_in_one_group_and_with_their_sign(runs, method):
    table = runs[method][2].tables["subtype_features"]

    for cluster, (_, _, sign) in DRIVERS.items():
        listed = table[table["cluster"] == cluster]
        own = listed.head(5)
        assert set(zip(own["assay"], own["feature"], strict=True)) == drivers(cluster)
        assert (own["z"] * sign > 1).all()
        assert set(listed[listed["group"] == own["group"].iloc[0]].index) == set(own.index)


def test_planted_pathways_come_first_jointly_and_in_their_own_assay(runs):
    findings = runs["auto"][2]
    top = findings.tables["subtype_scores"].query("kind == 'pathway'")
    shap, shares = findings.tables["score_shap"], findings.tables["score_shap_assays"]

    for cluster, (name, pathway, sign) in DRIVERS.items():
        score, own = f"SET{pathway}", top[top["cluster"] == cluster]
        assert score in own.query("assay == 'all' and rank <= 2")["score"].tolist()
        alone = own[own["assay"] == name].iloc[0]
        assert alone["score"] == score
        assert alone["activity"] * sign > 1
        first = shap[shap["score"] == score].head(5)
        assert set(zip(first["assay"], first["feature"], strict=True)) == drivers(cluster)
        assert shares.set_index(["score", "assay"]).loc[(score, name), "share"] > 0.5


def test_an_assay_alone_separates_as_its_term_of_the_encoder_does(runs, cohort):
    inputs, _, findings = runs["auto"]
    fitted = PathmeModel.from_parts(unnest("pathme", inputs.embedding.model))
    encoder = fitted.encoders.unpack()[fitted.pathways.index("SET2")]
    term = pd.Series(encoder.terms(fitted.scaling.standardise(cohort.values))[:, 1])
    expected = abs(term[CLUSTERS == 5].mean() - term[CLUSTERS != 5].mean()) / term.std(ddof=0)

    found = findings.tables["subtype_scores"].query("cluster == 5 and assay == 'protein'").iloc[0]

    assert found["separation"] == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("method", ["auto", "pca"])
def test_assays_sum_to_the_margin_and_a_missing_one_gets_nothing(runs, method):
    inputs, _, findings = runs[method]
    assigner = inputs.clustering.assigner
    cosines = zip(assigner.similarities(inputs.embedding.profiles), SUBTYPES, strict=True)
    margins = [row[own] - np.delete(row, own).max() for row, own in cosines]
    table = findings.tables["margins"]
    by_assay = findings.tables["patient_assays"].pivot(index="sample", columns="assay")[
        "contribution"
    ]

    np.testing.assert_allclose(table["margin"], margins, atol=1e-9)
    np.testing.assert_allclose(
        by_assay.sum(axis=1) + table["base"].values, table["margin"], 0, 1e-5
    )
    assert (by_assay["protein"].iloc[:12] == 0).all()
    assert findings.tables["patient_features"].groupby(["sample", "assay"]).size().max() == 3
    assert findings.summary["explanation"]["agreement"] > 0.8
    assert json.dumps(findings.to_parts()["summary"], allow_nan=False)
    assert all(encode_frame(table) for table in findings.tables.values())


def test_randomised_weights_change_the_attributions(runs):
    inputs, settings, _ = runs["auto"]
    rng, rows = np.random.default_rng(0), np.arange(150)
    names = ("pathme/encode", "maui/vae/axes")
    shuffled = {name: rng.permutation(inputs.embedding.model[name]) for name in names}
    changed = replace(inputs.embedding, model=inputs.embedding.model | shuffled)
    explainers = [Explainer(one, settings) for one in (inputs, inputs._replace(embedding=changed))]

    fitted, random = (e.of_margin(rows, e.background).values.ravel() for e in explainers)

    assert abs(np.corrcoef(fitted, random)[0, 1]) < 0.4


def test_backgrounds_are_complete_patients_of_every_cluster_and_do_not_overlap(runs):
    explainer = Explainer(*runs["auto"][:2])
    first, second = explainer.background, explainer.draw_background(without=explainer.background)

    assert len({*first, *second}) == 16
    assert min(first.min(), second.min()) >= 12
    assert set(CLUSTERS[first]) == set(CLUSTERS[second]) == {1, 2, 5}


def test_a_signature_is_the_mean_z_score_of_its_measured_genes(runs, cohort):
    findings = runs["pca"][2]
    z = pd.DataFrame(zscore(cohort.values["expression"][:, :3], nan_policy="omit")).mean(axis=1)
    scores, table = findings.tables["signature_scores"], findings.tables["signature_activity"]

    assert scores.columns.tolist() == ["sample", "=up", "sample (signature)"]
    np.testing.assert_allclose(scores["=up"], z, atol=1e-5)
    row = table.query("cluster == 1 and gene_set == '=up'").iloc[0]
    expected = (z[CLUSTERS == 1].mean() - z[CLUSTERS != 1].mean()) / z.std(ddof=0)
    assert (row["assay"], row["n_features"]) == ("expression", 3)
    assert row["difference"] == pytest.approx(expected, abs=1e-4)
    assert "such as none" in str(findings.warnings[0])


def test_six_patients_of_noise_are_explained_and_every_test_is_marked_descriptive():
    cohort = cohort_of(other=np.random.default_rng(1).normal(size=(6, 4)))
    settings = settings_of(method="pca")
    inputs = partitioned(cohort, settings, np.array([1, 1, 1, 1, 1, 2]))

    tables = explain.run(inputs, settings, Work()).tables

    assert len(tables["margins"]) == 6
    assert all(table["descriptive"].all() for table in tables.values() if "p_value" in table)


@pytest.mark.parametrize(("scale", "known"), [("counts", True), ("zscore", False)])
def test_markers_have_fold_changes_where_the_scale_allows_and_a_heatmap(cohort, scale, known):
    expression = replace(cohort.assays["expression"], recipe=Recipe(scale))
    given = replace(cohort, assays={"expression": expression})
    values = pd.DataFrame(expression.values, columns=expression.features)
    scores = values.iloc[:, -1:]

    tables = features(Subject(given, None, scores, CLUSTERS, {}), "expression", Work()).tables

    row = tables["markers"].query("cluster == 1 and feature == 'G00000'").iloc[0]
    means = values["G00000"].groupby(CLUSTERS == 1).mean()
    np.testing.assert_allclose([row["mean_rest"], row["mean"]], means, atol=1e-5)
    expected = means[True] - means[False] if known else np.nan
    assert row["log2_fold_change"] == pytest.approx(expected, abs=1e-5, nan_ok=True)
    shown = tables["marker_heatmap"].query("feature == 'G00003'")
    assert (shown["marker_of"] == 1).all()
    assert shown["cluster"].tolist() == sorted(CLUSTERS)
    order = np.argsort(CLUSTERS, kind="stable")
    np.testing.assert_allclose(shown["z"], zscore(values["G00003"])[order], atol=1e-5)


def test_a_feature_is_labelled_by_the_genes_that_it_measures():
    genes = pd.DataFrame({"feature": [0, 1, 1, 2], "gene": ["A", "B", "C", "G00002"]})
    probes = replace(assay(np.zeros((1, 4)), "methylation"), genes=genes)

    assert feature_labels(probes, np.arange(4))["gene"].tolist() == ["A", "B +1", "", ""]
    assert feature_labels(replace(probes, kind="mirna"), np.arange(2))["gene"].tolist() == ["", ""]
