"""Euclidean corrections, and similarities as input."""

import json

import numpy as np
import pytest

import gpu_pe
from gpu_pe.geometry import corrections
from tests.spaces import (
    STAR,
    assert_close,
    compute_commonality,
    compute_intervals,
    compute_minkowski,
    make_cityblock,
    make_cycle,
    make_points,
)
from tests.test_solver_fallbacks import compute_cailliez_constant


@pytest.mark.parametrize(("correction", "hub_to_leaf"), [("clip", 4 / 3), ("flip", 5 / 3)])
def test_clip_and_flip(backend, correction, hub_to_leaf):
    e = gpu_pe.embed(STAR, correction=correction, backend=backend)
    assert compute_intervals(e)[0, 1] == pytest.approx(hub_to_leaf)
    assert (e.signs == 1).all()
    assert (e.signature.positive, e.signature.negative) == (len(e.signs), 0)
    assert e.correction.name == correction


@pytest.mark.parametrize("squared", [False, True])
@pytest.mark.parametrize(
    ("distances", "correction", "constant"),
    [
        (STAR, "lingoes", 1 / 4),
        (STAR, "cailliez", (3**0.5 - 1) / 2),
        (make_cycle(4), "cailliez", 2**0.5),
    ],
)
def test_constants_in_closed_form(backend, distances, correction, constant, squared):
    d = np.array(distances, float)
    e = gpu_pe.embed(
        d**2 if squared else d, squared=squared, correction=correction, backend=backend
    )
    assert e.correction.constant == pytest.approx(constant, 1e-12)
    expected = d**2 + 2 * constant if correction == "lingoes" else (d + constant) ** 2
    assert_close(compute_intervals(e), expected * (d > 0), 1e-12)
    assert e.signs.tolist() == [1, 1]


@pytest.mark.parametrize(
    "name", ["eurodist", "dune_bray", "varespec_bray", "moving_pictures", "hapmap"]
)
@pytest.mark.parametrize("correction", ["lingoes", "cailliez"])
def test_constants_equal_rs(data, name, correction):
    r = json.loads((data / "reference" / f"{name}.json").read_text())
    e = gpu_pe.embed(gpu_pe.read_distances(data / r["matrix"]), None, correction=correction)
    assert e.correction.constant == pytest.approx(r[f"{correction}_constant"], 1e-9)
    assert (e.signs == 1).all()


@pytest.mark.parametrize(("dtype", "precision"), [(np.float32, 1e-4), (np.float64, 1e-8)])
@pytest.mark.parametrize("order", [0, 400])
def test_constants_of_a_truncated_embedding(dtype, precision, order, monkeypatch):
    monkeypatch.setattr(corrections, "_DENSE_ORDER", dict.fromkeys(corrections.ADDITIVE, order))
    d = make_cityblock(400)
    b, cailliez = compute_commonality(d), compute_cailliez_constant(d)
    for name, constant in ("lingoes", -np.linalg.eigvalsh(b)[0]), ("cailliez", cailliez):
        e = gpu_pe.embed(d.astype(dtype), 3, correction=name, backend="cpu")
        assert not e.signature.exact
        assert e.correction.constant == pytest.approx(constant, precision)


@pytest.mark.parametrize("make_distances", [make_cityblock, make_cycle])
@pytest.mark.parametrize(("n", "k"), [(130, None), (260, 3)], ids=["matrices", "products"])
def test_one_search_finds_the_cailliez_constant(backend, monkeypatch, make_distances, n, k):
    """A cycle's eigenvalues are double, and both of its matrices have the same eigenvectors."""
    monkeypatch.setitem(corrections._DENSE_ORDER, "cailliez", 0)
    monkeypatch.delattr(corrections, "_iterate_eigenproblems")
    distances = np.array(make_distances(n), float)
    e = gpu_pe.embed(distances, k, correction="cailliez", backend=backend)
    precision = 1e-9 if k else 1e-12
    assert e.correction.constant == pytest.approx(compute_cailliez_constant(distances), precision)
    assert e.signature.negative == 0


