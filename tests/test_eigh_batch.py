import subprocess
import sys
import tracemalloc
from importlib import import_module

import numpy as np
import pytest

from gpu_pe.arrays import to_host
from gpu_pe.backends import choose_backend
from gpu_pe.backends.cpu import linalg as cpu
from gpu_pe.errors import ConvergenceError, InputError, TooLargeError
from gpu_pe.solvers.batched import eigh_batch, eigvalsh_batch
from gpu_pe.sources import batches as stacks
from tests.sources import force_jit

DTYPES = [np.float32, np.float64]


@pytest.fixture(params=["cpu", "lapack", pytest.param("cuda", marks=pytest.mark.cuda)])
def solver(request, monkeypatch):
    """A backend's name. The CPU's two paths are each taken at any size."""
    if request.param == "cpu":
        force_jit(monkeypatch)
        monkeypatch.setattr(cpu, "_is_kernel_faster", lambda count, n, lanes: True)
    if request.param == "lapack":
        monkeypatch.setattr(cpu, "_is_kernel_faster", lambda count, n, lanes: False)
    return "cuda" if request.param == "cuda" else "cpu"


def make_symmetric(*shape, dtype=np.float64, seed=0):
    a = np.random.default_rng(seed).standard_normal((*shape, shape[-1]))
    return (a + a.swapaxes(-1, -2)).astype(dtype)


def make_tridiagonal(diagonal, coupling):
    off_diagonal = np.diag(np.broadcast_to(coupling, len(diagonal) - 1), 1)
    return np.diag(diagonal) + off_diagonal + off_diagonal.T


def make_ill_conditioned_matrices(n, dtype):
    random, eps, steps = np.random.default_rng(n), np.finfo(dtype).eps, np.arange(n)
    basis = np.linalg.qr(random.standard_normal((n, n)))[0]
    grades, dense, u = (
        np.geomspace(1, 1e-18, n),
        make_symmetric(n, seed=n),
        random.standard_normal(n),
    )
    spectra = [1 + eps * steps, np.where(steps % 2, 1.0, -1.0), grades * (-1) ** steps]
    matrices = [
        np.zeros((n, n)),
        np.eye(n),
        np.ones((n, n)),
        np.outer(u, u),
        np.eye(n)[::-1],
        *(basis * spectrum @ basis.T for spectrum in spectra),
        dense * np.outer(grades, grades),
        dense * np.outer(grades, grades)[::-1, ::-1],
        make_tridiagonal(np.abs(steps - (n - 1) / 2), 1.0),  # Wilkinson's W+
        make_tridiagonal(steps - (n - 1) / 2, 1.0),  # and W-
        make_tridiagonal(
            np.abs(steps % 7 - 3.0), np.where(steps[1:] % 7, 1, eps**0.5)
        ),  # W+, glued
        make_tridiagonal(np.zeros(n), np.where(steps[1:] % 2, 2 * eps, 1)),
        np.diag(u) + 1e-22 * dense,
        1e-25 * dense,
        1e25 * dense,
    ]
    if dtype == np.float64:
        matrices += [1e-300 * dense, 1e300 * dense]
    lower = np.tril(np.array(matrices, dtype))
    return lower + np.tril(lower, -1).swapaxes(1, 2)


def assert_decomposes(stack, values, vectors):
    """LAPACK's two ratios, which its own tests allow to reach 50, and the order."""
    n, eps = stack.shape[-1], np.finfo(values.dtype).eps
    scale = np.abs(stack).max(axis=(-1, -2), keepdims=True).astype(float)
    scale[scale == 0] = 1
    b, v = stack / scale, vectors.astype(float)
    residual = np.linalg.norm(b @ v - v * (values[..., None, :] / scale), 1, axis=(-2, -1))
    assert np.all(residual <= 8 * n * eps * np.linalg.norm(b, 1, axis=(-2, -1)))
    orthogonality_error = np.linalg.norm(v.swapaxes(-1, -2) @ v - np.eye(n), 1, axis=(-2, -1))
    assert np.all(orthogonality_error <= 8 * n * eps)
    assert np.all(values[..., 1:] >= values[..., :-1])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("n", [1, 2, 3, 4, 5, 8, 13, 21, 45])
def test_ill_conditioned_matrices(solver, n, dtype):
    stack = make_ill_conditioned_matrices(n, dtype)
    values, vectors = eigh_batch(stack, backend=solver)
    assert values.dtype == vectors.dtype == dtype
    assert vectors.flags.c_contiguous
    assert_decomposes(stack, values, vectors)


