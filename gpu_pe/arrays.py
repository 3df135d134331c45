"""Conversion to NumPy and CuPy arrays, their precision, and their memory layout."""

import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpu_pe.errors import InputError

type Array = NDArray[Any]
"""A NumPy or a CuPy array. CuPy has no type stubs, so both are checked against NumPy's."""
type DeviceArray = Any
"""A CuPy array whose own attributes are used, such as ``data.ptr``."""

BFLOAT16 = np.dtype(np.float32, metadata={"epsilon": 2.0**-7})
"""The input dtype of bfloat16 values, which NumPy lacks: float32 with their machine epsilon."""

_DLPACK_CUDA = 2, 13  # device memory, managed memory


def is_on_device(data: Any) -> bool:
    """Whether ``data`` is a CuPy, PyTorch or JAX array in one GPU's memory."""
    if not hasattr(type(data), "__dlpack_device__"):
        return hasattr(type(data), "__cuda_array_interface__")
    try:
        return data.__dlpack_device__()[0] in _DLPACK_CUDA
    except (BufferError, TypeError):  # a sharded JAX array; PyArrow strings or nulls
        return False


def is_bfloat16(data: Any) -> bool:
    """Whether ``data`` has the bfloat16 dtype of PyTorch or of ml_dtypes, which JAX uses."""
    dtype = getattr(data, "dtype", None)
    is_builtin = isinstance(dtype, np.dtype) and dtype.isbuiltin == 1
    return not is_builtin and str(dtype).endswith("bfloat16")


def as_array(data: Any, name: str = "distances") -> Array:
    """Real numbers as a CuPy array if they are on a GPU, else as a NumPy array.

    It is a view if possible. bfloat16 is converted to float32, which is exact.
    """
    if type(data) is np.ndarray and data.dtype.kind in "biuf":  # a list may hold millions
        return data
    data = _unwrap_tensor(data)
    array = data if is_on_device(data) else _convert_host_data(data, name)
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} must be real numbers, not {array.dtype}")
    return array


def to_host(array: Any) -> np.ndarray:
    """A NumPy array, downloaded if it is on a GPU."""
    if isinstance(array, np.ndarray):
        return np.asarray(array)
    array = _unwrap_tensor(array)
    return array.get() if is_on_device(array) else np.asarray(array)


def _unwrap_tensor(data: Any) -> Any:
    """Detach from autograd, widen bfloat16, and view any GPU array as CuPy's."""
    if getattr(data, "requires_grad", False) is True:
        data = data.detach()
    if is_bfloat16(data):
        data = data.float() if hasattr(data, "detach") else data.astype(np.float32)
    if not is_on_device(data):
        return data
    import cupy

    if isinstance(data, cupy.ndarray):
        return data
    return cupy.from_dlpack(data) if hasattr(data, "__dlpack__") else cupy.asarray(data)


def _convert_host_data(data: Any, name: str) -> np.ndarray:
    if isinstance(data, str | os.PathLike):
        raise InputError(f"{name} must be numbers; read a file with read_distances or read_numbers")
    if any(hasattr(type(data), name) for name in ("to_arrays", "matrix_data", "obs_names")):
        raise InputError(f"{name} must be numbers; for raw objects, give a metric")
    if hasattr(data, "tocsr"):
        raise InputError(f"{name} must be dense: an absent entry of a sparse matrix is not a zero")
    if hasattr(data, "filled") and data.mask.any():
        data = data.astype(float).filled(np.nan)
    try:
        if (dtype := _get_nullable_float_dtype(data)) is not None:
            return data.to_numpy(dtype, na_value=np.nan)
        array = np.asarray(data)
        return array.astype(np.float64) if array.dtype.kind in "OSTU" else array
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a rectangular array of numbers: {error}") from None


def _get_nullable_float_dtype(data: Any) -> np.dtype | None:
    """The float dtype for a data frame of pandas' nullable or Arrow-backed numbers, else None."""
    dtypes = set(data.dtypes) if hasattr(data, "iloc") and data.ndim == 2 else set()
    if not any(hasattr(dtype, "numpy_dtype") for dtype in dtypes):
        return None
    common = np.result_type(*(getattr(dtype, "numpy_dtype", dtype) for dtype in dtypes))
    return common if common.kind == "f" else np.dtype(np.float64)


def get_float_dtype(dtype: Any) -> np.dtype:
    """float32 and float16 are computed in float32; everything else in float64."""
    dtype = np.dtype(dtype)
    return np.dtype(np.float32 if dtype.kind == "f" and dtype.itemsize <= 4 else np.float64)


def get_product_dtype(stored_dtype: np.dtype, block: Array) -> np.dtype:
    """The dtype in which stored values multiply a block of vectors: the wider of the two."""
    return np.promote_types(get_float_dtype(stored_dtype), block.dtype)


def get_epsilon(dtype: Any) -> float:
    """The machine epsilon of an input dtype. Integers have that of float64."""
    dtype = np.dtype(dtype)
    if dtype.metadata and "epsilon" in dtype.metadata:
        return dtype.metadata["epsilon"]
    return float(np.finfo(dtype if dtype.kind == "f" and dtype.itemsize < 8 else np.float64).eps)


def count_signs(values: Array, tolerance: float) -> tuple[int, int]:
    """How many values are above the tolerance, and how many below its negative."""
    return int((values > tolerance).sum()), int((values < -tolerance).sum())


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def has_contiguous_rows(matrix: Array) -> bool:
    """Whether kernels can read the matrix without a copy."""
    row_stride, column_stride = matrix.strides
    is_forward = row_stride >= 0 and row_stride % matrix.itemsize == 0
    return is_forward and (column_stride == matrix.itemsize or matrix.shape[1] <= 1)


def get_row_pitch(matrix: Array) -> int:
    """The number of items from the start of one row to the next. Kernels take no other stride."""
    if not has_contiguous_rows(matrix):
        raise TypeError(f"a kernel was given a matrix with strides {matrix.strides}")
    return matrix.strides[0] // matrix.itemsize
