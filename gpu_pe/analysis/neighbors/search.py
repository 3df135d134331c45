"""``find_neighbors``: the choice of method, the recall estimate, and the result."""

from dataclasses import dataclass, field
from typing import Any, Unpack

import numpy as np

from gpu_pe.analysis.embedded import choose_axis_count
from gpu_pe.analysis.neighbors.approximate import MAX_ROUNDS, estimate_object_bytes, iterate_rounds
from gpu_pe.analysis.neighbors.exact import NeighborLists, search_rows, search_triangle
from gpu_pe.arrays import Array, to_host
from gpu_pe.backends import CpuBackend
from gpu_pe.backends.listed_pairs import ListedPairs
from gpu_pe.errors import InputError, check_count
from gpu_pe.geometry.embed import embed
from gpu_pe.geometry.landmarks import resolve_landmarks
from gpu_pe.sources.base import Source
from gpu_pe.sources.computed import MetricSource
from gpu_pe.sources.input import Input, Job, SourceOptions, as_input
from gpu_pe.threads import get_thread_count

_MIN_SHORTLIST, _SHORTLIST_PER_NEIGHBOR = 128, 8
_SHORTLIST_FACTORS = 1, 4  # of the default's attempts
_TYPICAL_ROUNDS = 3
_RECALL_SAMPLE_SIZE = 200
_MIN_RECALL, _STANDARD_ERRORS = 0.9, 3  # the margin allows for testing after every round
_BATCH_ENTRIES = {"cpu": 1 << 18, "cuda": 1 << 23}


@dataclass(frozen=True, eq=False)
class Neighbors:
    """Each object's nearest other objects.

    Attributes
    ----------
    indices : (n, n_neighbors) integer array
        Nearest first; equal distances are in the order of their indices. Never the object itself.
    distances : (n, n_neighbors) array
        True distances, not squared, even if the search was approximate.
    recall : float
        The fraction of the true neighbours that were found, where any object tied with the last
        one counts. It is 1 for an exact search, and otherwise estimated.
    recall_sample_size : int
        The number of random objects whose exact neighbours gave that estimate; 0 if exact.
    ids : tuple of str or None
    backend : "cpu" or "cuda"
    """

    indices: Array
    distances: Array
    recall: float
    recall_sample_size: int
    ids: tuple[str, ...] | None = field(repr=False)
    backend: str

    def to_umap(self) -> tuple[np.ndarray, np.ndarray]:
        """UMAP's ``precomputed_knn``: host indices and distances, with each object itself first."""
        indices, distances = to_host(self.indices), to_host(self.distances)
        return np.insert(indices, 0, np.arange(len(indices)), 1), np.insert(distances, 0, 0, 1)

    def to_sparse(self, *, include_self: bool = True) -> Any:
        """The directed (n, n) graph as a SciPy CSR matrix. Each row is stored nearest first.

        scikit-learn expects each object to be its own neighbour, as a stored zero. Scanpy takes
        either form.
        """
        from scipy.sparse import csr_matrix

        indices, distances = (array[:, int(not include_self) :] for array in self.to_umap())
        n, count = indices.shape
        return csr_matrix((distances.ravel(), indices.ravel(), count * np.arange(n + 1)), (n, n))


def find_neighbors(
    data: Any,
    n_neighbors: int,
    *,
    landmarks: Any = None,
    shortlist: int | None = None,
    seed: int = 0,
    **options: Unpack[SourceOptions],
) -> Neighbors:
    """Find each object's ``n_neighbors`` nearest other objects, without holding the matrix.

    Parameters
    ----------
    data : (n, n) array, or n raw objects if there is a ``metric``
    landmarks : int, indices or IDs, optional
        Approximate: measure only the pairs that an embedding from these landmarks suggests, and
        then neighbours of neighbours. The search stays exact where that would save nothing: for a
        precomputed matrix, a graph, or few objects.
    shortlist : int, optional
        The candidates for each object in each of at most 12 rounds, which then run until the
        neighbours stop changing. By default it is 128, or 8 ``n_neighbors`` if that is more, and
        the rounds end once the estimated recall is three standard errors above 0.9. If it never
        is, the search is repeated once with four times as many, and then exactly.
    seed : int
        For the landmarks and the recall's sample.

    Examples
    --------
    >>> result = find_neighbors([[0], [1], [3], [7]], 1, metric="euclidean")
    >>> result.indices.ravel().tolist(), result.distances.ravel().tolist()
    ([1, 0, 1, 2], [1.0, 1.0, 2.0, 4.0])
    """
    data, seed = as_input(data, **options), check_count(seed, "seed", 0)
    job = build_neighbors_job(data, n_neighbors, landmarks, shortlist)
    count = int(n_neighbors)
    source = data.open_lazily(job) if job.is_on_demand else data.open(job).source
    if approximation := _search_approximately(data, source, count, landmarks, shortlist, seed):
        (lists, recall), sample_size = approximation, min(data.n, _RECALL_SAMPLE_SIZE)
    else:
        is_pairwise = isinstance(source, MetricSource) and not _is_geodesic(data)
        lists = (search_triangle if is_pairwise else search_rows)(source, count + 1)
        lists, recall, sample_size = lists.drop_self(np.arange(data.n)), 1.0, 0
    distances = np.maximum(lists.values, 0, dtype=data.dtype)  # validation allows rounding errors
    if data.input_metadata.squared:
        np.sqrt(distances, distances)
    output_backend = source.backend if data.input_metadata.on_device else CpuBackend()
    indices, distances = map(output_backend.asarray, (lists.indices, distances))
    return Neighbors(indices, distances, recall, sample_size, data.ids, source.backend.name)


