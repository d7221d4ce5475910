"""Cancer subtypes from multi-omics cohorts."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from raypipe.errors import InputError, RaypipeError

if TYPE_CHECKING:
    from raypipe.pipeline.commands import check, cluster, demo, match, run
    from raypipe.pipeline.result import Result, load, status

__all__ = [
    "InputError",
    "RaypipeError",
    "Result",
    "check",
    "cluster",
    "demo",
    "load",
    "match",
    "run",
    "status",
]


def __getattr__(name: str) -> Any:
    # Loading on first use keeps pandas, torch and Ray out of `raypipe --help`.
    if name not in __all__:
        raise AttributeError(f"module 'raypipe' has no attribute {name!r}")
    module = "result" if name in ("Result", "load", "status") else "commands"
    return getattr(import_module(f"raypipe.pipeline.{module}"), name)


def __dir__() -> list[str]:
    return __all__
