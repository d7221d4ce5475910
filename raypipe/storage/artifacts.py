"""What one stage hands to the next: Parquet files and a manifest, under a key of their inputs."""

import hashlib
import json
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from itertools import pairwise
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import pandas as pd
import pyarrow as pa

from raypipe.errors import InputError, StorageError
from raypipe.storage import encoding
from raypipe.storage.encoding import decode_values, encode_values
from raypipe.storage.location import Location, at_once
from raypipe.storage.records import R, Stored, from_parts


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


FORMAT_VERSION = 3
_BLOCK_CELLS, _BLOCKS_AT_ONCE = 2**23, 4
LIBRARIES = ("numpy", "scipy", "pandas", "pyarrow", "scikit-learn", "torch", "optuna", "ray")


def checksum(content: bytes) -> str:
    """Return the SHA-256 of `content` in hexadecimal."""
    return hashlib.sha256(content).hexdigest()


def fingerprint(parts: Mapping[str, Any]) -> str:
    """Return a short hash that changes with any name or value in `parts`."""
    digest = hashlib.sha256()
    for name, value in sorted(parts.items()):
        if isinstance(value, pd.DataFrame):
            name += json.dumps([list(value.columns), list(map(str, value.dtypes))])
            value = pd.util.hash_pandas_object(value, index=False).to_numpy()
        if isinstance(value, np.ndarray):
            digest.update(f"{name}{value.dtype}{value.shape}".encode())
            digest.update(np.ascontiguousarray(value).data)
        else:
            digest.update(json.dumps([name, value], sort_keys=True).encode())
    return digest.hexdigest()[:20]


@cache
def library_versions() -> dict[str, str]:
    """Return the installed versions of the libraries that results depend on."""
    own = {}
    with suppress(PackageNotFoundError):  # A job may bring raypipe in its working folder.
        own["raypipe"] = version("raypipe")
    return own | {name: version(name) for name in LIBRARIES}


def require_known_format(record: Mapping[str, Any], source: str) -> None:
    """Raise `InputError` if a later release wrote `record`."""
    if record["format"] > FORMAT_VERSION:
        raise InputError(
            f"{source} has storage format {record['format']}, and this raypipe reads formats up "
            f"to {FORMAT_VERSION}. Upgrade raypipe to open it."
        )


_in_memory = WeakValueDictionary[tuple[str, ...], np.ndarray]()
"""The matrices that this process still holds, for stages to share, by their files' checksums."""
_FETCHING = threading.Lock()


def _remember(files: list[Stored], values: np.ndarray) -> np.ndarray:
    values.flags.writeable = False
    _in_memory[_content_of(files)] = values
    return values


def _matrices(manifest: Stored) -> dict[str, list[Stored]]:
    found: dict[str, list[Stored]] = {}
    for file in manifest["files"]:
        if file.get("matrix"):
            found.setdefault(file["table"], []).append(file)
    return found


def _content_of(files: list[Stored]) -> tuple[str, ...]:
    return tuple(file["sha256"] for file in files)


class StoredMatrix:
    """A matrix whose columns lie in successive `files`. Each is verified when it is read."""

    def __init__(self, files: list[Stored], content: Callable[[Stored], bytes]) -> None:
        self._files, self._content = files, content
        self._whole = _in_memory.get(_content_of(files))

    def whole(self) -> np.ndarray:
        """Return the matrix, read-only. It is fetched once."""
        if self._whole is None:
            with _FETCHING:
                known = _in_memory.get(_content_of(self._files))
                self._whole = _remember(self._files, self._fetch(None)) if known is None else known
        return self._whole

    def take(self, columns: np.ndarray) -> np.ndarray:
        """Return the columns at these positions, from only the files that hold them."""
        if self._whole is not None or len(self._files) == 1:
            return self.whole()[:, columns]
        return self._fetch(np.asarray(columns))

    def _fetch(self, columns: np.ndarray | None) -> np.ndarray:
        if len(self._files) == 1:
            return encoding.decode_matrix(self._content(self._files[0]))
        last = self._files[-1]
        width = last["columns"][1] if columns is None else len(columns)
        found = np.empty((last["rows"], width), last["dtype"])

        def fill(file: Stored) -> None:
            start, stop = file["columns"]
            if columns is None:
                found[:, start:stop] = encoding.decode_matrix(self._content(file))
            elif (own := (columns >= start) & (columns < stop)).any():
                found[:, own] = encoding.decode_matrix(self._content(file))[:, columns[own] - start]

        at_once(fill, self._files, most=_BLOCKS_AT_ONCE)
        return found


@dataclass(frozen=True, eq=False)
class StoredParts(Mapping[str, Any]):
    """An artifact's parts. Each of its `matrices` is fetched only once it is asked for."""

    known: dict[str, Any]
    matrices: dict[str, StoredMatrix]

    def __getitem__(self, name: str) -> Any:
        return self.known[name] if name in self.known else self.matrices[name].whole()

    def __contains__(self, name: object) -> bool:
        return name in self.known or name in self.matrices

    def __iter__(self) -> Iterator[str]:
        return iter(self.known | self.matrices)

    def __len__(self) -> int:
        return len(self.known | self.matrices)


