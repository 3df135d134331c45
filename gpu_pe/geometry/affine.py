"""Theorem 3: signed squared distances from affine combinations of objects to any object.

For weights c that sum to 1, r2(c, x) = sum_k c[k] r2(k, x) - c'Sc / 2. No embedding is made.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self, Unpack

import numpy as np

from gpu_pe.arrays import Array, get_float_dtype, to_host
from gpu_pe.backends import Backend, BackendChoice
from gpu_pe.backends.scaling import DistanceScaling
from gpu_pe.errors import InputError
from gpu_pe.geometry.affine_products import (
    MIN_BATCH_SIZE,
    compute_row_dots,
    concatenate_panels,
    densify_if_faster,
    map_panels,
    multiply_weights,
    split_weight_rows,
)
from gpu_pe.geometry.weights import (
    WeightMatrix,
    is_sparse,
    sum_magnitudes,
    sum_sparse_rows,
    validate_weights,
)
from gpu_pe.progress import track_progress
from gpu_pe.sources.base import Source
from gpu_pe.sources.distances import Distances
from gpu_pe.sources.input import Input, Job, SourceOptions, as_input
from gpu_pe.sources.reference import Reference, check_query_distances
from gpu_pe.sources.resident import ResidentSource
from gpu_pe.sources.validation import CellNames

_MAX_FIRST_BLOCK_ROWS = 32
_CPU_TERMS_PER_SECOND = {"dense": 2e11, "sparse": 1e10}  # only to choose the backend


@dataclass(frozen=True, eq=False)
class Nearest:
    """For each object, the combination at the minimum signed squared distance (first on a tie).

    Attributes
    ----------
    index, squared_distances : (n,) arrays
    ids : tuple of str or None
        Of the objects.
    """

    index: Array
    squared_distances: Array
    ids: tuple[str, ...] | None = None


@dataclass(frozen=True, eq=False)
class AffineCombinations:
    """Combinations of n objects, to be compared with new ones. It does not hold the matrix.

    Attributes
    ----------
    weights : (m, n) float64 array or SciPy CSR array
    own_terms : (m,) float64 array
        c'Sc / 2 for each combination. For a centroid it is the group's variance.
    reference : Reference
        The n objects' IDs, and how new ones are measured against them.
    largest : float
        The largest distance among them, which sets the scale.
    """

    weights: WeightMatrix
    own_terms: np.ndarray
    reference: Reference
    largest: float

    @classmethod
    def from_distances(
        cls, data: Input, validated: Distances, weights: WeightMatrix, variances: np.ndarray
    ) -> Self:
        """From validated weights, and each row's c'Sc / 2 in scaled units."""
        check_range(validated.scaling, np.dtype(np.float64), weights)
        weights = weights if is_sparse(weights) else to_host(weights)
        reference = Reference.from_input(data, validated.input_metadata)
        return cls(weights, variances * validated.unit, reference, validated.largest)

    def squared_distances(
        self, new: Any, *, self_similarities: Any = None, backend: BackendChoice = "auto"
    ) -> Array:
        """(m, k) signed squared distances to k new objects, given as to ``Embedding.project``.

        That is their (k, n) distances or, if the n objects were given with a metric, themselves.
        """
        source, cells, on_device = self.reference.compute_query_distances(
            new, self_similarities, backend
        )
        m, k = len(self.own_terms), source.shape[0]
        byte_count = 2 * m * k * get_float_dtype(source.dtype).itemsize
        description = f"comparing {m:,} combinations with {k:,} objects"
        source.backend.check_memory(byte_count, description, "pass fewer at a time")
        result = concatenate_panels(
            map_panels(source, self._compute_panel_distances, cells), source.backend
        )
        return result if on_device else to_host(result)

    def nearest(
        self, new: Any, *, self_similarities: Any = None, backend: BackendChoice = "auto"
    ) -> Nearest:
        """The nearest combination to each new object."""
        source, cells, on_device = self.reference.compute_query_distances(
            new, self_similarities, backend
        )
        panels = map_panels(source, self._compute_panel_distances, cells, True)
        result = [concatenate_panels(parts, source.backend) for parts in zip(*panels, strict=True)]
        index, minima = result if on_device else map(to_host, result)
        return Nearest(index, minima, None if cells.rows is None else tuple(cells.rows))

    def _compute_panel_distances(
        self, backend: Backend, values: Array, rows: slice, cells: CellNames, nearest: bool = False
    ) -> Any:
        """Validate a panel of query objects. Return its squared distances, or their minima."""
        panel = ResidentSource(values, backend)
        squared, dtype = self.reference.squared, get_float_dtype(panel.dtype)
        cells = replace(cells, positions=(range(rows.start, rows.stop), range(panel.shape[1])))
        largest = check_query_distances(panel, panel.dtype, squared, cells)
        scaling = DistanceScaling.from_largest(max(largest, self.largest), squared)
        check_range(scaling, dtype, self.weights)

        def compute_batch_distances(batch: slice) -> Array:
            products = multiply_weights(panel, scaling, self.weights[batch], False, dtype)
            variances = backend.asarray(self.own_terms[batch] / scaling.unit)
            return _subtract_variances(products, variances, scaling)

        if nearest:
            return _find_minima(compute_batch_distances, self.weights, panel)
        return compute_batch_distances(slice(None))


def affine_squared_distances(
    distances: Any, weights: Any, *, new: Any = None, **options: Unpack[SourceOptions]
) -> Array:
    """Signed squared distances from affine combinations of the objects to each object.

    Parameters
    ----------
    distances : (n, n) array
        Plain distances, unless ``squared=True``.
    weights : (m, n) array, dense or sparse
        Each row sums to 1; a weight may be negative. A vector is one row. Columns that carry IDs
        are joined to those of the distances.
    new : (k, n) array, optional
        Distances from k other objects to these or, with a metric, those objects themselves. The
        result is then (m, k).

    Returns
    -------
    (m, n) array
        Negative where the space is not Euclidean. Never clamped.

    Examples
    --------
    >>> affine_squared_distances([[0, 1, 3], [1, 0, 1], [3, 1, 0]], [[0.5, 0, 0.5]])
    array([[ 2.25, -1.25,  2.25]])
    """
    data = as_input(distances, **options)
    if new is not None:
        combinations = affine_combinations(data, weights)
        return combinations.squared_distances(new, backend=data.backend_choice)
    validated, matrix = _open_input(data, weights, keeps_result=True)
    return validated.convert_output(_compute_object_distances(validated, matrix))


def nearest_combination(
    distances: Any, weights: Any, *, new: Any = None, **options: Unpack[SourceOptions]
) -> Nearest:
    """The minimum in each column of ``affine_squared_distances``, which is never held whole.

    Examples
    --------
    >>> nearest_combination([[0, 1, 3], [1, 0, 2], [3, 2, 0]], [[0.5, 0.5, 0], [0, 0, 1]]).index
    array([0, 0, 1])
    """
    data = as_input(distances, **options)
    if new is not None:
        return affine_combinations(data, weights).nearest(new, backend=data.backend_choice)
    validated, matrix = _open_input(data, weights, keeps_result=False)
    index, minima = _find_minima(
        lambda rows: _compute_object_distances(validated, matrix[rows]), matrix, validated.source
    )
    return Nearest(validated.convert_output(index), validated.convert_output(minima), validated.ids)


def affine_combinations(
    distances: Any, weights: Any, **options: Unpack[SourceOptions]
) -> AffineCombinations:
    """Precompute the terms that measure new objects without the distance matrix.

    Examples
    --------
    >>> midpoint = affine_combinations([[0, 2], [2, 0]], [[0.5, 0.5]])
    >>> midpoint.own_terms, midpoint.squared_distances([[5, 3]])
    (array([1.]), array([[16.]]))
    """
    data = as_input(distances, **options)
    validated, matrix = _open_input(data, weights, keeps_result=False)
    batches = split_weight_rows(matrix.shape[0], validated.source)
    variances = np.concatenate([_compute_variances(validated, matrix[rows]) for rows in batches])
    return AffineCombinations.from_distances(data, validated, matrix, variances)


def build_product_job(
    data: Input, weights: WeightMatrix, byte_count: int, remediation_hint: str
) -> Job:
    """The job of multiplying by ``weights``, with ``byte_count`` bytes of results and workspace."""
    m, n = weights.shape
    kind, term_count = ("sparse", weights.nnz) if is_sparse(weights) else ("dense", m * n)
    seconds = term_count * n / _CPU_TERMS_PER_SECOND[kind]
    description = f"comparing {m:,} combinations of {data.n:,} objects"
    return Job(
        description,
        byte_count,
        remediation_hint,
        passes=2,
        other_cpu_seconds=seconds,
        needs_numba_cuda=kind == "sparse",
    )


def check_range(scaling: DistanceScaling, dtype: np.dtype, weights: WeightMatrix) -> None:
    """Refuse results that would overflow, or lose their digits, in ``dtype``."""
    limits, weight_sum = np.finfo(dtype), max(1.0, float(sum_magnitudes(weights).max()))
    largest = max(scaling.unit, 1) * weight_sum * (1 + weight_sum / 2)
    if scaling.unit < float(limits.tiny / limits.eps) or largest > float(limits.max):
        raise InputError(
            f"with distances near {1 / scaling.scale:.0e} and weights whose magnitudes sum to "
            f"{weight_sum:.3g}, squared distances are out of the range of {dtype}; change the unit"
            + (", or pass float64" if dtype == np.float32 else "")
        )


def _open_input(data: Input, weights: Any, keeps_result: bool) -> tuple[Distances, WeightMatrix]:
    """Validate both arguments. The validation pass also multiplies a few dense rows."""
    matrix = densify_if_faster(validate_weights(weights, data.n, data.ids, "weights"))
    m = matrix.shape[0]
    job = build_affine_job(data, matrix, m if keeps_result else min(m, MIN_BATCH_SIZE))
    if is_sparse(matrix) or m > _MAX_FIRST_BLOCK_ROWS:
        return data.open(job), matrix
    return data.open(job, lambda backend: backend.asarray(matrix, data.dtype)), matrix


def build_affine_job(data: Input, weights: WeightMatrix, resident_rows: int) -> Job:
    """Distances from combinations to objects, of which ``resident_rows`` rows exist at a time."""
    itemsize = data.dtype.itemsize
    byte_count = resident_rows * data.n * (itemsize if is_sparse(weights) else 2 * itemsize + 8)
    remediation_hint = "pass fewer at a time, or ask only for the nearest to each object"
    return build_product_job(data, weights, byte_count, remediation_hint)


def _multiply_objects(
    validated: Distances, weights: WeightMatrix, dtype: Any
) -> tuple[Array, Array]:
    """``weights @ S`` and each row's c'Sc / 2, both in the backend's memory."""
    products, shift = validated.first_product, validated.first_shift
    if products is not None:
        products = products + shift  # each row of weights sums to 1
    # An entry far below the shift has lost digits that the unshifted product keeps.
    if products is None or float(abs(products).min()) < shift / 8:
        products = multiply_weights(validated.source, validated.scaling, weights, True, dtype)
    return products, compute_row_dots(weights, products, validated.backend) / 2


