"""Distances with their objects' IDs."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gpu_pe.arrays import BFLOAT16, Array, as_array, is_bfloat16, is_on_device, to_host
from gpu_pe.errors import InputError, TooLargeError
from gpu_pe.ids import align_axes, as_unique_ids
from gpu_pe.memory import format_bytes, get_available_host_bytes
from gpu_pe.sources.labeled_array import get_attached_ids

_TILE_SIZE = 256  # a tile and its transposed counterpart stay in the cache


@dataclass(frozen=True, eq=False)
class DistanceMatrix:
    """Distances with IDs. Accepted wherever distances are, and by cross-validation.

    It is indexed like its values. The same objects on both axes, by a slice or ``numpy.ix_``, give
    a ``DistanceMatrix`` again.

    Attributes
    ----------
    values : (n, n) array
    ids : tuple of str or None
        One for each row, and for the column at the same position.
    rounding : float
        The step to which the values were rounded, such as 1e-4 for four decimals; 0 if exact.
    """

    values: Array
    ids: tuple[str, ...] | None = None
    rounding: float = 0.0
    input_dtype: np.dtype | None = field(default=None, repr=False)
    """``BFLOAT16`` if ``values`` were converted from that dtype."""

    @property
    def shape(self) -> tuple[int, ...]:
        shape = np.shape(self.values)
        n = infer_object_count(shape[0]) if len(shape) == 1 else None
        return (n, n) if n else shape

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(as_distance_matrix(self).values, dtype, copy=copy)

    def __getitem__(self, index: Any) -> Any:
        matrix = as_distance_matrix(self)
        values = matrix.values[index]
        if not (isinstance(index, tuple) and len(index) == matrix.values.ndim == values.ndim == 2):
            return values
        positions = np.arange(len(matrix))
        rows, columns = (positions[to_host(key) if is_on_device(key) else key] for key in index)
        is_outer = rows.shape[1:] in ((), (1,)) and columns.shape[:-1] in ((), (1,))
        if not (is_outer and np.array_equal(rows.ravel(), columns.ravel())):
            return values
        ids = matrix.ids and tuple(matrix.ids[row] for row in rows.ravel())
        return replace(matrix, values=values, ids=ids)


def as_distance_matrix(data: Any) -> DistanceMatrix:
    """Convert any accepted form of a matrix among n objects.

    A plain matrix is neither copied nor validated. A condensed vector is expanded, and labelled
    columns are put in the order of the rows. Other shapes are returned unchanged.
    """
    if hasattr(data, "redundant_form"):  # scikit-bio
        data = DistanceMatrix(data.data, data.ids)
    matrix = data if isinstance(data, DistanceMatrix) else DistanceMatrix(data)
    values, ids = matrix.values, matrix.ids
    if ids is None:
        values, ids = _align_labeled_axes(values)
    else:
        ids = as_unique_ids(ids, "the matrix's rows")
    values = _expand_condensed(values)
    if ids is not None and values.ndim > 1 and len(ids) != values.shape[-2]:
        raise InputError(f"the matrix has {values.shape[-2]:,} rows but {len(ids):,} IDs")
    input_dtype = BFLOAT16 if is_bfloat16(matrix.values) else matrix.input_dtype
    return DistanceMatrix(values, ids, matrix.rounding, input_dtype)


def get_axis_labels(data: Any) -> tuple[Any, Any]:
    """The row and column labels of a frame, an Arrow table or a ``LabeledArray``, or None."""
    if ids := get_attached_ids(data):
        return (None, ids[0]) if len(ids) == 1 else (ids[0], ids[1])
    if hasattr(data, "column_names"):  # PyArrow
        return None, data.column_names
    if hasattr(data, "columns") and hasattr(data, "index"):
        return data.index, data.columns
    return None, None


def infer_object_count(count: int) -> int | None:
    """The n at which n objects have ``count`` pairs, if there is one.

    >>> infer_object_count(6), infer_object_count(7)
    (4, None)
    """
    n = (1 + math.isqrt(1 + 8 * count)) // 2
    return n if n * (n - 1) // 2 == count else None


def allocate_matrix(rows: int, columns: int, dtype: Any = np.float64) -> np.ndarray:
    """Zeros whose pages are committed on write. Raises ``TooLargeError`` if they cannot fit."""
    size = rows * columns * np.dtype(dtype).itemsize
    check_host_memory(size, f"a matrix of {rows:,} x {columns:,}")
    return np.zeros((rows, columns), dtype)


def check_host_memory(size: int, description: str) -> None:
    """Raise ``TooLargeError`` if ``size`` bytes cannot fit. Small sizes are not checked."""
    if size > 2**26 and size > (available_bytes := get_available_host_bytes()):
        raise TooLargeError(
            f"{description} needs {format_bytes(size)} of memory, and "
            f"{format_bytes(available_bytes)} is free; a square matrix in a .npy file is read in "
            "place, whatever its size"
        )


def mirror_lower_triangle(values: Array) -> None:
    """Copy the lower triangle over the upper one, in place. Pass ``values.T`` for the reverse."""
    for start in range(0, len(values), _TILE_SIZE):
        rows = slice(start, start + _TILE_SIZE)
        for left in range(0, start, _TILE_SIZE):
            values[left : left + _TILE_SIZE, rows] = values[rows, left : left + _TILE_SIZE].T
        diagonal_tile = values[rows, rows]
        i, j = np.triu_indices(len(diagonal_tile), 1)
        diagonal_tile[i, j] = diagonal_tile[j, i]


def _expand_condensed(data: Any) -> Array:
    """The square form of a vector in SciPy's condensed order; any other array as it is."""
    values = as_array(data)
    n = infer_object_count(values.size) if values.ndim == 1 and values.size else None
    if n is None:
        return data if isinstance(data, np.memmap) else values
    is_host = not is_on_device(values)
    square = allocate_matrix(n, n, values.dtype) if is_host else np.zeros_like(values, shape=(n, n))
    start = 0
    for row in range(n - 1):
        square[row, row + 1 :] = values[start : start + n - 1 - row]
        start += n - 1 - row
    mirror_lower_triangle(square.T)
    return square


def _align_labeled_axes(data: Any) -> tuple[Any, tuple[str, ...] | None]:
    """The values with their columns in row order, and the IDs.

    An axis with pandas' default index has no IDs, and takes those of the other axis.
    """
    if hasattr(data, "set_index") and data.shape[1:] == (data.shape[0] + 1,):
        first, *names = data.columns  # as read_csv returns a matrix without index_col
        if set(map(str, data.iloc[:, 0])) == set(map(str, names)):
            data = data.set_index(first)
    row_labels, column_labels = get_axis_labels(data)
    if row_labels is None and column_labels is None:
        return data, None
    values, owner = as_array(data), "the frame's" if hasattr(data, "iloc") else "the matrix's"
    if values.shape != (len(values), len(values)):
        return values, None
    default = tuple(map(str, range(len(values))))
    rows, columns = (
        default if labels is None else as_unique_ids(labels, f"{owner} {axis}")
        for labels, axis in ((row_labels, "rows"), (column_labels, "columns"))
    )
    if row_labels is None or column_labels is None:
        rows = columns = columns if row_labels is None else rows
    if rows == columns:
        return values, None if rows == default and not get_attached_ids(data) else rows
    if default in (rows, columns) and set(rows) != set(columns):
        return values, columns if rows == default else rows
    ids, order = align_axes(rows, columns, source_name=f"{owner} columns")
    is_in_order = (order == np.arange(len(ids))).all()
    return values if is_in_order else values.take(order, axis=1), ids
