"""Label permutations, and the within-group sums of squared distances under them.

A register holds one object's labels under several permutations. One comparison and one masked
addition then serve a pair of objects in all of them, however many groups there are.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba.extending import register_jitable

from gpu_pe.arrays import Array, ceil_div
from gpu_pe.backends.base import draw_index
from gpu_pe.backends.cpu.kernels import simd
from gpu_pe.backends.cpu.kernels.lanes import select
from gpu_pe.backends.cpu.kernels.simd import add_to, load, splat, store
from gpu_pe.backends.cpu.layout import allocate_aligned_zeros, flatten_rows
from gpu_pe.backends.jit_cache import compile_cached
from gpu_pe.backends.scaling import DistanceScaling
from gpu_pe.backends.sparse_term import compute_term
from gpu_pe.threads import choose_thread_count, parallel_map, split_range

# Chosen with bench/test_groups.py, on an AMD EPYC with AVX-512.
LANES, VECTORS = simd.REGISTER_BYTES // 8, 2
TILE_ROWS = 6 if simd.REGISTER_COUNT == 32 else 3  # each takes 2 * VECTORS registers
WIDTH = VECTORS * LANES  # permutations for each pass
BAND_ROWS, STRIP_COLUMNS = 144, 256  # a strip's labels stay in L1, its squares in L2
_ACCUMULATOR_SIZE = TILE_ROWS * WIDTH

register_jitable(draw_index)


def shuffle_labels(
    labels: np.ndarray, order: np.ndarray, starts: np.ndarray, key: int, first: int, count: int
) -> np.ndarray:
    out = np.empty((len(labels), count), np.int32)

    def process_part(part: slice) -> None:
        chunk = np.empty((len(labels), part.stop - part.start), np.int32)
        _shuffle_columns(labels, order, starts, np.uint64(key), first + part.start, chunk)
        out[:, part] = chunk

    parallel_map(process_part, split_range(count, 32 * ceil_div(1024, len(labels))))
    return out


@compile_cached
def _shuffle_columns(
    labels: Array, order: Array, starts: Array, key: int, first: int, out: Array
) -> None:
    n, count = out.shape
    swap_indices = np.empty(count, np.uint64)
    for i in range(n):
        index, stratum, bound = order[i], order[starts[i] :], np.uint64(i + 1 - starts[i])
        for c in range(count):
            swap_indices[c] = draw_index(key, np.uint64((first + c) * n + i), bound)
        for c in range(count):
            other = np.uint32(stratum[swap_indices[c]])
            out[index, c] = out[other, c]
            out[other, c] = labels[index]


def compute_within_sums(
    values: np.ndarray, labels: np.ndarray, scaling: DistanceScaling, top: int
) -> np.ndarray:
    count = labels.shape[1]
    out = np.empty((len(values), count))

    def store_band(band: slice, sums: np.ndarray) -> None:
        out[band] = sums.transpose(1, 0, 2).reshape(BAND_ROWS, -1)[: band.stop - band.start, :count]

    _map_bands(values, labels, scaling, top, False, store_band)
    return out


def compute_within_totals(
    values: np.ndarray,
    labels: np.ndarray,
    group_weights: np.ndarray,
    scaling: DistanceScaling,
    top: int,
) -> np.ndarray:
    def reduce_band(band: slice, sums: np.ndarray) -> np.ndarray:
        return _compute_weighted_totals(sums, labels[top:][band], group_weights)

    return np.sum(_map_bands(values, labels, scaling, top, True, reduce_band), axis=0)


def _map_bands(
    values: np.ndarray,
    labels: np.ndarray,
    scaling: DistanceScaling,
    top: int,
    is_triangular: bool,
    callback: Callable,
) -> list[Any]:
    """``callback(band, sums)`` for each band of rows. ``sums`` is (batches, rows, WIDTH)."""
    (rows, n), batch_count = values.shape, ceil_div(labels.shape[1], WIDTH)
    matrix, conversion = (*flatten_rows(values), n), (scaling.squared, scaling.scale)
    thread_count = choose_thread_count(2 * values.size * batch_count)
    band_count = thread_count * ceil_div(rows, thread_count * BAND_ROWS)  # an equal load for each
    height = TILE_ROWS * ceil_div(rows, TILE_ROWS * band_count)

    def process_part(band: slice) -> Any:
        sums = allocate_aligned_zeros((batch_count, BAND_ROWS, WIDTH), np.float64)
        buffers = [
            allocate_aligned_zeros((STRIP_COLUMNS * size,), np.float64)
            for size in (BAND_ROWS, WIDTH)
        ]
        _sum_band(
            matrix, conversion, labels, top, is_triangular, band.start, band.stop, *buffers, sums
        )
        return callback(band, sums)

    return parallel_map(process_part, split_range(rows, height))


@compile_cached
def _compute_weighted_totals(sums: Array, labels: Array, group_weights: Array) -> Array:
    totals = np.zeros(labels.shape[1])
    for i in range(len(labels)):
        for c in range(len(totals)):
            totals[c] += sums[c // WIDTH, i, c % WIDTH] * group_weights[np.uint32(labels[i, c])]
    return totals


@compile_cached
def _sum_band(
    matrix: tuple,
    conversion: tuple,
    labels: Array,
    top: int,
    is_triangular: bool,
    first: int,
    last: int,
    squares: Array,
    column_labels: Array,
    sums: Array,
) -> None:
    values, pitch, n = matrix
    count = labels.shape[1]
    for left in range(top + first if is_triangular else 0, n, STRIP_COLUMNS):
        width = min(STRIP_COLUMNS, n - left)
        for i in range(first, last):
            row, target = values[i * pitch + left :], squares[(i - first) * STRIP_COLUMNS :]
            for j in range(width):
                target[j] = compute_term(1.0, row[j], *conversion)
            if is_triangular:
                target[: max(0, min(width, top + i + 1 - left))] = 0
        for batch in range(len(sums)):
            column = batch * WIDTH
            for j in range(width):
                for v in range(0, WIDTH, LANES):
                    loaded = load(labels, (left + j) * count + column + v, count - column - v)
                    store(column_labels, j * WIDTH + v, loaded)
            for i in range(0, last - first, TILE_ROWS):
                _sum_tile(
                    labels, top + first + i, column, squares, column_labels, width, sums[batch], i
                )


@compile_cached
def _sum_tile(
    labels: Array,
    row: int,
    column: int,
    squares: Array,
    column_labels: Array,
    width: int,
    sums: Array,
    i: int,
) -> None:
    """Add a strip to the sums of ``TILE_ROWS`` rows. Those past the band's end are never used."""
    n, count = labels.shape
    row_labels = simd.allocate_on_stack(sums, _ACCUMULATOR_SIZE)  # both stay in registers
    row_sums = simd.allocate_on_stack(sums, _ACCUMULATOR_SIZE)
    for r in range(TILE_ROWS):
        for v in range(VECTORS):
            offset, c = r * WIDTH + v * LANES, column + v * LANES
            store(row_labels, offset, load(labels, min(row + r, n - 1) * count + c, count - c))
            store(row_sums, offset, splat(0.0))
    for j in range(width):
        for r in range(TILE_ROWS):
            s = splat(squares[np.uint64((i + r) * STRIP_COLUMNS + j)])
            for v in range(VECTORS):
                offset, other = (
                    r * WIDTH + v * LANES,
                    load(column_labels, j * WIDTH + v * LANES, LANES),
                )
                total, is_same_group = (
                    load(row_sums, offset, LANES),
                    load(row_labels, offset, LANES) == other,
                )
                store(row_sums, offset, select(is_same_group, total + s, total))
    for offset in range(0, _ACCUMULATOR_SIZE, LANES):
        add_to(sums, i * WIDTH + offset, load(row_sums, offset, LANES))
