"""From a value for each object to numbers on a scale, or to named groups."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gpu_pe.errors import InputError
from gpu_pe.geometry.labels import align_labels

POSITIVE, NEGATIVE, GREY, PALE = "#1f6fb2", "#d1442c", "#6b7280", "#c4c8ce"
# Colour-blind readers can distinguish these.
_OKABE_ITO = "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#222222"
_PALETTE = *_OKABE_ITO, "#8f63d2", "#8c564b", "#a6b82a"
_MARKERS, _SHAPES = "o^", "o^sPvX*p"
_MAX_GROUPS = len(_PALETTE) * len(_MARKERS)
_MISSING_VALUES = {"", "na", "n/a", "#n/a", "nan", "null", "none", "missing", "not applicable"}


class Group(NamedTuple):
    name: str
    members: np.ndarray
    color: str
    marker: str


def as_color_labels(
    color: Any, ids: Sequence[str] | None, n: int, name: str = "color"
) -> list[str]:
    """A string for each object, empty if missing. A mapping or a pandas Series is joined by ID."""
    labels = align_labels(color, n, ids, name)
    return [label if isinstance(label, str) else _format_label(label) for label in labels]


def _format_label(value: Any) -> str:
    """Empty for None, NaN, or pandas's NA and NaT."""
    return "" if (text := str(value)) in ("None", "nan", "<NA>", "NaT") else text


def as_numbers(labels: list[str]) -> np.ndarray | None:
    """Measurements, NaN where there is none. None for text, and for a few numbered groups."""
    distinct = {label for label in set(labels) if label.casefold() not in _MISSING_VALUES}
    # A comma is the decimal mark unless every one could separate thousands.
    has_thousands = all(re.fullmatch(r"[^,]*|-?[1-9]\d{0,2}(,\d{3})+(\.\d*)?", c) for c in distinct)
    try:
        numbers = {
            label: float(label.replace(",", "" if has_thousands else ".")) for label in distinct
        }
    except ValueError:
        return None
    if len(numbers) <= len(_PALETTE) or any(re.match(r"0\d|.*_", label) for label in distinct):
        return None
    return np.array([numbers.get(label, math.nan) for label in labels])


def as_groups(labels: list[str]) -> list[Group]:
    """Groups in natural order. Beyond ``_MAX_GROUPS``, the smallest are pooled."""
    counts = Counter(filter(None, labels))
    names = sorted((name for name, _ in counts.most_common(_MAX_GROUPS)), key=_get_natural_key)
    styles = [(color, marker) for marker in _MARKERS for color in _PALETTE]
    code_by_name = {name: index for index, name in enumerate(names)} | {"": -1}
    codes = np.array([code_by_name.get(label, -2) for label in labels])
    groups = [Group(name, codes == index, *styles[index]) for index, name in enumerate(names)]
    groups.append(Group(f"({len(counts) - len(names):,} more)", codes == -2, PALE, "o"))
    groups.append(Group("(no value)", codes == -1, PALE, "s"))
    return [group for group in groups if group.members.any()]


def as_shapes(labels: list[str]) -> list[Group]:
    """Groups that differ by their markers alone."""
    if (count := len(set(labels))) > len(_SHAPES):
        raise InputError(
            f"shape has {count:,} different values, but there are {len(_SHAPES)} markers"
        )
    pairs = zip(as_groups(labels), _SHAPES, strict=False)
    return [group._replace(color=GREY, marker=marker) for group, marker in pairs]


def get_series_name(values: Any) -> str | None:
    return None if (name := getattr(values, "name", None)) is None else str(name)


def _get_natural_key(name: str) -> list[Any]:
    """A sort key under which "day 2" precedes "day 10"."""
    parts = re.split(r"([0-9]{1,18})", name.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]
