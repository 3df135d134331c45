"""The first rows of a table, from which its layout is inferred, and predicates on them."""

import re
from typing import NamedTuple

from gpu_pe.ids import is_row_numbering, normalize_id
from gpu_pe.io.cells import MISSING
from gpu_pe.io.delimited import join_quoted_lines, map_rows, split_block
from gpu_pe.io.dialect import Dialect, Record, is_number
from gpu_pe.io.text import SAMPLE_BLOCK_BYTES, SAMPLE_LINES, File

_ID_HEADER = re.compile(
    r"(?i)#? ?(((sample|object|feature|otu|site|row)[ _.-]?)?(id|name)s?"
    r"|sample|object|subject|query|iid|unnamed: 0)"
)


class Sample(NamedTuple):
    """The first rows of a file, without the ``column_offset`` empty columns on their left."""

    file: File
    dialect: Dialect
    records: list[Record]
    column_offset: int

    def count_rows(self, first_line: int) -> int:
        """Costs a pass over the file."""
        return sum(map_rows(len, self.file, self.dialect, first_line))


def read_sample(file: File, dialect: Dialect) -> Sample:
    records: list[Record] = []
    size = SAMPLE_BLOCK_BYTES + sum(len(text) for _, text in file.sample)
    for block in join_quoted_lines(file.read_blocks(file.sample[0].number, size), dialect):
        records += split_block(file, dialect, block)[: SAMPLE_LINES - len(records)].get_records()
        if len(records) == SAMPLE_LINES:
            break
    if not records:
        raise file.make_error("the file is empty")
    starts = (next(i for i, cell in enumerate(cells) if cell) for _, cells in records if cells[1:])
    offset = min(starts, default=0)
    records = [Record(line, cells[offset:]) for line, cells in records if len(cells) > offset]
    return Sample(file, dialect, records, offset)


def is_id_header(name: str) -> bool:
    """Whether a header cell denotes a column of IDs: empty, "id", "#SampleID", ..."""
    return not name or _ID_HEADER.fullmatch(name) is not None


def drop_missing(cells: list[str]) -> list[str]:
    return [cell for cell in cells if cell not in MISSING]


def is_rectangular(rows: list[Record]) -> bool:
    return len({len(cells) for _, cells in rows}) < 2


def is_zero(cell: str) -> bool:
    return is_number(cell) and not re.match(r"[^eE]*[1-9]", cell)


def has_constant_diagonal(rows: list[Record], first_column: int = 0) -> bool:
    return len({"".join(row.cells[i : i + 1]) for i, row in enumerate(rows, first_column)}) == 1


def matches_row_ids(names: list[str], rows: list[Record]) -> bool:
    """Whether most rows start with a different one of ``names``."""
    ids = set(get_first_cells(rows))
    if 2 * len(ids.intersection(names)) > len(rows):
        return True
    return 2 * len(set(map(normalize_id, ids)) & set(map(normalize_id, names))) > len(rows)


def get_width(rows: list[Record]) -> int:
    return max((len(cells) for _, cells in rows), default=0)


def get_first_cells(rows: list[Record]) -> list[str]:
    return [cells[0] for _, cells in rows]


def slice_columns(rows: list[Record], start: int) -> list[Record]:
    return [Record(line, cells[start:]) for line, cells in rows]


def are_distinct_integers(cells: list[str]) -> bool:
    return len(set(cells)) == len(cells) and all(map(str.isdigit, cells))


def has_fractions(rows: list[Record]) -> bool:
    return any(re.search("[.,]", cell) for _, cells in rows for cell in cells[:50])


def has_only_fractions(rows: list[Record]) -> bool:
    return all(re.search("[.,]|[eE]-", cell) for _, cells in rows for cell in cells[:50])


def are_likely_ids(integers: list[str], rows: list[Record]) -> bool:
    """Whether distinct integers on a triangle's edge are likely to be IDs. Two rarely are."""
    return len(integers) > 2 or is_row_numbering(integers) or has_fractions(rows)


def is_printed_r_dist(names: list[str], body: list[Record]) -> bool:
    """R prints a ``dist`` object without the first object's row and the last object's column."""
    is_lower = [len(cells) for _, cells in body[:2]] == [2, 3] and len(names) > 1
    return is_lower and all(map(str.__eq__, names[1:], get_first_cells(body)))


def reject_ambiguity(file: File, description: str) -> bool:
    """Raise for numbers that may be IDs. Return False if a separate file lists the IDs."""
    if file.options.id_count:
        return False
    raise file.make_error(
        f"{description}; specify which have IDs (both, rows, columns or none) with "
        f"{file.options.format_flag('has_ids')}"
    )
