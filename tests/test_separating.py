"""SeparatingFeatures, against exact examples and a search that lists every pair."""

import tracemalloc

import numpy as np
import pytest
from sklearn.datasets import load_digits, load_wine
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline

from gpu_pe import InputError, TooLargeError
from gpu_pe.analysis import separating_pairs as pairs
from gpu_pe.arrays import is_on_device, to_host
from gpu_pe.backends import CpuBackend
from gpu_pe.estimators import PseudoEuclideanEmbedding, SeparatingFeatures
from tests.spaces import assert_close, compute_minkowski

CROSS = [(0, 0), (2, 0), (1, 3), (1, -3), (4, 0)], list("aabbb")


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(pairs, "TILE_SHAPES", {"cpu": (7, 19), "cuda": (16, 50)})


def make_blobs(n, features, classes, seed=0):
    random = np.random.default_rng(seed)
    y = np.arange(n) % classes
    return random.normal(size=(n, features)) + random.normal(size=(classes, features))[y], y


def compute_differences(x, y):
    first, second = np.nonzero(y[:, None] < y)
    return x[first] - x[second]


def find_axes(z, threshold):
    """The leading directions of the rows, and all the eigenvalues."""
    z = z[z.any(1)] / np.linalg.norm(z[z.any(1)], axis=1, keepdims=True)
    values, vectors = np.linalg.eigh(z.T @ z / len(z))
    count = 1 + int((values[::-1].cumsum() < threshold).sum())
    return vectors.T[::-1][:count], values[::-1]


def get_pair_counts(model):
    return model.pairs_before_, model.pairs_after_, model.pairs_floor_


@pytest.mark.parametrize(("n", "base"), [(5, 1), (4, 0)])
def test_exact_example(backend, n, base):
    model = SeparatingFeatures(1.5, additional_threshold=0.8, backend=backend)
    model.fit(CROSS[0][:n], CROSS[1][:n])
    assert (model.n_base_, model.n_additional_, get_pair_counts(model)) == (base, 1, (4, 0, 0))
    assert_close(model.components_, np.eye(2)[1 - base :], 1e-12)
    assert_close(model.eigenvalues_, [0.9, 0.1], 1e-12)
    assert list(model.get_feature_names_out()) == ["base1", "additional1"][1 - base :]


def test_digits_and_wine(backend):
    model = SeparatingFeatures(15.5, backend=backend).fit(*load_digits(return_X_y=True))
    assert (model.n_base_, model.n_additional_, get_pair_counts(model)) == (8, 27, (1873, 0, 0))
    x, y = load_wine(return_X_y=True)
    model = SeparatingFeatures(1, backend=backend).fit((x - x.mean(0)) / x.std(0), y)
    assert (model.n_base_, model.n_additional_, get_pair_counts(model)) == (2, 7, (57, 0, 0))


@pytest.mark.parametrize("norm", ["euclidean", "chebyshev"])
@pytest.mark.parametrize(("classes", "radius"), [(2, None), (3, 0.3), (3, 2.0), (5, 1.2)])
def test_equals_a_search_of_every_pair(backend, small_tiles, classes, radius, norm):
    slow = (backend, norm) == ("cuda", "chebyshev")
    if slow and radius != 2:
        pytest.skip("one case is enough for a Numba kernel that the metrics' tests cover")
    x, y = make_blobs(16 if slow else 150, 6, classes, seed=classes)
    model = SeparatingFeatures(radius, additional_threshold=0.6, norm=norm, backend=backend)
    features, z = model.fit_transform(x, y), compute_differences(x, y)
    if radius is None:
        radius = np.median(np.where(y[:, None] == y, np.inf, compute_minkowski(x, p=2)).min(1)) / 2
    assert model.radius_ == pytest.approx(radius, 1e-9)

    def find_close_pairs(rows):
        return np.linalg.norm(z @ rows.T, 2 if norm == "euclidean" else np.inf, axis=1) < radius

    centroids = np.array([x[y == c].mean(0) for c in range(classes)])
    base = find_axes(compute_differences(centroids, np.arange(classes)), 0.95)[0]
    additional, values = find_axes(z[find_close_pairs(base)], 0.6)
    expected = np.concatenate([base, additional])
    if norm == "euclidean":
        expected = np.linalg.qr(expected.T)[0].T
    assert_close(abs((model.components_ * expected).sum(1)), np.ones(len(expected)), 1e-9)
    assert_close(model.eigenvalues_, values, 1e-9)
    assert_close(features, x @ model.components_.T, 1e-12)
    floor = (np.linalg.norm(z, axis=1) < radius).sum()
    assert get_pair_counts(model) == (
        find_close_pairs(base).sum(),
        find_close_pairs(expected).sum(),
        floor,
    )


