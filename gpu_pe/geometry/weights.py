"""Affine weights: a center, or a matrix with a row for each combination."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpu_pe.arrays import Array, as_array, get_epsilon, is_on_device, to_host
from gpu_pe.backends.cpu.layout import split_rows_for_cache
from gpu_pe.errors import InputError
from gpu_pe.geometry.labels import as_grouping, as_label_sequence, get_label_keys
from gpu_pe.ids import find_label_order, format_names, get_axis_ids, match_ids, reorder_by_id

type WeightMatrix = Any
"""(m, n) float64: a NumPy or CuPy array, or a SciPy CSR array."""


@dataclass(frozen=True, eq=False)
class Weights:
    """An (m, n) matrix, dense or sparse, with the names of its rows and the IDs of its columns."""

    values: Any
    rows: Sequence[Any] | None = None
    columns: Sequence[Any] | None = None


def resolve_center_weights(center: Any, n: int, ids: Sequence[str] | None) -> np.ndarray | None:
    """(n,) float64 weights that sum to 1, from an index, an ID or weights. None is the centroid."""
    if center is None:
        return None
    if isinstance(center, str):
        if ids is None:
            raise InputError(f"center is the ID {center!r}, but the objects have no IDs")
        center = match_ids(ids, [center], source_name="the matrix")[0]
    values = to_host(as_array(center, "center"))
    if values.shape == () and values.dtype.kind in "iu":
        if not -n <= int(values) < n:
            raise InputError(f"center is the index {values}, but there are {n:,} objects")
        return np.eye(1, n, int(values) % n)[0]
    if values.shape != (n,):
        raise InputError(
            f"center must be an index, an ID or {n:,} weights, but its shape is {values.shape}"
        )
    weights = reorder_by_id(center, values, ids, n, "the centre's weights").astype(np.float64)
    if not np.isfinite(weights).all():
        index = int(np.isfinite(weights).argmin())
        raise InputError(
            f"the centre's weights must be finite, but weight {index} is {weights[index]}"
        )
    if abs(weights.sum() - 1) > _get_sum_tolerance(abs(weights).sum(), n, values.dtype):
        raise InputError(f"the centre's weights must sum to 1, but their sum is {weights.sum()}")
    return weights / weights.sum()


def centroid_weights(labels: Any) -> Weights:
    """Sparse weights for the centroid of each group. ``rows`` holds the labels, sorted.

    A dictionary or a pandas series keeps its IDs, by which it is later joined to the distances.

    Examples
    --------
    >>> centroids = centroid_weights(["b", "a", "b"])
    >>> centroids.rows, centroids.values.toarray().tolist()
    (('a', 'b'), [[0.0, 1.0, 0.0], [0.5, 0.0, 0.5]])
    """
    sequence, keys = as_label_sequence(labels, "labels"), get_label_keys(labels)
    if not (n := len(sequence)):
        raise InputError("labels is empty")
    groups = as_grouping(sequence, n, get_axis_ids(keys), "labels")
    values = build_centroid_matrix(groups.codes, max_dense_entries=0)
    return Weights(values, groups.names, None if keys is None else tuple(keys))


def build_centroid_matrix(codes: np.ndarray, max_dense_entries: int = 1 << 17) -> WeightMatrix:
    """For groups numbered from 0. Few entries are held dense, which avoids importing SciPy."""
    sizes, n = np.bincount(codes), len(codes)
    if len(sizes) * n <= max_dense_entries:
        return (codes == np.arange(len(sizes))[:, None]) / sizes[:, None]
    from scipy.sparse import csr_array

    members = codes.astype(np.min_scalar_type(len(sizes))).argsort(kind="stable")  # by radix
    offsets = np.append(0, sizes.cumsum())
    return csr_array(((1 / sizes).repeat(sizes), members, offsets), (len(sizes), n))


def coaxial_weights(n: int, x: Any, y: Any, t: Any) -> WeightMatrix:
    """Sparse weights for the points ``(1 - t) x + t y`` on the line through two of n objects.

    x and y are indices, and t is any real number. Lists of them give a row for each point.

    Examples
    --------
    >>> coaxial_weights(3, 0, 2, [0.25, 2]).toarray().tolist()
    [[0.75, 0.0, 0.25], [-1.0, 0.0, 2.0]]
    """
    from scipy.sparse import csr_array

    x, y, t = np.asarray(x), np.asarray(y), np.asarray(to_host(as_array(t, "t")), np.float64)
    for name, index in ("x", x), ("y", y):
        if index.dtype.kind not in "iu" or ((index < -n) | (index >= n)).any():
            raise InputError(f"{name} must hold indices of the {n:,} objects, but it is {index}")
    if len({part.size for part in (x, y, t)} - {1}) > 1:
        raise InputError(f"x, y and t differ in length: {x.size}, {y.size} and {t.size}")
    x, y, t = np.broadcast_arrays(x.ravel(), y.ravel(), t.ravel())
    columns = np.stack([x, y], 1, dtype=int, casting="unsafe").ravel()
    columns[columns < 0] += n
    values, offsets = np.stack([1 - t, t], 1).ravel(), np.arange(0, len(columns) + 1, 2)
    weights = csr_array((values, columns, offsets), (len(t), n))
    weights.sum_duplicates()
    return weights


def is_sparse(matrix: Any) -> bool:
    return hasattr(matrix, "tocsr")


def sum_sparse_rows(matrix: WeightMatrix, entries: np.ndarray) -> np.ndarray:
    """The row sums of ``entries``, which has one value for each stored entry of ``matrix``."""
    offsets = matrix.indptr
    return np.where(np.diff(offsets), np.add.reduceat(np.append(entries, 0), offsets[:-1]), 0)


def sum_magnitudes(matrix: WeightMatrix) -> np.ndarray:
    """Each row's sum of absolute values, on the host."""
    with np.errstate(all="ignore"):
        if is_sparse(matrix):
            return sum_sparse_rows(matrix, abs(matrix.data))
        blocks = [slice(None)] if is_on_device(matrix) else split_rows_for_cache(matrix)
        return np.concatenate([to_host(abs(matrix[rows]).sum(1)) for rows in blocks])


