"""Short steps as tasks, so that they run at once and leave the stage's own process free."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from raypipe.execution.work import Work

Answer = TypeVar("Answer")


def in_tasks(
    work: Work, name: str, functions: Sequence[Callable[..., Answer]], *shared: Any
) -> list[Answer]:
    """Return ``function(*shared)`` for each function.

    The results are not saved, because that would take as long as to compute them again.
    """
    return replace(work, checkpoints=None).map(name, _call, shared, functions, stacked=False)


def in_task(work: Work, name: str, function: Callable[..., Answer], *arguments: Any) -> Answer:
    """Return ``function(*arguments)``, from one such task."""
    return in_tasks(work, name, [function], *arguments)[0]


def _call(shared: tuple[Any, ...], function: Callable[..., Answer], device: str) -> Answer:
    return function(*shared)
