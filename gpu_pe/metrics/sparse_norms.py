"""Norms of the differences between sparse rows, and the row scalings that metrics apply first."""

from dataclasses import replace

import numpy as np

from gpu_pe.arrays import Array, to_host
from gpu_pe.metrics import sparse
from gpu_pe.metrics.base import Overlap, PairKernels, TileFunction
from gpu_pe.metrics.objects import Objects, cache_per_objects
from gpu_pe.threads import split_range

# A result below this fraction of a row's own sum has lost 3 digits to cancellation.
_MIN_RELATIVE_RESULT = 1e-3
_RECOMPUTED_NONZEROS = 1 << 20  # per batch of close pairs


def build_power_sum(kernels: PairKernels, x: Objects, y: Objects, power: int) -> TileFunction:
    """sum |a - b|^power in float64, for power 2, or for power 1 and nonnegative rows.

    The overlap formula cancels for close rows, so those pairs are recomputed from differences.
    """
    xp, backend = kernels.xp, kernels.backend
    compute_overlap = kernels.build_overlap(x, y, Overlap("one", power == 2), np.dtype(np.float64))
    # Close rows have nearly equal sums, so the sum of the row of y stands for both.
    limits = backend.asarray(_MIN_RELATIVE_RESULT * sparse.sum_powers(y, power))
    feature_count = max(x.feature_count, y.feature_count)
    x_matrix, y_matrix = (sparse.to_csr(replace(s, feature_count=feature_count)) for s in (x, y))
    batch_size = _RECOMPUTED_NONZEROS // max(1, x.longest, y.longest)

    def compute_tile(rows: slice, columns: slice) -> Array:
        tile = compute_overlap(rows, columns)
        close_pairs = xp.flatnonzero(tile < limits[columns])
        i, j = np.divmod(to_host(close_pairs), tile.shape[1])
        for batch in split_range(len(i), batch_size):
            a, b = x_matrix[i[batch] + rows.start], y_matrix[j[batch] + columns.start]
            sums = abs(a.astype(np.float64) - b).power(power).sum(axis=1)
            tile.ravel()[close_pairs[batch]] = backend.asarray(sums)
        return tile

    return compute_tile


def build_centered_square_sum(kernels: PairKernels, x: Objects, y: Objects) -> TileFunction:
    """The squared Euclidean distance between the rows after subtracting each row's mean."""
    squared = build_power_sum(kernels, x, y, power=2)
    x_sums, y_sums = (kernels.backend.asarray(sparse.sum_powers(objects, 1)) for objects in (x, y))

    def compute_tile(rows: slice, columns: slice) -> Array:
        correction = (x_sums[rows, None] - y_sums[columns]) ** 2 / x.feature_count
        return kernels.xp.maximum(squared(rows, columns) - correction, 0)

    return compute_tile


@cache_per_objects
def split_signs(objects: Objects) -> Objects:
    """Magnitudes in two columns per feature, one for each sign. L1 distances do not change."""
    nonzeros = sparse.get_nonzeros(objects)
    return replace(
        objects,
        values=abs(nonzeros)[:, None],
        feature_indices=2 * objects.feature_indices + (nonzeros < 0),
        feature_count=2 * objects.feature_count,
    )


@cache_per_objects
def mark_presence(objects: Objects) -> Objects:
    return sparse.replace_nonzeros(objects, np.ones(len(objects.values)))


def mark_empty_rows(objects: Objects) -> np.ndarray:
    """NaN for an empty row, and 0 for any other."""
    return np.where(objects.lengths > 0, 0, np.nan)


@cache_per_objects
def normalize_rows(objects: Objects) -> Objects:
    """Rows of unit length. Dividing by the maximum first keeps the squares from underflowing."""
    maxima = sparse.reduce_rows(np.maximum, objects, abs(sparse.get_nonzeros(objects)))
    objects = sparse.divide_rows(objects, maxima)
    return sparse.divide_rows(objects, np.sqrt(sparse.sum_powers(objects, 2)))


@cache_per_objects
def scale_to_unit_variance(objects: Objects) -> Objects:
    """Rows that would have unit length after centering."""
    objects = normalize_rows(replace(objects))  # the copy's cache is freed with it
    centered_squares = 1 - sparse.sum_powers(objects, 1) ** 2 / objects.feature_count
    return sparse.divide_rows(objects, np.sqrt(centered_squares))
