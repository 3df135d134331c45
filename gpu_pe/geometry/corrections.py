"""Corrections that make distances Euclidean. None is ever applied unless it is asked for."""

import math
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from gpu_pe.arrays import Array, get_epsilon, get_float_dtype, to_host
from gpu_pe.backends import Backend
from gpu_pe.backends.base import RowStatistics
from gpu_pe.backends.scaling import DistanceScaling
from gpu_pe.errors import ConvergenceError, InputError
from gpu_pe.geometry.commonality import CenteredOperator, compute_zero_tolerance
from gpu_pe.geometry.spectrum import Solver
from gpu_pe.solvers import dense
from gpu_pe.solvers.krylov import LanczosBasis
from gpu_pe.solvers.quadratic import compute_root_step, find_largest_root
from gpu_pe.sources.base import Source, TransformedSource
from gpu_pe.sources.distances import Distances
from gpu_pe.threads import single_threaded_blas

ADDITIVE = "lingoes", "cailliez"
CORRECTIONS = "clip", "flip", *ADDITIVE
_SIGN_TOL = 0.03  # the solver's tolerance, in the test for a negative eigenvalue
_COARSE_TOL = 3e-4  # the same, in the first iterations of ``_iterate_eigenproblems``
_MIN_DAVIDSON_ORDER = 128  # below it, a few dense eigenproblems take less time
# Up to this order, the dense solver is faster than Lanczos on the clustered lowest eigenvalues.
_DENSE_ORDER = {"lingoes": 512, "cailliez": 400}
# A Cailliez constant that float32 determines less accurately is recomputed in float64.
_MAX_RELATIVE_ERROR = 1e-3


@dataclass(frozen=True)
class Correction:
    """A correction that was applied.

    Attributes
    ----------
    name : "clip", "flip", "lingoes" or "cailliez"
    constant : float
        As R reports it: Lingoes turns d into sqrt(d^2 + 2c), and Cailliez into d + c. Else 0.
    """

    name: str
    constant: float = 0.0

    def add_constant(self, values: Array, squared: bool) -> Array:
        """Every stored value, corrected, as a new array."""
        result = values.astype(np.float64)
        np.maximum(result, 0, out=result)
        adds_to_squares = self.name == "lingoes"
        if adds_to_squares != squared:
            result **= 2 if adds_to_squares else 0.5
        result += 2 * self.constant if adds_to_squares else self.constant
        if adds_to_squares != squared:
            result **= 0.5 if adds_to_squares else 2
        return result.astype(get_float_dtype(values.dtype), copy=False)

    def apply_to_queries(
        self, backend: Backend, panel: Array, squared: bool, zero_tolerance: float
    ) -> Array:
        """Correct a panel of query distances, except for one zero distance in each row."""
        rows, nearest = backend.xp.arange(len(panel)), panel.argmin(1)
        corrected = self.add_constant(panel, squared)
        corrected[rows, nearest] *= panel[rows, nearest] > zero_tolerance
        return corrected


class _PlainDistances(NamedTuple):
    """The plain distances D, scaled as the roots of S are, with a diagonal of exact zeros."""

    source: Source
    scaling: DistanceScaling
    sums: np.ndarray
    cubes: float
    diagonal: Array
    """The rounding errors on the diagonal of ``source``, which the constant must not amplify."""

    @classmethod
    def from_distances(cls, distances: Distances) -> Self:
        source, scaling = distances.source, distances.scaling
        if scaling.squared:
            source = TransformedSource(source, _compute_roots)
            scaling = DistanceScaling(False, math.sqrt(scaling.scale))
        sums, cubes, diagonals = zip(*source.map_rows(_sum_odd_powers, scaling.scale), strict=True)
        diagonal = source.backend.asarray(np.concatenate(diagonals), distances.dtype)
        scaling = DistanceScaling(True, scaling.scale)
        return cls(source, scaling, np.concatenate(sums), sum(cubes), diagonal)

    def multiply_block(self, block: Array) -> Array:
        mean = float(self.sums.mean()) / len(self.sums)
        product = self.source.multiply_squared(block, self.scaling, mean, True)
        return product + mean * block.sum(1, keepdims=True) - block * self.diagonal


