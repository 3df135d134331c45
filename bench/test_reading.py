"""Reading and writing files, beside pandas."""

import csv
import sys

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist

from bench.timing import make_script
from gpu_pe.io.distances import read_distances
from gpu_pe.io.numbers import read_numbers
from gpu_pe.io.objects import read_objects
from gpu_pe.io.tables import read_table
from gpu_pe.io.writers import write_matrix, write_table
from tests.metric_references import make_words

GPU_PE_READER = "from gpu_pe.io.distances import read_distances as read"
PANDAS_READER = (
    "import pandas; read = lambda path: pandas.read_csv(path, sep='\\t', index_col=0).values"
)
# Resident memory, since PyArrow's and pandas's own buffers are hidden from tracemalloc.
PEAK_MEMORY_SCRIPT = """
import pyarrow.compute
peak = lambda: int(dict(line.split(":") for line in open("/proc/self/status"))["VmHWM"].split()[0])
before = peak(); read("d.tsv"); print(1024 * (peak() - before))
"""


def save_matrix(directory, n, decimals=None):
    points = np.random.default_rng(0).random((n, 5))
    values = cdist(points, points)
    values = values if decimals is None else values.round(decimals)
    ids = [f"sample_{i}" for i in range(n)]
    write_matrix(directory / "d.tsv", [values], ids, ids, corner="")
    return directory / "d.tsv", values, ids


def make_pandas_reader(path, **options):
    return lambda: pd.read_csv(path, sep="\t", index_col=0, **options).to_numpy()


@pytest.mark.parametrize(("n", "decimals"), [(1000, None), (4000, None), (3001, 3)])
def test_square(compare_peers, tmp_path, n, decimals):
    """The peer is pandas's fastest setting, which may be wrong in the last digit. Ours is exact."""
    path, values, _ = save_matrix(tmp_path, n, decimals)
    peers = {
        "pandas": make_pandas_reader(path),
        "pandas, one chunk": make_pandas_reader(path, low_memory=False),
    }
    job = f"`read_distances`, TSV, n = {n:,}, {decimals or 'all'} decimals"
    matrix = compare_peers(job, lambda: read_distances(path), peers, target=1.5)
    np.testing.assert_array_equal(matrix.values, values)


@pytest.mark.parametrize(
    ("form", "written", "read"),
    [
        ("quoted numbers", {"float_format": "%.6f", "quoting": csv.QUOTE_ALL}, {}),
        ("marks between thousands", {"float_format": "{:,.2f}".format}, {"thousands": ","}),
    ],
)
def test_spreadsheet_number_formats(compare_peers, tmp_path, form, written, read):
    path, values, ids = save_matrix(tmp_path, 1000)
    pd.DataFrame(3000 * values, ids, ids).to_csv(path, **written)

    def peer():
        return pd.read_csv(path, index_col=0, low_memory=False, **read).to_numpy()

    job = f"`read_distances`, CSV with {form}, n = 1,000"
    matrix = compare_peers(job, lambda: read_distances(path), {"pandas, one chunk": peer})
    np.testing.assert_allclose(matrix.values, peer(), rtol=1e-15)


def test_npy(compare_peers, tmp_path):
    """Ours is a memory map, so both add up the entries."""
    np.save(path := tmp_path / "d.npy", cdist(*[np.random.default_rng(0).random((4000, 5))] * 2))
    peers = {"`numpy.load`, mapped": lambda: np.load(path, "r").sum()}
    job = "`read_distances`, `.npy`, n = 4,000, and a sum"
    compare_peers(job, lambda: read_distances(path).values.sum(), peers)


def test_lower_triangle(compare_peers, tmp_path):
    path, values, ids = save_matrix(tmp_path, 2000, 6)
    with path.open("w") as file:
        print(len(ids), file=file)
        for index, name in enumerate(ids):
            print(name, *values[index, :index].tolist(), sep="\t", file=file)
    peer = make_pandas_reader(path, skiprows=1, names=range(len(ids) + 1))
    matrix = compare_peers(
        "`read_distances`, PHYLIP triangle, n = 2,000",
        lambda: read_distances(path),
        {"pandas": peer},
        target=1.5,
    )
    np.testing.assert_array_equal(matrix.values, values)


