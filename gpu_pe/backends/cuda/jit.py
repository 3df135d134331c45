"""The one importer of ``numba.cuda``. Kernels written in Python take ``cuda`` from here."""

import warnings
from importlib import import_module
from typing import Any

import numpy as np

from gpu_pe.arrays import is_on_device
from gpu_pe.backends.cuda import get_numba_cuda_unavailable_reason
from gpu_pe.errors import BackendError

if _reason := get_numba_cuda_unavailable_reason():
    raise BackendError(f"this job cannot run on the GPU: {_reason}; choose the backend 'cpu'")

if not hasattr(np, "row_stack"):  # NumPy 2.5 dropped a name that numba-cuda reads once
    vars(np)["row_stack"] = np.vstack
    try:
        import_module("numba.cuda.np.arrayobj")
    finally:
        del vars(np)["row_stack"]

from numba import cuda

__all__ = ["cuda", "launch_kernel"]

Shape = int | tuple[int, ...]


def launch_kernel(kernel: Any, grid: Shape, block: Shape, *arguments: Any) -> None:
    """Queue a ``cuda.jit`` kernel on CuPy's current stream.

    The arguments are CuPy arrays, scalars, and plain tuples of them.
    """
    import cupy

    # On a thread with no context yet, Numba would take device 0.
    with cuda.gpus[cupy.cuda.get_device_id()], warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*Grid size")
        stream = cuda.external_stream(cupy.cuda.get_current_stream().ptr or 1)  # 1: the default
        kernel[grid, block, stream](*_wrap_argument(arguments))


def _wrap_argument(argument: Any) -> Any:
    if isinstance(argument, tuple):
        return tuple(map(_wrap_argument, argument))
    return cuda.as_cuda_array(argument, sync=False) if is_on_device(argument) else argument
