"""Matrices in HDF5, Zarr and PLINK's binary files. A large one stays on disk."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from gpu_pe.errors import InputError
from gpu_pe.ids import format_names
from gpu_pe.io.formats.containers import convert_library_errors, import_library
from gpu_pe.io.grid import Numbers
from gpu_pe.io.options import Options
from gpu_pe.io.text import File
from gpu_pe.sources.distance_matrix import DistanceMatrix, check_host_memory

MAX_LOADED_BYTES = 1 << 24  # a larger matrix that cannot be mapped is read by slices
_VALUE_KEYS = "distances", "values", "matrix"
_ID_KEYS = "order", "ids", "labels", "names"


def is_hdf5(file: File) -> bool:
    return file.head.startswith(b"\x89HDF\r\n\x1a\n")


def is_zarr(path: Path) -> bool:
    return any((path / name).is_file() for name in ("zarr.json", ".zarray", ".zgroup"))


def is_plink_binary(file: File) -> bool:
    """The format has no header, so only the file name identifies it."""
    return file.path.suffix == ".bin" and (b"\0" in file.head or not file.head.isascii())


@contextmanager
def open_hdf5(file: File) -> Iterator[Any]:
    h5py = import_library("h5py", file.path)
    with (
        file.open() as (stream, _),
        convert_library_errors(file.path, "HDF5"),
        h5py.File(file.path if file.is_mappable else stream, "r") as root,
    ):
        yield root


def decode_ids(array: Any) -> tuple[str, ...]:
    names = np.asarray(array[...]).ravel().tolist()
    return tuple(name.decode() if isinstance(name, bytes) else str(name) for name in names)


def read_hdf5_distances(file: File) -> DistanceMatrix:
    with open_hdf5(file) as root:
        dataset, id_dataset = _select_arrays(root, file.path, file.options)
        file.check_expansion(0 if id_dataset is None else id_dataset.nbytes)
        ids = None if id_dataset is None else decode_ids(id_dataset)
        if dataset.external or dataset.is_virtual:
            raise file.make_error(f"the dataset {dataset.name} is stored in other files")
        offset = dataset.id.get_offset()  # None unless the dataset is contiguous
        if file.is_mappable and offset is not None:
            values = np.memmap(file.path, dataset.dtype, "r", offset, dataset.shape)
            return DistanceMatrix(values, ids)
        file.check_expansion(dataset.nbytes)
        if not (file.is_mappable and _is_streamed(dataset)):
            return DistanceMatrix(_load_array(dataset, file.path), ids)
        return DistanceMatrix(type(root)(file.path, "r")[dataset.name], ids)


def read_hdf5_numbers(file: File) -> Numbers:
    matrix = read_hdf5_distances(file)
    if matrix.ids and len(matrix.ids) != len(matrix.values):
        raise file.make_error(f"it has {len(matrix.ids):,} IDs for {len(matrix.values):,} rows")
    return Numbers(_load_array(matrix.values, file.path), matrix.ids)


def read_zarr_distances(path: Path, options: Options) -> DistanceMatrix:
    """An array, or a group that is laid out as an HDF5 file."""
    zarr = import_library("zarr", path)
    with convert_library_errors(path, "Zarr"):
        root = zarr.open(path, mode="r")
        group = {"matrix": root} if hasattr(root, "shape") else dict(root.arrays())
        array, id_array = _select_arrays(group, path, options)
        ids = None if id_array is None else decode_ids(id_array)
        return DistanceMatrix(array if _is_streamed(array) else _load_array(array, path), ids)


def _select_arrays(group: Any, path: Path, options: Options) -> tuple[Any, Any]:
    """The array of values, and that of the IDs or None."""
    names = [
        name
        for name, item in group.items()
        if name not in _ID_KEYS and getattr(item, "ndim", 0) > 0 and item.dtype.kind in "biuf"
    ]
    values = group[select_array_name(names, path, options)]
    return values, next((group[key] for key in _ID_KEYS if key in group), None)


def select_array_name(names: list[str], path: Path, options: Options) -> str:
    """The only array, or the one that ``sheet`` or a conventional name identifies."""
    requested = [options.sheet] if options.sheet else _VALUE_KEYS
    keys = [name for name in names if name in requested or (len(names) == 1 and not options.sheet)]
    if len(keys) != 1:
        raise InputError(
            f"{path}: its arrays of values are {format_names(names, 20) or 'none'}; select one "
            f"with {options.format_flag('sheet')}"
        )
    return keys[0]


def _is_streamed(array: Any) -> bool:
    return array.ndim == 2 and math.prod(array.shape) * array.dtype.itemsize > MAX_LOADED_BYTES


def _load_array(array: Any, path: Path) -> np.ndarray:
    if not isinstance(array, np.ndarray):
        check_host_memory(math.prod(array.shape) * array.dtype.itemsize, f"{path}, decompressed,")
    return array[...]


class _LowerTriangle:
    """A symmetric matrix whose row ``i`` is stored from entry ``starts[i]`` to the diagonal.

    The file is not mapped: a column touches a page of every later row, which would stay resident.
    """

    ndim = 2

    def __init__(self, path: Path, dtype: np.dtype, starts: np.ndarray, has_diagonal: bool) -> None:
        self._path, self._starts, self._has_diagonal = path.resolve(), starts.tolist(), has_diagonal
        self.shape, self.dtype = (len(starts), len(starts)), dtype

    def __getitem__(self, index: tuple[slice, slice]) -> np.ndarray:
        rows, columns = (range(len(self._starts))[selection] for selection in index)
        if rows.step != 1 or columns.step != 1:
            raise IndexError(f"a triangle on disk is read by slices of step 1, not {index}")
        block = self._read_lower_triangle(rows, columns, self._has_diagonal)
        block += self._read_lower_triangle(columns, rows, False).T
        return block

    def _read_lower_triangle(self, rows: range, columns: range, has_diagonal: bool) -> np.ndarray:
        """The entries below the diagonal, and zeros above it."""
        block = np.zeros((len(rows), len(columns)), self.dtype)
        with self._path.open("rb", buffering=0) as stream:
            for row in range(max(rows.start, columns.start), rows.stop):
                output = block[row - rows.start, : row + has_diagonal - columns.start]
                stream.seek((self._starts[row] + columns.start) * self.dtype.itemsize)
                if stream.readinto(output.data) != output.nbytes:
                    raise InputError(f"{self._path} was truncated while it was in use")
        return block

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:, :], dtype)


def read_plink_binary(file: File) -> DistanceMatrix:
    """The number of IDs and the file's size determine the shape and the precision."""
    if not (n := file.options.id_count):
        raise file.make_error(
            f"a PLINK binary matrix needs its IDs, in {file.path.with_suffix('.id').name} or from "
            f"{file.options.format_flag('ids')}"
        )
    counts = {"square": n * n, "lower": n * (n - 1) // 2, "lower-diagonal": n * (n + 1) // 2}
    candidates = [
        (layout, dtype)
        for layout, count in counts.items()
        for dtype in map(np.dtype, ("<f8", "<f4"))
        if count * dtype.itemsize == file.size and file.options.layout in (None, layout)
    ]
    if len(candidates) != 1 or not file.is_mappable:
        raise file.make_error(
            f"its {file.size:,} bytes must be an uncompressed square or triangle of floats for "
            f"{n:,} IDs; if several layouts fit, specify one with "
            f"{file.options.format_flag('layout')}"
        )
    (layout, dtype), indices = candidates[0], np.arange(n)
    if layout == "square":
        upper_rows = (
            np.fromfile(file.path, dtype, n - row - 1, offset=(row * n + row + 1) * dtype.itemsize)
            for row in range(n - 1)
        )
        if any(map(np.any, upper_rows)):
            return DistanceMatrix(np.memmap(file.path, dtype, "r", shape=(n, n)))
        starts = indices * n  # PLINK's square0
    else:
        starts = indices * (indices + (-1 if layout == "lower" else 1)) // 2
    triangle: Any = _LowerTriangle(file.path, dtype, starts, has_diagonal=layout != "lower")
    return DistanceMatrix(triangle if _is_streamed(triangle) else triangle[:, :])
