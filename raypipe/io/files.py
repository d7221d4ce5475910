"""Opening input files, wherever they lie, within the limits on size."""

import hashlib
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import IO, Any, TypeAlias

import fsspec
import pandas as pd
from fsspec.compression import compr
from fsspec.utils import infer_compression

from raypipe.errors import InputError, RaypipeError

Source: TypeAlias = str | pd.DataFrame

MAX_ROWS = 20_000_000
MAX_FEATURES = 5_000_000
MAX_COLUMNS = 2_000_000
MAX_CELLS = 2_000_000_000
MAX_LINE = 32 * 2**20
MAX_EXPANSION = 200
FREE_EXPANSION = 64 * 2**20


def redact(text: str) -> str:
    """Remove the user, password and query from every URI in `text`."""
    return re.sub(r"(://[^?\s]*)\?\S*", r"\1", re.sub(r"://\S*@", "://", text))


def describe(source: Source, *, unnamed: str = "data frame") -> str:
    """Return the name under which messages refer to a source."""
    if isinstance(source, pd.DataFrame):
        return source.attrs.get("name", unnamed)
    return redact(source)


def extension(source: Source) -> str:
    """Return the extension that tells the format: ``.maf`` for ``A.MAF.gz``."""
    if isinstance(source, pd.DataFrame):
        return ""
    path = PurePosixPath(redact(source).lower())
    return path.with_suffix("").suffix if infer_compression(path.name) else path.suffix


def _is_on_windows(path: str) -> bool:
    return bool(re.match(r"[A-Za-z]:[\\/]|\\\\", path))


def parent(uri: str) -> str:
    """Return the folder that holds a file."""
    if "://" in uri:
        return uri.rpartition("/")[0]
    return str((PureWindowsPath if _is_on_windows(uri) else Path)(uri).parent)


def join(folder: str, path: str) -> str:
    """Return `path` as seen from `folder`, which is a local folder or a URI.

    Backslashes separate folders on every system, unless a file has one in its name.
    """
    if "://" in path or _is_on_windows(path):
        return path
    if _is_on_windows(folder):
        return str(PureWindowsPath(folder, Path(path).expanduser()))
    if "\\" in path and not Path(folder, path).exists():
        path = path.replace("\\", "/")
    if "://" not in folder or Path(path).is_absolute():
        return str(Path(folder, Path(path).expanduser()))
    # Object stores do not resolve dots in a key.
    for part in PurePosixPath(path).parts:
        folder = folder.rstrip("/")
        folder = folder.rpartition("/")[0] if part == ".." else f"{folder}/{part}"
    return folder


def require_size(name: str, n_rows: int, n_columns: int, *, max_rows: int = MAX_ROWS) -> None:
    """Refuse a table past the limits."""
    if n_rows > max_rows or n_columns > MAX_COLUMNS or n_rows * n_columns > MAX_CELLS:
        raise InputError(
            f"{name}: the table is past the limit of {max_rows:,} rows, {MAX_COLUMNS:,} columns "
            f"or {MAX_CELLS:,} cells. Keep only the samples and features that you need."
        )


def require_expansion(name: str, packed: int, unpacked: int) -> None:
    """Refuse a compressed file that grows as no table of measurements does."""
    if unpacked > FREE_EXPANSION and unpacked > MAX_EXPANSION * packed:
        raise InputError(
            f"{name}: the file unpacks to over {MAX_EXPANSION} times its size, which is the "
            "limit. If it is a real table, unpack it and give the plain file."
        )


@contextmanager
def reading(uri: str) -> Iterator[None]:
    """Turn whatever goes wrong while `uri` is read into a message that names it."""
    name = redact(uri)
    try:
        yield
    except RaypipeError:
        raise
    except FileNotFoundError:
        raise InputError(
            f"{name}: no such file. Check the path; in a study file it is relative to that file."
        ) from None
    except IsADirectoryError:
        raise InputError(f"{name}: this is a folder. Name the file in it.") from None
    except UnicodeDecodeError:
        raise InputError(
            f"{name}: this is not UTF-8 text. Save it as 'CSV UTF-8' or as .xlsx; if it is "
            "compressed or binary, give it the extension of its format."
        ) from None
    except ImportError as error:  # fsspec names the package that a kind of address needs.
        raise InputError(f"{name}: {str(error).rstrip('.')} (with `pip install`).") from None
    except MemoryError:
        raise InputError(
            f"{name}: the table does not fit in memory. Keep fewer features, or use a larger "
            "machine."
        ) from None
    except (EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile):
        raise InputError(
            f"{name}: the file is damaged or cut short. Download or export it again."
        ) from None
    except Exception as error:  # Each file system and format library has its own classes.
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0][:200]
        for secret in re.findall(r"://[^:/]*:(\S+)@", uri) + re.findall(r"://.*?\?(\S+)", uri):
            cause = cause.replace(secret, "***")
        raise InputError(
            f"{name}: cannot be read ({redact(cause) or type(error).__name__}). Check that you "
            "have access to it and that it is what its extension says."
        ) from None


