"""Joins of objects by ID."""

import re
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from numbers import Real
from typing import Any

import numpy as np

from gpu_pe.arrays import to_host
from gpu_pe.errors import InputError

_R_RESERVED_WORDS = re.compile("NA|NaN|Inf|NULL|TRUE|FALSE|if|else|for|in|next|break")


def find_first_duplicate(ids: Sequence[str]) -> tuple[int, int] | None:
    """Both positions of the first duplicate ID, if there is one."""
    if len(set(ids)) == len(ids):
        return None
    first_indices: dict[str, int] = {}
    pairs = ((first_indices.setdefault(name, index), index) for index, name in enumerate(ids))
    return next((first, index) for first, index in pairs if first != index)


def check_unique(ids: Sequence[str], *, source_name: str) -> None:
    """Refuse a repeated ID, naming it and both of its positions, counted from 1."""
    if duplicate := find_first_duplicate(ids):
        first, second = duplicate
        raise InputError(
            f"the ID {ids[second]!r} is repeated in {source_name}, at positions {first + 1} and "
            f"{second + 1}; every object needs its own ID"
        )


def as_unique_ids(labels: Iterable[Any], source_name: str) -> tuple[str, ...]:
    ids = tuple(map(str, labels))
    check_unique(ids, source_name=source_name)
    return ids


def get_axis_ids(axis: Any) -> tuple[str, ...] | None:
    """The IDs on an axis, or None for pandas' default index."""
    return None if axis is None or _is_default_index(axis) else tuple(map(str, axis))


def match_ids(
    available: Sequence[str], requested: Sequence[str], *, source_name: str
) -> np.ndarray:
    """The index in ``available`` of each ID in ``requested``. ``source_name`` names its owner.

    IDs match if they are the same text in any Unicode composition, or the same ISO date.

    Examples
    --------
    >>> match_ids(["b", "c", "a"], ["a", "b"], source_name="labels.tsv").tolist()
    [2, 0]
    """
    positions = {name: position for position, name in enumerate(available)}
    if len(positions) < len(available):
        check_unique(available, source_name=source_name)
    with suppress(KeyError):
        return np.fromiter(map(positions.__getitem__, requested), np.intp, len(requested))
    positions |= _match_by_key(available, requested, _canonicalize_id)
    if missing := [name for name in requested if name not in positions]:
        requested_set = set(requested)
        unmatched = [name for name in available if name not in requested_set]
        raise InputError(
            f"{len(missing):,} of {len(requested):,} IDs "
            f"{'is' if len(missing) == 1 else 'are'} missing from {source_name}: "
            f"{format_names(missing)}"
            + (f"; it has {format_names(unmatched)} instead" if unmatched else "")
        )
    return np.fromiter(map(positions.__getitem__, requested), np.intp, len(requested))


def restore_r_names(columns: Sequence[str], ids: Sequence[str]) -> Sequence[str]:
    """Undo R's ``make.names`` in a header that has all ``ids``, unless that is ambiguous.

    Examples
    --------
    >>> restore_r_names(["X007", "New.York", "other"], ["New York", "007"])
    ['007', 'New York', 'other']
    """
    if (column_set := set(columns)) >= set(ids):
        return columns
    originals = {_make_r_name(name): name for name in ids}
    is_mixed = not column_set.isdisjoint(set(ids) - originals.keys())
    if is_mixed or len(originals) < len(ids) or not column_set >= originals.keys():
        return columns
    restored = [originals.get(name, name) for name in columns]
    # R also numbers nameless columns X1, X2, ...
    by_position = is_row_numbering([name[1:] for name in columns]) and restored != list(ids)
    return columns if by_position else restored


def align_axes(
    rows: Sequence[str], columns: Sequence[str], *, source_name: str
) -> tuple[tuple[str, ...], np.ndarray]:
    """The IDs of a square table, and the position of each one's column.

    An axis that is merely numbered follows the other. Column names may be the rows' IDs as R or a
    spreadsheet respells them.

    Examples
    --------
    >>> ids, order = align_axes(["7", "New York"], ["New.York", "X7"], source_name="the header")
    >>> ids, order.tolist()
    (('7', 'New York'), [1, 0])
    """
    if set(rows) != set(columns):
        matches = _match_by_key(columns, rows, normalize_id)
        if len(matches) == len(rows):
            return tuple(rows), np.array([matches[name] for name in rows])
        if is_row_numbering(rows) and is_row_numbering(columns):
            return tuple(rows), np.arange(len(rows))
        is_mistyped = 2 * max(len(matches), len(set(rows) & set(columns))) > len(rows)
        for numbered, named in (columns, rows), (rows, columns):
            if is_row_numbering([name.lstrip("VX") for name in numbered]) and not is_mistyped:
                return tuple(named), np.arange(len(rows))
    return tuple(rows), match_ids(columns, rows, source_name=source_name)


def is_row_numbering(names: Sequence[str]) -> bool:
    """Whether these are 0, 1, 2, ... or 1, 2, 3, ..., as pandas and R number rows."""
    start = int(list(names[:1]) == ["1"])
    return all(name == str(number) for number, name in enumerate(names, start))


def normalize_id(name: str) -> str:
    """A name without its case, its punctuation, or the X that R puts before a digit."""
    return re.sub(r"^x(?=\d)|[\W_]", "", unicodedata.normalize("NFKC", name).casefold()) or name


def _canonicalize_id(name: str) -> str:
    """An ID in Unicode's NFC. An ISO timestamp loses its "T" and any trailing zero fields."""
    name = unicodedata.normalize("NFC", str(name)).strip()
    if match := re.fullmatch(r"(\d{4}-\d\d-\d\d)[T ](\d\d:\d\d:\d\d)(?:\.0+)?", name):
        return f"{match[1]} {match[2]}".removesuffix(" 00:00:00")
    return name


