"""Validation statistics of a square matrix, tile by tile, and of a panel of rows.

A tile above the diagonal is summed as the product reads it. While it is still in cache, the tile
below is read along its rows, transposed in registers and compared with it. The sums are those of
the upper triangle and its mirror image, the matrix that the symmetric product multiplies.
"""

import numpy as np

from gpu_pe.arrays import Array, ceil_div, get_float_dtype
from gpu_pe.backends.base import RowStatistics
from gpu_pe.backends.cpu.kernels import simd
from gpu_pe.backends.cpu.kernels.lanes import any_lane, select
from gpu_pe.backends.cpu.kernels.simd import MAX_LANES, fma, load, maximum, splat, store
from gpu_pe.backends.cpu.layout import allocate_aligned_zeros, flatten_rows
from gpu_pe.backends.jit_cache import compile_cached
from gpu_pe.backends.scaling import DistanceScaling
from gpu_pe.threads import get_thread_count, parallel_map, split_range

TILE_ROWS = 8 if simd.REGISTER_COUNT == 32 else 6  # each takes two registers in the product
ACCUMULATOR_SIZE, _SQUARE_SIZE = TILE_ROWS * MAX_LANES, MAX_LANES * MAX_LANES


class StatisticsAccumulator:
    """Each thread's partial statistics of one square matrix, of at least ``MAX_LANES`` rows."""

    def __init__(self, values: np.ndarray) -> None:
        self._n, self._dtype = len(values), get_float_dtype(values.dtype)
        self._partials: dict[int, tuple[np.ndarray, ...]] = {}

    def allocate_for_thread(self, thread: int) -> tuple[np.ndarray, ...]:
        """The ``statistics`` argument of the kernels."""
        sums, norms = (allocate_aligned_zeros((self._n + MAX_LANES,), np.float64) for _ in range(2))
        self._partials[thread] = sums, norms, np.zeros((4, MAX_LANES), self._dtype)
        return self._partials[thread]

    @np.errstate(all="ignore")
    def reduce_partials(self) -> RowStatistics:
        partials = [self._partials[thread] for thread in sorted(self._partials)]
        sums, norms, extremes = map(np.array, zip(*partials, strict=True))
        largest, smallest, asymmetry, nonfinite = extremes.swapaxes(0, 1)
        bounds = float(largest.max()), float(smallest.min()), float(asymmetry.max())
        row_sums = sums[:, : self._n].sum(0) + nonfinite.sum()
        return RowStatistics(row_sums, float(norms[:, : self._n].sum()), *bounds)


@compile_cached(_nrt=False)
def accumulate_sums(matrix: tuple, conversion: tuple, tile: tuple, statistics: tuple) -> None:
    """Add ``TILE_ROWS`` rows of an upper tile, and their mirror image, to the sums and norms."""
    values, pitch, n, _ = matrix
    squared, scale, _ = conversion
    top, left, right, _ = tile
    sums, norms, _ = statistics
    lanes, zero, is_mirrored = simd.get_lane_count(sums), splat(0.0), left > top
    row_sums = simd.allocate_on_stack(sums, ACCUMULATOR_SIZE)
    row_norms = simd.allocate_on_stack(sums, ACCUMULATOR_SIZE)
    for r in range(TILE_ROWS):
        store(row_sums, r * lanes, zero)
        store(row_norms, r * lanes, zero)
    for j in range(left, right, lanes):
        column_sums = zero
        for r in range(TILE_ROWS):  # rows beyond the last occur only in a tile on the diagonal
            x = simd.load_like(values, min(top + r, n - 1) * pitch + j, right - j, sums)
            s = x * splat(np.float64(scale))
            s = s if squared else s * s
            column_sums = column_sums + s if r else s
            simd.add_to(row_sums, r * lanes, s)
            store(row_norms, r * lanes, fma(s, s, load(row_norms, r * lanes, lanes)))
        if is_mirrored:
            simd.add_to(sums, j, column_sums)
    for r in range(TILE_ROWS):
        i = np.uintp(top + r)
        sums[i] += simd.sum_lanes(load(row_sums, r * lanes, lanes))
        norms[i] += simd.sum_lanes(load(row_norms, r * lanes, lanes)) * (1 + is_mirrored)


