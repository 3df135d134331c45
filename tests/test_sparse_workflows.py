"""Every function that takes ``metric`` gives, for a sparse table, the result of its distances."""

import io
import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist

import gpu_pe
from gpu_pe import pairwise_distances
from gpu_pe.backends import CpuBackend
from gpu_pe.estimators import KreinSVC, PseudoEuclideanEmbedding
from gpu_pe.metrics import resolve_metric, tables
from gpu_pe.sources.computed import MetricSource
from tests.metric_references import compute_unifrac, make_sparse_counts, make_tree
from tests.sources import trace_memory

TABLE, TREE = make_sparse_counts(30, 80), make_tree(80)
IDS, TAXA = [f"s{index}" for index in range(30)], list(TREE.tip_indices)
GROUPS = np.arange(30) % 3


@pytest.fixture(params=["braycurtis", "weighted_unifrac"])
def options(request, monkeypatch):
    monkeypatch.setattr(tables, "_MIN_SPARSE_TERMS", 0)
    monkeypatch.setattr(tables, "_MAX_SPARSE_DENSITY", 1)
    params = {"tree": TREE, "taxa": TAXA} if "unifrac" in request.param else None
    return {"metric": request.param, "metric_params": params}


@pytest.fixture
def distances(options):
    metric, table = options["metric"], TABLE.toarray()
    return (
        compute_unifrac(metric, table, TREE) if "unifrac" in metric else cdist(table, table, metric)
    )


def make_annotated_table(kind, rows=slice(None)):
    table, ids = sparse.csr_matrix(TABLE[rows]), np.array(IDS)[rows].tolist()
    if kind == "biom":
        return pytest.importorskip("biom").Table(table.T, TAXA, ids)
    values = table if kind == "sparse anndata" else table.toarray()
    axes = pd.DataFrame(index=ids), pd.DataFrame(index=TAXA)
    return pytest.importorskip("anndata").AnnData(values, *axes)


def test_landmarks(backend, options, distances):
    result = gpu_pe.embed(TABLE, 2, landmarks=range(12), backend=backend, **options)
    expected = gpu_pe.embed(distances, 2, landmarks=range(12), backend="cpu")
    np.testing.assert_allclose(result.coordinates, expected.coordinates, atol=1e-8)


def test_group_tests(backend, options, distances):
    for test in gpu_pe.permanova, gpu_pe.permdisp:
        result = test(TABLE, GROUPS, permutations=9, backend=backend, **options)
        expected = test(distances, GROUPS, permutations=9, backend="cpu")
        assert result.statistic == pytest.approx(expected.statistic, rel=1e-7)


def test_blocks(backend, options, distances, monkeypatch):
    monkeypatch.setattr("gpu_pe.geometry.pairwise._BLOCK_BYTES", 2000)
    result = pairwise_distances(TABLE, backend=backend, **options)
    np.testing.assert_allclose(result, distances, atol=1e-12)


def test_model_file_has_version_2(options, distances):
    gpu_pe.embed(TABLE[:20], 2, **options).save(file := io.BytesIO())
    assert np.load(io.BytesIO(file.getvalue()))["format_version"] == 2
    expected = gpu_pe.embed(distances[:20, :20], 2).project(distances[20:, :20])
    result = gpu_pe.load(file).project(TABLE[20:])
    np.testing.assert_allclose(result.coordinates, expected.coordinates, atol=1e-8)


def test_dense_table_keeps_version_1(tmp_path):
    gpu_pe.embed(TABLE.toarray(), 2, metric="braycurtis").save(tmp_path / "model.npz")
    with np.load(tmp_path / "model.npz") as arrays:
        assert arrays["format_version"] == 1


@pytest.mark.parametrize(
    ("estimator_type", "method"),
    [(KreinSVC, "decision_function"), (PseudoEuclideanEmbedding, "transform")],
)
def test_pickled_estimators(options, distances, estimator_type, method):
    fitted = estimator_type(**options).fit(TABLE[:20], GROUPS[:20])
    assert fitted.n_features_in_ == 80
    result = getattr(pickle.loads(pickle.dumps(fitted)), method)(TABLE[20:])
    expected = estimator_type().fit(distances[:20, :20], GROUPS[:20])
    np.testing.assert_allclose(result, getattr(expected, method)(distances[20:, :20]), atol=1e-6)


