"""Numba kernels for sparse tables. ``gpu_pe.backends.overlap`` describes the layouts.

A ``table`` is the CSR triple (offsets, indices, values). Kernels that take ``start`` and ``stop``
write only the results of those rows, so threads may share the output arrays.
"""

import functools
from typing import Any

import numpy as np
from numba import uint32, uint64

from gpu_pe.backends import formulas
from gpu_pe.backends.cpu.kernels.pairwise_lanes import (
    LANE_BYTES,
    allocate_registers,
    get_scalar_pointer,
    get_vector_pointer,
)
from gpu_pe.backends.jit_cache import compile_cached
from gpu_pe.metrics.operations import cast_like, minimum

# A dense block is CHUNK_COLUMNS x GROUP_BYTES, 24 KiB: it stays in the L1 cache.
CHUNK_COLUMNS, GROUP_BYTES = 96, 256
_VECTOR_COUNT = GROUP_BYTES // LANE_BYTES


@compile_cached
def count_branches(start: int, stop: int, table: Any, parents: Any, counts: Any) -> None:
    """The number of nodes on the paths from each row's tips to the root."""
    offsets, tips, _ = table
    last_row = np.full(len(parents), -1, np.int32)
    for i in range(start, stop):
        count = 0
        for node in tips[offsets[i] : offsets[i + 1]]:
            while node >= 0 and last_row[uint32(node)] != i:
                last_row[uint32(node)], node = i, parents[uint32(node)]
                count += 1
        counts[i] = count


@compile_cached(error_model="numpy")
def fill_branches(
    start: int, stop: int, table: Any, parents: Any, lengths: Any, is_weighted: bool, out: Any
) -> None:
    """Each path ends at a node of an earlier path, so in reverse order children precede parents."""
    (offsets, tips, counts), (out_offsets, nodes, values) = table, out
    last_row, totals = np.full(len(parents), -1, np.int32), np.zeros(len(parents) + 1)
    path_starts = np.empty(len(parents) + 1, np.int64)
    for i in range(start, stop):
        path_count, cursor, row_total = offsets[i + 1] - offsets[i], out_offsets[i], 0.0
        for path in range(path_count):
            node, path_starts[path] = tips[offsets[i] + path], cursor
            totals[node + 1] = counts[offsets[i] + path]
            row_total += totals[node + 1]
            while node >= 0 and last_row[uint32(node)] != i:
                nodes[uint64(cursor)], last_row[uint32(node)] = node, i
                node, cursor = parents[uint32(node)], cursor + 1
        path_starts[path_count] = cursor
        for path in range(path_count - 1, -1, -1):
            for k in range(uint64(path_starts[path]), uint64(path_starts[path + 1])):
                index = uint32(nodes[k])
                total, totals[index + 1] = totals[index + 1], 0.0
                totals[uint32(parents[index] + 1)] += total
                values[k] = lengths[index] * (total / row_total if is_weighted else 1.0)


@compile_cached
def count_columns(indices: Any, column_count: int) -> Any:
    """``numpy.bincount``, without its int64 copy of ``indices``."""
    counts = np.zeros(column_count, np.int64)
    for column in indices:
        counts[uint32(column)] += 1
    return counts


