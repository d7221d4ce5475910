import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from lifelines import CoxPHFitter
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score
from statsmodels.stats.multitest import multipletests

from raypipe.data.cohort import Outcomes
from raypipe.evaluation import Subject
from raypipe.evaluation import stage as evaluate
from raypipe.evaluation.features import variance_explained
from raypipe.evaluation.hazards import covariate_terms
from raypipe.evaluation.out_of_fold import FoldScores
from raypipe.evaluation.prognosis import _indices
from raypipe.evaluation.survival import holm_adjusted
from raypipe.execution.work import Work
from raypipe.stats.survival import pair_counts
from raypipe.storage.encoding import encode_frame
from raypipe.storage.records import Findings
from tests.evaluation.subjects import endpoint, prognosis_of
from tests.support.planted import cohort_of, discover, follow_up, planted, settings_of

SUBTYPES = np.arange(120) % 3
SETTINGS = settings_of(method="pca", k=3)


@pytest.fixture(scope="module")
def cohort():
    values = planted(np.random.default_rng(0), SUBTYPES, 300, 0.3)
    values[SUBTYPES == 0, :30] += 2
    cohort = cohort_of(expression=values)
    genes = cohort.assays["expression"].features
    unmeasured = [f"OTHER{i}" for i in range(500)]
    return replace(cohort, gene_sets={"planted": genes[:30] + unmeasured, "rest": genes[100:140]})


def evaluated(inputs, clinical=None, endpoints=None, settings=SETTINGS, **columns):
    clinical = pd.DataFrame(clinical, index=range(len(inputs.cohort.samples)))
    outcomes = Outcomes(clinical, endpoints or {}, **columns)
    found = evaluate.run(evaluate.Inputs(*inputs[:3], outcomes), settings, Work())
    tables, summary = found.tables, found.to_parts()["summary"]
    assert all(encode_frame(table) for table in tables.values())
    return json.loads(json.dumps(summary, allow_nan=False)), tables, list(map(str, found.warnings))


def test_planted_classes_hazards_and_gene_sets_are_found(cohort):
    rng, inputs = np.random.default_rng(1), discover(cohort, SETTINGS)
    clinical = {
        "known": np.where(rng.random(120) < 0.2, np.nan, SUBTYPES),
        "coin": rng.integers(2, size=120),
    }
    endpoints = {"OS": endpoint(rng, 2.0 * (SUBTYPES == 0), ties=True, entry=True)}

    summary, tables, _ = evaluated(inputs, clinical, endpoints, labels=["known", "coin"])

    known, coin, survival = *summary["labels"].values(), summary["endpoints"]["OS"]
    assert min(known["ari"], known["ami"], known["auc"]) > 0.95
    assert abs(coin["ari"]) < 0.05
    assert coin["auc"] < 0.65
    assert survival["p_value"] < 0.01
    assert survival["c_index"] > 0.6
    assert survival["c_index_covariates"] == 0.5
    assert survival["c_index_scores"] == survival["c_index"]
    assert survival["c_index_clusters"] > 0.6
    assert survival["transductive"]
    assert survival["relevant_scores"][0] == "PC1"
    best = tables["enrichment"].nsmallest(1, "q_value").iloc[0]
    assert (best["gene_set"], best["size"], best["overlap"]) == ("planted", 30, 30)
    prognostic = tables["prognostic_enrichment"].nsmallest(1, "q_value").iloc[0]
    assert prognostic[["endpoint", "score", "gene_set"]].tolist() == ["OS", "PC1", "planted"]
    assert known["p_value"] < 0.001 < coin["p_value"]
    assert tables["label_counts"].query("q_value < 0.05")["label"].tolist() == ["known"] * 3
    assert tables["score_features"].query("score == 'PC1'")["feature"].iloc[0] < "G00030"


def test_shuffled_outcomes_give_a_c_index_of_about_a_half():
    rng = np.random.default_rng(0)
    found = [
        prognosis_of(rng.normal(size=(100, 100)), endpoint(rng, np.zeros(100))).summary
        for _ in range(10)
    ]

    assert np.mean([summary["c_index"] for summary in found]) == pytest.approx(0.5, abs=0.06)
    assert sum(one["c_index_interval"][0] <= 0.5 <= one["c_index_interval"][1] for one in found) > 8


