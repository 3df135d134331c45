"""Truncated searches equal the dense solver's result, also where block Lanczos alone cannot."""

import numpy as np
import pytest
from scipy.spatial.distance import pdist, squareform

import gpu_pe
from tests.conftest import skip_if_emulated
from tests.spaces import assert_close, compute_commonality, make_cityblock, select_largest


def compute_distances(x, metric="euclidean"):
    return squareform(pdist(x, metric))


def make_graded(seed=0, n=600, rank=300, smallest=1e-3):
    x = np.random.default_rng(seed).normal(size=(n, rank))
    return compute_distances(x * np.geomspace(1, smallest, rank))


def stretch_pair(distances, factor):
    distances[0, 1] = distances[1, 0] = distances[0, 1] * factor
    return distances


def make_outlier(seed=0, n=600, factor=1000):
    x = np.random.default_rng(seed).normal(size=(n, 8))
    x[0] *= factor
    return compute_distances(x, "cityblock").astype(np.float32)


def compute_spectrum(distances):
    """The ascending float64 eigenvalues, and the zero tolerance."""
    epsilon, distances = np.finfo(distances.dtype).eps, distances.astype(float)
    epsilon = float(epsilon) + len(distances) ** 0.5 / 4 * np.finfo(float).eps
    return np.linalg.eigvalsh(compute_commonality(distances)), epsilon * np.linalg.norm(
        distances**2
    )


def assert_least_constant(distances, correction, constant):
    """The constant leaves no negative eigenvalue, and one that is 1% smaller does."""
    tolerance, d = compute_spectrum(distances)[1], distances.astype(float)

    def compute_lowest(c):
        corrected = np.sqrt(d**2 + 2 * c) if correction == "lingoes" else d + c
        np.fill_diagonal(corrected, 0)
        return compute_spectrum(corrected)

    values, arithmetic_error = compute_lowest(constant)
    assert values[0] > -tolerance - arithmetic_error - 1e-5 * constant
    if constant:
        values, arithmetic_error = compute_lowest(0.99 * constant)
        assert values[0] < -arithmetic_error


def assert_dense_axes(distances, k, select, backend):
    values, tolerance = compute_spectrum(distances)
    priorities = values if select == "positive" else abs(values)
    expected = np.sort(priorities)[::-1][:k]
    actual = abs(gpu_pe.embed(distances, k, select=select, backend=backend).eigenvalues)
    assert (expected > 1.1 * tolerance).sum() <= len(actual) <= (expected > 0.9 * tolerance).sum()
    np.testing.assert_allclose(actual, expected[: len(actual)], 0.01)


@pytest.mark.parametrize(
    ("make_distances", "constants"),
    [
        (lambda: stretch_pair(make_graded(), 1.0001), {"lingoes": 0.00258, "cailliez": 0.00083}),
        (lambda: make_graded().round(3), {"lingoes": 0.0753, "cailliez": 0.0237}),
    ],
    ids=["stretched", "rounded"],
)
def test_a_small_constant_next_to_small_positive_axes(backend, make_distances, constants):
    skip_if_emulated(backend)
    for correction, expected in constants.items():
        e = gpu_pe.embed(make_distances(), 2, correction=correction, backend=backend)
        assert e.correction.constant == pytest.approx(expected, 0.006)


def test_a_small_cailliez_constant_in_float32(backend):
    skip_if_emulated(backend)
    x = np.random.default_rng(0).normal(size=(600, 20)) * np.r_[1, np.geomspace(1, 0.01, 19)]
    distances = stretch_pair(compute_distances(x), 1.001).astype(np.float32)
    e = gpu_pe.embed(distances, 2, correction="cailliez", backend=backend)
    assert e.correction.constant == pytest.approx(0.00774208, 1e-5)  # compute_cailliez_constant


def compute_cailliez_constant(distances):
    """The largest real eigenvalue of Cailliez's block matrix, in float64."""
    d, n = distances.astype(float), len(distances)
    blocks = [
        [np.zeros((n, n)), 2 * compute_commonality(d)],
        [-np.eye(n), -4 * compute_commonality(np.sqrt(d))],
    ]
    return np.linalg.eigvals(np.block(blocks)).real.max()


@pytest.mark.parametrize(("n", "seed"), [(100, 0), (100, 1), (200, 2), (410, 3)])
def test_a_cailliez_constant_near_the_float32_tolerance(backend, n, seed):
    skip_if_emulated(backend, n > 100)
    distances = make_graded(seed, n, 3, 0.02).round(5).astype(np.float32)
    e = gpu_pe.embed(distances, 2, correction="cailliez", backend=backend)
    assert e.coordinates.dtype == np.float32
    assert e.correction.constant == pytest.approx(compute_cailliez_constant(distances), 1e-3)


def test_rounded_asymmetry_does_not_inflate_a_cailliez_constant():
    distances = make_cityblock(30)
    expected = compute_cailliez_constant(distances)
    asymmetric = distances + 1e-6 * np.triu(np.ones((30, 30)), 1)
    for values in asymmetric, asymmetric.T.copy():
        e = gpu_pe.embed(gpu_pe.DistanceMatrix(values, rounding=1e-6), correction="cailliez")
        assert e.correction.constant == pytest.approx(expected, 1e-4)


