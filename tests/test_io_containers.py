"""BIOM, .qza, HDF5, Zarr, Parquet, PLINK .bin, trees, identities and allele profiles."""

import json
import sys
import zipfile
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist

import gpu_pe
from gpu_pe.cli.main import main
from gpu_pe.errors import InputError, TooLargeError
from gpu_pe.geometry.embed import embed
from gpu_pe.io.distances import read_distances
from gpu_pe.io.formats import arrays
from gpu_pe.io.numbers import read_numbers
from gpu_pe.io.objects import read_objects
from gpu_pe.io.trees import read_tree
from gpu_pe.io.writers import write_ordination
from gpu_pe.metrics.sparse import to_csr

MICROBIOME = Path(__file__).parents[2] / "shared/data/microbiome"
COUNTS = np.array([[6, 0, 4], [10, 0, 6], [0, 3, 1], [2, 9, 0], [1, 1, 9]], float)
DISTANCES = cdist(COUNTS, COUNTS, "braycurtis")
IDS, FEATURES = ("001", "Åre", "NA", "d", "e"), ("a", "b", "c")
NEWICK = "((a:1,b:2):3,c:4);"
UNIFRAC = "--metric", "weighted_normalized_unifrac"


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_text(name, text):
    Path(name).write_text(text, encoding="utf-8")
    return name


