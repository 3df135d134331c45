"""The headline GPU benchmarks. They need CuPy alone, and their inputs are made on the GPU."""

import numpy as np
import pytest
from scipy import sparse

import gpu_pe
from bench.matrices import LARGE, NAMES, as_tensor, describe_matrix, make_distances, make_features
from bench.plain import double_center
from bench.timing import TINY, measure_seconds, scale_size
from gpu_pe.backends import choose_backend
from gpu_pe.backends.scaling import DistanceScaling

pytestmark = pytest.mark.cuda
TOL = {"float32": 1e-5, "float64": 1e-8}


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def matrix():
    return make_distances("braycurtis", LARGE["cuda"], "float32", "cuda")


def make_equivalent_eigsh(embedding):
    """Our tolerance is relative to the largest eigenvalue.

    CuPy's is relative to each eigenvalue or, in older versions, absolute. SciPy's is relative.
    """
    linalg, magnitudes = (
        pytest.importorskip("cupyx.scipy.sparse.linalg"),
        abs(embedding.eigenvalues),
    )
    unit = magnitudes.min() if "relative" in linalg.eigsh.__doc__.lower() else 1
    tol = TOL[embedding.coordinates.dtype.name] * float(magnitudes.max() / unit)
    return lambda matrix: linalg.eigsh(double_center(matrix), len(magnitudes), tol=tol)


@pytest.mark.parametrize(
    ("kind", "n", "k", "dtype", "target"),
    [
        *((kind, 32_768, k, "float32", t) for kind in NAMES for k, t in ((16, 10), (64, 5))),
        ("braycurtis", 32_768, 16, "float64", 4),
        ("braycurtis", 8192, 16, "float32", 4),
        ("canberra", 20_011, 10, "float32", 4),
        ("braycurtis", 50_000, 16, "float32", 9),
    ],
)
def test_embed(compare_peers, cupy, kind, n, k, dtype, target):
    matrix = make_distances(kind, n, dtype, "cuda")
    embedding = gpu_pe.embed(matrix, k)
    run_eigsh = make_equivalent_eigsh(embedding)
    compare_peers(
        f"`embed`, {NAMES.get(kind, kind.title())}, {describe_matrix(matrix)}, "
        f"k = {k} ({embedding.passes} passes)",
        lambda: gpu_pe.embed(matrix, k),
        {"center + `eigsh`": lambda: run_eigsh(matrix)},
        target=target,
    )
    vectors, values = embedding.projector.vectors.astype(float), embedding.eigenvalues
    panels = (matrix[top : top + 4096].astype(float) for top in range(0, len(matrix), 4096))
    centered = vectors - vectors.mean(1, keepdims=True)
    products = -0.5 * cupy.concatenate([centered @ (panel * panel).T for panel in panels], 1)
    residuals = products - products.mean(1, keepdims=True) - values[:, None] * vectors
    assert cupy.linalg.norm(residuals, axis=1).max() < 1.2 * TOL[dtype] * abs(values).max()


def test_embed_from_the_host(compare_peers, cupy, matrix):
    host, run_eigsh = matrix.get(), make_equivalent_eigsh(gpu_pe.embed(matrix, 16))
    compare_peers(
        f"`embed` from a NumPy array, {describe_matrix(matrix)}, k = 16",
        lambda: gpu_pe.embed(host, 16, backend="cuda"),
        {"`asarray` + center + `eigsh`": lambda: run_eigsh(cupy.asarray(host))},
        target=4,
    )


def test_embed_beside_svd_lowrank(compare_peers, matrix):
    """The fastest approximation. It loses the eigenvalues' signs."""
    tensor, torch = as_tensor(matrix), pytest.importorskip("torch")
    peers = {
        "center + `torch.svd_lowrank`": lambda: torch.svd_lowrank(
            double_center(tensor), 26, niter=4
        )
    }
    compare_peers(
        f"`embed`, {describe_matrix(matrix)}, k = 16", lambda: gpu_pe.embed(matrix, 16), peers
    )


def test_product(compare_peers, cupy, matrix):
    backend, centered = choose_backend("cuda"), double_center(matrix)
    block = cupy.asarray(np.random.default_rng(0).normal(size=(16, len(matrix))), np.float32)
    compare_peers(
        f"One product with 16 vectors, {describe_matrix(matrix)}",
        lambda: backend.multiply_squared(matrix, block, DistanceScaling(), 0.5, True),
        {"cuBLAS on a centered copy": lambda: block @ centered},
        target=2,
    )


def test_commonality(compare_peers, matrix):
    job, peers = (
        f"`commonality`, {describe_matrix(matrix)}",
        {"square and center": lambda: double_center(matrix)},
    )
    compare_peers(job, lambda: gpu_pe.commonality(matrix), peers, target=5)


@pytest.mark.parametrize(("count", "target"), [(16, 2.5), (256, 1), (4096, 1)])
def test_dense_combinations(compare_peers, cupy, matrix, count, target):
    weights = cupy.asarray(
        np.random.default_rng(0).random((scale_size(count, 50), len(matrix))), np.float32
    )
    weights /= weights.sum(1, keepdims=True)

    def run_plain():
        products = weights @ (matrix * matrix)
        return products - (products * weights).sum(1, keepdims=True) / 2

    job = f"Theorem 3, {len(weights):,} dense combinations, {describe_matrix(matrix)}"
    peers = {"square, multiply, subtract": run_plain}
    result = compare_peers(
        job, lambda: gpu_pe.affine_squared_distances(matrix, weights), peers, target=target
    )
    assert abs(result - run_plain()).max() < 1e-4