@pytest.mark.parametrize("kind", ["biom", "sparse anndata", "dense anndata"])
def test_annotated_tables(options, distances, kind):
    options = options | {"metric_params": options["metric_params"] and {"tree": TREE}}
    table, reversed_table = (make_annotated_table(kind, slice(None, None, s)) for s in (1, -1))
    np.testing.assert_allclose(pairwise_distances(table, **options), distances, atol=1e-12)
    embedding = gpu_pe.embed(table, 2, **options)
    assert embedding.ids == tuple(IDS)
    projected = embedding.project(reversed_table).coordinates
    np.testing.assert_allclose(projected[::-1], embedding.coordinates, atol=1e-8)
    labels = pd.Series(GROUPS, IDS)
    classifier = KreinSVC(**options).fit(table, labels)
    assert classifier.feature_names_in_.tolist() == TAXA
    assert classifier.score(reversed_table, labels) == classifier.score(table, labels)
    with pytest.raises(gpu_pe.InputError, match="give a metric"):
        gpu_pe.embed(table)


def test_anndata_without_names_or_values():
    anndata = pytest.importorskip("anndata")
    assert gpu_pe.embed(anndata.AnnData(TABLE), 2, metric="jaccard").ids is None
    with pytest.raises(gpu_pe.InputError, match="has no X"):
        gpu_pe.embed(anndata.AnnData(obs=pd.DataFrame(index=IDS)), metric="jaccard")


def test_cluster():
    distributed = pytest.importorskip("distributed")
    options = {"metric": "weighted_unifrac", "metric_params": {"tree": TREE, "taxa": TAXA}}
    expected = compute_unifrac("weighted_unifrac", TABLE.toarray(), TREE)
    with distributed.Client(n_workers=2, processes=False, dashboard_address=None) as client:
        result = pairwise_distances(TABLE, client=client, **options)
        embedding = gpu_pe.embed(TABLE, 2, client=client, **options)
    np.testing.assert_allclose(result, expected, atol=1e-12)
    np.testing.assert_allclose(embedding.eigenvalues, gpu_pe.embed(expected, 2).eigenvalues)


@pytest.mark.parametrize("name", ["braycurtis", "cosine", "weighted_unifrac"])
def test_plan_counts_packed_operands(name):
    tree = make_tree(5000)
    params = {"tree": tree, "taxa": list(tree.tip_indices)} if "unifrac" in name else None
    metric, table = resolve_metric(name, params), make_sparse_counts(2000, 5000) * 0.37

    objects = metric.prepare_objects(table)

    def make_source():  # ``replace`` empties the cache of packed operands
        return MetricSource(metric, objects.take(slice(16)), replace(objects), CpuBackend())

    matrix = make_source().describe_matrix()
    _, peak_bytes = trace_memory(lambda: make_source().read_matrix())
    assert matrix.object_bytes / 4 < peak_bytes - matrix.size < matrix.object_bytes


def test_a_table_of_100_000_by_a_million():
    n, feature_count = 100_000, 1 << 20
    columns = np.column_stack([np.arange(n) % 7, 7 + 10 * np.arange(n)]).ravel()
    table = sparse.csr_array((np.ones(2 * n), columns, 2 * np.arange(n + 1)), (n, feature_count))
    result = pairwise_distances(table, table[:7], metric="braycurtis", backend="cpu")
    np.testing.assert_array_equal(result[7:], 1 - np.eye(7)[np.arange(7, n) % 7] / 2)


def test_a_write_by_keyword_removes_ids():
    result = pairwise_distances({"a": [0.0], "b": [1.0], "c": [3.0]}, metric="cityblock")
    np.copyto(dst=result, src=result[::-1, ::-1])
    assert result.axis_ids is None
