"""Each metric against an independent reference, on every path that can compute it."""

import json

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from gpu_pe.backends.cpu import pairwise as cpu_pairwise
from gpu_pe.errors import InputError
from gpu_pe.geometry.pairwise import pairwise_distances
from gpu_pe.io.objects import read_objects
from tests import metric_references as references
from tests.sources import force_jit


@pytest.fixture(params=["numpy", "compiled", pytest.param("cuda", marks=pytest.mark.cuda)])
def distances(request, monkeypatch):
    """``pairwise_distances`` restricted to one code path."""
    force_jit(monkeypatch, request.param == "compiled")
    backend = "cuda" if request.param == "cuda" else "cpu"

    def compute_distances(metric, x, y=None, **params):
        result = pairwise_distances(x, y, metric=metric, metric_params=params, backend=backend)
        if y is None:
            assert (result == result.T).all()
            assert not result.diagonal().any()
        return result

    return compute_distances


@pytest.mark.parametrize("metric", references.TABLE_METRICS)
def test_tables_equal_scipy(distances, metric):
    x = references.make_abundances(19, 21)
    np.testing.assert_allclose(distances(metric, x), cdist(x, x, metric), rtol=1e-12, atol=1e-15)


@pytest.mark.parametrize("metric", ["braycurtis", "jaccard", "jensenshannon"])
def test_float32_stays_float32(distances, metric):
    x, y = (
        references.make_abundances(5, 9).astype("f4"),
        references.make_abundances(7, 9, seed=1).astype("f4"),
    )
    result = distances(metric, x, y)
    assert result.dtype == np.float32
    np.testing.assert_allclose(result, cdist(x.astype(float), y.astype(float), metric), rtol=2e-6)


@pytest.mark.parametrize("metric", ["braycurtis", "canberra", "cosine"])
def test_negative_values_equal_scipy(distances, metric):
    x = np.random.default_rng(0).normal(size=(6, 5))
    np.testing.assert_allclose(distances(metric, x), cdist(x, x, metric), atol=1e-13)


def test_more_objects_than_a_block_holds(distances):
    x = references.make_abundances(131, 3)
    np.testing.assert_array_equal(distances("cityblock", x), cdist(x, x, "cityblock"))


@pytest.mark.parametrize("unit", [1e-30, 1e25])
def test_float32_in_any_unit(distances, unit):
    x = (np.array([[0, 0], [3, 4]]) * unit).astype("f4")
    assert distances("euclidean", x)[0, 1] == pytest.approx(5 * unit, rel=1e-6, abs=0)


def test_near_objects_do_not_cancel(distances):
    """To second order, the Jensen-Shannon distance from (1/2, 1/2) is the shift over sqrt(2)."""
    shift = 2.0**-30
    x = np.array([[0.5, 0.5], [0.5 + shift, 0.5 - shift]])
    assert distances("jensenshannon", x)[0, 1] == pytest.approx(shift / 2**0.5, rel=1e-5, abs=0)
    assert distances("cosine", x)[0, 1] == pytest.approx(2 * shift**2, rel=1e-5, abs=0)


@pytest.mark.parametrize("metric", ["cosine", "jensenshannon"])
def test_rows_whose_squares_underflow(distances, metric):
    x = references.make_abundances(4, 7)
    units = np.array([[1e100], [1e-170], [2.0**-1070], [1]])
    np.testing.assert_allclose(distances(metric, x * units), cdist(x, x, metric), atol=1e-15)


@pytest.mark.parametrize("metric", ["braycurtis", "cosine", "jaccard"])
def test_a_table_that_is_encoded_in_chunks(metric):
    x = references.make_abundances(7001, 90)
    result = pairwise_distances(x[:2], x, metric=metric, backend="cpu")
    np.testing.assert_allclose(result, cdist(x[:2], x, metric), atol=1e-14)
    x[[0, 6000]] = 0
    if metric != "jaccard":
        with pytest.raises(InputError, match=r"object 0 and object .* is undefined"):
            pairwise_distances(x[:2], x, metric=metric, backend="cpu")


