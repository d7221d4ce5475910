import pytest


@pytest.fixture
def no_tree(monkeypatch):
    """Examine no subgroups, in a test that reads none."""
    monkeypatch.setattr("raypipe.clustering.subgroups.MIN_EXAMINED", 10**9)
