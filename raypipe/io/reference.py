"""Published reference tables, downloaded once to a cache. No file is used or kept unverified."""

import csv
import os
import time
import uuid
import zlib
from collections.abc import Iterable
from contextlib import suppress
from gzip import GzipFile
from pathlib import Path
from typing import NamedTuple

from raypipe.errors import InputError
from raypipe.io import files
from raypipe.io.audit import Audit
from raypipe.notes import Note, note

CACHE_VARIABLE = "RAYPIPE_CACHE"
MIRROR_VARIABLE = "RAYPIPE_MIRROR"

_WAITS = (1, 2, 4, 8)
"""The seconds before each further attempt, if the server is busy or its reply is bad."""
_LONGEST_WAIT, _TIMEOUTS, _BLOCK = 60, (10, 60), 2**20
_MISSING = "reference_missing"


class Unavailable(InputError):
    """A published table that is not in the cache and cannot be downloaded."""


class PublishedFile(NamedTuple):
    """A file's address, and what tells it from a damaged copy.

    Attributes
    ----------
    header
        Words of its first line, for a file whose `sha256` is not known.
    least_lines
        Asked of plain text from a server that does not say where its reply ends.
    """

    url: str
    sha256: str | None = None
    header: tuple[str, ...] = ()
    least_lines: int = 0

    @property
    def name(self) -> str:
        """The name in the cache and on a mirror."""
        return self.url.rpartition("/")[2]


class Publication(NamedTuple):
    """One table's files, its licence, and the setting that takes a copy."""

    files: tuple[PublishedFile, ...]
    licence: str
    setting: str


def _msigdb(collection: str, sha256: str) -> Publication:
    folder = "https://data.broadinstitute.org/gsea-msigdb/msigdb/release/2024.1.Hs"
    file = PublishedFile(f"{folder}/{collection}.v2024.1.Hs.symbols.gmt", sha256)
    return Publication((file,), "MSigDB, Broad Institute, CC BY 4.0", "gene_sets")


def _infinium(array: str) -> Publication:
    folder = "https://github.com/zhou-lab/InfiniumAnnotationData/raw/v8.1/Anno"
    url = f"{folder}/{array}/{array}.hg38.manifest.gencode.v41.tsv.gz"
    file = PublishedFile(url, header=("probeID", "genesUniq"))
    licence = "Zhou lab Infinium annotation; terms as its repository states, cite Zhou 2017"
    return Publication((file,), licence, "annotation.probes")


def _ensembl(path: str) -> Publication:
    file = PublishedFile(f"https://ftp.ensembl.org/pub/{path}", header=("#!genome-build",))
    return Publication((file,), "Ensembl, no restrictions on use", "annotation.genes")


def _string(part: str, column: str) -> PublishedFile:
    name = f"protein.{part}.v12.0"
    url = f"https://stringdb-downloads.org/download/{name}/9606.{name}.txt.gz"
    return PublishedFile(url, header=(column,))


_HGNC = PublishedFile(
    "https://storage.googleapis.com/public-download-files/hgnc/archive/archive/quarterly/tsv/"
    "hgnc_complete_set_2026-07-07.txt",
    header=("symbol", "prev_symbol"),
    least_lines=40_000,
)
_MIRTARBASE = PublishedFile(
    "https://awi.cuhk.edu.cn/miRTarBase/downloads/files/10.0/hsa_MTI.csv",
    header=("miRNA", "Target Gene"),
    least_lines=1_000_000,
)
PUBLICATIONS = {
    "pid": _msigdb("c2.cp.pid", "208772254b8c13a6ee1c4a864cfa14b56657f279ec5b36e8999db87b951155e5"),
    "hallmark": _msigdb(
        "h.all", "ee2463540042078bfa3f67828e1e223bb354446d9fbb4d22845866835ba5c772"
    ),
    "reactome": _msigdb(
        "c2.cp.reactome", "9ea1b5e656597daf423e41c5ebcaa9892bfedf3292fff768605d7b0d5e5e9703"
    ),
    "hgnc": Publication((_HGNC,), "HGNC, CC0 1.0", "annotation.genes"),
    "hg19": _ensembl("grch37/release-87/gtf/homo_sapiens/Homo_sapiens.GRCh37.87.gtf.gz"),
    "hg38": _ensembl("release-112/gtf/homo_sapiens/Homo_sapiens.GRCh38.112.gtf.gz"),
    "27k": _infinium("HM27"),
    "450k": _infinium("HM450"),
    "epic": _infinium("EPIC"),
    "epicv2": _infinium("EPICv2"),
    "mirtarbase": Publication(
        (_MIRTARBASE,), "miRTarBase 10.0; terms as its site states", "annotation.mirna_targets"
    ),
    "string": Publication(
        (_string("links", "combined_score"), _string("info", "preferred_name")),
        "STRING 12.0, CC BY 4.0",
        "annotation.network",
    ),
}


