"""The operations of the CUDA backend. Only metrics and sparse weights import numba-cuda."""

from typing import TYPE_CHECKING, Any

import cupy

from gpu_pe.arrays import Array
from gpu_pe.backends.base import Backend
from gpu_pe.backends.cuda import (
    centering,
    linalg,
    matmul,
    permutations,
    sparse,
    statistics,
    transfers,
    triangles,
)

if TYPE_CHECKING:
    from gpu_pe.metrics import Metric, Objects


class CudaBackend(Backend):
    """Runs on CuPy's current device and stream."""

    name = "cuda"
    memory_name = "GPU memory"

    @property
    def xp(self) -> Any:
        return cupy

    def get_available_bytes(self) -> int:
        pool = cupy.get_default_memory_pool()
        free = cupy.cuda.runtime.memGetInfo()[0] + pool.free_bytes()
        return min(free, pool.get_limit() - pool.used_bytes()) if pool.get_limit() else free

    def should_use_jit(self, numpy_seconds: float) -> bool:
        return True

    def has_fast_quadratic_forms(self, n: int, group_count: int) -> bool:
        return (
            n >= permutations.MIN_ESTIMATED_OBJECTS
            and group_count <= permutations.MAX_ESTIMATED_GROUPS
        )

    def compute_pairwise(self, metric: "Metric", x: "Objects", y: "Objects | None" = None) -> Array:
        from gpu_pe.backends.cuda.pairwise import compute_pairwise

        return compute_pairwise(self, metric, x, y)

    asarray = staticmethod(transfers.to_device)
    start_download = staticmethod(transfers.start_download)
    stream_panels = staticmethod(transfers.stream_panels)
    compute_row_statistics = staticmethod(statistics.compute_row_statistics)
    compute_panel_statistics = staticmethod(statistics.compute_panel_statistics)
    double_center = staticmethod(centering.double_center)
    center_batch = staticmethod(centering.center_batch)
    compute_statistics_and_product = staticmethod(matmul.compute_statistics_and_product)
    extend_basis = staticmethod(linalg.extend_basis)
    multiply_squared = staticmethod(matmul.multiply_squared)
    multiply_squared_wide = staticmethod(matmul.multiply_squared_wide)
    multiply_sparse = staticmethod(sparse.multiply_sparse)
    multiply_sparse_at_members = staticmethod(sparse.multiply_sparse_at_members)
    shuffle_labels = staticmethod(permutations.shuffle_labels)
    compute_within_sums = staticmethod(permutations.compute_within_sums)
    estimate_quadratic_forms = staticmethod(permutations.estimate_quadratic_forms)
    sum_permuted_products = staticmethod(permutations.sum_permuted_products)
    compute_within_totals = staticmethod(permutations.compute_within_totals)
    eigh = staticmethod(linalg.eigh)
    eigh_batch = staticmethod(linalg.eigh_batch)
    compute_inertia = staticmethod(linalg.compute_inertia)
    is_positive_definite = staticmethod(linalg.is_positive_definite)
    count_triangle_violations = staticmethod(triangles.count_triangle_violations)
