import pickle
import tracemalloc
from fractions import Fraction
from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from gpu_pe import DistanceMatrix, InputError, TooLargeError, embed
from gpu_pe.arrays import is_on_device, to_host
from gpu_pe.geometry.affine import (
    affine_combinations,
    affine_squared_distances,
    nearest_combination,
)
from gpu_pe.geometry.affine_pairs import affine_between, affine_inner_products
from gpu_pe.geometry.weights import Weights, centroid_weights, coaxial_weights
from gpu_pe.sources.base import PANEL_ENTRIES
from tests.sources import force_jit
from tests.spaces import (
    BENT,
    K23,
    LINE,
    STAR,
    assert_close,
    compute_minkowski,
    make_cityblock,
    make_points,
)

TOLERANCE = {np.float32: 3e-6, np.float64: 1e-13}
both_dtypes = pytest.mark.parametrize("dtype", list(TOLERANCE))
NAMED = DistanceMatrix(np.array(LINE, float), ("x", "y", "z"))


def make_weights(m, n, term_count=None, seed=0):
    """Of both signs. Sparse if a number of terms is given."""
    random = np.random.default_rng(seed)
    weights = np.zeros((m, n))
    for row in weights:
        members = random.choice(n, term_count or n, replace=False)
        values = random.normal(size=len(members)) / len(members) ** 0.5
        row[members] = values - values.mean() + 1 / len(members)
    return sparse.csr_array(weights) if term_count else weights


def to_dense(weights):
    return weights.toarray() if sparse.issparse(weights) else weights


def compute_reference(distances, weights, new=None):
    squares, weights = np.asarray(distances, float) ** 2, to_dense(weights)
    variances = ((weights @ squares) * weights).sum(1, keepdims=True) / 2
    return weights @ (squares if new is None else new.T.astype(float) ** 2) - variances


def test_known_values_keep_their_sign(backend):
    bent = affine_squared_distances(BENT, np.full(3, 1 / 3), backend=backend)
    assert_close(bent, np.array([[19, -5, 19]]) / 9, 1e-14)
    star = affine_squared_distances(STAR, centroid_weights([0] * 4), backend=backend)
    assert star[0, 0] == pytest.approx(-3 / 16)
    sides = affine_between(K23, centroid_weights(list("aabbb")), backend=backend)
    assert_close(sides, [[0, -4 / 3], [-4 / 3, 0]], 1e-14)


@pytest.mark.parametrize("term_count", [None, 3])
def test_agrees_with_coordinates_on_every_axis(term_count):
    distances = make_cityblock(30)
    e = embed(distances, None)
    a, b, c, d = sets = [make_weights(4, 30, term_count, seed) for seed in range(4)]
    xa, xb, xc, xd = (weights @ e.coordinates for weights in sets)
    to_objects = (xa[:, None] - e.coordinates) ** 2 @ e.signs
    assert_close(affine_squared_distances(distances, a), to_objects, 1e-11)
    assert_close(
        affine_between(distances, a, to_dense(b)), (xa[:, None] - xb) ** 2 @ e.signs, 1e-11
    )
    inner = (xa - xb) * (xc - xd[0]) @ e.signs
    assert_close(affine_inner_products(distances, a, b, c, d[[0]]), inner, 1e-11)


@both_dtypes
@pytest.mark.parametrize(("m", "term_count"), [(1, None), (19, None), (131, None), (6, 3)])
def test_objects_and_new_objects(backend, dtype, m, term_count):
    n = 45 if backend == "cuda" else 1031
    full_matrix = make_cityblock(n + 7).astype(dtype)
    distances, new, weights = (
        full_matrix[:n, :n],
        full_matrix[n:, :n],
        make_weights(m, n, term_count),
    )
    originals = full_matrix.copy(), weights.copy()
    result = affine_squared_distances(distances, weights, backend=backend)
    assert (type(result), result.dtype) == (np.ndarray, dtype)
    assert_close(result, compute_reference(distances, weights), TOLERANCE[dtype])
    result = affine_squared_distances(
        distances**2, weights, new=new**2, squared=True, backend=backend
    )
    assert result.dtype == dtype
    assert_close(result, compute_reference(distances, weights, new), TOLERANCE[dtype])
    assert (full_matrix == originals[0]).all()
    assert (to_dense(weights) == to_dense(originals[1])).all()


