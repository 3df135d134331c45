"""The Numba kernels of ``compute_pairwise``. Each takes a tile's part of ``Rows`` and ``Columns``.

In a recurrence a thread has one pair, and a warp one object of x against a group of y: its reads
of x are broadcasts, and those of y and of its own scratch are coalesced. Warps take such jobs from
a queue, which balances unequal lengths and lets the scratch be sized by the grid. ``jobs`` is that
queue's counter and the tile's ``diagonal_offset``.
"""

import functools
from typing import Any

import numpy as np
from numba import uint32, uint64

from gpu_pe.backends.cuda.jit import cuda
from gpu_pe.backends.formulas import cache_by_function, count_required_steps, register_inline
from gpu_pe.backends.jit_cache import attach_cache
from gpu_pe.metrics.alignment import compute_alignment
from gpu_pe.metrics.dtw import compute_dtw
from gpu_pe.metrics.function import Function
from gpu_pe.metrics.operations import cast_like
from gpu_pe.metrics.reductions import Reduction
from gpu_pe.metrics.substitution import CODE_COUNT

WARP, BLOCK = 32, 128
STRIP_HEIGHT = 16  # rows of a strip in registers; on an H100, DTW with 8 is a third slower
SIDE = 16
DEPTH = 16
THREAD_ROWS, THREAD_COLUMNS = 8, 4  # each of those threads owns this many totals
BLOCK_ROWS, BLOCK_COLUMNS = SIDE * THREAD_ROWS, SIDE * THREAD_COLUMNS
_SCORE_COUNT = CODE_COUNT * CODE_COUNT


@functools.cache
def build_reduction_kernel(reduction: Reduction) -> Any:
    """Launch (rows / BLOCK_ROWS, groups) blocks of (SIDE, SIDE). Bound by arithmetic."""
    step, finish, _ = reduction

    def reduce_features(
        x: Any,
        y: Any,
        first_group: int,
        diagonal_offset: int,
        out: Any,
        x_scalars: Any,
        y_scalars: Any,
    ) -> None:
        # The masks change nothing, but show the compiler that no index is negative.
        tx, ty, features = cuda.threadIdx.x & (SIDE - 1), cuda.threadIdx.y & (SIDE - 1), x.shape[1]
        top = np.int64(cuda.blockIdx.x) * BLOCK_ROWS
        left = np.int64(cuda.blockIdx.y) * BLOCK_COLUMNS
        if top >= left + BLOCK_COLUMNS + diagonal_offset:
            return
        staged_x = cuda.shared.array((BLOCK_ROWS, DEPTH), out.dtype, alignment=16)
        staged_y = cuda.shared.array((DEPTH, BLOCK_COLUMNS), out.dtype, alignment=16)
        totals = cuda.local.array((THREAD_ROWS, THREAD_COLUMNS), out.dtype)
        b = cuda.local.array(THREAD_COLUMNS, out.dtype)
        zero, group_start = cast_like(x[0, 0], 0), (first_group + cuda.blockIdx.y) * features
        for r in range(THREAD_ROWS):
            for c in range(THREAD_COLUMNS):
                totals[r, c] = zero
        for first in range(0, features, DEPTH):
            for r in range(THREAD_ROWS):
                row = min(top + ty + SIDE * r, len(x) - 1)
                staged_x[ty + SIDE * r, tx] = x[row, first + tx] if first + tx < features else zero
            for c in range(THREAD_COLUMNS):
                lane, is_in_range = tx + SIDE * c, first + ty < features
                staged_y[ty, lane] = y[group_start + first + ty, lane] if is_in_range else zero
            cuda.syncthreads()
            for k in range(DEPTH):
                for c in range(THREAD_COLUMNS):  # adjacent: one vector load
                    b[c] = staged_y[k & (DEPTH - 1), THREAD_COLUMNS * tx + c]
                for r in range(THREAD_ROWS):
                    a = staged_x[ty + SIDE * r, k & (DEPTH - 1)]
                    for c in range(THREAD_COLUMNS):
                        totals[r, c] = step(totals[r, c], a, b[c])
            cuda.syncthreads()
        for r in range(THREAD_ROWS):
            for c in range(THREAD_COLUMNS):
                i, j = top + ty + SIDE * r, left + THREAD_COLUMNS * tx + c
                if i < out.shape[0] and j < out.shape[1]:
                    out[i, j] = finish(totals[r, c], x_scalars[i] + y_scalars[j])

    return attach_cache(cuda.jit(reduce_features))


