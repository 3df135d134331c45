"""The interface of a distance source: a matrix that applies a function to panels of its rows."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from gpu_pe.arrays import Array, get_float_dtype, to_host
from gpu_pe.backends import Backend
from gpu_pe.backends.base import RowStatistics
from gpu_pe.backends.scaling import DistanceScaling
from gpu_pe.sources.indexing import ALL, Selection
from gpu_pe.threads import parallel_map, split_range

type PanelFunction = Callable[..., Any]
"""``function(backend, panel, rows, *args)``. ``panel`` holds the whole rows in the slice ``rows``,
as stored, in the backend's memory. It may be the caller's array, so it is read-only."""

type PanelTransform = Callable[[Backend, Array, np.ndarray, np.ndarray], Array]
"""``transform(backend, panel, rows, columns)`` returns a new panel of floats. ``rows`` and
``columns`` are the panel's positions in the whole matrix."""

# The number of entries in a panel. It bounds what a panel function allocates.
PANEL_ENTRIES = {"cpu": 1 << 21, "cuda": 1 << 25}


class Asymmetry(NamedTuple):
    """The largest ``|D[row, column] - D[column, row]|`` of a tile."""

    magnitude: float
    row: int
    column: int


class PanelStatistics(NamedTuple):
    """Host arrays, with an entry for each row.

    No panel holds both D[i, j] and D[j, i], so each adds to a symmetry fingerprint: the sum of
    ``sign(j - i) r[i] r[j] bits(D[i, j])`` modulo 2^64, for fixed random odd numbers r. Its terms
    cancel in pairs if the matrix is exactly symmetric.
    """

    sums: np.ndarray
    norms: np.ndarray
    largest: np.ndarray
    smallest: np.ndarray
    fingerprints: np.ndarray
    diagonal: np.ndarray

    @classmethod
    def concatenate(cls, panels: list["PanelStatistics"]) -> "PanelStatistics":
        return cls(*map(np.concatenate, zip(*panels, strict=True)))

    @np.errstate(all="ignore")
    def to_row_statistics(self, asymmetry: float) -> RowStatistics:
        extremes = float(self.largest.max()), float(self.smallest.min())
        return RowStatistics(self.sums, float(self.norms.sum()), *extremes, asymmetry)


