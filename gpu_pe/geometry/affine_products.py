"""Products of a matrix of weights, dense or sparse, with the squared distances of any source."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpu_pe.arrays import Array, get_float_dtype, to_host
from gpu_pe.backends import Backend
from gpu_pe.backends.scaling import DistanceScaling
from gpu_pe.geometry.weights import WeightMatrix, is_sparse, sum_sparse_rows
from gpu_pe.sources.base import PANEL_ENTRIES, PanelFunction, Source
from gpu_pe.sources.resident import ResidentSource
from gpu_pe.threads import split_range

MIN_BATCH_SIZE = 256  # combinations for one pass over the matrix


def densify_if_faster(weights: WeightMatrix) -> WeightMatrix:
    """Convert a sparse matrix with a density above 1/8, whose dense product is faster."""
    m, n = weights.shape
    return weights.toarray() if is_sparse(weights) and 8 * weights.nnz > m * n else weights


def split_weight_rows(m: int, source: Source) -> list[slice]:
    """Batches of m combinations whose products with the source's rows take little memory."""
    return split_range(m, max(MIN_BATCH_SIZE, _get_max_entries(source) // source.shape[0]))


def multiply_weights(
    source: Source, scaling: DistanceScaling, weights: WeightMatrix, symmetric: bool, dtype: Any
) -> Array:
    """``weights @ S.T`` as a new array in ``dtype``. Dense ones use the source's precision."""
    backend = source.backend
    if not is_sparse(weights):
        block = backend.asarray(weights, get_float_dtype(source.dtype))
        if isinstance(source, ResidentSource):
            result = backend.multiply_squared_wide(source.values, block, scaling, symmetric)
        else:
            result = concatenate_panels(source.map_rows(_multiply_dense, block, scaling), backend)
        return result.astype(dtype, copy=False)
    if symmetric and isinstance(source, ResidentSource):
        return _sum_rows(backend, source.values, weights, scaling, dtype)
    columns = np.unique(weights.indices)
    if symmetric and len(columns) * source.shape[1] <= _get_max_entries(source):
        return _sum_rows(
            backend,
            source.take_submatrix(columns).read_matrix(),
            weights[:, columns],
            scaling,
            dtype,
        )
    panels = source.map_rows(_multiply_sparse, weights[:, columns], columns, scaling, dtype)
    return concatenate_panels(panels, backend)


def compute_row_dots(weights: WeightMatrix, products: Array, backend: Backend) -> Array:
    """Each row of weights times the same row of products: (m,) float64, on the backend."""
    if is_sparse(weights):
        rows, columns = map(backend.asarray, weights.tocoo().coords)
        terms = weights.data * to_host(products[rows, columns])
        return backend.asarray(sum_sparse_rows(weights, terms))
    if backend.name == "cpu":  # with no temporary array
        return np.einsum("ij,ij->i", to_host(weights), products)
    return (backend.asarray(weights) * products).sum(1)


def map_panels(source: Source, function: PanelFunction, *args: Any) -> list[Any]:
    """``map_rows`` for a function that copies no panel: a resident matrix is then a single one."""
    if isinstance(source, ResidentSource):
        return [function(source.backend, source.values, slice(0, source.shape[0]), *args)]
    return source.map_rows(function, *args)


def concatenate_panels(parts: Sequence[Array], backend: Backend, axis: int = -1) -> Array:
    """Concatenate the panels' results in the backend's memory. A single part is not copied."""
    arrays = [backend.asarray(part) for part in parts]
    return backend.xp.concatenate(arrays, axis) if len(arrays) > 1 else arrays[0]


def _get_max_entries(source: Source) -> int:
    """The maximum size of a temporary array, in entries."""
    return min(source.panel_entries, PANEL_ENTRIES[source.backend.name])


def _sum_rows(
    backend: Backend, values: Array, weights: WeightMatrix, scaling: DistanceScaling, dtype: Any
) -> Array:
    return backend.multiply_sparse(values, weights, scaling, np.zeros(weights.shape[0]), 1.0, dtype)


def _multiply_dense(
    backend: Backend, panel: Array, rows: slice, block: Array, scaling: DistanceScaling
) -> Array:
    return backend.multiply_squared_wide(panel, backend.asarray(block), scaling, False)


def _multiply_sparse(
    backend: Backend,
    panel: Array,
    rows: slice,
    weights: WeightMatrix,
    columns: np.ndarray,
    scaling: DistanceScaling,
    dtype: Any,
) -> Array:
    members = backend.xp.ascontiguousarray(panel.T[backend.asarray(columns)])
    return _sum_rows(backend, members, weights, scaling, dtype)
