"""The commonality matrix, as an operator and as an array, and Theorem 1."""

import copy
import functools
import math
from typing import Any, Self, Unpack

import numpy as np

from gpu_pe.arrays import Array, get_epsilon, get_float_dtype, is_on_device, to_host
from gpu_pe.backends import Backend, BackendChoice, choose_backend
from gpu_pe.backends.cpu.matmul import NUMPY_SECONDS_PER_ENTRY
from gpu_pe.backends.scaling import DistanceScaling
from gpu_pe.errors import InputError
from gpu_pe.geometry.weights import resolve_center_weights
from gpu_pe.sources.distance_matrix import as_distance_matrix
from gpu_pe.sources.distances import Distances
from gpu_pe.sources.input import Job, SourceOptions, as_input
from gpu_pe.sources.storage import is_column_major
from gpu_pe.sources.streamed import wrap_array
from gpu_pe.sources.validation import CellNames, check_inner_products, check_square

# Without a kernel, it is quicker to build a matrix this small than to square it on every pass.
MAX_CACHED_ORDER = 1024


def compute_zero_tolerance(n: int, norm: Any, dtype: Any) -> Any:
    """The largest eigenvalue that floating point can make of a zero, working in float64.

    ``norm``, which may be an array, is that of the squared distances, given in ``dtype``. Half
    precision counts as float32 here; ``compute_half_precision_tolerance`` covers its rounding.
    """
    epsilon = get_epsilon(get_float_dtype(dtype))
    return (epsilon + max(4, math.sqrt(n) / 4) * get_epsilon(np.float64)) * norm


def compute_rounding_tolerance(n: int, mean: Any, step: Any, squared: bool) -> Any:
    """The same for stored values that were rounded to a step. ``mean`` is that of S."""
    return step / 2 * (n / 2 if squared else n * np.sqrt(mean))


def is_half_precision(dtype: Any) -> bool:
    return get_epsilon(dtype) > get_epsilon(np.float32)


def compute_half_precision_tolerance(
    n: int, norm: Any, centered_norm: Any, largest: Any, step: Any, dtype: Any, squared: bool
) -> Any:
    """The spectral norm of the error that storage in float16 or bfloat16 causes; otherwise 0.

    ``norm`` is that of S, ``centered_norm`` that of the commonality, and ``largest`` is the largest
    stored value. A ``step`` of uncertainty above that value's spacing magnifies the error.
    Independent errors have a norm of about ``sqrt(n)`` times their size. Equal distances have equal
    errors: for m clusters the norm is ``n / sqrt(m)`` times their size, and ``centered_norm`` grows
    in the same way. Neither can exceed the Frobenius norm of the worst case.
    """
    if not is_half_precision(dtype):
        return 0.0
    epsilon = np.maximum(get_epsilon(dtype), step / np.where(largest, largest, 1))
    estimate = np.maximum(centered_norm, 0.6 * math.sqrt(n) * largest ** (1 if squared else 2))
    return epsilon * np.minimum(estimate, norm / 2) / (2 if squared else 1)


def is_matrix_cached(n: int, backend: Backend) -> bool:
    """Whether ``CenteredOperator`` builds its matrix for its products."""
    return n <= MAX_CACHED_ORDER and not backend.should_use_jit(NUMPY_SECONDS_PER_ENTRY * n * n)


class CenteredOperator:
    """K = -P S P' / 2 with P = I - 1 w', in the scaled units of ``distances``.

    Entry by entry, K[i, j] = (a[i] + a[j] - S[i, j]) / 2, where ``a``, the diagonal, holds each
    object's squared interval to the centre.
    """

    def __init__(self, distances: Distances, weights: np.ndarray | None = None) -> None:
        self.distances, self.backend = distances, distances.backend
        self.n, self.dtype = distances.n, distances.dtype
        self.is_cached = is_matrix_cached(self.n, self.backend)
        self.factor = 1.0 if self.is_cached else -0.5
        self._is_centroid = weights is None
        if weights is None:
            weights, sums = np.full(self.n, 1 / self.n), distances.row_means
        else:
            sums = distances.compute_weighted_sums(weights)
        self.null_vector = weights
        self.diagonal = a = sums - sums @ weights / 2
        self.trace = float(a.sum())
        cross = self.n * (2 * a @ a - 4 * a @ distances.row_means)
        self.norm = math.sqrt(max(distances.norm**2 + cross + 2 * self.trace**2, 0)) / 2

    def build_matrix(self, dtype: Any = np.float64, unit: float = 1.0) -> Array:
        distances, terms = self.distances, self.backend.asarray(self.diagonal)
        distances.passes += 1
        return distances.source.double_center(distances.scaling, terms, unit / 2, dtype)

    def multiply(self, block: Array) -> Array:
        """See ``SymmetricOperator.multiply``. P cancels the shift by the mean."""
        if self.is_cached:
            return block @ self._matrix
        if not self._is_centroid:
            block = block - block.sum(1, keepdims=True) * self._weights
        product = self.distances.multiply(block, self.distances.mean)
        if not self._is_centroid:  # about the centroid, P only adds a multiple of the null vector
            product -= (product @ self._weights)[:, None]
        return product

    def to_float64(self) -> Self:
        """The same operator, with float64 products of the float32 values."""
        widened = copy.copy(self)
        widened.dtype = np.dtype(np.float64)
        for name in "_matrix", "_weights":
            vars(widened).pop(name, None)
        return widened

    @functools.cached_property
    def _matrix(self) -> Array:
        return self.build_matrix(self.dtype)

    @functools.cached_property
    def _weights(self) -> Array:
        return self.backend.asarray(self.null_vector, self.dtype)

    def compute_tolerances(self, built: bool, work_dtype: Any = None) -> tuple[float, float]:
        """Eigenvalues up to the first are not axes; up to the second they are not counted.

        The second adds what rounding to a few decimals or to half precision can do. ``built`` says
        that the matrix was decomposed whole, in float64. Otherwise the rounding of a solver in
        ``work_dtype`` counts too, which by default is ``dtype``.
        """
        distances, n = self.distances, self.n
        arithmetic_error = compute_zero_tolerance(n, distances.norm, distances.input_metadata.dtype)
        if not built:
            arithmetic_error += 8 * get_epsilon(work_dtype or self.dtype) * self.norm
        threshold = self._amplification * arithmetic_error
        return threshold, threshold + (
            self.compute_half_precision_tolerance() or self._compute_rounding_tolerance()
        )

    def _compute_rounding_tolerance(self) -> float:
        distances = self.distances
        tolerance = compute_rounding_tolerance(
            self.n, abs(distances.mean), distances.rounding, distances.scaling.squared
        )
        return self._amplification * float(tolerance)

    def compute_half_precision_tolerance(self) -> float:
        distances, scaling = self.distances, self.distances.scaling
        dtype = distances.input_metadata.dtype
        largest = distances.largest * scaling.scale
        tolerance = compute_half_precision_tolerance(
            self.n, distances.norm, self.norm, largest, distances.rounding, dtype, scaling.squared
        )
        return self._amplification * float(tolerance)

    def compute_frobenius_tolerance(self, built: bool) -> float:
        """The bound on the root of the sum of squares of all eigenvalues that rounding causes."""
        distances, tolerance = self.distances, self.compute_tolerances(built)[1]
        if is_half_precision(dtype := distances.input_metadata.dtype):
            tolerance += self._amplification * get_epsilon(dtype) * distances.norm / 2
            tolerance += self._compute_rounding_tolerance()
        return tolerance

    def estimate_product_error(self) -> float:
        """A bound on the rounding error of ``multiply`` for a unit vector."""
        distances = self.distances
        shifted_norm = math.sqrt(max(distances.norm**2 - (self.n * distances.mean) ** 2, 0))
        return get_epsilon(self.dtype) * (self._amplification * shifted_norm + 8 * self.norm)

    @functools.cached_property
    def _amplification(self) -> float:
        """A centre far from the centroid magnifies every error in S."""
        weight_squares = float(self.null_vector @ self.null_vector)
        return max(1.0, weight_squares, 2 * self.norm / (self.distances.norm or 1))


