import functools
import itertools
import json
import math
import subprocess
import sys
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats
from scipy.spatial.distance import cdist

from gpu_pe import DistanceMatrix, InputError, fit_dbrda, read_distances
from gpu_pe.analysis.permanova import permanova
from gpu_pe.analysis.permdisp import permdisp
from gpu_pe.analysis.permutations import PermutationScheme, adjust_holm, compute_p_values
from gpu_pe.arrays import is_on_device, to_host
from gpu_pe.backends import CpuBackend, choose_backend
from gpu_pe.backends.scaling import DistanceScaling
from gpu_pe.sources.streamed import PanelSource
from tests.dispersion_designs import DESIGNS, simulate_rejection_rate
from tests.spaces import (
    BENT,
    K23,
    assert_close,
    compute_commonality,
    compute_minkowski,
    make_cityblock,
    make_cycle,
    make_points,
)
from tests.test_designs import load_vegan

both_tests = pytest.mark.parametrize("test", [permanova, permdisp])


def compute_centroid_squares(distances, labels):
    squares, out = np.asarray(distances, float) ** 2, np.empty(len(labels))
    for group in set(labels):
        members = np.flatnonzero(np.asarray(labels) == group)
        block = squares[np.ix_(members, members)]
        out[members] = block.mean(1) - block.mean() / 2
    return out


def compute_reference_f(test, distances, labels):
    n, groups, squares = len(labels), set(labels), compute_centroid_squares(distances, labels)
    if test is permdisp:
        lengths = np.sqrt(squares.clip(0))
        return stats.f_oneway(*(lengths[np.asarray(labels) == g] for g in groups)).statistic
    total = compute_centroid_squares(distances, [0] * n).sum()
    return (total / squares.sum() - 1) * (n - len(groups)) / (len(groups) - 1)


def compute_residual_squares(distances, labels, strata):
    """The squared distances between residual vectors, from the n x n projections."""
    indicators, blocks = np.eye(labels.max() + 1)[labels], np.eye(strata.max() + 1)[strata]
    identity, sizes = np.eye(len(labels)), indicators.sum(0)[labels]
    if strata.any():
        contrasts = (identity - blocks @ np.linalg.pinv(blocks)) @ indicators
        residualizer = identity - indicators @ np.linalg.pinv(contrasts, 1e-9)
    else:
        residualizer = identity - indicators @ np.linalg.pinv(indicators)
        residualizer *= np.sqrt(sizes / (sizes - 1))[:, None]
    gram = residualizer @ compute_commonality(distances) @ residualizer.T
    squares = gram.diagonal() + gram.diagonal()[:, None] - 2 * gram
    if strata.any():  # add the expected loss, for independent errors of the residual variance
        model = np.hstack([blocks, indicators])
        projection = identity - model @ np.linalg.pinv(model, 1e-9)
        variance = np.vdot(projection, compute_commonality(distances)) / projection.trace()
        squares += variance * (2 - cdist(residualizer, residualizer, "sqeuclidean"))
    return np.where(labels == labels[:, None], np.asarray(distances, float) ** 2, squares)


def compute_jackknife_f(squares, labels):
    """The F of the pseudo-values of each group's variance, by deleting one object at a time."""

    def compute_variance(block):
        return block.sum() / (2 * len(block) * (len(block) - 1))

    samples = []
    for group in set(labels):
        block = squares[np.ix_(labels == group, labels == group)]
        size, variance = len(block), compute_variance(block)
        reduced = [np.delete(np.delete(block, i, 0), i, 1) for i in range(size)]
        variances = [compute_variance(part) if size > 2 else variance for part in reduced]
        samples.append(size * variance - (size - 1) * np.array(variances))
    return stats.f_oneway(*samples).statistic


def compute_permutation_statistics(test, distances, labels, strata, permutations):
    """The statistic that ranks the observed labels, and an array of it for ``permutations``."""
    if test is permanova:
        statistic = functools.partial(compute_reference_f, test, distances)
    else:
        squares = compute_residual_squares(distances, labels, strata)
        statistic = functools.partial(compute_jackknife_f, squares)
    return statistic(labels), np.array([statistic(row) for row in permutations])


