"""Splits blocks of delimited text into rows of cells."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import chain, count, islice, pairwise
from threading import Event
from typing import Any

import numpy as np
import pyarrow.compute as pc

from gpu_pe.errors import InputError
from gpu_pe.io.cells import Spans, decode_text, to_arrow, to_numpy
from gpu_pe.io.dialect import SPACE, Dialect, Record, is_number
from gpu_pe.io.text import BLOCK_BYTES, EMPTY_LINE, Block, File, Line
from gpu_pe.progress import track_progress
from gpu_pe.threads import get_thread_count

_MAX_ROW_LINES = 1000  # of a row whose quoted cell crosses a block boundary
_SUBSTITUTE = "\x1f"  # one byte in place of a delimiter that is not ASCII
_NEWLINE, _QUOTE, _BLANK = b'\n" '


@dataclass(frozen=True)
class Rows:
    """Row i is the ``counts[i]`` cells from cell ``starts[i]``, without trailing empty cells.

    Cell j is the bytes of ``data`` between the delimiters at ``bounds[j]`` and ``bounds[j + 1]``,
    with its quotes and padding.
    """

    file: File
    dialect: Dialect
    data: np.ndarray
    bounds: np.ndarray
    starts: np.ndarray
    counts: np.ndarray
    lines: np.ndarray

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, key: slice | np.ndarray) -> "Rows":
        return replace(
            self, starts=self.starts[key], counts=self.counts[key], lines=self.lines[key]
        )

    def _locate_cells(self, columns: int | list[int]) -> tuple[Spans, np.ndarray]:
        """The cells of ascending columns, or from one column onward; and their count per row."""
        bounds, row_ends = self.bounds, self.starts + self.counts
        if isinstance(columns, int):
            counts = np.maximum(self.counts - columns, 0)
            edges = np.column_stack([row_ends - counts, row_ends]).ravel()
            run_lengths = np.diff(edges, prepend=0, append=len(bounds) - 1)
            mask = np.repeat(np.arange(len(run_lengths)) % 2 == 1, run_lengths)
            return Spans(self.data, bounds[:-1][mask] + 1, bounds[1:][mask]), counts
        indices = np.empty((len(self), len(columns)), np.intp)
        np.add.outer(columns, self.starts, out=indices.T)
        starts, ends = bounds.take(indices, mode="clip") + 1, bounds[1:].take(indices, mode="clip")
        if (self.counts <= max(columns, default=0)).any():  # an absent cell becomes an empty span
            ends = np.minimum(ends, bounds[row_ends, None])
            starts = np.minimum(starts, ends)
        return Spans(self.data, starts.ravel(), ends.ravel()), np.full(len(self), len(columns))

    def _decode_text(self, cells: Any) -> list[str]:
        if not (delimiter := self.dialect.delimiter).isascii():
            cells = pc.replace_substring(cells, _SUBSTITUTE, delimiter)
        return decode_text(cells)

    def get_text(self, column: int) -> list[str]:
        return self._decode_text(self._locate_cells([column])[0].copy_strings())

    def encode_text(self, columns: list[int]) -> tuple[list[str], np.ndarray]:
        """A dictionary, which may repeat a text, and each cell's index in it, row by row."""
        encoded = self._locate_cells(columns)[0].view_strings().dictionary_encode()
        texts = self._decode_text(pc.utf8_trim_whitespace(encoded.dictionary))
        return texts, to_numpy(encoded.indices, np.int32)[::2]

    def get_records(self) -> list[Record]:
        texts = self._decode_text(self._locate_cells(0)[0].copy_strings())
        bounds = zip(self.lines.tolist(), pairwise([0, *self.counts.cumsum()]), strict=True)
        return [Record(line, texts[start:end]) for line, (start, end) in bounds]

    def match_first_cell(self, pattern: str) -> np.ndarray:
        """For each row, whether its first cell, with any quotes, matches the RE2 pattern."""
        matches = pc.match_substring_regex(self._locate_cells([0])[0].copy_strings(), pattern)
        return to_numpy(matches, bool)

    def check_width(self, width: int) -> None:
        for row in np.flatnonzero(self.counts > width)[:1]:
            raise self.file.make_error(
                f"{self.counts[row]} cells under a header of {width}; quote any cell that contains "
                f"the delimiter, or specify {self.file.options.format_flag('delimiter')} or "
                f"{self.file.options.format_flag('skip_lines')}",
                self.lines[row],
            )

    def parse_numbers(
        self, columns: int | list[int], *, allow_missing: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """``_locate_cells`` as float64. An invalid cell is an error that names its position."""
        spans, counts = self._locate_cells(columns)
        values = spans.parse_numbers(self.dialect.decimal, self.dialect.is_grouped)
        index = len(values)
        if not allow_missing and (is_missing := np.isnan(values)).any():
            index = int(is_missing.argmax())
        if index == counts.sum():
            return values, counts
        row = counts.cumsum().searchsorted(index, "right")
        offset = index - counts[:row].sum()
        column = columns[offset] if isinstance(columns, list) else columns + offset
        (cell,) = self[row : row + 1].get_text(column)
        raise self._make_cell_error(cell, self.lines[row], column + 1)

    def _make_cell_error(self, cell: str, line: int, column: int) -> InputError:
        message = f"{cell[:40]!r} is not a number" if cell else "the cell is empty"
        if is_number(cell):
            message += (
                f" if the decimal mark is {self.dialect.decimal!r}; correct it, or specify the "
                f"mark with {self.file.options.format_flag('decimal')}"
            )
        elif sum(map(str.isalpha, cell)) > 3:
            message += "; if its column contains text, such as a group, remove the column"
        return self.file.make_error(message, line, column)


def split_rows(file: File, dialect: Dialect, block: Block, lines: np.ndarray | None = None) -> Rows:
    """Split a block into cells. ``lines`` has its line numbers, if they are not consecutive.

    CSV libraries need rows of equal length and pay per column, so they cannot read a triangle and
    are slow on a wide matrix. This finds the cell boundaries with NumPy.
    """
    if not (delimiter := dialect.delimiter).isascii():
        content = block.content.replace(delimiter.encode(), _SUBSTITUTE.encode())
        block, delimiter = Block.from_bytes(block.number, content), _SUBSTITUTE
    first_line, content, newlines = block
    lines = np.arange(first_line, first_line + len(newlines)) if lines is None else lines
    data = np.frombuffer(content, np.uint8)
    if delimiter == SPACE:
        is_boundary = data <= _BLANK
        is_boundary[1:] &= data[:-1] > _BLANK
        is_boundary[0] = False
    else:
        is_boundary = data == ord(delimiter)
    is_boundary[newlines] = True
    bounds = np.concatenate([[-1], np.flatnonzero(is_boundary)], dtype=np.int32)
    if b'"' in content and (is_quoted := _find_quoted_bounds(content, bounds, delimiter)).any():
        if is_quoted[-1]:
            line = lines[newlines.searchsorted(bounds[~is_quoted][-1], "right")]
            raise file.make_error("a quotation mark opens a cell, and none closes it", line)
        lines = lines[~is_quoted[data.take(bounds) == _NEWLINE][:-1]]
        bounds = bounds.compress(~is_quoted)
    row_bounds = np.flatnonzero(data.take(bounds) == _NEWLINE)  # index -1 is the last newline
    counts = _count_cells(data, bounds, row_bounds)
    return Rows(file, dialect, data, bounds, row_bounds[:-1], counts, lines)


def _find_quoted_bounds(content: bytes, bounds: np.ndarray, delimiter: str) -> np.ndarray:
    """For each delimiter or newline in ``bounds``, whether it is inside a quoted cell.

    A quote after a delimiter opens a cell or closes the open one. Any other quote only closes, so
    one inside an unquoted cell is text. Padding and doubled quotes are ignored.
    """
    data = np.frombuffer(content, np.uint8)
    opens, closes = Spans(data, bounds[:-1] + 1, bounds[1:]).find_quotes()
    is_quoted = np.logical_xor.accumulate(np.append(False, opens ^ closes))
    is_paired = not ((opens & is_quoted[:-1]) | (closes & is_quoted[1:])).any()
    if is_paired and np.count_nonzero(opens) + np.count_nonzero(closes) == _count_quotes(content):
        return is_quoted  # every quote adjoins a delimiter, as in nearly all files
    content = content.replace(b'""', b"\0\0")
    quotes = np.flatnonzero(np.frombuffer(content, np.uint8) == _QUOTE)
    data = np.frombuffer(content.translate(None, b"\0" if delimiter == SPACE else b"\0 "), np.uint8)
    previous = data[np.flatnonzero(data == _QUOTE) - 1]
    toggles = previous <= _BLANK if delimiter == SPACE else previous == delimiter.encode()[-1]
    toggles |= previous == _NEWLINE
    toggle_counts = np.cumsum(toggles, dtype=np.int32)
    since_close = toggle_counts - np.maximum.accumulate(toggle_counts * ~toggles)
    is_open = np.append(False, since_close & 1 == 1)
    is_quoted[1:] = np.repeat(is_open, np.diff(quotes, prepend=0, append=len(content)))[bounds[1:]]
    return is_quoted


def _count_quotes(content: bytes) -> int:
    """Several times faster than ``bytes.count``, and releases the GIL."""
    return int(np.count_nonzero(np.frombuffer(content, np.uint8) == _QUOTE))


def _count_cells(data: np.ndarray, bounds: np.ndarray, row_bounds: np.ndarray) -> np.ndarray:
    """Each row's length, up to its last non-empty cell."""

    def is_empty(ends: np.ndarray) -> np.ndarray:
        cells = Spans(data, bounds[ends - 1] + 1, bounds[ends]).copy_strings()
        return to_numpy(pc.is_in(cells, to_arrow(["", '""'])), bool)

    starts, ends = row_bounds[:-1], row_bounds[1:]
    last_positions = bounds.take(ends) - 1
    is_suspect = data.take(last_positions).view(np.int8) <= _QUOTE  # or whitespace, or not ASCII
    is_suspect |= last_positions == bounds.take(ends - 1)
    if not (is_suspect.any() and is_empty(ends[is_suspect]).any()):
        return ends - starts
    positions = np.arange(1, len(bounds))
    return np.maximum(np.maximum.reduceat(positions * ~is_empty(positions), starts) - starts, 0)


def map_rows[Result](
    function: Callable[[Rows], Result], file: File, dialect: Dialect, first_line: int
) -> Iterator[Result]:
    """Apply ``function`` on worker threads to each block of non-empty rows, in file order."""

    def process_block(block: Block) -> tuple[int, Result]:
        rows = split_block(file, dialect, block)
        return len(rows), function(rows)

    blocks = join_quoted_lines(file.read_blocks(first_line), dialect)
    with track_progress("reading", None, "rows") as advance:
        for row_count, result in _map_lazily(process_block, blocks):
            advance(row_count)
            yield result


def split_block(file: File, dialect: Dialect, block: Block) -> Rows:
    """The non-empty rows of a block."""
    rows = split_rows(file, dialect, block)
    is_empty = rows.counts == 0
    if (is_single := rows.counts == 1).any():
        is_empty[is_single] = rows[is_single].match_first_cell(f"^({EMPTY_LINE})$")
    return rows[~is_empty] if is_empty.any() else rows


def join_quoted_lines(blocks: Iterator[Block], dialect: Dialect) -> Iterator[Block]:
    """Move a row to the next block, if its own block ends inside one of its quoted cells."""
    pending = None
    for block in blocks:
        if pending:
            block, pending = Block.from_bytes(pending.number, pending.content + block.content), None
        number, content, newlines = block
        if b'"' in content and _count_quotes(content) % 2:
            bounds = np.append(-1, newlines)
            is_quoted = _find_quoted_bounds(content, bounds, dialect.delimiter)
            line_count = int(np.flatnonzero(~is_quoted)[-1])  # of the complete rows
            if 0 < len(newlines) - line_count <= _MAX_ROW_LINES:
                end = bounds[line_count] + 1
                block = Block(number, content[:end], newlines[:line_count])
                pending = Block.from_bytes(number + line_count, content[end:])
        if block.content:
            yield block
    if pending:
        yield pending


def parse_lines(
    file: File, dialect: Dialect, lines: Iterable[Line], *, allow_missing: bool = False
) -> Iterator[tuple[int, np.ndarray]]:
    """The line number and the values of each item, whose text may span several lines."""

    def parse_batch(batch: list[Line]) -> Iterable[tuple[int, np.ndarray]]:
        spans = [range(number, number + text.count("\n") + 1) for number, text in batch]
        text = "".join(text + "\n" for _, text in batch).replace('"', "\u201d")  # no quoting
        block = Block.from_bytes(batch[0].number, text.encode())
        rows = split_rows(file, dialect, block, np.fromiter(chain(*spans), np.int64))
        values, counts = rows.parse_numbers(0, allow_missing=allow_missing)
        ends = counts.cumsum()[np.cumsum(list(map(len, spans))) - 1]
        return zip((number for number, _ in batch), np.split(values, ends[:-1]), strict=True)

    return chain.from_iterable(_map_lazily(parse_batch, _batch_lines(lines)))


def _batch_lines(lines: Iterable[Line]) -> Iterator[list[Line]]:
    batch, size = [], 0
    for line in lines:
        batch.append(line)
        if (size := size + len(line.text) + 16) >= BLOCK_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _map_lazily[Item, Result](
    function: Callable[[Item], Result], items: Iterator[Item]
) -> Iterator[Result]:
    """An ordered parallel map. A thread fetches its own item, which so stays in its cache."""

    def process_next(can_fetch: Event, is_fetched: Event) -> list[Result]:
        can_fetch.wait()
        try:
            fetched = list(islice(items, 1))
        finally:
            is_fetched.set()
        return list(map(function, fetched))

    (start := Event()).set()
    events = pairwise(chain([start], (Event() for _ in count())))
    with ThreadPoolExecutor(thread_count := get_thread_count()) as pool:
        futures = (pool.submit(process_next, *pair) for pair in events)
        pending = deque(islice(futures, 3))  # it grows, so that a short file starts few threads
        while results := pending.popleft().result():
            pending.extend(islice(futures, 1 + (len(pending) <= thread_count)))
            yield from results
