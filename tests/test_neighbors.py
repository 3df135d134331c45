import json
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_array, load_npz
from scipy.spatial.distance import cdist

from gpu_pe import DistanceMatrix, InputError, TooLargeError, pairwise_distances
from gpu_pe.analysis.neighbors import find_neighbors
from gpu_pe.analysis.neighbors.exact import select_smallest_entries
from gpu_pe.arrays import to_host
from gpu_pe.backends import choose_backend
from gpu_pe.backends.listed_pairs import ListedPairs
from gpu_pe.cli.main import main
from gpu_pe.metrics import resolve_metric
from tests.ptx import compile_ptx


def make_points(n, features=3, seed=0):
    return np.random.default_rng(seed).normal(size=(n, features))


def make_series(count, length=32):
    """Cylinder-bell-funnel series."""
    random, steps = np.random.default_rng(0), np.arange(length)
    kinds = random.integers(0, 3, (count, 1))
    start = random.uniform(length / 8, length / 4, (count, 1))
    stop = start + random.uniform(length / 4, 3 * length / 4, (count, 1))
    ramps = np.where(kinds == 1, steps - start, stop - steps) / (stop - start)
    shapes = np.where(kinds == 0, 1, ramps) * ((steps >= start) & (steps <= stop))
    return (6 + random.normal(size=(count, 1))) * shapes + random.normal(size=(count, length))


def sort_neighbors(distances, count):
    others = distances + np.diag(np.full(len(distances), np.inf))
    indices = others.argsort(1, kind="stable")[:, :count]
    return indices, np.take_along_axis(others, indices, 1)


def assert_exact(result, distances):
    indices, expected = sort_neighbors(distances, result.indices.shape[1])
    np.testing.assert_array_equal(to_host(result.indices), indices)
    np.testing.assert_allclose(to_host(result.distances), expected, rtol=1e-9)
    assert (result.recall, result.recall_sample_size) == (1, 0)


def assert_true_distances(result, distances):
    rows = np.arange(len(distances))[:, None]
    np.testing.assert_allclose(result.distances, distances[rows, result.indices], rtol=1e-6)
    assert (np.diff(result.distances) >= 0).all()
    assert (np.diff(np.sort(np.hstack([rows, result.indices]))) > 0).all()


@pytest.mark.parametrize("count", [1, 7, 36])
def test_exact_from_a_matrix_and_a_metric(backend, count):
    x = make_points(37)
    distances = cdist(x, x)
    assert_exact(find_neighbors(distances, count, backend=backend), distances)
    assert_exact(find_neighbors(x, count, metric="euclidean", backend=backend), distances)


def test_device_input_gives_device_output(backend):
    x, selected = make_points(20), choose_backend(backend)
    result = find_neighbors(selected.asarray(cdist(x, x)), 3, backend=backend)
    assert isinstance(result.indices, selected.xp.ndarray)
    assert result.to_sparse().nnz == 80


@pytest.mark.parametrize("source", ["squared", "similarities", "integers", "file", "metric"])
@pytest.mark.parametrize("memory", [None, "600kB"])
def test_every_source_breaks_ties_by_index(source, memory, tmp_path):
    x = np.random.default_rng(0).integers(0, 3, (601, 3))
    distances = cdist(x, x, "cityblock")
    np.save(tmp_path / "d.npy", distances)
    data, options = {
        "squared": (distances**2, {"squared": True}),
        "similarities": (50 - distances**2 / 2, {"similarities": True}),
        "integers": (distances.astype(np.uint8), {}),
        "file": (np.load(tmp_path / "d.npy", "r"), {}),
        "metric": (x, {"metric": "cityblock"}),
    }[source]
    assert_exact(find_neighbors(data, 9, memory=memory, **options), distances)


def test_exact_on_a_cluster():
    distributed, x = pytest.importorskip("distributed"), make_points(90)
    with distributed.Client(n_workers=2, processes=False, dashboard_address=None) as client:
        assert_exact(find_neighbors(cdist(x, x), 4, client=client), cdist(x, x))
        assert_exact(find_neighbors(x, 4, metric="euclidean", client=client), cdist(x, x))
        result = find_neighbors(x, 4, metric="euclidean", landmarks=8, shortlist=8, client=client)
        np.testing.assert_array_equal(result.indices, sort_neighbors(cdist(x, x), 4)[0])


@pytest.mark.parametrize("levels", [1, 3, 10**6])
def test_select_smallest(backend, levels):
    panel = np.random.default_rng(0).integers(0, levels, (5, 777)).astype(float)
    selected = choose_backend(backend)
    indices, _ = select_smallest_entries(selected, selected.asarray(panel), 6)
    np.testing.assert_array_equal(indices, panel.argsort(1, kind="stable")[:, :6])


