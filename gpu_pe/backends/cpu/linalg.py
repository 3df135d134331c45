"""Dense symmetric eigenproblems, inertia and Cholesky factorizations."""

from collections.abc import Callable

import numpy as np

from gpu_pe.arrays import ceil_div, count_signs
from gpu_pe.backends.base import Backend
from gpu_pe.backends.cpu.layout import CACHE_LINE_BYTES
from gpu_pe.errors import ConvergenceError
from gpu_pe.threads import get_thread_count, parallel_map, single_threaded_blas, split_range

_MAX_NUMPY_ORDER = 2200  # above it, the job amortizes importing SciPy
_TASK_BYTES = 1 << 20


def eigh(matrix: np.ndarray, vectors: bool) -> tuple[np.ndarray, np.ndarray | None]:
    try:
        if not vectors:
            return np.linalg.eigvalsh(matrix), None
        if len(matrix) <= _MAX_NUMPY_ORDER:
            return np.linalg.eigh(matrix)
        import scipy.linalg  # slow to import, but it works in place: two copies fewer

        return scipy.linalg.eigh(
            matrix.T, lower=False, overwrite_a=True, check_finite=False, driver="evd"
        )
    except np.linalg.LinAlgError as error:
        raise ConvergenceError(f"LAPACK's eigensolver failed: {error}") from None


def estimate_lapack_seconds(count: int, n: int) -> float:
    """The rough time of ``numpy.linalg.eigh`` on one core."""
    return count * n * (1e-7 + 5e-8 * n + 5e-11 * n * n)


def eigh_batch(
    backend: Backend, stack: np.ndarray, values: np.ndarray, vectors: np.ndarray | None
) -> int | None:
    (count, n), lanes = values.shape, CACHE_LINE_BYTES // stack.itemsize

    def solve_in_parallel(solve: Callable[..., None], step: int) -> None:
        def solve_chunk(chunk: slice) -> None:
            solve(stack[chunk], values[chunk], None if vectors is None else vectors[chunk])

        parallel_map(solve_chunk, split_range(count, step))

    step = max(1, min(_TASK_BYTES // stack[0].nbytes, ceil_div(count, get_thread_count())))
    if not backend.should_use_jit(estimate_lapack_seconds(count, n)):
        _decompose_with_lapack(stack, values, vectors)
    elif _is_kernel_faster(count, n, lanes):
        from gpu_pe.backends.cpu.kernels.linalg import decompose_stack

        solve_in_parallel(decompose_stack, ceil_div(step, lanes) * lanes)
    elif count >= get_thread_count() or n < 512:
        with single_threaded_blas:
            solve_in_parallel(_decompose_with_lapack, step)
    else:
        _decompose_with_lapack(stack, values, vectors)
    finite = np.isfinite(values)
    return None if finite.all() else int(finite.argmin()) // n


def _is_kernel_faster(count: int, n: int, lanes: int) -> bool:
    """Than LAPACK. Chosen with bench/test_batch.py, with AVX2 and with AVX-512."""
    return n <= 16 * (lanes + 1) and 2 * count > lanes


def _decompose_with_lapack(
    stack: np.ndarray, values: np.ndarray, vectors: np.ndarray | None
) -> None:
    """A matrix that is not finite or does not converge gets NaN."""
    if not np.isfinite(stack).all():
        stack = np.tril(stack)
        finite = np.isfinite(stack).all(axis=(1, 2))
        stack[~finite] = 0
        _decompose_with_lapack(stack, values, vectors)
        values[~finite] = np.nan
        return
    try:
        with np.errstate(over="ignore"):
            if vectors is None:
                values[:] = np.linalg.eigvalsh(stack)
            else:
                values[:], vectors[:] = np.linalg.eigh(stack)
    except np.linalg.LinAlgError:  # it does not identify the matrix
        values[:] = np.nan
        for chunk in split_range(len(stack), 1) if len(stack) > 1 else []:
            _decompose_with_lapack(
                stack[chunk], values[chunk], None if vectors is None else vectors[chunk]
            )


def compute_inertia(backend: Backend, matrix: np.ndarray, tolerance: float) -> tuple[int, int]:
    n, counts = len(matrix), []
    if not backend.should_use_jit(4e-11 * n**3):  # SciPy takes as long to import as Numba
        return count_signs(eigh(matrix, False)[0], tolerance)
    from scipy.linalg.lapack import dsytrf, dsytrf_lwork

    diagonal, workspace_size = matrix.diagonal().copy(), int(dsytrf_lwork(n)[0])
    for sign, lower in (1, True), (-1, False):  # each factorization uses its own triangle
        np.fill_diagonal(matrix, diagonal - sign * tolerance)
        factors, pivots, _ = dsytrf(matrix.T, lower, workspace_size, overwrite_a=True)
        # The other pivots are in 2 x 2 blocks, with an eigenvalue of each sign.
        is_scalar_pivot = pivots > 0
        counts.append(
            int(
                (sign * factors.diagonal()[is_scalar_pivot] > 0).sum()
                + (~is_scalar_pivot).sum() // 2
            )
        )
    return counts[0], counts[1]


def is_positive_definite(matrix: np.ndarray) -> bool:
    from scipy.linalg.lapack import get_lapack_funcs

    factorize = get_lapack_funcs("potrf", (matrix,))
    return factorize(matrix.T, lower=True, clean=False, overwrite_a=True)[1] == 0