def check_correction(name: str | None) -> None:
    if name is not None and name not in CORRECTIONS:
        raise InputError(f"correction must be one of {', '.join(CORRECTIONS)}, not {name!r}")


def apply_correction(
    distances: Distances, name: str, solver: Solver
) -> tuple[Distances, Correction]:
    """The distances with the least constant added that makes them Euclidean."""
    is_dense = solver.is_dense or distances.n <= _DENSE_ORDER[name]
    solver = replace(solver, k=None if is_dense else 1)
    if name == "cailliez":
        # BLAS takes longer to wake its threads than to factor a small matrix.
        with single_threaded_blas if distances.n <= _DENSE_ORDER[name] else nullcontext():
            return _apply_cailliez_correction(distances, solver)
    centered = CenteredOperator(distances)
    if is_dense:
        value, error = float(dense.compute_spectrum(centered)[0]), 0.0
    else:
        lowest = solver.find_eigenpairs(centered, "negative", _compute_threshold(centered, True))
        value, error = float(lowest.values[0]), lowest.error
    is_negative = value < -_compute_threshold(centered, True)
    correction = Correction(name, (error - value) * distances.unit if is_negative else 0.0)
    if not correction.constant:
        return distances, correction
    return _build_corrected_distances(distances, correction, None), correction


def _compute_threshold(centered: CenteredOperator, is_uncorrected: bool) -> float:
    """The magnitude above which a negative eigenvalue needs a correction."""
    if is_uncorrected:
        threshold = centered.compute_tolerances(True)[0] / 2
        return threshold + centered.compute_half_precision_tolerance()
    return compute_zero_tolerance(centered.n, centered.distances.norm, centered.dtype) / 2


def _find_lowest_eigenvalue(
    distances: Distances, solver: Solver, constant: float, coarse_tol: float | None
) -> tuple[float, Array, Solver]:
    """The lowest eigenvalue in the user's units (0 unless it is negative) and its vector as a row.

    The third result is the solver for the next iteration: the dense one, once that was needed.
    """
    centered, select = CenteredOperator(distances), "lowest" if constant else "negative"
    threshold = _compute_threshold(centered, not constant)
    # An error e in the eigenvalue changes the constant by at most about e / constant.
    eigenpairs = replace(solver, tol=coarse_tol or solver.tol).find_eigenpairs(
        centered, select, threshold, constant**2 / distances.unit
    )
    # The dense solver also returns the constant vector, whose eigenvalue no correction changes.
    # Rounding or asymmetry can make that eigenvalue the lowest.
    vectors = eigenpairs.vectors[:2]
    is_constant = float(vectors[0].sum()) ** 2 > centered.n / 2
    index = int(abs(vectors.sum(1)).argmin()) if is_constant else 0
    value, vector = float(eigenpairs.values[index]), vectors[index][None] - vectors[index].mean()
    solver = replace(solver, k=None) if len(eigenpairs.spectrum) == distances.n else solver
    return value * distances.unit if value < -threshold else 0.0, vector, solver


def _apply_cailliez_correction(
    distances: Distances, solver: Solver
) -> tuple[Distances, Correction]:
    """Search in the input's precision, and in float64 if that cannot resolve the constant."""
    is_float64 = distances.dtype == np.float64
    if is_float64 or not solver.is_dense:
        corrected, correction = _find_cailliez_constant(distances, solver)
        error = _compute_threshold(CenteredOperator(corrected), False) * corrected.unit
        if is_float64 or not 0 < _MAX_RELATIVE_ERROR * correction.constant**2 < error:
            return corrected, correction
    source = TransformedSource(distances.source, lambda _, panel, *__: panel.astype(float))
    source.dtype = np.dtype(np.float64)
    widened = Distances(source, distances.input_metadata)
    correction = _find_cailliez_constant(widened, replace(solver, dtype=widened.dtype))[1]
    distances.passes += widened.passes
    if not correction.constant:
        return distances, correction
    plain = _PlainDistances.from_distances(distances)
    return _build_corrected_distances(distances, correction, plain), correction


