"""The truncated solver, on the spectra that break Krylov methods."""

import numpy as np
import pytest

import gpu_pe
from gpu_pe.backends import CpuBackend
from gpu_pe.solvers import krylov
from tests.conftest import skip_if_emulated
from tests.spaces import (
    assert_close,
    compute_commonality,
    compute_cycle_eigenvalues,
    compute_minkowski,
    make_cityblock,
    make_cycle,
    make_hamming_cube,
    make_points,
    select_largest,
)

TOL = {np.float32: 1e-5, np.float64: 1e-8}
dtypes = pytest.mark.parametrize("dtype", [np.float32, np.float64])


@pytest.fixture
def n(backend):
    """Large enough for the fused product: on the CPU that takes over at 1,025 objects."""
    return 1031 if backend == "cpu" else 259


def assert_eigenpairs(e, matrix, expected, tol):
    assert_close(e.eigenvalues, expected, tol)
    vectors = e.coordinates / np.sqrt(abs(e.eigenvalues))
    residuals = np.linalg.norm(matrix @ vectors - vectors * e.eigenvalues, axis=0)
    assert residuals.max() <= 1.1 * tol * np.linalg.norm(matrix @ vectors, axis=0).max()
    assert_close(vectors.T @ vectors, np.eye(len(expected)), tol)


