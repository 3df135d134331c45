"""How many entries a job loads or computes: the shared first pass and the device triangle."""

import numpy as np
import pytest

import gpu_pe
from gpu_pe.backends import choose_backend
from gpu_pe.errors import BackendError, InputError
from gpu_pe.geometry.embed import build_embedding_job
from gpu_pe.metrics import resolve_metric
from gpu_pe.sources import plan as planning
from gpu_pe.sources.computed import MetricSource
from gpu_pe.sources.input import Input, Job
from gpu_pe.sources.storage import Store
from tests.spaces import assert_close, make_cityblock, make_points

JOB = Job("a test")


def make_block(backend, n, dtype=np.float64):
    return backend.asarray(np.random.default_rng(0).normal(size=(2, n)), dtype)


def multiply_reference(values, distances, shift):
    block = make_block(choose_backend("cpu"), len(values))
    return block @ (values.astype(np.float64) ** 2 / distances.unit - shift)


@pytest.mark.parametrize("memory", [400_000, 3_200_000])  # unaligned and aligned panels
def test_a_streamed_matrix_is_read_once_for_validation_and_the_product(monkeypatch, memory):
    values, sizes, read = make_cityblock(500), [], Store.read_block
    monkeypatch.setattr(
        Store, "read_block", lambda *args: sizes.append(read(*args).size) or read(*args)
    )
    distance_input = Input(values, memory=memory, backend="cpu")
    monkeypatch.setattr("gpu_pe.sources.resident.can_read_in_place", lambda *args: False)
    assert distance_input.plan(JOB).residency == "streamed"
    distances = distance_input.open(JOB, lambda backend: make_block(backend, 500))
    assert sum(sizes) == values.size + 3 * 500  # three rows estimate the scale
    expected = multiply_reference(values, distances, distances.first_shift)
    assert_close(distances.first_product, expected, 1e-12)


@pytest.mark.parametrize("value", [np.nan, np.inf, -1, 99, 1e300])
def test_the_shared_pass_raises_the_same_error(backend, value):
    values, messages = make_cityblock(60).astype(">f8"), []
    values[57, 3] = value
    for make_first_block in None, lambda backend: make_block(backend, 60):
        with pytest.raises(InputError) as error:
            Input(values, memory=20_000, backend=backend).open(JOB, make_first_block)
        messages.append(str(error.value))
    assert messages[0] == messages[1]


def test_a_recomputed_metric_shares_the_pass_and_names_the_first_undefined_pair(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    x, options = abs(make_points(1000)), {"metric": "braycurtis", "memory": "4MB", "backend": "cpu"}
    distances = Input(x, **options).open(JOB, lambda backend: make_block(backend, 1000))
    assert isinstance(distances.source, MetricSource)
    values = gpu_pe.pairwise_distances(x, metric="braycurtis")
    expected = multiply_reference(values, distances, distances.first_shift)
    assert_close(distances.first_product, expected, 1e-12)
    x[[7, 20, 334]] = 0  # row 334 is in the sample
    with pytest.raises(InputError, match="object 7 and object 20"):
        Input(x, **options).open(JOB, lambda backend: make_block(backend, 1000))


@pytest.fixture
def uploaded_entries(monkeypatch):
    """The size of each streamed panel. The plan ignores panel buffers, so that n can be small."""
    from gpu_pe.backends.cuda.transfers import Uploader

    sizes, start = [], Uploader.start
    monkeypatch.setattr(planning, "PANEL_BUFFERS", 0.01)
    monkeypatch.setattr(planning, "_PANEL_BYTES", 256 * 600 * 4)
    monkeypatch.setattr(Uploader, "start", lambda *args: sizes.append(args[1].size) or start(*args))
    return sizes


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("memory", "residency", "reloaded_rows"),
    [(1_200_000, "device triangle", 0), (1_000_000, "streamed", 600 - 512)],
)
def test_the_triangle_is_uploaded_once(uploaded_entries, memory, residency, reloaded_rows):
    values = make_cityblock(600).astype(np.float32)
    distance_input = Input(values, memory=memory, backend="cuda")
    plan = distance_input.plan(JOB)
    assert f"Residency: {residency} (" in str(plan)
    assert plan.memory_bytes <= memory < values.nbytes
    distances = distance_input.open(JOB, lambda backend: make_block(backend, 600, np.float32))
    assert sum(uploaded_entries) == values.size + 3 * 600
    expected = multiply_reference(values, distances, distances.first_shift)
    assert_close(distances.first_product, expected, 1e-5)
    uploaded_entries.clear()
    product = distances.multiply(make_block(distances.backend, 600, np.float32), 0.25)
    assert_close(product, multiply_reference(values, distances, 0.25), 1e-5)
    assert sum(uploaded_entries) == reloaded_rows**2
    assert_close(distances.source.read_matrix(), values, 0)
    assert sum(uploaded_entries) == reloaded_rows * (reloaded_rows + 600)


