import numpy as np
import pytest

from raypipe.embedding.interface import Interval, ask
from raypipe.execution.work import Work
from raypipe.storage.artifacts import Checkpoints
from raypipe.storage.location import Location


def test_finished_tasks_are_not_redone_but_damaged_ones_are(tmp_path):
    work, calls = Work(checkpoints=Checkpoints(Location.of(tmp_path), "tasks")), []

    def square(failing, item, device):
        calls.append(item)
        if item == failing:
            raise MemoryError
        return {"square": np.array([item**2])}

    with pytest.raises(MemoryError):
        work.map("squares", square, 3, range(5))
    damaged = next(tmp_path.rglob("1.parquet"))
    damaged.write_bytes(damaged.read_bytes()[:-9])
    results = work.map("squares", square, None, range(5))

    assert calls == [0, 1, 2, 3, 1, 3, 4]
    assert [result["square"][0] for result in results] == [0, 1, 4, 9, 16]


def test_a_search_resumes_from_its_last_round(tmp_path):
    work, calls = Work(checkpoints=Checkpoints(Location.of(tmp_path), "tasks")), []

    def count(failing, item, state, _):
        now = (state or {"round": 0})["round"] + 1
        calls.append((item, now))
        if (item, now) == failing:
            raise MemoryError
        return {"round": now, "done": now == 2}

    with pytest.raises(MemoryError):
        work.search("counting", count, ("b", 2), "ab", rounds=2)
    states = work.search("counting", count, None, "ab", rounds=2)

    assert calls == [("a", 1), ("a", 2), ("b", 1), ("b", 2), ("b", 2)]
    assert states == [{"round": 2, "done": True}] * 2


def test_proposals_follow_the_history_and_nothing_else():
    space = {"x": Interval(0.0, 1.0)}
    history = [{"x": x, "loss": abs(x - 0.2)} for x in np.linspace(0, 1, 30).tolist()]
    history[-1]["loss"] = float("nan")

    proposals = ask(space, history, 5, seed=1)

    assert proposals == ask(space, history, 5, seed=1)
    assert len({point["x"] for point in proposals}) == 5
    assert np.median([abs(point["x"] - 0.2) for point in proposals]) < 0.15
