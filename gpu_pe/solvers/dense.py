"""Every eigenvalue, from the matrix built whole. In float64 whatever the input."""

from typing import Any

import numpy as np

from gpu_pe.arrays import Array, to_host
from gpu_pe.progress import announce_step
from gpu_pe.solvers.base import Eigenpairs, SymmetricOperator, rank_eigenvalues

MAX_ORDER = 32_000  # LAPACK counts its workspace of 2 n^2 numbers in 32 bits


def estimate_workspace_bytes(n: int) -> int:
    """The matrix, the eigenvectors, and the solver's workspace, which is largest on a GPU."""
    return 5 * 8 * n * n


def estimate_cpu_seconds(n: int) -> float:
    """Roughly, to decide whether to start CUDA."""
    return 5e-11 * n**3


def compute_spectrum(operator: SymmetricOperator) -> np.ndarray:
    """All eigenvalues, ascending."""
    return to_host(_decompose_operator(operator, False)[0])


def compute_inertia(operator: SymmetricOperator, tolerance: float) -> tuple[int, int]:
    """How many eigenvalues are above the tolerance, and how many below its negative."""
    with announce_step(
        f"counting {operator.n:,} eigenvalues", estimate_cpu_seconds(operator.n) / 2
    ):
        return operator.backend.compute_inertia(operator.build_matrix(), tolerance)


def is_positive_semidefinite(operator: SymmetricOperator, tolerance: float) -> bool:
    """Whether every eigenvalue exceeds ``-tolerance``. Cholesky's method needs two matrices."""
    with announce_step("testing for negative eigenvalues", estimate_cpu_seconds(operator.n) / 10):
        matrix = operator.build_matrix()
        matrix.reshape(-1)[:: operator.n + 1] += tolerance
        return operator.backend.is_positive_definite(matrix)


def find_eigenpairs(operator: SymmetricOperator, k: int, select: str) -> Eigenpairs:
    values, vectors = _decompose_operator(operator, True)
    values = to_host(values)
    selected = rank_eigenvalues(values, select)[:k]
    return Eigenpairs(values[selected], vectors.T[selected], values)


def _decompose_operator(operator: SymmetricOperator, vectors: bool) -> tuple[Array, Any]:
    with announce_step(f"finding all {operator.n:,} eigenvalues", estimate_cpu_seconds(operator.n)):
        return operator.backend.eigh(operator.build_matrix(), vectors)
