"""The product of a block of vectors with the squared distances, optionally with validation.

``TILE_ROWS`` rows of a strip of columns are squared into a buffer in the L1 cache. Each vector then
multiplies the buffer into the sums of its rows, which stay in registers, and in a symmetric matrix
into the sums of its columns too, so only the upper triangle is read.
"""

import numpy as np

from gpu_pe.arrays import Array, ceil_div, get_product_dtype
from gpu_pe.backends.cpu.kernels import simd
from gpu_pe.backends.cpu.kernels.lanes import count_lanes
from gpu_pe.backends.cpu.kernels.simd import MAX_LANES, fma, load, prefetch, splat, store
from gpu_pe.backends.cpu.kernels.statistics import (
    ACCUMULATOR_SIZE,
    TILE_ROWS,
    StatisticsAccumulator,
    accumulate_sums,
    compare_with_transpose,
)
from gpu_pe.backends.cpu.layout import CACHE_LINE_BYTES, allocate_aligned_zeros, flatten_rows
from gpu_pe.backends.jit_cache import compile_cached
from gpu_pe.backends.scaling import DistanceScaling
from gpu_pe.threads import choose_thread_count, parallel_map

# A tile and its mirror image fit in the L2 cache. Chosen with bench/test_embed.py, with AVX2.
BAND_ROWS, STRIP_REGISTERS = 96, 2048 // simd.REGISTER_BYTES
# The rows of squares are a cache line longer, so that they do not share their cache sets.
PITCH_REGISTERS = STRIP_REGISTERS + CACHE_LINE_BYTES // simd.REGISTER_BYTES
_PAIR_SIZE = 2 * ACCUMULATOR_SIZE
_SQUARES_SIZE = TILE_ROWS * PITCH_REGISTERS * simd.REGISTER_BYTES // 4


