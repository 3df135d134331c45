"""A matrix that is entirely in the backend's memory."""

import math
from typing import Any

import numpy as np

from gpu_pe.arrays import Array, get_float_dtype, has_contiguous_rows, is_on_device, to_host
from gpu_pe.backends import Backend
from gpu_pe.backends.base import RowStatistics
from gpu_pe.backends.cpu.matmul import MAX_NARROW_VECTORS, WIDE_TILE
from gpu_pe.backends.scaling import DistanceScaling
from gpu_pe.sources.base import PANEL_ENTRIES, PanelFunction, Source
from gpu_pe.sources.indexing import ALL, Selection
from gpu_pe.sources.plan import PANEL_BUFFERS, MatrixInfo, Origin
from gpu_pe.threads import get_thread_count, split_range


def get_kernel_dtype(dtype: np.dtype, backend: Backend) -> np.dtype:
    """The dtype in which the backend's kernels read such values."""
    reads_integers = backend.name == "cpu" and dtype.kind in "iu" and dtype.isnative
    return dtype if reads_integers else get_float_dtype(dtype)


def can_read_in_place(values: Array, backend: Backend) -> bool:
    """Whether the backend's kernels can read this array without a copy."""
    if is_on_device(values) != (backend.name == "cuda") or not has_contiguous_rows(values):
        return False
    return values.dtype == get_kernel_dtype(values.dtype, backend)


def describe_array(values: Array, backend: Backend, origin: Origin) -> MatrixInfo:
    in_place = can_read_in_place(values, backend)
    dtype = values.dtype if in_place else get_float_dtype(values.dtype)
    return MatrixInfo(values.shape[0], values.shape[1], dtype.itemsize, origin, in_place)


class ResidentSource(Source):
    """Uses the array itself where the kernels can read it, and otherwise a copy in floats."""

    def __init__(self, values: Array, backend: Backend, panel_entries: int | None = None) -> None:
        dtype = get_float_dtype(values.dtype)
        if can_read_in_place(values, backend):
            values = backend.asarray(values)
        elif backend.name == "cpu":
            values = np.ascontiguousarray(to_host(values), dtype)
        else:
            values = backend.xp.ascontiguousarray(backend.asarray(values, dtype))
        self.values, self.backend = values, backend
        self.shape, self.dtype = values.shape, values.dtype
        max_entries = PANEL_ENTRIES[backend.name]
        self.panel_entries = min(panel_entries or max_entries, max_entries)
        self._scratch_entries = PANEL_BUFFERS * (panel_entries or values.size)

    def map_rows(self, function: PanelFunction, *args: Any) -> list[Any]:
        panels = split_range(self.shape[0], self.panel_entries // max(1, self.shape[1]))
        return [function(self.backend, self.values[rows], rows, *args) for rows in panels]

    def take_submatrix(self, rows: Selection, columns: Selection = ALL) -> "ResidentSource":
        if not isinstance(rows, slice) and not isinstance(columns, slice):
            rows = rows[:, None]
        return ResidentSource(self.values[rows, columns], self.backend, self.panel_entries)

    def read_matrix(self) -> Array:
        return self.values

    def read_diagonal(self) -> np.ndarray:
        return to_host(self.values.diagonal())

    def compute_row_statistics(self, scaling: DistanceScaling) -> RowStatistics:
        return self.backend.compute_row_statistics(self.values, scaling)

    def multiply_squared(
        self, block: Array, scaling: DistanceScaling, shift: float, symmetric: bool
    ) -> Array:
        if self.backend.name == "cpu" and len(block) > MAX_NARROW_VECTORS:
            buffer_entries = min(self.values.size, get_thread_count() * math.prod(WIDE_TILE))
            if buffer_entries > self._scratch_entries:  # the plan's memory limit is too low
                return super().multiply_squared(block, scaling, shift, symmetric)
        return self.backend.multiply_squared(self.values, block, scaling, shift, symmetric)

    def compute_statistics_and_product(
        self, block: Array, scaling: DistanceScaling, shift: float
    ) -> tuple[RowStatistics, Array | None]:
        return self.backend.compute_statistics_and_product(self.values, block, scaling, shift)

    def double_center(
        self, scaling: DistanceScaling, terms: Array, factor: float, dtype: Any
    ) -> Array:
        return self.backend.double_center(self.values, scaling, terms, terms, factor, dtype)