def is_published(source: object) -> bool:
    """Tell whether a setting names a published table, and not a file of the user's."""
    return isinstance(source, str) and source in PUBLICATIONS


def obtain(
    source: files.Source, audit: Audit, *, purpose: str = "", go_on: bool = False
) -> list[files.Source]:
    """Return the user's own source, or the cached files of the publication that it names.

    If those cannot be had, raise `Unavailable`. With `go_on`, return none and leave a warning in
    the audit, so that a later `require` can list all missing files at once.
    """
    if not isinstance(source, str) or not is_published(source):
        audit.record(source)
        return [source]
    publication = PUBLICATIONS[source]
    if source not in missing(audit):
        try:
            paths = [str(_cached(file)) for file in publication.files]
        except _BadDownload as fault:
            audit.warnings.append(_missing_note(source, purpose, str(fault)))
    if source in missing(audit):
        if not go_on:
            require(audit)
        return []
    for file, path in zip(publication.files, paths, strict=True):
        audit.record(path, name=file.url, licence=publication.licence)
    return list(paths)


def _missing_note(name: str, purpose: str, fault: str) -> Note:
    publication = PUBLICATIONS[name]
    names = ", ".join(file.name for file in publication.files)
    return note(
        _MISSING,
        term=name,
        purpose=note("reference_words", term=purpose and f", needed to {purpose},"),
        fault=note("reference_words", term=fault),
        terms=[file.url for file in publication.files],
        setting=f"{publication.setting}: {f'[{names}]' if publication.files[1:] else names}",
    )


def missing(audit: Audit) -> list[str]:
    """Return the names of the published tables that were wanted and could not be had.

    A result that was computed without them is partial.
    """
    return [str(one.fields["term"]) for one in audit.warnings if one.code == _MISSING]


def require(audit: Audit, names: Iterable[object] | None = None) -> None:
    """Raise `Unavailable`, with every missing file, if one of `names` or else any is missing."""
    wanted = PUBLICATIONS if names is None else [name for name in names if is_published(name)]
    if set(missing(audit)).intersection(wanted):
        lines = [f"  {one}" for one in audit.warnings if one.code == _MISSING]
        remedy = (
            "On a machine with a network, run `raypipe fetch STUDY`, and copy its cache to "
            f"{cache_folder()}."
        )
        remedy += " `method: pca` needs no gene sets." * ("pid" in missing(audit))
        raise Unavailable("\n".join(["Reference data are missing.", *lines, remedy]))


def fetch(audit: Audit | None = None) -> list[Path]:
    """Return the verified files of the study that gave `audit`, or download those of every table.

    Raises `Unavailable` with the addresses of all that are missing.
    """
    if audit is None:
        audit = Audit()
        for name in PUBLICATIONS:
            obtain(name, audit, go_on=True)
    require(audit)
    return [cache_folder() / PublishedFile(file.name).name for file in audit.inputs if file.licence]


def cache_folder() -> Path:
    """Return the folder of downloads."""
    from platformdirs import user_cache_dir

    return Path(os.environ.get(CACHE_VARIABLE) or user_cache_dir("raypipe")).expanduser()


