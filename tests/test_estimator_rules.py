"""The SVMs' multipliers, weights, kernels and losses, against their formulas and scikit-learn."""

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import GridSearchCV, cross_val_predict
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC, LinearSVC

from gpu_pe import InputError
from gpu_pe.estimators import KreinSVC, NearestCentroid, RelationalSVC, SupportObjectSVC
from tests.spaces import assert_close, compute_minkowski, make_points
from tests.test_estimators import make_problem, make_sample

SVMS = [KreinSVC, SupportObjectSVC, RelationalSVC]


def standardize_rows(distances, queries):
    means = distances.mean(0)
    scale = np.sqrt(((distances - means) ** 2).sum(1).mean())
    return (distances - means) / scale, (queries - means) / scale


@pytest.mark.parametrize("classes", [2, 4, 14])
def test_support_svm_on_a_kernel_matches_scikit_learn(backend, classes):
    x, y, queries = make_points(140), np.arange(140) % classes, make_points(30, seed=1)
    x += make_points(classes, seed=2)[y]
    kernel, rows = (40 * (a @ x.T + 1) ** 3 - 500 for a in (x, queries))
    mean = 2 * (kernel.diagonal().mean() - kernel.mean())
    reference = SVC(C=10 / mean, kernel="precomputed", tol=1e-9).fit(kernel, y)
    model = SupportObjectSVC(similarities=True, backend=backend).fit(kernel, y)
    order = reference.support_.argsort()
    assert model.support_.tolist() == reference.support_[order].tolist()
    assert_close(model.dual_coef_, reference.dual_coef_[:, order], 2e-2)
    assert_close(model.intercept_, reference.intercept_, 1e-2)
    scores = model.decision_function(rows)
    assert np.median(abs(scores - reference.decision_function(rows))) < 2e-3
    assert_close(model.decision_function(rows[:, model.support_]), scores, 1e-12)
    assert (cross_val_predict(model, kernel, y, cv=2) == y).mean() > 1.2 / classes


def test_indefinite_kernel_is_rejected():
    distances, y, _ = make_problem(p=1)
    with pytest.raises(InputError, match="KreinSVC"):
        SupportObjectSVC(similarities=True).fit(1 - distances**2, y)


@pytest.mark.parametrize("unit", [1, 1e3])
def test_support_multipliers_reproduce_the_scores(unit):
    distances, y, queries = make_problem(classes=2)
    model = SupportObjectSVC().fit(unit * distances, y)
    expected = model.intercept_ - (unit * queries[:, model.support_]) ** 2 @ model.dual_coef_.T
    assert_close(model.decision_function(unit * queries), expected[:, 0], 1e-10)
    assert ((model.dual_coef_[0] > 0) == (y[model.support_] == model.classes_[1])).all()
    assert abs(model.dual_coef_.sum()) < 1e-10 * abs(model.dual_coef_).max()


@pytest.mark.parametrize("landmarks", [None, 24])
def test_krein_multipliers_reproduce_the_scores(landmarks):
    distances, y, queries = make_problem(p=1)
    model = KreinSVC(landmarks=landmarks).fit(distances, y)
    squares = (queries[:, model.landmarks_] if landmarks else queries) ** 2
    expected = model.intercept_ - squares @ model.dual_coef_.T
    assert_close(model.decision_function(queries), expected, 1e-10)


@pytest.mark.parametrize("loss", ["hinge", "squared_hinge"])
@pytest.mark.parametrize("n", [60, 420])
def test_relational_multipliers_reproduce_the_scores(loss, n):
    x, y = make_sample(n)
    distances = compute_minkowski(x + 2 * (y[:, None] == "oak"))
    model = RelationalSVC(loss=loss).fit(distances, y)
    scores = model.decision_function(distances)
    assert_close(scores, distances @ model.coef_.T + model.intercept_, 1e-10)
    coefficients = model.dual_coef_ @ (distances - distances.mean(0))[model.support_]
    assert_close(coefficients, model.coef_, 1e-2)
    margins = np.where(y[:, None] == model.classes_, scores, -scores).min(1)
    assert margins[model.support_].max() < 1 + 1e-3
    assert np.delete(margins, model.support_).min() > 1 - 1e-3


