"""The storage of a streamed matrix: an array, a memory map, a chunked array or one triangle."""

import math
import mmap
import os
import pickle
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise, product
from pathlib import Path
from typing import Any

import numpy as np

from gpu_pe.arrays import Array, as_array, to_host
from gpu_pe.backends import Backend
from gpu_pe.errors import InputError
from gpu_pe.sources.indexing import (
    Positions,
    intersect_positions,
    to_index_array,
    to_outer_index,
    to_selection,
)
from gpu_pe.sources.plan import Origin

_REQUEST_BYTES = 1 << 17  # Linux limits one madvise request to its read-ahead, at least this size


class Store:
    """An array, on the host or on a GPU."""

    origin: Origin = "array"
    decoder_bytes = 0  # the memory that a read needs besides its result, however small that is

    def __init__(self, values: Any) -> None:
        self.values, self.shape, self.dtype = values, tuple(values.shape), values.dtype

    @property
    def has_path(self) -> bool:
        """Whether another process can open these values by name."""
        return False

    def read_block(self, rows: Positions, columns: Positions) -> Array:
        """These entries as stored, as a view if possible."""
        return self.values[to_outer_index(rows, columns)]

    def prefetch_block(self, rows: Positions, columns: Positions) -> None:
        """Hint that these entries are read next."""

    def release_rows(self, rows: Positions) -> None:
        """Hint that these rows are not read again in this pass."""


def create_store(values: Any) -> Store:
    if is_dask_array(values):
        return DaskStore(values)
    if is_out_of_core(values):
        return SlicedStore(values)
    memory_map = _find_memory_map(values)
    return Store(values) if memory_map is None else MappedStore(np.asarray(values), memory_map)


def is_column_major(values: Array) -> bool:
    """Whether the order is Fortran's. A symmetric matrix is then read faster as its transpose."""
    return not is_out_of_core(values) and abs(values.strides[0]) < abs(values.strides[1])


def is_dask_collection(value: Any) -> bool:
    return hasattr(type(value), "__dask_graph__")


def is_dask_array(values: Any) -> bool:
    return is_dask_collection(values) and hasattr(values, "rechunk")


def is_out_of_core(values: Any) -> bool:
    """Whether this is a matrix that loads entries when it is sliced, as in Dask, h5py and Zarr."""
    in_memory_attributes = "__dlpack__", "__cuda_array_interface__", "iloc", "tocsr", "to_arrays"
    if any(hasattr(type(values), name) for name in in_memory_attributes):
        return False
    dtype, shape = getattr(values, "dtype", None), getattr(values, "shape", ())
    is_numeric = isinstance(dtype, np.dtype) and dtype.kind in "biuf"
    return is_numeric and len(shape) > 1 and hasattr(values, "__getitem__")


class DaskStore(Store):
    origin = "chunks"

    def select_block(self, rows: Positions, columns: Positions) -> Any:
        """These entries as a Dask array."""
        return self.values[to_selection(rows)][:, to_selection(columns)]

    def read_block(self, rows: Positions, columns: Positions) -> Array:
        return as_array(self.select_block(rows, columns).compute())


