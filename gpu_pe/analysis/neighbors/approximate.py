"""Neighbours from O(n) true distances.

An embedding's estimates give each object a shortlist, which the metric ranks. Then, as in
NN-descent, each round measures as many of its neighbours' neighbours: those on the most paths.
A distance updates the lists of both its objects.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from gpu_pe.analysis.embedded import SquaredFactors
from gpu_pe.analysis.neighbors.exact import NeighborLists
from gpu_pe.arrays import ceil_div, to_host
from gpu_pe.backends.listed_pairs import ListedPairs
from gpu_pe.geometry.embedding import Embedding
from gpu_pe.progress import track_progress
from gpu_pe.threads import get_thread_count, parallel_map, single_threaded_blas, split_range

MAX_ROUNDS = 12  # including the shortlists
_LEAF_SIZE = 256
_POOL_PER_CANDIDATE = 8  # the objects that are scored for each entry of a shortlist
_EXPANDED_NEIGHBORS = 32  # the nearest neighbours whose lists supply candidates
_STAGE_COUNT = 8  # the parts of a round, each of which sees the results of the earlier ones
_MIN_CHANGE = 0.005  # the fraction of new neighbours in a round that justifies another

type _Selector = Callable[[np.ndarray], np.ndarray]
"""The candidates of these rows, as ``ListedPairs`` takes them."""


def estimate_object_bytes(count: int, shortlist: int) -> int:
    """The memory for each object: its lists, its filter, and its part of a stage's results."""
    return 32 * _get_list_length(count, shortlist) + _get_filter_bytes(shortlist) + 2 * shortlist


def iterate_rounds(
    embedding: Embedding, pairs: ListedPairs, count: int, shortlist: int, max_entries: int
) -> Iterator[NeighborLists]:
    """About the ``count`` nearest other objects, after each round until the lists converge.

    A round measures at most ``shortlist`` pairs per object. ``max_entries`` limits temporaries.
    """
    from gpu_pe.backends.cpu.kernels import neighbors as kernels

    n, backend = len(pairs.objects), pairs.backend
    shape = n, _get_list_length(count, shortlist)
    indices, values = np.full(shape, n, np.int32), np.full(shape, np.inf, pairs.objects.dtype)
    measured = np.zeros((n, _get_filter_bytes(shortlist)), np.uint8)
    thread_ranges = split_range(n, ceil_div(n, get_thread_count()))

    def record_batches(batches: list[tuple[np.ndarray, ...]], owners: slice) -> None:
        for batch in batches:
            kernels.record_pairs(indices, values, measured, batch, owners.start, owners.stop)

    def run_round(label: str, select: _Selector, stages: list[list[np.ndarray]]) -> NeighborLists:
        def compute_batch_distances(rows: np.ndarray) -> tuple[np.ndarray, ...]:
            candidates = select(rows)
            distances = pairs.compute_distances(rows, candidates)
            advance(len(rows))
            return rows, candidates, distances

        # Other threads would not be on the caller's GPU stream.
        map_batches = parallel_map if backend.name == "cpu" else map
        with track_progress(label, n, "objects") as advance, single_threaded_blas:
            for batches in stages:
                results = list(map_batches(compute_batch_distances, batches))
                parallel_map(partial(record_batches, results), thread_ranges)
        return NeighborLists(indices[:, :count].astype(np.intp), values[:, :count].copy())

    def select_second_neighbors(reverse: np.ndarray, rows: np.ndarray) -> np.ndarray:
        candidates = np.full((len(rows), shortlist), n, np.int32)
        expanded_count = min(shape[1], _EXPANDED_NEIGHBORS)
        kernels.select_candidates(indices, reverse, measured, rows, expanded_count, candidates)
        return candidates

    factors = SquaredFactors.from_embedding(embedding)
    leaves = list(_split_leaves(factors.right[:, :-2], np.arange(n)))
    stages = [leaves[first::_STAGE_COUNT] for first in range(min(_STAGE_COUNT, len(leaves)))]
    left, right = (backend.asarray(factor, np.float32) for factor in factors[:2])
    del factors

    def select_shortlists(leaf: np.ndarray) -> np.ndarray:
        """Only the objects that are nearest to the whole leaf are scored against each member."""
        pool_size = min(n, max(_LEAF_SIZE, shortlist) * _POOL_PER_CANDIDATE)
        members, candidates = backend.asarray(leaf), np.empty((len(leaf), shortlist), np.int32)
        pool = (right @ left[members].mean(0)).argpartition(pool_size - 1)[:pool_size]
        pool_factor = right[pool].T
        for rows in split_range(len(leaf), max_entries // pool_size):
            scores = left[members[rows]] @ pool_factor
            scores[members[rows, None] == pool] = np.inf
            candidates[rows] = to_host(pool[scores.argpartition(shortlist - 1, 1)[:, :shortlist]])
        return candidates

    lists = run_round("shortlists", select_shortlists, stages)
    yield lists
    if backend.name != "cpu":  # a leaf is too small to occupy a GPU
        stages = [
            [rows[part] for part in split_range(len(rows), max_entries // shortlist)]
            for rows in map(np.concatenate, stages)
        ]
    for _ in range(MAX_ROUNDS - 1):
        select = partial(select_second_neighbors, kernels.list_reverse_edges(indices))
        previous, lists = lists, run_round("refining", select, stages)
        yield lists
        if (previous.values > lists.values[:, -1:]).mean() <= _MIN_CHANGE:
            return


def _get_list_length(count: int, shortlist: int) -> int:
    """The entries beyond ``count`` only supply candidates."""
    return min(shortlist, max(3 * count // 2, shortlist // 4))


def _get_filter_bytes(shortlist: int) -> int:
    """A power of two, with at least 5 bits for each pair of ``MAX_ROUNDS`` rounds."""
    return 1 << (10 * MAX_ROUNDS * shortlist // 8).bit_length()


def _split_leaves(x: np.ndarray, members: np.ndarray) -> Iterator[np.ndarray]:
    """The leaves of a k-d tree over the rows ``members`` of ``x``."""
    if len(members) <= _LEAF_SIZE:
        yield members
        return
    if x.shape[1]:
        axis = x[members[:: len(members) // _LEAF_SIZE]].var(0).argmax()
        members = members[x[members, axis].argpartition(len(members) // 2)]
    for half in np.array_split(members, 2):
        yield from _split_leaves(x, half)
