"""The row or column positions of a lazy submatrix in its whole matrix."""

import numpy as np

type Selection = slice | np.ndarray
"""A slice, or a host array of integer indices."""

type Positions = range | np.ndarray
"""Consecutive positions stay a range, so that indexing with them gives a view."""

ALL = slice(None)


def select_positions(positions: Positions, selection: Selection) -> Positions:
    """``positions[selection]``.

    >>> select_positions(range(10, 20), slice(2, 5)), select_positions(range(9), np.array([-1, 3]))
    (range(12, 15), array([8, 3]))
    """
    if isinstance(positions, range) and isinstance(selection, slice) and not selection.step:
        selected = positions[selection]
        return range(selected.start, selected.start + len(selected))
    return to_index_array(positions)[selection]


def to_index_array(positions: Positions) -> np.ndarray:
    return np.arange(positions.start, positions.stop) if isinstance(positions, range) else positions


def to_selection(positions: Positions) -> Selection:
    return slice(positions.start, positions.stop) if isinstance(positions, range) else positions


def to_outer_index(rows: Positions, columns: Positions) -> tuple[Selection, Selection]:
    """The array index of the submatrix with these rows and columns."""
    if isinstance(rows, range) or isinstance(columns, range):
        return to_selection(rows), to_selection(columns)
    return rows[:, None], columns


def intersect_positions(positions: Positions, span: range) -> tuple[Positions, Positions]:
    """The indices of the ``positions`` that are in ``span``, and their offsets in ``span``.

    >>> intersect_positions(range(5, 15), range(12, 20))
    (range(7, 10), range(0, 3))
    """
    if isinstance(positions, range):
        start = max(positions.start, span.start)
        stop = max(start, min(positions.stop, span.stop))
        indices = range(start - positions.start, stop - positions.start)
        return indices, range(start - span.start, stop - span.start)
    matches = np.flatnonzero((positions >= span.start) & (positions < span.stop))
    return matches, positions[matches] - span.start
