"""Embeddings of small matrices, against closed forms and R."""

import json

import numpy as np
import pandas as pd
import pytest

import gpu_pe
from gpu_pe.arrays import is_on_device, to_host
from gpu_pe.backends import choose_backend
from tests.spaces import (
    BENT,
    K23,
    LINE,
    STAR,
    assert_close,
    compute_commonality,
    compute_cycle_eigenvalues,
    compute_intervals,
    compute_minkowski,
    make_cityblock,
    make_cycle,
    make_hamming_cube,
    make_points,
)

REFERENCES = "eurodist", "dune_bray", "varespec_bray", "moving_pictures", "hapmap"


def counts(signature):
    return signature.positive, signature.negative, signature.zero


@pytest.mark.parametrize(
    ("distances", "eigenvalues"),
    [
        (LINE, [14 / 3]),
        (BENT, [9 / 2, -5 / 6]),
        (STAR, [2, 2, -1 / 4]),
        (make_cycle(4), [2, 2, -1]),
        (K23, [2, 2, 2, -8 / 5]),
        (1 - np.eye(7), [1 / 2] * 6),
        (make_hamming_cube(8), [512] * 8 + [-64] * 28),
        (make_cycle(9), sorted(compute_cycle_eigenvalues(9), key=abs, reverse=True)),
        ([[0, 2], [2, 0]], [2]),
    ],
)
def test_exact_examples(backend, distances, eigenvalues):
    e = gpu_pe.embed(distances, None, backend=backend)
    assert_close(e.eigenvalues, eigenvalues, 1e-13)
    assert_close(compute_intervals(e), np.square(distances), 1e-13)
    p, q = sum(v > 0 for v in eigenvalues), sum(v < 0 for v in eigenvalues)
    assert counts(e.signature) == (p, q, len(distances) - p - q)
    assert (e.signature.exact, e.backend) == (True, backend)
    assert e.explained.sum() == pytest.approx(1)
    assert abs(e.residuals).max() < 1e-13 * eigenvalues[0]


@pytest.mark.parametrize("name", REFERENCES)
def test_real_matrices_agree_with_r(backend, data, name):
    r = json.loads((data / "reference" / f"{name}.json").read_text())
    matrix = gpu_pe.read_distances(data / r["matrix"])
    e = gpu_pe.embed(matrix, None, backend=backend)
    nonzero = [v for v in r["eigenvalues"] if abs(v) > 1e-10 * r["eigenvalues"][0]]
    assert_close(np.sort(e.eigenvalues)[::-1], nonzero, 1e-12)
    assert e.trace == pytest.approx(r["trace"], 1e-12)
    assert list(e.ids) == r["ids"]
    unrounded = gpu_pe.signature(matrix.values, backend=backend)
    assert counts(unrounded)[:2] == (r["signature"]["p"], r["signature"]["q"])
    classical = gpu_pe.embed(matrix, 2, select="positive", backend=backend).coordinates
    for ours, peer_error in zip(
        classical.T, (r["cmdscale_axis1"], r["cmdscale_axis2"]), strict=True
    ):
        assert_close(ours * np.sign(ours @ peer_error), peer_error, 1e-10)


def test_a_negative_axis_is_not_classified_as_positive(backend, data):
    cities = gpu_pe.read_distances(data / "matrices" / "eurodist.csv")
    e = gpu_pe.embed(cities, 3, backend=backend)
    assert e.eigenvalues.round().tolist() == [19_538_377, 11_856_555, -2_251_844]
    assert e.axis_names == ["axis1", "axis2", "axis3_negative"]
    third = gpu_pe.embed(cities, 3, select="positive", backend=backend).eigenvalues[2]
    assert round(third) == 1_528_844


def test_more_axes_than_exist(backend):
    assert gpu_pe.embed(STAR, 4, backend=backend).signs.tolist() == [1, 1, -1]
    assert gpu_pe.embed(STAR, 4, select="positive", backend=backend).signs.tolist() == [1, 1]


def test_explained_proportions_and_residuals_under_truncation(backend):
    for k in 1, 2, 3:
        e = gpu_pe.embed(STAR, k, backend=backend)
        assert e.explained[0] == pytest.approx(4 / (8 + 1 / 16))
        assert e.explained_trace[0] == pytest.approx(2 / 3.75)
    e = gpu_pe.embed(STAR, 2, backend=backend)
    assert_close(e.residuals, [-3 / 16, -1 / 48, -1 / 48, -1 / 48], 1e-13)
    assert e.relative_error == pytest.approx(0.25 / (8 + 1 / 16) ** 0.5)


@pytest.mark.parametrize("n", [1, 3, 300])
def test_all_zeros(backend, n):
    e = gpu_pe.embed(np.zeros((n, n), np.float32), 2, backend=backend)
    assert (e.coordinates.shape, counts(e.signature)) == ((n, 0), (0, 0, n))
    assert not e.residuals.any()
    assert e.relative_error == 0
    assert e.project(np.ones((1, n))).residual == pytest.approx([1])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_mirrored_input_gives_the_same_plot(backend, dtype):
    line = np.array(LINE, dtype)
    for order in slice(None), slice(None, None, -1):
        x = gpu_pe.embed(line[order, order], backend=backend).coordinates
        assert x.dtype == dtype
        assert_close(x[order, 0], [-4 / 3, -1 / 3, 5 / 3], 1e-6)


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [("f8", 1e-5), ("f4", 1e-22), ("f4", 1e15), ("f4", 1e30), ("f8", 1e-130), ("f8", 1e130),
     ("i2", 100), ("u1", 80), (">f8", 1), ("f2", 1)],
)  # fmt: skip
def test_no_tolerance_is_absolute(backend, dtype, scale):
    e = gpu_pe.embed((np.array(LINE) * scale).astype(dtype), backend=backend)
    assert_close(e.eigenvalues, [14 / 3 * scale**2], 1e-6)
    assert counts(e.signature) == (1, 0, 2)
    assert e.explained == pytest.approx([1])