def rebalance_weights(matrix: WeightMatrix) -> None:
    """Make rows sum to 1 in place, by the same relative change to every weight in a row.

    Where weights cancel, dividing by the sum would move them by far more than their rounding.
    """
    if is_sparse(matrix):
        factors = (1 - sum_sparse_rows(matrix, matrix.data)) / sum_magnitudes(matrix)
        matrix.data += abs(matrix.data) * np.repeat(factors, np.diff(matrix.indptr))
    else:
        sizes = abs(matrix)
        sizes *= (1 - matrix.sum(1, keepdims=True)) / sizes.sum(1, keepdims=True)
        matrix += sizes


def validate_weights(weights: Any, n: int, ids: Sequence[str] | None, name: str) -> WeightMatrix:
    """A new matrix with its columns in the objects' order, and rows that sum to 1 in float64."""
    values, names, columns = _unpack_labels(weights)
    values = _copy_to_csr(values, name) if is_sparse(values) else as_array(values, name)
    values = values[None] if values.ndim == 1 else values
    if columns is not None and values.shape[-1:] != (len(columns),):
        raise InputError(f"{name} has {len(columns):,} IDs, but the shape is {values.shape}")
    if values.ndim == 2 and (order := find_label_order(columns, ids, n, name)) is not None:
        values = _reorder_columns(values, list(columns), order, name)
    if values.ndim != 2 or values.shape[1] != n or not values.shape[0]:
        raise InputError(
            f"{name} must have a row for each combination and a column for each of the {n:,} "
            f"objects, but the shape is {values.shape}"
        )
    input_dtype, sparse = values.dtype, is_sparse(values)
    if sparse:  # SciPy's own astype would sort every row, which nothing here needs
        values.data = values.data.astype(np.float64)
    matrix = values if sparse else values.astype(np.float64, "C")
    term_count = np.diff(matrix.indptr) if sparse else n
    with np.errstate(all="ignore"):
        sums = sum_sparse_rows(matrix, matrix.data) if sparse else matrix.sum(1)
    errors = abs(to_host(sums) - 1)

    def is_rounded(sizes: Any) -> np.ndarray:  # capped, so a sum of 0 never passes
        tolerance = np.minimum(_get_sum_tolerance(sizes, term_count, input_dtype), 0.5)
        return np.isfinite(sizes) & (errors <= tolerance)

    if not is_rounded(1).all():
        if not (is_valid := is_rounded(sum_magnitudes(matrix))).all():
            raise _build_sum_error(matrix, np.flatnonzero(~is_valid), names, ids, name)
        rebalance_weights(matrix)
    elif sparse:
        matrix.data /= np.repeat(sums, term_count)
    else:
        matrix /= sums[:, None]
    return matrix


def _get_sum_tolerance(absolute_sums: Any, term_count: Any, dtype: Any) -> Any:
    """The rounding error of a sum of ``term_count`` weights, from their sum of |w|."""
    return get_epsilon(dtype) * (8 + term_count**0.5) * absolute_sums


def _unpack_labels(weights: Any) -> tuple[Any, Any, Any]:
    """The values, row labels and column labels of an array, frame, series or table."""
    if not hasattr(weights, "columns"):
        return weights, None, get_label_keys(weights) if hasattr(weights, "iloc") else None
    rows = weights.index if hasattr(weights, "iloc") else weights.rows
    return weights.values, get_axis_ids(rows), weights.columns


def _copy_to_csr(values: Any, name: str) -> WeightMatrix:
    """A host copy in CSR format."""
    from scipy.sparse import csr_array, issparse

    values = values if issparse(values) else values.get()  # CuPy's
    matrix = csr_array(values.reshape(1, -1) if values.ndim == 1 else values, copy=True)
    as_array(matrix.data, name)
    try:
        matrix.check_format()  # the kernels do not check an index
    except ValueError as error:
        raise InputError(f"{name} is not a valid sparse matrix: {error}") from None
    return matrix


def _reorder_columns(values: Array, columns: list[Any], order: np.ndarray, name: str) -> Array:
    unused = np.setdiff1d(np.arange(len(columns)), order)
    if len(unused) and (weighted := to_host(abs(values[:, unused]).sum(0)) != 0).any():
        unknown = [columns[index] for index in unused[weighted]]
        raise InputError(f"the distances lack IDs that have {name}: {format_names(unknown)}")
    return values[:, order]


def _build_sum_error(
    matrix: WeightMatrix, invalid_rows: np.ndarray, names: Any, ids: Sequence[str] | None, name: str
) -> InputError:
    index = int(invalid_rows[0])
    row = matrix[index : index + 1].toarray()[0] if is_sparse(matrix) else to_host(matrix[index])
    location = f"row {index}" if names is None else f"the combination {names[index]!r}"
    if not (finite := np.isfinite(row)).all():
        j = int(finite.argmin())
        column = f"column {j}" if ids is None else f"the ID {ids[j]!r}"
        value = "NaN" if np.isnan(row[j]) else row[j]
        return InputError(f"{name} must be finite, but {location} has {value} at {column}")
    suffix = f" ({len(invalid_rows) - 1:,} more do not sum to 1)" if len(invalid_rows) > 1 else ""
    return InputError(
        f"{name} must sum to 1, but {location} sums to {sum(row.tolist()):.15g}{suffix}; "
        "divide each combination by its sum"
    )
