"""Validation statistics and row sums of a matrix, or of a panel of its rows."""

import numpy as np

from gpu_pe.backends.base import Backend, RowStatistics
from gpu_pe.backends.cpu.layout import split_rows_for_cache
from gpu_pe.backends.cpu.matmul import MAX_NARROW_VECTORS, NUMPY_SECONDS_PER_ENTRY
from gpu_pe.backends.scaling import DistanceScaling
from gpu_pe.threads import choose_thread_count, run_partitioned, split_range

_TILE_HEIGHT, _TILE_WIDTH = 128, 512  # a tile, its squares and its transpose stay in cache


def _should_use_kernel(backend: Backend, values: np.ndarray) -> bool:
    """The kernel needs at least as many rows as a register has lanes."""
    return len(values) >= 16 and backend.should_use_jit(NUMPY_SECONDS_PER_ENTRY * values.size)


def compute_row_statistics(
    backend: Backend, values: np.ndarray, scaling: DistanceScaling
) -> RowStatistics:
    if _should_use_kernel(backend, values):
        return compute_statistics_and_product(backend, values, values[:0], scaling, 0.0)[0]
    n, thread_count = len(values), choose_thread_count(values.size)
    sums, norms, extremes = np.zeros(n), np.zeros(thread_count), np.zeros((thread_count, 3))
    buffers = np.empty((thread_count, min(_TILE_HEIGHT * _TILE_WIDTH, values.size)))

    @np.errstate(all="ignore")
    def scan_part(thread: int, rows: slice) -> None:
        for columns in split_range(n, _TILE_WIDTH):
            tile = values[rows, columns]
            squares = scaling.compute_squares(tile, buffers[thread])
            sums[rows] += squares.sum(1)
            norms[thread] += np.vecdot(squares, squares).sum()  # vdot would wake BLAS's threads
            upper_columns = slice(max(rows.start, columns.start), columns.stop)
            upper, lower, difference = (
                values[rows, upper_columns],
                values[upper_columns, rows].T,
                0.0,
            )
            if (upper != lower).any():
                difference = abs(np.subtract(upper, lower, dtype=np.float64)).max()
            extremes[thread] = np.maximum(
                extremes[thread], (tile.max(), -float(tile.min()), difference)
            )

    run_partitioned(scan_part, split_range(n, _TILE_HEIGHT), thread_count)
    largest, most_negative, asymmetry = extremes.max(0).tolist()
    return RowStatistics(sums, sum(norms.tolist()), largest, -most_negative, asymmetry)


def compute_statistics_and_product(
    backend: Backend, values: np.ndarray, block: np.ndarray, scaling: DistanceScaling, shift: float
) -> tuple[RowStatistics, np.ndarray]:
    if len(block) > MAX_NARROW_VECTORS or not _should_use_kernel(backend, values):
        return Backend.compute_statistics_and_product(backend, values, block, scaling, shift)
    from gpu_pe.backends.cpu.kernels.matmul import multiply_block
    from gpu_pe.backends.cpu.kernels.statistics import StatisticsAccumulator

    accumulator = StatisticsAccumulator(values)
    product = multiply_block(values, block, scaling, shift, True, accumulator)
    return accumulator.reduce_partials(), product


def compute_panel_statistics(
    backend: Backend, values: np.ndarray, top: int, scaling: DistanceScaling, keys: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    if backend.should_use_jit(3e-9 * values.size):
        from gpu_pe.backends.cpu.kernels import statistics as kernel

        return kernel.compute_panel_statistics(values, top, scaling, keys)
    totals, hashes = np.empty((4, len(values))), np.empty(len(values), np.uint64)
    for rows in split_rows_for_cache(values):
        with np.errstate(all="ignore"):
            entries = np.add(values[rows], 0.0, dtype=np.float64)  # converts -0.0 to 0.0
            squares, bits = scaling.compute_squares(entries), entries.view(np.uint64)
            totals[:2, rows] = squares.sum(1), np.vecdot(squares, squares)
        totals[2:, rows] = entries.max(1, initial=0), entries.min(1, initial=0)
        terms = (bits ^ bits >> np.uint64(32)) * keys
        for i, row in enumerate(terms, top + rows.start):
            row[:i], row[i] = -row[:i], 0
        hashes[rows] = terms.sum(1)
    return totals, hashes
