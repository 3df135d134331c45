"""The estimators on distances, against their definitions in plain NumPy and scikit-learn."""

import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, StratifiedKFold, cross_val_predict
from sklearn.neighbors import NearestCentroid as SklearnNearestCentroid
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC, LinearSVC

from gpu_pe import DistanceMatrix, InputError, TooLargeError, embed
from gpu_pe.arrays import is_on_device
from gpu_pe.estimators import (
    KMeans,
    KreinSVC,
    NearestCentroid,
    PseudoEuclideanEmbedding,
    RelationalSVC,
    SupportObjectSVC,
    rule,
    support,
)
from tests.sources import force_jit
from tests.spaces import (
    BENT,
    STAR,
    assert_close,
    compute_commonality,
    compute_minkowski,
    make_cycle,
    make_points,
)

CLASSIFIERS = [KreinSVC, SupportObjectSVC, RelationalSVC, NearestCentroid]
ALL = [*CLASSIFIERS, KMeans, PseudoEuclideanEmbedding]
NAMES = np.array(["oak", "ash", "élm", "fir"])


def make_sample(n=60, classes=3, seed=0):
    codes = np.arange(n) % classes
    return make_points(n, seed=seed) + 1.5 * np.eye(classes, 5)[codes], NAMES[codes]


def make_problem(classes=3, p=2):
    """Training distances, their labels, and the distances of query objects."""
    (x, y), queries = make_sample(classes=classes), make_sample(25, classes, seed=1)[0]
    return compute_minkowski(x, p=p), y, compute_minkowski(queries, x, p=p)


def compute_output(model, queries):
    for method in "decision_function", "squared_distances", "transform":
        if hasattr(model, method):
            return getattr(model, method)(queries)
    raise AssertionError(model)


def compute_linear_scores(features, y, queries, penalty):
    solver = LinearSVC(C=penalty, dual=False, tol=1e-10, max_iter=100_000)
    return solver.fit(features, y).decision_function(queries)


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize(("n_components", "k"), [("half", 30), (None, 59), (7, 7)])
def test_krein_is_a_linear_svm_on_signed_coordinates(backend, classes, n_components, k):
    distances, y, queries = make_problem(classes, p=1)
    squares, (values, vectors) = distances**2, np.linalg.eigh(compute_commonality(distances))
    kept = np.argsort(-abs(values))[:k]
    values, vectors, mean = values[kept], vectors[:, kept], squares.mean()
    projected = (
        (squares.mean(0) - queries**2) / 2 @ vectors * np.sign(values) / np.sqrt(abs(values))
    )
    expected = compute_linear_scores(
        vectors * np.sqrt(abs(values) / mean), y, projected / np.sqrt(mean), 3
    )
    model = KreinSVC(n_components=n_components, backend=backend).fit(distances, y)
    assert model.signature_.negative > 0
    assert_close(model.decision_function(queries), expected, 2e-3)


def test_krein_with_landmarks_reads_only_their_columns(backend):
    distances, y, queries = make_problem(p=1)
    model = KreinSVC(landmarks=24, backend=backend).fit(distances, y)
    embedding, indices = embed(distances, 12, landmarks=24), model.landmarks_
    scale = np.sqrt((distances[np.ix_(indices, indices)] ** 2).mean())
    projected = embedding.project(queries).coordinates
    expected = compute_linear_scores(embedding.coordinates / scale, y, projected / scale, 3)
    assert_close(model.decision_function(queries), expected, 2e-3)
    assert_close(
        model.decision_function(queries[:, indices]), model.decision_function(queries), 1e-12
    )
    other = KreinSVC(landmarks=24, random_state=np.random.RandomState(1)).fit(distances, y)
    assert len(indices) == len(other.landmarks_) == 24
    assert set(indices) != set(other.landmarks_)


@pytest.mark.parametrize("classes", [2, 4])
def test_support_rule_is_the_linear_svm_in_euclidean_space(backend, classes):
    (x, y), queries = make_sample(classes=classes), make_sample(200, classes, seed=1)[0]
    scale = np.sqrt((compute_minkowski(x, p=2) ** 2).mean())
    reference = SVC(C=10, kernel="linear", tol=1e-9, break_ties=True).fit(x / scale, y)
    model = SupportObjectSVC(backend=backend).fit(compute_minkowski(x, p=2), y)
    assert model.support_.tolist() == sorted(reference.support_)
    scores = model.decision_function(compute_minkowski(queries, x, p=2))
    assert np.median(abs(scores - reference.decision_function(queries / scale))) < 1e-3
    assert (
        model.predict(compute_minkowski(queries, x, p=2)) == reference.predict(queries / scale)
    ).mean() > 0.99


