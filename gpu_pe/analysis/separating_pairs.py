"""The search among pairs of objects of different classes. A tile at a time: no pair is stored.

Objects come sorted by class, and ``bounds[c]:bounds[c + 1]`` are those of class c.
"""

import math
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from gpu_pe.arrays import Array, to_host
from gpu_pe.backends import Backend
from gpu_pe.metrics import resolve_metric
from gpu_pe.progress import track_progress
from gpu_pe.threads import get_thread_count, run_partitioned, single_threaded_blas, split_range

# Rows and columns. The CPU's was chosen with bench/test_estimators.py, on an AMD EPYC.
TILE_SHAPES = {"cpu": (256, 1024), "cuda": (4096, 8192)}
# |a|^2 + |b|^2 - 2 a'b keeps ten digits down to this fraction of |a|^2 + |b|^2.
_CANCELLATION_LIMIT = 1e-6
# A pair this close to the radius is at the radius, and so separated, whatever the rounding.
_TIE_TOLERANCE = 1e-9


def estimate_workspace_bytes(n: int, features: int, backend: Backend) -> int:
    tile = _get_tile_size(n, backend)
    return 8 * (8 * n * features + _get_worker_count(backend) * (6 * tile + 3 * features**2))


def compute_direction_scatter(differences: Array, min_length: float = 0.0) -> Array:
    """The sum of z z' / |z|^2 over the rows z that are longer than ``min_length``."""
    lengths = (differences * differences).sum(1) ** 0.5
    directions = differences[lengths > min_length] / lengths[lengths > min_length, None]
    return directions.T @ directions


