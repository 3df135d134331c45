"""Numbers that may be IDs, and the tables that common programs write, are never misread."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import squareform

from gpu_pe.errors import InputError
from gpu_pe.io.distances import read_distances
from gpu_pe.io.numbers import read_numbers
from gpu_pe.io.tables import read_table
from gpu_pe.sources.distance_matrix import as_distance_matrix
from tests.test_io_distances import SHAPES, assert_matrix_equal, join_rows, make_rows, read_content  # noqa: F401

# ruff: noqa: F811
D = squareform([1.5, 2.25, 3.125])
FRAME = pd.DataFrame(D, list("abc"), list("abc"))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("has_ids", ["both", "rows", "columns", "none"])
def test_numeric_ids_are_inferred_or_require_has_ids(read_content, shape, has_ids):
    rng = np.random.default_rng(0)
    for n, first, step, pad in product([3, 4, 6], [0, 1, 1001], [1, 0.25], [None, ""]):
        values = squareform(rng.permutation(900)[: n * (n - 1) // 2] + 10) * step
        ids = tuple(str(first + index * (7 if first > 1 else 1)) for index in range(n))
        rows = make_rows(values, ids, shape, pad)[has_ids in ("rows", "none") :]
        content = join_rows(row[has_ids in ("columns", "none") :] for row in rows)
        expected = None if has_ids == "none" else ids
        assert_matrix_equal(read_content(content, has_ids=has_ids), values, expected)
        try:
            assert_matrix_equal(read_content(content), values, expected)
        except InputError as error:
            assert "--has-ids" in str(error), content  # noqa: PT017


def test_id_file_disambiguates_integer_triangle(read_content, tmp_path):
    content = "12\n31\t17\n25\t40\t9\n"
    with pytest.raises(InputError, match=r"first column.*--has-ids"):
        read_content(content)
    (tmp_path / "matrix.id").write_text("a\nb\nc\nd\n")
    assert_matrix_equal(read_content(content), squareform([12, 31, 25, 17, 40, 9]), tuple("abcd"))


@pytest.mark.parametrize(
    ("content", "ids"),
    [
        (FRAME.reset_index().to_csv(), "abc"),
        (FRAME.stack().to_csv(), "abc"),
        (FRAME.stack().reset_index().to_csv(), "abc"),
        (FRAME.stack().reset_index().to_csv(index=False), "abc"),
        (pd.DataFrame(D).stack().to_csv(), "012"),
        (pd.DataFrame(D, [1, 2, 3]).to_csv(), "123"),
        ("      a     b\nb 1.500      \nc 2.250 3.125\n", "abc"),
        ("      1     2\n2 1.500      \n3 2.250 3.125\n", "123"),
        ("FID1 IID1 FID2 IID2 dist\nf a g b 1.5\nf a h c 2.25\ng b h c 3.125\n", "abc"),
        ("3\nSite 1    \nSite 2     1.5\nSite 3     2.25 3.125\n", ["Site 1", "Site 2", "Site 3"]),
        ("3\nccc 0.0 1.5 2.25\n bb 1.5 0.0 3.125\n  a 2.25 3.125 0.0\n", ["ccc", "bb", "a"]),
    ],
)
def test_third_party_output_formats(read_content, content, ids):
    assert_matrix_equal(read_content(content), D, tuple(ids))


@pytest.mark.parametrize("encoding", ["latin-1", "utf-8-sig", "cp850", "mac_roman"])
def test_python_codec_names_are_accepted(read_content, encoding):
    content = ",Å,b\nÅ,0,1\nb,1,0\n".encode(encoding)
    assert read_content(content, encoding=encoding).ids == ("Å", "b")


@pytest.mark.parametrize(("encoding", "message"), [("utf-16", "not utf-16"), ("hex", "no known")])
def test_incorrect_encoding_is_rejected(read_content, encoding, message):
    with pytest.raises(InputError, match=message):
        read_content(",a,b\na,0,1\nb,1,0\n", encoding=encoding)


@pytest.mark.parametrize("cell", ["", "#DIV/0!"])
def test_invalid_first_pair_is_not_parsed_as_header(read_content, cell):
    with pytest.raises(InputError, match="line 2, column 3"):
        read_content(f"from,to,km\na,b,{cell}\na,c,2\nb,c,3\na,d,1\nb,d,5\nc,d,7\n")


@pytest.mark.parametrize("cell", ["1,25", "1,2500", "1250,500", "0,125", ",125", "1.5,125", '1"2'])
def test_misplaced_thousands_separator_is_rejected(read_content, cell):
    content = f',a,b,c\na,0,"1,000,250.5",2\nb,"1,000,250.5",0,"{cell}"\nc,2,3.5,0\n'
    with pytest.raises(InputError, match="line 3"):
        read_content(content, decimal=".")
    assert read_content(content.replace(f'"{cell}"', '"10,125"')).values[1].tolist() == [
        1000250.5,
        0,
        10125,
    ]


def test_phylip_with_explicit_layout(read_content):
    assert_matrix_equal(
        read_content("3\na\nb 1.5\nc 2.25 3.125\n", layout="lower"), D, tuple("abc")
    )


def test_similarity_pairs_require_diagonal(read_content):
    content = "ref,query,ANI\na,b,99.1\na,c,98\nb,c,97\n"
    with pytest.raises(InputError, match=r"'ANI' holds similarities.*--percent-identity"):
        read_content(content)
    assert read_content(content, percent_identity=True).values[2].tolist() == [2, 3, 0]
    assert read_content(content + "a,a,100\nb,b,100\nc,c,100\n").values[0].tolist() == [
        100,
        99.1,
        98,
    ]


def test_decimal_comma_preserves_numeric_workbook_cells(tmp_path):
    frame = FRAME.astype(object)
    frame.loc["a", "b"] = "1,5"
    frame.to_excel(path := tmp_path / "d.xlsx")
    assert_matrix_equal(read_distances(path, decimal=","), D, tuple("abc"))


def test_dataframe_with_id_column():
    assert_matrix_equal(as_distance_matrix(FRAME.reset_index()), D, tuple("abc"))


@pytest.mark.parametrize("cell", ["e5", ".", "x1", "1e", "1.2.3", "+", "-e5", "--1", "-.", "1-"])
def test_malformed_number_is_rejected(read_content, cell):
    with pytest.raises(InputError, match="line 3, column 4"):
        read_content(f",a,b,c\na,0,1,2\nb,1,0,{cell}\nc,2,3,0\n")


@pytest.mark.parametrize(
    ("content", "has_ids", "shape"),
    [
        ("0,1,2\n4,7,3\n9,6,2\n", "columns", (2, 3)),
        ("0,1\n0.5,0.1\n0.2,0.3\n0.7,0.9\n", "columns", (3, 2)),
        ("1,2,3\n1.5,2.5,3.5\n", "none", (2, 3)),
        ("400,410,420\n0.1,0.2,0.3\n0.4,0.5,0.6\n", "columns", (2, 3)),
        ("nm,400,410,420\na,0.1,0.2,0.3\nb,0.4,0.5,0.6\n", "both", (2, 3)),
        ("101,0.5,0.2\n205,0.1,0.3\n307,0.4,0.9\n", "rows", (3, 2)),
        ("0,4,7\n1,9,6\n2,5,5\n", "rows", (3, 2)),
        ("x,y\n0,5\n1,7\n2,3\n", "columns", (3, 2)),
    ],
)
def test_ambiguous_feature_ids_require_has_ids(tmp_path, content, has_ids, shape):
    (path := tmp_path / "t.csv").write_text(content)
    with pytest.raises(InputError, match="--has-ids"):
        read_numbers(path)
    assert read_numbers(path, has_ids=has_ids).values.shape == shape


def test_pandas_default_index_is_dropped(tmp_path):
    pd.DataFrame(D).to_csv(path := tmp_path / "t.csv", index=False)
    np.testing.assert_array_equal(read_numbers(path).values, D)
    FRAME.reset_index().to_csv(path)
    assert read_numbers(path).rows == ("a", "b", "c")
    pd.DataFrame({"sample": [1, 0], "site": ["x", "y"]}).to_csv(path)
    assert read_table(path).column("site", ["0", "1"]) == ["y", "x"]