class SlicedStore(Store):
    """An array that is read only by slices, such as h5py's or Zarr's. It is pickled as its path."""

    origin = "chunks"

    def __init__(self, values: Any) -> None:
        super().__init__(values)
        # A chunk is held encoded and decoded, and Zarr's threads may still hold the previous one.
        if hasattr(values, "store_path") or getattr(values, "compression", None):
            copies = 4 if getattr(values, "compressors", None) else 2
            self.decoder_bytes = copies * math.prod(values.chunks) * self.dtype.itemsize

    @property
    def has_path(self) -> bool:
        if hasattr(self.values, "store_path"):  # Zarr
            return not str(self.values.store_path).startswith("memory:")
        file: Any = getattr(self.values, "file", None)  # HDF5 locks a file that is open for writing
        if getattr(file, "driver", None) != "sec2" or file.mode != "r":
            return False
        path, opened = Path(file.filename), os.fstat(file.id.get_vfd_handle())
        return path.exists() and os.path.samestat(path.stat(), opened)

    def __reduce__(self) -> tuple[Any, ...]:
        if hasattr(self.values, "store_path"):
            path, load = self.values.store_path, partial(pickle.loads, pickle.dumps(self.values))
        else:
            path = Path(self.values.file.filename).resolve()
            load = partial(_open_hdf5_dataset, path, self.values.name)
        return _reopen_store, (str(path), load, _compute_checksum(self))

    def _read_ranges(self, rows: range, columns: range) -> Array:
        """Zarr decodes all the chunks of a slice at once, so it gets one, or half of the result."""
        if not hasattr(self.values, "store_path"):
            return as_array(self.values[to_outer_index(rows, columns)])
        out, (height, width) = np.empty((len(rows), len(columns)), self.dtype), self.values.chunks
        height *= max(1, out.size // (2 * height * width))
        for i, j in product(_split_at_multiples(rows, height), _split_at_multiples(columns, width)):
            out[i, j] = self.values[to_outer_index(rows[i], columns[j])]
        return out

    def read_block(self, rows: Positions, columns: Positions) -> Array:
        """Scattered entries are selected from slices that are no larger than the result."""
        if isinstance(rows, range) and isinstance(columns, range):
            return self._read_ranges(rows, columns)
        rows, columns = to_index_array(rows), to_index_array(columns)
        out = np.empty((len(rows), len(columns)), self.dtype)
        if out.size:
            span = range(int(columns.min()), int(columns.max()) + 1)
            slice_numbers = rows // max(1, out.size // len(span))
            for number in np.unique(slice_numbers):
                indices = np.flatnonzero(slice_numbers == number)
                top, bottom = int(rows[indices].min()), int(rows[indices].max()) + 1
                block = to_host(self.read_block(range(top, bottom), span))
                out[indices] = block[np.ix_(rows[indices] - top, columns - span.start)]
        return out


class MappedStore(Store):
    """A view of a memory map. It is pickled as its path."""

    origin = "file"

    def __init__(self, values: np.ndarray, memory_map: np.memmap) -> None:
        super().__init__(values)
        self.path, self._memory_map = memory_map.filename, memory_map
        self._mmap: Any = memory_map.base
        self._view_offset = values.ctypes.data - memory_map.ctypes.data
        self._mmap_offset = memory_map.offset % mmap.ALLOCATIONGRANULARITY + self._view_offset
        row_stride, column_stride = values.strides
        self._can_advise = hasattr(mmap, "MADV_WILLNEED") and 0 < column_stride <= row_stride

    @property
    def has_path(self) -> bool:
        """The file may be anonymous, or have been deleted or replaced since it was mapped."""
        if self.path is None:
            return False
        try:
            mapped_path = _find_mapped_path(self._memory_map.ctypes.data)
            return Path(self.path).samefile(mapped_path or self.path)
        except OSError:
            return False

    def __reduce__(self) -> tuple[Any, ...]:
        self._memory_map.flush()
        offset, size = self._memory_map.offset, self._memory_map.nbytes
        view = self.shape, self.dtype, self._view_offset, self.values.strides
        load = partial(_open_mapped_view, self.path, offset, size, *view)
        return _reopen_store, (self.path, load, _compute_checksum(self))

    def prefetch_block(self, rows: Positions, columns: Positions) -> None:
        """Start sequential reads now, so that they overlap the work on earlier rows."""
        if not (self._can_advise and isinstance(columns, range) and len(columns)):
            return
        rows, (row_stride, column_stride) = to_index_array(rows), self.values.strides
        if self._is_cached(rows, columns[len(columns) // 2]):
            return
        starts = self._mmap_offset + columns.start * column_stride + rows * row_stride
        for start in starts.tolist():
            stop = start + (len(columns) - 1) * column_stride + self.dtype.itemsize
            for offset in range(start - start % mmap.PAGESIZE, stop, _REQUEST_BYTES):
                self._mmap.madvise(mmap.MADV_WILLNEED, offset, min(_REQUEST_BYTES, stop - offset))

    def release_rows(self, rows: Positions) -> None:
        """The pages stay in the page cache, but no longer count as this process's memory."""
        if self._can_advise and isinstance(rows, range) and len(rows):
            start = self._mmap_offset + rows.start * self.values.strides[0]
            size, page_offset = len(rows) * self.values.strides[0], start % mmap.PAGESIZE
            self._mmap.madvise(mmap.MADV_DONTNEED, start - page_offset, size + page_offset)

    def _is_cached(self, rows: np.ndarray, column: int) -> bool:
        """Samples a few entries. madvise on cached pages would cost as much as a product."""
        from resource import RUSAGE_SELF, getrusage

        page_faults = getrusage(RUSAGE_SELF).ru_majflt
        self.values[rows[:: len(rows) // 8 + 1], column]
        return getrusage(RUSAGE_SELF).ru_majflt == page_faults


class TransposedStore(Store):
    """A file's transpose. Its columns are contiguous, whereas the file's each touch every page."""

    origin = "file"

    def __init__(self, file: Store) -> None:
        self._file, self.shape, self.dtype = file, file.shape[::-1], file.dtype

    @property
    def has_path(self) -> bool:
        return self._file.has_path

    def read_block(self, rows: Positions, columns: Positions) -> Array:
        return self._file.read_block(columns, rows).T

    def prefetch_block(self, rows: Positions, columns: Positions) -> None:
        self._file.prefetch_block(columns, rows)


class UnreadableStore(Store):
    """A file that a worker could not open. Raising during unpickling would hide the cause."""

    def __init__(self, message: str) -> None:
        self.message = message

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "message":
            raise AttributeError(name)
        raise InputError(
            f"{self.message}; every worker must see the same file at the same path, or else "
            "pass a Dask array"
        )


class TriangleStore(Store):
    """The first rows of a symmetric matrix, as bands from the diagonal to the last column."""

    def __init__(self, bands: Sequence[slice], n: int, dtype: np.dtype, backend: Backend) -> None:
        self.shape, self.dtype, self.backend = (bands[-1].stop, n), dtype, backend
        self.bands = [
            (range(n)[rows], backend.xp.empty((rows.stop - rows.start, n - rows.start), dtype))
            for rows in bands
        ]

    def write_rows(self, rows: slice, panel: Array) -> None:
        """Store the entries of whole rows that belong to a band."""
        for span, band in self.bands:
            indices, offsets = intersect_positions(range(rows.start, rows.stop), span)
            if len(indices):
                band[to_selection(offsets)] = panel[to_selection(indices), span.start :]

    def read_block(self, rows: Positions, columns: Positions) -> Array:
        shape, blocks = (len(rows), len(columns)), []
        for span, band in self.bands:
            upper = range(span.start, self.shape[1])
            for values, row_span, column_span in (band, span, upper), (band.T, upper, span):
                row_indices, row_offsets = intersect_positions(rows, row_span)
                column_indices, column_offsets = intersect_positions(columns, column_span)
                if (len(row_indices), len(column_indices)) == shape and values is band:
                    return band[to_outer_index(row_offsets, column_offsets)]
                if len(row_indices) and len(column_indices):
                    target = to_outer_index(row_indices, column_indices)
                    blocks.append((target, values, to_outer_index(row_offsets, column_offsets)))
        out = self.backend.xp.empty(shape, self.dtype)
        for target, values, index in blocks:
            out[target] = values[index]
        return out


def _split_at_multiples(positions: range, step: int) -> list[slice]:
    """Slices of ``positions``. Each but the first starts at a position that ``step`` divides."""
    starts = range(-positions.start % step or step, len(positions), step)
    return [slice(*bounds) for bounds in pairwise([0, *starts, len(positions)])]


def _find_memory_map(values: Any) -> np.memmap | None:
    """A copy-on-write map is excluded: releasing its pages would discard its changes."""
    while isinstance(values, np.ndarray) and not isinstance(values.base, mmap.mmap):
        values = values.base
    return values if isinstance(values, np.memmap) and values.mode != "c" else None


def _find_mapped_path(address: int) -> str | None:
    """The current path of the file that is mapped at ``address``, on a system with /proc."""
    maps = Path("/proc/self/maps")
    for line in maps.read_bytes().splitlines() if maps.exists() else []:
        span, *_, name = line.split(maxsplit=5)
        start, stop = (int(bound, 16) for bound in span.split(b"-"))
        if start <= address < stop:
            return os.fsdecode(name)
    return None


def _open_mapped_view(
    path: Any, offset: int, size: int, shape: tuple, dtype: np.dtype, start: int, strides: tuple
) -> np.ndarray:
    return np.ndarray(shape, dtype, np.memmap(path, np.uint8, "r", offset, (size,)), start, strides)


def _open_hdf5_dataset(path: Path, name: str) -> Any:
    import h5py

    return h5py.File(path, "r")[name]


def _reopen_store(path: str, load_values: Callable[[], Any], checksum: int) -> Store:
    try:
        store = create_store(load_values())
        if _compute_checksum(store) == checksum:
            return store
    except (OSError, ValueError, KeyError) as error:
        return UnreadableStore(f"a worker cannot read {path}: {error}")
    return UnreadableStore(f"a worker found other contents in {path}")


def _compute_checksum(store: Store) -> int:
    height, width = store.shape
    return zlib.crc32(
        store.read_block(np.array([0, height // 2, height - 1]), range(width)).tobytes()
    )
