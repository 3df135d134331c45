"""Squared distances and inner products between affine combinations.

Both come from (a - b)'S(c - d). The differences are formed first, in float64: a'Sb - a'Sa/2 -
b'Sb/2 loses every digit when a and b nearly coincide.
"""

from collections.abc import Callable
from typing import Any, Unpack

import numpy as np

from gpu_pe.arrays import Array, to_host
from gpu_pe.errors import InputError
from gpu_pe.geometry.affine import build_product_job, check_range
from gpu_pe.geometry.affine_products import (
    MIN_BATCH_SIZE,
    compute_row_dots,
    multiply_weights,
    split_weight_rows,
)
from gpu_pe.geometry.weights import WeightMatrix, is_sparse, validate_weights
from gpu_pe.sources.distances import Distances
from gpu_pe.sources.input import Input, SourceOptions, as_input

# A pair is computed again from its difference where expanding the square cancels more than this.
_CANCELLATION_THRESHOLD = 1 / 64


def affine_between(
    distances: Any, a: Any, b: Any = None, **options: Unpack[SourceOptions]
) -> Array:
    """Signed squared distances from each combination in ``a`` to each in ``b``.

    ``a`` and ``b`` are weights with m and k rows; ``b`` is ``a`` by default. The result is (m, k),
    and keeps its relative accuracy however close two combinations are.

    Examples
    --------
    >>> star = [[0, 1, 1, 1], [1, 0, 2, 2], [1, 2, 0, 2], [1, 2, 2, 0]]
    >>> affine_between(star, [[1, 0, 0, 0]], [[0.25, 0.25, 0.25, 0.25], [0, 1, 0, 0]])
    array([[-0.1875,  1.    ]])
    """
    is_symmetric = b is None
    data = as_input(distances, **options)
    matrices = _validate_matrices(data, a=a) if is_symmetric else _validate_matrices(data, a=a, b=b)
    pair_count = matrices[0].shape[0] * matrices[-1].shape[0]
    validated, matrices = _open_input(data, matrices, 40 * pair_count)
    a, b = matrices[0], matrices[-1]
    # About their common mean, fewer pairs cancel. A sparse matrix would become dense.
    centered = matrices if is_sparse(a) else [weights - a.mean(0) for weights in matrices]
    result, is_close = _expand_squares(validated, centered[0], centered[-1])
    rows, columns = np.nonzero(np.triu(is_close, 1) if is_symmetric else is_close)

    def compute_differences(batch: slice) -> list[WeightMatrix]:
        return [_take_rows(a, rows[batch], validated) - _take_rows(b, columns[batch], validated)]

    result[rows, columns] = _compute_pair_products(validated, len(rows), compute_differences)
    if is_symmetric:
        result = np.triu(result, 1)
        result += result.T
    return validated.convert_output(result * validated.unit, validated.dtype)


def affine_inner_products(
    distances: Any, a: Any, b: Any, c: Any, d: Any, **options: Unpack[SourceOptions]
) -> Array:
    """The inner products of ``a - b`` and ``c - d``, row by row: an (m,) array.

    Each of the four holds m rows of weights, or one that serves for all. With ``c = a`` and
    ``d = b`` the result is the signed squared distance between matching rows.

    Examples
    --------
    >>> x, y, z = np.eye(3)
    >>> affine_inner_products([[0, 1, 3], [1, 0, 2], [3, 2, 0]], x, y, z, y)
    array([-2.])
    """
    data = as_input(distances, **options)
    matrices = _validate_matrices(data, a=a, b=b, c=c, d=d)
    row_counts = [weights.shape[0] for weights in matrices]
    if len(set(row_counts) - {1}) > 1:
        raise InputError(
            f"a, b, c and d must have equally many rows, or one, but have {row_counts}"
        )
    validated, matrices = _open_input(data, matrices, 0)
    positions = np.arange(max(row_counts))

    def compute_differences(batch: slice) -> list[WeightMatrix]:
        a, b, c, d = (_take_rows(w, positions[batch] % w.shape[0], validated) for w in matrices)
        return [a - b, c - d]

    result = _compute_pair_products(validated, max(row_counts), compute_differences)
    return validated.convert_output(result * validated.unit, validated.dtype)