def test_rounding_changes_the_signature_but_not_the_axes(backend):
    rounded = compute_minkowski(make_points(60, 3), p=2).round(4)
    plain = gpu_pe.embed(rounded, None, backend=backend)
    told = gpu_pe.embed(gpu_pe.DistanceMatrix(rounded, None, 1e-4), None, backend=backend)
    assert plain.signature.negative > 20
    assert counts(told.signature) == (3, 0, 57)
    assert len(told.eigenvalues) == len(plain.eigenvalues)


@pytest.mark.parametrize("seed", range(4))
def test_properties(backend, seed):
    random = np.random.default_rng(seed)
    n = random.integers(5, 40)
    distances, order = make_cityblock(n, seed), random.permutation(n)
    e = gpu_pe.embed(distances, None, backend=backend)
    moved = gpu_pe.embed(7 * distances[np.ix_(order, order)], 4, backend=backend)
    expected = 7 * e.coordinates[order, :4]
    tied = abs(expected.max(0) / expected.min(0) + 1) < 1e-3  # then the first object decides
    flips = np.where(tied, np.sign((moved.coordinates * expected).sum(0)), 1)
    assert_close(moved.coordinates * flips, expected, 1e-9)
    squared = gpu_pe.embed(distances**2, 4, squared=True, backend=backend)
    assert_close(squared.coordinates, e.coordinates[:, :4], 1e-9)
    weights = random.normal(size=n)
    weights += (1 - weights.sum()) / n
    for center, w in (2, np.eye(n)[2]), (weights, weights):
        other = gpu_pe.embed(distances, None, center=center, backend=backend)
        assert counts(other.signature) == counts(e.signature)
        assert_close(compute_intervals(other), distances**2, 1e-10)
        assert abs(w @ other.coordinates).max() < 1e-9 * abs(other.coordinates).max()
        assert other.norm == pytest.approx(np.linalg.norm(compute_commonality(distances, w)))


def test_the_star_centered_on_its_internal_node(backend):
    star = pd.DataFrame(STAR, list("habc"), list("habc"))
    e = gpu_pe.embed(star, center="h", backend=backend)
    assert_close(e.eigenvalues, [2, 2, -1], 1e-13)
    assert e.ids == ("h", "a", "b", "c")


@pytest.mark.parametrize("view", [np.asfortranarray, lambda d: d[:20, :20], lambda d: d[::2, ::2]])
def test_any_layout_is_read_and_never_written(backend, view):
    distances = view(make_cityblock(30))
    distances.flags.writeable = False
    expected = gpu_pe.embed(distances.copy(), 3, backend="cpu").coordinates
    assert_close(gpu_pe.embed(distances, 3, backend=backend).coordinates, expected, 1e-11)


def test_signature_is_a_lower_bound_unless_exact(backend, monkeypatch):
    monkeypatch.setattr("gpu_pe.geometry.signature.MAX_EXACT_OBJECTS", 100)
    monkeypatch.setattr("gpu_pe.geometry.signature._BOUNDING_AXES", 4)
    bound = gpu_pe.signature(make_cycle(260), backend=backend)
    assert (counts(bound), bound.exact) == ((2, 2, 1), False)
    exact = gpu_pe.signature(make_cycle(260), exact=True, backend=backend)
    assert (counts(exact), exact.exact) == ((130, 129, 1), True)


@pytest.mark.cuda
def test_device_input_is_not_copied_and_results_are_device_arrays():
    distances = choose_backend("cuda").asarray(make_cityblock(20))
    e = gpu_pe.embed(distances, 3)
    assert e.backend == "cuda"
    results = e.coordinates, e.eigenvalues, e.signs, e.explained, e.residuals
    assert all(map(is_on_device, (*results, gpu_pe.commonality(distances))))
    assert_close(e.project(distances[:2]).coordinates, to_host(e.coordinates[:2]), 1e-12)

    class Foreign:
        __cuda_array_interface__ = distances.__cuda_array_interface__

    assert gpu_pe.arrays.as_array(Foreign()).data.ptr == distances.data.ptr


@pytest.mark.cuda
def test_pytorch_tensors_are_imported_through_dlpack():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("PyTorch has no GPU")
    tensor = torch.tensor(STAR, dtype=torch.float32, device="cuda", requires_grad=True)
    assert gpu_pe.arrays.as_array(tensor).data.ptr == tensor.data_ptr()
    assert_close(gpu_pe.embed(tensor).eigenvalues, [2, 2, -1 / 4], 1e-6)


def test_close_pairs_may_differ_by_the_rounding_of_their_squares(backend):
    """As in ``torch.cdist``, which computes |x|^2 + |y|^2 - 2 x'y in float32."""
    points = (rng := np.random.default_rng(0)).normal(size=(300, 3))
    squares = ((points[:, None] - points) ** 2).sum(2)
    matrix = np.sqrt(squares + rng.uniform(0, 2e-4, squares.shape)).astype(np.float32)
    assert abs(matrix - matrix.T).max() > np.finfo(np.float32).eps ** (2 / 3) * matrix.max()
    expected = np.linalg.svd(points - points.mean(0))[1] ** 2
    np.testing.assert_allclose(gpu_pe.embed(matrix, 3, backend=backend).eigenvalues, expected, 1e-4)
    matrix[np.unravel_index(matrix.argmax(), matrix.shape)] *= 1.001
    with pytest.raises(gpu_pe.InputError, match="must be symmetric"):
        gpu_pe.embed(matrix, 3, backend=backend)