def shuffle_labels_on(backend, labels, strata, count, key=7, first=0):
    compute_backend, order = choose_backend(backend), np.argsort(strata, kind="stable")
    starts = np.searchsorted(strata[order], strata[order])
    design = [compute_backend.asarray(part, np.int32) for part in (labels, order, starts)]
    return to_host(compute_backend.shuffle_labels(*design, key, first, count))


def draw_permutations(labels, strata, count, seed=0):
    key = int(np.random.SeedSequence(seed).generate_state(1, np.uint64)[0])
    return shuffle_labels_on("cpu", labels, strata, count, key).T


@pytest.mark.parametrize("name", ["dune_bray", "varespec_bray", "moving_pictures", "hapmap"])
def test_statistics_equal_vegans(backend, data, name):
    vegan = json.loads((data / "reference" / f"{name}.json").read_text())
    matrix = read_distances(data / vegan["matrix"])
    location = permanova(matrix, vegan["groups"], 0, backend=backend)
    adonis, betadisper = vegan["adonis2"], vegan["betadisper_centroid"]
    actual = location.statistic, location.r_squared, location.between, location.within
    expected = [adonis[key] for key in ("pseudo_F", "R2", "SS_between", "SS_within")]
    assert actual == pytest.approx(expected, rel=1e-11)
    assert list(location.degrees_of_freedom) == adonis["df"]
    spread = permdisp(matrix, vegan["groups"], 0, backend=backend)
    assert spread.statistic == pytest.approx(betadisper["F"], rel=1e-9)
    assert_close(np.sqrt(spread.squared_distances), betadisper["distances"], 1e-11)
    means = dict(zip(spread.groups, spread.dispersions, strict=True))
    assert means == pytest.approx(betadisper["group_mean_distance"])
    assert math.isnan(spread.p_value)


def test_closed_forms(backend):
    groups = list("aabbbb")
    assert permanova(make_cycle(6), groups, 0, backend=backend).statistic == pytest.approx(32 / 11)
    assert permdisp(make_cycle(6), groups, 0, backend=backend).statistic == pytest.approx(4 / 3)
    assert permanova(K23, list("aabbb"), 0, backend=backend).statistic == pytest.approx(-4 / 5)


def test_negative_squared_distances_are_counted_and_kept(backend):
    distances = np.full((6, 6), 5.0)
    distances[:3, :3], distances[3:, 3:] = BENT, 0.1 * np.array([[0, 1, 2], [1, 0, 1], [2, 1, 0]])
    result = permdisp(distances.astype(np.float32), list("aaabbb"), 0, backend=backend)
    assert_close(result.squared_distances, [19 / 9, -5 / 9, 19 / 9, 0.01, 0, 0.01], 1e-7)
    assert result.n_negative == 1
    assert result.dispersions == pytest.approx((2 * 19**0.5 / 9, 0.2 / 3))


def test_float32_sums_do_not_accumulate_rounding_error():
    distances = np.ones((6000, 6000), np.float32)
    np.fill_diagonal(distances, 0)
    result = permanova(distances, np.arange(6000) % 2, 15)
    assert result.between + result.within == pytest.approx(2999.5, rel=1e-13)
    assert (result.statistic, result.p_value) == (pytest.approx(1), 1)


@both_tests
@pytest.mark.parametrize(("n", "count"), [(31, 3), (70, 30), (437, 5)])
@pytest.mark.parametrize("blocks", [1, 4])
def test_p_values_count_the_same_permutations_as_a_plain_loop(backend, test, n, count, blocks):
    if backend == "cuda" and n > 100:
        n = 131
    distances, random = make_cityblock(n).astype(np.float32), np.random.default_rng(n)
    labels, strata = random.permutation(n) % count, random.integers(blocks, size=n)
    result = test(distances, labels, 39, strata=strata, seed=3, backend=backend)
    rows = draw_permutations(labels, strata, 39, 3)
    observed, permuted = compute_permutation_statistics(test, distances, labels, strata, rows)
    assert result.statistic == pytest.approx(compute_reference_f(test, distances, labels), rel=1e-7)
    assert result.p_value == (1 + (permuted >= observed).sum()) / 40
    assert result.backend == backend


