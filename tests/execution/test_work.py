import copy
import pickle
import threading
from typing import NamedTuple

import numpy as np
import pytest
import torch

from raypipe.errors import InputError, StorageError
from raypipe.execution.ray.parcels import pack, unpack
from raypipe.execution.work import InlineEngine, Work, torch_device
from raypipe.storage.artifacts import Checkpoints
from raypipe.storage.location import Location


class Number(NamedTuple):
    value: np.ndarray


def test_finished_tasks_are_not_redone_but_damaged_ones_are(tmp_path):
    work, calls = Work(checkpoints=Checkpoints(Location.of(tmp_path), "tasks")), []

    def square(failing, item, device) -> Number:
        calls.append(item)
        if item == failing:
            raise MemoryError
        return Number(np.array([item**2]))

    with pytest.raises(MemoryError):
        work.map("squares", square, 3, range(5))
    damaged = next(tmp_path.rglob("1.parquet"))
    damaged.write_bytes(damaged.read_bytes()[:-9])
    results = work.map("squares", square, None, range(5))

    assert calls == [0, 1, 2, 3, 1, 3, 4]
    assert [result.value[0] for result in results] == [0, 1, 4, 9, 16]


def test_a_search_resumes_from_its_last_round(tmp_path):
    work, calls = Work(checkpoints=Checkpoints(Location.of(tmp_path), "tasks")), []

    def double(failing, proposal, _) -> Number:
        calls.append(proposal)
        if proposal == failing:
            raise MemoryError
        return Number(np.array(2 * proposal))

    proposers = [lambda done, n=n: int(done[-1].value) if done else n for n in (1, 5)]

    with pytest.raises(MemoryError):
        work.search("doubling", double, 10, proposers, rounds=2)
    rounds = work.search("doubling", double, None, proposers, rounds=2)

    assert calls == [1, 2, 5, 10, 10]
    assert [[int(one.value) for one in search] for search in rounds] == [[2, 4], [10, 20]]


def test_no_task_waits_for_a_checkpoint_and_all_are_saved_in_the_end(tmp_path):
    last_task_ran = threading.Event()

    class Slow(Checkpoints):
        def write(self, *arguments):
            assert last_task_ran.wait(30)
            super().write(*arguments)

    def task(_, item, device) -> Number:
        if item == 19:
            last_task_ran.set()
        return Number(np.array(item))

    Work(checkpoints=Slow(Location.of(tmp_path), "tasks")).map("numbers", task, None, range(20))

    assert len(list(tmp_path.rglob("*.parquet"))) == 20


def test_a_checkpoint_that_cannot_be_written_is_an_error(tmp_path):
    class Full(Checkpoints):
        def write(self, *arguments):
            raise StorageError("No space left")

    def task(_, item, device) -> Number:
        return Number(np.array(item))

    with pytest.raises(StorageError, match="No space"):
        Work(checkpoints=Full(Location.of(tmp_path), "tasks")).map("numbers", task, None, [1])


def test_tasks_saved_on_one_kind_of_device_are_not_taken_up_on_another(tmp_path):
    saved = Checkpoints(Location.of(tmp_path), "tasks")

    def task(_, item, device) -> Number:
        return Number(np.array(len(device)))

    found = [
        Work(InlineEngine(device), saved).map("numbers", task, None, [0])[0].value
        for device in ("cpu", "cuda")
    ]

    assert found == [3, 4]


def test_a_card_that_torch_sees_but_cannot_use_is_left_for_the_cpu(monkeypatch):
    def too_old(*shape, device):
        raise RuntimeError("CUDA error: no kernel image is available\nFor debugging...")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", too_old)

    assert torch_device("auto") == "cpu"
    with pytest.raises(InputError, match=r"cannot compute on this GPU \(CUDA error: no kernel"):
        torch_device("gpu")


def test_tasks_are_sent_an_unchanging_matrix_once_and_any_other_afresh():
    fixed, changing, sent = np.ones((600, 600)), np.zeros((600, 600)), []
    fixed.flags.writeable = False

    def put(value):
        sent.append(len(pickle.dumps(value)))
        return copy.deepcopy(value)

    first = pack({"fixed": fixed, "changing": changing}, put)
    changing += 1
    second = pack([changing, fixed], put)

    assert sum(sent) // fixed.nbytes == 3
    assert (unpack(*first)["fixed"] == 1).all() and not unpack(*first)["changing"].any()
    assert np.array_equal(unpack(*second), np.ones((2, 600, 600)))
