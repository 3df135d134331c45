"""A label for each object, from a list, an array, a column of a table or a dictionary."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np

from gpu_pe.arrays import as_array, is_on_device, to_host
from gpu_pe.errors import InputError
from gpu_pe.ids import find_label_order, format_names


@dataclass(frozen=True, eq=False)
class Grouping:
    """The distinct labels, sorted, and each object's index among them."""

    names: tuple[Any, ...]
    codes: np.ndarray

    @property
    def sizes(self) -> np.ndarray:
        return np.bincount(self.codes)


class _CategoricalLabels(list):
    """Labels whose column declared them to be categories, whatever their values."""


def get_label_keys(labels: Any) -> Any:
    """A series' index, or a dictionary's keys as strings, which are never a default index."""
    if isinstance(labels, Mapping):
        return tuple(map(str, labels))
    return labels.index if hasattr(labels, "iloc") else None


def align_labels(labels: Any, n: int, ids: Sequence[str] | None, name: str) -> Any:
    """The labels of n objects in the objects' order. ``name`` is the parameter, for messages."""
    values, keys = as_label_sequence(labels, name), get_label_keys(labels)
    if isinstance(labels, Mapping):  # it has no order, so it is never joined by position
        ids = ids or tuple(map(str, range(n)))
    if (order := find_label_order(keys, ids, n, name)) is not None:
        values = type(values)(values[index] for index in order)
    elif ids and keys is not None and tuple(map(str, keys)) != tuple(ids):
        warnings.warn(
            f"the distances have IDs, but {name} has only row numbers, so it is joined by "
            "position; index it by ID or, if the order is the same, pass .to_numpy()",
            stacklevel=1,
        )
    if len(values) != n:
        raise InputError(f"{name} must hold a label for each of {n:,} objects, not {len(values):,}")
    return values


def as_grouping(labels: Any, n: int, ids: Sequence[str] | None, name: str) -> Grouping:
    """Validate the labels of n objects as a factor. Labels that carry IDs are joined to ``ids``."""
    return build_grouping(align_labels(labels, n, ids, name), ids, name)


def is_measurement(levels: Sequence[float], n: int) -> bool:
    """Whether the distinct whole numbers of n objects are too many and too large to be codes."""
    return n / 2 < len(levels) < max(map(abs, levels))


def as_numbers(values: Any, ids: Sequence[str] | None, name: str) -> np.ndarray | None:
    """Aligned labels in float64, or None if they are categorical, Boolean or not numbers."""
    if isinstance(values, np.ndarray):
        return values.astype(np.float64) if values.dtype.kind in "iu" else None
    types = set(map(type, values))
    is_numeric = bool not in types and all(issubclass(each, Real | Decimal) for each in types)
    if not is_numeric or isinstance(values, _CategoricalLabels):
        return None
    numbers = np.array(values, np.float64)
    if np.isnan(numbers).any():
        _check_no_missing_labels(values, ids, name)
    return numbers


def build_grouping(
    values: Any, ids: Sequence[str] | None, name: str, allow_fractions: bool = False
) -> Grouping:
    """Validate aligned labels as a factor."""
    if isinstance(values, np.ndarray):
        distinct, codes = np.unique(values, return_inverse=True)
        if not any(map(_is_missing, distinct)):
            return Grouping(tuple(distinct.tolist()), codes.astype(np.int32))
    try:
        levels = set(values)
    except TypeError as error:
        raise InputError(f"{name} must be labels, such as text or numbers: {error}") from None
    if any(map(_is_missing, levels)):
        _check_no_missing_labels(values, ids, name)
    try:
        code_by_level = {level: code for code, level in enumerate(sorted(levels))}
    except TypeError:
        types = sorted({type(level).__name__ for level in levels})
        raise InputError(f"{name} mixes labels of types {format_names(types)}; use one") from None
    names = tuple(each.item() if isinstance(each, np.generic) else each for each in code_by_level)
    fractional = [level for level in names if isinstance(level, Real) and level % 1 != 0]
    if fractional and not allow_fractions and not isinstance(values, _CategoricalLabels):
        raise InputError(
            f"{name} holds non-integer numbers, such as {fractional[0]}: is it a continuous "
            f"variable, or {len(names):,} categories? For categories, convert it with "
            ".astype(str) or .astype('category'); bin a continuous variable first"
        )
    codes = np.fromiter(map(code_by_level.__getitem__, values), np.int32, len(values))
    return Grouping(names, codes)


def _check_no_missing_labels(values: Any, ids: Sequence[str] | None, name: str) -> None:
    if missing := [ids[i] if ids else str(i) for i, x in enumerate(values) if _is_missing(x)]:
        raise InputError(
            f"{name} has no label for {len(missing):,} of {len(values):,} objects: "
            f"{format_names(missing)}; label them, or remove them from the distances"
        )


def as_label_sequence(labels: Any, name: str) -> Any:
    """A sequence, or a NumPy array of a type that NumPy can sort."""
    if isinstance(labels, Mapping):
        return list(labels.values())
    if hasattr(labels, "to_pylist") and hasattr(labels, "type"):  # a PyArrow column
        is_dictionary = hasattr(labels.type, "index_type")
        return (_CategoricalLabels if is_dictionary else list)(labels.to_pylist())
    if is_on_device(labels):
        labels = to_host(as_array(labels, name))
    if isinstance(labels, Sequence) and not isinstance(labels, str | bytes):
        return labels
    if len(shape := np.shape(labels)) != 1:
        actual = f"an array of shape {tuple(shape)}" if shape else f"a {type(labels).__name__}"
        raise InputError(f"{name} must hold one label for each object, but it is {actual}")
    if type(labels) is np.ndarray and labels.dtype.kind in "biuU":
        return labels
    values = labels.tolist() if hasattr(labels, "tolist") else list(labels)
    return _CategoricalLabels(values) if str(getattr(labels, "dtype", "")) == "category" else values


def _is_missing(label: Any) -> bool:
    """None, a blank string, NaN and NaT, which differ from themselves, and pandas' NA."""
    if isinstance(label, str):
        return not label.strip()
    is_equal = label == label
    return label is None or not isinstance(is_equal, bool | np.bool_) or not is_equal
