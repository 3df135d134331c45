"""The linear SVM behind two of the estimators."""

import numpy as np
import pytest

from gpu_pe.estimators import KreinSVC
from gpu_pe.estimators.linear import train_linear_svm
from tests.spaces import compute_minkowski, make_points


@pytest.mark.parametrize(("spacing", "feature_count"), [(3, 500), (1, 500), (2, 5), (0, 5)])
def test_active_set_reaches_the_optimum_of_all_objects(spacing, feature_count):
    """The objective is strongly convex, so its gradient bounds the error of the weights."""
    random, codes, costs = np.random.default_rng(0), np.arange(450) % 3, np.array([1, 2, 0.5])
    x = random.normal(size=(450, 5)) + spacing * np.eye(5)[codes]
    x = compute_minkowski(x, random.normal(size=(feature_count, 5))) / (5 * feature_count**0.5)
    x[1::50] = x[::50]
    weights, intercepts, *_ = train_linear_svm(x, codes, 200 * costs[codes])
    x = np.c_[x, np.ones(450)]
    for target, w in enumerate(np.c_[weights, intercepts]):
        signs = np.where(codes == target, 1, -1)
        signed_costs = 400 * costs[codes] * signs
        gradient = w - (signed_costs * (1 - signs * (x @ w)).clip(0)) @ x
        assert np.linalg.norm(gradient) < 1e-6 * np.linalg.norm(signed_costs @ x)


def test_non_convergence_warns_once(monkeypatch):
    monkeypatch.setattr("gpu_pe.estimators.linear._MAX_ITERATIONS", 1)
    with pytest.warns(UserWarning, match="did not converge") as records:
        KreinSVC(1e4).fit(compute_minkowski(make_points(90, 5)), np.arange(90) % 3)
    assert len(records) == 1
