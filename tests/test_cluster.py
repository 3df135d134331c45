"""A real Dask cluster on loopback gives one machine's results, also when a worker dies."""

import json
import os
import signal
import socket
import sys
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pandas as pd
import pytest

import gpu_pe
from gpu_pe.backends import CpuBackend
from gpu_pe.cli.main import main
from gpu_pe.errors import BackendError, InputError, TooLargeError
from gpu_pe.sources.distributed.source import DistributedSource
from gpu_pe.sources.distributed.tasks import Shard, run_on_shard
from gpu_pe.sources.input import Input, Job
from gpu_pe.sources.resident import ResidentSource
from tests.sources import assert_analyses_agree, assert_source_equals, open_chunked_array
from tests.spaces import assert_close, make_cityblock, make_points

dask = pytest.importorskip("dask")
distributed = pytest.importorskip("distributed")
da = pytest.importorskip("dask.array")

JOB = Job("a test")
KINDS = "array", "file", "chunks", "metric", "function"


@contextmanager
def start_local_cluster(workers, **options):
    address = {"host": "127.0.0.1", "scheduler_port": 0, "dashboard_address": None}
    quiet = {"silence_logs": 60, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    options = {"n_workers": workers, "threads_per_worker": 1, "memory_limit": "2GB"} | options
    with (
        mock.patch.dict(os.environ),  # a nanny sets OMP_NUM_THREADS in this process too
        # Or a nanny is closed for good if, 15 s after a death, it happens to have no worker.
        dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"}),
        distributed.LocalCluster(**address, **quiet, **options) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def client():
    with start_local_cluster(2) as client:
        yield client


def sum_absolute_differences(a, b):
    total = 0.0
    for i in range(len(a)):
        total += abs(a[i] - b[i])
    return total


def make_input(kind, n, directory, values=None):
    """The data in one of its forms, and the options that go with it."""
    values = make_cityblock(n) if values is None else values
    if kind == "metric":
        return make_points(n), {"metric": "cityblock"}
    if kind == "function":  # counts as costly
        return make_points(n), {"metric": sum_absolute_differences}
    if kind == "file":
        np.save(directory / "d.npy", values)
        return np.load(directory / "d.npy", "r"), {}
    return da.from_array(values, (n // 3, n // 2)) if kind == "chunks" else values, {}


@pytest.mark.parametrize("kind", KINDS)
def test_a_distributed_source_equals_the_array(client, tmp_path, kind):
    data, options = make_input(kind, 101, tmp_path)
    source = Input(data, client=client, backend="cpu", **options).open(JOB).source
    assert isinstance(source, DistributedSource)
    assert_source_equals(source, make_cityblock(101))
    assert len(set().union(*client.who_has(source._shards).values())) == 2


@pytest.mark.parametrize("kind", KINDS[:4])
def test_embeddings_equal_one_machines(client, tmp_path, kind):
    data, options = make_input(kind, 1025, tmp_path)
    for extra_options in {}, {"landmarks": 30}:
        expected = gpu_pe.embed(make_cityblock(1025), 4, backend="cpu", **extra_options)
        result = gpu_pe.embed(data, 4, client=client, backend="cpu", **options, **extra_options)
        assert_close(result.eigenvalues, expected.eigenvalues, 1e-12)
        assert_close(result.coordinates, expected.coordinates, 1e-9)


@pytest.mark.parametrize("kind", KINDS[:4])
def test_analyses_equal_one_machines(client, tmp_path, kind):
    data, options = make_input(kind, 150, tmp_path)
    assert_analyses_agree(data, make_cityblock(150), client=client, backend="cpu", **options)


@pytest.mark.parametrize("library", ["h5py", "zarr"])
def test_workers_open_a_chunked_array_by_its_path(client, tmp_path, library):
    data = open_chunked_array(library, tmp_path, make_cityblock(41))
    source = Input(data, client=client, backend="cpu").open(JOB).source
    assert not source._source.is_sent_by_value
    assert_close(source.read_matrix(), make_cityblock(41), 0)


def test_pairwise_distances_are_computed_on_the_workers(client):
    frame = pd.DataFrame(make_points(31), np.arange(100, 131))
    with distributed.get_task_stream(client) as stream:
        result = gpu_pe.pairwise_distances(frame, metric="cityblock", client=client)
    assert sum(task["key"].startswith("compute_block") for task in stream.data) == 3
    assert_close(result, make_cityblock(31), 1e-14)
    np.testing.assert_array_equal(result, result.T)
    assert result.axis_ids == (tuple(map(str, frame.index)),) * 2
    result = gpu_pe.pairwise_distances(frame[:5], frame, metric="cityblock", client=client)
    assert_close(result, make_cityblock(31)[:5], 1e-14)


@pytest.mark.parametrize("metric", ["precomputed", "cityblock"])
def test_queries_are_measured_on_the_workers(client, metric):
    values = make_cityblock(20)
    data = pd.DataFrame(values if metric == "precomputed" else make_points(20))
    reference = gpu_pe.embed(data, 2, metric=metric).projector.reference
    queries = data.iloc[:7, ::-1].rename(columns=str) if metric == "precomputed" else data[:7]
    source = reference.compute_query_distances(queries, None, "cpu", client).source
    assert isinstance(source, DistributedSource)
    assert_close(source.read_matrix(), values[:7], 1e-14)


def test_workers_without_numba_cuda_compute_a_metric_on_the_cpu(client):
    def hide_numba_cuda(dask_worker):
        dask_worker.patch = mock.patch.multiple(
            "gpu_pe.backends",
            get_cuda_unavailable_reason=lambda: None,
            get_numba_cuda_unavailable_reason=lambda: "it is absent",
        )
        dask_worker.patch.start()

    job, options = Job("a test", other_cpu_seconds=0.5), {"metric": "dtw", "client": client}
    client.run(hide_numba_cuda)
    try:
        assert Input(make_points(20), **options).plan(job).budget.backend == "cpu"
        with pytest.raises(BackendError, match="it is absent"):
            Input(make_points(20), backend="cuda", **options).plan(job)
    finally:
        client.run(lambda dask_worker: dask_worker.patch.stop())


def test_a_pass_transfers_only_vectors(client):
    def get_transferred_bytes():
        totals = client.run(lambda dask_worker: dask_worker.transfer_outgoing_bytes_total)
        return sum(totals.values())

    distances = Input(make_cityblock(1000), client=client, backend="cpu").open(JOB)
    block, before = np.ones((8, 1000)), get_transferred_bytes()
    for _ in range(3):
        distances.multiply(block)
    assert 0 < get_transferred_bytes() - before < 3 * 4 * block.nbytes


def test_an_expensive_metric_is_computed_once(client):
    with distributed.get_task_stream(client) as stream:
        result = gpu_pe.embed(make_points(40), metric="dtw", client=client)
    assert sum(task["key"].startswith("compute_block") for task in stream.data) == 3
    assert_close(result.eigenvalues, gpu_pe.embed(make_points(40), metric="dtw").eigenvalues, 1e-12)


def test_similarities(client):
    x = make_points(40)
    result = gpu_pe.embed(x @ x.T, similarities=True, client=client)
    assert_close(result.eigenvalues, np.linalg.svdvals(x - x.mean(0)) ** 2, 1e-12)


@pytest.mark.parametrize("kind", KINDS[:3])
def test_asymmetry_across_workers(client, tmp_path, kind):
    values = make_cityblock(60)
    values[55, 2] += 1e-13
    distances = Input(make_input(kind, 60, tmp_path, values)[0], client=client).open(JOB)
    assert distances.rounding == (values[55, 2] - values[2, 55]) * distances.scaling.scale
    values[55, 2] = 99
    with pytest.raises(InputError, match=r"symmetric.*D\[55, 2\] = 99"):
        Input(make_input(kind, 60, tmp_path, values)[0], client=client).open(JOB)


def test_a_workers_error_keeps_its_message(client):
    x = abs(make_points(50))
    x[[4, 45]] = 0
    with pytest.raises(InputError, match=r"object 45? and object 45? is undefined"):
        gpu_pe.embed(x, metric="braycurtis", client=client)


def test_a_file_replaced_or_deleted_since_it_was_mapped(client, tmp_path):
    (data, _), other = make_input("file", 30, tmp_path), make_cityblock(30)
    other[5, 9] = other[9, 5] = 20
    np.save(tmp_path / "other.npy", other)
    (tmp_path / "other.npy").replace(tmp_path / "d.npy")
    if sys.platform == "linux":
        assert_source_equals(
            Input(data, client=client, backend="cpu").open(JOB).source, make_cityblock(30)
        )
    (tmp_path / "d.npy").unlink()
    assert_source_equals(
        Input(data, client=client, backend="cpu").open(JOB).source, make_cityblock(30)
    )


def test_a_file_unreadable_by_a_worker_is_rejected(client, tmp_path, monkeypatch):
    data, _ = make_input("file", 30, tmp_path)
    (tmp_path / "d.npy").unlink()
    monkeypatch.setattr("gpu_pe.sources.storage.MappedStore.has_path", True)  # but only here
    with pytest.raises(InputError, match=r"a worker cannot read .*d\.npy.*same path"):
        gpu_pe.embed(data, client=client)


def test_a_worker_does_not_copy_a_scattered_submatrix():
    shard, row_indices = (
        Shard(ResidentSource(make_cityblock(30), CpuBackend()), 0),
        np.arange(0, 30, 2),
    )
    submatrix = run_on_shard(
        (lambda submatrix, rows: submatrix, row_indices), shard, range(15), row_indices
    )
    assert not isinstance(submatrix, ResidentSource)
    assert_close(submatrix.read_matrix(), make_cityblock(30)[::2, ::2], 0)


def test_more_workers_than_rows(client):
    assert gpu_pe.embed([[0.0]], client=client).coordinates.shape == (1, 0)


def test_a_job_exceeding_available_memory_is_rejected_early(client):
    with pytest.raises(TooLargeError, match=r"of a worker's memory.*add workers"):
        gpu_pe.embed(da.zeros((100_000, 100_000), dtype="f4"), client=client, backend="cpu")
    with pytest.raises(TooLargeError, match="landmarks"):
        gpu_pe.embed(np.zeros((100_000, 3)), metric="dtw", client=client, backend="cpu")
    with pytest.raises(InputError, match="client must be"):
        gpu_pe.embed(make_cityblock(5), client="somewhere")


def test_the_embed_command_uses_a_scheduler(client, tmp_path, capsys):
    make_input("file", 80, tmp_path)
    command = ["embed", str(tmp_path / "d.npy"), "-o", str(tmp_path / "out"), "--json"]
    command += ["--scheduler", client.scheduler.address]
    assert main([*command, "--dry-run"]) == 0
    assert json.loads(capsys.readouterr().out)["workers"] == 2
    assert main(command) == 0
    result = json.loads(capsys.readouterr().out)["eigenvalues"]
    assert_close(result, gpu_pe.embed(make_cityblock(80)).eigenvalues, 1e-12)


def test_an_unreachable_scheduler(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("gpu_pe.sources.distributed.cluster._CONNECT_SECONDS", 0.2)
    make_input("file", 5, tmp_path)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{silent.getsockname()[1]}"
        command = ["embed", str(tmp_path / "d.npy"), "-o", str(tmp_path / "out")]
        assert main([*command, "--scheduler", address]) == 1
    assert "cannot reach a Dask scheduler" in capsys.readouterr().err


def test_a_cluster_with_no_workers():
    with start_local_cluster(0) as client, pytest.raises(BackendError, match="no workers"):
        gpu_pe.embed(make_cityblock(5), client=client)


@pytest.mark.cuda
@pytest.mark.parametrize("caller_has_gpu", [True, False])
def test_workers_with_gpus(tmp_path, monkeypatch, caller_has_gpu):
    if not caller_has_gpu:
        monkeypatch.setattr(
            "gpu_pe.sources.distributed.source.get_cuda_unavailable_reason", lambda: "none here"
        )
    with start_local_cluster(2) as client:
        distances = Input(make_input("file", 41, tmp_path)[0], client=client, backend="cuda").open(
            JOB
        )
        assert distances.backend.name == ("cuda" if caller_has_gpu else "cpu")
        assert_source_equals(distances.source, make_cityblock(41))
        assert_analyses_agree(make_cityblock(41), make_cityblock(41), client=client, backend="cuda")


def test_a_worker_killed_in_mid_run(client, tmp_path, monkeypatch):
    """One death, in a pass of an embedding, takes rows from a source of every other kind too."""
    inputs = [make_input(kind, 101, tmp_path) for kind in KINDS]
    other_distances = [
        Input(data, client=client, backend="cpu", **extra_options).open(JOB)
        for data, extra_options in inputs
    ]
    (worker_address, pid), passes, gather = min(client.run(os.getpid).items()), [], client.gather

    def gather_and_kill(futures):
        passes.append(len(futures))
        if len(passes) == 4:  # its tasks are out, and their results not yet in
            os.kill(pid, signal.SIGKILL)
        return gather(futures)

    monkeypatch.setattr(client, "gather", gather_and_kill)
    result = gpu_pe.embed(make_cityblock(1100), 4, client=client, backend="cpu")
    assert len(passes) > 5
    assert_close(result.coordinates, gpu_pe.embed(make_cityblock(1100), 4).coordinates, 1e-9)
    for distances in other_distances:
        assert_close(distances.source.read_matrix(), make_cityblock(101), 1e-12)
    assert worker_address not in client.nthreads()
    client.wait_for_workers(2, timeout=300)  # its nanny replaces it, for any later test
