"""NumPy's .npy and .npz formats. Nothing is unpickled."""

from tokenize import TokenError

import numpy as np

from gpu_pe.errors import InputError
from gpu_pe.io.formats.arrays import decode_ids, select_array_name
from gpu_pe.io.formats.containers import convert_library_errors
from gpu_pe.io.grid import Numbers
from gpu_pe.io.id_files import read_sidecar_ids
from gpu_pe.io.text import BLOCK_BYTES, File
from gpu_pe.sources.distance_matrix import DistanceMatrix, check_host_memory

_NPY_MAGIC = b"\x93NUMPY"
_ID_KEYS = "ids", "labels", "names"


def is_numpy(file: File) -> bool:
    if not file.head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return file.head.startswith(_NPY_MAGIC)
    return all(name.endswith(".npy") for name in file.member_sizes)


def is_sparse(file: File) -> bool:
    return {"format.npy", "shape.npy", "data.npy"} <= set(file.member_sizes)


def read_sparse(file: File) -> Numbers:
    """A matrix from ``scipy.sparse.save_npz``. Its stored zeros are kept."""
    from scipy.sparse import load_npz

    with file.open() as (stream, _), convert_library_errors(file.path, "SciPy sparse .npz"):
        file.check_expansion(sum(file.member_sizes.values()))
        values = load_npz(stream)
        if values.ndim != 2:
            raise file.make_error(f"a table must have 2 axes, but its shape is {values.shape}")
        check_host_memory(8 * values.shape[0], f"the row index of {file.path}")
        if hasattr(values, "check_format"):
            values.check_format()
    return Numbers(values, *read_sidecar_ids(file.path, values.shape))


def read_distances(file: File) -> DistanceMatrix:
    table = _read_array(file)
    if table.values.ndim == 0:
        raise file.make_error("it contains one number, not a matrix")
    return DistanceMatrix(table.values, table.rows)


def read_numbers(file: File) -> Numbers:
    table = _read_array(file)
    ids, shape = table.rows, table.values.shape
    if ids and shape[:1] != (len(ids),):
        raise file.make_error(f"it has {len(ids):,} IDs for an array of shape {shape}")
    if ids is None and len(shape) == 2:
        return Numbers(table.values, *read_sidecar_ids(file.path, shape))
    return table


def _read_array(file: File) -> Numbers:
    try:
        table = Numbers(_load_npy(file)) if file.head.startswith(_NPY_MAGIC) else _load_npz(file)
    except InputError:
        raise
    except (ValueError, OverflowError, MemoryError, TokenError) as error:
        if "object" in str(error).lower():
            raise file.make_error(
                "it contains Python objects, which are never loaded; save numbers as floats, and "
                "IDs as numpy.array(ids, dtype=str)"
            ) from None
        raise file.make_error(f"the file is damaged, or shorter than it claims ({error})") from None
    if table.values.dtype.kind not in "biuf":
        raise file.make_error(f"it contains {table.values.dtype}, not real numbers")
    return table


def _load_npy(file: File) -> np.ndarray:
    with file.open() as (stream, _):
        if file.is_mappable:
            return np.load(file.path, "r")
        values = np.lib.format.read_array(stream)
        if stream.read(BLOCK_BYTES):  # reaching the end verifies the decompressor's checksum
            raise ValueError("data follows the array")
        return values


def _load_npz(file: File) -> Numbers:
    check_host_memory(max(file.member_sizes.values(), default=0), f"{file.path}, decompressed,")
    if is_sparse(file):
        raise file.make_error("it contains a sparse matrix, whose absent entries are not zeros")
    with file.open() as (stream, _), np.load(stream) as archive:
        names = [key for key in archive if key not in _ID_KEYS]
        name = names[0] if len(names) == 1 else select_array_name(names, file.path, file.options)
        ids = next((decode_ids(archive[key]) for key in _ID_KEYS if key in archive), None)
        return Numbers(archive[name], ids or None)