def test_jensen_shannon_of_close_float32_rows(distances):
    x = (1 + 1e-5 * np.random.default_rng(0).normal(size=(4, 9))).astype("f4")
    expected = cdist(x.astype(float), x.astype(float), "jensenshannon")
    np.testing.assert_allclose(distances("jensenshannon", x), expected, rtol=1e-5)


def test_braycurtis_of_disjoint_rows_is_at_most_one(distances):
    x = np.random.default_rng(0).random((8, 40)) * (np.arange(40) % 8 == np.arange(8)[:, None])
    assert distances("braycurtis", x).max() == 1


def test_jensen_shannon_over_many_magnitudes(distances):
    x = np.exp(np.random.default_rng(0).normal(scale=20, size=(9, 6)))
    expected = cdist(x, x, "jensenshannon")
    np.testing.assert_allclose(distances("jensenshannon", x) ** 2, expected**2, atol=1e-15)


def test_hamming_of_strings(distances):
    assert distances("hamming", ["0110", "0011"])[0, 1] == 0.5


@pytest.mark.parametrize("channels", [None, 3])
@pytest.mark.parametrize("window", [None, 0, 3])
def test_dtw(distances, channels, window):
    x, y = (
        references.make_walks(4, 1, 37, channels),
        references.make_walks(5, 1, 37, channels, seed=1),
    )
    expected = references.apply_pairwise(lambda a, b: references.compute_dtw(a, b, window), x, y)
    np.testing.assert_allclose(distances("dtw", x, y, window=window), expected, rtol=1e-13)


def test_dtw_of_whole_strips_and_several_groups(distances):
    x = np.array(references.make_walks(35, 16, 16), np.float32)
    result = distances("dtw", x[:2], x)
    assert result.dtype == np.float32
    np.testing.assert_allclose(
        result, references.apply_pairwise(references.compute_dtw, x[:2], x), rtol=1e-6
    )


def test_dtw_within_several_groups_of_unequal_lengths(distances):
    x = references.make_walks(34, 1, 4)
    expected = references.apply_pairwise(lambda a, b: references.compute_dtw(a, b, 1), x)
    np.testing.assert_allclose(distances("dtw", x, window=1), expected)


def test_long_float32_series_do_not_accumulate_rounding_error():
    x = np.float32([[0], [0.1]]).repeat(200_000, axis=1)
    result = pairwise_distances(x, metric="dtw", metric_params={"window": 2}, backend="cpu")
    assert result[0, 1] == pytest.approx(0.1 * 200_000**0.5, rel=1e-6)


def test_a_long_series_is_not_compared_with_itself():
    """That alone would be 10^12 cells."""
    result = pairwise_distances([[1], np.zeros(10**6), [2, 2]], metric="dtw", backend="cpu")
    assert result[1].tolist() == [1000, 0, 2000]


def test_dtw_violates_the_triangle_inequality(distances):
    assert distances("dtw", [[0], [1], [1, 1, 1, 1]]).tolist() == [[0, 1, 2], [1, 0, 0], [2, 0, 0]]


@pytest.mark.parametrize("letters", ["ab", "aé字😀"])
def test_levenshtein(distances, letters):
    pytest.importorskip("rapidfuzz")
    x = ["", *references.make_words(3, 1, 140, letters), letters[0] * 64, letters[1] * 65]
    np.testing.assert_array_equal(
        distances("levenshtein", x), references.apply_pairwise(references.compute_levenshtein, x)
    )
    assert distances("levenshtein", ["kitten", ""], ["sitting", "é"]).tolist() == [[3, 6], [7, 1]]
    assert not distances("levenshtein", ["", ""]).any()


@pytest.mark.parametrize("min_progress_seconds", [0, 9])
@pytest.mark.parametrize("length", [255, 256, 70_000])
def test_levenshtein_beyond_narrow_integers(monkeypatch, length, min_progress_seconds):
    pytest.importorskip("rapidfuzz")
    monkeypatch.setattr(cpu_pairwise, "_MIN_PROGRESS_SECONDS", min_progress_seconds)
    result = pairwise_distances(["a" * length, "b"], metric="levenshtein", backend="cpu")
    assert (result.dtype, result.tolist()) == (np.float64, [[0, length], [length, 0]])


