"""Reductions over the features of two dense rows, and the row conversions that precede them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpu_pe.arrays import Array
from gpu_pe.metrics import sparse
from gpu_pe.metrics.base import Encoding, PairKernels, TileFunction, choose_compute_dtype
from gpu_pe.metrics.objects import Objects, get_array_namespace
from gpu_pe.metrics.operations import cast_like, fma, log1p, maximum, register_formula, sqrt, where


@register_formula
def add_difference(total: Any, a: Any, b: Any) -> Any:
    return total + abs(a - b)


@register_formula
def add_sum(total: Any, a: Any, b: Any) -> Any:
    return total + abs(a + b)


@register_formula
def add_square(total: Any, a: Any, b: Any) -> Any:
    difference = a - b
    return fma(difference, difference, total)


@register_formula
def keep_max_difference(total: Any, a: Any, b: Any) -> Any:
    return maximum(total, abs(a - b))


@register_formula
def count_unequal(total: Any, a: Any, b: Any) -> Any:
    return where(a == b, total, total + cast_like(a, 1))


@register_formula
def add_relative_difference(total: Any, a: Any, b: Any) -> Any:
    return where(a == b, total, total + abs(a - b) / (abs(a) + abs(b)))


@register_formula
def add_divergence(total: Any, a: Any, b: Any) -> Any:
    """a log(a / m) + b log(b / m) about the mean m, in a form that stays accurate for a near b."""
    zero, one = cast_like(a, 0), cast_like(a, 1)
    t = (a - b) / (a + b)
    a_term = where(zero - t == one, zero, a * log1p(t))
    b_term = where(t == one, zero, b * log1p(zero - t))
    return where(a == b, total, total + (a_term + b_term))


@register_formula
def keep_total(total: Any, sums: Any) -> Any:
    return total


@register_formula
def halve_total(total: Any, sums: Any) -> Any:
    return total * cast_like(total, 0.5)


@register_formula
def take_root(total: Any, sums: Any) -> Any:
    return sqrt(total)


@register_formula
def divide_by_sums(total: Any, sums: Any) -> Any:
    """At most 1, although the numerator and denominator are rounded separately. NaN stays NaN."""
    ratio, one = total / sums, cast_like(total, 1)
    return where(one <= ratio, one, ratio)


class Reduction(NamedTuple):
    """``total = step(total, a, b)`` over the features, from zero; then ``finish(total, sums)``.

    A step leaves the total as it is when both values are zero, so that kernels may pad. ``sums`` is
    the ``measure`` of one row plus that of the other.
    """

    step: Callable[[Any, Any, Any], Any]
    finish: Callable[[Any, Any], Any] = keep_total
    measure: Callable[[Objects], Array] = lambda objects: np.zeros(len(objects))


def build_reduction(
    kernels: PairKernels, reduction: Reduction, convert: Callable[[Array], Array] | None = None
) -> TileFunction:
    dtype = choose_compute_dtype(kernels.x, kernels.y)
    return kernels.build_reduction(reduction, Encoding(dtype, convert))


def mark_nonzero_entries(values: Array) -> Array:
    return values != 0


def normalize_l1(values: Array) -> Array:
    return values / _sum_rows(values)[:, None]


def normalize_l2(values: Array) -> Array:
    xp, values = get_array_namespace(values), values.astype(np.float64, copy=False)
    squares = xp.einsum("ij,ij->i", values, values)
    if (is_tiny := squares < 1e-200).any():  # their squares may have underflowed
        values = values * xp.where(is_tiny, 2.0**600, 1)[:, None]
        squares = xp.einsum("ij,ij->i", values, values)
    return values * (1 / xp.sqrt(squares))[:, None]


def center_rows(values: Array) -> Array:
    shifted = values.astype(np.float64) - values[:, :1]  # a constant row becomes exactly 0
    return shifted - shifted.mean(axis=1, keepdims=True)


def standardize_rows(values: Array) -> Array:
    return normalize_l2(center_rows(values))


def compute_totals(objects: Objects) -> Array:
    """The float64 row sums of a dense or sparse table."""
    if objects.kind == "sparse":
        return sparse.sum_powers(objects, 1)
    return get_array_namespace(objects.values).concatenate(objects.map_chunks(_sum_rows))


def count_row_nonzeros(objects: Objects) -> Array:
    if objects.kind == "sparse":
        return objects.lengths
    counts = objects.map_chunks(lambda chunk: _sum_rows(chunk != 0))
    return get_array_namespace(objects.values).concatenate(counts)


def _sum_rows(values: Array) -> Array:
    return get_array_namespace(values).einsum("ij->i", values.astype(np.float64, copy=False))
