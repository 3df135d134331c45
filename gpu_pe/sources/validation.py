"""Validation of a distance matrix, and its error messages.

The statistics of one pass show whether an entry is invalid. Only then is the matrix searched.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpu_pe.arrays import Array, get_epsilon, get_float_dtype
from gpu_pe.backends import Backend
from gpu_pe.backends.base import RowStatistics
from gpu_pe.backends.scaling import DistanceScaling
from gpu_pe.errors import InputError
from gpu_pe.sources.base import Source

# The largest value must be in this range, so that a scale, or an eigenvalue, can be represented.
RANGES = {np.dtype(np.float32): (1e-33, 1e37), np.dtype(np.float64): (1e-140, 1e140)}


class Tolerances(NamedTuple):
    """The rounding errors to accept, in the units of the stored values."""

    entry: Any
    """How far an entry may be below zero, or from its transposed counterpart."""
    diagonal: Any

    @classmethod
    def from_largest(
        cls, largest: Any, dtype: Any, squared: bool, rounding: float = 0.0
    ) -> "Tolerances":
        """For one matrix, or for an array of the largest entries of several.

        Distances often come from ``|x|^2 + |y|^2 - 2 x'y``, which loses some digits everywhere,
        and half of them at zero.
        """
        eps = get_epsilon(dtype)
        entry = eps ** (2 / 3) * largest + rounding
        return cls(entry, max(eps ** (2 / 3), 0 if squared else min(8 * eps**0.5, 3e-3)) * largest)


@dataclass(frozen=True)
class CellNames:
    """Names the cells of a matrix, or of a submatrix, by the user's indices and IDs."""

    rows: Sequence[str] | None = None
    columns: Sequence[str] | None = None
    transposed: bool = False
    letter: str = "D"
    positions: tuple[Any, Any] | None = None
    """The indices of a submatrix's rows and columns in the whole matrix, which has the IDs."""

    def name(self, i: int, j: int) -> str:
        if self.positions:
            i, j = self.positions[0][i], self.positions[1][j]
        if self.transposed:
            i, j = j, i
        ids = [repr(names[index]) for names, index in ((self.rows, i), (self.columns, j)) if names]
        return f"{self.letter}[{i}, {j}]" + (f" ({' to '.join(ids)})" if ids else "")


def check_square(shape: tuple[int, ...], name: str = "distances") -> None:
    if len(shape) != 2 or shape[0] != shape[1]:
        hint = {
            2: "; for a table of features, give a metric",
            3: "; for a stack of matrices, use embed_batch",
        }.get(len(shape), "")
        raise InputError(f"{name} must be a square matrix, but the shape is {shape}{hint}")
    if not shape[0]:
        raise InputError(f"{name} must not be empty, but the shape is {shape}")


def check_range(largest: float, dtype: Any) -> None:
    minimum, maximum = RANGES[get_float_dtype(dtype)]
    if largest and not minimum <= largest <= maximum:
        raise InputError(
            f"the largest distance, {largest:g}, must lie between {minimum:g} and {maximum:g} in "
            f"{get_float_dtype(dtype)}; change the unit"
        )


def check_finite(source: Source, cells: CellNames, name: str = "distances") -> None:
    """Search for NaN and infinity. Costs two passes, so call it once statistics show one."""
    for description, predicate in ("NaN", np.isnan), ("infinite", np.isinf):
        if match := find_entries(source, predicate):
            count, i, j, _ = match
            raise InputError(
                f"{name} must be finite, but {_format_entry_count(count)} {description}: "
                f"{_format_first_prefix(count)}{cells.name(i, j)}"
            )


def check_not_negative(source: Source, smallest: float, tolerance: float, cells: CellNames) -> None:
    if smallest < -tolerance and (match := find_entries(source, partial(np.greater, -tolerance))):
        count, i, j, value = match
        raise InputError(
            f"distances must not be negative, but {_format_entry_count(count)}: "
            f"{_format_first_prefix(count)}{cells.name(i, j)} = {value:g}"
        )


