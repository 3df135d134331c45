"""Infers the delimiter and the decimal separator of delimited text."""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

from gpu_pe.io.options import DELIMITERS
from gpu_pe.io.text import File

SPACE = " "  # as a delimiter: any run of spaces and tabs

_NUMBER = re.compile(
    r"[-+\u2212]?[.,]?\d++(?:[.,]\d++|[ '\u2019\xa0\u202f]\d{3})*\.?(?:[eE][-+]?\d+)?"
)
_UNCLOSED_CELL = re.compile(r'(?:^|[\t,;|]) *"[^"]*+$')
_AMBIGUOUS_NUMBER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_DECIMAL_POINT_NUMBER = re.compile(r"(?m)^-?(?:0\.\d+|\d+\.(?:\d\d?|\d{4,}))(?:e[-+]\d+)?$")


@dataclass(frozen=True)
class Dialect:
    """With ``is_grouped``, the point or comma that is not ``decimal`` separates thousands."""

    delimiter: str
    decimal: str = "."
    is_grouped: bool = False


class Record(NamedTuple):
    """A row as Python strings."""

    line: int
    cells: list[str]


def is_number(cell: str) -> bool:
    """Whether a cell is a number in any dialect."""
    return _NUMBER.fullmatch(cell) is not None


def _get_specified_delimiter(file: File) -> str | None:
    delimiter = file.options.delimiter
    return "\t" if file.is_workbook else delimiter and DELIMITERS.get(delimiter, delimiter)


def _join_sample_lines(file: File) -> list[str]:
    """The sampled lines. One that continues a quoted cell is appended to its row."""
    rows, is_quoted = list[str](), False
    for _, text in file.sample:
        rows.append(f"{rows.pop()} {text}" if is_quoted else text)
        if '"' in text and text.count('"') % 2:
            is_quoted = _UNCLOSED_CELL.search(text.replace('""', "")) is not None
    return rows


def infer_text_dialect(file: File) -> Dialect:
    """For a table of text: the delimiter that occurs outside quotes in the most lines."""
    if delimiter := _get_specified_delimiter(file):
        return Dialect(delimiter)
    lines = [re.sub('"[^"]*"', "", text) for text in _join_sample_lines(file)]
    lines = [text for text in lines if not text.startswith("#")] or lines
    counts = {delimiter: sum(delimiter in text for text in lines) for delimiter in "\t;,"}
    delimiter = max(counts, key=counts.__getitem__)
    return Dialect(delimiter if 2 * counts[delimiter] >= len(lines) else SPACE)


def infer_numeric_dialect(file: File) -> Dialect:
    """For a table of numbers: the first delimiter that isolates numbers in many lines."""
    if delimiter := _get_specified_delimiter(file):
        return Dialect(delimiter)
    lines = [text[:400] for text in _join_sample_lines(file)]
    any_numeric, all_numeric = {}, {}
    for delimiter in DELIMITERS.values():
        is_present = any(delimiter in text for text in lines)
        rows = [_split_prefix(text, delimiter) for text in lines] if is_present else []
        rows = [row for row in rows if len(row) > 1]
        any_numeric[delimiter] = sum(any(map(is_number, row)) for row in rows)
        all_numeric[delimiter] = sum(all(map(is_number, row[1:])) for row in rows)
    if all_numeric[SPACE] > all_numeric[","] + len(lines) / 3:
        del any_numeric[","]  # the commas are decimal separators
    if not (max_count := max(any_numeric.values())):
        return infer_text_dialect(file)
    return Dialect(next(key for key in any_numeric if 2 * any_numeric[key] >= max_count))


def _split_prefix(text: str, delimiter: str) -> list[str]:
    """The non-empty cells among a line's first eight."""
    text = " ".join(text.split()) if delimiter == SPACE else text
    reader = csv.reader([text.replace("\r", " ")], delimiter=delimiter, skipinitialspace=True)
    return list(filter(None, map(str.strip, islice(next(reader), 8))))


def infer_decimal(file: File, dialect: Dialect, records: Sequence[Record]) -> Dialect:
    """Add the decimal separator to a dialect, by a vote among the sampled values."""
    if file.options.decimal:
        return replace(dialect, decimal=file.options.decimal, is_grouped=True)
    text = "\n".join("\n".join(cells[:100]) for _, cells in records)
    if "," not in text and ("." not in text or _DECIMAL_POINT_NUMBER.search(text)):
        return dialect
    votes, is_grouped, has_hundreds = {".": 0, ",": 0}, False, False
    ambiguous: dict[str, tuple[str, int]] = {}
    for line, cells in records:
        for cell in filter(is_number, cells[:100]):
            separators = re.findall("[.,]", cell)
            if _AMBIGUOUS_NUMBER.fullmatch(cell):
                ambiguous.setdefault(separators[0], (cell, line))
            elif len(separators) > 1:
                is_grouped = True
                votes["." if separators[0] == "," else ","] += 1
            elif separators:
                votes[separators[0]] += 1
            else:
                has_hundreds |= len(cell) == 3
    if any(votes.values()):
        return replace(dialect, decimal=max(votes, key=votes.__getitem__), is_grouped=is_grouped)
    # A point is ambiguous only where decimal commas are usual, or where 817 occurs with 3.313.
    may_group = dialect.delimiter == ";" or (dialect.delimiter == "\t" and has_hundreds)
    if example := ambiguous.get(",") or (may_group and not file.is_workbook and ambiguous.get(".")):
        cell, line = example
        raise file.make_error(
            f"{cell!r} could be {cell.replace(',', '.')} or {re.sub('[.,]', '', cell)}; specify "
            f"the decimal mark, '.' or ',', with {file.options.format_flag('decimal')}",
            line,
        )
    return dialect
