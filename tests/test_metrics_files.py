"""Files of raw objects, and ``gpu-pe distances``."""

import gzip
import io
import json
import os
import threading
import tracemalloc

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from gpu_pe.cli.main import main
from gpu_pe.errors import InputError
from gpu_pe.geometry import pairwise
from gpu_pe.io.distances import read_distances
from gpu_pe.io.numbers import read_numbers
from gpu_pe.io.objects import read_objects
from gpu_pe.metrics.packing import decode_strings
from tests import metric_references as references

FASTA = '>p1 an, "odd protein\nMKV\nlaw\n\n> p2\nMKW AW*\n'
TS = "#about\n@problemName x\n@classLabel true a b\n@data\n1,2,3:4,5,6:a\n7,8:9,10:b\n"


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def save(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return name

    return save


@pytest.mark.parametrize(
    "content",
    [
        FASTA,
        FASTA.replace("\n", "\r\n").encode("utf-8-sig"),
        FASTA.encode("utf-16"),
        gzip.compress(FASTA.encode(), mtime=0),
        ";a remark\n" + FASTA.rstrip(),
    ],
    ids=["plain", "windows", "utf-16", "gzip", "remark"],
)
def test_fasta(write, content):
    result = read_objects(write("proteins", content))
    assert (result.ids, decode_strings(result)) == (("p1", "p2"), ["MKVLAW", "MKWAW"])


@pytest.mark.parametrize("block", [1, 50, 1 << 18])
def test_fasta_agrees_with_biopython(write, monkeypatch, block):
    monkeypatch.setattr("gpu_pe.io.text.BLOCK_BYTES", block)
    rng, content = np.random.default_rng(0), ""
    for index in range(40):
        lines = ["".join(rng.choice(list("acGT-*"), 9)) for _ in range(rng.integers(1, 4))]
        content += "\n".join([f">s{index} a > b; #{index}", *lines, "é\n" * (index == 30)])
    expected = list(
        pytest.importorskip("Bio.SeqIO.FastaIO").SimpleFastaParser(io.StringIO(content))
    )
    result = read_objects(write("x.fa", content.replace("\n>", "\n ; a > b\n >")))
    assert result.ids == tuple(title.split()[0] for title, _ in expected)
    assert decode_strings(result) == [text.upper().removesuffix("*") for _, text in expected]


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_table_through_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=["id,u\na,1\nb,3\n"], daemon=True).start()
    assert read_objects(pipe).values.tolist() == [[1], [3]]


def test_ts_with_channels_and_unequal_lengths(write):
    result = read_objects(write("x.ts", TS))
    assert result.values.tolist() == [[1, 4], [2, 5], [3, 6], [7, 9], [8, 10]]
    assert (result.lengths.tolist(), result.classes) == ([3, 2], ("a", "b"))


