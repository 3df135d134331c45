"""PERMDISP (Anderson 2006): do the groups' dispersions differ?

F is that of the distances to the centroids. Permuting their labels, or their residuals, gives a
wrong null distribution when the groups differ in location or in size. So the p-value permutes the
objects after each group is translated to a common centre, and compares the groups' variances by
their jackknife pseudo-values, which are unbiased in a group of any size. About spatial
medians, it compares the F of the distances to each permutation's own medians.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self, Unpack

import numpy as np

from gpu_pe.analysis.design import Anova, Design
from gpu_pe.analysis.formula import build_indicators
from gpu_pe.analysis.groups import GroupTest, GroupTestContext
from gpu_pe.analysis.medians import compute_coordinates, compute_median_squares
from gpu_pe.analysis.permutations import PermutationScheme, compute_p_values
from gpu_pe.arrays import Array, get_epsilon, to_host
from gpu_pe.backends import Backend
from gpu_pe.backends.scaling import DistanceScaling
from gpu_pe.errors import InputError
from gpu_pe.geometry.affine_products import concatenate_panels
from gpu_pe.sources.input import SourceOptions, as_input
from gpu_pe.threads import parallel_map, split_range

_CHUNK_ENTRIES = 1 << 15  # of a panel, whose temporary arrays then stay in a CPU's cache
_BYTES_PER_COEFFICIENT = 64  # for each object and group: the weights, products and offsets
_MIN_RESIDUAL_GROUP_SIZE = 8  # in a smaller group, the medians of permuted residuals are biased
_MEDIAN_TOLERANCE, _MAX_MEDIAN_STEPS = 1e-5, 500  # of a permutation


@dataclass(frozen=True, eq=False)
class Permdisp(GroupTest):
    """A ``GroupTest`` whose statistic is the F of the objects' distances to their centres.

    Attributes
    ----------
    center : str
        "centroid" or "median".
    squared_distances : (n,) float64 array
        From each object to its own group's centre, with their signs.
    n_negative : int
        The number of those that are negative beyond rounding. F takes their distance as 0.
    dispersions : tuple of float
        The mean distance in each group, in the order of ``groups``.
    excluded_groups : tuple
        The groups of one object, which have no dispersion. They count in F but not in the p-value,
        which is NaN if fewer than two groups remain.
    """

    center: str
    squared_distances: Array
    n_negative: int
    dispersions: tuple[float, ...]
    excluded_groups: tuple[Any, ...]


def permdisp(
    distances: Any,
    groups: Any,
    permutations: Any = 999,
    *,
    center: Literal["centroid", "median"] = "centroid",
    strata: Any = None,
    pairwise: bool = False,
    seed: int = 0,
    **options: Unpack[SourceOptions],
) -> Permdisp:
    """Test whether groups differ in their dispersion about their own centres.

    Every axis counts, with its sign. The p-value allows for groups that differ in location and in
    size. ``center="median"`` takes spatial medians, which need all n eigenvectors. The other
    arguments are those of ``permanova``.

    Examples
    --------
    >>> x = np.array([-1, 0, 1, 7, 10, 13])
    >>> result = permdisp(abs(x[:, None] - x), list("aaabbb"))
    >>> round(result.statistic, 9), result.squared_distances.round(9).tolist()
    (1.6, [1.0, 0.0, 1.0, 9.0, 0.0, 9.0])
    """
    input_matrix = as_input(distances, **options)
    if center not in ("centroid", "median"):
        raise InputError(f"center must be 'centroid' or 'median', not {center!r}")
    arguments = groups, permutations, strata, pairwise, seed
    return run_permdisp(GroupTestContext(input_matrix, *arguments, center=center))


def run_permdisp(context: GroupTestContext) -> Permdisp:
    design, unit = context.open_design(), context.distances.unit
    center = context.center or "centroid"
    fit_centers = _fit_medians if center == "median" else _fit_centroids
    observed = fit_centers(design)

    def test_dispersions(
        subset: Design, scheme: PermutationScheme, advance: Callable[[int], None]
    ) -> Anova:
        fit = observed if subset is design else fit_centers(subset)
        is_testable = scheme.count and np.count_nonzero(subset.sizes > 1) > 1
        p_value = fit.compute_p_value(scheme, advance) if is_testable else math.nan
        sums = _analyze_lengths(subset, subset.sizes, subset.groups[:, None], fit.lengths[:, None])
        return Anova(sums[0].item(), sums[1].item(), p_value, subset.degrees_of_freedom)

    dispersions = np.bincount(design.groups, observed.lengths) / design.sizes * unit**0.5
    return Permdisp(
        **context.run_test("PERMDISP", test_dispersions),
        center=center,
        squared_distances=context.distances.convert_output(observed.squares * unit),
        n_negative=observed.negative_count,
        dispersions=tuple(dispersions.tolist()),
        excluded_groups=tuple(context.names[code] for code in np.flatnonzero(design.sizes == 1)),
    )


class _ResidualTransform(NamedTuple):
    """Converts S to the squared distances between the residual vectors, a panel at a time.

    With g and h the groups of objects i and j, the result is
    ``factors[g, h] * S[i, j] + offsets[h, i] + offsets[g, j]``. Within a group it is S itself.
    """

    scaling: DistanceScaling
    """That of the result."""
    groups: Array
    factors: Array
    offsets: Array


class _CenterFit(NamedTuple):
    squares: np.ndarray
    """(n,): each object's signed squared distance to its centre."""
    lengths: np.ndarray
    """Their roots, or 0 where they are not positive beyond rounding."""
    negative_count: int
    compute_p_value: Callable[[PermutationScheme, Callable[[int], None]], float]

    @classmethod
    def from_squares(
        cls, design: Design, squares: np.ndarray, variances: np.ndarray, test: Callable
    ) -> Self:
        noise = variances * _get_relative_error(design)
        lengths = np.sqrt(np.where(squares > noise, squares, 0))
        return cls(squares, lengths, int((squares < -noise).sum()), test)


