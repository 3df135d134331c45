"""The tensor-core estimate of the sums within groups, against a float64 loop."""

import numpy as np
import pytest

from gpu_pe.arrays import to_host
from gpu_pe.backends import choose_backend
from gpu_pe.backends.scaling import DistanceScaling
from tests.spaces import make_cityblock


def compute_reference_totals(squares, labels, group_sizes):
    return np.array(
        [(np.triu(squares * (g[:, None] == g), 1).sum(1) / group_sizes[g]).sum() for g in labels.T]
    )


def estimate_totals(backend, values, group_sizes, count, panel_rows):
    """The estimate, its bound and the reference."""
    random, compute_backend = np.random.default_rng(0), choose_backend(backend)
    groups = np.repeat(np.arange(len(group_sizes), dtype=np.int32), group_sizes)
    labels = np.stack([groups, *(random.permutation(groups) for _ in range(count - 1))], 1)
    scaling = DistanceScaling.from_largest(values.max(), False)
    squares, total = scaling.compute_squares(values), 0
    for top in range(0, len(values), panel_rows):
        arrays = map(compute_backend.asarray, (values[top : top + panel_rows], labels))
        estimate, bound = compute_backend.estimate_quadratic_forms(
            *arrays, group_sizes, scaling, squares.max(), top
        )
        total = total + to_host(estimate)
    return total, bound, compute_reference_totals(squares, labels, group_sizes)


@pytest.mark.parametrize(
    ("group_sizes", "count", "panel_rows", "dtype"),
    [([1, 2], 1, 3, np.float64), ([60, 2, 91], 67, 153, np.float32), ([70, 67], 5, 83, np.float64)],
)
def test_the_estimate_is_within_its_bound(backend, group_sizes, count, panel_rows, dtype):
    values = make_cityblock(sum(group_sizes)).astype(dtype)
    estimate, bound, expected = estimate_totals(
        backend, values, np.array(group_sizes), count, panel_rows
    )
    assert bound < 3e-3
    assert abs(estimate - expected).max() <= bound + 1e-12


def test_repeated_distances_do_not_bias_the_estimate(backend):
    """Rounding to the nearest level would make the same error in nearly every entry."""
    values = np.sqrt(100.49 / 2047) * (1 - np.eye(200))
    values[0, 1] = values[1, 0] = 1
    estimate, bound, expected = estimate_totals(backend, values, np.array([100, 100]), 3, 200)
    assert abs(estimate - expected).max() <= bound + 1e-12
