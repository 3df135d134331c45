"""Sources that pass through the backend's memory one panel at a time."""

import copy
from abc import abstractmethod
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import partial
from itertools import accumulate, chain, pairwise
from typing import Any, Self

import numpy as np

from gpu_pe.arrays import Array, as_array, get_float_dtype, get_product_dtype, to_host
from gpu_pe.backends import Backend
from gpu_pe.backends.base import RowStatistics
from gpu_pe.backends.scaling import DistanceScaling
from gpu_pe.progress import track_progress
from gpu_pe.sources.base import PANEL_ENTRIES, PanelFunction, Source, compute_panel_statistics
from gpu_pe.sources.indexing import ALL, Positions, Selection, select_positions, to_selection
from gpu_pe.sources.plan import BAND_ROWS, MatrixInfo, Plan
from gpu_pe.sources.resident import (
    ResidentSource,
    can_read_in_place,
    describe_array,
    get_kernel_dtype,
)
from gpu_pe.sources.storage import DaskStore, Store, TriangleStore, create_store
from gpu_pe.threads import split_range

type PanelIndex = tuple[slice, slice]
type SourceFactory = Callable[[Backend], "PanelSource"]

# Kernels access a resident matrix out of order, so a larger file is prefetched sequentially.
_MIN_PREFETCH_BYTES = 1 << 30
_UNPLANNED_ENTRIES = 1 << 22  # in a panel of a job that has no plan


