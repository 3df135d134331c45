"""Matrices beyond memory: streaming, metrics under a budget, and a cluster on loopback."""

import json
import mmap
import os
import resource
import sys
from contextlib import contextmanager

import numpy as np
import psutil
import pytest
from scipy.sparse.linalg import LinearOperator, eigsh

import gpu_pe
from bench.matrices import make_distances, make_features
from bench.table import format_duration
from bench.timing import Process, scale_size, time_once
from gpu_pe.backends import CpuBackend, choose_backend
from gpu_pe.geometry.pairwise import iterate_distance_blocks
from gpu_pe.metrics import resolve_metric
from gpu_pe.sources.input import Input, Job
from gpu_pe.threads import parallel_map, single_threaded_blas, split_range
from tests.spaces import assert_close, select_largest
from tests.test_cluster import start_local_cluster


def write_matrix_file(path, n):
    metric = resolve_metric("braycurtis")
    x = metric.prepare_objects(make_features("braycurtis", n).astype(np.float32))
    file = np.lib.format.open_memmap(path, "w+", np.float32, (n, n))
    for rows, columns, block in iterate_distance_blocks(metric, x, None, CpuBackend()):
        file[rows, columns] = block
    file.flush()
    return path


@pytest.fixture(scope="module")
def large_file(tmp_path_factory):
    """3.6 GB."""
    path = write_matrix_file(tmp_path_factory.mktemp("scale") / "large.npy", 30_000)
    yield path
    path.unlink()


def evict_page_cache(path):
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def run_arpack_by_panels(matrix, k, release):
    """What a careful user writes for a file that does not fit. It validates nothing."""
    n = len(matrix)

    def product(vector):
        vector, parts = vector - vector.mean(), []
        for panel in np.split(matrix, 10):
            chunks = [panel[rows] for rows in split_range(len(panel), 2**18 // n)]
            parts += parallel_map(lambda chunk: np.square(chunk) @ vector, chunks)
            if release:
                matrix.base.madvise(mmap.MADV_DONTNEED)
        image = np.concatenate(parts)
        return (image.mean() - image) / 2

    with single_threaded_blas:
        return eigsh(LinearOperator((n, n), product, dtype=matrix.dtype), k, tol=1e-5)[0]


@contextmanager
def limit_data_segment(extra_bytes):
    """So many bytes beyond what the process holds, which depends on the races before."""
    size = psutil.Process().memory_info().data + extra_bytes
    before = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


@pytest.mark.parametrize("budget", [None, "500MB"])
def test_file_under_a_data_limit(compare_peers, large_file, budget):
    """With a budget, the file's pages must leave the process's resident set too."""
    matrix, peer = np.load(large_file, "r"), []
    with limit_data_segment(2 * 10**9):
        results = compare_peers(
            "`embed`, a 3.6 GB file, "
            + (f'`memory="{budget}"`' if budget else "2 GB left under a data limit"),
            lambda: gpu_pe.embed(matrix, memory=budget, backend="cpu"),
            {"ARPACK by panels": lambda: peer.append(run_arpack_by_panels(matrix, 10, budget))},
            target=2,
            slow_peers=True,
        )
    assert_close(results.eigenvalues, select_largest(peer[0], 10), 1e-5)


def test_command_under_a_data_limit(add_note, large_file, tmp_path):
    arguments = sys.executable, "-m", "gpu_pe", "embed", large_file, "-o", tmp_path, "--json"
    limited = Process("prlimit", "--data=2000000000", *arguments)
    assert json.loads(limited())["passes"] > 1
    cached = time_once(limited)
    evict_page_cache(large_file)
    add_note(
        "`gpu-pe embed` on that file, under `prlimit --data` of 2 GB, takes "
        f"{format_duration(cached)}, "
        f"and {format_duration(time_once(limited))} if the file is not in the system's cache."
    )


def test_cluster(compare_peers, large_file):
    """Neither worker has the memory for its 1.8 GB of the file. They share this machine's cores."""
    matrix = np.load(large_file, "r")
    with start_local_cluster(2, memory_limit="1.5GB") as client:
        results = compare_peers(
            "`embed`, that file, on a `LocalCluster` of two workers",
            lambda: gpu_pe.embed(matrix, client=client, backend="cpu"),
            {},
        )
    assert_close(results.eigenvalues, gpu_pe.embed(matrix, backend="cpu").eigenvalues, 1e-6)


@pytest.mark.parametrize("budget", ["600MB", "200MB"])
def test_metric_under_a_budget(compare_peers, budget):
    x = make_features("cityblock", 13_000).astype(np.float32)
    options = {"metric": "cityblock", "memory": budget, "backend": "cpu"}
    residency = Input(x, **options).plan(Job("a benchmark", 30 * 10**6)).residency
    job = f'`embed`, city-block, 13,000 x 32, `memory="{budget}"`: {residency}'
    compare_peers(job, lambda: gpu_pe.embed(x, **options), {})


@pytest.mark.cuda
@pytest.mark.parametrize("symmetric", [True, False])
def test_streaming_rate(compare_peers, symmetric):
    import cupy
    import cupyx

    backend, matrix = (
        choose_backend("cuda"),
        make_distances("cityblock", 40_000, "f4", "cuda").get(),
    )
    n, budget = len(matrix), scale_size(1_500_000_000, 280_000)
    source_input, job = Input(matrix, memory=budget, backend="cuda"), Job("a benchmark")
    plan, validated = source_input.plan(job), source_input.open(job)
    block = backend.asarray(np.random.default_rng(0).normal(size=(16, n)), np.float32)
    panels = [rows for rows in split_range(n, plan.panel_rows) if rows.start >= plan.kept_rows]
    moved = sum(matrix[rows, rows.start * symmetric :].nbytes for rows in panels)
    pinned, copy = cupyx.empty_pinned(moved, np.uint8), cupy.empty(moved, np.uint8)
    compare_peers(
        f"A pass over {'one triangle' if symmetric else 'the rows'} from the host, n = {n:,}",
        lambda: validated.source.multiply_squared(block, validated.scaling, 0.0, symmetric),
        {"a pinned copy of as many bytes": lambda: copy.set(pinned)},
        target=0.8,
    )
