"""The largest c at which ``A + 2 c B + c^2 I / 2`` is singular, for symmetric A and B.

This is the block Davidson method with locally optimal restarts (Stathopoulos 2007), in which c is
updated after every pass.
"""

import math
from collections.abc import Callable

import numpy as np

from gpu_pe.arrays import Array, to_host
from gpu_pe.solvers.krylov import MAX_PASSES, MAX_RELATIVE_RESIDUAL, LanczosBasis

_MAX_PASSES_AT_ZERO = 16  # a negative eigenvalue of A that takes longer is next to a cluster
_PRECONDITIONER_PASS = 8  # by then c is near the root
# The blocks of Ritz vectors that a restart keeps. The highest ones deflate the dominant axes.
_LOWEST_BLOCKS, _HIGHEST_BLOCKS = 3, 4


def compute_root_step(value: float, slope: float) -> float:
    """The step to the larger root of a parabola in c that has a second derivative of 1."""
    return math.sqrt(slope**2 - 2 * value) - slope if value < 0 else 0.0


def find_largest_root(
    multiply_both: Callable[[Array], tuple[Array, Array]],
    basis: LanczosBasis,
    atol: float,
    rtol: float,
    build_preconditioner: Callable[[float], Array] | None = None,
) -> float:
    """The c at which the lowest eigenvalue is within ``atol + rtol c^2`` of 0; 0 if none is found.

    ``multiply_both(block)`` returns ``block @ A`` and ``block @ B``, plus any multiples of the
    constant vector, which is the null vector of the new ``basis``. ``build_preconditioner(c)``
    returns a positive definite approximation of the matrix's inverse near c.
    """
    backend, width, dtype = basis.backend, basis.width, basis.rows.dtype
    products = backend.xp.empty((2, basis.capacity, basis.n), dtype)
    projected = np.zeros((2, basis.capacity, basis.capacity))
    c, preconditioner, previous = 0.0, None, np.empty((0, width))
    max_passes = min(max(basis.n // 8, 128), MAX_PASSES)
    while basis.passes < (max_passes if c else _MAX_PASSES_AT_ZERO):
        size = basis.size + width
        new, rows = slice(basis.size, size), basis.rows[1 : 1 + size]
        products[0, new], products[1, new] = multiply_both(basis.next_block)
        projected[:, new, :size] = to_host(products[:, new] @ rows.T)
        projected[:, :size, new] = projected[:, new, :size].mT
        a, b = projected[:, :size, :size]
        values, vectors = np.linalg.eigh(a + 2 * c * b)
        lowest = vectors[:, :width].T
        residuals = backend.asarray(lowest, dtype) @ products[0, :size]
        residuals += backend.asarray(2 * c * lowest, dtype) @ products[1, :size]
        residuals -= backend.asarray(values[:width, None] * lowest, dtype) @ rows
        residuals -= residuals.mean(axis=1, keepdims=True)
        value = float(values[0]) + c * c / 2
        c += compute_root_step(value, c + 2 * float(lowest[0] @ b @ lowest[0]))
        # The Kato-Temple bound, for a cluster of the lowest 1, 2, ... eigenvalues.
        norms = np.sqrt(to_host((residuals**2).sum(1, dtype=float)).cumsum() + value**2)
        gaps = np.diff(values, append=values[-1])[:width]
        is_accurate = (norms**2 <= (atol + rtol * c * c) * np.maximum(norms, gaps)).any()
        if is_accurate and norms[0] < MAX_RELATIVE_RESIDUAL * c * c:
            return c
        if build_preconditioner and c and basis.passes >= _PRECONDITIONER_PASS:
            preconditioner, build_preconditioner = build_preconditioner(c), None
        basis.append_product(residuals if preconditioner is None else residuals @ preconditioner)
        if size == basis.capacity:
            extremes = vectors[:, np.r_[: _LOWEST_BLOCKS * width, -_HIGHEST_BLOCKS * width : 0]]
            kept = np.linalg.qr(np.hstack([extremes, np.pad(previous, [(0, width), (0, 0)])]))[0]
            count = kept.shape[1]
            basis.restart_from(np.zeros(count), kept)
            products[:, :count] = backend.asarray(kept.T, dtype) @ products
            projected[:, :count, :count] = kept.T @ projected @ kept
        previous = lowest.T
    return 0.0
