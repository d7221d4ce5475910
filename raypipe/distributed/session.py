"""Join the cluster that the environment names, or start a private Ray on loopback."""

import logging
import os
import secrets
import site
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import ray
from ray._private import ray_constants
from ray._raylet import AuthenticationTokenLoader

from raypipe.errors import ClusterError, InputError
from raypipe.stages.hardware import ONE_THREAD

_QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}


@contextmanager
def ray_session(workers: int | None) -> Iterator[None]:
    """Keep this process connected to Ray. A connection that the caller made is left as it is."""
    if ray.is_initialized():
        yield
        return
    address = os.environ.get("RAY_ADDRESS")  # A job's entrypoint has it set too.
    with tempfile.TemporaryDirectory(prefix="raypipe-", ignore_cleanup_errors=True) as home:
        # Ray keeps the first token that a process reads, which may be another cluster's.
        AuthenticationTokenLoader.instance().reset_cache()
        try:
            if address:
                _join(address)
            else:
                _start(Path(home), workers)
            yield
        finally:
            ray.shutdown()
            AuthenticationTokenLoader.instance().reset_cache()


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
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_task_oom_retries": "3",
    }


def _start(home: Path, workers: int | None) -> None:
    # Ray read the loopback switch on import. The caller gets its environment back after the start.
    with (
        patch.dict(os.environ, embedded_environment(home)),
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
    ):
        ray.init("local", num_cpus=workers, include_dashboard=False, **_QUIET)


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
