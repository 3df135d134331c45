"""Every format of a distance matrix gives the matrix that was written, or a clear error."""

import bz2
import gzip
import json
import lzma
import os
import subprocess
import sys
import threading

import numpy as np
import pytest
from scipy.spatial.distance import pdist, squareform

from gpu_pe.errors import InputError, TooLargeError
from gpu_pe.io import delimited
from gpu_pe.io import text as text_io
from gpu_pe.io.distances import read_distances

IDS = "Åre", "001", "1e5", "NA", "New York"
D = squareform([1.5, 2.25, 3.125, 4.0, 0.5, 6.75, 7.0, 8.5, 9.0, 1250.5])
SHAPES = {
    "square": lambda i, j: True,
    "lower": lambda i, j: j < i,
    "lower-diagonal": lambda i, j: j <= i,
    "upper": lambda i, j: j > i,
    "upper-diagonal": lambda i, j: j >= i,
}


def make_rows(values=D, ids=IDS, shape="square", pad=None):
    """Rows of text. Cells outside the shape are ``pad``, or are left out."""
    is_included = SHAPES.get(shape, lambda i, j: i != j)
    rows = [
        [
            str(value) if is_included(i, j) else pad
            for j, value in enumerate(row)
            if is_included(i, j) or pad is not None
        ]
        for i, row in enumerate(values.tolist())
    ]
    if ids is None:
        return rows
    return [["", *ids], *([name, *row] for name, row in zip(ids, rows, strict=True))]


def join_rows(rows, delimiter=","):
    return "".join(delimiter.join(row) + "\n" for row in rows)


CSV = join_rows(make_rows())


@pytest.fixture(params=["one block", "many blocks"])
def read_content(request, tmp_path, monkeypatch):
    """Saves text or bytes, and reads the file as a distance matrix."""
    if request.param == "many blocks":
        monkeypatch.setattr(text_io, "BLOCK_BYTES", 37)
        monkeypatch.setattr(delimited, "BLOCK_BYTES", 50)

    def save_and_read(content, **options):
        path = tmp_path / "matrix"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_distances(path, **options)

    return save_and_read


def assert_matrix_equal(matrix, values=D, ids=IDS):
    assert matrix.ids == ids
    np.testing.assert_array_equal(matrix.values, values)


@pytest.mark.parametrize("pad", [None, "", "NA", "-"])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("id_axes", ["both", "rows", "none"])
def test_squares_and_triangles(read_content, shape, pad, id_axes):
    rows = make_rows(D, None if id_axes == "none" else IDS, shape, pad)[id_axes == "rows" :]
    assert_matrix_equal(read_content(join_rows(rows)), ids=None if id_axes == "none" else IDS)


@pytest.mark.parametrize("pad", ["", "NA", "-"])
def test_empty_diagonal(read_content, pad):
    assert_matrix_equal(read_content(join_rows(make_rows(shape="hollow", pad=pad))))
    assert_matrix_equal(
        read_content(join_rows(make_rows(ids=None, shape="hollow", pad=pad))), ids=None
    )


