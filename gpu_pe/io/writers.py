"""Tab-separated output: numbers that read back exactly, and text that stays text."""

import math
import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_pe.arrays import is_on_device, to_host
from gpu_pe.atomic import PathLike, stage_file
from gpu_pe.errors import InputError, TooLargeError
from gpu_pe.geometry.embedding import Embedding
from gpu_pe.io.cells import escape_formula, get_bytes, to_arrow
from gpu_pe.io.formats.containers import import_library
from gpu_pe.io.id_files import PLINK_HEADER
from gpu_pe.memory import format_bytes
from gpu_pe.threads import get_thread_count, parallel_map, split_range

_NEEDS_QUOTES = re.compile(r'["\t\r\n,;]|^[#\s]|\s$')
_MAY_NEED_ESCAPING = re.compile(r"""["\t\r\n,;=@+#'-]|\s\0|\0[\s\0]""")
_BATCH_CELLS = 200_000


def write_table(path: PathLike, columns: Mapping[str, Any]) -> None:
    """Write named columns of equal length, the IDs first. None is an empty cell."""
    data = [_prepare_column(values) for values in columns.values()]
    if len({len(column) for column in data}) > 1:
        raise ValueError(f"columns differ in length: {[len(column) for column in data]}")
    _write_rows(path, list(columns), len(data[0]), [data])


def write_matrix(
    path: PathLike,
    panels: Iterable[Any],
    rows: Sequence[str],
    columns: Sequence[str],
    *,
    corner: str = "id",
) -> None:
    """Write a labeled matrix from consecutive (m, len(columns)) panels of its rows."""
    names = iter(_format_cells(rows))
    parts = ([list(islice(names, len(panel))), to_host(panel)] for panel in panels)
    _write_rows(path, [corner, *columns], len(rows), parts)


