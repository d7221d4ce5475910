"""How reading is shared out, so that nothing in its outcome depends on the timing."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from raypipe.io.audit import Audit

Answer = TypeVar("Answer")

Spread = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]
"""Like `map`, perhaps in other processes: the function, its items and its results are picklable."""

Together = Callable[[Sequence[Callable[[], Any]]], list[Any]]
"""Returns what each function returns, perhaps running them in threads."""


def in_turn(functions: Sequence[Callable[[], Answer]]) -> list[Answer]:
    """Return what each function returns, one after the other."""
    return [function() for function in functions]


def audited(
    together: Together,
    jobs: Mapping[str, Callable[[Audit], Answer]],
    audit: Audit,
    *,
    alone: Collection[str] = (),
) -> dict[str, Answer]:
    """Run the jobs `together`, with the audit and the first error that a plain loop would give.

    Those that share some state must run `alone`, and do so afterwards, in their order.
    """
    names, failed = list(jobs), list[int]()

    def attempt(name: str) -> tuple[Audit, Answer | Exception | None]:
        own, position = Audit(inputs=list(audit.inputs)), names.index(name)
        if min(failed, default=position) < position:
            return own, None
        try:
            return own, jobs[name](own)
        except Exception as error:
            failed.append(position)
            return own, error

    shared = [name for name in names if name not in alone]
    done = dict(zip(shared, together([partial(attempt, name) for name in shared]), strict=True))
    answers = {}
    for name in names:
        own, answers[name] = done[name] if name in done else (Audit(), jobs[name](audit))
        if isinstance(answer := answers[name], Exception):
            raise answer
        audit.extend(own)
    return answers