def commonality(distances: Any, center: Any = None, **options: Unpack[SourceOptions]) -> Array:
    """The (n, n) commonality matrix ``K[i, j] = (S[i, c] + S[j, c] - S[i, j]) / 2``.

    Parameters
    ----------
    distances : (n, n) array
        Plain distances, unless ``squared=True``. S holds their squares.
    center : None, int, str or (n,) array
        The centre c: the centroid, an object by its index or ID, or affine weights.

    Examples
    --------
    >>> commonality([[0, 1, 3], [1, 0, 2], [3, 2, 0]], center=0)
    array([[0., 0., 0.],
           [0., 1., 3.],
           [0., 3., 9.]])
    """
    distance_input = as_input(distances, **options)
    weights = resolve_center_weights(center, distance_input.n, distance_input.ids)
    size = distance_input.n**2 * distance_input.dtype.itemsize
    job = Job(
        f"the commonality of {distance_input.n:,} objects", size, "embed never builds it", passes=4
    )
    validated = distance_input.open(job)
    centered, limits = CenteredOperator(validated, weights), np.finfo(validated.dtype)
    largest = validated.unit * (float(abs(centered.diagonal).max()) + 0.5)
    if not float(limits.tiny / limits.eps) < largest < float(limits.max):
        raise InputError(
            f"the squares of distances up to {validated.largest:g} are out of the range of "
            f"{validated.dtype}; change the unit, or pass float64"
        )
    return validated.convert_output(centered.build_matrix(validated.dtype, validated.unit))


def recenter(commonality: Any, center: Any = None, *, backend: BackendChoice = "auto") -> Array:
    """The commonality about another centre, from that about any centre (Theorem 1).

    It is ``P K P'`` with ``P = I - 1 w'``, for the new centre's weights w.

    Examples
    --------
    >>> recenter([[0, 0, 0], [0, 1, 3], [0, 3, 9]], 1)
    array([[ 1.,  0., -2.],
           [ 0.,  0.,  0.],
           [-2.,  0.,  4.]])
    """
    matrix = as_distance_matrix(commonality)
    values, matrix_name = matrix.values, "the commonality"
    check_square(values.shape, matrix_name)
    n, dtype = len(values), get_float_dtype(values.dtype)
    weights = resolve_center_weights(center, n, matrix.ids)
    backend_instance = choose_backend(backend, values)
    backend_instance.check_memory(n * n * dtype.itemsize, f"recentring {n:,} objects", "use fewer")
    is_transposed = is_column_major(values)
    source = wrap_array(values.T if is_transposed else values, backend_instance)
    cell_names = CellNames(matrix.ids, matrix.ids, is_transposed, "K")
    statistics = check_inner_products(
        source, values.dtype, matrix.rounding, cell_names, matrix_name
    )
    if weights is None:
        weights, sums = np.full(n, 1 / n), statistics.sums / n
    else:
        sums = np.concatenate(source.map_rows(_multiply_panel, backend_instance.asarray(weights)))
    terms = backend_instance.asarray(sums @ weights / 2 - sums)
    result = source.double_center(DistanceScaling(squared=True, scale=-1.0), terms, 1.0, dtype)
    return result if is_on_device(values) else to_host(result)


def _multiply_panel(backend: Any, panel: Array, rows: slice, weights: Array) -> np.ndarray:
    return to_host(panel @ weights)
