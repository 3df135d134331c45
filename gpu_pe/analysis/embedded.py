"""An embedding in place of a distance matrix: its estimates in factored form, and its centroids."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from gpu_pe.arrays import Array, get_float_dtype, is_on_device, to_host
from gpu_pe.backends import BackendChoice, choose_backend
from gpu_pe.geometry.affine import Nearest
from gpu_pe.geometry.embedding import Embedding
from gpu_pe.geometry.landmarks import get_landmark_axis_count, resolve_landmarks
from gpu_pe.geometry.projection import Projection
from gpu_pe.sources.input import Input

_MAX_AXES = 64


def choose_axis_count(landmarks: Any, data: Input) -> int:
    """The number of axes for a job that embeds ``data`` from ``landmarks``, which it validates."""
    return min(get_landmark_axis_count(resolve_landmarks(landmarks, data)[0], None), _MAX_AXES)


class SquaredFactors(NamedTuple):
    """Off the diagonal, ``left @ right.T * unit`` is ``Embedding.compute_squared_distances()``.

    Both are (n, axes + 2) float64 host arrays, and no entry of their product exceeds 1.
    """

    left: np.ndarray
    right: np.ndarray
    unit: float

    @classmethod
    def from_embedding(cls, embedding: Embedding) -> Self:
        x, signs = to_host(embedding.coordinates).astype(np.float64), to_host(embedding.signs)
        residuals, ones = to_host(embedding.residuals), np.ones(len(x))
        unit = float(4 * (x * x).sum(1).max() + 2 * abs(residuals).max()) or 1.0
        x /= np.sqrt(unit)
        terms = x**2 @ signs + residuals / unit
        return cls(
            np.column_stack([-2 * x * signs, terms, ones]), np.column_stack([x, ones, terms]), unit
        )


@dataclass(frozen=True, eq=False)
class EmbeddedCentroids:
    """Centroids in an embedding's space, with the methods of ``AffineCombinations``.

    Attributes
    ----------
    coordinates : (m, axes) float64 host array
    residuals : (m,) float64 host array
        The sum of the members' residuals, over the square of their number.
    embedding : Embedding
    """

    coordinates: np.ndarray
    residuals: np.ndarray
    embedding: Embedding = field(repr=False)

    @classmethod
    def from_labels(cls, embedding: Embedding, labels: np.ndarray) -> Self:
        sizes, x = np.bincount(labels), to_host(embedding.coordinates)
        sums = np.zeros((len(sizes), x.shape[1]))
        np.add.at(sums, labels, x.astype(np.float64))
        residuals = np.bincount(labels, to_host(embedding.residuals)) / sizes**2
        return cls(sums / sizes[:, None], residuals, embedding)

    def squared_distances(
        self, new: Any, *, self_similarities: Any = None, backend: BackendChoice = "auto"
    ) -> Array:
        """(m, k) squared distances to k new objects, given as to ``Embedding.project``."""
        points = self.embedding.project(new, self_similarities=self_similarities, backend=backend)
        return self._compute_squared_distances(points)

    def nearest(
        self, new: Any, *, self_similarities: Any = None, backend: BackendChoice = "auto"
    ) -> Nearest:
        """The nearest centroid to each new object."""
        points = self.embedding.project(new, self_similarities=self_similarities, backend=backend)
        squares = self._compute_squared_distances(points)
        return Nearest(squares.argmin(0), squares.min(0), points.ids)

    def _compute_squared_distances(self, points: Projection) -> Array:
        backend = choose_backend("cuda" if is_on_device(points.coordinates) else "cpu")
        arrays = points.coordinates, self.coordinates, self.embedding.signs, self.residuals
        x, centroids, signs, residuals = (backend.asarray(array, np.float64) for array in arrays)
        squares = (-2 * centroids * signs) @ x.T
        squares += (centroids**2 @ signs + residuals)[:, None]
        squares += x**2 @ signs + points.residual
        return squares.astype(get_float_dtype(points.coordinates.dtype), copy=False)
