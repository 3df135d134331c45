"""Distances between raw objects, one tile per kernel launch."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import cupy
import numpy as np

from gpu_pe.arrays import Array, ceil_div
from gpu_pe.backends.base import Backend
from gpu_pe.backends.cuda import pairwise_kernels
from gpu_pe.backends.cuda.compiler import compile_kernel
from gpu_pe.backends.cuda.jit import launch_kernel
from gpu_pe.backends.cuda.pairwise_kernels import BLOCK, BLOCK_COLUMNS, BLOCK_ROWS, SIDE, WARP
from gpu_pe.backends.tiling import PackedRows, PairKernels, compute_all_pairs
from gpu_pe.metrics.alignment import Scoring
from gpu_pe.metrics.base import Encoding, Metric, Overlap, TileFunction
from gpu_pe.metrics.function import Function
from gpu_pe.metrics.objects import Objects
from gpu_pe.metrics.reductions import Reduction

_MAX_TILE_PAIRS = 1 << 26
_TILE_CORE_SECONDS = 100  # of a CPU core's work: a launch cannot be interrupted
_MIN_TILE_PAIRS = 1 << 18  # the minimum that occupies every thread of a large GPU
_PAIR_BYTES = 64  # a tile's temporaries, with a safety margin
_WARPS_PER_PROCESSOR = 48
_MAX_SCRATCH_BYTES = 1 << 28


def compute_pairwise(
    backend: Backend, metric: Metric, x: Objects, y: Objects | None = None
) -> Array:
    """The (len(x), len(y)) distances. With no ``y``, those within ``x``: exactly symmetric."""
    return compute_all_pairs(CudaPairKernels, backend, metric, x, y)


def compute_listed_dtw(
    series: PackedRows, pairs: tuple[Any, ...], channels: int, max_length: int, window: int | None
) -> Any:
    """Squared distances for ``pairs``, the rows and candidates of ``ListedPairs``."""
    dtype = series.values.dtype
    out = cupy.full(pairs[1].shape, np.inf, dtype)
    max_blocks = max(1, _MAX_SCRATCH_BYTES // (BLOCK * (max_length + 2) * dtype.itemsize))
    blocks = min(ceil_div(out.size, BLOCK), max_blocks)
    edges = cupy.empty((max_length + 2, blocks * BLOCK), dtype)
    kernel = pairwise_kernels.build_listed_dtw_kernel(channels > 1, window is not None)
    launch_kernel(kernel, blocks, BLOCK, *series, *pairs, out, edges, channels, window or 0)
    return out


class CudaPairKernels(PairKernels):
    @property
    def memory_space(self) -> Hashable:
        return "cuda", cupy.cuda.get_device_id()

    def choose_tile_shape(self) -> tuple[float, int]:
        pair_seconds = self.metric.estimate_pair_seconds(self.x, self.y)
        pair_count = min(max(_TILE_CORE_SECONDS / pair_seconds, _MIN_TILE_PAIRS), _MAX_TILE_PAIRS)
        # A grid is at most 65,535 blocks wide.
        max_grid_pairs = len(self.x) * BLOCK_COLUMNS * (1 << 15)
        return min(pair_count, max_grid_pairs, self.backend.get_available_bytes() / _PAIR_BYTES), 1

    def map_tiles(self, function: Callable[[Any], Any], tiles: Sequence[Any]) -> list[Any]:
        results = []
        for tile in tiles:
            event = cupy.cuda.get_current_stream().record()
            results.append(function(tile))
            event.synchronize()  # stay one tile ahead, so that progress and Ctrl-C are prompt
        return results

    def allocate_zeros(self, shape: tuple[int, ...], dtype: np.dtype) -> Array:
        return cupy.zeros(shape, dtype)

    def build_reduction(self, reduction: Reduction, encoding: Encoding) -> TileFunction:
        x = self.pack_rows(self.x, encoding).values.reshape(len(self.x), -1)
        y = self.pack_columns(encoding, BLOCK_COLUMNS).values
        kernel = pairwise_kernels.build_reduction_kernel(reduction)
        x_scalars, y_scalars = self.compute_object_scalars(reduction.measure, encoding.dtype)

        def compute_tile(rows: slice, columns: slice) -> Array:
            out = cupy.empty((rows.stop - rows.start, columns.stop - columns.start), encoding.dtype)
            grid = ceil_div(out.shape[0], BLOCK_ROWS), ceil_div(out.shape[1], BLOCK_COLUMNS)
            tile_position = columns.start // BLOCK_COLUMNS, self.get_diagonal_offset(rows, columns)
            launch_kernel(
                kernel,
                grid,
                (SIDE, SIDE),
                x[rows],
                y,
                *tile_position,
                out,
                x_scalars[rows],
                y_scalars[columns],
            )
            return out

        return compute_tile

    def build_overlap(
        self, x: Objects, y: Objects, overlap: Overlap, dtype: np.dtype
    ) -> TileFunction:
        from gpu_pe.backends.overlap import pack_operands

        x_rows, y_rows, inverted, coefficients = pack_operands(
            self.backend, self.memory_space, x, y, overlap, dtype
        )
        variant = y_rows.values.dtype.kind == "u", overlap.is_product
        accumulate_dense = compile_kernel("overlap.cu", "accumulate_dense", *variant)
        accumulate_sparse = compile_kernel("overlap.cu", "accumulate_sparse", dtype, *variant)
        dense_chunk_count = (len(x_rows.starts) - 1) // len(x) - 1
        dense_arguments = *x_rows[:3], len(x), *y_rows[:3], len(y), dense_chunk_count
        sparse_rows = x_rows._replace(starts=x_rows.starts[dense_chunk_count * len(x) :])
        sparse_arguments = *sparse_rows, *inverted, y_rows.sums, *coefficients

        def compute_tile(rows: slice, columns: slice) -> Array:
            shape = height, width = rows.stop - rows.start, columns.stop - columns.start
            bounds = rows.start, columns.start, *shape, self.get_diagonal_offset(rows, columns)
            overlaps, out = cupy.empty(shape, y_rows.values.dtype), cupy.empty(shape, dtype)
            grid = ceil_div(height, 128), ceil_div(width, 64)
            accumulate_dense(grid, (WARP, 8), (*dense_arguments, *bounds, overlaps))
            grid_rows = ceil_div(height, 8)
            accumulate_sparse((grid_rows,), (WARP, 8), (*sparse_arguments, *bounds, overlaps, out))
            return out

        return compute_tile

    def build_dtw(self, encoding: Encoding, window: int | None) -> TileFunction:
        channels = self.x.values.shape[1]
        kernel = pairwise_kernels.build_dtw_kernel(channels > 1, window is not None)
        edges = self._allocate_scratch(int(self.y.lengths[0]) + 2, encoding.dtype)
        return self._bind_warp_kernel(
            kernel, encoding, encoding.dtype, edges, channels, window or 0
        )

    def build_alignment(self, scoring: Scoring, dtype: np.dtype) -> TileFunction:
        dtype = np.promote_types(dtype, np.float32)  # equally exact, and faster on a GPU
        encoding = Encoding(np.dtype(np.uint8), scoring.substitution)
        edges = self._allocate_scratch(2 * (int(self.y.lengths[0]) + 2), dtype)
        costs = (
            cupy.asarray(scoring.build_table(dtype)),
            *map(dtype.type, (scoring.opening, scoring.extension)),
        )
        return self._bind_warp_kernel(
            pairwise_kernels.build_alignment_kernel(scoring.local), encoding, dtype, edges, costs
        )

    def build_levenshtein(self) -> TileFunction:
        encoding = Encoding(np.result_type(self.x.values.dtype, self.y.values.dtype))
        kernel = pairwise_kernels.build_levenshtein_kernel(
            7 if encoding.dtype == np.uint8 else 21
        )  # ASCII or Unicode
        edges = self._allocate_scratch(int(self.y.lengths[0]) + 1, np.dtype(np.uint8))
        return self._bind_warp_kernel(kernel, encoding, np.dtype(np.float64), edges)

    def build_user_function(self, metric: Function, encoding: Encoding) -> TileFunction:
        x, y = (self.pack_shaped_rows(objects, encoding) for objects in (self.x, self.y))
        # Device arrays have no read-only flag, so the function receives a copy of the input.
        x_values, y_values = (
            rows.values.copy() if isinstance(objects.values, cupy.ndarray) else rows.values
            for rows, objects in ((x, self.x), (y, self.y))
        )
        scratch = self._allocate_scratch(
            max(1, metric.get_scratch_size(self.x, self.y)), self.x.dtype
        )

        def compute_tile(rows: slice, columns: slice) -> Array:
            y_starts = y.starts[columns.start : columns.stop + 1]
            parts = (x_values, x.starts[rows.start :]), (y_values, y_starts)
            remediation_hint = (
                "on a GPU it must loop over numbers and create no array; or use the backend 'cpu'"
            )
            with metric.translate_errors("GPU", remediation_hint):
                kernel = pairwise_kernels.build_function_kernel(metric)
                float64 = np.dtype(np.float64)
                return self._launch_tile(
                    kernel, rows, columns, parts, float64, scratch, metric.arguments
                )

        return compute_tile

    def _allocate_scratch(self, size: int, dtype: np.dtype) -> Array:
        """``size`` items per thread. The grid is limited by occupancy and available memory."""
        warps_per_block = BLOCK // WARP
        jobs = len(self.x) * ceil_div(len(self.y), WARP)
        resident_warps = cupy.cuda.Device().attributes["MultiProcessorCount"] * _WARPS_PER_PROCESSOR
        block_bytes = BLOCK * size * dtype.itemsize
        self.backend.check_memory(
            block_bytes, "the scratch space for objects of this length", "use the backend 'cpu'"
        )
        max_blocks = max(1, self.backend.get_available_bytes() // 4 // block_bytes)
        blocks = min(ceil_div(min(jobs, resident_warps), warps_per_block), max_blocks)
        return cupy.empty((blocks * warps_per_block, size, WARP), dtype)

    def _bind_warp_kernel(
        self, kernel: Any, encoding: Encoding, dtype: np.dtype, *extra_arguments: Any
    ) -> TileFunction:
        x, y = self.pack_rows(self.x, encoding), self.pack_columns(encoding, WARP)

        def compute_tile(rows: slice, columns: slice) -> Array:
            groups = slice(columns.start // WARP, None)
            parts = (
                (x.values, x.starts[rows.start :]),
                (y.values, y.starts[groups], y.lengths[groups]),
            )
            return self._launch_tile(kernel, rows, columns, parts, dtype, *extra_arguments)

        return compute_tile

    def _launch_tile(
        self,
        kernel: Any,
        rows: slice,
        columns: slice,
        parts: tuple[Any, Any],
        dtype: np.dtype,
        scratch: Array,
        *extra_arguments: Any,
    ) -> Array:
        width = columns.stop - columns.start
        out = cupy.zeros((rows.stop - rows.start, ceil_div(width, WARP) * WARP), dtype)
        jobs = cupy.zeros(1, np.int32), self.get_diagonal_offset(rows, columns)
        launch_kernel(
            kernel,
            len(scratch) * WARP // BLOCK,
            BLOCK,
            *parts,
            jobs,
            out,
            scratch,
            *extra_arguments,
        )
        return out[:, :width]
