"""Products of dense vectors with the squared distances, on the tensor cores."""

import functools

import cupy
import numpy as np

from gpu_pe.arrays import Array, DeviceArray, ceil_div, get_product_dtype, get_row_pitch
from gpu_pe.backends.base import RowStatistics
from gpu_pe.backends.cuda.compiler import compile_kernel
from gpu_pe.backends.cuda.statistics import compute_row_statistics
from gpu_pe.backends.scaling import DistanceScaling
from gpu_pe.threads import split_range

BLOCK_WIDTH = 16  # vectors in one launch of the product
# The rows and columns of one thread block: by item size for the product, and with validation.
PRODUCT_TILES, VALIDATION_TILE = {4: (256, 512), 8: (128, 512)}, (128, 2048)
MAX_NARROW_VECTORS = 48  # three passes over one triangle; the wide kernel takes 64 vectors at once
PANEL_ROWS = 4096


def multiply_squared(
    values: Array, block: Array, scaling: DistanceScaling, shift: float, symmetric: bool
) -> Array:
    dtype = get_product_dtype(values.dtype, block)
    out = cupy.empty((len(block), values.shape[symmetric]), dtype)
    template = dtype, scaling.squared, symmetric, _is_aligned(values, dtype), values.dtype
    kernel = compile_kernel("square_matmul.cu", "square_matmul", *template)
    for rows in split_range(len(block), BLOCK_WIDTH):
        _run_product(
            kernel, PRODUCT_TILES[dtype.itemsize], values, block[rows], scaling, shift, out[rows]
        )
    return out


def compute_statistics_and_product(
    values: DeviceArray, block: Array, scaling: DistanceScaling, shift: float
) -> tuple[RowStatistics, Array]:
    n, first, rest = len(values), slice(BLOCK_WIDTH), slice(BLOCK_WIDTH, None)
    dtype = get_product_dtype(values.dtype, block)
    out, results = cupy.empty(block.shape, dtype), cupy.zeros(n + 4)
    template = dtype, scaling.squared, _is_aligned(values, dtype), values.dtype
    kernel = compile_kernel("validate_matmul.cu", "validate_matmul", *template)
    keys = _make_fingerprint_keys(n, values.device.id)
    arguments = values, block[first], scaling, shift, out[first], keys, results
    _run_product(kernel, VALIDATION_TILE, *arguments)
    if len(block) > BLOCK_WIDTH:
        out[rest] = multiply_squared(values, block[rest], scaling, shift, True)
    host = results.get()
    if host.view(np.uint64)[-1]:  # not exactly symmetric: another pass measures the asymmetry
        return compute_row_statistics(values, scaling), out
    norm_squared, largest, most_negative = host[n:-1].tolist()
    return RowStatistics(host[:n], norm_squared, largest, -most_negative, 0.0), out


@functools.lru_cache(maxsize=2)
def _make_fingerprint_keys(n: int, device_id: int) -> Array:
    keys = cupy.asarray(np.random.PCG64(0).random_raw(n + 256))
    cupy.cuda.get_current_stream().synchronize()  # later calls may run on other streams
    return keys


def multiply_squared_wide(
    values: Array, block: Array, scaling: DistanceScaling, symmetric: bool
) -> Array:
    if len(block) <= MAX_NARROW_VECTORS:
        return multiply_squared(values, block, scaling, 0.0, symmetric)
    if values.dtype == np.float64:  # cuBLAS already runs this on the tensor cores
        return _multiply_with_cublas(values, block, scaling)
    (rows, n), count, dtype = values.shape, len(block), values.dtype
    set_count, tile_count = ceil_div(count, 64), ceil_div(n, 16)
    packed = cupy.zeros((4 * set_count, 256 * tile_count), dtype)
    magnitudes, no_sums = cupy.empty(64 * set_count), cupy.empty(0, np.uint64)
    for index, part in enumerate(split_range(count, BLOCK_WIDTH)):
        _pack_vectors(block[part], packed[index], magnitudes[part.start :], no_sums)
    out, matrix = (
        cupy.empty((count, rows), dtype),
        (values, get_row_pitch(values), rows, np.int32(n)),
    )
    vectors = packed, tile_count, magnitudes, np.int32(count)
    compile_kernel("wide_matmul.cu", "wide_matmul", scaling.squared, _is_aligned(values, dtype))(
        (set_count * ceil_div(rows, 128),),
        (128,),
        (*matrix, dtype.type(scaling.scale), *vectors, out),
    )
    return out


def _multiply_with_cublas(values: Array, block: Array, scaling: DistanceScaling) -> Array:
    """Only ``PANEL_ROWS`` rows of S exist at a time."""
    rows, n = values.shape
    out, buffer = cupy.empty((len(block), rows)), cupy.empty(min(PANEL_ROWS, rows) * n)
    block = cupy.ascontiguousarray(block)
    for panel in split_range(rows, PANEL_ROWS):
        out[:, panel] = block @ scaling.compute_squares(values[panel], buffer).T
    return out


def _is_aligned(values: DeviceArray, dtype: np.dtype) -> bool:
    """Whether a kernel in ``dtype`` can load every row as float32 vectors of 16 bytes."""
    remainders = values.shape[1] % 4, get_row_pitch(values) % 4, values.data.ptr % 16
    return dtype == np.float32 and not any(remainders)


def _pack_vectors(block: Array, packed: Array, magnitudes: Array, sums: Array) -> None:
    """Write up to 16 vectors to ``packed`` as mma fragments, and clear ``sums``."""
    tile_count, (count, n) = packed.size // 256, block.shape
    vectors = cupy.ascontiguousarray(block, packed.dtype), np.int32(count), n, tile_count
    compile_kernel("square_matmul.cu", "pack", packed.dtype)(
        (16, min(8, ceil_div(tile_count, 256))),
        (1024,),
        (*vectors, packed, magnitudes, sums, sums.size),
    )


def _run_product(
    kernel: cupy.RawKernel,
    tile_shape: tuple[int, int],
    values: Array,
    block: Array,
    scaling: DistanceScaling,
    shift: float,
    out: Array,
    *further_arguments: Array,
) -> None:
    """Pack up to 16 vectors, launch a product kernel, and unpack its sums into ``out``."""
    (rows, n), (count, length), dtype = values.shape, out.shape, out.dtype
    is_single, to_dtype = dtype == np.float32, dtype.type
    # A float32 sum has n terms of at most 2^28. As a fixed-point number it must stay below 2^63.
    fixed_point_scale = 2.0 ** (34 - n.bit_length()) if is_single else 1.0
    packed, magnitudes = cupy.empty(16 * 256 * ceil_div(n, 256), dtype), cupy.empty(16)
    sums = cupy.empty(16 * 256 * ceil_div(length, 256), np.uint64 if is_single else np.float64)
    _pack_vectors(block, packed, magnitudes, sums)
    matrix = values, get_row_pitch(values), rows, np.int32(n), np.int32(tile_shape[1])
    conversion = to_dtype(scaling.scale), to_dtype(shift)
    kernel(
        (ceil_div(rows, tile_shape[0]) * ceil_div(n, tile_shape[1]),),
        (256,),
        (*matrix, *conversion, packed, to_dtype(fixed_point_scale), sums, *further_arguments),
    )
    compile_kernel("square_matmul.cu", "unpack", dtype)(
        (ceil_div(length, 16),),
        (256,),
        (sums, magnitudes, np.int32(count), length, fixed_point_scale, out),
    )