def _find_cailliez_constant(distances: Distances, solver: Solver) -> tuple[Distances, Correction]:
    """The constant c is where the smallest eigenvalue of ``B - c HDH + c^2 H / 2`` reaches zero."""
    centered, lowest, constant = CenteredOperator(distances), None, 0.0
    if not solver.is_dense:
        lowest = _find_lowest_eigenvalue(distances, solver, 0.0, _SIGN_TOL)
        is_euclidean = not lowest[0]
    else:
        is_euclidean = dense.is_positive_semidefinite(centered, _compute_threshold(centered, True))
    if is_euclidean:
        return distances, Correction("cailliez")
    plain = _PlainDistances.from_distances(distances)
    if lowest is None and distances.n >= _MIN_DAVIDSON_ORDER:
        constant = _search_matrices(centered, plain, solver.seed)
    elif lowest is not None and not lowest[2].is_dense:
        constant = _search_products(centered, plain, solver.seed)
    if not constant:
        lowest = lowest or _find_lowest_eigenvalue(distances, solver, 0.0, None)
        return _iterate_eigenproblems(distances, plain, *lowest)
    correction = Correction("cailliez", constant * math.sqrt(distances.unit))
    return _build_corrected_distances(distances, correction, plain), correction


def _search_products(centered: CenteredOperator, plain: _PlainDistances, seed: int) -> float:
    """The scaled constant, or 0 if the search does not converge."""
    backend, n, dtype = centered.backend, centered.n, centered.dtype

    def multiply_both(block: Array) -> tuple[Array, Array]:
        return centered.factor * centered.multiply(block), plain.multiply_block(block) / -2

    atol = _compute_threshold(centered, False) / 16
    with single_threaded_blas:
        basis = LanczosBasis(backend, np.ones(n), dtype, 1, backend.get_block_width(n, dtype), seed)
        return find_largest_root(multiply_both, basis, atol, rtol=1e-10)


def _search_matrices(centered: CenteredOperator, plain: _PlainDistances, seed: int) -> float:
    """The same in float64, with a preconditioner. A Cholesky factorization verifies the result."""
    backend, n, threshold = centered.backend, centered.n, _compute_threshold(centered, False)
    terms = backend.asarray(plain.sums - plain.sums.mean() / 2) / n
    roots = plain.source.double_center(plain.scaling, terms, 0.5, np.float64)
    roots.reshape(-1)[:: n + 1] += plain.diagonal / 2

    def multiply_both(block: Array) -> tuple[Array, Array]:
        return centered.factor * centered.multiply(block), block @ roots

    def build_matrix(c: float) -> Array:
        matrix = centered.build_matrix()
        matrix += 2 * c * roots
        matrix.reshape(-1)[:: n + 1] += c * c / 2 + threshold
        return matrix

    def invert_definite_matrix(c: float) -> Array:
        c *= 1.5
        while not backend.is_positive_definite(build_matrix(c)):
            c *= 1.5
        return backend.xp.linalg.inv(build_matrix(c))

    basis = LanczosBasis(backend, np.ones(n), centered.dtype, 1, 3, seed)
    c = find_largest_root(multiply_both, basis, threshold / 16, 0, invert_definite_matrix)
    return c if c and backend.is_positive_definite(build_matrix(c)) else 0.0


def _iterate_eigenproblems(
    distances: Distances, plain: _PlainDistances, value: float, vector: Array, solver: Solver
) -> tuple[Distances, Correction]:
    """Find the Cailliez constant from the lowest eigenpair, also where eigenvalues are clustered.

    Along any one vector the matrix is a parabola in c, whose root cannot exceed the constant.
    Stepping to it from each eigenvector converges quadratically, so the first solves may be coarse.
    """
    if not value:
        return distances, Correction("cailliez")
    is_coarse = not solver.is_dense
    constant, unit = 0.0, math.sqrt(distances.unit)
    for _ in range(50):
        product = plain.multiply_block(distances.backend.asarray(vector, distances.dtype))
        slope = constant / unit - float((product * vector).sum(dtype=np.float64))
        step = unit * compute_root_step(value / distances.unit, slope)
        constant += step
        correction = Correction("cailliez", constant)
        corrected = _build_corrected_distances(distances, correction, plain)
        step_tolerance = 0.0 if solver.is_dense else get_epsilon(distances.dtype) ** 0.3
        # Along another vector the slope may be as small as the constant, and the step longer.
        if max(step, -value / constant) <= step_tolerance * constant and not is_coarse:
            return corrected, correction
        is_coarse = not solver.is_dense and step > 0.03 * constant
        tol = max(_COARSE_TOL * (step / constant) ** 2, _COARSE_TOL / 100) if is_coarse else None
        value, vector, solver = _find_lowest_eigenvalue(corrected, solver, constant, tol)
        distances.passes = corrected.passes
    raise ConvergenceError("the Cailliez constant did not converge; try correction='lingoes'")


