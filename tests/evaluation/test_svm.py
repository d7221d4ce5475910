import numpy as np
import pytest
from sklearn.metrics import roc_auc_score
from sklearn.svm import LinearSVC

from raypipe.evaluation.labels import COSTS, class_aucs, held_out_decisions, linear_svm
from raypipe.stats.scaling import stratified_folds
from tests.support.planted import planted


def test_aucs_agree_with_scikit_learn():
    rng = np.random.default_rng(0)
    classes, decisions = rng.integers(3, size=50), rng.integers(6, size=(50, 3))
    expected = [roc_auc_score(classes == c, decisions[:, c]) for c in range(3)]

    np.testing.assert_allclose(class_aucs(decisions, classes), expected)


def test_folds_hold_each_sample_once_and_spread_each_class():
    classes = np.repeat([0, 1, 2], [23, 5, 1])

    folds = stratified_folds(classes, 5, np.random.default_rng(0))

    assert (folds.sum(axis=0) == 1).all()
    assert (np.ptp(folds @ np.eye(3)[classes], axis=0) <= 1).all()


def test_held_out_labels_change_no_decision():
    classes, held_out = np.arange(60) % 3, np.arange(60) < 15
    features = planted(np.random.default_rng(0), classes, 20, 1)

    honest, altered = (
        held_out_decisions(features, given, held_out, inner_folds=3, rng=np.random.default_rng(1))
        for given in (classes, np.where(held_out, 0, classes))
    )

    np.testing.assert_array_equal(honest, altered)
    assert (honest.argmax(axis=1) == classes[held_out]).all()


def test_a_large_cohort_is_tuned_on_a_sample_that_keeps_its_rare_class():
    classes, held_out = np.repeat([0, 1, 2], [900, 900, 6]), np.arange(1806) % 3 == 0
    rng = np.random.default_rng(0)

    decisions = held_out_decisions(
        planted(rng, classes, 20, 1), classes, held_out, inner_folds=3, rng=rng
    )

    assert class_aucs(decisions, classes[held_out]).min() > 0.95


@pytest.mark.parametrize(("n", "width", "effect"), [(30, 50, 1), (60, 40, 0.1), (200, 8, 3)])
def test_the_machines_are_those_of_scikit_learn(n, width, effect):
    classes = np.arange(n) % 3
    features = planted(np.random.default_rng(0), classes, width, effect)

    found = linear_svm(features, np.where(classes == np.arange(3)[:, None], 1.0, -1.0), COSTS)

    for weights, cost in zip(found, COSTS, strict=True):
        svm = LinearSVC(C=cost, dual=False, tol=1e-10).fit(features, classes)
        np.testing.assert_allclose(weights, np.column_stack([svm.coef_, svm.intercept_]), 0, 1e-4)