def _make_r_name(name: str) -> str:
    """R's ``make.names``, which ``read.csv`` and ``data.frame`` apply to a header."""
    name = re.sub(r"^(?![^\W\d_]|\.(?!\d))", "X", _canonicalize_id(name))
    return re.sub(r"\W", ".", name) + "." * bool(_R_RESERVED_WORDS.fullmatch(name))


def _match_by_key(
    available: Sequence[str], requested: Sequence[str], key: Callable[[str], str]
) -> dict[str, int]:
    """Indices in ``available`` by ``key``, or none if two IDs on one side have the same key."""
    positions = {key(name): position for position, name in enumerate(available)}
    keys = {name: key(name) for name in requested}
    if len(positions) < len(available) or len(set(keys.values())) < len(keys):
        return {}
    return {name: positions[value] for name, value in keys.items() if value in positions}


def format_names(names: Sequence[str], limit: int = 5) -> str:
    """The first few names, for a message.

    >>> format_names("abcd", 2)
    "'a', 'b' and 2 more"
    """
    listed = ", ".join(repr(str(name)) for name in names[:limit])
    return listed + (f" and {len(names) - limit:,} more" if len(names) > limit else "")


def find_label_order(
    labels: Any, ids: Sequence[str] | None, n: int, source_name: str
) -> np.ndarray | None:
    """The index in ``labels`` of each of n objects, or None to join by position.

    This is the join policy of the whole package. If both sides have IDs, they are matched as text
    by ``match_ids``, and a missing ID is an error. The integers 0, 1, 2, ... may be pandas' default
    index, so they count as IDs only if they include the objects' IDs. ``source_name`` names the
    labels' source in messages.
    """
    if labels is None:
        return None
    keys = tuple(map(str, labels))
    expected = tuple(map(str, range(n))) if ids is None else tuple(ids)
    if keys == expected:
        return None
    if ids is None:
        if set(keys) != set(expected):
            if len(keys) == n:
                _warn_positional_join(labels, source_name)
            return None
        if not isinstance(next(iter(labels)), str):  # text is never a default index
            raise InputError(
                f"the objects have no IDs, and the labels of {source_name} are 0 to {n - 1} in "
                "another order; use .to_numpy() to join by position, or sort the labels to join "
                "by them"
            )
    elif _is_default_index(labels) and not _are_permuted_indices(expected, len(keys)):
        return None
    return match_ids(keys, expected, source_name=source_name)


def _warn_positional_join(keys: Any, source_name: str) -> None:
    """Warn that text or date labels are joined by position. Integers may be a filtered index."""
    names = list(map(str, keys))
    if not any(isinstance(key, Real) for key in keys) and not is_row_numbering(names):
        warnings.warn(
            f"the distances have no IDs, so {source_name} went by position and not by the IDs "
            f"{format_names(names, 2)}; give the distances as DistanceMatrix(values, ids) "
            "(--ids) or, if the order is the same, drop the index with .to_numpy()",
            stacklevel=1,
        )


def reorder_by_id(data: Any, values: np.ndarray, ids: Any, n: int, source_name: str) -> np.ndarray:
    """``values`` in the objects' order, if ``data`` is a pandas object whose index holds IDs."""
    order = find_label_order(data.index if hasattr(data, "iloc") else None, ids, n, source_name)
    return values if order is None else values[order]


def resolve_indices(selection: Any, n: int, ids: Sequence[str] | None, name: str) -> np.ndarray:
    """Non-negative indices of n objects, from indices, IDs, a slice, a mask, or None for all."""
    if selection is None or isinstance(selection, slice):
        return np.arange(*(selection or slice(None)).indices(n))
    items = np.atleast_1d(to_host(selection))
    if items.ndim == 1 and items.dtype.kind in "OUT":
        if ids is None:
            raise InputError(f"{name} lists IDs, but the objects have no IDs")
        return match_ids(ids, list(map(str, items)), source_name="the objects")
    if items.dtype == bool and hasattr(selection, "iloc") and items.ndim == 1:
        # Integers that are not the IDs are the row numbers of a filtered or sorted frame.
        labels = selection.index
        if labels.dtype.kind not in "iu" or set(map(str, labels)) == set(ids or ()):
            items = reorder_by_id(selection, items, ids, n, "the mask")
    if items.dtype == bool and items.shape == (n,):
        return np.flatnonzero(items)
    if items.ndim > 1 or (items.size and items.dtype.kind not in "iu"):
        raise InputError(
            f"{name} must list indices or IDs, or be a mask of {n:,} objects, but it has the "
            f"shape {items.shape} and the dtype {items.dtype}"
        )
    if len(invalid := items[(items < -n) | (items >= n)]):
        raise InputError(f"{name} has the index {invalid[0]}, but there are {n:,} objects")
    return items.astype(int) % n


def _is_default_index(labels: Any) -> bool:
    """Whether ``labels`` are the numbers 0, 1, 2, ..., like pandas' default index."""
    is_numeric = isinstance(next(iter(labels), 0), Real)
    return is_numeric and np.array_equal(labels, np.arange(len(labels)))


def _are_permuted_indices(ids: Sequence[str], count: int) -> bool:
    """Whether ``ids`` are integers below ``count``, or unsorted ones with one mistyped ID.

    Ascending integers with a gap are a filtered frame's index, which agrees with the positions.
    """
    indices = {str(index): index for index in range(count)}
    matched = [indices[name] for name in ids if name in indices]
    missing_count = len(ids) - len(matched)
    return missing_count == 0 or (missing_count == 1 and matched != sorted(matched))