def multiply_block(
    values: np.ndarray,
    block: np.ndarray,
    scaling: DistanceScaling,
    shift: float,
    symmetric: bool,
    accumulator: StatisticsAccumulator | None = None,
) -> np.ndarray:
    """``Backend.multiply_squared``. An ``accumulator`` receives a square matrix's statistics."""
    dtype, (row_count, column_count) = get_product_dtype(values.dtype, block), values.shape
    band_count, length = ceil_div(row_count, BAND_ROWS), column_count if symmetric else row_count
    thread_count = min(choose_thread_count(values.size * (1 + len(block) // 16)), band_count)

    def allocate_rows(size: int) -> np.ndarray:
        pitch = MAX_LANES * (ceil_div(size + TILE_ROWS, MAX_LANES) | 1)  # not a power of two
        return allocate_aligned_zeros((len(block), pitch), dtype)

    vectors = allocate_rows(column_count)
    vectors[:, :column_count] = block
    matrix = *flatten_rows(values), row_count, column_count
    conversion = scaling.squared, dtype.type(scaling.scale), dtype.type(shift)
    # Any band of a triangle adds to later rows, so each thread needs its own sums.
    sums = [allocate_rows(length) for _ in range(thread_count if symmetric else 1)]

    def multiply_bands(thread: int) -> None:
        # A static zigzag schedule balances a triangle and makes the sums reproducible.
        phases = np.arange(band_count) % (2 * thread_count)
        bands = np.flatnonzero(np.minimum(phases, 2 * thread_count - 1 - phases) == thread)
        column_sums = allocate_rows(STRIP_REGISTERS * count_lanes(dtype))
        operands = vectors, sums[thread % len(sums)], column_sums
        statistics = accumulator.allocate_for_thread(thread) if accumulator else None
        _process_bands(matrix, conversion, symmetric, BAND_ROWS * bands, operands, statistics)

    parallel_map(multiply_bands, range(thread_count))
    with np.errstate(all="ignore"):  # the matrix may not be validated yet
        for other in sums[1:]:
            sums[0] += other
    return sums[0][:, :length].copy()


# Without reference counts (_nrt), threads do not contend for those of the arrays that they share.
@compile_cached(_nrt=False)
def _process_bands(
    matrix: tuple,
    conversion: tuple,
    symmetric: bool,
    band_starts: Array,
    operands: tuple,
    statistics: tuple | None,
) -> None:
    _, pitch, row_count, column_count = matrix
    vectors, sums, column_sums = operands
    strip_width = STRIP_REGISTERS * simd.get_lane_count(vectors)
    squares = simd.allocate_on_stack(vectors, _SQUARES_SIZE)
    for top in band_starts:
        left, bottom = top if symmetric else 0, min(top + BAND_ROWS, row_count)
        while left < column_count:
            is_mirrored = symmetric and left > top
            width = BAND_ROWS if symmetric and not is_mirrored else strip_width
            right = min(column_count, left + width)
            for row in range(top, bottom, TILE_ROWS):
                # Prefetch the next rows of this strip, or the first rows of the next one.
                is_last = row + TILE_ROWS >= bottom
                ahead = (top - row) * pitch + width if is_last else TILE_ROWS * pitch
                tile = row, left, right, ahead
                _square_tile(matrix, conversion, tile, len(vectors), squares)
                if is_mirrored:
                    _multiply_rows_and_columns(matrix, tile, squares, vectors, sums, column_sums)
                else:
                    _multiply_rows(matrix, tile, squares, vectors, sums)
                if statistics is not None:
                    accumulate_sums(matrix, conversion, tile, statistics)
            if statistics is not None:
                compare_with_transpose(matrix, (top, bottom, left, right), statistics)
            # Summing by bands keeps the rounding error of float32 from growing with n.
            for k in range(len(vectors) if is_mirrored else 0):
                source, target = column_sums[k], sums[k, left:]
                for j in range(right - left):
                    target[j] += source[j]
                source[:] = 0  # including the lanes beyond the last column
            left = right


@compile_cached(_nrt=False)
def _square_tile(
    matrix: tuple, conversion: tuple, tile: tuple, vector_count: int, squares: Array
) -> None:
    """Fill ``squares`` with ``TILE_ROWS`` rows of a strip of S - shift."""
    (values, pitch, row_count, _), (top, left, right, ahead) = matrix, tile
    squared, scale, shift = conversion
    lanes, width = simd.get_lane_count(squares), right - left
    for j in range(0, width, lanes):
        for r in range(TILE_ROWS):
            start = min(top + r, row_count - 1) * pitch + left + j
            x = simd.load_like(values, start, width - j, squares) * splat(scale)
            square = x - splat(shift) if squared else fma(x, x, splat(-shift))
            store(squares, r * PITCH_REGISTERS * lanes + j, square)
            if r >= vector_count:  # the first rows are prefetched during the multiplication
                prefetch(values, start + ahead)


@compile_cached(_nrt=False)
def _multiply_rows(matrix: tuple, tile: tuple, squares: Array, vectors: Array, sums: Array) -> None:
    """Two vectors at a time, so that each square that is loaded serves two multiply-adds."""
    (values, pitch, _, _), (top, left, right, ahead) = matrix, tile
    lanes, zero = simd.get_lane_count(vectors), splat(vectors.dtype.type(0))
    row_sums = simd.allocate_on_stack(vectors, _PAIR_SIZE)  # stays in registers
    for k in range(0, len(vectors), 2):
        first, second = vectors[k], vectors[min(k + 1, len(vectors) - 1)]
        upcoming = (top + min(k, TILE_ROWS - 2)) * pitch + left + ahead
        for r in range(2 * TILE_ROWS):
            store(row_sums, r * lanes, zero)
        for j in range(0, right - left, lanes):
            prefetch(values, upcoming + j)
            prefetch(values, upcoming + j + pitch)
            x, y = load(first, left + j, lanes), load(second, left + j, lanes)
            for r in range(TILE_ROWS):
                s, i = load(squares, r * PITCH_REGISTERS * lanes + j, lanes), 2 * r * lanes
                store(row_sums, i, fma(s, x, load(row_sums, i, lanes)))
                store(row_sums, i + lanes, fma(s, y, load(row_sums, i + lanes, lanes)))
        for r in range(TILE_ROWS):
            i = np.uintp(top + r)
            sums[k, i] += simd.sum_lanes(load(row_sums, 2 * r * lanes, lanes))
            if k + 1 < len(vectors):
                sums[k + 1, i] += simd.sum_lanes(load(row_sums, (2 * r + 1) * lanes, lanes))


@compile_cached(_nrt=False)
def _multiply_rows_and_columns(
    matrix: tuple, tile: tuple, squares: Array, vectors: Array, sums: Array, column_sums: Array
) -> None:
    (values, pitch, _, _), (top, left, right, ahead) = matrix, tile
    lanes, zero = simd.get_lane_count(vectors), splat(vectors.dtype.type(0))
    row_entries = simd.allocate_on_stack(vectors, ACCUMULATOR_SIZE)  # both stay in registers
    row_sums = simd.allocate_on_stack(vectors, ACCUMULATOR_SIZE)
    for k in range(len(vectors)):
        vector, upcoming = vectors[k], (top + min(k, TILE_ROWS - 1)) * pitch + left + ahead
        for r in range(TILE_ROWS):
            store(row_sums, r * lanes, zero)
            store(row_entries, r * lanes, splat(vector[np.uintp(top + r)]))
        for j in range(0, right - left, lanes):
            prefetch(values, upcoming + j)
            column_entries, total = load(vector, left + j, lanes), load(column_sums[k], j, lanes)
            for r in range(TILE_ROWS):
                s = load(squares, r * PITCH_REGISTERS * lanes + j, lanes)
                store(row_sums, r * lanes, fma(s, column_entries, load(row_sums, r * lanes, lanes)))
                total = fma(s, load(row_entries, r * lanes, lanes), total)
            store(column_sums[k], j, total)
        for r in range(TILE_ROWS):
            sums[k, np.uintp(top + r)] += simd.sum_lanes(load(row_sums, r * lanes, lanes))