def _fit_centroids(design: Design) -> _CenterFit:
    groups, sizes, backend = design.groups, design.sizes, design.source.backend
    byte_count = _BYTES_PER_COEFFICIENT * len(groups) * len(sizes)
    backend.check_memory(byte_count, f"PERMDISP of {len(sizes):,} groups", "use fewer groups")
    indices = np.arange(len(groups))
    factors, terms = (_fit_within_strata if design.is_stratified else _fit_group_means)(design)
    offsets = np.ascontiguousarray(terms[indices, groups] - terms.T)
    scaling = DistanceScaling.from_largest(factors.max() + 2 * abs(offsets).max(), True)
    transform = _ResidualTransform(scaling, *map(backend.asarray, (groups, factors, offsets)))
    row_means = design.group_sums[indices, groups] / sizes[groups]
    variances = (np.bincount(groups, row_means) / (2 * sizes))[groups]
    test = functools.partial(_test_variances, design, transform)
    return _CenterFit.from_squares(design, row_means - variances, variances, test)


def _fit_medians(design: Design) -> _CenterFit:
    backend, groups, coordinates = design.source.backend, design.groups, compute_coordinates(design)
    indicators = build_indicators(groups)
    residuals = _subtract_effects(design, coordinates, indicators / design.sizes)
    labels = backend.asarray(groups[:, None])
    # At worst, where a median is about to leave an object, the error falls as 1 / steps.
    squares = compute_median_squares(backend.xp, residuals, labels, 1e-9, 100_000)[:, 0]
    variances = (abs(squares) @ indicators / design.sizes)[groups]
    test = functools.partial(_test_medians, design, coordinates)
    return _CenterFit.from_squares(design, squares, variances, test)


def _subtract_effects(
    design: Design, coordinates: tuple[Array, ...], weights: np.ndarray
) -> tuple[Array, ...]:
    """Each object less its group's effect, the sum of all objects under a column of ``weights``."""
    weights, groups = map(design.source.backend.asarray, (weights, design.groups))
    return tuple(points - (weights.T @ points)[groups] for points in coordinates)


