"""How a stage spreads its work, without knowing whether Ray or a plain loop does it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Any, Protocol, TypeVar, get_type_hints

from threadpoolctl import threadpool_limits

from raypipe.errors import InputError
from raypipe.storage.artifacts import Checkpoints
from raypipe.storage.records import from_parts, to_parts

ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
"""The environment that limits libraries yet to be loaded."""


@contextmanager
def one_thread() -> Iterator[None]:
    """Limit torch and BLAS for a while, in a process that is not ours to change for good."""
    import torch

    import_module("scipy.linalg")  # It has a BLAS of its own, which must be loaded to be limited.
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with threadpool_limits(1):
            yield
    finally:
        torch.set_num_threads(before)


def torch_device(wanted: str) -> str:
    """Return the device for the setting `wanted`: auto, cpu or gpu."""
    if wanted == "cpu":
        return "cpu"
    import torch

    if torch.cuda.is_available():
        return "cuda"
    if wanted == "gpu":
        raise InputError(
            "`device: gpu` is set, but torch finds no CUDA device. Install torch's CUDA build on a "
            "machine with a GPU, or set `device: auto`."
        )
    return "cpu"


Result = dict[str, Any]
"""Named arrays and JSON values."""

Shared = TypeVar("Shared")
Item = TypeVar("Item")
Answer = TypeVar("Answer")

Task = Callable[[Any, Any, str], Any]
"""A module-level function of what all items share, one item and a torch device's name."""

Step = Callable[[Any, Any, Result | None, "Work"], Result]
"""One round of a search, which fans its fits out and sets ``round`` and ``done`` in its result.

Its arguments are what all items share, one item, the last round's result and where to do the fits.
"""

Receiver = Callable[[int, Any], None]
"""Takes an item's position and its result."""

Searches = Mapping[int, tuple[Any, Result | None]]
"""By position, each search's item and its last result, if it has had a round."""

Progress = Callable[[str, int, int], None]
"""Takes the name of a piece of work, and its finished and total items."""


class Engine(Protocol):
    """Runs functions over items, in any order and possibly more than once."""

    def map(
        self, task: Task, shared: Any, items: Mapping[int, Any], receive: Receiver, *, stacked: bool
    ) -> None:
        """Hand `receive` the result of every item. Only `stacked` work may go to a GPU."""

    def search(self, step: Step, shared: Any, items: Searches, receive: Receiver) -> None:
        """Step every item on from its last result until it is done, handing over each round."""


@dataclass(frozen=True)
class InlineEngine:
    """A plain loop in this process."""

    device: str = "cpu"

    def map(
        self, task: Task, shared: Any, items: Mapping[int, Any], receive: Receiver, *, stacked: bool
    ) -> None:
        for position, item in items.items():
            receive(position, task(shared, item, self.device if stacked else "cpu"))

    def search(self, step: Step, shared: Any, items: Searches, receive: Receiver) -> None:
        for position, (item, state) in items.items():
            while state is None or not state["done"]:
                state = step(shared, item, state, Work(self))
                receive(position, state)


@dataclass(frozen=True)
class Work:
    """An engine whose results are saved as they arrive, so that none is computed twice.

    ``Work()`` is a plain loop that saves nothing, for work nested in a task. Each call's `name` is
    shown beside its progress bar, and must be unique within the stage.
    """

    engine: Engine = field(default_factory=InlineEngine)
    checkpoints: Checkpoints | None = None
    progress: Progress = lambda name, done, total: None
    prefix: str = ""

    def under(self, title: str) -> "Work":
        """Return the same, with `title` before every name, so that a piece can be done twice."""
        return replace(self, prefix=f"{self.prefix}{title} ")

    def map(
        self,
        name: str,
        task: Callable[[Shared, Item, str], Answer],
        shared: Shared,
        items: Sequence[Item],
        *,
        stacked: bool = True,
    ) -> list[Answer]:
        """Return ``task(shared, item, device)`` for every item, in order.

        A task returns a record or a named tuple of arrays and JSON values, and is annotated so.
        """
        name = self.prefix + name
        results: dict[int, Answer] = {
            position: from_parts(get_type_hints(task)["return"], parts)
            for position, parts in self._saved(name).items()
        }

        def receive(position: int, result: Answer) -> None:
            self._save(name, position, to_parts(result))
            results[position] = result
            self.progress(name, len(results), len(items))

        self.progress(name, len(results), len(items))
        if todo := {i: item for i, item in enumerate(items) if i not in results}:
            self.engine.map(task, shared, todo, receive, stacked=stacked)
        return [results[i] for i in range(len(items))]

    def search(
        self,
        name: str,
        step: Step,
        shared: Any,
        items: Sequence[Any],
        *,
        rounds: int,
    ) -> list[Result]:
        """Return every item's last result, after at most `rounds` steps each."""
        name = self.prefix + name
        states = self._saved(name)

        def report() -> None:
            done = sum(rounds if state["done"] else state["round"] for state in states.values())
            self.progress(name, done, rounds * len(items))

        def receive(position: int, state: Result) -> None:
            self._save(name, position, state)
            states[position] = state
            report()

        report()
        finished = {i for i, state in states.items() if state["done"]}
        if todo := {i: (item, states.get(i)) for i, item in enumerate(items) if i not in finished}:
            self.engine.search(step, shared, todo, receive)
        return [states[i] for i in range(len(items))]

    def _saved(self, name: str) -> dict[int, Result]:
        return self.checkpoints.read(name) if self.checkpoints else {}

    def _save(self, name: str, position: int, result: Result) -> None:
        if self.checkpoints:
            self.checkpoints.write(name, position, result)
