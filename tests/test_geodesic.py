import pickle

import numpy as np
import pytest
from scipy.sparse import coo_array, csgraph, csr_array, save_npz

from gpu_pe import InputError, embed, find_neighbors, load, pairwise_distances
from gpu_pe.cli.main import main
from gpu_pe.metrics.geodesic import restore_objects


def make_graph(n):
    """A path with chords. Each edge is stored in one direction."""
    random = np.random.default_rng(0)
    heads, tails = np.r_[: n - 1, random.integers(0, n, n)], np.r_[1:n, random.integers(0, n, n)]
    return coo_array((random.uniform(1, 2, len(heads)), (heads, tails)), (n, n)).tocsr()


def run_floyd_warshall(graph):
    lengths = np.where(graph.toarray() > 0, graph.toarray(), np.inf)
    distances = np.minimum(lengths, lengths.T)
    np.fill_diagonal(distances, 0)
    for node in range(len(distances)):
        distances = np.minimum(distances, distances[:, node, None] + distances[node])
    return distances


def test_matches_floyd_warshall(backend):
    graph = make_graph(41)
    distances = pairwise_distances(graph, metric="geodesic", backend=backend)
    np.testing.assert_allclose(distances, run_floyd_warshall(graph))
    assert (distances == distances.T).all()
    np.testing.assert_allclose(pairwise_distances(graph, graph, metric="geodesic"), distances)


def test_stored_zeros_are_edges_and_the_shorter_direction_counts():
    graph = csr_array(([0, 5, 2], ([0, 1, 2], [1, 2, 1])))
    assert pairwise_distances(graph, metric="geodesic").tolist() == [
        [0, 0, 2],
        [0, 0, 2],
        [2, 2, 0],
    ]


@pytest.mark.parametrize("options", [{}, {"memory": "6.5MB"}, {"landmarks": 30, "memory": "1MB"}])
def test_embedding_and_neighbors_match_those_of_the_matrix(options):
    graph = make_graph(400)
    distances = run_floyd_warshall(graph)
    expected = embed(distances, 3, landmarks=options.get("landmarks")).eigenvalues
    np.testing.assert_allclose(embed(graph, 3, metric="geodesic", **options).eigenvalues, expected)
    result = find_neighbors(graph, 4, metric="geodesic", **options)
    np.testing.assert_allclose(result.distances, np.sort(distances)[:, 1:5])


def test_paths_start_only_from_landmarks_and_the_error_sample(monkeypatch):
    sources, dijkstra = [], csgraph.dijkstra

    def record_sources(edges, directed, indices):
        sources.extend(indices)
        return dijkstra(edges, directed, indices)

    monkeypatch.setattr(csgraph, "dijkstra", record_sources)
    n = 20_000
    path = coo_array((np.ones(n - 1), (np.arange(n - 1), np.arange(1, n))), (n, n))
    result = embed(path, 1, metric="geodesic", landmarks=20, memory="8MB")
    assert len(sources) <= 20 + 256
    np.testing.assert_allclose(abs(result.coordinates[:, 0]), abs(np.arange(n) - 9999.5), atol=1e-6)


def test_new_nodes_are_connected_to_the_graph_by_their_edges():
    graph, new = make_graph(30), csr_array(([1.0, 0.5, 0.0], ([0, 0, 1], [3, 20, 7])), (2, 30))
    distances = run_floyd_warshall(graph)
    expected = [np.minimum(distances[3] + 1, distances[20] + 0.5), distances[7]]
    np.testing.assert_allclose(pairwise_distances(new, graph, metric="geodesic"), expected)
    result = pickle.loads(pickle.dumps(embed(graph, 2, metric="geodesic", landmarks=10)))
    np.testing.assert_allclose(result.project(new).coordinates[1], result.coordinates[7])
    np.testing.assert_allclose(result.project(graph).coordinates, result.coordinates)
    nodes = restore_objects(result.projector.reference.objects.to_arrays())
    landmark_distances = pairwise_distances(graph, nodes, metric="geodesic")
    np.testing.assert_allclose(landmark_distances, distances[:, result.landmarks.indices])
    with pytest.raises(InputError, match="new node 0 has no edge"):
        result.project(csr_array((1, 30)))
    with pytest.raises(InputError, match="each of the graph's 30 nodes"):
        result.project(csr_array(np.ones((1, 29))))


@pytest.mark.parametrize("landmarks", [None, 10])
def test_a_saved_model_projects_new_nodes(landmarks, tmp_path):
    graph, new = make_graph(30), csr_array(([0.0], ([0], [7])), (1, 30))
    result = embed(graph, 3, metric="geodesic", landmarks=landmarks)
    result.save(tmp_path / "model.npz")
    coordinates = load(tmp_path / "model.npz").project(new).coordinates
    np.testing.assert_allclose(coordinates, result.coordinates[7:8])


@pytest.mark.parametrize(
    ("name", "options"),
    [("KreinSVC", {"landmarks": 10}), ("KreinSVC", {}), ("RelationalSVC", {"loss": "hinge"})],
)
def test_a_pickled_classifier_matches_one_on_the_matrix(name, options):
    from gpu_pe import estimators

    graph, classifier_type = make_graph(30), getattr(estimators, name)
    distances, labels = run_floyd_warshall(graph), np.arange(30) // 15
    expected = classifier_type(**options).fit(distances, labels).decision_function(distances)
    model = classifier_type(metric="geodesic", **options).fit(graph, labels)
    scores = pickle.loads(pickle.dumps(model)).decision_function(graph)
    np.testing.assert_allclose(scores, expected, atol=1e-3)


def test_the_commands_read_a_sparse_graph(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_npz("graph.npz", graph := make_graph(30))
    save_npz("new.npz", csr_array(([0.0], ([0], [7])), (1, 30)))
    assert (
        main(
            [
                "embed",
                "graph.npz",
                "--metric",
                "geodesic",
                "-k",
                "2",
                "--landmarks",
                "10",
                "-o",
                "model",
            ]
        )
        == 0
    )
    expected = embed(run_floyd_warshall(graph), 2, landmarks=10).coordinates
    np.testing.assert_allclose(load("model").coordinates, expected)
    assert main(["project", "model", "new.npz", "-o", "new"]) == 0
    projected = np.loadtxt("new/coordinates.tsv", skiprows=1, usecols=(1, 2))
    np.testing.assert_allclose(projected, expected[7])


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (csr_array(np.diag([1, 0, 1, 1, 0], 1)), "3 components, of sizes 3, 2, 1, and node 0"),
        (csr_array(np.diag([1, -2], 1)), "from node 1 to node 2 has -2"),
        (csr_array(np.diag([np.nan, 1], 1)), "from node 0 to node 1 has nan"),
        (csr_array(np.ones((2, 3))), "square"),
        (np.ones((3, 3)), "SciPy sparse matrix"),
    ],
)
def test_bad_graphs(graph, message):
    with pytest.raises(InputError, match=message):
        embed(graph, metric="geodesic")
