"""Raw objects, validated and concatenated."""

import functools
import os
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any, cast

import numpy as np

from gpu_pe.arrays import Array, get_float_dtype, is_on_device, to_host
from gpu_pe.errors import InputError
from gpu_pe.ids import format_names, match_ids, resolve_indices
from gpu_pe.threads import parallel_map, split_range

_CHUNK_ENTRIES = 1 << 16


def cache_per_objects[Function: Callable[..., Any]](function: Function) -> Function:
    """Compute ``function(objects, *args)`` once, and keep the result in the objects' cache."""

    @functools.wraps(function)
    def get_result(objects: "Objects", *args: Hashable) -> Any:
        return objects.get_cached((function, args), lambda: function(objects, *args))

    return cast(Function, get_result)


@dataclass(frozen=True, eq=False)
class Objects:
    """Rows of a table, series or strings, as ``Metric.prepare_objects`` returns them.

    Attributes
    ----------
    values : (steps, channels) array
        Floats, or the code points of strings. A table has one step for each object. This may be
        a view of the caller's array, on the host or on a GPU. A sparse table has one step of one
        channel for each nonzero.
    offsets : (n + 1,) array
        Object ``i`` is ``values[offsets[i]:offsets[i + 1]]``.
    kind : "table", "sparse", "series" or "strings"
    ids, features : tuple of str or None
        The names of the objects and of the channels.
    classes : tuple of str or None
        The class labels that came in the same file.
    positions : (n,) array or None
        After ``take``, each object's index in the original set, which ``origin`` identifies.
    feature_indices : (steps,) int32 array or None
        In a sparse table, the column of each nonzero, on the host.
    feature_count : int
        The number of columns of a sparse table.
    rarefaction_depth : int
        The total to which ``rarefy_counts`` subsampled each row, or 0.
    is_genotypes : bool
        Whether the table is known to hold allele counts, in which 0 is not a missing call.
    """

    values: Array
    offsets: np.ndarray
    kind: str
    ids: tuple[str, ...] | None = None
    features: tuple[str, ...] | None = None
    classes: tuple[str, ...] | None = None
    positions: np.ndarray | None = None
    origin: bytes = field(default_factory=lambda: os.urandom(16), repr=False)
    feature_indices: Any = None
    feature_count: int = 0
    rarefaction_depth: int = 0
    is_genotypes: bool = False
    _derived: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: Any) -> Any:
        """One object, as an array or a string; or several, as from ``take``."""
        if isinstance(index, tuple) and index[1:] == (...,):  # scikit-learn's indexing
            index = index[0]
        if isinstance(index, str):
            index = resolve_indices(index, len(self), self.ids, "the index")[0]
        if not isinstance(index, Integral):
            return self.take(index)
        position = range(len(self))[int(index)]
        steps = slice(self.offsets[position], self.offsets[position + 1])
        values = self.values[steps]
        if self.kind == "sparse":
            row = np.zeros(self.feature_count, self.dtype)
            row[self.feature_indices[steps]] = to_host(values)[:, 0]
            return row
        if self.kind == "strings":
            return "".join(map(chr, values.ravel().tolist()))
        return values.ravel() if self.kind == "table" or values.shape[1] == 1 else values

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_derived": {}}

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of a table; otherwise only the number of objects."""
        if self.kind == "sparse":
            return len(self), self.feature_count
        return self.values.shape if self.kind == "table" else (len(self),)

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the distances."""
        return get_float_dtype(self.values.dtype)

    @property
    @cache_per_objects
    def lengths(self) -> np.ndarray:
        return self.offsets[1:] - self.offsets[:-1]

    @property
    @cache_per_objects
    def longest(self) -> int:
        """The number of values in the largest object."""
        return int(self.lengths.max()) * self.values.shape[1]

    @property
    @cache_per_objects
    def bounds(self) -> tuple[float, float]:
        """The minimum and maximum of ``values``."""
        if not self.values.size:
            return 0.0, 0.0
        bounds = np.array(self.map_chunks(lambda chunk: (float(chunk.min()), float(chunk.max()))))
        return float(bounds.min()), float(bounds.max())

    @property
    def source_indices(self) -> np.ndarray:
        """Each object's index in the original set."""
        return np.arange(len(self)) if self.positions is None else self.positions

    def get_cached[Result](self, key: Hashable, factory: Callable[[], Result]) -> Result:
        """``factory()``, computed once for each ``key``. The cache is not pickled."""
        if key not in self._derived:
            self._derived[key] = factory()
        return self._derived[key]

    def map_chunks[Result](self, function: Callable[..., Result], *arrays: Array) -> list[Result]:
        """``function`` of slices of ``values`` and ``arrays``, in parallel on the host."""
        arrays = self.values, *arrays
        if self.values.size <= 8 * _CHUNK_ENTRIES or is_on_device(self.values):
            return [function(*arrays)]
        chunks = split_range(len(self.values), _CHUNK_ENTRIES // self.values.shape[1])
        return parallel_map(lambda rows: function(*(array[rows] for array in arrays)), chunks)

    def format_name(self, index: int) -> str:
        """An object in a message: its ID, or its index in the original set."""
        return repr(self.ids[index]) if self.ids else f"object {self.source_indices[index]}"

    def format_position(self, flat_index: int) -> str:
        """An entry of ``values.ravel()`` in a message."""
        step, channel = divmod(flat_index, self.values.shape[1])
        index = int(np.searchsorted(self.offsets, step, "right")) - 1
        channel = self.feature_indices[step] if self.kind == "sparse" else channel
        column = repr(self.features[channel]) if self.features else channel
        if self.kind in ("table", "sparse"):
            return f"{self.format_name(index)}, feature {column}"
        location = f"{self.format_name(index)}, position {step - self.offsets[index]}"
        return location + (f", channel {column}" if self.values.shape[1] > 1 else "")

    def take(self, index: Any) -> "Objects":
        """The objects at a slice (a view) or at positions, IDs or a mask (a copy)."""
        indices = resolve_indices(index, len(self), self.ids, "the index")
        lengths = self.lengths[indices]
        offsets = compute_offsets(lengths)
        if isinstance(index, slice) and index.step in (None, 1):
            if len(indices) == len(self):
                return self
            start = self.offsets[indices[0]] if len(indices) else 0
            steps: Any = slice(start, start + offsets[-1])
            values = self.values[steps]
        else:
            shifts = np.repeat(self.offsets[indices] - offsets[:-1], lengths)
            steps = shifts + np.arange(offsets[-1])
            values = self.values[get_array_namespace(self.values).asarray(steps)]
        return replace(
            self,
            values=values,
            offsets=offsets,
            ids=_take_names(self.ids, indices),
            feature_indices=self.feature_indices[steps] if self.kind == "sparse" else None,
            classes=_take_names(self.classes, indices),
            positions=indices if self.positions is None else self.positions[indices],
        )

    def reorder_features(self, other: "Objects") -> "Objects":
        """These objects with the features of ``other``, in its order if both have names."""
        if (self.kind == "strings") != (other.kind == "strings"):
            raise InputError("strings cannot be compared with numbers")
        if self.features and other.features and self.features != other.features:
            order = match_features(self.features, other.features, "the first set")
            values = self.values.take(get_array_namespace(self.values).asarray(order), axis=1)
            return replace(self, values=values, features=other.features)
        channel_count = self.feature_count if self.kind == "sparse" else self.values.shape[1]
        other_count = other.feature_count if other.kind == "sparse" else other.values.shape[1]
        if channel_count != other_count:
            axis_name = "channels" if self.kind == "series" else "features"
            raise InputError(
                f"objects with {channel_count} {axis_name} cannot be compared with "
                f"ones of {other_count}"
            )
        return self

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Plain arrays, which ``numpy.savez`` stores without pickle."""
        stored = {name: getattr(self, name) for name in ("values", "offsets", "kind", *_NAMES)}
        if self.kind == "sparse":
            stored |= {"feature_indices": self.feature_indices, "feature_count": self.feature_count}
        stored |= {name: getattr(self, name) or None for name in _SCALARS}
        return {name: to_host(value) for name, value in stored.items() if value is not None}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "Objects":
        """The inverse of ``to_arrays``. It validates the layout, which kernels rely on."""
        values, offsets, kind = arrays["values"], arrays["offsets"], str(arrays["kind"])
        fields: dict[str, Any] = {
            key: tuple(arrays[key].tolist()) for key in _NAMES if key in arrays
        }
        fields |= {key: convert(arrays[key]) for key, convert in _SCALARS.items() if key in arrays}
        is_valid = _is_valid_layout(values, offsets, kind)
        if is_valid and kind == "sparse":
            indices, count = arrays["feature_indices"], int(arrays["feature_count"])
            fields |= {"feature_indices": indices, "feature_count": count}
            is_valid = _are_valid_indices(indices, offsets, count)
            is_valid &= "features" not in fields or len(fields["features"]) == count
        if not is_valid:
            raise InputError("the stored objects are damaged: their arrays are inconsistent")
        return cls(np.ascontiguousarray(values), offsets, kind, **fields)


_NAMES = "ids", "features", "classes"
_SCALARS: dict[str, type] = {"rarefaction_depth": int, "is_genotypes": bool}
_FLOATS = "float32", "float64"
_DTYPES = {"table": _FLOATS, "sparse": _FLOATS, "series": _FLOATS, "strings": ("uint8", "uint32")}


def match_features(
    available: tuple[str, ...], requested: tuple[str, ...], source_name: str
) -> np.ndarray:
    """The index in ``available`` of each name in ``requested``. Both must hold the same names."""
    order = match_ids(available, requested, source_name=f"the features of {source_name}")
    if len(order) < len(available):
        raise InputError(
            f"the objects compared with {source_name} lack the features "
            f"{format_names(sorted(set(available) - set(requested)))}; give them all the same ones"
        )
    return order


def compute_offsets(lengths: Any) -> np.ndarray:
    """The exclusive prefix sums of ``lengths``, followed by their total."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    offsets[1:] = lengths
    return offsets.cumsum(out=offsets)


def get_array_namespace(array: Array) -> Any:
    """CuPy for an array on a GPU, else NumPy."""
    if is_on_device(array):
        import cupy

        return cupy
    return np


def _is_valid_layout(values: np.ndarray, offsets: np.ndarray, kind: str) -> bool:
    if values.ndim != 2 or values.dtype.name not in _DTYPES.get(kind, ()):
        return False
    if offsets.ndim != 1 or offsets.dtype != np.int64 or len(offsets) < 2:
        return False
    steps = np.diff(offsets)
    is_consistent = offsets[0] == 0 and offsets[-1] == len(values) and steps.min() >= 0
    if kind == "table":
        return is_consistent and (steps == 1).all()
    return is_consistent and (kind == "series" or values.shape[1] == 1)


def _are_valid_indices(indices: np.ndarray, offsets: np.ndarray, feature_count: int) -> bool:
    """Whether they are in range, and strictly ascending within each row."""
    if indices.dtype != np.int32 or indices.shape != (offsets[-1],):
        return False
    descents = np.flatnonzero(indices[1:] <= indices[:-1]) + 1
    is_in_range = indices.min(initial=0) >= 0 and indices.max(initial=0) < feature_count
    return bool(is_in_range and np.isin(descents, offsets).all())


def _take_names(names: tuple[str, ...] | None, indices: np.ndarray) -> tuple[str, ...] | None:
    return None if names is None else tuple(map(names.__getitem__, indices.tolist()))