@pytest.mark.parametrize("seed", range(60))
def test_random_labeled_tables(read_content, seed):
    rng = np.random.default_rng(seed)
    n = int(rng.choice([3, 4, 5, 9, 50]))
    values = squareform(rng.random(n * (n - 1) // 2))
    if seed % 3 == 0:
        values = np.ceil(values * 9).astype(int)
    ids = tuple(f"{rng.choice(['', 's'])[: seed % 2]}{number}" for number in rng.permutation(n))
    shape = rng.choice(list(SHAPES))
    rows = make_rows(values, ids, shape, rng.choice([None, "", "NA"]))
    rows[0][0] = rng.choice(["", "id", "Place"])
    if shape == "square":
        order = [0, *1 + rng.permutation(n)]
        rows = [[row[index] for index in order] for row in rows]
    assert_matrix_equal(read_content(join_rows(rows, rng.choice([",", ";", "\t"]))), values, ids)


@pytest.mark.parametrize("quote", ["", '"'])
def test_non_ascii_delimiter(read_content, quote):
    rows = [[f"{quote}{cell}{quote}" for cell in row] for row in make_rows()]
    assert_matrix_equal(read_content(join_rows(rows, "§"), delimiter="§"))
    matrix = read_content('§"a§b"§c\n"a§b"§0§1\nc§1§0\n', delimiter="§")
    assert_matrix_equal(matrix, [[0, 1], [1, 0]], ("a§b", "c"))


@pytest.mark.parametrize("cell", ["12,50.5", "0,250.5", "1250,500", "1.250,500", '1250.5""', '""'])
def test_misplaced_separator_or_quote(read_content, cell):
    with pytest.raises(InputError, match=r"line 3, column 2: .* is not a number"):
        read_content(f',a,b\na,0,"1,250.5"\nb,"{cell}",0\n', decimal=".")


SEMICOLON_CSV = join_rows(make_rows(), ";").replace(".", ",")
FILE_VARIANTS = {
    "decimal commas": SEMICOLON_CSV,
    "thousands": SEMICOLON_CSV.replace("1250,5", "1.250,5"),
    "thousands with spaces": SEMICOLON_CSV.replace("1250,5", "1\xa0250,5"),
    "quoted thousands": CSV.replace("1250.5", '"1,250.5"'),
    "quoted decimal commas": join_rows(
        [[f'"{c}"'.replace(".", ",") for c in row] for row in make_rows()]
    ),
    "all quoted": join_rows([[f'"{cell}"' for cell in row] for row in make_rows()]),
    "full-width digits": CSV.replace("6.75", "\uff16.\uff175"),
    "BOM": CSV.encode("utf-8-sig"),
    "UTF-16": join_rows(make_rows(), "\t").replace("\n", "\r\n").encode("utf-16"),
    "CRLF": CSV.replace("\n", "\r\n"),
    "CR": CSV.replace("\n", "\r"),
    "no last newline": CSV.rstrip(),
    "title": "Road distances, in km,,,,\n,,,,,\n" + CSV,
    "details": "# Exported 2021\nYear,2021\n" + CSV,
    "sep line": "sep=;\n" + SEMICOLON_CSV,
    "code fence": f"```csv\n{CSV}```\n",
    "footnote": CSV + "\nSource: an atlas\n",
    "empty rows": CSV.replace("\n", "\n,,,,,\n  \n"),
    "padded": CSV.replace(",", " , "),
    "trailing delimiter": CSV.replace("\n", ",\n"),
    "empty margin": join_rows([["", "", *row] for row in make_rows()]),
    "notes column": join_rows([[*row, "seen" if row[0] else "Notes"] for row in make_rows()]),
    "IDs last": join_rows([row[::-1] for row in make_rows()]),
    "R's names": CSV.replace(",Åre,001,1e5,NA,New York", ",Åre,X001,X1e5,NA.,New.York"),
    "numbered columns": CSV.replace(",Åre,001,1e5,NA,New York", ",V1,V2,V3,V4,V5"),
    "decomposed accent": CSV.replace("Å", "A\u030a", 1),
    "no corner": CSV[1:],
    "header alone": join_rows([row[1:] for row in make_rows()]),
    "R's dist": join_rows(
        [row[:-1] for row in make_rows(shape="lower", pad="") if row[0] != "Åre"]
    ),
    "gzip": gzip.compress(CSV.encode()),
    "bzip2": bz2.compress(CSV.encode(), 1),
    "xz": lzma.compress(CSV.encode()),
}


@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_file_variants(read_content, variant):
    assert_matrix_equal(read_content(FILE_VARIANTS[variant]))


@pytest.mark.parametrize(
    ("content", "option", "value"),
    [
        (CSV.encode("cp1252"), "encoding", "windows-1252"),
        (join_rows(make_rows(), "\t").encode("utf-16-le"), "encoding", "utf-16le"),
        (join_rows(make_rows(), "|"), "delimiter", "|"),
        ("a,b,c,d,e,f,g,h\n" + join_rows(make_rows()[1:]), "skip_lines", 1),
    ],
)
def test_error_names_the_required_option(read_content, content, option, value):
    with pytest.raises(InputError, match=f"--{option.replace('_', '-')}|not square"):
        read_content(content)
    assert_matrix_equal(read_content(content, **{option: value}))


@pytest.mark.parametrize("delimiter", ".,")
def test_ambiguous_decimal_separator_is_rejected(read_content, delimiter):
    content = f";a;b;c\na;0;3{delimiter}313;817\nb;3{delimiter}313;0;5\nc;817;5;0\n"
    with pytest.raises(InputError, match=r"line 2: .* 3\.313 or 3313.*--decimal"):
        read_content(content)
    assert read_content(content, decimal=delimiter).values[0, 1] == 3.313
    assert read_content(content, decimal=".,".replace(delimiter, "")).values[0, 1] == 3313


def test_similarity_triangle_without_ids_requires_layout(read_content):
    with pytest.raises(InputError, match="--layout"):
        read_content("1\n0.5,1\n0.2,0.4,1\n")
    expected = [[1, 0.5, 0.2], [0.5, 1, 0.4], [0.2, 0.4, 1]]
    assert_matrix_equal(
        read_content("1\n0.5,1\n0.2,0.4,1\n", layout="lower-diagonal"), expected, None
    )
    assert_matrix_equal(read_content("a,1\nb,0.5,1\nc,0.2,0.4,1\n"), expected, ("a", "b", "c"))


def test_ambiguous_numeric_ids(read_content):
    content = join_rows(make_rows(D, ("7", "3", "5", "9", "2"), "lower")[1:])
    with pytest.raises(InputError, match="--has-ids"):
        read_content(content)
    assert_matrix_equal(read_content(content, has_ids="rows"), ids=("7", "3", "5", "9", "2"))
    numbers = tuple("01234")
    assert_matrix_equal(
        read_content(join_rows([row[1:] for row in make_rows(D, numbers)])), ids=numbers
    )
    assert_matrix_equal(read_content(join_rows(make_rows(D, numbers)[1:])), ids=numbers)


def test_layout_ignores_the_other_triangle(read_content):
    assert_matrix_equal(read_content(join_rows(make_rows(np.tril(D))), layout="lower"))
    assert_matrix_equal(read_content(join_rows(make_rows(np.triu(D))), layout="upper"))


@pytest.mark.parametrize(
    ("content", "values", "ids"),
    [
        (",a\na,0\n", [[0]], ("a",)),
        ("0\n", [[0]], None),
        ('"a"\n"a" 0\n', [[0]], ("a",)),
        ("a\nb\t3\n", [[0, 3], [3, 0]], ("a", "b")),
        ("Plot,1,2,3\n1,0,1,8\n2,1,0,1\n3,8,1,0\n", squareform([1, 8, 1]), ("1", "2", "3")),
        ("b,a,\n3,0,a\n0,3,b\n", [[0, 3], [3, 0]], ("a", "b")),
        ("c,b,a,\n4,5,0,a\n6,0,5,b\n0,6,4,c\n", squareform([5, 4, 6]), ("a", "b", "c")),
        ("0.5\n" * 45 + " \n" * 60, 0.5 - np.eye(10) / 2, None),
        ("0 3\n3 0\n", [[0, 3], [3, 0]], None),
        (",a,b\na,0,3\nb,3,0\n", [[0, 3], [3, 0]], ("a", "b")),
        ("a b 3\n", [[0, 3], [3, 0]], ("a", "b")),
        ("2\na\nb 3\n", [[0, 3], [3, 0]], ("a", "b")),
        ("0,1,1\n1,0,1\n1,1,0\n", 1 - np.eye(3), None),
        ("1 2 5\n1 3 4\n2 3 6\n", squareform([5, 4, 6]), ("1", "2", "3")),
        ("5\n4 6\n", squareform([5, 4, 6]), None),
        ("5\n4\n6\n", squareform([5, 4, 6]), None),
        ("5,4,6\n", squareform([5, 4, 6]), None),
        ("# a b c\n0 5 4\n5 0 6\n4 6 0\n", squareform([5, 4, 6]), ("a", "b", "c")),
        ("\t#1\t#2\n#1\t0\t3\n#2\t3\t0\n", [[0, 3], [3, 0]], ("#1", "#2")),
        ('"","a\nb","c"""\n"a\nb",0,3\n"c""",3,0\n', [[0, 3], [3, 0]], ("a\nb", 'c"')),
        (",a,b\na,0,3\nb,4,7\n", [[0, 3], [4, 7]], ("a", "b")),
    ],
)
def test_small_files(read_content, content, values, ids):
    assert_matrix_equal(read_content(content), values, ids)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "the file is empty"),
        (",a,b\n", "no row of numbers"),
        (CSV.replace("6.75", "six", 1), "line 3, column 5: 'six' is not a number"),
        (CSV.replace("6.75", "6_75", 1), "line 3, column 5: '6_75'"),
        (CSV.replace("6.75", "#DIV/0!"), "line 3, column 5"),
        (CSV.replace("6.75", ""), r"line 3, column 5: .*'001' to 'NA'.* NaN; 2 such"),
        (CSV.replace("6.75", "NaN", 1), "line 3, column 5"),
        (CSV.replace("6.75,", "", 1), "line 3, column 6: the row ends after 4"),
        (CSV.replace("6.75,", "6.75,1,", 1), "line 3: 6 values in a matrix of 5"),
        (join_rows(make_rows(), "\t").replace("6.75", "6,750", 1), "line 3, column 5: .*--decimal"),
        (join_rows(make_rows()[:-1]), "not square: it has 4 rows and 5 columns"),
        (CSV.replace("\n", "\nunit,-,-,-,-,-\n", 1), r"line 2: .*'unit'"),
        ("0.5\n" * 44 + "O.5\n", "line 45, column 1: 'O.5'"),
        (CSV + "Total,1,2,3,4,5\n", r"line 7: .*'Total'"),
        (CSV.replace("\nNA,", "\n001,"), "line 5: the ID '001' is repeated; it is also on line 3"),
        (CSV.replace(",NA,", ",001,"), "line 1, column 5: .* also in column 3"),
        (CSV.replace("\nNA,", "\nNB,"), "missing from the header.*'NB'; it has 'NA'"),
        (CSV.replace("\nNA,", '\n"NA,'), "line 5: a quotation mark"),
        (
            join_rows(make_rows(shape="lower", pad="")).replace("1.5,,,,", "1.5,,,9,"),
            "line 3, column 5",
        ),
        ("1\n2\n3\n4\n", "4 values are not a condensed matrix"),
        (gzip.compress(CSV.encode())[:-20], "damaged"),
        (b"PK\x03\x04 not an archive", "damaged"),
        ("999999999999\na 0 1\n", "line 1: .*too short for the 999,999,999,999"),
        ("3\na 0 1 2\nb 1 0 3\n", "3 objects are declared, but 2 rows"),
        ("2\na 0 1\nb 1 0\nc 1 0\n", "line 4: more rows"),
        ("3\na 0 1 2\nb 1 0\nc 2 3 0\n", "line 3: 'b' has 2 values.* needs 3"),
        ("3\na 0 1\n 2\nb 1 0\n 3\nc 2 3\n 0.x\n", "line 7, column 1: '0.x'"),
        ("#mega\n!Format DataType=DNA;\n#a ACGT\n", "holds dna data"),
        ("#mega\n!Format NTaxa=99999999;\n#a\n#b\n1\n", "NTaxa is 99999999, but 2"),
        ("#mega\n#a\n#b\n#c\n1\n2\n", "need 3 distances, but there are 2"),
        ("#mega\n#a\n#b\n#c\n1\n2 ?\n", r"line 6, column 2: '\?'"),
        ("a b 1\na c 2\nb d 3\n", "3 of the 6 pairs among its 4 objects are missing"),
        ("a b 1\nb a 1\na c 2\nc a 2\n", "1 of the 3 pairs.*'b' with 'c'"),
        ("a b 1\na c 2\nb c 3\na b 4\n", "'a', 'b' is listed with both 1.0 and 4.0"),
        ("a b 1\na c x\nb c 3\na d 1\n", "line 2, column 3: 'x'"),
        ("x,y,d\na,b,NA\na,c,2\nb,c,3\n", "line 2, column 3: 'NA'"),
        ("a,b,NA\na,c,2\nb,c,3\nc,a,2\nb,a,1\n", "line 1, column 3: 'NA'"),
    ],
)
def test_invalid_file_is_rejected(read_content, content, message):
    with pytest.raises(InputError, match=message):
        read_content(content)


