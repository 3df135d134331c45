"""Delimited text that is a square matrix, one triangle of it, or a condensed vector."""

from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gpu_pe.errors import InputError
from gpu_pe.ids import align_axes
from gpu_pe.io.delimited import Rows
from gpu_pe.io.dialect import is_number
from gpu_pe.io.grid import Batch, Grid
from gpu_pe.io.options import TRIANGLES
from gpu_pe.io.sample import drop_missing, is_rectangular, is_zero
from gpu_pe.io.text import File
from gpu_pe.sources.distance_matrix import (
    DistanceMatrix,
    allocate_matrix,
    as_distance_matrix,
    infer_object_count,
    mirror_lower_triangle,
)
from gpu_pe.threads import split_range


class _LoadedMatrix(NamedTuple):
    """``values`` is NaN where the file has no value. ``counts`` has each row's length."""

    values: np.ndarray
    counts: np.ndarray
    ids: list[str]
    lines: list[int]
    has_missing: bool


def is_condensed(grid: Grid) -> bool:
    """One column or one row of numbers, except a single 0, which is a 1 x 1 matrix."""
    if grid.file.options.layout:
        return grid.file.options.layout == "condensed"
    rows = [cells for _, cells in grid.sample]
    if grid.has_row_ids or (len(rows) == 1 and (grid.header or not "".join(rows[0]).strip("0."))):
        return False
    return len(rows) == 1 or all(len(cells) == 1 for cells in rows)


def expand_condensed(path: Path, vector: np.ndarray) -> np.ndarray:
    if not (vector.size and infer_object_count(vector.size)):
        raise InputError(
            f"{path}: its {vector.size:,} values are not a condensed matrix, which has "
            "n(n - 1)/2 of them"
        )
    return as_distance_matrix(vector).values


