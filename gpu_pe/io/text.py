"""An input file as bytes or as lines of text: plain, compressed or a worksheet."""

import bz2
import codecs
import csv
import errno
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import webencodings

from gpu_pe.atomic import PathLike
from gpu_pe.errors import InputError, TooLargeError
from gpu_pe.ids import find_first_duplicate, format_names
from gpu_pe.io.options import Options

BLOCK_BYTES = 1 << 20
SAMPLE_BLOCK_BYTES = 1 << 16
SAMPLE_LINES = 40  # the dialect and the layout are inferred from this many lines
MAX_LINE_LENGTH = 1 << 28
MAX_SHEET_CELLS = 26_000_000
MAX_COMPRESSION_RATIO = 500  # enforced only beyond MIN_LIMITED_BYTES of decompressed text
MIN_LIMITED_BYTES = 1 << 25
EMPTY_LINE = r'[\s,;"]*|```\w*\s*|"?sep=.?"?\s*'  # includes a code fence and Excel's sep= line

_LONG_LINE_BYTES = 4096  # from this length, a call of find for each line is faster than NumPy
_OPENERS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh.1AY": bz2.open, b"\xfd7zXZ": lzma.open}
_BINARY_CONTENT = re.compile(rb"(?s)(?!\xff\xfe|\xfe\xff).*?(?:\0\0|[\x01-\x08\x0e-\x19])")
_CELL_REFERENCE = re.compile(rb"""[<:]c [^>]*?\br=["']([A-Z]{1,3})(\d{1,9})["'][^>/]*>""")


class Line(NamedTuple):
    number: int
    text: str


class Block(NamedTuple):
    """Whole lines in UTF-8, with the number of the first one and the offsets of their newlines."""

    number: int
    content: bytes
    newlines: np.ndarray

    @classmethod
    def from_bytes(cls, number: int, content: bytes) -> "Block":
        if content.find(b"\n") < _LONG_LINE_BYTES:
            is_newline = np.frombuffer(content, np.uint8) == ord("\n")
            return cls(number, content, np.flatnonzero(is_newline))
        newlines = [-1]
        while (offset := content.find(b"\n", newlines[-1] + 1)) >= 0:
            newlines.append(offset)
        return cls(number, content, np.array(newlines[1:]))


