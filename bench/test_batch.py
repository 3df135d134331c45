"""Stacks of small matrices, beside NumPy, PyTorch, CuPy, JAX and cuSOLVER's batched solver."""

from importlib.util import find_spec

import numpy as np
import pytest
from scipy.linalg import orthogonal_procrustes

from bench.plain import double_center
from bench.timing import TINY, measure_peak_bytes
from gpu_pe.arrays import as_array, to_host
from gpu_pe.backends import choose_backend
from gpu_pe.geometry.batch import embed_batch
from gpu_pe.geometry.embed import embed
from gpu_pe.geometry.procrustes import align
from gpu_pe.memory import format_bytes
from gpu_pe.solvers.batched import eigh_batch, eigvalsh_batch
from gpu_pe.threads import split_range

SIZES = [4, 5, 8, 13, 16, 32, 45, 64, 100, 128, 256]
# The target ratio up to each size.
TARGETS = {"float32": {8: 8, 16: 4, 64: 2.5, 256: 1}, "float64": {64: 2.5, 256: 1}}


def make_distance_stack(n, dtype, backend):
    """City-block distances in a 4-cube: a million numbers for a CPU, 32 million for a GPU."""
    count = 3 if TINY else (31_000_000 if backend == "cuda" else 1_000_000) // n**2
    points = np.random.default_rng(n).random((4, count, n)).astype(dtype)
    return sum(abs(x[:, :, None] - x[:, None]) for x in choose_backend(backend).asarray(points))


def make_peers(stack, backend, name="eigh", job=lambda solve, chunk: solve(chunk)):
    """``job`` on the stack with each library's solver."""
    solvers = {
        "CuPy" if backend == "cuda" else "NumPy": getattr(choose_backend(backend).xp.linalg, name)
    }
    if backend == "cpu" and find_spec("torch"):
        import torch

        solvers["PyTorch"] = lambda chunk: getattr(torch.linalg, name)(torch.from_numpy(chunk))
    # cuSOLVER's workspace overflows on millions of matrices.
    chunks = split_range(len(stack), 30_000 if backend == "cuda" else len(stack))
    return {
        peer: lambda solve=solve: [job(solve, stack[rows]) for rows in chunks]
        for peer, solve in solvers.items()
    }


def describe_stack(stack):
    return f"{len(stack):,} of n = {stack.shape[1]}, {stack.dtype}"


def get_target(dtype, n):
    return next(ratio for size, ratio in TARGETS[dtype].items() if n <= size)


@pytest.mark.parametrize("n", SIZES)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_eigh_batch(compare_peers, dtype, n):
    backend = "cpu"  # test_gpu.py has the GPU
    stack = double_center(make_distance_stack(n, dtype, backend))
    result = compare_peers(
        f"`eigh_batch`, {describe_stack(stack)}",
        lambda: eigh_batch(stack, backend=backend),
        make_peers(stack, backend),
        target=get_target(dtype, n),
    )
    b, values, vectors = (to_host(array[-20:]).astype(float) for array in (stack, *result))
    bound = 8 * n * np.finfo(dtype).eps
    assert abs(b @ vectors - vectors * values[:, None]).max() < bound * abs(values).max()
    assert abs(vectors.swapaxes(1, 2) @ vectors - np.eye(n)).max() < bound


@pytest.mark.parametrize("n", [5, 100])
def test_eigvalsh_batch(compare_peers, backend, n):
    stack = double_center(make_distance_stack(n, "float32", backend))
    values = compare_peers(
        f"`eigvalsh_batch`, {describe_stack(stack)}",
        lambda: eigvalsh_batch(stack, backend=backend),
        make_peers(stack, backend, "eigvalsh"),
        target=2,
    )
    expected = np.linalg.eigvalsh(to_host(stack[-20:]).astype(float))
    np.testing.assert_allclose(to_host(values[-20:]), expected, atol=1e-5 * expected.max())


@pytest.mark.parametrize(
    ("n", "dtype"), [(5, "float32"), (13, "float64"), (45, "float64"), (100, "float32")]
)
def test_embed_batch(compare_peers, backend, dtype, n):
    """The peers validate nothing, fix no signs and, given float32, may work in float32."""
    stack, xp, k = make_distance_stack(n, dtype, backend), choose_backend(backend).xp, 3

    def embed_with_numpy(solve, chunk):
        values, vectors = map(as_array, solve(double_center(chunk)))
        chosen = xp.argsort(-abs(values), axis=1)[:, :k]
        values = xp.take_along_axis(values, chosen, 1)
        return xp.take_along_axis(vectors, chosen[:, None], 2) * xp.sqrt(abs(values))[:, None]

    peers = make_peers(stack, backend, job=embed_with_numpy)
    job = f"`embed_batch`, {describe_stack(stack)}, k = {k}"
    result = compare_peers(job, lambda: embed_batch(stack, k, backend=backend), peers, target=2)
    one = embed(to_host(stack[-1]), k, backend="cpu")
    np.testing.assert_allclose(to_host(result.coordinates[-1]), one.coordinates, atol=1e-5)


def test_embed_batch_of_different_sizes(compare_peers):
    matrices = [one for n in range(5, 41) for one in make_distance_stack(n, "float64", "cpu")[:300]]

    def run_loop():
        return [np.linalg.eigh(double_center(one[None])) for one in matrices]

    job = f"`embed_batch`, a list of {len(matrices):,} with n = 5 to 40"
    result = compare_peers(
        job, lambda: embed_batch(matrices, 3, backend="cpu"), {"NumPy": run_loop}, target=2
    )
    assert len(result.coordinates) == len(matrices)


@pytest.mark.parametrize("k", [3, 10])
def test_align(compare_peers, k):
    """The peer ignores the signs of the axes, so it has one problem a replicate to our two."""
    stack = make_distance_stack(30, "float64", "cpu")
    replicates, reference = embed_batch(stack, k, backend="cpu"), embed(stack.mean(axis=0), k)

    def run_loop():
        y = reference.coordinates
        return [x @ orthogonal_procrustes(x, y)[0] for x in replicates.coordinates]

    job = f"`align`, {describe_stack(stack)}, k = {k}"
    result = compare_peers(
        job, lambda: align(replicates, reference, backend="cpu"), {"SciPy": run_loop}, target=2
    )
    assert np.isfinite(result.displacement).all()


def test_memory_beyond_the_result(add_note):
    stack = np.broadcast_to(make_distance_stack(16, "float32", "cpu")[0], (500_000, 16, 16))
    embed_batch(stack[:1000], 3, backend="cpu")
    extra = measure_peak_bytes(lambda: eigh_batch(stack, backend="cpu")) - stack.nbytes * 17 // 16
    whole = measure_peak_bytes(lambda: embed_batch(stack, 3, backend="cpu"))
    whole -= len(stack) * (16 * 3 * 4 + 8 * 8)  # coordinates, and eight figures for each matrix
    stack_size, eigh_size, embed_size = map(format_bytes, (stack.nbytes, extra, whole))
    add_note(
        f"Beyond the result, {stack_size} takes {eigh_size} in `eigh_batch` "
        f"and {embed_size} in `embed_batch`."
    )
