"""Numba kernels of ``compute_pairwise``. An object of x is compared with one of y in each lane.

All take a tile's part of ``PackedRows`` and ``PackedColumns``, its ``diagonal_offset``, and
``out``, whose columns are padded to whole groups. Sums are not reordered, so (a, b) and (b, a) are
bit-identical.
"""

import functools
from typing import Any

import numpy as np
from numba import njit

from gpu_pe.backends.cpu.kernels import simd
from gpu_pe.backends.cpu.kernels.pairwise_lanes import (
    allocate_registers,
    get_register_pointer,
    get_scalar_pointer,
    get_vector_pointer,
)
from gpu_pe.backends.formulas import cache_by_function, count_required_steps
from gpu_pe.backends.jit_cache import compile_cached
from gpu_pe.backends.tiling import PackedColumns, PackedRows
from gpu_pe.metrics.alignment import compute_alignment
from gpu_pe.metrics.dtw import compute_dtw
from gpu_pe.metrics.function import Function
from gpu_pe.metrics.operations import cast_like
from gpu_pe.metrics.reductions import Reduction
from gpu_pe.metrics.substitution import CODE_COUNT

STRIP_HEIGHT = 4  # rows of x, or of a strip, that are held in registers
_compile = compile_cached(error_model="numpy")


@functools.cache
def build_reduction_kernel(reduction: Reduction) -> Any:
    step, finish, _ = reduction

    def reduce_features(
        x: PackedRows,
        y: PackedColumns,
        diagonal_offset: int,
        out: Any,
        x_scalars: Any,
        y_scalars: Any,
    ) -> None:
        count, (groups, lanes), features = len(out), y.lengths.shape, x.starts[1] - x.starts[0]
        results = get_vector_pointer(out, 0)
        totals = allocate_registers(results[0], STRIP_HEIGHT)
        a = allocate_registers(get_scalar_pointer(x.values, 0), STRIP_HEIGHT)
        for group in range(groups):
            b = get_vector_pointer(y.values, y.starts[group])
            column_scalars = get_vector_pointer(y_scalars, group)[0]
            for top in range(0, min(count, (group + 1) * lanes + diagonal_offset), STRIP_HEIGHT):
                for r in range(STRIP_HEIGHT):
                    a[r] = get_scalar_pointer(x.values, x.starts[min(top + r, count - 1)])
                    totals[r] = cast_like(b[0], 0)
                # The hardware prefetcher misses short rows.
                prefetch_index = x.starts[top] + STRIP_HEIGHT * features
                for k in range(features):
                    simd.prefetch(x.values, prefetch_index + STRIP_HEIGHT * k)
                    for r in range(STRIP_HEIGHT):
                        totals[r] = step(totals[r], cast_like(b[k], a[r][k]), b[k])
                for r in range(STRIP_HEIGHT):
                    i = min(top + r, count - 1)
                    sums = cast_like(column_scalars, x_scalars[i]) + column_scalars
                    results[i * groups + group] = finish(totals[r], sums)

    return _compile(reduce_features)


@functools.cache
def build_dtw_kernel(is_multichannel: bool, is_banded: bool) -> Any:
    def compute_dtw_tile(
        x: PackedRows,
        y: PackedColumns,
        diagonal_offset: int,
        out: Any,
        channels: int,
        window: int,
        edge: Any,
    ) -> None:
        (groups, lanes), edge_vectors = y.lengths.shape, get_vector_pointer(edge, 0)
        prototype = edge_vectors[0]
        registers = (
            allocate_registers(prototype, STRIP_HEIGHT),
            allocate_registers(prototype, STRIP_HEIGHT),
            allocate_registers(prototype, STRIP_HEIGHT),
        )
        for group in range(groups):
            for lane in range(lanes):
                edge[0, lane] = y.lengths[group, lane]
            band = window, edge_vectors[0], y.lengths[group, lanes - 1]
            b = get_vector_pointer(y.values, y.starts[group])
            for i in range(min(len(out), (group + 1) * lanes + diagonal_offset - 1)):
                a, n = get_scalar_pointer(x.values, x.starts[i]), x.starts[i + 1] - x.starts[i]
                m = count_required_steps(y.lengths, group, diagonal_offset, i)
                pair = a, n // channels, b, m
                compute_dtw(
                    pair, band, edge_vectors, registers, channels, is_multichannel, is_banded
                )
                for lane in range(lanes):
                    out[i, group * lanes + lane] = edge[y.lengths[group, lane], lane]

    return _compile(compute_dtw_tile)


