from pathlib import Path

import pytest

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


@pytest.fixture(scope="session")
def real_data():
    """The folder of public cohorts that lies beside the repository."""
    if not SHARED_DATA.is_dir():
        pytest.skip("the public cohorts in ../shared/data are absent")
    return SHARED_DATA
