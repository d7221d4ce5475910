"""Cancer subtypes from multi-omics cohorts."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from raypipe.errors import InputError, RaypipeError

if TYPE_CHECKING:
    from raypipe.api import (
        check,
        cluster,
        demo,
        export,
        fetch,
        match,
        predict,
        prune,
        refresh,
        report,
        run,
    )
    from raypipe.pipeline.comparison import compare
    from raypipe.pipeline.result import Result, load, status

__all__ = [
    "InputError",
    "RaypipeError",
    "Result",
    "check",
    "cluster",
    "compare",
    "demo",
    "export",
    "fetch",
    "load",
    "match",
    "predict",
    "prune",
    "refresh",
    "report",
    "run",
    "status",
]
_ELSEWHERE = {"compare": "pipeline.comparison"} | dict.fromkeys(
    ("Result", "load", "status"), "pipeline.result"
)


def __getattr__(name: str) -> Any:
    # Loading on first use keeps pandas, torch and Ray out of `raypipe --help`.
    if name in __all__:
        return getattr(import_module(f"raypipe.{_ELSEWHERE.get(name, 'api')}"), name)
    raise AttributeError(f"module 'raypipe' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