@functools.cache
def build_listed_dtw_kernel(is_multichannel: bool, is_banded: bool) -> Any:
    """Gathers a row's candidates into the lanes of a vector."""

    def compute_listed_dtw_rows(
        series: PackedRows,
        rows: Any,
        candidates: Any,
        out: Any,
        channels: int,
        window: int,
        scratch: Any,
    ) -> None:
        (values, starts), (gathered, edge, lengths) = series, scratch
        edge_vectors, b = get_vector_pointer(edge, 0), get_vector_pointer(gathered, 0)
        prototype, lanes = edge_vectors[0], 2 * simd.get_lane_count(out)
        registers = (
            allocate_registers(prototype, STRIP_HEIGHT),
            allocate_registers(prototype, STRIP_HEIGHT),
            allocate_registers(prototype, STRIP_HEIGHT),
        )
        for i in range(len(rows)):
            a = get_scalar_pointer(values, starts[rows[i]])
            n = (starts[rows[i] + 1] - starts[rows[i]]) // channels
            count = candidates.shape[1]
            while count and candidates[i, count - 1] == len(starts) - 1:
                count -= 1
            for first in range(0, count, lanes):
                min_length, max_length = len(edge), 0
                for lane in range(lanes):
                    j = candidates[i, min(first + lane, count - 1)]
                    source, size = get_scalar_pointer(values, starts[j]), starts[j + 1] - starts[j]
                    target = get_scalar_pointer(gathered, lane)
                    for k in range(size):
                        target[k * lanes] = source[k]
                    next_start = starts[candidates[i, min(first + lanes + lane, count - 1)]]
                    for k in range(0, min(size, 64) + 8, 8):  # the hardware continues from there
                        simd.prefetch(values, next_start + k)
                    length = size // channels if is_multichannel else size
                    lengths[lane], edge[0, lane] = length, length
                    min_length, max_length = min(min_length, length), max(max_length, length)
                pair, band = (a, n, b, max_length), (window, edge_vectors[0], min_length)
                compute_dtw(
                    pair, band, edge_vectors, registers, channels, is_multichannel, is_banded
                )
                for lane in range(min(lanes, count - first)):
                    out[i, first + lane] = edge[lengths[lane], lane]

    return _compile(compute_listed_dtw_rows)


@functools.cache
def build_alignment_kernel(local: bool) -> Any:
    """One register wide: a second would spill, and double the padding and the score profile."""

    def compute_alignment_tile(
        x: PackedRows, y: PackedColumns, diagonal_offset: int, out: Any, costs: Any, scratch: Any
    ) -> None:
        (table, code_count, opening, extension), (steps, profile, edge, gaps) = costs, scratch
        (groups, lanes), edge_vectors = y.lengths.shape, get_register_pointer(edge, 0)
        b, gap_vectors = get_scalar_pointer(steps, 0), get_register_pointer(gaps, 0)
        prototype = edge_vectors[0]
        registers = (
            allocate_registers(diagonal_offset, STRIP_HEIGHT),
            allocate_registers(prototype, STRIP_HEIGHT),
            allocate_registers(prototype, STRIP_HEIGHT),
        )
        for group in range(groups):
            # Each letter's scores against the whole group, so that a cell needs no gather.
            m = y.lengths[group, 0]
            for letter in range(code_count):
                for c in range(m):
                    codes = get_scalar_pointer(y.values, (y.starts[group] + c) * lanes)
                    for lane in range(lanes):
                        profile[letter * m + c, lane] = table[letter * CODE_COUNT + codes[lane]]
            gap_costs = cast_like(prototype, opening), cast_like(prototype, extension)
            scoring = (get_register_pointer(profile, 0), m, *gap_costs)
            for i in range(min(len(out), (group + 1) * lanes + diagonal_offset - 1)):
                a, n = get_scalar_pointer(x.values, x.starts[i]), x.starts[i + 1] - x.starts[i]
                pair = a, n, b, count_required_steps(y.lengths, group, diagonal_offset, i)
                compute_alignment(pair, scoring, edge_vectors, gap_vectors, registers, local)
                for lane in range(lanes):
                    out[i, group * lanes + lane] = edge[y.lengths[group, lane], lane]

    return _compile(compute_alignment_tile)


@_compile
def store_mirrored(out: Any, top: int, left: int, shape: Any, tile: Any, pitch: int) -> float:
    """Write a tile's upper triangle to ``out`` at (top, left), and its transpose below.

    ``tile`` is flat, with rows ``pitch`` apart. Returns 0, or NaN if a value is not finite.
    """
    (height, width), n, lane_count = shape, len(out), simd.get_lane_count(out)
    square = np.zeros(lane_count * lane_count, out.dtype)
    nan_lanes = np.zeros(lane_count, out.dtype)
    nan_flag = 0.0
    for j in range(0, width, lane_count):
        for i in range(0, min(height, left - top + j + lane_count), lane_count):
            if i + lane_count <= min(height, left - top + j) and j + lane_count <= width:
                nan_vector = simd.load(nan_lanes, 0, lane_count)
                for r in range(lane_count):
                    values = simd.load(tile, (i + r) * pitch + j, lane_count)
                    nan_vector = nan_vector + (values - values)
                    simd.store(square, r * lane_count, values)
                simd.store(nan_lanes, 0, nan_vector)
                simd.store_transposed(out, (left + j) * n + top + i, n, square)
                continue
            for c in range(j, min(j + lane_count, width)):
                for r in range(i, min(i + lane_count, height, left - top + c + 1)):
                    value = tile[r * pitch + c] if top + r < left + c else 0
                    out[left + c, top + r] = value
                    nan_flag += value - value
    for r in range(height):
        for c in range(max(0, top + r + 1 - left), width):
            out[top + r, np.uintp(left + c)] = tile[np.uintp(r * pitch + c)]
    return nan_flag + nan_lanes.sum()


@cache_by_function
def build_function_kernel(metric: Function) -> Any:
    """Indices are checked: a function may assume equal lengths."""
    function = njit(metric.function, boundscheck=True, error_model="numpy")

    @njit(nogil=True)
    def apply_function(
        x: PackedRows, y: PackedRows, diagonal_offset: int, out: Any, extra_arguments: Any
    ) -> None:
        for i in range(out.shape[0]):
            a = x.values[x.starts[i] : x.starts[i + 1]]
            for j in range(max(0, i + 1 - diagonal_offset), out.shape[1]):
                out[i, j] = function(a, y.values[y.starts[j] : y.starts[j + 1]], *extra_arguments)

    return apply_function
