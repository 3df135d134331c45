import itertools
import subprocess
import sys

import numpy as np
import pytest

from gpu_pe import DistanceMatrix, InputError, embed
from gpu_pe.analysis.kmeans import kmeans
from gpu_pe.cli.main import main
from tests.spaces import K23, assert_close, compute_minkowski, make_cityblock, make_cycle


def compute_inertia(distances, labels):
    squares, labels = np.asarray(distances, float) ** 2, np.asarray(labels)
    members = [labels == cluster for cluster in set(labels.tolist())]
    return sum(squares[inside][:, inside].sum() / (2 * inside.sum()) for inside in members)


def make_non_metric(n, seed):
    """Far from any metric."""
    upper = np.triu(np.random.default_rng(seed).exponential(size=(n, n)) ** 2, 1)
    return upper + upper.T


def test_the_cycle_on_which_lloyd_does_not_converge(backend):
    for seed in range(4):
        assert kmeans(make_cycle(4), 2, n_init=1, seed=seed, backend=backend).inertia == 1


@pytest.mark.parametrize("distances", [np.array(K23), make_cityblock(8), make_non_metric(8, 0)])
def test_restarts_find_the_best_of_all_partitions(distances):
    partitions = itertools.product(range(3), repeat=len(distances))
    best = min(compute_inertia(distances, labels) for labels in partitions if len(set(labels)) == 3)
    assert kmeans(distances, 3, n_init=30).inertia == pytest.approx(best)


@pytest.mark.parametrize("seed", range(6))
def test_no_single_move_improves_the_result(seed):
    distances, k = (make_non_metric if seed % 2 else make_cityblock)(40, seed), 2 + seed
    result = kmeans(distances, k, n_init=1, seed=seed)
    assert result.inertia == pytest.approx(compute_inertia(distances, result.labels))
    assert result.inertia == pytest.approx(result.squared_distances.sum())
    assert list(dict.fromkeys(result.labels.tolist())) == list(range(k))
    for i, cluster in itertools.product(range(40), range(k)):
        moved_labels = result.labels.copy()
        moved_labels[i] = cluster
        assert compute_inertia(distances, moved_labels) >= result.inertia * (1 - 1e-12)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_euclidean_clusters_and_their_centroids(dtype):
    random = np.random.default_rng(0)
    true_labels = np.arange(1100) % 4
    x = 30 * np.eye(4)[true_labels] + random.normal(size=(1100, 4))
    new = 30 * random.random((9, 4))
    result = kmeans(compute_minkowski(x, p=2).astype(dtype), 4, n_init=2)
    assert (result.labels == true_labels).all()
    means = np.array([x[true_labels == cluster].mean(0) for cluster in range(4)])
    assert_close(result.squared_distances, ((x - means[true_labels]) ** 2).sum(1), 1e-6)
    expected = compute_minkowski(means, new, 2) ** 2
    assert_close(result.centroids.squared_distances(compute_minkowski(new, x, 2)), expected, 1e-6)


def test_a_seed_gives_the_same_clusters_everywhere(backend):
    matrix = DistanceMatrix(make_cityblock(30), tuple(f"o{i}" for i in range(30)))
    result = kmeans(matrix, 3, n_init=2, seed=5, backend=backend)
    assert (result.labels == kmeans(matrix.values * 1e-9, 3, n_init=2, seed=5).labels).all()
    assert (result.ids, result.backend) == (matrix.ids, backend)