class PanelSource(Source):
    """Reads or computes ``panel_entries`` values at a time. Its first rows may be cached."""

    _cache: Store | None = None
    """The first rows, in the backend's memory."""
    _can_cache_supply_rows = True
    """False for a cached triangle, unless the matrix is exactly symmetric."""
    _pending_bands: tuple[slice, ...] = ()
    """The bands of the triangle that the validation pass is to cache."""

    @property
    def is_sent_by_value(self) -> bool:
        """Whether a cluster's workers must receive the values, and not a path or objects."""
        return False

    @abstractmethod
    def _load_panels(self, indices: list[PanelIndex]) -> Generator[Array]:
        """Each panel in the backend's memory, valid until the next one is requested."""

    @abstractmethod
    def take_submatrix(self, rows: Selection, columns: Selection = ALL) -> "PanelSource": ...

    @abstractmethod
    def describe_matrix(self) -> MatrixInfo:
        """The input of ``make_plan``."""

    @abstractmethod
    def apply_plan(self, plan: Plan) -> Source:
        """The same matrix, loaded or computed as ``plan`` specifies."""

    @abstractmethod
    def make_factory(self) -> SourceFactory:
        """A picklable factory of this source, with no more data than the source needs."""

    def map_rows(self, function: PanelFunction, *args: Any) -> list[Any]:
        """``function`` gets at most half of a panel, which leaves memory for its float64 copies."""
        max_entries = min(PANEL_ENTRIES[self.backend.name], self.panel_entries // 2)
        results = []
        for rows, panel in self.iterate_panels():
            for local in split_range(len(panel), max_entries // max(1, self.shape[1])):
                absolute = slice(rows.start + local.start, rows.start + local.stop)
                results.append(function(self.backend, panel[local], absolute, *args))
        return results

    def read_matrix(self) -> Array:
        out = self.backend.xp.empty(self.shape, self.dtype)
        for rows, panel in self.iterate_panels():
            out[rows] = panel
        return out

    def compute_row_statistics(self, scaling: DistanceScaling) -> RowStatistics:
        return self.compute_statistics_and_product(None, scaling, 0.0)[0]

    def compute_statistics_and_product(
        self, block: Array | None, scaling: DistanceScaling, shift: float
    ) -> tuple[RowStatistics, Array | None]:
        """This pass also fills the cached triangle, so no entry is loaded twice."""
        panels, product = [], None if block is None else self._allocate_product(block)
        bands, self._pending_bands = self._pending_bands, ()
        triangle = TriangleStore(bands, self.shape[1], self.dtype, self.backend) if bands else None
        for rows, panel in self.iterate_panels():
            panels.append(compute_panel_statistics(self.backend, panel, rows, scaling))
            if triangle is not None:
                triangle.write_rows(rows, panel)
            if block is not None and product is not None:
                band = panel[:, rows.start :] if self._has_aligned_panels else panel
                self._add_product(product, band, rows, block, scaling, shift)
        statistics = self._reduce_statistics(panels)
        if triangle is not None:
            is_symmetric = not statistics.asymmetry and bool(np.isfinite(statistics.sums).all())
            self._cache, self._can_cache_supply_rows = triangle, is_symmetric
        return statistics, product

    def multiply_squared(
        self, block: Array, scaling: DistanceScaling, shift: float, symmetric: bool
    ) -> Array:
        """A symmetric matrix is loaded from the diagonal onward, which halves the traffic."""
        product = self._allocate_product(block)
        for rows, panel in self.iterate_panels(symmetric and self._has_aligned_panels):
            self._add_product(product, panel, rows, block, scaling, shift, symmetric)
        return product

    def iterate_panels(self, from_diagonal: bool = False) -> Iterator[tuple[slice, Array]]:
        """One pass: each panel with its rows. Cached panels are not loaded."""
        (height, width), cache = self.shape, self._cache
        row_slices = split_range(height, self._panel_height)
        indices = [(rows, slice(rows.start if from_diagonal else 0, width)) for rows in row_slices]
        cached: Iterator[Array] = iter(())
        if cache is not None and (from_diagonal or self._can_cache_supply_rows):
            count = sum(rows.stop <= cache.shape[0] for rows in row_slices)
            cached = (
                cache.read_block(range(height)[i], range(width)[j]) for i, j in indices[:count]
            )
            indices = indices[count:]
        with (
            closing(self._load_panels(indices)) as loaded,
            track_progress("reading distances", height, "rows") as advance,
        ):
            for rows, panel in zip(row_slices, chain(cached, loaded), strict=True):
                yield rows, panel
                advance(len(panel))

    @property
    def _panel_height(self) -> int:
        return max(1, self.panel_entries // max(1, self.shape[1]))

    @property
    def _has_aligned_panels(self) -> bool:
        """Whether the symmetric product accepts panels of this height."""
        return self._panel_height % BAND_ROWS[self.backend.name] == 0

    def _allocate_product(self, block: Array) -> Array:
        dtype = get_product_dtype(self.dtype, block)
        return self.backend.xp.zeros((len(block), self.shape[0]), dtype)

    def _add_product(
        self,
        product: Array,
        panel: Array,
        rows: slice,
        block: Array,
        scaling: DistanceScaling,
        shift: float,
        symmetric: bool = True,
    ) -> None:
        multiply, upper = self.backend.multiply_squared, slice(rows.start, None)
        if symmetric and self._has_aligned_panels:
            product[:, upper] += multiply(panel, block[:, upper], scaling, shift, True)
        else:
            product[:, rows] = multiply(panel, block, scaling, shift, False)

    def _copy_uncached_rows(self) -> Self:
        source = copy.copy(self)
        source._cache, source._pending_bands, source._diagonal = None, (), None
        return source


class StreamedSource(PanelSource):
    """Some rows and columns of a store."""

    def __init__(self, store: Store, backend: Backend, panel_entries: int | None = None) -> None:
        self.store, self.backend, self.shape = store, backend, store.shape
        self.dtype = get_kernel_dtype(store.dtype, backend)
        self.panel_entries = panel_entries or PANEL_ENTRIES[backend.name]
        self.rows: Positions = range(self.shape[0])
        self.columns: Positions = range(self.shape[1])

    @classmethod
    def from_triangle(cls, triangle: TriangleStore, panel_entries: int) -> Self:
        """For a whole triangle that is in its backend's memory, so that no pass loads anything."""
        source = cls(triangle, triangle.backend, panel_entries)
        source._cache = triangle
        return source

    @property
    def is_sent_by_value(self) -> bool:
        return not self.store.has_path

    def take_submatrix(self, rows: Selection, columns: Selection = ALL) -> "StreamedSource":
        submatrix = self._copy_uncached_rows()
        submatrix.rows, submatrix.columns = self._get_positions(rows, columns)
        submatrix.shape = len(submatrix.rows), len(submatrix.columns)
        return submatrix

    def make_factory(self) -> SourceFactory:
        """For a Dask array, the delayed task that returns the factory."""
        if isinstance(self.store, DaskStore):
            from dask import delayed

            return delayed(make_array_factory)(self.store.select_block(self.rows, self.columns))
        if self.is_sent_by_value:
            return make_array_factory(self.store.read_block(self.rows, self.columns))
        store, rows, columns = self.store, to_selection(self.rows), to_selection(self.columns)
        return lambda backend: StreamedSource(store, backend).take_submatrix(rows, columns)

    def describe_matrix(self) -> MatrixInfo:
        origin = self.store.origin
        if isinstance(self.rows, range) and isinstance(self.columns, range) and origin != "chunks":
            return describe_array(
                self.store.read_block(self.rows, self.columns), self.backend, origin
            )
        itemsize = get_float_dtype(self.dtype).itemsize
        return MatrixInfo(*self.shape, itemsize, origin, decoder_bytes=self.store.decoder_bytes)

    def apply_plan(self, plan: Plan) -> Source:
        source = self.take_submatrix(ALL)
        source.panel_entries, source._pending_bands = plan.panel_entries, plan.kept_bands
        if plan.kept_bands or not plan.kept_rows:
            return source
        kept = source.take_submatrix(slice(plan.kept_rows))
        if plan.matrix.in_place or (plan.is_resident and self.store.origin == "array"):
            values = self.store.read_block(kept.rows, kept.columns)
            if plan.is_resident and values.nbytes > _MIN_PREFETCH_BYTES:
                self.store.prefetch_block(self.rows, self.columns)
        else:
            values = kept.read_matrix()
        if plan.is_resident:
            return ResidentSource(values, self.backend, plan.panel_entries)
        source._cache = Store(values)
        return source

    def read_matrix(self) -> Array:
        if not isinstance(self.store, DaskStore):
            return super().read_matrix()
        # Panels of another height would compute each chunk several times.
        chunked = self.store.select_block(self.rows, self.columns)
        out = self.backend.xp.empty(self.shape, self.dtype)
        for top, stop in pairwise(accumulate(chunked.chunks[0], initial=0)):
            out[top:stop] = self.backend.asarray(as_array(chunked[top:stop].compute()), self.dtype)
        return out

    def _load_panels(self, indices: list[PanelIndex]) -> Generator[Array]:
        if not indices:
            return
        positions = [self._get_positions(*index) for index in indices]
        size = len(positions[0][0]) * self.shape[1]
        stored = self._read_with_prefetch(positions)
        with closing(self.backend.stream_panels(stored, size, self.dtype)) as panels:
            for (rows, _), panel in zip(positions, panels, strict=True):
                yield panel
                self.store.release_rows(rows)

    def _read_with_prefetch(self, positions: list[tuple[Positions, Positions]]) -> Iterator[Array]:
        self.store.prefetch_block(*positions[0])
        for block, next_block in pairwise(positions):
            self.store.prefetch_block(*next_block)
            yield self.store.read_block(*block)
        yield self.store.read_block(*positions[-1])

    def _get_positions(self, rows: Selection, columns: Selection) -> tuple[Positions, Positions]:
        return select_positions(self.rows, rows), select_positions(self.columns, columns)


def wrap_array(values: Array, backend: Backend, columns: np.ndarray | None = None) -> Source:
    """An array, or some of its columns, as a source that copies at most one panel at a time."""
    entries = max(PANEL_ENTRIES[backend.name], _UNPLANNED_ENTRIES)
    if columns is None and (values.size <= entries or can_read_in_place(values, backend)):
        return ResidentSource(values, backend)
    source = StreamedSource(create_store(values), backend, entries)
    return source if columns is None else source.take_submatrix(ALL, columns)


def make_array_factory(values: Array) -> SourceFactory:
    """A factory that holds ``values`` as a C-contiguous host array."""
    return partial(StreamedSource, Store(np.ascontiguousarray(to_host(as_array(values)))))
