"""Named formats, ID files, QIIME metadata, limits, and fuzzing of the parsers."""

import csv
import gzip
import io
import random
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.distance import squareform

from gpu_pe.errors import InputError, TooLargeError
from gpu_pe.io import text as text_io
from gpu_pe.io.delimited import split_rows
from gpu_pe.io.dialect import Dialect
from gpu_pe.io.distances import read_distances
from gpu_pe.io.id_files import read_ids
from gpu_pe.io.objects import read_objects
from gpu_pe.io.options import Options
from gpu_pe.io.tables import read_table
from gpu_pe.io.writers import write_ids

CASES = Path(__file__).parent / "data" / "cases"
MEGA = "#mega\n#a\n#b\n#c\n#d\n1 2 3\n4 5\n6\n"
RAW = "FID IID PAT MAT SEX PHENOTYPE r1_A r2_G\n1 7 0 0 1 -9 0 2\n2 7 0 0 2 -9 1 1\n"
METADATA = (
    "sample-id\tdose\tsite\n#q2:types\tnumeric\tcategorical\n#q2:missing\t\tINSDC:missing\n"
    "#old\t3\tgut\na\t1\t1\nb\t1.00\t1.0\nc\t\tnot collected\n"
)


@pytest.fixture
def save_file(tmp_path):
    def save(content):
        (tmp_path / "input").write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / "input"

    return save


@pytest.mark.parametrize("name", ["comment_lower_diagonal.phy", "comment_upper.phy"])
def test_phylip_with_comments(name):
    matrix = read_distances(CASES / name)
    assert matrix.ids == tuple("abcd")
    assert squareform(matrix.values).tolist() == [0.1, 0.2, 0.3, 0.4, 0.5, 0.6]


def test_mega_without_data_format(save_file):
    assert squareform(read_distances(save_file(MEGA)).values).tolist() == [1, 2, 3, 4, 5, 6]
    path = save_file(MEGA.replace("3\n4 5\n", "3 4 5 "))
    with pytest.raises(InputError, match="--layout"):
        read_distances(path)
    assert read_distances(path, layout="upper").values[0, 3] == 3


@pytest.mark.parametrize(
    ("name", "ids", "first_row"),
    [
        ("numeric_groups.shared", ("7001", "7002", "7950"), [5, 0, 1]),
        ("total_first.count_table", tuple("ABC"), [5, 0, 2, 1]),
        ("blank_taxonomy.tsv", tuple("ABC"), [5, 0, 2]),
    ],
)
def test_named_feature_tables(name, ids, first_row):
    objects = read_objects(CASES / name)
    assert (objects.ids, objects.values[0].tolist()) == (ids, first_row)


def test_plink_raw(save_file):
    objects = read_objects(save_file(RAW))
    assert (objects.ids, objects.values.tolist()) == (("1_7", "2_7"), [[0, 2], [1, 1]])


def test_numeric_ids_are_not_features(save_file):
    with pytest.raises(InputError, match=r"'index'.*--has-ids"):
        read_objects(CASES / "dotted_ids.csv")
    assert read_objects(CASES / "dotted_ids.csv", has_ids="both").ids[2] == "12345.010"
    assert read_objects(save_file(",SampleID,u\n0,71,5\n1,72,6\n")).ids == ("71", "72")
    with pytest.raises(InputError, match=r"'plot_id'.*--has-ids"):
        read_objects(save_file("id,u,plot_id\na,5,71\nb,6,72\n"))


@pytest.mark.parametrize(
    "content",
    [
        "\t007\t1e3\tNA\n007\t\t1\t2\n1e3\t\t\t3\nNA\t\t\t\n",
        "\t007\t1e3\tNA\n007\t0\t1\t2\n1e3\t\t0\t3\nNA\t\t\t0\n",
        "From,To,Distance\n007,1e3,1\n007,NA,2\n1e3,NA,3\n",
    ],
)
def test_ids_that_resemble_values(save_file, content):
    matrix = read_distances(save_file(content))
    assert (matrix.ids, squareform(matrix.values).tolist()) == (("007", "1e3", "NA"), [1, 2, 3])