def _test_medians(
    design: Design,
    coordinates: tuple[Array, ...],
    scheme: PermutationScheme,
    advance: Callable[[int], None],
) -> float:
    """Permutations of the residual vectors are ranked by the R² of the distances to new medians.

    With a small group the objects themselves are permuted too, and the larger p-value counts.
    """
    backend, groups, sizes = design.source.backend, design.groups, design.sizes
    corrections, tested_sizes = np.sqrt(sizes / (sizes - 1).clip(1)), sizes * (sizes > 1)

    def run_test(points: tuple[Array, ...], is_corrected: bool, advance: Callable) -> float:
        def compute_r_squared(batch: Array) -> tuple[np.ndarray, np.ndarray]:
            limits, labels = (_MEDIAN_TOLERANCE, _MAX_MEDIAN_STEPS), to_host(batch)
            squares = compute_median_squares(backend.xp, points, batch, *limits)
            lengths = np.sqrt(squares.clip(0)) * corrections[labels]
            if is_corrected:  # the observed groups' residuals have the correction already
                first_members = np.unique(groups, return_index=True)[1][groups]
                lengths[:, (labels == labels[first_members]).all(0)] /= corrections[groups, None]
            between, within = _analyze_lengths(design, tested_sizes, labels, lengths)
            r_squared = between / np.where(between + within > 0, between + within, np.inf)
            return r_squared, _MEDIAN_TOLERANCE * r_squared

        batches = scheme.iterate_batches(backend, groups, design.dispersion_strata)
        return float(compute_p_values(batches, compute_r_squared, advance))

    if design.is_stratified:
        residuals = _subtract_effects(design, coordinates, np.matmul(*design.compute_contrasts()))
        p_value = run_test(residuals, False, advance)
    else:
        residuals = _subtract_effects(design, coordinates, build_indicators(groups) / sizes)
        factors = backend.asarray(corrections[groups, None])
        p_value = run_test(tuple(points * factors for points in residuals), True, advance)
    if sizes[sizes > 1].min() < _MIN_RESIDUAL_GROUP_SIZE:
        return max(p_value, run_test(coordinates, False, lambda count: None))
    return p_value


def _fit_group_means(design: Design) -> tuple[np.ndarray, np.ndarray]:
    """The factors, and the (n, groups) terms whose differences are the offsets.

    Residuals from a fitted centroid are too short, so they get Bessel's correction.
    """
    groups, sizes, sums = design.groups, design.sizes, design.group_sums
    corrections = np.sqrt(sizes / (sizes - 1).clip(1))
    factors = np.outer(corrections, corrections)
    means = build_indicators(groups).T @ sums / sizes[:, None]
    terms = (sums - means[groups] / 2) / sizes * factors[groups]
    np.fill_diagonal(factors, 1)
    return factors, terms


def _fit_within_strata(design: Design) -> tuple[np.ndarray, np.ndarray]:
    """As ``_fit_group_means``, for the groups' effects within strata. Those of the strata stay.

    The fit shortens each squared distance between groups by a known multiple of the residual
    variance, which is added back.
    """
    groups, strata = design.groups, design.dispersion_strata.astype(np.int32)
    contrasts, covariance = design.compute_contrasts()
    weights, products = contrasts @ covariance, design.column_products[:, len(covariance) :]
    within_strata = design.compute_within_squares(strata[:, None], np.bincount(strata))[0]
    residual_df = len(groups) - int(strata.max()) - 1 - round(np.vdot(contrasts, weights))
    variance = (within_strata + np.vdot(contrasts, products) / 2) / max(residual_df, 1)
    terms = products - (weights.T @ products)[groups] / 2
    terms += variance * (2 * weights + covariance.diagonal() / 2 - covariance[groups])
    return np.ones(covariance.shape), terms


def _get_relative_error(design: Design) -> float:
    return 4 * design.input_epsilon + (len(design.groups) + 64) * get_epsilon(np.float64)