@pytest.mark.parametrize("k", [None, 3])
def test_an_unconverged_cailliez_search_has_a_fallback(monkeypatch, k):
    monkeypatch.setattr("gpu_pe.solvers.quadratic.MAX_PASSES", 2)
    distances = make_cityblock(410)
    e = gpu_pe.embed(distances, k, correction="cailliez", backend="cpu")
    assert e.correction.constant == pytest.approx(compute_cailliez_constant(distances), 1e-8)


@pytest.mark.parametrize("correction", ["clip", "flip", "lingoes", "cailliez"])
def test_a_training_row_returns_its_coordinates(backend, correction):
    distances = make_cityblock(25)
    e = gpu_pe.embed(distances, 8, correction=correction, backend=backend)
    assert_close(e.project(distances, backend=backend).coordinates, e.coordinates, 1e-11)


def test_new_objects_get_the_same_constant():
    distances = make_cityblock(21)
    e = gpu_pe.embed(distances[1:, 1:], 4, correction="cailliez")
    corrected = distances + e.correction.constant * (distances > 0)
    expected = gpu_pe.embed(corrected[1:, 1:], 4).project(corrected[0, 1:])
    assert_close(e.project(distances[0, 1:]).coordinates, expected.coordinates, 1e-11)


@pytest.mark.parametrize("correction", ["lingoes", "cailliez"])
@pytest.mark.parametrize("n", [30, 600])
def test_euclidean_distances_need_no_constant(correction, n):
    e = gpu_pe.embed(compute_minkowski(make_points(n, 3), p=2), correction=correction)
    assert (e.correction.constant, len(e.eigenvalues)) == (0, 3)


def test_a_correction_still_validates_the_input():
    with pytest.raises(ValueError, match=r"negative.*D\[0, 1\]"):
        gpu_pe.embed([[0, -1, 3], [-1, 0, 2], [3, 2, 0]], correction="cailliez")
    with pytest.raises(ValueError, match="clip, flip"):
        gpu_pe.embed(STAR, correction="sqrt")


def test_similarities(backend):
    x, new = make_points(30, 3), make_points(4, 3, seed=1)
    e = gpu_pe.embed(x @ x.T, similarities=True, backend=backend)
    assert_close(compute_intervals(e), compute_minkowski(x, p=2) ** 2, 1e-12)
    assert (e.signature.positive, e.signature.negative) == (3, 0)
    projection = e.project(new @ x.T, self_similarities=(new**2).sum(1), backend=backend)
    assert_close(
        compute_minkowski(projection.coordinates, e.coordinates, 2),
        compute_minkowski(new, x, 2),
        1e-11,
    )
    assert abs(projection.residual).max() < 1e-12
    with pytest.raises(ValueError, match="similarity to itself"):
        e.project(new @ x.T)


def test_invalid_similarities_are_rejected(backend):
    with pytest.raises(ValueError, match=r"K\[0, 1\] exceeds .* would be -2"):
        gpu_pe.embed([[1, 2], [2, 1]], similarities=True, backend=backend)
    with pytest.raises(ValueError, match="diagonal is all zero"):
        gpu_pe.embed(STAR, similarities=True, backend=backend)


@pytest.mark.parametrize("correction", ["lingoes", "cailliez"])
def test_duplicates_and_rounded_zeros_return_their_coordinates(backend, correction):
    distances = compute_minkowski(make_points(30)[np.r_[:30, :5]])
    e = gpu_pe.embed(distances, 4, correction=correction, backend=backend)
    projection = e.project(distances + 1e-9 * (distances == 0), backend=backend)
    assert_close(projection.coordinates, e.coordinates, 1e-10)


