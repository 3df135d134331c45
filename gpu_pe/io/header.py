"""Infers which of a numeric table's first rows are titles, its header and its data."""

from itertools import islice

from gpu_pe.ids import is_row_numbering
from gpu_pe.io.cells import MISSING
from gpu_pe.io.dialect import SPACE, Record, is_number
from gpu_pe.io.sample import (
    Sample,
    are_distinct_integers,
    are_likely_ids,
    drop_missing,
    get_first_cells,
    get_width,
    has_constant_diagonal,
    has_fractions,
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


def split_header(sample: Sample, is_square: bool) -> tuple[Record | None, list[Record]]:
    """The header, if there is one, and the data rows. Titles are dropped."""
    file, dialect, rows, _ = sample
    ids_have_hash = rows[-1].cells[0].startswith("#") and _is_data_row(rows[-1].cells)
    candidates = (
        index
        for index, (_, cells) in enumerate(rows)
        if _is_data_row(cells) and (ids_have_hash or not cells[0].startswith("#"))
    )
    data_indices = []
    for first in islice(candidates, 10):
        data_indices.append(first)
        # A line such as "Year,2021" above the header is much narrower than the next rows.
        if len(rows[first].cells) + 2 >= get_width(rows[first + 1 : first + 3]):
            break
    if not data_indices:
        raise file.make_error(
            f"there is no row of numbers up to line {rows[-1].line}; if the file has one, specify "
            f"{file.options.format_flag('delimiter')} or {file.options.format_flag('skip_lines')}"
        )
    header, has_ids = None, file.options.has_ids
    if has_ids not in ("rows", "none"):
        header = _find_text_header(sample, rows[:first], rows[first:], is_square)
        if not header and (
            has_ids or _is_header(sample, rows[first], rows[first + 1 :], is_square)
        ):
            header = rows[first]
    if header is None:
        start = data_indices[0]
        return None, rows[start - (is_square and _follows_id_only_row(rows, start)) :]
    body = [row for row in rows if row.line > header.line]
    if not body:
        raise file.make_error("there are no rows below the header", header.line)
    names = header.cells
    if names[0] == "#" and names[1:] and dialect.delimiter == SPACE:  # from numpy.savetxt
        names = names[1:]
    return Record(header.line, [names[0].removeprefix("# "), *names[1:]]), body


def _is_data_row(cells: list[str]) -> bool:
    if len(cells) == 1:
        return is_number(cells[0])
    values = drop_missing(cells[1:50] + cells[50:][-50:])
    return 2 * sum(map(is_number, values)) >= len(values)


def _follows_id_only_row(rows: list[Record], start: int) -> bool:
    """The first row of a lower triangle without a diagonal is only an ID, like a title."""
    widths = [len(cells) for _, cells in rows[start - 1 : start + 2]] if start else []
    has_diagonal = all(is_zero(cells[-1]) for _, cells in rows[start:])
    return widths in ([1, 2], [1, 2, 3]) and not has_diagonal


def _find_text_header(
    sample: Sample, preamble: list[Record], body: list[Record], is_square: bool
) -> Record | None:
    """Of the preamble rows that fit the body's width, the one with the most distinct cells."""
    width = get_width(body)

    def matches_body_width(row: Record) -> bool:
        names, is_comment = row.cells, row.cells[0].startswith("#")
        if is_comment and row is not preamble[-1]:
            return False
        if len(names) == 1:
            is_named = width == 2 and (not is_square or matches_row_ids(names, body))
            return not is_comment and is_rectangular(body) and (width == 1 or is_named)
        if 2 * sum(map(bool, names)) < width - 1:
            return False
        if not (is_comment or sample.dialect.delimiter == SPACE) or matches_row_ids(names, body):
            return True
        if is_square and is_printed_r_dist(names, body):
            return True
        count = len(names) - (names[0] == "#")  # a sentence also splits into many cells
        if is_rectangular(body) or (is_comment and is_id_header(names[0])):
            return count in (width - 1, width)
        return is_number(body[0].cells[0]) and count - sample.count_rows(body[0].line) in (0, 1)

    return max(
        filter(matches_body_width, preamble), key=lambda row: len({*row.cells} - {""}), default=None
    )


def _is_header(sample: Sample, row: Record, body: list[Record], is_square: bool) -> bool:
    """Whether a mostly numeric row names the columns."""
    file, names, first_cells = sample.file, row.cells, get_first_cells(body)
    if not body:
        return False
    if not names[0]:
        return bool(first_cells[0]) and not (is_square and _has_empty_diagonal(file, row, body))
    if is_id_header(names[0]) and not is_id_header(first_cells[0]):
        return True
    if len(body) > 1 and all(len(cells) == len(names) + 1 for _, cells in body[:3]):
        return True  # R's write.table omits the corner cell
    if is_square:
        return _is_square_header(sample, row, body)
    if not is_number(names[0]) and all(map(is_number, first_cells)):
        return True
    numbers = names[not is_number(names[0]) :]
    is_fractional = has_only_fractions(slice_columns(body, -len(numbers)))
    if len(numbers) <= 2:
        is_ambiguous = is_fractional and len(body) > 2 and is_row_numbering(numbers)
    elif is_fractional and len(body) > 2 and numbers[0] == "0" and is_row_numbering(numbers):
        return True  # pandas's default column labels
    else:
        may_be_ids = is_fractional and are_distinct_integers(numbers)
        is_ambiguous = may_be_ids or is_row_numbering(numbers)
    description = "the first row could be values, or the columns' IDs"
    return is_ambiguous and reject_ambiguity(file, description)


def _has_empty_diagonal(file: File, row: Record, body: list[Record]) -> bool:
    """Whether an empty corner cell starts the diagonal of a full matrix without IDs."""
    names = row.cells[1:]
    is_full = all(len(drop_missing(cells)) == len(names) for _, cells in body)
    if not (is_full and has_constant_diagonal([row, *body]) and all(map(is_number, names))):
        return False
    if are_distinct_integers(names) and not (is_row_numbering(names) or has_fractions(body)):
        return not reject_ambiguity(file, "the first row and column could be distances, or IDs")
    return not are_distinct_integers(names)


def _is_square_header(sample: Sample, row: Record, body: list[Record]) -> bool:
    names, first_cells = row.cells, get_first_cells(body)
    if len(set(names)) < len(names) or len(names) < 2:
        return False
    starts_with_id = names[0] not in MISSING and not is_number(names[0])
    if first_cells == names[: len(body)] and len(body) > 1:
        return True
    counts = [len(drop_missing(cells)) for _, cells in body[:2]]
    if counts in ([1, 2], [2, 3]) and are_distinct_integers(names):
        return True  # a lower triangle starts in the next row
    if has_constant_diagonal([row, *body], starts_with_id):
        return False
    text_count = sum(not is_number(name) for name in drop_missing(names))
    if text_count > 1 and all(map(is_number, drop_missing(first_cells))):
        return True
    if not is_number(names[0]):
        return starts_with_id and matches_row_ids(names[1:], body)
    if len(body) > 1 and sample.count_rows(body[0].line) == len(names) >= get_width(body):
        return True
    if not are_distinct_integers(names):
        return False
    if counts[0] == len(names) - 1:  # an upper triangle, with or without this row
        on_diagonal = names[0] == "0" and set(first_cells) == {"0"}
        is_ambiguous = are_likely_ids(names, body) and (is_row_numbering(names) or not on_diagonal)
    else:
        has_row_ids = are_distinct_integers([names[0], *first_cells]) and len(body) > 2
        is_ambiguous = len(names) > 2 and not has_row_ids and has_fractions(body)
    description = "the first row could be distances, or the columns' IDs"
    return is_ambiguous and reject_ambiguity(sample.file, description)