@pytest.mark.parametrize(
    ("n", "dtype"), [(64, "f8"), (65, "f8"), (67, "f4"), (128, "f4"), (129, "f4")]
)
def test_sizes_around_the_kernels_limit(solver, n, dtype):
    stack = make_ill_conditioned_matrices(n, np.dtype(dtype))[[3, 10, 16]]
    assert_decomposes(stack, *eigh_batch(stack, backend=solver))


@pytest.mark.parametrize(("n", "dtype"), [(3, "f4"), (13, "f4"), (13, "f8"), (70, "f8")])
def test_values_alone_match_the_closed_form(solver, n, dtype):
    stack = np.array([make_tridiagonal(np.full(n, 2.0), -1.0) * unit for unit in (1, 1e-25)], dtype)
    expected = 2 - 2 * np.cos(np.pi * np.arange(1, n + 1) / (n + 1))
    values = eigvalsh_batch(stack, backend=solver) / [[1], [1e-25]]
    np.testing.assert_allclose(values, [expected, expected], atol=40 * np.finfo(dtype).eps)


def test_random_sizes_counts_and_ranks(solver):
    random = np.random.default_rng(1)
    for _ in range(12):
        n, count, dtype = random.integers(1, 17), random.integers(1, 40), random.choice(DTYPES)
        factors = random.integers(-2, 3, (count, n, random.integers(1, n + 1)))
        signs = random.choice([-1, 1], factors.shape[-1])
        stack = (factors * signs @ factors.swapaxes(1, 2)).astype(dtype)
        assert_decomposes(stack, *eigh_batch(stack, backend=solver))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_repeated_eigenvalue_converges(solver, dtype):
    """Its coupling can be too large to neglect, yet too small to change the diagonal beside it."""
    couplings = np.finfo(dtype).eps * np.linspace(0.5, 2, 16)
    stack = np.array([make_tridiagonal(np.ones(4), [1.25, e, 1.25]) for e in couplings], dtype)
    values, vectors = eigh_batch(np.concatenate([stack, -stack]), backend=solver)
    assert_decomposes(stack, values[:16], vectors[:16])
    assert_decomposes(-stack, values[16:], vectors[16:])


def test_a_result_is_independent_of_other_matrices_in_the_batch(solver):
    stack = make_ill_conditioned_matrices(13, np.float32)
    forward, backward = (eigh_batch(s, backend=solver) for s in (stack, stack[::-1]))
    for one, other in zip(forward, backward, strict=True):
        np.testing.assert_array_equal(one, other[::-1])


@pytest.mark.parametrize("n", [5, 66])
def test_only_one_triangle_is_read(solver, n):
    stack = make_symmetric(2, n)
    lower = np.where(np.tri(n, dtype=bool), stack, np.nan)
    lower.flags.writeable = False
    assert_decomposes(stack, *eigh_batch(lower, backend=solver))
    assert_decomposes(stack, *eigh_batch(lower.swapaxes(1, 2), "U", backend=solver))


@pytest.mark.parametrize("n", [5, 66])
def test_the_backend_may_overwrite_its_input(solver, n):
    stack, compute_backend = make_symmetric(19, n), choose_backend(solver)
    work, values = compute_backend.asarray(stack.copy()), compute_backend.xp.empty((19, n))
    assert compute_backend.eigh_batch(work, values, work) is None
    assert_decomposes(stack, to_host(values), to_host(work))


@pytest.mark.parametrize("shape", [(3,), (2, 3, 3), (0, 3), (2, 0, 3), (4, 0), (1, 1, 1, 1)])
def test_shapes_are_numpys(backend, shape):
    stack = make_symmetric(*shape)
    result, reference = eigh_batch(stack, backend=backend), np.linalg.eigh(stack)
    assert result.eigenvectors.shape == reference.eigenvectors.shape
    np.testing.assert_allclose(result.eigenvalues, reference.eigenvalues, atol=1e-13, strict=True)
    assert eigvalsh_batch(stack, backend=backend).shape == reference.eigenvalues.shape


@pytest.mark.parametrize(
    ("input_dtype", "expected_dtype"),
    [("i2", "f8"), ("?", "f8"), ("f2", "f4"), (">f4", "f4"), (">f8", "f8")],
)
def test_other_dtypes(solver, input_dtype, expected_dtype):
    values = eigvalsh_batch(np.ones((2, 3, 3), input_dtype), backend=solver)
    assert values.dtype == expected_dtype
    np.testing.assert_allclose(values, [[0, 0, 3]] * 2, atol=2e-6)