@pytest.mark.cuda
@pytest.mark.parametrize(("n", "squared"), [(164, False), (36, True)])
def test_many_vectors_on_aligned_rows(n, squared):
    distances, weights = make_cityblock(n).astype(np.float32), make_weights(70, n)
    argument = distances**2 if squared else distances
    result = affine_squared_distances(argument, weights, squared=squared, backend="cuda")
    assert_close(result, compute_reference(distances, weights), 3e-6)


def test_vector_count_above_the_fused_product_limit(monkeypatch):
    monkeypatch.setattr("gpu_pe.backends.cpu.matmul.WIDE_TILE", (16, 16))
    distances, weights = np.rint(9 * make_cityblock(41)).astype(np.uint8), make_weights(520, 41)
    for argument, tolerance in (distances, 1e-13), (distances.astype(np.float32), 3e-6):
        assert_close(
            affine_squared_distances(argument, weights),
            compute_reference(distances, weights),
            tolerance,
        )


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int16])
@pytest.mark.parametrize("n", [1, 8, 27, 1061])
def test_one_vector_and_few_terms_in_the_compiled_loops(n, dtype, monkeypatch):
    force_jit(monkeypatch)
    distances = np.rint(9 * make_cityblock(n + 3)).astype(dtype)[:n, :n]
    ragged = [make_weights(1, n, min(n, term_count)) for term_count in range(1, 9)]
    for weights in make_weights(1, n), sparse.vstack(ragged):
        for squared in False, True:
            expected = compute_reference(
                np.sqrt(distances, dtype=float) if squared else distances, weights
            )
            result = affine_squared_distances(distances, weights, squared=squared, backend="cpu")
            assert_close(result, expected, TOLERANCE.get(dtype, 1e-13))


def test_long_sparse_sums_and_integers():
    n = 1100
    distances = (abs(np.subtract.outer(np.arange(n), np.arange(n))) * 25).astype(np.int16)
    labels = np.arange(n) // 100
    expected = (25.0 * (np.arange(n) - (np.arange(11) * 100 + 49.5)[:, None])) ** 2
    for argument, tolerance in (distances, 1e-14), (distances.astype(np.float32), 1e-7):
        assert_close(
            affine_squared_distances(argument, centroid_weights(labels)), expected, tolerance
        )


@pytest.mark.parametrize("term_count", [None, 1, 4])
def test_metric_and_similarity_inputs_match_the_reference(backend, term_count, monkeypatch):
    monkeypatch.setitem(PANEL_ENTRIES, backend, 200)
    x, new, weights = make_points(33), make_points(14, seed=1), make_weights(3, 33, term_count)
    distances, gram = compute_minkowski(x, p=2), {"similarities": True, "backend": backend}
    assert_close(
        affine_squared_distances(x @ x.T, weights, **gram),
        compute_reference(distances, weights),
        1e-13,
    )
    expected = compute_minkowski(weights @ x, new, 2) ** 2
    combinations = affine_combinations(x @ x.T, weights, **gram)
    result = combinations.squared_distances(
        new @ x.T, self_similarities=(new**2).sum(1), backend=backend
    )
    assert_close(result, expected, 1e-13)
    assert_close(affine_squared_distances(x, weights, new=new, metric="euclidean"), expected, 1e-13)
    nearest = nearest_combination(x, weights, new=new, metric="euclidean")
    assert (nearest.index == expected.argmin(0)).all()


def test_small_results_of_dense_weights_keep_their_relative_accuracy(backend):
    x = make_points(40)
    x[1] = x[0] + 1e-3
    distances = compute_minkowski(x).astype(np.float32)
    result = affine_squared_distances(distances, np.eye(2, 40), backend=backend)
    np.testing.assert_allclose(result, distances[:2] ** 2, TOLERANCE[np.float32])


@both_dtypes
def test_a_few_dense_rows_are_multiplied_in_the_validation_pass(backend, dtype, monkeypatch):
    monkeypatch.delattr("gpu_pe.geometry.affine.multiply_weights")
    distances = make_cityblock(70).astype(dtype)
    weights = np.random.default_rng(0).dirichlet(np.ones(70), 12)
    result = affine_squared_distances(distances, weights, backend=backend)
    assert_close(result, compute_reference(distances, weights), TOLERANCE[dtype])


