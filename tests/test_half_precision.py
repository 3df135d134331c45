"""Distances stored in float16 or bfloat16: the signature, the axes and the corrections."""

import numpy as np
import pytest
from scipy.spatial.distance import pdist, squareform

import gpu_pe
from gpu_pe.arrays import BFLOAT16
from gpu_pe.sources.distance_matrix import DistanceMatrix
from tests.spaces import compute_commonality, select_largest

precisions = pytest.mark.parametrize("precision", ["float16", "bfloat16"])


def round_values(values, precision):
    if precision == "float16":
        return DistanceMatrix(values.astype(np.float16))
    mantissas, exponents = np.frexp(values)
    rounded = np.ldexp(np.round(mantissas * 256) / 256, exponents)
    return DistanceMatrix(rounded.astype(np.float32), input_dtype=BFLOAT16)


def make_euclidean(seed, n):
    """Generic points, duplicates, a lattice or an outlier: equal distances have equal errors."""
    random = np.random.default_rng(seed)
    x = random.normal(size=(n, random.choice([1, 2, 3, 10, 50])))
    if seed % 4 == 1:
        x = x[np.arange(n) % random.integers(3, 40)]
    elif seed % 4 == 2:
        x = x.round()
    elif seed % 4 == 3:
        x[0] *= 100
    return squareform(pdist(x)) * 10 ** random.uniform(-2, 1)


@precisions
@pytest.mark.parametrize("n", [4, 12, 60, 300])
def test_euclidean_distances_stay_euclidean(precision, n):
    stack = np.array([make_euclidean(seed, n) for seed in range(2400 // n)])
    batch = gpu_pe.embed_batch(round_values(stack, precision), 2)
    assert not batch.signature.negative.any()
    for index in range(4):
        matrix = round_values(stack[index], precision)
        signature = gpu_pe.signature(matrix)
        assert signature.negative == 0
        assert gpu_pe.diagnose(matrix).is_proto_euclidean
        assert signature.tolerance == pytest.approx(batch.signature.tolerance[index])


@precisions
@pytest.mark.parametrize("correction", ["lingoes", "cailliez"])
@pytest.mark.parametrize("n", [60, 520])
def test_euclidean_distances_need_no_constant(precision, correction, n):
    e = gpu_pe.embed(round_values(make_euclidean(0, n), precision), correction=correction)
    assert e.correction.constant == 0
    assert (e.signs == 1).all()


def test_subnormal_distances_stay_euclidean():
    distances = (1e-6 * squareform(pdist(np.random.default_rng(0).random((50, 3))))).astype(
        np.float16
    )
    assert gpu_pe.signature(distances).negative == 0
    assert gpu_pe.embed_batch(distances[None]).signature.negative == 0


@precisions
def test_cosine_distances_are_not_euclidean(precision):
    distances = squareform(pdist(np.random.default_rng(0).normal(size=(1000, 384)), "cosine"))
    matrix = round_values(distances, precision)
    values = np.linalg.eigvalsh(compute_commonality(matrix.values.astype(float)))
    signature = gpu_pe.signature(matrix)
    assert signature.negative == (values < -signature.tolerance).sum() > 500
    constant = gpu_pe.embed(matrix, 2, correction="lingoes").correction.constant
    assert constant == pytest.approx(-values[0], 1e-3)
    diagnosis = gpu_pe.diagnose(matrix)
    assert diagnosis.is_proto_euclidean is False
    assert diagnosis.negative_fraction[0] == pytest.approx(0.276, abs=0.002)


@precisions
@pytest.mark.parametrize("n", [100, 270])
def test_no_accurate_axis_is_dropped(backend, precision, n):
    x = np.random.default_rng(0).random((n, 2)) * [10, 1]
    matrix = round_values(squareform(pdist(x, "cityblock")), precision)
    values = np.linalg.eigvalsh(compute_commonality(matrix.values.astype(float)))
    expected = select_largest(values, 10)
    np.testing.assert_allclose(gpu_pe.embed(matrix, backend=backend).eigenvalues, expected, 0.01)
    stack = DistanceMatrix(matrix.values[None], input_dtype=matrix.input_dtype)
    batch = gpu_pe.embed_batch(stack, 10, backend=backend)
    np.testing.assert_allclose(batch.eigenvalues[0], expected, 0.01)


@precisions
@pytest.mark.parametrize("n", [12, 60, 300])
def test_a_gaussian_kernel_stays_euclidean(precision, n):
    for seed in range(12):
        distances = make_euclidean(seed, n)
        kernel = np.exp(-((distances / distances.max()) ** 2) * 10.0 ** (1 - seed % 3))
        diagnosis = gpu_pe.diagnose(round_values(kernel, precision), similarities=True)
        assert diagnosis.is_proto_euclidean


@precisions
def test_negative_axes_are_detected_with_similarities_and_asymmetry(precision):
    random = np.random.default_rng(0)
    distances = squareform(pdist(random.normal(size=(400, 100)), "cosine"))
    asymmetric = round_values(distances * random.normal(1, 1e-4, distances.shape), precision)
    assert gpu_pe.signature(asymmetric).negative > 250
    assert gpu_pe.embed_batch([asymmetric]).signature.negative > 250
    kernel = round_values(1 - distances**2 / 2, precision)
    assert gpu_pe.signature(kernel, similarities=True).negative > 250


def test_a_swiss_roll_keeps_its_axes():
    from scipy.sparse.csgraph import shortest_path
    from sklearn.datasets import make_swiss_roll
    from sklearn.neighbors import kneighbors_graph

    graph = kneighbors_graph(make_swiss_roll(600, random_state=0)[0], 10, mode="distance")
    distances = shortest_path(graph, directed=False)
    expected = select_largest(np.linalg.eigvalsh(compute_commonality(distances)), 10)
    actual = gpu_pe.embed(distances.astype(np.float16)).eigenvalues
    np.testing.assert_allclose(actual, expected, 0.01)


@pytest.mark.parametrize(("precision", "direct"), [("float16", 2.01), ("bfloat16", 2.06)])
def test_a_violation_of_a_few_steps_is_reported(precision, direct):
    distances = np.array([[0, 1, direct], [1, 0, 1], [direct, 1, 0]])
    assert gpu_pe.diagnose(round_values(distances, precision)).is_metric is False
