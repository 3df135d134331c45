"""Matrices from other libraries, and joining by ID."""

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import squareform

from gpu_pe.errors import InputError
from gpu_pe.ids import match_ids, restore_r_names
from gpu_pe.sources.distance_matrix import DistanceMatrix, as_distance_matrix

D = squareform([1.0, 2, 3, 4, 5, 6])
IDS = "b", "001", "a", "NA"


@pytest.mark.parametrize("shape", [(4, 4), (3, 4), (2, 4, 4), (5,), (0,), ()])
def test_arrays_are_not_copied(shape):
    values = np.ones(shape)
    assert as_distance_matrix(values).values is values


@pytest.mark.parametrize("n", [2, 3, 256, 600])
def test_condensed_vectors(n):
    vector = np.random.default_rng(n).random(n * (n - 1) // 2, np.float32)
    np.testing.assert_array_equal(
        as_distance_matrix(vector).values, squareform(vector), strict=True
    )


@pytest.mark.cuda
def test_a_condensed_vector_stays_on_the_device():
    import cupy

    np.testing.assert_array_equal(as_distance_matrix(cupy.asarray(squareform(D))).values.get(), D)


@pytest.mark.parametrize(
    ("frame", "ids"),
    [
        (pd.DataFrame(D, IDS, IDS), IDS),
        (pd.DataFrame(D, IDS, IDS)[sorted(IDS)], IDS),
        (pd.DataFrame(D, columns=IDS), IDS),
        (pd.DataFrame(D, index=IDS), IDS),
        (pd.DataFrame(D, [7, 5, 3, 1], list("7531"))[list("1357")], tuple("7531")),
        (pd.DataFrame(D)[[2, 0, 3, 1]], tuple("0123")),
        (pd.DataFrame(D, columns=[1, 2, 3, 4]), tuple("1234")),
        (pd.DataFrame(D), None),
    ],
)
def test_frame_ids_are_aligned(frame, ids):
    matrix = as_distance_matrix(frame)
    assert matrix.ids == ids
    np.testing.assert_array_equal(matrix.values, D)


@pytest.mark.parametrize("condensed", [False, True])
def test_scikit_bio(condensed):
    skbio = pytest.importorskip("skbio")
    matrix = as_distance_matrix(skbio.DistanceMatrix(D, IDS, condensed=condensed))
    assert matrix.ids == IDS
    np.testing.assert_array_equal(matrix.values, D)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (pd.DataFrame(D, list("abca"), list("abca")), "'a' is repeated .* 1 and 4"),
        (pd.DataFrame(D, list("abcd"), list("abce")), "columns: 'd'; it has 'e'"),
        (DistanceMatrix(D, tuple("abbc")), "'b' is repeated .* 2 and 3"),
        (DistanceMatrix(D, tuple("abc")), "4 rows but 3 IDs"),
    ],
)
def test_invalid_ids_are_rejected(data, message):
    with pytest.raises(InputError, match=message):
        as_distance_matrix(data)


def test_ids_match_as_text():
    assert match_ids(["1.1", "A\u030are", "1.10"], ["1.10", "Åre"], source_name="x").tolist() == [
        2,
        1,
    ]
    with pytest.raises(InputError, match=r"2 of 2 IDs are missing from x: '1', 'A'"):
        match_ids(["001", "a"], ["1", "A"], source_name="x")


def test_a_header_is_restored_from_r_unless_it_is_ambiguous():
    requested = ["001", "New York", "a-1", "_b", ".5", ".x", "NA", "Åre", "c_d"]
    available = ["X001", "New.York", "a.1", "X_b", "X.5", ".x", "NA.", "Åre", "c_d", "other"]
    assert restore_r_names(available[::-1], requested) == ["other", *requested[::-1]]
    for available, requested in [
        (["CD4."], ["CD4+", "CD4-"]),
        (["CD4-"], ["CD4+"]),
        (["a.1"], ["a.1", "a-1"]),
        (["1", "X2"], ["1", "2"]),
        (["a-1", "a.1", "b.1"], ["a-1", "b-1"]),
        (["X1", "X2", "X3"], ["3", "1", "2"]),
    ]:
        assert restore_r_names(available, requested) == available


def test_a_condensed_matrix_has_the_shape_of_its_square():
    matrix = DistanceMatrix(np.arange(6.0))
    assert (len(matrix), matrix.shape) == (4, np.asarray(matrix).shape)