@compile_cached
def count_chunk_entries(start: int, stop: int, table: Any, slots: Any, counts: Any) -> None:
    """A slot of -1 selects the last chunk. Columns that y lacks are skipped."""
    offsets, indices, _ = table
    for i in range(start, stop):
        for column in indices[offsets[i] : offsets[i + 1]]:
            if column < len(slots):
                counts[i, slots[uint32(column)] // CHUNK_COLUMNS] += 1


@compile_cached
def fill_chunks(
    start: int,
    stop: int,
    table: Any,
    slots: Any,
    cursors: Any,
    rounding: Any,
    is_product: bool,
    out: Any,
) -> None:
    """Adding and subtracting a row's bias rounds a value to the last bit of that bias."""
    (offsets, indices, values), (scale, biases, max_value) = table, rounding
    _, out_indices, out_values, sums = out
    for i in range(start, stop):
        total, bias = 0.0, biases[i]
        for k in range(uint64(offsets[i]), uint64(offsets[i + 1])):
            column, value = indices[k], (values[k] * scale + bias) - bias
            total += value * value if is_product else value
            if column < len(slots):
                slot = slots[uint32(column)]
                chunk = slot // CHUNK_COLUMNS
                cursor = uint64(cursors[i, chunk])
                cursors[i, chunk] += 1
                out_indices[cursor] = slot - chunk * CHUNK_COLUMNS if slot >= 0 else column
                out_values[cursor] = min(value, max_value)
        sums[i] = total


@compile_cached
def transpose_rows(first_column: int, stop_column: int, table: Any, out: Any) -> None:
    """Fill a range of columns of the CSC triple ``out``, whose starts are set."""
    (offsets, indices, values), (starts, out_rows, out_values) = table, out
    cursors = starts[first_column:stop_column].copy()
    for i in range(len(offsets) - 1):
        for k in range(uint64(offsets[i]), uint64(offsets[i + 1])):
            column = uint64(indices[k] - first_column)  # an earlier column wraps around
            if column < uint64(len(cursors)):
                cursor = uint64(cursors[column])
                cursors[column] += 1
                out_rows[cursor], out_values[cursor] = i, values[k]


@formulas.register_inline
def _combine_values(a: Any, b: Any, is_product: bool) -> Any:
    return a * b if is_product else minimum(a, b)


@functools.cache
def build_dense_kernel(is_product: bool) -> Any:
    """Sets ``overlaps`` to the sums over dense columns. Its rows are padded to whole groups.

    ``block`` is (CHUNK_COLUMNS, lanes) and ``totals`` is (rows, lanes), for one group of y.
    """

    def accumulate_dense(
        x: Any, y: Any, bounds: Any, block: Any, totals: Any, overlaps: Any
    ) -> None:
        (top, left, width, diagonal_offset), (height, lanes) = bounds, totals.shape
        n, m = len(x.sums), len(y.sums)
        block_vectors, total_vectors = get_vector_pointer(block, 0), get_vector_pointer(totals, 0)
        sums = allocate_registers(block_vectors[0], _VECTOR_COUNT)
        zero = cast_like(block_vectors[0], 0)
        indices, values = get_scalar_pointer(x.indices, 0), get_scalar_pointer(x.values, 0)
        for first in range(0, width, lanes):
            row_count = min(height, first + lanes + diagonal_offset)
            for index in range(height * _VECTOR_COUNT):
                total_vectors[index] = zero
            for chunk in range((len(x.starts) - 1) // n - 1):
                for index in range(CHUNK_COLUMNS * _VECTOR_COUNT):
                    block_vectors[index] = zero
                starts = get_scalar_pointer(y.starts, chunk * m + left + first)
                for lane in range(min(lanes, width - first)):
                    for entry in range(uint64(starts[lane]), uint64(starts[lane + 1])):
                        block[uint32(y.indices[entry]), uint32(lane)] = y.values[entry]
                starts = get_scalar_pointer(x.starts, chunk * n + top)
                for i in range(row_count):
                    for v in range(_VECTOR_COUNT):
                        sums[v] = total_vectors[i * _VECTOR_COUNT + v]
                    for k in range(starts[i], starts[i + 1]):
                        a, offset = cast_like(zero, values[k]), indices[k] * _VECTOR_COUNT
                        for v in range(_VECTOR_COUNT):
                            b = block_vectors[offset + v]
                            sums[v] = sums[v] + _combine_values(a, b, is_product)
                    for v in range(_VECTOR_COUNT):
                        total_vectors[i * _VECTOR_COUNT + v] = sums[v]
            for i in range(height):
                group = (i * overlaps.shape[1] + first) // lanes
                target = get_vector_pointer(overlaps, group * _VECTOR_COUNT)
                for v in range(_VECTOR_COUNT):
                    target[v] = total_vectors[i * _VECTOR_COUNT + v]

    return compile_cached(accumulate_dense)


@functools.cache
def build_sparse_kernel(is_product: bool) -> Any:
    """Adds the sparse columns to ``overlaps``, and converts them to distances in ``out``."""

    def accumulate_sparse(operands: Any, bounds: Any, overlaps: Any, out: Any) -> None:
        x, y, (column_starts, y_rows, y_values), (a, b, c) = operands
        top, left, width, diagonal_offset = bounds
        starts = x.starts[len(x.starts) - len(x.sums) - 1 + top :]
        rows, y_sums = get_scalar_pointer(y_rows, 0), y.sums[left : left + width]
        for i in range(len(out)):
            row, first_row = overlaps[i], left + max(0, i + 1 - diagonal_offset)
            for k in range(uint64(starts[i]), uint64(starts[i + 1])):
                column, value = x.indices[k], x.values[k]
                entry, stop = column_starts[column], column_starts[column + 1]
                count = stop - entry
                while count > 1:  # a branchless binary search for first_row
                    half = count >> 1
                    entry += half * (rows[entry + half - 1] < first_row)
                    count -= half
                entry += count > 0 and rows[entry] < first_row
                while entry < stop and rows[entry] < left + width:
                    term = _combine_values(value, y_values[uint64(entry)], is_product)
                    row[uint32(rows[entry] - left)] += term
                    entry += 1
            x_sum, out_row = x.sums[top + i], out[i]
            for j in range(width):
                total, overlap = x_sum + y_sums[j], np.float64(row[j])
                out_row[j] = max(total - 2 * overlap, 0.0) / (a * total - b * overlap + c)

    return compile_cached(accumulate_sparse, error_model="numpy")
