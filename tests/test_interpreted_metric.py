"""Functions that Numba cannot compile."""

import math
import sys
from functools import partial

import numpy as np
import pytest
import tqdm
from scipy.spatial.distance import cdist, minkowski
from scipy.stats import wasserstein_distance

from gpu_pe import InputError, embed, pairwise_distances

X = np.random.default_rng(0).normal(size=(70, 3))


def test_wasserstein_distance_of_samples_of_unequal_sizes():
    samples = [X.ravel()[i : 2 * i + 2] for i in range(9)]
    expected = [[wasserstein_distance(a, b) for b in samples] for a in samples]
    np.testing.assert_allclose(pairwise_distances(samples, metric=wasserstein_distance), expected)


@pytest.mark.parametrize(
    ("function", "params"),
    [
        (math.dist, {}),
        (lambda a, b: math.dist(a, b), {}),
        (lambda a, b, scratch: math.dist(a, b), {}),
        (partial(minkowski, p=2), {}),
        (minkowski, {"p": 2, "w": [1, 1, 1]}),
        (lambda a, b, *, unit: math.dist(a, b) * unit, {"unit": 1}),
    ],
)
def test_any_callable_runs(function, params):
    options = {"metric": function, "metric_params": params}
    np.testing.assert_allclose(pairwise_distances(X, **options), cdist(X, X))
    np.testing.assert_allclose(pairwise_distances(X[:5], X, **options), cdist(X[:5], X))


def test_landmarks():
    result = embed(X, 3, metric=lambda a, b: math.dist(a, b), landmarks=12)
    np.testing.assert_allclose(cdist(*[result.coordinates] * 2), cdist(X, X), atol=1e-8)


def test_the_input_is_read_only():
    def write_to_argument(a, b):
        a[0] = 0
        return 0.0

    with pytest.raises(ValueError, match="read-only"):
        pairwise_distances(X, metric=write_to_argument)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda a, b, _=None: max(a[0] - b[0], 0), "must be symmetric"),
        (lambda a, b, _=None: "1", "must return one number, not '1'"),
        (lambda a, b, _=None: -math.dist(a, b), "object 0 and object 1 is undefined"),
    ],
)
def test_the_result_is_validated(function, message):
    with pytest.raises(InputError, match=message):
        pairwise_distances(X, metric=function)


def test_a_terminal_shows_progress(monkeypatch, capsys):
    bar = tqdm.tqdm
    monkeypatch.setattr(tqdm, "tqdm", lambda **options: bar(**options | {"delay": 0}))
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    pairwise_distances(X, metric=math.dist)
    assert "dist:" in capsys.readouterr().err


@pytest.mark.cuda
def test_a_gpu_rejects_it():
    with pytest.raises(InputError, match="use the backend 'cpu'"):
        pairwise_distances(X, metric=math.dist, backend="cuda")
