import numpy as np
import pandas as pd
import pytest

from raypipe.config.study import load_study
from raypipe.data.ingest import read_study
from raypipe.data.simulate import simulate
from raypipe.io.reference import CACHE_VARIABLE, MIRROR_VARIABLE


@pytest.fixture(autouse=True)
def no_downloads(tmp_path, monkeypatch):
    """An empty cache, and a mirror whose address fails before any connection is made."""
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "cache"))
    monkeypatch.setenv(MIRROR_VARIABLE, "offline://nowhere")


@pytest.fixture(scope="session")
def ingest():
    """Read a study given as keywords; a bare `assays` value is the expression."""

    def read(assays, *, pathways=False, network=False, **study):
        assays = assays if isinstance(assays, dict) else {"expression": assays}
        loaded = load_study({"assays": assays, **study})
        return read_study(loaded, needs_pathways=pathways, needs_network=network)

    return read


@pytest.fixture(scope="session")
def matrix():
    """Draw log values with the given features in rows and samples in columns."""

    def draw(features=30, samples=12, seed=0):
        if isinstance(features, int):
            features = [f"GENE{i:03}" for i in range(features)]
        if isinstance(samples, int):
            samples = [f"P{i:02}" for i in range(samples)]
        values = np.random.default_rng(seed).normal(8, 1, (len(features), len(samples))).round(4)
        return pd.DataFrame(values, pd.Index(features, name="gene"), samples)

    return draw


@pytest.fixture(scope="session")
def table_of():
    """Return an assay of an ingested study as a frame with features in rows."""

    def table(ingested, name="expression"):
        assay = ingested.cohort.assays[name]
        return pd.DataFrame(assay.values.T, assay.features, ingested.cohort.samples)

    return table


@pytest.fixture
def write(tmp_path):
    def save(name, text):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return save


@pytest.fixture(scope="session")
def simulation():
    return simulate(n_samples=90, n_subtypes=3, n_pathways=20, seed=1)
