"""Other platforms, other mixes and other tissues."""

import numpy as np
import pandas as pd
import pytest

from raypipe.prediction import discriminant, query
from raypipe.prediction.exported import from_bytes, to_bytes
from tests.support.transfer import labelled, predicted, trained

GENES = [f"GENE{i:03}" for i in range(600)]
UNLIKE = "unlike the training cohort"


class Tumours:
    """Log levels with four programmes, three subtypes and two subgroups of the first."""

    def __init__(self, seed=0, effect=0.8):
        self.rng = rng = np.random.default_rng(seed)
        self.levels = np.random.default_rng(99).normal(8, 2, 600)
        marks = effect * rng.normal(size=(5, 600)) * (rng.random((5, 600)) < 0.2)
        self.shifts = {"1.1": marks[0] + marks[3], "1.2": marks[0] + marks[4], "2": marks[1]}
        self.shifts["3"], self.programmes = marks[2], rng.normal(0, 0.2, (4, 600))

    def draw(self, *sizes):
        groups = np.repeat(list(self.shifts), sizes)
        groups = pd.Series(groups, [f"P{i:03}" for i in range(len(groups))])
        values = self.levels + [self.shifts[group] for group in groups]
        values += self.rng.normal(size=(len(groups), 4)) @ self.programmes
        return pd.DataFrame(self.rng.normal(values, 0.6).T, GENES, groups.index), groups


def on_array(values):
    return 2 + 0.6 * values.add(np.random.default_rng(1).normal(0, 1, len(values)), axis=0)


def z_scores(values):
    return values.sub(values.mean(axis=1), axis=0).div(values.std(axis=1), axis=0)


def outcome(calls, groups):
    """Return the shares of samples with the right subtype, and with a wrong one."""
    right = (calls["cluster"].fillna(0) == groups.str[0].astype(int)[calls.index]).mean()
    return right, calls["cluster"].notna().mean() - right


def classifier_of(values, groups):
    return from_bytes(to_bytes(trained({"expression": values}, groups)), "file")


@pytest.fixture(scope="module")
def classifier():
    return classifier_of(*Tumours().draw(25, 25, 30, 30))


@pytest.fixture
def tumours():
    found = Tumours()
    found.rng = np.random.default_rng(7)
    return found


@pytest.mark.parametrize("scale", [on_array, z_scores, lambda values: 2 ** on_array(values)])
def test_a_cohort_on_any_scale_with_a_sixth_of_the_genes_is_called(classifier, tumours, scale):
    values, groups = tumours.draw(8, 8, 35, 15)

    tables = predicted(classifier, scale(values)[::6])

    assert outcome(tables["clusters"], groups)[0] >= 0.9
    assert tables["replication"]["replicated"].all()
    assert set(tables["template"]["feature"]) <= set(GENES[::6])


@pytest.mark.parametrize("sizes", [(0, 0, 40, 0), (2, 2, 0, 40)], ids=["one subtype", "90%"])
def test_the_mix_of_a_cohort_does_not_decide_its_calls(classifier, tumours, sizes):
    values, groups = tumours.draw(*sizes)

    levels, centred = (predicted(classifier, f(values))["clusters"] for f in (on_array, z_scores))

    assert outcome(levels, groups)[0] >= 0.9
    assert max(outcome(levels, groups)[1], outcome(centred, groups)[1]) <= 0.05
    assert set(centred["reason"].dropna()) <= {"uncertain mix", UNLIKE}


def test_z_scores_of_one_subtype_are_not_taken_for_the_runs_own(tumours):
    values, groups = tumours.draw(25, 25, 50, 0)
    classifier = classifier_of(z_scores(values), groups)
    values, groups = tumours.draw(0, 0, 40, 0)

    for n in (40, 12):
        calls = predicted(classifier, z_scores(values.iloc[:, :n]))["clusters"]
        assert outcome(calls, groups)[1] <= 0.05