@both_tests
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("unit", [0.1, 7e-9])
def test_ties_count_despite_rounding(backend, test, dtype, unit):
    labels = np.array([0, 0, 1, 0, 1, 1, 1, 0])
    line = abs(np.subtract.outer(np.arange(8), np.arange(8)))
    rows = draw_permutations(labels, 0 * labels, 199)
    observed, permuted = compute_permutation_statistics(test, line, labels, 0 * labels, rows)
    assert np.isclose(permuted, observed, 1e-6).any()
    result = test((line * unit).astype(dtype), labels, 199, backend=backend)
    assert result.p_value == (1 + (permuted >= observed * (1 - 1e-6)).sum()) / 200


@both_tests
def test_p_values_approach_those_of_all_permutations(test):
    distances, labels = make_cityblock(8), np.arange(8) // 5
    labellings = [np.isin(range(8), chosen) for chosen in itertools.combinations(range(8), 3)]
    observed, permuted = compute_permutation_statistics(
        test, distances, labels, 0 * labels, labellings
    )
    exact = np.mean(permuted >= observed - 1e-9)
    assert test(distances, labels, 20_000).p_value == pytest.approx(exact, abs=0.012)


@pytest.mark.parametrize("index", [1, 3, 6, 12, 16])
def test_permdisp_controls_the_type_i_error_rate(index):
    assert 0.015 < simulate_rejection_rate(DESIGNS[index], 300) < 0.09


@pytest.mark.parametrize("index", [3, 10])
def test_permdisp_about_medians_controls_the_type_i_error_rate(index):
    assert 0.015 < simulate_rejection_rate(DESIGNS[index], 200, "median") < 0.09


@pytest.mark.parametrize("index", [19, 20])
def test_permdisp_detects_unequal_dispersion_of_separated_groups(index):
    assert simulate_rejection_rate(DESIGNS[index], 100) > 0.8


@pytest.mark.parametrize("strata", [None, np.arange(30) % 4])
def test_permdisp_ignores_the_locations_of_the_groups(backend, strata):
    points, labels = make_points(30), np.arange(30) // 12
    p_values = {
        permdisp(compute_minkowski(x, p=2), labels, 99, strata=strata, backend=backend).p_value
        for x in (points, points + 1000 * labels[:, None])
    }
    assert len(p_values) == 1


def test_permdisp_excludes_groups_of_one_from_the_p_value(backend):
    labels = np.array([0] * 9 + [1] * 12 + [2])
    distances, is_singleton = make_cityblock(22), labels == 2
    result = permdisp(distances, labels, 99, pairwise=True, backend=backend)
    rows = draw_permutations(labels, 1 - is_singleton, 99)[:, :21]
    observed, permuted = compute_permutation_statistics(
        permdisp, distances[:21, :21], labels[:21], 0 * labels[:21], rows
    )
    assert result.p_value == (1 + (permuted >= observed).sum()) / 100
    assert result.statistic == pytest.approx(compute_reference_f(permdisp, distances, labels))
    assert result.excluded_groups == (2,)
    assert [math.isnan(pair.p_value) for pair in result.pairwise] == [False, True, True]


@pytest.mark.parametrize("bound", [1e-9, 0.01, 100])
@pytest.mark.parametrize("unit", [1, 0.1])
def test_an_estimate_within_its_bound_changes_no_result(monkeypatch, bound, unit):
    distances, labels = (make_cycle(24) * unit).astype(np.float32), np.arange(24) // 2 % 3
    expected, random = permanova(distances, labels, 2500), np.random.default_rng(0)
    compute_totals, exact_counts = CpuBackend.compute_within_totals, []

    def estimate(backend, values, batch, sizes, scaling, max_square, top):
        assert max_square == scaling.compute_squares(values).max()
        sums = compute_totals(backend, values, batch, 1 / sizes, scaling, top)
        return sums + random.choice([-bound, bound], len(sums)), bound

    def count_exact_columns(backend, values, batch, *arguments):
        exact_counts.append(batch.shape[1])
        return compute_totals(backend, values, batch, *arguments)

    monkeypatch.setattr(CpuBackend, "has_fast_quadratic_forms", lambda *_: True)
    monkeypatch.setattr(CpuBackend, "estimate_quadratic_forms", estimate)
    monkeypatch.setattr(CpuBackend, "compute_within_totals", count_exact_columns)
    result = permanova(distances, labels, 2500, backend="cpu")
    assert result.p_value == expected.p_value
    assert result.statistic == pytest.approx(expected.statistic, rel=1e-12)
    assert (sum(exact_counts) < 1250) == (bound < 100)


