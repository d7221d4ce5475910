"""The results of a stage's tasks, kept until the stage's artifact is whole."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from raypipe.storage.location import Location
from raypipe.storage.parquet import decode_values, encode_values


@dataclass(frozen=True)
class Checkpoints:
    """One file per finished task, in `folder`."""

    location: Location
    folder: str

    def _subfolder(self, name: str) -> str:
        return f"{self.folder}/{hashlib.sha256(name.encode()).hexdigest()[:12]}"

    def write(self, name: str, position: int, result: dict[str, Any]) -> None:
        """Save the result of one item of the work called `name`."""
        self.location.write(f"{self._subfolder(name)}/{position}.parquet", encode_values(result))

    def read(self, name: str) -> dict[int, dict[str, Any]]:
        """Return the saved results by position. A damaged one counts as not done."""
        folder, results = self._subfolder(name), {}
        for file in self.location.names(folder):
            if file.endswith(".parquet"):
                content = self.location.read(f"{folder}/{file}") or b""
                with suppress(pa.ArrowException, OSError):
                    results[int(file.removesuffix(".parquet"))] = decode_values(content)
        return results