def test_oversized_declaration_in_compressed_file_is_rejected(read_content):
    with pytest.raises(TooLargeError, match="50,000,000 x 50,000,000"):
        read_content(gzip.compress(b"50000000\na 0 1\n"))


def test_error_names_the_first_invalid_cell(read_content):
    rows = make_rows(1 - np.eye(70), [f"s{i}" for i in range(70)])
    rows[55][9], rows[60][2] = "x", "y"
    with pytest.raises(InputError, match="line 56, column 10: 'x'"):
        read_content(join_rows(rows))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("style", ["strict", "touching", "relaxed", "tabs"])
def test_phylip(read_content, shape, style):
    ids = {
        "strict": ("Site 1", "Pan", "Homo sapie", "7", "Mus m"),
        "touching": ("Bovine_123", "Homo sapie", "Gorilla_go", "Pan", "Mus"),
        "relaxed": ("Saccharomyces_1", "a", "Pan_1234567", "7", "Mus"),
        "tabs": IDS,
    }[style]
    lines = ["   5"]
    for name, *row in make_rows(D, ids, shape)[1:]:
        if style == "tabs":
            lines.append("\t".join([name, *row]))
            continue
        start = {"strict": f"{name:10} ", "touching": f"{name:10}", "relaxed": f"{name} "}[style]
        lines += [start + " ".join(row[:3]), "  " + " ".join(row[3:])]
    assert_matrix_equal(read_content("\n".join(lines)), ids=ids)


