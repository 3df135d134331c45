"""FASTA, and plain lists of strings."""

import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from gpu_pe.io.text import SAMPLE_BLOCK_BYTES, File
from gpu_pe.metrics.objects import Objects, compute_offsets
from gpu_pe.metrics.packing import pack_objects

_HEADER = re.compile(r"\n[^\S\n]*+>[^\S\n]*+(\S*+).*+")
_COMMENT = re.compile(r"\n[^\S\n]*+[;#].*+")
_UPPERCASE_TABLE = bytes(range(256)).upper()
_WHITESPACE = bytes(code for code in range(128) if chr(code).isspace())


def get_first_content_line(file: File) -> str:
    texts = (text.strip() for _, text in file.read_lines(size=SAMPLE_BLOCK_BYTES))
    if not (first := next((text for text in texts if not text.startswith(("#", "%", ";"))), "")):
        raise file.make_error("the file is empty, or contains only comments")
    return first


def is_fasta(file: File) -> bool:
    return get_first_content_line(file).startswith(">")


def read_fasta(file: File) -> Objects:
    """The ID is a header's first word. Letters become uppercase, and a final ``*`` is dropped."""
    ids: list[str] = []
    chunks, starts, size = [], [], 0
    for block in file.read_blocks():
        text = "\n" + block.content.decode()
        parts = _HEADER.split(_COMMENT.sub("", text) if ";" in text or "#" in text else text)
        ids += parts[1::2]
        codes = pack_objects([_normalize_sequence(">".join(parts[::2]))]).values[:, 0]
        header_offsets = np.flatnonzero(codes == ord(">"))
        starts.append(size + header_offsets - np.arange(len(header_offsets)))
        chunks.append(codes[codes != ord(">")])
        size += len(chunks[-1])
    offsets = np.concatenate([*starts, [size]])
    if not ids or len(offsets) != len(ids) + 1 or offsets[0]:
        list(_find_header_lines(file))
        raise file.make_error("there are no sequences")
    codes, lengths = np.concatenate(chunks), np.diff(offsets)
    if size and (has_stop := (lengths > 0) & (codes[offsets[1:] - 1] == ord("*"))).any():
        codes, lengths = np.delete(codes, offsets[1:][has_stop] - 1), lengths - has_stop
    file.check_ids(ids, _find_header_lines(file))
    if not lengths[index := lengths.argmin()]:
        raise file.make_error(
            f"{ids[index]!r} has no sequence", list(_find_header_lines(file))[index]
        )
    return Objects(codes[:, None], compute_offsets(lengths), "strings", tuple(ids))


def _normalize_sequence(text: str) -> str:
    """Uppercase, without whitespace. Translating bytes takes half the time."""
    if text.isascii():
        return text.encode().translate(_UPPERCASE_TABLE, _WHITESPACE).decode()
    return "".join(text.split()).upper()


def _find_header_lines(file: File) -> Iterator[int]:
    """The headers' line numbers; a misplaced line is an error. Slow, so used only for messages."""
    has_header = False
    for number, line in file.read_lines(skip=""):
        first = line.lstrip()[:1]
        if first == ">":
            has_header = True
            yield number
        elif first not in ";#":  # and not empty
            if not has_header:
                raise file.make_error("a FASTA file starts with a header, such as >name", number)
            if ">" in line:
                raise file.make_error("a header starts in the middle of a line", number)


def read_lines(file: File) -> Objects:
    """Each line that is not blank is a string, and its own ID unless one is repeated."""
    texts = [text for _, line in file.read_lines(skip="") if (text := line.strip())]
    if not texts:
        raise file.make_error("the file is empty")
    return replace(pack_objects(texts), ids=tuple(texts) if len(set(texts)) == len(texts) else None)