@pytest.mark.parametrize(("n", "classes"), [(60, 2), (60, 3), (420, 2)])
def test_relational_hinge_loss_matches_scikit_learn(n, classes):
    x, y = make_sample(n, classes)
    distances, queries = compute_minkowski(x), compute_minkowski(make_points(20, seed=1), x)
    rows, query_rows = standardize_rows(distances, queries)
    reference = OneVsRestClassifier(SVC(C=300, kernel="linear", tol=1e-7)).fit(rows, y)
    scores = RelationalSVC(loss="hinge").fit(distances, y).decision_function(queries)
    assert_close(scores, reference.decision_function(query_rows), 2e-3)


def test_sample_weight_multiplies_the_cost():
    (x, y), queries = make_sample(classes=2), make_points(20, seed=1)
    weights = np.random.default_rng(0).integers(0, 4, 60)
    distances, rows = compute_minkowski(x, p=2), compute_minkowski(queries, x, p=2)
    scale, indices = np.sqrt((distances**2).mean()), np.repeat(np.arange(60), weights)
    features, query_features = standardize_rows(distances, rows)
    centered = (x - x.mean(0)) / scale, (queries - x.mean(0)) / scale
    for model, reference, (train, test) in [
        (KreinSVC(), LinearSVC(C=3, dual=False, tol=1e-10), centered),
        (SupportObjectSVC(), SVC(C=10, kernel="linear", tol=1e-9), centered),
        (RelationalSVC(10), LinearSVC(C=10, dual=False, tol=1e-10), (features, query_features)),
    ]:
        expected = reference.fit(train[indices], y[indices]).decision_function(test)
        assert_close(model.fit(distances, y, weights).decision_function(rows), expected, 3e-3)
        assert weights[getattr(model, "support_", indices)].all()


@pytest.mark.parametrize("estimator_class", SVMS)
def test_sample_weight_is_joined_by_id(estimator_class):
    (distances, y, queries), ids = make_problem(), [f"s{i}" for i in range(60)]
    frame, weights = pd.DataFrame(distances, ids, ids), np.linspace(0.1, 3, 60)
    expected = estimator_class().fit(distances, y, weights)
    model = estimator_class().fit(frame, y, pd.Series(weights, ids)[::-1])
    assert_close(model.decision_function(queries), expected.decision_function(queries), 2e-3)
    accuracy = np.average(model.predict(frame) == y, weights=weights)
    assert model.score(frame, y, pd.Series(weights, ids)[::-1]) == pytest.approx(accuracy)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, 1, 1], r"shape \(4,\)"),
        ([1, -1, 1, 1], "is -1 for object 1"),
        ([1, 1, np.nan, 1], "is nan for object 2"),
        ([1, 1, 0, 0], "zero for every object of the class 'b'"),
    ],
)
def test_invalid_sample_weight(weights, message):
    with pytest.raises(InputError, match=message):
        KreinSVC().fit(1 - np.eye(4), list("aabb"), weights)


def test_unknown_loss():
    with pytest.raises(InputError, match="loss must be"):
        RelationalSVC(loss="log").fit(1 - np.eye(4), list("aabb"))


def test_metric_parameter_in_a_grid_search():
    """The classes differ only in the position of a peak, which a wide window warps away."""
    y, params = np.arange(12) % 2, {"window": 1}
    series = np.eye(12)[3 + 5 * y]
    pipeline = make_pipeline(NearestCentroid("dtw", metric_params=params))
    search = GridSearchCV(pipeline, {"nearestcentroid__metric_params__window": [11, 0]}, cv=2)
    assert search.fit(series, y).cv_results_["mean_test_score"].tolist() == [0.5, 1]
    assert search.best_estimator_[0].metric_params == {"window": 0}
    assert params == {"window": 1}
