"""A run's output: immutable versions, the pointer to the current one, and its copy in results/."""

import os
import time
import uuid
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from posixpath import dirname, join
from typing import Any, NamedTuple

from raypipe.errors import InputError, StorageError
from raypipe.storage.artifacts import (
    FORMAT_VERSION,
    Artifact,
    checksum,
    library_versions,
    require_known_format,
)
from raypipe.storage.encoding import SUMMARY
from raypipe.storage.location import Location, at_once

RECORDS = ("version.json", "version.copy.json")
"""A version's record is kept twice: without it, nothing says which artifacts are the version's."""

_PRUNED = "pruned.json"
_CORE_FILES = {SUMMARY, "report.html"} | {
    f"{table}.{suffix}"
    for table in ("clusters", "scores", "matches")
    for suffix in ("parquet", "tsv")
}


@dataclass(frozen=True)
class Version:
    """A finished result.

    Attributes
    ----------
    record
        The command, settings, input hashes, artifact keys and file checksums behind it.
    """

    store: Location
    name: str
    record: dict[str, Any]

    def artifact(self, name: str) -> Artifact:
        """Return one of the artifacts that the result was made from."""
        return Artifact(self.store, name, self.record["artifacts"][name])

    def read(self, file: str) -> bytes:
        """Return one of the result's files."""
        if (content := self._verified(file)) is None:
            raise StorageError(
                f"{self.store.uri}/versions/{self.name}/{file} is missing or damaged. "
                "Run the command that made it again to restore it."
            )
        return content

    def is_whole(self) -> bool:
        """Return whether every file is as it was written."""
        recorded = self.store.read_json(f"versions/{self.name}/{RECORDS[0]}") is not None
        return recorded and all(at_once(lambda f: bool(self._verified(f)), self.record["files"]))

    def _verified(self, file: str) -> bytes | None:
        content = self.store.read(f"versions/{self.name}/{file}")
        return content if content and checksum(content) == self.record["files"][file] else None


class Claim(NamedTuple):
    """A command's place in the order of those that write to one output at the same time.

    Attributes
    ----------
    number
        Higher for a command that began to read its input later.
    follows
        The version that was current when the command planned its work.
    last_prune
        What `Output.last_prune` was when the command began.
    """

    number: int
    follows: str | None
    last_prune: str | None


