import numpy as np
import pandas as pd
import pytest
from lifelines import KaplanMeierFitter
from scipy.stats import false_discovery_control

from raypipe.errors import InputError
from raypipe.evaluation import stage as evaluate
from raypipe.evaluation.survival import (
    arms,
    compare_survival,
    holm_adjusted,
    split_survival,
    treatment_effects,
)
from raypipe.stats.kaplan_meier import kaplan_meier
from raypipe.stats.survival import FollowUp, logrank_test
from raypipe.storage.records import Findings
from tests.evaluation.subjects import subject_of
from tests.support.planted import follow_up, settings_of
from tests.support.r import run_r_on_each

SETTINGS = settings_of(evaluation={"permutations": 199})
RATIOS = ["hazard_ratio", "lower", "upper", "p_value"]
REFERENCE = """
d$g <- factor(d$cluster)
km <- survfit(y ~ g, d, conf.type = "log-log")
at <- km$n.event > 0
for (part in list(km$time, km$surv, km$lower, km$upper, km$n.risk)) show(part[at])
horizon <- min(tapply(d$time, d$g, max))
table <- summary(km, rmean = horizon)$table
show(table[, c("median", "0.95LCL", "0.95UCL", "rmean")])
show(table[, "rmean"] + qnorm(0.975) * table[, "se(rmean)"])
ratios <- function(fit) cbind(exp(coef(fit)), exp(confint(fit)), coef(summary(fit))[, 5])
fit <- coxph(y ~ g + age, d)
show(rbind(ratios(coxph(y ~ g, d)), ratios(fit)))
show(anova(coxph(y ~ age, d), fit)[2, c(2, 4)])
show(cox.zph(fit)$table)
full <- coxph(y ~ g + age + g:drug, d)
show(ratios(full)[4:6, ])
show(anova(coxph(y ~ g + age + drug, d), full)[2, 4])
if (is.null(d$entry))
  show(combn(levels(d$g), 2, function(two) survdiff(y ~ g, d[d$g %in% two, ])$chisq))
"""


OPTIONS = [{}, {"ties": True}, {"ties": True, "entry": True}]


def trial(options):
    rng, clusters = np.random.default_rng(4), np.repeat([1, 2, 5], [70, 50, 40])
    clinical = {"age": rng.normal(60, 10, 160), "drug": rng.integers(2, size=160)}
    risk = 0.03 * (clinical["age"] - 60) + (clusters == 2) * (0.8 - clinical["drug"])
    endpoints = {"OS": follow_up(rng, risk, **options)}
    subject = subject_of(clusters, clinical, endpoints, covariates=["age"])
    frame = subject.outcomes.endpoints["OS"].assign(cluster=clusters, **clinical)
    return subject, frame


@pytest.fixture(scope="module")
def references(tmp_path_factory):
    frames = [trial(options)[1] for options in OPTIONS]
    return run_r_on_each(REFERENCE, frames, tmp_path_factory.mktemp("r"))


@pytest.mark.parametrize("options", OPTIONS)
def test_curves_models_and_tests_agree_with_r(options, references):
    subject, frame = trial(options)

    found = compare_survival(subject, "OS", SETTINGS)
    treated = treatment_effects(subject, "OS", arms(subject.outcomes, "drug"), SETTINGS)

    tables, summary = found.tables | treated.tables, found.summary | treated.summary
    steps, by_cluster = tables["survival_curves"].query("events > 0"), tables["survival_by_cluster"]
    ours = [
        *(steps[column] for column in ("time", "survival", "lower", "upper", "at_risk")),
        by_cluster[["median", "median_lower", "median_upper", "rmst"]],
        by_cluster["rmst_upper"],
        tables["hazard_ratios"].query("not reference")[RATIOS],
        [summary["cox_statistic"], summary["cox_p_value_asymptotic"]],
        tables["proportional_hazards"][["statistic", "freedom", "p_value"]],
        tables["treatment_effects"][RATIOS],
        summary["interaction_p_value_asymptotic"],
        *([] if "entry" in options else [tables["survival_pairs"]["statistic"]]),
    ]
    for own, expected in zip(ours, references[OPTIONS.index(options)], strict=True):
        np.testing.assert_allclose(np.ravel(own, order="F"), expected, rtol=1e-4)
    pairs = tables["survival_pairs"]
    np.testing.assert_allclose(pairs["q_value"], false_discovery_control(pairs["p_value"]))
    assert pairs["rmst_difference"][0] == by_cluster["rmst"][0] - by_cluster["rmst"][1]
    at_start = tables["numbers_at_risk"].query("time == 0")["at_risk"].sum()
    assert at_start == (frame["entry"].eq(0).sum() if "entry" in options else 160)


