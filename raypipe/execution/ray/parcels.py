"""What the tasks of a step share, packed so that the cohort is copied only once."""

import pickle
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from ray import cloudpickle

Parcel = list[Any]
"""References to the parts of a value, to be handed to a task as its arguments."""

_LARGE_BYTES = 2**20
_stored: dict[int, tuple[np.ndarray, Any]] = {}
"""Each large array that cannot change, by its identity, and where it is stored."""
_STORING = threading.Lock()


def pack(value: object, put: Callable[[object], Any]) -> Parcel:
    """Store `value` with `put`, which returns a reference."""
    buffers: list[pickle.PickleBuffer] = []
    header = cloudpickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    own: list[np.ndarray | None] = []
    large = []
    for buffer in buffers:
        array, data = memoryview(buffer).obj, np.frombuffer(buffer.raw(), np.uint8)
        if not (isinstance(array, np.ndarray) and _is_worth_keeping(array)):
            own.append(data)
            continue
        with _STORING:
            if id(array) not in _stored:
                _stored[id(array)] = array, put(data)
        own.append(None)
        large.append(_stored[id(array)][1])
    return [put((header, own)), *large]


def unpack(parcel: tuple[bytes, list[np.ndarray | None]], *large: np.ndarray) -> Any:
    """Return the value, given what its references hold. Its arrays are read-only views of that."""
    (header, own), others = parcel, iter(large)
    return pickle.loads(header, buffers=[next(others) if one is None else one for one in own])


def _is_worth_keeping(array: np.ndarray) -> bool:
    return array.nbytes >= _LARGE_BYTES and array.flags.owndata and not array.flags.writeable
