"""The host side of the approximate neighbour search: candidate selection and list updates.

Each row of ``measured`` is a Bloom filter of the objects that one object was compared with. The
pair (i, j) sets bit j of row i and bit i of row j, modulo the row's length, which is a power of
two. A pair that a collision hides from i can still be selected by j.
Rows of ``candidates`` end in padding, the index n.
"""

from typing import Any

import numpy as np
from numba import njit

from gpu_pe.backends.cpu.kernels.simd import prefetch
from gpu_pe.backends.jit_cache import compile_cached

_RANK_OFFSET = 10  # an edge of rank r has the weight 1 / (r + _RANK_OFFSET)
_BIN_COUNT = 1 << 11


@njit
def _locate_bit(row: int, column: int, row_bytes: int) -> tuple[Any, Any]:
    """The index of its byte in ``measured``, and its mask."""
    byte = np.uintp((column >> 3) & (row_bytes - 1))
    return (np.uintp(row), byte), np.uint8(1 << (column & 7))


@compile_cached
def select_candidates(
    indices: Any, reverse: Any, measured: Any, rows: Any, expanded_count: int, candidates: Any
) -> None:
    """Fill ``candidates`` with the unmeasured objects that the most two-edge paths reach.

    A path goes to one of the row's ``expanded_count`` nearest neighbours, and then along that
    one's list, ``indices``, or to an object that lists it, ``reverse``.
    """
    (n, length), row_bytes = indices.shape, measured.shape[1]
    weights = (1 / (np.arange(length) + _RANK_OFFSET)).astype(np.float32)
    votes, reached = np.zeros(n, np.float32), np.empty(2 * expanded_count * length, np.uint32)
    objects, scores = np.empty_like(reached), np.empty(len(reached), np.float32)
    score_bits, bin_counts = scores.view(np.int32), np.empty(_BIN_COUNT, np.int32)
    for row in range(len(rows)):
        i = rows[row]
        for first in range(expanded_count):
            start = indices[rows[min(row + 1, len(rows) - 1)], first] * length
            for offset in range(start, start + length + 15, 16):  # the next row's paths
                prefetch(indices, offset)
                prefetch(reverse, offset)
            neighbor = np.uintp(indices[i, first])
            reverse_weight = weights[first] * weights[length // 2]
            for rank in range(length):
                j, k = np.uint32(indices[neighbor, rank]), np.uint32(reverse[neighbor, rank])
                path = np.uint32(2 * (first * length + rank))
                reached[path], reached[np.uint32(path + 1)] = j, k
                votes[j] += weights[first] * weights[rank]
                votes[k] += reverse_weight
        votes[i] = 0
        count = np.uint32(0)
        for entry in range(len(reached)):  # the first path to an object takes all its votes
            j = reached[entry]
            index, mask = _locate_bit(i, j, row_bytes)
            objects[count], scores[count] = j, votes[j]
            count = np.uint32(count + ((votes[j] > 0) & (measured[index] & mask == 0)))
            votes[j] = 0
        _select_largest_entries(score_bits[:count], objects, bin_counts, candidates[row])


@njit(_nrt=False)
def _select_largest_entries(score_bits: Any, objects: Any, bin_counts: Any, out: Any) -> None:
    """The objects with the largest scores, compared by their exponents and 3 leading bits."""
    bin_counts[:] = 0
    threshold, tie_count, size = 1, len(out), 0
    for index in range(len(score_bits)):
        bin_counts[np.uint32(score_bits[index] >> 20)] += 1
        threshold = max(threshold, score_bits[index] >> 20)
    while threshold > 1 and bin_counts[threshold] < tie_count:
        tie_count -= bin_counts[threshold]
        threshold -= 1
    for index in range(len(score_bits)):
        score_bin = score_bits[index] >> 20
        if score_bin >= threshold + (tie_count == 0):
            out[size] = objects[index]
            size, tie_count = size + 1, tie_count - (score_bin == threshold)


@compile_cached(_nrt=False)
def record_pairs(
    indices: Any, values: Any, measured: Any, batch: tuple[Any, ...], start: int, stop: int
) -> None:
    """Record each pair in both its objects' filters and lists, for the objects in [start, stop).

    ``batch`` holds the rows, their candidates and the distances. Their order has no effect.
    """
    (n, length), row_bytes, (rows, candidates, distances) = indices.shape, measured.shape[1], batch
    for row in range(len(rows)):
        i = rows[row]
        for column in range(candidates.shape[1]):
            j = candidates[row, column]
            owner = j if (start <= j) & (j < stop) else start
            prefetch(measured, owner * row_bytes + np.intp(_locate_bit(owner, i, row_bytes)[0][1]))
            prefetch(values, owner * length + length - 1)
        for column in range(candidates.shape[1]):
            j, value = np.intp(candidates[row, column]), distances[row, column]
            for owner, other in ((i, j), (j, i)):
                if start <= owner < stop and other < n:
                    index, mask = _locate_bit(owner, other, row_bytes)
                    measured[index] = measured[index] | mask
                    if value <= values[np.uintp(owner), length - 1]:
                        _insert_neighbor(indices, values, np.uintp(owner), other, value)


@njit(_nrt=False)  # reference counting would cost more than the insertion
def _insert_neighbor(indices: Any, values: Any, row: int, index: int, value: float) -> None:
    length, rank, match_count = indices.shape[1], 0, 0
    for k in range(length):
        rank += (values[row, k] < value) | ((values[row, k] == value) & (indices[row, k] < index))
        match_count += indices[row, k] == index
    if rank < length and not match_count:
        for k in range(length - 1, rank, -1):
            target, source = (row, np.uintp(k)), (row, np.uintp(k - 1))
            indices[target], values[target] = indices[source], values[source]
        indices[row, rank], values[row, rank] = index, value


@compile_cached
def list_reverse_edges(indices: Any) -> Any:
    """The objects that list each object, padded with itself. The best ranks are kept."""
    n, length = indices.shape
    reverse, counts = np.empty_like(indices), np.zeros(n, np.int32)
    for i in range(n):
        for rank in range(length):
            reverse[i, rank] = i
    for rank in range(length):
        for i in range(n):
            j = indices[i, rank]
            if counts[j] < length:
                reverse[j, counts[j]] = i
                counts[j] += 1
    return reverse
