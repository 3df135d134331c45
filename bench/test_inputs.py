"""``embed`` on inputs that nothing was tuned on: other layouts, types and kinds of distance."""

import numpy as np
import pandas as pd
import pytest
from scipy.cluster.hierarchy import cophenet, linkage
from scipy.sparse.csgraph import shortest_path
from scipy.spatial.distance import pdist, squareform
from sklearn.datasets import load_digits, make_swiss_roll
from sklearn.neighbors import kneighbors_graph

import gpu_pe
from bench.matrices import describe_matrix, make_distances, make_features, make_sample_ids
from bench.plain import double_center, double_center_in_place
from bench.test_embed import assert_same_eigenvalues, make_equivalent_eigsh
from tests.metric_references import make_abundances, make_walks, make_words


def make_strided_view(matrix):
    wide = np.empty((len(matrix), 2 * len(matrix)), matrix.dtype)
    wide[:, ::2] = matrix
    return wide[:, ::2]


# How to make the input from a float32 matrix, how the peer centres it, and our options.
INPUT_FORMATS = {
    "Fortran order": (np.asfortranarray, double_center, {}),
    "A corner of a larger array": (lambda d: d[:-1000, :-1000], double_center, {}),
    "Every other column of an array": (make_strided_view, double_center, {}),
    "int32": (
        lambda d: (1000 * d).astype("i4"),
        lambda d: double_center_in_place(np.square(d, dtype=float)),
        {},
    ),
    "A condensed vector": (squareform, lambda d: double_center_in_place(squareform(d * d)), {}),
    "A pandas frame": (
        lambda d: pd.DataFrame(d, *[make_sample_ids(len(d))] * 2),
        lambda frame: double_center(frame.to_numpy()),
        {},
    ),
    "Squared distances": (np.square, lambda s: double_center_in_place(s.copy()), {"squared": True}),
    "Similarities": (
        lambda d: 1 - d,
        lambda k: double_center_in_place(k.copy(), 1),
        {"similarities": True},
    ),
}


def make_geodesics(n):
    graph = kneighbors_graph(make_swiss_roll(n, random_state=0)[0], 8, mode="distance")
    return shortest_path(graph, directed=False)


SPACES = {
    "Geodesics on a Swiss roll": lambda: make_geodesics(2111),
    "A tree's cophenetic distances": lambda: squareform(
        cophenet(linkage(make_features("cityblock", 4567), "average"))
    ),
    "Canberra on handwritten digits": lambda: squareform(pdist(load_digits().data, "canberra")),
    "Jaccard on random counts": lambda: gpu_pe.pairwise_distances(
        make_abundances(3333, 300), metric="jaccard"
    ),
    "DTW on random walks": lambda: gpu_pe.pairwise_distances(
        make_walks(5555, 20, 30), metric="dtw"
    ),
    "Levenshtein": lambda: gpu_pe.pairwise_distances(
        make_words(2999, 30, 60), metric="levenshtein"
    ),
}


def compare_with_eigsh(compare_peers, job, data, center, **options):
    def run_embed():
        return gpu_pe.embed(data, backend="cpu", **options)

    eigsh, peer_eigenvalues = make_equivalent_eigsh(run_embed()), []
    embedding = compare_peers(
        job,
        run_embed,
        {"centre + `eigsh`": lambda: peer_eigenvalues.append(eigsh(center(data))[0])},
    )
    assert_same_eigenvalues(embedding, peer_eigenvalues[0])


@pytest.mark.parametrize("name", INPUT_FORMATS)
def test_input_formats(compare_peers, name):
    convert, center, options = INPUT_FORMATS[name]
    data = convert(make_distances("braycurtis", 6007, "float32"))
    n = len(data) if data.ndim == 2 else 6007
    compare_with_eigsh(compare_peers, f"{name}, n = {n:,}", data, center, **options)


@pytest.mark.parametrize("name", SPACES)
def test_spaces(compare_peers, name):
    matrix = SPACES[name]()
    compare_with_eigsh(compare_peers, f"{name}, {describe_matrix(matrix)}", matrix, double_center)


def test_raw_objects(compare_peers):
    def center(x):
        return double_center_in_place(squareform(pdist(x, "braycurtis") ** 2))

    job = "Abundances, 3,001 x 256, with `metric=`; the peer starts with `pdist`"
    compare_with_eigsh(
        compare_peers, job, make_features("braycurtis", 3001), center, metric="braycurtis"
    )