def _build_corrected_distances(
    distances: Distances, correction: Correction, plain: _PlainDistances | None
) -> Distances:
    corrected = Distances(_CorrectedSource(distances, correction, plain), distances.input_metadata)
    corrected.passes = distances.passes
    # The input's asymmetry remains, although the corrected source does not measure it again.
    corrected.rounding = distances.rounding / distances.scaling.scale * corrected.scaling.scale
    return corrected


class _CorrectedSource(TransformedSource):
    """``S + linear D + offset`` off the diagonal. Its sums and products follow from S's and D's."""

    def __init__(
        self, distances: Distances, correction: Correction, plain: _PlainDistances | None
    ) -> None:
        squared = distances.scaling.squared
        super().__init__(distances.source, partial(_correct_off_diagonal, correction, squared))
        self._distances, self._plain, self._diagonal = distances, plain, np.zeros(distances.n)
        self._largest = float(correction.add_constant(np.array([distances.largest]), squared)[0])
        if plain is None:
            self._linear, self._offset = 0.0, 2 * correction.constant / distances.unit
        else:
            c = correction.constant / math.sqrt(distances.unit)
            self._linear, self._offset = 2 * c, c * c

    def compute_row_statistics(self, scaling: DistanceScaling) -> RowStatistics:
        distances, linear, offset = self._distances, self._linear, self._offset
        n, ratio = distances.n, distances.unit / scaling.unit
        roots, cubes = (self._plain.sums, self._plain.cubes) if self._plain else (np.zeros(n), 0)
        sums = n * distances.row_means + linear * roots + offset * (n - 1)
        norm = distances.norm**2 + 2 * linear * cubes + linear**2 * n * n * distances.mean
        norm += offset * (2 * float(sums.sum()) - offset * n * (n - 1))
        return RowStatistics(sums * ratio, norm * ratio * ratio, self._largest, 0.0, 0.0)

    def multiply_squared(
        self, block: Array, scaling: DistanceScaling, shift: float, symmetric: bool
    ) -> Array:
        distances, ratio = self._distances, self._distances.unit / scaling.unit
        source, mean = distances.source, distances.mean
        product = source.multiply_squared(block, distances.scaling, mean, symmetric)
        if self._plain:
            product += self._linear * self._plain.multiply_block(block)
        product -= self._offset * block
        product += (mean + self._offset - shift / ratio) * block.sum(1, keepdims=True)
        product *= ratio
        return product


def _correct_off_diagonal(
    correction: Correction,
    squared: bool,
    backend: Backend,
    panel: Array,
    rows: np.ndarray,
    columns: np.ndarray,
) -> Array:
    corrected = correction.add_constant(panel, squared)
    is_diagonal = backend.asarray(rows)[:, None] == backend.asarray(columns)
    return backend.xp.where(is_diagonal, panel, corrected)


def _compute_roots(backend: Backend, panel: Array, rows: np.ndarray, columns: np.ndarray) -> Array:
    return np.sqrt(abs(panel.astype(get_float_dtype(panel.dtype), copy=False)))


def _sum_odd_powers(
    backend: Backend, panel: Array, rows: slice, scale: float
) -> tuple[np.ndarray, float, np.ndarray]:
    """The row sums and the sum of cubes of the scaled off-diagonal values, and the diagonal."""
    roots = DistanceScaling(True, scale).compute_squares(panel)
    indices = backend.xp.arange(len(panel))
    diagonal = to_host(roots[indices, rows.start + indices])
    roots[indices, rows.start + indices] = 0
    return to_host(roots.sum(1)), float(backend.xp.vdot(roots * roots, roots)), diagonal