def test_support_rule_with_many_classes(backend):
    x, y, queries = make_points(140), np.arange(140) % 14, make_points(100, seed=1)
    x += make_points(14, seed=2)[y] * 3
    scale = np.sqrt((compute_minkowski(x, p=2) ** 2).mean())
    expected = (
        SVC(C=10, kernel="linear", break_ties=True).fit(x / scale, y).predict(queries / scale)
    )
    model = SupportObjectSVC(backend=backend).fit(compute_minkowski(x, p=2), y)
    assert (model.predict(compute_minkowski(queries, x, p=2)) == expected).mean() > 0.98


def test_prediction_reads_only_support_objects(backend):
    distances, y, queries = make_problem()
    model = SupportObjectSVC(backend=backend).fit(distances, y)
    indices, expected = model.support_, model.decision_function(queries)
    assert 2 < len(indices) < len(y)
    masked = np.full_like(queries, np.nan)
    masked[:, indices] = queries[:, indices]
    assert_close(model.decision_function(masked), expected, 1e-12)
    assert_close(model.decision_function(queries[:, indices]), expected, 1e-12)
    masked[3, indices[2]] = np.nan
    with pytest.raises(InputError, match=rf"1 entry is NaN: D\[3, {indices[2]}\]"):
        model.predict(masked)
    with pytest.raises(InputError, match=rf"1 entry is NaN: D\[3, {indices[2]}\]"):
        model.predict(masked[:, indices])
    kept = SupportObjectSVC(metric="euclidean").fit(*make_sample()).rule_.reference.objects
    assert len(kept) == len(indices)


@pytest.mark.parametrize("max_unsampled_objects", [0, 3000])
def test_support_rejects_what_is_not_proto_euclidean(backend, monkeypatch, max_unsampled_objects):
    monkeypatch.setattr(support, "_MAX_UNSAMPLED_OBJECTS", max_unsampled_objects)
    model, (x, y) = SupportObjectSVC(backend=backend), make_sample()
    sqrt_distances = np.sqrt(compute_minkowski(x))  # Euclidean, and of full rank
    slightly_indefinite = np.sqrt(
        (
            sqrt_distances**2
            + 2 * np.linalg.eigvalsh(compute_commonality(sqrt_distances))[1] * -1.1
        ).clip(0)
    )
    for distances in (
        STAR,
        compute_minkowski(x),
        compute_minkowski(x, p=2).round(3),
        slightly_indefinite,
    ):
        with pytest.raises(InputError, match=r"not proto-Euclidean.*KreinSVC"):
            model.fit(distances, y[: len(distances)])
        with pytest.raises(NotFittedError):
            model.predict(distances)
    euclidean = compute_minkowski(x, p=2)
    rounded = DistanceMatrix(euclidean.round(3), rounding=1e-3)
    for distances in (
        sqrt_distances,
        euclidean.astype("f4"),
        euclidean.astype("f4").tolist(),
        rounded,
    ):
        assert model.fit(distances, y).score(distances, y) > 0.8


@pytest.mark.parametrize("rank", [3, 300])
@pytest.mark.parametrize("perturbation", [0, 1e-4])
def test_support_finds_one_small_negative_axis_among_many_objects(monkeypatch, rank, perturbation):
    """The perturbation lies between two objects that the sample skips."""
    monkeypatch.setattr(support, "_MAX_UNSAMPLED_OBJECTS", 0)
    x = np.random.default_rng(0).normal(size=(1100, rank))
    x[2] = x[1]
    squares = (x * x).sum(1)[:, None] + (x * x).sum(1) - 2 * x @ x.T
    squares[1:3, 1:3] = 0
    squares[[1, 3], [3, 1]] += perturbation * 1100 * rank
    model, y = SupportObjectSVC(0.1, squared=True), x[:, 0] > 0
    if perturbation:
        with pytest.raises(InputError, match="not proto-Euclidean"):
            model.fit(squares, y)
    else:
        assert model.fit(squares, y).score(squares, y) > 0.5


