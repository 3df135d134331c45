"""Checks of the metric axioms, beyond rounding: triangle violations and zero distances."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpu_pe.arrays import Array, get_epsilon, to_host
from gpu_pe.backends import Backend
from gpu_pe.progress import track_progress
from gpu_pe.sources.distances import Distances
from gpu_pe.threads import split_range

# Pairs below a panel's diagonal are wasted, but a GPU needs enough blocks.
_PANEL_ROWS = {"cpu": 64, "cuda": 512}


class Violation(NamedTuple):
    """Three objects, by index, whose path through ``via`` is shorter than ``direct``."""

    first: int
    via: int
    last: int
    direct: float
    first_leg: float
    last_leg: float

    @property
    def excess(self) -> float:
        return self.direct - self.first_leg - self.last_leg


@dataclass(frozen=True)
class TriangleViolations:
    """The triples that violate the triangle inequality.

    Attributes
    ----------
    objects : int
        Every triple among this number of objects was checked.
    violations : int
        Triples, each counted once.
    worst : Violation or None
        The one with the largest excess. Its distances are not squared.
    """

    objects: int
    violations: int
    worst: Violation | None

    @property
    def triples(self) -> int:
        return math.comb(self.objects, 3)

    @property
    def fraction(self) -> float:
        return self.violations / max(self.triples, 1)


def check_triangles(distances: Distances, values: Array, indices: np.ndarray) -> TriangleViolations:
    """Check every triple in a square block of ``distances``, for the objects at ``indices``.

    A triple counts only if it is a violation with its short sides at their upper bounds before
    rounding, and its long side at its lower bound.
    """
    backend, n, xp = distances.backend, len(values), distances.backend.xp
    half_step = distances.rounding / 2
    upper_bounds = _compute_lengths(distances, values, half_step)
    # Half precision is a storage format: the arithmetic behind it has at least float32's digits.
    stored_epsilon = get_epsilon(distances.input_metadata.dtype)
    arithmetic_error = min(stored_epsilon, get_epsilon(np.float32)) ** (2 / 3)
    rounding_factor = 1 - max(arithmetic_error, 2 * stored_epsilon)
    violations, max_excess, pair = 0, 0.0, None
    with track_progress("triangles", n * (n + 1) // 2, "pairs") as advance:
        for rows in split_range(n, _PANEL_ROWS[backend.name]):
            top, height = rows.start, rows.stop - rows.start
            limits = xp.triu(_compute_lengths(distances, values[rows, top:], -half_step), 1)
            limits *= rounding_factor
            count, path_lengths = backend.count_triangle_violations(
                upper_bounds[rows], upper_bounds[top:], limits
            )
            violations += count
            limits -= path_lengths
            i, j = divmod(int(limits.argmax()), n - top)
            if (excess := float(limits[i, j])) > max_excess:
                max_excess, pair = excess, (top + i, top + j)
            advance(height * (n - top) - math.comb(height, 2))
    if pair is None:
        return TriangleViolations(n, 0, None)
    i, j = pair
    via = int((upper_bounds[i] + upper_bounds[j]).argmin())
    sides = [float(to_host(values[cell])) for cell in ((i, j), (i, via), (via, j))]
    sides = [max(side, 0) ** (0.5 if distances.scaling.squared else 1) for side in sides]
    first, middle, last = indices[[i, via, j]].tolist()
    return TriangleViolations(n, violations, Violation(first, middle, last, *sides))


def _compute_lengths(distances: Distances, values: Array, offset: float) -> Array:
    """Scaled distances, not squared, from stored values plus ``offset``."""
    xp, lengths = distances.backend.xp, values.astype(distances.dtype, order="C")
    lengths *= distances.scaling.scale
    lengths += offset
    xp.maximum(lengths, 0, out=lengths)
    return xp.sqrt(lengths, out=lengths) if distances.scaling.squared else lengths


def find_duplicates(distances: Distances) -> list[np.ndarray]:
    """The indices in each group of objects that zero distances join, largest group first.

    Two objects are at distance zero if they are no farther apart than some object is from itself.
    It takes one pass if there are none, and two if being at distance zero is transitive.
    """
    source, labels = distances.source, np.arange(distances.n)
    tolerance = abs(source.read_diagonal()).max()
    while True:
        min_labels = np.concatenate(source.map_rows(_find_min_labels, labels, tolerance))
        if (min_labels == labels).all():
            break
        np.minimum.at(labels, labels.copy(), min_labels)  # relabel each group's root
        while (labels[labels] != labels).any():
            labels = labels[labels]
    members = np.flatnonzero(np.bincount(labels)[labels] > 1)
    members = members[np.argsort(labels[members], kind="stable")]
    groups = np.split(members, np.flatnonzero(np.diff(labels[members])) + 1)
    return sorted(filter(len, groups), key=len, reverse=True)


def _find_min_labels(
    backend: Backend, panel: Array, rows: slice, labels: np.ndarray, tolerance: float
) -> np.ndarray:
    """For each row, the smallest label among the objects at distance zero, which include itself."""
    xp, min_labels, is_zero = backend.xp, labels[rows].copy(), panel <= tolerance
    if int(xp.count_nonzero(is_zero)) > len(min_labels):
        i, j = np.divmod(to_host(xp.flatnonzero(is_zero)), len(labels))
        np.minimum.at(min_labels, i, labels[j])
    return min_labels