class _BadDownload(Exception):
    """Says what went wrong, in words that hold no address, since a mirror's may hold a password.

    `attempts` is how many are worth making in all, and `wait` what the server asked for.
    """

    def __init__(self, fault: str, attempts: int = len(_WAITS) + 1, wait: int = 0) -> None:
        super().__init__(fault)
        self.attempts, self.wait = attempts, wait


def _cached(file: PublishedFile) -> Path:
    """Return the file in the cache, after downloading it if it is absent or damaged there."""
    path = cache_folder() / file.name
    with suppress(OSError):
        try:
            _verify(path, file)
            return path
        except _BadDownload:
            path.unlink()
    attempt = 0
    while True:
        try:
            _download(file, path)
            return path
        except _BadDownload as fault:
            if (attempt := attempt + 1) >= fault.attempts:
                raise
            time.sleep(min(max(_WAITS[attempt - 1], fault.wait), _LONGEST_WAIT))


def _download(file: PublishedFile, path: Path) -> None:
    import requests

    mirror = os.environ.get(MIRROR_VARIABLE)
    url = f"{mirror.rstrip('/')}/{file.name}" if mirror else file.url
    partial, answered = path.with_name(f".{uuid.uuid4().hex}.partial"), False
    as_stored = {"Accept-Encoding": "identity"}
    try:
        with requests.get(url, headers=as_stored, stream=True, timeout=_TIMEOUTS) as reply:
            answered, status, fault = True, reply.status_code, f"HTTP status {reply.status_code}"
            if status in (408, 429) or status >= 500:
                wait = reply.headers.get("Retry-After", "")
                raise _BadDownload(fault, wait=int(wait) if wait.isdecimal() else 0)
            if status != 200:
                raise _BadDownload(fault, attempts=1)
            path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as stream:
                stream.writelines(reply.iter_content(_BLOCK))
        # A reply that states its length, or comes in chunks, has raised by now if it was cut.
        framed = "Content-Length" in reply.headers or "Transfer-Encoding" in reply.headers
        _verify(partial, file, least_lines=0 if framed else file.least_lines)
        partial.replace(path)
    except requests.exceptions.SSLError:
        raise _BadDownload("no secure connection to the server", attempts=1) from None
    except (requests.RequestException, ValueError) as error:
        if answered:
            raise _BadDownload("the reply was cut short") from None
        # A machine without a network should not wait long to hear so.
        attempts = 2 if isinstance(error, requests.ConnectionError | requests.Timeout) else 1
        raise _BadDownload("no connection to the server", attempts) from None
    except OSError as error:
        raise _BadDownload(f"the cache cannot be written: {error.strerror}", attempts=1) from None
    finally:
        with suppress(OSError):
            partial.unlink()


def _verify(path: Path, file: PublishedFile, least_lines: int = 0) -> None:
    """Raise `_BadDownload` unless the file has its hash, or else its header and a proper end."""
    with path.open("rb") as stored:
        if file.sha256:
            if files.sha256(str(path)) != file.sha256:
                raise _BadDownload("the reply does not have the published file's SHA-256")
            return
        stream = GzipFile(fileobj=stored) if file.name.endswith(".gz") else stored
        try:
            header = stream.readline(_BLOCK).decode(errors="replace")
            n_lines, tail = 0, b""
            while block := stream.read(_BLOCK):  # gzip checks its own length and checksum.
                n_lines, tail = n_lines + block.count(b"\n"), (tail + block)[-_BLOCK:]
        except (OSError, EOFError, zlib.error):
            raise _BadDownload("the reply is not a whole gzip file") from None
    if not tail or header.lstrip().startswith("<") or any(w not in header for w in file.header):
        raise _BadDownload("the reply is not the published table")
    last = tail.rpartition(b"\n")[2].decode(errors="replace")
    delimiter = "," if file.name.endswith(".csv") else "\t"
    wanted, found = (len(next(csv.reader([row], delimiter=delimiter))) for row in (header, last))
    if 0 < found < wanted or n_lines < least_lines:
        raise _BadDownload("the reply was cut short")
