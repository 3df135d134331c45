"""Theorem 3 beside square, multiply, subtract."""

import numpy as np
import pytest
from scipy import sparse

import gpu_pe
from bench.matrices import LARGE, describe_matrix, make_distances
from bench.timing import scale_size
from gpu_pe.arrays import to_host
from gpu_pe.backends import choose_backend
from tests.spaces import assert_close

PEER = "square, multiply, subtract"


def make_dense_weights(matrix, m, backend, seed=0):
    """The weights in float64 and, for the peer, in the matrix's dtype."""
    values = np.random.default_rng(seed).dirichlet(np.ones(len(matrix)), m)
    weights = choose_backend(backend).asarray(values)
    return weights, weights.astype(matrix.dtype)


def compute_baseline(matrix, weights):
    products = weights @ (matrix * matrix)
    products -= (products * weights).sum(1, keepdims=True) / 2
    return products


def compare_distances(compare_peers, backend, description, matrix, weights, run_peer, target):
    result = compare_peers(
        f"`affine_squared_distances`, {description}, {describe_matrix(matrix)}",
        lambda: gpu_pe.affine_squared_distances(matrix, weights, backend=backend),
        {PEER: run_peer},
        target=target,
    )
    assert_close(result[:16], to_host(run_peer()[:16]), 2e-5)


def compare_dense(compare_peers, backend, n, dtype, m, target):
    matrix = make_distances("braycurtis", n, dtype, backend)
    weights, rounded = make_dense_weights(matrix, m, backend)
    compare_distances(
        compare_peers,
        backend,
        f"{m:,} dense",
        matrix,
        weights,
        lambda: compute_baseline(matrix, rounded),
        target,
    )


def compare_sparse(compare_peers, backend, n, dtype, term_count, target):
    matrix, random = (
        make_distances("braycurtis", scale_size(n, 40), dtype, backend),
        np.random.default_rng(0),
    )
    n, m = len(matrix), len(matrix) // 2
    members, values = (
        random.integers(n, size=(m, term_count)),
        random.dirichlet(np.ones(term_count), m),
    )
    parts = values.ravel().astype(dtype), members.ravel(), np.arange(m + 1) * term_count
    weights, xp = sparse.csr_matrix(parts, (m, n)), choose_backend(backend).xp
    members, values = xp.asarray(members), xp.asarray(values, dtype)
    if backend == "cuda":
        from cupyx.scipy.sparse import csr_matrix

        weights = csr_matrix(weights)

    def run_peer():
        products = weights @ (matrix * matrix)
        products -= (xp.take_along_axis(products, members, 1) * values).sum(1, keepdims=True) / 2
        return products

    compare_distances(
        compare_peers, backend, f"{m:,} of {term_count} terms", matrix, weights, run_peer, target
    )


@pytest.mark.parametrize("m", [1, 16, 256, 1024])
def test_dense(compare_peers, backend, m):
    m = 4096 if (backend, m) == ("cuda", 1024) else m
    target = 1 if m > 16 else 2.5
    compare_dense(compare_peers, backend, LARGE[backend], "float32", scale_size(m), target)


@pytest.mark.parametrize("term_count", [2, 8])
def test_sparse(compare_peers, backend, term_count):
    compare_sparse(
        compare_peers,
        backend,
        LARGE[backend],
        "float32",
        term_count,
        {"cpu": 2, "cuda": 5}[backend],
    )


@pytest.fixture
def matrix(backend):
    return make_distances("braycurtis", LARGE[backend], "float32", backend)


def test_nearest_combination(compare_peers, backend, matrix):
    weights, rounded = make_dense_weights(matrix, 8, backend)
    compare_peers(
        f"`nearest_combination`, 8 dense, {describe_matrix(matrix)}",
        lambda: gpu_pe.nearest_combination(matrix, weights, backend=backend),
        {PEER: lambda: compute_baseline(matrix, rounded).argmin(0)},
    )


def test_affine_combinations(compare_peers, backend, matrix):
    (weights, rounded), new = make_dense_weights(matrix, 8, backend), matrix[: len(matrix) // 2]

    def run_gpu_pe():
        combinations = gpu_pe.affine_combinations(matrix, weights, backend=backend)
        return combinations.squared_distances(new, backend=backend)

    def run_peer():
        variances = ((rounded @ (matrix * matrix)) * rounded).sum(1, keepdims=True) / 2
        return rounded @ (new * new).T - variances

    description = (
        f"`affine_combinations`, 8 dense, then {len(new):,} new objects, {describe_matrix(matrix)}"
    )
    assert_close(
        compare_peers(description, run_gpu_pe, {PEER: run_peer}), to_host(run_peer()), 2e-5
    )


def test_affine_between(compare_peers, backend, matrix):
    """The peer's terms cancel where two combinations are close."""
    weights, rounded = make_dense_weights(matrix, 16, backend)

    def run_peer():
        cross = rounded @ (matrix * matrix) @ rounded.T
        return cross - (cross.diagonal() + cross.diagonal()[:, None]) / 2

    description = f"`affine_between`, 16 dense, {describe_matrix(matrix)}"
    compare_peers(
        description,
        lambda: gpu_pe.affine_between(matrix, weights, backend=backend),
        {PEER: run_peer},
    )


def test_affine_inner_products(compare_peers, backend, matrix):
    sets, (a, b, c, d) = zip(
        *(make_dense_weights(matrix, 16, backend, s) for s in range(4)), strict=True
    )
    compare_peers(
        f"`affine_inner_products`, 16 dense, {describe_matrix(matrix)}",
        lambda: gpu_pe.affine_inner_products(matrix, *sets, backend=backend),
        {PEER: lambda: ((a - b) @ (matrix * matrix) * (d - c)).sum(1) / 2},
    )


@pytest.mark.parametrize("kind", ["dense", "sparse"])
@pytest.mark.parametrize(("n", "dtype"), [(301, "float64"), (2003, "float32"), (6001, "float64")])
def test_other_sizes(compare_peers, backend, kind, n, dtype):
    if kind == "dense":
        compare_dense(compare_peers, backend, n, dtype, 8, 2.5)
    else:
        compare_sparse(compare_peers, backend, n, dtype, 3, 2)


def test_centroid_weights(compare_peers):
    labels = np.array([f"site {i % 50}" for i in range(100_000)])

    def run_peer():
        _, codes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
        return sparse.csr_array((1 / sizes[codes], (codes, np.arange(len(codes)))))

    description = "`centroid_weights`, 100,000 labels"
    result = compare_peers(
        description, lambda: gpu_pe.centroid_weights(labels), {"`unique` + `csr_array`": run_peer}
    )
    assert abs(result.values - run_peer()).max() == 0


def test_coaxial_weights(compare_peers):
    random, n = np.random.default_rng(0), 100_000
    (x, y), t = random.integers(n, size=(2, n)), random.random(n)

    def run_peer():
        coordinates = np.tile(np.arange(n), 2), np.append(x, y)
        return sparse.csr_array((np.append(1 - t, t), coordinates), (n, n))

    description = "`coaxial_weights`, 100,000 points"
    result = compare_peers(
        description, lambda: gpu_pe.coaxial_weights(n, x, y, t), {"`csr_array`": run_peer}
    )
    assert abs(result - run_peer()).max() == 0
