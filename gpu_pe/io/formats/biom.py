"""BIOM feature tables, in HDF5 (version 2) and JSON (version 1). The samples are the columns."""

import json
import re

import numpy as np

from gpu_pe.ids import check_unique
from gpu_pe.io.formats.arrays import decode_ids, is_hdf5, open_hdf5
from gpu_pe.io.formats.containers import convert_library_errors
from gpu_pe.io.grid import Numbers
from gpu_pe.io.text import File

_JSON_START = re.compile(rb'(\xef\xbb\xbf)?\s*\{\s*"[\w-]+"\s*:')


def is_biom(file: File) -> bool:
    if not is_hdf5(file):
        return _JSON_START.match(file.head) is not None
    with open_hdf5(file) as root:
        return "observation" in root and "sample" in root


def read_biom(file: File) -> Numbers:
    table = (_read_hdf5 if is_hdf5(file) else _read_json)(file)
    check_unique(table.rows or (), source_name=f"the features of {file.path}")
    check_unique(table.columns or (), source_name=f"the samples of {file.path}")
    return table


def _read_hdf5(file: File) -> Numbers:
    from scipy.sparse import csc_array

    with open_hdf5(file) as root:
        arrays = [root[f"sample/matrix/{name}"] for name in ("data", "indices", "indptr")]
        id_arrays = root["observation/ids"], root["sample/ids"]
        file.check_expansion(sum(array.nbytes for array in (*arrays, *id_arrays)))
        feature_ids, sample_ids = map(decode_ids, id_arrays)
        shape = len(feature_ids), len(sample_ids)
        values = csc_array(tuple(array[...] for array in arrays), shape)
        values.check_format()
    return Numbers(values, feature_ids, sample_ids)


def _read_json(file: File) -> Numbers:
    from scipy.sparse import coo_array

    with convert_library_errors(file.path, "BIOM"):
        table = json.loads(b"".join(block.content for block in file.read_blocks()))
        feature_ids, sample_ids = (
            tuple(str(entry["id"]) for entry in table[axis]) for axis in ("rows", "columns")
        )
        shape, data = (len(feature_ids), len(sample_ids)), np.array(table["data"], np.float64)
        if table["matrix_type"] == "dense":
            return Numbers(coo_array(data, shape), feature_ids, sample_ids)
        rows, columns, counts = data.reshape(len(data), 3).T
        values = coo_array((counts, (rows.astype(np.int64), columns.astype(np.int64))), shape)
        return Numbers(values, feature_ids, sample_ids)