class File:
    """A file that can be read repeatedly from its start. A pipe is buffered in memory."""

    def __init__(self, path: PathLike, options: Options) -> None:
        self.path, self.options = Path(path), options
        self._pipe_content = None if self.path.is_file() else self.path.read_bytes()
        with self._open_raw() as raw:
            magic, self.size = raw.read(8), raw.seek(0, io.SEEK_END)
        self._opener = next(
            (f for pattern, f in _OPENERS.items() if re.match(pattern, magic)), None
        )
        with self.open() as (stream, _):
            self.head = stream.read(1024)
        self.is_workbook = self.head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0"))
        self.is_mappable = self._pipe_content is None and self._opener is None

    def make_error(
        self, message: str, line: int | None = None, column: int | None = None
    ) -> InputError:
        """An error that names this file, and a line and column counted from 1."""
        position = f", {'row' if self.is_workbook else 'line'} {line}" if line else ""
        position += f", column {column}" if column else ""
        return InputError(f"{self.path}{position}: {message}")

    def check_ids(
        self, ids: Sequence[str], lines: Iterable[int], first_column: int | None = None
    ) -> None:
        """Reject an empty or duplicate ID. The IDs of a header start at ``first_column``."""
        duplicate = find_first_duplicate(ids)
        if all(ids) and not duplicate:
            return
        positions = [(line, first_column and first_column + i) for i, line in enumerate(lines)]
        if "" in ids or not duplicate:
            raise self.make_error("the ID is empty", *positions[ids.index("")])
        (line, column), index = positions[duplicate[0]], duplicate[1]
        first_position = f"in column {column}" if column else f"on line {line}"
        raise self.make_error(
            f"the ID {ids[index]!r} is repeated; it is also {first_position}", *positions[index]
        )

    def can_hold(self, value_count: int) -> bool:
        """False if the file is certainly too short for this many values."""
        return bool(self._opener) or self.is_workbook or value_count <= self.size

    def _open_raw(self) -> IO[bytes]:
        content = self._pipe_content
        return self.path.open("rb") if content is None else io.BytesIO(content)

    @contextmanager
    def open(self) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
        """The decompressed stream, and the raw stream that it reads."""
        with self._open_raw() as raw:
            try:
                yield self._opener(raw) if self._opener else raw, raw
            except (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
                if getattr(error, "errno", None) == errno.ENOMEM:
                    raise TooLargeError(
                        f"{self.path} cannot be mapped: it exceeds the limit on address space"
                    ) from None
                raise self.make_error(f"the file is damaged or truncated ({error})") from None

    def read_blocks(self, first_line: int = 1, size: int = BLOCK_BYTES) -> Iterator[Block]:
        """The non-blank blocks, from ``first_line`` on."""
        first_line, number = max(first_line, self.options.skip_lines + 1), 1
        texts = (
            [self._worksheet] if self.is_workbook else self._decode_bytes(min(size, BLOCK_BYTES))
        )
        try:
            for text in texts:
                if number < first_line:
                    *skipped, text = text.split("\n", first_line - number)
                    number += len(skipped)
                block = Block.from_bytes(number, text.encode())
                if not re.fullmatch(r'[\s,;"]*+', text) or text.count('"') % 2:
                    yield block  # an unpaired quote may close a cell of the previous block
                number += len(block.newlines)
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                number += error.object.count(b"\n", 0, error.start)
            raise self._make_encoding_error(number) from None

    def read_lines(
        self, first_line: int = 1, size: int = BLOCK_BYTES, skip: str = EMPTY_LINE
    ) -> Iterator[Line]:
        """The lines that do not match the pattern ``skip``."""
        is_skipped = re.compile(skip).fullmatch
        for block in self.read_blocks(first_line, size):
            lines = enumerate(block.content.decode().split("\n"), block.number)
            yield from (Line(number, text) for number, text in lines if not is_skipped(text))

    @cached_property
    def sample(self) -> list[Line]:
        """The first non-empty lines."""
        lines = list(islice(self.read_lines(size=SAMPLE_BLOCK_BYTES), SAMPLE_LINES))
        if not lines:
            raise self.make_error("the file is empty")
        for number, text in lines:
            if "\0" in text:
                raise self._make_encoding_error(number)
        return lines

    def _make_encoding_error(self, line: int) -> InputError:
        if _BINARY_CONTENT.match(self.head):
            return self.make_error(
                "the file is binary, in an unsupported format; export it as delimited text or .npy"
            )
        return self.make_error(
            f"the text is not {self.options.encoding}; save it as UTF-8, or specify its encoding, "
            f"such as windows-1252 or utf-16le, with {self.options.format_flag('encoding')}",
            line,
        )

    def _decode_bytes(self, size: int) -> Iterator[str]:
        """Blocks of whole lines, with universal newlines."""
        encoding = webencodings.Encoding("specified", codecs.lookup(self.options.encoding))
        newlines = io.IncrementalNewlineDecoder(None, translate=True)
        pending, pending_length = list[str](), 0
        with self.open() as (stream, raw):
            # A chunk that ends at a newline becomes a block without a further copy.
            chunks = iter(lambda: stream.read(size) + stream.readline(BLOCK_BYTES), b"")
            texts, _ = webencodings.iter_decode(chunks, encoding, "strict")
            for text in map(newlines.decode, texts):
                self.check_expansion(stream.tell(), raw.tell())
                if end := text.rfind("\n") + 1:
                    yield "".join(filter(None, [*pending, text[:end]]))
                    pending, pending_length = [], 0
                pending.append(text[end:])
                if (pending_length := pending_length + len(pending[-1])) > MAX_LINE_LENGTH:
                    raise TooLargeError(
                        f"{self.path}: a line exceeds the limit of {MAX_LINE_LENGTH:,} characters"
                    )
        yield "".join([*pending, "\n"])

    def check_expansion(self, byte_count: int, compressed_bytes: int | None = None) -> None:
        """Reject ``byte_count`` decompressed bytes from part of the file, by default all of it."""
        max_bytes = MAX_COMPRESSION_RATIO * (compressed_bytes or self.size)
        if byte_count > max(MIN_LIMITED_BYTES, max_bytes):
            raise TooLargeError(
                f"{self.path} expands to {byte_count:,} bytes or more, beyond the limit of "
                f"{MAX_COMPRESSION_RATIO} times its size; if it is valid, save it uncompressed"
            )

    @cached_property
    def member_sizes(self) -> dict[str, int]:
        """The declared size of each member of a ZIP archive. Empty for any other file."""
        if not self.head.startswith(b"PK\x03\x04"):
            return {}
        with self.open() as (stream, _):
            return {item.filename: item.file_size for item in zipfile.ZipFile(stream).infolist()}

    @cached_property
    def _worksheet(self) -> str:
        """The selected sheet as tab-separated text."""
        from python_calamine import CalamineError, CalamineWorkbook

        try:
            with self.open() as (stream, _):
                if self.head.startswith(b"PK"):
                    self._check_sheet_extents(zipfile.ZipFile(stream))
                stream.seek(0)
                book = CalamineWorkbook.from_filelike(stream)
            names = [name for name in book.sheet_names if name == self.options.sheet]
            sheets = [
                book.get_sheet_by_name(name, load_merged_cells=False)
                for name in names or book.sheet_names
            ]
        except CalamineError as error:
            raise self.make_error(
                f"the file is not a readable workbook ({error}); if it is a .zip or .qza "
                "archive, extract the table from it"
            ) from None
        sheets = [sheet for sheet in sheets if sheet.height] or sheets[:1]
        if len(sheets) != 1:
            raise self.make_error(
                f"the workbook has the sheets {format_names(book.sheet_names, 20)}; "
                f"select one with {self.options.format_flag('sheet')}"
            )
        decimal = self.options.decimal or "."
        writer = csv.writer(text := io.StringIO(), delimiter="\t", lineterminator="\n")
        for row in sheets[0].to_python(skip_empty_area=False):
            writer.writerow(
                repr(cell).removesuffix(".0").replace(".", decimal) if type(cell) is float else cell
                for cell in row
            )
        return text.getvalue()

    def _check_sheet_extents(self, archive: zipfile.ZipFile) -> None:
        """Calamine allocates a sheet's whole bounding box, and aborts the process if that fails."""
        self.check_expansion(sum(self.member_sizes.values()))
        for name in filter(re.compile(r"xl/.*\.xml").fullmatch, archive.namelist()):
            height, width, overlap = 0, 0, b""
            with archive.open(name) as member:
                while chunk := member.read(BLOCK_BYTES):
                    references = _CELL_REFERENCE.findall(overlap + chunk)
                    height = max([height, *(int(row) for _, row in references)])
                    for letters in {letters for letters, _ in references}:
                        digits = enumerate(reversed(letters))
                        width = max(width, sum((code - 64) * 26**i for i, code in digits))
                    overlap = chunk[-256:]
            if height * width > MAX_SHEET_CELLS:
                raise TooLargeError(
                    f"{self.path}: {name} spans {height:,} rows and {width:,} columns, over the "
                    f"limit of {MAX_SHEET_CELLS:,} cells; clear any cell outside the table"
                )


@contextmanager
def open_input(path: PathLike, options: Options) -> Iterator[File]:
    """A failed allocation inside the ``with`` block becomes an error that names the file."""
    try:
        yield File(path, options)
    except TooLargeError:
        raise
    except MemoryError:
        raise TooLargeError(f"reading {path} exceeds the memory limit of this process") from None
