"""Long tables with a row for each pair of objects: mothur's, Mash's, or a melted matrix."""

import re
from typing import NamedTuple

import numpy as np

from gpu_pe.errors import InputError
from gpu_pe.ids import format_names
from gpu_pe.io.cells import MISSING
from gpu_pe.io.delimited import Rows, map_rows
from gpu_pe.io.dialect import Dialect, Record, infer_decimal, is_number
from gpu_pe.io.sample import Sample, drop_missing, has_constant_diagonal, matches_row_ids
from gpu_pe.io.text import File
from gpu_pe.sources.distance_matrix import DistanceMatrix, allocate_matrix
from gpu_pe.threads import split_range

_MAX_INFERRED_WIDTH = 30  # a wider table is read as pairs only on request
_SIMILARITY_HEADER = re.compile(r"(?i)ani|aai|dst|pi_hat|identity|similarity|correlation")


class PairLayout(NamedTuple):
    dialect: Dialect
    id_columns: list[int]
    value_column: int
    value_name: str
    first_line: int
    width: int


class _PairBatch(NamedTuple):
    """The indices of each pair's two objects, and its value."""

    first: np.ndarray
    second: np.ndarray
    values: np.ndarray


def infer_pair_layout(sample: Sample) -> PairLayout | None:
    """None if the first rows look like a matrix."""
    file, dialect, rows, offset = sample
    options = file.options
    if options.layout != "pairs" and (options.layout or options.has_ids):
        return None
    is_requested = options.layout == "pairs" or options.value_column is not None
    widths = [len(cells) for _, cells in rows]
    width = max(widths[::-1], key=widths.count)
    if width > _MAX_INFERRED_WIDTH and not is_requested:
        return None
    start = next((i for i, row in enumerate(rows) if _is_pair_row(row.cells, width)), len(rows))
    start += _is_stacked_header(rows[start:])
    if 1 < start < len(rows) and widths[start - 2] == width:  # the first value may be invalid
        start -= any(rows[start - 1].cells[0] in cells[:2] for _, cells in rows[start:])
    header = rows[start - 1].cells if start and widths[start - 1] >= max(width - 1, 3) else None
    body = [row for row in rows[start:] if len(row.cells) == width]
    id_columns = None
    if body and width >= 3 and (is_requested or not _is_matrix(rows, start, body)):
        if header and len(header) == width - 1:
            header = ["", *header]
        columns = [list(column) for column in zip(*(cells for _, cells in body), strict=True)]
        is_numbered = bool(header and not header[0] and width > 3 and columns[0][0].isdigit())
        id_columns = _find_id_columns(header or [], columns, is_numbered, is_requested)
    if id_columns is None:
        if is_requested:
            raise file.make_error("a table of pairs needs two columns of IDs and one of numbers")
        return None
    candidates = {i: columns[i] for i in range(is_numbered, width) if i not in id_columns}
    value_column = _find_value_column(file, header, candidates, offset)
    values = [Record(line, [cells[value_column]]) for line, cells in body]
    return PairLayout(
        infer_decimal(file, dialect, values),
        [index + offset for index in id_columns],
        value_column + offset,
        header[value_column] if header else "",
        rows[start].line if header is None else rows[start - 1].line + 1,
        width + offset,
    )


def _is_pair_row(cells: list[str], width: int) -> bool:
    has_value = any(map(is_number, cells)) or cells[-1] in MISSING
    return len(cells) == width and has_value and not cells[0].startswith("# ")


def _is_stacked_header(rows: list[Record]) -> bool:
    """pandas names the value column of a stacked matrix 0, and its ID columns anything."""
    if len(rows) < 4 or rows[0].cells[-1] != "0":
        return False
    names = rows[0].cells[:-1]
    body_cells = {cell for _, cells in rows[1:] for cell in cells}
    return not any(map(is_number, names)) and body_cells.isdisjoint(filter(None, names))


def _is_matrix(rows: list[Record], start: int, body: list[Record]) -> bool:
    """Whether the rows are ragged, match a header's names, or have a constant diagonal."""
    if 2 * len(body) <= len(rows) - start:
        return True
    for index in range(max(0, start - 2), min(start + 1, len(rows) - 1)):
        names, below = rows[index].cells, rows[index + 1 :]
        ids = [cell for _, cells in below for cell in cells[:2] if cell]
        is_header = index < start or names[0] not in ids
        mirrored = [Record(line, cells[::-1]) for line, cells in below]  # the IDs may be last
        is_named = matches_row_ids(names, below) or matches_row_ids(names, mirrored)
        if is_header and is_named and len(below) > 1:
            return True
    if len(body) > len(body[0].cells) + 1:
        return False
    for first_row, first_column in (0, 0), (0, 1), (1, 0):  # no IDs, row IDs, column IDs
        block = body[first_row:]
        values = drop_missing([cell for _, cells in block for cell in cells[first_column:]])
        has_diagonal = len(block) > 1 and has_constant_diagonal(block, first_column)
        if has_diagonal and all(map(is_number, values)):
            return True
    return False


