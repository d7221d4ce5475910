"""How reading is shared out, so that nothing in its outcome depends on the timing."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

Answer = TypeVar("Answer")

Spread = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]
"""Like `map`, perhaps in other processes: the function, its items and its results are picklable."""

Together = Callable[[Sequence[Callable[[], Any]]], list[Any]]
"""Returns what each function returns, perhaps running them in threads."""


def in_turn(functions: Sequence[Callable[[], Answer]]) -> list[Answer]:
    """Return what each function returns, one after the other."""
    return [function() for function in functions]


def each(
    together: Together, job: Callable[[str], Answer], names: Iterable[str]
) -> dict[str, Answer]:
    """Return the job's answer for each name, or raise the error that a plain loop would."""
    names, errors = list(names), dict[int, Exception]()

    def attempt(position: int) -> Answer | None:
        try:
            return None if min([position, *errors]) < position else job(names[position])
        except Exception as error:
            errors[position] = error
            return None

    answers = together([partial(attempt, position) for position in range(len(names))])
    if errors:
        raise errors[min(errors)]
    return dict(zip(names, answers, strict=True))