@pytest.mark.parametrize("term_count", [2, 8])
def test_sparse_combinations(compare_peers, cupy, matrix, term_count):
    n, count, random = len(matrix), scale_size(16_384, 3), np.random.default_rng(0)
    members = (random.integers(n, size=(count, 1)) + 37 * np.arange(term_count)) % n
    parts = random.dirichlet(np.ones(term_count), count).ravel(), members.ravel()
    weights = sparse.csr_matrix((*parts, np.arange(count + 1) * term_count), (count, n))
    device_weights = pytest.importorskip("cupyx.scipy.sparse").csr_matrix(
        weights.astype(np.float32)
    )
    terms, members = cupy.asarray(parts[0].reshape(count, -1), np.float32), cupy.asarray(members)

    def run_plain():
        products = device_weights @ (matrix * matrix)
        at_members = products[cupy.arange(count)[:, None], members]
        return products - (at_members * terms).sum(1, keepdims=True) / 2

    job = f"Theorem 3, {count:,} combinations of {term_count}, {describe_matrix(matrix)}"
    result = compare_peers(
        job,
        lambda: gpu_pe.affine_squared_distances(matrix, weights),
        {"cuSPARSE": run_plain},
        target=5,
    )
    assert abs(result - run_plain()).max() < 1e-4


@pytest.mark.parametrize("test", [gpu_pe.permanova, gpu_pe.permdisp])
def test_group_tests(compare_peers, cupy, test):
    """Labels are random: under the null hypothesis the most statistics are recomputed."""
    matrix, permutations = (
        make_distances("braycurtis", scale_size(16_384, 40), "float32", "cuda"),
        scale_size(999, 19),
    )
    random = np.random.default_rng(0)
    labels = random.permutation(len(matrix)) % 4
    permuted = cupy.asarray(random.permuted(np.tile(labels, (permutations + 1, 1)), axis=1))

    def run_product():
        """Its permutations exist beforehand, which ours do not."""
        members = (permuted[:, None] == cupy.arange(4)[:, None]).astype("float32")
        members = members.reshape(-1, len(labels))
        return ((members @ (matrix * matrix)) * members).sum(1)

    job = f"`{test.__name__}`, 4 groups, {describe_matrix(matrix)}"
    target = 8 if test is gpu_pe.permanova else 1
    compare_peers(
        job,
        lambda: test(matrix, labels, permutations),
        {"a float32 cuBLAS product": run_product},
        target=target,
    )


@pytest.mark.parametrize(
    ("dtype", "n", "target"),
    [
        *(
            ("float32", n, t)
            for n, t in {4: 12, 8: 8, 16: 4, 32: 4, 45: 3.5, 64: 3.5, 128: 1, 256: 1}.items()
        ),
        *(("float64", n, t) for n, t in {8: 8, 32: 4, 64: 2, 128: 1}.items()),
    ],
)
def test_eigh_batch(compare_peers, cupy, dtype, n, target):
    from gpu_pe.backends.cuda import cusolver

    count = 2 if TINY else 31_000_000 // n**2
    points = cupy.asarray(np.random.default_rng(n).random((4, count, n)), dtype)
    stack = double_center(sum(abs(x[:, :, None] - x[:, None]) for x in points))
    # cuSOLVER's workspace overflows on millions of matrices.
    chunks = [stack[start : start + 30_000] for start in range(0, count, 30_000)]

    def run_vendor():
        for chunk in chunks:
            cusolver.run_syev_batched(chunk.copy(), cupy.empty(chunk.shape[:2], dtype), True)

    peers = {"CuPy": lambda: [cupy.linalg.eigh(chunk) for chunk in chunks]} if n <= 64 else {}
    if cusolver.load_library():
        peers["XsyevBatched"] = run_vendor
    job = f"`eigh_batch`, {count:,} of n = {n}, {dtype}"
    result = compare_peers(job, lambda: gpu_pe.eigh_batch(stack), peers, target=target)
    matrices, values, vectors = (array[-20:].get().astype(float) for array in (stack, *result))
    bound = 8 * n * np.finfo(dtype).eps
    assert abs(matrices @ vectors - vectors * values[:, None]).max() < bound * abs(values).max()


def test_cityblock(compare_peers, cupy):
    x = cupy.asarray(make_features("braycurtis", scale_size(16_384, 20)), np.float32)
    tensor, torch = as_tensor(x), pytest.importorskip("torch")
    job, peers = (
        f"`cityblock`, {len(x):,} x 256, float32",
        {"`torch.cdist`": lambda: torch.cdist(tensor, tensor, p=1)},
    )
    compare_peers(job, lambda: gpu_pe.pairwise_distances(x, metric="cityblock"), peers, target=15)


@pytest.mark.parametrize(("n", "length"), [(8192, 160), (2048, 960)])
def test_dtw(add_note, cupy, n, length):
    n, length = scale_size(n, 5), scale_size(length, 20)
    x = cupy.asarray(np.random.default_rng(0).normal(size=(n, length)).cumsum(1), np.float32)
    rate = (
        n
        * (n - 1)
        / 2
        * length**2
        / measure_seconds(lambda: gpu_pe.pairwise_distances(x, metric="dtw"))
    )
    add_note(f"DTW of {n:,} series of {length}, {rate:.3g} cells a second; target 3e12 on an H100.")
