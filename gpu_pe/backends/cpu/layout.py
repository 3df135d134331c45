"""Memory layouts for the CPU: cache-sized blocks, flat views, aligned arrays, converted panels."""

import math
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from gpu_pe.arrays import Array, get_row_pitch, has_contiguous_rows, to_host
from gpu_pe.threads import parallel_map, split_range

CACHE_LINE_BYTES = 64
# Up to this many entries, a matrix may be squared whole.
MAX_SQUARED_COPY_ENTRIES = 1 << 20
_CONVERSION_TASK_ENTRIES = 1 << 19


def split_rows_for_cache(values: np.ndarray) -> list[slice]:
    """Slices of rows small enough that NumPy's temporaries stay in cache."""
    return split_range(len(values), (1 << 15) // values.shape[1])


def flatten_rows(values: np.ndarray) -> tuple[np.ndarray, int]:
    """A read-only 1-D view of a matrix with contiguous rows, and the step from row to row.

    Whole arrays, slices and memory maps thus share one compiled loop.
    """
    (rows, columns), pitch = values.shape, get_row_pitch(values)
    if pitch == columns:
        flat = values.reshape(-1)
        flat.flags.writeable = False
        return flat, pitch
    size = (rows - 1) * pitch + columns
    return as_strided(values, (size,), (values.itemsize,), writeable=False), pitch


def allocate_aligned_empty(shape: tuple[int, ...], dtype: Any, make: Any = np.empty) -> np.ndarray:
    """An array that starts on a cache line, so that no vector straddles two."""
    buffer = make(math.prod(shape) * np.dtype(dtype).itemsize + CACHE_LINE_BYTES, np.uint8)
    return np.ndarray(shape, dtype, buffer, -buffer.ctypes.data % CACHE_LINE_BYTES)


def allocate_aligned_zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    return allocate_aligned_empty(shape, dtype, np.zeros)


def stream_panels(
    panels: Iterator[Array], size: int, dtype: np.dtype
) -> Generator[np.ndarray, None, None]:
    buffer = None
    for panel in map(to_host, panels):
        if panel.dtype == dtype and has_contiguous_rows(panel):
            yield panel
            continue
        buffer = np.empty(size, dtype) if buffer is None else buffer
        yield _convert_panel(panel, buffer[: panel.size].reshape(panel.shape))


def _convert_panel(panel: np.ndarray, out: np.ndarray) -> np.ndarray:
    chunks = split_range(len(panel), _CONVERSION_TASK_ENTRIES // max(1, panel.shape[1]))
    parallel_map(lambda rows: np.copyto(out[rows], panel[rows], "unsafe"), chunks)
    return out
