"""Matrices that are read or computed a panel at a time give the resident matrix's results."""

import functools
import json
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest

import gpu_pe
from gpu_pe.arrays import to_host
from gpu_pe.backends import choose_backend
from gpu_pe.backends.cpu import CpuBackend
from gpu_pe.backends.cpu.pairwise import compute_pairwise
from gpu_pe.backends.scaling import DistanceScaling
from gpu_pe.errors import InputError
from gpu_pe.metrics import resolve_metric
from gpu_pe.sources.computed import MetricSource
from gpu_pe.sources.input import Input
from gpu_pe.sources.plan import BAND_ROWS, Job, MemoryBudget, Plan
from gpu_pe.sources.storage import MappedStore, TriangleStore, create_store
from gpu_pe.sources.streamed import StreamedSource
from gpu_pe.threads import single_threaded_blas, split_range
from tests.sources import (
    assert_analyses_agree,
    assert_source_equals,
    force_jit,
    trace_memory,
)
from tests.spaces import (
    assert_close,
    compute_commonality,
    compute_cycle_eigenvalues,
    make_cityblock,
    make_points,
    select_largest,
)

JOB = Job("a test")


def save_and_map(directory, values):
    np.save(directory / "d.npy", values)
    return np.load(directory / "d.npy", "r")


def apply_residency(source, residency, height, kept=0):
    budget = MemoryBudget(source.backend.name)
    return source.apply_plan(
        Plan(JOB, source.describe_matrix(), budget, residency, height, kept, 0)
    )


def make_streamed_source(values, backend, height, kept=0):
    source = StreamedSource(create_store(values), choose_backend(backend))
    return apply_residency(source, "streamed", height, kept)


@pytest.mark.parametrize(("dtype", "order"), [("f8", "C"), ("f2", "F"), (">f4", "C"), ("u2", "C")])
def test_a_file_of_any_dtype_and_order(backend, tmp_path, dtype, order):
    values = np.asarray(100 * make_cityblock(61), dtype, order)
    source = make_streamed_source(save_and_map(tmp_path, values), backend, 25, 25)
    assert isinstance(source.store, MappedStore)
    assert_source_equals(source, values, 1e-6)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("kept", [0, 1])
def test_the_product_reads_one_triangle(backend, dtype, kept, monkeypatch):
    force_jit(monkeypatch)
    band, n = BAND_ROWS[backend], 531 if backend == "cuda" else 1307
    values = make_cityblock(n).astype(dtype)
    source = make_streamed_source(values, backend, band, kept * band)
    scaling = DistanceScaling.from_largest(values.max(), False)
    block = np.random.default_rng(0).normal(size=(3, n)).astype(dtype)
    sizes, read = [], source.store.read_block
    monkeypatch.setattr(
        source.store, "read_block", lambda *ij: sizes.append(read(*ij).size) or read(*ij)
    )
    product = source.multiply_squared(source.backend.asarray(block), scaling, 0.25, True)
    assert_close(
        product, block @ (scaling.compute_squares(values) - 0.25), 5e-6 if dtype == "f4" else 1e-13
    )
    assert 0 < sum(sizes) <= (n - kept * band) * (n + band) / 2


@pytest.mark.parametrize("n", [70, 1100, 9001])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_panel_statistics_equal_a_plain_loop(backend, n, dtype, monkeypatch):
    if n == 1100:
        force_jit(monkeypatch)
    random, compute_backend = np.random.default_rng(1), choose_backend(backend)
    values, keys = random.normal(size=(5, n + 3)).astype(dtype), random.bit_generator.random_raw(n)
    values[1], values[2], values[3, :9] = abs(values[1]), -abs(values[2]), -0.0
    panel, values = compute_backend.asarray(values)[:, 3:], values[:, 3:].astype(np.float64) + 0.0
    totals, hashes = map(
        to_host,
        compute_backend.compute_panel_statistics(
            panel, 9, DistanceScaling(), compute_backend.asarray(keys)
        ),
    )
    extremes = values.max(1, initial=0), values.min(1, initial=0)
    np.testing.assert_allclose(totals, [(values**2).sum(1), (values**4).sum(1), *extremes], 1e-13)
    for i, (row, result) in enumerate(zip(values.view(np.uint64).tolist(), hashes, strict=True), 9):
        terms = (((j > i) - (j < i)) * int(keys[j]) * (b ^ b >> 32) for j, b in enumerate(row))
        assert result == sum(terms) % 2**64


