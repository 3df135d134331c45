"""Validation statistics and row sums of a matrix, or of a panel of its rows."""

import cupy
import numpy as np

from gpu_pe.arrays import Array, ceil_div, get_row_pitch
from gpu_pe.backends.base import RowStatistics
from gpu_pe.backends.cuda.compiler import compile_kernel
from gpu_pe.backends.scaling import DistanceScaling


def compute_row_statistics(values: Array, scaling: DistanceScaling) -> RowStatistics:
    n, tiles = len(values), ceil_div(len(values), 64)
    results = cupy.zeros(n + tiles + 3)
    outputs = results[:n], results[n:-3], results[-3:]
    compile_kernel("row_stats.cu", "row_stats", values.dtype)(
        (tiles, tiles // 2 + 1),
        (64, 4),
        (values, get_row_pitch(values), n, scaling.squared, scaling.scale, *outputs),
    )
    host = results.get()
    largest, most_negative, asymmetry = host[-3:].tolist()
    return RowStatistics(host[:n], sum(host[n:-3].tolist()), largest, -most_negative, asymmetry)


def compute_panel_statistics(
    values: Array, top: int, scaling: DistanceScaling, keys: Array
) -> tuple[Array, Array]:
    rows, n = values.shape
    totals, hashes = cupy.empty((4, rows)), cupy.empty(rows, np.uint64)
    compile_kernel("panel_stats.cu", "panel_stats", values.dtype)(
        (rows,),
        (256,),
        (
            values,
            get_row_pitch(values),
            n,
            top,
            scaling.squared,
            scaling.scale,
            keys,
            totals,
            hashes,
        ),
    )
    return totals, hashes
