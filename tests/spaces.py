"""Small spaces with known answers, and plain float64 references."""

import numpy as np

from gpu_pe.arrays import to_host

LINE = [[0, 1, 3], [1, 0, 2], [3, 2, 0]]
BENT = [[0, 1, 3], [1, 0, 1], [3, 1, 0]]
STAR = [[0, 1, 1, 1], [1, 0, 2, 2], [1, 2, 0, 2], [1, 2, 2, 0]]
K23 = [[0, 2, 1, 1, 1], [2, 0, 1, 1, 1], [1, 1, 0, 2, 2], [1, 1, 2, 0, 2], [1, 1, 2, 2, 0]]


def make_cycle(n):
    steps = abs(np.subtract.outer(np.arange(n), np.arange(n)))
    return np.minimum(steps, n - steps).astype(float)


def compute_cycle_eigenvalues(n):
    k = np.arange(1, n)
    angles = np.pi * k / n
    return (-1.0) ** (k + 1) * n / (4 * np.sin(angles) ** 2) * (np.cos(angles) if n % 2 else 1)


def make_hamming_cube(bits):
    corners = np.arange(2**bits)
    return np.bitwise_count(corners[:, None] ^ corners).astype(float)


def compute_minkowski(x, y=None, p=1):
    y = x if y is None else y
    return sum(abs(np.subtract.outer(a, b)) ** p for a, b in zip(x.T, y.T, strict=True)) ** (1 / p)


def make_points(n, features=5, seed=0):
    return np.random.default_rng(seed).normal(size=(n, features)) * 0.8 ** np.arange(features)


def make_cityblock(n, seed=0):
    """A metric with many negative axes."""
    return compute_minkowski(make_points(n, seed=seed))


def compute_commonality(distances, weights=None):
    """The commonality, straight from its definition."""
    squares = np.asarray(distances, float) ** 2
    n = len(squares)
    projector = np.eye(n) - (np.full(n, 1 / n) if weights is None else weights)
    return -projector @ squares @ projector.T / 2


def select_largest(values, k):
    return values[np.argsort(-abs(values))[:k]]


def compute_intervals(embedding):
    """Squared intervals between all embedded objects."""
    x, signs = to_host(embedding.coordinates).astype(float), to_host(embedding.signs)
    return (x[:, None] - x) ** 2 @ signs


def assert_close(actual, expected, tolerance):
    """Equal within a fraction of the largest expected magnitude. No tolerance is absolute."""
    actual, expected = to_host(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, 0, tolerance * abs(expected).max(initial=0))