def build_neighbors_job(
    data: Input, n_neighbors: int, landmarks: Any, shortlist: int | None
) -> Job:
    """Validate the arguments of ``find_neighbors``. The job excludes the embedding's own."""
    n, count = data.n, check_count(n_neighbors, "n_neighbors", 1)
    if count >= n:
        raise InputError(f"n_neighbors is {count:,}, but each object has only {n - 1:,} others")
    description, byte_count = f"finding {count:,} neighbours of {n:,} objects", 48 * n * (count + 1)
    seconds = 0.0
    if data.metric is not None and data.objects is not None:
        seconds = data.metric.estimate_cpu_seconds(data.objects)
    if shortlists := _list_shortlists(data, count, landmarks, shortlist):
        shortlist = shortlists[0]
        description += f" from shortlists of {shortlist:,}"
        byte_count += n * (
            estimate_object_bytes(count, shortlist) + 32 * choose_axis_count(landmarks, data)
        )
        seconds *= min(1, 2 * MAX_ROUNDS * shortlist / n)
    hint, is_on_demand = "lower n_neighbors", data.metric is not None
    return Job(description, byte_count, hint, 2, seconds, is_on_demand=is_on_demand)


def _list_shortlists(data: Input, count: int, landmarks: Any, shortlist: int | None) -> list[int]:
    """The lengths of the shortlists to try, all of which measure fewer pairs than exact search."""
    if landmarks is None:
        if shortlist is not None:
            raise InputError("shortlist is for an approximate search; give landmarks too")
        return []
    choose_axis_count(landmarks, data)
    if shortlist is None:
        first = max(_MIN_SHORTLIST, _SHORTLIST_PER_NEIGHBOR * int(count))
        lengths = [first * factor for factor in _SHORTLIST_FACTORS]
    else:
        lengths = [check_count(shortlist, "shortlist", int(count))]
    if data.metric is None or _is_geodesic(data):
        return []
    max_length = (data.n // 2 - resolve_landmarks(landmarks, data)[0]) // _TYPICAL_ROUNDS
    return [length for length in lengths if length <= max_length]


def _is_geodesic(data: Input) -> bool:
    """One distance in a graph costs as much as its whole row."""
    return data.metric is not None and data.metric.source == "geodesic"


def _search_approximately(
    data: Input, source: Source, count: int, landmarks: Any, shortlist: int | None, seed: int
) -> tuple[NeighborLists, float] | None:
    """The lists and their recall on a sample of objects, or None if the search must be exact."""
    shortlists = _list_shortlists(data, count, landmarks, shortlist)
    if not shortlists or data.metric is None or data.objects is None:
        return None
    embedding = embed(data, choose_axis_count(landmarks, data), landmarks=landmarks, seed=seed)
    sample = np.sort(np.random.default_rng([seed, 1]).permutation(data.n)[:_RECALL_SAMPLE_SIZE])
    exact = search_rows(source.take_submatrix(sample), count + 1).drop_self(sample)
    limits = exact.values[:, -1:] * (1 + 16 * np.finfo(data.dtype).eps)
    pairs = ListedPairs(source.backend, data.metric, data.objects)
    max_entries = _BATCH_ENTRIES[source.backend.name]
    if data.memory_limit is not None:
        max_entries = min(max_entries, source.panel_entries // (4 * get_thread_count()))
    for length in shortlists:
        data.plan(build_neighbors_job(data, count, landmarks, length))
        for lists in iterate_rounds(embedding, pairs, count, length, max_entries):
            recalls = (lists.values[sample] <= limits).mean(1)
            margin = _STANDARD_ERRORS * recalls.std() / np.sqrt(len(sample))
            if shortlist is None and recalls.mean() - margin >= _MIN_RECALL:
                return lists, float(recalls.mean())
    return None if shortlist is None else (lists, float(recalls.mean()))
