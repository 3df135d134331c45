"""Double centering in one pass over the matrix."""

from typing import Any

import numpy as np

from gpu_pe.arrays import Array
from gpu_pe.backends.cpu.layout import flatten_rows
from gpu_pe.backends.jit_cache import compile_cached
from gpu_pe.backends.scaling import DistanceScaling
from gpu_pe.threads import parallel_map, split_range


def double_center(
    values: Array,
    scaling: DistanceScaling,
    row_terms: Array,
    column_terms: Array,
    factor: float,
    dtype: Any,
) -> np.ndarray:
    out = np.empty(values.shape, dtype)

    def center_part(rows: slice) -> None:
        matrix, conversion = flatten_rows(values[rows]), (scaling.squared, scaling.scale, factor)
        _center_rows(matrix, conversion, row_terms[rows], column_terms, out[rows])

    parallel_map(center_part, split_range(len(out), (1 << 21) // out.shape[1]))
    return out


@compile_cached
def _center_rows(
    matrix: tuple, conversion: tuple, row_terms: Array, column_terms: Array, out: Array
) -> None:
    values, pitch = matrix
    squared, scale, factor = conversion
    for i in range(len(out)):
        row, target, term = values[i * pitch :], out[i], row_terms[i]
        for j in range(len(target)):
            x = np.float64(row[j]) * scale
            target[j] = (term + column_terms[j] - (x if squared else x * x)) * factor
