"""Matrices that move to a temporary file when they are large, and are worked on a block at a time.

Every function here takes an array and a `DiskMatrix` alike, and gives the same numbers for both.
"""

import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from copy import copy
from typing import Any, Self, TypeAlias

import numpy as np

from raypipe.errors import StorageError

MAX_IN_MEMORY = 2**28
"""The bytes past which a matrix is kept on disk."""

_BLOCK_CELLS, _TILE_CELLS, _NARROWEST_TILE = 2**16, 2**21, 2**10
_Positions: TypeAlias = range | np.ndarray


class _Scratch:
    """A file without a name, which vanishes with its last user or with the process."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.raw.close)

    def read(self, offset: int, into: np.ndarray) -> None:
        self._file.seek(offset)
        self._file.readinto(into.data)

    def write(self, offset: int, values: np.ndarray) -> None:
        try:
            self._file.seek(offset)
            self._file.write(np.ascontiguousarray(values).data)
            self._file.flush()
        except OSError as error:
            raise StorageError(
                f"{tempfile.gettempdir()}: a large matrix cannot be kept here while it is read "
                f"({error.strerror}). Set TMPDIR to a folder with room for 8 bytes for each value."
            ) from None


class DiskMatrix:
    """A matrix in a temporary file. Indexing reads a part of it into an array, or writes one.

    The indices of rows and of columns select independently, as with `numpy.ix_`. The file is read
    and not mapped, since mapped pages count as the process's memory.
    """

    def __init__(self, shape: tuple[int, int], dtype: type = np.float32) -> None:
        self.shape, self.dtype = shape, np.dtype(dtype)
        self.by_columns, self._scratch = False, _Scratch()

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def size(self) -> int:
        """The number of cells."""
        return self.shape[0] * self.shape[1]

    @property
    def T(self) -> Self:
        """The same file, with rows and columns swapped."""
        swapped = copy(self)
        swapped.shape, swapped.by_columns = self.shape[::-1], not self.by_columns
        return swapped

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def __getitem__(self, key: Any) -> np.ndarray:
        rows, columns, shape = self._positions(key)
        found = np.empty((len(rows), len(columns)), self.dtype)
        for part, offset, span, within in self._runs(rows, columns):
            stored = found[part] if within is None else np.empty(span, self.dtype)
            self._scratch.read(offset, stored)
            if within is not None:
                found[part] = stored.take(within, axis=1)
        return (found.T if self.by_columns else found).reshape(shape)

    def __setitem__(self, key: Any, values: np.ndarray | float) -> None:
        rows, columns, shape = self._positions(key)
        given = np.broadcast_to(np.asarray(values, self.dtype), shape)
        given = (given.T if self.by_columns else given).reshape(len(rows), len(columns))
        for part, offset, span, within in self._runs(rows, columns):
            stored = given[part]
            if within is not None:
                self._scratch.read(offset, stored := np.empty(span, self.dtype))
                stored[:, within] = given[part]
            self._scratch.write(offset, stored)

    def _positions(self, key: Any) -> tuple[_Positions, _Positions, list[int]]:
        """Return the rows and the columns of the file that an index selects, and their shape."""
        parts = key if isinstance(key, tuple) else (key, slice(None))
        found: list[_Positions] = [
            range(n)[part] if isinstance(part, slice) else np.arange(n)[part].ravel()
            for part, n in zip(parts, self.shape, strict=True)
        ]
        shape = [len(at) for at, part in zip(found, parts, strict=True) if not np.isscalar(part)]
        return found[self.by_columns], found[not self.by_columns], shape

    def _runs(
        self, rows: _Positions, columns: _Positions
    ) -> Iterator[tuple[slice, int, tuple[int, int], np.ndarray | None]]:
        """Yield each stretch of the file to visit.

        A stretch is its part of `rows`, its offset, its shape, and where in it the `columns` are,
        or None if they are all of it.
        """
        if not len(rows) or not len(columns):
            return
        if isinstance(columns, range) and columns.step == 1:
            first, span, within = columns.start, len(columns), None
        else:
            first = int(np.min(columns))
            within = np.asarray(columns) - first
            span = int(within.max()) + 1
        width, rows = self.shape[not self.by_columns], np.asarray(rows)
        longest = max(1, _TILE_CELLS // width) if span == width else 1
        starts = np.flatnonzero((np.diff(rows, prepend=-2) != 1) | (rows % longest == 0)).tolist()
        for start, stop in zip(starts, [*starts[1:], len(rows)], strict=True):
            offset = (int(rows[start]) * width + first) * self.dtype.itemsize
            yield slice(start, stop), offset, (stop - start, span), within


Values: TypeAlias = np.ndarray | DiskMatrix


def allocate(shape: tuple[int, int], dtype: type = np.float32) -> Values:
    """Return a matrix that is yet to be filled."""
    large = shape[0] * shape[1] * np.dtype(dtype).itemsize > MAX_IN_MEMORY
    return DiskMatrix(shape, dtype) if large else np.empty(shape, dtype)


def stack(parts: Iterable[np.ndarray], width: int, dtype: type = np.float32) -> Values:
    """Return blocks of rows as one matrix."""
    buffer, spilled = bytearray(), None
    for part in parts:
        buffer += np.ascontiguousarray(part, dtype).data  # Grows in place.
        if spilled is not None or len(buffer) > MAX_IN_MEMORY:
            spilled = DiskMatrix((0, width), dtype) if spilled is None else spilled
            start = len(spilled)
            rows: np.ndarray = np.frombuffer(buffer, dtype).reshape(-1, width)
            spilled.shape = (start + len(rows), width)
            spilled[start:], buffer = rows, bytearray()
    return np.frombuffer(buffer, dtype).reshape(-1, width) if spilled is None else spilled


def slices(length: int, step: int) -> Iterator[slice]:
    """Cut a range into steps."""
    return (slice(start, start + step) for start in range(0, length, step))


def row_slices(values: Values) -> Iterator[slice]:
    """Yield successive ranges of rows, each small enough to copy."""
    return slices(len(values), max(1, _BLOCK_CELLS // max(1, values.shape[1])))


def blocks(values: Values) -> Iterator[np.ndarray]:
    """Yield successive blocks of rows, to read."""
    return (values[rows] for rows in row_slices(values))


def update(values: Values, function: Callable[[np.ndarray], np.ndarray]) -> None:
    """Replace each block of rows by what `function` makes of it."""
    for rows in row_slices(values):
        values[rows] = function(values[rows])


def _by_columns(values: Values) -> bool:
    if isinstance(values, DiskMatrix):
        return values.by_columns
    return values.strides[0] < values.strides[1]


def extremes(values: Values) -> tuple[np.ndarray, np.ndarray]:
    """Return the least and the greatest value of each column; NaN if it has none."""
    low, high = np.full((2, values.shape[1]), np.nan, values.dtype)
    if _by_columns(values):
        for part in row_slices(values.T):
            block = values[:, part]
            low[part], high[part] = (f.reduce(block, initial=np.nan) for f in (np.fmin, np.fmax))
        return low, high
    for block in blocks(values):
        np.fmin(low, np.fmin.reduce(block), out=low)
        np.fmax(high, np.fmax.reduce(block), out=high)
    return low, high


def value_range(values: Values) -> tuple[float, float]:
    """Return the least and the greatest value; NaN if there is none."""
    low, high = extremes(values.T if _by_columns(values) else values)
    return float(np.fmin.reduce(low, initial=np.nan)), float(np.fmax.reduce(high, initial=np.nan))


def find(values: Values, test: Callable[[np.ndarray], np.ndarray]) -> Iterator[tuple[int, int]]:
    """Yield the row and the column of each cell that passes a test."""
    for rows in row_slices(values):
        for row, column in np.argwhere(test(values[rows])).tolist():
            yield rows.start + row, column


def select(
    values: Values, rows: np.ndarray, columns: np.ndarray, *, in_memory: bool = False
) -> Values:
    """Return a copy of some rows and columns, in the order of their given positions."""
    shape, dtype = (len(rows), len(columns)), values.dtype.type
    chosen = np.empty(shape, dtype) if in_memory else allocate(shape, dtype)
    if _by_columns(values):
        for part in slices(len(columns), max(_NARROWEST_TILE, _TILE_CELLS // max(1, len(values)))):
            chosen[:, part] = values.T[columns[part]].take(rows, axis=1).T
    else:
        for part in slices(len(rows), max(1, _BLOCK_CELLS // max(1, values.shape[1]))):
            chosen[part] = values[rows[part]].take(columns, axis=1)
    return chosen