def write_artifact(name, content):
    with zipfile.ZipFile("artifact.qza", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(f"12345678-1234-1234-1234-123456789abc/data/{name}", content)
    return "artifact.qza"


def write_json_biom(matrix_type="sparse"):
    entries = [[int(j), int(i), COUNTS[i, j]] for i, j in np.argwhere(COUNTS)]
    table = {
        "rows": [{"id": name} for name in FEATURES],
        "columns": [{"id": name} for name in IDS],
        "matrix_type": matrix_type,
        "data": entries if matrix_type == "sparse" else COUNTS.T.tolist(),
    }
    return write_text("table.biom", json.dumps(table))


def assert_counts(objects):
    assert (objects.ids, objects.features) == (IDS, FEATURES)
    values = to_csr(objects).toarray() if objects.kind == "sparse" else objects.values
    np.testing.assert_array_equal(values, COUNTS)


def assert_distances(matrix, expected=DISTANCES):
    assert matrix.ids == IDS
    np.testing.assert_array_equal(matrix.values[:, :], expected)
    eigenvalues = gpu_pe.embed(DISTANCES, 2).eigenvalues
    np.testing.assert_allclose(gpu_pe.embed(matrix, 2).eigenvalues, eigenvalues, rtol=1e-4)


@pytest.mark.parametrize("matrix_type", ["sparse", "dense"])
def test_json_biom(matrix_type):
    assert_counts(objects := read_objects(write_json_biom(matrix_type)))
    assert objects.kind == "sparse"
    with pytest.raises(InputError, match="--metric"):
        read_distances("table.biom")
    with pytest.raises(InputError, match="not valid BIOM"):
        read_objects(write_text("short.biom", Path("table.biom").read_text()[:-9]))


def test_hdf5_biom_alone_and_in_an_artifact():
    biom, h5py = pytest.importorskip("biom"), pytest.importorskip("h5py")
    with h5py.File("table.biom", "w") as root:
        biom.Table(COUNTS.T, FEATURES, IDS).to_hdf5(root, "test")
    content = Path("table.biom").read_bytes()
    assert_counts(read_objects("table.biom"))
    assert_counts(read_objects(write_artifact("feature-table.biom", content)))
    Path("table.biom").write_bytes(content[:2000])
    with pytest.raises(InputError, match=r"table\.biom.*damaged"):
        read_objects("table.biom")


def test_missing_h5py_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    Path("d.h5").write_bytes(b"\x89HDF\r\n\x1a\n" + bytes(100))
    with pytest.raises(InputError, match="needs h5py"):
        read_distances("d.h5")


def test_artifacts():
    text = pd.DataFrame(DISTANCES, IDS, IDS).to_csv(sep="\t")
    assert_distances(read_distances(write_artifact("distance-matrix.tsv", text)))
    assert set(read_tree(write_artifact("tree.nwk", NEWICK)).tip_indices) == set(FEATURES)
    with pytest.raises(InputError, match=r"artifact\.qza.*contains tree\.nwk"):
        read_objects("artifact.qza")
    with pytest.raises(TooLargeError, match=r"artifact\.qza.*500 times"):
        read_tree(write_artifact("tree.nwk", bytes(40_000_000)))


def test_deep_and_invalid_trees():
    tree = read_tree(write_text("deep.nwk", "(" * 5000 + "a:1" + "):1" * 5000 + ";"))
    assert tree.lengths.sum() == 5001
    with pytest.raises(InputError, match=r"bad\.nwk"):
        read_tree(write_text("bad.nwk", "((a,b);"))


def test_tree_beyond_the_available_memory(monkeypatch):
    monkeypatch.setattr("gpu_pe.io.trees.get_available_host_bytes", lambda: 400)
    with pytest.raises(TooLargeError, match=r"tree\.nwk: a tree of 5 nodes"):
        read_tree(write_text("tree.nwk", NEWICK))


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_hdf5_stays_on_disk(compression, monkeypatch):
    h5py = pytest.importorskip("h5py")
    monkeypatch.setattr(arrays, "MAX_LOADED_BYTES", 0)
    with h5py.File("d.h5", "w") as root:
        root["order"] = np.array([name.encode() for name in IDS])
        root["matrix:0"] = 2 * DISTANCES
        root.create_dataset("matrix:1", data=DISTANCES, compression=compression)
    with pytest.raises(InputError, match="--sheet"):
        read_distances("d.h5")
    assert_distances(matrix := read_distances("d.h5", sheet="matrix:1"))
    assert isinstance(matrix.values, h5py.Dataset if compression else np.memmap)


@pytest.mark.parametrize("max_loaded_bytes", [0, 1000])
def test_zarr(max_loaded_bytes, monkeypatch):
    zarr = pytest.importorskip("zarr")
    monkeypatch.setattr(arrays, "MAX_LOADED_BYTES", max_loaded_bytes)
    zarr.save_array("d.zarr", DISTANCES)
    write_text("d.zarr.id", "\n".join(IDS))
    assert_distances(matrix := read_distances("d.zarr"))
    assert isinstance(matrix.values, np.ndarray if max_loaded_bytes else zarr.Array)
    assert main(["embed", "d.zarr", "-k", "2", "-o", "out"]) == 0


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("layout", ["square", "square0", "lower", "lower-diagonal"])
def test_plink_binary(layout, dtype, monkeypatch):
    monkeypatch.setattr(arrays, "MAX_LOADED_BYTES", 0)
    expected = DISTANCES.astype(dtype)
    stored = {
        "square": expected,
        "square0": np.tril(expected),
        "lower": expected[np.tril_indices(5, -1)],
        "lower-diagonal": expected[np.tril_indices(5)],
    }
    stored[layout].tofile("plink.dist.bin")
    with pytest.raises(InputError, match=r"plink\.dist\.id"):
        read_distances("plink.dist.bin")
    write_text("plink.dist.id", "".join(f"family\t{name}\n" for name in IDS))
    assert_distances(matrix := read_distances("plink.dist.bin"), expected)
    slices = [slice(start, stop) for start in range(5) for stop in range(start, 6)]
    for rows, columns in product(slices, repeat=2):
        np.testing.assert_array_equal(matrix.values[rows, columns], expected[rows, columns])


def test_parquet():
    pd.DataFrame(DISTANCES, IDS, IDS).iloc[:, ::-1].to_parquet("d.parquet")
    assert_distances(read_distances("d.parquet"))
    frame = pd.DataFrame(COUNTS.astype(int), IDS, FEATURES)
    for table in frame, frame.reset_index(), frame.T.rename_axis("#OTU ID"):
        table.to_parquet("table.parquet", row_group_size=2)
        assert_counts(read_objects("table.parquet"))
    frame.reset_index(drop=True).reset_index(names="plot_id").to_parquet("table.parquet")
    with pytest.raises(InputError, match=r"'plot_id'.*--has-ids"):
        read_objects("table.parquet")


@pytest.mark.parametrize(
    ("name", "index"), [("site", None), ("SampleID", [4, 9, 11]), ("plot_id", list("xyz"))]
)
def test_parquet_column_of_numeric_ids_is_not_a_feature(name, index):
    pd.DataFrame({name: [7001, 7002, 7950], "a": [1, 0, 1]}, index).to_parquet("table.parquet")
    with pytest.raises(InputError, match=rf"'{name}'.*--has-ids"):
        read_objects("table.parquet")


def test_parquet_ids_by_name_or_option():
    for name, has_ids in ("SampleID", None), ("Unnamed: 0", None), ("site", "both"):
        pd.DataFrame({name: [7001, 7002, 7950], "a": [1, 0, 1]}).to_parquet("table.parquet")
        objects = read_objects("table.parquet", has_ids=has_ids)
        assert (objects.ids, objects.features) == (("7001", "7002", "7950"), ("a",))


def test_sparse_npz():
    sparse.save_npz("table.npz", sparse.coo_array(COUNTS))
    write_text("table.npz.id", "\n".join(IDS))
    write_text("table.npz.columns.id", "\n".join(FEATURES))
    assert_counts(read_objects("table.npz"))


def test_compressed_count_table():
    header = "\t".join(["#Compressed Format\n#1,001\nRepresentative_Sequence", "total", *IDS])
    body = "\na\t19\t1,6\t2,10\t4,2\t5,1\nb\t13\t3,3\t4,9\t5,1\nc\t20\t1,4\t2,6\t3,1\t5,9\n"
    assert_counts(read_objects(write_text("x.count_table", header + body)))
    with pytest.raises(InputError, match="line 6: the counts sum to 11"):
        read_objects(write_text("x.count_table", header + body[:-5]))


def test_percent_identities(capsys):
    path = write_text("ani.matrix", "3\na\nb\t99.5\nc\t90.25\t91\n")
    with pytest.raises(InputError, match="--percent-identity"):
        read_distances(path)
    assert read_distances(path, percent_identity=True).values[2].tolist() == [9.75, 9, 0]
    assert read_distances(path, percent_identity=False).values[2].tolist() == [90.25, 91, 0]
    assert read_distances(write_text("d.phy", "3\na 0\nb 99 0\nc 90 91 0\n")).values[1, 0] == 99
    write_text("ani.csv", ",a,b,c\na,100,99,90\nb,98,100,91\nc,90,91,100\n")
    assert read_distances("ani.csv", percent_identity=True).values[0].tolist() == [0, 1.5, 10]
    assert main(["embed", "ani.csv", "-o", "out"]) != 0
    assert "--percent-identity" in capsys.readouterr().err
    assert main(["embed", path, "--percent-identity", "-k", "1", "-o", "out"]) == 0


def test_percent_identities_of_new_objects(capsys):
    matrix = write_text("ani.matrix", "4\na\nb\t99\nc\t90\t90\nd\t90\t90\t99\n")
    queries = write_text("new.csv", ",a,b,c,d\ncopy,100,99,90,90\n")
    assert main(["embed", matrix, "--percent-identity", "-k", "3", "-o", "model"]) == 0
    assert main(["project", "model", queries, "-o", "new"]) != 0
    assert "--no-percent-identity" in capsys.readouterr().err
    assert main(["project", "model", queries, "--no-percent-identity", "-o", "new"]) == 0
    assert main(["project", "model", queries, "--percent-identity", "-o", "new"]) == 0
    expected, actual = (read_numbers(f"{name}/coordinates.tsv") for name in ("model", "new"))
    np.testing.assert_allclose(actual.values, expected.values[:1], atol=1e-9)
    weights = write_text("weights.csv", ",a,b,c,d\nonly_c,0,0,1,0\n")
    arguments = [
        matrix,
        "--weights",
        weights,
        "--percent-identity",
        "--new",
        queries,
        "-o",
        "affine",
    ]
    assert main(["affine", *arguments]) == 0
    (result,) = Path("affine").glob("*.tsv")
    assert read_numbers(result).values.ravel() == pytest.approx([100])


def test_mothur_table_is_not_read_as_distances():
    path = write_text("x.shared", "label\tGroup\tnumOtus\ta\n0.03\ts\t1\t5\n")
    with pytest.raises(InputError, match="feature table, not distances; specify --metric"):
        read_distances(path)


@pytest.mark.parametrize(
    ("doses", "is_valid"),
    [("1,200 2 3 4 7", False), ("1.200 2,5 3 4 7", False), ("1,200 2,5 3 4 7", True)],
)
def test_covariate_with_an_ambiguous_decimal_mark(doses, is_valid, capsys):
    rows = "".join(f"{name}\t{dose}\n" for name, dose in zip(IDS, doses.split(), strict=True))
    metadata = ["--metadata", write_text("labels.tsv", "id\tdose\n" + rows), "--formula", "dose"]
    status = main(["dbrda", write_json_biom(), "--metric", "braycurtis", *metadata, "-o", "out"])
    assert (status == 0) == is_valid
    assert ("decimal mark of column 'dose'" in capsys.readouterr().err) != is_valid


def test_negative_seed_names_the_option(capsys):
    with pytest.raises(SystemExit):
        main(["distances", "table.biom", "--metric", "jaccard", "--seed", "-1", "-o", "d.tsv"])
    assert "--seed: must be an integer of at least 0" in capsys.readouterr().err


def test_allele_profiles():
    text = "FILE\tw\tx\ty\tz\na\t1\tINF-7\tLNF\t2\nb\t1\t7\t3\t0\nc\t2\t*8\tPLOT3\t5\n"
    assert main(["distances", write_text("p.tsv", text), "--metric", "snp", "-o", "d.tsv"]) == 0
    assert read_distances("d.tsv").values.tolist() == [[0, 0, 3], [0, 0, 2], [3, 2, 0]]
    assert main(["distances", "p.tsv", "--metric", "hamming", "-o", "d.tsv"]) != 0
    with pytest.raises(InputError, match="line 2, column 4"):
        read_objects(write_text("p.tsv", text.replace("LNF", "typo")))


def test_snp_counts_the_plink_genotype_zero():
    text = "FID IID PAT MAT SEX PHENOTYPE x y z\n"
    text += "f a 0 0 1 1 0 1 NA\nf b 0 0 1 NA 2 1 0\nf c 0 0 1 1 0 0 1\n"
    path, expected = write_text("calls.txt", text), [[0, 1, 1], [1, 0, 3], [1, 3, 0]]
    assert gpu_pe.pairwise_distances(read_objects(path), metric="snp").tolist() == expected
    assert main(["distances", path, "--metric", "snp", "-o", "d.tsv"]) == 0
    assert read_distances("d.tsv").values.tolist() == expected
    assert main(["embed", path, "--metric", "snp", "-k", "2", "-o", "model"]) == 0
    assert main(["project", "model", path, "-o", "new"]) == 0
    fitted, projected = (read_numbers(f"{name}/coordinates.tsv") for name in ("model", "new"))
    np.testing.assert_allclose(projected.values, fitted.values, atol=1e-9)
    assert main(["distances", path, "--metric", "hamming", "-o", "d.tsv"]) != 0
    options = "--metric", "snp", "--genotypes", "--format", "alleles", "-o", "d.tsv"
    assert main(["distances", write_text("p.csv", "id,x,y\na,0,1\nb,2,1\n"), *options]) != 0
    with pytest.raises(InputError, match="line 4: the row has 8 cells, not 9"):
        read_objects(write_text("truncated.raw", text[:-3]))


@pytest.mark.parametrize("metric", ["braycurtis", "canberra", "weighted_normalized_unifrac"])
def test_rarefied_model_requires_the_same_depth(metric, capsys):
    tree = ["--tree", write_text("tree.txt", NEWICK)] * ("unifrac" in metric)
    arguments = [write_json_biom(), "--metric", metric, *tree, "--rarefy", "10"]
    assert main(["embed", *arguments, "-k", "2", "-o", "model"]) == 0
    for options in [], ["--rarefy", "4"]:
        assert main(["project", "model", "table.biom", *options, "-o", "new"]) != 0
        assert "specify --rarefy 10 " in capsys.readouterr().err
    with pytest.raises(InputError, match=r"'Åre' has a total of 16, but .* rarefied to 10"):
        gpu_pe.load("model").project(read_objects("table.biom"))
    assert main(["project", "model", "table.biom", "--rarefy", "10", "-o", "new"]) == 0
    expected, actual = (read_numbers(f"{name}/coordinates.tsv") for name in ("model", "new"))
    np.testing.assert_allclose(actual.values, expected.values, atol=1e-9)


def test_scikit_bio_reads_hdf5_output():
    skbio = pytest.importorskip("skbio")
    assert main(["distances", write_json_biom(), "--metric", "braycurtis", "-o", "d.h5"]) == 0
    matrix = skbio.DistanceMatrix.read("d.h5", format="binary_dm")
    assert matrix.ids == IDS
    np.testing.assert_allclose(matrix.data, DISTANCES, atol=1e-15)
    matrix.write("copy.h5", format="binary_dm")
    assert_distances(read_distances("copy.h5"), matrix.data)


def test_unifrac_model_projects_its_own_samples(capsys):
    arguments = [write_json_biom(), *UNIFRAC, "--tree", write_text("tree.txt", NEWICK)]
    assert main(["distances", *arguments, "-o", "d.tsv", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["metric_params"]["tree"] == "tree.txt"
    assert main(["distances", *arguments, "-o", "tree.txt"]) != 0
    assert Path("tree.txt").read_text() == NEWICK
    assert main(["embed", *arguments, "-k", "2", "-o", "model"]) == 0
    Path("tree.txt").unlink()
    assert main(["project", "model", "table.biom", "-o", "new"]) == 0
    expected, actual = (read_numbers(f"{name}/coordinates.tsv") for name in ("model", "new"))
    np.testing.assert_allclose(actual.values, expected.values, atol=1e-9)


def test_rarefaction_reports_dropped_samples_and_joins_metadata(capsys):
    labels = "".join(f"{name}\t{group}\n" for name, group in zip(IDS, "xxzyy", strict=True))
    arguments = [write_json_biom(), "--metric", "braycurtis", "--rarefy", "10"]
    metadata = ["--metadata", write_text("labels.tsv", "id\tgroup\n" + labels)]
    assert main(["embed", *arguments, *metadata, "--where", "group=y", "-k", "1", "-o", "out"]) == 0
    assert "dropped 1 of the 5 samples" in capsys.readouterr().err
    assert read_numbers("out/coordinates.tsv").rows == ("d", "e")


def test_distances_and_project_on_a_cluster():
    distributed = pytest.importorskip("distributed")
    arguments = [write_json_biom(), "--metric", "braycurtis"]
    assert main(["embed", *arguments, "-k", "2", "-o", "model"]) == 0
    settings = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None}
    with distributed.LocalCluster(n_workers=1, processes=False, **settings) as cluster:
        scheduler = "--scheduler", cluster.scheduler_address
        assert main(["distances", *arguments, *scheduler, "-o", "d.npy"]) == 0
        assert main(["project", "model", "table.biom", *scheduler, "-o", "new"]) == 0
    np.testing.assert_allclose(np.load("d.npy"), DISTANCES, atol=1e-15)
    expected, actual = (read_numbers(f"{name}/coordinates.tsv") for name in ("model", "new"))
    np.testing.assert_allclose(actual.values, expected.values, atol=1e-9)


@pytest.mark.skipif(not MICROBIOME.exists(), reason="needs the microbiome data")
def test_qiime_artifacts_give_the_reference_unifrac():
    pytest.importorskip("h5py")
    table, tree = (str(MICROBIOME / name) for name in ("table.qza", "rooted-tree.qza"))
    assert main(["distances", table, *UNIFRAC, "--tree", tree, "-o", "d.h5"]) == 0
    actual = read_distances("d.h5")
    expected = read_distances(MICROBIOME / "weighted_normalized_unifrac.tsv")
    order = [actual.ids.index(name) for name in expected.ids]
    np.testing.assert_allclose(actual.values[np.ix_(order, order)], expected.values, atol=1e-9)


def test_ordination_escapes_formulas_and_has_the_export_proportions():
    embedding = gpu_pe.embed(gpu_pe.DistanceMatrix(DISTANCES, ("=1+1", *IDS[1:])), 2)
    write_ordination(embedding, "ordination.txt")
    lines = Path("ordination.txt").read_text(encoding="utf-8").splitlines()
    assert list(map(float, lines[4].split())) == embedding.export_proportions.values.tolist()
    assert lines[9].startswith("'=1+1\t")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["cityblock", "--relative-abundance"], 0.05),
        (["aitchison", "--pseudocount", "1"], np.log([11 / 7, 1, 7 / 5]).std() * 3**0.5),
        (["snp", "--normalize"], 1),
        (["weighted_unifrac", "--tree", "tree.nwk", "--taxa", "taxa.txt"], 0.025 * (1 + 3 + 4)),
    ],
)
def test_metric_options(options, expected):
    np.save("table.npy", COUNTS)
    write_text("tree.nwk", NEWICK)
    write_text("taxa.txt", "\n".join(FEATURES))
    assert main(["distances", "table.npy", "--metric", *options, "-o", "d.npy"]) == 0
    assert np.load("d.npy")[0, 1] == pytest.approx(expected)


