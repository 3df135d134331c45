"""Reads a distance matrix in any supported format."""

import math
import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from gpu_pe.atomic import PathLike
from gpu_pe.errors import InputError
from gpu_pe.ids import check_unique
from gpu_pe.io.dialect import infer_numeric_dialect
from gpu_pe.io.formats import BINARY_DISTANCE_READERS, TEXT_DISTANCE_READERS, match_signature
from gpu_pe.io.formats.arrays import is_zarr, read_zarr_distances
from gpu_pe.io.formats.containers import open_payload
from gpu_pe.io.formats.pairs import infer_pair_layout, read_pairs
from gpu_pe.io.formats.square import expand_condensed, is_condensed, read_square
from gpu_pe.io.id_files import find_id_file, read_ids
from gpu_pe.io.identities import convert_identities, reject_identities
from gpu_pe.io.layout import infer_grid
from gpu_pe.io.options import Options
from gpu_pe.io.rounding import infer_rounding
from gpu_pe.io.sample import read_sample
from gpu_pe.io.text import File
from gpu_pe.sources.distance_matrix import DistanceMatrix, as_distance_matrix
from gpu_pe.sources.storage import is_out_of_core


def read_distances(
    path: PathLike,
    *,
    ids: PathLike | None = None,
    rounding: float | None = None,
    percent_identity: bool | None = None,
    layout: str | None = None,
    has_ids: str | None = None,
    value_column: str | int | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8",
    sheet: str | None = None,
    skip_lines: int = 0,
) -> DistanceMatrix:
    """Read a distance matrix and its IDs. The format is inferred from the file's content.

    The options are needed only for an ambiguous file, and the error then names the one to pass.
    Values are returned as they are written: functions that use them check them.

    Parameters
    ----------
    path : path
        Delimited text or a workbook (a square, a triangle, a list of pairs or a condensed
        vector), PHYLIP, MEGA, .npy, .npz, .qza, HDF5, Zarr, Parquet or PLINK's .bin. Text and
        NumPy files may be compressed with gzip, bzip2 or xz.
    ids : path, optional
        A file with one ID a line, for a matrix that has none. By default ``path`` + ".id".
    rounding : float, optional
        The step to which the values were rounded. By default inferred from the digits.
    percent_identity : bool, optional
        True converts identities, such as ANI, to 100 minus each. False accepts distances that
        look like identities, which are an error by default.
    layout : str, optional
        "square", "lower", "upper", "lower-diagonal", "upper-diagonal", "pairs", "condensed" or
        "phylip". A triangle ignores whatever is on its other side.
    has_ids : {"both", "rows", "columns", "none"}, optional
    value_column : str or int, optional
        In a list of pairs, the column of distances: its name, or its position from 1.
    delimiter : str, optional
        One character, or "tab", "semicolon", "comma" or "space".
    decimal : {".", ","}, optional
        The other mark may then separate thousands.
    encoding : str
        Of text that has no byte-order mark.
    sheet : str, optional
        The worksheet, or the array of a .npz, HDF5 or Zarr file, where there are several.
    skip_lines : int
        Lines to skip at the top.

    Returns
    -------
    DistanceMatrix
        ``values`` is float64 from text, and a read-only memory map from a square .npy, .bin or
        contiguous HDF5 file. Over 16 MiB, chunked HDF5, Zarr and a .bin triangle give an array
        that reads the file when it is sliced.
    """
    if rounding is not None and not 0 <= rounding < math.inf:
        raise InputError(f"rounding must be a step such as 0.01, or 0, not {rounding}")
    if not isinstance(ids, str | os.PathLike | None):
        raise InputError("ids must name a file; for a list, use DistanceMatrix(values, ids)")
    options = Options(layout, has_ids, delimiter, decimal, encoding, sheet, skip_lines)
    path = Path(path)
    id_path = ids or find_id_file(path.with_suffix("") if path.suffix == ".bin" else path)
    listed_ids = read_ids(id_path, encoding) if id_path else None
    options = replace(
        options,
        id_count=len(listed_ids or ()),
        value_column=value_column,
        percent_identity=percent_identity,
    )
    matrix, is_binary = _read_matrix(path, options)
    if matrix.values.ndim == 1:
        matrix = replace(matrix, values=expand_condensed(path, matrix.values))
    if rounding is None:
        rounding = 0.0 if is_binary else infer_rounding(matrix.values)
    if ids and matrix.ids not in (None, listed_ids):
        raise InputError(f"{path}: it has IDs of its own, which are not those in {ids}")
    object_ids = matrix.ids or listed_ids
    if object_ids and len(object_ids) != matrix.values.shape[-1]:
        raise InputError(
            f"{path}: it contains {matrix.values.shape[-1]:,} objects, but "
            f"{'it' if matrix.ids else id_path} has {len(object_ids):,} IDs"
        )
    check_unique(object_ids or (), source_name=str(path))
    matrix = DistanceMatrix(matrix.values, object_ids, rounding)
    if percent_identity:
        return replace(matrix, values=convert_identities(matrix, path))
    return matrix if is_out_of_core(matrix.values) else as_distance_matrix(matrix)


def _read_matrix(path: Path, options: Options) -> tuple[DistanceMatrix, bool]:
    """The matrix, and whether its format is binary."""
    if is_zarr(path):
        return read_zarr_distances(path, options), True
    with open_payload(path, options) as file:
        if read_binary := match_signature(file, BINARY_DISTANCE_READERS):
            return read_binary(file), True
        matrix = (match_signature(file, TEXT_DISTANCE_READERS) or _read_delimited_file)(file)
        if options.percent_identity is None:
            reject_identities(file, matrix.values)
        return matrix, False


def _read_delimited_file(file: File) -> DistanceMatrix:
    sample = read_sample(file, infer_numeric_dialect(file))
    if pair_layout := infer_pair_layout(sample):
        return read_pairs(file, pair_layout)
    grid = infer_grid(sample, is_square=True)
    if is_condensed(grid):
        vector = np.concatenate([batch.values for batch in grid.map_rows(grid.parse_batch)])
        return DistanceMatrix(expand_condensed(file.path, vector))
    return read_square(grid)