def _validate_matrices(data: Input, **matrices: Any) -> list[WeightMatrix]:
    return [validate_weights(w, data.n, data.ids, f"weights {key}") for key, w in matrices.items()]


def _open_input(
    data: Input, matrices: list[WeightMatrix], byte_count: int
) -> tuple[Distances, list[WeightMatrix]]:
    """Unless all the matrices are sparse, convert them to dense arrays of the backend."""
    sparse, row_counts = all(map(is_sparse, matrices)), [weights.shape[0] for weights in matrices]
    dense_rows = min(max(row_counts), MIN_BATCH_SIZE) if sparse else sum(row_counts)
    byte_count += 32 * data.n * dense_rows
    largest = matrices[row_counts.index(max(row_counts))]
    validated = data.open(build_product_job(data, largest, byte_count, "pass fewer at a time"))
    for weights in matrices:
        check_range(validated.scaling, validated.dtype, weights)
    if not sparse:
        matrices = [validated.backend.asarray(w.toarray() if is_sparse(w) else w) for w in matrices]
    return validated, matrices


def _take_rows(weights: WeightMatrix, rows: np.ndarray, validated: Distances) -> WeightMatrix:
    return weights[rows if is_sparse(weights) else validated.backend.asarray(rows)]


def _multiply_float64(validated: Distances, weights: WeightMatrix) -> Array:
    """``weights @ S`` in float64, for dense rows that sum to 0 or any sparse ones."""
    source, scaling = validated.source, validated.scaling
    if is_sparse(weights):
        return multiply_weights(source, scaling, weights, True, np.float64)
    scales = abs(weights).max(1, keepdims=True)  # a difference may be below float32's range
    scales += scales == 0
    return multiply_weights(source, scaling, weights / scales, True, np.float64) * scales


def _compute_pair_products(
    validated: Distances, m: int, compute_differences: Callable[[slice], list[WeightMatrix]]
) -> np.ndarray:
    """-u'Sv / 2 for m pairs. ``compute_differences(rows)`` returns [u, v], or [u] if u = v."""
    result = np.empty(m)
    for rows in split_weight_rows(m, validated.source):
        pair = compute_differences(rows)
        products = _multiply_float64(validated, pair[0])
        result[rows] = 0 - to_host(compute_row_dots(pair[-1], products, validated.backend)) / 2
    return result


def _expand_squares(
    validated: Distances, a: WeightMatrix, b: WeightMatrix
) -> tuple[np.ndarray, np.ndarray]:
    """a'Sb - a'Sa/2 - b'Sb/2 for all pairs, and a mask of the pairs that cancel."""
    m, backend = a.shape[0], validated.backend
    cross, a_terms = np.empty((m, b.shape[0])), np.empty(m)
    for rows in split_weight_rows(m, validated.source):
        products = _multiply_float64(validated, a[rows])
        a_terms[rows] = -to_host(compute_row_dots(a[rows], products, backend)) / 2
        cross[rows] = (b @ to_host(products).T).T if is_sparse(b) else to_host(products @ b.T)
    b_terms = (
        a_terms if b is a else _compute_pair_products(validated, b.shape[0], lambda rows: [b[rows]])
    )
    gram = (a @ b.T).toarray() if is_sparse(a) else to_host(a @ b.T)
    squared_norms = np.add.outer(to_host((a * a).sum(1)), to_host((b * b).sum(1)))
    is_close = squared_norms - 2 * gram <= _CANCELLATION_THRESHOLD * squared_norms
    return cross + a_terms[:, None] + b_terms, is_close