@pytest.mark.parametrize("mode", ["global", "local"])
@pytest.mark.parametrize(
    "params",
    [
        {},
        {"gap_open": 2, "gap_extend": 0},
        {"matrix": "PAM250", "gap_open": 10, "gap_extend": 0.5},
        {"matrix": "GONNET1992", "gap_open": 3.3, "gap_extend": 0.1},
    ],
)
def test_alignment_scores_equal_biopython(distances, mode, params):
    pytest.importorskip("Bio")
    x = references.make_words(4, 1, 34) + (
        ["XXMKXWCAX", "BZ" + "W" * 14] if "matrix" not in params else []
    )
    result = distances(f"{mode}_alignment", [x[0].lower(), *x[1:]], **params)
    np.testing.assert_allclose(result, references.alignment(mode, x, **params), rtol=1e-9)


@pytest.mark.parametrize("mode", ["global", "local"])
def test_scores_beyond_16_bits(mode):
    pytest.importorskip("Bio")
    x = ["W" * 3000, "W" * 2950 + "C" * 40, "A"]
    for gaps in {}, {"gap_open": 12, "gap_extend": 12}:
        result = pairwise_distances(
            x, metric=f"{mode}_alignment", metric_params=gaps, backend="cpu"
        )
        np.testing.assert_allclose(result, references.alignment(mode, x, **gaps))


def test_scores_with_a_negative_squared_distance_are_rejected(distances):
    matrix = {"alphabet": "AB", "scores": [[1, 3], [3, 1]]}
    with pytest.raises(InputError, match=r"between 'a' and 'b' is undefined.*score more"):
        distances("global_alignment", {"a": "AA", "b": "BB"}, matrix=matrix)


@pytest.mark.parametrize("seed", range(6))
def test_random_shapes_on_the_cpu(monkeypatch, seed):
    """Tiles, groups and strips of every remainder."""
    pytest.importorskip("rapidfuzz")
    pytest.importorskip("Bio")
    force_jit(monkeypatch)
    monkeypatch.setattr(cpu_pairwise, "_TILE_PAIRS", 64 << 2 * seed)
    monkeypatch.setattr(cpu_pairwise, "_MIN_PROGRESS_SECONDS", 0)
    rng = np.random.default_rng(seed)
    n, m = rng.integers(1, 200, 2)
    table, strings = (
        references.make_abundances(n + m, 1 + 5 * seed, seed),
        references.make_words(n + m, 1, 30, seed=seed),
    )
    series, pairs = (
        references.make_walks(n + m, 1, 30, seed=seed),
        rng.integers(n + m, size=(60, 2)),
    )
    for metric, params, x, measure in [
        ("braycurtis", {}, table, lambda a, b: abs(a - b).sum() / (a + b).sum()),
        ("dtw", {"window": seed}, series, lambda a, b: references.compute_dtw(a, b, seed)),
        ("levenshtein", {}, strings, references.compute_levenshtein),
        (
            "local_alignment",
            {},
            strings,
            lambda a, b: references.alignment("local", [a], [b])[0, 0],
        ),
    ]:
        options = {"metric": metric, "metric_params": params, "backend": "cpu"}
        full_matrix = pairwise_distances(x, **options)
        np.testing.assert_allclose(full_matrix[*pairs.T], [measure(x[i], x[j]) for i, j in pairs])
        np.testing.assert_array_equal(pairwise_distances(x, x, **options), full_matrix)
        np.testing.assert_array_equal(
            pairwise_distances(x[:n], x[n:], **options), full_matrix[:n, n:]
        )


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("n", [1, 15, 16, 17, 300, 1001])
def test_symmetric_store_on_the_cpu(monkeypatch, n, dtype):
    force_jit(monkeypatch)
    x = references.make_abundances(n, 2).astype(dtype)
    result = pairwise_distances(x, metric="cityblock", backend="cpu")
    np.testing.assert_array_equal(result, cdist(x, x, "cityblock"))


@pytest.mark.parametrize("pair", [(0, 1), (3, 40), (17, 650), (698, 699)])
def test_an_undefined_pair_is_found_anywhere_on_the_cpu(monkeypatch, pair):
    force_jit(monkeypatch)
    x = np.ones((700, 2))
    x[list(pair)] = 0
    with pytest.raises(InputError, match=f"object {pair[0]} and object {pair[1]} is undefined"):
        pairwise_distances(x, metric="braycurtis", backend="cpu")


