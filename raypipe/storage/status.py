"""How far a run has come, kept beside its artifacts for `raypipe status` to read."""

import copy
import threading
import time
import traceback
import uuid
from contextlib import suppress
from types import TracebackType
from typing import Any, Self

from raypipe.errors import RaypipeError, StorageError
from raypipe.storage.artifacts import FORMAT_VERSION, require_known_format
from raypipe.storage.location import Location

PRUNE = "prune"
_FILE, _LEASES = "status.json", "running"
_HEARTBEAT_SECONDS, _SILENCE_SECONDS = 2, 30


class StatusWriter:
    """Records progress every few seconds while it is entered, and how the block ended.

    Commands may overlap, so each also keeps a file of its own alive. By those, `prune` has the
    store to itself.
    """

    def __init__(self, store: Location, command: str) -> None:
        self._store, self._lock, self._over = store, threading.Lock(), threading.Event()
        self._heart = threading.Thread(target=self._beat, daemon=True)
        self._lease = f"{_LEASES}/{uuid.uuid4().hex}.json"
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
        self._renew()  # An output that cannot be written fails now, before any work.
        if others := self._conflicting():
            self._store.remove(self._lease)
            raise StorageError(
                f"`raypipe {others[0]}` is at work on {self._store.uri}. Try again when it has "
                f"finished, or {_SILENCE_SECONDS} s after it was killed."
            )
        self._write()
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
            self._store.remove(self._lease)
            self._write()

    def _conflicting(self) -> list[str]:
        """Return the live commands beside which this one cannot run."""
        names, live = [name for name in self._store.names(_LEASES) if name.endswith(".json")], []
        for path in {f"{_LEASES}/{name}" for name in names} - {self._lease}:
            if (lease := self._store.read_json(path)) and _is_silent(lease):
                self._store.remove(path)
            elif lease:
                live.append(lease["command"])
        return [command for command in live if PRUNE in (command, self._record["command"])]

    def _renew(self) -> None:
        lease = {"command": self._record["command"], "updated": time.time()}
        self._store.write_json(self._lease, lease)

    def _beat(self) -> None:
        while not self._over.wait(_HEARTBEAT_SECONDS):
            with suppress(StorageError):
                self._renew()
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
    silent = record["state"] == "running" and _is_silent(record)
    return {**record, "state": "lost"} if silent else record


def _is_silent(record: dict[str, Any]) -> bool:
    return time.time() - record["updated"] > _SILENCE_SECONDS
