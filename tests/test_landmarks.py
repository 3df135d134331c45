"""Approximate embeddings from landmarks."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest

import gpu_pe
from tests.spaces import (
    assert_close,
    compute_commonality,
    compute_intervals,
    compute_minkowski,
    make_cityblock,
    make_points,
)


def make_indefinite(n):
    """Squared distances with three positive axes and one negative, none of them below zero."""
    x = make_points(n, 3)
    time = 0.5 * np.sin(x[:, :1])
    return compute_minkowski(x, p=2) ** 2 - compute_minkowski(time) ** 2


@pytest.mark.parametrize("center", [None, 7])
def test_exact_when_the_axes_span_the_data(backend, center):
    squares, options = make_indefinite(150), {"squared": True, "center": center, "backend": backend}
    e, exact = gpu_pe.embed(squares, 6, landmarks=12, **options), gpu_pe.embed(squares, **options)
    assert e.signs.tolist() == [1, 1, 1, -1]
    assert_close(e.eigenvalues, exact.eigenvalues, 1e-9)
    assert_close(e.coordinates, exact.coordinates, 1e-8)
    assert_close(e.explained, exact.explained, 1e-9)
    assert e.landmarks.error < 1e-9
    assert not e.signature.exact


@pytest.mark.parametrize("seed", range(5))
def test_stable_on_indefinite_data_with_an_accurate_error_estimate(seed):
    distances = make_cityblock(600)
    e = gpu_pe.embed(distances, 20, landmarks=80, seed=seed)
    matrix, x = compute_commonality(distances), e.coordinates
    error = np.linalg.norm(x * e.signs @ x.T - matrix) / np.linalg.norm(matrix)
    assert error < 1.7 * gpu_pe.embed(distances, 20).relative_error  # the best that 20 axes can do
    assert e.relative_error == pytest.approx(error, 0.25)
    true_error = np.linalg.norm(compute_intervals(e) - distances**2) / np.linalg.norm(distances**2)
    assert 0.6 < e.landmarks.error / true_error < 1.6
    assert_close(x.T @ x, np.diag(abs(e.eigenvalues)), 1e-12)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_raw_objects_agree_with_their_matrix(backend, dtype):
    x = make_points(120).astype(dtype)
    distances, options = compute_minkowski(x), {"landmarks": 24, "backend": backend}
    e = gpu_pe.embed(x, 5, metric="cityblock", **options)
    stored, precision = gpu_pe.embed(distances, 5, **options), 1e3 * np.finfo(dtype).eps
    assert e.coordinates.dtype == dtype
    assert_close(e.coordinates, stored.coordinates, precision)
    assert_close(e.project(x[:9], backend=backend).coordinates, e.coordinates[:9], precision)
    for rows in distances[:9], distances[:9, stored.landmarks.indices]:
        assert_close(stored.project(rows).coordinates, e.coordinates[:9], precision)


def test_the_landmarks_columns_are_matched_by_their_numbers():
    frame = pd.DataFrame(make_cityblock(40))
    e = gpu_pe.embed(frame, 3, landmarks=8)
    assert_close(e.project(frame[e.landmarks.indices[::-1]]).coordinates, e.coordinates, 1e-11)


def test_a_model_keeps_its_own_copy_of_the_objects():
    x = make_points(30)
    e, first = gpu_pe.embed(x, 3, metric="cityblock"), x[:2].copy()
    x[:] = 0
    assert_close(e.project(first).coordinates, e.coordinates[:2], 1e-12)


def test_an_invalid_entry_is_named_by_its_index_in_the_full_matrix():
    distances = make_cityblock(100)
    indices = gpu_pe.embed(distances, 2, landmarks=8).landmarks.indices
    for row in indices[5], min(set(range(50, 100)) - set(indices)):
        invalid = distances.copy()
        invalid[row, indices[3]] = invalid[indices[3], row] = np.nan
        with pytest.raises(ValueError, match=rf"D\[({row}, {indices[3]}|{indices[3]}, {row})\]"):
            gpu_pe.embed(invalid, 2, landmarks=8)


def test_limits():
    distances = make_cityblock(30)
    assert gpu_pe.embed(distances, 3, landmarks=50).landmarks is None
    assert gpu_pe.embed(np.zeros((30, 30)), 2, landmarks=8).coordinates.shape == (30, 0)
    with pytest.raises(ValueError, match="at most 4 stable axes, not 10"):
        gpu_pe.embed(distances, landmarks=8)
    with pytest.raises(ValueError, match="needs every distance"):
        gpu_pe.embed(distances, 2, landmarks=8, correction="lingoes")


def make_outliers(n=600):
    """Three objects lie far outside the six dimensions that span the others."""
    x = np.pad(np.random.default_rng(0).normal(size=(n, 6)), [(0, 0), (0, 3)])
    x[:3, 6:] = 200 * np.eye(3)
    return compute_minkowski(x, p=2)


def make_dtw(n=600):
    """Noisy pulses of random position, width and height."""
    random, steps = np.random.default_rng(0), np.arange(24)
    center, width, height = random.uniform([[[6]], [[2]], [[4]]], [[[18]], [[7]], [[8]]], (3, n, 1))
    series = height * (abs(steps - center) < width) + random.normal(size=(n, 24))
    return np.asarray(gpu_pe.pairwise_distances(series, metric="dtw"))


def make_heavy_tails(n=600):
    return compute_minkowski(np.random.default_rng(0).standard_t(3, (n, 20)))


def compute_error(squares, distances):
    return np.linalg.norm(squares - distances**2) / np.linalg.norm(distances**2)


@pytest.mark.parametrize("make_distances", [make_dtw, make_heavy_tails])
def test_ten_landmarks_per_axis_approximate_the_exact_embedding(make_distances):
    distances = make_distances()
    exact_error = compute_error(compute_intervals(gpu_pe.embed(distances, 6)), distances)
    for seed in range(8):
        e = gpu_pe.embed(distances, 6, landmarks=60, seed=seed)
        error = compute_error(compute_intervals(e), distances)
        assert error < 1.5 * exact_error
        assert 0.5 < e.landmarks.error / error < 2
        assert compute_error(e.compute_squared_distances(), distances) < 0.7 * error


def test_outliers_become_landmarks():
    distances = make_outliers()
    for seed in range(8):
        e = gpu_pe.embed(distances, 10, landmarks=40, seed=seed)
        assert e.signs.tolist() == [1] * 9
        assert compute_error(compute_intervals(e), distances) < 1e-11


def test_the_error_estimate_includes_outliers_that_the_landmarks_miss():
    distances = make_outliers()
    e = gpu_pe.embed(distances, 10, landmarks=range(3, 43))
    assert e.landmarks.error == pytest.approx(compute_error(compute_intervals(e), distances), 0.1)
    assert min(e.landmarks.error, e.relative_error) > 0.9


@pytest.mark.parametrize("unit", [1, 1e-120, 1e120])
def test_an_axis_far_below_the_largest_is_kept(unit):
    distances = unit * compute_minkowski(make_points(200, 3) * [1, 1e-2, 1e-5], p=2)
    e, exact = gpu_pe.embed(distances, 5, landmarks=30), gpu_pe.embed(distances, 5)
    np.testing.assert_allclose(e.eigenvalues, exact.eigenvalues, 1e-4)


@pytest.mark.parametrize("decades", [2, 5])
def test_half_as_many_axes_as_landmarks_recover_a_graded_spectrum(backend, decades):
    x = np.random.default_rng(0).normal(size=(200, 20)) * np.logspace(0, -decades, 20)
    e = gpu_pe.embed(compute_minkowski(x, p=2), 20, landmarks=40, backend=backend)
    np.testing.assert_allclose(e.eigenvalues, np.linalg.svdvals(x - x.mean(0)) ** 2, 1e-4)


def test_an_outlier_is_recovered_along_an_axis_that_the_landmarks_barely_span():
    x = np.random.default_rng(0).normal(size=(600, 8))
    x[:, -1] *= 1e-3
    x[0, -1] = 200
    distances = compute_minkowski(x, p=2)
    e = gpu_pe.embed(distances, 20, landmarks=range(3, 43))
    assert compute_error(compute_intervals(e), distances) < 1e-8


def test_landmarks_by_index_or_id_keep_their_order():
    distances, indices = make_cityblock(50), [40, 3, 17, 8, 22, 31, 0, 49]
    named = gpu_pe.DistanceMatrix(distances, tuple(f"s{i}" for i in range(50)))
    for landmarks in indices, [f"s{i}" for i in indices]:
        e = gpu_pe.embed(named, 2, landmarks=landmarks)
        assert e.landmarks.indices.tolist() == indices
        assert_close(e.project(distances[:, indices]).coordinates, e.coordinates, 1e-12)
    with pytest.raises(ValueError, match="index 49 more than once"):
        gpu_pe.embed(named, 2, landmarks=[*indices, -1])


def test_a_block_above_the_budget_is_stored_in_a_file(backend):
    n, budget = (20_000, 5e6) if backend == "cpu" else (200, 4e5)
    x, options = make_points(n), {"metric": "cityblock", "landmarks": 64, "backend": backend}
    expected = gpu_pe.embed(x, 2, **options)
    tracemalloc.start()
    e = gpu_pe.embed(x, 2, memory=budget, **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_close(e.coordinates, expected.coordinates, 1e-10)
    assert backend == "cuda" or peak < budget < 8 * n * 64


def test_nearly_all_objects_as_landmarks_give_the_exact_error():
    nearly_all, exact = (
        gpu_pe.embed(make_cityblock(60), 2, landmarks=count) for count in (58, None)
    )
    assert nearly_all.relative_error == pytest.approx(exact.relative_error, 0.1)
