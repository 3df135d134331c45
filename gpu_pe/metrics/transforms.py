"""Transforms of abundance tables: relative abundance and rarefaction."""

from dataclasses import dataclass, replace
from itertools import pairwise
from numbers import Integral
from typing import Any

import numpy as np

from gpu_pe.arrays import to_host
from gpu_pe.errors import InputError
from gpu_pe.metrics import sparse
from gpu_pe.metrics.objects import Objects, compute_offsets
from gpu_pe.metrics.packing import as_table, check_values, pack_objects
from gpu_pe.metrics.reductions import compute_totals

_MAX_SAMPLE_TOTAL = 10**9  # the limit of NumPy's hypergeometric sampler


@dataclass(frozen=True)
class Rarefaction:
    """The result of ``rarefy_counts``.

    Attributes
    ----------
    objects : Objects
        The retained samples, in their input order, as a sparse table that any metric accepts.
    dropped_indices : array of int
        The input rows whose total is below the depth.
    dropped_ids : tuple of str or None
        Their IDs, if the table has IDs.
    """

    objects: Objects
    dropped_indices: np.ndarray
    dropped_ids: tuple[str, ...] | None


def rarefy_counts(table: Any, depth: int, *, seed: int = 0) -> Rarefaction:
    """Subsample each row of counts to a total of ``depth``, without replacement.

    Rows with a smaller total are dropped. The result, and a model of it, can be compared only with
    samples of the same depth.

    Examples
    --------
    >>> result = rarefy_counts({"a": [5, 0, 5], "b": [1, 1, 0]}, 4)
    >>> float(result.objects["a"].sum()), result.dropped_ids
    (4.0, ('b',))
    """
    if not isinstance(depth, Integral) or depth < 1:
        raise InputError(f"depth must be an integer of at least 1, not {depth!r}")
    objects = pack_objects(table, rows=True)
    if objects.kind == "strings":
        raise InputError("rarefaction needs a table of counts, not strings")
    objects = sparse.as_sparse(as_table(objects, "rarefaction"))
    check_values(objects)
    check_nonnegative(objects, "rarefaction")
    counts, totals = sparse.get_nonzeros(objects), compute_totals(objects)
    for index in np.flatnonzero(counts % 1)[:1]:
        raise InputError(
            f"rarefaction needs integer counts, but there is {counts[index]} at "
            f"{objects.format_position(index)}"
        )
    if not depth <= totals.max() < _MAX_SAMPLE_TOTAL:
        raise InputError(
            f"the largest total must be at least the depth, {depth:,}, and below "
            f"{_MAX_SAMPLE_TOTAL:,}, but it is {totals.max():,.0f}, "
            f"in {objects.format_name(int(totals.argmax()))}"
        )
    retained, rng = objects.take(totals >= depth), np.random.default_rng(seed)
    counts = sparse.get_nonzeros(retained).astype(np.int64)
    samples = [
        rng.multivariate_hypergeometric(counts[start:stop], int(depth))
        for start, stop in pairwise(retained.offsets.tolist())
    ]
    counts = np.concatenate(samples).astype(objects.dtype)
    retained = replace(
        retained,
        values=counts[counts > 0, None],
        offsets=compute_offsets(counts > 0)[retained.offsets],
        feature_indices=retained.feature_indices[counts > 0],
        rarefaction_depth=int(depth),
    )
    dropped = np.flatnonzero(totals < depth)
    return Rarefaction(retained, dropped, objects.take(dropped).ids)


def check_rarefaction_depth(x: Objects, y: Objects) -> None:
    """If either set was rarefied, raise ``InputError`` for a sample of another total."""
    if x.rarefaction_depth == y.rarefaction_depth or "strings" in (x.kind, y.kind):
        return
    depth, samples = (y.rarefaction_depth, x) if y.rarefaction_depth else (x.rarefaction_depth, y)
    totals = to_host(compute_totals(as_table(samples, "rarefaction")))
    for index in np.flatnonzero(totals != depth)[:1]:
        raise InputError(
            f"{samples.format_name(index)} has a total of {totals[index]:,.10g}, but is compared "
            f"with samples that were rarefied to {depth:,}; specify --rarefy {depth} "
            "(rarefy_counts in Python)"
        )


def to_relative_abundance(objects: Objects) -> Objects:
    """Divide each row of a table by its total, in float64. ``check_abundances`` validates it."""
    totals = compute_totals(objects)
    if objects.kind == "sparse":
        return sparse.divide_rows(objects, totals)
    return replace(objects, values=objects.values / totals[:, None])


def check_nonnegative(objects: Objects, operation_name: str) -> None:
    if (minimum := objects.bounds[0]) < 0:
        raise InputError(
            f"{operation_name} needs values of at least 0, but there is {minimum:g} at "
            f"{objects.format_position(int(objects.values.argmin()))}"
        )


def check_abundances(objects: Objects, operation_name: str) -> None:
    """Raise ``InputError`` for a negative value or a row of zeros."""
    check_nonnegative(objects, operation_name)
    if (empty_rows := np.flatnonzero(to_host(compute_totals(objects)) == 0)).size:
        raise InputError(
            f"{operation_name} needs a positive total in every sample, but "
            f"{objects.format_name(empty_rows[0])} is empty; remove the empty samples "
            f"({len(empty_rows):,} of {len(objects):,})"
        )