def test_any_asymmetry_is_measured_exactly(backend):
    random = np.random.default_rng(2)
    for _ in range(10):
        values, (i, j) = make_cityblock(40), random.choice(40, 2, replace=False)
        values[i, j] = np.nextafter(values[i, j], 99)
        result = (
            make_streamed_source(values, backend, 9)
            .compute_row_statistics(DistanceScaling())
            .asymmetry
        )
        assert result == values[i, j] - values[j, i] > 0
    circulant = np.subtract.outer(np.arange(40.0), np.arange(40)) % 40  # equal sums both ways
    assert (
        make_streamed_source(circulant, backend, 9)
        .compute_row_statistics(DistanceScaling())
        .asymmetry
        == 38
    )


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    ("cell", "value", "message"),
    [
        ((57, 3), 99, r"symmetric.*D\[57, 3\] = 99"),
        ((57, 3), np.nan, r"NaN: D\[57, 3\]"),
        ((3, 57), np.inf, r"infinite: D\[3, 57\]"),
        ((57, 3), -1, r"negative.*D\[57, 3\]"),
        ((58, 58), 1, r"diagonal.*D\[58, 58\]"),
    ],
)
def test_invalid_entries_are_named(backend, tmp_path, order, cell, value, message):
    values = np.asarray(make_cityblock(60), order=order)
    values[cell] = value
    distance_input = Input(save_and_map(tmp_path, values), memory=20_000, backend=backend)
    assert distance_input.plan(JOB).residency == "streamed"
    with pytest.raises(InputError, match=message):
        distance_input.open(JOB)


def test_changes_to_a_copy_on_write_map_are_kept(tmp_path):
    save_and_map(tmp_path, make_cityblock(200))
    values = np.load(tmp_path / "d.npy", "c")
    values *= 2
    assert_source_equals(make_streamed_source(values, "cpu", 30), 2 * make_cityblock(200))


def test_a_view_of_a_file(tmp_path):
    whole = save_and_map(tmp_path, make_cityblock(200))
    for view in whole[7:190, 7:190], whole[::2, ::2], whole[::-1, ::-1]:
        assert_source_equals(make_streamed_source(view, "cpu", 30), np.array(view))


@pytest.mark.parametrize("order", "CF")
def test_landmarks_read_rows_of_a_file_and_name_invalid_entries(tmp_path, order):
    values = np.asarray(make_cityblock(50), order=order)
    whole = gpu_pe.embed(values, 2, landmarks=6)
    indices = whole.landmarks.indices
    other = np.setdiff1d(range(50), indices)[-1]
    cell = (indices[2], other) if order == "C" else (other, indices[2])
    result = gpu_pe.embed(save_and_map(tmp_path, values), 2, landmarks=6)
    assert_close(result.coordinates, whole.coordinates, 1e-12)
    values[cell] = np.nan
    with pytest.raises(InputError, match=rf"NaN: D\[{cell[0]}, {cell[1]}\]"):
        gpu_pe.embed(save_and_map(tmp_path, values), 2, landmarks=6)


@pytest.mark.parametrize("memory", [None, 20_000])
def test_a_masked_chunk_is_missing_not_a_number(memory):
    values = np.ma.masked_array(make_cityblock(60))
    values[57, 3] = np.ma.masked
    chunks = pytest.importorskip("dask.array").from_array(values, 30, asarray=False)
    with pytest.raises(InputError, match=r"NaN: D\[57, 3\]"):
        Input(chunks, memory=memory, backend="cpu").open(JOB)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells which file is mapped")
def test_has_path_is_false_after_the_file_is_replaced(tmp_path):
    store = create_store(save_and_map(tmp_path, make_cityblock(9)))
    assert store.has_path
    (tmp_path / "d.npy").rename(tmp_path / "old.npy")
    save_and_map(tmp_path, make_cityblock(9))
    assert not store.has_path


def test_an_unpickled_store_rejects_a_modified_file(tmp_path):
    pickled = pickle.dumps(create_store(save_and_map(tmp_path, make_cityblock(9))))
    save_and_map(tmp_path, 2 * make_cityblock(9))
    with pytest.raises(InputError, match=r"other contents in .*d\.npy"):
        StreamedSource(pickle.loads(pickled), CpuBackend())


