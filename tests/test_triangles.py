import itertools
import math

import numpy as np
import pytest

from gpu_pe.analysis.diagnosis import diagnose
from gpu_pe.arrays import to_host
from gpu_pe.backends import choose_backend
from gpu_pe.sources.distance_matrix import DistanceMatrix
from tests.spaces import BENT, LINE, compute_minkowski, make_points


def compute_excesses(d):
    """The excess of every triple that has one."""
    triples = itertools.combinations(range(len(d)), 3)
    sides = (sorted([d[i, j], d[i, k], d[j, k]]) for i, j, k in triples)
    return [c - a - b for a, b, c in sides if c > a + b]


def make_random_integers(n, seed):
    upper = np.triu(np.random.default_rng(seed).integers(0, 50, (n, n)), 1)
    return upper + upper.T


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("m", "p", "n"), [(1, 1, 1), (5, 67, 33), (64, 150, 151), (65, 3, 401), (17, 70, 419)]
)
def test_the_operation_counts_and_minimises(backend, dtype, m, p, n):
    random, compute_backend = np.random.default_rng(n), choose_backend(backend)
    left, right = random.random((m, n + 3), dtype), random.random((p, n), dtype)
    limits = random.random((m, p), dtype)
    limits[0, 0] = left[0, 0] + right[0, 0]  # a tie is not below
    count, path_lengths = compute_backend.count_triangle_violations(
        compute_backend.asarray(left)[:, :n],
        compute_backend.asarray(right),
        compute_backend.asarray(limits),
    )
    sums = left[:, None, :n] + right
    assert count == (sums < limits[..., None]).sum()
    np.testing.assert_array_equal(to_host(path_lengths), sums.min(2))


@pytest.mark.parametrize(("n", "dtype"), [(3, np.int64), (12, np.int8), (70, np.float32)])
@pytest.mark.parametrize("squared", [False, True])
def test_counts_and_the_worst_triple_match_plain_loops(backend, n, dtype, squared):
    d = make_random_integers(n, seed=n)
    values = d**2 if squared else d.astype(dtype)
    triangles, excesses = (
        diagnose(values, squared=squared, backend=backend).triangles,
        compute_excesses(d),
    )
    assert (triangles.violations, triangles.triples) == (len(excesses), math.comb(n, 3))
    if excesses:
        i, via, j, *sides = triangles.worst
        assert sides == [d[i, j], d[i, via], d[via, j]]
        assert triangles.worst.excess == max(excesses)


def test_one_increased_distance_is_detected_by_the_compiled_loop():
    x = np.arange(523.0)
    d = abs(x[:, None] - x)
    d[100, 522] = d[522, 100] = 423
    triangles = diagnose(d).triangles
    assert (triangles.violations, triangles.worst.first, triangles.worst.last) == (421, 100, 522)


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_no_tolerance_is_absolute(backend, scale, dtype):
    non_metric, line = (np.array(d, dtype) * dtype(scale) for d in (BENT, LINE))
    assert diagnose(non_metric, backend=backend).triangles.worst.excess == pytest.approx(
        scale, 1e-5, 0
    )
    assert diagnose(line, backend=backend).is_metric is True


def test_a_violation_is_detected_despite_an_outlier(backend):
    d = np.full((4, 4), 1e9, np.float32)
    d[:3, :3], d[3, 3] = BENT, 0
    assert diagnose(d, backend=backend).triangles.worst[:3] == (0, 1, 2)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_floating_point_causes_no_violation_on_a_line(backend, dtype):
    assert (
        diagnose(compute_minkowski(make_points(60, 1)).astype(dtype), backend=backend).is_metric
        is True
    )


@pytest.mark.parametrize("squared", [False, True])
def test_decimals_cause_no_violation_on_a_line(backend, squared):
    rounded = np.round(compute_minkowski(make_points(60, 1)) ** (1 + squared), 3)
    options = {"squared": squared, "backend": backend}
    assert diagnose(rounded, **options).is_metric is False
    assert diagnose(DistanceMatrix(rounded, rounding=1e-3), **options).is_metric is True


@pytest.mark.parametrize(("long_side", "is_metric"), [(2.001, True), (2.002, False)])
def test_the_tolerance_is_one_and_a_half_steps(long_side, is_metric):
    d = DistanceMatrix(np.array([[0, 1, long_side], [1, 0, 1], [long_side, 1, 0]]), rounding=1e-3)
    assert diagnose(d).is_metric is is_metric
