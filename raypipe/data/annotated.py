"""AnnData and MuData files."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd

from raypipe.data import files
from raypipe.data.matrix import Matrix, tidy
from raypipe.errors import InputError

EXTENSIONS = (".h5ad", ".h5mu")


@contextmanager
def _open(uri: str) -> Iterator[tuple[Any, Any]]:
    """Yield the HDF5 file and the function that reads one of its elements."""
    try:
        import h5py
        from anndata.io import read_elem
    except ImportError:
        raise InputError(
            f"{files.redact(uri)}: this format needs the extra `anndata`. In raypipe's folder, "
            "run: pip install '.[anndata]'"
        ) from None
    with (
        files.open_bytes(uri) as stream,
        h5py.File(stream, "r") as file,
        warnings.catch_warnings(action="ignore"),
    ):
        yield file, read_elem


def _member(group: Any, key: str, setting: str, name: str) -> Any:
    choices = list(group or [])
    if key not in choices:
        raise InputError(
            f"{name}: there is no {setting} {key!r}. Set `{setting}` to one of {choices}."
        )
    return group[key]


def read_annotated(uri: str, *, modality: str, layer: str | None) -> Matrix:
    """Return one matrix of the file. By the format's convention, its rows are samples."""
    name = files.redact(uri)
    with _open(uri) as (file, read):
        group = _member(file["mod"], modality, "modality", name) if "mod" in file else file
        stored = _member(group.get("layers"), layer, "layer", name) if layer else group["X"]
        files.require_size(name, *stored.attrs.get("shape", getattr(stored, "shape", (0, 0))))
        if hasattr(stored, "nbytes"):
            files.require_expansion(name, stored.id.get_storage_size(), stored.nbytes)
        values = read(stored).astype(np.float32)
        values = values.toarray() if hasattr(values, "toarray") else values
        samples, features = (read(group[axis]).index.astype(str) for axis in ("obs", "var"))
    return tidy(Matrix(name, samples, features, values, features_in_rows=False))


def read_observations(uri: str) -> pd.DataFrame:
    """Return the file's table of samples."""
    with _open(uri) as (file, read):
        frame = read(file["obs"])
    frame.attrs["name"] = files.redact(uri)
    return frame
