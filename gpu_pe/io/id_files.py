"""Sidecar files that list the IDs of a matrix."""

import re
from pathlib import Path

from gpu_pe.atomic import PathLike
from gpu_pe.errors import InputError
from gpu_pe.io.cells import unescape_formula
from gpu_pe.io.options import Options
from gpu_pe.io.text import open_input

PLINK_HEADER = re.compile(r"\s*#(FID\s+)?IID(\s+SID)?\s*")


def list_id_files(name: str) -> tuple[str, str]:
    """The file names for the row IDs and the column IDs of the matrix file ``name``."""
    return f"{name}.id", f"{name}.columns.id"


def find_id_file(path: Path) -> Path | None:
    """PLINK uses the same ID file name for ``x.mdist`` and ``x.mdist.gz``."""
    stems = [path, path.with_suffix("")] if path.suffix in (".gz", ".bz2", ".xz") else [path]
    return next(filter(Path.is_file, (Path(f"{stem}.id") for stem in stems)), None)


def read_ids(path: PathLike, encoding: str = "utf-8") -> tuple[str, ...]:
    """One ID per line, or PLINK's columns."""
    with open_input(path, Options(encoding=encoding)) as file:
        lines = list(file.read_lines())
    header = lines.pop(0).text.split() if lines and PLINK_HEADER.fullmatch(lines[0].text) else []
    if not lines:
        raise file.make_error("the file is empty")
    ids = [text.strip() for _, text in lines]
    rows = [text.split("\t" if "\t" in text else None) for text in ids]
    if len(header) > 1:
        for (line, _), row in zip(lines, rows, strict=True):
            if len(row) != len(header):
                raise file.make_error(f"{len(row)} cells under a header of {len(header)}", line)
        ids = make_plink_ids(rows, int(header[0] == "#FID"))
    elif not header and file.path.suffix == ".id" and all(len(row) == 2 for row in rows):
        ids = make_plink_ids(rows, 1)
    ids = list(map(unescape_formula, ids))
    file.check_ids(ids, (line for line, _ in lines))
    return tuple(ids)


def make_plink_ids(rows: list[list[str]], iid_column: int) -> list[str]:
    """The individual IDs if they are unique, else each row's fields joined by underscores."""
    ids = [row[iid_column] for row in rows]
    return ids if len(set(ids)) == len(ids) else ["_".join(row) for row in rows]


def read_sidecar_ids(path: Path, shape: tuple[int, ...]) -> list[tuple[str, ...] | None]:
    """The row IDs and the column IDs, as ``gpu-pe distances`` writes them."""
    axis_ids = []
    for id_path, count in zip(map(path.with_name, list_id_files(path.name)), shape, strict=True):
        ids = read_ids(id_path) if id_path.is_file() else None
        if ids and len(ids) != count:
            raise InputError(f"{id_path} has {len(ids):,} IDs, but {path} has the shape {shape}")
        axis_ids.append(ids)
    return axis_ids
