"""The device and the one thread that work runs on. One thread keeps results the same everywhere."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

from threadpoolctl import threadpool_limits

from raypipe.errors import InputError

ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
"""The environment that limits libraries yet to be loaded."""


@contextmanager
def one_thread() -> Iterator[None]:
    """Limit torch and BLAS for a while, in a process that is not ours to change for good."""
    import torch

    import_module("scipy.linalg")  # It has a BLAS of its own, which must be loaded to be limited.
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with threadpool_limits(1):
            yield
    finally:
        torch.set_num_threads(before)


def torch_device(wanted: str) -> str:
    """Return the device for the setting `wanted`: auto, cpu or gpu."""
    if wanted == "cpu":
        return "cpu"
    import torch

    if torch.cuda.is_available():
        return "cuda"
    if wanted == "gpu":
        raise InputError(
            "`device: gpu` is set, but torch finds no CUDA device. Install torch's CUDA build on a "
            "machine with a GPU, or set `device: auto`."
        )
    return "cpu"