def test_relational_svc_accepts_asymmetric_and_negative_values(backend):
    distances, y, queries = make_problem(p=1)
    distances, queries = (d - np.arange(len(d))[:, None] % 2 - 4 for d in (distances, queries))
    means = distances.mean(0)
    scale = np.sqrt(((distances - means) ** 2).sum(1).mean())
    expected = compute_linear_scores((distances - means) / scale, y, (queries - means) / scale, 10)
    model = RelationalSVC(C=10, backend=backend).fit(distances, y)
    assert_close(model.decision_function(queries), expected, 2e-3)
    with pytest.raises(InputError, match=r"comparisons must be finite.*D\[0, 0\]"):
        model.fit(distances + np.diag(np.full(60, np.nan)), y)
    column_major_model = RelationalSVC(C=10).fit(np.asfortranarray(distances), y)
    assert_close(column_major_model.decision_function(np.asfortranarray(queries)), expected, 2e-3)


@pytest.mark.parametrize("penalty", [300, 3000])
def test_a_large_penalty_is_solved_to_the_optimum(penalty):
    x, y = load_digits(return_X_y=True)
    distances, y = compute_minkowski(x[:150], p=1), y[:150] % 3
    rows = distances - distances.mean(0)
    rows /= np.sqrt((rows**2).sum(1).mean())
    scores = RelationalSVC(penalty).fit(distances, y).decision_function(distances)
    assert abs(scores - compute_linear_scores(rows, y, rows, penalty)).max() < 5e-3


def compute_excess(a, b):
    total = 0.0
    for k in range(len(a)):
        total += max(a[k] - b[k], 0.0)
    return total


def test_relational_accepts_an_asymmetric_function():
    (x, y), queries = make_sample(), make_sample(9, seed=1)[0]
    precomputed = RelationalSVC().fit((x[:, None] - x).clip(0).sum(2), y)
    expected = precomputed.decision_function((queries[:, None] - x).clip(0).sum(2))
    assert_close(
        RelationalSVC(metric=compute_excess).fit(x, y).decision_function(queries), expected, 1e-2
    )


def test_centroid_distances_keep_their_sign(backend):
    model = NearestCentroid(backend=backend).fit(BENT, ["ends", "middle", "ends"])
    assert_close(model.squared_distances(BENT), [[2.25, 1], [-1.25, 0], [2.25, 1]], 1e-12)
    assert_close(model.variances_, [2.25, 0], 1e-12)
    assert model.predict(BENT).tolist() == ["middle", "ends", "middle"]


@pytest.mark.parametrize("classes", [2, 5, 70])
def test_centroids_in_euclidean_space(backend, classes):
    x, y, queries = make_points(140), np.arange(140) % classes, make_points(30, seed=1)
    model = NearestCentroid(backend=backend).fit(compute_minkowski(x, p=2), y)
    assert (
        model.predict(compute_minkowski(queries, x, p=2))
        == SklearnNearestCentroid().fit(x, y).predict(queries)
    ).all()


def test_kmeans(backend):
    x, y = make_sample()
    x += 10 * (y[:, None] == NAMES[np.arange(5) % 4])
    model = KMeans(3, backend=backend).fit(compute_minkowski(x, p=2))
    assert (model.labels_ == np.arange(60) % 3).all()
    assert (model.predict(compute_minkowski(x + 0.1, x, p=2)) == model.labels_).all()
    assert model.inertia_ == pytest.approx(sum(20 * x[c::3].var(0).sum() for c in range(3)))
    assert model.score(compute_minkowski(x, p=2)) == pytest.approx(-model.inertia_)
    assert KMeans(2, backend=backend).fit(make_cycle(4)).inertia_ == pytest.approx(1)


@pytest.mark.parametrize(
    "options",
    [{}, {"n_components": None}, {"landmarks": 24}, {"center": 3}, {"correction": "lingoes"}],
)
def test_transform_of_the_training_data_is_fit_transform(backend, options):
    distances = make_problem(p=1)[0]
    model = PseudoEuclideanEmbedding(**options, backend=backend)
    coordinates = model.fit_transform(distances)
    assert_close(model.transform(distances), coordinates, 1e-8)
    assert not np.shares_memory(coordinates, model.embedding_.coordinates)