def test_mega(read_content):
    content = """#MEGA
!Title Three; !Format DataType=Distance
   DataFormat=UpperRight NTaxa=3;
!Description
  #3 of 4 runs
;
[1] #Homo_sapiens_{ape}
[2] #Pan [a comment [nested]
over two lines]
[3] #Mus
[1] 0.5 [0.01]
0.25
[2] 0.75
"""
    assert_matrix_equal(
        read_content(content), squareform([0.5, 0.25, 0.75]), ("Homo_sapiens", "Pan", "Mus")
    )


@pytest.mark.parametrize("delimiter", [",", "\t", ";"])
@pytest.mark.parametrize("shape", ["square", "upper", "upper-diagonal"])
@pytest.mark.parametrize("header", [[], [["from", "to", "km"]], [["A title"], ["a", "b", "d"]]])
def test_pairs(read_content, delimiter, shape, header):
    rows = [
        [IDS[i], IDS[j], str(D[i, j]).replace(".", "," if delimiter == ";" else ".")]
        for i in range(5)
        for j in range(5)
        if SHAPES[shape](i, j)
    ]
    assert_matrix_equal(read_content(join_rows(header + rows, delimiter)))


def test_pairs_with_extra_columns(read_content):
    lines = [f'"{5 * i + j + 1}",{i},{j},{D[i, j]},0.5' for i in range(5) for j in range(5)]
    content = "\n".join(['"","Var1","Var2","value","error"', *lines])
    with pytest.raises(InputError, match=r"'value', 'error'.*--value-column"):
        read_content(content)
    for matrix in (
        read_content(content, value_column="value"),
        read_content(content, value_column=4),
        read_content(content.replace("value", "distance")),
    ):
        assert_matrix_equal(matrix, ids=tuple("01234"))


