"""Selects a solver by the size and the number of axes, and runs it on a commonality."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from gpu_pe.arrays import Array, get_epsilon
from gpu_pe.backends import Backend
from gpu_pe.errors import ConvergenceError, InputError, TooLargeError
from gpu_pe.geometry.commonality import MAX_CACHED_ORDER, CenteredOperator, is_matrix_cached
from gpu_pe.memory import format_bytes
from gpu_pe.solvers import dense, krylov
from gpu_pe.solvers.base import Eigenpairs, compute_priority
from gpu_pe.sources.distances import Distances
from gpu_pe.sources.input import Input, Job
from gpu_pe.sources.plan import check_job_memory
from gpu_pe.threads import single_threaded_blas

# A small matrix is decomposed whole: that takes milliseconds, and gives the exact signature.
_MAX_ALWAYS_DENSE_ORDER = 256
_DEFAULT_TOL = {np.dtype(np.float32): 1e-5, np.dtype(np.float64): 1e-8}
# An eigenvalue below this multiple of the float32 product's error is recomputed in float64.
_MIN_SIGNAL_TO_NOISE = 32
_CONVERGENCE_HINTS = {
    "magnitude": "ask for fewer axes, or raise tol",
    "positive": "ask for fewer axes, or use select='magnitude'",
}


@dataclass(frozen=True)
class Solver:
    """The method for k axes (None: all of them) of n objects."""

    n: int
    k: int | None
    dtype: np.dtype
    tol: float | None = None
    seed: int = 0
    basis: krylov.LanczosBasis | None = None
    """About the centroid, from ``validate_input``. It serves one call of ``find_eigenpairs``."""
    max_workspace_bytes: float = math.inf
    """What the memory budget leaves for a fallback to float64 or to the dense solver."""

    def __post_init__(self) -> None:
        if self.tol is not None and not (
            isinstance(self.tol, float | np.floating) and 0 < self.tol < 1
        ):
            raise InputError(f"tol must be a number between 0 and 1, not {self.tol!r}")
        if not isinstance(self.seed, int | np.integer) or self.seed < 0:
            raise InputError(f"seed must be a non-negative integer, not {self.seed!r}")
        work_dtype = np.dtype(np.float64) if self.is_dense else self.dtype
        if self.tol is not None and self.tol < (min_tol := 8 * get_epsilon(work_dtype)):
            raise ConvergenceError(
                f"the solver cannot converge to tol={self.tol:g} in {work_dtype}, "
                f"only to {min_tol:.2g}"
            )
        if self.is_dense and self.n > dense.MAX_ORDER:
            raise TooLargeError(
                f"{self.job.description} needs {format_bytes(self.job.workspace_bytes)}, and the "
                f"dense solver takes at most {dense.MAX_ORDER:,} objects; "
                f"{self.job.remediation_hint}"
            )

    @property
    def is_dense(self) -> bool:
        return self.k is None or self.n <= _MAX_ALWAYS_DENSE_ORDER or self.k > self._max_krylov_axes

    @property
    def _max_krylov_axes(self) -> int:
        return self.n // 16

    @property
    def job(self) -> Job:
        n, description = self.n, f"finding {self.k or 'all'} axes of {self.n:,} objects"
        if self.k is None or self.is_dense:
            remediation_hint = (
                f"ask for fewer axes (up to {self._max_krylov_axes:,} need no dense solver)"
            )
            return Job(
                description,
                dense.estimate_workspace_bytes(n),
                remediation_hint,
                2,
                dense.estimate_cpu_seconds(n),
                "dense",
            )
        size = krylov.estimate_workspace_bytes(n, self.k, 16, self.dtype)
        size += n * n * self.dtype.itemsize if n <= MAX_CACHED_ORDER else 0
        remediation_hint = "ask for fewer axes, or use landmarks"
        return Job(description, size, remediation_hint, 8 + self.k // 4, solver="block Lanczos")

    def apply_budget(self, distance_input: Input, job: Job) -> "Solver":
        """This solver, with its fallbacks limited to what ``memory`` leaves during ``job``."""
        if distance_input.memory_limit is None or self.is_dense:
            return self
        unused_bytes = distance_input.memory_limit - distance_input.plan(job).memory_bytes
        return replace(self, max_workspace_bytes=unused_bytes + self.job.workspace_bytes)

    def validate_input(self, distance_input: Input) -> tuple[Distances, "Solver"]:
        """The validated distances, and this solver with the product that validation computed."""
        solver = self

        def make_first_block(backend: Backend) -> Array | None:
            nonlocal solver
            if self.is_dense or is_matrix_cached(self.n, backend):
                return None
            solver = replace(self, basis=(basis := self._create_basis(backend, np.ones(self.n))))
            return basis.next_block

        with single_threaded_blas:
            distances = distance_input.open(self.job, make_first_block)
            if solver.basis and distances.first_product is not None:
                solver.basis.append_product(distances.first_product)
        return distances, solver

    def find_eigenpairs(
        self,
        operator: CenteredOperator,
        select: str,
        zero_tolerance: float | None = None,
        scale: float = 0.0,
    ) -> Eigenpairs:
        """The eigenpairs that the dense solver would select. See ``ConvergenceCriteria``.

        Block Lanczos is repeated in float64 if float32 cannot resolve a selected eigenvalue, and
        the dense solver takes over if it does not converge.
        """
        if self.k is None or self.is_dense:
            return dense.find_eigenpairs(operator, self.k or self.n, select)
        threshold, tolerance = operator.compute_tolerances(False, np.float64)
        if zero_tolerance is None:
            zero_tolerance = tolerance if select == "magnitude" else threshold
        tol, noise = self.tol or _DEFAULT_TOL[self.dtype], operator.estimate_product_error()
        criteria = krylov.ConvergenceCriteria(self.k, select, tol, zero_tolerance, noise, scale)
        # After n / 8 passes, the dense solver is the faster way to separate a cluster at zero.
        max_passes = None if select == "magnitude" else max(self.n // 8, 64)
        with single_threaded_blas:
            basis = self.basis or self._create_basis(operator.backend, operator.null_vector)
            try:
                eigenpairs = krylov.find_eigenpairs(operator, basis, criteria, max_passes)
            except krylov.PassLimitError:
                eigenpairs = None
        if eigenpairs is None:
            return self._resolve_unconverged_solve(operator, basis, criteria)
        # With a scale, the search needs that resolution even for an eigenvalue of zero.
        priorities = compute_priority(eigenpairs.values, select)
        smallest = scale or priorities[priorities > zero_tolerance].min(initial=math.inf)
        if self.dtype == np.float64 or smallest >= _MIN_SIGNAL_TO_NOISE * noise:
            return eigenpairs
        del basis, eigenpairs
        widened = replace(self, dtype=np.dtype(np.float64), tol=tol, basis=None)
        size = krylov.estimate_workspace_bytes(self.n, self.k, 8, widened.dtype)
        self._check_workspace(operator.backend, size, "resolving small axes in float64")
        return widened.find_eigenpairs(operator.to_float64(), select, zero_tolerance, scale)

    def _resolve_unconverged_solve(
        self,
        operator: CenteredOperator,
        basis: krylov.LanczosBasis,
        criteria: krylov.ConvergenceCriteria,
    ) -> Eigenpairs:
        """Run the dense solver if it fits, and otherwise block Lanczos up to its last pass.

        A search for negative axes first tries the cheaper test that there is none.
        """
        try:
            if criteria.select == "negative":
                self._check_workspace(operator.backend, 16 * self.n**2, "a Cholesky test")
                if dense.is_positive_semidefinite(operator, criteria.zero_tolerance):
                    zero = np.zeros(1)
                    return Eigenpairs(zero, operator.backend.xp.zeros((1, self.n)), zero)
            if self.n > dense.MAX_ORDER:
                raise TooLargeError(f"the dense solver takes at most {dense.MAX_ORDER:,} objects")
            size = dense.estimate_workspace_bytes(self.n)
            self._check_workspace(operator.backend, size, "the dense solver")
        except TooLargeError as error:
            with single_threaded_blas, suppress(krylov.PassLimitError):
                return krylov.find_eigenpairs(operator, basis, criteria)
            hint = _CONVERGENCE_HINTS.get(criteria.select, "use correction='clip' or 'flip'")
            raise ConvergenceError(
                f"block Lanczos did not converge in {basis.passes} passes, because the selected "
                f"eigenvalues are clustered, and {error}; otherwise {hint}"
            ) from None
        return dense.find_eigenpairs(operator, criteria.k, criteria.select)

    def _check_workspace(self, backend: Backend, size: int, description: str) -> None:
        hint = "allow more memory"
        job = Job(description, size, hint)
        check_job_memory(job, size, self.max_workspace_bytes, "the memory budget is left")
        backend.check_memory(size, description, hint)

    def _create_basis(self, backend: Backend, null_vector: np.ndarray) -> krylov.LanczosBasis:
        # BLAS, which multiplies a cached matrix, gains nothing from more than 8 vectors.
        width = (
            8 if is_matrix_cached(self.n, backend) else backend.get_block_width(self.n, self.dtype)
        )
        return krylov.LanczosBasis(
            backend, null_vector, self.dtype, self.k or self.n, width, self.seed
        )