@pytest.mark.parametrize("correction", ["lingoes", "cailliez"])
@pytest.mark.parametrize(
    ("n", "k", "squared", "error"),
    [
        (60, None, False, 2e-3),
        (60, None, True, 2e-5),
        (150, None, False, -2e-3),
        (150, None, True, 2e-5),
        (420, 3, False, 2e-3),
    ],
)
def test_rounding_errors_on_the_diagonal_add_no_axis(backend, correction, n, k, squared, error):
    exact = (make_cityblock(n) ** (1 + squared)).astype(np.float32)
    rounded = exact.copy()
    np.fill_diagonal(rounded, error * exact.max() * np.random.default_rng(0).random(n))
    options = {"correction": correction, "squared": squared, "backend": backend}
    expected, e = (gpu_pe.embed(distances, k, **options) for distances in (exact, rounded))
    assert e.correction.constant == pytest.approx(expected.correction.constant, rel=5e-5)
    assert e.signature.negative == 0
    assert len(e.eigenvalues) == (k or n - 2)
    assert_close(e.eigenvalues, expected.eigenvalues, 5e-5)


@pytest.mark.parametrize("correction", ["lingoes", "cailliez"])
@pytest.mark.parametrize("seed", range(4))
def test_accepted_asymmetry_is_not_counted_in_the_signature(backend, correction, seed):
    errors = np.random.default_rng(seed).uniform(-1e-11, 1e-11, (60, 60))
    e = gpu_pe.embed(
        make_cityblock(60) * (1 + errors), None, correction=correction, backend=backend
    )
    assert (e.signature.positive, e.signature.negative) == (58, 0)


@pytest.mark.parametrize("correction", ["lingoes", "cailliez"])
@pytest.mark.parametrize(("squared", "scale"), [(False, 1e-3), (True, 70.0)])
def test_the_corrected_matrix_is_never_built(backend, correction, squared, scale, monkeypatch):
    monkeypatch.setitem(corrections._DENSE_ORDER, correction, 0)
    distances = make_cityblock(1030 if backend == "cpu" else 257) * scale
    stored, options = distances**2 if squared else distances, {"center": 3, "backend": backend}
    e = gpu_pe.embed(stored, 3, correction=correction, squared=squared, **options)
    c = e.correction.constant
    corrected = np.sqrt(distances**2 + 2 * c) if correction == "lingoes" else distances + c
    values = np.linalg.eigvalsh(
        compute_commonality(corrected * (distances > 0), np.eye(len(stored))[3])
    )
    assert_close(e.eigenvalues, values[::-1][:3], 1e-9)
    assert e.norm == pytest.approx(np.linalg.norm(values))
    assert abs(values[:2]).max() < 1e-9 * values[-1]  # the least constant leaves one more zero


@pytest.mark.parametrize(("dtype", "precision"), [(np.float32, 1e-5), (np.float64, 1e-12)])
def test_many_similarities_are_never_converted(backend, dtype, precision):
    x = 1e6 * (make_points(1030 if backend == "cpu" else 257, 3) + 2)
    e = gpu_pe.embed((x @ x.T).astype(dtype), 5, similarities=True, center=0, backend=backend)
    assert (e.signature.positive, e.signature.negative) == (3, 0)
    assert_close(e.eigenvalues[:3], np.linalg.svd(x - x[0])[1] ** 2, precision)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("rank", [8, 16, 24])
def test_lingoes_detects_a_small_negative_axis_among_many_positive_axes(dtype, rank):
    axes = np.linalg.qr(np.c_[np.ones(700), np.random.default_rng(rank).normal(size=(700, 25))])[0]
    squares = (
        compute_minkowski(axes[:, 1 : 1 + rank], p=2) ** 2
        - 5e-5 * compute_minkowski(axes[:, -1:]) ** 2
    )
    e = gpu_pe.embed(np.sqrt(squares).astype(dtype), 1, correction="lingoes", backend="cpu")
    assert e.correction.constant == pytest.approx(5e-5, 0.05)