def test_ratios_that_could_pass_for_the_runs_z_scores_are_calibrated_with_their_cohort(tumours):
    values, groups = tumours.draw(25, 25, 30, 30)
    classifier = classifier_of(z_scores(values), groups)
    values, groups = tumours.draw(10, 10, 20, 20)
    ratios = values.sub(tumours.levels, axis=0) * np.where(groups == "3", 0.7, 0.25)

    tables = predicted(classifier, ratios)

    assert set(tables["typicality"]["platform"]) == {"another, calibrated"}
    assert outcome(tables["clusters"], groups)[0] >= 0.9


def test_one_patient_on_another_platform_is_called_by_their_own_levels(classifier, tumours):
    values, groups = tumours.draw(3, 3, 4, 4)

    tables = predicted(classifier, on_array(values))

    alone = predicted(classifier, on_array(values).iloc[:, :1])["clusters"]
    assert outcome(tables["clusters"], groups)[0] >= 0.9
    assert set(tables["typicality"]["platform"]) == {"another, within the sample"}
    pd.testing.assert_frame_equal(alone, tables["clusters"][:1], atol=1e-5)


def test_a_sample_of_the_training_platform_keeps_its_call_among_foreign_ones(classifier, tumours):
    values, _ = tumours.draw(10, 10, 20, 20)
    own = values.iloc[:, ::12]

    mixed = predicted(classifier, own.join(on_array(values.drop(columns=own.columns))))["clusters"]

    alone = predicted(classifier, own)["clusters"]
    pd.testing.assert_frame_equal(alone, mixed.loc[alone.index], atol=1e-5)


def test_a_saved_calibration_keeps_its_doubt_about_the_mix(classifier, tumours):
    values = z_scores(tumours.draw(0, 0, 40, 0)[0])
    fitted = predicted(classifier, values, calibration="fit")

    saved = predicted(classifier, values.iloc[:, :5], calibration=fitted["calibration"])

    assert (fitted["clusters"]["reason"] == "uncertain mix").mean() > 0.5
    pd.testing.assert_frame_equal(saved["clusters"], fitted["clusters"][:5], atol=1e-4)


def test_subgroups_are_called_as_deep_as_the_features_allow(classifier, tumours):
    values, groups = tumours.draw(20, 20, 10, 10)
    same = tumours.shifts["1.1"] == tumours.shifts["1.2"]

    whole, blind = (predicted(classifier, part)["clusters"] for part in (values, values[same]))

    assert (whole["subgroup"] == groups).mean() >= 0.95
    assert outcome(blind, groups)[0] >= 0.95
    assert (blind["subgroup"][:40] == "1").mean() >= 0.9


@pytest.mark.parametrize("step", [1, 10, 30])
def test_stated_accuracy_and_confidence_hold_for_new_patients(step):
    weak = Tumours(effect=0.3)
    classifier = classifier_of(*weak.draw(35, 35, 70, 70))
    values, groups = weak.draw(70, 70, 140, 140)

    calls = predicted(classifier, values[::step])["clusters"].dropna(subset="closest")

    right = (calls["closest"] == groups.str[0].astype(int)[calls.index]).mean()
    if step == 30:
        assert calls.empty
    else:
        assert calls["accuracy"].mean() == pytest.approx(right, abs=0.1)
        assert calls["confidence"].mean() == pytest.approx(right, abs=0.1)


@pytest.mark.parametrize("scale", [lambda values: values, on_array, z_scores])
def test_another_tissue_and_shuffled_names_get_no_calls(classifier, tumours, scale):
    other = Tumours(seed=5)
    other.levels = other.levels + other.rng.normal(0, 3, 600) * (other.rng.random(600) < 0.3)
    shuffled = scale(tumours.draw(8, 8, 16, 16)[0]).set_axis(other.rng.permutation(GENES))

    for values in (scale(other.draw(8, 8, 16, 16)[0]), shuffled):
        assert set(predicted(classifier, values)["clusters"]["reason"]) == {UNLIKE}
    assert predicted(classifier, shuffled.iloc[:, :5])["clusters"]["cluster"].isna().all()