class _PointSet:
    """Vectors, padded so that one matrix product gives their squared distances."""

    def __init__(self, padded: Array, xp: Any) -> None:
        self.padded, self.xp = padded, xp
        self.values, self.norms = padded[:, :-2], padded[:, -1:]

    @classmethod
    def from_vectors(cls, values: Array, xp: Any) -> "_PointSet":
        norms = (values * values).sum(1, keepdims=True)
        return cls(xp.concatenate([values, xp.ones_like(norms), norms], axis=1), xp)

    def take(self, index: Any) -> "_PointSet":
        return _PointSet(self.padded[index], self.xp)

    def get_resolution(self, other: "_PointSet") -> float:
        """Below this, a squared distance from a matrix product has lost too many digits."""
        return _CANCELLATION_LIMIT * float(self.norms.max() + other.norms.max())

    def compute_squared_distances(self, other: "_PointSet", scratch: Array) -> Array:
        """The tile, in ``scratch``: a new array of this size would cost its page faults."""
        left = self.xp.concatenate([-2 * self.values, self.norms, self.padded[:, -2:-1]], axis=1)
        out = scratch[: len(left) * len(other.padded)].reshape(len(left), -1)
        return self.xp.matmul(left, other.padded.T, out=out)

    def iterate_differences(self, other: "_PointSet", mask: Array) -> Iterator[tuple[Array, Array]]:
        """The pairs in ``mask``, in chunks: their indices in the flat tile, and a - b."""
        flat_indices = self.xp.flatnonzero(mask)
        chunk_size, width = max(256, mask.size // max(1, self.values.shape[1])), mask.shape[1]
        for chunk in split_range(len(flat_indices), chunk_size):
            indices = flat_indices[chunk]
            yield indices, self.values[indices // width] - other.values[indices % width]

    def refine_small_entries(self, other: "_PointSet", squared: Array) -> None:
        """Recompute from differences the entries that lost digits to cancellation."""
        is_inexact = squared < self.get_resolution(other)
        for indices, differences in self.iterate_differences(other, is_inexact):
            squared.reshape(-1)[indices] = (differences * differences).sum(1)


def find_nearest_other_class(x: Array, bounds: np.ndarray, backend: Backend) -> np.ndarray:
    """Each object's distance to the nearest one of another class."""
    xp, (height, width) = backend.xp, TILE_SHAPES[backend.name]
    points = _PointSet.from_vectors(x, xp)
    panels = [
        (slice(start + rows.start, start + rows.stop), stop)
        for start, stop in pairwise(bounds[:-1].tolist())
        for rows in split_range(stop - start, height)
    ]

    worker_minima = xp.full((_get_worker_count(backend), len(x)), np.inf)
    tiles = xp.empty((len(worker_minima), _get_tile_size(len(x), backend)))

    def search_panel(worker: int, panel: tuple[slice, int]) -> None:
        (rows, first_column), minima = panel, worker_minima[worker]
        left = points.take(rows)
        for start in range(first_column, len(x), width):
            columns = slice(start, start + width)
            right = points.take(columns)
            squared = left.compute_squared_distances(right, tiles[worker])
            if float((row_minima := squared.min(1)).min()) < left.get_resolution(right):
                left.refine_small_entries(right, squared)
                row_minima = squared.min(1)
            minima[rows] = xp.minimum(minima[rows], row_minima)
            minima[columns] = xp.minimum(minima[columns], squared.min(0))
        advance(1)

    with track_progress("nearest other class", len(panels), "panels") as advance:
        _run_workers(search_panel, panels, len(tiles))
    return np.sqrt(to_host(worker_minima.min(0)))


class UnseparatedPairs(NamedTuple):
    pair_count: int
    is_in_pair: np.ndarray
    """(n,) bool: the objects that are in such a pair."""
    scatter: np.ndarray | None
    """The sum of z z' / |z|^2 over the pairs' nonzero differences z."""


class _PairAccumulator:
    """One worker's pair count and scatter.

    With A[i, j] = 1 / |x_i - x_j|^2 on the pairs, the scatter is X'(diag(A1) - A)X. ``degrees``
    holds A1, and ``products``, whose rows no two workers share, one triangle's part of AX.
    """

    def __init__(
        self, n: int, backend: Backend, full: _PointSet | None, products: Array | None
    ) -> None:
        self.xp = xp = backend.xp
        self.pair_count, self.is_in_pair = 0, xp.zeros(n, bool)
        self.full, self.products = full, products
        self.scratch = xp.empty(_get_tile_size(n, backend))
        if full is not None:
            self.degrees, self.scatter = xp.zeros(n), xp.zeros((full.values.shape[1],) * 2)

    def add_tile(self, rows: Array, columns: Array, is_close: Array) -> None:
        xp = self.xp
        if not (count := int(xp.count_nonzero(is_close))):
            return
        self.pair_count += count
        self.is_in_pair[rows] |= is_close.any(1)
        self.is_in_pair[columns] |= is_close.any(0)
        if self.full is None or self.products is None:
            return
        left, right = self.full.take(rows), self.full.take(columns)
        if count * (32 + len(self.scatter)) > is_close.size:  # two products beat listing the pairs
            squared = left.compute_squared_distances(right, self.scratch)
            resolution = left.get_resolution(right)
            is_inexact = squared <= resolution if float(squared.min()) <= resolution else None
            if is_inexact is not None:
                squared[is_inexact] = np.inf
            weights = xp.divide(is_close, squared, out=squared)
            sums = weights @ right.padded
            self.products[rows] += sums[:, :-2]
            self.degrees[rows] += sums[:, -2]
            self.degrees[columns] += weights.sum(0)
            if is_inexact is None:
                return
            is_close = is_close & is_inexact
        for _, differences in left.iterate_differences(right, is_close):
            self.scatter += compute_direction_scatter(differences)


def find_unseparated_pairs(
    bounds: np.ndarray,
    radius: float,
    backend: Backend,
    y: Array,
    is_chebyshev: bool,
    candidates: np.ndarray | None = None,
    x: Array | None = None,
) -> UnseparatedPairs:
    """The pairs of different classes that are closer than ``radius`` in ``y``.

    ``candidates`` marks the only objects that can be in one. The scatter, of the pairs' differences
    in ``x``, is computed only if ``x`` is given.
    """
    xp, n, (height, width) = backend.xp, len(y), TILE_SHAPES[backend.name]
    y = y if y.shape[1] else xp.zeros((n, 1))
    points = _PointSet.from_vectors(y, xp)
    full = None if x is None else _PointSet.from_vectors(x, xp)
    products = None if x is None else xp.zeros(x.shape)
    limit = radius * (1 - _TIE_TOLERANCE)

    worker_count = _get_worker_count(backend)
    states = [_PairAccumulator(n, backend, full, products) for _ in range(worker_count)]

    def search_panel(worker: int, panel: tuple[np.ndarray, np.ndarray]) -> None:
        (rows, columns), state = map(backend.asarray, panel), states[worker]
        left = points.take(rows)
        for chunk in split_range(len(columns), width):
            right = points.take(columns[chunk])
            if is_chebyshev:
                is_close = _compare_chebyshev(left, right, limit, backend)
            else:
                is_close = _compare_euclidean(left, right, limit, state.scratch)
            state.add_tile(rows, columns[chunk], is_close)
        advance(len(rows))

    candidates = np.ones(n, bool) if candidates is None else candidates
    row_count = int(candidates[: bounds[-2]].sum())
    with track_progress("unseparated pairs", row_count, "objects") as advance:
        for panels in _iterate_pruned_panels(to_host(y), bounds, radius, candidates, height):
            _run_workers(search_panel, panels, worker_count)
    pair_count = sum(state.pair_count for state in states)
    is_in_pair = to_host(xp.stack([state.is_in_pair for state in states]).any(0))
    if x is None:
        return UnseparatedPairs(pair_count, is_in_pair, None)
    cross, degrees = x.T @ products, sum(state.degrees for state in states)
    scatter = (x.T * degrees) @ x - cross - cross.T + sum(state.scatter for state in states)
    return UnseparatedPairs(pair_count, is_in_pair, to_host(scatter))


def _iterate_pruned_panels(
    y: np.ndarray, bounds: np.ndarray, radius: float, candidates: np.ndarray, height: int
) -> Iterator[list[tuple[np.ndarray, np.ndarray]]]:
    """For each class but the last, panels of its members, each with the objects to compare.

    Those objects are of a later class and inside the class's bounding box. Both sides are sorted
    by the first feature, so that a panel is compared only with those in its own range.
    """
    order = np.flatnonzero(candidates)[np.argsort(y[candidates, 0], kind="stable")]
    for start, stop in pairwise(bounds[:-1]):
        members, columns = order[(order >= start) & (order < stop)], order[order >= stop]
        if not len(members):
            continue
        left, right = y[members], y[columns]
        inside = ((right >= left.min(0) - radius) & (right <= left.max(0) + radius)).all(1)
        columns, first_feature, panels = columns[inside], right[inside, 0], []
        for chunk in split_range(len(members), height):
            first = first_feature.searchsorted(left[chunk.start, 0] - radius, "left")
            last = first_feature.searchsorted(left[chunk.stop - 1, 0] + radius, "right")
            panels.append((members[chunk], columns[first:last]))
        yield panels


def _compare_euclidean(left: _PointSet, right: _PointSet, radius: float, scratch: Array) -> Array:
    squared = left.compute_squared_distances(right, scratch)
    if radius * radius < left.get_resolution(right):
        left.refine_small_entries(right, squared)
    return squared < radius * radius


def _compare_chebyshev(left: _PointSet, right: _PointSet, radius: float, backend: Backend) -> Array:
    metric = resolve_metric("chebyshev")
    sides = metric.prepare_objects(left.values), metric.prepare_objects(right.values)
    return backend.compute_pairwise(metric, *sides) < radius


def _get_tile_size(n: int, backend: Backend) -> int:
    return math.prod(min(side, n) for side in TILE_SHAPES[backend.name])


def _get_worker_count(backend: Backend) -> int:
    return get_thread_count() if backend.name == "cpu" else 1


def _run_workers(search_panel: Callable[[int, Any], None], panels: list, worker_count: int) -> None:
    with single_threaded_blas:
        for group in split_range(len(panels), 16 * worker_count):  # Ctrl-C waits for a group's end
            run_partitioned(search_panel, panels[group], min(worker_count, len(panels[group])))
