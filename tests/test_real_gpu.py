"""What only a real GPU can show. An emulator runs these at small sizes, or not at all."""

import numpy as np
import pytest

import gpu_pe
from tests.spaces import assert_close, compute_cycle_eigenvalues, make_cycle, select_largest

pytestmark = pytest.mark.cuda


@pytest.fixture
def cupy():
    import cupy

    return cupy


def choose_size(cupy, real, emulated):
    return emulated if hasattr(cupy, "__cuda_on_cpu__") else real


def test_offsets_beyond_32_bits(cupy):
    n = choose_size(cupy, 50_001, 301)
    if cupy.cuda.runtime.memGetInfo()[0] < 4.5 * n * n:
        pytest.skip("needs 11 GB on the GPU")
    positions = cupy.arange(n, dtype="float32")
    distances = positions[:, None] - positions
    cupy.abs(distances, out=distances)
    e = gpu_pe.embed(distances)
    assert_close(e.eigenvalues, [n * (n**2 - 1) / 12], 1e-5)
    assert_close(abs(e.project(distances[-2:]).coordinates), [[(n - 3) / 2], [(n - 1) / 2]], 1e-4)
    distances[-1, -2] = np.nan
    with pytest.raises(ValueError, match=rf"D\[{n - 1}, {n - 2}\]"):
        gpu_pe.embed(distances)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("fraction", [None, 0.5])
def test_another_stream_and_a_matrix_above_the_budget(cupy, dtype, fraction):
    n = choose_size(cupy, 9001, 259)
    if fraction and n < 9001:
        pytest.skip("the solver alone needs more than half of so small a matrix")
    distances = make_cycle(n).astype(dtype)
    memory = fraction and int(fraction * distances.nbytes)
    with cupy.cuda.Stream(non_blocking=True):
        e = gpu_pe.embed(distances, 4, backend="cuda", memory=memory)
    assert_close(e.eigenvalues, select_largest(compute_cycle_eigenvalues(n), 4), 1e-5)