def test_pairs_preserve_asymmetry(read_content):
    assert_matrix_equal(read_content("a b 1\nb a 2\n"), [[0, 1], [2, 0]], ("a", "b"))


@pytest.mark.parametrize(
    ("template", "scale", "step"),
    [
        ("{:.4f}", 1, 1e-4),
        ("{:.4f}", 1000, 1e-4),
        ("{:.3f}", 0.01, 1e-3),
        ("{:.2f}", 1, 0),
        ("{:.0f}", 1000, 0),
        ("{:.6g}", 0.1, 1e-6),
        ("{:.6g}", 200, 1e-3),
        ("{:.3e}", 1e-7, 1e-10),
        ("{!r}", 1, 0),
        ("{:.18e}", 1, 0),
    ],
)
def test_rounding(read_content, template, scale, step):
    values = squareform(pdist(np.random.default_rng(0).random((30, 3)))) * scale
    content = join_rows([map(template.format, row) for row in values.tolist()])
    assert read_content(content).rounding == step
    assert read_content(content, rounding=0.5).rounding == 0.5


@pytest.mark.parametrize("formatter", [str, "{:.18e}".format, "{:.9g}".format])
def test_rounding_of_float32_text(read_content, formatter):
    values = squareform(pdist(np.random.default_rng(0).random((30, 3)))).astype(np.float32)
    assert read_content(join_rows([map(formatter, row) for row in values])).rounding == 2.0**-23