@pytest.mark.parametrize("k", [1, 3, 6])
@pytest.mark.parametrize("distances", [np.zeros((6, 6)), np.kron(1 - np.eye(2), np.ones((3, 3)))])
def test_duplicates_leave_no_cluster_empty(distances, k):
    result = kmeans(distances, k)
    assert set(result.labels.tolist()) == set(range(k))
    assert result.inertia == pytest.approx((k == 1) * distances.sum() / 12)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_clusters": 5}, "only 4 objects"),
        ({"n_clusters": 0}, "n_clusters must be"),
        ({"n_clusters": 2.0}, "n_clusters must be"),
        ({"n_clusters": 2, "n_init": 0}, "n_init must be"),
        ({"n_clusters": 2, "seed": -1}, "seed must be"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(InputError, match=message):
        kmeans(make_cycle(4), **options)


@pytest.mark.parametrize(("n", "k"), [(700, 5), (200, 90)])
@pytest.mark.parametrize("options", [{}, {"memory": "3MB"}])
def test_a_local_optimum_in_any_batch_and_panel(n, k, options):
    distances = make_non_metric(n, 1) if k > 5 else make_cityblock(n)
    labels = kmeans(distances, k, n_init=3, **options).labels
    squares, members = distances**2, np.eye(k)[labels]
    sums, sizes = squares @ members, members.sum(0)
    within = (members * sums).sum(0) / 2
    insertion_costs = (within + sums) / (sizes + 1) - within / sizes
    removal_costs = ((within - sums) / np.maximum(sizes - 1, 1) - within / sizes)[members > 0]
    changes = (insertion_costs + removal_costs[:, None])[
        (members == 0) & (sizes[labels] > 1)[:, None]
    ]
    assert changes.min() > -1e-12 * squares.max()


def test_a_small_job_imports_no_sparse_matrices():
    job = "x = np.arange(300); gpu_pe.kmeans(abs(x[:, None] - x), 9)"
    code = f"import sys, numpy as np, gpu_pe; {job}; sys.exit('scipy.sparse' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("axis_count", [2, None])
def test_an_embedding_is_clustered_by_its_signed_estimates(axis_count):
    distances = make_cityblock(40)
    embedding = embed(distances, axis_count)
    squares = embedding.compute_squared_distances()
    result = kmeans(embedding, 4, seed=1)
    members = np.eye(4)[result.labels]
    weights = members / members.sum(0)
    variances = np.diag(weights.T @ squares @ weights) / 2
    assert result.inertia == pytest.approx(variances @ members.sum(0))
    expected = squares @ weights - variances
    assert_close(result.squared_distances, expected[members > 0], 1e-9)
    # An object that is given as a new one is not known to be at distance 0 from itself.
    expected += 2 * embedding.residuals[:, None] * weights
    assert_close(result.centroids.squared_distances(distances), expected.T, 1e-9)
    assert (result.centroids.nearest(distances).index == expected.argmin(1)).all()
    if axis_count is None:
        assert (embedding.signs < 0).any()
        assert (result.labels == kmeans(distances, 4, seed=1).labels).all()


def test_landmarks_find_euclidean_clusters(backend):
    true_labels = np.arange(45) % 3
    x = 20 * np.eye(3)[true_labels] + np.random.default_rng(0).normal(size=(45, 3))
    result = kmeans(x, 3, metric="euclidean", landmarks=10, backend=backend)
    assert (result.labels == true_labels).all()
    assert result.inertia == pytest.approx(compute_inertia(compute_minkowski(x, p=2), true_labels))
    assert result.centroids.nearest(20 * np.eye(3)).index.tolist() == [0, 1, 2]
    assert (result.backend, len(result.embedding.landmarks.indices)) == (backend, 10)


def test_the_landmarks_option_suggested_by_the_memory_error_succeeds(tmp_path, capsys):
    true_labels = np.arange(3000) % 2
    series = np.random.default_rng(0).normal(size=(3000, 12)) + 5 * true_labels[:, None]
    np.save(tmp_path / "series.npy", series)
    arguments = ["cluster", str(tmp_path / "series.npy"), "-o", str(tmp_path)]
    arguments += ["--metric", "dtw", "-k", "2", "--memory", "8MB"]
    assert main(arguments) == 1
    assert "--landmarks" in capsys.readouterr().err
    assert main([*arguments, "--landmarks", "20", "--dry-run"]) == 0
    assert main([*arguments, "--landmarks", "20"]) == 0
    assert (np.loadtxt(tmp_path / "clusters.tsv", skiprows=1)[:, 1] == true_labels + 1).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"landmarks": 2}, "landmarks is for distances"),
        ({"metric": "dtw"}, "metric is for distances"),
        ({"n_clusters": 5}, "only 4 objects"),
    ],
)
def test_bad_options_for_an_embedding(options, message):
    with pytest.raises(InputError, match=message):
        kmeans(embed(make_cycle(4)), **{"n_clusters": 2} | options)


def test_an_embedding_without_axes():
    result = kmeans(embed(np.zeros((5, 5))), 2)
    assert (set(result.labels.tolist()), result.inertia) == ({0, 1}, 0)
