"""Arrays of other libraries: their values, their precision, and streaming of h5py and Zarr."""

import pickle
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import gpu_pe
from gpu_pe.arrays import as_array, get_epsilon, is_on_device, to_host
from gpu_pe.backends import CpuBackend, choose_backend
from gpu_pe.errors import InputError, TooLargeError
from gpu_pe.sources.distance_matrix import as_distance_matrix
from gpu_pe.sources.input import Input, Job
from gpu_pe.sources.storage import create_store
from gpu_pe.sources.streamed import StreamedSource
from tests.sources import assert_source_equals, open_chunked_array, trace_memory
from tests.spaces import assert_close, make_cityblock

JOB = Job("a test")


class FakeTensor:
    """The parts of a PyTorch tensor that conversion uses. NumPy rejects the same cases."""

    def __init__(self, values, dtype, requires_grad):
        self.array, self.dtype, self.requires_grad = values, dtype, requires_grad
        self.shape = values.shape

    def detach(self):
        return type(self)(self.array, self.dtype, False)

    def float(self):
        return type(self)(self.array, "torch.float32", self.requires_grad)

    def __array__(self, dtype=None, copy=None):
        if self.requires_grad or self.dtype == "torch.bfloat16":
            raise TypeError("cannot convert to NumPy")
        return self.array


class FakeGpuTensor(FakeTensor):
    @property
    def __cuda_array_interface__(self):
        assert not self.requires_grad
        assert self.dtype != "torch.bfloat16"
        return self.array.__cuda_array_interface__


class FakeShardedArray(SimpleNamespace):
    """JAX raises this error for an array on several devices."""

    def __dlpack_device__(self):
        raise BufferError("__dlpack__ only supported for unsharded arrays.")

    def __array__(self, dtype=None, copy=None):
        return self.array


@pytest.mark.parametrize(("name", "epsilon"), [("bfloat16", 2**-7), ("float16", 2**-10)])
def test_a_half_precision_tensor_keeps_its_epsilon(backend, name, epsilon):
    values = abs(np.subtract.outer(range(5), range(5))).astype("f4" if name[0] == "b" else "f2")
    tensor_type = FakeGpuTensor if backend == "cuda" else FakeTensor
    tensor = tensor_type(choose_backend(backend).asarray(values), f"torch.{name}", True)
    np.testing.assert_array_equal(to_host(tensor), values)
    for data in tensor, as_distance_matrix(tensor), as_distance_matrix(tensor)[:3, :3]:
        distance_input = Input(data, backend=backend)
        assert get_epsilon(distance_input.input_metadata.dtype) == epsilon
        assert get_epsilon(distance_input.dtype) == 2**-23
    assert_close(gpu_pe.embed(tensor, 1, backend=backend).eigenvalues, [10], 1e-6)


def test_ml_dtypes_bfloat16_is_accepted():
    values = make_cityblock(9).astype(pytest.importorskip("ml_dtypes").bfloat16)
    np.testing.assert_array_equal(as_array(values), values.astype(np.float32), strict=True)
    assert get_epsilon(Input(values).input_metadata.dtype) == 2**-7


def test_a_sharded_array_is_gathered_on_the_host():
    values = make_cityblock(9)
    np.testing.assert_array_equal(as_array(FakeShardedArray(array=values)), values)


@pytest.mark.parametrize("dtype", ["Float32", "float32[pyarrow]"])
def test_a_nullable_frame_keeps_its_precision_and_reports_missing_values(dtype):
    frame = pd.DataFrame(make_cityblock(4), list("abcd"), list("abcd")).astype(dtype)
    np.testing.assert_array_equal(as_array(frame), make_cityblock(4).astype("f4"), strict=True)
    frame.loc["b", "d"] = None
    with pytest.raises(InputError, match=r"NaN: D\[1, 3\] \('b' to 'd'\)"):
        gpu_pe.embed(frame)


def test_arrow_and_pandas_columns_are_host_data():
    for column in pa.array(["a", "b"]), pd.Series(["a", "b"]).values:
        assert not is_on_device(column)
        with pytest.raises(InputError, match="numbers"):
            as_array(column)
    for column in pa.array([1.5, None]), pa.chunked_array([[1.5], [None]]), pd.array([1.5, None]):
        np.testing.assert_array_equal(as_array(column), [1.5, np.nan])


def test_an_arrow_table_is_joined_by_its_column_names():
    table = pa.table(dict(zip("abcde", make_cityblock(5), strict=True)))
    model = gpu_pe.embed(table, 2)
    assert model.ids == tuple("abcde")
    assert_close(model.project(table.select(list("ecabd"))).coordinates, model.coordinates, 1e-10)


@pytest.mark.parametrize("library", ["h5py", "zarr"])
def test_a_chunked_array_equals_its_values_after_pickling(tmp_path, library):
    values = make_cityblock(41)
    store = create_store(open_chunked_array(library, tmp_path, values))
    assert store.has_path
    reopened = pickle.loads(pickle.dumps(store))
    assert_source_equals(StreamedSource(reopened, CpuBackend(), 41 * 20), values)


@pytest.mark.parametrize("landmarks", [None, 40])
@pytest.mark.parametrize("library", ["h5py", "zarr"])
def test_the_budget_is_enforced_for_a_chunked_array(tmp_path, monkeypatch, library, landmarks):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")  # each thread takes a part of the budget
    values, budget = make_cityblock(2000).astype(np.float32), 9e6
    data = open_chunked_array(library, tmp_path, values)
    options = {"landmarks": landmarks, "backend": "cpu"}
    result, peak = trace_memory(lambda: gpu_pe.embed(data, 3, memory=budget, **options))
    assert peak < budget < values.nbytes
    assert_close(result.eigenvalues, gpu_pe.embed(values, 3, **options).eigenvalues, 1e-5)


def test_any_sliceable_matrix_streams_and_names_invalid_entries():
    values = make_cityblock(60).copy()
    values[57, 3] = -1

    class SliceableMatrix:
        shape, dtype = values.shape, values.dtype

        def __getitem__(self, key):
            assert all(isinstance(part, slice) for part in key)
            assert values[key].nbytes < 10_000
            return values[key]

    with pytest.raises(InputError, match=r"negative.*D\[57, 3\]"):
        Input(SliceableMatrix(), memory=20_000, backend="cpu").open(JOB)


@pytest.mark.parametrize("columns", [range(30), range(5, 29), range(9, 10), range(9, 9)])
def test_zarr_ranges_across_chunks(columns):
    values = np.arange(900.0).reshape(30, 30)
    store = create_store(pytest.importorskip("zarr").create_array({}, data=values, chunks=(7, 8)))
    expected = values[3:20, columns.start : columns.stop]
    np.testing.assert_array_equal(store.read_block(range(3, 20), columns), expected)


def test_the_budget_includes_compressed_chunks_of_whole_rows(tmp_path):
    values, zarr = make_cityblock(1500), pytest.importorskip("zarr")
    data = zarr.create_array(tmp_path / "distances.zarr", data=values, chunks=(150, 1500))
    Input(data, backend="cpu").open(JOB)  # imports and compilation are not part of the budget
    _, peak = trace_memory(lambda: Input(data, memory=12e6, backend="cpu").open(JOB))
    assert peak < 12e6
    with pytest.raises(TooLargeError, match="smaller chunks"):
        Input(data, memory=3e6, backend="cpu").open(JOB)
