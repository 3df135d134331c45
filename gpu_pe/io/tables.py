"""Reads a table of text, such as labels or metadata, whose rows are keyed by ID."""

import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from gpu_pe.atomic import PathLike
from gpu_pe.errors import InputError
from gpu_pe.ids import format_names, is_row_numbering, match_ids, normalize_id
from gpu_pe.io.cells import decode_numbers, to_arrow
from gpu_pe.io.delimited import Rows, map_rows
from gpu_pe.io.dialect import SPACE, Dialect, Record, infer_text_dialect
from gpu_pe.io.formats.qiime import apply_directives, is_qiime_metadata
from gpu_pe.io.options import Options
from gpu_pe.io.sample import Sample, is_id_header, read_sample
from gpu_pe.io.text import open_input


@dataclass(frozen=True, eq=False)
class Table:
    """Text about objects. ``cells`` has a list for each of ``columns``, which omits the IDs.

    ``types`` maps each column that ``#q2:types`` declares to "numeric" or "categorical".
    """

    name: str
    ids: tuple[str, ...]
    columns: tuple[str, ...]
    cells: list[list[str]]
    types: dict[str, str] = field(default_factory=dict)

    def get_declared_type(self, name: str) -> str | None:
        """The declared type of a column, "numeric" or "categorical", or None."""
        return self.types.get(self.columns[_find_column(self.columns, name, self.name)])

    def column(self, name: str, ids: Sequence[str] | None = None) -> list[str]:
        """The cells of one column for ``ids``, in their order; by default for every row.

        A missing value is an empty string. Equal numbers in a numeric column have one spelling.
        """
        cells = self.cells[_find_column(self.columns, name, self.name)]
        distinct = list(dict.fromkeys(cells))
        spellings = [unicodedata.normalize("NFC", cell.strip()) for cell in distinct]
        spellings = self._unify_numbers(name, spellings)
        canonical = dict(zip(distinct, spellings, strict=True))
        if ids is not None:
            cells = [cells[row] for row in match_ids(self.ids, ids, source_name=self.name).tolist()]
        labels = [canonical[cell] for cell in cells]
        first_labels: dict[str, str] = {}
        for label in dict.fromkeys(labels):
            key = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
            if (other := first_labels.setdefault(key, label)) != label:
                warnings.warn(
                    f"column {name!r} of {self.name} has both {other!r} and {label!r}, which count "
                    "as different values",
                    stacklevel=2,
                )
                break
        return labels

    def _unify_numbers(self, name: str, labels: list[str]) -> list[str]:
        """Replace each number by its first spelling. If undeclared, only 1.0 and 1 are equal."""
        declared_type, keys = self.get_declared_type(name), list[object](labels)
        if declared_type == "numeric":
            values = decode_numbers(to_arrow(labels), ".", is_grouped=False)
            if len(values) < len(labels):
                raise InputError(
                    f"column {name!r} of {self.name} is declared numeric, but contains "
                    f"{labels[len(values)]!r}; correct it, or the #q2:types or #q2:missing row"
                )
            labels = ["" if np.isnan(v) else text for text, v in zip(labels, values, strict=True)]
            keys = values.tolist()
        elif declared_type is None:
            keys = [re.sub(r"^(-?\d+)\.0$", r"\1", label) for label in labels]
        first_labels: dict[object, str] = {}
        return list(map(first_labels.setdefault, keys, labels))


def read_table(
    path: PathLike,
    *,
    id_column: str | None = None,
    delimiter: str | None = None,
    encoding: str = "utf-8",
    sheet: str | None = None,
    skip_lines: int = 0,
) -> Table:
    """Read a table of text with a header, such as labels or QIIME metadata.

    The IDs are in the column named ``id_column``, by default the first. The other options are
    those of ``read_distances``.
    """
    options = Options(None, None, delimiter, None, encoding, sheet, skip_lines, "--metadata-")
    with open_input(path, options) as file:
        sample = read_sample(file, infer_text_dialect(file))
        header = _find_header(sample)
        columns, lines, comments = _read_columns(sample, header)
    names = header.cells
    types = apply_directives(file, names, comments, columns, lines)
    if id_column is None:
        id_index = _infer_id_column(names, columns[0])
    else:
        id_index = _find_column(names, id_column, path)
    ids = tuple(columns.pop(id_index))
    try:
        file.check_ids(ids, lines)
    except InputError as error:
        raise InputError(
            f"{error}; if the IDs are not in column {sample.column_offset + id_index + 1}, name "
            f"their column with {Options().format_flag('id_column')}"
        ) from None
    return Table(str(path), ids, tuple(names[:id_index] + names[id_index + 1 :]), columns, types)


