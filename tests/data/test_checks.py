import numpy as np
import pandas as pd
import pytest
from scipy.optimize import linear_sum_assignment

from raypipe.data.checks import _agreement, _cheapest_matching, _check_neighbours, _Components
from raypipe.errors import InputError
from raypipe.io.audit import Audit
from raypipe.notes import note


@pytest.fixture
def warnings_with(simulation, ingest):
    def read(clinical=simulation.clinical, **assays):
        study = simulation.study() | {"clinical": clinical}
        audit = ingest(**study | {"assays": simulation.assays | assays}).audit
        return list(map(str, audit.warnings))

    return read


def test_a_sound_cohort_draws_no_warning(warnings_with):
    assert warnings_with() == []


@pytest.mark.parametrize(
    ("name", "shift", "start"), [("methylation", 1, 0), ("mirna", -2, 0), ("mirna", 1, 40)]
)
def test_shifted_names_are_blamed_on_their_assay(simulation, warnings_with, name, shift, start):
    frame = simulation.assays[name]
    names = [*frame.columns[:start], *np.roll(frame.columns[start:], shift)]

    warning, remedy = warnings_with(**{name: frame.set_axis(names, axis=1)})

    assert warning.startswith(f"The sample names of {name} look shifted by {abs(shift)}")
    assert remedy.startswith(f"{name} is not used to find the subtypes")


def test_a_swap_names_both_samples_and_the_assay(simulation, warnings_with):
    a, b = simulation.clinical.drop_duplicates("subtype").index[:2]
    swapped = simulation.methylation.rename(columns={a: b, b: a})

    (warning,) = warnings_with(methylation=swapped)

    assert "swapped in methylation," in warning
    assert f"{a}, {b}" in warning


def test_names_in_random_order_are_reported(simulation, warnings_with):
    frame = simulation.methylation
    mixed = frame.set_axis(np.random.default_rng(0).permutation(frame.columns), axis=1)

    (warning,) = warnings_with(methylation=mixed)

    assert "methylation show no likeness" in warning


def test_agreement_is_a_standard_score_for_unrelated_assays():
    rng = np.random.default_rng(0)

    scores = [
        _agreement(*(_Components(np.arange(48), x) for x in rng.normal(size=(2, 48, 8))))
        for _ in range(300)
    ]

    assert np.mean(scores) == pytest.approx(0, abs=0.2)
    assert np.std(scores) == pytest.approx(1, abs=0.15)


def test_duplicates_and_outliers_are_named(simulation, ingest):
    rng = np.random.default_rng(0)
    counts = simulation.expression
    frame = counts.assign(P91=rng.poisson(counts["P05"]), P92=rng.permutation(counts["P06"]))

    duplicates, outliers = map(str, ingest(frame).audit.warnings)

    assert "duplicates: P05 and P91." in duplicates
    assert "far from all others: P92." in outliers


def test_a_large_cohort_shows_its_duplicates_and_outliers_but_not_its_rare_subtype():
    rng, audit = np.random.default_rng(0), Audit()
    scores = rng.standard_normal((6_000, 100), np.float32)
    scores[:20] = scores[-20:] + rng.normal(0, 0.25, (20, 100))
    scores[100:130] += 3
    scores[200] *= 3

    _check_neighbours("expression", pd.DataFrame(scores).rename(str), audit)

    duplicates, outliers = audit.warnings
    assert duplicates.fields["n"] == 20
    assert outliers.fields["samples"] == ["200"]


def test_the_shortcut_to_a_matching_gives_scipys():
    rng, in_order = np.random.default_rng(0), 0
    for bonus in np.linspace(0, 5, 60):
        cost = rng.normal(size=(12, 12)) - bonus * np.eye(12)
        expected = linear_sum_assignment(cost)[1]
        np.testing.assert_array_equal(_cheapest_matching(cost), expected)
        in_order += (expected == np.arange(12)).all()
    assert 10 < in_order < 50


def test_an_assay_that_copies_another_is_named(simulation, ingest):
    logs = np.log(simulation.expression[:100] + 1)
    renamed = logs.set_axis([f"protein{i}" for i in range(100)])

    noisy = renamed + np.random.default_rng(0).normal(0, 0.1, renamed.shape)

    (warning,) = ingest({"expression": simulation.expression, "protein": noisy}).audit.warnings

    assert "expression and protein measure nearly the same" in str(warning)
    twice = ingest({"expression": 2 * logs + 1, "protein": renamed})
    assert "expression and protein hold the same measurements" in str(twice.audit.warnings[0])
    assert [assay.discovery.any() for assay in twice.cohort.assays.values()] == [True, False]


@pytest.mark.parametrize("jitter", [0, 1e-4])
def test_a_cohort_of_copies_is_refused(matrix, ingest, jitter):
    frame = jitter * matrix(50, 30) + matrix(50, 3, seed=1).to_numpy()[:, [0] * 28 + [1, 2]]

    with pytest.raises(InputError, match="In expression, 28 samples are identical or nearly so"):
        ingest(frame)


def test_wrongly_recorded_sex_is_named(simulation, warnings_with):
    clinical = simulation.clinical.copy()
    clinical.loc["P07", "sex"] = {"male": "F", "female": "M"}[clinical.loc["P07", "sex"]]

    (warning,) = warnings_with(clinical)

    assert "signal in expression: P07." in warning


def test_names_cannot_steer_the_terminal():
    audit = Audit()
    audit.drop(["\x1b[2J\n"], note("sentence", text="odd"))

    assert audit.lines() == ["Dropped", r"  1 sample(s), odd: \x1b[2J\n."]