def test_permanova_reads_the_matrix_once_for_each_batch(monkeypatch):
    compute_totals, batch_sizes = CpuBackend.compute_within_totals, []

    def record_batch(backend, values, batch, *arguments):
        batch_sizes.append(batch.shape[1])
        return compute_totals(backend, values, batch, *arguments)

    monkeypatch.setattr(CpuBackend, "compute_within_totals", record_batch)
    permanova(make_cityblock(20), np.arange(20) % 3, 999, backend="cpu")
    assert batch_sizes == [1000]


def compute_median_squares(points, labels):
    """By a general minimizer, on Euclidean coordinates."""
    out = np.empty(len(labels))
    for group in set(labels):
        members = points[labels == group]
        median = optimize.minimize(
            lambda center, members=members: np.linalg.norm(members - center, axis=1).sum(),
            members.mean(0),
            tol=1e-10,
        ).x
        out[labels == group] = ((members - median) ** 2).sum(1)
    return out


def test_medians_are_found_on_each_sign_of_axes(backend):
    distances, labels = make_cityblock(27), np.arange(27) % 3
    values, vectors = np.linalg.eigh(compute_commonality(distances))
    positive, negative = (
        compute_median_squares((vectors * abs(values) ** 0.5)[:, sign * values > 1e-9], labels)
        for sign in (1, -1)
    )
    result = permdisp(distances, labels, 0, center="median", backend=backend)
    assert_close(result.squared_distances, positive - negative, 1e-5)
    lengths = np.sqrt((positive - negative).clip(0))
    expected = stats.f_oneway(*(lengths[labels == group] for group in range(3))).statistic
    assert result.statistic == pytest.approx(expected, rel=1e-4)


def test_medians_on_a_line_and_at_an_object():
    x = np.array([0, 1, 3, 10, 20, 21, 29.0])
    result = permdisp(abs(x[:, None] - x), list("aaaabbb"), center="median")
    assert_close(result.squared_distances, [4, 1, 1, 64, 1, 0, 64], 1e-12)
    points = np.array([[0, 0], [3, 1], [-2, 1], [9, 9], [9, 7], [5, 5]])  # an angle above 120°
    result = permdisp(cdist(points, points), list("aaabbc"), center="median", pairwise=True)
    assert_close(result.squared_distances, [0, 10, 5, 1, 1, 0], 1e-5)
    assert [math.isnan(pair.p_value) for pair in result.pairwise] == [False, True, True]
    with pytest.raises(InputError, match="center must be"):
        permdisp(cdist(points, points), list("aaabbc"), center="mean")


def test_the_median_p_value_permutes_corrected_residuals(backend):
    random, labels = np.random.default_rng(0), np.repeat([0, 1], [8, 12])
    points = random.normal(size=(20, 6)) + 20 * labels[:, None]
    permutations = random.permuted(np.tile(np.arange(20), (19, 1)), axis=1)
    corrections = np.sqrt([8 / 7, 12 / 11])
    means = np.array([points[labels == group].mean(0) for group in (0, 1)])
    residuals = (points - means[labels]) * corrections[labels, None]

    def compute_f(points):
        lengths = compute_median_squares(points, labels) ** 0.5 * corrections[labels]
        return stats.f_oneway(lengths[:8], lengths[8:]).statistic

    count = (np.array([compute_f(residuals[p]) for p in permutations]) >= compute_f(points)).sum()
    result = permdisp(cdist(points, points), labels, permutations, center="median", backend=backend)
    assert 0 < count < 19
    assert result.p_value == (count + 1) / 20


