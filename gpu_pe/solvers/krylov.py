"""Block Lanczos with full orthogonalization and thick restarts (Wu and Simon 2000).

One Krylov space holds both ends of the spectrum. The basis grows with no decision on the host, so
a GPU does not synchronize between passes; the host solves the projected problem after some of them.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpu_pe.arrays import Array, ceil_div, to_host
from gpu_pe.backends import Backend, CpuBackend
from gpu_pe.backends.orthogonalization import MIN_NOISE
from gpu_pe.errors import ConvergenceError
from gpu_pe.progress import track_progress
from gpu_pe.solvers.base import Eigenpairs, SymmetricOperator, compute_priority, rank_eigenvalues

MAX_PASSES = 1000  # and one more for each axis
# Small axes converge too: no residual exceeds this fraction of its own eigenvalue, or sqrt(tol).
MAX_RELATIVE_RESIDUAL = 3e-3
# A Ritz vector in a cluster at zero is still nearly random, so its residual shows only 1 / sqrt(n)
# of an eigenvalue beyond the cluster. That component grows at the rate at which the residual fell,
# so a one-sided search that ends at zero runs half as many passes again, and at least this many.
_CONFIRMATION_PASSES = 5
# From this order a GPU solves the projected problem faster than its host does.
_MIN_DEVICE_ORDER = 200


class ConvergenceCriteria(NamedTuple):
    """Which eigenpairs to find, and how accurately."""

    k: int
    select: str
    """Either "magnitude", "positive" or "negative"; or "lowest", of either sign."""
    tol: float
    """The residual limit, as a fraction of the largest magnitude."""
    zero_tolerance: float
    """An eigenvalue below this is not significant."""
    noise: float = 0.0
    """The rounding error of a product. No residual needs to be smaller."""
    scale: float = 0.0
    """An eigenvalue of smaller magnitude needs only the absolute accuracy of one of this size."""


class PassLimitError(ConvergenceError):
    """The search reached its pass limit. Its basis remains valid, so it can be resumed."""


class LanczosBasis:
    """An orthonormal basis, in rows, and the operator projected on it.

    Row 0 is the operator's null vector. Then come ``size`` rows that have been multiplied, then
    ``next_block``.
    """

    def __init__(
        self,
        backend: Backend,
        null_vector: np.ndarray,
        dtype: np.dtype,
        k: int,
        width: int,
        seed: int,
    ) -> None:
        self.backend, self.width, self.seed, self.size, self.passes = backend, width, seed, 0, 0
        self.n = n = len(null_vector)
        self.capacity = min(_get_restart_size(k, width), (n - 2 - width) // width * width)
        self.rows = backend.xp.empty((1 + self.capacity + width, n), dtype)
        self.rows[0] = backend.asarray(null_vector / np.linalg.norm(null_vector), dtype)
        # For each multiplied block, the ``projection`` of ``Backend.extend_basis``.
        self.projected = backend.xp.zeros((self.capacity, len(self.rows)))
        # Drawn on the host, so that a seed means the same on every backend. Each pass takes a
        # window of n columns, whose rows have about unit length.
        count = width * (n + MAX_PASSES + k + self.capacity)
        bits = np.random.PCG64(seed).random_raw(ceil_div(count, 4)).view(np.int16)[:count]
        self.noise = backend.asarray(bits.reshape(width, -1)) * dtype.type(math.sqrt(3 / n) / 2**15)
        self._extend_basis(self.noise[:, :n].copy(), self.projected[:width])

    @property
    def next_block(self) -> Array:
        return self.rows[1 + self.size : 1 + self.size + self.width]

    def append_product(self, product: Array) -> None:
        """Record the operator's product with ``next_block``, which gives the block after it."""
        projection = self.projected[self.size : self.size + self.width]
        self.size, self.passes = self.size + self.width, self.passes + 1
        self._extend_basis(product, projection)

    def _extend_basis(self, block: Array, projection: Array) -> None:
        stop, noise = 1 + self.size + self.width, self.noise[:, self.passes : self.passes + self.n]
        self.backend.extend_basis(self.rows[:stop], block, noise, projection[:, :stop])

    def start_ritz_pairs(self) -> Callable[[], tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Queue the download of the projected problem. The returned function solves it, for the
        Ritz values, their vectors' coefficients (in columns) and their residuals.
        """
        size, width = self.size, self.width
        wait_for_download = self.backend.start_download(self.projected[:size])

        def solve_projected() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            projected = wait_for_download()[:, 1 : 1 + size + width]
            if not np.isfinite(projected).all():
                raise ConvergenceError(
                    "the solver found NaN; did the distances change while it ran?"
                )
            backend = self.backend if size >= _MIN_DEVICE_ORDER else CpuBackend()
            values, coefficients = map(
                to_host, backend.eigh(backend.asarray(projected[:, :size].copy()), True)
            )
            last, gram = coefficients[-width:], projected[-width:, size:]
            return values, coefficients, np.sqrt(abs((last * (gram @ last)).sum(0)))

        return solve_projected

    def compute_ritz_vectors(self, coefficients: np.ndarray) -> Array:
        weights = self.backend.asarray(coefficients.T, self.rows.dtype)
        return weights @ self.rows[1 : 1 + len(coefficients)]

    def restart_from(self, values: np.ndarray, coefficients: np.ndarray) -> None:
        """Keep only these Ritz pairs, and ``next_block``."""
        next_block, self.size = self.next_block, len(values)
        self.rows[1 : 1 + self.size] = self.compute_ritz_vectors(coefficients)
        self.next_block[...] = next_block
        self.projected[: self.size, 1 : 1 + self.size] = self.backend.asarray(np.diag(values))


def estimate_workspace_bytes(n: int, k: int, width: int, dtype: np.dtype) -> int:
    """The basis, the half of it that a restart keeps, and a few blocks."""
    return (3 * _get_restart_size(k, width) // 2 + 12 * width) * n * dtype.itemsize


def find_eigenpairs(
    operator: SymmetricOperator,
    basis: LanczosBasis,
    criteria: ConvergenceCriteria,
    max_passes: int | None = None,
) -> Eigenpairs:
    """The k eigenpairs that ``criteria.select`` ranks first, from a new or partly built basis."""
    k, width = criteria.k, basis.width
    max_passes = min(max_passes or MAX_PASSES, MAX_PASSES) + k
    test_size, previous_test, confirmed_at = width * (1 + ceil_div(k, width)), None, math.inf
    with track_progress("embedding", None, "passes") as advance:
        while True:
            while basis.size < test_size:
                basis.append_product(operator.multiply(basis.next_block))
                advance(1)
            solve_projected, passes = basis.start_ritz_pairs(), basis.passes
            is_full, test_cost = basis.size == basis.capacity, _estimate_test_cost(basis)
            # A GPU runs the next pass during the host's test, unless that wastes much at the end.
            is_host_test = operator.backend.name == "cuda" and basis.size < _MIN_DEVICE_ORDER
            if is_host_test and test_cost > 0.3 and not is_full:
                basis.append_product(operator.multiply(basis.next_block))
            unscaled_values, coefficients, residuals = solve_projected()
            values, residuals = operator.factor * unscaled_values, abs(operator.factor) * residuals
            order = rank_eigenvalues(values, criteria.select)
            excess = _compute_excess(values[order], residuals[order], criteria, basis.n)
            if excess <= 1:
                extra_passes = 0 if criteria.select == "lowest" else passes // 2
                extra_passes = max(extra_passes, _CONFIRMATION_PASSES)
                excess, confirmed_at = 1, min(confirmed_at, passes + extra_passes)
                if passes >= confirmed_at or not _ends_at_zero(values[order[:k]], criteria):
                    break
            if passes >= max_passes:
                raise PassLimitError(f"block Lanczos did not converge in {passes} passes")
            # Convergence accelerates, so the next test comes well before this rate would end it.
            rate = (
                math.log(previous_test[1] / excess) / (passes - previous_test[0])
                if previous_test
                else 0.0
            )
            previous_test = passes, excess
            interval = max(1, int(math.log(excess) / max(1.5 * rate, 2.0)), min(int(test_cost), 8))
            if is_full:
                kept = order[: basis.capacity // width // 2 * width]
                basis.restart_from(unscaled_values[kept], coefficients[:, kept])
                test_size = basis.size
            test_size = min(max(test_size + interval * width, basis.size), basis.capacity)

    residual, gap = residuals[order[0]], abs(values[order[0]] - values[order[1]])
    error = float(residual if gap <= residual else residual**2 / gap)
    values = values[order[:k]]
    if _may_lack_copies(values, width, criteria):
        size = estimate_workspace_bytes(operator.n, k, k, operator.dtype)
        operator.backend.check_memory(size, "finding repeated eigenvalues", "ask for fewer axes")
        wider = LanczosBasis(
            operator.backend, operator.null_vector, operator.dtype, k, k, basis.seed
        )
        return find_eigenpairs(operator, wider, criteria, max_passes)
    return Eigenpairs(values, basis.compute_ritz_vectors(coefficients[:, order[:k]]), values, error)


def _get_restart_size(k: int, width: int) -> int:
    return width * max(8, ceil_div(4 * k + 12 * min(width, 16), width))


def _estimate_test_cost(basis: LanczosBasis) -> float:
    """The time of a convergence test, in passes. Measured with bench/test_embed.py."""
    if basis.backend.name == "cpu":
        return 5e-8 * basis.size**2 / (1e-4 + 1.5e-10 * basis.n**2)
    pass_seconds = 1e-4 + 2e-13 * basis.rows.itemsize * basis.n**2
    return (2e-4 + 7e-8 * min(basis.size, _MIN_DEVICE_ORDER) * basis.size) / pass_seconds


def _ends_at_zero(values: np.ndarray, criteria: ConvergenceCriteria) -> bool:
    priority = compute_priority(values[-1], criteria.select)
    return criteria.select != "magnitude" and bool(priority <= criteria.zero_tolerance)


def _compute_residual_limits(values: np.ndarray, criteria: ConvergenceCriteria) -> np.ndarray:
    magnitudes, tol = abs(values), criteria.tol
    limits = max(MAX_RELATIVE_RESIDUAL, tol**0.5) * np.maximum(magnitudes, criteria.scale)
    limits = np.maximum(limits, np.maximum(criteria.zero_tolerance - magnitudes, criteria.noise))
    return np.minimum(limits, tol * magnitudes.max()) + 1e5 * MIN_NOISE


def _compute_excess(
    values: np.ndarray, residuals: np.ndarray, criteria: ConvergenceCriteria, n: int
) -> float:
    """The largest ratio of a residual to its limit, for Ritz pairs in the order of selection.

    The next pair from each end counts too, for as long as it could still overtake the k-th. If one
    sign has fewer than k axes, the first pair after them must show that no other exists.
    """
    k, priorities = criteria.k, compute_priority(values, criteria.select)
    limits = _compute_residual_limits(values, criteria)
    if criteria.select != "lowest" and _ends_at_zero(values[:k], criteria):
        count = int((priorities > criteria.zero_tolerance).sum())
        margin = (criteria.zero_tolerance - priorities[count]) / math.sqrt(n)
        limits[count] = max(margin, criteria.noise) + 1e5 * MIN_NOISE
        return float(np.max((residuals / limits)[: count + 1]))
    if criteria.select == "magnitude":
        # The residual of a vector in a cluster at zero is about half the cluster's radius.
        is_zero = priorities <= criteria.zero_tolerance
        limits[is_zero] = np.minimum(limits[is_zero], criteria.zero_tolerance / 4 + 1e5 * MIN_NOISE)
    limits[k:] += max(priorities[k - 1], 0) - priorities[k:]
    next_candidates = k + np.array([values[k:].argmax(), values[k:].argmin()])
    return float(np.max((residuals / limits)[[*range(k), *next_candidates]]))


def _may_lack_copies(values: np.ndarray, width: int, criteria: ConvergenceCriteria) -> bool:
    """Whether a whole block of equal eigenvalues precedes the k-th.

    A block finds at most ``width`` copies, and residuals do not show that any are missing.
    """
    if criteria.k <= width:
        return False
    ordered = np.sort(values)
    accuracy = _compute_residual_limits(ordered, criteria)[width - 1 :]
    spreads = ordered[width - 1 :] - ordered[: 1 - width]
    last = max(compute_priority(values, criteria.select).min(), criteria.zero_tolerance)
    gaps = compute_priority(ordered[width - 1 :], criteria.select) - last
    return bool(np.any((gaps > accuracy) & (spreads <= np.minimum(100 * accuracy, gaps / 10))))
