"""The smallest entries in each row of a matrix that is never held whole."""

import math
from typing import NamedTuple, Self

import numpy as np

from gpu_pe.arrays import Array, to_host
from gpu_pe.backends import Backend
from gpu_pe.progress import track_progress
from gpu_pe.sources.base import PANEL_ENTRIES, Source
from gpu_pe.threads import parallel_map, split_range

_CACHE_ENTRIES = 1 << 18
_MIN_GROUPS = 256  # NumPy's minimum across rows is slow on shorter ones


class NeighborLists(NamedTuple):
    """Host arrays of one shape. Each row is sorted by value, and then by index."""

    indices: np.ndarray
    values: np.ndarray

    @classmethod
    def concatenate(cls, parts: list[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def drop_self(self, objects: np.ndarray) -> Self:
        """Remove ``objects[i]`` from row i or, if duplicates have displaced it, the last entry."""
        is_kept = self.indices != objects[:, None]
        is_kept[is_kept.all(1), -1] = False
        return type(self)(*(array[is_kept].reshape(len(objects), -1) for array in self))


def search_rows(source: Source, count: int) -> NeighborLists:
    """The ``count`` smallest entries of each row, in one pass."""
    return NeighborLists.concatenate(source.map_rows(_search_panel, count))


def search_triangle(source: Source, count: int) -> NeighborLists:
    """``search_rows`` for a symmetric source, of which it computes each pair once."""
    n, backend = source.shape[0], source.backend
    lists = NeighborLists(np.full((n, count), -1), np.full((n, count), np.inf, source.dtype))
    spans = split_range(n, math.isqrt(min(source.panel_entries, PANEL_ENTRIES[backend.name])))

    def merge_block(rows: slice, columns: slice, block: Array) -> None:
        indices, values = _search_panel(backend, block, rows, count)
        indices = np.hstack([lists.indices[rows], indices + columns.start])
        values = np.hstack([lists.values[rows], values])
        order = np.lexsort((indices, values))[:, :count]
        lists.indices[rows] = np.take_along_axis(indices, order, 1)
        lists.values[rows] = np.take_along_axis(values, order, 1)

    with track_progress("neighbours", math.comb(len(spans) + 1, 2), "blocks") as advance:
        for index, rows in enumerate(spans):
            for columns in spans[index:]:
                block = source.take_submatrix(rows, columns).read_matrix()
                merge_block(rows, columns, block)
                if columns != rows:
                    merge_block(columns, rows, block.T)
                advance(1)
    return lists


def select_smallest_entries(backend: Backend, panel: Array, count: int) -> NeighborLists:
    """At most ``count`` entries of each row. Only those within a cheap upper bound are sorted."""
    xp, (height, width) = backend.xp, panel.shape
    count, group_count = min(count, width), min(width, max(_MIN_GROUPS, 8 * count))
    groups = panel[:, : width - width % group_count].reshape(height, -1, group_count)
    bounds = xp.sort(groups.min(1), 1)[:, count - 1, None]
    is_selected = panel <= bounds
    if int(xp.count_nonzero(is_selected)) > 4 * count * height:  # many entries equal the bound
        is_tied = panel == bounds
        is_selected &= ~is_tied | (is_tied.cumsum(1, np.int32) <= count)
    selected = xp.flatnonzero(is_selected)
    rows, columns = selected // width, selected % width
    values, rows, columns = map(to_host, (panel[rows, columns], rows, columns))
    order = np.lexsort((values, rows))
    order = order[rows.searchsorted(np.arange(height))[:, None] + np.arange(count)]
    return NeighborLists(columns[order], values[order])


def _search_panel(backend: Backend, panel: Array, _: slice, count: int) -> NeighborLists:
    if backend.name != "cpu":
        return select_smallest_entries(backend, panel, count)

    def search_chunk(rows: slice) -> NeighborLists:
        return select_smallest_entries(backend, np.ascontiguousarray(panel[rows]), count)

    chunks = split_range(len(panel), _CACHE_ENTRIES // panel.shape[1])
    return NeighborLists.concatenate(parallel_map(search_chunk, chunks))