def test_scores_that_only_restate_stage_gain_nothing():
    rng, found = np.random.default_rng(0), []
    for _ in range(15):
        stage = rng.integers(4, size=150)
        scores = stage[:, None] + rng.normal(size=(150, 20))
        named = np.array(["Stage IA", "Stage IIB", "Stage III", "Stage IV"])[stage]
        found.append(prognosis_of(scores, endpoint(rng, 0.8 * stage), {"stage": named}).summary)

    means = pd.DataFrame(found)[["c_index_covariates", "c_index_scores", "c_index_gain"]].mean()
    assert means["c_index_scores"] > 0.65
    assert means["c_index_covariates"] > 0.68
    assert means["c_index_gain"] == pytest.approx(0, abs=0.01)


def test_hazard_ratios_are_lifelines_own_and_a_copied_score_enters_the_joint_model_once():
    rng = np.random.default_rng(0)
    scores, age = rng.normal(0, 3, size=(150, 3)), rng.normal(60, 10, 150)
    scores[:, 1], scores[:, 2] = scores[:, 0], 0
    outcome = endpoint(rng, 0.3 * scores[:, 0] + 0.05 * (age - 60), ties=True)
    frame = outcome.assign(LF0=scores[:, 0] / scores[:, 0].std(), age=age)
    expected = CoxPHFitter().fit(frame, "time", "event").summary
    expected = expected[["exp(coef)", "exp(coef) lower 95%", "exp(coef) upper 95%"]]

    tables = prognosis_of(scores, outcome, {"age": age}).tables

    ratios = ["hazard_ratio", "lower", "upper"]
    np.testing.assert_allclose(tables["cox_scores"][ratios].iloc[0], expected.iloc[0], rtol=1e-4)
    np.testing.assert_allclose(tables["cox_joint"][ratios], expected, rtol=1e-4)


def test_a_constant_added_to_one_folds_risks_changes_nothing():
    rng = np.random.default_rng(0)
    outcome, folds = follow_up(rng, np.zeros(60)), np.arange(60) % 3 == np.arange(3)[:, None]
    risks = rng.normal(size=(3, 2, 20))
    weights = rng.poisson(1, (50, 60))
    shifted = risks + np.array([100, 0, 0])[:, None, None]

    first, second = (
        _indices(
            [pair_counts(r, outcome[at], weights[:, at]) for r, at in zip(own, folds, strict=True)],
            30,
        )
        for own in (risks, shifted)
    )

    np.testing.assert_equal(first, second)


def test_a_refitted_fold_never_sees_its_held_out_samples(cohort):
    settings, held_out = settings_of(method="pca", evaluation={"refit": True}), SUBTYPES == 1
    changed = np.where(held_out[:, None], 5, cohort.assays["expression"].values)

    def scores(cohort):
        subject = Subject(cohort, None, pd.DataFrame(index=range(120)), SUBTYPES, {})
        return FoldScores.of(subject, settings, np.arange(120)).without(held_out, "cpu")

    np.testing.assert_allclose(
        scores(cohort)[~held_out], scores(cohort_of(expression=changed))[~held_out]
    )
    inputs = discover(cohort, SETTINGS)
    known = evaluated(inputs, {"known": SUBTYPES}, settings=settings, labels=["known"])[0]["labels"]
    assert known["known"]["auc"] > 0.95
    assert not known["known"]["transductive"]


def test_variance_explained_is_that_of_a_regression_on_each_score(cohort):
    values, scores = (
        cohort.values["expression"].copy(),
        pd.DataFrame({"LF1": SUBTYPES**2, "LF2": 1}),
    )
    values[:7] = np.nan
    subject = Subject(cohort_of(expression=values), None, scores, SUBTYPES + 1, {})

    tables = variance_explained(subject, "expression").tables

    for name, design in (("", scores[["LF1"]]), ("_total", np.eye(3)[SUBTYPES])):
        fitted = LinearRegression().fit(design[7:], values[7:]).predict(design[7:])
        expected = r2_score(values[7:], fitted, multioutput="variance_weighted")
        assert tables[f"variance_explained{name}"]["r_squared"][0] == pytest.approx(expected, 1e-4)
    assert tables["variance_explained"]["r_squared"][1] == 0


def test_clusters_forced_on_noise_have_no_significant_marker():
    noise = cohort_of(expression=np.random.default_rng(0).normal(size=(60, 20)))

    summary, tables, warnings = evaluated(discover(noise, settings_of(method="pca", k=2)))

    assert summary["endpoints"] == summary["labels"] == {}
    assert not {"p_value", "q_value"} & {*tables["markers"], *tables["score_features"]}
    assert warnings == []


