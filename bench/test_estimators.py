"""``fit`` and ``predict`` beside the same rules composed from NumPy and scikit-learn."""

import functools
import time

import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

import gpu_pe
from bench import composed
from bench.timing import measure_peak_bytes, scale_size
from gpu_pe import estimators
from gpu_pe.memory import format_bytes

# The estimator, its options, its composed rule, the metric and the number of classes.
RULES = {
    "embedding": ("PseudoEuclideanEmbedding", {}, composed.fit_embedding, "cityblock", 4),
    "centroid": ("NearestCentroid", {}, composed.fit_centroid, "cityblock", 4),
    "kmeans": ("KMeans", {"n_clusters": 4}, composed.fit_kmeans, "cityblock", 4),
    "krein": ("KreinSVC", {}, composed.fit_krein, "cityblock", 4),
    "relational": ("RelationalSVC", {}, composed.fit_relational, "cityblock", 2),
    "support": ("SupportObjectSVC", {}, composed.fit_support, "euclidean", 2),
    # Its convexity takes a factorisation to prove, where that of a low rank does not.
    "full_rank": ("SupportObjectSVC", {}, composed.fit_support, "jensenshannon", 2),
}
# At 10,000 objects the SVM solver is most of these fits, so they need only match the peer.
SOLVER_BOUND = "krein", "relational"


def make_blobs(n, classes, spacing, features=32):
    random, n = np.random.default_rng(0), scale_size(n, 60)
    centres, y = spacing * random.normal(size=(classes, features)), np.arange(n) % classes
    return random.normal(size=(n, features)) + centres[y], y


@functools.lru_cache(maxsize=1)
def make_problem(n, metric, classes):
    x, y = make_blobs(n, classes, 1.0)
    x = np.exp(x) if metric == "jensenshannon" else x
    return gpu_pe.pairwise_distances(x, metric=metric, backend="cpu"), y


def describe_job(name, method, y):
    return f"`{RULES[name][0]}.{method}`, n = {len(y):,}" + ", full rank" * (name == "full_rank")


@pytest.fixture(scope="module")
def fitted_models():
    """A fit takes seconds, so the predictions use those that were timed."""
    return {}


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("n", [1_000, 10_000])
def test_fit(compare_peers, add_note, fitted_models, backend, n, name):
    title, options, compose, metric, classes = RULES[name]
    distances, y = make_problem(n, metric, classes)
    model, solver_fractions = getattr(estimators, title)(**options, backend=backend), []

    def run_peer():
        composed.SOLVER_SECONDS.clear()
        start = time.perf_counter()
        fitted_models[backend, n, name] = model, compose(distances, y)
        solver_fractions.append(sum(composed.SOLVER_SECONDS) / (time.perf_counter() - start))

    job, target = describe_job(name, "fit", y), 1 if n < 2000 or name in SOLVER_BOUND else 2
    compare_peers(job, lambda: model.fit(distances, y), {"composed": run_peer}, target=target)
    if name in SOLVER_BOUND and n > 2000:
        add_note(f"In {job}, the SVM solver is {solver_fractions[-1]:.0%} of the peer's time.")


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("n", [1_000, 10_000])
def test_predict(compare_peers, fitted_models, backend, n, name):
    """n queries against n training objects."""
    title, options, compose, metric, classes = RULES[name]
    distances, y = make_problem(n, metric, classes)
    model, rule = fitted_models.pop((backend, n, name), None) or (
        getattr(estimators, title)(**options, backend=backend).fit(distances, y),
        compose(distances, y),
    )
    method = "transform" if name == "embedding" else "predict"
    result = compare_peers(
        describe_job(name, method, y),
        lambda: getattr(model, method)(distances),
        {"composed": lambda: rule(distances)},
        target=1 if n < 2000 else 2,
    )
    actual, expected = result[:500], rule(distances[:500])
    if name == "embedding":
        np.testing.assert_allclose(*(np.linalg.norm(x, axis=1) for x in (actual, expected)), 1e-4)
    else:
        assert adjusted_rand_score(actual, expected) > 0.99


def test_active_set(compare_peers, monkeypatch):
    """The loop around the SVM solver must at least halve the time of a fit."""
    distances, y = make_problem(2_500, "cityblock", 2)
    model = estimators.RelationalSVC(backend="cpu")

    def fit_all_objects():
        with monkeypatch.context() as patch:
            patch.setattr("gpu_pe.estimators.linear._MAX_ROUNDS", 0)
            model.fit(distances, y)

    job, peers = describe_job("relational", "fit", y), {"no active set": fit_all_objects}
    compare_peers(job, lambda: model.fit(distances, y), peers, target=2)


@pytest.mark.parametrize(("classes", "features"), [(2, 32), (10, 64)])
@pytest.mark.parametrize("n", [1_000, 10_000])
def test_separating(compare_peers, backend, n, classes, features):
    x, y = make_blobs(n, classes, 0.4, features)
    model, counts = estimators.SeparatingFeatures(backend=backend), []
    compare_peers(
        f"`SeparatingFeatures.fit`, {len(x):,} x {features}, {classes} classes",
        lambda: model.fit(x, y),
        {"composed": lambda: counts.append(composed.count_unseparated_pairs(x, y))},
        target=1 if n < 2000 else 2,
    )
    assert (model.pairs_before_, model.pairs_after_, model.pairs_floor_) == counts[-1]


def test_separating_100_000_objects(add_note, backend):
    (x, y), model = make_blobs(100_000, 2, 0.4), estimators.SeparatingFeatures(backend=backend)
    start = time.perf_counter()
    peak = measure_peak_bytes(lambda: model.fit(x, y), backend)
    add_note(
        f"`SeparatingFeatures` takes {time.perf_counter() - start:.1f} s and {format_bytes(peak)} "
        f"for {len(x):,} objects with {model.pairs_before_:,} unseparated pairs."
    )
    assert peak < 2e9
