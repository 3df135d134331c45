"""Distances that a metric computes on request."""

from collections.abc import Generator
from dataclasses import replace
from functools import partial

import numpy as np

from gpu_pe.arrays import Array
from gpu_pe.backends import Backend, CpuBackend
from gpu_pe.backends.tiling import get_result_layout
from gpu_pe.metrics import Metric, Objects
from gpu_pe.metrics.unifrac import UniFrac
from gpu_pe.progress import track_progress
from gpu_pe.sources.base import PANEL_ENTRIES, Source
from gpu_pe.sources.indexing import ALL, Positions, Selection, select_positions, to_selection
from gpu_pe.sources.plan import MatrixInfo, Origin, Plan, split_triangle
from gpu_pe.sources.resident import ResidentSource
from gpu_pe.sources.storage import Store, TriangleStore
from gpu_pe.sources.streamed import PanelIndex, PanelSource, SourceFactory, StreamedSource
from gpu_pe.threads import get_thread_count, split_range

# A metric that takes one core longer than this for a pair of table rows is never recomputed.
_MAX_CHEAP_PAIR_SECONDS = 1e-7
_OBJECT_COPIES = 3  # sorted by length, encoded, and interleaved
_TILE_BYTES = 1 << 20  # a thread's temporaries


class MetricSource(PanelSource):
    """The distances from each object of ``x`` to each of ``y``; with no ``y``, within ``x``.

    Every pass recomputes them. A pair with an undefined distance raises an error that names it.
    """

    def __init__(self, metric: Metric, x: Objects, y: Objects | None, backend: Backend) -> None:
        self.metric, self.backend, self.panel_entries = metric, backend, PANEL_ENTRIES[backend.name]
        self.shape, self.dtype = get_result_layout(x, y)
        self.is_symmetric = y is None
        self._x, self._y = x, x if y is None else y
        self._rows: Positions = range(len(x))

    def take_submatrix(self, rows: Selection, columns: Selection = ALL) -> "MetricSource":
        """The objects of the rows are not copied until their panel is computed."""
        submatrix = self._copy_uncached_rows()
        submatrix._rows, submatrix._y = select_positions(self._rows, rows), self._y.take(columns)
        height, width = submatrix.shape = len(submatrix._rows), len(submatrix._y)
        submatrix.is_symmetric = (
            self.is_symmetric
            and height == width
            and np.array_equal(submatrix._rows, select_positions(self._rows, columns))
        )
        return submatrix

    def make_factory(self) -> SourceFactory:
        return partial(MetricSource, self.metric, *self._get_operands())

    def describe_matrix(self) -> MatrixInfo:
        is_table = self.metric.builtin and len(self._x.shape) == 2
        pair_seconds = self.metric.estimate_pair_seconds(self._x, self._y)
        is_cheap = is_table and pair_seconds < _MAX_CHEAP_PAIR_SECONDS
        origin: Origin = "cheap metric" if is_cheap else "costly metric"
        tile_bytes = min(_TILE_BYTES * get_thread_count(), 16 * self.shape[0] * self.shape[1])
        object_bytes = self._estimate_packed_bytes() + tile_bytes
        return MatrixInfo(*self.shape, self.dtype.itemsize, origin, object_bytes=object_bytes)

    def apply_plan(self, plan: Plan) -> Source:
        if plan.is_resident:
            return ResidentSource(self.read_matrix(), self.backend, plan.panel_entries)
        source = self._copy_uncached_rows()
        source.panel_entries, source._pending_bands = plan.panel_entries, plan.kept_bands
        if plan.residency == "triangle":
            return StreamedSource(source._compute_on_host(), self.backend).apply_plan(plan)
        # Otherwise each panel would upload the objects again. Sparse ones are packed on the host.
        if plan.residency != "on demand" and self._y.kind != "sparse":
            source._y = replace(self._y, values=self.backend.asarray(self._y.values))
        if plan.residency == "device triangle":
            triangle = source._compute_triangle(self.backend)
            return StreamedSource.from_triangle(triangle, plan.panel_entries)
        return source

    def read_matrix(self) -> Array:
        return self.backend.compute_pairwise(self.metric, *self._get_operands())

    @property
    def _panel_height(self) -> int:
        """The objects of a panel are copied too, and may be longer than its rows."""
        object_length = self._x.values.size // max(1, len(self._x))
        return max(1, self.panel_entries // max(1, self.shape[1], object_length))

    def _load_panels(self, indices: list[PanelIndex]) -> Generator[Array]:
        for rows, columns in indices:
            x, y = self._take_row_objects(rows), self._y.take(columns)
            yield self.backend.compute_pairwise(self.metric, x, y)

    def _estimate_packed_bytes(self) -> int:
        if self._y.kind != "sparse" and not isinstance(self.metric, UniFrac):
            return _OBJECT_COPIES * self._y.values.nbytes
        from gpu_pe.backends.overlap import estimate_packed_bytes

        return estimate_packed_bytes(self.metric, self._y)

    def _get_operands(self) -> tuple[Objects, Objects | None]:
        return (self._y, None) if self.is_symmetric else (self._take_row_objects(ALL), self._y)

    def _take_row_objects(self, rows: slice) -> Objects:
        return self._x.take(to_selection(select_positions(self._rows, rows)))

    def _compute_on_host(self) -> Store:
        if self.is_symmetric:
            return self._compute_triangle(CpuBackend())
        values = np.empty(self.shape, self.dtype)
        for rows, panel in self.iterate_panels():
            values[rows] = CpuBackend().asarray(panel)
        return Store(values)

    def _compute_triangle(self, target: Backend) -> TriangleStore:
        """Compute each pair once, into the memory of ``target``."""
        n = self.shape[0]
        bands = split_triangle(n, max(1, self.panel_entries // n))
        triangle = TriangleStore(bands, n, self.dtype, target)
        with track_progress(self.metric.name, n * n, "pairs") as advance:
            for span, band in triangle.bands:
                for local in split_range(len(span), self._panel_height):
                    rows = slice(span.start + local.start, span.start + local.stop)
                    band[local, : local.start] = band[: local.start, local].T
                    band[local, local] = target.asarray(
                        self.take_submatrix(rows, rows).read_matrix()
                    )
                    if rows.stop < n:
                        remainder = self.take_submatrix(rows, slice(rows.stop, n))
                        band[local, local.stop :] = target.asarray(remainder.read_matrix())
                    advance((n - rows.start) ** 2 - (n - rows.stop) ** 2)
        return triangle
