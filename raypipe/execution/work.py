"""How a stage spreads its work, without knowing whether Ray or a plain loop does it."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Any, NamedTuple, Protocol, TypeVar, get_type_hints

from threadpoolctl import threadpool_limits

from raypipe.errors import InputError
from raypipe.storage.artifacts import Checkpoints
from raypipe.storage.records import from_parts, to_parts

ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
"""The environment that limits libraries yet to be loaded."""

_WRITERS = 8

Shared = TypeVar("Shared")
Item = TypeVar("Item")
Answer = TypeVar("Answer")

Task = Callable[[Any, Any, str], Any]
"""A module-level function of what all items share, one item and a torch device's name."""

RoundTask = Callable[[Any, Any, "Work"], Any]
"""A module-level function of what all searches share, a round's proposals and where to fit them."""

Receiver = Callable[[int, Any], None]
"""Takes an item's position and its result."""

Progress = Callable[[str, int, int], None]
"""Takes the name of a piece of work, and its finished and total items."""


def unreported(name: str, done: int, total: int) -> None:
    """The `Progress` of work that nobody watches."""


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

    fault = "finds no CUDA device"
    if torch.cuda.is_available():
        try:  # torch also calls a card available that is too old for its kernels.
            (torch.ones(2, 2, device="cuda") @ torch.ones(2, device="cuda")).cpu()
        except RuntimeError as error:
            fault = f"cannot compute on this GPU ({str(error).splitlines()[0]})"
        else:
            return "cuda"
    if wanted == "gpu":
        raise InputError(
            f"`device: gpu` is set, but torch {fault}. Install a CUDA build of torch that supports "
            "the machine's GPU and its driver, or set `device: auto`."
        )
    return "cpu"


class Search(NamedTuple):
    """A chain of `rounds`, each proposed from the `results` of those before it."""

    propose: Callable[[Sequence[Any]], object]
    rounds: int
    results: list[Any]

    @property
    def done(self) -> bool:
        """Whether every round has its result."""
        return len(self.results) == self.rounds

    def next(self) -> object:
        """Return the proposals of the next round."""
        return self.propose(self.results)


class Engine(Protocol):
    """Runs functions over items, in any order and possibly more than once."""

    @property
    def device(self) -> str:
        """Where every stacked task runs: cpu or cuda."""

    def map(
        self, task: Task, shared: Any, items: Mapping[int, Any], receive: Receiver, *, stacked: bool
    ) -> None:
        """Hand `receive` the result of every item. Only `stacked` work may go to a GPU."""

    def search(
        self, evaluate: RoundTask, shared: Any, searches: Mapping[int, Search], receive: Receiver
    ) -> None:
        """Hand `receive` the result of every round, which it adds to that search's results."""

    def together(self, functions: Sequence[Callable[[], Answer]]) -> list[Answer]:
        """Return what each function returns, running them at once if that can save time."""

    def spread(self, function: Callable[[Item], Answer], items: Iterable[Item]) -> Iterator[Answer]:
        """Like the built-in `map`, for items that are too large to hold all at once."""


@dataclass(frozen=True)
class InlineEngine:
    """A plain loop in this process."""

    device: str = "cpu"

    def map(
        self, task: Task, shared: Any, items: Mapping[int, Any], receive: Receiver, *, stacked: bool
    ) -> None:
        for position, item in items.items():
            receive(position, task(shared, item, self.device if stacked else "cpu"))

    def search(
        self, evaluate: RoundTask, shared: Any, searches: Mapping[int, Search], receive: Receiver
    ) -> None:
        for position, search in searches.items():
            while not search.done:
                receive(position, evaluate(shared, search.next(), Work(self)))

    def together(self, functions: Sequence[Callable[[], Answer]]) -> list[Answer]:
        return [function() for function in functions]

    @property
    def spread(self) -> Any:
        return map  # Readers know it, and do not pack their blocks for a journey.


