"""QIIME 2 metadata: comments, and the ``#q2:types`` and ``#q2:missing`` directives."""

import re

from gpu_pe.io.dialect import Record
from gpu_pe.io.text import File

_ID_HEADER = re.compile(r"(?i:(sample|feature)[ -]?id)|sample_name|#.*")
_DIRECTIVE_VALUES = {
    "#q2:types": ("categorical", "numeric"),
    "#q2:missing": ("blank", "no-missing", "INSDC:missing"),
}
_INSDC_MISSING = "not applicable", "missing", "not collected", "not provided", "restricted access"


def is_qiime_metadata(header: list[str], records: list[Record]) -> bool:
    """QIIME 2 also accepts the header ``id``, which is too common to identify the format."""
    has_directive = any(cells[0].startswith("#q2:") for _, cells in records)
    return has_directive or _ID_HEADER.fullmatch(header[0]) is not None


def apply_directives(
    file: File,
    header: list[str],
    comments: list[Record],
    columns: list[list[str]],
    lines: list[int],
) -> dict[str, str]:
    """Replace missing values in ``columns`` by empty strings, and return the declared types."""
    types = {}
    for line, (directive, *settings) in comments:
        if not (choices := _DIRECTIVE_VALUES.get(directive)):
            continue
        for index, setting in enumerate(map(str.lower, settings[: len(header) - 1]), 1):
            cells = columns[index]
            if setting not in ("", *map(str.lower, choices)):
                message = f"{directive} must be one of {choices}, not {settings[index - 1]!r}"
                raise file.make_error(message, line, index + 1)
            if setting in ("categorical", "numeric"):
                types[header[index]] = setting
            elif setting == "insdc:missing":
                cells[:] = ["" if cell in _INSDC_MISSING else cell for cell in cells]
            elif setting == "no-missing" and "" in cells:
                message = f"the cell is empty, but column {header[index]!r} is declared no-missing"
                raise file.make_error(message, lines[cells.index("")], index + 1)
    return types
