"""Distances between raw objects, one tile per thread."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from gpu_pe.arrays import ceil_div
from gpu_pe.backends.base import Backend
from gpu_pe.backends.cpu.layout import allocate_aligned_empty, allocate_aligned_zeros, flatten_rows
from gpu_pe.backends.tiling import (
    COLUMN_ALIGNMENT,
    PackedColumns,
    PackedRows,
    PairKernels,
    check_result_memory,
    compute_all_pairs,
    get_result_layout,
)
from gpu_pe.metrics.alignment import Scoring
from gpu_pe.metrics.base import Encoding, Metric, Overlap, TileFunction
from gpu_pe.metrics.function import CompilationError, Function
from gpu_pe.metrics.levenshtein import Levenshtein
from gpu_pe.metrics.objects import Objects
from gpu_pe.metrics.packing import decode_strings
from gpu_pe.metrics.reductions import Reduction
from gpu_pe.progress import show_progress
from gpu_pe.threads import get_thread_count, parallel_map

_TILE_SECONDS, _TILE_PAIRS = 0.01, 1 << 18  # the best for Bray-Curtis of 13 features on an EPYC
_MIN_PARALLEL_SECONDS = 1e-3  # shorter jobs run in the calling thread
_MIN_PROGRESS_SECONDS = 3  # shorter Levenshtein jobs are one RapidFuzz call, with no progress bar
_NUMPY_SLOWDOWN = 8
_SPARSE_TILE_PAIRS = 1 << 20  # 512 rows amortize a dense block, and 2,048 columns a binary search


def compute_pairwise(
    backend: Backend, metric: Metric, x: Objects, y: Objects | None = None
) -> np.ndarray:
    is_levenshtein = isinstance(metric, Levenshtein)
    if is_levenshtein and metric.estimate_cpu_seconds(x, y) < _MIN_PROGRESS_SECONDS:
        check_result_memory(backend, *get_result_layout(x, y))
        texts = decode_strings(x), decode_strings(x if y is None else y)
        return _compute_edit_distances(*texts, get_thread_count())
    if not isinstance(metric, Function):
        return compute_all_pairs(CpuPairKernels, backend, metric, x, y)
    if metric.is_compilable:
        try:
            return compute_all_pairs(CpuPairKernels, backend, metric, x, y)
        except CompilationError:
            metric.is_compilable = False
    with show_progress():
        return compute_all_pairs(InterpretedPairKernels, backend, metric, x, y)


def compute_listed_dtw(
    series: PackedRows, pairs: tuple[Any, ...], channels: int, max_length: int, window: int | None
) -> Any:
    """Squared distances for ``pairs``, the rows and candidates of ``ListedPairs``."""
    from gpu_pe.backends.cpu.kernels.pairwise import build_listed_dtw_kernel
    from gpu_pe.backends.cpu.kernels.pairwise_lanes import LANE_BYTES

    dtype = series.values.dtype
    lanes, out = LANE_BYTES // dtype.itemsize, np.full(pairs[1].shape, np.inf, dtype)
    gathered = allocate_aligned_zeros(((max_length + 1) * channels, lanes), dtype)
    edge = allocate_aligned_zeros((max_length + 2, lanes), dtype)
    kernel = build_listed_dtw_kernel(channels > 1, window is not None)
    kernel(series, *pairs, out, channels, window or 0, (gathered, edge, np.empty(lanes, np.int64)))
    return out


class CpuPairKernels(PairKernels):
    memory_space = "cpu"

    @cached_property
    def pair_seconds(self) -> float:
        return self.metric.estimate_pair_seconds(self.x, self.y)

    def choose_tile_shape(self) -> tuple[float, int]:
        pair_count = len(self.x) * len(self.y)
        if self.x.kind == "sparse":
            return min(_SPARSE_TILE_PAIRS, max(pair_count / get_thread_count() / 4, 1 << 14)), 2
        if self.metric.reads_rows and not self._should_use_jit():
            return _TILE_PAIRS / 2, 4  # NumPy allocates temporaries, and is fastest on long rows
        # Fewer than 64 rows do not amortize building a group's score profile.
        min_pairs = min(64 * COLUMN_ALIGNMENT, 20 * _TILE_SECONDS / self.pair_seconds)
        max_pairs = max(pair_count / 4, _MIN_PARALLEL_SECONDS / self.pair_seconds)
        return min(max(_TILE_SECONDS / self.pair_seconds, min_pairs), max_pairs, _TILE_PAIRS), 1

    def map_tiles(self, function: Callable[[Any], Any], tiles: Sequence[Any]) -> list[Any]:
        seconds = len(self.x) * max(len(self.y), 16) * self.pair_seconds  # idle lanes cost as much
        if seconds > _MIN_PARALLEL_SECONDS:
            return parallel_map(function, tiles)
        return list(map(function, tiles))

    def store_tile(self, out: Any, order: Any, rows: slice, columns: slice, values: Any) -> Any:
        if not (self.is_symmetric and order is None and self._should_use_jit()):
            return super().store_tile(out, order, rows, columns, values)
        from gpu_pe.backends.cpu.kernels.pairwise import store_mirrored

        return store_mirrored(out, rows.start, columns.start, values.shape, *flatten_rows(values))

    def allocate_zeros(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        return allocate_aligned_zeros(shape, dtype)

    def build_reduction(self, reduction: Reduction, encoding: Encoding) -> TileFunction:
        features, dtype = self.x.values.shape[1], encoding.dtype
        x_scalars, y_scalars = self.compute_object_scalars(reduction.measure, dtype)
        if self._should_use_jit():
            from gpu_pe.backends.cpu.kernels.pairwise import build_reduction_kernel

            padded = np.concatenate([y_scalars, np.zeros(COLUMN_ALIGNMENT, dtype)])

            def get_arguments(rows: slice, columns: slice, lanes: int) -> tuple[Any, ...]:
                return x_scalars[rows], padded[columns.start :]

            kernel = build_reduction_kernel(reduction)
            return self._bind_vector_kernel(kernel, encoding, dtype, get_arguments)
        x = self.pack_rows(self.x, encoding).values.reshape(-1, features)
        y = self.pack_columns(encoding, len(self.y)).values[:features]

        def reduce_with_numpy(rows: slice, columns: slice) -> np.ndarray:
            total = dtype.type(0)
            with np.errstate():  # restores the buffer size on exit
                np.setbufsize(128)  # a larger buffer makes NumPy copy broadcast operands
                for a, b in zip(x[rows].T, y[:, columns], strict=True):
                    total = reduction.step(total, a[:, None], b)
            return reduction.finish(total, x_scalars[rows, None] + y_scalars[columns])

        return reduce_with_numpy

    def build_overlap(
        self, x: Objects, y: Objects, overlap: Overlap, dtype: np.dtype
    ) -> TileFunction:
        from gpu_pe.backends.cpu.kernels import overlap as kernels
        from gpu_pe.backends.overlap import pack_operands

        operands = pack_operands(self.backend, self.memory_space, x, y, overlap, dtype)
        accumulate_dense = kernels.build_dense_kernel(overlap.is_product)
        accumulate_sparse = kernels.build_sparse_kernel(overlap.is_product)
        value_dtype = operands.y.values.dtype
        lanes = kernels.GROUP_BYTES // value_dtype.itemsize

        def compute_tile(rows: slice, columns: slice) -> np.ndarray:
            height, width = rows.stop - rows.start, columns.stop - columns.start
            bounds = rows.start, columns.start, width, self.get_diagonal_offset(rows, columns)
            pitch = (ceil_div(width, lanes) | 1) * lanes  # an odd multiple avoids cache conflicts
            shapes = (kernels.CHUNK_COLUMNS, lanes), (height, lanes), (height, pitch)
            block, totals, overlaps = (allocate_aligned_empty(s, value_dtype) for s in shapes)
            accumulate_dense(operands.x, operands.y, bounds, block, totals, overlaps)
            out = np.empty((height, width), dtype)
            accumulate_sparse(operands, bounds, overlaps, out)
            return out

        return compute_tile

    def build_dtw(self, encoding: Encoding, window: int | None) -> TileFunction:
        from gpu_pe.backends.cpu.kernels.pairwise import build_dtw_kernel

        channels, dtype = self.x.values.shape[1], encoding.dtype

        def get_arguments(rows: slice, columns: slice, lanes: int) -> tuple[Any, ...]:
            max_length = int(self.y.lengths[columns.start])
            return channels, window or 0, self.allocate_zeros((max_length + 2, lanes), dtype)

        kernel = build_dtw_kernel(channels > 1, window is not None)
        return self._bind_vector_kernel(kernel, encoding, dtype, get_arguments)

    def build_alignment(self, scoring: Scoring, dtype: np.dtype) -> TileFunction:
        from gpu_pe.backends.cpu.kernels.pairwise import build_alignment_kernel

        encoding = Encoding(np.dtype(np.uint8), scoring.substitution)
        table = scoring.build_table(dtype)
        code_count = len(scoring.substitution.alphabet) + 1
        gaps = dtype.type(scoring.opening), dtype.type(scoring.extension)

        def get_arguments(rows: slice, columns: slice, lanes: int) -> tuple[Any, ...]:
            max_length = int(self.y.lengths[columns.start])
            sizes = code_count * max_length, max_length + 2, max_length + 1
            scratch = [self.allocate_zeros((size, lanes), dtype) for size in sizes]
            return (table, code_count, *gaps), (np.arange(max_length + 1), *scratch)

        kernel = build_alignment_kernel(scoring.local)
        return self._bind_vector_kernel(kernel, encoding, dtype, get_arguments, register_count=1)

    def build_levenshtein(self) -> TileFunction:
        x, y = decode_strings(self.x), decode_strings(self.y)

        def compute_tile(rows: slice, columns: slice) -> np.ndarray:
            queries = x[rows]
            if not self.is_symmetric or columns.start > rows.start:
                return _compute_edit_distances(queries, y[columns])
            lower_part = np.zeros((len(queries), rows.start - columns.start))
            upper_part = _compute_edit_distances(queries, y[rows.stop : columns.stop])
            return np.hstack([lower_part, _compute_edit_distances(queries, queries), upper_part])

        return compute_tile

    def build_user_function(self, metric: Function, encoding: Encoding) -> TileFunction:
        x, y = (self.pack_shaped_rows(objects, encoding) for objects in (self.x, self.y))
        x, y = (PackedRows(_view_read_only(values), starts) for values, starts in (x, y))
        size = metric.get_scratch_size(self.x, self.y)
        apply_function = self._build_function_loop(metric)

        def compute_tile(rows: slice, columns: slice) -> np.ndarray:
            out = np.zeros((rows.stop - rows.start, columns.stop - columns.start))
            scratch = (np.empty(size, self.x.dtype),) * metric.has_scratch
            parts = _skip_rows(x, rows.start), _skip_rows(y, columns.start)
            apply_function(*parts, self.get_diagonal_offset(rows, columns), out, scratch)
            return out

        return compute_tile

    def _build_function_loop(self, metric: Function) -> Callable[..., None]:
        from gpu_pe.backends.cpu.kernels.pairwise import build_function_kernel

        kernel = build_function_kernel(metric)

        def apply_function(x: Any, y: Any, offset: int, out: Any, scratch: tuple) -> None:
            with metric.translate_errors("CPU", "it may use only what numba.njit supports"):
                kernel(x, y, offset, out, scratch + metric.arguments)

        return apply_function

    def _should_use_jit(self) -> bool:
        if self.x.kind == "sparse":
            return True
        pairs = len(self.x) * len(self.y) / (1 + self.is_symmetric)
        feature_seconds = 1e-5 + _NUMPY_SLOWDOWN * self.metric.cell_seconds * pairs
        return self.backend.should_use_jit(self.x.values.shape[1] * feature_seconds)

    def _bind_vector_kernel(
        self,
        kernel: Any,
        encoding: Encoding,
        dtype: np.dtype,
        get_arguments: Callable[..., Any],
        register_count: int = 2,
    ) -> TileFunction:
        """``get_arguments(rows, columns, lanes)`` returns the kernel's extra arguments."""
        from gpu_pe.backends.cpu.kernels.simd import REGISTER_BYTES

        lanes = register_count * REGISTER_BYTES // dtype.itemsize
        x, y = self.pack_rows(self.x, encoding), self.pack_columns(encoding, lanes)
        x = PackedRows(_view_read_only(x.values), x.starts)

        def compute_tile(rows: slice, columns: slice) -> np.ndarray:
            groups = slice(columns.start // lanes, ceil_div(columns.stop, lanes))
            lengths = y.lengths[groups]
            out = np.empty((rows.stop - rows.start, lengths.size), dtype)
            y_part = PackedColumns(y.values, y.starts[groups], lengths)
            offset = self.get_diagonal_offset(rows, columns)
            arguments = get_arguments(rows, columns, lanes)
            kernel(_skip_rows(x, rows.start), y_part, offset, out, *arguments)
            return out[:, : columns.stop - columns.start]

        return compute_tile


class InterpretedPairKernels(CpuPairKernels):
    """Calls a function that Numba cannot compile, in one thread, since it may not be reentrant."""

    def map_tiles(self, function: Callable[[Any], Any], tiles: Sequence[Any]) -> list[Any]:
        return list(map(function, tiles))

    def store_tile(self, out: Any, order: Any, rows: slice, columns: slice, values: Any) -> Any:
        return PairKernels.store_tile(self, out, order, rows, columns, values)

    def _build_function_loop(self, metric: Function) -> Callable[..., None]:
        def apply_function(x: Any, y: Any, offset: int, out: Any, scratch: tuple) -> None:
            others = [y.values[y.starts[j] : y.starts[j + 1]] for j in range(out.shape[1])]
            for i in range(len(out)):
                a, first = x.values[x.starts[i] : x.starts[i + 1]], max(0, i + 1 - offset)
                out[i, first:] = [metric.call_interpreted(a, b, *scratch) for b in others[first:]]

        return apply_function


def _compute_edit_distances(x: list[str], y: list[str], workers: int = 1) -> np.ndarray:
    """Given one list twice, RapidFuzz computes one triangle."""
    from rapidfuzz import distance, process

    scorer = distance.Levenshtein.distance
    return process.cdist(x, y, scorer=scorer, dtype=np.float64, workers=workers)


def _skip_rows(rows: PackedRows, count: int) -> PackedRows:
    return PackedRows(rows.values, rows.starts[count:])


def _view_read_only(array: np.ndarray) -> np.ndarray:
    """A read-only view, so that writable and memory-mapped arrays share one compiled kernel."""
    view = array.view()
    view.flags.writeable = False
    return view