def test_npy_is_memory_mapped(tmp_path):
    path = tmp_path / "d.npy"
    for values in D.astype(np.float32), np.stack([D, D]):
        np.save(path, values)
        matrix = read_distances(path)
        assert (matrix.values.filename, matrix.values.dtype) == (path, values.dtype)
        assert not matrix.values.flags.writeable
        assert_matrix_equal(matrix, values, None)
    np.save(path, squareform(D))
    assert_matrix_equal(read_distances(path), ids=None)
    path.write_bytes(gzip.compress(path.read_bytes()))
    assert_matrix_equal(read_distances(path), ids=None)


def test_invalid_npy_is_rejected(tmp_path):
    path = tmp_path / "d.npy"
    with path.open("wb") as file:
        header = {"descr": "<f8", "fortran_order": False, "shape": (10**7, 10**7)}
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(InputError, match="shorter than it claims"):
        read_distances(path)
    np.save(path, D.astype(object))
    with pytest.raises(InputError, match="Python objects"):
        read_distances(path)
    np.save(path, D.astype(complex))
    with pytest.raises(InputError, match="complex128, not real"):
        read_distances(path)


def test_npz(tmp_path):
    from scipy import sparse

    path = tmp_path / "d.npz"
    np.savez_compressed(path, squareform(D), ids=IDS)
    assert_matrix_equal(read_distances(path))
    np.savez(path, a=2 * D, b=D, labels=IDS)
    with pytest.raises(InputError, match=r"'a', 'b'.*--sheet"):
        read_distances(path)
    assert_matrix_equal(read_distances(path, sheet="b"))
    sparse.save_npz(path, sparse.csr_array(D))
    with pytest.raises(InputError, match="sparse"):
        read_distances(path)


def test_workbook(tmp_path):
    path, book = tmp_path / "d.xlsx", pytest.importorskip("openpyxl").Workbook()
    ids = ("Åre", "001", "7", 'a "b"', "c\td")
    for row in [["Distances"], [], [None, None, *ids[:2], 7, *ids[3:]]]:
        book.active.append(row)
    for index, name in enumerate(ids):
        book.active.append([None, name, *D[index, :index]])
    other = book.create_sheet("Notes")
    book.save(path)
    assert_matrix_equal(read_distances(path), ids=ids)
    other["A1"] = "a note"
    book.active["C6"] = "far"
    book.save(path)
    with pytest.raises(InputError, match=r"'Sheet', 'Notes'.*--sheet"):
        read_distances(path)
    with pytest.raises(InputError, match="row 6, column 3: 'far'"):
        read_distances(path, sheet="Sheet")