@pytest.mark.parametrize(
    "content",
    [
        "1\t0.5\t1.5\t2\n-1\t3\tNaN\tNaN\n",
        "1,0.5,1.5,2\r\n-1,3\r\n",
        "  1.0000000e+00  5.0e-01  1.5e+00  2.0e+00\n -1.0000000e+00  3.0e+00 NaN NaN\n",
    ],
)
def test_ucr(write, content):
    result = read_objects(write("X_TRAIN.tsv", content))
    assert result.values.ravel().tolist() == [0.5, 1.5, 2, 3]
    assert (result.lengths.tolist(), result.classes) == ([3, 1], ("1", "-1"))


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("id,u,v\na,1,2\nb,3,4\n", {}),
        ("# Constructed from biom file\n#OTU ID\ta\tb\nu\t1\t3\nv\t2\t4\n", {}),
        ("gene,a,b\nu,1,3\nv,2,4\n", {"objects_in": "columns"}),
    ],
)
def test_feature_table(write, content, options):
    result = read_objects(write("table_TEST.csv", content), **options)
    assert (result.ids, result.features) == (("a", "b"), ("u", "v"))
    assert result.values.tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("x.fa", ">a\nAA\n>a\nCC\n", "line 3: the ID 'a' is repeated"),
        ("x.fa", ">a\n>b\nCC\n", "line 1: 'a' has no sequence"),
        ("x.fa", ">a\nAA\n>b\n*\n", "line 3: 'b' has no sequence"),
        ("x.fa", ">a\nAA\n>\nCC\n", "line 3: the ID is empty"),
        ("x.fa", ">a\nAA>b\nCC\n", "line 2: a header starts in the middle"),
        ("x.fa", "", "empty"),
        ("x.ts", TS.replace("8", "?"), "line 6: value 2 of the series is missing"),
        ("x.ts", TS.replace("8", "eight"), "line 6.*'eight' is not a number"),
        ("x.ts", TS.replace(",10", ""), "line 6: the channels differ in length"),
        ("x.ts", TS.replace(":9,10", ""), "line 6: 1 channels, but the first series has 2"),
        ("x.ts", "@timeStamps true\n" + TS, "time stamps"),
        ("x.ts", "@problemName x\n@data\n", "no series"),
        ("X_TEST.tsv", "1\t1\tNaN\t2\n", "line 1: value 2 of the series is missing"),
        ("renamed.tsv", "1\t0.5\t0.2\n1\t0.1\t0.3\n", "class labels.*--format"),
    ],
)
def test_bad_files(write, name, content, message):
    with pytest.raises(InputError, match=message):
        read_objects(write(name, content))


@pytest.mark.parametrize("output", ["d.tsv", "d.npy", "directory"])
def test_command_writes_what_the_reader_reads(write, backend, capsys, output):
    table = write("t.csv", "id,u,v\nsite 1,1,0\nsite 2,1,2\nsite 3,0,5\n")
    options = ["--metric", "Bray-Curtis", "--backend", backend, "--json"]
    assert main(["distances", table, "-o", output, *options]) == 0
    result = read_distances(json.loads(capsys.readouterr().out)["output"])
    assert result.ids == ("site 1", "site 2", "site 3")
    assert result.values.tolist() == [[0, 0.5, 1], [0.5, 0, 0.5], [1, 0.5, 0]]


def test_command_between_two_files_with_a_matrix_file(write):
    substitution_matrices = pytest.importorskip("Bio.Align.substitution_matrices")
    matrix = write("scores", format(substitution_matrices.load("PAM30")))
    files = write("new.fa", ">q\nMKAW\n"), write("old.fa", FASTA)
    options = ["--metric", "global-alignment", "--matrix", matrix, "--gap-open", "5"]
    assert main(["distances", *files, *options, "-o", "d.tsv"]) == 0
    result = read_numbers("d.tsv")
    assert (result.rows, result.columns) == (("q",), ("p1", "p2"))
    expected = references.alignment("global", ["MKAW"], ["MKVLAW", "MKWAW"], "PAM30", gap_open=5)
    np.testing.assert_allclose(result.values, expected)


def test_command_reads_a_list_of_words(write):
    words = write("words.txt", "kitten\nsitting\n")
    assert main(["distances", words, "--metric", "levenshtein", "-o", "d.tsv"]) == 0
    assert read_distances("d.tsv").values[0, 1] == 3


def test_ids_of_an_earlier_matrix_are_replaced(write, tmp_path):
    first, second = write("1.fa", ">a\nAA\n>b\nAC\n"), write("2.fa", ">c\nCC\n")
    for files in [first, second], [first]:
        assert main(["distances", *files, "--metric", "levenshtein", "-o", "d.npy"]) == 0
    assert (tmp_path / "d.npy.columns.id").read_text() == "a\nb\n"


