"""The main job beside double centring and ``eigsh``, and the functions around it."""

import numpy as np
import pytest
from scipy.sparse import linalg
from skbio import DistanceMatrix
from skbio.stats.ordination import pcoa

import gpu_pe
from bench.matrices import LARGE, NAMES, describe_matrix, make_distances
from bench.plain import double_center, double_center_in_place
from bench.timing import scale_size
from gpu_pe.arrays import to_host
from gpu_pe.backends import BackendRequest
from gpu_pe.backends.cpu.kernels.simd import REGISTER_BYTES

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:skbio")
TOL = {"float32": 1e-5, "float64": 1e-8}


# The target follows the vector width: NUMBA_CPU_NAME and NUMBA_CPU_FEATURES select another.
SPEED_TARGET = 6 if REGISTER_BYTES == 64 else 4
CASES = [
    *((kind, 10_000, 16, dtype, SPEED_TARGET) for dtype in TOL for kind in NAMES),
    *(("canberra", 9001, 16, dtype, SPEED_TARGET) for dtype in TOL),
    *(("braycurtis", 10_000, k, "float32", 2) for k in (2, 64)),
    *(("braycurtis", n, 10, "float64", 1) for n in (400, 1000, 3001)),
]


def make_equivalent_eigsh(e, which="LM"):
    """Its tolerance is relative to each eigenvalue, and ours to the largest: loosen its own."""
    tol, sizes = TOL[e.coordinates.dtype.name], abs(to_host(e.eigenvalues))
    tol *= float(sizes.max() / sizes.min())
    return lambda centered: linalg.eigsh(centered, len(sizes), which=which, tol=tol)


def assert_same_eigenvalues(e, values):
    np.testing.assert_allclose(*(np.sort(to_host(v)) for v in (e.eigenvalues, values)), 1e-3)


@pytest.mark.parametrize(("kind", "n", "k", "dtype", "target"), CASES)
def test_embed(compare_peers, kind, n, k, dtype, target):
    matrix, results = make_distances(kind, n, dtype), []
    e = gpu_pe.embed(matrix, k, backend="cpu")
    eigsh = make_equivalent_eigsh(e)
    compare_peers(
        f"`embed`, {NAMES.get(kind, kind.title())}, {describe_matrix(matrix)}, "
        f"k = {k} ({e.passes} passes)",
        lambda: gpu_pe.embed(matrix, k, backend="cpu"),
        {"center + `eigsh`": lambda: results.append(eigsh(double_center(matrix))[0])},
        target=target,
    )
    vectors = np.asarray(e.projector.vectors.T, dtype)
    errors = to_host(double_center(matrix) @ vectors) - to_host(vectors) * to_host(e.eigenvalues)
    assert np.linalg.norm(errors, axis=0).max() < 1.2 * TOL[dtype] * float(abs(e.eigenvalues[0]))
    assert_same_eigenvalues(e, results[0])


def test_approximate_embedding(compare_peers, add_note):
    """The peer's validation is not timed. It hands over to scikit-bio-binaries if it finds them."""
    from skbio.binaries import available

    matrix, results = make_distances("braycurtis", 10_000, "float32"), []
    options, checked = {"select": "positive", "backend": "cpu"}, DistanceMatrix(matrix)
    expected = gpu_pe.embed(matrix, 16, **options).eigenvalues

    def run_fsvd():
        results.append(pcoa(checked, method="fsvd", dimensions=16, seed=0).eigvals.to_numpy())

    e = compare_peers(
        f"`embed`, {describe_matrix(matrix)}, 16 positive axes, `tol=0.01`",
        lambda: gpu_pe.embed(matrix, 16, tol=0.01, **options),
        {f"scikit-bio{'-binaries' if available() else ''} `fsvd`": run_fsvd},
        target=2,
    )
    ours, peer_error = (abs(values / expected - 1).max() for values in (e.eigenvalues, results[0]))
    add_note(
        f"With `tol=0.01` our worst eigenvalue is off by {ours:.2%}, "
        f"and `fsvd`'s by {peer_error:.2%}."
    )
    assert ours <= peer_error


@pytest.mark.parametrize("step", [-1, 4])
def test_odd_sizes(compare_peers, backend, step):
    """They should take at most a quarter longer than a round size."""
    n = scale_size(8192 if backend == "cpu" else 32_768, 272)
    whole = make_distances("braycurtis", n + 4, "float32", backend)
    odd, even = (whole[:size, :size].copy() for size in (n + step, n))
    compare_peers(
        f"`embed`, {describe_matrix(odd)}, k = 16",
        lambda: gpu_pe.embed(odd, 16, backend=backend),
        {f"ours at n = {n:,}": lambda: gpu_pe.embed(even, 16, backend=backend)},
        target=0.8,
    )


