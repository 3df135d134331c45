"""Packs two sparse tables for the overlap kernels of either backend.

For nonnegative rows with sums r, sum |a - b| = r_a + r_b - 2 sum min(a, b). Only columns that are
nonzero in both rows add to the last sum. The same holds for squared differences, with sums of
squares and products. Prevalent columns of y are accumulated from dense blocks, and the others
through an inverted index. Packing runs on the host.
"""

import math
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from gpu_pe.arrays import Array, ceil_div
from gpu_pe.backends.base import Backend
from gpu_pe.backends.cpu.kernels import overlap as host_kernels
from gpu_pe.backends.cpu.kernels.overlap import CHUNK_COLUMNS
from gpu_pe.metrics import sparse
from gpu_pe.metrics.base import Metric, Overlap
from gpu_pe.metrics.objects import Objects, cache_per_objects, compute_offsets
from gpu_pe.metrics.tree import Tree
from gpu_pe.metrics.unifrac import UniFrac
from gpu_pe.threads import choose_thread_count, parallel_map, split_range

# A column is dense if its prevalence exceeds this times the item size: 3% for uint32.
_MIN_DENSE_PREVALENCE_PER_BYTE = 0.0075
# The ratio of the largest row sum to the smallest, up to which 31 bits give float32 accuracy.
_MAX_SUM_RATIO = 256
# An int32 index and a float64 value in the transformed table, in both operands and in the index.
_BYTES_PER_NONZERO = 48
_BYTES_PER_COLUMN = 32  # counts, slots, and the starts and cursors of the inverted index


class ChunkedRows(NamedTuple):
    """CSR rows split by column chunk: chunk c of row i starts at ``starts[c * len(sums) + i]``.

    In a dense chunk, ``indices`` are below ``CHUNK_COLUMNS``. The last chunk holds the sparse
    columns, with their original indices.
    """

    starts: Array
    indices: Array
    values: Array
    sums: Array


class InvertedIndex(NamedTuple):
    """The sparse columns of y in CSC form, with ascending rows."""

    starts: Array
    rows: Array
    values: Array


class Operands(NamedTuple):
    """A result is (s - 2 m) / (a s - b m + c), for row sums s, overlap m and these (a, b, c)."""

    x: ChunkedRows
    y: ChunkedRows
    inverted: InvertedIndex
    coefficients: tuple[float, float, float]


def pack_operands(
    backend: Backend, memory_space: Any, x: Objects, y: Objects, overlap: Overlap, dtype: np.dtype
) -> Operands:
    """The operands in the backend's memory, for results in ``dtype``. Those of ``y`` are cached."""
    value_dtype, scale = _choose_encoding(backend, x, y, overlap, dtype)
    encoding = value_dtype, scale, overlap.is_product

    def pack_y() -> tuple[np.ndarray, ChunkedRows, InvertedIndex]:
        slots = _assign_dense_slots(y, value_dtype.itemsize)
        rows = _pack_rows(y, slots, *encoding)
        inverted = _invert_rows(rows, len(slots))
        return slots, _upload_arrays(backend, rows), _upload_arrays(backend, inverted)

    slots, y_rows, inverted = y.get_cached((memory_space, encoding), pack_y)
    x_rows = y_rows if x is y else _upload_arrays(backend, _pack_rows(x, slots, *encoding))
    coefficients = {
        "one": (0.0, 0.0, scale),
        "sum": (1.0, 0.0, 0.0),
        "union": (1.0, 1.0, float(np.finfo(np.float64).tiny)),  # two empty rows give 0
    }
    return Operands(x_rows, y_rows, inverted, coefficients[overlap.denominator])


@cache_per_objects
def compute_branch_table(objects: Objects, tree: Tree, is_weighted: bool) -> Objects:
    """Each branch's length, times the fraction of the row below it if ``is_weighted``.

    ``objects`` has a column for each node. Branches with nothing below them are not stored, and
    the indices of a result row are not sorted.
    """
    offsets = compute_offsets(_count_branches(objects, tree))
    nodes, values = np.empty(offsets[-1], np.int32), np.empty(offsets[-1])
    arguments = tree.parents, tree.lengths, is_weighted, (offsets, nodes, values)
    _run_on_rows(host_kernels.fill_branches, objects, *arguments)
    return replace(objects, values=values[:, None], offsets=offsets, feature_indices=nodes)


def estimate_packed_bytes(metric: Metric, objects: Objects) -> int:
    """The peak memory of packing a sparse table, or a table for UniFrac."""
    if isinstance(metric, UniFrac):
        objects = metric.choose_layout(objects, objects)[0]
        nonzero_count = int(_count_branches(objects, metric.tree).sum())
    else:
        nonzero_count = len(objects.values)
    return _BYTES_PER_NONZERO * nonzero_count + _BYTES_PER_COLUMN * objects.feature_count


