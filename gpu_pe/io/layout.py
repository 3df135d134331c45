"""Infers which columns of a table of numbers contain IDs, values and notes.

IDs may be numeric. If the shape does not distinguish them from values, the error names an option.
"""

import re

from gpu_pe.ids import is_row_numbering, normalize_id
from gpu_pe.io.cells import MISSING
from gpu_pe.io.dialect import Record, infer_decimal, is_number
from gpu_pe.io.grid import Grid
from gpu_pe.io.header import split_header
from gpu_pe.io.sample import (
    Sample,
    are_distinct_integers,
    are_likely_ids,
    drop_missing,
    get_first_cells,
    get_width,
    has_constant_diagonal,
    has_only_fractions,
    is_id_header,
    is_printed_r_dist,
    is_rectangular,
    is_zero,
    matches_row_ids,
    reject_ambiguity,
    slice_columns,
)
from gpu_pe.io.text import File

_IDENTIFIER_HEADER = re.compile(r"(?i:index|barcode|accession|.+[ _.-]id)|.*[a-z]I[Dd]")
_TAXONOMY_HEADERS = "taxonomy", "consensuslineage"  # the last column of BIOM's and QIIME's tables


def infer_grid(sample: Sample, *, is_square: bool) -> Grid:
    """``is_square`` means that both axes list the same objects."""
    file = sample.file
    header, body = split_header(sample, is_square)
    if file.options.has_ids:
        has_row_ids, columns = file.options.has_ids in ("both", "rows"), None
    else:
        if header and (columns := _select_columns(header.cells, body, is_square)):
            header, *body = (select_record_cells(row, columns) for row in [header, *body])
        else:
            columns = None
        has_row_ids = _has_row_ids(sample, header, body, is_square)
        if header and not is_square:
            reject_identifier_columns(file, header.cells[has_row_ids:])
    return make_grid(sample, header, body, has_row_ids, columns)


def make_grid(
    sample: Sample,
    header: Record | None,
    body: list[Record],
    has_row_ids: bool,
    columns: list[int] | None,
) -> Grid:
    values = slice_columns(body, has_row_ids)
    dialect = infer_decimal(sample.file, sample.dialect, values)
    first_cell, offset = body[0].cells[0], sample.column_offset
    return Grid(sample.file, dialect, header, has_row_ids, values, first_cell, offset, columns)


def select_record_cells(record: Record, columns: list[int]) -> Record:
    line, cells = record
    return Record(line, [cells[i] if i < len(cells) else "" for i in columns])


def _has_row_ids(
    sample: Sample, header: Record | None, body: list[Record], is_square: bool
) -> bool:
    first_cells = get_first_cells(body)
    present = drop_missing(first_cells)
    if 2 * sum(not is_number(cell) for cell in present) > len(present):
        return True
    if any(re.fullmatch(r"0\d+", cell) for cell in first_cells):
        return True
    if header is None:
        return _has_numeric_row_ids(sample, body, is_square)
    names = header.cells
    if is_id_header(names[0]) or len(names) == get_width(body) - 1:
        return True
    if is_square:
        return (
            first_cells == names[1 : len(body) + 1]
            or is_printed_r_dist(names, body)
            or (matches_row_ids(names, body) and not has_constant_diagonal(body))
        )
    # Qiita's sample IDs, such as 12345.001, share a study number.
    prefixes = {re.sub(r"^(\d{3,})\.\d+$", r"\1.", cell) for cell in first_cells}
    is_dotted = len(prefixes) == 1 and len(set(first_cells)) == len(body) > 1
    is_ambiguous = is_dotted or (len(body) > 2 and are_distinct_integers(first_cells))
    description = f"the column {names[0]!r} could hold values, or the rows' IDs"
    return is_ambiguous and reject_ambiguity(sample.file, description)


def reject_identifier_columns(file: File, names: list[str]) -> None:
    """A numeric column that is named like an identifier is not assumed to be a feature."""
    suspects = [n for n in names if n and (is_id_header(n) or _IDENTIFIER_HEADER.fullmatch(n))]
    if 0 < len(suspects) < len(names):
        reject_ambiguity(
            file,
            f"the column {suspects[0]!r} could hold values, or IDs, which must be in the first "
            "column or be removed",
        )


def _has_numeric_row_ids(sample: Sample, body: list[Record], is_square: bool) -> bool:
    """For a table without a header."""
    first_cells, width = get_first_cells(body), get_width(body)
    if len(body) < 2 or not are_distinct_integers(first_cells):
        return False
    if is_square:
        if width > 2 and not drop_missing([cell for _, cells in body for cell in cells[1:2]]):
            return True  # the second column is the empty one of an upper triangle
        if has_constant_diagonal(body):
            return False
        if is_rectangular(body):
            return sample.count_rows(body[0].line) == width - 1
        rows = [drop_missing(cells[1:]) or [""] for _, cells in body]
        if all(is_zero(row[0]) for row in rows) or all(is_zero(row[-1]) for row in rows):
            return True
        is_ambiguous = are_likely_ids(first_cells, body)
    else:
        is_distinctive = has_only_fractions(slice_columns(body, 1)) or is_row_numbering(first_cells)
        is_ambiguous = len(body) > 2 and width > 1 and is_distinctive
    description = "the first column could hold values, or the rows' IDs"
    return is_ambiguous and reject_ambiguity(sample.file, description)


def _select_columns(names: list[str], body: list[Record], is_square: bool) -> list[int] | None:
    """The columns to read, IDs first, if the IDs are not first or a column contains notes."""
    width = get_width(body)
    if normalize_id(names[-1]) in _TAXONOMY_HEADERS and len(names) >= max(width, 2):
        taxonomy = [cell for _, cells in body for cell in cells[len(names) - 1 :]]
        if not any(map(is_number, taxonomy)):
            return list(range(len(names) - 1))
    if len(body) < 2 or any(len(cells) < width - 1 for _, cells in body):
        return None
    text_columns = [
        index
        for index, cell in enumerate(body[0].cells)
        if cell not in MISSING
        and not is_number(cell)
        and not any(is_number(cells[index]) for _, cells in body if index < len(cells))
    ]
    if len(names) == width > 1 and is_row_numbering(get_first_cells(body)):
        shifted = [row for row in slice_columns(body, 1) if row.cells]
        if is_square:
            second_has_ids = 1 in text_columns and matches_row_ids(names, shifted)
        else:
            second_has_ids = not names[0] and (1 in text_columns or is_id_header(names[1]))
        if second_has_ids:
            return list(range(1, width))
    last_column = slice_columns(body, -1)
    last_cells = get_first_cells(last_column)
    if len(set(last_cells)) == len(body) and not all(map(is_number, drop_missing(last_cells))):
        if is_square:
            last_has_ids = matches_row_ids(names, last_column)
        else:
            last_has_ids = text_columns == [width - 1] and is_id_header("".join(names[width - 1 :]))
        if last_has_ids:
            return [width - 1, *range(width - 1)]
    if is_square and any(text_columns) and len(names) == width and matches_row_ids(names, body):
        return [index for index in range(width) if not index or index not in text_columns]
    return None
