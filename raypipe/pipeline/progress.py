"""Progress bars for the terminal, and the same facts for `raypipe status`."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TaskID,
    TextColumn,
    TimeElapsedColumn,
)

from raypipe.stages import work
from raypipe.storage.status import StatusWriter


def progress_bars(console: Console) -> Progress:
    """Return the display, to be entered while it is in use."""
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn())
    return Progress(*columns, TimeElapsedColumn(), console=console, refresh_per_second=4)


@contextmanager
def tracked(stage: str, bars: Progress, status: StatusWriter) -> Iterator[work.Progress]:
    """Yield the function through which a stage reports the finished items of its work."""
    started, whole = time.perf_counter(), bars.add_task(stage, total=1)
    rows: dict[str, TaskID] = {}
    counts: dict[str, tuple[int, int]] = {}

    def report(name: str, done: int, total: int) -> None:
        if name not in rows:
            rows[name] = bars.add_task(f"  {name}", total=total)
        bars.update(rows[name], completed=done, total=total)
        counts[name] = (done, total)
        status.update(stage, work=counts, seconds=time.perf_counter() - started)

    status.update(stage, state="running")
    if not bars.console.is_terminal and not bars.console.is_jupyter:
        bars.console.print(f"{stage}: started")  # A job's log shows no bars until the end.
    state = "stopped"
    try:
        yield report
        state = "finished"
        bars.update(whole, completed=1)
    finally:
        status.update(stage, state=state, seconds=time.perf_counter() - started)