def test_clusters_that_only_restate_stage_add_nothing_to_it():
    rng, found = np.random.default_rng(0), []
    for _ in range(40):
        stage = rng.integers(4, size=200)
        clusters = 1 + (stage + rng.normal(0, 0.7, 200) > 1.5)
        endpoints = {"OS": follow_up(rng, 0.7 * stage)}
        subject = subject_of(clusters, {"stage": stage}, endpoints, covariates=["stage"])
        found.append(compare_survival(subject, "OS", SETTINGS).summary)

    rejected = (pd.DataFrame(found)[["p_value", "cox_p_value"]] <= 0.05).mean()
    assert rejected["p_value"] > 0.95
    assert rejected["cox_p_value"] <= 0.15


def test_four_secondary_endpoints_with_no_effect_hold_the_level_together():
    rng, clusters, any_rejected = np.random.default_rng(0), np.arange(40) % 2 + 1, []
    for _ in range(200):
        outcomes = (follow_up(rng, np.zeros(40)) for _ in range(4))
        found = (logrank_test(one, clusters, permutations=199, rng=rng) for one in outcomes)
        tests = {i: {"p_value": test.p_value} for i, test in enumerate(found)}
        summary = {"endpoints": {"primary": {"p_value": None}} | tests}
        adjusted = holm_adjusted(Findings(summary=summary)).summary["endpoints"]
        any_rejected.append(any(e["p_value_adjusted"] <= 0.05 for e in adjusted.values()))

    assert np.mean(any_rejected) <= 0.08


def test_a_cluster_without_events_or_of_one_patient_gets_no_hazard_ratio():
    rng, clusters = np.random.default_rng(0), np.repeat([1, 2, 3, 4], [45, 40, 30, 1])
    usual = follow_up(rng, np.zeros(116))
    outcome = FollowUp(usual.time, usual.event & (clusters != 1))

    found = compare_survival(subject_of(clusters, None, {"OS": outcome}), "OS", SETTINGS)

    ratios = found.tables["hazard_ratios"].set_index("cluster")
    assert found.summary["reference_cluster"] == 2
    assert ratios.loc[1, RATIOS].isna().all()
    assert ratios.loc[3, "lower"] < 1 < ratios.loc[3, "upper"]
    assert 4 not in ratios.index
    assert found.summary["cox_p_value"] == 0.01
    assert found.tables["survival_by_cluster"]["rmst"].isna().tolist() == [False] * 3 + [True]


def test_survival_is_compared_within_each_split_of_the_tree():
    subgroups = np.repeat(["1.1", "1.2", "2", "2.1", "2.2.1", "2.2.2"], [40, 40, 3, 40, 30, 30])
    clusters = np.array([int(name[0]) for name in subgroups])
    outcome = follow_up(np.random.default_rng(0), 1.0 * clusters + 2.0 * (subgroups == "2.1"))
    subject, tree = (
        subject_of(clusters, None, {"OS": outcome}),
        pd.DataFrame({"subgroup": subgroups}),
    )
    subject.outcomes.endpoints["OS"].iloc[0] = np.nan

    table = split_survival(subject, tree, "OS", SETTINGS).tables["split_survival"]

    sizes = {"1.1": 39, "1.2": 40, "2.1": 40, "2.2": 60, "2.2.1": 30, "2.2.2": 30}
    assert table.set_index("subgroup")["n"].to_dict() == sizes
    assert set(table["split"][table["q_value"] < 0.05]) == {"2"}
    own = outcome[subgroups == "2.1"]
    expected = KaplanMeierFitter().fit(own.time, own.event).median_survival_time_
    assert table.query("subgroup == '2.1'")["median"].item() == pytest.approx(expected, rel=0.1)


