"""How far a run has come, kept beside its artifacts for `raypipe status` to read."""

import copy
import threading
import time
import traceback
from contextlib import suppress
from types import TracebackType
from typing import Any, Self

from raypipe.errors import RaypipeError, StorageError
from raypipe.storage.artifacts import FORMAT_VERSION, require_known_format
from raypipe.storage.location import Location

_FILE = "status.json"
_HEARTBEAT_SECONDS, _SILENCE_SECONDS = 2, 30


class StatusWriter:
    """Records progress every few seconds while it is entered, and how the block ended."""

    def __init__(self, store: Location, command: str) -> None:
        self._store, self._lock, self._over = store, threading.Lock(), threading.Event()
        self._heart = threading.Thread(target=self._beat, daemon=True)
        self._record: dict[str, Any] = {
            "format": FORMAT_VERSION,
            "command": command,
            "state": "running",
            "started": time.time(),
            "stages": {},
            "error": None,
        }

    def update(self, stage: str, **facts: Any) -> None:
        """Set a stage's ``state``, ``seconds`` or ``work``."""
        with self._lock:
            self._record["stages"].setdefault(stage, {}).update(copy.deepcopy(facts))

    def __enter__(self) -> Self:
        self._write()  # An output that cannot be written fails now, before any work.
        self._heart.start()
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._over.set()
        self._heart.join()
        if error is None:
            self._record["state"] = "finished"
        elif isinstance(error, Exception):
            expected = isinstance(error, RaypipeError)
            report = str(error) if expected else "".join(traceback.format_exception(error))
            self._record |= {"state": "failed", "error": report}
        else:
            self._record["state"] = "interrupted"
        with suppress(StorageError):
            self._write()

    def _beat(self) -> None:
        while not self._over.wait(_HEARTBEAT_SECONDS):
            with suppress(StorageError):
                self._write()

    def _write(self) -> None:
        with self._lock:
            record = copy.deepcopy(self._record)
        self._store.write_json(_FILE, {**record, "updated": time.time()})


def read_status(store: Location) -> dict[str, Any] | None:
    """Return the last record. A run that has fallen silent has the state ``lost``."""
    if (record := store.read_json(_FILE)) is None:
        return None
    require_known_format(record, store.uri)
    silent = record["state"] == "running" and time.time() - record["updated"] > _SILENCE_SECONDS
    return {**record, "state": "lost"} if silent else record