@pytest.mark.parametrize("options", [{}, {"landmarks": 10, "shortlist": 40}])
def test_the_memory_budget_is_not_exceeded(options):
    x, options = make_points(4000), options | {"metric": "euclidean", "memory": "8MB"}
    find_neighbors(x, 5, **options)  # compiles
    tracemalloc.start()
    find_neighbors(x, 5, **options)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 8e6
    with pytest.raises(TooLargeError, match="lower n_neighbors"):
        find_neighbors(x, 500, metric="euclidean", memory="8MB")


@pytest.mark.parametrize(
    ("name", "params", "channels"),
    [("dtw", {}, 1), ("dtw", {"window": 1}, 1), ("dtw", {"window": 2}, 2), ("cityblock", {}, 0)],
)
def test_listed_pairs(backend, name, params, channels):
    random, metric = np.random.default_rng(0), resolve_metric(name, params)
    data = [random.normal(size=(random.integers(2, 20), channels or 1)) for _ in range(21)]
    data = data if channels else make_points(21)
    rows, candidates = np.array([20, 3, 7]), random.integers(0, 21, (3, 19))
    candidates[0, 0], candidates[1, 5:], candidates[2] = 20, 21, 21
    matrix = pairwise_distances(data, metric=metric, backend="cpu")
    expected = np.column_stack([matrix, np.full(21, np.inf)])[rows[:, None], candidates]
    pairs = ListedPairs(choose_backend(backend), metric, metric.prepare_objects(data))
    np.testing.assert_allclose(pairs.compute_distances(rows, candidates), expected, rtol=1e-12)


@pytest.mark.compiles
@pytest.mark.parametrize("has_all_options", [False, True])
def test_the_listed_dtw_kernel_compiles(has_all_options):
    pytest.importorskip("numba_cuda")
    from gpu_pe.backends.cuda.pairwise_kernels import build_listed_dtw_kernel

    pairs, table = "int64[::1], int64[:, ::1]", "float32[:, ::1]"
    signature = f"void(float32[::1], int64[::1], {pairs}, {table}, {table}, int64, int64)"
    ptx = compile_ptx(build_listed_dtw_kernel(has_all_options, has_all_options), signature)
    assert "ld.local" not in ptx
    assert "add.f64" not in ptx


def test_landmarks_are_exact_for_low_rank_data(backend):
    x = make_points(60, 2)
    result = find_neighbors(x, 2, metric="euclidean", landmarks=8, shortlist=4, backend=backend)
    np.testing.assert_array_equal(result.indices, sort_neighbors(cdist(x, x), 2)[0])
    assert (result.recall, result.recall_sample_size, result.backend) == (1, 60, backend)


@pytest.mark.parametrize(("shortlist", "min_recall"), [(None, 0.9), (16, 0.3)])
def test_recall_on_dtw_and_its_estimate(shortlist, min_recall):
    series = make_series(2000)
    distances = pairwise_distances(series, metric="dtw")
    result = find_neighbors(series, 10, metric="dtw", landmarks=100, shortlist=shortlist)
    assert_true_distances(result, distances)
    recall = (result.distances <= sort_neighbors(distances, 10)[1][:, -1:]).mean()
    assert recall >= min_recall
    assert result.recall_sample_size == 200
    assert result.recall == pytest.approx(recall, abs=0.04)


@pytest.mark.parametrize(("n", "sample_size"), [(1700, 200), (400, 0)])
def test_low_recall_extends_the_shortlist_or_falls_back_to_exact_search(
    n, sample_size, monkeypatch
):
    monkeypatch.setattr("gpu_pe.analysis.neighbors.search._MIN_SHORTLIST", 26)
    x, options = make_points(n, 100), {"metric": "euclidean", "landmarks": 4}
    assert find_neighbors(x, 3, shortlist=26, **options).recall < 0.8
    result = find_neighbors(x, 3, **options)
    assert (result.indices == sort_neighbors(cdist(x, x), 3)[0]).mean() > 0.9
    assert result.recall_sample_size == sample_size


def test_the_default_falls_back_to_exact_search_after_a_bounded_pair_count(monkeypatch):
    monkeypatch.setattr("gpu_pe.analysis.neighbors.search._MIN_SHORTLIST", 8)
    monkeypatch.setattr("gpu_pe.analysis.neighbors.search._MIN_RECALL", 2)
    pair_counts, compute = [], ListedPairs.compute_distances

    def count_pairs(self, rows, candidates):
        pair_counts.append(candidates.size)
        return compute(self, rows, candidates)

    monkeypatch.setattr(ListedPairs, "compute_distances", count_pairs)
    x = make_points(1000, 100)
    assert_exact(find_neighbors(x, 1, metric="euclidean", landmarks=4), cdist(x, x))
    assert 0 < sum(pair_counts) <= 1000 * 12 * (8 + 32)