def test_a_curve_goes_on_where_late_entry_leaves_nobody_at_risk():
    time, entry = np.array([1.0, 5, 6, 7, 8]), np.array([0.0, 2, 2, 3, 4])

    curve = kaplan_meier(FollowUp(time, np.array([0, 1, 1, 0, 1], bool), entry))

    np.testing.assert_allclose(curve.survival, [1, 1, 0.75, 0.5, 0.5, 0])


def test_crossing_hazards_are_pointed_out_and_proportional_ones_are_not():
    rng, clusters = np.random.default_rng(0), np.arange(200) % 2 + 1
    crossing = FollowUp(rng.weibull(np.where(clusters == 1, 0.7, 2.5)), np.ones(200, bool))
    subject = subject_of(clusters, None, {"x": crossing, "p": follow_up(rng, clusters - 1.0)})

    assert "not proportional" in str(compare_survival(subject, "x", SETTINGS).warnings[0])
    assert not compare_survival(subject, "p", SETTINGS).warnings


def test_a_drug_that_helps_one_cluster_interacts_and_one_that_helps_all_does_not():
    rng, clusters = np.random.default_rng(1), np.arange(300) % 2 + 1
    drug = rng.random(300) < 0.6
    endpoints = {
        "one": follow_up(rng, -2.0 * drug * (clusters == 2)),
        "all": follow_up(rng, -1.0 * drug + (clusters == 2)),
    }
    clinical = {"Arm": np.where(drug, "cisplatin", "Placebo")}
    subject = subject_of(clusters, clinical, endpoints, covariates=["Arm"])

    one, both = (
        treatment_effects(subject, name, arms(subject.outcomes, "arm"), SETTINGS)
        for name in endpoints
    )

    assert one.summary["interaction_p_value"] <= 0.02
    assert both.summary["interaction_p_value"] > 0.05
    assert both.tables["treatment_effects"]["control"].eq("Placebo").all()
    assert both.tables["treatment_effects"]["upper"].lt(1).all()


def test_a_treatment_given_to_one_cluster_only_is_not_tested():
    clusters = np.arange(60) % 2 + 1
    endpoints = {"OS": follow_up(np.random.default_rng(0), np.zeros(60))}
    subject = subject_of(clusters, {"drug": clusters - 1}, endpoints)

    found = treatment_effects(subject, "OS", arms(subject.outcomes, "drug"), SETTINGS)

    assert found.summary == {"interaction_p_value": None}
    assert "is not tested" in str(found.warnings[0])


@pytest.mark.parametrize(("column", "message"), [("drgu", "are dose"), ("dose", "2 to 6 arms")])
def test_a_wrong_treatment_column_is_refused(column, message):
    endpoints = {"OS": follow_up(np.random.default_rng(0), np.zeros(20))}
    outcomes = subject_of(np.ones(20, int), {"dose": np.arange(20.0)}, endpoints).outcomes

    with pytest.raises(InputError, match=message):
        evaluate.check(outcomes, settings_of(evaluation={"treatment": column}))


@pytest.mark.parametrize("seed", range(40))
def test_any_small_cohort_gives_probabilities_and_falling_curves(seed):
    rng = np.random.default_rng(seed)
    n = rng.integers(6, 50)
    clusters = rng.choice([1, 2, 4], n, p=rng.dirichlet([2, 2, 2]))
    time = rng.integers(0, rng.choice([1, 3, 100]), n) * 1.0
    entry = np.floor(time * rng.random(n)) if seed % 3 == 0 else None
    clinical = {"x": rng.choice([0, 1, np.nan], n), "same": clusters, "drug": np.arange(n) % 2}
    outcome = FollowUp(time, rng.random(n) < rng.choice([0.1, 0.6, 1]), entry)
    subject = subject_of(clusters, clinical, {"OS": outcome}, covariates=["x", "same"][: seed % 4])

    found = compare_survival(subject, "OS", SETTINGS)
    given = pd.Series(clinical["drug"], name="drug").astype("category")
    found = Findings.merge([found, treatment_effects(subject, "OS", given, SETTINGS)])

    summary = found.to_parts()["summary"]
    assert all(0 <= (summary[key] or 0) <= 1 for key in summary if "p_value" in key)
    if "survival_curves" in found.tables:
        assert not found.tables["survival_curves"].groupby("cluster")["survival"].diff().gt(0).any()
