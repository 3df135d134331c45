"""Launches ``kernels/triangles.cu``."""

import cupy
import numpy as np

from gpu_pe.arrays import Array, ceil_div, get_row_pitch
from gpu_pe.backends.cuda.compiler import compile_kernel


def count_triangle_violations(left: Array, right: Array, limits: Array) -> tuple[int, Array]:
    (m, n), p, dtype = left.shape, len(right), left.dtype
    if right.dtype != dtype:
        raise TypeError(f"left has dtype {dtype}, but right has {right.dtype}")
    limits = cupy.ascontiguousarray(limits, dtype)
    count, min_path_lengths = cupy.zeros(1, np.uint64), cupy.empty((m, p), dtype)
    compile_kernel("triangles.cu", "triangles", dtype)(
        (ceil_div(p, 64), ceil_div(m, 64)),
        (16, 16),
        (
            left,
            get_row_pitch(left),
            m,
            right,
            get_row_pitch(right),
            p,
            n,
            limits,
            count,
            min_path_lengths,
        ),
    )
    return int(count[0]), min_path_lengths