@pytest.mark.parametrize("select", ["positive", "magnitude"])
@pytest.mark.parametrize(("n", "k"), [(270, 12), (600, 30), (1100, 30)])
def test_no_axis_is_dropped_with_a_float32_outlier(backend, select, n, k):
    skip_if_emulated(backend, n > 270)
    assert_dense_axes(make_outlier(n=n), k, select, backend)


@pytest.mark.parametrize("seed", [*range(12), 77, 86])
def test_random_nearly_euclidean_distances(backend, seed):
    skip_if_emulated(backend)
    random = np.random.default_rng(seed)
    rank, smallest = random.choice([3, 12, 40, 200]), 10 ** random.uniform(-4, 0)
    distances = make_graded(seed, 520, rank, smallest)
    distances = [
        lambda: stretch_pair(distances, 1 + 10 ** random.uniform(-6, -1)),
        lambda: distances.round(random.integers(2, 7)),
        lambda: distances ** (1 + 10 ** random.uniform(-5, -1)),
        lambda: make_outlier(seed, 520, 10 ** random.uniform(2, 4)),
    ][seed % 4]().astype(np.float32 if seed % 3 else np.float64)
    for select in "positive", "magnitude":
        assert_dense_axes(distances, int(random.integers(4, 30)), select, backend)
    for correction in "lingoes", "cailliez":
        e = gpu_pe.embed(distances, 2, correction=correction, backend=backend)
        assert_least_constant(distances, correction, e.correction.constant)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("options", [{"select": "positive"}, {"correction": "lingoes"}])
@pytest.mark.parametrize("is_euclidean", [False, True])
def test_separated_eigenvalues_need_no_fallback(monkeypatch, dtype, options, is_euclidean):
    monkeypatch.delattr("gpu_pe.solvers.dense.find_eigenpairs")
    monkeypatch.delattr("gpu_pe.geometry.commonality.CenteredOperator.to_float64")
    distances = make_graded(n=1100, rank=5, smallest=0.1) if is_euclidean else make_cityblock(1100)
    assert gpu_pe.embed(distances.astype(dtype), 16, backend="cpu", **options).passes < 40


@pytest.mark.parametrize("correction", ["lingoes", "cailliez"])
def test_a_cholesky_test_confirms_euclidean_distances(backend, monkeypatch, correction):
    skip_if_emulated(backend)
    monkeypatch.delattr("gpu_pe.solvers.dense.find_eigenpairs")
    e = gpu_pe.embed(make_graded(), 2, correction=correction, backend=backend)
    assert e.correction.constant == 0


def test_correction_falls_back_to_the_dense_solver(backend, monkeypatch):
    monkeypatch.setattr("gpu_pe.solvers.krylov.MAX_PASSES", 0)
    monkeypatch.setattr("gpu_pe.geometry.corrections._DENSE_ORDER", {"lingoes": 0})
    distances = stretch_pair(make_graded(n=260, rank=100), 1.0001)
    e = gpu_pe.embed(distances, 2, correction="lingoes", backend=backend)
    assert e.correction.constant == pytest.approx(-compute_spectrum(distances)[0][0])


def test_a_cluster_runs_the_float64_search_and_the_projection():
    from tests.test_cluster import start_local_cluster  # skips without Dask

    distances = make_outlier(n=1030)
    with start_local_cluster(1) as client:
        e = gpu_pe.embed(distances, 4, client=client, backend="cpu")
        projection = e.project(distances[:50], client=client, backend="cpu")
    expected = select_largest(compute_spectrum(distances)[0], 4)
    np.testing.assert_allclose(e.eigenvalues, expected, 1e-4)
    assert_close(projection.coordinates, e.project(distances[:50]).coordinates, 1e-5)


def test_an_unverified_constant_is_an_error(monkeypatch):
    monkeypatch.setattr("gpu_pe.solvers.krylov.MAX_PASSES", 100)
    distances = stretch_pair(make_graded(), 1.0001)
    with pytest.raises(gpu_pe.ConvergenceError, match=r"dense solver needs 14.*correction='clip'"):
        gpu_pe.embed(distances, 2, correction="lingoes", memory="10MB", backend="cpu")


def test_the_diagnosis_fallback_does_not_exceed_the_memory_budget(monkeypatch):
    monkeypatch.setattr("gpu_pe.solvers.krylov.MAX_PASSES", -64)  # one convergence test
    monkeypatch.setattr("gpu_pe.analysis.diagnosis.compute.MAX_EXACT_OBJECTS", 100)
    monkeypatch.setattr("gpu_pe.analysis.diagnosis.compute.SAMPLE_SIZE", 100)
    with pytest.raises(gpu_pe.ConvergenceError, match="dense solver needs 48"):
        gpu_pe.diagnose(make_cityblock(1100), memory="30MB", backend="cpu")
