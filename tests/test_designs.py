"""Formulas, permutation schemes and dbRDA, against n x n projections and vegan's values."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist

from gpu_pe import DistanceMatrix, InputError, read_distances
from gpu_pe.analysis.dbrda import fit_dbrda
from gpu_pe.analysis.formula import parse_formula
from gpu_pe.analysis.permanova import permanova
from gpu_pe.analysis.permdisp import permdisp
from gpu_pe.analysis.permutations import PermutationScheme
from gpu_pe.analysis.squares import SquaredDistances
from gpu_pe.arrays import to_host
from gpu_pe.backends import CpuBackend
from gpu_pe.sources.input import Input, Job
from tests.conftest import skip_if_emulated
from tests.spaces import assert_close, make_cycle


def make_study(n=31, seed=0):
    """Chebyshev distances, and columns with weak effects."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "x": random.normal(size=n),
            "a": random.permutation(np.array(list("pqr"))[np.arange(n) % 3]),
            "b": random.permutation(np.arange(n) % 2 == 0),
        }
    )
    points = random.normal(size=(n, 6))
    points[:, 0] += 0.3 * frame.x
    return cdist(points, points, "chebyshev"), frame


def draw_permutations(n, count=39):
    return np.random.default_rng(1).permuted(np.tile(np.arange(n), (count, 1)), axis=1)


def center_squares(distances):
    centering = np.eye(len(distances)) - 1 / len(distances)
    return centering @ np.asarray(distances, float) ** 2 @ centering / -2


def build_projection(n, *blocks):
    design = np.column_stack([np.ones(n), *blocks])
    return design @ np.linalg.pinv(design, 1e-10)


def build_blocks(frame):
    """The columns of ``x + a * b``."""
    a, b = pd.get_dummies(frame.a).to_numpy(float), frame[["b"]].to_numpy(float)
    return [frame[["x"]].to_numpy(), a, b, a * b]


def compute_reference(matrix, blocks, by="terms", conditions=()):
    """Each term's degrees of freedom, sum of squares and F."""
    n, rows = len(matrix), []
    full = build_projection(n, *conditions, *blocks)
    variance = np.vdot(np.eye(n) - full, matrix) / (n - np.trace(full))
    for i in range(len(blocks)):
        larger = full if by == "margin" else build_projection(n, *conditions, *blocks[: i + 1])
        others = blocks[:i] + (blocks[i + 1 :] if by == "margin" else [])
        term = larger - build_projection(n, *conditions, *others)
        df, sum_of_squares = round(np.trace(term)), np.vdot(term, matrix)
        rows.append((df, sum_of_squares, sum_of_squares / df / variance))
    return np.array(rows)


def assert_table_matches(table, matrix, blocks, indices, by="terms", conditions=()):
    """``indices`` holds the design's rows under each permutation."""
    expected, table = compute_reference(matrix, blocks, by, conditions), table.iloc[:-2]
    np.testing.assert_allclose(
        table[["degrees_of_freedom", "sum_of_squares", "statistic"]], expected, 1e-9
    )
    permuted = [compute_reference(matrix, [x[p] for x in blocks], by, conditions) for p in indices]
    counts = (np.array(permuted)[:, :, 2] >= expected[:, 2] - 1e-9).sum(0)
    assert table.p_value.tolist() == ((counts + 1) / (len(indices) + 1)).tolist()


@pytest.mark.parametrize("min_estimated", [0, 1000])
@pytest.mark.parametrize(("dtype", "memory"), [("float64", None), ("float32", "200kB")])
def test_terms_match_projections(backend, monkeypatch, min_estimated, dtype, memory):
    monkeypatch.setattr("gpu_pe.analysis.linear_model.MIN_ESTIMATED_OBJECTS", min_estimated)
    monkeypatch.setattr("gpu_pe.analysis.squares._MAX_BAND_ROWS", {backend: 12})
    (distances, frame), permutations = make_study(), draw_permutations(31)
    distances, options = distances.astype(dtype), {"backend": backend, "memory": memory}
    result = permanova(
        distances, formula="x + a * b", data=frame, permutations=permutations, **options
    )
    assert list(result.table.index) == ["x", "a", "b", "a:b", "Residual", "Total"]
    assert (result.permutation_scheme, result.degrees_of_freedom) == ("supplied", (6, 24))
    matrix, blocks = center_squares(distances), build_blocks(frame)
    assert_table_matches(result.table, matrix, blocks, permutations.argsort(1))
    assert result.table.sum_of_squares["Total"] == pytest.approx(np.trace(matrix), rel=1e-12)


