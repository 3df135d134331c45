"""Feature tables in compressed sparse row (CSR) form: conversions and row operations."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from gpu_pe.arrays import as_array, get_float_dtype, to_host
from gpu_pe.errors import InputError, TooLargeError
from gpu_pe.ids import format_names
from gpu_pe.memory import format_bytes, get_available_host_bytes
from gpu_pe.metrics.objects import Objects, cache_per_objects

_MAX_FEATURE_COUNT = 1 << 30  # indices are int32, and a signed table doubles its columns


def pack_sparse(
    matrix: Any, ids: tuple[str, ...] | None = None, features: tuple[str, ...] | None = None
) -> Objects:
    """A copy of a SciPy or CuPy sparse matrix, with sorted indices and no stored zeros."""
    if matrix.ndim != 2 or not matrix.shape[0] or matrix.shape[1] > _MAX_FEATURE_COUNT:
        raise InputError(
            "a sparse table must have the shape (objects, features), with at least 1 object and "
            f"at most {_MAX_FEATURE_COUNT:,} features, not {matrix.shape}"
        )
    matrix = matrix.get() if type(matrix).__module__.startswith("cupyx") else matrix
    matrix = copy_to_csr(matrix, "objects")
    matrix.eliminate_zeros()
    return Objects(
        matrix.data[:, None],
        matrix.indptr.astype(np.int64),
        "sparse",
        ids,
        features,
        feature_indices=matrix.indices.astype(np.int32, copy=False),
        feature_count=matrix.shape[1],
    )


def copy_to_csr(matrix: Any, name: str) -> Any:
    """A validated SciPy CSR array of floats, with sorted indices and no duplicates."""
    from scipy.sparse import csr_array

    dtype = get_float_dtype(as_array(np.empty(0, matrix.dtype), name).dtype)
    matrix = csr_array(matrix.astype(dtype))
    matrix.check_format()
    matrix.sum_duplicates()
    return matrix


def as_sparse(objects: Objects) -> Objects:
    """A table in sparse form, on the host."""
    if objects.kind == "sparse":
        return objects
    values, (row_count, feature_count) = to_host(objects.values), objects.shape
    flat_indices = np.flatnonzero(values != 0)
    return replace(
        objects,
        values=values.take(flat_indices)[:, None],
        offsets=np.searchsorted(flat_indices, np.arange(row_count + 1) * feature_count),
        kind="sparse",
        feature_indices=(flat_indices % feature_count).astype(np.int32),
        feature_count=feature_count,
    )


def as_dense(objects: Objects) -> Objects:
    """A sparse table in dense form, with 0 for absent entries. Other objects are unchanged."""
    if objects.kind != "sparse":
        return objects
    byte_count = math.prod(objects.shape) * objects.dtype.itemsize
    if byte_count > get_available_host_bytes():
        raise TooLargeError(
            f"this metric needs the sparse table in dense form, but {format_bytes(byte_count)} "
            "exceeds the available memory; drop its rarest features"
        )
    values, offsets = to_csr(objects).toarray(), np.arange(len(objects) + 1)
    return replace(objects, values=values, offsets=offsets, kind="table", feature_indices=None)


def to_csr(objects: Objects) -> Any:
    """A SciPy CSR array that may share its memory with the sparse ``objects``."""
    from scipy.sparse import csr_array

    arrays = to_host(objects.values)[:, 0], objects.feature_indices, objects.offsets
    return csr_array(arrays, objects.shape)


def get_nonzeros(objects: Objects) -> np.ndarray:
    """The stored values of a sparse table, in float64 on the host."""
    return to_host(objects.values)[:, 0].astype(np.float64, copy=False)


def replace_nonzeros(objects: Objects, nonzeros: np.ndarray) -> Objects:
    return replace(objects, values=nonzeros[:, None])


def reduce_rows(ufunc: np.ufunc, objects: Objects, nonzeros: np.ndarray) -> np.ndarray:
    """``ufunc.reduce`` over each row's part of ``nonzeros``; 0 for an empty row."""
    result, is_filled = np.zeros(len(objects)), objects.lengths > 0
    result[is_filled] = ufunc.reduceat(nonzeros, objects.offsets[:-1][is_filled])
    return result


@cache_per_objects
def sum_powers(objects: Objects, power: int) -> np.ndarray:
    nonzeros = get_nonzeros(objects)
    return reduce_rows(np.add, objects, nonzeros if power == 1 else nonzeros**power)


def divide_rows(objects: Objects, divisors: np.ndarray) -> Objects:
    return replace_nonzeros(objects, get_nonzeros(objects) / divisors.repeat(objects.lengths))


def map_features(objects: Objects, new_indices: np.ndarray, feature_count: int) -> Objects:
    """Move feature ``f`` of a sparse table to column ``new_indices[f]``. Names are dropped."""
    from scipy.sparse import csr_array

    arrays = to_host(objects.values)[:, 0].copy(), new_indices[objects.feature_indices]
    matrix = csr_array((*arrays, objects.offsets), (len(objects), feature_count))
    matrix.sort_indices()
    return replace(
        objects,
        values=matrix.data[:, None],
        features=None,
        feature_indices=matrix.indices.astype(np.int32, copy=False),
        feature_count=feature_count,
    )


def join_features(x: Objects, y: Objects) -> Objects:
    """``x`` in sparse form, with the features of ``y`` followed by those that ``y`` lacks."""
    x_names, y_names = x.features or (), y.features or ()
    indices = {name: index for index, name in enumerate(y_names)}
    new_indices = np.array([indices.setdefault(name, len(indices)) for name in x_names], np.int32)
    if len(indices) == len(x_names) + len(y_names):
        raise InputError(
            f"the two tables have no feature in common: one has {format_names(x_names)}, "
            f"and the other {format_names(y_names)}"
        )
    return map_features(as_sparse(x), new_indices, len(indices))
