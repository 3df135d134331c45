"""Converts lists, arrays, dicts and data frames to ``Objects``."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise, starmap
from typing import Any

import numpy as np

from gpu_pe.arrays import Array, as_array, get_float_dtype, is_on_device, to_host
from gpu_pe.errors import InputError
from gpu_pe.ids import as_unique_ids
from gpu_pe.metrics.objects import (
    Objects,
    cache_per_objects,
    compute_offsets,
    get_array_namespace,
    match_features,
)
from gpu_pe.metrics.sparse import pack_sparse

Names = tuple[str, ...] | None


def pack_objects(data: Any, *, rows: bool = False) -> Objects:
    """Strings as strings; rows of equal length as a table; any other numbers as series.

    With ``rows``, the index of an object that is a pandas Series names its features.
    """
    if isinstance(data, Objects):
        return data
    if hasattr(data, "tocsr"):
        return pack_sparse(data)
    if names := get_annotated_names(data):
        return _pack_anndata(data, *names)
    if isinstance(data, str | bytes | set | frozenset) or not hasattr(data, "__iter__"):
        raise InputError(
            f"objects must come as a list, array, dict or data frame, not {type(data).__name__}"
        )
    ids = features = None
    if isinstance(data, Mapping):
        ids, data = as_unique_ids(data, "the objects"), list(data.values())
    elif hasattr(data, "iloc"):
        ids = _get_axis_names(data.index, "the objects")
        features = _get_feature_names(data) if data.ndim == 2 else None
        if data.ndim == 2 and _is_sparse_frame(data):
            return pack_sparse(data.sparse.to_coo(), ids, features)
        data = _get_frame_values(data) if data.ndim == 2 else list(data)
    elif not hasattr(data, "shape"):
        data = list(data)
    elif isinstance(data, np.ndarray) and data.ndim == 1 and data.dtype.kind in "OSTU":
        data = data.tolist()
    if not (data.shape[0] if getattr(data, "shape", None) else isinstance(data, list) and data):
        raise InputError("there are no objects")
    if not isinstance(data, list):
        return _pack_array(as_array(data, "objects"), ids, features)
    return _pack_strings(data, ids) if any(map(_is_text, data)) else _pack_list(data, ids, rows)


def get_annotated_names(data: Any) -> tuple[Names, Names] | None:
    """The sample IDs and feature names of a ``biom.Table`` or ``AnnData``; None for other data."""
    if hasattr(type(data), "matrix_data"):
        samples, features = data.ids("sample"), data.ids("observation")
        return as_unique_ids(samples, "the objects"), as_unique_ids(features, "the features")
    if not hasattr(type(data), "obs_names"):
        return None
    axes = as_unique_ids(data.obs_names, "obs_names"), as_unique_ids(data.var_names, "var_names")
    # AnnData labels an axis that has no names with "0", "1", "2"...
    ids, features = (None if axis == tuple(map(str, range(len(axis)))) else axis for axis in axes)
    return ids, features


def as_table(objects: Objects, metric: str) -> Objects:
    """One row for each object. Series or strings must all have one length."""
    if objects.kind in ("table", "sparse"):
        return objects
    lengths = objects.lengths
    if (mismatches := np.flatnonzero(lengths != lengths[0])).size:
        raise InputError(
            f"{metric} needs objects of equal length, but {objects.format_name(0)} has length "
            f"{lengths[0]} and {objects.format_name(mismatches[0])} has {lengths[mismatches[0]]}"
        )
    values = objects.values.reshape(len(objects), -1).astype(objects.dtype, copy=False)
    offsets = np.arange(len(objects) + 1)
    return replace(objects, values=values, offsets=offsets, kind="table", features=None)


def as_series(objects: Objects) -> Objects:
    """A table's rows as series of one channel."""
    if objects.kind != "table":
        return objects
    values, offsets = objects.values.reshape(-1, 1), objects.offsets * objects.values.shape[1]
    return replace(objects, values=values, offsets=offsets, kind="series", features=None)


@cache_per_objects
def decode_strings(objects: Objects) -> list[str]:
    codec = "latin-1" if objects.values.dtype == np.uint8 else "utf-32-le"
    text = objects.values.tobytes().decode(codec, "surrogatepass")
    return [text[start:stop] for start, stop in pairwise(objects.offsets.tolist())]


def encode_bases(objects: Objects) -> np.ndarray:
    """1 to 4 for A, C, G and T or U; 0 for an ambiguity code or a gap; -1 for other letters."""
    codes = np.full(129, -1, np.int8)
    for code, letters in enumerate(["RYSWKMBDHVNX-.?", "A", "C", "G", "TU"]):
        codes[list((letters + letters.lower()).encode())] = code
    return codes[np.minimum(objects.values, 128)]


def check_values(objects: Objects) -> None:
    """Refuse an empty object, and a value that is missing, infinite or too extreme to square."""
    if 0 in objects.shape[1:] or not objects.values.shape[1]:
        raise InputError(f"{objects.format_name(0)} is empty")
    if objects.kind != "sparse" and not objects.lengths.all():
        raise InputError(f"{objects.format_name(int(objects.lengths.argmin()))} is empty")
    minimum, maximum = objects.bounds
    if not (math.isfinite(minimum) and math.isfinite(maximum)):
        is_invalid = ~get_array_namespace(objects.values).isfinite(objects.values).ravel()
        first, count = int(is_invalid.argmax()), int(is_invalid.sum())
        raise InputError(
            f"values must be finite, but {count:,} {'is' if count == 1 else 'are'} not; the first "
            f"is {str(objects.values.ravel()[first]).replace('nan', 'NaN')} at "
            f"{objects.format_position(first)}"
            + ("; give series of unequal length as a list" if objects.kind == "series" else "")
        )
    if (max_magnitude := max(-minimum, maximum)) and not 1e-140 < max_magnitude < 1e140:
        raise InputError(
            f"the largest magnitude is {max_magnitude:.0e}; rescale to between 1e-140 and 1e140"
        )