def test_pandas_output():
    ids = list("habc")
    model = PseudoEuclideanEmbedding().set_output(transform="pandas")
    frame = model.fit_transform(pd.DataFrame(STAR, ids, ids))
    assert list(frame) == ["axis1", "axis2", "axis3_negative"]
    assert model.signs_.tolist() == [1, 1, -1]
    pd.testing.assert_frame_equal(
        model.transform(pd.DataFrame(STAR, ids, ids).iloc[:, ::-1]), frame
    )


@pytest.mark.parametrize("estimator_class", ALL)
def test_raw_objects_match_precomputed_distances(backend, estimator_class):
    (x, y), queries = make_sample(18), make_sample(4, seed=1)[0]
    copy = x.copy()
    model = estimator_class(metric="euclidean", backend=backend).fit(copy, y)
    copy[:] = 0
    expected = compute_output(
        estimator_class().fit(compute_minkowski(x, p=2), y), compute_minkowski(queries, x, p=2)
    )
    assert_close(compute_output(pickle.loads(pickle.dumps(model)), queries), expected, 2e-3)


@pytest.mark.parametrize("estimator_class", [KreinSVC, RelationalSVC, NearestCentroid])
def test_strings_and_series_of_any_length_in_a_search(estimator_class):
    y = ["short", "long"] * 6
    strings = ["ab" * (2 + 9 * (i % 2)) + "xyz"[: i % 3] for i in range(12)]
    series = [np.linspace(0, 1 + 3 * (i % 2), 5 + i) for i in range(12)]
    for metric, objects in ("levenshtein", strings), ("dtw", series):
        search = GridSearchCV(estimator_class(metric=metric), {"backend": ["cpu", "auto"]}, cv=2)
        assert search.fit(objects, y).best_score_ == 1
    for convert in pd.Series, np.array, lambda w: np.array(w, object)[:, None]:
        model = estimator_class(metric="levenshtein").fit(convert(strings), y)
        assert model.predict(convert(strings[:2])).tolist() == y[:2]


@pytest.mark.parametrize(
    "model",
    [
        *(estimator_class() for estimator_class in CLASSIFIERS),
        make_pipeline(KreinSVC(landmarks=20)),
        make_pipeline(PseudoEuclideanEmbedding(3), LogisticRegression()),
    ],
)
def test_cross_validation_slices_both_axes(model):
    (distances, y, _), folds = make_problem(), StratifiedKFold(3)
    predicted = cross_val_predict(model, distances, y, cv=folds)
    for train, test in folds.split(y, y):
        fold_model = clone(model).fit(distances[np.ix_(train, train)], y[train])
        assert (fold_model.predict(distances[np.ix_(test, train)]) == predicted[test]).all()
    assert (predicted == y).mean() > 0.7


@pytest.mark.parametrize("estimator_class", CLASSIFIERS)
@pytest.mark.parametrize(("dtype", "unit"), [("f8", 1e-100), ("f4", 1), ("f4", 1e15), ("f8", 1e9)])
def test_scores_are_invariant_to_unit_and_precision(backend, estimator_class, dtype, unit):
    distances, y, queries = make_problem(classes=2)
    expected = estimator_class().fit(distances, y).decision_function(queries)
    model = estimator_class(backend=backend).fit((distances * unit).astype(dtype), y)
    scores = model.decision_function((queries * unit).astype(dtype))
    assert_close(scores / (unit**2 if estimator_class is NearestCentroid else 1), expected, 5e-3)


@pytest.mark.parametrize(
    "estimator_class",
    [estimator_class for estimator_class in ALL if estimator_class is not RelationalSVC],
)
def test_squared_distances(estimator_class):
    distances, y, queries = make_problem()
    expected = compute_output(estimator_class().fit(distances, y), queries)
    assert_close(
        compute_output(estimator_class(squared=True).fit(distances**2, y), queries**2),
        expected,
        2e-3,
    )


@pytest.mark.parametrize("estimator_class", ALL)
def test_columns_and_labels_are_joined_by_id(estimator_class):
    (distances, y, queries), ids = make_problem(), [f"s{i}" for i in range(60)]
    expected = compute_output(estimator_class().fit(distances, y), queries)
    model = estimator_class().fit(
        pd.DataFrame(distances, ids, ids).iloc[:, ::-1], pd.Series(y, ids)[::-1]
    )
    shuffled = pd.DataFrame(queries, columns=ids).iloc[:, ::-1].assign(unused=1.0)
    assert_close(compute_output(model, shuffled), expected, 2e-3)
    with pytest.raises(InputError, match="missing from the new"):
        compute_output(model, shuffled.iloc[:, 30:])
    if estimator_class in CLASSIFIERS:
        frame = pd.DataFrame(distances, ids, ids)
        assert model.score(frame, pd.DataFrame(y, ids)[::-1]) == model.score(distances, y)


