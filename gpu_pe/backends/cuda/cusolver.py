"""``cusolverDnXsyevBatched``, cuSOLVER's fastest solver of stacks, which CuPy does not wrap."""

import ctypes
import functools
from ctypes import byref, c_int64, c_size_t, c_void_p
from typing import Any

import cupy
import numpy as np

from gpu_pe.arrays import Array, DeviceArray
from gpu_pe.errors import BackendError

_LOWER = 0  # cublasFillMode_t
_DATA_TYPES = {np.dtype(np.float32): 0, np.dtype(np.float64): 1}  # cudaDataType


@functools.cache
def load_library() -> Any:
    """The cuSOLVER that CuPy uses, or None if it is not found or has no such routine."""
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        path = load_nvidia_dynamic_lib("cusolver").abs_path
        library = ctypes.CDLL(path) if path else None
    except (ImportError, OSError, RuntimeError):
        return None
    return library if hasattr(library, "cusolverDnXsyevBatched") else None


def _get_handle() -> int:
    """CuPy's handle for this thread and device."""
    return cupy.cuda.Device().cusolver_handle


def _call_routine(name: str, *arguments: Any) -> None:
    if status := getattr(load_library(), name)(*arguments):
        raise BackendError(f"{name} failed with status {status}; backend='cpu' does not need it")


def run_syev_batched(matrices: DeviceArray, values: DeviceArray, with_vectors: bool) -> Array:
    """Fill ``values``, and overwrite each symmetric matrix with its eigenvectors, as rows.

    Both arrays are C-contiguous. Returns whether each matrix converged.
    """
    count, n = values.shape
    handle, parameters = c_void_p(_get_handle()), c_void_p()
    _call_routine("cusolverDnSetStream", handle, c_void_p(cupy.cuda.get_current_stream().ptr))
    _call_routine("cusolverDnCreateParams", byref(parameters))
    try:
        data_type = _DATA_TYPES[matrices.dtype]
        problem = (
            *(handle, parameters, int(with_vectors), _LOWER, c_int64(n)),
            *(
                data_type,
                c_void_p(matrices.data.ptr),
                c_int64(n),
                data_type,
                c_void_p(values.data.ptr),
                data_type,
            ),
        )
        device_bytes, host_bytes = c_size_t(), c_size_t()
        sizes = byref(device_bytes), byref(host_bytes)
        _call_routine("cusolverDnXsyevBatched_bufferSize", *problem, *sizes, c_int64(count))
        device_workspace = cupy.empty(device_bytes.value, np.uint8)
        host_workspace = ctypes.create_string_buffer(host_bytes.value)
        workspaces = c_void_p(device_workspace.data.ptr), device_bytes, host_workspace, host_bytes
        info = cupy.zeros(count, np.int32)
        _call_routine(
            "cusolverDnXsyevBatched", *problem, *workspaces, c_void_p(info.data.ptr), c_int64(count)
        )
        cupy.cuda.get_current_stream().synchronize()  # before the host's workspace is freed
    finally:
        _call_routine("cusolverDnDestroyParams", parameters)
    return info == 0
