"""Triangle inequality violations, and the shortest two-edge paths.

Rows of ``left`` are interleaved, one to a lane, so that nothing is reduced across lanes. Each
vector of them is added to four rows of ``right``, whose results stay in registers.
"""

from typing import Any

import numpy as np
from numba import njit

from gpu_pe.arrays import Array, ceil_div
from gpu_pe.backends.cpu.kernels.lanes import select
from gpu_pe.backends.cpu.kernels.simd import REGISTER_BYTES, get_lane_count, load, splat, store
from gpu_pe.backends.cpu.layout import allocate_aligned_zeros, flatten_rows
from gpu_pe.backends.jit_cache import compile_cached
from gpu_pe.threads import parallel_map, split_range

_STRIP_ROWS = 64  # rows of ``right`` in a task, which stay in cache


def count_violations(left: Array, right: Array, limits: Array, path_lengths: Array) -> int:
    """Fill ``path_lengths``, and return the count."""
    (m, n), lanes = left.shape, REGISTER_BYTES // left.itemsize
    packed = allocate_aligned_zeros((ceil_div(m, lanes), n, lanes), left.dtype)
    for group, rows in zip(packed, split_range(m, lanes), strict=True):
        group[:, : rows.stop - rows.start] = left[rows].T

    def scan_part(strip: slice) -> int:
        width = strip.stop - strip.start
        buffers = np.zeros((3, _STRIP_ROWS, len(packed) * lanes), left.dtype)
        buffers[0, :width, :m] = limits[:, strip].T
        _scan_strip(packed.reshape(len(packed), -1), *flatten_rows(right[strip]), width, *buffers)
        path_lengths[:, strip] = buffers[2, :width, :m].T
        return int(buffers[1, :width, :m].sum(dtype=np.float64))

    return sum(parallel_map(scan_part, split_range(len(right), _STRIP_ROWS)))


@njit(inline="always")
def _update_state(state: tuple, sums: Any, one: Any) -> tuple:
    limit, count, minima = state
    return limit, select(sums < limit, count + one, count), select(minima < sums, minima, sums)


@compile_cached
def _scan_strip(
    packed: Array, right: Array, pitch: int, width: int, limits: Array, counts: Array, minima: Array
) -> None:
    """``limits``, ``counts`` and ``minima`` are transposed. Float counts are exact up to 2**24."""
    lanes, scalar_type = get_lane_count(packed), packed.dtype.type
    zero, one, infinity = splat(scalar_type(0)), splat(scalar_type(1)), splat(scalar_type(np.inf))
    step = limits.shape[1]
    for group in range(len(packed)):
        left = packed[group]
        for j in range(0, width, 4):
            offset, last = j * step + group * lanes, width - 1
            a = load(limits, offset, lanes), zero, infinity
            b = load(limits, offset + step, lanes), zero, infinity
            c = load(limits, offset + 2 * step, lanes), zero, infinity
            d = load(limits, offset + 3 * step, lanes), zero, infinity
            row_a, row_b = right[j * pitch :], right[min(j + 1, last) * pitch :]
            row_c, row_d = right[min(j + 2, last) * pitch :], right[min(j + 3, last) * pitch :]
            for k in range(len(left) // lanes):
                edges = load(left, k * lanes, lanes)
                a = _update_state(a, edges + splat(row_a[k]), one)
                b = _update_state(b, edges + splat(row_b[k]), one)
                c = _update_state(c, edges + splat(row_c[k]), one)
                d = _update_state(d, edges + splat(row_d[k]), one)
            for state in a, b, c, d:
                store(counts, offset, state[1])
                store(minima, offset, state[2])
                offset += step
