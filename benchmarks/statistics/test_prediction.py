"""The classifier on public cohorts."""

from tests.support.transfer import golub


def test_golubs_test_set_is_called_by_its_training_set(real_data, tmp_path):
    (found,) = golub(real_data, tmp_path, protocol="quick")

    assert found["own scores"] < 1e-5
    assert found["called"] >= 0.75 * found["of"]
    assert found["leukaemia"] >= 0.9