@pytest.mark.parametrize(("n", "k"), [(50, 10), (300, 10), (300, None), (1000, 10), (1001, None)])
def test_beside_pcoa(compare_peers, n, k):
    matrix = make_distances("braycurtis", n, "float64")
    compare_peers(
        f"`embed` as in a command, {describe_matrix(matrix)}, {f'k = {k}' if k else 'every axis'}",
        lambda: gpu_pe.embed(matrix, k, backend=BackendRequest("cpu", is_one_shot=True)),
        {"scikit-bio `pcoa`": lambda: pcoa(DistanceMatrix(matrix), dimensions=k or 0)},
    )


def run_lingoes(matrix, eigsh):
    """The correction only shifts the eigenvalues."""
    centered = double_center(matrix)
    return eigsh(centered)[0] - linalg.eigsh(centered, 1, which="SA", tol=1e-8)[0]


def run_cailliez(matrix, eigsh):
    """R's constant, the largest eigenvalue of a matrix of twice the size, found by ARPACK."""
    n, squares, roots = len(matrix), double_center(matrix), double_center_in_place(matrix.copy())

    def multiply_doubled(v):
        return np.append(2 * (squares @ v[n:]), -v[:n] - 4 * (roots @ v[n:]))

    doubled = linalg.LinearOperator((2 * n, 2 * n), multiply_doubled, dtype=float)
    corrected = matrix + linalg.eigs(doubled, 1, which="LR", tol=1e-8)[0][0].real
    np.fill_diagonal(corrected, 0)
    return eigsh(double_center(corrected))[0]


@pytest.mark.parametrize("peer", [run_lingoes, run_cailliez])
@pytest.mark.parametrize("n", [301, 1501])
def test_corrections(compare_peers, n, peer):
    matrix, results = make_distances("braycurtis", n, "float64"), []

    correction = peer.__name__.removeprefix("run_")

    def ours():
        return gpu_pe.embed(matrix, correction=correction, backend="cpu")

    eigsh = make_equivalent_eigsh(ours(), which="LA")
    job = f"`embed`, {correction.title()} correction, {describe_matrix(matrix)}"
    e = compare_peers(job, ours, {"center + ARPACK": lambda: results.append(peer(matrix, eigsh))})
    assert_same_eigenvalues(e, results[0])


@pytest.fixture(params=["small", "large"])
def matrix(request, backend):
    n, dtype = (LARGE[backend], "float32") if request.param == "large" else (301, "float64")
    return make_distances("braycurtis", n, dtype, backend)


def test_commonality(compare_peers, backend, matrix):
    compare_peers(
        f"`commonality`, {describe_matrix(matrix)}",
        lambda: gpu_pe.commonality(matrix, backend=backend),
        {"square and centre": lambda: double_center(matrix)},
        target=5 if backend == "cuda" and len(matrix) == LARGE["cuda"] else 1,
    )


def test_recenter(compare_peers, backend, matrix):
    input_matrix = gpu_pe.commonality(matrix, 0, backend=backend)

    def run_plain():
        means = input_matrix.mean(1, keepdims=True)
        result = input_matrix - means
        result -= means.T - means.mean()
        return result

    job = f"`recenter`, {describe_matrix(matrix)}"
    result = compare_peers(
        job, lambda: gpu_pe.recenter(input_matrix, backend=backend), {"subtract means": run_plain}
    )
    assert abs(result[:16] - run_plain()[:16]).max() < 1e-5


def test_project(compare_peers, backend, matrix):
    e, new = gpu_pe.embed(matrix, 10, backend=backend), matrix[: len(matrix) // 2]
    means, axes = (matrix * matrix).mean(0), (e.coordinates / e.eigenvalues).astype(matrix.dtype)
    projection = compare_peers(
        f"`project`, {len(new):,} objects, {describe_matrix(matrix)}",
        lambda: e.project(new, backend=backend),
        {"square, centre, multiply": lambda: (means - new * new) @ axes / 2},
    )
    assert abs(projection.coordinates - e.coordinates[: len(new)]).max() < 1e-3


@pytest.mark.parametrize("n", [301, 2003])
def test_signature(compare_peers, backend, n):
    matrix = make_distances("braycurtis", n, "float64", backend)
    peers = {"center + `eigvalsh`": lambda: np.linalg.eigvalsh(double_center(matrix))}
    job = f"`signature`, {describe_matrix(matrix)}"
    results = compare_peers(job, lambda: gpu_pe.signature(matrix, backend=backend), peers)
    assert results.negative == (peers["center + `eigvalsh`"]() < -results.tolerance).sum()
