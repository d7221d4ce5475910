"""The checks in this folder have the fixtures of the tests."""

from tests.conftest import (  # noqa: F401
    _no_downloads,
    _no_outside_cluster,
    _one_thread,
    cluster,
    real_data,
    s3_server,
    s3_uri,
)