def _read_columns(
    sample: Sample, header: Record
) -> tuple[list[list[str]], list[int], list[Record]]:
    """Each column's cells, each row's line number, and the comment rows."""
    file, dialect, records, offset = sample
    width, is_qiime = len(header.cells), is_qiime_metadata(header.cells, records)
    columns, lines, comments = [list[str]() for _ in range(width)], list[int](), list[Record]()

    def separate_comments(rows: Rows) -> tuple[Rows, list[Record]]:
        is_comment = rows.match_first_cell('^"?#' if is_qiime else "^#").copy()
        candidates = rows[is_comment].get_records()
        is_comment[is_comment] = [is_qiime or _is_comment(c, width, dialect) for _, c in candidates]
        return rows[~is_comment & (rows.counts > offset)], candidates

    for rows, candidates in map_rows(separate_comments, file, dialect, header.line + 1):
        rows.check_width(width + offset)
        for index, column in enumerate(columns, offset):
            column += rows.get_text(index)
        lines += rows.lines.tolist()
        comments += candidates
    if not lines:
        raise file.make_error("there are no rows below the header", header.line)
    return columns, lines, comments


def _find_header(sample: Sample) -> Record:
    """The first row that is neither a comment nor a title, with a name for every column."""
    file, dialect, records, _ = sample
    rows = [row for row in records if not _is_comment(row.cells, len(records[-1].cells), dialect)]
    widths = Counter(len(cells) for _, cells in rows if len(cells) > 1)
    width = max(widths, key=lambda width: (widths[width], width), default=0)
    for index, (line, names) in enumerate(rows):
        body = [cells for _, cells in rows[index + 1 :]]
        name_count = _count_distinct_cells(names[1:])
        if body and is_id_header(body[0][0]):
            is_commented = names[0].startswith("#") and not is_id_header(names[0])
            if is_commented or _count_distinct_cells(body[0][1:]) > name_count:
                continue
        if body and all(len(cells) == len(names) + 1 for cells in body):
            text = dict(file.sample).get(line, "")
            if text.rstrip(" ").endswith(dialect.delimiter) and name_count:
                return Record(line, [*names, ""])
            if name_count or text.startswith('"') or body[0][0].isdigit():
                return Record(line, ["", *names])  # R's write.table omits the corner cell
        is_sentence = dialect.delimiter == SPACE and len(names) != width
        if name_count and 2 * (name_count + 1) > width and not is_sentence:
            return Record(line, names)
    raise file.make_error(
        "found no header above a column of IDs and a column of values; if there is one, specify "
        f"{file.options.format_flag('delimiter')} or {file.options.format_flag('skip_lines')}"
    )


def _is_comment(cells: list[str], width: int, dialect: Dialect) -> bool:
    """A header or an ID may also start with #, but its row is as wide as the table."""
    first = cells[0]
    if not first.startswith("#") or is_id_header(first):
        return False
    return len(cells) != width or first.startswith(("# ", "#q2:")) or dialect.delimiter == SPACE


def _count_distinct_cells(cells: list[str]) -> int:
    return len(set(cells) - {""})


def _infer_id_column(header: list[str], first_column: list[str]) -> int:
    """The first column, unless another has an ID header and the first looks like data."""
    if header[0] and is_id_header(header[0]):
        return 0
    named = [i for i, name in enumerate(header) if normalize_id(name) in ("id", "sampleid")]
    if not header[0] and is_row_numbering(first_column):  # the default index of pandas and R
        named = named or [i for i, name in enumerate(header) if name and is_id_header(name)]
    if named and (header[0] or is_row_numbering(first_column)):
        return named[0]
    other = next((i for i, name in enumerate(header) if is_id_header(name)), 0)
    return other if other and (not header[-1] or len(set(first_column)) < len(first_column)) else 0


def _find_column(columns: Sequence[str], name: str, source_name: PathLike) -> int:
    matches = [i for i, column in enumerate(columns) if column == name]
    matches = matches or [i for i, c in enumerate(columns) if normalize_id(c) == normalize_id(name)]
    if len(matches) > 1:
        raise InputError(f"{source_name} has {len(matches)} columns named {name!r}")
    if not matches:
        raise InputError(
            f"{source_name} has no column {name!r}; it has {format_names(columns, 30)}"
        )
    return matches[0]
