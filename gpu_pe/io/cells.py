"""Cells as PyArrow strings: conversion to and from text, numbers and NumPy arrays.

PyArrow's own conversions from Python and NumPy import pandas, which takes a quarter second.
"""

import re
from bisect import bisect_left
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

MISSING = frozenset(["", "NA", "NaN", "nan", "N/A", "n/a", "#N/A", "-", "\u2013", "\u2014"])


_SAMPLE_STRIDE = 127
_QUOTE = ord('"')
# The Unicode minus sign, separators of thousands, and full-width digits.
_ASCII_EQUIVALENTS = str.maketrans("\u2212\u2019\xa0\u202f", "-'''") | {
    0xFF10 + digit: ord("0") + digit for digit in range(10)
}
_SWAP_MARKS = bytes.maketrans(b".,", b",.")
_NONZERO_TO_ONE = bytes.maketrans(b"23456789", b"11111111")
# A spreadsheet evaluates a cell that starts with one of these signs, unless it is a number.
_FORMULA = re.compile(r"'*\s*(?:[=@]|[+-](?!(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?\Z))")


def to_arrow(values: list[str] | np.ndarray) -> Any:
    """Strings, or a contiguous vector of numbers or booleans, as a PyArrow array."""
    if isinstance(values, np.ndarray):
        data = np.packbits(values, bitorder="little") if values.dtype == bool else values
        buffers = [None, pa.py_buffer(data)]
        return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)
    text = "".join(values)
    lengths = map(len, values if text.isascii() else map(str.encode, values))
    return make_strings(np.cumsum([0, *lengths], dtype=np.int32), text.encode())


def to_numpy(array: Any, dtype: Any) -> np.ndarray:
    """A PyArrow array of numbers or booleans without nulls. Numbers are not copied."""
    array = array.cast(pa.uint8()) if dtype is bool else array
    return np.frombuffer(array.buffers()[1] or b"", dtype, len(array))


def make_strings(offsets: np.ndarray, data: Any, validity: Any = None) -> Any:
    buffers = [validity, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.string(), len(offsets) - 1, buffers)


def get_offsets(cells: Any) -> np.ndarray:
    return np.frombuffer(cells.buffers()[1], np.int32, len(cells) + 1)


def get_bytes(cells: Any) -> bytes:
    return cells.buffers()[2][: get_offsets(cells)[-1]].to_pybytes()