def test_the_result_does_not_depend_on_threads_or_memory(monkeypatch):
    series, options = make_series(2500, 12), {"metric": "dtw", "landmarks": 10, "shortlist": 12}
    expected = find_neighbors(series, 5, **options)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    result = find_neighbors(series, 5, memory="8MB", **options)
    np.testing.assert_array_equal(result.indices, expected.indices)


def test_several_leaves_of_series_with_unequal_lengths(backend):
    series = [row[: 3 + index % 3] for index, row in enumerate(make_points(270, 5))]
    result = find_neighbors(series, 2, metric="dtw", landmarks=6, shortlist=8, backend=backend)
    assert_true_distances(result, pairwise_distances(series, metric="dtw", backend="cpu"))
    assert result.recall > 0.8


@pytest.mark.parametrize("metric", ["levenshtein", "braycurtis", "euclidean"])
def test_landmarks_with_strings_sparse_rows_and_duplicates(metric):
    random = np.random.default_rng(0)
    data = {
        "levenshtein": ["".join(random.choice(list("acgt"), 5 + i % 4)) for i in range(300)],
        "braycurtis": csr_array(random.poisson(0.5, (300, 40))),
        "euclidean": np.ones((300, 2)),
    }[metric]
    result = find_neighbors(data, 3, metric=metric, landmarks=range(0, 300, 10), shortlist=30)
    assert_true_distances(result, pairwise_distances(data, metric=metric))
    assert result.recall > 0.6


def test_search_of_a_matrix_is_exact_with_landmarks():
    distances = cdist(*[make_points(100)] * 2)
    assert_exact(find_neighbors(distances, 2, landmarks=4, shortlist=2), distances)


def test_scikit_learn_accepts_the_graph():
    from sklearn.cluster import DBSCAN
    from sklearn.neighbors import KNeighborsTransformer, NearestNeighbors

    x = make_points(80)
    result = find_neighbors(x, 12, metric="euclidean")
    graph, expected = result.to_sparse(), KNeighborsTransformer(n_neighbors=12).fit_transform(x)
    np.testing.assert_array_equal(graph.indptr, expected.indptr)
    np.testing.assert_array_equal(graph.indices, expected.indices)
    np.testing.assert_allclose(graph.data, expected.data)
    _, indices = NearestNeighbors(n_neighbors=12, metric="precomputed").fit(graph).kneighbors()
    np.testing.assert_array_equal(indices, result.indices)
    labels = DBSCAN(0.6, metric="precomputed").fit_predict(graph)
    np.testing.assert_array_equal(labels, DBSCAN(0.6).fit_predict(x))


def test_duplicates_are_stored_zeros_after_the_object_itself():
    result = find_neighbors(np.zeros((4, 4)), 2)
    assert result.to_umap()[0].tolist() == [[0, 1, 2], [1, 0, 2], [2, 0, 1], [3, 0, 1]]
    assert result.to_sparse(include_self=False).indices.tolist() == [1, 2, 0, 2, 0, 1, 0, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_neighbors": 3}, "only 2 others"),
        ({"n_neighbors": 0}, "n_neighbors must be"),
        ({"shortlist": 5}, "give landmarks too"),
        ({"landmarks": 1}, "landmarks must be"),
        ({"landmarks": 2, "shortlist": 1}, "shortlist must be"),
        ({"data": np.triu(1 - np.eye(3))}, "must be symmetric"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(InputError, match=message):
        find_neighbors(**{"data": 1 - np.eye(3), "n_neighbors": 2} | options)


@pytest.mark.parametrize(("flags", "sample_size"), [("", 0), ("--landmarks 8 --shortlist 6", 70)])
def test_the_command(flags, sample_size, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    x, ids = make_points(70), np.array([f"s{i}" for i in range(70)])
    pd.DataFrame(x, ids, list("abc")).to_csv("x.csv")
    arguments = f"neighbors x.csv --metric euclidean -k 3 {flags} --json".split()
    assert main([*arguments, "--dry-run"]) == 0
    assert "3 neighbours of 70 objects" in json.loads(capsys.readouterr().out)["job"]
    assert main([*arguments, "-o", "out"]) == 0
    fields = json.loads(capsys.readouterr().out)
    assert (fields["recall"], fields["recall_sample_size"]) == (1, sample_size)
    table = pd.read_csv("out/neighbors.tsv", sep="\t")
    indices, distances = sort_neighbors(cdist(x, x), 3)
    assert table["id"].tolist() == ids.repeat(3).tolist()
    assert table["neighbor"].tolist() == ids[indices.ravel()].tolist()
    np.testing.assert_allclose(table["distance"], distances.ravel())
    np.testing.assert_array_equal(load_npz("out/graph.npz").indices.reshape(70, 4)[:, 1:], indices)


def test_ids_are_kept():
    assert find_neighbors(DistanceMatrix(1 - np.eye(2), ("a", "b")), 1).ids == ("a", "b")