@pytest.mark.parametrize("estimator_class", CLASSIFIERS)
def test_labels_are_joined_by_integer_ids(estimator_class):
    (distances, y, queries), ids = make_problem(), np.random.default_rng(0).permutation(60)
    expected = estimator_class().fit(distances, y).decision_function(queries)
    for offset in 0, 101:
        frame = pd.DataFrame(distances, ids + offset, ids + offset)
        labels = pd.Series(y, ids + offset).sort_index()
        for container in labels, labels.to_dict():
            model = estimator_class().fit(frame, container)
            assert_close(model.decision_function(queries), expected, 2e-3)
            assert model.score(frame, container) == model.score(distances, y)
    with pytest.raises(InputError, match="missing from y: '101'"):
        estimator_class().fit(frame, labels.rename({101: 1001}))
    with pytest.raises(InputError, match="missing from y: '101'"):
        model.score(frame, labels.rename({101: 1001}))
    with pytest.raises(InputError, match="to_numpy"):
        estimator_class().fit(distances, pd.Series(y, ids))


@pytest.mark.parametrize(
    "convert",
    [
        lambda y: pd.Series(y, dtype="str").values,
        lambda y: pd.Series(y, dtype="category").values,
        pa.array,
        lambda y: pa.chunked_array([y[:7], y[7:]]),
        lambda y: pa.array(y).dictionary_encode(),
    ],
)
def test_labels_in_pandas_and_arrow_arrays(convert):
    distances, y, queries = make_problem()
    model, expected = (
        NearestCentroid().fit(distances, convert(y)),
        NearestCentroid().fit(distances, y),
    )
    assert model.predict(queries).tolist() == expected.predict(queries).tolist()
    assert model.score(distances, convert(y)) == expected.score(distances, y)


@pytest.mark.cuda
def test_labels_in_a_gpu_tensor():
    import cupy

    (distances, _, queries), y = make_problem(), np.arange(60) % 3
    labels = cupy.asarray(y)

    class Tensor:
        __cuda_array_interface__ = labels.__cuda_array_interface__

    expected = NearestCentroid().fit(distances, y).predict(queries)
    assert (NearestCentroid().fit(distances, Tensor()).predict(queries) == expected).all()


@pytest.mark.cuda
def test_sparse_rule_runs_on_the_cpu_without_numba_cuda(monkeypatch):
    import cupy

    distances = compute_minkowski(make_points(70))
    model = NearestCentroid().fit(distances, np.arange(70))
    monkeypatch.setattr("gpu_pe.backends.get_numba_cuda_unavailable_reason", lambda: "absent")
    monkeypatch.setattr("gpu_pe.backends.cuda.backend.CudaBackend", None)
    assert model.predict(cupy.asarray(distances)).tolist() == list(range(70))


@pytest.mark.parametrize("estimator_class", [KreinSVC, SupportObjectSVC, RelationalSVC])
def test_class_weight_moves_the_boundary(estimator_class):
    distances, y, queries = make_problem(classes=2)
    low_weight, high_weight = (
        estimator_class(class_weight={"oak": w}).fit(distances, y) for w in (1e-3, 1)
    )
    assert (low_weight.predict(queries) == "oak").sum() < (
        high_weight.predict(queries) == "oak"
    ).sum()


@pytest.mark.parametrize("estimator_class", CLASSIFIERS)
def test_coinciding_objects(estimator_class):
    assert (
        len(set(estimator_class().fit(np.zeros((4, 4)), list("abab")).predict(np.zeros((3, 4)))))
        == 1
    )
    assert estimator_class().fit([[0, 1], [1, 0]], [True, False]).predict([[0, 1]]).tolist() == [
        True
    ]


