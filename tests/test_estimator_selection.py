"""Input types in scikit-learn's cross-validation, and labels that cannot be joined by ID."""

import warnings

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist
from sklearn.model_selection import cross_val_predict, train_test_split
from sklearn.neighbors import KNeighborsClassifier

import gpu_pe
from gpu_pe import DistanceMatrix, InputError
from gpu_pe.estimators import KreinSVC, NearestCentroid
from gpu_pe.metrics.packing import pack_objects
from tests.metric_references import make_walks, make_words

X = np.random.default_rng(0).normal(size=(30, 3))
Y, IDS = np.array(list("abc") * 10), tuple(f"s{i}" for i in range(30))
D = cdist(X, X, "cityblock")
FRAME, SERIES = pd.DataFrame(D, IDS, IDS), pd.Series(Y, IDS)


@pytest.mark.parametrize(
    ("metric", "items"),
    [
        ("cityblock", list(X)),
        ("dtw", make_walks(30, 3, 9)),
        ("dtw", make_walks(30, 3, 9, 2)),
        ("levenshtein", make_words(30, 1, 9, "aé字")),
    ],
)
def test_objects_split_like_a_list(metric, items):
    objects, model = pack_objects(dict(zip(IDS, items, strict=True))), KreinSVC(metric=metric)
    np.testing.assert_equal([*objects, objects[-1]], [*items, items[-1]])
    assert objects[Y == "b"].ids == objects[1::3].ids == IDS[1::3]
    expected = cross_val_predict(model, items, Y)
    np.testing.assert_array_equal(cross_val_predict(model, objects, Y), expected)
    train, _, ids, _ = train_test_split(objects, IDS, random_state=0)
    assert list(train.ids) == ids
    np.testing.assert_equal(list(train), [items[IDS.index(name)] for name in ids])


@pytest.mark.parametrize("model", [KreinSVC(), KNeighborsClassifier(1, metric="precomputed")])
@pytest.mark.parametrize(
    "make_matrix",
    [
        lambda: DistanceMatrix(D, IDS),
        lambda: DistanceMatrix(FRAME.iloc[:, ::-1]),
        lambda: pytest.importorskip("skbio").DistanceMatrix(D, IDS),
    ],
)
def test_labelled_matrices_split_on_both_axes(model, make_matrix):
    matrix = make_matrix()
    expected = cross_val_predict(model, D, Y)
    np.testing.assert_array_equal(cross_val_predict(model, matrix, Y), expected)


def test_principal_submatrix_keeps_its_ids():
    matrix = DistanceMatrix(D, IDS, 1e-9)
    for index in np.s_[4:1:-2, 4:1:-2], np.ix_([4, 2], [4, 2]), np.s_[[4, 2], 4:1:-2]:
        part = matrix[index]
        assert (part.ids, part.rounding) == (("s4", "s2"), 1e-9)
        np.testing.assert_array_equal(part.values, D[index])
    for index in 3, (3, 4), np.s_[:2], np.s_[:2, 2:4], ([1, 2], [1, 2]), np.s_[None, 3]:
        assert type(matrix[index]) is type(D[index])
        np.testing.assert_array_equal(matrix[index], D[index])


def test_folds_of_labels_in_another_order_are_rejected():
    with pytest.raises(InputError, match="missing from y"):
        cross_val_predict(KreinSVC(), DistanceMatrix(D, IDS), SERIES[::-1])


@pytest.mark.parametrize(
    "compute",
    [
        lambda d, y: gpu_pe.permanova(d, y, 0).statistic,
        lambda d, y: gpu_pe.affine_squared_distances(d, gpu_pe.centroid_weights(y)),
        lambda d, y: NearestCentroid().fit(d, y).variances_,
    ],
)
def test_labels_whose_ids_cannot_be_used_warn(compute):
    with_ids = gpu_pe.pairwise_distances(pd.DataFrame(X, IDS), metric="cityblock")
    with warnings.catch_warnings(action="error"):
        expected = compute(D, Y)
        np.testing.assert_allclose(compute(D, pd.Series(Y)), expected)
        np.testing.assert_allclose(compute(with_ids, SERIES.sort_index()), expected)
    with pytest.warns(UserWarning, match="by position and not by the IDs 's0', 's1'"):
        np.testing.assert_allclose(compute(D, SERIES), expected)