def _write_rows(
    path: PathLike, header: list[str], row_count: int, parts: Iterable[list[Any]]
) -> None:
    """Each part is some rows, as a list of columns: cells, numbers, or a matrix of numbers."""
    written_count = 0
    with Path(path).open("wb") as file:
        file.write(("\t".join(_format_cells(header)) + "\n").encode())
        for part in parts:
            written_count += len(part[-1])
            slices = split_range(len(part[-1]), _BATCH_CELLS // len(header))
            batches = [[column[rows] for column in part] for rows in slices]
            for group in split_range(len(batches), 4 * get_thread_count()):
                file.writelines(parallel_map(_format_rows, batches[group]))
    if written_count != row_count:
        raise ValueError(f"received {written_count} rows for {row_count} IDs")


def _format_cells(values: Iterable[Any]) -> list[str]:
    texts = ["" if value is None else str(value) for value in values]
    if not _MAY_NEED_ESCAPING.search("\0" + "\0".join(texts) + "\0"):
        return texts
    escaped = map(escape_formula, texts)
    return ['"' + t.replace('"', '""') + '"' if _NEEDS_QUOTES.search(t) else t for t in escaped]


def _prepare_column(values: Any) -> np.ndarray | list[str]:
    if is_on_device(values) or isinstance(values, np.ndarray):
        values = to_host(values)
        return values if values.dtype.kind in "iuf" else _format_cells(values.tolist())
    return _format_cells(float(v) if isinstance(v, np.floating) else v for v in values)


def _format_rows(columns: list[Any]) -> bytes:
    tab, empty, newline = to_arrow(["\t", "", "\n"])
    rows = pc.binary_join_element_wise(*(_format_column(column, tab) for column in columns), tab)
    return get_bytes(pc.binary_join_element_wise(rows, empty, newline))


def _format_column(column: list[str] | np.ndarray, tab: Any) -> Any:
    if isinstance(column, list):
        return to_arrow(column)
    # The shortest representation of a float32 would read back as a different float64.
    numbers = np.ascontiguousarray(column, float if column.dtype.kind == "f" else column.dtype.type)
    cells = to_arrow(numbers.ravel()).cast(pa.string())
    if column.ndim == 1:
        return cells
    offsets = to_arrow(np.arange(len(column) + 1, dtype=np.int32) * column.shape[1])
    return pc.binary_join(pa.ListArray.from_arrays(offsets, cells), tab)


def check_disk_space(path: Path, shape: tuple[int, int], entry_bytes: int) -> None:
    """Reject a matrix that exceeds the free disk space, before it is computed."""
    size, free = math.prod(shape) * entry_bytes, shutil.disk_usage(path.resolve().parent).free
    if size > free:
        raise TooLargeError(
            f"a {shape[0]:,} x {shape[1]:,} matrix needs at least {format_bytes(size)}, but "
            f"{format_bytes(free)} is free in {path.parent}; write it elsewhere, or embed the "
            "objects with --metric and --landmarks"
        )


def round_values(distances: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The distances in this dtype, which must be able to represent their maximum."""
    if distances.dtype == dtype:
        return distances
    max_value, limits = distances.max(), np.finfo(dtype)
    if max_value and not limits.tiny <= max_value <= limits.max:
        raise InputError(f"a distance of {max_value:.0e} is beyond the range of {dtype}")
    return distances.astype(dtype)


def write_blocks(
    path: Path,
    shape: tuple[int, int],
    dtype: np.dtype,
    blocks: Iterable[tuple[slice, slice, np.ndarray]],
) -> None:
    """Write blocks that cover the matrix, in any order.

    Not through a memory map, on which a full disk would kill the process.
    """
    with path.open("wb") as file:
        header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        start = file.tell()
        for rows, columns, block in blocks:
            block = np.ascontiguousarray(block, dtype)
            segments = block.reshape(1, -1) if block.shape[1] == shape[1] else block
            for row, segment in enumerate(segments, rows.start):
                file.seek(start + (row * shape[1] + columns.start) * dtype.itemsize)
                file.write(segment.data)


def write_hdf5(
    path: Path,
    ids: Sequence[str],
    dtype: np.dtype,
    blocks: Iterable[tuple[slice, slice, np.ndarray]],
) -> None:
    """Write a square matrix from its blocks, in scikit-bio's ``binary_dm`` format."""
    h5py = import_library("h5py", path.name)
    with h5py.File(path, "w") as root:
        for name, texts in {"format": ["BDSM"], "version": ["2020.12"], "order": ids}.items():
            root.create_dataset(name, data=list(texts), dtype=h5py.string_dtype())
        matrix = root.create_dataset("matrix", (len(ids), len(ids)), dtype)
        for rows, columns, block in blocks:
            matrix[rows, columns] = block


def write_ids(path: Path, ids: Sequence[str]) -> None:
    """Write one ID per line, in a form that ``read_ids`` does not mistake for PLINK's columns."""
    for name in ids:
        if re.search(r"[\t\r\n]", name):
            raise InputError(f"the ID {name!r} contains a tab or a newline; write a .tsv file")
    lines = list(map(escape_formula, ids))
    if lines and PLINK_HEADER.fullmatch(lines[0]):
        lines.insert(0, "#IID")
    elif all(len(line.split()) == 2 for line in lines):
        lines = [f"{line}\t{line}" for line in lines]
    path.write_text("".join(line + "\n" for line in lines), encoding="utf-8")


def write_ordination(embedding: Embedding, path: PathLike) -> None:
    """Write an embedding, atomically.

    The format has no names for axes. A negative axis shows as a negative eigenvalue and a
    negative proportion; see ``Embedding.export_proportions``.
    """
    n, k = embedding.coordinates.shape
    ids = embedding.ids or tuple(map(str, range(n)))
    if not k:
        raise InputError("the ordination format cannot hold an embedding with no axes")
    for name in ids:
        if name != name.strip() or "\t" in name or len(name.splitlines()) != 1:
            raise InputError(f"the ordination format cannot hold the white space in {name!r}")
    proportions = embedding.export_proportions.values
    with stage_file(path) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
        file.write(f"Eigvals\t{k}\n{_format_vector(embedding.eigenvalues)}\n\n")
        file.write(f"Proportion explained\t{k}\n{_format_vector(proportions)}\n\n")
        file.write(f"Species\t0\t0\n\nSite\t{n}\t{k}\n")
        for name, row in zip(ids, to_host(embedding.coordinates), strict=True):
            file.write(f"{escape_formula(name)}\t{_format_vector(row)}\n")
        file.write("\nBiplot\t0\t0\n\nSite constraints\t0\t0\n")


def _format_vector(values: Any) -> str:
    return "\t".join(map(repr, values.tolist()))