@pytest.mark.parametrize("estimator_class", CLASSIFIERS)
def test_scores_are_independent_of_panel_size(monkeypatch, estimator_class):
    distances, y, queries = make_problem()
    model = estimator_class().fit(distances, y)
    expected = model.decision_function(queries)
    monkeypatch.setattr(rule, "_CACHED_ENTRIES", 200)
    assert_close(model.decision_function(queries), expected, 1e-12)
    monkeypatch.setattr(rule, "MAX_SQUARED_COPY_ENTRIES", 0)
    force_jit(monkeypatch)
    monkeypatch.setitem(rule.PANEL_ENTRIES, "cpu", 200)
    for layout in queries, np.asfortranarray(queries), pd.DataFrame(queries):
        assert_close(model.decision_function(layout), expected, 1e-12)


@pytest.mark.cuda
@pytest.mark.parametrize("estimator_class", ALL)
def test_input_on_the_device(estimator_class):
    import cupy

    distances, y, queries = make_problem()
    actual = compute_output(
        estimator_class().fit(cupy.asarray(distances), y), cupy.asarray(queries)
    )
    assert is_on_device(actual) == (estimator_class is PseudoEuclideanEmbedding)
    assert_close(actual, compute_output(estimator_class().fit(distances, y), queries), 2e-3)


@pytest.mark.parametrize("estimator_class", ALL)
def test_bad_new_distances(backend, estimator_class):
    distances, y, queries = make_problem()
    model = estimator_class(backend=backend).fit(distances, y)
    for misshapen in queries.T, queries[:, :-1], pd.DataFrame(queries[:, :-1]), queries.T.tolist():
        with pytest.raises(InputError, match=r"expecting 60 features.*each training object"):
            compute_output(model, misshapen)
    with pytest.raises(InputError, match="NaN"):
        compute_output(model, np.ma.masked_greater(queries, 1))
    invalid_values = {"NaN": np.nan, "infinite": np.inf, "negative": -1.0, "unit": 1e200}
    for message in ["NaN", "infinite"] if estimator_class is RelationalSVC else invalid_values:
        invalid = queries.copy()
        invalid[4] = invalid_values[message]
        with pytest.raises(InputError, match=message):
            compute_output(model, invalid)


@pytest.mark.parametrize("estimator_class", CLASSIFIERS)
@pytest.mark.parametrize(
    ("y", "message"),
    [
        (list("aab"), "each of 4 objects, not 3"),
        (list("aaaa"), "1 class"),
        (["a", np.nan, "b", "b"], "no label for 1"),
        (pd.Series(["a", None, "b", "b"]), "no label for 1"),
        (["a", 1, "b", "b"], "mixes labels"),
        ([0.5, 1.5, 0.5, 1.5], "continuous"),
    ],
)
def test_bad_labels(estimator_class, y, message):
    with pytest.raises(InputError, match=message):
        estimator_class().fit(1 - np.eye(4), y)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (KreinSVC(C=0), "C must be"),
        (SupportObjectSVC(C=np.nan), "C must be"),
        (KreinSVC(n_components="all"), "n_components"),
        (KreinSVC(class_weight={"a": -1}), "class_weight must hold positive"),
        (KreinSVC(landmarks=1), "at least 2"),
        (RelationalSVC(metric_params={"window": 3}), "metric_params"),
        (RelationalSVC(backend="gpu"), "backend must be"),
        (NearestCentroid("dwt"), "unknown metric"),
        (KMeans(5), "only 4 objects"),
    ],
)
def test_bad_options(model, message):
    with pytest.raises(InputError, match=message):
        model.fit(1 - np.eye(4), list("aabb"))


@pytest.mark.parametrize("model", [SupportObjectSVC(), RelationalSVC(), KreinSVC(landmarks=None)])
def test_oversized_problem_is_rejected(model):
    x = np.arange(300_000.0)[:, None]
    with pytest.raises(TooLargeError, match="landmarks"):
        model.set_params(metric="euclidean").fit(x, x[:, 0] % 2)


def test_frames_of_coordinates_keep_the_ids():
    matrix = DistanceMatrix(compute_minkowski(make_points(5, 3)), tuple("edcba"))
    model = PseudoEuclideanEmbedding(2).set_output(transform="pandas")
    assert (
        tuple(model.fit_transform(matrix).index)
        == tuple(model.transform(matrix).index)
        == matrix.ids
    )


def test_distances_are_rejected_as_query_series():
    series, y = make_points(12, 7), np.arange(12) % 2
    model, queries = KreinSVC(metric="dtw").fit(series, y), abs(make_points(3, 12))
    with pytest.raises(InputError, match="look like distances"):
        model.predict(queries)
    assert len(model.predict(list(queries))) == 3
