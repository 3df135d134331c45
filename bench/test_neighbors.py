"""Exact neighbours beside scikit-learn's, and approximate ones beside our exact search."""

import time
from functools import partial

import numpy as np
import pytest

import gpu_pe
from bench.matrices import make_distances, make_features
from bench.timing import scale_size
from gpu_pe.analysis.neighbors import find_neighbors
from tests.test_neighbors import make_series

SAMPLE_ROWS = 500


def make_peer(data, metric):
    from sklearn.neighbors import NearestNeighbors

    search = NearestNeighbors(n_neighbors=10, metric=metric, algorithm="brute", n_jobs=-1)
    return {"scikit-learn": lambda: search.fit(data).kneighbors()}


def test_exact_from_a_matrix(compare_peers):
    matrix = make_distances("braycurtis", 4000, "float32")
    ours = partial(find_neighbors, matrix, 10, backend="cpu")
    job = f"10 neighbours from a matrix, n = {len(matrix):,}"
    compare_peers(job, ours, make_peer(matrix, "precomputed"), target=2)


def test_exact_from_a_metric(compare_peers):
    x = make_features("braycurtis", scale_size(3000))
    ours = partial(find_neighbors, x, 10, metric="braycurtis", backend="cpu")
    job = f"10 neighbours by Bray-Curtis, {len(x):,} x {x.shape[1]}"
    compare_peers(job, ours, make_peer(x, "braycurtis"), target=2, slow_peers=True)


@pytest.mark.parametrize(("n", "length"), [(8000, 32), (20_000, 64), (100_000, 32)])
def test_dtw_from_landmarks(add_note, backend, n, length):
    """The exact search is timed on some rows, and scaled to the n^2 / 2 pairs that it computes.

    On the CPU, times are sums over the threads.
    """
    series = make_series(scale_size(n, 60), scale_size(length, 6))
    options = {"metric": "dtw", "backend": backend}
    find_neighbors(series[:60], 2, landmarks=4, shortlist=4, **options)  # compiles
    clock = time.process_time if backend == "cpu" else time.perf_counter
    start = clock()
    result = find_neighbors(series, 10, landmarks=scale_size(200, 8), **options)
    seconds, sample = clock() - start, series[:SAMPLE_ROWS]
    start = clock()
    distances = gpu_pe.pairwise_distances(sample, series, **options)
    exact_seconds = (clock() - start) * len(series) / len(sample) / 2
    limits = np.partition(distances, 10)[:, 10:11] * (1 + 1e-12)
    recall = (result.distances[:SAMPLE_ROWS] <= limits).mean()
    add_note(
        f"10 DTW neighbours of {len(series):,} series of {length} steps: {seconds:.1f} s, "
        f"with a recall of {recall:.3f} on {len(sample)} rows (reported: {result.recall:.3f}). "
        f"Scaled from those rows, the exact search's distances take {exact_seconds:.1f} s: "
        f"{exact_seconds / seconds:.1f}x as long (target at n = 100,000: 20x)."
    )
    assert recall >= 0.9