@compile_cached(_nrt=False)
def compare_with_transpose(matrix: tuple, tile: tuple, statistics: tuple) -> None:
    """Update the extremes from an upper tile and its mirror image.

    At the matrix's edge, a square of lanes x lanes entries overlaps the one before it.
    """
    values, pitch, n, _ = matrix
    top, bottom, left, right = tile
    extremes = statistics[2]
    lanes, zero = simd.get_lane_count(extremes), splat(extremes.dtype.type(0))
    largest, smallest = load(extremes[0], 0, lanes), load(extremes[1], 0, lanes)
    asymmetry, nonfinite = load(extremes[2], 0, lanes), load(extremes[3], 0, lanes)
    square = simd.allocate_on_stack(extremes, _SQUARE_SIZE)
    for column in range(left, right, lanes):
        for row in range(top, bottom, lanes):
            i, j, differs = min(row, n - lanes), min(column, n - lanes), zero < zero
            upper, lower = values[np.uintp(i * pitch + j) :], values[np.uintp(j * pitch + i) :]
            for r in range(lanes):
                store(square, r * lanes, load(lower, r * pitch, lanes))
                simd.prefetch(lower, (r + 16) * pitch)
            simd.store_transposed(square, 0, lanes, square)
            for r in range(lanes):
                x, y = load(upper, r * pitch, lanes), load(square, r * lanes, lanes)
                largest, smallest = maximum(largest, x), select(x < smallest, x, smallest)
                differs = differs | (x != y)
            if not any_lane(differs):
                continue
            for r in range(lanes):
                x, y = load(upper, r * pitch, lanes), load(square, r * lanes, lanes)
                largest, smallest = maximum(largest, y), select(y < smallest, y, smallest)
                asymmetry, nonfinite = maximum(asymmetry, abs(x - y)), nonfinite + y * zero
    store(extremes[0], 0, largest)
    store(extremes[1], 0, smallest)
    store(extremes[2], 0, asymmetry)
    store(extremes[3], 0, nonfinite)


def compute_panel_statistics(
    values: np.ndarray, top: int, scaling: DistanceScaling, keys: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    totals, hashes = np.empty((4, len(values))), np.empty(len(values), np.uint64)
    matrix, conversion = (*flatten_rows(values), top), (scaling.squared, float(scaling.scale))

    def scan_part(rows: slice) -> None:
        _scan_rows(matrix, conversion, keys, (rows.start, rows.stop), totals, hashes)

    parallel_map(scan_part, split_range(len(values), ceil_div(len(values), 4 * get_thread_count())))
    return totals, hashes


@compile_cached
def _scan_rows(
    matrix: tuple, conversion: tuple, keys: Array, rows: tuple, totals: Array, hashes: Array
) -> None:
    values, pitch, top = matrix
    for r in range(*rows):
        row, i = values[r * pitch : r * pitch + len(keys)], top + r
        lower = _scan_segment(row[:i], keys[:i], conversion)
        upper = _scan_segment(row[i:], keys[i:], conversion)
        diagonal = _scan_segment(row[i : i + 1], keys[i : i + 1], conversion)
        totals[0, r], totals[1, r] = lower[0] + upper[0], lower[1] + upper[1]
        totals[2, r] = np.int64(max(lower[2], upper[2])).view(np.float64)
        totals[3, r] = min(np.uint64(max(lower[3], upper[3])).view(np.float64), 0.0)
        hashes[r] = upper[4] - lower[4] - diagonal[4]


@compile_cached(fastmath={"reassoc", "contract"})
def _scan_segment(values: Array, keys: Array, conversion: tuple) -> tuple:
    """The extremes are computed on the bit patterns, so NaN does not prevent vectorization.

    As signed integers, positive floats are ordered; as unsigned ones, the most negative is last.
    """
    squared, scale = conversion
    total, norm, max_signed, max_unsigned = 0.0, 0.0, np.int64(0), np.uint64(0)
    checksum = np.uint64(0)
    for j in range(len(values)):
        x = np.float64(values[j]) + 0.0  # converts -0.0 to 0.0
        bits = np.float64(x).view(np.uint64)
        max_signed, max_unsigned = max(max_signed, np.int64(bits)), max(max_unsigned, bits)
        checksum += (bits ^ (bits >> np.uint64(32))) * keys[j]
        s = x * scale
        s = s if squared else s * s
        total, norm = total + s, norm + s * s
    return total, norm, max_signed, max_unsigned, checksum