@pytest.mark.parametrize("name", ["alleles", "count_table", "biom", "qza", "parquet", "npz"])
def test_mutated_files_are_read_or_give_an_input_error(name):
    pd.DataFrame(COUNTS, IDS, FEATURES).to_parquet("table.parquet")
    sparse.save_npz("table.npz", sparse.csr_array(COUNTS))
    biom_content = Path(write_json_biom()).read_bytes()
    content = {
        "alleles": b"FILE\tx\ty\na\tINF-7\tLNF\nb\t7\t3\n",
        "count_table": b"#Compressed\nRepresentative_Sequence\ttotal\tx\ty\na\t3\t1,1\t2,2\n",
        "biom": biom_content,
        "qza": Path(write_artifact("feature-table.biom", biom_content)).read_bytes(),
        "parquet": Path("table.parquet").read_bytes(),
        "npz": Path("table.npz").read_bytes(),
    }[name]
    rng, error_count = np.random.default_rng(0), 0
    for _ in range(150):
        mutated = bytearray(content)
        mutated[rng.integers(len(content))] = rng.choice(list(b'\0\t\n\r",-.9[a\xff'))
        Path("mutated").write_bytes(mutated)
        try:
            assert len(read_objects("mutated"))
        except (InputError, TooLargeError):
            error_count += 1
    assert error_count