@dataclass(frozen=True)
class Work:
    """An engine whose results are saved as they arrive, so that none is computed twice.

    ``Work()`` is a plain loop that saves nothing, for work nested in a task. Each call's `name` is
    shown beside its progress bar, and must be unique within the stage.
    """

    engine: Engine = field(default_factory=InlineEngine)
    checkpoints: Checkpoints | None = None
    progress: Progress = unreported
    prefix: str = ""

    @property
    def device(self) -> str:
        """Where every stacked task will run, cpu or cuda, so that stacks can be sized for it."""
        return self.engine.device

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
        results: dict[int, Answer] = self._saved(name, task)
        self.progress(name, len(results), len(items))
        if todo := {i: item for i, item in enumerate(items) if i not in results}:
            with self._saving(name) as save:

                def receive(position: int, result: Answer) -> None:
                    save(position, result)
                    results[position] = result
                    self.progress(name, len(results), len(items))

                self.engine.map(task, shared, todo, receive, stacked=stacked)
        return [results[i] for i in range(len(items))]

    def calls(
        self, name: str, functions: Sequence[Callable[..., Answer]], *shared: Any
    ) -> list[Answer]:
        """Return ``function(*shared)`` for each module-level function or partial, from tasks.

        This is for steps too short to be worth saving, so they may return anything, such as tables.
        """
        return replace(self, checkpoints=None).map(name, _call, shared, functions, stacked=False)

    def call(self, name: str, function: Callable[..., Answer], *arguments: Any) -> Answer:
        """Return ``function(*arguments)``, from one such task."""
        return self.calls(name, [function], *arguments)[0]

    def search(
        self,
        name: str,
        evaluate: Callable[[Shared, Item, "Work"], Answer],
        shared: Shared,
        proposers: Sequence[Callable[[Sequence[Answer]], Item]],
        *,
        rounds: int,
    ) -> list[list[Answer]]:
        """Run a search for each proposer, and return the results of each one's `rounds`.

        A proposer takes its search's results so far and returns the next round's proposals. The
        round's result is ``evaluate(shared, proposals, work)``, typed as that of a task is.
        """
        name = self.prefix + name
        saved = self._saved(name, evaluate)
        searches = [Search(propose, rounds, []) for propose in proposers]
        for i, search in enumerate(searches):
            while not search.done and (slot := i * rounds + len(search.results)) in saved:
                search.results.append(saved[slot])

        def report() -> None:
            self.progress(name, sum(len(one.results) for one in searches), rounds * len(searches))

        report()
        if todo := {i: search for i, search in enumerate(searches) if not search.done}:
            with self._saving(name) as save:

                def receive(position: int, result: Answer) -> None:
                    save(position * rounds + len(searches[position].results), result)
                    searches[position].results.append(result)
                    report()

                self.engine.search(evaluate, shared, todo, receive)
        return [search.results for search in searches]

    def together(self, functions: Sequence[Callable[[], Answer]]) -> list[Answer]:
        """Return what each function returns. On a cluster they run at once, in threads.

        They are for independent pieces of a stage that spread work of their own, under different
        names, so that none waits for another's last task.
        """
        return self.engine.together(functions)

    def _on_device(self, name: str) -> str:
        # Stacks are cut, and round, differently on each kind of device.
        return f"{name} on {self.device}"

    def _saved(self, name: str, function: Callable[..., Answer]) -> dict[int, Answer]:
        saved = self.checkpoints.read(self._on_device(name)) if self.checkpoints else {}
        return {
            position: from_parts(get_type_hints(function)["return"], parts)
            for position, parts in saved.items()
        }

    @contextmanager
    def _saving(self, name: str) -> Iterator[Receiver]:
        """Yield a function that saves a result in the background, so that no task waits for it."""
        name, writes = self._on_device(name), deque[Future[None]]()

        def save(position: int, result: object) -> None:
            while writes and writes[0].done():
                writes.popleft().result()  # Storage that fails ends the work now, not at its end.
            if self.checkpoints:
                writes.append(pool.submit(self.checkpoints.write, name, position, to_parts(result)))

        with ThreadPoolExecutor(_WRITERS) as pool:
            yield save
        for write in writes:
            write.result()


def _call(shared: tuple[Any, ...], function: Callable[..., Answer], device: str) -> Answer:
    return function(*shared)
