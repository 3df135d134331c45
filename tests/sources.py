"""What every source must do, checked against the plain array."""

import gc
import sys
import tracemalloc

import numpy as np
import pytest
from scipy import sparse

import gpu_pe
from gpu_pe.arrays import get_float_dtype, to_host
from gpu_pe.backends import CpuBackend
from gpu_pe.backends.scaling import DistanceScaling
from tests.spaces import assert_close


def force_jit(monkeypatch, use_jit=True):
    """Run every CPU operation in its Numba kernel, or else in NumPy, whatever its size."""
    monkeypatch.setattr(CpuBackend, "should_use_jit", lambda self, numpy_seconds: use_jit)


def trace_memory(function, backend="cpu"):
    """The result and the peak bytes, on ``backend``, of a second call. The first loads code."""
    function()
    if backend == "cuda":
        return trace_device_memory(function)
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def trace_device_memory(function):
    """Samples the usage of CuPy's memory pool whenever a Python function is called or returns."""
    import cupy

    pool, previous_profiler = cupy.get_default_memory_pool(), sys.getprofile()
    gc.collect()
    baseline = peak = pool.used_bytes()

    def record_usage(frame, event, argument):
        nonlocal peak
        peak = max(peak, pool.used_bytes())

    sys.setprofile(record_usage)
    try:
        return function(), peak - baseline
    finally:
        sys.setprofile(previous_profiler)


def open_chunked_array(library, directory, values):
    """Store ``values`` with "h5py" or "zarr", and open them for reading."""
    module, path = pytest.importorskip(library), directory / f"distances.{library}"
    chunks = (max(20, len(values) // 10), len(values))
    if library == "zarr":
        module.create_array(path, data=values, chunks=chunks, compressors=None)
        return module.open_array(path, mode="r")
    with module.File(path, "w") as file:
        file.create_dataset("distances", data=values, chunks=chunks)
    return module.File(path, "r")["distances"]


def copy_panel_with_rows(backend, panel, rows):
    return rows.start, rows.stop, to_host(panel).copy()


def assert_source_equals(source, expected, tolerance=1e-12):
    """Reading, panels and the product, for the matrix and for parts of it."""
    (n, m), random = expected.shape, np.random.default_rng(0)
    row_indices, column_indices = random.integers(-n, n, 9), random.integers(m, size=7)
    selections = [
        (slice(None), slice(None)),
        (slice(3, -2), slice(5, None)),
        (row_indices, slice(None)),
        (slice(None), column_indices),
        (row_indices, column_indices),
        (slice(None, None, -13), slice(1, None, 2)),
    ]
    for rows, columns in selections:
        submatrix, values = (
            source.take_submatrix(rows, columns),
            expected[rows][:, columns].astype(np.float64),
        )
        assert submatrix.shape == values.shape
        assert_close(submatrix.read_matrix(), values, tolerance)
        starts, stops, panels = zip(*submatrix.map_rows(copy_panel_with_rows), strict=True)
        assert (*starts, len(values)) == (0, *stops)
        assert_close(np.concatenate(panels), values, tolerance)
        inner = submatrix.take_submatrix(np.array([2, 0]), slice(1, 4))
        assert_close(inner.read_matrix(), values[[2, 0], 1:4], tolerance)
    scaling = DistanceScaling.from_largest(float(expected.max()), False)
    block = random.normal(size=(3, m))
    squares, backend_block = (
        scaling.compute_squares(expected),
        source.backend.asarray(block, np.float64),
    )
    for symmetric in False, True:
        product = source.multiply_squared(backend_block, scaling, 0.25, symmetric)
        assert_close(product, block @ (squares - 0.25).T, max(tolerance, 1e-12) * 10)
    backend_block = source.backend.asarray(block, get_float_dtype(source.dtype))
    combined, product = source.compute_statistics_and_product(backend_block, scaling, 0.25)
    assert_close(product, block @ (squares - 0.25), max(tolerance, 1e-12) * 10)
    statistics = source.compute_row_statistics(scaling)
    assert_close(combined.sums, squares.sum(1), tolerance)
    assert_close(statistics.sums, squares.sum(1), tolerance)
    np.testing.assert_allclose(statistics.norm_squared, (squares**2).sum(), 10 * tolerance)
    np.testing.assert_allclose(statistics.largest, float(expected.max()), tolerance)
    assert statistics.smallest == statistics.asymmetry == 0
    assert not source.read_diagonal().any()


def assert_analyses_agree(data, expected, **options):
    """Theorem 3 against its formula; the group tests against the plain array's."""
    n, random = len(expected), np.random.default_rng(0)
    weights = random.random((4, n)) * (random.random((4, n)) < 0.1)
    weights /= weights.sum(1, keepdims=True)
    products = weights @ expected**2
    formula = products - (products * weights).sum(1, keepdims=True) / 2
    for combinations in weights, sparse.csr_array(weights):
        assert_close(gpu_pe.affine_squared_distances(data, combinations, **options), formula, 1e-12)
    groups = random.integers(3, size=n)
    for test in gpu_pe.permanova, gpu_pe.permdisp:
        result, plain = test(data, groups, 19, **options), test(expected, groups, 19)
        np.testing.assert_allclose(result.statistic, plain.statistic, 1e-9)
        assert result.p_value == plain.p_value