@dtypes
def test_both_ends_of_the_spectrum(backend, n, dtype):
    distances = make_cityblock(n).astype(dtype)
    e, matrix = gpu_pe.embed(distances, 9, backend=backend), compute_commonality(distances)
    assert_eigenpairs(e, matrix, select_largest(np.linalg.eigvalsh(matrix), 9), TOL[dtype])
    assert (e.signature.exact, e.signature.negative) == (False, (e.signs < 0).sum())
    assert e.signature.negative > 0
    assert 2 < e.passes < 20
    dense = gpu_pe.embed(distances, n // 4, backend="cpu")
    assert_close(e.coordinates, dense.coordinates[:, :9], 100 * TOL[dtype])
    assert_close(e.explained, dense.explained[:9], TOL[dtype])


def test_positive_axes_about_another_centre(backend, n):
    distances, weights = make_cityblock(n), np.random.default_rng(0).dirichlet(np.ones(n))
    e = gpu_pe.embed(distances, 7, select="positive", center=weights, backend=backend)
    matrix = compute_commonality(distances, weights)
    assert_eigenpairs(e, matrix, np.linalg.eigvalsh(matrix)[::-1][:7], 1e-8)


@pytest.mark.parametrize("scale", [1e-22, 1e15])
def test_pairs_of_a_cycle_at_extreme_scales(backend, n, scale):
    e = gpu_pe.embed((make_cycle(n) * scale).astype(np.float32), 6, backend=backend)
    assert_close(e.eigenvalues, select_largest(compute_cycle_eigenvalues(n), 6) * scale**2, 1e-5)


@dtypes
def test_rank_one(backend, n, dtype):
    line = abs(np.subtract.outer(np.arange(n), np.arange(n))).astype(dtype)
    e = gpu_pe.embed(line, backend=backend)
    assert_close(e.eigenvalues, [n * (n**2 - 1) / 12], TOL[dtype])
    assert (e.signature.positive, e.signature.zero, e.signature.exact) == (1, n - 1, True)


@dtypes
@pytest.mark.parametrize("rank", [2, 3, 7, 8, 9, 15, 16, 17, 20, 33])
@pytest.mark.parametrize("copies", [1, 30])
def test_low_rank_gives_no_spurious_axis(backend, dtype, rank, copies):
    skip_if_emulated(backend, rank != 17)
    x = np.random.default_rng(rank).normal(size=(1050 // copies, rank)).repeat(copies, 0)
    e = gpu_pe.embed(compute_minkowski(x, p=2).astype(dtype), 40, backend=backend)
    assert_close(e.eigenvalues, np.linalg.svd(x - x.mean(0))[1] ** 2, TOL[dtype])


@dtypes
def test_a_simplex(backend, n, dtype):
    e = gpu_pe.embed(1 - np.eye(n, dtype=dtype), 12, backend=backend)
    assert_eigenpairs(e, (np.eye(n) - 1 / n) / 2, [0.5] * 12, TOL[dtype])


def test_a_near_simplex_keeps_its_precision_in_float32(backend):
    skip_if_emulated(backend)
    distances = (1 + 0.002 * make_cityblock(1500) - np.eye(1500)).astype(np.float32)
    matrix = compute_commonality(distances)
    assert matrix.trace() > 150 * np.linalg.norm(matrix, 2)
    expected = select_largest(np.linalg.eigvalsh(matrix), 5)
    assert_close(gpu_pe.embed(distances, 5, backend=backend).eigenvalues, expected, 1e-6)


@dtypes
def test_eigenvalue_multiplicity_above_the_block_size(backend, dtype):
    """Twenty equal clusters: 19 copies of the top eigenvalue, over a spectrum with no gaps."""
    skip_if_emulated(backend)
    x = make_points(20, 3)
    distances = np.sqrt(
        np.kron(1 - np.eye(20), np.full((20, 20), 50.0))
        + np.tile(compute_minkowski(x) ** 2, (20, 20))
        + 1
        - np.eye(400)
    )
    expected = select_largest(np.linalg.eigvalsh(compute_commonality(distances)), 22)
    e = gpu_pe.embed(distances.astype(dtype), 22, backend=backend)
    assert_close(e.eigenvalues, expected, TOL[dtype])


@dtypes
def test_the_hamming_cube(backend, dtype):
    skip_if_emulated(backend)
    e = gpu_pe.embed(make_hamming_cube(10).astype(dtype), 60, backend=backend)
    assert_close(e.eigenvalues, [2560] * 10 + [-256] * 45, TOL[dtype])


def test_small_axes_are_accurate_too(backend):
    skip_if_emulated(backend)
    x = make_points(600, 12) * 0.5 ** np.arange(12)
    e = gpu_pe.embed(compute_minkowski(x, p=2), 12, backend=backend)
    assert e.eigenvalues[-1] < 1e-8 * e.eigenvalues[0]
    np.testing.assert_allclose(e.eigenvalues, np.linalg.svd(x - x.mean(0))[1] ** 2, 1e-5)


def test_a_far_outlier(backend):
    skip_if_emulated(backend)
    x = make_points(1100)
    x[500] += 300
    distances = compute_minkowski(x).astype(np.float32)
    matrix = compute_commonality(distances)
    e = gpu_pe.embed(distances, 2, backend=backend)
    assert_eigenpairs(e, matrix, select_largest(np.linalg.eigvalsh(matrix), 2), 1e-5)


class Diagonal:
    backend, dtype, factor = CpuBackend(), np.dtype(float), 1.0

    def __init__(self, values):
        self.values, self.n = np.r_[0, values], len(values) + 1
        self.null_vector = np.eye(1, self.n)[0]

    def multiply(self, block):
        return block * self.values


def find_diagonal_eigenpairs(values, select):
    operator = Diagonal(values)
    basis = krylov.LanczosBasis(operator.backend, operator.null_vector, operator.dtype, 6, 8, 0)
    return krylov.find_eigenpairs(
        operator, basis, krylov.ConvergenceCriteria(6, select, 1e-8, 1e-14)
    )


@pytest.mark.parametrize("backend_name", ["cpu", "cuda"])
def test_restarts_on_a_flat_spectrum(backend_name, monkeypatch):
    """The name selects the schedule of convergence tests, which looks ahead on a GPU."""
    monkeypatch.setattr(CpuBackend, "name", backend_name)
    values = np.linspace(-1.0003, 1, 700)
    result = find_diagonal_eigenpairs(values, "magnitude")
    assert_close(result.values, select_largest(values, 6), 1e-12)
    residuals = result.vectors * (Diagonal(values).values - result.values[:, None])
    assert np.linalg.norm(residuals, axis=1).max() < 1.1e-8
    positive = find_diagonal_eigenpairs(values, "positive")
    assert_close(positive.values, values[::-1][:6], 1e-12)


def test_not_converged_is_an_error_unless_the_dense_solver_fits(monkeypatch):
    monkeypatch.setattr(krylov, "MAX_PASSES", 0)
    with pytest.raises(gpu_pe.ConvergenceError, match=r"did not converge in \d+ passes"):
        gpu_pe.embed(make_cityblock(600), 1, backend="cpu", memory="10MB")
    assert gpu_pe.embed(make_cityblock(600), 1, backend="cpu").signature.exact
    with pytest.raises(gpu_pe.ConvergenceError, match="cannot converge to tol=1e-12 in float32"):
        gpu_pe.embed(make_cityblock(300).astype(np.float32), 1, tol=1e-12)


def test_a_seed_makes_the_result_reproducible():
    runs = [gpu_pe.embed(1 - np.eye(1100), 2, seed=seed).coordinates for seed in (1, 1, 2)]
    np.testing.assert_array_equal(runs[0], runs[1])
    assert not np.allclose(runs[0], runs[2])


def test_integers_are_read_in_place():
    steps = make_cycle(1100).astype(np.int16)
    e = gpu_pe.embed(steps, 4, backend="cpu")
    assert_close(e.eigenvalues, select_largest(compute_cycle_eigenvalues(1100), 4), 1e-12)


def test_no_axis_is_dropped_with_one_outlier_in_float32(backend):
    skip_if_emulated(backend)
    x = np.random.default_rng(0).random((1100, 4)) * [1, 1, 1, 0]
    x[0, 3] = 1500
    e = gpu_pe.embed(compute_minkowski(x, p=2).astype(np.float32), 6, backend=backend)
    np.testing.assert_allclose(e.eigenvalues, np.linalg.svd(x - x.mean(0))[1] ** 2, 0.02)


def test_a_small_eigenvalue_of_high_multiplicity(backend):
    skip_if_emulated(backend)
    groups = np.arange(600) % 40
    distances = (groups[:, None] != groups).astype(float)
    distances[0, 1:] = distances[1:, 0] = 1e6
    e = gpu_pe.embed(distances, 30, backend=backend)
    np.testing.assert_allclose(e.eigenvalues[1:], [7.5] * 29, 1e-3)
    assert not e.signature.exact


def test_the_selected_end_is_a_cluster_at_zero(monkeypatch):
    monkeypatch.setattr(krylov, "MAX_PASSES", 150)
    x = np.random.default_rng(0).random((1100, 2))
    positive = gpu_pe.embed(compute_minkowski(x, p=2) ** 1.5, select="positive", backend="cpu")
    assert len(positive.eigenvalues) == 2
    euclidean = gpu_pe.embed(compute_minkowski(x) ** 0.5, 2, correction="lingoes", backend="cpu")
    assert euclidean.correction.constant == 0


@pytest.mark.parametrize("groups", [2, 4, 10])
def test_passes_beyond_the_rank_keep_the_basis_orthogonal(backend, groups):
    """Objects that coincide round alike, so even the rounding lies inside the basis."""
    labels = np.arange(300) % groups
    distances = (labels[:, None] != labels).astype(np.float32)
    e = gpu_pe.embed(distances, 16, select="positive", backend=backend)
    assert_close(e.eigenvalues, np.full(groups - 1, 150 / groups), 1e-5)