def is_file(uri: str) -> bool:
    """Tell whether `uri` is a file, and neither a folder nor absent."""
    with reading(uri):
        system, path = fsspec.url_to_fs(uri, use_listings_cache=False)
        return bool(system.isfile(path))


def is_folder(source: Source) -> bool:
    """Tell whether `source` is a folder. A web address never is."""
    if isinstance(source, pd.DataFrame) or source.lower().startswith(("http:", "https:")):
        return False
    with reading(source):
        system, path = fsspec.url_to_fs(source, use_listings_cache=False)
        return bool(system.isdir(path))


def listed(folder: str, *, depth: int = 3) -> list[str]:
    """Return the files under a folder, but for hidden ones, study files and raypipe's outputs."""
    with reading(folder):
        system, root = fsspec.url_to_fs(folder, use_listings_cache=False)
        found = system.find(root, maxdepth=depth, withdirs=True, detail=True)
    kinds = {path[len(root) :].strip("/"): about["type"] for path, about in found.items()}
    outputs = tuple(
        path.removesuffix("raypipe-store") + part
        for path in kinds
        if path.endswith("raypipe-store")
        for part in ("raypipe-store/", "results/", "reports/")
    )
    return sorted(
        path
        for path, kind in kinds.items()
        if kind != "directory"
        and not path.startswith(outputs)
        and not re.search(r"(^|/)\.|\.ya?ml$", path)
    )


@contextmanager
def open_bytes(uri: str) -> Iterator[IO[bytes]]:
    """Open a file as it is stored."""
    with reading(uri):
        system, path = fsspec.url_to_fs(uri, use_listings_cache=False)
        with system.open(path, "rb") as stream:
            yield stream


class _Unpacked(io.RawIOBase):
    """The content of a compressed file, which stops if the file is a bomb."""

    def __init__(self, packed: IO[bytes], compression: str, name: str) -> None:
        self._packed, self._name, self._count = packed, name, 0
        self._content = compr[compression](packed, mode="rb")
        self._start = packed.tell()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._content.readinto(buffer)
        self._count += count
        require_expansion(self._name, self._packed.tell() - self._start, self._count)
        return count


def unpacked(stream: IO[bytes], compression: str | None, name: str) -> IO[bytes]:
    """Return the content of a stream, within the limit on expansion."""
    return io.BufferedReader(_Unpacked(stream, compression, name)) if compression else stream


@contextmanager
def open_text(uri: str) -> Iterator[IO[str]]:
    """Open a plain or compressed file as UTF-8 text, with any line ends."""
    name = redact(uri)
    compression = infer_compression(name.lower())
    with open_bytes(uri) as stream:
        yield io.TextIOWrapper(unpacked(stream, compression, name), encoding="utf-8-sig")


def read_text(uri: str, *, limit: int = 256 * 2**20) -> str:
    """Return the whole of a text file of at most `limit` characters."""
    with open_text(uri) as stream:
        text = stream.read(limit + 1)
    if len(text) > limit:
        raise InputError(
            f"{redact(uri)}: the file is past the limit of {limit // 2**20} MiB for its kind. "
            "Check that it is the right file."
        )
    return text


def sha256(source: Source) -> str:
    """Return the hash of a file, of a folder's files, or of a data frame's labels and values."""
    digest = hashlib.sha256()
    if isinstance(source, pd.DataFrame):
        digest.update(repr(source.columns.tolist()).encode())
        digest.update(pd.util.hash_pandas_object(source, categorize=False).to_numpy().tobytes())
    elif is_folder(source):
        for path in listed(source):
            digest.update(f"{path}\0{sha256(join(source, path))}".encode())
    else:
        with open_bytes(source) as stream:
            while block := stream.read(2**22):
                digest.update(block)
    return digest.hexdigest()