def test_coaxial_points(backend):
    distances, t = make_cityblock(20), np.array([-1.5, 0, 0.3, 1, 2])[:, None]
    squares = distances**2
    expected = (1 - t) * squares[2] + t * squares[-1] - t * (1 - t) * squares[2, -1]
    result = affine_squared_distances(distances, coaxial_weights(20, 2, -1, t), backend=backend)
    assert_close(result, expected, 1e-14)
    assert (result[1] == squares[2]).all()
    assert coaxial_weights(3, [0, 1], 1, 0.5).toarray().tolist() == [[0.5, 0.5, 0], [0, 1, 0]]


@both_dtypes
@pytest.mark.parametrize("term_count", [None, 4])
def test_nearly_coinciding_combinations(backend, dtype, term_count):
    distances = make_cityblock(24).astype(dtype)
    a = (
        np.round(to_dense(make_weights(3, 24, term_count)) * 2**20) / 2**20
    )  # so that sums are exact
    a[:, 0] += 1 - a.sum(1)
    b = a + 2.0**-30 * (np.roll(a, 1, 1) - a)
    exact = np.vectorize(Fraction)
    squares = exact(distances.astype(float)) ** 2
    expected = np.array([[-(u @ squares @ u) / 2 for u in x - exact(b)] for x in exact(a)], float)
    assert abs(expected.diagonal()).max() < 1e-15 * abs(expected).max()
    a, b = (sparse.csr_array(w) if term_count else w for w in (a, b))
    tolerance = 100 * TOLERANCE[dtype]
    result = affine_between(distances, a, b, backend=backend)
    np.testing.assert_allclose(result, expected, tolerance)
    paired = affine_inner_products(distances, a, b, a, b, backend=backend)
    np.testing.assert_allclose(paired, expected.diagonal(), tolerance)
    both = affine_between(distances, (sparse.vstack if term_count else np.vstack)([a, b]))
    np.testing.assert_allclose(both[:3, 3:], expected, tolerance)
    assert (both == both.T).all()
    assert not both.diagonal().any()
    assert not affine_between(distances, a, a, backend=backend).diagonal().any()


@pytest.mark.parametrize("term_count", [None, 2])
def test_nearest_across_batches(backend, term_count, monkeypatch):
    monkeypatch.setitem(PANEL_ENTRIES, backend, 1000)
    full_matrix = make_cityblock(22)
    distances, new = full_matrix[:17, :17], full_matrix[17:, :17]
    weights = make_weights(300, 17, term_count)
    weights = weights[[*range(299), 0]]  # on a tie, the first index is returned
    for objects in None, new:
        nearest = nearest_combination(distances, weights, new=objects, backend=backend)
        expected = compute_reference(distances, weights, objects)[:299]
        assert (nearest.index == expected.argmin(0)).all()
        assert_close(nearest.squared_distances, expected.min(0), 1e-13)


def test_nearest_never_allocates_the_full_result():
    random, m, n = np.random.default_rng(0), 40_000, 500
    weights = coaxial_weights(n, *random.integers(n, size=(2, m)), random.random(m))
    distances = make_cityblock(n)
    tracemalloc.start()
    nearest_combination(distances, weights)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * m * n / 3


def test_batches_stay_within_a_memory_budget(tmp_path):
    random, m, n = np.random.default_rng(0), 3000, 1000
    weights = coaxial_weights(n, *random.integers(n, size=(2, m)), random.random(m))
    np.save(tmp_path / "d.npy", make_cityblock(n))
    distances = np.load(tmp_path / "d.npy", "r")
    expected = affine_squared_distances(distances, weights).min(0)
    find_nearest = partial(nearest_combination, distances, weights, memory="7MB", backend="cpu")
    assert_close(find_nearest().squared_distances, expected, 1e-13)
    tracemalloc.start()
    find_nearest()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 7e6