@pytest.mark.parametrize("by", ["terms", "margin"])
def test_dbrda_with_a_condition_matches_projections(backend, by):
    (distances, frame), permutations = make_study(), draw_permutations(31)
    result = fit_dbrda(
        distances, "a + b", frame, "x", by=by, permutations=permutations, backend=backend
    )
    matrix, (x, a, b, _) = center_squares(distances), build_blocks(frame)
    assert_table_matches(result.table, matrix, [a, b], permutations.argsort(1), by, [x])
    full, condition = build_projection(31, x, a, b), build_projection(31, x)
    constrained = (full - condition) @ matrix @ (full - condition)
    fitted, signs = result.fitted_coordinates, np.sign(result.eigenvalues)
    assert_close(fitted * signs @ fitted.T, constrained, 1e-12)
    assert_close(fitted.T @ fitted, np.diag(abs(result.eigenvalues)), 1e-12)
    expected = (np.eye(31) - condition) @ matrix @ fitted / result.eigenvalues
    assert_close(result.coordinates, expected, 1e-12)
    assert result.biplot.loc["a[q]", "dbRDA1"] == pytest.approx(
        np.corrcoef(a[:, 1], fitted[:, 0])[0, 1]
    )
    parts = condition, full - condition, np.eye(31) - full, np.eye(31)
    assert_close(result.inertia.sum_of_squares, [np.vdot(part, matrix) for part in parts], 1e-12)
    small, large = (1 - np.vdot(p, matrix) / np.trace(matrix) for p in (condition, full))
    assert result.adjusted_r_squared == pytest.approx(small * 30 / 29 - large * 30 / 26)


def test_dbrda_keeps_negative_axes():
    distances, angles = make_cycle(12), np.arange(12) * np.pi / 6
    result = fit_dbrda(distances, "u + v", {"u": np.cos(angles), "v": np.cos(2 * angles)})
    expected = [-(distances[0] ** 2) @ np.cos(k * angles) / 2 for k in (1, 2)]
    assert expected[1] < 0
    assert_close(result.eigenvalues, expected, 1e-12)


@pytest.mark.parametrize(("n", "dtype"), [(31, "float64"), (301, "float64"), (1101, "float32")])
def test_unconstrained_axes_are_those_of_the_residuals(backend, n, dtype):
    if n > 1000:
        skip_if_emulated(backend)
    (distances, frame), tolerance = make_study(n), {"float64": 1e-7, "float32": 1e-3}[dtype]
    options = {"n_unconstrained": 3, "permutations": 0, "backend": backend}
    result = fit_dbrda(distances.astype(dtype), "a + b", frame, "x", **options)
    residual = np.eye(n) - build_projection(n, *build_blocks(frame)[:3])
    values, vectors = np.linalg.eigh(residual @ center_squares(distances) @ residual)
    assert_close(result.unconstrained_eigenvalues, values[:-4:-1], tolerance)
    expected = vectors[:, :-4:-1] * values[:-4:-1] ** 0.5
    signs = np.sign((expected * result.unconstrained_coordinates).sum(0))
    assert_close(result.unconstrained_coordinates * signs, expected, tolerance)


