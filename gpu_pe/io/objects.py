"""Reads raw objects: feature tables, series and sequences."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from gpu_pe.atomic import PathLike
from gpu_pe.errors import InputError
from gpu_pe.io.dialect import infer_numeric_dialect
from gpu_pe.io.formats import FEATURE_READERS, OBJECT_FORMATS, OBJECT_READERS, match_signature
from gpu_pe.io.formats.containers import open_payload
from gpu_pe.io.formats.feature_tables import read_plink_genotypes
from gpu_pe.io.formats.numpy_files import is_sparse, read_sparse
from gpu_pe.io.formats.series import UCR_FILE_NAME, is_ucr, make_ucr_ambiguity_error
from gpu_pe.io.grid import Numbers
from gpu_pe.io.layout import infer_grid
from gpu_pe.io.numbers import read_numbers
from gpu_pe.io.options import Options
from gpu_pe.io.sample import read_sample
from gpu_pe.io.text import File
from gpu_pe.metrics import Objects
from gpu_pe.metrics.packing import pack_objects
from gpu_pe.metrics.sparse import pack_sparse

_TOTAL_HEADER = re.compile(r"(?i)(grand |row |column )?(total|sum)s?:?([ _.](reads|counts?))?")
_FEATURE_HEADER = re.compile(r'(?i)"?#?\s*(otu|asv|feature)[ _.-]?id"?\s*[\t,;]')


def read_objects(
    path: PathLike,
    *,
    format: str | None = None,
    objects_in: str | None = None,
    strings: bool = False,
    **options: Any,
) -> Objects:
    """Read objects for ``pairwise_distances`` or ``embed``, with any IDs and class labels.

    Parameters
    ----------
    format : {"table", "ucr", "ts", "fasta", "alleles", "lines"}, optional
        By default inferred from the content. A UCR file is a table whose first column holds class
        labels, which only its name shows: it has ``_TRAIN`` or ``_TEST`` in it.
    objects_in : {"rows", "columns"}, optional
        Of a table. By default rows, unless its corner says "#OTU ID" or "Feature ID". In a BIOM
        table or a mothur count table, the samples are the columns and the default objects.
    strings : bool
        Strings are expected, so that a .txt file of single words is read as a list of them.
    **options
        Those of ``read_numbers``.
    """
    if format not in (None, "table", *OBJECT_READERS) or objects_in not in (
        None,
        "rows",
        "columns",
    ):
        raise InputError(
            f"format must be table, {', '.join(OBJECT_READERS)}, and objects_in rows or "
            f"columns, not {format!r} and {objects_in!r}"
        )
    with open_payload(path, Options(**options)) as file:
        if format in (None, "table") and (entry := match_signature(file, FEATURE_READERS)):
            read_table, default_axis = entry
            table = _pack_table(file, read_table(file), objects_in or default_axis)
            return replace(table, is_genotypes=read_table is read_plink_genotypes)
        format = format or _detect_object_format(file, strings)
        if format not in OBJECT_READERS:
            if objects := _read_delimited_file(file, objects_in, may_be_ucr=format is None):
                return objects
            format = "ucr"
        if objects_in == "columns":
            raise file.make_error(f"only a table can have its objects in columns, not {format}")
        return OBJECT_READERS[format](file)


def _detect_object_format(file: File, expects_strings: bool) -> str | None:
    """None for a table or UCR series, which have no signature."""
    if (name := match_signature(file, OBJECT_FORMATS)) or not expects_strings:
        return name
    if ".txt" in file.path.suffixes and all(len(text.split()) == 1 for _, text in file.sample):
        return "lines"
    raise file.make_error(
        "this is not FASTA, whose first line starts with '>'; if each line is a string, specify "
        f"'lines' with {file.options.format_flag('format')}"
    )


def _read_delimited_file(file: File, objects_in: str | None, may_be_ucr: bool) -> Objects | None:
    """None if the file is in the UCR format."""
    sample = read_sample(file, infer_numeric_dialect(file))
    may_be_ucr = may_be_ucr and not file.options.has_ids
    if may_be_ucr and is_ucr(sample):
        return None
    table = infer_grid(sample, is_square=False).read_numbers()
    if may_be_ucr and table.rows is None and UCR_FILE_NAME.search(file.path.name):
        hint = f", and skip any header with {file.options.format_flag('skip_lines')}"
        raise make_ucr_ambiguity_error(file, hint)
    is_transposed = any(_FEATURE_HEADER.match(text) for _, text in file.sample)
    return _pack_table(file, table, objects_in or ("columns" if is_transposed else "rows"))


def _pack_table(file: File, table: Numbers, objects_in: str) -> Objects:
    values, rows, columns = table.values, table.rows, table.columns
    if not (is_sparse_table := hasattr(values, "tocsr")):
        _reject_totals(file, "row", rows or (), values)
        _reject_totals(file, "column", columns or (), values.T)
    if objects_in == "columns":
        values, rows, columns = values.T, columns, rows
    if is_sparse_table:
        return pack_sparse(values, rows, columns)
    return replace(pack_objects(values), ids=rows, features=columns)


def _reject_totals(file: File, axis: str, names: tuple[str, ...], values: np.ndarray) -> None:
    """A row or column of totals is neither an object nor a feature."""
    for name in filter(_TOTAL_HEADER.fullmatch, names):
        totals = values[names.index(name)]
        if np.allclose(values.sum(axis=0) - totals, totals, rtol=0.01):
            raise file.make_error(f"the {axis} {name!r} is the sum of the others; remove it")


def read_graph(path: PathLike) -> Any:
    """The edge lengths in a SciPy sparse .npz file."""
    with open_payload(path, Options()) as file:
        if not is_sparse(file):
            raise file.make_error("a graph must be a file from scipy.sparse.save_npz")
        return read_sparse(file).values


def read_substitution(path: PathLike) -> dict[str, Any]:
    """A substitution matrix in NCBI's format: a line of letters, then a row for each."""
    table = read_numbers(path, has_ids="both")
    if table.rows != table.columns:
        raise InputError(f"{path}: the rows and the columns must have the same letters, in order")
    return {"alphabet": table.rows, "scores": table.values}