def test_combinations_compute_query_distances_without_the_matrix():
    x, new, labels = make_points(300), 1e3 * make_points(4, seed=1), np.arange(300) % 3
    pickled = pickle.dumps(affine_combinations(compute_minkowski(x, p=2), centroid_weights(labels)))
    assert len(pickled) < 20_000
    centroids, groups = pickle.loads(pickled), [x[labels == g] for g in range(3)]
    assert_close(centroids.own_terms, [group.var(0).sum() for group in groups], 1e-13)
    expected = compute_minkowski(np.array([group.mean(0) for group in groups]), new, 2) ** 2
    assert_close(centroids.squared_distances(compute_minkowski(new, x, 2)), expected, 1e-13)


@pytest.mark.cuda
def test_device_arrays_stay_on_the_device():
    import cupy
    from cupyx.scipy.sparse import csr_matrix

    distances, weights = make_cityblock(30), make_weights(3, 30, 2)
    resident = cupy.asarray(distances)
    for argument in (
        weights,
        csr_matrix(sparse.csr_matrix(weights)),
        cupy.asarray(to_dense(weights)),
    ):
        result = affine_squared_distances(resident, argument)
        assert is_on_device(result)
        assert_close(result, compute_reference(distances, weights), 1e-13)
        assert_close(affine_squared_distances(distances, argument), to_host(result), 1e-13)
        assert is_on_device(nearest_combination(distances, argument, new=resident[:2]).index)
        assert is_on_device(affine_between(resident, argument))


@pytest.mark.parametrize("kind", [sparse.coo_array, sparse.csc_matrix, sparse.lil_array])
def test_any_sparse_format(kind):
    distances, weights = make_cityblock(30), make_weights(4, 30, 2)
    result = affine_squared_distances(distances, kind(weights))
    assert_close(result, compute_reference(distances, weights), 1e-13)


def test_duplicate_and_unsorted_sparse_entries_are_summed(backend):
    parts = [0.25, 0.5, 0.25, 2, -1, 0], [9, 2, 9, 4, 4, 1], [0, 3, 6]
    distances, weights = make_cityblock(30), sparse.csr_array(parts, (2, 30))
    result = affine_squared_distances(distances, weights, backend=backend)
    assert_close(result, compute_reference(distances, weights), 1e-14)
    between = affine_between(distances, weights, backend=backend)
    assert between[0, 1] == pytest.approx(result[0, 4])
    assert (weights.indices == parts[1]).all()


def test_weights_are_joined_by_id():
    expected = [[0.25, 0.25, 6.25]]
    frame = pd.DataFrame({"z": [0], "other": [0], "y": [0.5], "x": [0.5]})
    labels = {"z": "far", "y": "near", "x": "near"}
    for weights in frame, frame.iloc[0]:
        assert_close(affine_squared_distances(NAMED, weights), expected, 1e-15)
    for argument in labels, pd.Series(labels):
        assert_close(
            affine_squared_distances(NAMED, centroid_weights(argument))[1:], expected, 1e-15
        )
    by_row = centroid_weights({2: "far", 0: "near", 1: "near"})
    assert_close(affine_squared_distances(LINE, by_row)[1:], expected, 1e-15)
    new = pd.DataFrame({"z": [1], "x": [4], "y": [3]}, ["w"])
    nearest = nearest_combination(NAMED, centroid_weights(labels), new=new)
    assert (nearest.index[0], nearest.squared_distances[0], nearest.ids) == (0, 1, ("w",))


def test_integer_labels_are_labels():
    expected, groups = [[0.25, 0.25, 6.25]], pd.Series(["near", "near", "far"])
    frame = pd.DataFrame([[0.5, 0.5, 0]]).iloc[:, ::-1]
    numbered = DistanceMatrix(np.array(LINE), ("0", "1", "2"))
    for weights in frame, frame.iloc[0]:
        assert_close(affine_squared_distances(numbered, weights), expected, 1e-15)
    result = affine_squared_distances(numbered, centroid_weights(groups[::-1]))
    assert_close(result[1:], expected, 1e-15)
    with pytest.raises(ValueError, match="0 to 2 in another order"):
        affine_squared_distances(LINE, frame)
    reversed_matrix = DistanceMatrix(np.array(LINE)[::-1, ::-1], ("2", "1", "0"))
    result = affine_squared_distances(reversed_matrix, centroid_weights(groups))
    assert_close(result[1:, ::-1], expected, 1e-15)


