"""Distance matrices that are really non-Euclidean, with decaying and with flat spectra."""

import functools

import numpy as np
import pytest

import gpu_pe
from bench.timing import TINY, scale_size
from gpu_pe.backends import choose_backend

NAMES = {"braycurtis": "Bray-Curtis", "cityblock": "city-block", "chebyshev": "Chebyshev"}
LARGE = {"cpu": scale_size(10_000), "cuda": scale_size(32_768)}


def make_features(kind, n, seed=0):
    """Features that suit the metric."""
    random = np.random.default_rng(seed)
    if kind in ("braycurtis", "canberra"):  # clustered abundances
        sites = random.normal(size=(40, 6))[random.integers(40, size=n)]
        sites += 0.6 * random.normal(size=(n, 6))
        counts = np.exp(0.7 * sites @ random.normal(size=(6, 256)) + random.normal(size=(n, 256)))
        return counts / counts.sum(1, keepdims=True)
    if kind == "chebyshev":  # a cube: a flat spectrum
        return random.random((n, 32))
    return random.normal(size=(n, 32)) * 0.6 ** np.arange(32)  # city-block, with decaying scales


def make_distances(kind, n, dtype, backend="cpu"):
    """A matrix in the backend's own memory. The last one is kept."""
    return _make_cached_distances(kind, scale_size(n), dtype, backend)


@functools.lru_cache(maxsize=1)
def _make_cached_distances(kind, n, dtype, backend):
    features = choose_backend(backend).asarray(make_features(kind, n), dtype)
    # An emulator would take minutes to run the metric's kernel.
    distances = gpu_pe.pairwise_distances(features, metric=kind, backend="cpu" if TINY else backend)
    return choose_backend(backend).asarray(distances)


def describe_matrix(matrix):
    return f"n = {len(matrix):,}, {matrix.dtype}"


def as_tensor(array):
    """PyTorch's view of an array on the GPU. Without its CUDA build, the benchmark is skipped."""
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("PyTorch has no CUDA")
    return torch.from_dlpack(array)


def make_sample_ids(n):
    return [f"s{number}" for number in range(n)]
