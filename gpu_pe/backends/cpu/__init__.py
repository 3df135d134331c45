"""The CPU backend: NumPy, and multithreaded Numba kernels for all but small operations."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from gpu_pe.arrays import Array, to_host
from gpu_pe.backends.base import Backend
from gpu_pe.backends.cpu import (
    centering,
    layout,
    linalg,
    matmul,
    permutations,
    sparse,
    statistics,
    triangles,
)
from gpu_pe.memory import get_available_host_bytes

if TYPE_CHECKING:
    from gpu_pe.metrics import Metric, Objects

# In a library call, an operation that takes NumPy longer than this runs in a Numba kernel.
MIN_JIT_SECONDS = 3e-4
# The time to import Numba and load a cached kernel: the threshold of a process that runs one job.
JIT_LOAD_SECONDS = 0.4


@dataclass(frozen=True)
class CpuBackend(Backend):
    """``min_jit_seconds`` is the threshold of ``should_use_jit``."""

    name = "cpu"
    memory_name = "memory"
    min_jit_seconds: float | None = None

    @property
    def xp(self) -> Any:
        return np

    def asarray(self, array: Any, dtype: Any = None) -> np.ndarray:
        return np.asarray(to_host(array), dtype)

    def start_download(self, array: Array) -> Callable[[], np.ndarray]:
        return lambda: array

    def get_available_bytes(self) -> int:
        return get_available_host_bytes()

    def should_use_jit(self, numpy_seconds: float) -> bool:
        return numpy_seconds > (self.min_jit_seconds or MIN_JIT_SECONDS)

    def get_block_width(self, n: int, dtype: np.dtype) -> int:
        if not self.should_use_jit(matmul.NUMPY_SECONDS_PER_ENTRY * n * n):
            return super().get_block_width(n, dtype)
        from gpu_pe.backends.cpu.kernels.lanes import count_lanes

        # With one vector for each lane, the arithmetic takes about as long as reading the matrix.
        # Fewer than 6 add more passes than they save time.
        return max(6, count_lanes(dtype))

    def compute_pairwise(self, metric: "Metric", x: "Objects", y: "Objects | None" = None) -> Array:
        from gpu_pe.backends.cpu.pairwise import compute_pairwise

        return compute_pairwise(self, metric, x, y)

    stream_panels = staticmethod(layout.stream_panels)
    compute_row_statistics = statistics.compute_row_statistics
    compute_statistics_and_product = statistics.compute_statistics_and_product
    compute_panel_statistics = statistics.compute_panel_statistics
    double_center = centering.double_center
    center_batch = staticmethod(centering.center_batch)
    multiply_squared = matmul.multiply_squared
    multiply_squared_wide = matmul.multiply_squared_wide
    multiply_sparse = sparse.multiply_sparse
    multiply_sparse_at_members = sparse.multiply_sparse_at_members
    shuffle_labels = permutations.shuffle_labels
    compute_within_sums = permutations.compute_within_sums
    sum_permuted_products = permutations.sum_permuted_products
    compute_within_totals = permutations.compute_within_totals
    eigh = staticmethod(linalg.eigh)
    eigh_batch = linalg.eigh_batch
    compute_inertia = linalg.compute_inertia
    is_positive_definite = staticmethod(linalg.is_positive_definite)
    count_triangle_violations = triangles.count_triangle_violations
