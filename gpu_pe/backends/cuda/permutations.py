"""Label permutations, and the sums that permutation tests compute under them."""

import math

import cupy
import numpy as np

from gpu_pe.arrays import Array, DeviceArray, ceil_div, get_row_pitch
from gpu_pe.backends.cuda.compiler import compile_kernel
from gpu_pe.backends.scaling import DistanceScaling
from gpu_pe.threads import split_range

MAX_STAGED_BYTES = 48 << 10  # the shared memory of any block; longer rows go through the L1 cache
STAGED_OBJECTS = 24_000  # at 2 bytes each, beside the static shared memory of the shuffle
FAST_AT_FLOAT64 = "80", "90", "100"  # compute capabilities; the others are 32 times slower or more
MIN_ESTIMATED_OBJECTS, MAX_ESTIMATED_GROUPS = 2048, 16
_QUANTIZATION_LEVELS = 2047  # with the dither, at most 2,048: float16 holds every integer up to it
_FAILURE_PROBABILITY = 1e-15


def shuffle_labels(
    labels: Array, order: Array, starts: Array, key: int, first: int, count: int
) -> Array:
    n = len(labels)
    out, is_staged = cupy.empty((n, count), np.int32), n <= STAGED_OBJECTS
    arguments = labels, order, starts, n, np.uint64(key), first, out
    compile_kernel("shuffle_labels.cu", "shuffle_labels", is_staged)(
        (count,), (32,), arguments, shared_mem=2 * n * is_staged
    )
    return out


def compute_within_sums(values: Array, labels: Array, scaling: DistanceScaling, top: int) -> Array:
    return _sum_within_groups(values, labels, scaling, top, is_triangle=False)


def compute_within_totals(
    values: Array, labels: Array, group_weights: Array, scaling: DistanceScaling, top: int
) -> Array:
    sums = _sum_within_groups(values, labels, scaling, top, is_triangle=True)
    sums *= group_weights.take(labels[top : top + len(values)])
    return sums.sum(0)


def _sum_within_groups(
    values: DeviceArray, labels: Array, scaling: DistanceScaling, top: int, is_triangle: bool
) -> Array:
    (rows, n), count = values.shape, labels.shape[1]
    out, fixed_point_scale = cupy.empty((rows, count)), 2.0 ** (62 - n.bit_length())
    uses_integers = values.device.compute_capability not in FAST_AT_FLOAT64
    matrix = values, get_row_pitch(values), *map(np.int32, (rows, n))
    label_matrix = cupy.ascontiguousarray(labels, np.int32), np.int32(count)
    options = np.int32(top), is_triangle, fixed_point_scale
    # With few columns of labels, smaller blocks fill the GPU.
    warp_rows, lane_columns = (8, 4) if count > 64 else (4, 1)
    compile_kernel(
        "within_sums.cu", "within_sums", values.dtype, uses_integers, warp_rows, lane_columns
    )(
        (ceil_div(rows, 8 * warp_rows) * ceil_div(count, 32 * lane_columns),),
        (256,),
        (*matrix, scaling.squared, scaling.scale, *label_matrix, *options, out),
    )
    return out


def estimate_quadratic_forms(
    values: Array,
    labels: Array,
    group_sizes: np.ndarray,
    scaling: DistanceScaling,
    max_square: float,
    top: int,
) -> tuple[Array, float]:
    """Sums of S rounded stochastically, on the tensor cores. Hoeffding's inequality bounds them."""
    file, (n, count), last_group = "quadratic_forms.cu", labels.shape, len(group_sizes) - 1
    labels, levels = (
        cupy.ascontiguousarray(labels, np.int32),
        _QUANTIZATION_LEVELS / float(max_square or 1),
    )
    total_tiles, set_count = 4 * ceil_div(n, 64), last_group * ceil_div(count, 64)
    indicators = cupy.empty((set_count, total_tiles, 32), np.uint32)
    compile_kernel(file, "pack_indicators")(
        (total_tiles // 4, ceil_div(count, 64)),
        (128,),
        (labels, *map(np.int32, (n, count, last_group)), indicators),
    )
    # The quantized rows take twice the memory of the labels.
    band_count = min(ceil_div(len(values), 64), ceil_div(count, 16))
    quantized = cupy.empty((band_count, total_tiles, 64 * 16), np.float16)
    row_sums = cupy.zeros(len(values) + 64, np.uint64)
    sums = cupy.zeros((last_group + 1, count), np.uint64)
    for rows in split_range(len(values), 64 * band_count):
        panel, panel_top = values[rows], top + rows.start
        first_tile, bands = panel_top // 64 * 4, ceil_div(len(panel), 64)
        tile_count = total_tiles - first_tile
        tiles, buffers = (
            (np.int32(first_tile), np.int32(tile_count)),
            (quantized, row_sums[rows.start :]),
        )
        matrix = panel, get_row_pitch(panel), *map(np.int32, (len(panel), n, panel_top))
        compile_kernel(file, "quantize_triangle", values.dtype)(
            (ceil_div(tile_count, 16), bands),
            (128,),
            (*matrix, scaling.squared, scaling.scale, levels, *tiles, *buffers),
        )
        sizes = map(np.int32, (len(panel), count, panel_top, last_group))
        compile_kernel(file, "sum_quantized_groups")(
            (ceil_div(set_count, 4), bands, ceil_div(tile_count, 256)),
            (128,),
            (*buffers, indicators, labels, *sizes, *tiles, sums),
        )
    weights = cupy.asarray(1 / (levels * group_sizes[:, None]))
    # Each of a group's m (m - 1) / 2 pairs has an error in an interval of length 1 / (m levels).
    bound = math.sqrt(len(group_sizes) / 4 * math.log(2 / _FAILURE_PROBABILITY)) / levels
    return (sums.view(np.int64) * weights).sum(0), bound


def sum_permuted_products(fixed: Array, permuted: Array, indices: Array) -> Array:
    (count, n), row_bytes = indices.shape, permuted[0].nbytes
    inverses, out = cupy.empty_like(indices), cupy.empty((n, count))
    inverses[cupy.arange(count)[:, None], indices] = cupy.arange(n, dtype=np.int32)
    is_staged = row_bytes <= MAX_STAGED_BYTES
    arguments = fixed, permuted, indices, inverses, n, count, out
    compile_kernel("permuted_products.cu", "permuted_products", fixed.dtype, is_staged)(
        (n,), (256,), arguments, shared_mem=row_bytes * is_staged
    )
    return out.sum(0)
