"""Double centering of a matrix, and of a stack of matrices."""

from typing import Any

import numpy as np

from gpu_pe.backends.base import Backend, StackStatistics
from gpu_pe.backends.cpu.layout import split_rows_for_cache
from gpu_pe.backends.scaling import DistanceScaling
from gpu_pe.threads import choose_thread_count, parallel_map, run_partitioned, split_range

_TASK_ENTRIES = 1 << 16  # a task's arrays stay in the L2 cache
_MIN_LONG_ROW_LENGTH = 24


def double_center(
    backend: Backend,
    values: np.ndarray,
    scaling: DistanceScaling,
    row_terms: np.ndarray,
    column_terms: np.ndarray,
    factor: float,
    dtype: Any,
) -> np.ndarray:
    if backend.should_use_jit(1e-9 * values.size):
        from gpu_pe.backends.cpu.kernels import centering as kernel

        return kernel.double_center(values, scaling, row_terms, column_terms, factor, dtype)
    out = np.empty(values.shape, dtype)

    def center_rows(_: int, rows: slice) -> None:
        centered = np.add.outer(row_terms[rows], column_terms)
        centered -= scaling.compute_squares(values[rows])
        np.multiply(centered, factor, out=out[rows], casting="same_kind")

    run_partitioned(center_rows, split_rows_for_cache(values), choose_thread_count(values.size))
    return out


def center_batch(stack: np.ndarray, squared: bool) -> tuple[np.ndarray, StackStatistics]:
    count, n, _ = stack.shape
    out, statistics = np.empty(stack.shape), np.empty((len(StackStatistics._fields), count))

    def center_chunk(part: slice) -> None:
        # NumPy is slow over short rows, so for those the matrices become the innermost axis.
        d = (
            stack[part]
            .transpose(1, 2, 0)
            .astype(float, order="C" if n < _MIN_LONG_ROW_LENGTH else "K")
        )
        diagonal = d.diagonal().T
        with np.errstate(all="ignore"):  # the statistics show what is not finite
            largest = d.max(axis=(0, 1), initial=0)
            scratch = np.subtract(d, d.swapaxes(0, 1), out=np.empty_like(d))
            diagonal_extremes = diagonal.max(axis=0, initial=0), diagonal.min(axis=0, initial=0)
            extremes = largest, d.min(axis=(0, 1), initial=0), *diagonal_extremes
            statistics[:5, part] = *extremes, scratch.max(axis=(0, 1))
            s = d if squared else np.square(d, out=d)
            means = s.mean(axis=1)
            mean = means.mean(axis=0)
            unit = np.where(mean > 0, mean, 1)  # fourth powers could leave the range of float64
            np.multiply(s, 1 / unit, out=scratch)
            statistics[5:, part] = mean, unit * np.sqrt(np.einsum("ijm,ijm->m", scratch, scratch))
            means -= mean / 2
            np.add(means[:, None], means, out=scratch)
            scratch -= s
            np.multiply(scratch.transpose(2, 0, 1), 0.5, out=out[part])

    parallel_map(center_chunk, split_range(count, _TASK_ENTRIES // (n * n)))
    return out, StackStatistics(*statistics)
