"""The backend-independent part of ``compute_pairwise``: sort, pack, tile, mirror and validate."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gpu_pe.arrays import Array, ceil_div, to_host
from gpu_pe.backends.base import Backend
from gpu_pe.errors import InputError
from gpu_pe.metrics.alignment import Scoring
from gpu_pe.metrics.base import Encoding, Metric, Overlap, TileFunction
from gpu_pe.metrics.function import Function
from gpu_pe.metrics.geodesic import Geodesic
from gpu_pe.metrics.objects import Objects, cache_per_objects, compute_offsets, get_array_namespace
from gpu_pe.metrics.reductions import Reduction
from gpu_pe.metrics.transforms import check_rarefaction_depth
from gpu_pe.metrics.tree import Tree
from gpu_pe.progress import track_progress
from gpu_pe.threads import choose_thread_count, parallel_map, split_range

COLUMN_ALIGNMENT = 64  # a tile starts at a multiple of this, which every number of lanes divides


class PackedRows(NamedTuple):
    """Object ``i`` is ``values[starts[i]:starts[i + 1]]``, with its channels side by side."""

    values: Array
    starts: Array


class PackedColumns(NamedTuple):
    """Groups of objects, interleaved and padded with zeros.

    Group ``g`` is ``values[starts[g]:starts[g + 1]]``, with one object in each column, or lane.
    ``lengths[g]`` holds their numbers of steps, in descending order. One more step of zeros follows
    the last group, for kernels that prefetch.
    """

    values: Array
    starts: Array
    lengths: Array


@dataclass(frozen=True)
class PairKernels(ABC):
    """A backend's kernels over the pairs of ``x`` and ``y``, whose lengths are in descending order.

    If ``is_symmetric`` is set, the two are one set, and a kernel may skip pairs below the diagonal.
    """

    backend: Backend
    metric: Metric
    x: Objects
    y: Objects
    is_symmetric: bool

    @abstractmethod
    def build_reduction(self, reduction: Reduction, encoding: Encoding) -> TileFunction:
        """A ``Reduction`` over the features of two rows."""

    @abstractmethod
    def build_overlap(
        self, x: Objects, y: Objects, overlap: Overlap, dtype: np.dtype
    ) -> TileFunction:
        """Distances in ``dtype`` between sparse transforms of ``self.x`` and ``self.y``."""

    @abstractmethod
    def build_dtw(self, encoding: Encoding, window: int | None) -> TileFunction:
        """Squared DTW distances."""

    @abstractmethod
    def build_alignment(self, scoring: Scoring, dtype: np.dtype) -> TileFunction:
        """Alignment scores, which ``dtype`` holds exactly."""

    @abstractmethod
    def build_levenshtein(self) -> TileFunction:
        """Levenshtein distances."""

    @abstractmethod
    def build_user_function(self, metric: Function, encoding: Encoding) -> TileFunction:
        """The values of a user's function, in float64."""

    @abstractmethod
    def choose_tile_shape(self) -> tuple[float, int]:
        """The preferred number of pairs per tile, and its aspect ratio."""

    @abstractmethod
    def map_tiles(self, function: Callable[[Any], Any], tiles: Sequence[Any]) -> list[Any]:
        """Call ``function`` on every tile."""

    @abstractmethod
    def allocate_zeros(self, shape: tuple[int, ...], dtype: np.dtype) -> Array:
        """An array aligned for the kernels."""

    @property
    @abstractmethod
    def memory_space(self) -> Hashable:
        """Identifies this backend's memory space in cache keys."""

    @property
    def xp(self) -> Any:
        return self.backend.xp

    @property
    def result_dtype(self) -> np.dtype:
        return get_result_layout(self.x, self.y)[1]

    def compute_branch_table(self, objects: Objects, tree: Tree, is_weighted: bool) -> Objects:
        """A sparse table of tips, extended to all branches. Both backends build it on the host."""
        from gpu_pe.backends.overlap import compute_branch_table

        return compute_branch_table(objects, tree, is_weighted)

    def fill_tiles(self, out: Array, order: Any) -> bool:
        """Fill ``out``, and return whether it is finite. ``order`` is as in ``store_tile``."""
        compute_tile, tiles = self.metric.build_tile_function(self), self._split_tiles()
        if order is not None:
            key = self.memory_space, "order"
            order = self.y.get_cached(key, lambda: self.backend.asarray(order))

        @np.errstate(all="ignore")  # the error state is thread-local
        def process_tile(tile: tuple[slice, slice]) -> Array:
            rows, columns = tile
            values = compute_tile(rows, columns).astype(out.dtype, copy=False)
            skipped_columns = max(0, rows.start - columns.start) if self.is_symmetric else 0
            columns = slice(columns.start + skipped_columns, columns.stop)
            maximum = self.store_tile(out, order, rows, columns, values[:, skipped_columns:])
            advance(1)
            return maximum

        with track_progress(self.metric.name, len(tiles), "tiles") as advance:
            maxima = self.map_tiles(process_tile, tiles)
        return all(math.isfinite(float(maximum)) for maximum in maxima)

    def _split_tiles(self) -> list[tuple[slice, slice]]:
        """Sides are powers of two, so that a row's first tile holds its part of the diagonal."""
        n, m, (pairs, aspect) = len(self.x), len(self.y), self.choose_tile_shape()
        area = 1 << int(math.log2(max(pairs, COLUMN_ALIGNMENT)))
        width = max(min(area, aspect << (area.bit_length() // 2)), area >> (n - 1).bit_length())
        width = max(COLUMN_ALIGNMENT, min(width, 1 << (m - 1).bit_length()))
        tiles = []
        for rows in split_range(n, area // width):
            first = rows.start // COLUMN_ALIGNMENT * COLUMN_ALIGNMENT if self.is_symmetric else 0
            tiles += [(rows, slice(left, min(left + width, m))) for left in range(first, m, width)]
        return tiles

    def get_diagonal_offset(self, rows: slice, columns: slice) -> int:
        """A tile's entry (i, j) is needed only if ``i < j + diagonal_offset``."""
        return columns.start - rows.start if self.is_symmetric else len(self.x)

    def pack_rows(self, objects: Objects, encoding: Encoding) -> PackedRows:
        def pack_values() -> PackedRows:
            starts = self.backend.asarray(objects.offsets * objects.values.shape[1])
            return PackedRows(self._encode_values(objects, encoding), starts)

        return objects.get_cached((self.memory_space, encoding), pack_values)

    def pack_shaped_rows(self, objects: Objects, encoding: Encoding) -> PackedRows:
        """``pack_rows``, but a series of several channels is a slice of shape (steps, channels)."""
        (values, starts), channels = self.pack_rows(objects, encoding), objects.values.shape[1]
        if objects.kind == "series" and channels > 1:
            return PackedRows(values.reshape(-1, channels), starts // channels)
        return PackedRows(values, starts)

    def pack_columns(self, encoding: Encoding, lanes: int) -> PackedColumns:
        return self.y.get_cached(
            (self.memory_space, encoding, lanes), lambda: self._interleave_objects(encoding, lanes)
        )

    def compute_object_scalars(
        self, measure: Callable[[Objects], Array], dtype: np.dtype
    ) -> list[Array]:
        """``measure`` of ``x`` and of ``y``: one scalar per object."""

        def compute_cached(objects: Objects) -> Array:
            key = self.memory_space, measure, dtype
            return objects.get_cached(key, lambda: self.backend.asarray(measure(objects), dtype))

        return [compute_cached(self.x), compute_cached(self.y)]

    def build_outer_sum(self, measure: Callable[[Objects], Array], dtype: np.dtype) -> TileFunction:
        """The measure of the row plus that of the column."""
        x_scalars, y_scalars = self.compute_object_scalars(measure, dtype)
        return lambda rows, columns: x_scalars[rows, None] + y_scalars[columns]

    def store_tile(
        self, out: Array, order: Array | None, rows: slice, columns: slice, values: Array
    ) -> Array:
        """Write a tile and its transpose to ``out``. ``order`` holds the output indices of ``y``.

        Returns a number that is finite only if all the values are.
        """

        def write_block(rows: slice, columns: slice, values: Array) -> None:
            if order is None:
                out[rows, columns] = values
            else:
                out[order[rows, None] if self.is_symmetric else rows, order[columns]] = values

        if self.is_symmetric and columns.start == rows.start:
            square = values[:, : len(values)]
            upper = self.xp.triu(square, 1)
            self.xp.add(upper, upper.T, out=square)
        write_block(rows, columns, values)
        if self.is_symmetric and columns.stop > rows.stop:
            off_diagonal = slice(max(rows.stop, columns.start), columns.stop)
            write_block(off_diagonal, rows, values[:, off_diagonal.start - columns.start :].T)
        return values.max()

    def _encode_values(self, objects: Objects, encoding: Encoding) -> Array:
        values, (dtype, convert) = objects.values, encoding
        if convert is not None:
            values = get_array_namespace(values).empty(values.shape, dtype)

            @np.errstate(all="ignore")
            def convert_chunk(chunk: Array, out: Array) -> None:
                out[...] = convert(chunk)

            objects.map_chunks(convert_chunk, values)
        return self.backend.asarray(values, dtype).ravel()

    def _interleave_objects(self, encoding: Encoding, lanes: int) -> PackedColumns:
        y, channels = self.y, self.y.values.shape[1]
        is_shared = y is self.x
        flat = self.pack_rows(y, encoding).values if is_shared else self._encode_values(y, encoding)
        lengths = y.lengths.take(np.arange(ceil_div(len(y), lanes) * lanes), mode="clip")
        lengths = lengths.reshape(-1, lanes)
        starts = compute_offsets(lengths[:, 0] * channels)
        values = self.allocate_zeros((int(starts[-1]) + channels, lanes), encoding.dtype)
        if y.lengths[0] == y.lengths[-1]:
            size, (full_groups, remainder) = int(starts[1]), divmod(len(y), lanes)
            groups = values[:-channels].reshape(len(lengths), size, lanes).transpose(0, 2, 1)
            split = full_groups * lanes * size
            source = flat[:split].reshape(full_groups, lanes, size)
            thread_count = choose_thread_count(split) if self.backend.name == "cpu" else 1
            parts = split_range(full_groups, ceil_div(full_groups, thread_count))
            parallel_map(lambda part: self.xp.copyto(groups[part], source[part]), parts)
            groups[-1, :remainder] = flat[split:].reshape(remainder, size)
        else:
            group, lane = np.divmod(np.arange(len(y)), lanes)
            shifts = (starts[group] - y.offsets[:-1] * channels) * lanes + lane
            targets = np.repeat(shifts, y.lengths * channels) + np.arange(flat.size) * lanes
            values.ravel()[self.backend.asarray(targets)] = flat
        return PackedColumns(values, self.backend.asarray(starts), self.backend.asarray(lengths))


def compute_all_pairs(
    kernels_type: type[PairKernels], backend: Backend, metric: Metric, x: Objects, y: Objects | None
) -> Array:
    """The (len(x), len(y)) distances. With no ``y``, one triangle of x and its transpose."""
    is_symmetric = y is None
    if y is not None:
        check_rarefaction_depth(x, y)
    x, y = (x, x) if y is None else metric.align_features(x, y)
    shape, dtype = get_result_layout(x, y)
    check_result_memory(backend, shape, dtype)
    if isinstance(metric, Geodesic):  # a path crosses every tile
        return backend.asarray(metric.compute_distances(x, y, is_symmetric), dtype)
    out = backend.xp.empty(shape, dtype)
    if not out.size:
        return out
    x, y = metric.choose_layout(x, y)
    is_transposed = x.kind != "sparse" and _should_transpose(metric, len(x), len(y))
    rows, columns, target = (y, x, out.T) if is_transposed else (x, y, out)
    columns, order = _sort_by_length(columns) or (columns, None)
    rows = columns if is_symmetric else rows
    with np.errstate(all="ignore"):
        kernels = kernels_type(backend, metric, rows, columns, is_symmetric)
        if not kernels.fill_tiles(target, order) or not metric.builtin:
            _validate_result(backend, metric, x, y, out, is_symmetric)
    return out


def get_result_layout(x: Objects, y: Objects | None) -> tuple[tuple[int, int], np.dtype]:
    """The shape and dtype of the distances."""
    y = x if y is None else y
    return (len(x), len(y)), np.result_type(x.dtype, y.dtype)


def check_result_memory(backend: Backend, shape: tuple[int, int], dtype: np.dtype) -> None:
    backend.check_memory(
        math.prod(shape) * dtype.itemsize,
        f"a {shape[0]:,} x {shape[1]:,} matrix of distances",
        "write it to a file with `gpu-pe distances`, or embed with landmarks",
    )


def _should_transpose(metric: Metric, n: int, m: int) -> bool:
    """Whether to swap x and y. The objects of y occupy the lanes of a vector or warp.

    A small y leaves lanes idle. For a cheap formula, interleaving a large y costs more.
    """
    if metric.reads_rows and metric.cell_seconds < 1e-10 and min(n, m) <= 16:
        return n < m
    return metric.builtin and _compute_padding_ratio(m) > 1.5 * _compute_padding_ratio(n)


def _compute_padding_ratio(count: int) -> float:
    return ceil_div(count, COLUMN_ALIGNMENT) * COLUMN_ALIGNMENT / count


@cache_per_objects
def _sort_by_length(objects: Objects) -> tuple[Objects, np.ndarray] | None:
    """The objects by descending length and the permutation, or None if they are sorted.

    Similar lengths minimize padding. In a triangle, a pair's longer object is then the row,
    which is never padded.
    """
    if objects.kind in ("table", "sparse") or (np.diff(objects.lengths) <= 0).all():
        return None
    order = np.argsort(-objects.lengths, kind="stable")
    return objects.take(order), order


def _validate_result(
    backend: Backend, metric: Metric, x: Objects, y: Objects, out: Array, is_symmetric: bool
) -> None:
    """Set self-distances to 0, and raise ``InputError`` if another distance is not finite."""
    xp, count, first = backend.xp, 0, None
    x_indices, y_indices = backend.asarray(x.source_indices), backend.asarray(y.source_indices)
    for rows in split_range(len(x), (1 << 22) // len(y)):
        if x.origin == y.origin:
            out[rows][x_indices[rows, None] == y_indices] = 0
        is_undefined = ~xp.isfinite(out[rows])
        count += int(xp.count_nonzero(is_undefined))
        if count and first is None:
            first = divmod(rows.start * len(y) + int(is_undefined.argmax()), len(y))
    if first is not None:
        value = str(to_host(out[first])).replace("nan", "NaN")
        count, pairs = (count // 2, math.comb(len(x), 2)) if is_symmetric else (count, out.size)
        raise InputError(
            f"the {metric.name} distance between {x.format_name(first[0])} and "
            f"{y.format_name(first[1])} is undefined ({value}): {metric.undefined_reason}; "
            f"this holds for {count:,} of the {pairs:,} pairs examined"
        )
