import compileall
import gc
import os
import shutil
import uuid
from pathlib import Path

import pytest
import s3fs

import raypipe
from raypipe.data.simulate import simulate
from raypipe.execution import GARBAGE_THRESHOLD
from raypipe.execution.work import one_thread
from raypipe.io.reference import CACHE_VARIABLE, MIRROR_VARIABLE
from tests.support.s3 import S3Server

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


def pytest_configure():
    os.environ.update(RAY_worker_niceness="0")  # Or the other tests starve Ray's workers.
    gc.set_threshold(GARBAGE_THRESHOLD)
    # Hundreds of processes import the package, and PYTHONDONTWRITEBYTECODE may be set.
    compileall.compile_dir(Path(raypipe.__file__).parent, quiet=2)


def pytest_collection_modifyitems(items):
    """Start the long files first, so that the short ones fill the gaps."""
    items.sort(key=lambda item: not item.get_closest_marker("ray"))


@pytest.fixture
def cluster():
    from tests.support.cluster import Cluster

    nodes = Cluster()
    yield nodes
    nodes.stop()


@pytest.fixture(scope="session")
def real_data():
    """The folder of public cohorts that lies beside the repository."""
    if not SHARED_DATA.is_dir():
        pytest.skip("the public cohorts in ../shared/data are absent")
    return SHARED_DATA


@pytest.fixture(scope="session", autouse=True)
def _one_thread():
    with one_thread():
        yield


@pytest.fixture(scope="session", autouse=True)
def _no_downloads(tmp_path_factory):
    """An empty cache, and a mirror whose address fails before any connection is made."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(CACHE_VARIABLE, str(tmp_path_factory.mktemp("cache")))
        patch.setenv(MIRROR_VARIABLE, "offline://nowhere")
        yield


@pytest.fixture(autouse=True)
def _no_outside_cluster(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS (`weed`) is not installed, so there is no S3 server to test against")
    server = S3Server(tmp_path_factory.mktemp("s3"))
    try:
        server.start()
        yield server
    finally:
        server.stop()


@pytest.fixture
def s3_uri(s3_server, monkeypatch):
    """An empty prefix on the S3 server, with this process set up to reach it."""
    for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL_S3"):
        monkeypatch.delenv(name, raising=False)
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    s3fs.S3FileSystem.clear_instance_cache()
    return f"s3://cohorts/{uuid.uuid4().hex}"


@pytest.fixture(params=["folder", "s3"])
def any_uri(request, tmp_path):
    base = request.getfixturevalue("s3_uri") if request.param == "s3" else tmp_path
    return f"{base}/out [1] é"


@pytest.fixture(scope="session")
def small_simulation():
    """Subtypes so weak that the labels would show any change in the computation."""
    return simulate(n_samples=80, n_subtypes=3, n_pathways=26, separation=3, seed=11)


@pytest.fixture(scope="session")
def small_study(small_simulation, tmp_path_factory):
    return small_simulation.write(tmp_path_factory.mktemp("study"))


@pytest.fixture(scope="session")
def brief():
    """The default protocol with all its steps, each shortened."""
    return {
        "pathme.evaluations": 12,
        "pathme.max_epochs": 4,
        "maui.max_epochs": 10,
        "maui.evaluations": 2,
        "k_max": 4,
        "permutations": 49,
        "evaluation.repeats": 1,
        "evaluation.permutations": 199,
    }


@pytest.fixture(scope="session")
def undisturbed(small_study, brief, tmp_path_factory):
    """The inline result that every other way of running `small_study` must equal."""
    out = tmp_path_factory.mktemp("undisturbed")
    return raypipe.run(small_study, out, quiet=True, engine="inline", **brief)