@cache_per_objects
def _count_branches(objects: Objects, tree: Tree) -> np.ndarray:
    counts = np.empty(len(objects), np.int64)
    _run_on_rows(host_kernels.count_branches, objects, tree.parents, counts)
    return counts


def _run_on_rows(kernel: Any, objects: Objects, *arguments: Any) -> None:
    """Call ``kernel(start, stop, table, *arguments)`` on a range of rows in each thread."""
    table = objects.offsets, objects.feature_indices, sparse.get_nonzeros(objects)
    step = ceil_div(len(objects), choose_thread_count(len(objects.values)))
    parts = split_range(len(objects), step)
    parallel_map(lambda rows: kernel(rows.start, rows.stop, table, *arguments), parts)


@cache_per_objects
def _has_integer_values(objects: Objects) -> bool:
    values = sparse.get_nonzeros(objects)
    parts = (values[part] for part in split_range(len(values), 1 << 15))
    return all((part == np.rint(part)).all() for part in parts)


def _choose_encoding(
    backend: Backend, x: Objects, y: Objects, overlap: Overlap, dtype: np.dtype
) -> tuple[np.dtype, float]:
    """The narrowest value dtype that is accurate enough for results in ``dtype``, and its scale.

    An overlap is at most the sum of its row of y, so x does not limit the scale.
    """
    if overlap.is_product:
        return np.dtype(np.float64), 1.0
    sums = sparse.sum_powers(y, 1)
    scale = 2.0 ** (31 - math.frexp(max(sums.max(), 1e-200))[1])
    is_exact = scale >= 1 and _has_integer_values(y) and _has_integer_values(x)
    if is_exact and sums.max() < 1 << 16 and backend.name == "cpu":  # twice the SIMD lanes
        return np.dtype(np.uint16), 1.0
    is_accurate = dtype == np.float32 and sums.max() < _MAX_SUM_RATIO * sums.min()
    return (np.dtype(np.uint32), scale) if is_exact or is_accurate else (np.dtype(np.float64), 1.0)


def _assign_dense_slots(y: Objects, itemsize: int) -> np.ndarray:
    """Each dense column's rank by descending prevalence; -1 for a sparse column."""
    counts = host_kernels.count_columns(y.feature_indices, y.feature_count)
    dense = np.flatnonzero(counts > max(1, _MIN_DENSE_PREVALENCE_PER_BYTE * itemsize * len(y)))
    slots = np.full(y.feature_count, -1, np.int32)
    slots[dense[np.argsort(-counts[dense], kind="stable")]] = np.arange(len(dense))
    return slots


def _pack_rows(
    objects: Objects, slots: np.ndarray, dtype: np.dtype, scale: float, is_product: bool
) -> ChunkedRows:
    """Round the values to fixed point, and group them by chunk.

    In float64, a row's unit is 2^-52 of the power of two above its sum. Either way, sums
    within a row are exact in any order, so the distance between duplicates is exactly 0.
    """
    n, chunk_count = len(objects), ceil_div(int(slots.max()) + 1, CHUNK_COLUMNS) + 1
    if dtype.kind == "u":
        biases = np.full(n, 2.0**52)
    elif is_product:
        biases = np.zeros(n)
    else:
        biases = np.ldexp(1.0, np.frexp(sparse.sum_powers(objects, 1))[1])
    cursors = np.zeros((n, chunk_count), np.int64)
    _run_on_rows(host_kernels.count_chunk_entries, objects, slots, cursors)
    starts = compute_offsets(cursors.T.ravel())
    cursors[:] = starts[:-1].reshape(chunk_count, n).T
    values = np.empty(starts[-1], dtype)
    rows = ChunkedRows(starts, np.empty(len(values), np.int32), values, np.empty(n))
    rounding = scale, biases, float(np.iinfo(dtype).max) if dtype.kind == "u" else np.inf
    arguments = slots, cursors, rounding, is_product, tuple(rows)
    _run_on_rows(host_kernels.fill_chunks, objects, *arguments)
    return rows


def _invert_rows(rows: ChunkedRows, column_count: int) -> InvertedIndex:
    offsets = rows.starts[-len(rows.sums) - 1 :]
    starts = compute_offsets(host_kernels.count_columns(rows.indices[offsets[0] :], column_count))
    inverted = starts, np.empty(starts[-1], np.int32), np.empty(starts[-1], rows.values.dtype)
    table, entry_count = (offsets, rows.indices, rows.values), int(starts[-1])
    # Every thread scans all rows, and scatters an equal fraction of the entries.
    bounds = np.linspace(0, entry_count, choose_thread_count(entry_count) + 1)
    ranges = list(pairwise(np.searchsorted(starts, bounds).tolist()))
    parallel_map(lambda span: host_kernels.transpose_rows(*span, table, inverted), ranges)
    return InvertedIndex(*inverted)


def _upload_arrays(backend: Backend, arrays: Any) -> Any:
    return type(arrays)(*map(backend.asarray, arrays))
