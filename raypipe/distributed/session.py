"""Join the cluster that the environment names, or start a private Ray on loopback."""

import logging
import os
import site
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import ray
from ray._private import ray_constants

from raypipe.errors import ClusterError, InputError
from raypipe.stages.hardware import ONE_THREAD

_QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}


@contextmanager
def ray_session(workers: int | None) -> Iterator[None]:
    """Keep this process connected to Ray. A connection that the caller made is left as it is."""
    if ray.is_initialized():
        yield
        return
    with ExitStack() as stack:
        stack.callback(ray.shutdown)
        # A job's entrypoint has RAY_ADDRESS set too.
        if address := os.environ.get("RAY_ADDRESS"):
            _join(address)
        else:
            stack.enter_context(_embedded(workers))
        yield


def embedded_environment(home: Path) -> dict[str, str]:
    """Prepare `home`, and return the environment in which Ray talks to this machine alone."""
    # Without this file a head asks three clouds' metadata addresses where it runs, and no setting
    # stops that.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    real_home = Path.home()
    kept = {
        "AWS_CONFIG_FILE": real_home / ".aws" / "config",
        "AWS_SHARED_CREDENTIALS_FILE": real_home / ".aws" / "credentials",
        "PYTHONUSERBASE": site.getuserbase(),
    }
    return {
        **{name: os.environ.get(name, str(path)) for name, path in kept.items()},
        **ONE_THREAD,
        "HOME": str(home),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Binds 127.0.0.1, on Linux too.
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_task_oom_retries": "3",
    }


@contextmanager
def _embedded(workers: int | None) -> Iterator[None]:
    with tempfile.TemporaryDirectory(prefix="raypipe-", ignore_cleanup_errors=True) as home:
        # Ray read the loopback switch on import. The caller gets its environment back after start.
        with (
            patch.dict(os.environ, embedded_environment(Path(home))),
            patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        ):
            ray.init("local", num_cpus=workers, include_dashboard=False, **_QUIET)
        try:
            yield
        finally:
            ray.shutdown()


def _join(address: str) -> None:
    if address.startswith(("ray://", "http://", "https://")) or address == "local":
        raise InputError(
            f"RAY_ADDRESS is {address}, but raypipe joins a cluster only from one of its nodes. "
            "Use `ray job submit`, set RAY_ADDRESS=auto on a node, or unset it to run here."
        )
    try:
        ray.init(address, **_QUIET)
    except (ConnectionError, ray.exceptions.RayError) as error:
        raise ClusterError(
            f"Cannot join the Ray cluster at RAY_ADDRESS={address}: {error}"
        ) from error