class Output:
    """The folder or prefix given as ``--out``."""

    def __init__(self, uri: str | os.PathLike[str]) -> None:
        self.root = Location.of(uri)
        if Path(self.root.uri).is_file():
            raise InputError(f"{self.root.uri} is a file, and the output must be a folder.")
        self.store, self.results = self.root.child("raypipe-store"), self.root.child("results")

    def version(self, name: str) -> Version | None:
        """Return the version called `name`, if it was finished."""
        copies = (self.store.read_json(f"versions/{name}/{file}") for file in RECORDS)
        if (record := next(filter(None, copies), None)) is None:
            return None
        require_known_format(record, self.root.uri)
        return Version(self.store, name, record)

    def versions(self) -> list[Version]:
        """Return every finished version, the oldest first."""
        found = [
            version for name in self.store.names("versions") if (version := self.version(name))
        ]
        return sorted(found, key=lambda version: version.record["created"])

    def current(self) -> Version | None:
        """Return the version that the pointer names."""
        if (pointer := self.store.read_json("current.json")) is None:
            return None
        require_known_format(pointer, self.root.uri)
        return self.version(pointer["version"])

    def save(self, name: str, files: Mapping[str, bytes], record: Mapping[str, Any]) -> Version:
        """Write a version, its record last."""
        at_once(lambda file: self.store.write(f"versions/{name}/{file}", files[file]), files)
        record = {
            "format": FORMAT_VERSION,
            "created": datetime.now(UTC).isoformat(),
            **record,
            "libraries": library_versions(),
            "files": {file: checksum(content) for file, content in files.items()},
        }
        for file in RECORDS:
            self.store.write_json(f"versions/{name}/{file}", record)
        return Version(self.store, name, record)

    def claim(self, *, reads_input: bool = True) -> Claim:
        """Return the claim of a command that starts now. Without new input, it overtakes nobody."""
        # Counting on from the last claim keeps a clock that is wrong from shutting others out.
        number = max(self._last_claim()[0] + 1, time.time_ns() if reads_input else 0)
        return Claim(number, self.current_name(), self.last_prune())

    def last_prune(self) -> str | None:
        """Return a mark that changes whenever the output is pruned."""
        return self.store.read_json(_PRUNED)

    def mark_pruned(self) -> None:
        """Tell the commands that read their input before now that they may no longer write."""
        self.store.write_json(_PRUNED, uuid.uuid4().hex)

    def latest(self) -> Version | None:
        """Return the current version, or if the pointer is lost, the newest."""
        return self.current() or next(reversed(self.versions()), None)

    def current_name(self) -> str | None:
        """Return the name of the current version, if there is one."""
        return current.name if (current := self.current()) else None

    def is_overtaken(self, claim: Claim) -> bool:
        """Return whether a command that started no earlier has published."""
        return self._last_claim()[0] >= claim.number

    def publish(self, version: Version, claim: Claim | None = None) -> None:
        """Make `version` the current one, unless another command has published since `claim`."""
        self.require_own_files(version.record["files"])
        claim = claim or self.claim()
        if self.current_name() in (claim.follows, version.name) and not self.is_overtaken(claim):
            # Two commands may both get here. Each leaves its claim, and points to the latest one.
            self.store.write(f"claims/{claim.number:020}-{version.name}", b"\n")
            pointed = None
            while (latest := self._last_claim()[1]) != pointed:
                self.store.write_json("current.json", {"format": FORMAT_VERSION, "version": latest})
                pointed = latest
            for name in self._claims()[:-1]:
                self.store.remove(f"claims/{name}")
        self.copy_current()

    def copy_current(self) -> None:
        """Bring results/ in line with the current version."""
        # Another run may move the pointer meanwhile. Whoever copies last copies what it names.
        copied = None
        while (current := self.current()) is not None and current.name != copied:
            self._copy(current)
            copied = current.name

    def require_own_files(self, names: Iterable[str] = _CORE_FILES) -> None:
        """Raise `InputError` if writing `names` to results/ would replace a file of the user's."""
        names = set(names)
        in_the_way = [folder for folder in _folders(names) - {""} if self.results.is_file(folder)]
        if foreign := in_the_way or [name for name, ours in self._owned(names).items() if not ours]:
            raise InputError(
                f"{self.results.uri}/{foreign[0]} was not written by raypipe, or was edited since, "
                "and will not be overwritten. Move it away, or choose another output."
            )

    def _claims(self) -> list[str]:
        return [name for name in self.store.names("claims") if name[0].isdigit()]

    def _last_claim(self) -> tuple[int, str]:
        number, _, name = max(self._claims(), default="0").partition("-")
        return int(number), name

    def _owned(self, names: set[str]) -> dict[str, bool]:
        """Return, for those of `names` in results/, whether some version holds all that it does."""
        listed = {join(f, name) for f in _folders(names) for name in self.results.names(f)}
        present = sorted(names & listed)
        current, versions = self.current() if present else None, cache(self.versions)

        def owned(name: str) -> bool:
            content = self.results.read(name) or b""
            if current and current.record["files"].get(name) == checksum(content):
                return True
            holders = [version for version in versions() if name in version.record["files"]]
            if checksum(content) in {version.record["files"][name] for version in holders}:
                return True
            # A copy that was cut short holds nothing of the user's.
            if any((v._verified(name) or b"").startswith(content) for v in holders):
                return True
            unrecorded = set(self.store.names("versions")) - {v.name for v in versions()}
            return any(self.store.read(f"versions/{v}/{name}") == content for v in unrecorded)

        return dict(zip(present, at_once(owned, present), strict=True))

    def _copy(self, version: Version) -> None:
        files = version.record["files"]
        copies = at_once(lambda name: checksum(self.results.read(name) or b""), files)
        stale = [name for name, copy in zip(files, copies, strict=True) if copy != files[name]]
        self.require_own_files(stale)
        extra = set(self.results.files()) - set(files)
        others = self._owned(extra and extra & self._known_names())
        leftovers = [name for name, ours in others.items() if ours]
        if stale or leftovers:
            # The summary marks a whole copy, so it goes first and comes back last.
            self.results.remove(SUMMARY)
            at_once(self.results.remove, leftovers)
            rest = [name for name in stale if name != SUMMARY]
            at_once(lambda name: self.results.write(name, version.read(name)), rest)
            self.results.write(SUMMARY, version.read(SUMMARY))

    def _known_names(self) -> set[str]:
        return {name for version in self.versions() for name in version.record["files"]}


def _folders(names: Iterable[str]) -> set[str]:
    return set(map(dirname, names))