class Source(ABC):
    """A matrix of stored values, square or not. Only kernels square them.

    A subclass implements ``map_rows`` and ``take_submatrix``, and overrides others for speed.
    """

    backend: Backend
    shape: tuple[int, int]
    dtype: np.dtype
    panel_entries = PANEL_ENTRIES["cpu"]
    """The number of values to load at a time."""
    _diagonal: np.ndarray | None = None

    @abstractmethod
    def map_rows(self, function: PanelFunction, *args: Any) -> list[Any]:
        """The result of ``function`` for each panel, in row order. Costs one pass."""

    @abstractmethod
    def take_submatrix(self, rows: Selection, columns: Selection = ALL) -> "Source":
        """A submatrix, as a source."""

    def read_matrix(self) -> Array:
        """The whole matrix in the backend's memory. It is read-only."""
        return self.backend.xp.concatenate(self.map_rows(lambda _, panel, rows: panel.copy()))

    def read_to_host(self, rows: Selection, columns: Selection = ALL) -> np.ndarray:
        """A submatrix, as a host array. It is read-only."""
        return to_host(self.take_submatrix(rows, columns).read_matrix())

    def read_diagonal(self) -> np.ndarray:
        if self._diagonal is not None:
            return self._diagonal
        return np.concatenate(self.map_rows(_get_panel_diagonal))

    def compute_row_statistics(self, scaling: DistanceScaling) -> RowStatistics:
        """One pass over a square matrix. This default does not measure asymmetry."""
        panels = self.map_rows(compute_panel_statistics, scaling)
        return PanelStatistics.concatenate(panels).to_row_statistics(0.0)

    def multiply_squared(
        self, block: Array, scaling: DistanceScaling, shift: float, symmetric: bool
    ) -> Array:
        """``block @ (S - shift).T`` in one pass. ``symmetric`` allows reading one triangle."""
        products = self.map_rows(_multiply_panel, block, scaling, shift)
        return self.backend.xp.concatenate(products, axis=1)

    def compute_statistics_and_product(
        self, block: Array, scaling: DistanceScaling, shift: float
    ) -> tuple[RowStatistics, Array | None]:
        """``compute_row_statistics`` and, if that pass can compute it, ``block @ (S - shift)``."""
        return self.compute_row_statistics(scaling), None

    def double_center(
        self, scaling: DistanceScaling, terms: Array, factor: float, dtype: Any
    ) -> Array:
        """``(terms[i] + terms[j] - S[i, j]) * factor`` for a square matrix, as a new array."""
        backend, n = self.backend, self.shape[0]
        out = backend.xp.empty(self.shape, dtype)
        for rows in split_range(n, self.panel_entries // n):
            panel = self.take_submatrix(rows).read_matrix()
            out[rows] = backend.double_center(panel, scaling, terms[rows], terms, factor, dtype)
        return out

    def iterate_asymmetries(self) -> Iterator[Asymmetry]:
        """Compare each tile of a finite square matrix with its transposed counterpart."""
        spans = split_range(self.shape[0], math.isqrt(self.panel_entries))
        for index, rows in enumerate(spans):
            for columns in spans[index:]:
                lower = self.take_submatrix(columns, rows).read_matrix()
                yield compute_asymmetry(
                    self.take_submatrix(rows, columns), lower, rows.start, columns.start
                )

    def _reduce_statistics(self, panels: list[PanelStatistics]) -> RowStatistics:
        """Combine all panels. Only a nonzero fingerprint costs a pass to measure the asymmetry."""
        totals = PanelStatistics.concatenate(panels)
        self._diagonal = totals.diagonal
        is_asymmetric = totals.fingerprints.sum() != 0 and np.isfinite(totals.sums).all()
        asymmetry = max(self.iterate_asymmetries()).magnitude if is_asymmetric else 0.0
        return totals.to_row_statistics(asymmetry)


class TransformedSource(Source):
    """Applies ``transform`` to each panel of ``source``."""

    def __init__(
        self,
        source: Source,
        transform: PanelTransform,
        positions: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> None:
        self.backend, self.shape = source.backend, source.shape
        self.dtype, self.panel_entries = get_float_dtype(source.dtype), source.panel_entries
        self._source, self._transform = source, transform
        self._positions = positions or (np.arange(self.shape[0]), np.arange(self.shape[1]))

    def map_rows(self, function: PanelFunction, *args: Any) -> list[Any]:
        transform, (row_positions, column_positions) = self._transform, self._positions

        def apply_transformed(backend: Backend, panel: Array, rows: slice, *args: Any) -> Any:
            panel = transform(backend, panel, row_positions[rows], column_positions)
            return function(backend, panel, rows, *args)

        return self._source.map_rows(apply_transformed, *args)

    def take_submatrix(self, rows: Selection, columns: Selection = ALL) -> "TransformedSource":
        positions = self._positions[0][rows], self._positions[1][columns]
        return TransformedSource(
            self._source.take_submatrix(rows, columns), self._transform, positions
        )


def compute_asymmetry(tile: Source, lower: Array, top: int, left: int) -> Asymmetry:
    """Compare ``tile``, whose first entry is at (``top``, ``left``), with ``lower.T``."""
    upper, lower = tile.read_matrix(), tile.backend.asarray(lower)

    def compare_rows(rows: slice) -> Asymmetry:
        differences = abs(upper[rows].astype(np.float64) - lower[:, rows].T)
        i, j = divmod(int(differences.argmax()), differences.shape[1])
        return Asymmetry(float(differences[i, j]), top + rows.start + i, left + j)

    # 32 rows stay in a CPU's cache. Other threads would not be on the caller's GPU stream.
    if tile.backend.name == "cpu":
        results = parallel_map(compare_rows, split_range(len(upper), 32))
    else:
        results = [compare_rows(rows) for rows in split_range(len(upper), len(upper) // 8)]
    return max(results, key=lambda result: result.magnitude)


def compute_panel_statistics(
    backend: Backend, panel: Array, rows: slice, scaling: DistanceScaling
) -> PanelStatistics:
    keys = _generate_fingerprint_keys(panel.shape[1])
    results = backend.compute_panel_statistics(panel, rows.start, scaling, backend.asarray(keys))
    (sums, norms, largest, smallest), hashes = map(to_host, results)
    diagonal = _get_panel_diagonal(backend, panel, rows)
    return PanelStatistics(sums, norms, largest, smallest, hashes * keys[rows], diagonal)


@functools.lru_cache(maxsize=1)
def _generate_fingerprint_keys(n: int) -> np.ndarray:
    return np.random.PCG64(0).random_raw(n) | np.uint64(1)


def _get_panel_diagonal(backend: Backend, panel: Array, rows: slice) -> np.ndarray:
    return to_host(panel.diagonal(rows.start).copy())


def _multiply_panel(
    backend: Backend, panel: Array, _: slice, block: Array, scaling: DistanceScaling, shift: float
) -> Array:
    return backend.multiply_squared(panel, block, scaling, shift, False)
