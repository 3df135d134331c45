"""Pickles: those that release 0.1.0 wrote, and those written now.

``models/estimators-0.1.0.pickle.gz`` is what ``save_cases`` wrote under that release.
"""

import gzip
import io
import pickle
from pathlib import Path

import numpy as np
import pytest
from sklearn.base import clone

import gpu_pe
from gpu_pe import estimators

RELEASE_FILE = Path(__file__).with_name("models") / "estimators-0.1.0.pickle.gz"
ON_DISTANCES = [name for name in estimators.__all__ if name != "SeparatingFeatures"]
TABLE_METRICS = ["braycurtis", "canberra", "chebyshev", "cityblock", "cosine", "euclidean"]
TABLE_METRICS += ["hamming", "jaccard", "jensenshannon"]
STRING_METRICS = ["levenshtein", "global_alignment", "local_alignment"]


def compute_scaled_cityblock(a, b, scale=1.0):
    total = 0.0
    for k in range(len(a)):
        total += abs(a[k] - b[k])
    return scale * total


def compute_output(model, queries):
    methods = "decision_function", "squared_distances", "transform"
    return next(getattr(model, name) for name in methods if hasattr(model, name))(queries)


def fit_models():
    """Yield a name, a fitted model and its query objects."""
    random, y = np.random.default_rng(0), np.array(list("abc") * 4)
    x, queries = (random.integers(1, 9, (n, 4)) * (1 - np.eye(n, 4)) for n in (12, 3))
    values = np.linalg.norm(x[:, None] - x, axis=2)
    matrix = gpu_pe.DistanceMatrix(values, tuple(f"s{i}" for i in range(12)))
    rows = np.linalg.norm(queries[:, None] - x, axis=2)
    for name in ON_DISTANCES:
        estimator_class = getattr(estimators, name)
        yield name, estimator_class().fit(matrix, y), rows
        yield f"{name}-metric", estimator_class(metric="euclidean").fit(x, y), queries
    for name in "KreinSVC", "PseudoEuclideanEmbedding":
        model = getattr(estimators, name)(n_components=3, landmarks=8)
        yield f"{name}-landmarks", model.fit(matrix, y), rows
        model = getattr(estimators, name)(n_components=3, landmarks=8, metric="cityblock")
        yield f"{name}-landmarks-metric", model.fit(x, y), queries
        model = getattr(estimators, name)(
            metric=compute_scaled_cityblock, metric_params={"scale": 2.0}
        )
        yield f"{name}-function", model.fit(x, y), queries
    model = estimators.PseudoEuclideanEmbedding(correction="lingoes", squared=True)
    yield "correction", model.fit(values**3), rows**3
    yield "SeparatingFeatures", estimators.SeparatingFeatures().fit(x, y), queries
    model = estimators.NearestCentroid("euclidean")
    yield "sparse-rule", model.fit(random.normal(size=(70, 4)), np.arange(70)), queries
    for metric in TABLE_METRICS:
        yield metric, estimators.NearestCentroid(metric).fit(x, y), queries
    series = [random.normal(size=4 + i % 3) for i in range(15)]
    model = estimators.NearestCentroid("dtw", metric_params={"window": 2})
    yield "dtw", model.fit(series[:12], y), series[12:]
    strings = ["".join(random.choice(list("ACDEF"), 5 + i % 3)) for i in range(15)]
    for metric in STRING_METRICS:
        yield metric, estimators.NearestCentroid(metric).fit(strings[:12], y), strings[12:]
    weights = gpu_pe.centroid_weights(y)
    yield "AffineCombinations", gpu_pe.affine_combinations(values, weights), rows
    model = gpu_pe.affine_combinations(x, np.eye(2, 12), metric="cityblock")
    yield "AffineCombinations-metric", model, queries


def save_cases(path):
    cases = {
        name: (pickle.dumps(model), queries, compute_output(model, queries))
        for name, model, queries in fit_models()
    }
    Path(path).write_bytes(gzip.compress(pickle.dumps(cases), mtime=0))


def load_cases():
    return pickle.loads(gzip.decompress(RELEASE_FILE.read_bytes()))


@pytest.mark.parametrize("name", load_cases())
def test_release_pickle_predicts_as_it_did(name):
    pickled, queries, expected = load_cases()[name]
    model = pickle.loads(pickled)
    np.testing.assert_allclose(compute_output(model, queries), expected, 1e-9, 1e-10)
    model = pickle.loads(pickle.dumps(model))
    np.testing.assert_allclose(compute_output(model, queries), expected, 1e-9, 1e-10)


def test_pickle_names_no_internal_class():
    class RecordingUnpickler(pickle.Unpickler):
        def find_class(self, module, name):
            if not module.startswith(("numpy", __name__)):
                class_names.add(name)
            return super().find_class(module, name)

    for name, model, queries in fit_models():
        if not name.startswith("AffineCombinations"):
            class_names = set()
            loaded = RecordingUnpickler(io.BytesIO(pickle.dumps(model))).load()
            assert class_names == {type(model).__name__}, name
            assert vars(loaded).keys() == vars(model).keys()
            expected = compute_output(model, queries)
            np.testing.assert_allclose(compute_output(loaded, queries), expected, 1e-12, 1e-12)


def test_release_pickle_can_be_cloned_and_refitted():
    for name in "RelationalSVC", "SupportObjectSVC":
        model = clone(pickle.loads(load_cases()[name][0]))
        assert model.fit([[0, 1], [1, 0]], ["a", "b"]).predict([[1, 0]]).tolist() == ["b"]


def test_later_format_version_is_rejected(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("gpu_pe.estimators.pickling.FORMAT_VERSION", 2)
        pickled = pickle.dumps(estimators.KreinSVC())
    with pytest.raises(gpu_pe.InputError, match=r"format version 2.*upgrade"):
        pickle.loads(pickled)
