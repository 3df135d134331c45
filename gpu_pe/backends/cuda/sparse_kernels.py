"""Numba kernels for sparse combinations. Importing them needs neither CuPy nor a GPU."""

import functools
from typing import Any

import numpy as np

from gpu_pe.arrays import Array
from gpu_pe.backends.cuda.jit import cuda
from gpu_pe.backends.sparse_term import compute_term, sum_members

COLUMNS = 8  # for each thread: as many loads in flight


@functools.cache
def build_combination_kernel(squared: bool, accumulator_type: Any) -> Any:
    """out[c, j] = (sum over k of weights[k] S[members[k], j] - offsets[c]) * factor.

    A block is (lanes, combinations), and takes a strip of COLUMNS * lanes columns. Combinations lie
    on ``grid.x``, so that those running together read one strip, which stays in the L2 cache.
    """

    @cuda.jit
    def combine_rows(
        values: Array,
        starts: Array,
        members: Array,
        weights: Array,
        offsets: Array,
        scale: float,
        factor: float,
        out: Array,
    ) -> None:
        c = cuda.blockIdx.x * cuda.blockDim.y + cuda.threadIdx.y
        if c >= len(offsets):
            return
        lanes, last = cuda.blockDim.x, values.shape[1] - 1
        first = cuda.blockIdx.y * COLUMNS * lanes + cuda.threadIdx.x
        total, column = (
            cuda.local.array(COLUMNS, accumulator_type),
            cuda.local.array(COLUMNS, np.uint32),
        )
        for q in range(COLUMNS):
            total[q], column[q] = 0, min(first + q * lanes, last)
        for k in range(starts[c], starts[c + 1]):
            row, weight = values[members[k]], weights[k]
            for q in range(COLUMNS):
                total[q] += compute_term(weight, row[column[q]], squared, scale)
        result, offset = out[c], offsets[c]
        for q in range(COLUMNS):
            if first + q * lanes <= last:
                result[column[q]] = (total[q] - offset) * factor

    return combine_rows


@cuda.jit
def sum_at_members(
    values: Array,
    starts: Array,
    members: Array,
    weights: Array,
    row_indices: Array,
    squared: bool,
    scale: float,
    out: Array,
) -> None:
    """A thread for each stored weight k, which belongs to the combination ``row_indices[k]``."""
    k = cuda.grid(1)
    if k < len(out):
        entries = slice(starts[row_indices[k]], starts[row_indices[k] + 1])
        out[k] = sum_members(values, members[entries], weights[entries], members[k], squared, scale)
