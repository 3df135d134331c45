"""PHYLIP's matrix, also written by mothur, Mash and most tree builders: a count, then rows."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import dropwhile, islice

from gpu_pe.io.delimited import parse_lines
from gpu_pe.io.dialect import SPACE, Dialect, Record, infer_decimal, is_number
from gpu_pe.io.text import File, Line
from gpu_pe.progress import track_progress
from gpu_pe.sources.distance_matrix import DistanceMatrix, allocate_matrix, mirror_lower_triangle

_NAME_WIDTH = 10  # in the strict format, where a name may contain spaces or adjoin a value
_FIRST_WORD = re.compile(r"(\s*)(\S+)\s*")
# The columns that row i of n stores.
_SHAPES: dict[str, Callable[[int, int], range]] = {
    "square": lambda i, n: range(n),
    "lower": lambda i, n: range(i),
    "lower-diagonal": lambda i, n: range(i + 1),
    "upper": lambda i, n: range(i + 1, n),
    "upper-diagonal": lambda i, n: range(i, n),
}


def _skip_comments(file: File) -> list[Line]:
    return list(dropwhile(lambda line: line.text.startswith("#"), file.sample)) or file.sample


def is_phylip(file: File) -> bool:
    """Whether the first line is a count, rather than the start of a triangle or a vector."""
    if file.options.layout == "phylip" or file.options.has_ids:
        return file.options.layout == "phylip"
    texts = [text for _, text in _skip_comments(file)[:4]]
    first, *rows = map(str.split, texts)
    if len(first) != 1 or not re.fullmatch(r"\d{1,30}", first[0]) or not rows:
        return False
    if all(re.search("[,;]", text) and not re.search(r"\s", text) for text in texts[1:]):
        return False
    if not is_number(rows[0][0]):
        return True
    if file.options.layout:
        return False
    widths = list(map(len, rows))
    if widths == [2, 3, 4][: len(rows)]:
        return int(first[0]) > 0 and all(not words[-1].strip("0.") for words in rows)
    return max(widths) > 1


def read_phylip(file: File) -> DistanceMatrix:
    (count_line, text), *sample = _skip_comments(file)
    if not re.fullmatch(r"\s*\d{1,30}\s*", text) or (n := int(text.strip())) == 0:
        raise file.make_error(f"expected the number of objects, not {text[:40]!r}", count_line)
    if not file.can_hold(n * (n - 1) // 2):
        raise file.make_error(
            f"the file is too short for the {n:,} objects it declares", count_line
        )
    values = allocate_matrix(n, n)
    first_rows = list(islice(_unwrap_rows(file.read_lines(count_line + 1)), min(n, 4)))
    shape = max(_SHAPES, key=lambda shape: _score_shape(first_rows, shape, n))
    ids: list[str] = []
    id_lines: list[int] = []

    def strip_names() -> Iterator[Line]:
        for index, (line, text) in enumerate(_unwrap_rows(file.read_lines(count_line + 1))):
            if index == n:
                raise file.make_error(
                    f"more rows than the {n:,} that line {count_line} declares", line
                )
            name, value_text = _split_name(text, len(_SHAPES[shape](index, n)))
            ids.append(name)
            id_lines.append(line)
            yield Line(line, "0 " + value_text)  # the placeholder preserves column numbers

    records = [Record(line, text.split()[1:]) for line, text in sample]
    dialect = infer_decimal(file, Dialect(SPACE), records)
    with track_progress("reading", n, "rows") as advance:
        for index, (line, row) in enumerate(parse_lines(file, dialect, strip_names())):
            columns = _SHAPES[shape](index, n)
            if len(row) - 1 != len(columns):
                raise file.make_error(
                    f"{ids[index]!r} has {len(row) - 1:,} values, but row {index + 1:,} of a "
                    f"{shape} matrix of {n:,} objects needs {len(columns):,}",
                    line,
                )
            values[index, columns.start : columns.stop] = row[1:]
            advance(1)
    if len(ids) < n:
        raise file.make_error(
            f"{n:,} objects are declared, but {len(ids):,} rows follow", count_line
        )
    file.check_ids(ids, id_lines)
    if shape != "square":
        mirror_lower_triangle(values if shape.startswith("lower") else values.T)
    return DistanceMatrix(values, tuple(ids))


def _unwrap_rows(lines: Iterable[Line]) -> Iterator[Line]:
    """Join each row's lines. A continuation line is numeric, and is indented further."""
    start, parts, name_indent = 0, list[str](), 0
    for number, text in lines:
        indent, word = _match_first_word(text).groups()
        if parts and len(indent) > name_indent and (is_number(word) or "." in word):
            parts.append(text)
            continue
        if parts:
            yield Line(start, "\n".join(parts))
        start, parts, name_indent = number, [text], max(name_indent, len(indent))
    if parts:
        yield Line(start, "\n".join(parts))


def _match_first_word(text: str) -> re.Match[str]:
    match = _FIRST_WORD.match(text)
    assert match is not None
    return match


def _split_name(text: str, value_count: int) -> tuple[str, str]:
    """A row's name, and the text of its ``value_count`` values."""
    name, tab, value_text = text.strip().partition("\t")
    if tab and "\n" not in name and not re.search(r" \d+\.\d", name):
        return name.strip(), value_text
    first = _match_first_word(text)
    relaxed = first[2], text[first.end(2) :]
    if not text[first.end() : first.end() + 1].isalpha():  # otherwise the name has a second word
        is_padded = len(first[2]) < _NAME_WIDTH - 1 < first.end()
        if is_padded or (text.count(" ") == value_count and "  " not in text[:40]):
            return relaxed
        if len(text.split()) == value_count + 1:
            return relaxed
    name, value_text = text[:_NAME_WIDTH], text[_NAME_WIDTH:]
    if len(value_text.split()) == value_count and not re.search(r" \d+\.\d", name):
        return name.strip(), value_text
    words = text.split()
    name_length = len(words) - value_count
    if name_length > 1 and not is_number(words[name_length - 1]) and "\n" not in text:
        return " ".join(words[:name_length]), " ".join(words[name_length:])
    return relaxed


def _score_shape(rows: list[Line], shape: str, n: int) -> tuple[int, bool, int]:
    """The count of rows with the shape's length, whether the diagonal is constant, and the count
    of one-word names. The numbers in ``Strain 1``, ``Strain 2``, ... are thus not a diagonal.
    """
    is_one_word, diagonal = [], set()
    for index, (_, text) in enumerate(rows):
        columns = _SHAPES[shape](index, n)
        name, value_text = _split_name(text, len(columns))
        if len(cells := value_text.split()) == len(columns):
            is_one_word.append(name == text.split()[0])
            diagonal.update([cells[columns.index(index)]] if index in columns else [])
    return len(is_one_word), len(diagonal) < 2, sum(is_one_word)
