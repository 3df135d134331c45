"""Every statistic on small integer matrices, against exact rational arithmetic.

The references use neither LAPACK nor any code of the package. Eigenvalues and the Cailliez constant
are bisected, with inertia counts on matrices of fractions.
"""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest

import gpu_pe
from tests.spaces import assert_close

# The upper triangles, row by row, and each object's group.
MATRICES = {
    "metric": ([3, 4, 7, 6, 9, 8, 5, 4, 7, 6, 9, 9, 4, 7, 6, 5, 4, 9, 7, 4, 5], "aaabbbb"),
    "non_metric": ([1, 6, 5, 9, 4, 8, 2, 7, 3, 9, 6, 8, 5, 7, 2, 4, 9, 3, 1, 8, 6], "aaabbcc"),
}


@pytest.fixture(params=MATRICES)
def case(request):
    upper, groups = MATRICES[request.param]
    distances = np.zeros((len(groups),) * 2, int)
    distances[np.triu_indices(len(groups), 1)] = upper
    return distances + distances.T, np.array(list(groups))


def center_exactly(squares):
    """The commonality about the centroid, as fractions."""
    squares = squares.astype(object) * Fraction(1)
    means = squares.sum(1) / len(squares)
    return (means + means[:, None] - squares - means.sum() / len(squares)) / 2


def count_eigenvalues_below(matrix, limit):
    """The negative pivots of Gaussian elimination, by Sylvester's law of inertia."""
    matrix, count = matrix - limit * np.eye(len(matrix), dtype=object), 0
    while len(matrix):
        count += matrix[0, 0] < 0
        matrix = matrix[1:, 1:] - np.outer(matrix[0, 1:], matrix[0, 1:]) / matrix[0, 0]
    return count


def bisect_threshold(predicate, low, high):
    """The value in [low, high] above which ``predicate`` holds."""
    low, high = Fraction(low), Fraction(high)
    for _ in range(52):
        middle = (low + high) / 2
        low, high = (low, middle) if predicate(middle) else (middle, high)
    return float(high)


def compute_exact_eigenvalues(distances):
    """The nonzero ones, ascending."""
    matrix = center_exactly(distances**2)
    values = [
        bisect_threshold(lambda x, k=k: count_eigenvalues_below(matrix, x) > k, -211, 307)
        for k in range(len(matrix))
    ]
    return np.array([value for value in values if abs(value) > 1e-9])


def compute_centroid_squares(distances, groups):
    """Each object's squared distance to its centroid: the diagonal of its group's commonality."""
    squares = np.empty(len(groups), object)
    for group in set(groups):
        members = np.flatnonzero(groups == group)
        squares[members] = center_exactly(distances[np.ix_(members, members)] ** 2).diagonal()
    return squares


def compute_f(total, within, groups):
    count = len(set(groups))
    return (total - within) / (count - 1) / (within / (len(groups) - count))


def test_eigenvalues_signature_and_negative_fraction(backend, case):
    distances, expected = case[0], compute_exact_eigenvalues(case[0])
    assert_close(
        np.sort(gpu_pe.embed(distances, None, backend=backend).eigenvalues), expected, 1e-12
    )
    signature = gpu_pe.signature(distances, backend=backend)
    assert (signature.positive, signature.negative) == ((expected > 0).sum(), (expected < 0).sum())
    assert signature.negative > 0
    fraction = -expected[expected < 0].sum() / abs(expected).sum()
    diagnosis = gpu_pe.diagnose(distances, backend=backend)
    assert diagnosis.negative_fraction == pytest.approx((fraction, fraction), rel=1e-11)


def test_the_lingoes_constant(backend, case):
    correction = gpu_pe.embed(case[0], correction="lingoes", backend=backend).correction
    assert correction.constant == pytest.approx(-compute_exact_eigenvalues(case[0])[0], rel=1e-10)


def test_the_cailliez_constant(backend, case):
    distances = case[0].astype(object)

    def is_euclidean(constant):
        shifted = distances + constant * (1 - np.eye(len(distances), dtype=object))
        return not count_eigenvalues_below(center_exactly(shifted**2)[1:, 1:], 0)

    correction = gpu_pe.embed(case[0], correction="cailliez", backend=backend).correction
    assert correction.constant == pytest.approx(bisect_threshold(is_euclidean, 0, 101), rel=1e-8)


def test_permanova(backend, case):
    distances, groups = case
    total = center_exactly(distances**2).trace()
    within = compute_centroid_squares(distances, groups).sum()
    result = gpu_pe.permanova(distances, groups, 0, backend=backend)
    expected = compute_f(total, within, groups), 1 - within / total, total - within, within
    actual = result.statistic, result.r_squared, result.between, result.within
    assert actual == pytest.approx([float(value) for value in expected], rel=1e-12)


def test_the_p_value_of_permanova_approaches_that_of_all_labellings(case):
    distances, groups = case
    within = compute_centroid_squares(distances, groups).sum()
    labellings = map(np.array, set(itertools.permutations(groups)))
    exact = np.mean([compute_centroid_squares(distances, x).sum() <= within for x in labellings])
    assert gpu_pe.permanova(distances, groups, 20_000).p_value == pytest.approx(exact, abs=0.012)


def test_permdisp(backend, case):
    distances, groups = case
    squares = compute_centroid_squares(distances, groups)
    lengths = np.array([math.sqrt(max(square, 0)) for square in squares])
    within = sum(lengths[groups == group].var() * (groups == group).sum() for group in set(groups))
    result = gpu_pe.permdisp(distances, groups, 0, backend=backend)
    assert_close(result.squared_distances, squares.astype(float), 1e-13)
    assert result.n_negative == (squares < 0).sum()
    expected = compute_f(lengths.var() * len(lengths), within, groups)
    assert result.statistic == pytest.approx(expected, rel=1e-11)