def test_pairs(compare_peers, tmp_path):
    path, values, ids = save_matrix(tmp_path, 1500, 6)
    first, second = np.divmod(np.arange(values.size), len(ids))
    names = np.array(ids, object)
    write_table(path, {"a": names[first], "b": names[second], "d": values.ravel()})

    def peer(engine):
        return lambda: pd.read_csv(path, sep="\t", engine=engine).pivot(index="a", columns="b")

    peers = {f"pandas ({engine})": peer(engine) for engine in ("c", "pyarrow")}
    matrix = compare_peers(
        "`read_distances`, 2.25 million pairs", lambda: read_distances(path), peers, target=1.5
    )
    np.testing.assert_array_equal(matrix.values, values)


@pytest.mark.parametrize("n", [300, 2000])
def test_new_process(compare_peers, tmp_path, n):
    save_matrix(tmp_path, n)
    ours, peer = (
        make_script(f"{text}; read('d.tsv')", tmp_path) for text in (GPU_PE_READER, PANDAS_READER)
    )
    compare_peers(
        f"`read_distances`, n = {n:,}, in a new process", ours, {"pandas": peer}, target=1.5
    )


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory(add_note, tmp_path):
    size = save_matrix(tmp_path, 4000)[1].nbytes
    ours, peer = (
        int(make_script(text + PEAK_MEMORY_SCRIPT, tmp_path)()) / size
        for text in (GPU_PE_READER, PANDAS_READER)
    )
    add_note(
        f"Reading the TSV at n = 4,000 raises peak resident memory by {ours:.2f} times the matrix, "
        f"and by {peer:.2f} times with pandas."
    )


def make_indexed_reader(path):
    """What a join by ID needs of pandas: IDs as Python strings, known to differ."""

    def read():
        frame = pd.read_csv(path, sep="\t", index_col=0)
        assert frame.index.is_unique
        return frame.index.tolist(), frame.to_numpy()

    return read


@pytest.mark.parametrize("read", [read_numbers, read_objects])
@pytest.mark.parametrize("n", [4000, 200_000])
def test_tall_table(compare_peers, tmp_path, n, read):
    values = np.random.default_rng(0).random((n, 10))
    ids = [f"s{i}" for i in range(len(values))]
    write_matrix(path := tmp_path / "t.tsv", [values], ids, list("abcdefghij"))
    table = compare_peers(
        f"`{read.__name__}`, {n:,} x 10", lambda: read(path), {"pandas": make_indexed_reader(path)}
    )
    np.testing.assert_array_equal(table.values, values)


def test_labels(compare_peers, tmp_path):
    ids, groups = [f"s{i}" for i in range(200_000)], [f"g{i % 7}" for i in range(200_000)]
    write_table(path := tmp_path / "t.tsv", {"id": ids, "group": groups, "site": groups[::-1]})
    table = compare_peers(
        "`read_table`, 200,000 x 2", lambda: read_table(path), {"pandas": make_indexed_reader(path)}
    )
    assert table.column("group", ids) == groups


def test_fasta(compare_peers, tmp_path):
    from Bio.SeqIO.FastaIO import SimpleFastaParser

    sequences, path = make_words(500, 100, 400) * 100, tmp_path / "proteins.fasta"
    path.write_text("".join(f">p{i}\n{s[:80]}\n{s[80:]}\n" for i, s in enumerate(sequences)))

    def peer():
        with path.open() as file:
            return dict(SimpleFastaParser(file))

    job = "`read_objects`, FASTA, 50,000 proteins"
    assert len(compare_peers(job, lambda: read_objects(path), {"Biopython": peer})) == len(
        sequences
    )


def test_series(compare_peers, tmp_path):
    values = np.random.default_rng(0).normal(size=(5000, 301)).round(6)
    values[:, 0] = np.arange(5000) % 3
    np.savetxt(path := tmp_path / "Walks_TRAIN.tsv", values, "%.9g", "\t")
    peers = {
        "pandas": lambda: pd.read_csv(path, sep="\t", header=None).to_numpy(),
        "`numpy.loadtxt`": lambda: np.loadtxt(path),
    }
    job = "`read_objects`, UCR, 5,000 series of 300"
    assert len(compare_peers(job, lambda: read_objects(path), peers)) == len(values)


def test_writing(compare_peers, tmp_path):
    values = np.random.default_rng(0).standard_normal((200_000, 3))
    columns = {"id": [f"s{i}" for i in range(len(values))]} | dict(
        zip("xyz", values.T, strict=True)
    )
    frame, path = pd.DataFrame(columns), tmp_path / "t.tsv"
    peers = {"pandas": lambda: frame.to_csv(tmp_path / "peer.tsv", sep="\t", index=False)}
    compare_peers(
        "Writing a table, 200,000 x 3", lambda: write_table(path, columns), peers, target=2
    )
    np.testing.assert_array_equal(make_pandas_reader(path, float_precision="round_trip")(), values)