def _find_id_columns(
    header: list[str], columns: list[list[str]], is_numbered: bool, is_requested: bool
) -> list[int] | None:
    """PLINK's and KING's individual IDs, else two columns of text, else two of recurring IDs."""
    named = [i for i, name in enumerate(header[: len(columns)]) if re.fullmatch("#?I?ID[12]", name)]
    if len(named) == 2:
        return named
    indices = list(range(is_numbered, len(columns)))
    text_columns = [
        index
        for index in indices
        if not all(map(is_number, drop_missing(columns[index])))
        and not all(re.fullmatch(r"\d+/\d+", cell) for cell in columns[index])
    ]
    has_text = len(text_columns) > 1
    id_columns = text_columns[:2] if has_text else indices[:2]
    first, second = (columns[index] for index in id_columns)
    cells = first + second
    if is_requested or (all(cells) and has_text and not any(map(is_number, cells))):
        return id_columns
    are_ids = has_text or all(
        cell and not re.fullmatch(r"[-+].*|\d*[.,][\d.,eE+-]*", cell) for cell in cells
    )
    is_linked = set(first) & set(second) or len(set(first)) == 1 or len(set(second)) == 1
    are_distinct = 2 * len(set(zip(first, second, strict=True))) > len(first) > 2
    return id_columns if are_ids and is_linked and are_distinct else None


def _find_value_column(
    file: File, header: list[str] | None, columns: dict[int, list[str]], offset: int
) -> int:
    names = {i: header[i] if header else str(i + offset + 1) for i in columns}
    if (requested := file.options.value_column) is not None:
        matches = [i for i in columns if names[i] == str(requested)]
        matches = matches or [i for i in columns if str(i + offset + 1) == str(requested)]
    elif header is None and list(columns) == [2, 3, 4] and "/" in columns[4][0]:
        matches = [2]  # Mash: distance, p-value, shared hashes
    else:
        matches = [i for i, cells in columns.items() if any(map(is_number, cells))]
        matches = [i for i in matches if re.search("(?i)dist|dissim", names[i])] or matches
    if len(matches) != 1:
        raise file.make_error(
            f"specify which of the columns {format_names(list(names.values()), 20)} contains the "
            f"distances, with {file.options.format_flag('value_column')}"
        )
    return matches[0]


def read_pairs(file: File, layout: PairLayout) -> DistanceMatrix:
    """Every pair must be present, in one direction or both. An absent diagonal is zero."""
    ids, batches = _read_batches(file, layout)
    n = len(ids)
    if sum(len(batch.values) for batch in batches) < n * (n - 1) // 2:
        raise _make_missing_pairs_error(file, ids, batches)
    values = allocate_matrix(n, n)
    values.fill(np.nan)
    for first, second, distances in batches:
        values.put(first * np.int64(n) + second, distances)
    for first, second, distances in batches:
        for i in np.flatnonzero(values.take(first * np.int64(n) + second) != distances)[:1]:
            raise file.make_error(
                f"the pair {ids[first[i]]!r}, {ids[second[i]]!r} is listed with both "
                f"{distances[i]} and {values[first[i], second[i]]}"
            )
    is_similarity = _SIMILARITY_HEADER.fullmatch(layout.value_name)
    if is_similarity and file.options.percent_identity is None and np.isnan(values.trace()):
        raise file.make_error(
            f"the column {layout.value_name!r} holds similarities, but not each object's "
            "similarity to itself; add those rows or, for percent identities, specify "
            f"{file.options.format_flag('percent_identity')}"
        )
    np.fill_diagonal(values, np.nan_to_num(values.diagonal(), posinf=np.inf, neginf=-np.inf))
    for rows in split_range(n, 256):
        if (is_missing := np.isnan(values[rows])).any():
            np.copyto(values[rows], values[:, rows].T, where=is_missing)
        if np.isnan(values[rows]).any():
            raise _make_missing_pairs_error(file, ids, batches)
    return DistanceMatrix(values, ids)


def _read_batches(file: File, layout: PairLayout) -> tuple[tuple[str, ...], list[_PairBatch]]:
    """The IDs in order of first appearance, and the pairs."""

    def encode_rows(rows: Rows) -> tuple[list[str], np.ndarray, np.ndarray]:
        rows.check_width(layout.width)
        names, codes = rows.encode_text(layout.id_columns)
        if "" in names:
            row, side = divmod(int((codes == names.index("")).argmax()), 2)
            raise file.make_error("the ID is empty", rows.lines[row], layout.id_columns[side] + 1)
        return names, codes, rows.parse_numbers([layout.value_column])[0]

    index_by_id, batches = dict[str, int](), []
    for names, codes, values in map_rows(encode_rows, file, layout.dialect, layout.first_line):
        indices = [index_by_id.setdefault(name, len(index_by_id)) for name in names]
        pairs = np.array(indices, np.int32).take(codes)
        batches.append(_PairBatch(pairs[::2], pairs[1::2], values))
    return tuple(index_by_id), batches


def _make_missing_pairs_error(
    file: File, ids: tuple[str, ...], batches: list[_PairBatch]
) -> InputError:
    n = len(ids)
    first = np.concatenate([batch.first for batch in batches]).astype(np.int64)
    second = np.concatenate([batch.second for batch in batches]).astype(np.int64)
    low, high = np.minimum(first, second), np.maximum(first, second)
    present = np.unique((low * n + high)[low != high])
    low, high = np.divmod(present, n)
    i = int(np.bincount(np.concatenate([low, high]), minlength=n).argmin())
    j = min(set(range(n)) - {i, *high[low == i].tolist(), *low[high == i].tolist()})
    total = n * (n - 1) // 2
    return file.make_error(
        f"{total - len(present):,} of the {total:,} pairs among its {n:,} objects are missing, "
        f"such as {ids[i]!r} with {ids[j]!r}. An absent pair is not a zero: write the file "
        "again without a cutoff"
    )
