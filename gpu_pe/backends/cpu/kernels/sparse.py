"""Products of CSR weights with the squared distances."""

from typing import Any

import numpy as np

from gpu_pe.arrays import Array, ceil_div
from gpu_pe.backends.cpu.layout import flatten_rows
from gpu_pe.backends.jit_cache import compile_cached
from gpu_pe.backends.scaling import DistanceScaling
from gpu_pe.backends.sparse_term import choose_accumulator_dtype, compute_term, sum_members
from gpu_pe.threads import get_thread_count, parallel_map, split_range

MAX_STRIP_COLUMNS = 1 << 15  # the sums of this many columns stay in the L2 cache


def multiply_sparse(
    values: np.ndarray,
    weights: Any,
    scaling: DistanceScaling,
    offsets: np.ndarray,
    factor: float,
    dtype: Any,
) -> np.ndarray:
    m, n, sum_dtype = len(offsets), values.shape[1], choose_accumulator_dtype(weights, dtype)
    out, matrix, csr = (
        np.empty((m, n), dtype),
        flatten_rows(values),
        _get_csr_arrays(weights, sum_dtype),
    )
    conversion = scaling.squared, sum_dtype.type(scaling.scale), sum_dtype.type(factor)
    offsets = offsets.astype(sum_dtype)
    task_count = _choose_task_count(weights.nnz * n)
    # Few rows are split by columns.
    width = min(MAX_STRIP_COLUMNS, ceil_div(n, ceil_div(task_count, m)))
    bands = split_range(m, ceil_div(m, task_count))

    def multiply_part(tile: tuple[slice, slice]) -> None:
        rows, columns = tile
        total = np.empty(columns.stop - columns.start, sum_dtype)
        _multiply_rows(
            matrix, csr, conversion, offsets, rows.start, rows.stop, columns.start, total, out
        )

    parallel_map(
        multiply_part, [(rows, columns) for rows in bands for columns in split_range(n, width)]
    )
    return out


def multiply_sparse_at_members(
    values: np.ndarray, weights: Any, scaling: DistanceScaling
) -> np.ndarray:
    out, csr = np.empty(weights.nnz), _get_csr_arrays(weights, np.float64)

    def multiply_part(rows: slice) -> None:
        _multiply_at_members(
            values, csr, scaling.squared, scaling.scale, rows.start, rows.stop, out
        )

    m = weights.shape[0]
    task_count = _choose_task_count(16 * weights.nnz**2 // m)  # each entry read costs a cache line
    parallel_map(multiply_part, split_range(m, ceil_div(m, task_count)))
    return out


def _get_csr_arrays(weights: Any, dtype: Any) -> tuple[np.ndarray, ...]:
    return weights.indptr.astype(int), weights.indices.astype(int), weights.data.astype(dtype)


def _choose_task_count(entry_count: int) -> int:
    """Enough tasks to balance the threads, each large enough to amortize its scheduling."""
    return min(8 * get_thread_count(), 1 + (entry_count >> 19))


@compile_cached
def _multiply_rows(
    matrix: tuple,
    csr: tuple,
    conversion: tuple,
    offsets: Array,
    start: int,
    stop: int,
    left: int,
    total: Array,
    out: Array,
) -> None:
    values, pitch = matrix
    starts, members, weights = csr
    squared, scale, factor = conversion
    for c in range(start, stop):
        result, offset, end = out[c, left:], offsets[c], starts[c + 1]
        total[:] = 0
        for k in range(starts[c], end, 3):  # three rows at once keep memory busier than one
            second, third = min(k + 1, end - 1), min(k + 2, end - 1)
            x, u = values[members[k] * pitch + left :], weights[k]
            y, v = values[members[second] * pitch + left :], weights[second] * (second > k)
            z, w = values[members[third] * pitch + left :], weights[third] * (third > second)
            for j in range(len(total)):
                partial_sum = compute_term(u, x[j], squared, scale)
                partial_sum += compute_term(v, y[j], squared, scale)
                partial_sum += compute_term(w, z[j], squared, scale) + total[j]
                if k + 3 < end:
                    total[j] = partial_sum
                else:
                    result[j] = (partial_sum - offset) * factor
        if starts[c] == end:
            result[: len(total)] = (0 - offset) * factor


@compile_cached
def _multiply_at_members(
    values: Array, csr: tuple, squared: bool, scale: float, start: int, stop: int, out: Array
) -> None:
    starts, members, weights = csr
    transposed = values.T  # so that a sum reads along one row
    for c in range(start, stop):
        span = slice(starts[c], starts[c + 1])
        for k in range(starts[c], starts[c + 1]):
            out[k] = sum_members(
                transposed, members[span], weights[span], members[k], squared, scale
            )