@pytest.mark.parametrize("name", ["dune", "varespec"])
def test_medians_match_vegan(data, name):
    distances, frame, _, cases = load_vegan(data, name, "betadisper")
    for case in cases:
        if case["type"] == "median" and not case["bias_adjust"]:
            result = permdisp(distances, frame[case["column"]], 0, center="median")
            assert result.statistic == pytest.approx(case["F"], rel=1e-4)
            assert_close(result.squared_distances.clip(0) ** 0.5, case["distances"], 1e-4)


def test_the_engine_tests_several_terms_in_any_batch_size():
    def get_first_labels(batch):
        return batch[:2].astype(float), np.zeros((2, batch.shape[1]))

    labels, strata = np.array([3, 1, 0, 2, 4]), np.zeros(5, int)
    expected = (1 + (draw_permutations(labels, strata, 50)[:, :2] >= labels[:2]).sum(0)) / 51
    for batch_size, estimate in itertools.product((2, 8, 99), (None, get_first_labels)):
        batches = PermutationScheme(50, 0, batch_size).iterate_batches(CpuBackend(), labels, strata)
        p_values = compute_p_values(batches, get_first_labels, lambda count: None, estimate)
        assert p_values.tolist() == expected.tolist()


def test_stratification_detects_an_effect_far_below_the_block_effect():
    subjects, treated = np.repeat(np.arange(12), 2), np.tile([0, 1], 12)
    distances = compute_minkowski((1e3 * subjects + treated)[:, None])
    assert permanova(distances, treated).p_value > 0.9
    assert permanova(distances, treated, strata=subjects).p_value < 0.005