def _compute_variances(validated: Distances, weights: WeightMatrix) -> np.ndarray:
    source, scaling, backend = validated.source, validated.scaling, validated.backend
    if is_sparse(weights) and isinstance(source, ResidentSource):
        sums = to_host(backend.multiply_sparse_at_members(source.values, weights, scaling))
        return sum_sparse_rows(weights, weights.data * sums) / 2
    return to_host(_multiply_objects(validated, weights, np.float64)[1])


def _compute_object_distances(validated: Distances, weights: WeightMatrix) -> Array:
    source, scaling, dtype = validated.source, validated.scaling, validated.dtype
    check_range(scaling, dtype, weights)
    if is_sparse(weights) and isinstance(source, ResidentSource):  # the result is written only once
        variances = _compute_variances(validated, weights)
        return source.backend.multiply_sparse(
            source.values, weights, scaling, variances, scaling.unit, dtype
        )
    return _subtract_variances(*_multiply_objects(validated, weights, dtype), scaling)


def _subtract_variances(products: Array, variances: Array, scaling: DistanceScaling) -> Array:
    products -= variances.astype(products.dtype)[:, None]
    products *= scaling.unit
    return products


def _find_minima(
    compute_batch_distances: Callable[[slice], Array], weights: WeightMatrix, source: Source
) -> tuple[Array, Array]:
    """The row and the value of each column's minimum, from one batch of rows at a time."""
    xp, m = source.backend.xp, weights.shape[0]
    index = xp.zeros(source.shape[0], np.int64)
    minima = xp.full(source.shape[0], np.inf, get_float_dtype(source.dtype))
    with track_progress("combinations", m, "rows") as advance:
        for rows in split_weight_rows(m, source):
            batch = compute_batch_distances(rows)
            batch_minima = batch.min(0)
            batch_index = rows.start + (batch == batch_minima).argmax(0)
            index = xp.where(batch_minima < minima, batch_index, index)
            minima = xp.minimum(minima, batch_minima)
            advance(len(batch))
            del batch  # free it before the next allocation
    return index, minima
