"""Plain float64 references for the metrics, and generators of test objects."""

import numpy as np
import pytest
from scipy import sparse

from gpu_pe.metrics import Tree

TABLE_METRICS = [
    "braycurtis", "canberra", "chebyshev", "cityblock", "cosine", "euclidean", "hamming", "jaccard",
    "jensenshannon",
]  # fmt: skip
AMINO_ACIDS = list("ACDEFGHIKLMNPQRSTVWY")


def apply_pairwise(function, x, y=None):
    return np.array([[function(a, b) for b in (x if y is None else y)] for a in x], float)


def compute_dtw(a, b, window=None):
    a, b = np.asarray(a, float).reshape(len(a), -1), np.asarray(b, float).reshape(len(b), -1)
    n, m = len(a), len(b)
    cost = ((a[:, None] - b) ** 2).sum(axis=2).tolist()
    best = [[np.inf] * (m + 1) for _ in range(n + 1)]
    best[0][0] = 0
    for i in range(n):
        for j in range(m):
            if window is None or min(0, m - n) - window <= j - i <= max(0, m - n) + window:
                best[i + 1][j + 1] = cost[i][j] + min(best[i][j], best[i][j + 1], best[i + 1][j])
    return best[n][m] ** 0.5


def compute_levenshtein(a, b):
    row = list(range(len(b) + 1))
    for i, letter in enumerate(a, 1):
        above, row = row, [i]
        for j, other in enumerate(b):
            row.append(min(above[j] + (letter != other), above[j + 1] + 1, row[j] + 1))
    return row[-1]


def alignment(mode, x, y=None, matrix="BLOSUM62", gap_open=11, gap_extend=1):
    """Distances from Biopython's scores."""
    bio = pytest.importorskip("Bio.Align")
    aligner = bio.PairwiseAligner(mode=mode, open_gap_score=-gap_open, extend_gap_score=-gap_extend)
    aligner.substitution_matrix = bio.substitution_matrices.load(matrix)
    y = x if y is None else y
    x_self_scores, y_self_scores = (
        np.array([aligner.score(a, a) for a in side]) for side in (x, y)
    )
    squared = x_self_scores[:, None] + y_self_scores - 2 * apply_pairwise(aligner.score, x, y)
    return np.sqrt(squared.round(9))


def make_walks(count, min_length, max_length, channels=None, seed=0):
    rng = np.random.default_rng(seed)
    shapes = [
        (n, channels) if channels else n for n in rng.integers(min_length, max_length + 1, count)
    ]
    return [rng.normal(size=shape).cumsum(axis=0) for shape in shapes]


def make_words(count, min_length, max_length, letters=AMINO_ACIDS, seed=0):
    """Mutated subsequences of one ancestor, so that good alignments have gaps."""
    rng = np.random.default_rng(seed)
    ancestor, words = rng.choice(list(letters), max_length + max_length // 4), []
    for length in rng.integers(min_length, max_length + 1, count):
        word = ancestor[np.sort(rng.choice(len(ancestor), length, replace=False))]
        words.append(
            "".join(np.where(rng.random(length) < 0.2, rng.choice(list(letters), length), word))
        )
    return words


def make_abundances(count, features, seed=0):
    rng = np.random.default_rng(seed)
    table = rng.poisson(np.exp(rng.normal(size=(count, features)))).astype(float)
    table[:, 0] += 1
    return table


def make_sparse_counts(count, features, seed=0, common_features=20):
    """A CSR table in which the prevalence of feature f is about common_features / f."""
    rng = np.random.default_rng(seed)
    prevalence = np.minimum(0.5, min(common_features, features / 20) / np.arange(1, features + 1))
    columns = np.arange(features).repeat(rng.poisson(count * prevalence))
    rows = np.append(rng.integers(count, size=len(columns)), np.arange(count))
    columns = np.append(columns, np.zeros(count, int))  # no row is empty
    counts = np.ceil(rng.lognormal(1, 1.5, len(rows)))
    return sparse.csr_array((counts, (rows, columns)), (count, features))


def make_tree(tip_count, seed=0):
    """A random binary tree, grown by splitting tips. Its root has a length."""
    rng, parents, tips = np.random.default_rng(seed), [-1], [0]
    for index in rng.integers(np.arange(1, tip_count)).tolist():
        parents += [tips[index]] * 2
        tips[index] = len(parents) - 2
        tips.append(len(parents) - 1)
    names = [f"node{index}" for index in range(len(parents))]
    return Tree(parents, rng.exponential(0.1, len(parents)), names)


def compute_unifrac(metric, counts, tree):
    """From a dense table whose columns follow ``tree.tip_indices``."""
    fractions = np.zeros((len(counts), len(tree.parents)))
    fractions[:, list(tree.tip_indices.values())] = counts / counts.sum(1, dtype=float)[:, None]
    for node in range(len(tree.parents) - 1, 0, -1):
        fractions[:, tree.parents[node]] += fractions[:, node]
    a, b = fractions[:, None], fractions
    if metric == "unweighted_unifrac":
        return ((a > 0) ^ (b > 0)) @ tree.lengths / (((a > 0) | (b > 0)) @ tree.lengths)
    return abs(a - b) @ tree.lengths / ((a + b) @ tree.lengths if "normalized" in metric else 1)