@pytest.mark.parametrize("n", [12, 300])
def test_unconstrained_axes_keep_their_signs_and_omit_zeros(n):
    distances, angles = make_cycle(n), np.arange(n) * 2 * np.pi / n
    data = {"u": np.cos(angles), "v": np.sin(angles)}
    result = fit_dbrda(distances, "u + v", data, permutations=0)
    expected = -(distances[0] ** 2) @ np.cos(2 * angles) / 2
    assert expected < 0
    assert_close(result.unconstrained_eigenvalues, [expected] * 2, 1e-9)
    points = np.column_stack(list(data.values()))
    for formula, count, expected_count in ("u + v", 2, 0), ("u", 5, 1), ("u", 0, 0):
        result = fit_dbrda(cdist(points, points), formula, data, n_unconstrained=count)
        assert result.unconstrained_coordinates.shape == (n, expected_count)


def test_a_term_that_is_constant_within_strata_has_no_p_value():
    distances, frame = make_study()
    result = permanova(distances, formula="a + x", data=frame, strata="a")
    assert result.table.p_value.isna().tolist() == [True, False, True, True]
    assert result.table.statistic.equals(
        permanova(distances, formula="a + x", data=frame).table.statistic
    )


def test_a_column_may_have_the_name_of_a_summary_row():
    distances, frame = make_study()
    table = permanova(distances, formula="Total", data={"Total": frame.x}).table
    assert list(table.index) == ["`Total`", "Residual", "Total"]


@pytest.mark.parametrize("kind", ["duplicates", "two outliers", "cycle", "large effect"])
def test_float32_estimates_do_not_change_the_p_values(backend, monkeypatch, kind):
    skip_if_emulated(backend)
    index, bits = np.arange(300), np.random.default_rng(0).integers(2, size=(300, 3))
    points = {"duplicates": bits, "two outliers": 1.1 * (index < 2)[:, None]}.get(
        kind, np.column_stack([3000 * (index % 2), bits])
    )
    distances = make_cycle(300) if kind == "cycle" else cdist(points, points, "cityblock")
    data = {"a": index % 2 == 0, "b": index % 3, "x": index % 5}

    def compute_p_values(min_estimated):
        monkeypatch.setattr("gpu_pe.analysis.linear_model.MIN_ESTIMATED_OBJECTS", min_estimated)
        options = {"permutations": 199, "backend": backend}
        tables = (
            permanova(distances, formula="a + C(b) + x", data=data, **options).table,
            fit_dbrda(distances, "C(b) + x", data, "a", n_unconstrained=0, **options).table,
        )
        return pd.concat(tables).p_value

    assert compute_p_values(0).equals(compute_p_values(1000))


def test_aliased_terms_lose_degrees_of_freedom():
    distances, frame = make_study()
    frame = frame.assign(is_p=frame.a == "p", timestamp=1e9 + 1000 * frame.x.round(2))
    for by, expected in ("terms", [1, 1, 1]), ("margin", [0, 1, 1]):
        table = permanova(distances, formula="is_p + a + timestamp", data=frame, by=by).table
        assert table.degrees_of_freedom.tolist() == [*expected, 27, 30]
    assert table.loc["is_p", ["statistic", "p_value"]].isna().all()
    table = permanova(distances, formula="x + a * b", data=frame, by="margin").table
    assert list(table.index[:-2]) == ["x", "a:b"]