class Spans(NamedTuple):
    """Cell i is ``data[starts[i]:ends[i]]``. The spans ascend, and do not overlap."""

    data: np.ndarray
    starts: np.ndarray
    ends: np.ndarray

    def view_strings(self) -> Any:
        """The cells, without a copy: the bytes after each one become a null string."""
        offsets = np.empty(2 * len(self.ends) + 1, np.int32)
        offsets[:-1:2], offsets[1::2], offsets[-1] = self.starts, self.ends, len(self.data)
        return make_strings(offsets, self.data, pa.py_buffer(b"\x55" * (len(offsets) // 8 + 1)))

    def copy_strings(self) -> Any:
        """The cells, without padding."""
        return pc.utf8_trim_whitespace(self.view_strings().drop_null())

    def find_quotes(self) -> tuple[np.ndarray, np.ndarray]:
        """For each cell, whether its first byte is a quote, and whether its last one is another."""
        data, starts, ends = self
        return data.take(starts) == _QUOTE, (data.take(ends - 1) == _QUOTE) & (ends - starts > 1)

    def parse_numbers(self, decimal: str, is_grouped: bool) -> np.ndarray:
        """As ``decode_numbers``. Cells that need no normalizing are parsed in place."""
        data, starts, ends = self
        if (data[starts[::_SAMPLE_STRIDE]] == _QUOTE).any():
            opens, closes = self.find_quotes()
            is_quoted = opens & closes & _is_digit(data.take(ends - 2, mode="clip"))
            starts, ends = starts + is_quoted, ends - is_quoted
        spans = Spans(data, starts, ends)
        # A cast formats an error for every invalid cell, so a sample of the cells is checked first.
        first, last = data[starts[::_SAMPLE_STRIDE]], data[ends[::_SAMPLE_STRIDE] - 1]
        is_plain = decimal == "." and not is_grouped and ((first > _QUOTE) & _is_digit(last)).all()
        if is_plain and (values := _cast_to_float(spans.view_strings())) is not None:
            return to_numpy(values, np.float64)[::2].copy()
        return decode_numbers(spans.copy_strings(), decimal, is_grouped)


def escape_formula(text: str) -> str:
    return "'" + text if _FORMULA.match(text) else text


def unescape_formula(cell: str) -> str:
    """The inverse of ``escape_formula``.

    >>> unescape_formula("'=1+1"), unescape_formula("'t Zand")
    ('=1+1', "'t Zand")
    """
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def _strip_quotes(cells: Any) -> Any:
    is_quoted = pc.and_(pc.starts_with(cells, '"'), pc.ends_with(cells, '"'))
    return pc.if_else(is_quoted, pc.utf8_slice_codeunits(cells, 1, -1), cells)


def decode_text(cells: Any) -> list[str]:
    """The cells as Python strings, without quoting or formula escapes."""
    data = get_bytes(cells)
    if b'"' in data:
        unquoted = _strip_quotes(cells)
        cells = pc.if_else(
            pc.equal(unquoted, cells), cells, pc.replace_substring(unquoted, '""', '"')
        )
    texts = cells.to_pylist()
    return list(map(unescape_formula, texts)) if b"'" in data else texts


def decode_numbers(cells: Any, decimal: str, is_grouped: bool) -> np.ndarray:
    """The correctly rounded values, NaN where missing. They stop before the first invalid cell.

    With ``is_grouped``, the point or comma that is not ``decimal`` may separate thousands.
    """
    data = get_bytes(cells)
    if b'"' in data:
        cells = pc.utf8_trim_whitespace(_strip_quotes(cells))
    if not data.isascii():
        cells = to_arrow([cell.translate(_ASCII_EQUIVALENTS) for cell in cells.to_pylist()])
    if decimal == ",":
        cells = make_strings(get_offsets(cells), get_bytes(cells).translate(_SWAP_MARKS))
    separators = " '," if is_grouped else " '"
    if any(map(get_bytes(cells).__contains__, separators.encode())):
        cells = _remove_group_separators(cells, separators)
    if _may_have_missing(cells):
        is_missing = pc.is_in(cells, to_arrow(list(MISSING)))
        cells = pc.if_else(is_missing, to_arrow(["nan"])[0], cells)
    if (values := _cast_to_float(cells)) is None:
        ends = range(1, len(cells) + 1)
        valid_count = bisect_left(ends, True, key=lambda end: _cast_to_float(cells[:end]) is None)
        values = _cast_to_float(cells[:valid_count])
    return to_numpy(values, np.float64)


def _remove_group_separators(cells: Any, separators: str) -> Any:
    """The cells stop before the first one that has a separator elsewhere than between thousands."""
    data = get_bytes(cells)
    # Regular expressions are slow, so they run once for each pattern of digits.
    encoded = make_strings(get_offsets(cells), data.translate(_NONZERO_TO_ONE)).dictionary_encode()
    patterns, indices = encoded.dictionary, to_numpy(encoded.indices, np.int32)
    regex = rf"^([^{separators}]*|[-+]?1\d{{0,2}}([{separators}]\d{{3}})+(\.\d*)?)$"
    if not (is_valid := to_numpy(pc.match_substring_regex(patterns, regex), bool)).all():
        indices = indices[: is_valid[indices].argmin()]
    lengths = np.diff(get_offsets(pc.replace_substring_regex(patterns, f"[{separators}]", "")))
    offsets = np.cumulative_sum(lengths.take(indices), dtype=np.int32, include_initial=True)
    return make_strings(offsets, data.translate(None, separators.encode()))


def _is_digit(codes: np.ndarray) -> np.ndarray:
    return codes - np.uint8(ord("0")) <= 9


def _may_have_missing(cells: Any) -> bool:
    """Whether a cell is empty or does not end in a digit. Cheaper than hashing every cell."""
    offsets = get_offsets(cells)
    if (offsets[1:] == offsets[:-1]).any():
        return True
    last_bytes = np.frombuffer(cells.buffers()[2], np.uint8).take(offsets[1:] - 1)
    return not _is_digit(last_bytes).all()


def _cast_to_float(cells: Any) -> Any:
    try:
        return cells.cast(pa.float64())
    except pa.ArrowInvalid:
        return None
