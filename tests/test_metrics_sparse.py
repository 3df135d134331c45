"""Sparse tables, UniFrac, transforms and genetic calls, against independent references."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist, squareform

import gpu_pe
from gpu_pe import pairwise_distances
from gpu_pe.backends.cpu import pairwise as cpu_pairwise
from gpu_pe.errors import InputError
from gpu_pe.metrics import Objects, Tree, rarefy_counts, resolve_metric, tables
from gpu_pe.metrics.packing import pack_objects
from tests.metric_references import compute_unifrac, make_sparse_counts, make_tree
from tests.sources import trace_memory

SCIPY_METRICS = ["braycurtis", "jaccard", "cityblock", "euclidean", "cosine", "correlation"]
UNIFRAC_METRICS = ["unweighted_unifrac", "weighted_unifrac", "weighted_normalized_unifrac"]
TREE = Tree.from_newick("((a:1,b:2):3,c:4):0.5;")


@pytest.fixture
def force_sparse(monkeypatch):
    monkeypatch.setattr(tables, "_MIN_SPARSE_TERMS", 0)
    monkeypatch.setattr(tables, "_MAX_SPARSE_DENSITY", 1)


def compute_distances(metric, x, y=None, backend="cpu", **params):
    return pairwise_distances(x, y, metric=metric, metric_params=params, backend=backend)


def compute_expected(metric, x, y):
    x, y = (table.toarray().astype(float) for table in (x, y))
    if metric == "hellinger":
        return cdist(*(np.sqrt(table / table.sum(1)[:, None]) for table in (x, y)))
    if metric == "aitchison":
        return cdist(*(np.log(t + 0.5) - np.log(t + 0.5).mean(1)[:, None] for t in (x, y)))
    return cdist(x > 0, y > 0, metric) if metric == "jaccard" else cdist(x, y, metric)


@pytest.mark.usefixtures("force_sparse")
@pytest.mark.parametrize(("unit", "dtype"), [(1, "f8"), (1001, "f8"), (0.37, "f8"), (0.37, "f4")])
@pytest.mark.parametrize("metric", [*SCIPY_METRICS, "hellinger", "aitchison"])
def test_sparse_tables_equal_scipy(backend, metric, unit, dtype):
    x = (make_sparse_counts(70, 500) * unit).astype(dtype)[[*range(70), 3]]
    params = {"pseudocount": 0.5} if metric == "aitchison" else {}
    expected = compute_expected(metric, x, x)
    tolerance = {"rtol": 1e-12 if dtype == "f8" else 1e-6, "atol": 1e-15}
    result = compute_distances(metric, x, backend=backend, **params)
    assert result.dtype == dtype
    assert (result == result.T).all()
    assert result[3, 70] == 0
    np.testing.assert_allclose(result, expected, **tolerance)
    result = compute_distances(metric, x[:5], x, backend=backend, **params)
    assert result[3, 3] == result[3, 70] == 0
    np.testing.assert_allclose(result, expected[:5], **tolerance)


@pytest.mark.usefixtures("force_sparse")
@pytest.mark.parametrize("unit", [1, 0.37])
def test_tiles_with_remainders(backend, monkeypatch, unit):
    monkeypatch.setattr(cpu_pairwise, "_SPARSE_TILE_PAIRS", 1 << 12)
    if backend == "cuda":
        monkeypatch.setattr("gpu_pe.backends.cuda.pairwise._MAX_TILE_PAIRS", 1 << 14)
    x = make_sparse_counts(203, 900) * unit
    expected = compute_expected("braycurtis", x, x)
    for rows, y in (x, None), (x[:150], x):
        result = compute_distances("braycurtis", rows, y, backend)
        np.testing.assert_allclose(result, expected[: len(result)], rtol=1e-12)


@pytest.mark.usefixtures("force_sparse")
@pytest.mark.parametrize("metric", ["braycurtis", "cityblock", "euclidean", "cosine"])
def test_signed_values_and_rows_of_any_magnitude(metric):
    x = make_sparse_counts(12, 90)
    scaled = sparse.csr_array(x * 10.0 ** np.repeat([-60, 0, 9, 60], 3)[:, None])
    x.data[::3] *= -1
    for table in x, scaled:
        expected = compute_expected(metric, table, table)
        np.fill_diagonal(expected, 0)
        np.testing.assert_allclose(compute_distances(metric, table), expected, rtol=1e-12)


@pytest.mark.usefixtures("force_sparse")
@pytest.mark.parametrize(("metric", "expected"), [("euclidean", 5), ("cityblock", 7)])
def test_close_sparse_rows_do_not_cancel(backend, metric, expected):
    x = sparse.csr_array([[1e30, 3, 0], [1e30, 0, 4]])
    assert compute_distances(metric, x, backend=backend)[0, 1] == expected


@pytest.mark.usefixtures("force_sparse")
@pytest.mark.parametrize("total", [2**16 - 1, 2**16, 2**31 - 1, 2**31, 2**32])
def test_counts_at_the_limits_of_integer_sums(backend, total):
    y = sparse.csr_array([[total - 1, 1], [total - 1, 1], [1, 0]])
    x = sparse.csr_array([[total - 1, 1], [2**40, 2**16]])
    result = compute_distances("braycurtis", x, y, backend)
    np.testing.assert_array_equal(result, compute_expected("braycurtis", x, y))


@pytest.mark.usefixtures("force_sparse")
def test_empty_sparse_rows(backend):
    x = sparse.csr_array([[0, 0, 0, 0], [0, 1, 0, 0], [0, 0, 0, 0]])
    assert compute_distances("jaccard", x, backend=backend)[0].tolist() == [0, 1, 0]
    assert not compute_distances("euclidean", x[[0, 2]], backend=backend).any()
    for metric, other in ("braycurtis", 2), ("cosine", 1), ("correlation", 1):
        with pytest.raises(InputError, match=f"object 0 and object {other} is undefined"):
            compute_distances(metric, x, backend=backend)


@pytest.mark.parametrize("metric", ["braycurtis", "cosine", "correlation"])
def test_a_wide_table_is_never_dense(metric):
    narrow = make_sparse_counts(300, 400)
    x = sparse.csr_array((narrow.data, narrow.indices * 2500, narrow.indptr), (300, 1 << 20))
    result, peak_bytes = trace_memory(lambda: compute_distances(metric, x))
    assert peak_bytes < 60e6  # the dense table has 2.5 GB
    assert result[0, 1] == pytest.approx(compute_expected(metric, x[[0]], x[[1]])[0, 0], rel=1e-12)


@pytest.mark.parametrize(
    ("metric", "memory"), [("braycurtis", "35MB"), ("unweighted_unifrac", "50MB")]
)
def test_streamed_embedding(metric, memory):
    """The matrix has 35.3 MB, and UniFrac also holds a table of branches."""
    x, tree = make_sparse_counts(2100, 600), make_tree(600)
    params = {"tree": tree, "taxa": list(tree.tip_indices)} if "unifrac" in metric else {}
    expected = gpu_pe.embed(compute_distances(metric, x, **params), 2, backend="cpu")
    options = {"metric": metric, "metric_params": params, "backend": "cpu"}
    result = gpu_pe.embed(x, 2, memory=memory, **options)
    np.testing.assert_allclose(result.eigenvalues, expected.eigenvalues, rtol=1e-9)


def test_a_mostly_zero_array_uses_the_sparse_layout():
    metric, x = resolve_metric("braycurtis"), make_sparse_counts(260, 700).toarray()
    for table, kind in (x, "sparse"), (x + 1, "table"), (x[:9], "table"):
        objects = metric.prepare_objects(table)
        assert metric.choose_layout(objects, objects)[0].kind == kind
    np.testing.assert_allclose(compute_distances(metric, x), cdist(x, x, "braycurtis"), rtol=1e-14)


@pytest.mark.parametrize("metric", ["canberra", "dtw", lambda a, b: abs(a[1] - b[1])])
def test_other_metrics_accept_sparse_tables(metric):
    x = make_sparse_counts(5, 20)
    assert (compute_distances(metric, x) == compute_distances(metric, x.toarray())).all()


def test_sparse_objects_are_indexed_and_stored(tmp_path):
    table = make_sparse_counts(6, 30)
    objects, dense = pack_objects(table), table.toarray()
    np.savez(tmp_path / "x.npz", **objects[[4, 1]].to_arrays())
    loaded = Objects.from_arrays(np.load(tmp_path / "x.npz"))
    unpickled = pickle.loads(pickle.dumps(objects[2:5]))
    assert (loaded.kind, loaded.shape) == ("sparse", (2, 30))
    np.testing.assert_array_equal([*loaded, *unpickled], dense[[4, 1, 2, 3, 4]])
    for indices in objects.feature_indices + 30, objects.feature_indices[::-1]:
        with pytest.raises(InputError, match="damaged"):
            Objects.from_arrays(objects.to_arrays() | {"feature_indices": indices})


def test_duplicate_entries_and_stored_zeros_leave_the_input_unchanged():
    x = sparse.csr_array(([2.0, 0.0, 1.0, 3.0], [1, 0, 1, 1], [0, 3, 4]), (2, 2))
    assert pack_objects(x).values.ravel().tolist() == [3, 3]
    assert x.data.tolist() == [2, 0, 1, 3]


@pytest.mark.usefixtures("force_sparse")
@pytest.mark.parametrize("metric", [*SCIPY_METRICS, "hellinger"])
def test_sparse_features_are_joined_by_name(backend, metric):
    frame = pd.DataFrame(make_sparse_counts(8, 60).toarray()).add_prefix("f")
    x, y = frame[:3].copy(), frame[3:].copy()
    x_names, y_names = frame.columns[::-1], frame.columns
    if metric != "correlation":
        x["f1"] = y[["f2", "f3"]] = 0.0
        x_names, y_names = x_names.drop("f1"), y_names.drop(["f2", "f3"])
    dtype = pd.SparseDtype(float, 0)
    result = compute_distances(metric, x[x_names].astype(dtype), y[y_names].astype(dtype), backend)
    expected = compute_expected(metric, sparse.csr_array(x), sparse.csr_array(y))
    np.testing.assert_allclose(result, expected, rtol=1e-12)


@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize("name", ["dune", "varespec"])
def test_values_equal_vegan(data, request, name, is_sparse):
    expected = json.loads((data / f"vegan/{name}_distances.json").read_text())["results"]
    table = pd.read_csv(data / f"vegan/{name}_species.csv", index_col=0)
    if is_sparse:
        request.getfixturevalue("force_sparse")
        table = sparse.csr_array(table)
    for key, metric, params in [
        ("bray_relative", "braycurtis", {"relative_abundance": True}),
        ("hellinger", "hellinger", {}),
        ("aitchison_pseudocount_1", "aitchison", {"pseudocount": 1}),
        ("jaccard_binary", "jaccard", {}),
    ]:
        result = squareform(compute_distances(metric, table, **params))
        np.testing.assert_allclose(result, expected[key], rtol=1e-12)


@pytest.mark.parametrize("metric", ["correlation", "hellinger", "aitchison"])
def test_dense_tables(backend, metric):
    x, params = make_sparse_counts(5, 20), {"pseudocount": 0.5} if metric == "aitchison" else {}
    result = compute_distances(metric, x.toarray(), backend=backend, **params)
    np.testing.assert_allclose(result, compute_expected(metric, x, x), atol=1e-14)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("metric", UNIFRAC_METRICS)
def test_unifrac_equals_its_definition(backend, metric, dtype):
    tree, x = make_tree(300), make_sparse_counts(40, 300)[[*range(40), 7]].astype(dtype)
    taxa = list(tree.tip_indices)
    result = compute_distances(metric, x, backend=backend, tree=tree, taxa=taxa)
    assert result[7, 40] == 0
    expected = compute_unifrac(metric, x.toarray(), tree)
    np.testing.assert_allclose(result, expected, rtol=1e-12 if dtype == "f8" else 2e-6)


@pytest.mark.parametrize("metric", UNIFRAC_METRICS)
def test_unifrac_equals_stored_scikit_bio_values(data, metric):
    table = pytest.importorskip("biom").load_table(data / "microbiome/feature-table.biom")
    tree = Tree.from_newick((data / "microbiome/tree.nwk").read_text())
    ids = list(table.ids())
    expected = pd.read_csv(data / f"microbiome/{metric}.tsv", sep="\t", index_col=0).loc[ids, ids]
    np.testing.assert_allclose(compute_distances(metric, table, tree=tree), expected, rtol=1e-12)


def test_a_tree_node_whose_root_has_a_length():
    skbio = pytest.importorskip("skbio")
    tree = skbio.TreeNode.read(["(((a:1,b:2):3,c:4):0.25,d:1):5;"])
    counts, taxa = np.array([[1, 0, 2, 0], [0, 3, 1, 0], [1, 0, 0, 7]]), list("abcd")
    for metric in UNIFRAC_METRICS:
        options = {"normalized": True} if "normalized" in metric else {}
        name = metric.replace("_normalized", "")
        expected = skbio.diversity.beta_diversity(name, counts, taxa=taxa, tree=tree, **options)
        result = compute_distances(metric, counts, tree=tree, taxa=taxa)
        np.testing.assert_allclose(result, expected.data, rtol=1e-13)


@pytest.mark.parametrize("metric", ["braycurtis", "weighted_unifrac"])
def test_a_saved_model_projects_samples_with_new_features(tmp_path, metric):
    tree = make_tree(40)
    table = pd.DataFrame(make_sparse_counts(12, 40).toarray(), columns=list(tree.tip_indices))
    table.iloc[:9, 1:4] = 0
    params = {"tree": tree} if "unifrac" in metric else {}
    training = table[:9].drop(columns=table.columns[1:4]).astype(pd.SparseDtype(float, 0))
    gpu_pe.embed(training, metric=metric, metric_params=params).save(tmp_path / "model.npz")
    distances = compute_distances(metric, table, **params)
    expected = gpu_pe.embed(distances[:9, :9]).project(distances[9:, :9])
    result = gpu_pe.load(tmp_path / "model.npz").project(table[9:].iloc[:, ::-1])
    np.testing.assert_allclose(result.coordinates, expected.coordinates, atol=1e-9)


@pytest.mark.parametrize(
    ("metric", "table", "params", "message"),
    [
        ("weighted_unifrac", {"a": [1, 1], "z": [0, 1]}, {"tree": TREE}, "no tip for 1 of .*'z'"),
        ("weighted_unifrac", {"a": [1, -2]}, {"tree": TREE}, "-2 at 's2', feature 'a'"),
        ("unweighted_unifrac", {"a": [1, 0]}, {"tree": TREE}, "'s2' is empty"),
        ("unweighted_unifrac", {"a": [1, 1]}, {}, "needs the parameter tree"),
        ("hellinger", {"a": [0, 1]}, {}, "'s1' is empty"),
        ("braycurtis", {"a": [0, 1]}, {"relative_abundance": True}, "'s1' is empty"),
        ("aitchison", {"a": [1, 1], "b": [1, 0]}, {}, "'s2' contains 0; give a pseudocount"),
        ("correlation", dict.fromkeys("abc", (0.1, 1)), {}, "constant row"),
        ("euclidean", {"a": [0, 1], "b": [0, np.inf]}, {}, "inf at 's2', feature 'b'"),
    ],
)
@pytest.mark.parametrize("dtype", [float, pd.SparseDtype(float, 0)])
def test_invalid_tables(metric, table, params, message, dtype):
    with pytest.raises(InputError, match=message):
        compute_distances(metric, pd.DataFrame(table, ["s1", "s2"]).astype(dtype), **params)


def test_tables_without_usable_feature_names():
    with pytest.raises(InputError, match="its 3 names in the parameter taxa"):
        compute_distances("weighted_unifrac", np.ones((2, 3)), tree=TREE)
    with pytest.raises(InputError, match="no feature in common"):
        compute_distances("braycurtis", pd.DataFrame({"a": [1]}), pd.DataFrame({"b": [1]}))


def test_newick_syntax():
    tree = Tree.from_newick("[&R] ( 'it''s (a)':1e-1 ,\n(b_c,:2)0.9[x,y]:3)root:4 ;\n")
    assert tree.parents.tolist() == [-1, 0, 0, 2, 2]
    assert tree.lengths.tolist() == [4, 0.1, 3, 0, 2]
    assert tree.tip_indices == {"it's (a)": 1, "b_c": 3}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "ends before"),
        ("(a,b)", "ends before"),
        ("((a,b);", "unexpected ';' at character 7"),
        ("(a,b));", r"unexpected '\)'"),
        ("(a b,c);", "unexpected 'b'"),
        ("(a:x,b);", "unexpected 'x'"),
        ("('a,b);", 'unexpected "\'"'),
        ("(a,b);(c,d);", r"unexpected '\('"),
        ("(a,a);", "more than one tip named 'a'"),
        ("(a:1,b:-2);", r"node 2 \('b'\) has length -2"),
        ("(a:nan,b);", "has length nan"),
    ],
)
def test_invalid_newick(text, message):
    with pytest.raises(InputError, match=message):
        Tree.from_newick(text)


@pytest.mark.parametrize("parents", [[-1, 1], [0, 0], [-1, -1], [-1.0, 0.0], [-1]])
def test_invalid_parents(parents):
    with pytest.raises(InputError, match="parents"):
        Tree(parents, [0, 0], ["", "a"])


def test_a_deep_tree():
    depth = 50_000
    tree = Tree.from_newick("(" * depth + "a" + ":1)" * (depth - 1) + ":1,b:2);")
    result = compute_distances("weighted_unifrac", np.eye(2), tree=tree, taxa=["a", "b"])
    assert result[0, 1] == depth + 2


def test_rarefaction_is_seeded_and_hypergeometric():
    table = pd.DataFrame([[1, 1, 0]] + [[10, 0, 30]] * 2000).add_prefix("s", axis=0)
    result = rarefy_counts(table, 20, seed=1)
    counts = np.array(list(result.objects))
    assert (result.dropped_ids, result.dropped_indices.tolist()) == (("s0",), [0])
    assert result.objects.ids == tuple(table.index[1:])
    assert (counts.sum(axis=1) == 20).all()
    assert counts[:, 0].mean() == pytest.approx(5, abs=0.15)
    assert counts[:, 0].var() == pytest.approx(20 * 0.25 * 0.75 * 20 / 39, rel=0.15)
    for seed in 1, 2:
        other = np.array(list(rarefy_counts(table, 20, seed=seed).objects))
        assert (other == counts).all() == (seed == 1)
    assert rarefy_counts([[1, 1, 1]], 1).objects.values.tolist() == [[1]]


@pytest.mark.parametrize(
    ("table", "depth", "message"),
    [
        ([[1.5, 2]], 1, "1.5 at object 0, feature 0"),
        ([[1, -2]], 1, "-2 at object 0, feature 1"),
        ([[1, 2]], 4, "at least the depth, 4"),
        ([[1, 2]], 0.5, "depth must be an integer"),
    ],
)
def test_invalid_rarefaction(table, depth, message):
    with pytest.raises(InputError, match=message):
        rarefy_counts(table, depth)


def test_snp_deletes_missing_calls_pairwise(backend):
    alignment = ["ACGTACGTAC", "acgu-CGNAC", "TCGTACGTRG"]
    expected = [[0, 0, 2], [0, 0, 2], [2, 2, 0]]
    assert compute_distances("snp", alignment, backend=backend).tolist() == expected
    fractions = compute_distances("snp", alignment, backend=backend, normalize=True)
    assert fractions[2].tolist() == [2 / 9, 2 / 7, 0]
    profiles = [[1, 2, 0, 4, 9], [1, 3, 5, np.nan, 8]]
    assert compute_distances("snp", profiles, backend=backend)[0, 1] == 2
    with pytest.raises(InputError, match="no site is called in both"):
        compute_distances("snp", ["AN", "-C"], backend=backend)
    with pytest.raises(InputError, match="'E' at object 1, position 0"):
        compute_distances("snp", ["AC", "EC"], backend=backend)


def test_snp_requires_the_meaning_of_zero_in_a_table_of_small_values(backend):
    table = np.array([[0, 1, 2, -9, 0], [2, 1, 1, 0, np.nan]])
    with pytest.raises(InputError, match="0 may be a genotype"):
        compute_distances("snp", table, backend=backend)
    assert compute_distances("snp", table, backend=backend, genotypes=True)[0, 1] == 2
    assert compute_distances("snp", table, backend=backend, genotypes=False)[0, 1] == 1


@pytest.mark.parametrize("genotypes", [False, True])
def test_a_saved_snp_model_keeps_the_meaning_of_zero(tmp_path, genotypes):
    table = np.random.default_rng(0).integers(3, size=(12, 40))
    model = gpu_pe.embed(table, 3, metric="snp", metric_params={"genotypes": genotypes})
    model.save(tmp_path / "model.npz")
    projection = gpu_pe.load(tmp_path / "model.npz").project(table[:2])
    np.testing.assert_allclose(projection.coordinates, model.coordinates[:2], atol=1e-9)


def test_snp_equals_a_plain_count():
    x = np.random.default_rng(0).integers(4, size=(70, 90))
    is_called = (x[:, None] > 0) & (x > 0)
    assert (compute_distances("snp", x) == (is_called & (x[:, None] != x)).sum(axis=2)).all()


def test_hamming_rejects_missing_calls():
    alignment = {"a": "ACGTACGTAC", "b": "ACGTNCGTAC"}
    with pytest.raises(InputError, match=r"'N' at 'b', position 4.*use the metric snp"):
        compute_distances("hamming", alignment)
    assert compute_distances("hamming", alignment, count_missing=True)[0, 1] == 0.1
    assert compute_distances("hamming", ["CAT", "CAN"])[0, 1] == 1 / 3
