"""Percent identities, such as ANI and AAI: their detection, and their conversion to distances."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from gpu_pe.errors import InputError
from gpu_pe.io.grid import Numbers
from gpu_pe.io.text import File
from gpu_pe.sources.distance_matrix import DistanceMatrix, check_host_memory

_ZERO_CELL = re.compile(r"(?<![\w.-])0+(\.0*)?(?![\w.-])")
_MIN_AAI, _MIN_ANI = 25, 70  # the lowest identities that the tools report


def reject_identities(file: File, values: np.ndarray) -> None:
    """Reject text that omits its diagonal, and whose values have the range of identities."""
    if values.ndim != 2 or len(values) < 3 or values.diagonal().any():
        return
    for part in values[0], values:  # the first row rules out most matrices
        minimum = part.min(where=part != 0, initial=100)
        if not (minimum >= _MIN_AAI and part.max() <= 100):
            return
    if np.count_nonzero(values) < values.size - len(values):
        is_identity = minimum >= _MIN_ANI  # skani writes 0 for a pair that it cannot align
    else:
        is_identity = not any(_ZERO_CELL.search(text) for _, text in file.sample)
    if is_identity and values.max() >= _MIN_ANI:
        raise file.make_error(
            f"its values, from {minimum:g} to {values.max():g}, look like percent identities; "
            "convert them with --percent-identity (percent_identity=True in Python) or, if they "
            "are distances, specify --no-percent-identity (percent_identity=False)"
        )


def is_in_ani_range(values: np.ndarray) -> bool:
    return bool(values.size and _MIN_ANI <= values.min() <= values.max() <= 100)


def convert_query_identities(table: Numbers, path: Any) -> Numbers:
    """100 minus each identity between a new object and a reference object."""
    if table.values.ndim != 2 or not table.values.size:
        raise InputError(f"{path}: percent identities must be a table, not {table.values.shape}")
    _check_range(table, path)
    if table.values.max() <= 1:
        raise InputError(f"{path}: no identity exceeds 1; multiply fractions by 100")
    return replace(table, values=100.0 - table.values)


def convert_identities(matrix: DistanceMatrix, path: Any) -> np.ndarray:
    """100 minus the mean of each pair's two identities. A diagonal of 0 counts as absent."""
    shape = matrix.values.shape
    if len(shape) != 2 or shape[0] != shape[1]:
        raise InputError(f"{path}: percent identities must be a square matrix, not {shape}")
    check_host_memory(16 * shape[0] ** 2, f"converting {path}")
    values = np.array(matrix.values[:, :], np.float64)
    np.fill_diagonal(values, np.where(values.diagonal() == 0, 100, values.diagonal()))
    _check_range(Numbers(values, matrix.ids, matrix.ids), path)
    if values.max() <= 1 or (values <= 1).sum() == values.size - len(values) > 0:
        raise InputError(f"{path}: no identity exceeds 1; multiply fractions by 100")
    return 100 - (values + values.T) / 2


def _check_range(table: Numbers, path: Any) -> None:
    values = table.values
    if not (is_valid := (values > 0) & (values <= 100)).all():
        row, column = divmod(int(is_valid.argmin()), values.shape[1])
        rows, columns = table.rows or range(len(values)), table.columns or range(values.shape[1])
        raise InputError(
            f"{path}: a percent identity must be above 0 and at most 100, but that of "
            f"{rows[row]!r} and {columns[column]!r} is {values[row, column]:g}"
        )