@dataclass(frozen=True)
class Artifact:
    """The output of `stage` for the inputs and settings that `key` hashes.

    A file's name holds its checksum and the manifest comes last, so two writers cannot mix their
    files, and an artifact with a missing or damaged file is simply not finished.
    """

    location: Location
    stage: str
    key: str

    @property
    def folder(self) -> str:
        """Where the files lie, relative to the location."""
        return f"artifacts/{self.stage}/{self.key}"

    def checkpoints(self, layout: str) -> Checkpoints:
        """Return the finished tasks of an unfinished artifact, cut in the way called `layout`."""
        return Checkpoints(self.location, f"{self.folder}/tasks/{layout}")

    def manifest(self) -> dict[str, Any] | None:
        """Return the list of files and how they were made, or None if there is none yet."""
        manifest = self.location.read_json(f"{self.folder}/manifest.json")
        if manifest is not None:
            require_known_format(manifest, f"{self.location.uri}/{self.folder}")
        return manifest

    def is_finished(self) -> bool:
        """Return whether the manifest and every file in it are whole."""
        manifest = self.manifest()
        return manifest is not None and all(
            at_once(lambda file: bool(self._verified(file)), manifest["files"])
        )

    def write(
        self, parts: Stored, provenance: Stored, axes: Mapping[str, encoding.Axes] | None = None
    ) -> None:
        """Store each data frame and each matrix with `axes` as a table, and the rest together."""
        axes = axes or {}
        tables = [name for name, part in parts.items() if isinstance(part, pd.DataFrame)]
        values = {name: part for name, part in parts.items() if name not in {*tables, *axes}}
        files = at_once(lambda name: self._put(name, encoding.encode_frame(parts[name])), tables)
        files.append(self._put(None, encoding.encode_values(values)))
        for name, names in axes.items():
            files += self._put_matrix(name, parts[name], names)
        manifest = {"format": FORMAT_VERSION, "stage": self.stage, "key": self.key, "files": files}
        self.location.write_json(
            f"{self.folder}/manifest.json",
            {**manifest, **provenance, "libraries": library_versions()},
        )
        self.location.remove(f"{self.folder}/tasks")

    def share(self, parts: Stored) -> None:
        """Let this process read the written matrices from `parts`, for as long as it holds them."""
        for name, files in _matrices(self.manifest() or {"files": []}).items():
            if parts[name].flags.owndata and parts[name].flags.c_contiguous:  # As it would be read.
                _remember(files, parts[name])

    def read(self) -> "StoredParts":
        """Return the parts as they were written."""
        if (manifest := self.manifest()) is None:
            raise self.damaged()
        files = [file for file in manifest["files"] if not file.get("matrix")]
        parts: dict[str, Any] = {}
        for file, content in zip(files, at_once(self._content, files), strict=True):
            if file["table"] is None:
                parts |= encoding.decode_values(content)
            else:
                parts[file["table"]] = encoding.decode_frame(content)
        matrices = _matrices(manifest).items()
        return StoredParts(parts, {n: StoredMatrix(f, self._content) for n, f in matrices})

    def load(self, kind: type[R]) -> R:
        """Return the record. A field ``settings`` gets the settings that it was computed with."""
        parts = self.read()
        parts.known["settings"] = (self.manifest() or {}).get("settings")
        return from_parts(kind, parts)

    def damaged(self) -> StorageError:
        """Return the error for an artifact that is needed and is not whole."""
        return StorageError(
            f"{self.location.uri}/{self.folder} is missing or damaged. "
            "Run the command that made it again, which recomputes only this part."
        )

    def _content(self, file: Stored) -> bytes:
        if (content := self._verified(file)) is None:
            raise self.damaged()
        return content

    def _put(self, table: str | None, content: bytes) -> dict[str, Any]:
        sha256 = checksum(content)
        name = f"{(table or 'values').replace('/', '.')}-{sha256[:12]}.parquet"
        self.location.write(f"{self.folder}/{name}", content)
        return {"table": table, "name": name, "sha256": sha256}

    def _put_matrix(
        self, name: str, values: np.ndarray, names: encoding.Axes
    ) -> list[dict[str, Any]]:
        """Store a large matrix in blocks of columns, so that no copy of it is ever made."""
        (rows, row_names), (columns, column_names) = names.items()
        n_blocks = max(1, min(-(-values.size // _BLOCK_CELLS), values.shape[1]))
        ends = np.linspace(0, values.shape[1], n_blocks + 1, dtype=int).tolist()
        about = {"matrix": True, "rows": len(values), "dtype": values.dtype.str}

        def put(span: tuple[int, int]) -> dict[str, Any]:
            own = {rows: row_names, columns: column_names[slice(*span)]}
            content = encoding.encode_matrix(values[:, slice(*span)], own)
            return self._put(name, content) | about | {"columns": span}

        return at_once(put, pairwise(ends), most=_BLOCKS_AT_ONCE)

    def _verified(self, file: Mapping[str, Any]) -> bytes | None:
        content = self.location.read(f"{self.folder}/{file['name']}")
        return content if content is not None and checksum(content) == file["sha256"] else None
