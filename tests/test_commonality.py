"""The commonality about any centre, and Theorem 1."""

import numpy as np
import pytest

import gpu_pe
from tests.spaces import STAR, assert_close, compute_commonality, make_cityblock

DISTANCES = make_cityblock(83)
WEIGHTS = np.random.default_rng(0).normal(size=83) / 20
WEIGHTS += (1 - WEIGHTS.sum()) / 83
CENTRES = [(None, None), (5, np.eye(83)[5]), (WEIGHTS, WEIGHTS)]


@pytest.mark.parametrize(("dtype", "precision"), [(np.float32, 1e-6), (np.float64, 1e-13)])
@pytest.mark.parametrize(("center", "weights"), CENTRES)
def test_about_any_centre(backend, dtype, precision, center, weights):
    result = gpu_pe.commonality(DISTANCES.astype(dtype), center, backend=backend)
    assert result.dtype == dtype
    assert_close(result, compute_commonality(DISTANCES, weights), precision)
    np.testing.assert_array_equal(result, result.T)


def test_the_centre_is_exactly_zero(backend):
    result = gpu_pe.commonality(np.square(STAR), 0, squared=True, backend=backend)
    assert result.tolist() == [[0, 0, 0, 0], [0, 1, -1, -1], [0, -1, 1, -1], [0, -1, -1, 1]]


@pytest.mark.parametrize(("center", "weights"), CENTRES)
def test_recenter_needs_no_distances(backend, center, weights):
    for _, earlier in CENTRES:
        moved = gpu_pe.recenter(compute_commonality(DISTANCES, earlier), center, backend=backend)
        assert_close(moved, compute_commonality(DISTANCES, weights), 1e-13)


def test_a_large_matrix():
    distances = make_cityblock(1100)
    assert_close(
        gpu_pe.commonality(distances, backend="cpu"), compute_commonality(distances), 1e-13
    )


@pytest.mark.parametrize("scale", [1e-22, 1e20])
def test_squares_beyond_float32_are_rejected(scale):
    with pytest.raises(ValueError, match="out of the range of float32"):
        gpu_pe.commonality(np.float32(STAR) * np.float32(scale))


def test_recenter_rejects_an_invalid_commonality_matrix(backend):
    with pytest.raises(ValueError, match=r"symmetric, but K\[0, 1\] = 2.0"):
        gpu_pe.recenter([[1.0, 2], [-3, 1]], 0, backend=backend)
    with pytest.raises(ValueError, match=r"NaN: K\[1, 1\]"):
        gpu_pe.recenter([[1, 2], [2, np.nan]], 0, backend=backend)