@pytest.fixture
def small_panels(monkeypatch):
    """For the jobs that have no plan."""
    force_jit(monkeypatch)
    monkeypatch.setattr("gpu_pe.sources.streamed._UNPLANNED_ENTRIES", 2000)
    monkeypatch.setattr("gpu_pe.sources.streamed.PANEL_ENTRIES", {"cpu": 2000, "cuda": 2000})


@pytest.mark.usefixtures("small_panels")
@pytest.mark.parametrize("landmarks", [None, 40])
@pytest.mark.parametrize(("dtype", "order"), [("f8", "F"), (">f8", "C")])
def test_new_rows_are_not_copied_whole(backend, tmp_path, dtype, order, landmarks):
    model = gpu_pe.embed(make_cityblock(60), 2, landmarks=landmarks, backend="cpu")
    copies = 100 if backend == "cpu" else 20
    values = np.tile(make_cityblock(60), (copies, 1)).astype(dtype, order)
    new = save_and_map(tmp_path, values)
    result, peak = trace_memory(lambda: model.project(new, backend=backend), backend)
    assert_close(result.coordinates, np.tile(model.coordinates, (copies, 1)), 1e-10)
    workspace_bytes = 100_000 if backend == "cuda" else 0  # of the product kernel and the model
    assert 0 < peak < values.nbytes / 4 + workspace_bytes
    column = model.landmarks.indices[-1] if landmarks else 59
    values[111, column] = -1
    with pytest.raises(InputError, match=rf"negative.*D\[111, {column}\]"):
        model.project(values, backend=backend)


@pytest.mark.usefixtures("small_panels")
@pytest.mark.parametrize(("dtype", "order"), [("f8", "F"), (">f8", "C")])
def test_a_commonality_is_recentred_by_panels(backend, tmp_path, dtype, order):
    n = 400 if backend == "cpu" else 200
    values = compute_commonality(make_cityblock(n)).astype(dtype, order)
    data = save_and_map(tmp_path, values)
    result, peak = trace_memory(lambda: gpu_pe.recenter(data, 3, backend=backend), backend)
    assert_close(result, compute_commonality(make_cityblock(n), np.eye(n)[3]), 1e-12)
    assert 0 < peak < 1.8 * values.nbytes
    values[57, 3] = np.nan
    with pytest.raises(InputError, match=r"NaN: K\[57, 3\]"):
        gpu_pe.recenter(values, backend=backend)


@pytest.mark.cuda
def test_an_array_on_the_gpu_is_converted_by_panels():
    values = (10 * make_cityblock(40)).astype(np.int32)
    assert_source_equals(
        make_streamed_source(choose_backend("cuda").asarray(values), "cuda", 15), values
    )


@pytest.mark.cuda
def test_panels_of_many_transfers_arrive_in_order(monkeypatch):
    monkeypatch.setattr("gpu_pe.backends.cuda.transfers.UPLOAD_CHUNK_BYTES", 1000)
    assert_close(
        make_streamed_source(make_cityblock(90), "cuda", 11).read_matrix(), make_cityblock(90), 0
    )


@pytest.mark.parametrize("residency", ["resident", "triangle", "recomputed"])
def test_a_metric_source_equals_its_matrix(backend, residency):
    n = 14 if backend == "cuda" else 90
    metric, x = resolve_metric("cityblock"), make_points(n)
    source = MetricSource(metric, metric.prepare_objects(x), None, choose_backend(backend))
    if backend == "cuda":  # simulated Numba kernels are slow
        assert_close(
            apply_residency(source, residency, 5, 5).read_matrix(), make_cityblock(n), 1e-14
        )
    else:
        assert_source_equals(apply_residency(source, residency, 20), make_cityblock(n))


