"""Products of sparse weights with the squared distances, by Numba kernels."""

from typing import Any

import cupy
import numpy as np

from gpu_pe.arrays import Array, ceil_div
from gpu_pe.backends.scaling import DistanceScaling

COMBINATIONS = 4  # for each block, a warp each


def _upload_csr(weights: Any, dtype: Any) -> tuple[Array, Array, Array]:
    """The three arrays of a SciPy CSR matrix, on the GPU."""
    parts = (weights.indptr, np.int64), (weights.indices, np.uint32), (weights.data, dtype)
    starts, members, data = (cupy.asarray(part.astype(part_dtype)) for part, part_dtype in parts)
    return starts, members, data


def multiply_sparse(
    values: Array,
    weights: Any,
    scaling: DistanceScaling,
    offsets: np.ndarray,
    factor: float,
    dtype: Any,
) -> Array:
    from gpu_pe.backends.cuda.jit import launch_kernel
    from gpu_pe.backends.cuda.sparse_kernels import COLUMNS, build_combination_kernel
    from gpu_pe.backends.sparse_term import choose_accumulator_dtype

    m, n = len(offsets), values.shape[1]
    accumulator_type: Any = choose_accumulator_dtype(weights, dtype).type
    out, lanes = cupy.empty((m, n), dtype), min(32, ceil_div(n, COLUMNS))
    launch_kernel(
        build_combination_kernel(scaling.squared, accumulator_type),
        (ceil_div(m, COMBINATIONS), ceil_div(n, COLUMNS * lanes)),
        (lanes, COMBINATIONS),
        values,
        *_upload_csr(weights, accumulator_type),
        cupy.asarray(offsets.astype(accumulator_type)),
        accumulator_type(scaling.scale),
        accumulator_type(factor),
        out,
    )
    return out


THREADS = 64


def multiply_sparse_at_members(values: Array, weights: Any, scaling: DistanceScaling) -> Array:
    from gpu_pe.backends.cuda.jit import launch_kernel
    from gpu_pe.backends.cuda.sparse_kernels import sum_at_members

    out, row_indices = cupy.empty(weights.nnz), cupy.asarray(weights.tocoo().row)
    terms, conversion = (
        _upload_csr(weights, np.float64),
        (scaling.squared, np.float64(scaling.scale)),
    )
    launch_kernel(
        sum_at_members,
        ceil_div(len(out), THREADS),
        THREADS,
        values,
        *terms,
        row_indices,
        *conversion,
        out,
    )
    return out