def test_chunks_of_a_strided_stack(solver, monkeypatch):
    monkeypatch.setattr(stacks, "CHUNK_BYTES", 1000)
    stack = make_symmetric(9, 8, 5).swapaxes(0, 1)[::2]
    assert_decomposes(stack, *eigh_batch(stack, backend=solver))
    stack[3, 7, 4, 1] = np.nan
    with pytest.raises(InputError, match=r"matrix \(3, 7\) must be finite.*\[4, 1\] is NaN"):
        eigh_batch(stack, backend=solver)


@pytest.mark.parametrize(("n", "entry"), [(1, np.nan), (6, np.nan), (6, -np.inf), (65, np.nan)])
def test_the_first_matrix_that_is_not_finite_is_named(solver, n, entry):
    stack = make_symmetric(21, n)
    stack[[17, 19], n - 1, 0] = entry
    with pytest.raises(InputError, match=rf"matrix 17 must be finite.*\[{n - 1}, 0\]"):
        eigh_batch(stack, backend=solver)
    with pytest.raises(InputError, match=rf"matrix 17 must be finite.*\[0, {n - 1}\]"):
        eigvalsh_batch(stack.swapaxes(1, 2), "U", backend=solver)


def test_entries_near_overflow_and_underflow(solver):
    stack = np.array([np.diag([3e38, -3e38, 0]), 2e-38 * np.eye(3), np.full((3, 3), 2e38)], "f4")
    assert_decomposes(stack[:2], *eigh_batch(stack[:2], backend=solver))
    with pytest.raises(InputError, match="eigenvalues of matrix 2 overflow float32"):
        eigh_batch(stack, backend=solver)


def test_no_convergence_names_the_matrix(solver, monkeypatch):
    def fail_unless_diagonal(stack):
        if np.tril(stack, -1).any():
            raise np.linalg.LinAlgError
        return np.ones(stack.shape[:2]), stack

    module = "cuda.linalg" if solver == "cuda" else "cpu.kernels.linalg"
    monkeypatch.setattr(import_module(f"gpu_pe.backends.{module}"), "MAX_SWEEPS", 1)
    monkeypatch.setattr(np.linalg, "eigh", fail_unless_diagonal)
    stack = np.array([np.eye(8)] * 18 + [make_symmetric(8), np.eye(8)])
    with pytest.raises(ConvergenceError, match="matrix 18 did not converge"):
        eigh_batch(stack, backend=solver)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([np.ones(3)], r"shape \(\.\.\., n, n\), not \(3,\)"),
        ([np.ones((2, 3, 4))], r"not \(2, 3, 4\)"),
        ([np.eye(2, dtype=complex)], "real numbers"),
        ([np.eye(2), "X"], "UPLO"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(InputError, match=message):
        eigh_batch(*arguments)


def test_a_result_exceeding_available_memory_is_rejected(backend):
    with pytest.raises(TooLargeError, match="10,000,000,000 matrices"):
        eigh_batch(np.broadcast_to(np.eye(30), (10**10, 30, 30)), backend=backend)


def test_a_large_job_needs_only_a_chunk_beyond_its_result(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # how threads overlap would change the peak
    monkeypatch.setattr(stacks, "CHUNK_BYTES", 1 << 20)
    stack = np.broadcast_to(make_symmetric(50, 1, 8, dtype=np.int16), (50, 1000, 8, 8))
    eigh_batch(stack[:2], backend="cpu")
    tracemalloc.start()
    values, vectors = eigh_batch(stack, backend="cpu")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < values.nbytes + vectors.nbytes + (4 << 20)
    assert_decomposes(stack[:, ::333], values[:, ::333], vectors[:, ::333])


def test_matrices_too_large_for_simd_lanes_use_threaded_lapack():
    stack = make_symmetric(3, 300)
    assert_decomposes(stack, *eigh_batch(stack, backend="cpu"))


def test_a_small_job_loads_no_numba():
    code = (
        "import sys, numpy; from gpu_pe.solvers.batched import eigh_batch;"
        "from gpu_pe.backends import BackendRequest; b = BackendRequest('cpu', is_one_shot=True);"
        "eigh_batch(numpy.ones((100, 10, 10)), backend=b);"
        "eigh_batch(numpy.ones((2, 400, 400)), backend=b);"
        "assert 'numba' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.cuda
def test_a_stack_on_the_device_gives_results_on_the_device():
    stack = make_symmetric(3, 2, 5).swapaxes(0, 1)
    resident = choose_backend("cuda").asarray(stack.swapaxes(0, 1)).swapaxes(0, 1)
    values, vectors = eigh_batch(resident)
    assert_decomposes(stack, values.get(), vectors.get())
    assert_decomposes(stack, *eigh_batch(resident, backend="cpu"))
    np.testing.assert_array_equal(resident.get(), stack)