def test_parquet_in_batches_of_columns(monkeypatch):
    monkeypatch.setattr("gpu_pe.io.formats.parquet._BATCH_CELLS", 1)
    frame = pd.DataFrame(np.random.default_rng(0).random((3, 301)), list("abc")).add_prefix("x")
    frame.to_parquet("table.parquet", row_group_size=2)
    table = read_numbers("table.parquet")
    assert (table.rows, table.columns) == (tuple(frame.index), tuple(frame.columns))
    np.testing.assert_array_equal(table.values, frame)


def test_python_model_rejects_values_in_the_range_of_identities(capsys):
    matrix = write_text("ani.matrix", "3\na\nb\t99\nc\t90\t90\n")
    embed(read_distances(matrix, percent_identity=True), 2).save("model.npz")
    command = ["project", "model.npz", write_text("new.csv", ",a,b,c\nx,100,99,90\n"), "-o", "new"]
    assert main(command) == 1
    assert "new.csv: its values look like percent identities" in capsys.readouterr().err
    assert main([*command, "--percent-identity"]) == 0


def test_model_records_percent_identities(capsys):
    """Amino acid identities below 70 are not recognized by their range."""
    Path("aai.csv").write_text(",a,b,c\na,100,60,40\nb,60,100,45\nc,40,45,100\n")
    Path("new.csv").write_text(",a,b,c\nx,55,50,42\n")
    assert main(["embed", "aai.csv", "--percent-identity", "-k", "2", "-o", "model"]) == 0
    assert main(["project", "model", "new.csv", "-o", "new"]) == 1
    assert "was fitted to percent identities" in capsys.readouterr().err
    assert main(["project", "model", "new.csv", "--percent-identity", "-o", "new"]) == 0