@pytest.mark.cuda
def test_embed_uploads_a_matrix_larger_than_the_budget_once(uploaded_entries, monkeypatch):
    n = 1100
    monkeypatch.setattr(planning, "_PANEL_BYTES", 256 * n * 4)
    values = abs(np.subtract.outer(np.arange(n), np.arange(n))).astype(np.float32)
    workspace_bytes = build_embedding_job(Input(values, backend="cuda"), 1, None).workspace_bytes
    result = gpu_pe.embed(values, 1, memory=workspace_bytes + 0.7 * values.nbytes, backend="cuda")
    assert_close(result.eigenvalues, [n * (n**2 - 1) / 12], 1e-5)
    assert result.passes > 1
    assert values.size <= sum(uploaded_entries) <= values.size + 3 * n


@pytest.mark.cuda
@pytest.mark.usefixtures("uploaded_entries")
@pytest.mark.parametrize(
    ("value", "message"), [(np.nan, "NaN"), (-1, "negative"), (99, "symmetric")]
)
def test_triangular_storage_detects_an_invalid_lower_entry(value, message):
    values = make_cityblock(600).astype(np.float32)
    values[590, 3] = value
    with pytest.raises(InputError, match=rf"{message}.*D\[590, 3\]"):
        Input(values, memory=1_200_000, backend="cuda").open(JOB)


@pytest.mark.cuda
@pytest.mark.parametrize("metric", ["cityblock", "dtw"])
def test_a_metric_fills_the_device_triangle_once(monkeypatch, uploaded_entries, metric):
    x, pair_counts = make_points(600).astype(np.float32), []
    values = gpu_pe.pairwise_distances(x, metric=metric, backend="cpu")

    def look_up_pairs(backend, metric, a, b):  # simulated Numba kernels are too slow
        rows, columns = (
            np.arange(600) if item.positions is None else item.positions
            for item in (a, a if b is None else b)
        )
        pair_counts.append(len(rows) * len(columns) / (2 if b is None else 1))
        return backend.asarray(values[np.ix_(rows, columns)])

    monkeypatch.setattr("gpu_pe.backends.cuda.backend.CudaBackend.compute_pairwise", look_up_pairs)
    monkeypatch.setattr("gpu_pe.sources.computed._TILE_BYTES", 0)
    monkeypatch.setattr(planning, "_MIN_BANDS", 1)  # a band of two panels
    distance_input = Input(x, metric=metric, memory=1_400_000, backend="cuda")
    assert distance_input.plan(JOB).residency == "device triangle"
    distances = distance_input.open(JOB)
    product = distances.multiply(make_block(distances.backend, 600, np.float32), 0.25)
    assert_close(product, multiply_reference(values, distances, 0.25), 1e-5)
    assert_close(distances.source.read_matrix(), values, 0)
    assert_close(
        distances.source.take_submatrix(np.array([599, 2])).read_matrix(), values[[599, 2]], 0
    )
    assert (sum(pair_counts), uploaded_entries) == (600**2 / 2, [])


def test_a_metric_job_falls_back_to_the_cpu_without_numba_cuda(monkeypatch):
    monkeypatch.setattr("gpu_pe.backends.get_cuda_unavailable_reason", lambda: None)
    monkeypatch.setattr("gpu_pe.backends.get_numba_cuda_unavailable_reason", lambda: "it is absent")
    monkeypatch.setattr(type(resolve_metric("dtw")), "estimate_cpu_seconds", lambda *args: 0.5)
    x = make_points(20)
    expected = gpu_pe.pairwise_distances(x, metric="dtw", backend="cpu")
    np.testing.assert_array_equal(gpu_pe.pairwise_distances(x, metric="dtw"), expected)
    model = gpu_pe.embed(x, 2, metric="dtw")
    assert model.backend == "cpu"
    assert (
        model.projector.reference.compute_query_distances(x, None, "auto").source.backend.name
        == "cpu"
    )
    with pytest.raises(BackendError, match="it is absent"):
        gpu_pe.embed(x, 2, metric="dtw", backend="cuda")
