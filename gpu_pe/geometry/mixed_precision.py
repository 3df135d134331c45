"""The leading eigenpairs of many centred matrices, from a float32 decomposition that is checked."""

from typing import Any

import numpy as np

from gpu_pe.arrays import Array, get_epsilon
from gpu_pe.backends import Backend
from gpu_pe.solvers.base import compute_priority, rank_eigenvalues
from gpu_pe.threads import parallel_map, split_range

# A float32 eigenvalue's error over the Frobenius norm: twice the largest on n = 8 to 128 (AVX2).
_RELATIVE_ERROR = 16 * get_epsilon(np.float32)
_MIN_GAP = 256  # in units of that error; one correction then reaches float32's resolution
_TASK_ENTRIES = 1 << 17


def should_use_float32(dtype: np.dtype, n: int, k: int) -> bool:
    """Smaller matrices gain less than the correction costs. Larger ones go to float64 LAPACK."""
    return dtype == np.float32 and 8 * k <= n and 48 <= n <= 128


def decompose_in_float32(
    backend: Backend, matrices: Array, scales: Array, tolerances: Array, k: int, select: str
) -> tuple[Array, Array, Array] | None:
    """Decompose (count, n, n) float64 commonalities. ``scales`` holds the norm of each one's S.

    Returns
    -------
    values : (count, n) float64 array
        Ascending. Each is on the same side of the matrix's tolerance as in float64.
    vectors : (count, n, n) float32 array
        The columns of the first k values that ``select`` ranks are corrected in float64.
    failed : array of int
        The matrices whose selected values are too close to others: decompose those in float64.

    The result is None if a matrix did not converge.
    """
    xp, (count, n) = backend.xp, matrices.shape[:2]
    scales = (scales + (scales == 0))[:, None]
    values, vectors = xp.empty((count, n), np.float32), xp.empty(matrices.shape, np.float32)
    xp.multiply(matrices, 1 / scales[:, :, None], out=vectors)
    if backend.eigh_batch(vectors, values, vectors) is not None:
        return None
    values = values * scales
    errors = _RELATIVE_ERROR * xp.linalg.norm(values, axis=1, keepdims=True)
    is_small = abs(values) <= tolerances[:, None] + errors
    values[is_small] = 0  # exact for the null vector; with any other, the values are recomputed
    if len(uncertain := xp.flatnonzero(is_small.sum(1) > 1)):
        exact_values = xp.empty((len(uncertain), n))
        if backend.eigh_batch(matrices[uncertain], exact_values, None) is not None:
            return None
        values[uncertain] = exact_values

    order = rank_eigenvalues(values, select)[:, : k + 1]
    priorities = compute_priority(xp.take_along_axis(values, order, 1), select)
    is_close = priorities[:, :-1] - priorities[:, 1:] < _MIN_GAP * errors
    # Up to this threshold a value is not an axis, whatever its vector.
    is_close &= priorities[:, :-1] > get_epsilon(np.float32) * scales
    failed = xp.flatnonzero(is_close.any(1))

    def correct_part(part: slice) -> None:
        arrays = matrices, values, vectors, order[:, :k], errors
        _correct_eigenpairs(xp, *(array[part] for array in arrays))

    step = _TASK_ENTRIES // n**2 if backend.name == "cpu" else count
    parallel_map(correct_part, split_range(count, step))
    return values, vectors, failed


def _correct_eigenpairs(
    xp: Any, matrices: Array, values: Array, vectors: Array, order: Array, errors: Array
) -> None:
    """In place: the Rayleigh quotient, and the first-order correction of each selected vector."""
    matrix_index = xp.arange(len(order))[:, None]
    selected = vectors[matrix_index, :, order].astype(np.float64)
    selected /= xp.linalg.norm(selected, axis=2, keepdims=True)
    images = selected @ matrices
    quotients = (images * selected).sum(2, keepdims=True)
    estimates = values[matrix_index, order]
    gaps, is_isolated = estimates[:, :, None] - values[:, None], abs(estimates) > _MIN_GAP * errors
    gaps[abs(gaps) <= errors[:, :, None]] = np.inf
    basis = vectors.astype(np.float64)
    selected += ((images - quotients * selected) @ basis / gaps) @ basis.swapaxes(1, 2)
    vectors[matrix_index, :, order] = selected
    values[matrix_index, order] = xp.where(is_isolated, quotients[:, :, 0], estimates)
