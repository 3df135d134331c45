"""k-means from distances alone.

On non-Euclidean distances, Lloyd's steps can cycle indefinitely. So a step moves the objects that
would each lower the sum of squares by moving alone (Hartigan's test), and is kept only if they
lower it together. If not, the better half of them is tried. Runs advance in one batch.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, Unpack

import numpy as np

from gpu_pe.analysis.embedded import EmbeddedCentroids, SquaredFactors, choose_axis_count
from gpu_pe.arrays import Array, is_on_device, to_host
from gpu_pe.backends import CpuBackend, choose_backend
from gpu_pe.errors import InputError, check_count
from gpu_pe.geometry.affine import AffineCombinations
from gpu_pe.geometry.affine_products import multiply_weights
from gpu_pe.geometry.embed import embed
from gpu_pe.geometry.embedding import Embedding
from gpu_pe.geometry.weights import build_centroid_matrix
from gpu_pe.memory import parse_bytes
from gpu_pe.progress import track_progress
from gpu_pe.sources.distances import Distances
from gpu_pe.sources.input import Job, SourceOptions, as_input
from gpu_pe.sources.plan import MemoryBudget, check_job_memory
from gpu_pe.sources.resident import ResidentSource
from gpu_pe.threads import split_range

_MIN_GAIN = 2.0**-44  # of the largest squared distance; a smaller one may be rounding
_MAX_ENTRIES = 1 << 18  # of an array that stays in the cache


@dataclass(frozen=True, eq=False)
class Clustering:
    """The best partition found.

    Attributes
    ----------
    labels : (n,) integer array
        Clusters are numbered in the order of their first objects. None is empty.
    inertia : float
        The sum of ``squared_distances``, which is never negative unless it is an estimate.
    squared_distances : (n,) array
        From each object to its own centroid. Signed.
    centroids : AffineCombinations or EmbeddedCentroids
        ``centroids.nearest(new)`` assigns new objects.
    n_iter : int
        The steps of the best run.
    embedding : Embedding or None
        If set, its estimates of the squared distances were clustered.
    """

    labels: Array
    inertia: float
    squared_distances: Array
    centroids: Any
    n_iter: int
    ids: tuple[str, ...] | None
    backend: str
    embedding: Embedding | None = None


def kmeans(
    distances: Any,
    n_clusters: int,
    *,
    n_init: int = 10,
    landmarks: Any = None,
    seed: int = 0,
    **options: Unpack[SourceOptions],
) -> Clustering:
    """The best of ``n_init`` partitions that no move of one object improves. Always terminates.

    Each run starts from greedy k-means++ seeds. Where the space is not Euclidean, an object can be
    nearer to another centroid than to its own, if moving it would raise the inertia.

    Parameters
    ----------
    distances : (n, n) array, n raw objects if there is a ``metric``, or an ``Embedding``
        An embedding stands for its ``compute_squared_distances()``, which is never formed.
    landmarks : int, indices or IDs, optional
        Cluster an embedding from these landmarks, so that time and memory are linear in n.

    Examples
    --------
    >>> result = kmeans([[0, 1, 5], [1, 0, 4], [5, 4, 0]], 2)
    >>> result.labels.tolist(), result.inertia
    ([0, 0, 1], 0.5)
    """
    k, n_init = check_count(n_clusters, "n_clusters", 1), check_count(n_init, "n_init", 1)
    random = np.random.default_rng(check_count(seed, "seed", 0))
    if isinstance(distances, Embedding):
        for name in sorted({*options, *["landmarks"] * (landmarks is not None)}):
            if name not in ("backend", "memory"):
                raise InputError(f"{name} is for distances or objects, not for an Embedding")
        memory = options.get("memory")
        memory_limit = None if memory is None else parse_bytes(memory)
        _check_embedded_job(len(distances.residuals), len(distances.eigenvalues), k, memory_limit)
        return _cluster_embedding(distances, k, n_init, random)
    input_matrix = as_input(distances, **options)
    if landmarks is not None:
        axis_count = choose_axis_count(landmarks, input_matrix)
        _check_embedded_job(input_matrix.n, axis_count, k, input_matrix.memory_limit)
        embedding = embed(input_matrix, axis_count, landmarks=landmarks, seed=seed)
        return _cluster_embedding(embedding, k, n_init, random)

    validated = input_matrix.open(build_kmeans_job(input_matrix.n, k, n_init))
    max_entries = _MAX_ENTRIES
    if input_matrix.memory_limit is not None:
        max_entries = min(max_entries, validated.source.panel_entries // 2)
    squares = _SquaredRows(validated, max_entries)
    labels, own_squares, costs, steps = _find_best_partition(squares, k, n_init, random)
    weights, variances = build_centroid_matrix(labels), costs / np.bincount(labels)
    return Clustering(
        validated.convert_output(labels),
        float(costs.sum()) * validated.unit,
        validated.convert_output(own_squares * validated.unit),
        AffineCombinations.from_distances(input_matrix, validated, weights, variances),
        steps,
        validated.ids,
        validated.backend.name,
    )


def build_kmeans_job(n: int, n_clusters: int, n_init: int) -> Job:
    if n_clusters > n:
        raise InputError(f"n_clusters is {n_clusters:,}, but there are only {n:,} objects")
    description, hint = f"finding {n_clusters:,} clusters of {n:,} objects", "lower n_clusters"
    return Job(description, 48 * n_clusters * n, hint, 4 * n_init, needs_numba_cuda=True)


def _check_embedded_job(n: int, axis_count: int, k: int, memory_limit: int | None) -> None:
    """An embedding is clustered on the host, whichever backend computed it."""
    job, budget = build_kmeans_job(n, k, 1), MemoryBudget.from_backend(CpuBackend(), memory_limit)
    factor_bytes = 32 * n * (axis_count + 2)
    check_job_memory(job, job.workspace_bytes + factor_bytes, budget.size, budget.limit)


def _cluster_embedding(
    embedding: Embedding, k: int, n_init: int, random: np.random.Generator
) -> Clustering:
    squares = _EstimatedRows(embedding)
    labels, own_squares, costs, steps = _find_best_partition(squares, k, n_init, random)
    output_backend = choose_backend("cuda" if is_on_device(embedding.coordinates) else "cpu")
    return Clustering(
        output_backend.asarray(labels),
        float(costs.sum()) * squares.unit,
        output_backend.asarray(own_squares * squares.unit),
        EmbeddedCentroids.from_labels(embedding, labels),
        steps,
        embedding.ids,
        embedding.backend,
        embedding,
    )


class _SquaredRows:
    """Rows of S and sums of them, in float64 on the host. A small matrix is squared once."""

    def __init__(self, distances: Distances, max_entries: int) -> None:
        self.source, self.scaling, self.n = distances.source, distances.scaling, distances.n
        self.max_entries, self.full_matrix = max_entries, None
        if self.n**2 <= max_entries:
            self.full_matrix = self.scaling.compute_squares(to_host(self.source.read_matrix()))
        is_resident = isinstance(self.source, ResidentSource)
        self.is_on_host = is_resident and distances.backend.name == "cpu"
        self._buffer = np.empty(max(max_entries, self.n))  # new arrays would cause page faults

    def read_rows(self, rows: np.ndarray, buffer: np.ndarray | None = None) -> np.ndarray:
        if self.full_matrix is not None:
            return self.full_matrix[rows]
        if not self.is_on_host and (np.diff(rows) <= 0).any():  # a file is read in order
            used, inverse = np.unique(rows, return_inverse=True)
            return self.read_rows(used)[inverse]
        values = self.source.read_to_host(rows)
        return self.scaling.compute_squares(values, buffer)

    def sum_rows(self, signs: Any, targets: np.ndarray, rows: np.ndarray, count: int) -> np.ndarray:
        """(count, n): each of ``rows`` is added, with its sign, to its target."""
        is_used = np.bincount(rows) > 0
        used = is_used.nonzero()[0]
        if (entries := len(used) * self.n) > self.max_entries and (
            not self.is_on_host
            or self.source.backend.should_use_jit(entries * (1e-9 + 3e-11 * count))
        ):
            from scipy.sparse import csr_array

            weights = csr_array((signs, (targets, rows)), (count, self.n))
            return to_host(multiply_weights(self.source, self.scaling, weights, True, np.float64))
        weights = np.zeros((count, len(used)))
        weights[targets, is_used.cumsum()[rows] - 1] = signs
        first, *remaining = split_range(len(used), self.max_entries // self.n)
        total = weights[:, first] @ self.read_rows(used[first], self._buffer)
        for chunk in remaining:
            total += weights[:, chunk] @ self.read_rows(used[chunk], self._buffer)
        return total


class _EstimatedRows:
    """``_SquaredRows`` for an embedding's estimates, at a cost linear in n."""

    max_entries = _MAX_ENTRIES

    def __init__(self, embedding: Embedding) -> None:
        self.left, right, self.unit = SquaredFactors.from_embedding(embedding)
        self.n, self.right = len(right), np.ascontiguousarray(right.T)
        self.diagonal = np.einsum("ij,ij->i", self.left, right)  # of the product; that of S is 0

    def read_rows(self, rows: np.ndarray) -> np.ndarray:
        squares = self.left[rows] @ self.right
        squares[np.arange(len(rows)), rows] = 0
        return squares

    def sum_rows(self, signs: Any, targets: np.ndarray, rows: np.ndarray, count: int) -> np.ndarray:
        from scipy.sparse import coo_array

        sums = (coo_array((signs, (targets, rows)), (count, self.n)) @ self.left) @ self.right
        sums[targets, rows] -= signs * self.diagonal[rows]
        return sums