def test_groups_far_apart_in_float32_do_not_tie_every_permutation(backend):
    groups = np.arange(40) // 10
    x = np.random.default_rng(0).normal(size=40) + 3 * (groups % 2) + 5000 * (groups // 2)
    distances = abs(x[:, None] - x).astype(np.float32)
    assert permanova(distances, groups, 99, strata=groups // 2, backend=backend).p_value == 0.01


@both_tests
def test_pairwise_tests_are_those_of_each_two_groups_alone(backend, test):
    labels, strata = np.array(list("abc" * 8 + "de")), np.arange(26) // 13
    distances = compute_minkowski(
        make_points(26) * np.where(labels == "a", 4, 1)[:, None] + (labels == "b")[:, None]
    )
    pairs = test(distances, labels, 19, strata=strata, pairwise=True, backend=backend).pairwise
    assert [pair.groups for pair in pairs] == list(itertools.combinations("abcde", 2))
    for pair in pairs[:-1]:
        indices = np.flatnonzero(np.isin(labels, pair.groups))
        standalone = test(
            distances[np.ix_(indices, indices)],
            labels[indices],
            19,
            strata=strata[indices],
            pairwise=True,
        )
        np.testing.assert_equal((pair.n, pair.p_value), (len(indices), standalone.p_value))
        assert pair.statistic == pytest.approx(standalone.statistic)
        np.testing.assert_equal(standalone.pairwise[0].adjusted_p_value, standalone.p_value)
    assert math.isnan(pairs[-1].adjusted_p_value)
    adjusted = adjust_holm(np.array([pair.p_value for pair in pairs[:-1]]))
    np.testing.assert_equal([pair.adjusted_p_value for pair in pairs[:-1]], adjusted)


@both_tests
@pytest.mark.parametrize("memory", ["10MB", "300kB"])
def test_a_memory_budget_changes_nothing(backend, test, memory, tmp_path):
    np.save(tmp_path / "d.npy", make_cityblock(200))
    distances, labels = np.load(tmp_path / "d.npy", "r"), np.arange(200) % 3
    expected = test(np.array(distances), labels, 39, pairwise=True)
    result = test(distances, labels, 39, pairwise=True, memory=memory, backend=backend)
    for actual, reference in zip(
        (result, *result.pairwise), (expected, *expected.pairwise), strict=True
    ):
        assert actual.p_value == reference.p_value
        assert actual.statistic == pytest.approx(reference.statistic, rel=1e-9)


LABELS = np.arange(90) % 3
FRAME = {"group": LABELS.astype(str), "x": np.sin(np.arange(90))}
# A test, and its passes over the whole matrix: one to validate it, and one for each batch.
SHARING_TESTS = {
    "observed": (functools.partial(permanova, groups=LABELS, permutations=0), 1),
    "pairwise": (functools.partial(permanova, groups=LABELS, permutations=0, pairwise=True), 1),
    "subjects": (
        functools.partial(permanova, groups=LABELS, permutations=0, subjects=np.arange(90) % 9),
        1,
    ),
    "permdisp": (functools.partial(permdisp, groups=LABELS, permutations=9), 2),
    "strata": (  # one more pass sums the strata
        functools.partial(permdisp, groups=LABELS, permutations=9, strata=np.arange(90) // 50),
        3,
    ),
    "formula": (functools.partial(permanova, formula="x + group", data=FRAME, permutations=0), 1),
    "dbrda": (
        functools.partial(
            fit_dbrda, formula="group", data=FRAME, condition="x", n_unconstrained=0, permutations=1
        ),
        2,
    ),
}


@pytest.mark.parametrize("name", SHARING_TESTS)
@pytest.mark.parametrize("dtype", [">f4", ">f8"])  # the byte order forces a conversion by panels
def test_validation_shares_its_pass_with_the_first_product(backend, monkeypatch, name, dtype):
    (test, pass_count), shapes = SHARING_TESTS[name], []
    distances = make_cityblock(90).astype(dtype)
    with monkeypatch.context() as patch:
        patch.setattr("gpu_pe.analysis.groups.MAX_SHARED_COLUMNS", 0)
        patch.setattr("gpu_pe.analysis.models.MAX_SHARED_COLUMNS", 0)
        expected = test(distances, backend="cpu")
    iterate_panels = PanelSource.iterate_panels

    def record_pass(source, *args):
        shapes.append(source.shape)
        return iterate_panels(source, *args)

    monkeypatch.setattr(PanelSource, "iterate_panels", record_pass)
    # The budget holds the job's workspace, but not the matrix beside it.
    memory = "64kB" if dtype == ">f8" or name in ("permdisp", "strata") else "32kB"
    result = test(distances, memory=memory, backend=backend)
    assert [shape for shape in shapes if shape != (3, 90)] == [(90, 90)] * pass_count
    np.testing.assert_equal(result.p_value, expected.p_value)
    assert result.statistic == pytest.approx(expected.statistic, rel=1e-11)


@pytest.mark.parametrize("name", ["observed", "permdisp", "dbrda"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -1, 99, 1e300])
def test_the_shared_pass_raises_the_error_of_validation(name, value):
    distances = make_cityblock(90).astype(">f8")
    distances[57, 3] = value
    with pytest.raises(InputError) as expected:
        permanova(distances, LABELS, 9, memory="100kB", backend="cpu")
    with pytest.raises(InputError) as actual:
        SHARING_TESTS[name][0](distances, memory="100kB", backend="cpu")
    assert str(actual.value) == str(expected.value)


@both_tests
def test_distant_groups_keep_the_digits_of_their_dispersions(test):
    x = np.sin(np.arange(90)) * (1 + LABELS) + 1e6 * LABELS
    distances = abs(x[:, None] - x)
    expected = compute_reference_f(test, distances, LABELS)
    assert test(distances, LABELS, 0).statistic == pytest.approx(expected, rel=1e-11)


def test_holm():
    adjusted = adjust_holm(np.array([0.01, 0.04, 0.03, 0.005, 0.7, 0.6]))
    assert_close(adjusted, [0.05, 0.12, 0.12, 0.03, 1, 1], 1e-15)


def test_zero_variation():
    two_points, groups = np.kron(1 - np.eye(2), np.ones((3, 3))), list("aaabbb")
    separated = permanova(two_points, groups)
    assert (separated.statistic, separated.r_squared) == (math.inf, 1)
    assert separated.p_value == pytest.approx(0.1, abs=0.03)
    for distances in two_points, 0.3 * (1 - np.eye(6)):
        equal = permdisp(distances, groups)
        assert (equal.statistic, equal.p_value, equal.n_negative) == (0, 1, 0)
    pairs_only = permdisp(make_cityblock(6), list("aabbcc"))
    assert (pairs_only.statistic, pairs_only.p_value) == (math.inf, 1)


def test_shuffles_are_uniform_and_stay_within_strata():
    strata = np.array([0, 1, 0, 0, 1, 0, 2])
    columns = shuffle_labels_on("cpu", np.arange(7), strata, 24_000).T
    assert (strata[columns] == strata).all()
    counts = np.unique(columns, axis=0, return_counts=True)[1]
    assert len(counts) == 24 * 2
    assert stats.chisquare(counts).pvalue > 0.001


def test_every_kernel_draws_the_same_permutations(backend, monkeypatch):
    labels, strata = np.arange(77), np.arange(77) % 3
    expected = shuffle_labels_on("cpu", labels, strata, 45, key=2**64 - 5)[:, 5:]
    assert (shuffle_labels_on(backend, labels, strata, 40, 2**64 - 5, first=5) == expected).all()
    limit = {"cpu": "MAX_SQUARED_COPY_ENTRIES", "cuda": "STAGED_OBJECTS"}[backend]
    monkeypatch.setattr(f"gpu_pe.backends.{backend}.permutations.{limit}", 0)
    assert (shuffle_labels_on(backend, labels, strata, 40, 2**64 - 5, first=5) == expected).all()


@pytest.mark.parametrize("use_alternative_kernel", [False, True])
@pytest.mark.parametrize(("dtype", "squared"), [(np.float32, False), (np.float64, True)])
def test_sums_within_groups_of_a_panel(
    backend, use_alternative_kernel, dtype, squared, monkeypatch
):
    n, count = (101, 131) if backend == "cuda" else (433, 21)
    if use_alternative_kernel:
        name, value = {"cpu": ("MAX_SQUARED_COPY_ENTRIES", 0), "cuda": ("FAST_AT_FLOAT64", ())}[
            backend
        ]
        monkeypatch.setattr(f"gpu_pe.backends.{backend}.permutations.{name}", value)
    compute_backend, values, scaling = (
        choose_backend(backend),
        make_cityblock(n).astype(dtype),
        DistanceScaling(squared, 1 / 32),
    )
    labels = np.random.default_rng(0).integers(5, size=(n, count), dtype=np.int32)
    squares, is_same, weights = (
        scaling.compute_squares(values),
        labels[:, None] == labels,
        1 / np.arange(1, 6),
    )
    panel = compute_backend.asarray(values)[19:], compute_backend.asarray(labels)
    expected = np.einsum("ij,ijc->ic", squares, is_same)
    assert_close(compute_backend.compute_within_sums(*panel, scaling, 19), expected[19:], 1e-14)
    expected = np.einsum("ij,ijc->ic", np.triu(squares, 1), is_same) * weights[labels]
    totals = compute_backend.compute_within_totals(
        *panel, compute_backend.asarray(weights), scaling, 19
    )
    assert_close(totals, expected[19:].sum(0), 1e-14)


@both_tests
def test_memory_does_not_grow_with_permutations(test, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # the peak depends on how threads overlap
    distances, peaks = make_cityblock(60), []
    for permutations in 3000, 30_000:
        tracemalloc.start()
        test(distances, np.arange(60) % 3, permutations)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.1 * peaks[0]


@pytest.mark.cuda
@pytest.mark.parametrize("memory", [None, "300kB"])
def test_the_tensor_core_estimate_gives_the_float64_p_value(monkeypatch, memory):
    monkeypatch.setattr("gpu_pe.backends.cuda.permutations.MIN_ESTIMATED_OBJECTS", 0)
    distances, labels = make_cityblock(150).astype(np.float32), np.arange(150) % 7 % 3
    expected = permanova(distances, labels, 39, backend="cpu")
    result = permanova(distances, labels, 39, backend="cuda", memory=memory)
    assert result.p_value == expected.p_value
    assert result.statistic == pytest.approx(expected.statistic, rel=1e-9)


@pytest.mark.cuda
def test_device_input():
    import cupy

    distances, labels = make_cityblock(20), np.arange(20) % 3
    result = permdisp(cupy.asarray(distances), cupy.asarray(labels), 19)
    assert is_on_device(result.squared_distances)
    assert result.p_value == permdisp(distances, labels, 19).p_value


def test_labels_with_ids_are_joined_by_them():
    distances, labels = make_cityblock(9), list("aabbbcccc")
    expected = permanova(distances, labels)
    for ids in [f"s{i}" for i in range(9)], list(range(9, 0, -1)), list(range(8, -1, -1)):
        matrix = DistanceMatrix(distances, tuple(map(str, ids)))
        series = pd.Series(labels, ids).iloc[::-1]
        for groups in series, series.astype("category"), series.to_dict() | {"spare": None}:
            result = permanova(matrix, groups)
            assert (result.statistic, result.p_value) == (expected.statistic, expected.p_value)
    assert (result.groups, result.sizes, result.ids) == (("a", "b", "c"), (2, 3, 4), matrix.ids)


def test_labels_without_ids_are_joined_by_position_unless_ambiguous():
    distances, groups = make_cityblock(9), pd.Series(list("aabbbcccc"))
    expected = permanova(distances, groups.to_numpy(), 0).statistic
    with pytest.raises(ValueError, match="0 to 8 in another order"):
        permanova(distances, groups[::-1], 0)
    for labels in groups.set_axis(range(5, 14)), pd.Index(groups):
        assert permanova(distances, labels, 0).statistic == pytest.approx(expected)


@both_tests
@pytest.mark.parametrize(
    ("groups", "options", "message"),
    [
        (list("aaaa"), {}, "two groups or more, but every object is in 'a'"),
        (list("abcd"), {}, "a group of its own"),
        (list("aab"), {}, "each of 4 objects, not 3"),
        ("aabb", {}, "but it is a str"),
        (np.zeros((4, 2)), {}, r"shape \(4, 2\)"),
        (["a", "a", " ", None], {}, "no label for 2 of 4 objects: 'y', 'z'"),
        (np.array([1, 1, 2, np.nan]), {}, "no label for 1 of 4 objects: 'z'"),
        (pd.Series([1, 1, 2, None], dtype="Int64"), {}, "no label for 1"),
        ([1, 1, "1", "1"], {}, "mixes labels"),
        ({"w": 1, "x": 1, "y": 2}, {}, "missing from groups: 'z'"),
        (pd.Series([1, 1, 2, 2, 2], list("wxyzw")), {}, "'w' is repeated"),
        (list("aabb"), {"strata": [1, 1, 2, 3]}, "every stratum lies within one group"),
        (list("aabb"), {"strata": [1, 2, 1, None]}, "strata has no label"),
        (list("aabb"), {"permutations": -1}, "permutations must be"),
        (list("aabb"), {"permutations": 9.5}, "permutations must be"),
        (list("aabb"), {"seed": None}, "seed must be"),
    ],
)
def test_bad_input(test, groups, options, message):
    with pytest.raises(InputError, match=message):
        test(DistanceMatrix(make_cycle(4), tuple("wxyz")), groups, **options)


def test_designs_that_cannot_be_tested():
    with pytest.raises(InputError, match="every distance is zero"):
        permanova(np.zeros((4, 4)), list("aabb"))
    with pytest.raises(InputError, match="201 groups make 20,100 pairs"):
        permanova(make_cycle(402), np.arange(402) // 2, pairwise=True)


def test_small_jobs_load_no_compiler():
    script = (
        "import sys, numpy as np; from gpu_pe.analysis import kmeans, permanova, permdisp;"
        "from gpu_pe.backends import BackendRequest; b = BackendRequest('cpu', is_one_shot=True);"
        "x = np.arange(200); d = abs(x[:, None] - x); permanova.permanova(d, x % 4, backend=b);"
        "permdisp.permdisp(d, x % 4, backend=b); kmeans.kmeans(d, 3, backend=b);"
        "sys.exit('numba' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_row_numbers_joined_by_position_give_a_warning():
    distances = DistanceMatrix(make_cityblock(4), tuple("abcd"))
    with pytest.warns(UserWarning, match="only row numbers"):
        permanova(distances, pd.Series([0, 0, 1, 1]))