def test_qiime_metadata(save_file):
    table = read_table(save_file(METADATA))
    assert table.ids == tuple("abc")
    assert table.types == {"dose": "numeric", "site": "categorical"}
    assert (table.column("dose"), table.column("site")) == (["1", "1", ""], ["1", "1.0", ""])
    with pytest.raises(InputError, match=r"line 7, column 2: .*no-missing"):
        read_table(save_file(METADATA.replace("\t\tINSDC", "\tno-missing\tINSDC")))


def test_gzip_checksum_of_npy(save_file):
    np.save(buffer := io.BytesIO(), np.zeros((50, 50)))
    content = bytearray(gzip.compress(buffer.getvalue(), 0))
    content[5000] ^= 1
    with pytest.raises(InputError, match="damaged"):
        read_distances(save_file(content))


@pytest.mark.parametrize("ids", [("=1+1", "a"), ("#FID1", "a"), ("#FID IID", "a b")])
def test_id_file_round_trip(tmp_path, ids):
    write_ids(path := tmp_path / "d.npy.id", ids)
    assert not path.read_text().startswith("=")
    assert read_ids(path) == ids


def test_plink_2_id_file(save_file):
    assert read_ids(save_file("#IID\tSID\na\t1\nb\t2\n")) == ("a", "b")


def test_binary_file_gets_no_encoding_hint(save_file):
    with pytest.raises(InputError, match="the file is binary"):
        read_distances(save_file(np.eye(3).tobytes()))


def test_text_limits(save_file, monkeypatch):
    monkeypatch.setattr(text_io, "MIN_LIMITED_BYTES", 1000)
    monkeypatch.setattr(text_io, "MAX_LINE_LENGTH", 1000)
    with pytest.raises(TooLargeError, match="500 times"):
        read_distances(save_file(gzip.compress(b"\n" * 10**6)))
    with pytest.raises(TooLargeError, match="1,000 characters"):
        read_distances(save_file("1," * 1000))


def test_sheet_extent_limit(tmp_path):
    book = pytest.importorskip("openpyxl").Workbook()
    book.active["A1"] = book.active["Z1048576"] = 1
    book.save(path := tmp_path / "d.xlsx")
    with pytest.raises(TooLargeError, match="1,048,576 rows and 26 columns"):
        read_distances(path)


@pytest.mark.parametrize("length", [0, 3, 5000])
def test_block_locates_newlines(length):
    block = text_io.Block.from_bytes(1, b"x" * length + b"\n\nab\n")
    assert block.newlines.tolist() == [length, length + 1, length + 4]


def test_tokenizer_inverts_the_csv_module(save_file):
    rng, file = random.Random(0), text_io.File(save_file("x"), Options())
    rows = [
        ["".join(rng.choices('a",\né', k=rng.randint(1, 4))) for _ in "123"] for _ in range(999)
    ]
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(rows)
    block = text_io.Block.from_bytes(1, text.getvalue().encode())
    records = split_rows(file, Dialect(","), block).get_records()
    assert [cells for _, cells in records] == rows


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("reader", "content"),
    [
        (read_distances, ",a,b,c\na,0,1,2\nb,1,0,3\nc,2,3,0\n"),
        (read_distances, "3\na\nb 1.5\nc 2 3\n"),
        (read_distances, "x,y,d\na,b,1\na,c,2\nb,c,3\n"),
        (read_distances, MEGA),
        (read_objects, RAW),
        (read_objects, "id,u,v\na,1,2\nb,3,4\n"),
        (read_objects, ">a\nAC\n>b\nGT\n"),
        (read_objects, "@classLabel true\n@data\n1,2:3,4:a\n5,6:7,8:b\n"),
        (read_table, METADATA),
    ],
)
def test_mutated_files_raise_only_input_errors(save_file, reader, content):
    rng, success_count = random.Random(0), 0
    for _ in range(120):
        characters = list(content)
        for _ in range(rng.randint(1, 4)):
            index = rng.randrange(len(characters))
            characters[index : index + rng.randint(0, 3)] = rng.choice('\n\t ,;"#01.-é\xa0')
        with suppress(InputError):
            reader(save_file("".join(characters)))
            success_count += 1
    assert success_count
