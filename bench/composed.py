"""Each estimator's rule composed from NumPy, SciPy and scikit-learn.

A function fits, and returns the function that predicts. Both check that their input is finite.
LIBLINEAR has the same tolerance as in the estimators.
"""

import time

import numpy as np
import scipy.linalg
from scipy.sparse.linalg import eigsh
from sklearn.metrics import euclidean_distances, pairwise_distances_argmin_min
from sklearn.svm import SVC, LinearSVC
from sklearn.utils import check_array

from bench import plain
from bench.plain import compute_centroid_terms, double_center

SOLVER_SECONDS = []


def fit_timed(solver, features, y):
    start = time.perf_counter()
    solver.fit(features, y)
    SOLVER_SECONDS.append(time.perf_counter() - start)
    return solver


def predict_classes(scores):
    return scores.argmax(1) if scores.shape[1] > 1 else (scores[:, 0] > 0).astype(int)


def fit_embedding(distances, y, k=10):
    centered = double_center(check_array(distances))
    values, vectors = eigsh(centered, k, tol=1e-8)
    axes = vectors * np.sign(values) / np.sqrt(abs(values)) / 2
    offsets = centered.diagonal() @ axes
    return lambda queries: offsets - np.square(check_array(queries)) @ axes


def fit_krein(distances, y, landmarks=2000):
    n, indices = len(y), slice(None)
    if n > landmarks:
        indices = np.sort(np.random.default_rng(0).permutation(n)[:landmarks])

    def take_columns(matrix):
        return check_array(matrix.take(indices, 1) if n > landmarks else matrix)

    block = take_columns(distances)
    centered = double_center(block[indices])
    values, vectors = np.linalg.eigh(centered)
    kept = np.argsort(-abs(values))[: len(values) // 2]
    values, vectors, diagonal = values[kept], vectors[:, kept], centered.diagonal()
    axes = vectors * np.sign(values) / np.sqrt(abs(values)) / 2
    features, origin = vectors * np.sqrt(abs(values)), diagonal
    if n > landmarks:  # principal axes of all the objects
        squares = np.square(block)
        origin = squares.mean(0)
        features = (origin - squares) @ axes
        upper = np.linalg.cholesky(features.T @ features).T
        values, vectors = np.linalg.eigh(upper * np.sign(values) @ upper.T)
        rotation = np.linalg.solve(upper, vectors * np.sqrt(abs(values)))
        features, axes = features @ rotation, axes @ rotation
    scale = np.sqrt(2 * diagonal.mean())
    svm = fit_timed(LinearSVC(C=3, dual=False, tol=1e-4 / 3), features / scale, y)
    weights = axes @ svm.coef_.T / scale
    offsets = svm.intercept_ + origin @ weights
    return lambda queries: predict_classes(offsets - np.square(take_columns(queries)) @ weights)


def fit_support(distances, y):
    """For two classes."""
    kernel, n = double_center(check_array(distances)), len(y)
    mean = 2 * kernel.trace() / n
    kernel /= mean
    shifted = kernel.copy()
    shifted.flat[:: n + 1] += 1e-7 * n
    scipy.linalg.cholesky(shifted.T, lower=True, overwrite_a=True, check_finite=False)
    svm = fit_timed(SVC(C=10, kernel="precomputed"), kernel, y)
    indices, weights = svm.support_, svm.dual_coef_.T / (2 * mean)
    offsets = svm.intercept_ + mean * kernel.diagonal()[indices] @ weights
    return lambda queries: predict_classes(
        offsets - np.square(check_array(queries.take(indices, 1))) @ weights
    )


def fit_relational(distances, y):
    means = check_array(distances).mean(0)
    rows = distances - means
    scale = np.linalg.norm(rows) / np.sqrt(len(y))
    rows /= scale
    svm = fit_timed(LinearSVC(C=300, dual=False, tol=1e-4 / 300), rows, y)
    weights = svm.coef_.T / scale
    offsets = svm.intercept_ - means @ weights
    return lambda queries: predict_classes(check_array(queries) @ weights + offsets)


def fit_centroid(distances, y):
    weights, own_terms, _ = compute_centroid_terms(np.square(check_array(distances)), y)
    return lambda queries: (np.square(check_array(queries)) @ weights - own_terms).argmin(1)


def fit_kmeans(distances, y):
    *_, weights, own_terms = plain.run_kmeans(np.square(check_array(distances)), 4)
    return lambda queries: (np.square(check_array(queries)) @ weights - own_terms).argmin(1)


def find_leading_directions(scatter, fraction):
    values, vectors = np.linalg.eigh(scatter / scatter.trace())
    return vectors.T[::-1][: 1 + values[::-1].cumsum().searchsorted(fraction)]


def count_unseparated_pairs(x, y):
    """Returns the three counts of pairs. Rows are taken 1,024 at a time, to bound the memory."""
    x = check_array(x) - x.mean(0)
    classes = range(y.max() + 1)
    nearest = [pairwise_distances_argmin_min(x[y == c], x[y != c])[1] for c in classes]
    radius = np.median(np.concatenate(nearest)) / 2

    def iterate_close_pairs(features):
        for c in classes[:-1]:
            members = features[y == c]
            box = (features >= members.min(0) - radius) & (features <= members.max(0) + radius)
            candidates = np.flatnonzero((y > c) & box.all(1))
            for rows in np.array_split(np.flatnonzero(y == c), len(members) // 1024 + 1):
                if len(candidates):
                    squares = euclidean_distances(
                        features[rows], features[candidates], squared=True
                    )
                    yield x[rows], x[candidates], squares < radius**2

    centroids = np.array([x[y == c].mean(0) for c in classes])
    z = np.concatenate([centroids[c + 1 :] - centroids[c] for c in classes])
    z /= np.linalg.norm(z, axis=1, keepdims=True)
    base, scatter, before = find_leading_directions(z.T @ z, 0.95), 0, 0
    for a, b, close in iterate_close_pairs(x @ base.T):
        weights = close / euclidean_distances(a, b, squared=True)
        cross = a.T @ (weights @ b)
        scatter += a.T * weights.sum(1) @ a + b.T * weights.sum(0) @ b - cross - cross.T
        before += np.count_nonzero(close)
    features = x @ np.linalg.qr(np.concatenate([base, find_leading_directions(scatter, 0.9)]).T)[0]
    after = sum(np.count_nonzero(close) for *_, close in iterate_close_pairs(features))
    floor = after and sum(np.count_nonzero(close) for *_, close in iterate_close_pairs(x))
    return before, after, floor
