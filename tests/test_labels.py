"""The containers that hold labels, and what counts as a factor."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import gpu_pe
from gpu_pe import InputError, centroid_weights
from gpu_pe.geometry.labels import as_grouping

TEXT, DOSES, CODES = ["b", "a", "b", "c"], [1.5, 0.5, 1.5, 2.0], [1, 0, 1, 2]


@pytest.mark.parametrize(
    "labels",
    [
        pd.Series(TEXT).values,
        pd.Series(TEXT, dtype=pd.ArrowDtype(pa.string())),
        pa.array(TEXT),
        pa.chunked_array([TEXT[:1], TEXT[1:]]),
        pa.array(CODES),
        np.array(CODES, np.float32),
        np.array(DOSES).astype(str),
        pd.Categorical(DOSES),
        pa.array(DOSES).dictionary_encode(),
    ],
)
def test_each_container_gives_the_same_codes(labels):
    grouping = as_grouping(labels, 4, None, "groups")
    assert grouping.codes.tolist() == CODES
    assert {type(name) for name in grouping.names} <= {str, int, float}


@pytest.mark.parametrize("container", [list, np.float32, pd.Series, pa.array])
def test_non_integer_numbers_are_not_a_factor(container):
    with pytest.raises(InputError, match=r"such as 0\.5: is it a continuous variable, or 3 categ"):
        as_grouping(container(DOSES), 4, None, "groups")


def test_categorical_numbers_have_centroids():
    labels = pd.Series(DOSES, list("wxyz"), dtype="category")[::-1]
    assert as_grouping(labels, 4, tuple("wxyz"), "groups").codes.tolist() == CODES
    assert centroid_weights(pd.Categorical(DOSES)).rows == (0.5, 1.5, 2.0)


def test_a_null_in_an_arrow_column_is_missing():
    with pytest.raises(InputError, match="no label for 1 of 3 objects: '1'"):
        as_grouping(pa.array(["a", None, "b"]), 3, None, "groups")


@pytest.mark.cuda
def test_labels_on_the_device():
    import cupy

    assert as_grouping(cupy.asarray(CODES), 4, None, "groups").codes.tolist() == CODES


def test_an_integer_valued_numeric_variable_is_not_a_factor():
    distances = abs(np.arange(8.0)[:, None] - np.arange(8))
    ages = np.array([23, 23, 31, 31, 40, 47, 52, 68])
    with pytest.raises(gpu_pe.InputError, match="6 different numbers for 8 objects"):
        gpu_pe.permanova(distances, ages)
    as_text = gpu_pe.permanova(distances, ages.astype(str))
    assert as_text.statistic == gpu_pe.permanova(distances, [1, 1, 2, 2, 3, 4, 5, 6]).statistic
