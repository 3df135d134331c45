"""PERMANOVA (Anderson 2001): tests of the groups' centroids, or of a formula's terms."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, Unpack, overload

import numpy as np

from gpu_pe.analysis.design import Anova, Design
from gpu_pe.analysis.formula import Term, build_indicators
from gpu_pe.analysis.groups import GroupTest, GroupTestContext
from gpu_pe.analysis.linear_model import build_linear_model, run_model_test
from gpu_pe.analysis.models import ModelContext, ModelTest
from gpu_pe.analysis.permutations import PermutationScheme, compute_p_values
from gpu_pe.arrays import Array, to_host
from gpu_pe.backends import Backend
from gpu_pe.backends.scaling import DistanceScaling
from gpu_pe.errors import InputError
from gpu_pe.geometry.affine_products import map_panels
from gpu_pe.sources.input import SourceOptions, as_input


@dataclass(frozen=True, eq=False)
class Permanova(GroupTest):
    """A ``GroupTest`` whose statistic is the pseudo-F.

    Where the space is not Euclidean, ``between`` can be negative, and so can F and R².
    ``between + within`` is the sum of all squared distances over 2n.
    """


@overload
def permanova(distances: Any, *, formula: str, data: Any, **options: Any) -> ModelTest: ...
@overload
def permanova(
    distances: Any, groups: Any, permutations: Any = 999, **options: Any
) -> Permanova: ...
def permanova(  # type: ignore[misc]
    distances: Any,
    groups: Any = None,
    permutations: Any = 999,
    *,
    formula: str | None = None,
    data: Any = None,
    by: Literal["terms", "margin"] = "terms",
    strata: Any = None,
    subjects: Any = None,
    pairwise: bool = False,
    seed: int = 0,
    **options: Unpack[SourceOptions],
) -> Permanova | ModelTest:
    """Test whether the centroids of ``groups`` differ, or test the terms of ``formula``.

    Parameters
    ----------
    distances : (n, n) array
        Plain distances, unless ``squared=True``.
    groups : (n,) labels
        A dictionary or a pandas series is joined by ID, if the distances have IDs.
    permutations : int or (count, n) array of indices
        A row p of an array tests ``distances[p][:, p]`` against the unchanged design.
    formula : str
        Such as "age + site * diet". A numeric column is a covariate, and any other a factor.
    data : data frame, or dictionary of columns
        The formula's columns, each joined as ``groups`` is.
    by : "terms" or "margin"
        Test each term after those before it, or after all others if it is in no interaction.
    strata : (n,) labels or the name of a column of ``data``, optional
        Permute only within each of these blocks. The statistic stays the same.
    subjects : the same, optional
        Permute these blocks whole. The groups or terms must be constant within each.
    pairwise : bool
        Also test every pair of groups, with Holm's correction.
    seed : int
        Gives the same permutations on every backend.

    Examples
    --------
    >>> x = np.array([0, 1, 2, 6, 7, 8])
    >>> result = permanova(abs(x[:, None] - x), list("aaabbb"))
    >>> round(result.statistic, 9), round(result.p_value, 1)
    (54.0, 0.1)
    """
    if (groups is None) == (formula is None) or (formula is None and data is not None):
        raise InputError("pass either groups, or formula and data")
    input_matrix = as_input(distances, **options)
    if formula is None:
        return run_permanova(
            GroupTestContext(input_matrix, groups, permutations, strata, pairwise, seed, subjects)
        )
    if pairwise:
        raise InputError("pairwise tests compare groups, so they cannot be combined with a formula")
    arguments = formula, data, None, by, permutations, strata, subjects, seed
    return ModelTest(**ModelContext(input_matrix, *arguments).run_test("PERMANOVA"))


def run_permanova(context: GroupTestContext) -> Permanova:
    test = _test_centroids if context.open_design().subjects is None else _test_between_subjects
    return Permanova(**context.run_test("PERMANOVA", test))


def _test_between_subjects(
    design: Design, scheme: PermutationScheme, advance: Callable[[int], None]
) -> Anova:
    """Exchanging subjects changes the groups' sizes, so each permutation refits a linear model."""
    columns = build_indicators(design.groups)
    term = Term("groups", frozenset(), list(map(str, range(len(design.sizes)))), columns)
    model = build_linear_model([term], [], "terms")
    scheme = replace(scheme, max_batch_size=max(2, scheme.max_batch_size // len(model.basis)))
    indices = np.arange(len(columns))
    batches = scheme.iterate_batches(design.source.backend, indices, design.strata, design.subjects)
    product = None
    if design.first_product is not None:  # the basis is constant within each group
        product = design.group_sums @ model.design_basis.T[columns.argmax(0)]
    sums, within, p_values = run_model_test(design, model, batches, True, advance, product)
    return Anova(float(sums[0]), within, float(p_values[0]), design.degrees_of_freedom)


def _test_centroids(
    design: Design, scheme: PermutationScheme, advance: Callable[[int], None]
) -> Anova:
    """Permutations are ranked by R², which increases with F and stays finite."""
    source, sizes, total = design.source, design.sizes, design.total or math.inf
    observed_within = math.nan

    def compute_r_squared(batch: Array) -> tuple[np.ndarray, np.ndarray]:
        nonlocal observed_within
        if batch.shape[1] == 1 and design.first_product is not None:  # the observed labels alone
            own_means = (design.group_sums / sizes)[np.arange(len(batch)), design.groups]
            within = own_means.sum(keepdims=True) / 2
        else:
            within = design.compute_within_squares(batch, sizes)
        observed_within, r_squared = float(within[0]), 1 - within / total
        return r_squared, design.compute_tie_tolerance(r_squared)

    def estimate_r_squared(batch: Array) -> tuple[np.ndarray, np.ndarray]:
        panels = map_panels(
            source, _estimate_panel, batch, sizes, design.scaling, design.max_square
        )
        sums, bounds = zip(*panels, strict=True)
        r_squared, error = 1 - np.sum(sums, axis=0) / total, max(bounds) / total
        low, high = (design.compute_tie_tolerance(r_squared + end) for end in (-error, error))
        return r_squared, error + low + high

    is_fast = source.backend.has_fast_quadratic_forms(source.shape[0], len(sizes))
    batches = scheme.iterate_batches(source.backend, design.groups, design.strata)
    estimate = estimate_r_squared if is_fast else None
    p_value = float(compute_p_values(batches, compute_r_squared, advance, estimate))
    between = design.total - observed_within
    return Anova(between, observed_within, p_value, design.degrees_of_freedom)


def _estimate_panel(
    backend: Backend,
    panel: Array,
    rows: slice,
    batch: Array,
    sizes: np.ndarray,
    scaling: DistanceScaling,
    max_square: float,
) -> tuple[np.ndarray, float]:
    batch = backend.asarray(batch)
    sums, bound = backend.estimate_quadratic_forms(
        panel, batch, sizes, scaling, max_square, rows.start
    )
    return to_host(sums), bound
