"""The counts of positive, negative and zero axes (Theorem 2)."""

from dataclasses import dataclass
from typing import Any, Self, Unpack

import numpy as np

from gpu_pe.arrays import count_signs
from gpu_pe.geometry.commonality import CenteredOperator
from gpu_pe.geometry.spectrum import Solver
from gpu_pe.solvers import dense
from gpu_pe.sources.input import SourceOptions, as_input

MAX_EXACT_OBJECTS = 4096  # the full spectrum at this order takes a few seconds on a CPU
_BOUNDING_AXES = 64


@dataclass(frozen=True)
class Signature:
    """How many eigenvalues are positive, negative and zero. The same about every centre.

    Attributes
    ----------
    exact : bool
        False when only part of the spectrum was computed. The counts are then lower bounds.
    tolerance : float
        An eigenvalue up to this size counts as zero. It allows for the rounding of the input.
    """

    positive: int
    negative: int
    zero: int
    exact: bool
    tolerance: float

    @classmethod
    def from_eigenvalues(cls, values: np.ndarray, n: int, tolerance: float, complete: bool) -> Self:
        """From some eigenvalues. ``complete`` says that no other exceeds the tolerance."""
        positive, negative = count_signs(values, tolerance)
        zero = n - positive - negative if complete else 1
        return cls(positive, negative, zero, complete, tolerance)

    def __str__(self) -> str:
        if self.exact:
            return f"{self.positive:,} positive, {self.negative:,} negative, {self.zero:,} zero"
        return f"{self.positive:,} or more positive, {self.negative:,} or more negative"


def count_signature(centered: CenteredOperator, values: np.ndarray, select: str) -> Signature:
    """From all eigenvalues, or from the first few that ``select`` ranks. Scaled, as a solver's."""
    n, unit = centered.n, centered.distances.unit
    tolerance = centered.compute_tolerances(len(values) == n, np.float64)[1]
    reached_zero = select == "magnitude" and bool(abs(values).min() <= tolerance)
    is_complete = len(values) == n or reached_zero
    return Signature.from_eigenvalues(values * unit, n, tolerance * unit, is_complete)


def signature(
    distances: Any, *, exact: bool | None = None, **options: Unpack[SourceOptions]
) -> Signature:
    """The signature of a distance matrix. It is proto-Euclidean when no axis is negative.

    Parameters
    ----------
    distances : (n, n) array
    exact : bool, optional
        The exact counts cost n^3 steps. By default they are computed up to 4,096 objects; above
        that, the 64 axes largest in magnitude give lower bounds.

    Examples
    --------
    >>> print(signature([[0, 1, 2, 1], [1, 0, 1, 2], [2, 1, 0, 1], [1, 2, 1, 0]]))
    2 positive, 1 negative, 1 zero
    """
    data = as_input(distances, **options)
    is_exact = data.n <= MAX_EXACT_OBJECTS if exact is None else exact
    solver = Solver(data.n, None if is_exact else _BOUNDING_AXES, data.dtype)
    solver = solver.apply_budget(data, solver.job)
    centered = CenteredOperator(data.open(solver.job))
    if not solver.is_dense:
        values = solver.find_eigenpairs(centered, "magnitude").values
        return count_signature(centered, values, "magnitude")
    tolerance = centered.compute_tolerances(built=True)[1]
    positive, negative = dense.compute_inertia(centered, tolerance)
    zero = data.n - positive - negative
    return Signature(positive, negative, zero, True, tolerance * centered.distances.unit)
