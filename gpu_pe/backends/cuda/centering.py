"""Double centering of a matrix, and of a stack of matrices."""

from typing import Any

import cupy
import numpy as np

from gpu_pe.arrays import Array, ceil_div, get_row_pitch
from gpu_pe.backends.base import StackStatistics
from gpu_pe.backends.cuda.compiler import compile_kernel
from gpu_pe.backends.scaling import DistanceScaling


def double_center(
    values: Array,
    scaling: DistanceScaling,
    row_terms: Array,
    column_terms: Array,
    factor: float,
    dtype: Any,
) -> Array:
    (rows, n), out = values.shape, cupy.empty(values.shape, dtype)
    terms = [cupy.ascontiguousarray(term, cupy.float64) for term in (row_terms, column_terms)]
    compile_kernel("double_center.cu", "double_center", values.dtype, out.dtype)(
        (ceil_div(rows, 8), min(ceil_div(n, 512), 65535)),
        (256,),
        (
            values,
            get_row_pitch(values),
            rows,
            n,
            scaling.squared,
            scaling.scale,
            *terms,
            float(factor),
            out,
        ),
    )
    return out


_THREADS = 256


def center_batch(stack: Array, squared: bool) -> tuple[Array, StackStatistics]:
    """-HSH / 2 in float64, C-contiguous, for each matrix of a (count, n, n) stack of floats."""
    stack = cupy.ascontiguousarray(stack)
    count, n, _ = stack.shape
    width = min(_THREADS, 1 << (n - 1).bit_length())
    out, statistics = cupy.empty(stack.shape), cupy.empty((len(StackStatistics._fields), count))
    sizes = np.int64(count), np.int64(n), np.int32(width)
    arguments = stack, *sizes, np.bool_(squared), cupy.empty((count, n)), out, statistics
    kernel = compile_kernel("center_batch.cu", "center_batch", stack.dtype)
    kernel((ceil_div(count * width, _THREADS),), (_THREADS,), arguments)
    return out, StackStatistics(*statistics)