@register_inline
def _dequeue_job(jobs: Any, out: Any) -> tuple[int, int]:
    """A row of ``out`` and a group of its columns, the same for the whole warp; at the end, -1."""
    queue, diagonal_offset = jobs
    while True:
        job = cuda.atomic.add(queue, 0, 1) if cuda.threadIdx.x % WARP == 0 else np.int32(0)
        job = np.int64(cuda.shfl_sync(0xFFFFFFFF, job, 0))
        i, group = job % out.shape[0], job // out.shape[0]  # consecutive jobs share a group
        if group * WARP >= out.shape[1]:
            return -1, -1
        if i < (group + 1) * WARP + diagonal_offset - 1:
            return i, group


@register_inline
def _get_pair(x: Any, y: Any, i: int, group: int, diagonal_offset: int, channels: int) -> Any:
    """This thread's two objects, each with its step count; for y, the warp's maximum."""
    (x_values, x_starts), (y_values, y_starts, lengths) = x, y
    a = x_values[x_starts[i] : x_starts[i + 1]]
    b = y_values[y_starts[group] :, cuda.threadIdx.x % WARP]
    return a, len(a) // channels, b, count_required_steps(lengths, group, diagonal_offset, i)


@functools.cache
def build_dtw_kernel(is_multichannel: bool, is_banded: bool) -> Any:
    """``edges``: (warps, longest + 2, WARP)."""

    def compute_dtw_tile(
        x: Any, y: Any, jobs: Any, out: Any, edges: Any, channels: int, window: int
    ) -> None:
        lane, width = cuda.threadIdx.x % WARP, channels if is_multichannel else 1
        edge = edges[cuda.grid(1) // WARP, :, lane]
        registers = (
            cuda.local.array(STRIP_HEIGHT, out.dtype),
            cuda.local.array(STRIP_HEIGHT, out.dtype),
            cuda.local.array(STRIP_HEIGHT, out.dtype),
        )
        i, group = _dequeue_job(jobs, out)
        while i >= 0:
            pair, lengths = _get_pair(x, y, i, group, jobs[1], width), y[2][group]
            band = window, cast_like(pair[0][0], lengths[lane]), lengths[WARP - 1]
            compute_dtw(pair, band, edge, registers, width, is_multichannel, is_banded)
            out[i, group * WARP + lane] = edge[lengths[lane]]
            i, group = _dequeue_job(jobs, out)

    return attach_cache(cuda.jit(compute_dtw_tile))


@functools.cache
def build_listed_dtw_kernel(is_multichannel: bool, is_banded: bool) -> Any:
    """``edges``: (longest + 2, threads). ``values`` ends in one extra step."""

    def compute_listed_dtw_pairs(
        values: Any,
        starts: Any,
        rows: Any,
        candidates: Any,
        out: Any,
        edges: Any,
        channels: int,
        window: int,
    ) -> None:
        thread, width = np.int64(cuda.grid(1)), channels if is_multichannel else 1
        edge = edges[:, thread]
        registers = (
            cuda.local.array(STRIP_HEIGHT, out.dtype),
            cuda.local.array(STRIP_HEIGHT, out.dtype),
            cuda.local.array(STRIP_HEIGHT, out.dtype),
        )
        for entry in range(thread, out.size, edges.shape[1]):
            row, column = entry // out.shape[1], entry % out.shape[1]
            i, j = rows[row], candidates[row, column]
            if j < len(starts) - 1:
                n, m = (starts[i + 1] - starts[i]) // width, (starts[j + 1] - starts[j]) // width
                pair = values[starts[i] :], n, values[starts[j] :], m
                band = window, cast_like(values[0], m), m
                compute_dtw(pair, band, edge, registers, width, is_multichannel, is_banded)
                out[row, column] = edge[m]

    return attach_cache(cuda.jit(compute_listed_dtw_pairs))


@functools.cache
def build_alignment_kernel(local: bool) -> Any:
    """``edges``: (warps, 2 (longest + 2), WARP)."""

    def compute_alignment_tile(x: Any, y: Any, jobs: Any, out: Any, edges: Any, costs: Any) -> None:
        table, opening, extension = costs
        scores = cuda.shared.array(_SCORE_COUNT, out.dtype)
        for index in range(cuda.threadIdx.x, _SCORE_COUNT, cuda.blockDim.x):
            scores[index] = table[index]
        cuda.syncthreads()
        lane, warp_index, half = cuda.threadIdx.x % WARP, cuda.grid(1) // WARP, edges.shape[1] // 2
        edge, gaps = edges[warp_index, :half, lane], edges[warp_index, half:, lane]
        registers = (
            cuda.local.array(STRIP_HEIGHT, uint32),
            cuda.local.array(STRIP_HEIGHT, out.dtype),
            cuda.local.array(STRIP_HEIGHT, out.dtype),
        )
        i, group = _dequeue_job(jobs, out)
        while i >= 0:
            pair = _get_pair(x, y, i, group, jobs[1], 1)
            compute_alignment(
                pair, (scores, CODE_COUNT, opening, extension), edge, gaps, registers, local
            )
            out[i, group * WARP + lane] = edge[y[2][group, lane]]
            i, group = _dequeue_job(jobs, out)

    return attach_cache(cuda.jit(compute_alignment_tile))


@register_inline
def _compute_edit_distance(a: Any, b: Any, m: int, edge: Any, planes: Any) -> int:
    """Myers (1999): 64 rows of the table are two words, which hold the signs of their differences.

    ``planes[k]`` holds bit k of a strip's letters, so that matching them needs no alphabet.
    ``edge`` holds the differences along the last row, as 1 for +1 and 2 for -1.
    """
    zero, one = uint64(0), uint64(1)
    for c in range(m):
        edge[c] = 1
    for top in range(0, len(a), 64):
        last = uint64(min(64, len(a) - top) - 1)
        for k in range(len(planes)):
            planes[k] = zero
        for r in range(min(64, len(a) - top)):
            for k in range(len(planes)):
                planes[k] |= (uint64(a[top + r]) >> uint64(k) & one) << uint64(r)
        vertical_positive, vertical_negative = ~zero, zero
        for c in range(m):
            letter, carry, equal = uint64(b[c]), uint64(edge[c]), ~zero
            for k in range(len(planes)):
                equal &= planes[k] if letter >> uint64(k) & one else ~planes[k]
            vertical = equal | vertical_negative
            equal |= carry >> one
            horizontal = (
                ((equal & vertical_positive) + vertical_positive) ^ vertical_positive
            ) | equal
            up = vertical_negative | ~(horizontal | vertical_positive)
            down = vertical_positive & horizontal
            edge[c] = (up >> last & one) | (down >> last & one) << one
            up, down = up << one | carry & one, down << one | carry >> one
            vertical_positive, vertical_negative = down | ~(vertical | up), up & vertical
    distance = len(a)
    for c in range(m):
        distance += int(edge[c] & 1) - int(edge[c] >> 1)
    return distance


@functools.cache
def build_levenshtein_kernel(bits: int) -> Any:
    """For letters of this many bits. ``edges``: (warps, longest + 1, WARP)."""

    def compute_levenshtein_tile(x: Any, y: Any, jobs: Any, out: Any, edges: Any) -> None:
        lane, planes = cuda.threadIdx.x % WARP, cuda.local.array(bits, uint64)
        edge = edges[cuda.grid(1) // WARP, :, lane]
        i, group = _dequeue_job(jobs, out)
        while i >= 0:
            a, _, b, step_count = _get_pair(x, y, i, group, jobs[1], 1)
            m = min(step_count, y[2][group, lane])
            out[i, group * WARP + lane] = _compute_edit_distance(a, b, m, edge, planes)
            i, group = _dequeue_job(jobs, out)

    return attach_cache(cuda.jit(compute_levenshtein_tile))


@cache_by_function
def build_function_kernel(metric: Function) -> Any:
    """Both sets are ``Rows``. ``scratch``: (warps, size, WARP)."""
    function, has_scratch = cuda.jit(metric.function, device=True), metric.has_scratch

    @cuda.jit
    def apply_function(
        rows: Any, columns: Any, jobs: Any, out: Any, scratch: Any, extra_arguments: Any
    ) -> None:
        (x, x_starts), (y, y_starts), lane = rows, columns, cuda.threadIdx.x % WARP
        i, group = _dequeue_job(jobs, out)
        while i >= 0:
            j = group * WARP + lane
            if j < len(y_starts) - 1:
                a, b = x[x_starts[i] : x_starts[i + 1]], y[y_starts[j] : y_starts[j + 1]]
                if has_scratch:
                    out[i, j] = function(
                        a, b, scratch[cuda.grid(1) // WARP, :, lane], *extra_arguments
                    )
                else:
                    out[i, j] = function(a, b, *extra_arguments)
            i, group = _dequeue_job(jobs, out)

    return apply_function