def test_an_expensive_metric_is_computed_once(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    x, pairs = np.random.default_rng(0).normal(size=(2000, 4)), []
    expected = gpu_pe.embed(x, 4, metric="dtw", backend="cpu")

    def count_pairs(self, metric, a, b):
        pairs.append(len(a) * (len(a) / 2 if b is None else len(b)))
        return compute_pairwise(self, metric, a, b)

    monkeypatch.setattr(CpuBackend, "compute_pairwise", count_pairs)
    result = gpu_pe.embed(x, 4, metric="dtw", backend="cpu", memory="30MB")
    assert_close(result.coordinates, expected.coordinates, 1e-7)
    assert len(pairs) > 1
    assert sum(pairs) == 2000**2 / 2


def test_a_triangle_gives_views_of_its_bands():
    values = make_cityblock(10)
    store = TriangleStore(split_range(10, 4), 10, values.dtype, CpuBackend())
    store.write_rows(slice(0, 10), values)
    assert np.shares_memory(store.read_block(range(4, 8), range(4, 10)), store.bands[1][1])
    assert_close(store.read_block(range(10), range(10)), values, 0)


def test_an_undefined_pair_is_named_in_a_panel(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    x = abs(make_points(1000))
    x[[7, 950]] = 0
    with pytest.raises(InputError, match="object 7 and object 950"):
        Input(x, metric="braycurtis", memory="4MB", backend="cpu").open(JOB)


@functools.cache
def make_oversized_matrix():
    """For a budget of 9 MB: distances, and the eigenvalues of their commonality."""
    values = make_cityblock(1100)
    with single_threaded_blas:
        return values, np.linalg.eigvalsh(compute_commonality(values))


@pytest.mark.parametrize("kind", ["file", "chunks", "metric"])
def test_every_job_works_on_a_stream(tmp_path, kind, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")  # each thread takes a part of the budget
    (values, spectrum), options = make_oversized_matrix(), {"memory": "9MB", "backend": "cpu"}
    data = save_and_map(tmp_path, values)
    if kind == "chunks":
        data = pytest.importorskip("dask.array").from_array(values, 400, name=False)
    if kind == "metric":
        data, options["metric"] = make_points(len(values)), "cityblock"
    assert Input(data, **options).plan(JOB).kept_rows < len(values)
    assert_close(gpu_pe.embed(data, 6, **options).eigenvalues, select_largest(spectrum, 6), 1e-10)
    for extra_options in {"center": 5}, {"landmarks": 40}:
        result, whole = (
            gpu_pe.embed(data, 3, **extra_options, **options),
            gpu_pe.embed(values, 3, **extra_options),
        )
        assert_close(result.coordinates, whole.coordinates, 1e-7)
    assert_analyses_agree(data, values, **options)


def test_streamed_similarities(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    x, options = make_points(1100), {"similarities": True, "memory": "9MB", "backend": "cpu"}
    data, expected = save_and_map(tmp_path, x @ x.T), np.linalg.svdvals(x - x.mean(0)) ** 2
    for landmarks in None, 40:
        assert_close(
            gpu_pe.embed(data, 5, landmarks=landmarks, **options).eigenvalues, expected, 1e-9
        )


def test_an_embedding_streams_to_the_gpu(backend):
    values = make_cityblock(300).astype(np.float32)
    distances = Input(values.astype(">f4"), memory=250_000, backend=backend).open(JOB)
    assert isinstance(distances.source, StreamedSource)
    terms = distances.backend.asarray(distances.row_means - distances.mean / 2)
    centered = distances.source.double_center(
        distances.scaling, terms, distances.unit / 2, np.float64
    )
    assert_close(centered, compute_commonality(values), 1e-12)


@pytest.mark.skipif(not shutil.which("prlimit"), reason="needs prlimit")
def test_a_file_larger_than_the_data_limit(tmp_path):
    n, path = 13_000, tmp_path / "cycle.npy"
    file = np.lib.format.open_memmap(path, "w+", np.float32, (n, n))
    row = np.minimum(np.arange(n), n - np.arange(n)).astype(np.float32)
    file[:] = np.lib.stride_tricks.sliding_window_view(np.tile(row, 2), n)[n:0:-1]
    limit = "prlimit", "--data=600000000", "env", "OMP_NUM_THREADS=2", "OPENBLAS_NUM_THREADS=1"
    command = sys.executable, "-m", "gpu_pe", "embed", path, "-o", tmp_path, "--backend", "cpu"
    run = subprocess.run([*limit, *command, "--json"], capture_output=True, text=True)
    path.unlink()
    assert run.returncode == 0, run.stderr
    assert_close(
        json.loads(run.stdout)["eigenvalues"],
        select_largest(compute_cycle_eigenvalues(n), 10),
        1e-5,
    )