def check_symmetric(
    source: Source,
    asymmetry: float,
    tolerance: float,
    cells: CellNames,
    name: str = "distances",
    square_tolerance: float = 0.0,
) -> None:
    """A pair must agree within ``tolerance``, or its squares within ``square_tolerance``."""
    if asymmetry <= tolerance:
        return
    tiles = (tile for tile in source.iterate_asymmetries() if tile.magnitude > tolerance)
    for magnitude, *pair in sorted(tiles, key=lambda tile: -tile.magnitude):
        (i, j), letter = sorted(pair), cells.letter
        upper, lower = (
            source.read_to_host(slice(row, row + 1), slice(column, column + 1))[0, 0]
            for row, column in ((i, j), (j, i))
        )
        if magnitude * (abs(float(upper)) + abs(float(lower))) <= square_tolerance:
            continue
        hint = (
            f"if only one triangle is filled, use {letter} + {letter}.T, or --layout lower or upper"
            if 0 in (upper, lower)
            else f"average them with ({letter} + {letter}.T) / 2"
        )
        raise InputError(
            f"{name} must be symmetric, but {cells.name(i, j)} = {upper!s} and "
            f"{cells.name(j, i)} = {lower!s}; {hint}"
        )


def check_distances(
    source: Source, statistics: RowStatistics, tolerances: Tolerances, cells: CellNames
) -> None:
    """Refuse a square matrix that does not hold distances."""
    if not (np.isfinite(statistics.sums).all() and math.isfinite(statistics.largest)):
        check_finite(source, cells)
    diagonal = source.read_diagonal().astype(np.float64)
    nonzero = np.flatnonzero(abs(diagonal) > tolerances.diagonal)
    if (
        diagonal.min() > tolerances.diagonal
        and diagonal.max() >= statistics.largest - tolerances.entry
    ):
        raise InputError(
            f"this looks like a matrix of similarities: its diagonal is not zero and holds its "
            f"largest value, with {cells.name(0, 0)} = {diagonal[0]:g}. To convert it, take "
            "D[i, j]^2 = K[i, i] + K[j, j] - 2 K[i, j], which embed does with similarities=True "
            "(--similarities)"
        )
    if len(nonzero):
        i = int(nonzero[0])
        raise InputError(
            f"the diagonal must be zero, but {_format_entry_count(len(nonzero))} not: "
            f"{_format_first_prefix(len(nonzero))}{cells.name(i, i)} = {diagonal[i]:g}"
        )
    check_not_negative(source, statistics.smallest, max(tolerances.entry, -diagonal.min()), cells)
    # The rounding error of a square that is accepted on the diagonal also affects close pairs.
    square_tolerance = float(tolerances.diagonal) * float(tolerances.diagonal)
    check_symmetric(
        source, statistics.asymmetry, tolerances.entry, cells, square_tolerance=square_tolerance
    )
    check_range(statistics.largest, source.dtype)


def check_inner_products(
    source: Source, dtype: Any, rounding: float, cells: CellNames, name: str
) -> RowStatistics:
    """Refuse a square matrix that is not finite and symmetric. Return its plain statistics."""
    statistics = source.compute_row_statistics(DistanceScaling(squared=True))
    if not np.isfinite(statistics.sums).all():
        check_finite(source, cells, name)
    tolerance = Tolerances.from_largest(
        max(statistics.largest, -statistics.smallest), dtype, True, rounding
    )
    check_symmetric(source, statistics.asymmetry, tolerance.entry, cells, name)
    return statistics


def find_entries(
    source: Source, predicate: Callable[[Array], Array]
) -> tuple[int, int, int, float] | None:
    """How many entries satisfy ``predicate``, and the row, column and value of the first."""
    matches = [match for match in source.map_rows(_find_in_panel, predicate) if match]
    if not matches:
        return None
    _, i, j, value = matches[0]
    return sum(match[0] for match in matches), i, j, value


def _find_in_panel(
    backend: Backend, panel: Array, rows: slice, predicate: Callable[[Array], Array]
) -> tuple[int, int, int, float] | None:
    mask = predicate(panel)
    if count := int(backend.xp.count_nonzero(mask)):
        i, j = divmod(int(mask.argmax()), panel.shape[1])
        return count, rows.start + i, j, float(panel[i, j])
    return None


def _format_entry_count(count: int) -> str:
    return "1 entry is" if count == 1 else f"{count:,} entries are"


def _format_first_prefix(count: int) -> str:
    return "" if count == 1 else "the first is "