type _Rows = _SquaredRows | _EstimatedRows


def _find_best_partition(
    squares: _Rows, k: int, n_init: int, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    """The best run's labels, squared distances to the centroids, clusters' costs and step count."""
    inertia, labels, steps = math.inf, np.empty(0, int), 0
    with track_progress("k-means", n_init, "runs") as advance:
        for runs in split_range(n_init, squares.max_entries // (2 * k * squares.n)):
            draws = random.random((runs.stop - runs.start, k, 2 + int(math.log(k))))
            partitions = _Partitions.from_labels(squares, _seed_labels(squares, draws), k)
            for result in sorted(_run_descents(squares, partitions)):
                if result[1] < inertia - squares.n * _MIN_GAIN:
                    _, inertia, labels, steps = result
                advance(1)
    labels = np.unique(labels, return_index=True)[1].argsort().argsort()[labels]
    best = _Partitions.from_labels(squares, labels[None], k)  # without accumulated rounding
    sizes, costs = best.sizes[0], best.costs[0]
    return labels, (best.own_sums[0] - costs[labels]) / sizes[labels], costs, steps


def _seed_labels(squares: _Rows, draws: np.ndarray) -> np.ndarray:
    """Each object's nearest of k seeds, drawn by squared distance from the earlier ones.

    ``draws`` is (runs, k, candidates), uniform. The candidate with the smallest sum is taken.
    """
    (count, k, _), n = draws.shape, squares.n
    runs, seeds = np.arange(count), np.empty((k, count), np.intp)
    seeds[0] = draws[:, 0, 0] * n
    min_squares, labels = squares.read_rows(seeds[0]), np.zeros((count, n), np.intp)
    for cluster in range(1, k):
        weights = np.maximum(min_squares, 1e-200)  # a duplicate of a seed is drawn last
        weights[runs, seeds[:cluster]] = 0
        cumulative = weights.cumsum(1)[:, None]
        candidates = (cumulative > draws[:, cluster, :, None] * cumulative[..., -1:]).argmax(2)
        rows = squares.read_rows(candidates.ravel()).reshape(count, -1, n)
        rows = np.minimum(rows, min_squares[:, None])
        chosen = runs, rows.sum(2).argmin(1)
        seeds[cluster], previous, min_squares = candidates[chosen], min_squares, rows[chosen]
        np.putmask(labels, min_squares < previous, cluster)
    labels[runs, seeds] = np.arange(k)[:, None]  # even where seeds coincide
    return labels


class _Partitions(NamedTuple):
    """One for each run. ``sums[r, g, i]`` adds up S from object i to the members of cluster g."""

    labels: np.ndarray
    sums: np.ndarray
    own_sums: np.ndarray
    """(runs, n): each object's sum for its own cluster."""
    sizes: np.ndarray
    costs: np.ndarray
    """(runs, k): each cluster's sum of squares."""

    @classmethod
    def from_labels(cls, squares: _Rows, labels: np.ndarray, k: int) -> Self:
        runs, objects = np.indices(labels.shape).reshape(2, -1)
        targets = k * runs + labels.ravel()
        sums = squares.sum_rows(np.ones(len(runs)), targets, objects, k * len(labels))
        return cls.from_sums(labels, sums.reshape(len(labels), k, -1))

    @classmethod
    def from_sums(cls, labels: np.ndarray, sums: np.ndarray) -> Self:
        count, k, n = sums.shape
        clusters = labels + np.arange(0, count * k, k)[:, None]
        own_sums = sums.take(clusters * n + np.arange(n))
        sizes = np.bincount(clusters.ravel(), None, count * k).reshape(count, k)
        within = np.bincount(clusters.ravel(), own_sums.ravel(), count * k).reshape(count, k)
        return cls(labels, sums, own_sums, sizes, within / np.maximum(2 * sizes, 1))

    def find_best_moves(self, max_moves: np.ndarray) -> tuple[np.ndarray, ...]:
        """The gains, runs, objects and clusters of moves: at most ``max_moves`` for each run."""
        count, k, n = self.sums.shape
        clusters = self.labels + np.arange(0, count * k, k)[:, None]
        insertion_costs = self.sums - self.costs[..., None]
        insertion_costs *= 1 / (self.sizes[..., None] + 1)
        insertion_costs.reshape(-1)[clusters * n + np.arange(n)] = np.inf
        remaining = np.where(self.sizes > 1, self.sizes - 1, np.nan)  # a last member stays
        gains = (self.own_sums - self.costs.take(clusters)) / remaining.take(clusters)
        gains -= insertion_costs.min(1)
        runs, objects = np.divmod(np.flatnonzero(gains > _MIN_GAIN), n)
        if (np.bincount(runs, None, count) > max_moves).any():
            objects = objects[np.lexsort((-gains[runs, objects], runs))]
            is_kept = np.arange(len(runs)) - runs.searchsorted(runs) < max_moves[runs]
            runs, objects = runs[is_kept], objects[is_kept]
        return gains[runs, objects], runs, objects, insertion_costs[runs, :, objects].argmin(1)

    def apply_moves(
        self, squares: _Rows, runs: np.ndarray, objects: np.ndarray, destinations: Any
    ) -> Self:
        """Reads only the rows of the objects that move."""
        (count, k, _), labels = self.sums.shape, self.labels.copy()
        targets = k * runs + np.array([destinations, labels[runs, objects]])
        signs, rows = np.array([1.0, -1.0]).repeat(len(runs)), np.concatenate([objects, objects])
        sums = squares.sum_rows(signs, targets.ravel(), rows, count * k).reshape(self.sums.shape)
        sums += self.sums
        labels[runs, objects] = destinations
        return self.from_sums(labels, sums)


def _run_descents(
    squares: _Rows, current: _Partitions
) -> Iterator[tuple[int, float, np.ndarray, int]]:
    """Each run's index, inertia, labels and steps. A step gains at least ``_MIN_GAIN``."""
    run_indices = np.arange(len(current.labels))
    max_moves, steps = np.full(len(run_indices), squares.n), np.zeros(len(run_indices), int)
    while len(run_indices):
        inertia, (gains, runs, *moves) = current.costs.sum(1), current.find_best_moves(max_moves)
        move_counts = np.bincount(runs, None, len(run_indices))
        predicted_gains = np.bincount(runs, gains, len(run_indices))
        proposed = current.apply_moves(squares, runs, *moves) if len(runs) else current
        actual_gains = inertia - proposed.costs.sum(1)
        is_improved = (actual_gains > _MIN_GAIN * np.maximum(1, inertia)) & proposed.sizes.all(1)
        steps += is_improved
        # Moves that mostly undo each other's gains would oscillate.
        is_effective = is_improved & (3 * actual_gains > predicted_gains)
        max_moves = np.where(is_effective, 2 * move_counts, move_counts // 2 + is_improved)
        if not is_improved.all():
            for proposed_field, previous in zip(proposed, current, strict=True):
                proposed_field[~is_improved] = previous[~is_improved]
        if not (is_active := max_moves > 0).all():
            for index in np.flatnonzero(~is_active):
                yield run_indices[index], inertia[index], proposed.labels[index], int(steps[index])
            run_indices, max_moves, steps = (x[is_active] for x in (run_indices, max_moves, steps))
            proposed = _Partitions(*(field[is_active] for field in proposed))
        current = proposed