def test_sidecar_id_file(tmp_path):
    path, sidecar = tmp_path / "d.mdist.gz", tmp_path / "d.mdist.id"
    path.write_bytes(gzip.compress(b"0.5\n0.25\t0.75\n"))
    sidecar.write_text("f\t1\nf\t2\ng\t1\n")
    assert read_distances(path).ids == ("f_1", "f_2", "g_1")
    (tmp_path / "names.txt").write_text("New York\n001\nNA\n")
    assert read_distances(path, ids=tmp_path / "names.txt").ids == ("New York", "001", "NA")
    sidecar.write_text("f a\nf b\nf c\nf d\n")
    with pytest.raises(InputError, match=r"3 objects, but .*d\.mdist\.id has 4 IDs"):
        read_distances(path)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_named_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[CSV.encode()], daemon=True).start()
    assert_matrix_equal(read_distances(pipe))


@pytest.mark.parametrize("n", [300, 700])
def test_reading_imports_no_slow_library(tmp_path, n):
    path = tmp_path / "d.csv"
    path.write_text((",".join(["0.12345678901234567"] * n) + "\n") * n)
    script = (
        "import sys; from gpu_pe.io.distances import read_distances; read_distances(sys.argv[1]);"
        "print([name for name in ('pandas', 'scipy', 'numba') if name in sys.modules])"
    )
    output = subprocess.check_output([sys.executable, "-c", script, path], text=True)
    assert output.strip() == "[]"


@pytest.mark.parametrize(
    ("name", "reference", "step"),
    [
        ("eurodist.csv", "eurodist", 0),
        ("dune_bray.csv", "dune_bray", 1e-15),
        ("dune_bray_mothur.lt.dist", "dune_bray", 1e-6),
        ("varespec_bray.txt", "varespec_bray", 1e-15),
        ("moving_pictures.lsmat.tsv", "moving_pictures", 0),
        ("hapmap_square.mdist", "hapmap", 1e-6),
        ("hapmap_triangle.mdist", "hapmap", 1e-6),
    ],
)
def test_real_file_eigenvalues_match_r(data, name, reference, step):
    matrix = read_distances(data / "matrices" / name)
    expected = json.loads((data / "reference" / f"{reference}.json").read_text())
    assert (sorted(matrix.ids), matrix.rounding) == (sorted(expected["ids"]), step)
    centering = np.eye(len(matrix.ids)) - 1 / len(matrix.ids)
    result = np.linalg.eigvalsh(-centering @ matrix.values**2 @ centering / 2)[::-1]
    np.testing.assert_allclose(result, expected["eigenvalues"], atol=result[0] * (1e-12 + 2 * step))


@pytest.mark.parametrize(
    ("names", "n", "pair", "value"),
    [
        (["woodmouse_f84.square.phy", "woodmouse_f84.lower.phy"], 15, "No305 No1208S", 0.019014),
        (
            [f"woodmouse_mash.{form}" for form in ("pairs.tsv", "table.tsv", "triangle.txt")],
            15,
            "No304 No306",
            0.00518676,
        ),
        (["woodmouse_mothur.column.dist"], 15, "No304 No306", 0.0103627),
        (["human_populations.meg"], 15, "San South_Amerind", 0.1103),
        (["mammal_orders.meg"], 6, "Primate Carnivora", 0.353),
    ],
)
def test_real_files_of_other_programs(data, names, n, pair, value):
    first, *others = [read_distances(data / "matrices" / name) for name in names]
    assert len(first.ids) == n
    assert first.values[tuple(map(first.ids.index, pair.split()))] == value
    assert_matrix_equal(first, first.values.T, first.ids)
    for other in others:
        assert_matrix_equal(other, first.values, first.ids)


def test_real_file_with_cutoff_is_rejected(data):
    with pytest.raises(InputError, match="42 of the 55 pairs"):
        read_distances(data / "matrices" / "woodmouse_mothur.cutoff.column.dist")
