"""Parquet tables: a column of IDs, or a pandas index, and columns of numbers."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa

from gpu_pe.ids import align_axes, check_unique
from gpu_pe.io.formats.containers import convert_library_errors
from gpu_pe.io.grid import Numbers
from gpu_pe.io.layout import reject_identifier_columns
from gpu_pe.io.sample import is_id_header, reject_ambiguity
from gpu_pe.io.text import File
from gpu_pe.sources.distance_matrix import DistanceMatrix, check_host_memory
from gpu_pe.threads import get_thread_count, split_range

_BATCH_CELLS = 1 << 20
_FEATURE_ID_NAME = re.compile(r"(?i)#?\s*(otu|asv|feature)[ _.-]?id")


def is_parquet(file: File) -> bool:
    return file.head.startswith(b"PAR1\x15")


def has_features_in_rows(file: File) -> bool:
    if not is_parquet(file):
        return False
    with _open_parquet(file) as reader:
        return bool(_FEATURE_ID_NAME.fullmatch(_find_id_column(file, reader.schema_arrow) or ""))


def read_numbers(file: File) -> Numbers:
    """A numeric column that may be IDs is an error, as it is in delimited text."""
    table = _read_table(file)
    if table.columns and not file.options.has_ids:
        reject_identifier_columns(file, list(table.columns))
        first_column = table.values[:, 0]
        is_integer = table.rows is None and not (first_column % 1).any()
        if is_integer and 2 < len(first_column) == len(np.unique(first_column)):
            description = f"the column {table.columns[0]!r} could hold values, or the rows' IDs"
            reject_ambiguity(file, description)
    return table


def _read_table(file: File) -> Numbers:
    with _open_parquet(file) as reader:
        row_count, schema = reader.metadata.num_rows, reader.schema_arrow
        check_host_memory(8 * row_count * len(schema), f"{file.path}, decompressed,")
        check_unique(schema.names, source_name=f"the columns of {file.path}")
        id_name, ids = _find_id_column(file, schema), None
        types = {field.name: field.type for field in schema if field.name != id_name}
        for name, data_type in types.items():
            if not _is_numeric(data_type):
                raise file.make_error(f"the column {name!r} contains {data_type}, not numbers")
        if not (row_count and (names := tuple(types))):
            raise file.make_error("the table has no rows, or no columns of values")
        if id_name is not None:
            ids = tuple(map(str, _read_columns(file, reader, [id_name])[0].to_pylist()))
            check_unique(ids, source_name=f"the rows of {file.path}")
        dtype = np.float32 if set(types.values()) == {pa.float32()} else np.float64
        values = np.empty((len(names), row_count), dtype)
        for batch in split_range(len(names), max(_BATCH_CELLS // row_count, get_thread_count())):
            columns = _read_columns(file, reader, names[batch])
            for output, column in zip(values[batch], columns, strict=True):
                np.concatenate([np.from_dlpack(chunk) for chunk in column.chunks], out=output)
    return Numbers(values.T, ids, None if names == tuple(map(str, range(len(names)))) else names)


def _read_columns(file: File, reader: Any, names: Sequence[str]) -> list[Any]:
    columns = reader.read(names).columns
    for name, column in zip(names, columns, strict=True):
        if column.null_count:
            row = column.to_pylist().index(None) + 1
            raise file.make_error(f"the column {name!r} has no value in row {row}")
    return columns


def read_distances(file: File) -> DistanceMatrix:
    table = _read_table(file)
    if (shape := table.values.shape) != shape[::-1]:
        raise file.make_error(f"a distance matrix must be square, but its shape is {shape}")
    if table.rows is None or table.columns in (None, table.rows):
        return DistanceMatrix(table.values, table.rows or table.columns)
    source_name = f"the columns of {file.path}"
    ids, order = align_axes(table.rows, table.columns or (), source_name=source_name)
    return DistanceMatrix(table.values[:, order], ids)


@contextmanager
def _open_parquet(file: File) -> Iterator[Any]:
    from pyarrow.parquet import ParquetFile

    with file.open() as (stream, _), convert_library_errors(file.path, "Parquet"):
        source = file.path if file.is_mappable else stream
        with ParquetFile(source, page_checksum_verification=True) as reader:
            yield reader


def _is_numeric(data_type: Any) -> bool:
    return bool(pa.types.is_integer(data_type) or pa.types.is_floating(data_type))


def _find_id_column(file: File, schema: Any) -> str | None:
    index_columns = (schema.pandas_metadata or {}).get("index_columns", [])
    stored_names = [name for name in index_columns if isinstance(name, str)]
    if len(stored_names) > 1:
        raise file.make_error(f"its index has the levels {stored_names}; keep one of them")
    if stored_names:
        return stored_names[0]
    first, has_ids = schema.field(0), file.options.has_ids
    has_id_name = has_ids is None and is_id_header(first.name)
    is_id_column = has_id_name or has_ids in ("both", "rows") or not _is_numeric(first.type)
    return str(first.name) if is_id_column else None
