"""Projection of new objects."""

import numpy as np
import pandas as pd
import pytest

import gpu_pe
from tests.spaces import STAR, assert_close, compute_minkowski, make_cityblock, make_points


def test_projection_of_the_stars_internal_node_onto_its_leaves(backend):
    projection = gpu_pe.embed(2 - 2 * np.eye(3), backend=backend).project(
        [1, 1, 1], backend=backend
    )
    assert abs(projection.coordinates).max() < 1e-15
    assert_close(projection.residual, [-1 / 3], 1e-14)


def test_a_leaf_onto_the_rest_of_the_star(backend):
    e = gpu_pe.embed(np.array(STAR)[:3, :3], backend=backend)
    projection = e.project([[1, 2, 2]], backend=backend)
    assert abs(projection.coordinates).max() < 1e-14
    assert_close(projection.residual, [7 / 3], 1e-14)


@pytest.mark.parametrize(("dtype", "scale"), [("f8", 1), ("f4", 1), ("f4", 1e-22), ("f4", 1e15)])
@pytest.mark.parametrize("center", [None, 0, np.r_[1.5, -0.5, np.zeros(38)]])
def test_a_training_row_returns_its_coordinates(backend, dtype, scale, center):
    distances = (make_cityblock(40) * scale).astype(dtype)
    e = gpu_pe.embed(distances, 8, center=center, backend=backend)
    projection, precision = e.project(distances[:7], backend=backend), 300 * np.finfo(dtype).eps
    assert projection.coordinates.dtype == dtype
    assert_close(projection.coordinates, e.coordinates[:7], precision)
    assert_close(projection.residual, e.residuals[:7], 10 * precision)


@pytest.mark.parametrize("squared", [False, True])
def test_the_residual_is_the_squared_height_above_the_space(backend, squared):
    training, new = make_points(20, 3), 50 * make_points(6, 3, seed=1)
    training[:, 2] = 0
    power = 2 if squared else 1
    e = gpu_pe.embed(compute_minkowski(training, p=2) ** power, squared=squared, backend=backend)
    projection = e.project(compute_minkowski(new, training, p=2) ** power, backend=backend)
    assert_close(projection.residual, new[:, 2] ** 2, 1e-11)
    within = compute_minkowski(projection.coordinates, e.coordinates, p=2)
    assert_close(within, compute_minkowski(new[:, :2], training[:, :2], p=2), 1e-11)


def test_columns_are_matched_by_id():
    names = [f"s{i}" for i in range(9)]
    frame = pd.DataFrame(make_cityblock(9), names, names)
    e = gpu_pe.embed(frame, 3)
    projection = e.project(frame.iloc[[4, 2], ::-1])
    assert projection.ids == ("s4", "s2")
    assert_close(projection.coordinates, e.coordinates[[4, 2]], 1e-12)
    with pytest.raises(ValueError, match=r"missing .* 's8'"):
        e.project(frame.iloc[:, :8])


@pytest.mark.parametrize(
    ("new", "message"),
    [
        ([[1, 2, 3]], r"each of the 4 known objects, but their shape is \(1, 3\)"),
        ([[1, 1, 1, 1], [1, 1, np.nan, 1]], r"NaN: D\[1, 2\]"),
        ([[1, np.inf, 1, 1]], r"infinite: D\[0, 1\]"),
        ([[1, 1, 1, -2]], r"negative.*D\[0, 3\] = -2"),
    ],
)
def test_bad_new_distances(backend, new, message):
    with pytest.raises(ValueError, match=message):
        gpu_pe.embed(STAR).project(new, backend=backend)


@pytest.mark.parametrize("landmarks", [None, 8])
def test_integer_labels_are_labels(landmarks):
    frame, order = pd.DataFrame(make_cityblock(20)), np.random.default_rng(0).permutation(20)
    shuffled = frame.loc[order, order]
    numbered_from_one = frame.set_axis(range(1, 21)).set_axis(range(1, 21), axis=1)
    for training, new in (
        (shuffled, shuffled.sort_index(axis=1)),
        (numbered_from_one, frame),
    ):
        e = gpu_pe.embed(training, 3, landmarks=landmarks)
        assert_close(e.project(new).coordinates, e.coordinates, 1e-11)
    with pytest.raises(ValueError, match="0 to 19 in another order"):
        gpu_pe.embed(frame, 3, landmarks=landmarks).project(frame[order])


def test_a_header_of_numeric_ids_is_not_an_object(tmp_path):
    e = gpu_pe.embed(gpu_pe.DistanceMatrix(np.array(STAR), ("1", "2", "3", "4")))
    (tmp_path / "new.csv").write_text("4,3,2,1\n2,2,0,1\n")
    with pytest.raises(ValueError, match="if it is a header"):
        e.project(gpu_pe.read_numbers(tmp_path / "new.csv"))
    projection = e.project(gpu_pe.read_numbers(tmp_path / "new.csv", has_ids="columns"))
    assert_close(projection.coordinates, e.coordinates[1:2], 1e-14)


def test_series_are_matched_by_label():
    x, names = make_points(9, 3), range(101, 110)
    kernel = pd.DataFrame(x @ x.T, names, names)
    weights = pd.Series(np.arange(9) / 36, names)
    e = gpu_pe.embed(kernel, similarities=True, center=weights[::-1])
    assert abs(weights.to_numpy() @ e.coordinates).max() < 1e-13
    self_similarities = pd.Series((x**2).sum(1), names)[::-1]
    assert abs(e.project(kernel, self_similarities=self_similarities).residual).max() < 1e-12


@pytest.mark.parametrize("correction", [None, "flip"])
def test_a_projected_frame_equals_the_embeddings_frame(backend, correction):
    frame = pd.DataFrame(STAR, list("hxyz"), list("hxyz"))
    e = gpu_pe.embed(frame, correction=correction)
    projection = e.project(frame.loc[["z", "h"]], backend=backend)
    assert projection.backend == backend
    pd.testing.assert_frame_equal(projection.to_pandas(), e.to_pandas().loc[["z", "h"]], atol=1e-12)


def test_a_positional_join_of_labelled_columns_warns():
    with pytest.warns(UserWarning, match="columns went by position and not by the IDs 'h', 'x'"):
        gpu_pe.embed(STAR).project(pd.DataFrame(STAR, columns=list("hxyz")))