@pytest.mark.parametrize(("name", "suffix"), [("GunPoint", "txt"), ("ItalyPowerDemand", "ts")])
def test_published_nearest_neighbour_errors(data, name, suffix):
    published = json.loads((data / "reference/timeseries_dtw.json").read_text())[name]
    train, test = (
        read_objects(data / f"timeseries/{name}_{p}.{suffix}") for p in ("TRAIN", "TEST")
    )
    for metric, key in ("dtw", "dtw_no_window"), ("euclidean", "euclidean"):
        nearest = pairwise_distances(test, train, metric=metric, backend="cpu").argmin(axis=1)
        error = np.mean(np.array(train.classes)[nearest] != test.classes)
        assert round(error, 4) == published[f"published_error_1nn_{key}"]


def test_globins(data):
    pytest.importorskip("rapidfuzz")
    reference = json.loads((data / "reference/globins_levenshtein.json").read_text())["all_630"]
    globins = read_objects(data / "proteins/globins630.fasta")
    squared = pairwise_distances(globins, metric="levenshtein", backend="cpu") ** 2
    centered = squared - squared.mean(0) - squared.mean(1)[:, None] + squared.mean()
    assert np.linalg.eigvalsh(-centered / 2)[-1] == pytest.approx(reference["largest_eigenvalue"])


def minkowski(a, b, p=3):
    total = 0.0
    for i in range(len(a)):
        total += abs(a[i] - b[i]) ** p
    return total ** (1 / p)


def test_function_with_a_parameter(backend):
    x = references.make_abundances(6, 4)
    result = pairwise_distances(x, metric=minkowski, metric_params={"p": 4}, backend=backend)
    np.testing.assert_allclose(result, cdist(x, x, "minkowski", p=4))


def test_function_of_strings_with_scratch(backend):
    from numba import njit

    @njit
    def count_edits(a, b, scratch):
        for j in range(len(b) + 1):
            scratch[j] = j
        for i in range(len(a)):
            diagonal, scratch[0] = scratch[0], i + 1
            for j in range(len(b)):
                best = min(diagonal + (a[i] != b[j]), min(scratch[j], scratch[j + 1]) + 1)
                diagonal, scratch[j + 1] = scratch[j + 1], best
        return scratch[len(b)]

    x = references.make_words(5, 1, 9)
    result = pairwise_distances(x, metric=count_edits, backend=backend)
    np.testing.assert_array_equal(
        result, references.apply_pairwise(references.compute_levenshtein, x)
    )


def test_function_of_series_uses_updated_variable_values(backend):
    def compare_last_steps(a, b):
        return weight * abs(a[len(a) - 1, 1] - b[len(b) - 1, 1])

    x = [np.ones((3, 2)), np.full((1, 2), 4.0)]
    for weight in 1.0, 2.0:
        assert pairwise_distances(x, metric=compare_last_steps, backend=backend)[0, 1] == 3 * weight


def test_function_of_ragged_and_equal_length_series(backend):
    ragged, even = [[1.0], [1.0, 2.0]], [[1.0, 2.0, 3.0]]
    options = {"metric": lambda a, b: abs(len(a) - len(b)), "backend": backend}
    assert pairwise_distances(ragged, even, **options).tolist() == [[2], [1]]
    assert pairwise_distances(even, ragged, **options).tolist() == [[2, 1]]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda a, b: max(a[0] - b[0], 0.0), "must be symmetric"),
        (lambda a, b: a[0] * b[0], "must give 0 for an object and itself"),
        (lambda a, b: -abs(a[0] - b[0]), "object 0 and object 1 is undefined.*negative"),
    ],
)
def test_function_that_is_not_a_distance(backend, function, message):
    with pytest.raises(InputError, match=message):
        pairwise_distances([[1.0], [2.0]], metric=function, backend=backend)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda a, b: a - b[0], "must return one number"),
        (minkowski, "read outside an object"),
        (lambda a: 0.0, r"cannot be called as f\(a, b\)"),
    ],
)
def test_function_that_cannot_run(function, message):
    with pytest.raises(InputError, match=message):
        pairwise_distances([[1.0], [2.0, 3.0]], metric=function, backend="cpu")
