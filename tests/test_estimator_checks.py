"""scikit-learn's own checks, on precomputed distances and on raw objects."""

import pytest
from sklearn.utils import estimator_checks

from gpu_pe import estimators

KERNEL = "it passes an RBF kernel, which holds similarities, as the distances"
NOT_APPLICABLE = {
    "KMeans": {"check_clustering": "it passes a table of features as the distances"},
    "KreinSVC": {"check_class_weight_classifiers": KERNEL},
    "SupportObjectSVC": {
        "check_class_weight_classifiers": KERNEL,
        "check_estimators_dtypes": "it cuts the distances to integers, which are not Euclidean",
    },
}
# scikit-learn's SVC and LinearSVC do not pass these either.
WEIGHT_EQUIVALENCE = {
    f"check_sample_weight_equivalence_on_{kind}_data": "a weight changes only an object's cost"
    for kind in ("dense", "sparse")
}
MODELS = [getattr(estimators, name)() for name in estimators.__all__]
MODELS += [type(model)(metric="euclidean") for model in MODELS if hasattr(model, "metric")]


# One check weighs a class by 1,000, which takes RelationalSVC's C beyond LIBLINEAR's reach.
@pytest.mark.filterwarnings("ignore:Liblinear failed to converge")
@pytest.mark.parametrize("model", MODELS, ids=repr)
def test_estimator_checks(model):
    is_precomputed = getattr(model, "metric", None) == "precomputed"
    expected_failures = NOT_APPLICABLE.get(type(model).__name__, {}) if is_precomputed else {}
    if type(model).__name__.endswith("SVC") and not is_precomputed:
        expected_failures = WEIGHT_EQUIVALENCE
    results = estimator_checks.check_estimator(model, on_fail=None, on_skip=None)
    failed = {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"}
    assert len(results) > 40
    assert failed.keys() == expected_failures.keys(), failed


@pytest.mark.parametrize(
    "model",
    [estimators.PseudoEuclideanEmbedding(metric="euclidean"), estimators.SeparatingFeatures()],
    ids=repr,
)
@pytest.mark.parametrize(
    "check",
    [
        "check_get_feature_names_out_error",
        "check_transformer_get_feature_names_out",
        "check_transformer_get_feature_names_out_pandas",
        "check_set_output_transform",
        "check_set_output_transform_pandas",
        "check_global_output_transform_pandas",
    ],
)
@pytest.mark.filterwarnings("ignore:X (has|does not have valid) feature names")
def test_feature_names_and_pandas_output(model, check):
    getattr(estimator_checks, check)(type(model).__name__, model)