def test_outcomes_too_thin_to_evaluate_give_nulls_and_say_why(cohort):
    rng = np.random.default_rng(0)
    usual = endpoint(rng, np.zeros(120))
    endpoints = {
        "none": usual.assign(event=0.0),
        "unknown": usual * np.nan,
        "few": usual.assign(event=(np.arange(120) < 3) * 1.0),
        "at once": usual.assign(time=1.0, event=1.0),
    }
    clinical = {"same": ["a"] * 120, "unique": np.arange(120.0), "empty": [np.nan] * 120}

    summary, _, warnings = evaluated(
        discover(cohort, SETTINGS),
        clinical,
        endpoints,
        labels=[*clinical],
        covariates=["same", "empty"],
    )

    assert [e["p_value"] is None for e in summary["endpoints"].values()] == [
        True,
        True,
        False,
        False,
    ]
    assert all(e["c_index"] is None for e in summary["endpoints"].values())
    assert all(label["auc"] is None for label in summary["labels"].values())
    assert all(
        any(name in text for text in warnings) for name in ["none", "unknown", "few", *clinical]
    )


def test_unequal_follow_up_is_pointed_out(cohort):
    time = np.random.default_rng(0).exponential(np.where(SUBTYPES == 0, 1, 10))
    outcome = pd.DataFrame({"time": time, "event": (np.arange(120) < 9) * 1.0})

    warnings = evaluated(discover(cohort, SETTINGS), endpoints={"OS": outcome})[2]

    assert any("followed up" in warning for warning in warnings)


def test_a_guided_search_is_flagged_and_paid_for(cohort):
    inputs = discover(cohort, SETTINGS)
    endpoints = {"OS": endpoint(np.random.default_rng(0), 2.0 * (SUBTYPES == 0))}
    plain = evaluated(inputs, endpoints=endpoints)[0]["endpoints"]["OS"]["p_value"]
    inputs.embedding.model["candidates"] = 9
    settings = settings_of(maui={"search": "compound"})

    summary, _, warnings = evaluated(inputs, endpoints=endpoints, settings=settings)

    assert summary["guided_by_outcomes"]
    assert summary["endpoints"]["OS"]["p_value"] == pytest.approx(9 * plain)
    assert "optimistic" in warnings[0]


def test_secondary_endpoints_are_adjusted_as_statsmodels_does():
    p_values = [0.04, 0.03, None, 0.01, 0.02]
    findings = Findings(summary={"endpoints": {i: {"p_value": p} for i, p in enumerate(p_values)}})

    adjusted = [
        e["p_value_adjusted"] for e in holm_adjusted(findings).summary["endpoints"].values()
    ]

    first, *rest = multipletests([0.03, 0.01, 0.02], method="holm")[1]
    np.testing.assert_allclose(adjusted, [0.04, first, np.nan, *rest])


def test_stages_become_one_ordered_term_and_other_text_becomes_indicators():
    stages = ["Stage IA", "stage iib", "IIIC1", "Stage IV", "2a", "I", "II", "III", "IV", "Stage X"]
    clinical = pd.DataFrame({"stage": stages * 2, "sex": ["M"] * 12 + ["F"] * 7 + [None]})

    terms, _ = covariate_terms(Outcomes(clinical, covariates=["stage", "sex"]), np.arange(20))

    np.testing.assert_array_equal(terms["stage"][:10], [1, 2, 3, 4, 2, 1, 2, 3, 4, np.nan])
    np.testing.assert_array_equal(terms["sex=F"], [0] * 12 + [1] * 7 + [np.nan])


def test_each_assay_is_clustered_and_scored_alone(cohort):
    rng = np.random.default_rng(0)
    noise, few = rng.normal(size=(2, 120, 30))
    noise[:20], few[4:] = np.nan, np.nan
    three = cohort_of(expression=cohort.values["expression"], noise=noise, few=few)
    settings = settings_of(method="pca", k=3, permutations=0, evaluation={"each_assay": True})
    endpoints = {"OS": endpoint(rng, 2.0 * (SUBTYPES == 0))}
    inputs = discover(three, settings)

    summary, tables, warnings = evaluated(
        inputs, {"known": SUBTYPES}, endpoints, settings, labels=["known"]
    )

    alone, survival, labels = (
        tables[f"each_assay{part}"].set_index("assay") for part in ("", "_survival", "_labels")
    )
    assert alone["n"].to_dict() == {"joint": 120, "expression": 120, "noise": 100}
    assert labels["ari"]["expression"] > 0.9 > 0.1 > labels["ari"]["noise"]
    assert survival["c_index"]["joint"] == summary["endpoints"]["OS"]["c_index"]
    assert survival["lower"]["expression"] > 0.5 > survival["lower"]["noise"]
    matched = tables["each_assay_clusters"].query("assay == 'expression'")["cluster"].to_numpy()
    assert (matched == inputs.clustering.labels).mean() > 0.9
    assert any("few could not be analysed alone" in warning for warning in warnings)
