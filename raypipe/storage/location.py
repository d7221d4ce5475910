"""A folder or an object-store prefix, in which every file appears whole or not at all."""

import json
import os
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import fsspec
from fsspec.implementations.local import LocalFileSystem

from raypipe.errors import InputError, StorageError

_Item = TypeVar("_Item")
_Answer = TypeVar("_Answer")
_REQUESTS_AT_ONCE = 10  # As many as botocore keeps connections for.


@dataclass(frozen=True)
class Location:
    """Everything under `uri`. Paths are relative to it. All use forward slashes, on Windows too."""

    uri: str

    @classmethod
    def of(cls, uri: str | os.PathLike[str]) -> "Location":
        """Return the location that `uri` means here, so that other processes agree on it."""
        text = os.fspath(uri)
        if "://" not in text:
            return cls(Path(text).expanduser().resolve().as_posix())
        address = urlsplit(text)
        if "@" in address.netloc or address.query:
            raise InputError(
                "The output address holds credentials or options, which would end up in logs. "
                "Give it as s3://bucket/prefix and set the usual AWS variables instead."
            )
        if address.scheme not in fsspec.available_protocols():
            raise InputError(f"{text}: unknown kind of address. Give a folder or an s3:// URI.")
        try:
            fsspec.get_filesystem_class(address.scheme)
        except ImportError as error:
            raise InputError(
                f"{text}: this kind of address needs another package. {error}"
            ) from None
        return cls(text.rstrip("/"))

    @classmethod
    def split(cls, uri: str) -> tuple["Location", str]:
        """Return the folder and the name of a file, whose `uri` is spelt as `of` spells it."""
        folder, _, name = uri.rpartition("/")
        return cls(folder), name

    def child(self, folder: str) -> "Location":
        """Return a folder within this one."""
        return Location(f"{self.uri}/{folder}")

    def __getstate__(self) -> dict[str, str]:
        # A file system object holds this process's credentials and connections.
        return {"uri": self.uri}

    @cached_property
    def _filesystem(self) -> fsspec.AbstractFileSystem:
        protocol, _ = fsspec.core.split_protocol(self.uri)
        return fsspec.filesystem(protocol or "file", use_listings_cache=False)

    def _full(self, path: str) -> str:
        return f"{self._filesystem._strip_protocol(self.uri)}/{path}"

    @contextmanager
    def _explained(self, action: str, path: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Object stores raise their own types as well as OSError.
            raise StorageError(
                f"Cannot {action} {self.uri}/{path}: {error}. Finished work is kept: run the same "
                "command again once the storage is reachable, writable and has room."
            ) from error

    def read(self, path: str) -> bytes | None:
        """Return the file's content, or None if there is no such file."""
        with self._explained("read", path), suppress(FileNotFoundError):
            return self._filesystem.cat_file(self._full(path))
        return None

    def write(self, path: str, content: bytes) -> None:
        """Create or replace a file."""
        with self._explained("write", path):
            if isinstance(self._filesystem, LocalFileSystem):
                _replace(Path(self._full(path)), content)
            else:
                self._filesystem.pipe_file(self._full(path), content)

    def write_new(self, files: Mapping[str, bytes]) -> None:
        """Write files, or raise `InputError` and write none if one would replace other content."""
        present = {name: self.read(name) for name in files}
        for name, content in present.items():
            if content not in (None, files[name]):
                raise InputError(
                    f"{self.uri}/{name} exists and will not be overwritten. Move it away, or give "
                    "another --out."
                )
        for name, content in files.items():
            if present[name] is None:
                self.write(name, content)

    def names(self, folder: str) -> list[str]:
        """Return the sorted names in a folder, which need not exist."""
        with self._explained("list", folder), suppress(FileNotFoundError):
            paths = self._filesystem.ls(self._full(folder), detail=False)
            return sorted(path.rstrip("/").rpartition("/")[2] for path in paths)
        return []

    def files(self, folder: str = "") -> list[str]:
        """Return the sorted paths of all files in a folder and below it."""
        with self._explained("list", folder):
            found = self._filesystem.find(self._full(folder))
        return sorted(path.removeprefix(self._full("")) for path in found)

    def is_file(self, path: str) -> bool:
        """Return whether there is a file, and not a folder, at `path`."""
        with self._explained("read", path):
            return self._filesystem.isfile(self._full(path))

    def remove(self, path: str) -> None:
        """Remove a file or a whole folder, if it exists."""
        with self._explained("remove", path), suppress(FileNotFoundError):
            if isinstance(self._filesystem, LocalFileSystem):
                self._filesystem.rm(self._full(path), recursive=True)
                return
            # rm() would read brackets and stars in the user's prefix as a pattern.
            at_once(self._filesystem.rm_file, self._filesystem.find(self._full(path)))

    def read_json(self, path: str) -> Any:
        """Return the file's value, or None if it is absent or not whole."""
        with suppress(ValueError):
            return json.loads(self.read(path) or b"")
        return None

    def write_json(self, path: str, value: Any) -> None:
        """Create or replace a JSON file."""
        self.write(path, to_json(value))


def at_once(
    request: Callable[[_Item], _Answer], items: Iterable[_Item], *, most: int = _REQUESTS_AT_ONCE
) -> list[_Answer]:
    """Return `request` of each item. A result has over 100 files, and S3 is slow to answer."""
    if len(items := list(items)) < 2:
        return list(map(request, items))
    with ThreadPoolExecutor(most) as pool:
        return list(pool.map(request, items))


def to_json(value: Any) -> bytes:
    """Return `value` as strict, readable JSON."""
    return json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False).encode() + b"\n"


def is_partial(path: str) -> bool:
    """Return whether `path` is what a killed writer leaves behind."""
    return re.fullmatch(r"\.[0-9a-f]{32}\.partial", path.rpartition("/")[2]) is not None


def _replace(target: Path, content: bytes) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