@pytest.mark.parametrize("gap", [0.0, 1e-12, 1e-7, 1e-3])
def test_near_duplicates_of_two_classes_have_the_same_weight_as_any_pair(backend, gap):
    x, y = make_blobs(80, 4, 2)
    x[1:20:2] = x[0:20:2] + gap * np.eye(4)[3]
    model = SeparatingFeatures(3.0, backend=backend).fit(x, y)
    z = compute_differences(x, y)
    assert_close(model.eigenvalues_, find_axes(z[abs(z @ model.components_[0]) < 3], 1)[1], 1e-8)


def test_pair_counts_are_exact_with_large_offsets(backend):
    x, y = make_blobs(120, 3, 2)
    x[::3] += 1e8
    model, z = SeparatingFeatures(backend=backend).fit(x, y), compute_differences(x, y)
    nearest = np.where(y[:, None] == y, np.inf, compute_minkowski(x, p=2)).min(1)
    assert model.radius_ == pytest.approx(np.median(nearest) / 2, 1e-7)
    assert model.pairs_before_ == (abs(z @ model.components_[0]) < model.radius_).sum()
    assert model.pairs_floor_ == (np.linalg.norm(z, axis=1) < model.radius_).sum()


def test_a_pair_at_the_radius_is_separated(backend):
    board = np.indices((9, 9)).reshape(2, -1).T
    model = SeparatingFeatures(0.1, additional_threshold=1, backend=backend)
    assert get_pair_counts(model.fit(board * 0.1, board.sum(1) % 2)) == (41 * 40, 0, 0)
    assert model.n_base_ == 0  # the centroids differ by rounding alone


@pytest.mark.parametrize("unit", [1e-310, 1e-200, 1e-5, 1e200])
def test_results_are_scale_invariant(unit):
    x, y = make_blobs(60, 5, 3)
    unscaled, scaled = SeparatingFeatures().fit(x, y), SeparatingFeatures().fit(x * unit, y)
    assert get_pair_counts(scaled) == get_pair_counts(unscaled)
    assert scaled.radius_ / unit == pytest.approx(unscaled.radius_)
    assert_close(scaled.components_, unscaled.components_, 1e-9)


def test_separated_classes_need_no_additional_feature(backend):
    x, y = make_blobs(40, 3, 2)
    model = SeparatingFeatures(1.0, backend=backend).fit(x + 100 * y[:, None], y)
    assert (model.n_base_, model.n_additional_, get_pair_counts(model)) == (1, 0, (0, 0, 0))


def test_a_linearly_dependent_feature_is_dropped_except_with_chebyshev_norm():
    x, y = make_blobs(60, 2, 2)
    options = {"radius": 2.0, "additional_threshold": 1}
    rows = SeparatingFeatures(**options).fit(x, y).components_
    assert_close(rows @ rows.T, np.eye(2), 1e-12)
    assert len(SeparatingFeatures(norm="chebyshev", **options).fit(x, y).components_) == 3


def test_on_an_embedding_in_a_pipeline(backend):
    random = np.random.default_rng(0)
    x, y = random.normal(size=(160, 3)) * 0.3, np.arange(160) % 2
    x[:, 0] += 0.3 * y
    x[:, 1] += y * np.where(np.arange(160) % 4 == 1, 3, -3)  # this leaves the centroids equal
    distances = compute_minkowski(x)
    steps = PseudoEuclideanEmbedding(8, backend=backend), SeparatingFeatures(backend=backend)
    model = make_pipeline(*steps, KNeighborsClassifier(1)).fit(distances[:120, :120], y[:120])
    assert model[1].pairs_after_ == 0 < model[1].pairs_before_
    assert model.score(distances[120:, :120], y[120:]) == 1


def test_pairs_are_not_stored():
    x, y = make_blobs(4000, 4, 2)
    model = SeparatingFeatures(50.0, backend="cpu")
    tracemalloc.start()
    model.fit(x, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert get_pair_counts(model) == (2000**2,) * 3
    assert peak < pairs.estimate_workspace_bytes(4000, 4, CpuBackend())


@pytest.mark.cuda
def test_vectors_on_the_device_stay_there():
    import cupy

    x, y = make_blobs(50, 4, 3)
    features = SeparatingFeatures().fit_transform(cupy.asarray(x, np.float32), cupy.asarray(y))
    assert is_on_device(features)
    assert features.dtype == np.float32
    assert_close(to_host(features), SeparatingFeatures().fit_transform(x, y), 1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"radius": 0}, "radius must be a positive"),
        ({"radius": np.nan}, "radius must be a positive"),
        ({"base_threshold": 1.5}, "base_threshold"),
        ({"additional_threshold": "0.9"}, "additional_threshold"),
        ({"norm": "l1"}, "norm must be"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(InputError, match=message):
        SeparatingFeatures(**options).fit(*CROSS)


def test_bad_data():
    with pytest.raises(InputError, match="suggest no radius"):
        SeparatingFeatures().fit(np.ones((4, 2)), [0, 1, 0, 1])
    with pytest.raises(TooLargeError, match="1,000,000 features"):
        SeparatingFeatures().fit(np.eye(2, 1_000_000), [0, 1])