def _get_axis_names(index: Any, source_name: str) -> Names:
    """The 0, 1, 2... that pandas gives to an axis with no labels are not names."""
    is_default = getattr(index, "start", None) == 0 and index.step == 1
    return None if is_default else as_unique_ids(index, source_name)


def _get_feature_names(item: Any) -> Names:
    """The labels on the last axis of a data frame or of one of its rows."""
    return _get_axis_names(item.axes[-1], "the features") if hasattr(item, "iloc") else None


def _is_sparse_frame(frame: Any) -> bool:
    return hasattr(frame, "sparse") and {dtype.fill_value for dtype in frame.dtypes} == {0}


def _get_frame_values(frame: Any) -> Any:
    kinds = [dtype.kind for dtype in frame.dtypes]
    if all(isinstance(dtype, np.dtype) for dtype in frame.dtypes) and set(kinds) <= set("iuf"):
        return frame.to_numpy()
    if len(kinds) == 1 and len(frame) and _is_text(frame.iloc[0, 0]):
        return list(frame.iloc[:, 0])
    for name, kind in zip(frame.columns, kinds, strict=True):
        if kind not in "biuf":
            raise InputError(
                f"the column {name!r} holds {frame[name].dtype}, not numbers; IDs go in the index"
            )
    return frame.to_numpy(np.float64, na_value=np.nan)


def _pack_anndata(data: Any, ids: Names, features: Names) -> Objects:
    """A BIOM table has its samples in columns. The X of a file-backed AnnData is read whole."""
    matrix = data.matrix_data.T if hasattr(data, "matrix_data") else data.X
    if matrix is None:
        raise InputError("the AnnData object has no X; assign one of its layers to X")
    matrix = matrix.to_memory() if hasattr(matrix, "to_memory") else matrix
    return replace(pack_objects(matrix), ids=ids, features=features)


def _pack_array(array: Array, ids: Names, features: Names) -> Objects:
    if array.ndim not in (2, 3):
        raise InputError(
            "objects must have the shape (objects, features) or (objects, steps, channels), "
            f"not {array.shape}; a single object goes in a list of one"
        )
    array = get_array_namespace(array).ascontiguousarray(array, get_float_dtype(array.dtype))
    if array.ndim == 2:
        return Objects(array, np.arange(len(array) + 1), "table", ids, features)
    count, steps, channels = array.shape
    values = array.reshape(count * steps, channels)
    return Objects(values, np.arange(count + 1) * steps, "series", ids)


def _format_name(ids: Names, index: int) -> str:
    return repr(ids[index]) if ids else f"object {index}"


def _pack_list(items: Sequence[Any], ids: Names, rows: bool) -> Objects:
    format_name = partial(_format_name, ids)
    features, arrays = _get_feature_names(items[0]) if rows or np.ndim(items[0]) == 2 else None, []
    for index, item in enumerate(items):
        if features and (item_features := _get_feature_names(item)) and item_features != features:
            order = match_features(item_features, features, format_name(index))
            item = item.take(order, axis=item.ndim - 1)
        array = item if type(item) is np.ndarray and item.dtype.kind == "f" else None
        array = to_host(as_array(item, format_name(index))) if array is None else array
        if array.ndim not in (1, 2):
            raise InputError(
                f"{format_name(index)} must have the shape (steps,) or (steps, channels), not "
                f"{array.shape}; a single object goes in a list of one"
            )
        arrays.append(array)
        if array.shape[1:] != arrays[0].shape[1:]:
            raise InputError(
                f"{format_name(0)} has the shape {arrays[0].shape} and "
                f"{format_name(index)} has {array.shape}; "
                "a series is (steps, channels), and all need the same channels"
            )
    dtype = get_float_dtype(np.result_type(*{array.dtype for array in arrays}))
    values, lengths = np.concatenate(arrays, dtype=dtype), [len(array) for array in arrays]
    if is_on_device(items[0]):
        values = get_array_namespace(items[0]).asarray(values)
    if values.ndim == 1 and len(set(lengths)) == 1:
        return _pack_array(values.reshape(len(arrays), lengths[0]), ids, features)
    values = values[:, None] if values.ndim == 1 else values
    return Objects(values, compute_offsets(lengths), "series", ids, features)


def _is_text(item: Any) -> bool:
    """Whether it is a ``str``, ``bytes`` or Biopython ``Seq``."""
    return isinstance(item, str | bytes) or hasattr(type(item), "reverse_complement")


def _pack_strings(items: Sequence[Any], ids: Names) -> Objects:
    def decode_item(index: int, item: Any) -> str:
        if not _is_text(item):
            raise InputError(
                f"{_format_name(ids, index)} is {item!r:.40}, but other objects are strings"
            )
        if isinstance(item, bytes):
            return item.decode("latin-1")
        return str(getattr(item, "seq", item))

    is_plain = set(map(type, items)) == {str}
    texts = items if is_plain else list(starmap(decode_item, enumerate(items)))
    joined = "".join(texts)
    if joined.isascii():
        values: np.ndarray = np.frombuffer(joined.encode("ascii"), np.uint8)
    else:
        values = np.frombuffer(joined.encode("utf-32-le", "surrogatepass"), np.uint32)
    return Objects(values[:, None], compute_offsets(list(map(len, texts))), "strings", ids)