@pytest.mark.parametrize("min_estimated", [0, 1000])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_one_factor_counts_the_same_ties_as_the_group_test(monkeypatch, min_estimated, dtype):
    monkeypatch.setattr("gpu_pe.analysis.linear_model.MIN_ESTIMATED_OBJECTS", min_estimated)
    distances = (make_cycle(12) * 0.1).astype(dtype)
    data = {"g": list("aabbccaabbcc"), "block": np.arange(12) // 6}
    expected = permanova(distances, data["g"], 2500, strata=data["block"])
    result = permanova(distances, formula="g", data=data, permutations=2500, strata="block")
    assert (result.p_value, result.permutation_scheme) == (expected.p_value, "within strata")
    assert result.statistic == pytest.approx(expected.statistic, rel=1e-10)


def test_a_perfect_fit_has_an_infinite_statistic():
    x = np.arange(9.0) ** 2 / 7
    result = permanova(abs(x[:, None] - x), formula="x", data={"x": x}, permutations=99)
    assert (result.statistic, result.p_value) == (np.inf, 0.01)


@pytest.mark.parametrize("has_strata", [False, True])
def test_whole_subjects_of_unequal_sizes(backend, has_strata):
    distances, subject_frame = make_study()[0], make_study(12, 1)[1]
    subjects = np.random.default_rng(0).permutation(np.r_[np.arange(24) // 2, np.arange(7)])
    subjects = pd.factorize(subjects)[0]
    frame, strata = subject_frame.iloc[subjects].reset_index(), np.arange(12) % 2 * has_strata
    options = {"permutations": 39, "backend": backend, "subjects": subjects}
    options["strata"] = strata[subjects] if has_strata else None
    batch = next(PermutationScheme(39, 0, 40).iterate_batches(CpuBackend(), np.arange(12), strata))
    indices = np.unique(subjects, return_index=True)[1][batch[subjects, 1:].T]
    matrix, (x, a, *_) = center_squares(distances), build_blocks(frame)
    result = permanova(distances, formula="x + a", data=frame, **options)
    assert_table_matches(result.table, matrix, [x, a], indices)
    assert result.permutation_scheme == "whole subjects" + " within strata" * has_strata

    result = permanova(distances, formula="a", data=frame, **options)
    groups = permanova(distances, frame.a, pairwise=True, **options)
    assert (groups.p_value, groups.statistic) == (result.p_value, pytest.approx(result.statistic))
    rows = np.flatnonzero(frame.a != "r")
    options |= {"subjects": subjects[rows], "strata": strata[subjects[rows]]}
    pair = permanova(distances[np.ix_(rows, rows)], frame.a.to_numpy()[rows], **options)
    assert groups.pairwise[0].p_value == pair.p_value


def test_subject_permutation_controls_the_type_i_error_rate():
    random, subjects, p_values = np.random.default_rng(0), np.arange(40) // 4, []
    for _ in range(100):
        points = 3 * random.normal(size=(10, 4))[subjects] + random.normal(size=(40, 4))
        arguments = cdist(points, points), subjects % 2, 99
        p_values.append([permanova(*arguments, subjects=s).p_value for s in (subjects, None)])
    whole, free = (np.array(p_values) <= 0.05).mean(0)
    assert whole < 0.11
    assert free > 0.5


@pytest.mark.parametrize("test", [permanova, permdisp])
def test_supplied_permutations_equal_the_seeded_ones(test):
    (distances, frame), scheme = make_study(), PermutationScheme(99, 0, 100)
    batch = next(scheme.iterate_batches(CpuBackend(), np.arange(31), np.zeros(31, int)))
    supplied = test(distances, frame.a, batch[:, 1:].T.argsort(1))
    assert supplied.p_value == test(distances, frame.a, 99).p_value


@pytest.mark.parametrize("kind", ["chebyshev", "two points", "equidistant"])
def test_float32_forms_are_within_their_bound(backend, kind):
    skip_if_emulated(backend)
    n, random = 1501, np.random.default_rng(0)
    side = (np.arange(n) < 700).astype(float)
    matrix = {
        "chebyshev": lambda: make_study(n)[0],
        "two points": lambda: 0.7 * abs(side[:, None] - side),
        "equidistant": lambda: 0.3 * (1 - np.eye(n)),
    }[kind]()
    squares = SquaredDistances.from_distances(Input(matrix, backend=backend).open(Job("a test")))
    vectors = np.array([[side, *random.permuted([side] * 40, axis=1)], random.normal(size=(41, n))])
    vectors -= vectors.mean(2, keepdims=True)
    vectors /= np.linalg.norm(vectors, axis=2, keepdims=True)
    forms = squares.compute_forms(squares.source.backend.asarray(vectors, np.float32))
    stack = vectors.transpose(1, 0, 2)
    exact = stack @ squares.scaling.compute_squares(matrix) @ stack.mT / -2
    assert (abs(forms - exact).max((1, 2)) < squares.bound_float32_error(forms) / 4).all()


@pytest.mark.parametrize("source", ["file", "metric", "cluster"])
def test_every_source_gives_the_same_dbrda(tmp_path, source):
    points, frame = np.random.default_rng(0).normal(size=(1101, 4)), make_study(1101)[1]
    distances, arguments = cdist(points, points, "cityblock"), ("a + b", frame, "x")
    if source == "file":
        np.save(tmp_path / "d.npy", distances)
        mapped = np.load(tmp_path / "d.npy", mmap_mode="r")
        result = fit_dbrda(mapped, *arguments, permutations=49, memory="8MB")
    elif source == "metric":
        result = fit_dbrda(points, *arguments, permutations=49, metric="cityblock", memory="8MB")
    else:
        distributed = pytest.importorskip("distributed")
        with distributed.Client(processes=False, n_workers=2, dashboard_address=None) as client:
            result = fit_dbrda(distances, *arguments, permutations=49, client=client)
    expected = fit_dbrda(distances, *arguments, permutations=49)
    np.testing.assert_allclose(result.table, expected.table, 1e-9)
    assert_close(result.coordinates, expected.coordinates, 1e-9)
    assert_close(result.unconstrained_coordinates, expected.unconstrained_coordinates, 1e-6)


def test_data_is_joined_by_id():
    (distances, frame), ids = make_study(), [f"s{i}" for i in range(31)]
    shuffled = frame.set_axis(ids).sample(frac=1, random_state=0)
    result = permanova(DistanceMatrix(distances, ids), formula="x + a", data=shuffled)
    assert result.table.equals(permanova(distances, formula="x + a", data=frame).table)


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("~ a*body-site", "a body-site a:body-site"),
        ("`body-site` + log(pH (H2O))", "body-site log(pH (H2O))"),
        ("a:b + b + a", "b a a:b"),
        ("a/b", "a a:b"),
        ("(a + b + C(in))**2 - a:b", "a b C(in) a:C(in) b:C(in)"),
        ("a*(b+ab)", "a b ab a:b a:ab"),
    ],
)
def test_formula_syntax(formula, expected):
    terms = parse_formula(formula, ["a", "b", "ab", "in", "body", "body-site", "pH (H2O)"])
    assert " ".join(":".join(map(str, term)) for term in terms) == expected


@pytest.mark.parametrize(
    "template", ["{}", "{{{}}}", "I({})", "log({})", "C(a, {})", "a + `{}`", "a({})", "a[{}]"]
)
def test_a_formula_runs_no_code(tmp_path, template):
    distances, frame = make_study()
    code = f"open({str(tmp_path / 'marker')!r}, 'w')"
    with pytest.raises(InputError, match="no known column or operator"):
        permanova(distances, formula=template.format(code), data=frame)
    assert permanova(distances, formula=code, data={code: frame.x}).table.index[0] == code
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"formula": "x + age"}, "operator at 'age'; the columns are 'x'"),
        ({"formula": "x +"}, "misplaced operator"),
        ({"formula": "x a"}, "misplaced operator"),
        ({"formula": "(x"}, "misplaced operator"),
        ({"formula": "x^a"}, "no known column"),
        ({"formula": "x + x^2"}, r"write square\(x\)"),
        ({"formula": "day"}, r"'day' holds dates .* C\(day\)"),
        ({"formula": "x + Condition(a)"}, "as condition="),
        ({"formula": ""}, "no terms"),
        ({"formula": "((x + a + b)^9)^9"}, "too many interactions"),
        ({"formula": "gap"}, "'gap' has no label for 1 of 31 objects: '3'"),
        ({"formula": "x + one"}, "'one' is constant"),
        ({"formula": "log(x)"}, r"'log\(x\)' is not finite for the objects '1'"),
        ({"formula": "log(a)"}, "needs numbers"),
        ({"formula": "C(x)"}, "'x' has another label for each .* no residual"),
        ({"formula": "C(pair) * x"}, r"'C\(pair\):x', the model .* no residual"),
        ({"by": "type3"}, "by must be"),
        ({"data": None}, "needs data"),
        ({"groups": [0, 1]}, "either groups"),
        ({"pairwise": True}, "cannot be combined"),
        ({"formula": "a", "strata": "a"}, "constant within each stratum"),
        ({"strata": "block"}, "no columns named 'block'"),
        ({"subjects": "pair"}, "'x' varies within a subject"),
        ({"subjects": "pair", "strata": "a"}, "several strata"),
        ({"permutations": draw_permutations(31) + 1}, "row 0 of permutations"),
        ({"permutations": draw_permutations(30)}, r"shape \(39, 30\)"),
        ({"permutations": draw_permutations(31), "strata": "a"}, "cannot be combined"),
    ],
)
def test_bad_designs_are_named(options, message):
    distances, frame = make_study()
    frame = frame.assign(gap=frame.x.where(frame.index != 3), one=1.5, pair=frame.index // 2)
    frame["day"] = pd.to_datetime(frame.pair, unit="D")
    with pytest.raises(InputError, match=message):
        permanova(distances, **{"formula": "x", "data": frame} | options)


def load_vegan(data, name, function):
    """The distances, the site variables, the stored permutations and vegan's results."""
    directory = data / "vegan"
    stored, permutations = (
        json.loads((directory / f"{name}_{key}.json").read_text())
        for key in (function, "permutations")
    )
    types = dict.fromkeys(["id", *stored["meta"]["factors"]], str)
    frame = pd.read_csv(directory / f"{name}_env.csv", dtype=types).set_index("id")
    distances = read_distances(directory / f"{name}_bray.csv")
    return distances, frame, permutations["results"], stored["results"]


def assert_matches_vegan(table, rows):
    for row in rows:
        actual = table.loc[row["term"]]
        assert actual.degrees_of_freedom == row["Df"]
        assert actual.sum_of_squares == pytest.approx(row["SumOfSqs"], rel=1e-10)
        if row["F"] is not None:
            assert actual.statistic == pytest.approx(row["F"], rel=1e-10)
            assert actual.p_value == pytest.approx(row["p_fixed"], rel=1e-12)


@pytest.mark.parametrize("name", ["dune", "varespec"])
def test_permanova_matches_adonis2(data, name):
    distances, frame, permutations, cases = load_vegan(data, name, "adonis2")
    for case in cases:
        if not (case["sqrt_dist"] or case["add"] or case["by"] == "overall"):
            options = {"by": case["by"], "permutations": permutations[case["strata"] or "free"]}
            table = permanova(distances, formula=case["formula"], data=frame, **options).table
            assert list(table.index) == [row["term"] for row in case["table"]]
            assert_matches_vegan(table, case["table"])


@pytest.mark.parametrize("by", ["terms", "margin"])
@pytest.mark.parametrize("name", ["dune", "varespec"])
def test_dbrda_matches_vegan(data, name, by):
    distances, frame, permutations, cases = load_vegan(data, name, "dbrda")
    for case in cases:
        formula, _, condition = case["formula"].partition(" + Condition")
        result = fit_dbrda(
            distances, formula, frame, condition or None, by=by, permutations=permutations["free"]
        )
        assert_matches_vegan(result.table, case[f"anova_{by}"])
        assert result.p_value == pytest.approx(case["anova_overall"][0]["p_fixed"], rel=1e-12)
        assert_close(result.eigenvalues, case["constrained_eigenvalues"], 1e-10)
        unconstrained = result.unconstrained_eigenvalues
        assert_close(unconstrained, case["unconstrained_eigenvalues"][:2], 1e-10)
        inertia = [case["inertia"][key.lower()] for key in result.inertia.index]
        assert_close(result.inertia.sum_of_squares, inertia, 1e-10)
        assert result.adjusted_r_squared == pytest.approx(case["adjusted_r_squared"], rel=1e-9)
        fitted = to_host(result.fitted_coordinates)[:, :2]
        signs = np.sign((fitted * case["lc_scores_unit"]["values"]).sum(0))
        factors = signs / result.eigenvalues[:2] ** 0.5
        assert_close(fitted * factors, case["lc_scores_unit"]["values"], 1e-9)
        assert_close(result.coordinates[:, :2] * factors, case["wa_scores_unit"]["values"], 1e-9)
        assert_close(result.biplot.iloc[:2, :2] * signs, case["biplot"]["values"][:2], 1e-9)