def _compute_group_moments(xp: Any, labels: Array, values: Array, sizes: np.ndarray) -> np.ndarray:
    """(2, groups, count), on the host: the means and squared deviations of (n, count) values."""
    count, values = labels.shape[1], values.ravel()
    cells = (labels * np.int64(count) + xp.arange(count)).ravel()
    means = xp.bincount(cells, values) / xp.asarray(sizes.repeat(count))
    deviations = means.take(cells)
    deviations -= values
    deviations *= deviations
    return to_host(xp.stack([means, xp.bincount(cells, deviations)])).reshape(2, -1, count)


def _analyze_lengths(
    design: Design, tested_sizes: np.ndarray, labels: np.ndarray, lengths: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The sums of squares between and within groups, for each column of labels and lengths."""
    means, deviations = _compute_group_moments(np, labels, lengths, design.sizes)
    return _compute_sums_of_squares(design, tested_sizes, means, deviations.sum(0))[:2]


def _compute_sums_of_squares(
    design: Design, sizes: np.ndarray, means: np.ndarray, within: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Between groups, within groups, and about zero. A sum that rounding explains becomes 0."""
    between = sizes @ (means - sizes @ means / sizes.sum()) ** 2
    uncentered = sizes @ means**2 + within
    noise = _get_relative_error(design) ** 2 * uncentered
    return between * (between > noise), within * (within > noise), uncentered


def _test_variances(
    design: Design,
    transform: _ResidualTransform,
    scheme: PermutationScheme,
    advance: Callable[[int], None],
) -> float:
    """Permutations are ranked by the R² of the jackknife pseudo-values of the groups' variances.

    In a group of m objects whose rows of S add up to r, the variance is mean(r) / (2 (m - 1)), and
    a pseudo-value differs from it by (r - mean(r)) / (m - 2).
    """
    backend, sizes = design.source.backend, design.sizes

    def compute_r_squared(batch: Array) -> tuple[np.ndarray, np.ndarray]:
        panels = design.source.map_rows(_sum_residual_panel, batch, design.scaling, transform)
        sums = concatenate_panels(panels, backend, axis=0)
        means, deviations = _compute_group_moments(backend.xp, batch, sums, sizes)
        variances = means / np.maximum(2 * sizes - 2, 1)[:, None]
        within = (sizes > 2) / np.maximum(sizes - 2, 1) ** 2 @ deviations
        between, within, uncentered = _compute_sums_of_squares(
            design, sizes * (sizes > 1), variances, within
        )
        total = np.where(between + within > 0, between + within, np.inf)
        # Rounding is relative to the pseudo-values, so it grows as their spread shrinks.
        amplification = np.sqrt(uncentered / total) / 2
        return between / total, design.compute_tie_tolerance(between / total) * amplification

    batches = scheme.iterate_batches(backend, design.groups, design.dispersion_strata)
    return float(compute_p_values(batches, compute_r_squared, advance))


def _sum_residual_panel(
    backend: Backend,
    panel: Array,
    rows: slice,
    batch: Array,
    scaling: DistanceScaling,
    transform: _ResidualTransform,
) -> Array:
    """``compute_within_sums`` of the squared distances between the residual vectors."""
    groups, factors, offsets = map(backend.asarray, transform[1:])
    squares, factors = backend.xp.empty(panel.shape), factors.take(groups, axis=1)

    def transform_chunk(chunk: slice) -> None:
        own_groups = groups[rows][chunk]
        result = scaling.compute_squares(panel[chunk], squares[chunk].ravel())
        result *= factors[own_groups]
        result += offsets[:, rows][:, chunk].T.take(groups, axis=1)
        result += offsets[own_groups]

    height = _CHUNK_ENTRIES // len(groups) if backend.name == "cpu" else len(panel)
    parallel_map(transform_chunk, split_range(len(panel), height))
    batch = backend.asarray(batch)
    return backend.compute_within_sums(squares, batch, transform.scaling, rows.start)