def test_float32_rounds_the_distances_and_not_the_objects(write, capsys):
    command = ["distances", "x.npy", "--metric", "euclidean", "--float32", "-o", "d.npy"]
    np.save("x.npy", [[5e6, 5e6], [5e6 + 0.3, 5e6 + 0.4]])
    assert main(command) == 0
    assert np.load("d.npy")[0, 1] == 0.5
    np.save("x.npy", [[0], [1e50]])
    assert main(command) == 1
    assert "1e+50 is beyond the range of float32" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("x_TRAIN.tsv", "My series\n\n1\t0.5\t0.6\n2\t0.7\t0.1\n", "or class labels"),
        ("x_TRAIN.csv", "class,t1,t2\n1,0.5,0.6\n2,0.7,0.1\n", "or class labels"),
        ("t.csv", "id,u,v\na,1,2\nb,3,5\nTotal,4,7\n", "the row 'Total' is the sum"),
        ("t.csv", "id,u,v,Sum\na,1,2,3\nb,3,5,8\n", "the column 'Sum' is the sum"),
    ],
)
def test_labels_and_totals_are_not_parsed_as_values(write, name, content, message):
    with pytest.raises(InputError, match=message):
        read_objects(write(name, content))


def test_a_feature_may_be_named_total(write):
    assert read_objects(write("t.csv", "id,u,total\na,1,9\nb,3,5\n")).features == ("u", "total")


def test_command_holds_only_a_block_of_the_matrix(write, monkeypatch):
    monkeypatch.setattr(pairwise, "_BLOCK_BYTES", 1 << 20)
    x = references.make_abundances(2500, 3)
    np.save("x.npy", x)
    command = ["distances", "x.npy", "--metric", "cityblock", "--float32", "--backend", "cpu"]
    assert main([*command, "-o", "warm.npy"]) == 0
    tracemalloc.start()
    assert main([*command, "-o", "d.npy"]) == 0
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    result = np.load("d.npy")
    assert peak < result.nbytes / 3
    assert result.dtype == np.float32
    np.testing.assert_array_equal(result, cdist(x, x, "cityblock"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--metric", "braycurtis", "-o", "d.tsv"], "between 'a' and 'b' is undefined"),
        (["--metric", "cityblock", "-o", "t.tsv"], "would replace the input"),
        (["--metric", "cityblock", "-o", "d.xlsx"], "name a .tsv file"),
        (["--metric", "cityblock", "--window", "2", "-o", "d.tsv"], "no parameter 'window'"),
        (["--metric", "levenshtein", "-o", "d.tsv"], "this is not FASTA"),
    ],
)
def test_a_failed_command_changes_no_file(write, tmp_path, capsys, options, message):
    files = {"t.tsv": "id\tu\tv\na\t0\t0\nb\t0\t0\n", "d.tsv": "earlier"}
    for name, content in files.items():
        write(name, content)
    assert main(["distances", "t.tsv", *options]) == 1
    assert message in capsys.readouterr().err
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == files


def test_a_matrix_too_large_for_the_disk_is_rejected(write, capsys):
    np.save("x.npy", np.ones((10_000_000, 1), np.float32))
    assert main(["distances", "x.npy", "--metric", "cityblock", "-o", "d.npy"]) == 1
    assert "needs at least 400 TB" in capsys.readouterr().err


def test_the_row_ids_of_a_square_table_are_not_its_features(write):
    np.save("x.npy", np.eye(2))
    write("x.npy.id", "a\nb\n")
    assert (read_objects("x.npy").ids, read_objects("x.npy").features) == (("a", "b"), None)


def test_the_taxonomy_of_a_biom_table_is_no_sample(write):
    rows = "#OTU ID\tS1\tS2\ttaxonomy", "o1\t1.0\t0.0\tk__A; p__B, c", "7\t2.0\t3.0\tUnassigned"
    result = read_objects(write("otus.tsv", "\n".join(["# Constructed from biom file", *rows])))
    assert (result.ids, result.features) == (("S1", "S2"), ("o1", "7"))
    assert result.values.tolist() == [[1, 2], [0, 3]]
