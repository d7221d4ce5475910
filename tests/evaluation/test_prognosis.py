import numpy as np

from raypipe.evaluation.prognosis import held_out_risks
from raypipe.stats.survival import FollowUp
from tests.support.planted import follow_up


def test_a_held_out_patient_shapes_no_other_patients_risk():
    rng = np.random.default_rng(0)
    factors, covariates = rng.normal(size=(100, 30)), rng.normal(size=(100, 2))
    outcome, held_out = follow_up(rng, factors[:, 0]), np.arange(100) < 20
    before = held_out_risks(factors, covariates, outcome, held_out, np.random.default_rng(1))
    changed = FollowUp(np.where(held_out, 1, outcome.time), outcome.event ^ held_out)
    factors[0], covariates[0] = 1e3, -1e3

    after = held_out_risks(factors, covariates, changed, held_out, np.random.default_rng(1))

    np.testing.assert_array_equal(after[:, 1:], before[:, 1:])
    assert np.corrcoef(before[0, 1:], factors[1:20, 0])[0, 1] > 0.7