def test_rounding_of_the_sum_is_tolerated_and_removed():
    result = affine_squared_distances(BENT, np.full((1, 3), 1 / 3, np.float32))
    assert_close(result, np.array([[19, -5, 19]]) / 9, 1e-14)


@pytest.mark.parametrize("kind", [np.asarray, sparse.csr_array])
def test_rounding_of_weights_that_cancel_is_not_magnified(kind):
    weights = np.array([[-99_999.3, 100_000, 0.3]])
    result = affine_squared_distances(LINE, kind(weights.astype(np.float32)))
    assert_close(result, compute_reference(LINE, weights), 2e-7)


@pytest.mark.parametrize(("dtype", "unit"), [(np.float32, 1e-12), (np.float64, 1e100)])
def test_units(dtype, unit):
    result = affine_squared_distances((np.array(BENT) * unit).astype(dtype), [0.5, 0, 0.5])
    assert_close(result, np.array([[2.25, -1.25, 2.25]]) * unit**2, TOLERANCE[dtype])


@pytest.mark.parametrize("unit", [1e-25, 1e25])
def test_results_beyond_float32_are_rejected(unit):
    with pytest.raises(InputError, match="out of the range of float32"):
        affine_squared_distances((np.array(BENT) * unit).astype(np.float32), [1, 0, 0])


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([[1, 0, 0], [0.5, 0.25, 0.125]], "row 1 sums to 0.875"),
        (sparse.csr_array([[1, 0, 0], [0, 0, 0], [2, 0, 0]]), r"row 1 sums to 0 \(1 more"),
        ([0.333333] * 3, "sums to 0.999999"),
        ([1e17, -1e17, 0], "sums to 0"),
        ([1e308, -1e308, 1], "out of the range of float64"),
        (pd.DataFrame([[1, 1, 0]], ["mid"], list("xyz")), "combination 'mid' sums to 2"),
        ([[1, 0, 0], [1, np.nan, 0]], "row 1 has NaN at the ID 'y'"),
        (sparse.csr_array([[np.inf, -np.inf, 1]]), "row 0 has inf at the ID 'x'"),
        ([[0.5, 0.5]], r"each of the 3 objects, but the shape is \(1, 2\)"),
        (Weights(np.eye(4), None, list("zyx")), "has 3 IDs, but the shape is"),
        (np.empty((0, 3)), "a row for each combination"),
        (sparse.csr_array([[1j, 0, 0]]), "real numbers"),
        (sparse.csr_array(([1.0], [7], [0, 1]), (1, 3)), "not a valid sparse matrix"),
        (pd.DataFrame([[1, 0]], columns=list("xy")), "missing from weights: 'z'"),
        (pd.DataFrame([[1, 0, 0, 0]], columns=list("xyzx")), "'x' is repeated"),
        (pd.DataFrame([[0.5, 0, 0, 0.5]], columns=list("xyzw")), "lack IDs .*'w'"),
    ],
)
def test_bad_weights(weights, message):
    with pytest.raises(InputError, match=message):
        affine_squared_distances(NAMED, weights)


def test_other_bad_arguments():
    with pytest.raises(InputError, match="y must hold indices of the 3 objects"):
        coaxial_weights(3, 0, 3, 0.5)
    with pytest.raises(InputError, match="differ in length"):
        coaxial_weights(3, [0, 1], 2, [0.1, 0.2, 0.3])
    with pytest.raises(InputError, match="no label for 1 of 3"):
        centroid_weights(["a", None, "b"])
    with pytest.raises(InputError, match="equally many rows"):
        affine_inner_products(LINE, np.eye(3), np.eye(3)[:2], np.eye(3), np.eye(3))
    with pytest.raises(InputError, match="weights b must sum to 1"):
        affine_between(LINE, [1, 0, 0], [1, 1, 0])
    with pytest.raises(InputError, match="NaN"):
        affine_squared_distances(LINE, [1, 0, 0], new=[[1, np.nan, 1]])


def test_a_result_exceeding_available_memory_is_rejected():
    n = 1_000_000
    distances = np.broadcast_to(0.0, (n, n))
    with pytest.raises(TooLargeError, match="comparing 1,000,000 combinations"):
        affine_squared_distances(distances, sparse.eye_array(n))