def test_programmes_that_all_tumours_share_do_not_vouch_for_the_tissue():
    ours = Tumours(effect=0.5)
    ours.programmes *= 3
    for position, name in enumerate(ours.shifts):  # The subtypes differ in the programmes too.
        ours.shifts[name] = ours.shifts[name] + 1.5 * ours.programmes[max(position, 1)]
    classifier = classifier_of(*ours.draw(35, 35, 70, 70))
    own, groups = ours.draw(15, 15, 30, 30)
    ours.shifts = dict.fromkeys(ours.shifts, np.zeros(600))
    ours.programmes *= 1.5

    same, other = (predicted(classifier, z_scores(v)) for v in (own, ours.draw(15, 15, 30, 30)[0]))

    assert outcome(same["clusters"], groups)[0] >= 0.9
    assert other["typicality"]["coexpression"].min() > 0.75
    assert set(other["clusters"]["reason"]) == {UNLIKE}


def test_subtypes_that_show_through_a_platforms_own_artefacts_are_called(classifier, tumours):
    tumours.programmes = tumours.rng.normal(0, 0.45, (4, 600))
    values, groups = tumours.draw(12, 12, 24, 24)

    tables = predicted(classifier, z_scores(values))

    assert tables["typicality"]["coexpression"].max() < 0.6
    assert outcome(tables["clusters"], groups)[0] >= 0.9


def test_a_lopsided_cohort_is_not_taken_for_the_class_in_its_tail(real_data):
    (old, classes), (new, truth) = (
        labelled(real_data, cohort, "truth") for cohort in ("glioma_nutt", "glioma_freije")
    )
    numbers = {"gbm": "1", "oligodendroglioma": "2"}
    truth = truth.map(numbers).dropna()  # 59 and 11

    tables = predicted(classifier_of(old, classes.map(numbers)), new[truth.index])

    assert "shift_if_2" not in tables["calibration"]
    right, wrong = outcome(tables["clusters"], truth)
    assert right >= 0.5 and wrong <= 0.25


@pytest.mark.parametrize("scale", [lambda values: values, on_array])
def test_the_size_of_the_blocks_changes_no_call(classifier, tumours, scale, monkeypatch):
    values = scale(tumours.draw(6, 6, 8, 8)[0])
    values.iloc[::3, ::4] = np.nan
    whole = predicted(classifier, values)["clusters"]

    for module in (discriminant, query):
        monkeypatch.setattr(module, "BLOCK", 5)

    pd.testing.assert_frame_equal(predicted(classifier, values)["clusters"], whole, atol=1e-4)


def test_numbers_may_skip_and_a_tiny_subtype_is_never_called_nor_kept(tumours):
    values, groups = tumours.draw(20, 1, 20, 2)
    groups = groups.replace({"2": "7", "3": "4"})

    classifier = classifier_of(values, groups)

    calls = predicted(classifier, values)["clusters"]
    assert set(calls["subgroup"].dropna()) == {"1", "7"}
    assert calls["probability_4"].max() == 0
    assert len(classifier.subtypes.statistics.centroids) == 2
    assert not classifier.subtypes.profiles[1].any()


def test_one_subtype_beside_a_tiny_one_still_gives_a_result(tumours):
    values, groups = tumours.draw(0, 0, 30, 2)

    classifier = classifier_of(values, groups)

    for scale in (lambda values: values, on_array):
        assert set(predicted(classifier, scale(values))["clusters"]["cluster"].dropna()) == {2}


def test_er_classes_replicate_on_an_array_and_a_random_partition_does_not(real_data):
    (old, classes), (new, truth) = (
        labelled(real_data, c, "er") for c in ("breast_expo", "breast_vdx")
    )
    numbers = {"neg": "1", "pos": "2"}
    shuffled = classes.set_axis(np.random.default_rng(0).permutation(classes.index))

    real, random = (predicted(classifier_of(old, c.map(numbers)), new) for c in (classes, shuffled))

    assert outcome(real["clusters"], truth.map(numbers))[0] >= 0.85
    assert real["replication"]["replicated"].all()
    assert not random["replication"]["replicated"].any()
