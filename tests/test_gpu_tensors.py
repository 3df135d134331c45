"""PyTorch and JAX arrays on a real GPU, which the backend reads through DLPack."""

import os

import numpy as np
import pytest

import gpu_pe
from gpu_pe.arrays import is_on_device
from tests.spaces import (
    assert_close,
    compute_commonality,
    make_cityblock,
    make_points,
    select_largest,
)

pytestmark = pytest.mark.cuda


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("PyTorch has no GPU")
    return torch


@pytest.fixture
def jax():
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("JAX has no GPU")
    return jax


def assert_embeds(array, host_values, k=4, tolerance=2e-5):
    """The eigenvalues are those of the same numbers in float64, and the result stays on the GPU."""
    embedding = gpu_pe.embed(array, k)
    expected = select_largest(np.linalg.eigvalsh(compute_commonality(host_values)), k)
    assert (embedding.backend, is_on_device(embedding.coordinates)) == ("cuda", True)
    assert_close(embedding.eigenvalues, expected, tolerance)
    return embedding


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
@pytest.mark.parametrize("layout", ["contiguous", "transposed", "strided"])
def test_torch_tensors(torch, dtype, layout):
    tensor = torch.tensor(make_cityblock(602), device="cuda").to(getattr(torch, dtype))
    tensor = {"contiguous": tensor, "transposed": tensor.T, "strided": tensor[::2, ::2]}[layout]
    assert_embeds(tensor, tensor.double().cpu().numpy())


def test_a_tensor_that_requires_grad(torch):
    values = make_cityblock(301)
    assert_embeds(2 * torch.tensor(values / 2, device="cuda", requires_grad=True), values)


def test_a_tensor_produced_on_a_side_stream(torch):
    """The matrix is written after a delay, so reading it without waiting would find NaN."""
    values = make_cityblock(301)
    source = torch.tensor(values, device="cuda")
    tensor = torch.full_like(source, torch.nan)
    assert_embeds(source, values)  # compiles the kernels, which would outlast the delay
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(500_000_000)
        assert_embeds(tensor.copy_(source), values)


@pytest.mark.parametrize("offset", [0, 10])
def test_cdist_with_its_default_rounding(torch, offset):
    """It computes |x|^2 + |y|^2 - 2 x'y, so its diagonal is not zero."""
    points = make_points(1001, 8) + offset
    x = torch.tensor(points, device="cuda", dtype=torch.float32)
    embedding = gpu_pe.embed(torch.cdist(x, x), 8)
    assert_close(embedding.eigenvalues, np.linalg.svd(points - points.mean(0))[1] ** 2, 1e-4)
    assert embedding.signature.negative == 0


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_jax_arrays(jax, dtype, is_transposed):
    array = jax.numpy.asarray(make_cityblock(301), dtype)
    assert_embeds(array.T if is_transposed else array, np.asarray(array, np.float64))
