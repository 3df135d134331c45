"""Products of dense vectors with the squared distances."""

import numpy as np

from gpu_pe.arrays import ceil_div, get_product_dtype
from gpu_pe.backends.base import Backend
from gpu_pe.backends.scaling import DistanceScaling
from gpu_pe.threads import choose_thread_count, run_partitioned, split_range

NUMPY_SECONDS_PER_ENTRY = 1e-9
# Chosen with bench/test_affine.py and bench/test_commands.py, on an AMD EPYC with AVX2.
MAX_NARROW_VECTORS = 64  # with more, the arithmetic dominates and BLAS is faster than the kernel
NARROW_TILE, WIDE_TILE = (64, 1920), (1024, 4096)


def multiply_squared(
    backend: Backend,
    values: np.ndarray,
    block: np.ndarray,
    scaling: DistanceScaling,
    shift: float,
    symmetric: bool,
) -> np.ndarray:
    is_narrow = len(block) <= MAX_NARROW_VECTORS
    if is_narrow and backend.should_use_jit(NUMPY_SECONDS_PER_ENTRY * values.size):
        from gpu_pe.backends.cpu.kernels.matmul import multiply_block

        return multiply_block(values, block, scaling, shift, symmetric)
    if scaling.scale == 1 or not 1e-5 < scaling.scale < 1e5:
        return _multiply_with_blas(values, block, scaling, shift, symmetric)
    unscaled = DistanceScaling(scaling.squared)  # no square can overflow, so scale the product
    product = _multiply_with_blas(values, block, unscaled, shift * scaling.unit, symmetric)
    return np.divide(product, scaling.unit, out=product)


def multiply_squared_wide(
    backend: Backend,
    values: np.ndarray,
    block: np.ndarray,
    scaling: DistanceScaling,
    symmetric: bool,
) -> np.ndarray:
    return multiply_squared(backend, values, block, scaling, 0.0, symmetric)


def _multiply_with_blas(
    values: np.ndarray, block: np.ndarray, scaling: DistanceScaling, shift: float, symmetric: bool
) -> np.ndarray:
    (row_count, n), dtype, m = values.shape, get_product_dtype(values.dtype, block), len(block)
    block = block.astype(dtype, copy=False)
    thread_count = choose_thread_count(values.size * ceil_div(m, 16))
    height, width = NARROW_TILE if m <= MAX_NARROW_VECTORS else WIDE_TILE
    is_triangular = symmetric and (row_count < n or (m <= MAX_NARROW_VECTORS and thread_count > 1))
    height *= max(1, width // n)
    band_count = thread_count * ceil_div(row_count, thread_count * height)
    bands = split_range(row_count, ceil_div(row_count, band_count))
    # Any band of a triangle adds to later rows, so each thread needs its own sums.
    sums = np.zeros((thread_count, m, n) if is_triangular else (1, m, row_count), dtype)
    buffers = np.empty((thread_count, bands[0].stop * min(width, n)), dtype)

    @np.errstate(all="ignore")  # the matrix may not be validated yet
    def multiply_band(thread: int, rows: slice) -> None:
        out = sums[thread % len(sums)]
        for left in range(rows.start if is_triangular else 0, n, width):
            columns = slice(left, left + width)
            squares = scaling.compute_squares(values[rows, columns], buffers[thread])
            if shift:
                squares -= shift
            out[:, rows] += block[:, columns] @ squares.T
            if is_triangular:
                start = max(left, rows.stop)
                out[:, start : columns.stop] += block[:, rows] @ squares[:, start - left :]

    run_partitioned(multiply_band, bands, thread_count)
    with np.errstate(all="ignore"):
        return sums.sum(0) if len(sums) > 1 else sums[0]
