"""The Lanczos step, and the product that validates, against plain float64 NumPy."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from gpu_pe.arrays import to_host
from gpu_pe.backends import CpuBackend, choose_backend
from gpu_pe.backends.cpu.kernels import simd
from gpu_pe.backends.scaling import DistanceScaling
from tests.spaces import assert_close, make_cityblock

PRECISION = {np.float32: 2e-6, np.float64: 1e-11}
dtypes = pytest.mark.parametrize("dtype", [np.float32, np.float64])


@dtypes
@pytest.mark.parametrize(
    ("row_count", "width", "rank"),
    [(1, 16, 16), (145, 16, 16), (33, 16, 3), (17, 16, 0), (22, 21, 5)],
)
def test_extend_basis(backend, dtype, row_count, width, rank):
    n, random, compute_backend = 333, np.random.default_rng(0), choose_backend(backend)
    previous = np.linalg.qr(random.normal(size=(n, row_count)))[0].T
    remainder = random.normal(size=(width, rank)) @ random.normal(size=(rank, n)) / n**0.5
    remainder -= remainder @ previous.T @ previous
    coefficients = random.normal(size=(width, row_count))
    block, noise = coefficients @ previous + remainder, random.normal(size=(width, n + 3)) / n**0.5
    basis = np.vstack([previous, np.full((width, n), np.nan)])
    basis, device_block, noise = (
        compute_backend.asarray(a.astype(dtype)) for a in (basis, block, noise)
    )
    projection = compute_backend.xp.zeros((width, len(basis) + 2))[:, :-2]
    compute_backend.extend_basis(basis, device_block, noise[:, 3:], projection)
    basis, tolerance = to_host(basis).astype(float), PRECISION[dtype]
    assert_close(basis @ basis.T, np.eye(len(basis)), tolerance)
    assert_close(block @ basis.T @ basis, block, 10 * tolerance)
    assert_close(projection, np.hstack([coefficients, remainder @ remainder.T]), tolerance)


@dtypes
@pytest.mark.parametrize(
    ("n", "count", "squared"), [(1, 1, False), (37, 19, True), (324, 3, False), (1031, 9, False)]
)
def test_statistics_and_product(backend, dtype, n, count, squared, monkeypatch):
    if backend == "cuda":  # a symmetric matrix needs no second pass
        monkeypatch.delattr("gpu_pe.backends.cuda.matmul.compute_row_statistics")
    values, compute_backend = make_cityblock(n).astype(dtype), choose_backend(backend)
    block = np.random.default_rng(0).normal(size=(count, n)).astype(dtype)
    scaling = DistanceScaling.from_largest(values.max(), squared)
    squares = (values.astype(float) * scaling.scale) ** (1 if squared else 2)
    arrays = map(compute_backend.asarray, (values, block))
    statistics, product = compute_backend.compute_statistics_and_product(*arrays, scaling, 0.125)
    assert_close(product, block @ (squares - 0.125), PRECISION[dtype])
    assert_close(statistics.sums, squares.sum(1), 1e-14)
    assert statistics.norm_squared == pytest.approx((squares**2).sum(), 1e-13)
    assert statistics[2:] == (values.max(), 0, 0)


@pytest.mark.parametrize("n", [37, 324, 1031])
def test_float64_vectors_multiply_float32_values_in_float64(backend, n):
    values, compute_backend = make_cityblock(n).astype(np.float32), choose_backend(backend)
    block = np.random.default_rng(0).normal(size=(5, n))
    scaling = DistanceScaling.from_largest(values.max(), False)
    squares = (values.astype(float) * scaling.scale) ** 2
    arguments = *map(compute_backend.asarray, (values, block)), scaling, 0.1
    statistics, product = compute_backend.compute_statistics_and_product(*arguments)
    assert_close(statistics.sums, squares.sum(1), 1e-14)
    assert statistics[2:] == (values.max(), 0, 0)
    for result in (
        product,
        *(compute_backend.multiply_squared(*arguments, s) for s in (True, False)),
    ):
        assert_close(result, block @ (squares - 0.1), 1e-13)


@dtypes
@pytest.mark.parametrize("index", [(0, 1), (3, 298), (298, 3), (298, 297), (130, 64)])
def test_statistics_detect_one_invalid_entry(backend, dtype, index):
    compute_backend, values = choose_backend(backend), np.ones((299, 299), dtype)

    def compute_statistics(entry):
        values[index] = entry
        arrays = map(compute_backend.asarray, (values, np.ones((2, 299), dtype)))
        return compute_backend.compute_statistics_and_product(*arrays, DistanceScaling(), 0.5)[0]

    assert compute_statistics(-1)[2:] == (1, -1, 2)
    assert compute_statistics(1 - np.finfo(dtype).eps).asymmetry == np.finfo(dtype).eps
    assert np.isnan(compute_statistics(np.nan).sums).any()


@dtypes
@pytest.mark.parametrize("n", [15, 16, 17, 97, 613])
def test_cpu_kernel_at_tile_edges(dtype, n):
    compute_backend, random = CpuBackend(min_jit_seconds=1e-12), np.random.default_rng(n)
    valid, block = make_cityblock(n).astype(dtype), random.normal(size=(3, n)).astype(dtype)
    squares, scaling = valid.astype(float) ** 2, DistanceScaling()
    statistics, product = compute_backend.compute_statistics_and_product(valid, block, scaling, 1.0)
    assert_close(product, block @ (squares - 1), PRECISION[dtype])
    assert_close(statistics.sums, squares.sum(1), 1e-14)
    assert statistics.norm_squared == pytest.approx((squares**2).sum(), 1e-13)
    assert statistics[2:] == (valid.max(), 0, 0)
    for i, j in [(n - 1, 0), (0, n - 1), (n - 1, n - 2), *random.permutation(n)[:14].reshape(7, 2)]:
        for entry in 4096, -4096, np.nan, np.inf, -np.inf:
            values = valid.copy()
            values[i, j], values[j, i] = entry, 1
            statistics = compute_backend.compute_row_statistics(values, scaling)
            if np.isfinite(entry):
                assert statistics[2:] == (values.max(), values.min(), abs(entry - 1))
            else:
                assert not np.isfinite(statistics.sums).all()


@pytest.mark.parametrize(("register_bytes", "register_count"), [(16, 32), (32, 16), (64, 32)])
def test_cpu_kernel_with_other_registers(register_bytes, register_count, tmp_path):
    """The tile shapes of NEON, AVX2 and AVX-512. LLVM splits vectors that are too wide."""
    if register_bytes == simd.REGISTER_BYTES:
        pytest.skip("the other tests use this width")
    script = f"""
from gpu_pe.backends.cpu.kernels import simd
simd.REGISTER_BYTES, simd.REGISTER_COUNT = {register_bytes}, {register_count}
from {__name__} import np, test_cpu_kernel_at_tile_edges
test_cpu_kernel_at_tile_edges(np.float32, 613)
test_cpu_kernel_at_tile_edges(np.float64, 613)
"""
    environment, root = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}, Path(__file__).parents[1]
    assert subprocess.run([sys.executable, "-c", script], cwd=root, env=environment).returncode == 0
