"""The squared distances of a test, and their quadratic forms."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from gpu_pe.arrays import Array, get_epsilon, get_float_dtype, to_host
from gpu_pe.backends import Backend
from gpu_pe.backends.scaling import DistanceScaling
from gpu_pe.errors import InputError
from gpu_pe.geometry.affine_products import map_panels
from gpu_pe.sources.base import Source
from gpu_pe.sources.distances import Distances
from gpu_pe.sources.input import Input, Job
from gpu_pe.threads import single_threaded_blas, split_range

# A band's diagonal block is multiplied whole, so taller bands waste more of the symmetry.
_MAX_BAND_ROWS = {"cpu": 256, "cuda": 2048}
MAX_SHARED_COLUMNS = 32  # with more, the product costs more than the pass that sharing saves


def open_with_product(
    input_matrix: Input, job: Job, build_columns: Callable[[Backend], np.ndarray | None]
) -> tuple[Distances, np.ndarray | None]:
    """The validated distances, and S times the (n, b) columns if the same pass computed that."""
    columns = None

    def make_first_block(backend: Backend) -> Array | None:
        nonlocal columns
        columns = build_columns(backend)
        return None if columns is None else backend.asarray(columns.T.astype(np.float64, "C"))

    distances = input_matrix.open(job, make_first_block)
    if columns is None or distances.first_product is None:
        return distances, None
    shifts = distances.first_shift * columns.sum(0)
    product = to_host(distances.first_product).T + shifts
    # An entry far below its shift has lost digits that the unshifted product keeps.
    return distances, product if (abs(product) >= abs(shifts) / 16).all() else None


@dataclass(frozen=True, eq=False)
class SquaredDistances:
    """S, the squared distances under ``scaling``. B is ``(offsets[i] + offsets[j] - S) / 2``."""

    source: Source
    scaling: DistanceScaling
    total: float
    """The total sum of squares: the sum of S over 2n."""
    max_square: float
    """No entry of S exceeds it."""
    offsets: np.ndarray
    """Each object's squared distance to the centroid."""
    max_norm: float
    """The Frobenius norm of B does not exceed it."""

    @classmethod
    def from_distances(cls, distances: Distances, **fields: Any) -> Self:
        if not distances.largest:
            raise InputError("every distance is zero, so there is no variation to test")
        n, mean, means = distances.n, distances.mean, distances.row_means
        max_square = float(distances.scaling.compute_squares(np.array([distances.largest]))[0])
        # The last term covers the rounding errors of the statistics, which nearly cancel.
        norm_squared = distances.norm**2 - 2 * n * (means**2).sum() + (n * mean) ** 2
        norm_squared += 8 * get_epsilon(distances.dtype) * distances.norm**2
        bounds = max_square, means - mean / 2, math.sqrt(max(norm_squared, 0)) / 2
        return cls(distances.source, distances.scaling, mean * n / 2, *bounds, **fields)

    @property
    def input_epsilon(self) -> float:
        return get_epsilon(get_float_dtype(self.source.dtype))

    @property
    def sum_epsilon(self) -> float:
        """The error of a float64 sum of squares, relative to the total."""
        return 4 * (self.source.shape[0] + 64) * get_epsilon(np.float64)

    def multiply_squares(self, weights: np.ndarray) -> np.ndarray:
        """``S @ weights`` in float64 arithmetic, on the host. One pass."""
        with single_threaded_blas:
            return np.concatenate(self.source.map_rows(_multiply_panel, weights, self.scaling))

    def compute_forms(self, vectors: Array) -> np.ndarray:
        """``V B V'`` for each V of a (k, count, n) array, as (count, k, k) on the host. One pass.

        The products are in the dtype of ``vectors``, whose entries must be below 2 in magnitude.
        """
        k, count, n = vectors.shape
        height = max(self.source.panel_entries // n, k * count // 2)
        height = min(height, _MAX_BAND_ROWS[self.source.backend.name])
        panels = map_panels(self.source, _sum_triangle, vectors, self.scaling, self.offsets, height)
        halves = np.sum(panels, axis=0)
        return halves + halves.mT

    def bound_float32_error(self, forms: np.ndarray) -> np.ndarray:
        """(count,): the error of any entry of ``compute_forms`` for float32 vectors of length 1.

        The first term is for rounding B and the vectors, and for sums whose errors are
        independent. The second is for sums of one sign, whose errors can accumulate.
        """
        accumulated = self.source.shape[0] / 2 * abs(forms).max((1, 2))
        return get_epsilon(np.float32) * (16 * self.max_norm + accumulated)


def _multiply_panel(
    backend: Backend, panel: Array, rows: slice, weights: np.ndarray, scaling: DistanceScaling
) -> np.ndarray:
    return to_host(scaling.compute_squares(panel) @ backend.asarray(weights))


def _sum_triangle(
    backend: Backend,
    panel: Array,
    rows: slice,
    vectors: Array,
    scaling: DistanceScaling,
    offsets: np.ndarray,
    height: int,
) -> np.ndarray:
    """The forms of the panel's part of B's upper block triangle, with halved diagonal blocks."""
    vectors, offsets = backend.asarray(vectors), backend.asarray(offsets)
    (k, count, n), dtype = vectors.shape, vectors.dtype
    forms = backend.xp.zeros((count, k, k))
    for band in split_range(len(panel), height):
        top, bottom = rows.start + band.start, rows.start + band.stop
        terms = offsets[top:bottom], offsets[top:]
        block = backend.double_center(panel[band, top:], scaling, *terms, 0.5, dtype)
        block[:, : bottom - top] *= 0.5
        products = _multiply_block(backend, vectors.reshape(-1, n)[:, top:], block)
        left = vectors[:, :, top:bottom].astype(np.float64).transpose(1, 0, 2)
        forms += left @ products.astype(np.float64).reshape(k, count, -1).transpose(1, 2, 0)
    return to_host(forms)


def _multiply_block(backend: Backend, vectors: Array, block: Array) -> Array:
    """``vectors @ block.T``. cuBLAS would not use the tensor cores for float32."""
    if backend.name == "cpu" or vectors.dtype == np.float64:
        return vectors @ block.T
    # The kernel reads its matrix in place and repacks its block, so the larger one is the matrix.
    return backend.multiply_squared_wide(vectors, block, DistanceScaling(squared=True), False).T
