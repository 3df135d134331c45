"""Each binary format, beside its usual reader."""

import io
import zipfile

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist

from gpu_pe.io.distances import read_distances
from gpu_pe.io.objects import read_objects
from gpu_pe.io.trees import read_tree

MATRIX_SIZE = 3000


@pytest.fixture(scope="module")
def counts():
    """2,000 samples by 20,000 features."""
    table = sparse.random_array((2000, 20_000), density=0.01, format="csr", rng=0)
    table.data = np.ceil(100 * table.data)
    return table


@pytest.fixture(scope="module")
def distances():
    points = np.random.default_rng(0).random((MATRIX_SIZE, 5))
    return cdist(points, points)


def make_ids(count):
    return [f"id_{index}" for index in range(count)]


@pytest.mark.parametrize("container", ["HDF5", "JSON", ".qza"])
def test_biom(compare_peers, tmp_path, counts, container):
    biom, h5py = pytest.importorskip("biom"), pytest.importorskip("h5py")
    table = biom.Table(sparse.csr_matrix(counts.T), *map(make_ids, counts.T.shape))
    path = tmp_path / "table.biom"
    if container == "JSON":
        path.write_text(table.to_json("benchmark"))
    else:
        with h5py.File(path, "w") as root:
            table.to_hdf5(root, "benchmark")
    member = "12345678-1234-1234-1234-123456789abc/data/feature-table.biom"
    if container == ".qza":
        with zipfile.ZipFile(tmp_path / "table.qza", "w", zipfile.ZIP_DEFLATED) as archive:
            archive.write(path, member)
        path = tmp_path / "table.qza"

    def read_with_biom():
        if container != ".qza":
            return biom.load_table(path)
        with zipfile.ZipFile(path) as archive:
            return biom.load_table(archive.extract(member, tmp_path))

    job = f"`read_objects`, BIOM as {container}, {counts.nnz:,} nonzeros"
    objects = compare_peers(job, lambda: read_objects(path), {"biom-format": read_with_biom})
    assert objects.values.sum() == counts.sum()


def test_sparse_npz(compare_peers, tmp_path, counts):
    sparse.save_npz(path := tmp_path / "table.npz", counts)
    job = f"`read_objects`, sparse `.npz`, {counts.nnz:,} nonzeros"
    peers = {"SciPy": lambda: sparse.load_npz(path)}
    assert compare_peers(job, lambda: read_objects(path), peers).values.sum() == counts.sum()


@pytest.mark.parametrize("container", ["HDF5", "Zarr", "Parquet", "PLINK .bin"])
def test_matrix(compare_peers, tmp_path, distances, container):
    """Both sides sum the matrix, so that a memory map is read too."""
    path, ids = tmp_path / "matrix", make_ids(MATRIX_SIZE)
    if container == "HDF5":
        h5py = pytest.importorskip("h5py")
        with h5py.File(path, "w") as root:
            root["matrix"], root["order"] = distances, ids
        peers = {"h5py": lambda: h5py.File(path)["matrix"][...].sum()}
    elif container == "Zarr":
        zarr = pytest.importorskip("zarr")
        zarr.save_array(path, distances)
        peers = {"zarr": lambda: zarr.load(path).sum()}
    elif container == "Parquet":
        pd.DataFrame(distances, ids, ids).to_parquet(path)
        peers = {"pandas": lambda: pd.read_parquet(path).to_numpy().sum()}
    else:
        distances.tofile(path := path.with_suffix(".bin"))
        path.with_suffix(".id").write_text("\n".join(ids))
        peers = {"NumPy": lambda: np.fromfile(path).sum()}
    job = f"`read_distances`, {container}, n = {MATRIX_SIZE:,}"
    total = compare_peers(job, lambda: read_distances(path).values[:, :].sum(), peers)
    assert total == pytest.approx(distances.sum())


def test_newick(compare_peers, tmp_path):
    skbio = pytest.importorskip("skbio")
    nodes = make_ids(tip_count := 1 << 15)
    while len(nodes) > 1:
        nodes = [f"({a}:0.25,{b}:0.5)" for a, b in zip(nodes[::2], nodes[1::2], strict=True)]
    (path := tmp_path / "tree.nwk").write_text(nodes[0] + ";")
    peers = {"scikit-bio": lambda: skbio.TreeNode.read(io.StringIO(path.read_text()), "newick")}
    tree = compare_peers(f"`read_tree`, {tip_count:,} tips", lambda: read_tree(path), peers)
    assert len(tree.tip_indices) == tip_count
