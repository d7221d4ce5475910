"""The classifier on public cohorts."""

import pytest

from tests.conftest import SHARED_DATA
from tests.support.transfer import golub


@pytest.mark.skipif(not SHARED_DATA.is_dir(), reason="the cohorts in ../shared/data are absent")
def test_golubs_test_set_is_called_by_its_training_set(tmp_path):
    (found,) = golub(SHARED_DATA, tmp_path, protocol="quick")

    assert found["own scores"] < 1e-5
    assert found["called"] >= 0.75 * found["of"]
    assert found["leukaemia"] >= 0.9
