"""The join policy, and the IDs that ``pairwise_distances`` attaches to its result."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist

import gpu_pe
from gpu_pe.errors import InputError
from gpu_pe.ids import find_label_order
from gpu_pe.metrics.packing import pack_objects
from gpu_pe.sources.distance_matrix import as_distance_matrix
from gpu_pe.sources.labeled_array import get_attached_ids
from tests.spaces import assert_close

N = 12
POINTS = np.random.default_rng(0).normal(size=(N, 3)) + 3 * (np.arange(N) % 2)[:, None]
ORDER = np.random.default_rng(1).permutation(N)
INDEXES = {
    "integer": pd.Index(np.arange(101, 101 + N)),
    "permuted": pd.Index(np.roll(np.arange(N), 1)),
    "date": pd.date_range("2020-01-01", periods=N),
    "text": pd.Index([f"s{index}" for index in range(N)]),
}


def compute_distances(index, points=POINTS):
    return gpu_pe.pairwise_distances(pd.DataFrame(points, index), metric="cityblock")


@pytest.mark.parametrize("kind", INDEXES)
def test_labels_are_joined_by_id_and_a_mistyped_id_is_an_error(kind):
    index = INDEXES[kind]
    ids = tuple(map(str, index))
    np.testing.assert_array_equal(find_label_order(index[ORDER], ids, N, "y"), ORDER.argsort())
    mistyped = index[::-1].delete(3).append(pd.Index([999]))
    with pytest.raises(InputError, match="1 of 12 IDs is missing from y"):
        find_label_order(mistyped, ids, N, "y")


def test_dates_match_in_any_iso_format():
    dates = pd.date_range("2020-01-01", periods=3)[::-1]
    for labels in dates, dates.date, dates.to_numpy():
        order = find_label_order(labels, ("2020-01-01", "2020-01-02", "2020-01-03"), 3, "y")
        assert order.tolist() == [2, 1, 0]


def test_a_default_index_counts_as_ids_only_if_it_includes_them():
    default = pd.RangeIndex(4)
    assert find_label_order(default, ("3", "1"), 2, "y").tolist() == [3, 1]
    for ids in "abcd", "1234", "0124", "9753":
        assert find_label_order(default, tuple(ids), 4, "y") is None
    with pytest.raises(InputError, match="missing from y: '9'"):
        find_label_order(default, tuple("3290"), 4, "y")


def test_dates_that_are_joined_by_position_cause_a_warning():
    with pytest.warns(UserWarning, match="by position"):
        assert find_label_order(INDEXES["date"], None, N, "y") is None


@pytest.mark.parametrize("kind", INDEXES)
def test_permanova_joins_pairwise_distances_by_id(kind):
    groups = pd.Series(np.arange(N) % 2, INDEXES[kind])
    expected = gpu_pe.permanova(cdist(POINTS, POINTS, "cityblock"), groups.to_numpy(), 9)
    result = gpu_pe.permanova(compute_distances(groups.index), groups.iloc[ORDER], 9)
    assert_close(result.statistic, expected.statistic, 1e-12)


@pytest.mark.parametrize("kind", INDEXES)
def test_project_joins_the_columns_of_pairwise_distances_by_id(kind):
    frame = pd.DataFrame(POINTS, INDEXES[kind])
    model = gpu_pe.embed(compute_distances(frame.index), 3)
    queries = gpu_pe.pairwise_distances(POINTS[:4], frame.iloc[ORDER], metric="cityblock")
    assert_close(model.project(queries).coordinates, model.coordinates[:4], 1e-10)
    assert_close(model.project(queries[2]).coordinates, model.coordinates[2:3], 1e-10)


def test_reordered_columns_are_aligned_with_the_rows():
    frame = pd.DataFrame(POINTS, INDEXES["integer"])
    shuffled = gpu_pe.pairwise_distances(frame, frame.iloc[ORDER], metric="cityblock")
    matrix = as_distance_matrix(shuffled)
    assert matrix.ids == tuple(map(str, frame.index))
    assert_close(matrix.values, cdist(POINTS, POINTS, "cityblock"), 1e-14)


def test_objects_without_ids_give_a_plain_array():
    assert type(gpu_pe.pairwise_distances(pd.DataFrame(POINTS), metric="cityblock")) is np.ndarray


def make_coded_matrix():
    """Entry (i, j) is 100 i + j, and the IDs are "r{i}" and "c{j}", so a stale ID is detectable."""
    rows = {f"r{i}": [100.0 * i] for i in range(6)}
    columns = {f"c{j}": [-1.0 * j] for j in range(6)}
    return gpu_pe.pairwise_distances(rows, columns, metric="cityblock")


def decode_ids(values):
    first, second = (
        [int(name[1:]) * (100 if name[0] == "r" else 1) for name in ids]
        for ids in get_attached_ids(values)
    )
    return np.add.outer(first, second)


@pytest.mark.parametrize(
    "operation",
    [
        lambda d: d[::-1],
        lambda d: d[1:4, ::2],
        lambda d: d[[4, 0, 2], ...],
        lambda d: d[:, np.arange(6) % 2 == 0],
        lambda d: d[np.ix_([3, 1], [5, 0, 2])],
        lambda d: d.T,
        lambda d: np.transpose(d)[::-1],
        lambda d: np.sqrt(d * d) / 1.0,
        lambda d: d.round(2).astype(np.float32).copy(),
        copy.deepcopy,
        lambda d: pickle.loads(pickle.dumps(d.T)),
        lambda d: pickle.loads(pickle.dumps(d[::-1], 4)),
    ],
)
def test_indexing_keeps_ids_aligned_with_entries(operation):
    result = operation(make_coded_matrix())
    np.testing.assert_array_equal(result, decode_ids(result))
    np.testing.assert_array_equal(result, operation(np.asarray(make_coded_matrix())))


@pytest.mark.parametrize(
    "operation",
    [
        lambda d: d + d.T,
        lambda d: d + np.ones((6, 6)),
        lambda d: d @ d,
        lambda d: d.cumsum(0),
        lambda d: d.swapaxes(0, 1),
        lambda d: d.reshape(6, 6, order="F"),
        lambda d: np.sort(d[::-1], 0),
        lambda d: np.roll(d, 1),
        lambda d: d.take(range(6)[::-1], 0),
        lambda d: d[np.eye(6, dtype=int), np.eye(6, dtype=int)],
        lambda d: d[None],
        lambda d: d[d > 3],
    ],
)
def test_other_results_have_no_ids(operation):
    result = operation(make_coded_matrix())
    assert get_attached_ids(result) is None
    np.testing.assert_array_equal(result, operation(np.asarray(make_coded_matrix())))


@pytest.mark.parametrize(
    "mutate",
    [
        lambda d: d.sort(0),
        lambda d: d[::-1].partition(2, 0),
        lambda d: d[0].put([0, 1], [1, 0]),
        lambda d: np.random.default_rng(0).shuffle(d),
        lambda d: np.random.default_rng(0).shuffle(d, axis=1),
        lambda d: d.__setitem__([0, 1], d[[1, 0]]),
        lambda d: d.__setitem__(..., d.T),
        lambda d: np.copyto(d, d[::-1]),
        lambda d: np.positive(d.T, out=d),
        lambda d: np.take(d, range(6)[::-1], 0, out=d),
        lambda d: d.take(range(6)[::-1], 0, out=d),
    ],
)
def test_in_place_reordering_removes_the_ids_of_every_view(mutate):
    distances = make_coded_matrix()
    view, duplicate = distances.T, distances.copy()
    mutate(distances)
    assert get_attached_ids(distances) is get_attached_ids(view) is None
    np.testing.assert_array_equal(duplicate, decode_ids(duplicate))


def test_in_place_arithmetic_keeps_the_ids():
    distances = compute_distances(INDEXES["text"])
    distances /= distances.max()
    distances[distances > 0.5] = 0.5
    np.fill_diagonal(distances, 0)
    assert as_distance_matrix((distances + distances.T) / 2).ids == tuple(INDEXES["text"])
    assert type(distances.sum()) is np.float64
    assert repr(distances).startswith("array(")


def test_a_write_through_a_plain_view_changes_values_and_keeps_the_ids():
    distances = compute_distances(INDEXES["text"])
    np.sqrt(np.asarray(distances), out=np.asarray(distances))
    distances.flat[:: N + 1] = 0
    matrix = as_distance_matrix(distances)
    assert matrix.ids == tuple(INDEXES["text"])
    assert_close(matrix.values, np.sqrt(cdist(POINTS, POINTS, "cityblock")), 1e-14)


@pytest.mark.parametrize("kind", INDEXES)
def test_a_pandas_mask_is_joined_by_id(kind):
    frame = pd.DataFrame(POINTS, INDEXES[kind])
    mask = pd.Series(np.arange(N) < 5, frame.index).iloc[ORDER]
    model = gpu_pe.embed(compute_distances(frame.index), None)
    expected = cdist(POINTS[:5], POINTS, "cityblock") ** 2
    assert_close(model.compute_squared_distances(mask), expected, 1e-10)
    np.testing.assert_array_equal(pack_objects(frame)[mask].values, POINTS[:5])
