"""Reads the values of a table of numbers whose layout is known."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np

from gpu_pe.io.delimited import Rows, map_rows
from gpu_pe.io.dialect import Dialect, Record
from gpu_pe.io.text import File
from gpu_pe.sources.distance_matrix import allocate_matrix


@dataclass(frozen=True, eq=False)
class Numbers:
    """An (m, n) array with the IDs of its rows and columns, each None if the file has none."""

    values: np.ndarray
    rows: tuple[str, ...] | None = None
    columns: tuple[str, ...] | None = None


class Batch(NamedTuple):
    """Consecutive rows: their IDs, line numbers, concatenated values and value counts."""

    ids: list[str]
    lines: np.ndarray
    values: np.ndarray
    counts: np.ndarray


@dataclass
class Grid:
    """A table's layout. ``header`` may include the name of the ID column.

    ``sample`` has the first rows' values, and ``first_cell`` starts the first row. ``columns``
    lists the columns to read, IDs first, or is None for all of them.
    """

    file: File
    dialect: Dialect
    header: Record | None
    has_row_ids: bool
    sample: list[Record]
    first_cell: str
    column_offset: int
    columns: list[int] | None

    @cached_property
    def row_count(self) -> int:
        """Costs a pass over the file."""
        return sum(self.map_rows(len))

    def map_rows[Result](self, function: Callable[[Rows], Result]) -> Iterator[Result]:
        return map_rows(function, self.file, self.dialect, self.sample[0].line)

    @property
    def first_value_column(self) -> int:
        return self.column_offset + self.has_row_ids

    @property
    def id_column(self) -> int:
        return self.column_offset + (self.columns[0] if self.columns else 0)

    def parse_batch(self, rows: Rows, *, allow_missing: bool = False) -> Batch:
        for column in range(self.column_offset):
            for line, cell in zip(rows.lines, rows.get_text(column), strict=True):
                if cell:
                    raise self.file.make_error("this cell is left of the table", line, column + 1)
        columns: int | list[int] = self.first_value_column
        if self.columns:
            columns = [self.column_offset + index for index in self.columns[self.has_row_ids :]]
        ids = rows.get_text(self.id_column) if self.has_row_ids else []
        return Batch(ids, rows.lines, *rows.parse_numbers(columns, allow_missing=allow_missing))

    def get_column_ids(self, width: int) -> tuple[str, ...] | None:
        """The header's names for ``width`` columns of values."""
        if self.header is None:
            return None
        line, names = self.header
        corner = len(names) - width
        if not 0 <= corner <= self.has_row_ids:
            raise self.file.make_error(
                f"the header has {len(names):,} cells, but the rows have {width:,} values; if it "
                f"is a title, skip it with {self.file.options.format_flag('skip_lines')}",
                line,
            )
        self.file.check_ids(names[corner:], [line] * width, 1 + self.column_offset + corner)
        return tuple(names[corner:])

    def read_numbers(self, max_cell_count: int = 0, *, allow_missing: bool = False) -> Numbers:
        """Read a rectangular table. With ``allow_missing``, a cell such as NA becomes NaN."""
        widths = [len(cells) for _, cells in self.sample]
        width = max(widths, key=lambda width: (widths.count(width), width))
        if self.header and not self.header.cells[0]:
            width = len(self.header.cells) - self.has_row_ids
        column_ids = self.get_column_ids(width)

        def parse_rectangle(rows: Rows) -> Batch:
            if max_cell_count:
                rows.check_width(max_cell_count)
            for row in np.flatnonzero(allow_missing & (rows.counts < max_cell_count))[:1]:
                raise self.file.make_error(
                    f"the row has {rows.counts[row]:,} cells, not {max_cell_count:,}",
                    rows.lines[row],
                )
            batch = self.parse_batch(rows, allow_missing=allow_missing)
            for row in np.flatnonzero(batch.counts != width)[:1]:
                raise self.file.make_error(
                    f"the row has {batch.counts[row]:,} values, but the table has {width:,} "
                    "columns of values",
                    batch.lines[row],
                    self.first_value_column + min(batch.counts[row], width) + 1,
                )
            return batch

        batches = list(self.map_rows(parse_rectangle))
        row_ids = tuple(chain.from_iterable(batch.ids for batch in batches))
        self.file.check_ids(row_ids, chain.from_iterable(batch.lines for batch in batches))
        end = sum(len(batch.lines) for batch in batches)
        values = allocate_matrix(end, width)
        while batches:  # each batch is freed once it is copied
            batch = batches.pop()
            start = end - len(batch.lines)
            values[start:end], end = batch.values.reshape(end - start, width), start
        return Numbers(values, row_ids or None, column_ids)
