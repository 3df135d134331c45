"""Peers as a careful user writes them. They need NumPy alone, and most take CuPy's arrays too."""

import numpy as np


def double_center(matrix):
    """Double centring, with one new array."""
    return double_center_in_place(matrix * matrix)


def double_center_in_place(squares, factor=-0.5):
    means = squares.mean(-1, keepdims=True)
    squares -= means
    squares -= means.swapaxes(-1, -2) - means.mean(-2, keepdims=True)
    squares *= factor
    return squares


def check_triangles(d, shrink):
    """Each pair against every third object, a row at a time: the count and the worst excess."""
    count, worst, sums = 0, 0, np.empty_like(d)
    for i in range(len(d) - 1):
        path_lengths, direct = np.add(d[i + 1 :], d[i], out=sums[i + 1 :]), d[i, i + 1 :]
        count += np.count_nonzero(path_lengths < shrink * direct[:, None])
        worst = np.maximum(worst, (direct - path_lengths.min(1)).max())
    return int(count), float(worst)


def diagnose(d, shrink):
    """The broken triangles, the negative share of the spectrum, and whether objects repeat."""
    values = np.linalg.eigvalsh(double_center(d.astype(np.float64)))
    fraction = float(-values[values < 0].sum() / abs(values).sum())
    return check_triangles(d, shrink)[0], fraction, int(np.count_nonzero(d == 0)) > len(d)


def compute_centroid_terms(squares, y):
    """The centroids' weights, their own terms, and every object's mean squares to each group."""
    weights = (np.eye(y.max() + 1)[y] / np.bincount(y)).astype(squares.dtype)
    means = squares @ weights
    return weights, (weights * means).sum(0) / 2, means


def run_kmeans(squares, k):
    """The best of ten runs of Lloyd's steps from k-means++ seeds: inertia, labels, centroids."""
    random, runs = np.random.default_rng(0), []
    for _ in range(10):
        seeds = [random.integers(len(squares))]
        while len(seeds) < k:
            least = squares[seeds].min(0).astype(float)
            seeds.append(random.choice(len(squares), p=least / least.sum()))
        labels = squares[seeds].argmin(0)
        for _ in range(100):
            weights, own, means = compute_centroid_terms(squares, labels)
            labels, before = (means - own).argmin(1), labels
            if (labels == before).all():
                break
        runs.append((np.bincount(labels) @ own, labels, weights, own))
    return min(runs, key=lambda run: run[0])