def read_square(grid: Grid) -> DistanceMatrix:
    file, side = grid.file, _infer_ragged_side(grid)
    n, omitted_rows = _infer_size(grid, side)
    column_ids = grid.get_column_ids(n)
    if not file.can_hold(n * (n - 1) // 2):
        raise _make_shape_error(grid, grid.row_count, n)
    values, counts, row_ids, lines, has_missing = _load_matrix(grid, n, side, omitted_rows)
    file.check_ids(row_ids, lines)
    ids, order = tuple(row_ids) or column_ids, np.arange(n)
    if row_ids and column_ids:
        if has_missing and (matrix := _restore_empty_edge(values, tuple(row_ids), column_ids)):
            return matrix
        ids, order = align_axes(row_ids, column_ids, source_name=f"the header of {file.path}")
        if (order != np.arange(n)).any():
            for panel in split_range(n, 64):
                values[panel] = values[panel].take(order, axis=1)
    if (layout := file.options.layout) in TRIANGLES:
        for index, row_values in enumerate(values):
            row_values[slice(index + 1, None) if "lower" in layout else slice(index)] = np.nan
        has_missing = True
    if has_missing and (mismatch := _fill_missing_regions(values)):
        row, column, missing_count = mismatch
        pair = f" ({ids[row]!r} to {ids[column]!r})" if ids else ""
        if not missing_count:
            message = f"this value{pair} is in a part of the matrix that is otherwise empty"
        elif order[column] >= counts[row] and side != "upper":
            message = f"the row ends after {counts[row]:,} values, so this one{pair} is missing"
        else:
            message = f"this value{pair} is empty, NA or NaN; {missing_count:,} such in the matrix"
        line = lines[np.clip(row - omitted_rows * (side == "lower"), 0, len(lines) - 1)]
        raise file.make_error(message, line, grid.first_value_column + int(order[column]) + 1)
    return DistanceMatrix(values, ids)


def _load_matrix(grid: Grid, n: int, side: str | None, omitted_rows: int) -> _LoadedMatrix:
    values, counts = allocate_matrix(n, n), np.zeros(n, np.int64)
    ids, lines, has_missing = list[str](), list[int](), bool(omitted_rows)
    height, first_row = n - omitted_rows, omitted_rows * (side == "lower")
    if omitted_rows:
        values[0 if first_row else -1] = np.nan

    def try_parse(rows: Rows) -> tuple[Rows, Batch | None]:
        try:
            return rows, grid.parse_batch(rows, allow_missing=True)
        except InputError:  # the invalid cell may be in a note below the matrix
            return rows, None

    for rows, batch in grid.map_rows(try_parse):
        remaining, start = height - len(lines), first_row + len(lines)
        if batch is None or len(rows) > remaining:
            batch = grid.parse_batch(rows[:remaining], allow_missing=True)
        ids += batch.ids
        lines += batch.lines.tolist()
        counts[start : first_row + len(lines)] = batch.counts
        has_missing |= _store_batch(grid.file, batch, values[start : first_row + len(lines)], side)
        if len(rows) > remaining:
            _check_notes(grid, rows[remaining:], ids, lines)
    if len(lines) != height:
        raise _make_shape_error(grid, len(lines), n)
    return _LoadedMatrix(values, counts, ids, lines, has_missing)


def _store_batch(file: File, batch: Batch, target: np.ndarray, side: str | None) -> bool:
    """Copy the rows into ``target``, padded with NaN. Return whether any value is missing."""
    n = target.shape[1]
    if (batch.counts == n).all():
        target[:] = batch.values.reshape(target.shape)
        return bool(np.isnan(batch.values).any())
    target.fill(np.nan)
    rows = np.split(batch.values, batch.counts.cumsum()[:-1])
    for line, row, target_row in zip(batch.lines, rows, target, strict=True):
        if len(row) > n:
            raise file.make_error(f"{len(row):,} values in a matrix of {n:,} columns", line)
        target_row[slice(n - len(row), n) if side == "upper" else slice(len(row))] = row
    return True


def _check_notes(grid: Grid, notes: Rows, ids: list[str], lines: list[int]) -> None:
    """Text may follow the matrix, but numbers may not.

    The error names the one row that the header does not list, such as units or totals, if any.
    """
    for index, (line, cells) in enumerate(notes.get_records()):
        if not any(map(is_number, cells[grid.first_value_column :])):
            continue
        row_ids = [*ids, notes.get_text(grid.id_column)[index]] if grid.has_row_ids else []
        listed = set(grid.header.cells if grid.header else row_ids) - {""}
        unlisted = [i for i, name in enumerate(row_ids) if name not in listed]
        row = unlisted[0] if len(unlisted) == 1 else -1
        name = f" ({row_ids[row]!r})" if row_ids else ""
        raise grid.file.make_error(
            f"the matrix is not square: this row{name} is one more than its {len(lines):,} columns "
            "need; if it contains features rather than distances, specify a metric",
            [*lines, line][row],
        )


def _make_shape_error(grid: Grid, height: int, width: int) -> InputError:
    return grid.file.make_error(
        f"the matrix is not square: it has {height:,} rows and {width:,} columns of values; the "
        "file may be truncated, or contain features rather than distances"
    )


def _infer_ragged_side(grid: Grid) -> str | None:
    """The triangle, if each row is one value longer or shorter than the previous one."""
    if is_rectangular(grid.sample) and any(grid.sample[-1].cells[:1]):
        return None
    counts = [len(drop_missing(cells)) for _, cells in grid.sample[:6]]
    steps = [b - a for a, b in pairwise(counts)]
    if steps and counts[0] <= 1 and 2 * steps.count(1) > len(steps):
        return "lower"
    is_labeled = grid.header and grid.has_row_ids  # its columns may be in any order
    is_padded = is_labeled and all(len(cells) >= counts[0] for _, cells in grid.sample[:2])
    return "upper" if 2 * steps.count(-1) > len(steps) and not is_padded else None


def _infer_size(grid: Grid, side: str | None) -> tuple[int, int]:
    """The number of objects, and 1 if the file omits a triangle's empty row, else 0."""
    widths = sorted(len(cells) for _, cells in grid.sample)
    median_width = widths[len(widths) // 2]
    if grid.header:
        names = grid.header.cells
        starts_with_id = widths[0] < widths[-1] and names[0] == grid.first_cell
        row_width = widths[-1] if side else median_width
        has_corner = not names[0] or (len(names) > row_width and not starts_with_id)
        n = len(names) - (grid.has_row_ids and has_corner)
        return n, int(bool(side) and not grid.has_row_ids and grid.row_count == n - 1)
    if side is None:
        return max(median_width, len(grid.sample[0].cells)), 0
    omitted_rows = int(not grid.has_row_ids and not _has_diagonal(grid, side))
    return grid.row_count + omitted_rows, omitted_rows


def _has_diagonal(grid: Grid, side: str) -> bool:
    """Whether a triangle without IDs includes the diagonal."""
    options = grid.file.options
    if options.layout in TRIANGLES:
        return options.layout.endswith("diagonal")
    if options.id_count:
        return options.id_count == grid.row_count
    rows = [row for _, cells in grid.sample if (row := drop_missing(cells))]
    edge = {cells[-1 if side == "lower" else 0] for cells in rows}
    if all(map(is_zero, edge)):
        return True
    if len(edge) == 1 and len({cell for cells in rows for cell in cells}) > 1:
        raise grid.file.make_error(
            f"every row {'ends' if side == 'lower' else 'starts'} with {edge.pop()}, which may be "
            f"the diagonal; specify {side}-diagonal if so, else {side}, with "
            f"{options.format_flag('layout')}"
        )
    return False


def _restore_empty_edge(
    values: np.ndarray, row_ids: tuple[str, ...], column_ids: tuple[str, ...]
) -> DistanceMatrix | None:
    """Complete a triangle that lacks its empty row and column, as R prints a ``dist`` object."""
    if row_ids[1:] == column_ids[:-1]:
        values, row_ids, column_ids = values.T, column_ids, row_ids
    if row_ids[:-1] != column_ids[1:] or row_ids[-1] in column_ids:
        return None
    full = allocate_matrix(len(row_ids) + 1, len(row_ids) + 1)
    full[0], full[:, -1], full[1:, :-1] = np.nan, np.nan, values
    return None if _fill_missing_regions(full) else DistanceMatrix(full, (column_ids[0], *row_ids))


def _fill_missing_regions(values: np.ndarray) -> tuple[int, int, int] | None:
    """Fill a triangle or a diagonal that is all NaN.

    For any other pattern, return the first mismatch's row and column, with the number of missing
    values, or 0 if the mismatch is a value in an empty region.
    """
    n = len(values)
    lower_count = upper_count = 0
    for index, row in enumerate(values):
        is_missing = np.isnan(row)
        lower_count += int(np.count_nonzero(is_missing[:index]))
        upper_count += int(np.count_nonzero(is_missing[index + 1 :]))
    diagonal_count, pair_count = int(np.isnan(values.diagonal()).sum()), n * (n - 1) // 2
    no_diagonal = 2 * diagonal_count > n
    no_upper = upper_count >= lower_count and 2 * upper_count > pair_count
    no_lower = not no_upper and 2 * lower_count > pair_count
    expected = pair_count * no_lower, n * no_diagonal, pair_count * no_upper
    if (lower_count, diagonal_count, upper_count) != expected:
        return _find_first_mismatch(values, [no_lower, no_diagonal, no_upper])
    if no_diagonal:
        np.fill_diagonal(values, 0)
    if no_upper or no_lower:
        mirror_lower_triangle(values if no_upper else values.T)
    return None


def _find_first_mismatch(values: np.ndarray, is_empty: list[bool]) -> tuple[int, int, int]:
    """``is_empty`` says whether NaN is expected below the diagonal, on it and above it."""
    positions, missing_count = [], 0
    for index, row in enumerate(values):
        expected = np.repeat(is_empty, [index, 1, len(row) - 1 - index])
        if (mismatches := np.isnan(row) != expected).any():
            positions.append((index, int(mismatches.argmax())))
            missing_count += int(np.count_nonzero(mismatches & ~expected))
    return *positions[0], missing_count if np.isnan(values[positions[0]]) else 0
