"""Projection of new objects into an embedding, from their distances to its reference objects."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpu_pe.arrays import Array, get_float_dtype, to_host
from gpu_pe.backends import Backend, BackendChoice
from gpu_pe.backends.scaling import DistanceScaling
from gpu_pe.geometry.affine_products import concatenate_panels
from gpu_pe.geometry.corrections import Correction
from gpu_pe.sources.base import Source
from gpu_pe.sources.reference import Reference, check_query_distances
from gpu_pe.sources.resident import ResidentSource
from gpu_pe.sources.validation import CellNames, Tolerances


@dataclass(frozen=True, eq=False)
class Projection:
    """New objects in an embedding's space.

    Attributes
    ----------
    coordinates : (m, k) array
    residual : (m,) float64 array
        What the axes miss of each object's squared interval to the centre. Of either sign.
    ids : tuple of str or None
    axis_names : list of str
        Those of the embedding.
    backend : "cpu" or "cuda"
    """

    coordinates: Array
    residual: Array
    ids: tuple[str, ...] | None
    axis_names: list[str]
    backend: str

    def to_pandas(self) -> Any:
        """The coordinates as a data frame, laid out as the embedding's."""
        return build_coordinate_frame(self.coordinates, self.ids, self.axis_names)


def build_coordinate_frame(
    coordinates: Array, ids: tuple[str, ...] | None, names: list[str]
) -> Any:
    import pandas as pd

    index = None if ids is None else pd.Index(ids, name="id")
    return pd.DataFrame(to_host(coordinates), index, names, copy=True)


@dataclass(frozen=True, eq=False)
class Projector:
    """The O(nk) values that projection needs of the n reference objects."""

    reference: Reference
    vectors: Array
    """(k, n) unit eigenvectors or, with landmarks, fitted coefficients that take their role."""
    eigenvalues: np.ndarray
    weights: np.ndarray
    """Of the centre."""
    diagonal: np.ndarray
    """Each object's squared interval to the centre."""
    largest: float
    """The largest stored distance, which sets the scale."""
    mean: float
    """The mean squared distance."""
    correction: Correction | None = None
    origin: np.ndarray | None = None
    turn: np.ndarray | None = None
    """With landmarks, coordinates x about their centroid become ``(x - origin) @ turn``."""

    def project(
        self,
        new: Any,
        self_similarities: Any,
        backend: BackendChoice,
        names: list[str],
        client: Any = None,
    ) -> Projection:
        source, cells, on_device = self.reference.compute_query_distances(
            new, self_similarities, backend, client
        )
        coordinates, residual = self.project_source(source, cells)
        coordinates = coordinates.astype(get_float_dtype(source.dtype), copy=False)
        if not on_device:
            coordinates, residual = to_host(coordinates), to_host(residual)
        ids = tuple(cells.rows) if cells.rows else None
        return Projection(coordinates, residual, ids, names, source.backend.name)

    def project_source(self, source: Source, cells: CellNames) -> tuple[Array, Array]:
        """Validate an (m, n) source, and return its float64 coordinates and residuals."""
        backend, (m, n) = source.backend, source.shape
        cells = replace(cells, positions=cells.positions or (range(m), range(n)))
        if isinstance(source, ResidentSource) and not self._constant:
            return self._project_panel(backend, source.read_matrix(), slice(0, m), cells)
        parts = source.map_rows(self._project_panel, cells)
        coordinates, residual = zip(*parts, strict=True)
        return concatenate_panels(coordinates, backend, 0), concatenate_panels(residual, backend)

    @property
    def _constant(self) -> float:
        return self.correction.constant if self.correction else 0.0

    def _project_panel(
        self, backend: Backend, panel: Array, rows: slice, cells: Any
    ) -> tuple[Array, Array]:
        """With s an object's squared distances and a its squared interval to the centre, its
        commonalities are b = (diagonal + a - s) / 2, and its coordinates are J |l|^(-1/2) V b.
        """
        squared, dtype = self.reference.squared, get_float_dtype(panel.dtype)
        cells = replace(cells, positions=(cells.positions[0][rows], cells.positions[1]))
        largest = check_query_distances(ResidentSource(panel, backend), panel.dtype, squared, cells)
        if self.correction and self._constant:
            zero_tolerance = Tolerances.from_largest(self.largest, panel.dtype, squared).diagonal
            panel = self.correction.apply_to_queries(backend, panel, squared, zero_tolerance)
            largest = float(panel.max())
        scaling = DistanceScaling.from_largest(max(largest, self.largest), squared)
        shift = float(dtype.type(self.mean / scaling.unit))
        weights = backend.asarray(self.weights, dtype)
        block = backend.xp.concatenate([backend.asarray(self.vectors, dtype), weights[None]])
        sums, offsets = block.sum(1, dtype=np.float64), block @ backend.asarray(self.diagonal)
        products = backend.multiply_squared(panel, block, scaling, shift, False).astype(np.float64)
        products += shift * sums[:, None]
        products *= scaling.unit
        intervals = (products[-1] - offsets[-1]) / sums[-1]  # since w'Sw / 2 = w'diagonal
        commonalities = (offsets[:-1, None] + sums[:-1, None] * intervals - products[:-1]).T / 2
        signs = backend.asarray(np.sign(self.eigenvalues))
        x = commonalities * (signs / backend.asarray(np.sqrt(abs(self.eigenvalues))))
        residual = intervals - x**2 @ signs
        if self.turn is not None:
            x = (x - backend.asarray(self.origin)) @ backend.asarray(self.turn)
        return backend.xp.ascontiguousarray(x), residual
